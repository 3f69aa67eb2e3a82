//! The calling process as a kernel sees it: addresses that may be bad, and file descriptors.

mod probe;
mod process;

use std::fmt::Display;
use std::ops::Range;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::path::PathBuf;

use bellpull_base::racy::{self, Word};
use bellpull_providers::seam::Protection;
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::process::Process;
pub(crate) use self::process::has_just_exited;

/// What a system call returns.
pub(crate) type Result<T> = std::result::Result<T, Errno>;

/// The reason for refusing a request that no library should make.
pub(crate) const MALFORMED: &str = "the request is cut short, or sets a reserved field";

/// Fails with `errno` unless `condition` holds, and tells the user the `reason`, which an errno
/// alone would leave them to guess.
pub(crate) fn require(condition: bool, errno: Errno, reason: impl Display) -> Result<()> {
    if condition { Ok(()) } else { Err(refuse(errno, reason)) }
}

/// Logs why a command fails with `errno`.
pub(crate) fn refuse(errno: Errno, reason: impl Display) -> Errno {
    crate::log!(WARN, "refused with {errno:?}: {reason}");
    errno
}

/// As [`refuse`], for what libraries try as a matter of course and then do without. It is no
/// user's mistake, so only a debug log has it.
pub(crate) fn decline(errno: Errno, reason: impl Display) -> Errno {
    crate::log!(DEBUG, "declined with {errno:?}: {reason}");
    errno
}

/// Passes on the failure of a call to the host's kernel.
pub(crate) fn errno_of(error: std::io::Error) -> Errno {
    let errno = error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw);
    refuse(errno, format_args!("the host failed the model: {error}"))
}

pub(crate) fn page_size() -> u64 {
    bellpull_base::os::page_size() as u64
}

/// Who has sent a command: another process, or else this one. Then it stands for the promise of
/// whoever called `Kernel::ioctl`, that the addresses in the command are ours to use for as long
/// as the command or the object that it creates needs them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller(Option<&'static Process>);

impl Caller {
    /// # Safety
    ///
    /// The result must be used only for addresses that one call of `Kernel::ioctl` was given, and
    /// each [`Span`] only for as long as that call's contract keeps its memory mapped.
    pub(crate) unsafe fn vouches() -> Self {
        Self(None)
    }

    /// # Safety
    ///
    /// `process` must outlive every use of the result, and of each [`Span`] that is made with it.
    pub(crate) unsafe fn is(process: &Process) -> Self {
        // SAFETY: the caller's promise.
        Self(Some(unsafe { &*std::ptr::from_ref(process) }))
    }

    pub(crate) fn is_foreign(self) -> bool {
        self.0.is_some()
    }

    /// Where one of the caller's file descriptors can be looked at, or opened again.
    pub(crate) fn descriptor(self, fd: i32) -> PathBuf {
        let name = format!("fd/{fd}");
        self.0.map_or_else(|| format!("/proc/self/{name}").into(), |process| process.path(&name))
    }

    /// Gives the caller a file, and returns the descriptor that is its to close.
    pub(crate) fn install(self, file: OwnedFd) -> Result<u32> {
        match self.0 {
            Some(process) => process.install(file),
            None => Ok(file.into_raw_fd() as u32),
        }
    }

    fn accessible(self, pages: Range<u64>, protection: Protection) -> bool {
        match self.0 {
            Some(process) => process.accessible(pages, protection),
            None => probe::accessible(pages, protection),
        }
    }

    /// A buffer that is read or written during the command. A bad one gives `EFAULT`.
    pub(crate) fn buffer(self, address: u64, len: usize, protection: Protection) -> Result<Span> {
        if len > 0 {
            let pages = pages_of(address, len as u64)
                .ok_or_else(|| refuse(Errno::EFAULT, "a buffer wraps around"))?;
            require(
                self.accessible(pages, protection),
                Errno::EFAULT,
                "a buffer of the command is not mapped",
            )?;
        }
        Ok(Span { caller: self, address, len, protection })
    }

