//! Once its pools have grown, a worker allocates nothing: for any operation, however it is run.

use std::time::Duration;

use bellpull::{
    Counter, Event, Layout, Op, OpKind, Pages, Peer, PeerId, Reduce, RemoteKey, Request, Signal,
    Worker,
};
use bellpull_tests::{Outcome, PATIENCE, allocations_in};

use crate::rig::{Origin, Setting, Target, poll_until, rounds};

/// Long enough to be striped, and to need several of the largest bounce buffers. An emulated CPU
/// moves a tenth of it.
const LONG: usize = 300 << 10;
/// The first and the last are connections to the same target, and so share a key.
const PEERS: usize = 3;

/// How an operation is run, and how its end is learned.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Completion {
    Wait,
    WaitWithDeadline,
    PeerFlush,
    StartedFlush,
    WorkerFlush,
    Batch,
    Fence,
    Counter,
    Request,
    TestedRequest,
    DroppedRequest,
    Event,
    IgnoredEvent,
}
use Completion as By;

const COMPLETIONS: [Completion; 13] = [
    By::Wait,
    By::WaitWithDeadline,
    By::PeerFlush,
    By::StartedFlush,
    By::WorkerFlush,
    By::Batch,
    By::Fence,
    By::Counter,
    By::Request,
    By::TestedRequest,
    By::DroppedRequest,
    By::Event,
    By::IgnoredEvent,
];

/// The operations of one round, of one kind, that have yet to be completed.
struct Round<T: bellpull::Outcome> {
    by: Completion,
    counter: Counter,
    counted: u64,
    requests: Vec<Request<T>>,
}

impl<T: bellpull::Outcome> Round<T> {
    fn run(&mut self, operation: Op<'_, impl OpKind<Output = T>>) -> Result<(), T::Error> {
        match self.by {
            By::Wait => drop(operation.wait()?),
            By::WaitWithDeadline => drop(operation.within(PATIENCE).wait()?),
            By::PeerFlush | By::StartedFlush | By::WorkerFlush | By::Batch | By::Fence => {
                operation.post()?;
            }
            By::Counter => {
                operation.count(&self.counter)?;
                self.counted += 1;
            }
            By::Request | By::TestedRequest => self.requests.push(operation.start()?),
            By::DroppedRequest => drop(operation.start()?),
            By::Event | By::IgnoredEvent => {
                self.requests.push(operation.start_as(self.requests.len() as u64)?);
            }
        }
        Ok(())
    }

    fn complete(&mut self, worker: &mut Worker, peers: &[(PeerId, RemoteKey)]) -> Outcome {
        for &(id, _) in peers {
            match self.by {
                By::PeerFlush | By::Batch | By::Fence => worker.peer(id)?.flush()?,
                By::StartedFlush => {
                    let flush = worker.peer(id)?.start_flush();
                    worker.wait(flush)?;
                }
                By::WorkerFlush | By::DroppedRequest => worker.flush()?,
                By::Counter => worker.wait_for_count(&self.counter, self.counted)?,
                By::Event => assert!(matches!(worker.next_event(PATIENCE), Some(Event::Ended(_)))),
                _ => {}
            }
        }
        for request in self.requests.drain(..) {
            if self.by == By::TestedRequest {
                poll_until(worker, |worker| worker.test(&request));
            }
            worker.wait(request)?;
        }
        Ok(())
    }
}

struct Rig {
    worker: Worker,
    peers: [(PeerId, RemoteKey); PEERS],
    /// The rounds in the shortest stretch that must be free of allocations.
    stretch: usize,
    /// Each operation and completion that went on allocating.
    allocating: Vec<String>,
    _targets: [Target; 2],
}

impl Rig {
    fn new(setting: &Setting, stretch: usize) -> Outcome<Self> {
        let targets = [setting.target(LONG)?, setting.target(LONG)?];
        let Origin { mut worker, id, key, .. } = setting.origin(targets[0].server.local_addr())?;
        let mut connect = |target: &Target| -> Outcome<_> {
            let id = worker.connect_with(target.server.local_addr(), &setting.peer)?;
            Ok((id, worker.peer(id)?.look_up("memory")?))
        };
        let peers = [(id, key), connect(&targets[1])?, connect(&targets[0])?];
        let stretch = rounds(stretch);
        Ok(Self { worker, peers, stretch, allocating: Vec::new(), _targets: targets })
    }

