//! The send ring, its table and its tracker, against a reader that keeps plain counts.

use std::collections::VecDeque;
use std::sync::Arc;

use bellpull_hw_specs::bnxt::{MsnSearch, PsnSearchExt, RdmaHdr, RecvHdr, SLOT, Sge};
use proptest::prelude::*;
use zerocopy::{FromBytes, IntoBytes};

use super::receive_queue::ReceiveQueue;
use super::send_queue::{STAGE, SendQueue};
use super::shape::{ReceiveShape, Rules, SendShape};
use super::tracker::Tracker;
use crate::pages::Pages;
use crate::provider::Wqe;
use crate::verbs::{self, Data, Mtu, Operation, QpId, QueueLimits, Remote};

const DEPTH: u32 = 7;
const MTU: u32 = 1024;

#[derive(Clone, Debug)]
enum Body {
    Inline(Vec<u8>),
    /// The length of each segment.
    Gather(Vec<u32>),
}

/// What the NIC should find for one request.
struct Posted {
    number: u32,
    signaled: bool,
    slot: u32,
}

struct Bench {
    memory: Arc<Pages>,
    shape: SendShape,
    queue: SendQueue,
    tracker: Tracker,
    /// Neither of these two ever wraps.
    requests: u32,
    slots: u32,
    psn: u32,
}

impl Bench {
    fn new(variable: bool, msn_table: bool, powers_of_two: bool, psn: u32) -> Self {
        let rules =
            Rules { variable, msn_table, powers_of_two, max_requests: 100, max_completions: 0 };
        let limits =
            QueueLimits { send_depth: DEPTH, send_segments: 3, inline: 96, ..Default::default() };
        let shape = rules.send(&limits).unwrap();
        let memory = Arc::new(Pages::ring(shape.pinned_bytes() + STAGE).unwrap());
        // SAFETY: the memory has the ring, the table and the stage, and the bench keeps it.
        let (mut queue, tracker) = unsafe {
            let stage = memory.as_ptr().add(shape.pinned_bytes());
            let tracker = Tracker::new(QpId::from_bits(0), memory.clone(), shape, DEPTH);
            (SendQueue::new(memory.as_ptr(), stage, shape), tracker)
        };
        queue.connect(psn, Mtu::new(MTU).unwrap());
        Self { memory, shape, queue, tracker, requests: 0, slots: 0, psn }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: no device has this memory, and nothing writes it while the bench is borrowed.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), self.memory.len()) }
    }

    /// The doorbell's index and epoch, from the plain counts.
    fn doorbell(&self) -> (u32, u32) {
        let steps = if self.shape.variable { self.slots } else { self.requests };
        (steps % self.shape.size, steps / self.shape.size % 2)
    }

    /// Posts a write, and checks its WQE, its entry in the table and the doorbell's index.
    fn post(&mut self, body: &Body, signaled: bool) -> Posted {
        let (number, index) = (self.requests, self.doorbell().0);
        let remote = Remote { address: u64::from(number) << 20, key: !number };
        let segments: Vec<_> = match body {
            Body::Inline(_) => Vec::new(),
            Body::Gather(lens) => {
                lens.iter().map(|&len| verbs::Sge::owned(9, len, number)).collect()
            }
        };
        let entry = |s: &verbs::Sge<'_>| Sge {
            va_or_pa: 9.into(),
            l_key: s.lkey.into(),
            size: s.len.into(),
        };
        let (data, len, expected) = match body {
            Body::Inline(bytes) => (Data::Inline(bytes), bytes.len() as u32, bytes.clone()),
            Body::Gather(lens) => {
                let list: Vec<_> = segments.iter().map(entry).collect();
                (Data::Many(&segments), lens.iter().sum(), list.as_bytes().to_vec())
            }
        };
        let wqe = Wqe { number, signaled, len, remote, ..plain(Operation::Write) };
        // SAFETY: the test keeps within the depth and the limits.
        unsafe { self.queue.write(wqe, data) };

        let (ring, table) = self.bytes().split_at(self.shape.ring_bytes());
        let slot = self.slots % (ring.len() / SLOT) as u32;
        let found: Vec<_> = (0..32 + expected.len())
            .map(|byte| ring[(slot as usize * SLOT + byte) % ring.len()])
            .collect();
        let used = found.len().div_ceil(SLOT) as u32;
        let header = RdmaHdr {
            wqe_type: 4,
            flags: u8::from(signaled) | if matches!(body, Body::Inline(_)) { 0x10 } else { 0 },
            wqe_size: used as u8,
            length: len.into(),
            remote_va: remote.address.into(),
            remote_key: remote.key.into(),
            ..Default::default()
        };
        assert_eq!(found, [header.as_bytes(), &expected].concat());

        let next_psn = (self.psn + len.div_ceil(MTU).max(1)) % (1 << 24);
        if let Some(entries) = self.shape.msn_entries {
            let found = MsnSearch::read_from_prefix(&table[(number % entries) as usize * 8..]);
            assert_eq!(found.unwrap().0, MsnSearch::new(index as u16, self.psn, next_psn));
        } else {
            let found = PsnSearchExt::read_from_prefix(&table[index as usize * 16..]).unwrap().0;
            let fields = (found.opcode_start_psn.get(), found.flags_next_psn.get());
            assert_eq!((fields, found.start_slot_idx.get()), ((self.psn, next_psn), index as u16));
        }

        self.psn = next_psn;
        self.requests += 1;
        self.slots += if self.shape.variable { used } else { 8 };
        let (index, epoch) = self.doorbell();
        assert_eq!(self.queue.index(), index | epoch << 24);
        Posted { number, signaled, slot }
    }

    /// What a CQE says once `last` has succeeded.
    fn count_after(&self, last: &Posted) -> u16 {
        ((last.number + 1) % self.shape.size) as u16
    }
}

