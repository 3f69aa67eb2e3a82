//! Shared receive queues. The far end has one, and each near end sends to one of its queue pairs.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bellpull::ErrorKind;
use bellpull::verbs::{
    Access, Buffer, BufferPool, Completion, CqOptions, DeviceEvent, DeviceKind, Fault, Operation,
    PostError, QpId, QpOptions, Request, SharedReceiveQueue, SrqId, SrqOptions, Status,
};
use bellpull_hw_specs::bnxt::DB_INDEX_MASK;
use bellpull_tests::{Outcome, PATIENCE, Stop};

use crate::events::{is_readable, next_event};
use crate::rig::{End, Rig};
use crate::target::Target;
use crate::teardown;

/// Far more than a sender has in flight at once.
const LONG: usize = 4 << 20;

/// An end with a shared queue, and just enough buffers to fill it.
struct Server {
    end: End,
    srq: SrqId,
    pool: BufferPool,
    /// The wr_id of the next receive.
    posted: u64,
}

impl Server {
    fn new(rig: &Rig, depth: u32, size: usize) -> Outcome<Self> {
        Self::on(rig.far.end(|_| {})?, depth, size)
    }

    fn on(mut end: End, depth: u32, size: usize) -> Outcome<Self> {
        let options = SrqOptions::with_depth(depth);
        if end.device.capabilities().max_srq_depth == 0 {
            let refusal = end.cq.create_srq(&end.domain, &options).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unsupported);
            return Err(Stop::HostLacks(refusal.to_string()));
        }
        let srq = end.cq.create_srq(&end.domain, &options)?;
        let pool = end.domain.create_buffers(depth as usize, size)?;
        Ok(Self { end, srq, pool, posted: 0 })
    }

    fn srq(&mut self) -> SharedReceiveQueue<'_> {
        self.end.cq.srq(self.srq).expect("the server's queue")
    }

    fn options(&self) -> QpOptions {
        let mut options = QpOptions::default();
        options.srq = Some(self.srq);
        options
    }

    /// Connects a new end on `client` to a new queue pair of the shared queue.
    fn accept(&mut self, rig: &Rig, client: &Target) -> Outcome<(End, QpId)> {
        self.connect(rig, client.end(|_| {})?)
    }

    /// Accepts two ends of one near device, since the far end of the guest's wire has room for one.
    fn accept_two(&mut self, rig: &Rig) -> Outcome<[(End, QpId); 2]> {
        let first = self.accept(rig, &rig.near)?;
        let device = first.0.device.clone();
        let second = rig.near.within(|| End::new(device, &QpOptions::default()))?;
        Ok([first, self.connect(rig, second)?])
    }

    fn connect(&mut self, rig: &Rig, mut client: End) -> Outcome<(End, QpId)> {
        let (options, end) = (self.options(), &mut self.end);
        end.id = rig.far.within(|| Ok(end.cq.create_qp(&end.domain, &options)?))?;
        client.connect(end)?;
        Ok((client, end.id))
    }

    fn post(&mut self, buffer: Buffer) -> Outcome {
        let id = self.posted;
        self.posted += 1;
        Ok(self.srq().post_receive(id, buffer)?)
    }

    fn fill(&mut self) -> Outcome {
        while let Some(buffer) = self.pool.take() {
            self.post(buffer)?;
        }
        Ok(())
    }

    /// The next completion, which must be this one, and hold a buffer.
    #[track_caller]
    fn expect(&mut self, id: u64, qp: QpId, status: Status) -> Completion {
        let done = self.end.next();
        assert_eq!((done.id, done.queue_pair, done.status), (id, qp, status));
        assert!(done.buffer.is_some(), "{done:?}");
        done
    }

    /// Has `client` send a word, which must arrive in the receive `id`.
    #[track_caller]
    fn exchange(&mut self, (client, qp): &mut (End, QpId), id: u64) -> Outcome {
        client.qp().post(Request::send(&id.to_le_bytes()))?;
        let done = self.expect(id, *qp, Status::Success);
        assert_eq!(done.buffer.unwrap()[..done.len as usize], id.to_le_bytes());
        client.expect(0, Operation::Send, 8);
        Ok(())
    }

    /// Destroys `qps` and the queue, and returns the ids of the receives that were left.
    fn close(mut self, qps: &[QpId]) -> Outcome<Vec<u64>> {
        qps.iter().try_for_each(|&qp| self.end.cq.destroy_qp(qp))?;
        let mut ids = Vec::from_iter(self.end.cq.destroy_srq(self.srq)?.iter().map(|left| left.0));
        self.end.expect_nothing();
        ids.sort_unstable();
        Ok(ids)
    }

    /// Accepts a client that sends the start of a long message, and then stalls. It holds the oldest
    /// receive of the queue, which must be full.
    fn accept_stalled(&mut self, rig: &Rig, depth: u32) -> Outcome<(End, QpId)> {
        let (mut client, qp) = self.accept(rig, &rig.near.clone().stalling())?;
        self.srq().arm(depth)?;
        let mut message = client.domain.create_buffers(1, LONG)?.take().unwrap();
        message.fill(0xA5);
        client.qp().post(Request::send(message))?;
        let start = Instant::now();
        while !is_readable(&self.end.device, Duration::from_millis(20)) {
            assert!(start.elapsed() < PATIENCE, "the message has not begun");
            client.device.progress();
        }
        assert_eq!(next_event(&self.end.device)?, DeviceEvent::SrqLimitReached(self.srq));
        self.end.expect_nothing();
        Ok((client, qp))
    }
}

