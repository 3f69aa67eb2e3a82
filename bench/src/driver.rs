//! The verbs layer, as `peers/verbs.c` drives libibverbs.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bellpull::verbs::{
    self, Access, Buffer, CompletionQueue, CqOptions, Device, DeviceOptions, ProtectionDomain,
    QpId, QpOptions, QueuePair, Region, Registration, Remote, Request, SharedReceiveQueue,
    SrqOptions,
};

use crate::doorbells::Doorbells;
use crate::{COUNTED, clock};

const DEPTH: u32 = 4096;
const ROUND: u64 = 128;
const HALF: usize = 8 * DEPTH as usize;
const PATIENCE: Duration = Duration::from_secs(30);

/// What every loop is given, at run time. Operation `i` moves word `i`.
struct Work<'a> {
    count: u64,
    len: usize,
    /// The local words, which are also in `local`.
    bytes: &'a [u8],
    local: &'a Registration,
    to: Remote,
}

type Loop = fn(&mut QueuePair<'_>, &Work<'_>) -> bellpull::Result<()>;

macro_rules! counted {
    ($($function:item)*) => {$(
        #[inline(never)]
        // SAFETY: no other symbol starts with `count_`.
        #[unsafe(no_mangle)]
        $function
    )*};
}
pub(crate) use counted;

counted! {
    fn count_inline(qp: &mut QueuePair<'_>, work: &Work<'_>) -> bellpull::Result<()> {
        let &Work { count, to, .. } = work;
        for i in 0..count {
            qp.post(Request::write(&i.to_ne_bytes(), to.at(8 * i)).id(i))?;
        }
        Ok(())
    }

    fn count_variable(qp: &mut QueuePair<'_>, work: &Work<'_>) -> bellpull::Result<()> {
        let &Work { count, to, bytes, .. } = work;
        for (i, data) in (0..count).zip(bytes.chunks_exact(8)) {
            // Read anew each time, so that no test of it can leave the loop.
            // SAFETY: a reference is valid for reads.
            let len = unsafe { std::ptr::read_volatile(&work.len) };
            qp.post(Request::write(&data[..len], to.at(8 * i)).id(i))?;
        }
        Ok(())
    }

    fn count_batch(qp: &mut QueuePair<'_>, work: &Work<'_>) -> bellpull::Result<()> {
        let &Work { count, to, .. } = work;
        for round in 0..count / 16 {
            let (mut batch, last) = (qp.batch(), 16 * round + 15);
            for i in 16 * round..last {
                batch.post(Request::write(&i.to_ne_bytes(), to.at(8 * i)).id(i).signaled(false))?;
            }
            batch.post(Request::write(&last.to_ne_bytes(), to.at(8 * last)).id(last))?;
            batch.ring();
        }
        Ok(())
    }

    fn count_write(qp: &mut QueuePair<'_>, work: &Work<'_>) -> bellpull::Result<()> {
        let &Work { count, len, local, to, .. } = work;
        for i in 0..count {
            let at = 8 * i as usize;
            qp.post(Request::write(local.source(at..at + len)?, to.at(8 * i)).id(i))?;
        }
        Ok(())
    }

    fn count_read(qp: &mut QueuePair<'_>, work: &Work<'_>) -> bellpull::Result<()> {
        let &Work { count, len, local, to, .. } = work;
        for i in 0..count {
            let at = 8 * i as usize;
            qp.post(Request::read(local.sink(at..at + len)?, to.at(8 * i)).id(i))?;
        }
        Ok(())
    }

    fn count_add(qp: &mut QueuePair<'_>, work: &Work<'_>) -> bellpull::Result<()> {
        let &Work { count, local, to, .. } = work;
        for i in 0..count {
            let at = 8 * i as usize;
            qp.post(Request::fetch_add(local.sink(at..at + 8)?, to.at(8 * i), i).id(i))?;
        }
        Ok(())
    }

    fn count_shared(srq: &mut SharedReceiveQueue<'_>, buffers: &mut Vec<Buffer>) -> bellpull::Result<()> {
        for (i, buffer) in (0..).zip(buffers.drain(..)) {
            srq.post_receive(i, buffer)?;
        }
        Ok(())
    }

    fn count_poll(cq: &mut CompletionQueue, count: u64) -> Result<u64> {
        let mut ids = 0;
        for _ in 0..count {
            let Some(done) = cq.poll()? else { return Err(anyhow!("a completion is missing")) };
            assert!(done.status.is_success());
            ids += done.id;
        }
        Ok(ids)
    }

    fn count_empty(cq: &mut CompletionQueue, count: u64) -> Result<()> {
        for _ in 0..count {
            ensure!(cq.poll()?.is_none(), "the queue is not empty");
        }
        Ok(())
    }
}