    /// Runs rounds of one operation on each peer, for each completion in turn.
    fn check<T: bellpull::Outcome>(
        &mut self,
        name: &str,
        mut operate: impl FnMut(&mut Peer<'_>, &RemoteKey, &mut Round<T>) -> Result<(), T::Error>,
    ) -> Outcome {
        let Self { worker, peers, .. } = self;
        for by in COMPLETIONS {
            while worker.next_event(Duration::ZERO).is_some() {}
            let (counter, requests) = (worker.counter(), Vec::with_capacity(PEERS));
            let mut round = Round { by, counter, counted: 0, requests };
            let is_steady = settles(self.stretch, || {
                for (id, key) in &*peers {
                    let mut peer = worker.peer(*id)?;
                    match by {
                        By::Batch => peer.batch(|peer| operate(peer, key, &mut round))?,
                        By::Fence => {
                            operate(&mut peer, key, &mut round)?;
                            peer.fence()?;
                            operate(&mut peer, key, &mut round)?;
                        }
                        _ => operate(&mut peer, key, &mut round)?,
                    }
                }
                round.complete(worker, peers)
            })?;
            if !is_steady {
                self.allocating.push(format!("{name} by {by:?}"));
            }
        }
        Ok(())
    }

    fn assert_that_nothing_allocated(self) -> Outcome {
        assert!(self.allocating.is_empty(), "these go on allocating: {:#?}", self.allocating);
        Ok(())
    }
}

/// Whether `round` stops allocating.
///
/// A pool grows when more is in flight than ever before, and timing decides in which round that
/// is. The queue of events that nobody takes grows for hundreds of operations, up to its bound.
/// So this looks for a stretch of rounds with no allocation. Each stretch is as long as all before
/// it, so that a list which grows without end, by doubling, allocates in every one.
fn settles(shortest: usize, mut round: impl FnMut() -> Outcome) -> Outcome<bool> {
    let mut run = |count| (0..count).try_for_each(|_| round());
    run(shortest)?;
    for doublings in 0..10 {
        if allocations_in(|| run(shortest << doublings))? == 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Checks each operation, which is an expression in the peer and its key.
macro_rules! check {
    ($rig:ident, |$peer:ident, $key:ident| $($operation:expr;)*) => {$(
        $rig.check(stringify!($operation), |$peer, $key, round| round.run($operation))?;
    )*};
}

pub fn transfers(setting: &Setting) -> Outcome {
    let mut rig = Rig::new(&setting.with(|setting| setting.peer.queue_pairs = 2), 2)?;
    let engine = rig.worker.engine().clone();
    let (local, mut bytes) = (engine.allocate(rounds(LONG))?, vec![1u8; rounds(LONG)]);
    let (short, long) = (local.span(..1000)?, local.span(..)?);
    // A dropped request may keep its buffer for a while after it has ended.
    let pool = engine.create_buffers(1024, 1000)?;
    let buffer = || pool.take().expect("the buffers return to their pool");
    let (column, row) = (Layout::strided(4, 100, 200), Layout::contiguous(400));
    let (pages, frozen) = (Pages::new(&[3, 0, 1], 200, 250), buffer().freeze());
    let (mut first, mut second) = ([0u8; 8], [0u8; 3000]);
    check! { rig, |peer, key|
        peer.put(key, 0, 1u64);
        peer.put(key, 0, &bytes[..50]);
        // A small bounce buffer, a large one, and several.
        peer.put(key, 0, &bytes[..1000]);
        peer.put(key, 0, &bytes[..5000]);
        peer.put(key, 0, &bytes[..]);
        peer.put(key, 0, short);
        peer.put(key, 0, long);
        peer.put(key, 0, buffer());
        peer.put(key, 0, &frozen);
        peer.put_pages(key, 0, pages, short, pages);
        peer.put_strided(key, 0, column, &bytes[..400], row);
        peer.put_strided(key, 0, row, short, column);
        peer.put_vectored(key, &[(0, &bytes[..8]), (4000, &bytes[..3000])]);
        peer.put_vectored(key, &[(0, short), (4000, short)]);
        peer.put_with_signal(key, 8, 1u64, Signal::set(key, 0, 1));
        peer.put_with_signal(key, 8, short, Signal::set(key, 0, 1));
        peer.signal(Signal::set(key, 0, 1));

        peer.get_value::<u32>(key, 0);
        peer.get(key, 0, &mut bytes[..1000]);
        peer.get(key, 0, &mut bytes[..]);
        peer.get(key, 0, short);
        peer.get(key, 0, long);
        peer.get(key, 0, buffer());
        peer.get_pages(key, 0, pages, short, pages);
        peer.get_strided(key, 0, column, &mut bytes[..400], row);
        peer.get_strided(key, 0, row, short, column);
        peer.get_vectored(key, &mut [(0, &mut first[..]), (4000, &mut second[..])]);
        peer.get_vectored(key, &mut [(0, short), (4000, short)]);
    }
    rig.assert_that_nothing_allocated()
}

pub fn atomics(setting: &Setting) -> Outcome {
    let mut rig = Rig::new(setting, 2)?;
    check! { rig, |peer, key|
        peer.fetch_add(key, 0, 1);
        peer.compare_swap(key, 0, 1, 2);
        peer.atomic(key, 0, Reduce::Xor, 1u32);
        peer.atomic_compare_swap(key, 0, 1u16, 2);
        peer.accumulate(key, 64, Reduce::Sum, &[1.0; 40]);
        peer.put_with_signal(key, 8, 1u64, Signal::add(key, 0, 1));
        peer.signal(Signal::add(key, 0, 1));
    }
    rig.assert_that_nothing_allocated()?;

    let mut rig = Rig::new(&setting.locked(), 2)?;
    check! { rig, |peer, key| peer.accumulate(key, 0, Reduce::Sum, &[1.0; 1000]); }
    rig.assert_that_nothing_allocated()
}

/// Some housekeeping, such as shedding events that nobody takes, comes only once in hundreds of
/// operations.
pub fn over_a_long_run(setting: &Setting) -> Outcome {
    let mut rig = Rig::new(setting, 100)?;
    check! { rig, |peer, key| peer.put(key, 0, 1u64); }
    rig.assert_that_nothing_allocated()
}
