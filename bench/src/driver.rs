//! The verbs layer, as `peers/verbs.c` drives libibverbs.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bellpull::verbs::{
    self, Access, AddressHandle, Buffer, CompletionQueue, CqOptions, DatagramQueuePair, Device,
    DeviceOptions, ProtectionDomain, QpId, QpOptions, QueuePair, Region, Registration, Remote,
    Request, SharedReceiveQueue, SrqOptions,
};

use crate::doorbells::Doorbells;
use crate::{COUNTED, clock};

const DEPTH: u32 = 4096;
const ROUND: u64 = 128;
const HALF: usize = 8 * DEPTH as usize;
const QKEY: u32 = 1;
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

    fn count_datagram(qp: &mut DatagramQueuePair<'_>, work: &Work<'_>, to: &AddressHandle) -> bellpull::Result<()> {
        let &Work { count, len, local, .. } = work;
        for i in 0..count {
            let at = 8 * i as usize;
            qp.post(Request::send(local.source(at..at + len)?).id(i), to)?;
        }
        Ok(())
    }

    fn count_received(cq: &mut CompletionQueue, buffers: &mut [Option<Buffer>]) -> Result<u64> {
        let mut sum = 0;
        for buffer in buffers {
            let Some(done) = cq.poll()? else { return Err(anyhow!("a completion is missing")) };
            assert!(done.status.is_success());
            sum += done.id + u64::from(done.len);
            *buffer = done.buffer;
        }
        Ok(sum)
    }

    fn count_burst(cq: &mut CompletionQueue, buffers: &mut [Option<Buffer>]) -> Result<u64> {
        let mut sum = 0;
        for buffer in buffers {
            let Some(done) = cq.poll_receive()? else { return Err(anyhow!("a completion is missing")) };
            assert!(done.status.is_success());
            sum += done.id + u64::from(done.len);
            *buffer = done.buffer;
        }
        Ok(sum)
    }

    fn count_heard_burst(cq: &mut CompletionQueue, buffers: &mut [Option<Buffer>]) -> Result<u64> {
        let mut sum = 0;
        for buffer in buffers {
            let Some(done) = cq.poll_receive()? else { return Err(anyhow!("a completion is missing")) };
            let Some(sender) = done.sender() else { return Err(anyhow!("a receive has failed")) };
            sum += done.id + u64::from(done.len) + u64::from(sender.number);
            *buffer = done.buffer;
        }
        Ok(sum)
    }

    fn count_heard(cq: &mut CompletionQueue, buffers: &mut [Option<Buffer>]) -> Result<u64> {
        let mut sum = 0;
        for buffer in buffers {
            let Some(done) = cq.poll()? else { return Err(anyhow!("a completion is missing")) };
            // Only a success has one.
            let Some(sender) = done.sender() else { return Err(anyhow!("a receive has failed")) };
            sum += done.id + u64::from(done.len) + u64::from(sender.number);
            *buffer = done.buffer;
        }
        Ok(sum)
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

type Poll = fn(&mut CompletionQueue, &mut [Option<Buffer>]) -> Result<u64>;

const LOOPS: [Loop; 6] =
    [count_inline, count_variable, count_batch, count_write, count_read, count_add];

/// A queue pair, and its completion queue.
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

    fn cq(&self) -> Result<CompletionQueue> {
        Ok(self.device.create_cq(&CqOptions::with_depth(4 * DEPTH))?)
    }

    /// A lane that is connected to another queue pair of its completion queue.
    fn lane(&self) -> Result<Lane> {
        let (mut cq, options) = (self.cq()?, options(1));
        let ends = [cq.create_qp(&self.domain, &options)?, cq.create_qp(&self.domain, &options)?];
        for (near, far) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            let far = cq.qp(far)?.endpoint().clone();
            cq.qp(near)?.connect(&far)?;
        }
        Ok(Lane { cq, qp: ends[0] })
    }

    /// A sender, and a receiver with a shared queue to which `count` words are posted.
    fn shared_lanes(
        &self,
        count: u64,
        before_posting: impl FnOnce() -> Result<()>,
    ) -> Result<[Lane; 2]> {
        let (mut near, mut far, mut options) = (self.cq()?, self.cq()?, options(1));
        let sender = near.create_qp(&self.domain, &options)?;
        let srq = far.create_srq(&self.domain, &SrqOptions::with_depth(DEPTH))?;
        options.srq = Some(srq);
        let receiver = far.create_qp(&self.domain, &options)?;
        near.qp(sender)?.connect(far.qp(receiver)?.endpoint())?;
        far.qp(receiver)?.connect(near.qp(sender)?.endpoint())?;
        let pool = self.domain.create_buffers(count as usize, 8)?;
        let mut buffers = Vec::from_iter(std::iter::from_fn(|| pool.take()));
        before_posting()?;
        count_shared(&mut far.srq(srq)?, black_box(&mut buffers))?;
        Ok([Lane { cq: near, qp: sender }, Lane { cq: far, qp: receiver }])
    }

    /// A sender, a receiver to which `count` words are posted, and the way from one to the other.
    fn datagram_lanes(&self, count: u64) -> Result<([Lane; 2], AddressHandle)> {
        let lane = || {
            let mut cq = self.cq()?;
            anyhow::Ok(Lane { qp: cq.create_datagram_qp(&self.domain, &options(DEPTH), QKEY)?, cq })
        };
        let (mut near, mut far) = (lane()?, lane()?);
        let (mut receiver, pool) =
            (far.datagrams()?, self.domain.create_datagram_buffers(count as usize, 8)?);
        for (i, buffer) in (0..).zip(std::iter::from_fn(|| pool.take())) {
            receiver.post_receive(i, buffer)?;
        }
        let to = near.datagrams()?.resolve(receiver.endpoint(), QKEY)?;
        Ok(([near, far], to))
    }

    fn work(&self, count: u64) -> Work<'_> {
        let to = self.registration.remote().at(HALF as u64);
        Work { count, len: 8, bytes: &self.bytes, local: &self.registration, to }
    }

    fn run(&self, lane: &mut Lane, post: Loop, count: u64) -> Result<()> {
        Ok(post(&mut lane.cq.qp(lane.qp)?, black_box(&self.work(count)))?)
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

fn options(receive_depth: u32) -> QpOptions {
    let mut options = QpOptions::default();
    (options.limits.send_depth, options.limits.receive_depth) = (DEPTH, receive_depth);
    options
}

impl Lane {
    fn datagrams(&mut self) -> Result<DatagramQueuePair<'_>> {
        Ok(self.cq.datagram_qp(self.qp)?)
    }

    /// Waits for the receives of `ROUND` words, each of which must hold its own number.
    fn await_words(&mut self) -> Result<()> {
        for i in 0..ROUND {
            let done = self.cq.wait(PATIENCE)?.context("no completion came")?;
            let arrived = done.buffer.is_some_and(|word| *word == i.to_ne_bytes());
            ensure!(done.id == i && arrived, "word {i} has not arrived");
        }
        Ok(())
    }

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
    let ([mut sender, _receiver], to) = rig.datagram_lanes(1)?;
    let _shared = rig.shared_lanes(COUNTED, || Doorbells::find()?.mute())?;
    count_datagram(&mut sender.datagrams()?, black_box(&rig.work(COUNTED)), &to)?;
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

/// Each message is polled with its length, and a datagram with its sender's number too.
pub fn receives() -> Result<()> {
    poll_receives(count_received, count_heard)
}

/// The same by `poll_receive`.
pub fn bursts() -> Result<()> {
    poll_receives(count_burst, count_heard_burst)
}

fn poll_receives(shared: Poll, datagrams: Poll) -> Result<()> {
    let rig = Rig::new()?;
    let ([mut client, mut server], mut other) =
        (rig.shared_lanes(COUNTED, || Ok(()))?, rig.lane()?);
    let ([mut sender, mut receiver], to) = rig.datagram_lanes(COUNTED)?;
    for i in 0..COUNTED {
        client.cq.qp(client.qp)?.post(Request::send(&i.to_ne_bytes()))?;
        sender.datagrams()?.post(Request::send(&i.to_ne_bytes()), &to)?;
        // No socket may overflow, since nothing sends a datagram again.
        if i % 32 == 31 {
            rig.drain(&mut other)?;
        }
    }
    rig.drain(&mut client)?;
    rig.drain(&mut other)?;
    Doorbells::find()?.mute()?;
    let (sum, number) =
        ((8..COUNTED + 8).sum::<u64>(), u64::from(sender.datagrams()?.endpoint().number));
    let slots = || Vec::from_iter((0..COUNTED).map(|_| None));
    ensure!(shared(&mut server.cq, black_box(&mut slots()))? == sum);
    ensure!(datagrams(&mut receiver.cq, black_box(&mut slots()))? == sum + COUNTED * number);
    Ok(())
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
    let [mut client, mut server] = rig.shared_lanes(ROUND, || Ok(()))?;
    for i in 0..ROUND {
        client.cq.qp(client.qp)?.post(Request::send(&i.to_ne_bytes()))?;
    }
    server.await_words()?;

    let ([mut sender, mut receiver], to) = rig.datagram_lanes(ROUND)?;
    rig.region.write(0, &rig.bytes)?;
    count_datagram(&mut sender.datagrams()?, &rig.work(ROUND), &to)?;
    receiver.await_words()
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