const LOOPS: [Loop; 6] =
    [count_inline, count_variable, count_batch, count_write, count_read, count_add];

/// A queue pair that is connected to another of the same device.
struct Lane {
    cq: CompletionQueue,
    qp: QpId,
}

/// The first half of the region is local, and the second remote.
struct Rig {
    device: Device,
    domain: ProtectionDomain,
    region: Region,
    registration: Registration,
    bytes: Vec<u8>,
}

impl Rig {
    fn new() -> Result<Self> {
        let device = verbs::open(&DeviceOptions::default())?;
        let (domain, region) = (device.create_pd()?, Region::new(2 * HALF)?);
        let registration =
            domain.register(&region, .., Access::READ | Access::WRITE | Access::ATOMIC)?;
        let bytes = (0..DEPTH.into()).flat_map(u64::to_ne_bytes).collect();
        Ok(Self { device, domain, region, registration, bytes })
    }

    fn lane(&self) -> Result<Lane> {
        self.lane_on(
            self.device.create_cq(&CqOptions::with_depth(4 * DEPTH))?,
            QpOptions::default(),
        )
    }

    /// A lane with a shared receive queue, to which `count` words are posted.
    fn shared_lane(&self, count: u64, before_posting: impl FnOnce() -> Result<()>) -> Result<Lane> {
        let mut cq = self.device.create_cq(&CqOptions::with_depth(4 * DEPTH))?;
        let srq = cq.create_srq(&self.domain, &SrqOptions::with_depth(DEPTH))?;
        let mut options = QpOptions::default();
        options.srq = Some(srq);
        let mut lane = self.lane_on(cq, options)?;
        let pool = self.domain.create_buffers(count as usize, 8)?;
        let mut buffers = Vec::from_iter(std::iter::from_fn(|| pool.take()));
        before_posting()?;
        count_shared(&mut lane.cq.srq(srq)?, black_box(&mut buffers))?;
        Ok(lane)
    }

    fn lane_on(&self, mut cq: CompletionQueue, mut options: QpOptions) -> Result<Lane> {
        (options.limits.send_depth, options.limits.receive_depth) = (DEPTH, 1);
        let ends = [cq.create_qp(&self.domain, &options)?, cq.create_qp(&self.domain, &options)?];
        for (near, far) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            let far = cq.qp(far)?.endpoint().clone();
            cq.qp(near)?.connect(&far)?;
        }
        Ok(Lane { cq, qp: ends[0] })
    }

    fn run(&self, lane: &mut Lane, post: Loop, count: u64) -> Result<()> {
        let to = self.registration.remote().at(HALF as u64);
        let work = Work { count, len: 8, bytes: &self.bytes, local: &self.registration, to };
        Ok(post(&mut lane.cq.qp(lane.qp)?, black_box(&work))?)
    }

    /// Posts a read of the last word, which no loop uses. A batch never goes by BlueFlame, so its
    /// doorbell also stands for any that the model has missed.
    fn post_marker(&self, lane: &mut Lane) -> Result<()> {
        let (into, from) = (self.registration.sink(HALF - 8..HALF)?, self.registration.remote());
        let mut qp = lane.cq.qp(lane.qp)?;
        let mut batch = qp.batch();
        Ok(batch.post(Request::read(into, from.at(2 * HALF as u64 - 8)).id(u64::MAX))?)
    }

    /// Waits until all that the lane has posted is complete.
    fn drain(&self, lane: &mut Lane) -> Result<()> {
        self.post_marker(lane)?;
        lane.await_marker()
    }

    fn verify(&self, at: usize, count: u64) -> Result<()> {
        for i in 0..count {
            let found = self.region.word(at + 8 * i as usize)?.load();
            ensure!(found == i, "word {i} is {found}");
        }
        Ok(())
    }
}

impl Lane {
    fn await_marker(&mut self) -> Result<()> {
        loop {
            let done = self.cq.wait(PATIENCE)?.context("no completion came")?;
            ensure!(done.status.is_success(), "a request failed: {}", done.status);
            if done.id == u64::MAX {
                return Ok(());
            }
        }
    }
}

