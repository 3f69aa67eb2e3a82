//! Long runs, in which every ring and every counter wraps.

use bellpull::verbs::{Access, CqOptions, Mtu, Operation, QpOptions, Request};
use bellpull_tests::{Outcome, assert_same, pattern};

use crate::rig::{ALL_RIGHTS, End, Memory, Rig};

const DEPTH: usize = 7;
/// The memory of one request: three packets, and whole words.
const SLOT: usize = 768;

fn short_rings(qp: &mut QpOptions) {
    (qp.limits.send_depth, qp.limits.receive_depth) = (DEPTH as u32, DEPTH as u32);
    (qp.limits.send_segments, qp.path_settings.mtu) = (3, Some(Mtu::MIN));
}

/// Gives the end a completion queue that is no deeper than it must be.
fn with_short_cq(mut end: End, options: &QpOptions) -> Outcome<End> {
    let depth = options.limits.send_depth + options.limits.receive_depth;
    end.cq = end.device.create_cq(&CqOptions::with_depth(depth))?;
    end.id = end.cq.create_qp(&end.domain, options)?;
    Ok(end)
}

/// Random requests from one end, and what they should do to the memory at both.
struct Mix {
    random: fastrand::Rng,
    local: Memory,
    remote: Memory,
    local_model: Vec<u8>,
    remote_model: Vec<u8>,
    sends: Vec<(u64, Operation, usize)>,
    receives: Vec<(u64, Operation, usize)>,
}

impl Mix {
    fn new(a: &End, b: &End, seed: u64) -> Outcome<Self> {
        let (local_model, remote_model) = (pattern(seed, DEPTH * SLOT), vec![0; DEPTH * SLOT]);
        let local = a.memory(&local_model, Access::NONE)?;
        let remote = b.memory(&remote_model, ALL_RIGHTS)?;
        let (random, sends, receives) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
        Ok(Self { random, local, remote, local_model, remote_model, sends, receives })
    }

    /// Posts up to a ring of requests, each on memory of its own, and checks how they end.
    fn round(&mut self, a: &mut End, b: &mut End) -> Outcome {
        self.random.fill(&mut self.local_model);
        self.local.region.write(0, &self.local_model)?;
        let count = self.random.usize(1..DEPTH);
        for slot in 0..count {
            self.post(a, b, slot)?;
        }
        a.qp().post(Request::read(
            self.local.sink(DEPTH * SLOT - 1..)?,
            self.remote.remote().at((DEPTH * SLOT - 1) as u64),
        ))?;
        self.local_model[DEPTH * SLOT - 1] = 0;
        self.sends.push((0, Operation::Read, 1));

        self.sends.drain(..).for_each(|(id, operation, len)| drop(a.expect(id, operation, len)));
        self.receives.drain(..).for_each(|(id, operation, len)| drop(b.expect(id, operation, len)));
        assert_same(&self.local.bytes(), &self.local_model, "the requester's memory");
        assert_same(&self.remote.bytes(), &self.remote_model, "the responder's memory");
        Ok(())
    }

    fn post(&mut self, a: &mut End, b: &mut End, slot: usize) -> Outcome {
        let (at, id, signaled) = (slot * SLOT, self.random.u64(..), self.random.bool());
        let kind = self.random.u8(..if a.has_atomics() { 8 } else { 6 });
        let len = match kind {
            0 | 1 => self.random.usize(..=64),
            2..6 => self.random.usize(..=SLOT),
            _ => 8,
        };
        let (range, there) = (at..at + len, self.remote.remote().at(at as u64));
        let (local, remote) =
            (&mut self.local_model[range.clone()], &mut self.remote_model[range.clone()]);
        let (source, sink) = (self.local.source(range.clone())?, self.local.sink(range.clone())?);
        let cuts = [at, at + len / 3, at + len / 2, at + len];
        let gather =
            [0, 1, 2].map(|index| self.local.source(cuts[index]..cuts[index + 1]).unwrap());
        if matches!(kind, 1 | 3 | 4) {
            b.qp().post_receive(!id, self.remote.sink(range)?)?;
            let operation = if kind == 4 { Operation::ReceiveWrite } else { Operation::Receive };
            self.receives.push((!id, operation, len));
        }

        macro_rules! post {
            ($operation:ident, $request:expr) => {{
                a.qp().post($request.id(id).signaled(signaled))?;
                self.sends.extend(signaled.then_some((id, Operation::$operation, len)));
            }};
        }
        let word =
            || Ok::<_, std::array::TryFromSliceError>(u64::from_ne_bytes(remote[..].try_into()?));
        match kind {
            0 => post!(Write, Request::write(&local[..], there)),
            1 => post!(Send, Request::send(&local[..])),
            2 => post!(Write, Request::write(&gather, there)),
            3 => post!(Send, Request::send(source)),
            4 => post!(WriteWithImmediate, Request::write_with_immediate(source, there, 1)),
            5 => post!(Read, Request::read(sink, there)),
            6 => post!(FetchAdd, Request::fetch_add(sink, there, id)),
            _ => post!(CompareSwap, Request::compare_swap(sink, there, word()?, id)),
        }
        match kind {
            0..5 => remote.copy_from_slice(local),
            5 => local.copy_from_slice(remote),
            _ => {
                let new = if kind == 6 { word()?.wrapping_add(id) } else { id };
                local.copy_from_slice(remote);
                remote.copy_from_slice(&new.to_ne_bytes());
            }
        }
        Ok(())
    }
}

pub fn mixed_requests_on_short_rings(rig: &Rig) -> Outcome {
    let mut options = QpOptions::default();
    short_rings(&mut options);
    let mut a =
        rig.near.within(|| with_short_cq(End::new(rig.near.open()?, &options)?, &options))?;
    let mut b = rig.far.end(short_rings)?;
    a.connect(&mut b)?;
    let (mut out, mut back) = (Mix::new(&a, &b, 1)?, Mix::new(&b, &a, 2)?);
    for round in 0..150 {
        out.round(&mut a, &mut b)?;
        if round % 8 == 0 {
            back.round(&mut b, &mut a)?;
        }
    }
    Ok(())
}

/// The 24-bit sequence number wraps in a different request, or packet of one, each time.
pub fn psn_wrap(rig: &Rig) -> Outcome {
    for before in 0..12 {
        let (mut a, mut b) = rig.pair_with(|qp| {
            short_rings(qp);
            qp.first_psn = Some(0xFF_FFFF - before);
        })?;
        assert_eq!(a.qp().endpoint().psn, 0xFF_FFFF - before);
        let mut mix = Mix::new(&a, &b, (before / 3).into())?;
        (0..6).try_for_each(|_| mix.round(&mut a, &mut b))?;
    }
    Ok(())
}

/// NICs count the entries of a send or receive queue in 16 bits.
pub fn sixteen_bit_counters(rig: &Rig) -> Outcome {
    const BURST: u64 = 100;
    let (mut a, mut b) = rig.pair()?;
    for first in (0..(1 << 16) + 5 * BURST).step_by(BURST as usize) {
        let (ids, last) = (first..first + BURST, first + BURST - 1);
        ids.clone().try_for_each(|id| b.qp().post_receive(id, ()))?;
        let mut qp = a.qp();
        let mut batch = qp.batch();
        for id in ids.clone() {
            batch.post(Request::send_with_immediate((), id as u32).id(id).signaled(id == last))?;
        }
        batch.ring();
        a.expect(last, Operation::SendWithImmediate, 0);
        for id in ids {
            assert_eq!(b.expect(id, Operation::Receive, 0).immediate, Some(id as u32));
        }
    }
    Ok(())
}
