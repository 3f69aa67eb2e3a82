//! The little that is needed of glibc on x86-64, and the means to stand in front of it.

use core::ffi::{CStr, c_char, c_int, c_long, c_void};
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub const EINTR: c_int = 4;
pub const EIO: c_int = 5;
pub const EAGAIN: c_int = 11;
pub const ENOMEM: c_int = 12;
pub const ENODEV: c_int = 19;
pub const EPROTONOSUPPORT: c_int = 93;
pub const O_CLOEXEC: c_int = 0o2000000;

#[link(name = "c")]
unsafe extern "C" {
    #[cfg(panic = "abort")]
    pub safe fn abort() -> !;
    pub safe fn getpid() -> c_int;
    pub safe fn raise(signal: c_int) -> c_int;
    pub fn getenv(name: *const c_char) -> *const c_char;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    safe fn __errno_location() -> *mut c_int;
}

/// System calls, by number.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Open = 2,
    Close = 3,
    Mmap = 9,
    Munmap = 11,
    SigProcMask = 14,
    Writev = 20,
    Socket = 41,
    Connect = 42,
    RecvFrom = 45,
    SendMsg = 46,
    RecvMsg = 47,
    GetPeerName = 52,
    SocketPair = 53,
    Fcntl = 72,
    GetTid = 186,
    Futex = 202,
    StatAt = 262,
}

/// A result, or an errno.
pub type Result<T> = core::result::Result<T, c_int>;

/// Goes straight to Linux, past every other library's hooks, and leaves `errno` alone.
///
/// # Safety
///
/// The arguments must suit the call.
pub unsafe fn call<const N: usize>(call: Call, given: [usize; N]) -> Result<usize> {
    let argument = |index: usize| given.get(index).copied().unwrap_or(0);
    let result: c_long;
    // SAFETY: the caller's promise. These are the registers that the kernel reads and clobbers.
    unsafe {
        core::arch::asm!(
            "syscall", inlateout("rax") call as c_long => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(-result as c_int) } else { Ok(result as usize) }
}

pub fn thread_id() -> u32 {
    // SAFETY: the call takes no argument.
    unsafe { call(Call::GetTid, []) }.map_or(0, |id| id as u32)
}

/// A pointer as the argument of a system call.
pub fn address<T: ?Sized>(pointer: *const T) -> usize {
    pointer.expose_provenance()
}

/// Gives a result the C way: `failed`, with the reason in `errno`.
pub fn report<T>(result: Result<T>, failed: T) -> T {
    result.unwrap_or_else(|errno| {
        // SAFETY: the location is this thread's, for as long as it lives.
        unsafe { *__errno_location() = errno };
        failed
    })
}

/// Writes one line to the standard error.
pub fn complain(text: &str) {
    let parts = ["bellpull emulate: ", text, "\n"].map(|part| [address(part), part.len()]);
    // SAFETY: each pair is an `iovec` of a live string.
    let _ = unsafe { call(Call::Writev, [2, address(&parts), parts.len()]) };
}

/// A file descriptor that is closed when dropped.
#[derive(Debug)]
pub struct Fd(pub c_int);

impl Fd {
    pub fn open(path: &CStr, flags: c_int) -> Result<Self> {
        // SAFETY: the path is a C string.
        unsafe { call(Call::Open, [address(path), (flags | O_CLOEXEC) as usize]) }
            .map(|fd| Self(fd as c_int))
    }

    pub fn keep(self) -> c_int {
        core::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { call(Call::Close, [self.0 as usize]) };
    }
}

/// The commands of `fcntl` that take and give only numbers.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    GetFlags = 3,
    SetFlags = 4,
    SetOwner = 8,
    GetOwner = 9,
    Duplicate = 1030,
}

pub fn control(fd: c_int, command: Control, argument: c_int) -> Result<c_int> {
    // SAFETY: none of these commands touches memory.
    unsafe { call(Call::Fcntl, [fd as usize, command as usize, argument as usize]) }
        .map(|result| result as c_int)
}

/// Sets which signals this thread blocks, one bit each, and returns which it did.
pub fn block_signals(mask: u64) -> u64 {
    const SET_MASK: usize = 2;
    let mut before = 0_u64;
    // SAFETY: both sets are live, and of the size given.
    let _ =
        unsafe { call(Call::SigProcMask, [SET_MASK, address(&mask), address(&raw mut before), 8]) };
    before
}

/// The definition of `name` that ours hides, looked up once.
pub fn hidden(cache: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    const NEXT: *mut c_void = usize::MAX as *mut c_void;
    if cache.load(Relaxed).is_null() {
        // SAFETY: the name is a C string.
        cache.store(unsafe { dlsym(NEXT, name.as_ptr()) }, Relaxed);
    }
    assert!(!cache.load(Relaxed).is_null(), "whoever calls it was linked against it");
    cache.load(Relaxed)
}

/// Defines C functions in front of glibc's. In each body, `next` is the function that it hides.
///
/// On x86-64 a variadic call passes its integers as any other does, so `open` and `ioctl` are
/// declared with their optional argument.
macro_rules! hooks {
    ($($($name:ident),+: $parameters:tt -> $result:ty = |$next:ident| $body:expr;)*) => {
        $($($crate::sys::hooks!(@one $name $parameters $result, $next, $body);)+)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        #[unsafe(export_name = $crate::sys::symbol!($name))]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            use core::{ffi::{CStr, c_void}, sync::atomic::AtomicPtr};
            type Hidden = unsafe extern "C" fn($($type),*) -> $result;
            static CACHE: AtomicPtr<c_void> = AtomicPtr::new(core::ptr::null_mut());
            const NAME: &[u8] = concat!(stringify!($name), "\0").as_bytes();
            // SAFETY: the name ends with its only zero, and glibc's function of that name has this
            // signature. The body relies on what that function demands of its callers, and no more.
            unsafe {
                let hidden = $crate::sys::hidden(&CACHE, CStr::from_bytes_with_nul_unchecked(NAME));
                let $next = core::mem::transmute::<*mut c_void, Hidden>(hidden);
                $body
            }
        }
    };
}

/// A test program must keep its own C library.
#[cfg(test)]
macro_rules! symbol {
    ($name:ident) => {
        concat!("unhooked_", stringify!($name))
    };
}

#[cfg(not(test))]
macro_rules! symbol {
    ($name:ident) => {
        stringify!($name)
    };
}

pub(crate) use {hooks, symbol};
