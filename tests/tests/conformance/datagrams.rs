//! UD queue pairs and address handles.

use std::net::IpAddr;
use std::time::Instant;

use bellpull::ErrorKind;
use bellpull::verbs::{
    Access, AddressHandle, BufferPool, Completion, DatagramQueuePair, DeviceKind, GidChoice,
    LinkLayer, Operation, PostError, QpId, QpOptions, Remote, Request, Source, SrqOptions, Status,
};
use bellpull_tests::{Outcome, PATIENCE, Stop, allocations_in, assert_same, pattern};

use crate::addresses::gid_of_family;
use crate::ports;
use crate::rig::{End, Rig};
use crate::target::Target;

pub const QKEY: u32 = 0x1234_5678;

/// An end whose queue pair is for datagrams.
pub struct Station {
    pub end: End,
    /// Each buffer takes the longest datagram.
    pub pool: BufferPool,
}

impl Station {
    pub const BUFFERS: usize = 16;

    pub fn new(target: &Target) -> Outcome<Self> {
        Self::on(target, target.end(|_| {})?, &QpOptions::default())
    }

    /// On the rig's model, on loopback, as the variant that `words` name.
    pub fn varied(rig: &Rig, words: &str) -> Outcome<Self> {
        Self::on(&rig.near, ports::end(rig, words, &[])?, &QpOptions::default())
    }

    /// Puts a UD queue pair in the place of the end's own.
    pub fn on(target: &Target, mut end: End, options: &QpOptions) -> Outcome<Self> {
        end.cq.destroy_qp(end.id)?;
        end.id = target.within(|| Ok(end.cq.create_datagram_qp(&end.domain, options, QKEY)?))?;
        let size = end.cq.datagram_qp(end.id)?.max_message() as usize;
        Ok(Self { pool: end.domain.create_datagram_buffers(Self::BUFFERS, size)?, end })
    }

    pub fn qp(&mut self) -> DatagramQueuePair<'_> {
        self.end.cq.datagram_qp(self.end.id).expect("the station's queue pair")
    }

    pub fn way_to(&mut self, peer: &mut Self) -> Outcome<AddressHandle> {
        Ok(self.qp().resolve(peer.qp().endpoint(), QKEY)?)
    }

    pub fn listen(&mut self, id: u64) -> Outcome {
        let buffer = self.pool.take().expect("a free buffer");
        Ok(self.qp().post_receive(id, buffer)?)
    }

    /// Sends a few bytes, and waits until they have left.
    #[track_caller]
    pub fn say(&mut self, words: &[u8], to: &AddressHandle) -> Outcome {
        self.qp().post(Request::send(words), to)?;
        self.expect(0, Operation::Send, words.len());
        Ok(())
    }

    /// The next completion, which must be the receive `id` with these bytes.
    #[track_caller]
    pub fn hear(&mut self, id: u64, words: &[u8]) -> Completion {
        let done = self.expect(id, Operation::ReceiveDatagram, words.len());
        assert_same(&done.buffer.as_ref().unwrap()[..words.len()], words, "the datagram");
        done
    }

    #[track_caller]
    fn expect(&mut self, id: u64, operation: Operation, len: usize) -> Completion {
        let done = self.end.next();
        assert_eq!(
            (done.id, done.operation, done.status, done.len as usize, done.queue_pair),
            (id, operation, Status::Success, len, self.end.id)
        );
        done
    }

    /// A second UD queue pair on the same completion queue.
    fn add(&mut self, target: &Target, options: &QpOptions, qkey: u32) -> Outcome<QpId> {
        let End { cq, domain, .. } = &mut self.end;
        target.within(|| Ok(cq.create_datagram_qp(domain, options, qkey)?))
    }
}

pub fn pair(rig: &Rig) -> Outcome<(Station, Station, AddressHandle)> {
    let (mut a, mut b) = (Station::new(&rig.near)?, Station::new(&rig.far)?);
    let to_b = a.way_to(&mut b)?;
    Ok((a, b, to_b))
}

