//! Random programs over a faulty cable, against a reference memory.

use bellpull_roce::{Atomic, Faults, Operation, Psn, Received, SendWqe, Sge, Status};
use fastrand::Rng;
use proptest::prelude::*;

use crate::host::{at, sge, wqe};
use crate::rig::{A, B, GIDS, MTU, QPN, Rig, Setup, packet};
use crate::wire::headers;

/// Each side's memory has three zones: one that the peer works on, one that it sends from, and
/// the rest, from which each result and each receive gets a place of its own.
const ZONE: u64 = 1 << 15;
const MEMORY: usize = 1 << 21;

/// What executing both programs in order, once, must leave behind.
struct Reference {
    memory: [Vec<u8>; 2],
    unused: [u64; 2],
    received: [Vec<Result<Received, Status>>; 2],
    /// The receives that each side must post sooner or later.
    recvs: [Vec<Vec<Sge>>; 2],
}

/// Cuts a range into up to three entries, some perhaps empty.
fn split(random: &mut Rng, address: u64, len: u32) -> Vec<Sge> {
    let mut cuts: Vec<u32> = (0..random.usize(..3)).map(|_| random.u32(..=len)).collect();
    cuts.extend([0, len]);
    cuts.sort();
    cuts.windows(2).map(|cut| sge(address + u64::from(cut[0]), cut[1] - cut[0])).collect()
}

impl Reference {
    fn allocate(&mut self, side: usize, len: u32) -> u64 {
        self.unused[side] += u64::from(len);
        self.unused[side] - u64::from(len)
    }

    fn load(&self, side: usize, address: u64, len: u32) -> Vec<u8> {
        self.memory[side][address as usize..][..len as usize].to_vec()
    }

