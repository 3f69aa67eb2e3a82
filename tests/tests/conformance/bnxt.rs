//! What only a bnxt leaves to its driver: flushing, and knowing the chip.

use std::sync::atomic::Ordering::Relaxed;

use bellpull::ErrorKind;
use bellpull::verbs::{self, DeviceOptions, QpOptions, Remote, Request, Status};
use bellpull_providers::internal::{BringUp, DeviceOptionsExt};
use bellpull_tests::{Outcome, PATIENCE};

use crate::rig::{End, Rig};
use crate::teardown;

/// The NIC has reported a failure, but the kernel will not confirm that the queue pair has stopped.
pub fn buffers_wait_for_the_kernel(rig: &Rig) -> Outcome {
    let (device, meddler) = teardown::open(rig)?;
    let (mut a, mut b) = (End::new(device, &QpOptions::default())?, rig.far.end(|_| {})?);
    a.connect(&mut b)?;
    let pool = a.domain.create_buffers(1, 8)?;
    a.qp().post_receive(7, pool.take().unwrap())?;

    meddler.to_refuse.store(u32::MAX, Relaxed);
    a.qp().post(Request::write(b"no key", Remote::default()))?;
    assert_eq!(a.next().status, Status::RemoteAccess);
    assert_eq!(a.cq.wait(PATIENCE).unwrap_err().kind(), ErrorKind::DeviceFailed);
    // Each further sign of the failure has it ask again.
    assert!((0..10).all(|_| !matches!(a.cq.poll(), Ok(Some(_)))));

    meddler.to_refuse.store(0, Relaxed);
    a.qp().abort()?;
    let done = a.next();
    assert_eq!((done.id, done.status, done.buffer.is_some()), (7, Status::Flushed, true));
    a.expect_nothing();
    Ok(())
}

pub fn flush_needs_no_terminal_entry(rig: &Rig) -> Outcome {
    let (device, meddler) = teardown::open(rig)?;
    let mut a = End::new(device, &QpOptions::default())?;
    a.qp().post_receive(7, ())?;
    meddler.swallow.store(true, Relaxed);
    a.qp().abort()?;
    assert_eq!(a.cq.poll()?.map(|done| (done.id, done.status)), Some((7, Status::Flushed)));
    a.expect_nothing();
    Ok(())
}

pub fn unknown_chip(rig: &Rig) -> Outcome {
    let mut options = DeviceOptions::named(&rig.near.label);
    options.model = Some("chip=0x1790".into());
    let refusal = verbs::open(&options).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    assert!(refusal.to_string().contains("chip 0x1790"), "{refusal}");

    let is_thor = rig.near.label.contains("p5");
    options.set_bring_up(if is_thor { BringUp::BnxtP5 } else { BringUp::BnxtP7 });
    let mut a = End::new(verbs::open(&options)?, &QpOptions::default())?;
    let mut b = rig.far.end(|_| {})?;
    a.connect(&mut b)?;
    a.qp().post(Request::write((), Remote::default()))?;
    assert_eq!(a.next().status, Status::Success);
    Ok(())
}
