//! A window against a plain list of its WRs, on a device that reorders whatever it may.

use proptest::prelude::*;

use super::*;

const FLUSH: Wr = Wr::FLUSH_READ;

#[derive(Clone, Copy, Debug)]
enum Step {
    Post(Wr),
    /// Up to so many plain WRs, and then a planned one.
    Run(Wr, u64),
    Fence,
    /// Somebody waits for all WRs so far.
    Flush,
    /// The oldest signaled WR completes.
    Complete,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let bytes = prop::sample::select(&[8, 64, 65, 300_000, BYTES_PER_CQE, 3 * BYTES_PER_CQE][..]);
    let odds = prop::bool::weighted;
    let wr =
        (bytes, odds(0.2), odds(0.2), odds(0.1)).prop_map(|(bytes, fetches, awaited, holds)| {
            Step::Post(Wr { bytes, fetches, awaited, holds_buffer: holds, ..Wr::default() })
        });
    let run = (prop::sample::select(&[8, 300_000][..]), odds(0.4), 0..30u64)
        .prop_map(|(bytes, fetches, most)| Step::Run(Wr { bytes, fetches, ..Wr::default() }, most));
    let step = prop_oneof![12 => wr, 2 => run, 2 => Just(Step::Fence), 1 => Just(Step::Flush), 3 => Just(Step::Complete)];
    prop::collection::vec(step, 0..120)
}

struct Model {
    window: SendWindow,
    /// Every WR so far. Its number is one more than its index.
    wrs: Vec<(Wr, Flags)>,
    places_in_order: bool,
    acked: usize,
    placed: usize,
    /// The work before the latest fence is the WRs up to this number.
    fence: usize,
}

impl Model {
    fn post(&mut self, wr: Wr, flags: Flags) {
        self.window.on_post(wr, flags);
        self.wrs.push((wr, flags));
    }

    /// Posts as a caller does: routinely if it can, and otherwise if there is room.
    fn offer(&mut self, wr: Wr) {
        if self.window.is_routine(wr, 0) && wr.bytes <= BYTES_PER_CQE {
            assert!(self.window.has_room());
            assert_eq!(self.window.guard(wr), Guard::None);
            return self.post(wr, Flags::routine(wr));
        }
        if self.window.has_room() && self.window.guard(wr) == Guard::FlushFirst {
            self.post(FLUSH, self.window.plan(FLUSH));
        }
        if self.window.has_room() {
            let flags = self.window.plan(wr);
            assert_ne!(flags.guard, Guard::FlushFirst);
            self.post(wr, flags);
        }
    }

    fn complete(&mut self) -> bool {
        let Some(ahead) = self.wrs[self.acked..].iter().position(|(_, flags)| flags.signaled)
        else {
            return false;
        };
        self.acked += ahead + 1;
        let fetched = self.wrs[self.acked - 1].0.fetches;
        assert_eq!(self.window.on_completion(self.acked as u16, fetched) as usize, ahead + 1);
        if fetched || self.places_in_order {
            self.placed = self.acked;
        }
        if self.placed == self.wrs.len() {
            self.window.on_idle();
        }
        true
    }

    /// Whether the device could place the latest WR before the one at `index`.
    fn could_overtake(&self, index: usize) -> bool {
        let (earlier, later) = (self.wrs[index].0, &self.wrs[index + 1..]);
        // A queue starts its WRs in order, so one that waits holds back all behind it.
        let first = |guard| later.iter().position(|(_, flags)| flags.guard == guard);
        let last = |guard| later.iter().rposition(|(_, flags)| flags.guard == guard);
        if earlier.fetches {
            return first(Guard::Fence).is_none();
        }
        let next_read = later.iter().position(|(wr, _)| wr.fetches);
        let waits_for_that_read =
            next_read.zip(last(Guard::Fence)).is_some_and(|(read, at)| read < at);
        !(self.places_in_order || first(Guard::StrongOrder).is_some() || waits_for_that_read)
    }

