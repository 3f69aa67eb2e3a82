//! Bad input gets an error of its own, posts nothing and loses nothing.

use bellpull::ErrorKind;
use bellpull::verbs::{
    Access, Buffer, CqOptions, GidChoice, Operation, PostError, QpOptions, Refused, Region,
    Request, Source,
};
use bellpull_tests::Outcome;

use crate::rig::{ALL_RIGHTS, Rig};

#[track_caller]
fn refused(result: Result<(), Refused>, expected: PostError) -> Option<Buffer> {
    let refused = result.expect_err("a refusal");
    assert_eq!(refused.error, expected);
    refused.buffer
}

#[track_caller]
fn fails<T>(result: bellpull::Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("no error about {words:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

pub fn bad_requests(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (rig.near.end(|_| {})?, rig.far.end(|_| {})?);
    let (local, target) = (a.memory(&[1; 16], Access::NONE)?, b.memory(&[0; 128], ALL_RIGHTS)?);
    let (source, sink, there) = (local.source(..)?, local.sink(..8)?, target.remote());
    refused(a.qp().post(Request::write(source, there)), PostError::NotConnected);
    a.connect(&mut b)?;

    let (other, atomics) = (a.device.create_pd()?, a.has_atomics());
    let foreign = other.register(&local.region, .., Access::NONE)?;
    let mut buffer = other.create_buffers(1, 8)?.take().unwrap();
    buffer.fill(9);
    let mut qp = a.qp();
    refused(qp.post(Request::write(&[1; 65], there)), PostError::InlineTooLong);
    refused(qp.post(Request::write(&[source; 2], there)), PostError::TooManySegments);
    refused(qp.post_receive(0, &[sink; 2]), PostError::TooManySegments);
    refused(qp.post(Request::write(foreign.source(..)?, there)), PostError::WrongDomain);
    refused(qp.post(Request::read(&[foreign.sink(..)?], there)), PostError::WrongDomain);
    let buffer = refused(qp.post_receive(0, buffer), PostError::WrongDomain).unwrap();
    assert_eq!(
        refused(qp.post(Request::send(buffer)), PostError::WrongDomain).unwrap()[..],
        [9; 8]
    );
    // SAFETY: no request comes to use it.
    let endless = unsafe { Source::from_raw(0, u32::MAX, 0) };
    refused(qp.post(Request::write(endless, there)), PostError::TooLong);

    let unless_absent = |error| if atomics { error } else { PostError::NoAtomics };
    for offset in 1..8 {
        let request = Request::fetch_add(sink, there.at(offset), 1);
        refused(qp.post(request), unless_absent(PostError::Misaligned));
    }
    for len in [0, 4, 7, 9, 16] {
        let request = Request::compare_swap(local.sink(..len)?, there, 0, 1);
        refused(qp.post(request), unless_absent(PostError::AtomicSize));
    }

    assert_eq!(qp.send_room(), qp.limits().send_depth);
    a.settle(&b)?;
    assert_eq!(target.bytes(), [0; 128]);
    Ok(())
}

pub fn strong_order_needs_the_capability(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let target = b.memory(&[0; 8], Access::WRITE)?;
    let buffer = a.domain.create_buffers(1, 8)?.take().unwrap();
    let posted = a.qp().post(Request::write(buffer, target.remote()).strongly_ordered());
    if a.device.capabilities().strong_order {
        posted?;
        a.expect(0, Operation::Write, 8);
    } else {
        assert!(refused(posted, PostError::NoStrongOrder).is_some());
        assert_eq!(a.qp().send_room(), a.qp().limits().send_depth);
        fails::<()>(Err(PostError::NoStrongOrder.into()), ErrorKind::Unsupported, "post a read");
    }
    Ok(())
}

/// The depth is the one asked for, whatever the device rounds it to.
pub fn full_queues(rig: &Rig) -> Outcome {
    let (mut a, mut b) =
        rig.pair_with(|qp| (qp.limits.send_depth, qp.limits.receive_depth) = (5, 5))?;
    for lap in 0..3 {
        let ids = 5 * lap..5 * lap + 5;
        ids.clone().try_for_each(|id| b.qp().post_receive(id, ()))?;
        refused(b.qp().post_receive(99, ()), PostError::QueueFull);
        ids.clone().try_for_each(|id| a.qp().post(Request::send(()).id(id)))?;
        refused(a.qp().post(Request::send(())), PostError::QueueFull);
        // Nobody should retry a request that can never be posted.
        refused(a.qp().post(Request::send(&[0; 65])), PostError::InlineTooLong);
        for id in ids {
            a.expect(id, Operation::Send, 0);
            b.expect(id, Operation::Receive, 0);
        }
    }
    Ok(())
}

pub fn bad_options(rig: &Rig) -> Outcome {
    use ErrorKind::{Exhausted, InvalidInput, NotFound};
    let (mut a, b) = rig.pair()?;
    type Spoil = fn(&mut QpOptions);
    let table: [(Spoil, _, _); 11] = [
        (|qp| qp.limits.send_depth = 0, InvalidInput, "send_depth"),
        (|qp| qp.limits.send_depth = u32::MAX, InvalidInput, "send_depth"),
        (|qp| qp.limits.receive_depth = u32::MAX, InvalidInput, "receive_depth"),
        (|qp| qp.limits.send_segments = 1000, InvalidInput, "send_segments"),
        (|qp| qp.limits.inline = 1 << 20, InvalidInput, "inline"),
        (|qp| qp.limits.send_depth = 1000, Exhausted, "make that deeper"),
        (|qp| qp.first_psn = Some(1 << 24), InvalidInput, "24 bits"),
        (|qp| qp.path_settings.retries = Some(8), InvalidInput, "retries"),
        (|qp| qp.path_settings.device_port = Some(200), NotFound, "no port 200"),
        (|qp| qp.path_settings.gid = Some(GidChoice::Index(254)), NotFound, "no usable GID"),
        (|qp| qp.path_settings.partition_key = Some(0x1234), NotFound, "no partition key"),
    ];
    for (spoil, kind, words) in table {
        let mut options = QpOptions::default();
        spoil(&mut options);
        fails(a.cq.create_qp(&a.domain, &options), kind, words);
    }
    fails(a.cq.create_qp(&b.domain, &QpOptions::default()), InvalidInput, "different");
    fails(a.cq.qp(b.id), NotFound, "another completion queue");
    fails(a.cq.destroy_qp(b.id), NotFound, "another completion queue");
    for depth in [0, u32::MAX] {
        fails(a.device.create_cq(&CqOptions::with_depth(depth)), InvalidInput, "deep");
    }

    // None of that has cost the queue any of its room.
    let mut rest = QpOptions::default();
    (rest.limits.send_depth, rest.path_settings.partition_key) = (1024 - 3 * 128, Some(0xFFFF));
    a.cq.create_qp(&a.domain, &rest)?;
    a.settle(&b)
}

pub fn bad_connections(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (rig.near.end(|_| {})?, rig.far.end(|_| {})?);
    let good = b.qp().endpoint().clone();
    let [mut number, mut psn, mut nowhere] = [(); 3].map(|()| good.clone());
    (number.number, psn.psn, nowhere.addresses) = (1 << 24, 1 << 24, Vec::new());
    fails(a.qp().connect(&number), ErrorKind::InvalidInput, "24 bits");
    fails(a.qp().connect(&psn), ErrorKind::InvalidInput, "24 bits");
    fails(a.qp().connect(&nowhere), ErrorKind::Unreachable, "none");
    a.connect(&mut b)?;
    fails(a.qp().connect(&good), ErrorKind::InvalidInput, "create another");
    a.settle(&b)
}

pub fn bad_registrations(rig: &Rig) -> Outcome {
    let (domain, region) = (rig.near.open()?.create_pd()?, Region::new(64)?);
    fails(domain.register(&region, 8..8, Access::READ), ErrorKind::InvalidInput, "empty");
    fails(domain.register(&region, ..65, Access::READ), ErrorKind::OutOfBounds, "0..65");
    fails(domain.register(&region, 4..12, Access::ATOMIC), ErrorKind::Misaligned, "words");
    fails(domain.register(&region, ..12, Access::ATOMIC), ErrorKind::Misaligned, "words");
    for (count, size) in [(0, 8), (8, 0), (usize::MAX, 64), (1, usize::MAX)] {
        fails(domain.create_buffers(count, size), ErrorKind::InvalidInput, "buffers");
    }
    let key = domain.register(&region, 8..16, Access::NONE)?;
    fails(key.sink(..9), ErrorKind::OutOfBounds, "8 bytes");
    Ok(())
}