/// Inline, from one buffer and gathered, with and without an immediate.
pub fn every_size_and_form(rig: &Rig) -> Outcome {
    let mut options = QpOptions::default();
    options.limits.send_segments = 3;
    let mut a = Station::on(&rig.near, rig.near.end(|_| {})?, &options)?;
    let mut b = Station::new(&rig.far)?;
    let to = a.way_to(&mut b)?;
    let most = to.max_message() as usize;
    for (id, len) in (0..).zip((0..=64).chain([65, 255, most - 1, most])) {
        let bytes = pattern(id, len);
        let memory = a.end.memory(&[&bytes[..], &[0]].concat(), Access::NONE)?;
        let (first, second) = (len / 3, len - len / 3);
        let parts =
            [memory.source(..first)?, memory.source(first..second)?, memory.source(second..len)?];
        let immediate = 0x0102_0300 + id as u32;

        b.listen(id)?;
        a.qp().post(Request::send(memory.source(..len)?), &to)?;
        a.expect(0, Operation::Send, len);
        assert_eq!(b.hear(id, &bytes).immediate, None);

        b.listen(id)?;
        a.qp().post(Request::send_with_immediate(&parts, immediate), &to)?;
        a.expect(0, Operation::SendWithImmediate, len);
        assert_eq!(b.hear(id, &bytes).immediate, Some(immediate));

        if len <= 64 {
            b.listen(id)?;
            a.say(&bytes, &to)?;
            b.hear(id, &bytes);
        }
    }
    Ok(())
}

pub fn a_wrong_qkey_is_dropped_in_silence(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    b.listen(1)?;
    a.say(b"wrong", &to_b.with_queue_pair(b.qp().endpoint().number, QKEY + 1)?)?;
    a.say(b"right", &to_b)?;
    b.hear(1, b"right");
    b.end.expect_nothing();
    Ok(())
}

/// A datagram to a neighbour shows that the first has arrived. On rxe each queue pair has a task of
/// its own, so that one can still be late. A device that kept it would be behind in every round.
pub fn one_that_finds_no_receive_is_dropped_in_silence(rig: &Rig) -> Outcome {
    for _ in 0..20 {
        let (mut a, mut b, to_b) = pair(rig)?;
        let first = b.end.id;
        b.end.id = b.add(&rig.far, &QpOptions::default(), QKEY)?;
        b.listen(1)?;
        a.say(b"lost", &to_b)?;
        a.say(b"next door", &to_b.with_queue_pair(b.qp().endpoint().number, QKEY)?)?;
        b.hear(1, b"next door");

        b.end.id = first;
        b.listen(2)?;
        a.say(b"kept", &to_b)?;
        if b.expect(2, Operation::ReceiveDatagram, 4).buffer.unwrap().starts_with(b"kept") {
            b.end.expect_nothing();
            return Ok(());
        }
    }
    panic!("a datagram waits for its receive");
}

/// Connections between the first two tables would meet in the default partition.
pub fn a_peer_in_another_partition_is_refused(rig: &Rig) -> Outcome {
    let with = |keys| Station::varied(rig, &format!("infiniband,pkeys={keys}"));
    let (mut a, mut other, mut b) = (with("0x7fff+0x8012")?, with("0xffff")?, with("0x0012")?);
    for error in [
        a.qp().resolve(other.qp().endpoint(), QKEY).unwrap_err(),
        other.qp().resolve(a.qp().endpoint(), QKEY).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        assert!(error.to_string().contains("(0x8012)"), "{error}");
    }
    let to_b = a.way_to(&mut b)?;
    b.listen(1)?;
    a.say(b"member", &to_b)?;
    b.hear(1, b"member");
    Ok(())
}

/// Such a model fails a send that has none.
pub fn a_reply_has_a_grh_where_the_port_needs_one(rig: &Rig) -> Outcome {
    let station = || Station::varied(rig, "infiniband,grh");
    let (mut a, mut b) = (station()?, station()?);
    let to_b = a.way_to(&mut b)?;
    a.listen(2)?;
    b.listen(1)?;
    a.say(b"ping", &to_b)?;
    let sender = b.hear(1, b"ping").sender().unwrap();
    assert_eq!(sender.gid, Some(a.qp().endpoint().addresses[0].gid));
    let back = b.qp().reply_to(&sender, QKEY)?;
    b.say(b"pong", &back)?;
    a.hear(2, b"pong");
    Ok(())
}

