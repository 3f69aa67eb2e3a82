//! The device node.
//!
//! Its descriptor is a connection to the supervisor. So `dup`, `close`, `exec` and the end of the
//! process need no hook: the supervisor sees the last close as the kernel would.

use core::ffi::{c_int, c_ulong, c_void};
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::socket;
use crate::sys::{self, Call, Control, EIO, ENODEV, EPROTONOSUPPORT, Fd, Result, hooks, report};
use crate::wire::{Message, NODE};

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
const AF_NETLINK: c_int = 16;
const NETLINK_RDMA: c_int = 20;

hooks! {
    ioctl: (fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |next| {
        if request as u32 != RDMA_VERBS_IOCTL || !socket::is_connection(fd) {
            return next(fd, request, argument);
        }
        report(ask(fd, Message::Command { address: sys::address(argument) as u64 }).map(|_| 0), -1)
    };
    // RDMA netlink would list the host's devices. Without it, libraries look in sysfs.
    socket: (family: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        match (family, protocol) {
            (AF_NETLINK, NETLINK_RDMA) => report(Err(EPROTONOSUPPORT), -1),
            _ => next(family, kind, protocol),
        }
    };
}

pub fn open() -> Result<c_int> {
    connect(NODE, |_| Message::Open).map(Fd::keep)
}

/// Opens a node. `greeting` makes the first message from the new descriptor.
pub fn connect(path: &str, greeting: fn(c_int) -> Message) -> Result<Fd> {
    const O_RDWR: c_int = 2;
    const O_PATH: c_int = 0o10000000;
    let failed = |why| {
        move |errno| {
            sys::complain(why);
            errno
        }
    };
    let node = socket::connect(path)
        .map_err(|_| ENODEV)
        .map_err(failed("the device is gone with its command, or belongs to another user"))?;
    let own = |path, flags| {
        Fd::open(path, flags).map_err(failed("the model needs /proc/self/mem, and cannot open it"))
    };
    let (directory, memory) = (own(c"/proc/self", O_PATH)?, own(c"/proc/self/mem", O_RDWR)?);
    // The owner is only ever used for signals that nobody asks for, so it can name the opener.
    sys::control(node.0, Control::SetOwner, sys::getpid())?;
    socket::send(node.0, greeting(node.0), &[&directory, &memory])?;
    answer(node.0).map(|_| node)
}

/// Returns this process's ID, if it is the one that opened the node.
pub fn check_owner(node: c_int) -> Result<c_int> {
    let process = sys::getpid();
    if sys::control(node, Control::GetOwner, 0) != Ok(process) {
        sys::complain("a device serves only the process that opened it; open it again after fork");
        return Err(EIO);
    }
    Ok(process)
}

/// Asks the supervisor, and returns the file that its answer carries.
pub fn ask(node: c_int, question: Message) -> Result<Option<Fd>> {
    let _turn = Turn::take(check_owner(node)?);
    socket::send(node, question, &[])?;
    answer(node)
}

fn answer(node: c_int) -> Result<Option<Fd>> {
    loop {
        match socket::receive(node)? {
            (Message::Done { errno: 0 }, file) => return Ok(file),
            (Message::Done { errno }, _) => return Err(errno),
            (Message::Install, file) => {
                socket::send(node, Message::Installed { fd: file.map_or(-1, Fd::keep) }, &[])?;
            }
            _ => return Err(EIO),
        }
    }
}

/// The process in which a thread has the turn, or 0. A child that finds its parent here has been
/// forked in mid-question, and the thread that was asking does not exist in it.
static ASKING: AtomicI32 = AtomicI32::new(0);

/// A thread's turn to ask. Signals are blocked for it, so a handler never waits for its own thread.
pub struct Turn {
    blocked_before: u64,
}

impl Turn {
    pub fn take(process: c_int) -> Self {
        let blocked_before = sys::block_signals(u64::MAX);
        while ASKING
            .fetch_update(Acquire, Relaxed, |it| (it != process).then_some(process))
            .is_err()
        {
            futex(WAIT, process);
        }
        Self { blocked_before }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        ASKING.store(0, Release);
        futex(WAKE, 1);
        sys::block_signals(self.blocked_before);
    }
}

const WAIT: usize = 128;
const WAKE: usize = 129;

fn futex(operation: usize, value: c_int) {
    // SAFETY: the word is static, and neither operation takes more than these arguments and a
    // timeout, which is null.
    let _ = unsafe { sys::call(Call::Futex, [sys::address(&ASKING), operation, value as usize]) };
}
