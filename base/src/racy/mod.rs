//! Access to memory that a device or a peer may write at the same moment.
//!
//! Under a race, `memcpy` and volatile accesses are undefined in Rust, and so are atomics of mixed
//! sizes. These functions are inline assembly, which the compiler must treat as it would a series
//! of relaxed one-byte atomics: a race can tear a value and do nothing worse. None of them is
//! moved across another, or across any other access to memory, by the compiler.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("Bellpull runs on little-endian Linux, on x86-64 and aarch64");

use std::sync::atomic::{Ordering, fence};

pub use arch::{compare_swap, copy, fetch_add, prefetch_for_write, update_blocks};

/// An integer that the CPU loads and stores in one access.
pub trait Word: Copy {
    /// Loads the word whole. Later loads of this thread are not satisfied before it.
    ///
    /// # Safety
    ///
    /// `from` must be aligned and mapped for reading.
    unsafe fn load(from: *const Self) -> Self;

    /// As [`load`](Self::load), `OFFSET` bytes after `base`. On x86-64 that spares an addition.
    ///
    /// # Safety
    ///
    /// The same, for the word's own address.
    #[inline(always)]
    unsafe fn load_at<const OFFSET: usize>(base: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::load(base.wrapping_add(OFFSET).cast()) }
    }

    /// Stores the word whole, after every earlier access of this thread.
    ///
    /// # Safety
    ///
    /// `to` must be aligned and mapped for writing, with no Rust reference to it alive.
    unsafe fn store(to: *mut Self, value: Self);
}

/// Fills `to` from shared memory, before any later access of this thread.
///
/// # Safety
///
/// `from` must be mapped for reading `to.len()` bytes.
#[inline(always)]
pub unsafe fn read(from: *const u8, to: &mut [u8]) {
    // SAFETY: the caller vouches for `from`, and nothing may overlap a `&mut` slice.
    unsafe {
        match <&mut [u8; 8]>::try_from(&mut *to) {
            // Apart, so that a value of the caller's can stay in a register.
            Ok(word) => *word = arch::read_word(from).to_ne_bytes(),
            Err(_) => copy(from, to.as_mut_ptr(), to.len()),
        }
    }
    fence(Ordering::Acquire);
}

/// Copies `from` into shared memory.
///
/// # Safety
///
/// `to` must be mapped for writing `from.len()` bytes, with no Rust reference to them alive.
#[inline(always)]
pub unsafe fn write(to: *mut u8, from: &[u8]) {
    // SAFETY: the caller vouches for `to`, which no reference overlaps, so `from` does not.
    unsafe {
        match from.try_into() {
            Ok(word) => arch::write_word(to, u64::from_ne_bytes(word)),
            Err(_) => copy(from.as_ptr(), to, from.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_bytes_asked_for() {
        let source: Vec<u8> = (0..600u32).map(|i| (i % 251) as u8 + 1).collect();
        for len in 0..=520 {
            for skew in [0, 1, 7] {
                let mut target = vec![0u8; 600];
                // SAFETY: `skew + len` is within `target`, which is not borrowed meanwhile.
                unsafe { write(target.as_mut_ptr().add(skew), &source[3..3 + len]) };
                let mut expected = vec![0u8; 600];
                expected[skew..skew + len].copy_from_slice(&source[3..3 + len]);
                assert_eq!(target, expected, "{len} bytes at {skew}");
            }
        }
    }

    /// Stored twice, a lock or a signal would come back after its reader had cleared it.
    #[test]
    fn a_word_is_stored_once() {
        use std::sync::atomic::Ordering::Relaxed;
        use std::sync::atomic::{AtomicBool, AtomicU64};

        let (word, done) = (AtomicU64::new(0), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for value in 1..=2_000_000_u64 {
                    let bytes = value.to_ne_bytes();
                    // SAFETY: the word is an atomic, which may change behind a reference.
                    unsafe { write(word.as_ptr().cast(), std::hint::black_box(&bytes[..])) };
                }
                done.store(true, Relaxed);
            });
            let mut last = 0;
            while !done.load(Relaxed) {
                if let value @ 1.. = word.swap(0, Relaxed) {
                    assert_ne!(std::mem::replace(&mut last, value), value);
                }
            }
        });
    }

    /// A run under the sanitizer means something only if these are caught.
    #[test]
    #[cfg(asan)]
    fn the_sanitizer_sees_into_the_assembly() {
        const PLANT: &str = "BELLPULL_TEST_PLANT";
        if let Ok(fault) = std::env::var(PLANT) {
            let mut short = std::hint::black_box(vec![0_u64; 8]);
            let start = short.as_mut_ptr();
            if fault == "free" {
                drop(short);
            }
            // SAFETY: these are the faults, and the sanitizer ends the process before each happens.
            return unsafe {
                match &*fault {
                    "read" => read(start.cast(), &mut [0; 65]),
                    "word" => write(start.add(8).cast(), &[0; 8]),
                    "atomic" => _ = fetch_add(start.add(8), 1),
                    "blocks" => update_blocks(start.cast(), 2, |_, block| block),
                    _ => write(start.cast(), &[0; 64]),
                }
            };
        }
        for fault in ["read", "word", "atomic", "blocks", "free"] {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            child.arg("sees_into_the_assembly").env(PLANT, fault);
            let report = child.env("ASAN_OPTIONS", "symbolize=0").output().unwrap().stderr;
            let report = String::from_utf8_lossy(&report);
            let kind = if fault == "free" { "heap-use-after-free" } else { "after 64-byte region" };
            assert!(
                report.contains("AddressSanitizer") && report.contains(kind),
                "{fault}: {report}"
            );
        }
    }

    #[test]
    fn blocks_are_updated_at_any_alignment() {
        let mut bytes = [1; 132];
        // SAFETY: the two blocks are within the array.
        unsafe {
            update_blocks(bytes.as_mut_ptr().add(3), 2, |index, block| {
                block.map(|byte| byte + 1 + index as u8)
            })
        };
        assert_eq!(bytes[..], [&[1; 3][..], &[2; 64], &[3; 64], &[1]].concat());
    }

    #[test]
    fn copies_between_all_offsets_in_a_page() {
        for (ahead, len) in (0..40).flat_map(|ahead| [63, 64, 65, 200].map(|len| (ahead, len))) {
            let mut bytes: Vec<u8> = (0..4400u32).map(|at| (at % 251) as u8).collect();
            let mut expected = bytes.clone();
            expected.copy_within(..len, 4096 + ahead);
            let start = bytes.as_mut_ptr();
            // SAFETY: both ranges are within the vector, which is not borrowed meanwhile.
            unsafe { copy(start, start.add(4096 + ahead), len) };
            assert_eq!(bytes, expected, "{len} bytes, {ahead} ahead");
        }
    }

    #[test]
    fn atomics_return_the_previous_value() {
        let mut word = u64::MAX;
        let word = &raw mut word;
        // SAFETY: `word` points to an aligned local.
        unsafe {
            assert_eq!(fetch_add(word, 3), u64::MAX);
            assert_eq!(compare_swap(word, 1, 9), 2);
            assert_eq!(compare_swap(word, 2, 9), 2);
            assert_eq!(u64::load(word), 9);
            u16::store(word.cast(), 0x0102);
            assert_eq!((u8::load(word.cast()), u32::load(word.cast())), (2, 0x0102));
        }
    }
}