/// Two queue pairs ask, and each gets its own answer by a handle that was made from a completion.
pub fn replies_find_their_senders(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    let askers = [(a.end.id, QKEY), (a.add(&rig.near, &QpOptions::default(), 7)?, 7)];
    for (id, qkey) in askers {
        a.end.id = id;
        a.listen(2)?;
        b.listen(1)?;
        a.say(b"who is there?", &to_b)?;
        let (sender, asker) =
            (b.hear(1, b"who is there?").sender().unwrap(), a.qp().endpoint().clone());
        assert_eq!(sender.number, asker.number);
        match sender.gid {
            Some(gid) => assert!(asker.addresses.iter().any(|it| it.gid == gid), "{sender:?}"),
            None => assert_eq!(sender.lid, asker.lid),
        }
        let back = b.qp().reply_to(&sender, qkey)?;
        b.say(b"only me", &back)?;
        let answerer = a.hear(2, b"only me").sender().unwrap();
        assert_eq!(answerer.number, b.qp().endpoint().number);
    }
    Ok(())
}

/// A device shows an IPv4 header in the last 20 bytes of the GRH's room, and an IPv6 one in all 40.
pub fn replies_over_each_family(rig: &Rig) -> Outcome {
    if rig.near.open()?.port(1)?.link_layer == LinkLayer::InfiniBand {
        return replies_find_their_senders(rig);
    }
    let is_ipv4: fn(IpAddr) -> bool = |ip| ip.is_ipv4();
    for (family, wanted) in [("IPv4", is_ipv4), ("IPv6", |ip| ip.is_ipv6())] {
        let (end, mut options) = (rig.near.end(|_| {})?, QpOptions::default());
        let gid = gid_of_family(&end.device, family, wanted)?;
        options.path_settings.gid = Some(GidChoice::Address(gid));
        let (mut a, mut b) = (Station::on(&rig.near, end, &options)?, Station::new(&rig.far)?);
        let to_b = a.way_to(&mut b)?;
        a.listen(2)?;
        b.listen(1)?;
        a.say(b"ping", &to_b)?;
        let sender = b.hear(1, b"ping").sender().unwrap();
        assert_eq!(sender.gid, Some(gid));
        let back = b.qp().reply_to(&sender, QKEY)?;
        b.say(b"pong", &back)?;
        a.hear(2, b"pong");
    }
    Ok(())
}

/// WQEs of every length pass the end of short rings, most of them deferred and unsignaled.
pub fn many_laps(rig: &Rig) -> Outcome {
    let mut options = QpOptions::default();
    (options.limits.send_depth, options.limits.receive_depth) = (5, 5);
    let mut a = Station::on(&rig.near, rig.near.end(|_| {})?, &options)?;
    let mut b = Station::on(&rig.far, rig.far.end(|_| {})?, &options)?;
    let to = a.way_to(&mut b)?;
    let words = |id: u64| pattern(id, id as usize * 7 % 65);
    let mut next = 0;
    for round in 0..100 {
        let ids = next..next + 1 + round % 5;
        next = ids.end;
        for id in ids.clone() {
            b.listen(id)?;
            let words = words(id);
            a.qp().post_deferred(Request::send(&words[..]).id(id).signaled(id + 1 == next), &to)?;
        }
        a.qp().ring_deferred();
        a.expect(next - 1, Operation::Send, words(next - 1).len());
        ids.for_each(|id| drop(b.hear(id, &words(id))));
    }
    Ok(())
}