/// Every kind of message that takes a receive, and an empty receive too.
pub fn queue_pairs_take_turns_for_many_laps(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 3, 5000)?;
    let mut clients = server.accept_two(rig)?;
    let target = server.end.memory(&[0; 8], Access::WRITE)?;
    server.fill()?;
    for id in 0..60 {
        let (client, qp) = &mut clients[id as usize % 3 % 2];
        let mut long = client.domain.create_buffers(1, 5000)?.take().unwrap();
        long.fill(id as u8);
        let expected = match id % 4 {
            0 => client.qp().post(Request::send(long)).map(|()| (Operation::Receive, 5000, None)),
            1 => (client.qp().post(Request::send_with_immediate(&[id as u8; 3], 7)))
                .map(|()| (Operation::Receive, 3, Some(7))),
            2 => (client.qp().post(Request::write_with_immediate(b"12345678", target.remote(), 9)))
                .map(|()| (Operation::ReceiveWrite, 8, Some(9))),
            _ => client.qp().post(Request::send(())).map(|()| (Operation::Receive, 0, None)),
        }?;
        let done = server.expect(id, *qp, Status::Success);
        assert_eq!((done.operation, done.len, done.immediate), expected);
        assert_eq!(client.next().status, Status::Success);
        let mut buffer = done.buffer.unwrap();
        if done.operation == Operation::Receive {
            assert!(buffer[..done.len as usize].iter().all(|&byte| byte == id as u8));
        }
        buffer.set_len(if server.posted % 4 == 3 { 0 } else { 5000 })?;
        server.post(buffer)?;
    }
    assert_eq!(server.close(&clients.each_ref().map(|client| client.1))?, [60, 61, 62]);
    Ok(())
}

pub fn sixteen_bit_counters(rig: &Rig) -> Outcome {
    const ROUND: u64 = 100;
    let mut server = Server::new(rig, ROUND as u32, 8)?;
    let (mut client, qp) = server.accept(rig, &rig.near)?;
    for first in (0..66_000).step_by(ROUND as usize) {
        server.fill()?;
        let mut sender = client.qp();
        let mut batch = sender.batch();
        for id in first..first + ROUND {
            batch.post(Request::send(&id.to_le_bytes()).signaled(id + 1 == first + ROUND))?;
        }
        batch.ring();
        client.expect(0, Operation::Send, 8);
        for id in first..first + ROUND {
            assert_eq!(
                server.expect(id, qp, Status::Success).buffer.unwrap()[..],
                id.to_le_bytes()
            );
        }
    }
    Ok(())
}

pub fn poll_receive_takes_whatever_waits_in_order(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 4, 8)?;
    let (mut client, qp) = server.accept(rig, &rig.near)?;
    server.fill()?;
    for id in 0..4u64 {
        client.qp().post(Request::send_with_immediate(&id.to_le_bytes(), id as u32))?;
    }
    (0..4).for_each(|_| assert!(client.next().status.is_success()));
    client.qp().post_receive(0, ())?;
    server.end.qp().post(Request::send(()).id(4))?;

    let deadline = Instant::now() + PATIENCE;
    for id in 0..5 {
        let done = loop {
            assert!(Instant::now() < deadline, "request {id} has not completed");
            if let Some(done) = server.end.cq.poll_receive()? {
                break done;
            }
        };
        assert_eq!((done.id, done.queue_pair, done.status), (id, qp, Status::Success));
        assert_eq!(done.immediate, Some(id as u32).filter(|_| id < 4));
        let bytes = done.buffer.map(|buffer| buffer[..done.len as usize].to_vec());
        assert_eq!(bytes, Some(id.to_le_bytes().to_vec()).filter(|_| id < 4));
    }
    assert!(server.end.cq.poll_receive()?.is_none());
    Ok(())
}

