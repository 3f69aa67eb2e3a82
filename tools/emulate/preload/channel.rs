//! An open `rdma_cm`, which is a channel of events.
//!
//! Its descriptor is a connection to the supervisor, on which a token lies while an event waits. So
//! `poll`, `epoll`, `fcntl` and `close` need no hook. Nothing else may make it readable, so each
//! command brings a socket of its own for the answer.

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use crate::sys::{self, Control, EAGAIN, EIO, Result, hooks, report};
use crate::wire::{CM_NODE, Message};
use crate::{node, socket};

/// `RDMA_USER_CM_CMD_*`, which is the first word of a command.
const GET_EVENT: u32 = 12;
const MIGRATE_ID: u32 = 18;
/// Which word of `MIGRATE_ID` names the channel that the ID leaves.
const OLD_CHANNEL: usize = 5;

const O_NONBLOCK: c_int = 0o4000;

/// Until a channel has been opened, a `write` costs no more than before.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
/// The thread that last took an event.
static TAKER: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    fn recv(fd: c_int, to: *mut c_void, len: usize, flags: c_int) -> isize;
    safe fn pause() -> c_int;
}

hooks! {
    write: (fd: c_int, command: *const c_void, len: usize) -> isize = |next| {
        if !IS_IN_USE.load(Relaxed) || socket::node_of(fd) != Some(CM_NODE) {
            return next(fd, command, len);
        }
        const MSG_PEEK: c_int = 2;
        let may_wait = sys::control(fd, Control::GetFlags, 0).is_ok_and(|it| it & O_NONBLOCK == 0);
        loop {
            let result = run(fd, command.cast(), len);
            if result != Err(EAGAIN) {
                break report(result.map(|()| len as isize), -1);
            }
            // Like the kernel's wait for an event, this honours `O_NONBLOCK` and `SA_RESTART`, and
            // a thread can be cancelled in it.
            let mut token = 0_u8;
            match recv(fd, (&raw mut token).cast(), 1, MSG_PEEK) {
                // On Linux, a thread that waits sleeps on when another closes the channel.
                _ if may_wait && socket::node_of(fd) != Some(CM_NODE) => break pause() as isize,
                ..0 => break -1,
                0 => break report(Err(EIO), -1),
                _ => {}
            }
        }
    };
}

pub fn open(flags: c_int) -> Result<c_int> {
    let channel = node::connect(CM_NODE, |fd| Message::OpenChannel { fd })?;
    sys::control(channel.0, Control::SetFlags, flags & O_NONBLOCK)?;
    IS_IN_USE.store(true, Relaxed);
    Ok(channel.keep())
}

/// Runs a command without waiting. Only `GET_EVENT` fails with `EAGAIN`.
///
/// It is kept out of the hook, since a cancelled thread must unwind through no frame that has a drop.
///
/// # Safety
///
/// If `command` is readable, it must stay so.
#[inline(never)]
unsafe fn run(channel: c_int, command: *const u32, len: usize) -> Result<()> {
    let (address, len) = (sys::address(command) as u64, len.try_into().unwrap_or(u32::MAX));
    let thread = sys::thread_id();
    let taker = Some(TAKER.load(Relaxed)).filter(|&taker| taker != thread).unwrap_or(0);
    ask(channel, Message::Write { address, len, taker })?;
    // SAFETY: the command has succeeded, so all of it is readable.
    let word = |index| unsafe { command.add(index).read_unaligned() };
    match word(0) {
        GET_EVENT => TAKER.store(thread, Relaxed),
        MIGRATE_ID => ask(word(OLD_CHANNEL) as c_int, Message::Settle)?,
        _ => {}
    }
    Ok(())
}

fn ask(channel: c_int, question: Message) -> Result<()> {
    node::check_owner(channel)?;
    let [ours, theirs] = socket::pair().inspect_err(|_| {
        sys::complain("each command of rdma_cm needs two free descriptors; raise ulimit -n");
    })?;
    socket::send(channel, question, &[&theirs])?;
    drop(theirs);
    loop {
        match socket::receive(ours.0)?.0 {
            Message::Done { errno: 0 } => return Ok(()),
            Message::Done { errno } => return Err(errno),
            Message::Retract => socket::discard_one(channel),
            _ => return Err(EIO),
        }
    }
}