pub fn queue_pairs_share_receives(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    let (mut shared, mut options) = (SrqOptions::with_depth(3), QpOptions::default());
    shared.datagrams = true;
    if b.end.device.capabilities().max_srq_depth == 0 {
        return Err(Stop::HostLacks("shared receive queues".into()));
    }
    let srq = b.end.cq.create_srq(&b.end.domain, &shared)?;
    options.srq = Some(srq);
    let servers = [b.add(&rig.far, &options, 10)?, b.add(&rig.far, &options, 11)?];
    (0..3).try_for_each(|id| {
        b.end.cq.srq(srq)?.post_receive(id, b.pool.take().unwrap()).map_err(Stop::from)
    })?;
    for id in 0..20_u64 {
        b.end.id = servers[id as usize % 2];
        let to = to_b.with_queue_pair(b.qp().endpoint().number, 10 + id as u32 % 2)?;
        a.say(&id.to_le_bytes(), &to)?;
        let done = b.hear(id, &id.to_le_bytes());
        assert_eq!(done.sender().map(|it| it.number), Some(a.qp().endpoint().number));
        b.end.cq.srq(srq)?.post_receive(id + 3, done.buffer.unwrap())?;
    }

    let own = b.pool.take().unwrap();
    assert_eq!(b.qp().post_receive(0, own).unwrap_err().error, PostError::SharedReceives);
    let End { cq, domain, .. } = &mut b.end;
    assert_eq!(cq.create_qp(domain, &options).unwrap_err().kind(), ErrorKind::InvalidInput);
    servers.into_iter().try_for_each(|id| cq.destroy_qp(id))?;
    assert_eq!(cq.destroy_srq(srq)?.len(), 3);
    assert_eq!(b.pool.available(), Station::BUFFERS);
    Ok(())
}

pub fn a_short_receive_spills_nothing(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    let mut short = b.pool.take().unwrap();
    short.fill(0xEE);
    short.set_len(8)?;
    b.qp().post_receive(1, short)?;
    a.say(b"nine byte", &to_b)?;
    a.say(b"eight by", &to_b)?;
    // rxe drops the long one, and keeps the receive.
    let mut buffer = if b.end.device.kind() == DeviceKind::Kernel {
        b.hear(1, b"eight by").buffer.unwrap()
    } else {
        let done = b.end.next();
        assert_eq!((done.id, done.status, done.sender()), (1, Status::LocalLength, None));
        assert_eq!(b.qp().failure().map(|failure| failure.id), Some(1));
        done.buffer.unwrap()
    };
    buffer.set_len(buffer.capacity())?;
    assert!(buffer[8..].iter().all(|&byte| byte == 0xEE));
    Ok(())
}