    fn store(&mut self, side: usize, address: u64, bytes: &[u8]) {
        self.memory[side][address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Makes up a WQE and executes it. Without a fence a write may pass an earlier read, so the
    /// lower half of the zone is changed only behind one, and the upper half is never read.
    fn invent(&mut self, random: &mut Rng, side: usize) -> SendWqe {
        let peer = 1 - side;
        let lengths = [0, 1, MTU - 1, MTU, MTU + 1, random.u32(..2000), random.u32(..16000)];
        let len = random.choice(lengths).unwrap();
        let fence = random.u8(..4) == 0;
        let low = random.u64(..=ZONE / 2 - u64::from(len));
        let target = if fence { low } else { low + ZONE / 2 };
        let immediate = random.bool().then(|| random.u32(..));
        let solicited = random.bool();

        let posted = match random.u8(..9) {
            0 => wqe(Operation::Nop, &[]),
            1 | 2 => {
                let into = self.allocate(side, len);
                self.store(side, into, &self.load(peer, low, len));
                wqe(Operation::Read(at(low)), &split(random, into, len))
            }
            3 | 4 => {
                let (word, into) = (target & !0x1FFF, self.allocate(side, 8));
                let original = u64::from_ne_bytes(self.load(peer, word, 8).try_into().unwrap());
                let (operand, compare) = (random.u64(..), original ^ random.u64(..2));
                let (atomic, result) = match random.bool() {
                    true => (Atomic::FetchAdd(operand), original.wrapping_add(operand)),
                    false => (
                        Atomic::CompareSwap { compare, swap: operand },
                        if compare == original { operand } else { original },
                    ),
                };
                self.store(peer, word, &result.to_ne_bytes());
                self.store(side, into, &original.to_ne_bytes());
                wqe(Operation::Atomic(at(word), atomic), &split(random, into, 8))
            }
            kind => {
                let (write, from) = (kind % 2 == 0, ZONE + low);
                let into = if write { target } else { self.allocate(peer, len) };
                self.store(peer, into, &self.load(side, from, len));
                if !write || immediate.is_some() {
                    self.recvs[peer].push(if write { vec![] } else { split(random, into, len) });
                    self.received[peer].push(Ok(Received {
                        invalidated: None,
                        write,
                        len,
                        immediate,
                        solicited,
                        origin: None,
                    }));
                }
                let operation = match write {
                    true => Operation::Write(at(into), immediate),
                    false => Operation::Send(immediate),
                };
                let inline = if random.bool() { len.min(600) } else { 0 };
                let sges = split(random, from + u64::from(inline), len - inline);
                SendWqe { inline: self.load(side, from, inline), ..wqe(operation, &sges) }
            }
        };
        SendWqe { fence, solicited, ..posted }
    }
}

fn run_programs(seed: u64, faults: Faults) {
    const WQES: usize = 80;
    let random = &mut Rng::with_seed(seed);
    let mut setup = Setup { memory: MEMORY, faults, ..Setup::default() };
    setup.buffer = random.choice([0, 4_000, 30_000, 1 << 20]).unwrap();
    setup.config.send_depth = random.choice([1, 5, 256]).unwrap();
    setup.sending.psn = Psn::new(random.u32(..500).wrapping_neg());
    setup.sending.read_depth = random.choice([1, 2, 16]).unwrap();
    setup.sending.timeout = 20;
    (setup.receiving.psn, setup.receiving.read_depth) =
        (setup.sending.psn, setup.sending.read_depth);
    let mut rig = Rig::new(setup);
    let mut reference = Reference {
        memory: [A, B].map(|side| rig.host(side).memory.clone()),
        unused: [2 * ZONE; 2],
        received: Default::default(),
        recvs: Default::default(),
    };

    for turn in 0..2 * WQES {
        let side = turn % 2;
        let wqe = reference.invent(random, side);
        rig.post(side, wqe);
        if random.u8(..3) == 0 || turn >= 2 * WQES - 2 {
            let peer = 1 - side;
            reference.recvs[peer].drain(..).for_each(|sges| rig.post_recv(peer, &sges));
        }
        for _ in 0..random.choice([0, 0, 3, 40]).unwrap() {
            rig.step();
        }
    }
    rig.run();

    for side in [A, B] {
        assert_eq!(rig.statuses(side), [Status::Success; WQES], "{:#?}", rig.sides);
        let host = rig.host(side);
        let received: Vec<_> = host.received.iter().map(|completion| completion.outcome).collect();
        assert_eq!(received, reference.received[side]);
        assert!(host.memory == reference.memory[side], "the memory of side {side} differs");
        if faults == Faults::default() && setup.buffer < 1 << 20 {
            let counters = rig.sides[side].counters();
            assert_eq!(
                (counters.probes, counters.timeouts),
                (0, 0),
                "a clean cable needs no timer"
            );
        }
    }
}

fn chance() -> impl Strategy<Value = f64> {
    prop::sample::select(&[0.0, 0.01, 0.1, 0.3][..])
}

proptest! {
    #![proptest_config(crate::wire::seeded())]

    #[test]
    fn every_operation_happens_once_on_a_clean_cable(seed: u64) {
        run_programs(seed, Faults::default());
    }

    #[test]
    fn every_operation_happens_once_on_a_faulty_cable(
        seed: u64,
        chances in (chance(), chance(), chance()),
    ) {
        let mut faults = Faults::default();
        (faults.seed, (faults.loss, faults.duplication, faults.reordering)) = (seed, chances);
        run_programs(seed, faults);
    }

    /// A peer may say anything. Whatever it says, each WQE ends once, and then all is quiet.
    #[test]
    fn forged_packets_cause_no_panic_and_no_hang(
        seed: u64,
        forged in prop::collection::vec((headers(), -3..12i32, 0..6usize, 0..20usize), 1..30),
    ) {
        let random = &mut Rng::with_seed(seed);
        let mut setup = Setup { memory: MEMORY, ..Setup::default() };
        setup.sending.rnr_retries = 2;
        let mut rig = Rig::new(setup);
        let mut reference = Reference {
            memory: [vec![0; MEMORY], vec![0; MEMORY]],
            unused: [2 * ZONE; 2],
            received: Default::default(),
            recvs: Default::default(),
        };
        for &(mut header, offset, size, steps) in &forged {
            rig.post(A, reference.invent(random, A));
            rig.post_recv(B, &[sge(0, 1 << 15)]);
            (0..steps).for_each(|_| _ = rig.step());
            header.psn = rig.sides[B].status(QPN).unwrap().recv_psn.after(offset.min(4) as u32);
            (header.dest_qp, header.pkey) = (QPN, 0xFFFF);
            let packet = packet(&header, &vec![7; [0, 0, 0, 8, 256, 257][size]]);
            let side = random.usize(..2);
            rig.sides[side].handle_packet(rig.now, &GIDS[1 - side], &GIDS[side], 0, &packet);
        }
        rig.run();
        assert_eq!(rig.statuses(A).len(), forged.len());
    }
}