pub fn posts() -> Result<()> {
    let rig = Rig::new()?;
    let mut lanes = LOOPS.iter().map(|_| rig.lane()).collect::<Result<Vec<_>>>()?;
    let _shared = rig.shared_lane(COUNTED, || Doorbells::find()?.mute())?;
    LOOPS.iter().zip(&mut lanes).try_for_each(|(&post, lane)| rig.run(lane, post, COUNTED))
}

/// Each write has its own entry in the queue, since the next is posted only when it has ended.
pub fn polls() -> Result<()> {
    let rig = Rig::new()?;
    let (mut lane, mut other) = (rig.lane()?, rig.lane()?);
    for i in 0..COUNTED {
        let to = rig.registration.remote().at(HALF as u64 + 8 * i);
        lane.cq.qp(lane.qp)?.post(Request::write(&i.to_ne_bytes(), to).id(i))?;
        rig.drain(&mut other)?;
    }
    rig.drain(&mut other)?;
    Doorbells::find()?.mute()?;
    ensure!(count_poll(&mut lane.cq, black_box(COUNTED))? == (0..COUNTED).sum::<u64>());
    count_empty(&mut lane.cq, black_box(COUNTED))
}

/// Runs the counted loops with the model listening, and checks what they move.
pub fn check() -> Result<()> {
    let rig = Rig::new()?;
    let mut lane = rig.lane()?;
    for post in LOOPS {
        let (from, to) =
            if std::ptr::fn_addr_eq(post, count_read as Loop) { (HALF, 0) } else { (0, HALF) };
        rig.region.write(from, &rig.bytes)?;
        rig.region.write(to, &[0; HALF])?;
        rig.run(&mut lane, post, ROUND)?;
        rig.drain(&mut lane)?;
        rig.verify(to, ROUND)?;
    }
    let Lane { mut cq, qp } = rig.shared_lane(ROUND, || Ok(()))?;
    for i in 0..ROUND {
        cq.qp(qp)?.post(Request::send(&i.to_ne_bytes()).signaled(false))?;
        let done = cq.wait(PATIENCE)?.context("no completion came")?;
        let arrived = done.buffer.is_some_and(|word| *word == i.to_ne_bytes());
        ensure!(done.id == i && arrived, "word {i} has not arrived");
    }
    Ok(())
}

/// The time to post a write and to poll its completion. The model works between the two.
pub fn time() -> Result<()> {
    let rig = Rig::new()?;
    let (mut lane, mut other) = (rig.lane()?, rig.lane()?);
    let doorbells = Doorbells::find()?;
    clock::pin(0)?;
    let mut samples = Vec::new();
    for round in 1..=u64::from(DEPTH) / (ROUND + 2) {
        doorbells.mute()?;
        let posting = clock::time(|| rig.run(&mut lane, count_inline, ROUND))?;
        doorbells.unmute()?;
        rig.region.word(2 * HALF - 8)?.store(round);
        rig.post_marker(&mut lane)?;
        while rig.region.word(HALF - 8)?.load() != round {
            std::thread::sleep(Duration::from_micros(100));
        }
        rig.drain(&mut other)?;
        let polling = clock::time(|| count_poll(&mut lane.cq, black_box(ROUND)).map(drop))?;
        lane.await_marker()?;
        samples.push((posting + polling) / ROUND as f64);
    }
    println!("post_poll {}", clock::percentile(&mut samples, 0.5));
    rig.verify(HALF, ROUND)
}

/// Whole operations, on a device that needs no model.
pub fn live() -> Result<()> {
    let rig = Rig::new()?;
    let mut lane = rig.lane()?;
    let mut run = |post, count, completions| {
        rig.run(&mut lane, post, count)?;
        for _ in 0..completions {
            let done = loop {
                if let Some(done) = lane.cq.poll()? {
                    break done;
                }
            };
            ensure!(done.status.is_success(), "a request failed: {}", done.status);
        }
        Ok(())
    };
    clock::latency("write", 1000, |count| (0..count).try_for_each(|_| run(count_inline, 1, 1)))?;
    clock::throughput("stream", 80 * ROUND, |count| {
        (0..count / ROUND).try_for_each(|_| run(count_batch, ROUND, ROUND / 16))
    })?;
    rig.verify(HALF, ROUND)
}