pub fn refusals(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    let long = a.end.domain.create_buffers(1, to_b.max_message() as usize + 1)?;
    let plain = a.end.domain.create_buffers(1, 8)?;
    let foreign = b.way_to(&mut a)?;
    let (own, stranger) = (a.pool.take().unwrap(), b.pool.take().unwrap());
    let mut qp = a.qp();
    for (posted, error) in [
        (qp.post(Request::send(long.take().unwrap()), &to_b), PostError::TooLong),
        (qp.post(Request::send(own), &foreign), PostError::WrongAddressHandle),
        (qp.post_receive(0, plain.take().unwrap()), PostError::WrongPool),
        (qp.post_receive(0, stranger), PostError::WrongDomain),
    ] {
        let refused = posted.unwrap_err();
        assert_eq!((refused.error, refused.buffer.is_some()), (error, true));
    }
    let write = Request::write(b"no", Remote::default());
    assert_eq!(qp.post(write, &to_b).unwrap_err().error, PostError::NotASend);
    assert_eq!(qp.send_room(), qp.limits().send_depth);

    let (End { cq, domain, id, .. }, options) = (&mut a.end, QpOptions::default());
    let reliable = cq.create_qp(domain, &options)?;
    assert_eq!(cq.qp(*id).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(cq.datagram_qp(reliable).unwrap_err().kind(), ErrorKind::NotFound);
    for error in [
        cq.create_datagram_qp(domain, &options, 1 << 31).unwrap_err(),
        to_b.with_queue_pair(2, 1 << 31).unwrap_err(),
        to_b.with_queue_pair(1, QKEY).unwrap_err(),
        to_b.with_queue_pair(0xFF_FFFF, QKEY).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }

    b.listen(1)?;
    a.say(b"unharmed", &to_b)?;
    b.hear(1, b"unharmed");
    Ok(())
}

pub fn abort_flushes_the_receives(rig: &Rig) -> Outcome {
    let (mut a, _b, to_b) = pair(rig)?;
    (0..3).try_for_each(|id| a.listen(id))?;
    a.qp().abort()?;
    for id in 0..3 {
        let done = a.end.next();
        assert_eq!((done.id, done.status, done.sender()), (id, Status::Flushed, None));
    }
    assert_eq!(a.pool.available(), Station::BUFFERS);
    assert_eq!(a.qp().post(Request::send(()), &to_b).unwrap_err().error, PostError::Failed);
    Ok(())
}

pub fn a_failed_send_fails_the_queue_pair(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    (0..3).try_for_each(|id| a.listen(id))?;
    let memory = a.end.memory(&[1; 8], Access::NONE)?;
    // SAFETY: the bytes are within a region that outlives the request.
    let source = unsafe { Source::from_raw(memory.remote().address, 8, memory.local_key() ^ 1) };
    a.qp().post(Request::send(source).id(3), &to_b)?;
    let mut ended = [(); 4].map(|()| a.end.next()).map(|done| (done.id, done.status));
    ended.sort_unstable_by_key(|&(id, _)| id);
    assert_eq!(ended[..3], [0, 1, 2].map(|id| (id, Status::Flushed)));
    assert!(matches!(ended[3], (3, Status::LocalProtection | Status::LocalOperation)), "{ended:?}");
    assert_eq!(a.pool.available(), Station::BUFFERS);
    assert_eq!(a.qp().post(Request::send(()), &to_b).unwrap_err().error, PostError::Failed);

    a.end.cq.reset_qp(a.end.id)?;
    b.listen(1)?;
    a.say(b"again", &to_b)?;
    b.hear(1, b"again");
    Ok(())
}

/// rxe and bnxt look a handle up by its number when they come to the WQE.
pub fn a_handle_outlives_its_drop_while_in_use(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    b.listen(1)?;
    a.qp().post_deferred(Request::send(b"late"), &to_b)?;
    drop(to_b);
    // This would take the number, and catch the datagram.
    let itself = a.qp().endpoint().clone();
    let _usurper = a.qp().resolve(&itself, QKEY)?;
    a.qp().ring_deferred();
    a.expect(0, Operation::Send, 4);
    b.hear(1, b"late");
    Ok(())
}

/// A bnxt has a table of handles, which can fill.
pub fn a_handle_is_freed_when_its_work_ends(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (Station::varied(rig, "objects=4")?, Station::new(&rig.far)?);
    for _ in 0..3 {
        for id in 0..4 {
            let to_b = a.way_to(&mut b)?;
            a.qp().post_deferred(Request::send(()).id(id), &to_b)?;
        }
        let error = a.qp().resolve(b.qp().endpoint(), QKEY).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        a.qp().ring_deferred();
        (0..4).for_each(|id| drop(a.expect(id, Operation::Send, 0)));
    }
    Ok(())
}

pub fn posting_and_polling_allocate_nothing(rig: &Rig) -> Outcome {
    let (mut a, mut b, to_b) = pair(rig)?;
    let round = |_| -> Outcome {
        (0..2).try_for_each(|id| b.listen(id))?;
        let mut buffer = a.pool.take().unwrap();
        buffer.set_len(to_b.max_message() as usize)?;
        a.qp().post_deferred(Request::send(b"inline"), &to_b)?;
        a.qp().post(Request::send(buffer), &to_b)?;
        let (mut left, deadline) = (4, Instant::now() + PATIENCE);
        while left > 0 {
            assert!(Instant::now() < deadline, "{left} completions never came");
            for done in [a.end.cq.poll()?, b.end.cq.poll()?].into_iter().flatten() {
                assert_eq!(done.status, Status::Success);
                assert_eq!(done.sender().is_some(), done.operation == Operation::ReceiveDatagram);
                left -= 1;
            }
            std::thread::yield_now();
        }
        Ok(())
    };
    assert_eq!(allocations_in(|| (0..100).try_for_each(round))?, 0);
    Ok(())
}
