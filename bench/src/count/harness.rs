//! What makes a count repeat exactly: a network that moves only when it is told to, a clock that
//! stands still, seeded random numbers, and an allocator with no history.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::hint::black_box;
use std::io::stdin;
use std::num::NonZero;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::{libc, unistd};

static CLOCK_IS_STOPPED: AtomicBool = AtomicBool::new(false);
static NETWORK_IS_HELD: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RANDOM: RefCell<Option<Rng>> = const { RefCell::new(None) };
}

/// Gives functions names by which Callgrind can find them.
macro_rules! named {
    ($($function:item)*) => {$(
        #[inline(never)]
        // SAFETY: no library has a symbol that starts with `count_`, `skip_` or `case_`.
        #[unsafe(no_mangle)]
        $function
    )*};
}
pub(crate) use named;

named! {
    /// [`settle`], for a counted function to call.
    pub fn skip_settle() {
        settle();
    }

    /// Callgrind forgets what it has counted so far, which was a warm-up.
    pub fn case_begins() {
        black_box(());
    }

    /// Callgrind writes out what it has counted, which stands for this many operations.
    pub fn case_ends(operations: usize) {
        println!("operations {operations}");
    }
}

/// Lets the NICs finish all that has been posted, and then holds the target's NIC still. So the
/// next poll finds every CQE so far, and no more come until the network is let go again.
pub fn settle() {
    ask(b's');
    NETWORK_IS_HELD.store(true, Relaxed);
}

/// Lets the network run freely, for calls that wait and are not counted.
pub fn release() {
    NETWORK_IS_HELD.store(false, Relaxed);
    ask(b'r');
}

/// The standard input is a socket to `cargo xtask`, which stops and continues the target's NIC.
fn ask(request: u8) {
    let answered = unistd::write(stdin(), &[request]).and_then(|_| unistd::read(stdin(), &mut [0]));
    assert_eq!(answered, Ok(1), "`cargo xtask bench` did not answer");
}

/// A worker checks its peers for silence every few dozen milliseconds. Under Callgrind that would
/// fall into a counted call on some runs and not on others.
pub fn stop_the_clock() {
    CLOCK_IS_STOPPED.store(true, Relaxed);
}

/// Takes the place of the C library's.
///
/// # Safety
///
/// `time` must be valid for writes.
// SAFETY: it has the C library's signature, and keeps its contract.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    if !CLOCK_IS_STOPPED.load(Relaxed) {
        // SAFETY: the caller's promise.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as i32;
    }
    if !NETWORK_IS_HELD.load(Relaxed) {
        // A wait never finds that it has polled for long enough to sleep, so it makes way here.
        std::thread::yield_now();
    }
    // Far ahead of the kernel's clock, so that no deadline given to the kernel has passed.
    // SAFETY: the caller's promise.
    unsafe { time.write(libc::timespec { tv_sec: 1 << 31, tv_nsec: 0 }) };
    0
}

/// What a look-up in a hash table costs depends on the table's seed, and on the ids of engines and
/// grants. This makes them the same on each run, for those that this thread draws.
pub fn seed_this_thread(seed: u64) {
    RANDOM.set(Some(Rng::with_seed(seed)));
}

/// Takes the place of the C library's.
///
/// # Safety
///
/// `bytes` must be valid for writes of `len` bytes.
// SAFETY: it has the C library's signature, and fills the same bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(bytes: *mut u8, len: usize, flags: u32) -> isize {
    RANDOM.with_borrow_mut(|seeded| match seeded {
        Some(rng) => {
            // SAFETY: the caller's promise.
            (0..len).for_each(|at| unsafe { bytes.add(at).write(rng.u8(..)) });
            len as isize
        }
        // SAFETY: the caller's promise.
        None => unsafe { libc::syscall(libc::SYS_getrandom, bytes, len, flags) as isize },
    })
}

/// What `malloc` costs depends on all that any thread has freed before. So while the network is
/// held, which includes all counted code, each allocation is a new mapping. Nothing is ever freed.
///
/// What a long `memcpy` costs depends on where in a page each end lies, and the heap's layout changes
/// even with the length of this program's path. So a long block is always a new mapping.
struct Forgetful;

/// The most bytes that both glibc and `racy` copy without a look at the addresses.
const SHORT_COPY: usize = 64;

#[global_allocator]
static ALLOCATOR: Forgetful = Forgetful;

// SAFETY: a block is the system allocator's, or else new pages, which are aligned to 4096 bytes.
unsafe impl GlobalAlloc for Forgetful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let is_mapped = NETWORK_IS_HELD.load(Relaxed) || layout.size() > SHORT_COPY;
        match NonZero::new(layout.size()) {
            Some(size) if is_mapped && layout.align() <= 4096 => {
                let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
                // SAFETY: the kernel chooses the address, so no mapping is replaced.
                let pages = unsafe { mmap_anonymous(None, size, rights, MapFlags::MAP_PRIVATE) };
                pages.map_or(std::ptr::null_mut(), |pages| pages.as_ptr().cast())
            }
            // SAFETY: the caller's promise.
            _ => unsafe { System.alloc(layout) },
        }
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}
