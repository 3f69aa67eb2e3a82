use proptest::prelude::*;

use super::*;
use crate::PeerOptions;
use crate::transport::rig::Rig;
use crate::transport::{Guard, RailIx};

const SECOND: LaneIx = LaneIx(1);

#[test]
fn only_long_transfers_are_striped() {
    let mut rig = Rig::with_lanes(3);
    let stripes = [0, STRIPED - 1, STRIPED, usize::MAX]
        .map(|len| rig.connection.stripes(len, Avoided::default()).count());
    assert_eq!(stripes, [1, 1, 3, 3]);
    assert_eq!(
        Connection::default().stripes(STRIPED, Avoided::default()),
        Stripes::PRIMARY,
        "with no lanes"
    );
}

#[test]
fn a_long_transfer_is_cut_into_64_wrs_of_1_to_16_mib() {
    let connection = Connection { max_request: 1 << 30, ..Connection::default() };
    let sizes = [8, 256, 4096].map(|mib| connection.request_size(mib << 20, 1) >> 20);
    assert_eq!(sizes, [1, 4, 16]);
}

#[test]
fn wrs_that_take_the_reserve_of_credits_bring_the_rest_back_with_no_flush() {
    let mut rig = Rig::new(&PeerOptions::default(), 12, true);
    let left = |rig: &Rig| rig.rails[RailIx::FIRST].credits.left();
    (0..9).for_each(|_| rig.write(LaneIx::PRIMARY));
    assert!(rig.connection.slowest().is_none(), "no CQE is due");
    rig.write(LaneIx::PRIMARY);
    assert!(rig.connection.slowest().is_some() && left(&rig) == 2);
    rig.drive_until(|rig| left(rig) == 12);
    assert_eq!(rig.connection[LaneIx::PRIMARY].window.posted(), 10);
}

#[test]
fn a_fence_with_nothing_before_it_holds_nothing_back() {
    let mut rig = Rig::with_lanes(2);
    assert!(rig.connection.try_fence() && !rig.connection.is_fenced());
    assert_eq!(rig.connection[LaneIx::PRIMARY].window.guard(Wr::default()), Guard::None);
    assert!(Connection::default().try_fence());
}

#[test]
fn a_fence_lasts_until_the_work_before_it_is_placed() {
    let mut rig = Rig::with_lanes(2);
    rig.write(LaneIx::PRIMARY);
    assert!(rig.connection.try_fence() && rig.connection.is_fenced());
    let (window, read) = (&rig.connection[LaneIx::PRIMARY].window, Wr::FLUSH_READ);
    assert_eq!([Wr::default(), read].map(|wr| window.guard(wr)), [Guard::FlushFirst, Guard::Fence]);
    assert!(!rig.connection.lift_fence());
    rig.flush();
    assert!(rig.connection.lift_fence() && !rig.connection.is_fenced());
}

#[test]
fn a_fence_after_striped_or_relaxed_writes_takes_a_flush() {
    let mut rig = Rig::with_lanes(2);
    for lane in [SECOND, LaneIx::PRIMARY] {
        rig.write(lane);
        if lane == LaneIx::PRIMARY {
            rig.connection.on_relaxed_write(lane);
        }
        assert!(!rig.connection.try_fence() && !rig.connection.is_fenced());
        rig.flush();
        assert!(rig.connection.try_fence());
    }
}

#[test]
fn a_waiter_has_a_part_on_each_of_its_lanes_that_has_work() {
    let (mut rig, mut second) = (Rig::with_lanes(3), LaneSet::default());
    second.insert(SECOND);
    assert_eq!(rig.connection.add_waiter(LaneSet::ALL, SlotId(0)), (0, false));
    rig.write(LaneIx::PRIMARY);
    assert_eq!(rig.connection.add_waiter(second, SlotId(1)), (0, false));
    rig.write(SECOND);
    assert_eq!(rig.connection.add_waiter(second, SlotId(2)), (1, true));
    assert_eq!(rig.connection.add_waiter(LaneSet::ALL, SlotId(3)), (2, true));

    assert!(rig.connection.post_flushes(&mut rig.rails).unwrap());
    assert_eq!(rig.connection.add_waiter(LaneSet::ALL, SlotId(4)), (2, false), "it shares those");
    rig.flush();
    assert_eq!(sorted(&rig.told.placed), [2, 3, 3, 4, 4]);
    let posted = Vec::from_iter(rig.connection.lanes.iter().map(|lane| lane.window.posted()));
    assert_eq!(posted, [2, 2, 0]);
}

fn sorted(slots: &[SlotId]) -> Vec<u32> {
    let mut numbers = Vec::from_iter(slots.iter().map(|slot| slot.0));
    numbers.sort_unstable();
    numbers
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Write { awaited: bool },
    BouncedWrite { awaited: bool },
    ReadWord,
    Fence,
    AddWaiter,
    FlushFor,
    PostFlushes,
    Poll,
}

