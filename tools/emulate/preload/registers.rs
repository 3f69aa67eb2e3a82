//! Mappings of the node.
//!
//! One that is asked for as writable is a page of registers. It is mapped read-only and stays so,
//! for every thread, so that no store to it can pass unseen.

use core::ffi::{c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

use crate::sys::{self, Call, Control, EIO, ENOMEM, Fd, Result, hooks, report};
use crate::wire::Message;
use crate::{node, socket, trap};

const PAGE: usize = 4096;
const PROT_READ: c_int = 1;
const PROT_WRITE: c_int = 2;
const MAP_FIXED: c_int = 0x10;
const MAP_ANONYMOUS: c_int = 0x20;
const MAP_FAILED: *mut c_void = usize::MAX as *mut c_void;

hooks! {
    mmap, mmap64: (at: *mut c_void, len: usize, rights: c_int, flags: c_int, fd: c_int, offset: i64)
        -> *mut c_void = |next| {
        if flags & MAP_FIXED != 0 {
            forget(at.addr(), len);
        }
        if flags & MAP_ANONYMOUS != 0 || !socket::is_connection(fd) {
            return next(at, len, rights, flags, fd, offset);
        }
        let mapped = map(at.addr(), len, rights & PROT_WRITE != 0, flags, fd, offset as u64);
        report(mapped.map(core::ptr::with_exposed_provenance_mut), MAP_FAILED)
    };
    munmap: (at: *mut c_void, len: usize) -> c_int = |next| {
        forget(at.addr(), len);
        next(at, len)
    };
}

/// A page of registers. The table takes no lock, since a fault can come at any moment.
struct Slot {
    /// The page's address, or else [`FREE`] or [`BUSY`].
    page: AtomicUsize,
    offset: AtomicU64,
    /// A duplicate of the node's descriptor: as in Linux, a mapping keeps the node open.
    node: AtomicI32,
}

const FREE: usize = 0;
const BUSY: usize = 1;

static SLOTS: [Slot; 8192] = [const {
    Slot { page: AtomicUsize::new(FREE), offset: AtomicU64::new(0), node: AtomicI32::new(0) }
}; 8192];
/// How many slots have ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

fn used() -> &'static [Slot] {
    &SLOTS[..USED.load(Acquire)]
}

/// The node that has a register at this address, and the register's offset in it.
pub fn find(address: usize) -> Option<(c_int, u64)> {
    let page = Some(address / PAGE * PAGE).filter(|&page| page != FREE)?;
    let slot = used().iter().find(|slot| slot.page.load(Acquire) == page)?;
    Some((slot.node.load(Relaxed), slot.offset.load(Relaxed) + (address - page) as u64))
}

/// # Safety
///
/// As for `mmap`.
unsafe fn map(
    at: usize,
    len: usize,
    writable: bool,
    flags: c_int,
    node: c_int,
    offset: u64,
) -> Result<usize> {
    let file = node::ask(node, Message::Map { offset, len: len as u64, writable })?.ok_or(EIO)?;
    let arguments = [at, len, PROT_READ as usize, flags as usize, file.0 as usize, offset as usize];
    // SAFETY: the caller's promise.
    let page = unsafe { sys::call(Call::Mmap, arguments) }?;
    // The models allow one page at a time.
    if writable && let Err(errno) = remember(page, node, offset) {
        // SAFETY: nobody knows of the mapping yet.
        let _ = unsafe { sys::call(Call::Munmap, [page, len]) };
        return Err(errno);
    }
    Ok(page)
}

fn remember(page: usize, node: c_int, offset: u64) -> Result<()> {
    trap::install();
    let node = Fd(sys::control(node, Control::Duplicate, 3)?);
    let claim = |slot: &Slot| slot.page.compare_exchange(FREE, BUSY, Acquire, Relaxed).is_ok();
    let index = SLOTS.iter().position(claim).ok_or(ENOMEM)?;
    SLOTS[index].offset.store(offset, Relaxed);
    SLOTS[index].node.store(node.keep(), Relaxed);
    SLOTS[index].page.store(page, Release);
    USED.fetch_max(index + 1, Release);
    Ok(())
}

fn forget(start: usize, len: usize) {
    let within = |page: usize| page > BUSY && page.wrapping_sub(start) < len;
    for slot in used() {
        if slot.page.fetch_update(Acquire, Relaxed, |page| within(page).then_some(BUSY)).is_ok() {
            drop(Fd(slot.node.load(Relaxed)));
            slot.page.store(FREE, Release);
        }
    }
}
