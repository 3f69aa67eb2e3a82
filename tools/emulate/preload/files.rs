//! Shows the emulated device's files in place of the host's.

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::sys::{self, hooks, report};
use crate::wire::{CM_DEVICE_NUMBER, CM_NODE, DEVICE_NUMBER, NODE, ROOT_VARIABLE};
use crate::{channel, node, socket};

/// Most libraries honour `SYSFS_PATH`, but not for every file.
const EMULATED: [&[u8]; 3] =
    [b"/dev/infiniband", b"/sys/class/infiniband", b"/sys/class/misc/rdma_cm"];

type Name = *const c_char;

hooks! {
    open, open64: (name: Name, flags: c_int, mode: c_uint) -> c_int =
        |next| open_with(name, flags, |name| next(name, flags, mode));
    __open_2, __open64_2: (name: Name, flags: c_int) -> c_int =
        |next| open_with(name, flags, |name| next(name, flags));
    openat, openat64: (at: c_int, name: Name, flags: c_int, mode: c_uint) -> c_int =
        |next| open_with(name, flags, |name| next(at, name, flags, mode));
    fopen, fopen64: (name: Name, mode: Name) -> *mut c_void =
        |next| redirect(name, |name| next(name, mode));
    opendir: (name: Name) -> *mut c_void = |next| redirect(name, |name| next(name));
    access: (name: Name, mode: c_int) -> c_int = |next| redirect(name, |name| next(name, mode));
    faccessat: (at: c_int, name: Name, mode: c_int, flags: c_int) -> c_int =
        |next| redirect(name, |name| next(at, name, mode, flags));
    readlink: (name: Name, to: *mut c_char, len: usize) -> isize =
        |next| redirect(name, |name| next(name, to, len));

    stat, stat64, lstat, lstat64: (name: Name, to: *mut Stat) -> c_int =
        |next| describe(-1, name, to, |name| next(name, to));
    fstat, fstat64: (fd: c_int, to: *mut Stat) -> c_int =
        |next| describe(fd, c"".as_ptr(), to, |_| next(fd, to));
    fstatat, fstatat64: (at: c_int, name: Name, to: *mut Stat, flags: c_int) -> c_int =
        |next| describe(at, name, to, |name| next(at, name, to, flags));
    statx: (at: c_int, name: Name, flags: c_int, mask: c_uint, to: *mut Statx) -> c_int =
        |next| describe(at, name, to, |name| next(at, name, flags, mask, to));
}

/// Defines the functions that programs call if they were built for a glibc before 2.33. Later ones
/// hide them from `dlsym` and earlier ones lack their successors, so these go straight to Linux.
macro_rules! versioned {
    ($($($name:ident),+: |$subject:ident: $type:ty| $arguments:expr;)*) => {$($(
        #[unsafe(export_name = sys::symbol!($name))]
        unsafe extern "C" fn $name(_version: c_int, $subject: $type, to: *mut Stat) -> c_int {
            let (at, name, flags): (c_int, Name, usize) = $arguments;
            // SAFETY: the caller gives a C string and room for a `struct stat`.
            unsafe {
                describe(at, name, to, |name| {
                    let arguments = [at as usize, sys::address(name), sys::address(to), flags];
                    report(sys::call(sys::Call::StatAt, arguments).map(|_| 0), -1)
                })
            }
        }
    )+)*};
}

const AT_FDCWD: c_int = -100;
const AT_SYMLINK_NOFOLLOW: usize = 0x100;
const AT_EMPTY_PATH: usize = 0x1000;

versioned! {
    __xstat, __xstat64: |name: Name| (AT_FDCWD, name, 0);
    __lxstat, __lxstat64: |name: Name| (AT_FDCWD, name, AT_SYMLINK_NOFOLLOW);
    __fxstat, __fxstat64: |fd: c_int| (fd.max(-1), c"".as_ptr(), AT_EMPTY_PATH);
}

/// A path in the directory that stands in for `/`.
pub struct Path {
    buffer: [u8; 512],
    len: usize,
}