pub fn a_send_waits_for_a_shared_receive(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 1, 8)?;
    let (mut client, qp) = server.accept(rig, &rig.near)?;
    client.qp().post(Request::send(b"early"))?;
    assert!(client.cq.wait(Duration::from_millis(20))?.is_none());
    server.fill()?;
    assert_eq!(server.expect(0, qp, Status::Success).buffer.unwrap()[..5], *b"early");
    client.expect(0, Operation::Send, 5);
    Ok(())
}

pub fn a_short_receive_fails_only_its_queue_pair(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 4, 8)?;
    let [mut bad, mut good] = server.accept_two(rig)?;
    server.fill()?;
    server.exchange(&mut bad, 0)?;
    bad.0.qp().post(Request::send(b"nine byte"))?;
    let done = server.end.next();
    assert_eq!((done.id, done.queue_pair, done.buffer.is_some()), (1, bad.1, true));
    assert!(!matches!(done.status, Status::Success | Status::Flushed), "{done:?}");
    let failure = server.end.cq.qp(bad.1)?.failure().expect("a failure");
    assert_eq!((failure.id, failure.status, failure.ever_worked), (1, done.status, true));
    assert!(!bad.0.next().status.is_success());

    server.exchange(&mut good, 2)?;
    assert_eq!(server.close(&[bad.1, good.1])?, [3]);
    Ok(())
}

pub fn receives_complete_out_of_order(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 2, LONG)?;
    server.fill()?;
    let (mut slow, slow_qp) = server.accept_stalled(rig, 2)?;
    let mut quick = server.accept(rig, &rig.far)?;
    // The ring goes round several times, past the receive that is held.
    for id in 1..10 {
        server.exchange(&mut quick, id)?;
        server.fill()?;
    }
    slow.expect(0, Operation::Send, LONG);
    let done = server.expect(0, slow_qp, Status::Success);
    assert!(done.len as usize == LONG && done.buffer.unwrap().iter().all(|&byte| byte == 0xA5));
    for id in 10..20 {
        server.fill()?;
        server.exchange(&mut quick, id)?;
    }
    assert_eq!(server.close(&[slow_qp, quick.1])?, [20]);
    Ok(())
}

pub fn abort_in_mid_message(rig: &Rig) -> Outcome {
    end_in_mid_message(rig, false)
}

pub fn destroy_in_mid_message(rig: &Rig) -> Outcome {
    end_in_mid_message(rig, true)
}

fn end_in_mid_message(rig: &Rig, destroy: bool) -> Outcome {
    let mut server = Server::new(rig, 3, LONG)?;
    server.fill()?;
    let (_slow, slow_qp) = server.accept_stalled(rig, 3)?;
    let mut other = server.accept(rig, &rig.far)?;
    match destroy {
        true => server.end.cq.destroy_qp(slow_qp)?,
        false => server.end.cq.qp(slow_qp)?.abort()?,
    }
    // rxe forgets the receive, which then lasts as long as the queue.
    let is_forgotten = server.end.device.kind() == DeviceKind::Kernel;
    if !is_forgotten {
        server.expect(0, slow_qp, Status::Flushed);
        assert_eq!(server.srq().room(), 1);
    }
    server.exchange(&mut other, 1)?;
    let (pool, qps) = (server.pool.clone(), [other.1, slow_qp]);
    let left = server.close(&qps[..if destroy { 1 } else { 2 }])?;
    assert_eq!(left, if is_forgotten { &[0, 2][..] } else { &[2] });
    assert_eq!(pool.available(), 3);
    Ok(())
}

pub fn limit_event_comes_once_for_each_arming(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 5, 8)?;
    let mut client = server.accept(rig, &rig.near)?;
    // More rounds than a Thor2's toggle has values.
    for round in 0..6 {
        server.fill()?;
        server.srq().arm(3)?;
        for (id, left) in (5 * round..).zip((0..5).rev()) {
            server.exchange(&mut client, id)?;
            if left == 2 {
                assert_eq!(
                    next_event(&server.end.device)?,
                    DeviceEvent::SrqLimitReached(server.srq)
                );
            }
            assert_eq!(server.end.device.next_event()?, None, "with {left} left");
        }
    }
    Ok(())
}