fn steps() -> impl Strategy<Value = Vec<(Step, u8, bool)>> {
    let step = prop_oneof![
        4 => any::<bool>().prop_map(|awaited| Step::Write { awaited }),
        2 => any::<bool>().prop_map(|awaited| Step::BouncedWrite { awaited }),
        2 => Just(Step::ReadWord),
        1 => Just(Step::Fence),
        1 => Just(Step::AddWaiter),
        2 => Just(Step::FlushFor),
        1 => Just(Step::PostFlushes),
        4 => Just(Step::Poll),
    ];
    // With its lane, and whether its doorbell is deferred.
    prop::collection::vec((step, 0..2u8, any::<bool>()), 0..120)
}

/// Where the word lies that `slot` reads. Writes keep below it.
fn word_offset(slot: SlotId) -> usize {
    2048 + 8 * slot.0 as usize
}

/// `wr` as a routine WR, or else as a planned one, if the lane takes either.
fn admit(sender: &Sender<'_>, wr: Wr) -> Option<Wr> {
    [wr, Wr { is_planned: true, ..wr }].into_iter().find(|&wr| sender.takes(wr, 0))
}

/// Takes a step, unless it would have to wait. Returns how many times `slot` must be told.
fn take(rig: &mut Rig, (step, lane, deferred): (Step, u8, bool), slot: SlotId) -> u32 {
    let wr = |awaited: bool| Wr {
        bytes: 8,
        awaited,
        deferred,
        waiter: awaited.then_some(slot),
        ..Wr::default()
    };
    let (to, from) = (rig.remote(0), rig.remote(word_offset(slot)));
    let Rig { connection, rails, .. } = rig;
    match step {
        Step::Write { awaited } => {
            let mut sender = connection.sender(rails, LaneIx(lane)).unwrap();
            let Some(wr) = admit(&sender, wr(awaited)) else { return 0 };
            sender.post(wr, Request::write(&[1; 8], to)).unwrap();
            return awaited.into();
        }
        Step::BouncedWrite { awaited } => {
            let is_posted =
                connection.try_bounced(rails, wr(awaited), &[2; 100], |it| Request::write(it, to));
            return (is_posted && awaited).into();
        }
        Step::ReadWord => {
            let mut sender = connection.sender(rails, LaneIx::PRIMARY).unwrap();
            let wr = Wr { fetches: true, slot: Some(slot), ..wr(true) };
            let Some(wr) = admit(&sender, wr) else { return 0 };
            sender.fetch_word(wr, 8, |sink| Request::read(sink, from)).unwrap();
            return 1;
        }
        Step::AddWaiter => return connection.add_waiter(LaneSet::ALL, slot).0,
        Step::FlushFor => return connection.flush_for(slot, rails).0,
        Step::Fence => _ = connection.try_fence(),
        Step::PostFlushes => _ = connection.post_flushes(rails).unwrap(),
        Step::Poll => _ = rig.poll(),
    }
    0
}

proptest! {
    #[test]
    fn every_lane_gets_a_share_and_no_wr_is_too_long(
        len in 1..1usize << 32,
        shift in 0..16,
        stripes in 1..=16usize,
        max_request in 8..1usize << 26,
    ) {
        let connection = Connection { max_request, ..Connection::default() };
        let len = len >> shift;
        let size = connection.request_size(len, stripes);
        if len < STRIPED {
            prop_assert_eq!(size, max_request);
        } else {
            prop_assert!((1..=max_request.min(16 << 20)).contains(&size));
            prop_assert!(size == max_request || size.is_multiple_of(4096));
            prop_assert!(size < len.div_ceil(stripes) + 4096);
        }
    }

    #[test]
    fn each_waiter_is_told_once_and_all_credits_come_back(
        steps in steps(),
        depth in 4..20u32,
        credits in 2..40u32,
        places_before_ack: bool,
        stops_early: bool,
    ) {
        let options = PeerOptions { queue_pairs: 2, depth, ..PeerOptions::default() };
        let mut rig = Rig::new(&options, credits, places_before_ack);
        let credits_out = |rig: &Rig| credits as i32 - rig.rails[RailIx::FIRST].credits.left();
        let (mut due, mut words) = (Vec::new(), Vec::new());
        for (slot, step) in (0..).map(SlotId).zip(steps) {
            let word = !u64::from(slot.0);
            rig.region.word(word_offset(slot))?.store(word);
            let parts = take(&mut rig, step, slot);
            due.extend((0..parts).map(|_| slot.0));
            if matches!(step.0, Step::ReadWord) && parts > 0 {
                words.push((slot, word));
            }
            let outstanding = rig.connection.lanes.iter().map(|lane| lane.window.outstanding());
            prop_assert!(outstanding.clone().all(|count| count <= depth.into()));
            prop_assert_eq!(credits_out(&rig), outstanding.sum::<u64>() as i32);
        }

        if stops_early {
            words.truncate(rig.told.words.len());
        } else {
            // The waiters themselves must have asked for every flush that they need.
            rig.drive_until(|rig| rig.told.placed.len() >= due.len());
            rig.flush();
            prop_assert_eq!(credits_out(&rig), 0);
        }
        let stopped = rig.connection.stop(&mut rig.rails, false);
        while rig.poll() {}
        rig.told.placed.extend(stopped.finish(&mut rig.rails));
        prop_assert_eq!(sorted(&rig.told.placed), due);
        prop_assert_eq!(&rig.told.words, &words);
        prop_assert_eq!((credits_out(&rig), rig.connection.bounced), (0, 0));
    }
}
