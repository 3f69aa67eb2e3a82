//! Racy accesses on aarch64, in instructions that every ARMv8.0 core has.
//!
//! Each atomic is a full barrier, as a locked instruction is on x86-64. `stlxr` alone is not: a later
//! load may be satisfied before other cores see its store. So `dmb ish` follows it, as in Linux.

use std::arch::asm;

use super::Word;

macro_rules! word {
    ($ty:ty, $load:literal, $store:literal) => {
        impl Word for $ty {
            #[inline(always)]
            unsafe fn load(from: *const Self) -> Self {
                let value;
                // SAFETY: one aligned load, from memory that the caller vouches for.
                unsafe {
                    asm!($load, at = in(reg) from, value = lateout(reg) value,
                        options(nostack, preserves_flags));
                }
                value
            }

            #[inline(always)]
            unsafe fn store(to: *mut Self, value: Self) {
                // SAFETY: one aligned store, to memory that the caller vouches for.
                unsafe {
                    asm!($store, at = in(reg) to, value = in(reg) value,
                        options(nostack, preserves_flags));
                }
            }
        }
    };
}

word!(u8, "ldarb {value:w}, [{at}]", "stlrb {value:w}, [{at}]");
word!(u16, "ldarh {value:w}, [{at}]", "stlrh {value:w}, [{at}]");
word!(u32, "ldar {value:w}, [{at}]", "stlr {value:w}, [{at}]");
word!(u64, "ldar {value:x}, [{at}]", "stlr {value:x}, [{at}]");

/// Starts to take the cache line at `address` from the other cores, for a store that is to come.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: it is only a hint, which changes no memory and faults on no address.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nostack, preserves_flags))
    };
}

/// Copies `len` bytes, in no particular order. Either side may be shared.
///
/// # Safety
///
/// Both ranges must be mapped, and no Rust reference other than its source may cover `to`.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the three loops together move exactly the `len` bytes that the caller vouches for.
    unsafe {
        asm!(
            "2: cmp {len}, #32",
            "   b.lo 3f",
            "   ldp {a:q}, {b:q}, [{from}], #32",
            "   stp {a:q}, {b:q}, [{to}], #32",
            "   sub {len}, {len}, #32",
            "   b 2b",
            "3: cmp {len}, #8",
            "   b.lo 4f",
            "   ldr {word}, [{from}], #8",
            "   str {word}, [{to}], #8",
            "   sub {len}, {len}, #8",
            "   b 3b",
            "4: cbz {len}, 5f",
            "   ldrb {word:w}, [{from}], #1",
            "   strb {word:w}, [{to}], #1",
            "   sub {len}, {len}, #1",
            "   b 4b",
            "5:",
            from = inout(reg) from => _, to = inout(reg) to => _, len = inout(reg) len => _,
            a = out(vreg) _, b = out(vreg) _, word = out(reg) _,
            options(nostack),
        );
    }
}

/// Loads 8 bytes, in no particular order with other accesses.
///
/// # Safety
///
/// They must be mapped for reading. They need no alignment.
#[inline(always)]
pub unsafe fn read_word(from: *const u8) -> u64 {
    let value;
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        asm!("ldr {0}, [{1}]", lateout(reg) value, in(reg) from, options(nostack, preserves_flags));
    }
    value
}

/// Stores 8 bytes, in no particular order with other accesses.
///
/// # Safety
///
/// They must be mapped for writing, with no Rust reference to them alive.
#[inline(always)]
pub unsafe fn write_word(to: *mut u8, value: u64) {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        asm!("str {0}, [{1}]", in(reg) value, in(reg) to, options(nostack, preserves_flags));
    }
}

/// Replaces each of `count` blocks of 64 bytes by a function of its index and itself. It is not
/// atomic.
///
/// # Safety
///
/// The blocks must be mapped for writing, with no Rust reference to them alive.
#[inline(always)]
pub unsafe fn update_blocks(
    at: *mut u8,
    count: usize,
    change: impl Fn(usize, [u8; 64]) -> [u8; 64],
) {
    for index in 0..count {
        let (at, mut block) = (at.wrapping_add(64 * index), [0; 64]);
        // SAFETY: the caller vouches for the block.
        unsafe {
            copy(at, block.as_mut_ptr(), 64);
            copy(change(index, block).as_ptr(), at, 64);
        }
    }
}

/// Adds to a word atomically among CPUs, wrapping, and returns what it held.
///
/// # Safety
///
/// As for [`Word::store`].
#[inline(always)]
pub unsafe fn fetch_add(word: *mut u64, value: u64) -> u64 {
    let old;
    // SAFETY: exclusive accesses to a word that the caller vouches for.
    unsafe {
        asm!(
            "2: ldaxr {old}, [{word}]",
            "   add {new}, {old}, {value}",
            "   stlxr {lost:w}, {new}, [{word}]",
            "   cbnz {lost:w}, 2b",
            "   dmb ish",
            word = in(reg) word, value = in(reg) value,
            old = out(reg) old, new = out(reg) _, lost = out(reg) _,
            options(nostack, preserves_flags),
        );
    }
    old
}

/// Replaces a word that holds `expected`, atomically among CPUs, and returns what it held.
///
/// # Safety
///
/// As for [`Word::store`].
#[inline(always)]
pub unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> u64 {
    let old;
    // SAFETY: exclusive accesses to a word that the caller vouches for.
    unsafe {
        asm!(
            "2: ldaxr {old}, [{word}]",
            "   cmp {old}, {expected}",
            "   b.ne 3f",
            "   stlxr {lost:w}, {new}, [{word}]",
            "   cbnz {lost:w}, 2b",
            "3: dmb ish",
            word = in(reg) word, expected = in(reg) expected, new = in(reg) new,
            old = out(reg) old, lost = out(reg) _,
            options(nostack),
        );
    }
    old
}