fn plain(operation: Operation) -> Wqe {
    Wqe {
        operation,
        signaled: true,
        fenced: false,
        strongly_ordered: false,
        solicited: false,
        number: 0,
        len: 8,
        remote: Remote { address: 0x1122_3344_5566_7788, key: 0xA1A2_A3A4 },
        immediate: 0,
        operand: 0,
        compare: 0,
    }
}

fn body() -> impl Strategy<Value = Body> {
    let len = prop_oneof![0..3u32, MTU - 1..MTU + 2, 0..1u32 << 29];
    prop_oneof![
        prop::collection::vec(any::<u8>(), 0..=96).prop_map(Body::Inline),
        prop::collection::vec(len, 0..=3).prop_map(Body::Gather),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..Default::default() })]

    /// Each step posts, and then has the NIC report that many requests with one CQE. The script is
    /// repeated until the NIC's count of requests has wrapped twice.
    #[test]
    fn every_format_holds_over_many_laps(
        (variable, msn_table, powers_of_two) in any::<(bool, bool, bool)>(),
        psn in prop_oneof![0..1u32 << 24, 0xFF_FF00..1u32 << 24],
        script in prop::collection::vec((body(), any::<bool>(), 0..12usize), 1..60),
    ) {
        let mut bench = Bench::new(variable, msn_table, powers_of_two, psn);
        let mut outstanding = VecDeque::new();
        for (body, signaled, done) in script.iter().cycle().take(2 * bench.shape.size as usize + 9) {
            outstanding.push_back(bench.post(body, *signaled));
            for (earlier, request) in (0..).zip(&outstanding) {
                let said = if variable { request.slot as u16 } else { bench.count_after(request) };
                prop_assert_eq!(bench.tracker.before_failure(said), Some(earlier));
            }

            let full = outstanding.len() == DEPTH as usize;
            let done = if full { 1 + done % DEPTH as usize } else { *done };
            if !(1..=outstanding.len()).contains(&done) {
                continue;
            }
            let ended: Vec<Posted> = outstanding.drain(..done).collect();
            let (last, mut positions) = (&ended[done - 1], Vec::new());
            // Where the size divides 65536, a NIC could as well let its count run on.
            let runs_on = psn % 2 == 0 && bench.shape.size.is_power_of_two();
            let reported = if runs_on { (last.number + 1) as u16 } else { bench.count_after(last) };
            while let Some((position, is_last)) = bench.tracker.pass_quickly(reported) {
                positions.push(position);
                prop_assert_eq!(is_last, position == last.number);
            }
            while let distance @ 1.. = bench.tracker.distance(reported).unwrap() {
                positions.push(bench.tracker.pass(distance).0);
            }
            let due = ended.iter().filter(|done| done.signaled || done.number == last.number);
            prop_assert_eq!(positions, due.map(|done| done.number).collect::<Vec<_>>());
        }
    }

    #[test]
    fn no_report_reaches_beyond_the_depth(variable: bool, posts in 0..400u32, reported: u16) {
        let mut bench = Bench::new(variable, variable, false, 0);
        for _ in 0..posts {
            bench.post(&Body::Gather(vec![1]), true);
            bench.tracker.pass(1);
        }
        let ahead = (u32::from(reported) + 400 * bench.shape.size - posts) % bench.shape.size;
        prop_assert_eq!(bench.tracker.distance(reported), (ahead <= DEPTH).then_some(ahead));
        prop_assert!(bench.tracker.before_failure(reported).is_none_or(|earlier| earlier < DEPTH));

        prop_assert_eq!(bench.tracker.halt(), posts);
        prop_assert_eq!(bench.tracker.pass_quickly(reported), None);
        prop_assert_eq!(bench.tracker.distance(reported), None);
    }
}