pub fn an_aborted_queue_pair_reaches_its_last_wqe(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 3, 8)?;
    let [mut aborted, mut other] = server.accept_two(rig)?;
    server.fill()?;
    server.end.cq.qp(aborted.1)?.abort_handle().abort()?;
    assert_eq!(next_event(&server.end.device)?, DeviceEvent::LastWqeReached(aborted.1));

    aborted.0.qp().post(Request::send(b"too late"))?;
    server.end.cq.qp(aborted.1)?.abort()?;
    server.exchange(&mut other, 0)?;
    assert_eq!(server.end.device.next_event()?, None);
    assert_eq!(server.close(&[aborted.1, other.1])?, [1, 2]);
    Ok(())
}

/// On mlx5, destroying a queue pair reads the device's events until its own has come.
pub fn destroying_a_queue_pair_loses_no_event(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 2, 8)?;
    let mut client = server.accept(rig, &rig.near)?;
    server.fill()?;
    server.srq().arm(2)?;
    server.exchange(&mut client, 0)?;
    server.end.cq.destroy_qp(client.1)?;
    assert_eq!(next_event(&server.end.device)?, DeviceEvent::SrqLimitReached(server.srq));
    assert!(!is_readable(&server.end.device, Duration::ZERO));
    assert_eq!(server.end.device.next_event()?, None);
    Ok(())
}

pub fn refusals(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 2, 8)?;
    let (options, srq) = (server.options(), server.srq);
    let (device, domain) = (server.end.device.clone(), server.end.domain.clone());
    let foreign = device.create_pd()?;
    let qp = server.end.cq.create_qp(&domain, &options)?;
    assert_eq!(server.end.cq.qp(qp)?.limits().receive_depth, 0);
    assert!(server.end.cq.dump(qp)?.contains("shared receives: 0 of 2"));

    server.fill()?;
    let buffer = |domain: &bellpull::verbs::ProtectionDomain| {
        domain.create_buffers(1, 8).map(|pool| pool.take().unwrap())
    };
    for (posted, error) in [
        (server.srq().post_receive(9, buffer(&domain)?), PostError::QueueFull),
        (server.srq().post_receive(9, buffer(&foreign)?), PostError::WrongDomain),
        (server.end.cq.qp(qp)?.post_receive(9, buffer(&domain)?), PostError::SharedReceives),
    ] {
        let refused = posted.unwrap_err();
        assert_eq!((refused.error, refused.buffer.is_some()), (error, true));
    }

    let too_deep = SrqOptions::with_depth(device.capabilities().max_srq_depth + 1);
    for error in [
        server.srq().arm(0).unwrap_err(),
        server.srq().arm(3).unwrap_err(),
        server.end.cq.create_qp(&foreign, &options).unwrap_err(),
        server.end.cq.create_srq(&domain, &SrqOptions::with_depth(0)).unwrap_err(),
        server.end.cq.create_srq(&domain, &too_deep).unwrap_err(),
        server
            .end
            .cq
            .create_srq(&rig.far.open()?.create_pd()?, &SrqOptions::default())
            .unwrap_err(),
        server.end.cq.destroy_srq(srq).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }

    // The queue reserves its depth once, and its queue pairs reserve only their sends.
    let (mut small, half) =
        (device.create_cq(&CqOptions::with_depth(256))?, SrqOptions::with_depth(128));
    assert_eq!(small.create_qp(&domain, &options).unwrap_err().kind(), ErrorKind::NotFound);
    let mut sharing = options.clone();
    let first = small.create_srq(&domain, &half)?;
    sharing.srq = Some(first);
    let user = small.create_qp(&domain, &sharing)?;
    let one = SrqOptions::with_depth(1);
    assert_eq!(small.create_srq(&domain, &one).unwrap_err().kind(), ErrorKind::Exhausted);
    small.destroy_qp(user)?;
    small.destroy_srq(first)?;
    small.create_srq(&domain, &SrqOptions::with_depth(256))?;
    assert_eq!(small.srq(first).unwrap_err().kind(), ErrorKind::NotFound);

    assert_eq!(server.close(&[qp])?, [0, 1]);
    Ok(())
}