    fn unsignaled_run(&self) -> impl Iterator<Item = Wr> {
        self.wrs.iter().rev().take_while(|(_, flags)| !flags.signaled).map(|&(wr, _)| wr)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..Default::default() })]

    #[test]
    fn the_queue_never_overflows_or_jams_and_fences_hold(
        depth in 4..24u16,
        places_in_order in prop::bool::weighted(0.2),
        has_strong_order: bool,
        steps in steps(),
    ) {
        let mut window = SendWindow::new(depth);
        window.open(places_in_order, has_strong_order);
        let mut model = Model { window, wrs: Vec::new(), places_in_order, acked: 0, placed: 0, fence: 0 };
        for step in steps {
            match step {
                Step::Post(wr) => {
                    let before = model.wrs.len();
                    model.offer(wr);
                    if model.wrs[before..].last().is_some_and(|(wr, _)| wr.is_callers_write()) {
                        let mut fenced = (model.placed..model.fence).filter(|&it| !model.wrs[it].0.internal);
                        prop_assert_eq!(fenced.find(|&earlier| model.could_overtake(earlier)), None);
                    }
                }
                Step::Run(wr, most) => {
                    let count = model.window.plain_ahead(wr.bytes).min(most);
                    if count > 0 {
                        prop_assert_eq!(model.window.guard(wr), Guard::None);
                        model.window.on_plain_posts(count, wr.bytes);
                        model.wrs.extend((0..count).map(|_| (wr, Flags::routine(Wr::default()))));
                        prop_assert!(model.window.has_room());
                        model.post(wr, model.window.plan(wr));
                    }
                }
                Step::Fence => {
                    model.fence = model.window.last_work() as usize;
                    model.window.fence_reads();
                    model.window.fence_writes();
                }
                Step::Flush => {
                    model.window.want(model.window.posted());
                    if model.window.needs_flush() {
                        model.post(FLUSH, model.window.plan(FLUSH));
                    }
                    prop_assert!(!model.window.needs_flush());
                }
                Step::Complete => _ = model.complete(),
            }

            let Model { window, wrs, acked, placed, .. } = &model;
            prop_assert_eq!((window.posted(), window.placed()), (wrs.len() as u64, *placed as u64));
            prop_assert!(wrs.len() - acked <= depth as usize);
            let has_cqe_coming = wrs[*acked..].iter().any(|(_, flags)| flags.signaled);
            prop_assert!(window.has_room() || has_cqe_coming);
            prop_assert_eq!(window.is_settled(), wrs[*placed..].iter().all(|(wr, _)| wr.internal));

            // The time allowed for the next CQE covers the longest WR that is outstanding.
            let longest = wrs[*acked..].iter().map(|(wr, _)| wr.bytes.div_ceil(BYTES_PER_CQE)).max();
            let timeouts = window.timeouts_for_next_cqe().map(|timeouts| timeouts as usize);
            prop_assert_eq!(timeouts, longest.filter(|_| has_cqe_coming).map(|it| it.max(1)));
            let unsignaled: usize = model.unsignaled_run().map(|wr| wr.bytes).sum();
            prop_assert!(unsignaled < BYTES_PER_CQE + depth as usize * SHORT);
        }
    }
}

fn opened(depth: u16) -> SendWindow {
    let mut window = SendWindow::new(depth);
    window.open(false, true);
    window
}

#[test]
fn all_but_one_write_in_half_a_queue_is_routine() {
    let (mut window, wr, mut others) = (opened(128), Wr { bytes: 8, ..Wr::default() }, Vec::new());
    for number in 1..=127 {
        let is_routine = window.is_routine(wr, 0);
        let flags = if is_routine { Flags::routine(wr) } else { window.plan(wr) };
        others.extend((!is_routine).then_some((number, flags.signaled)));
        window.on_post(wr, flags);
    }
    assert_eq!(others, [(64, true)]);
    assert!(!window.has_room() && !window.is_routine(wr, 0));
}

#[test]
fn a_held_doorbell_is_not_rung_and_its_wrs_are_not_waited_for() {
    let (mut window, atomic) = (opened(8), Wr { fetches: true, bytes: 8, ..Wr::default() });
    window.hold_doorbell();
    assert!(!window.is_routine(atomic, 0));
    let flags = window.plan(atomic);
    window.on_post(atomic, flags);
    assert!(flags.deferred && !window.take_doorbell());
    assert_eq!(window.timeouts_for_next_cqe(), None);

    window.release_doorbell();
    assert!(window.take_doorbell() && !window.take_doorbell());
    assert_eq!(window.timeouts_for_next_cqe(), Some(1));
}

#[test]
fn a_cqe_names_its_wr_across_the_wrap_of_16_bits() {
    let mut window = opened(8);
    let start = u64::from(u16::MAX) - 1;
    (window.posted, window.acked) = (start + 4, start);
    assert_eq!(window.on_completion((start + 3) as u16, true), 3);
    assert_eq!((window.placed(), window.outstanding()), (start + 3, 1));
}
