//! The application's code panics where the library calls it: in a logger, or in a drop.

use std::num::NonZeroU32;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bellpull::verbs::{Access, Fault, Region, Request, Status};
use bellpull_tests::{Outcome, PATIENCE, cases};
use tracing::Level;

use crate::Cases;
use crate::queues::Queues;
use crate::rig::{Setting, until};

pub const ALONE: Cases = cases![
    a_logger_that_panics_in_a_post_frees_nothing,
    a_logger_that_panics_ends_no_thread,
    an_owner_that_panics_does_not_cut_a_teardown_short,
];

pub const MODELS: Cases = cases![a_logger_that_panics_does_not_free_what_must_leak];

static PANICS: AtomicUsize = AtomicUsize::new(0);

/// From now on, every event at `level` or above panics.
fn break_the_logger(level: Level) -> Outcome {
    fn closed_pipe() -> std::io::Sink {
        PANICS.fetch_add(1, Relaxed);
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new("failed printing to stderr"))
    }
    let logger = tracing_subscriber::fmt().with_writer(closed_pipe).with_max_level(level);
    Ok(tracing::subscriber::set_global_default(logger.finish())?)
}

/// A trace that cannot be written is logged after the doorbell, and before the request is recorded.
fn a_logger_that_panics_in_a_post_frees_nothing(setting: &Setting) -> Outcome {
    let (reader, writer) = std::io::pipe()?;
    // SAFETY: this process has no other thread yet.
    unsafe { std::env::set_var("BELLPULL_TRACE", format!("/proc/self/fd/{}", writer.as_raw_fd())) };
    let mut queues = Queues::new(setting)?;
    let source = queues.domain.register(&Region::from(vec![0xAB; 64]), .., Access::READ)?;
    let pool = queues.domain.create_buffers(1, 64)?;
    drop(reader);
    break_the_logger(Level::ERROR)?;

    queues.near().post(Request::read(pool.take().unwrap(), source.remote()))?;
    assert_eq!((PANICS.load(Relaxed), pool.available()), (1, 0));
    let done = queues.cq.wait(PATIENCE)?.expect("a completion");
    assert_eq!((done.status, &done.buffer.unwrap()[..]), (Status::Success, &[0xAB; 64][..]));
    Ok(())
}

fn a_logger_that_panics_ends_no_thread(setting: &Setting) -> Outcome {
    break_the_logger(Level::TRACE)?;
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    for _ in 0..3 {
        let before = PANICS.load(Relaxed);
        site.assert_serves(&mut worker)?;
        until("the server has let it go", || site.server.clients() == 0);
        assert!(PANICS.load(Relaxed) > before);
    }
    Ok(())
}

fn a_logger_that_panics_does_not_free_what_must_leak(setting: &Setting) -> Outcome {
    static FREED: AtomicUsize = AtomicUsize::new(0);
    let queues = Queues::new(setting)?;
    let region = owned_region(|| _ = FREED.fetch_add(1, Relaxed));
    let registration = queues.domain.register(&region, .., Access::NONE)?;
    drop(region);
    // A refused command is tried twice.
    for command in [1, 2] {
        queues.domain.device().inject(Fault::FailCommand(NonZeroU32::new(command).unwrap()))?;
    }
    break_the_logger(Level::WARN)?;
    drop(registration);
    // The model logs both refusals, and the driver the leak.
    assert_eq!((PANICS.load(Relaxed), FREED.load(Relaxed)), (3, 0));
    Ok(())
}

fn an_owner_that_panics_does_not_cut_a_teardown_short(setting: &Setting) -> Outcome {
    let mut queues = Queues::new(setting)?;
    let region = owned_region(|| {
        PANICS.fetch_add(1, Relaxed);
        std::panic::resume_unwind(Box::new("an owner's drop"))
    });
    let (registration, pool) =
        (queues.domain.register(&region, .., Access::NONE)?, queues.domain.create_buffers(1, 8)?);
    queues.near().post_receive(0, registration.sink(..)?)?;
    queues.far().post_receive(0, pool.take().unwrap())?;
    drop((region, registration));
    assert_eq!(PANICS.load(Relaxed), 0);

    // The owner goes with the first queue pair, and the buffer comes back from the second.
    assert!(catch_unwind(AssertUnwindSafe(|| drop(queues))).is_ok());
    assert_eq!((PANICS.load(Relaxed), pool.available()), (1, 1));
    Ok(())
}

/// A region of 64 bytes whose owner calls `on_drop`.
fn owned_region(on_drop: fn()) -> Region {
    struct Owner {
        _bytes: Region,
        on_drop: fn(),
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            (self.on_drop)();
        }
    }
    let bytes = Region::from(vec![0; 64]);
    // SAFETY: the owner keeps the bytes, and lends no reference to them.
    unsafe { Region::from_raw_parts(bytes.as_ptr(), 64, Owner { _bytes: bytes, on_drop }) }
}