#[test]
fn a_fetch_add_has_its_operand_in_the_swap_field() {
    let mut bench = Bench::new(false, false, false, 0xFF_FFFF);
    let wqe = Wqe { operand: 5, fenced: true, ..plain(Operation::FetchAdd) };
    // SAFETY: the ring is empty.
    unsafe { bench.queue.write(wqe, Data::One(verbs::Sge::owned(0x99, 8, 0x77))) };
    let words = |at: usize| <[u64; 6]>::read_from_prefix(&bench.bytes()[at..]).unwrap().0;
    assert_eq!(
        words(0),
        [0xA1A2_A3A4_0003_050B, 0x1122_3344_5566_7788, 5, 0, 0x99, 8 << 32 | 0x77]
    );
    assert_eq!(words(bench.shape.ring_bytes()), [0x06FF_FFFF, 0, 0, 0, 0, 0]);
}

#[test]
fn receives_wrap_with_an_epoch_and_always_have_a_segment() {
    let shape = ReceiveShape { entries: 3, stride: 64 };
    let mut ring = vec![0xEE; shape.bytes()];
    // SAFETY: the vector has the ring's size, and is only read between writes.
    let mut queue = unsafe { ReceiveQueue::new(ring.as_mut_ptr(), shape) };
    let segments = [verbs::Sge::owned(1, 2, 3); 2];
    for number in 0..10 {
        let count = number as usize % 4 % 3;
        // SAFETY: two segments fit the stride.
        let place = unsafe { queue.write(Data::Many(&segments[..count])) };
        assert_eq!(place, number % 3);
        assert_eq!(queue.index(), ((number + 1) % 3) | (((number + 1) / 3 % 2) << 24));

        let (header, list) = RecvHdr::read_from_prefix(&ring[place as usize * 64..]).unwrap();
        assert_eq!((header.wqe_type, header.wr_id[0].get()), (0x80, place));
        assert_eq!(header.wqe_size, [3, 3, 4][count]);
        assert_eq!(Sge::read_from_prefix(list).unwrap().0.size.get(), [0, 2, 2][count]);
    }
}