pub fn the_deepest_queue_can_be_filled(rig: &Rig) -> Outcome {
    let mut end = rig.far.end(|_| {})?;
    // rxe's would take a long time to fill.
    let depth = end.device.capabilities().max_srq_depth.min(1 << 15);
    let mut options = CqOptions::default();
    options.oversubscribe = true;
    end.cq = end.device.create_cq(&options)?;
    let mut server = Server::on(end, depth, 8)?;
    let mut client = server.accept(rig, &rig.near)?;
    server.fill()?;
    assert_eq!(server.srq().room(), 0);
    server.srq().arm(depth)?;
    server.exchange(&mut client, 0)?;
    assert_eq!(next_event(&server.end.device)?, DeviceEvent::SrqLimitReached(server.srq));
    assert_eq!(server.close(&[client.1])?, Vec::from_iter(1..depth.into()));
    Ok(())
}

pub fn dropping_the_completion_queue_frees_every_buffer(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 8, 8)?;
    let (mut client, _) = server.accept(rig, &rig.near)?;
    server.fill()?;
    client.qp().post(Request::send(b"unpolled"))?;
    client.expect(0, Operation::Send, 8);
    drop(server.end);
    assert_eq!(server.pool.available(), 8);
    Ok(())
}

/// The NIC may go on using a queue that the kernel has not destroyed.
pub fn a_refused_destruction_keeps_the_buffers(rig: &Rig) -> Outcome {
    let (device, meddler) = teardown::open(rig)?;
    let mut server = Server::on(End::new(device, &QpOptions::default())?, 2, 8)?;
    server.end.cq.destroy_qp(server.end.id)?;
    server.fill()?;
    meddler.to_refuse.store(1, Relaxed);
    assert!(server.end.cq.destroy_srq(server.srq).is_err());
    assert_eq!((server.srq().room(), server.pool.available()), (0, 0));
    meddler.to_refuse.store(1, Relaxed);
    drop(server.end);
    assert_eq!(server.pool.available(), 0);
    Ok(())
}

/// The message that was never polled gives its receive back, and the others stay in the queue.
pub fn a_reset_queue_pair_shares_receives_again(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 3, 8)?;
    let mut client = server.accept(rig, &rig.near)?;
    for id in (0..8).step_by(2) {
        server.fill()?;
        server.end.cq.arm()?;
        client.0.qp().post(Request::send(b"unpolled"))?;
        client.0.expect(0, Operation::Send, 8);
        assert!(is_readable(&server.end.cq, PATIENCE));
        rig.far.within(|| Ok(server.end.cq.reset_qp(client.1)?))?;
        rig.near.within(|| Ok(client.0.cq.reset_qp(client.0.id)?))?;
        let done = server.end.next();
        assert_eq!((done.id, done.buffer.is_some()), (id, true));
        client.0.connect(&mut server.end)?;
        server.exchange(&mut client, id + 1)?;
    }
    assert_eq!(server.close(&[client.1])?, [8]);
    Ok(())
}

/// It reaches RTR, where it could take a receive, and the move to RTS fails.
pub fn a_queue_pair_that_fails_half_connected_loses_no_receive(rig: &Rig) -> Outcome {
    let mut server = Server::new(rig, 2, 8)?;
    server.fill()?;
    let (options, mut client) = (server.options(), rig.near.end(|_| {})?);
    let qp = server.end.cq.create_qp(&server.end.domain, &options)?;
    server.end.device.inject(Fault::FailCommand(2.try_into()?))?;
    let error = server.end.cq.qp(qp)?.connect(client.qp().endpoint()).unwrap_err();
    assert!(error.to_string().contains("ready to send"), "{error}");
    assert_eq!(next_event(&server.end.device)?, DeviceEvent::LastWqeReached(qp));

    server.end.cq.reset_qp(qp)?;
    server.end.id = qp;
    client.connect(&mut server.end)?;
    server.exchange(&mut (client, qp), 0)?;
    assert_eq!(server.close(&[qp])?, [1]);
    Ok(())
}

pub fn a_refused_doorbell_fails_the_queue(rig: &Rig) -> Outcome {
    let (device, meddler) = teardown::open(rig)?;
    let mut server = Server::on(End::new(device, &QpOptions::default())?, 1, 8)?;
    meddler.doorbells.noise.store(DB_INDEX_MASK, Relaxed);
    server.fill()?;
    assert_eq!(next_event(&server.end.device)?, DeviceEvent::SrqFailed(server.srq));
    assert_eq!(server.close(&[])?, [0]);
    Ok(())
}