impl Path {
    pub fn emulated(path: &[u8]) -> Option<Self> {
        // SAFETY: the name is a C string, and so is the value unless it is null. A program that
        // changes its environment while other threads run has broken glibc's rules already.
        let root = unsafe { bytes(sys::getenv(ROOT_VARIABLE.as_ptr())) }?;
        let mut this = Self { buffer: [0; 512], len: root.len() + path.len() };
        let (_zero, room) = this.buffer.split_last_mut()?;
        let (head, tail) = room.get_mut(..this.len)?.split_at_mut(root.len());
        head.copy_from_slice(root);
        tail.copy_from_slice(path);
        Some(this)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

/// # Safety
///
/// `name` must be null or a C string, here and in the functions below.
unsafe fn bytes<'a>(name: Name) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes())
}

/// Whether `name` leads to `path`, perhaps with slashes doubled.
unsafe fn is(name: Name, path: &str) -> bool {
    fn parts(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        path.split(|&byte| byte == b'/').filter(|part| !part.is_empty())
    }
    // SAFETY: the caller's promise.
    unsafe { bytes(name) }
        .is_some_and(|it| it.starts_with(b"/") && parts(it).eq(parts(path.as_bytes())))
}

unsafe fn redirect<T>(name: Name, next: impl FnOnce(Name) -> T) -> T {
    // SAFETY: the caller's promise.
    let ours = unsafe { bytes(name) }.filter(|path| EMULATED.iter().any(|it| path.starts_with(it)));
    match ours.and_then(Path::emulated) {
        Some(path) => next(path.buffer.as_ptr().cast()),
        None => next(name),
    }
}

unsafe fn open_with(name: Name, flags: c_int, next: impl FnOnce(Name) -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if is(name, NODE) {
            report(node::open(), -1)
        } else if is(name, CM_NODE) {
            report(channel::open(flags), -1)
        } else {
            redirect(name, next)
        }
    }
}

/// Runs a call of the `stat` family, which finds a node to be a socket, and corrects that.
///
/// `to` must be what `next` fills in.
unsafe fn describe(
    at: c_int,
    name: Name,
    to: *mut impl Status,
    next: impl FnOnce(Name) -> c_int,
) -> c_int {
    const S_IFMT: u32 = 0o170000;
    const S_IFSOCK: u32 = 0o140000;
    // SAFETY: the caller's promise; and once `next` has succeeded, `to` is valid.
    unsafe {
        let result = redirect(name, next);
        if result == 0 && (*to).mode() & S_IFMT == S_IFSOCK {
            let by_descriptor = bytes(name).is_none_or(<[u8]>::is_empty);
            let by_name = || [NODE, CM_NODE].into_iter().find(|node| is(name, node));
            match if by_descriptor { socket::node_of(at) } else { by_name() } {
                Some(NODE) => (*to).disguise(DEVICE_NUMBER),
                Some(_) => (*to).disguise(CM_DEVICE_NUMBER),
                None => {}
            }
        }
        result
    }
}

trait Status {
    /// A character device that everybody may read and write.
    const NODE_MODE: u16 = 0o020666;

    fn mode(&self) -> u32;
    fn disguise(&mut self, number: (u32, u32));
}

/// The start of `struct stat`.
#[repr(C)]
struct Stat {
    before: [u64; 3],
    mode: u32,
    owners: [u32; 3],
    rdev: u64,
}

impl Status for Stat {
    fn mode(&self) -> u32 {
        self.mode
    }

    fn disguise(&mut self, (major, minor): (u32, u32)) {
        (self.mode, self.rdev) = (Self::NODE_MODE.into(), (major << 8 | minor).into());
    }
}

/// The start of `struct statx`.
#[repr(C)]
struct Statx {
    before: [u32; 7],
    mode: u16,
    between: [u16; 49],
    rdev: [u32; 2],
}

impl Status for Statx {
    fn mode(&self) -> u32 {
        self.mode.into()
    }

    fn disguise(&mut self, number: (u32, u32)) {
        (self.mode, self.rdev) = (Self::NODE_MODE, number.into());
    }
}