    /// Memory that the device keeps, as `ib_umem_get` takes it.
    pub(crate) fn pin(self, address: u64, len: u64, protection: Protection) -> Result<Span> {
        let pages = pages_of(address, len).filter(|pages| !pages.is_empty());
        let reason = "the memory is not mapped with the rights asked for";
        require(self.accessible(pages.ok_or(Errno::EINVAL)?, protection), Errno::EFAULT, reason)?;
        Ok(Span { caller: self, address, len: len as usize, protection })
    }
}

/// Bytes of the caller that were found mapped. Accesses beyond them are cut short. What another
/// process has since unmapped is neither read nor written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    caller: Caller,
    address: u64,
    len: usize,
    protection: Protection,
}

impl Span {
    pub(crate) const EMPTY: Self =
        Self { caller: Caller(None), address: 0, len: 0, protection: Protection::Read };

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The process that they are in, unless it is this one.
    pub(crate) fn process(&self) -> Option<&Process> {
        self.caller.0
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The part that starts at `offset` and is at most `len` long.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { address: self.address + offset as u64, len: len.min(self.len - offset), ..self }
    }

    pub(crate) fn read(self, offset: usize, to: &mut [u8]) {
        let from = self.part(offset, to.len());
        let to = &mut to[..from.len];
        match self.process() {
            _ if to.is_empty() => {}
            Some(process) => drop(process.read(from.address, to)),
            // SAFETY: the span was readable when it was made, and its `Caller` keeps it so.
            None => unsafe { racy::read(from.as_ptr(), to) },
        }
    }

    pub(crate) fn get<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    pub(crate) fn write(self, offset: usize, from: &(impl IntoBytes + Immutable + ?Sized)) {
        let from = from.as_bytes();
        let to = self.part(offset, from.len());
        let from = &from[..to.len];
        match self.process() {
            _ if from.is_empty() || self.protection == Protection::Read => {}
            Some(process) => drop(process.write(to.address, from)),
            // SAFETY: the span was writable when it was made, and its `Caller` keeps it so and
            // keeps references away from it.
            None => unsafe { racy::write(to.as_ptr(), from) },
        }
    }

    /// Loads an aligned word whole, and before any later read.
    pub(crate) fn load(self, offset: usize) -> u32 {
        let word = self.part(offset, size_of::<u32>());
        let pointer = word.as_ptr().cast::<u32>();
        if word.len < size_of::<u32>() || !pointer.is_aligned() {
            return 0;
        }
        if self.process().is_none() {
            // SAFETY: as for `read`, and the word is aligned.
            return unsafe { u32::load(pointer) };
        }
        // Linux may copy it bytewise, but will not tear it twice in the same way.
        let mut value = word.get(0);
        for _ in 0..1000 {
            if std::mem::replace(&mut value, word.get(0)) == value {
                break;
            }
        }
        value
    }

    /// Writes an entry of a ring, and last of all its byte `owner`, which hands it over.
    pub(crate) fn publish(self, offset: usize, entry: &(impl IntoBytes + Immutable), owner: usize) {
        let entry = entry.as_bytes();
        self.write(offset, &entry[..owner]);
        self.write(offset + owner + 1, &entry[owner + 1..]);
        let to = self.part(offset + owner, 1);
        if self.process().is_some() {
            to.write(0, &entry[owner]);
        } else if to.len > 0 && self.protection == Protection::ReadWrite {
            // SAFETY: as for `write`.
            unsafe { u8::store(to.as_ptr(), entry[owner]) }
        }
    }
}

/// The whole pages that hold some bytes, unless they would pass the end of the address space.
fn pages_of(address: u64, len: u64) -> Option<Range<u64>> {
    let page = page_size();
    Some(address / page * page..address.checked_add(len)?.checked_next_multiple_of(page)?)
}
