//! Racy accesses on x86-64, where plain loads acquire and plain stores release.

use std::arch::asm;
use std::arch::x86_64::{__m128i, __m256i};
use std::mem::transmute;

use super::Word;

/// Has AddressSanitizer check an access to some values, since it cannot see into assembly.
#[inline(always)]
fn announce<T>(_start: *const T, _count: usize) {
    #[cfg(asan)]
    {
        unsafe extern "C" {
            safe fn __asan_loadN(address: usize, len: usize);
        }
        __asan_loadN(_start.addr(), _count * size_of::<T>());
    }
}

macro_rules! word {
    ($ty:ty, $class:ident, $load:literal, $store:literal) => {
        impl Word for $ty {
            #[inline(always)]
            unsafe fn load(from: *const Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { Self::load_at::<0>(from.cast()) }
            }

            #[inline(always)]
            unsafe fn load_at<const OFFSET: usize>(base: *const u8) -> Self {
                announce(base.wrapping_add(OFFSET).cast::<Self>(), 1);
                let value;
                // SAFETY: one aligned load, from memory that the caller vouches for.
                unsafe {
                    asm!($load, at = in(reg) base, offset = const OFFSET, value = lateout($class) value,
                        options(nostack, preserves_flags));
                }
                value
            }

            #[inline(always)]
            unsafe fn store(to: *mut Self, value: Self) {
                announce(to, 1);
                // SAFETY: one aligned store, to memory that the caller vouches for.
                unsafe {
                    asm!($store, at = in(reg) to, value = in($class) value,
                        options(nostack, preserves_flags));
                }
            }
        }
    };
}

word!(u8, reg_byte, "mov {value}, byte ptr [{at} + {offset}]", "mov byte ptr [{at}], {value}");
word!(u16, reg, "movzx {value:e}, word ptr [{at} + {offset}]", "mov word ptr [{at}], {value:x}");
word!(u32, reg, "mov {value:e}, dword ptr [{at} + {offset}]", "mov dword ptr [{at}], {value:e}");
word!(u64, reg, "mov {value}, qword ptr [{at} + {offset}]", "mov qword ptr [{at}], {value}");

/// Starts to take the cache line at `address` from the other cores, for a store that is to come.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: it is only a hint, which changes no memory and faults on no address.
    unsafe { asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, preserves_flags)) };
}

/// Copies `len` bytes, in no particular order. Either side may be shared.
///
/// # Safety
///
/// Both ranges must be mapped, and no Rust reference other than its source may cover `to`.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    announce(from, len);
    announce(to, len);
    // SAFETY: each arm stays within the `len` bytes that the caller vouches for.
    unsafe {
        match len {
            // A word may be a lock or a signal, which its reader clears as soon as it is stored.
            8 => asm!(
                "mov {word}, qword ptr [{from}]",
                "mov qword ptr [{to}], {word}",
                from = in(reg) from, to = in(reg) to, word = out(reg) _,
                options(nostack, preserves_flags),
            ),
            // `rep movsb` takes tens of cycles to start, so short copies are a few moves that may
            // overlap.
            9..=16 => asm!(
                "mov {head}, qword ptr [{from}]",
                "mov {tail}, qword ptr [{from} + {len} - 8]",
                "mov qword ptr [{to}], {head}",
                "mov qword ptr [{to} + {len} - 8], {tail}",
                from = in(reg) from, to = in(reg) to, len = in(reg) len,
                head = out(reg) _, tail = out(reg) _,
                options(nostack, preserves_flags),
            ),
            17..=32 => asm!(
                "movups {head}, xmmword ptr [{from}]",
                "movups {tail}, xmmword ptr [{from} + {len} - 16]",
                "movups xmmword ptr [{to}], {head}",
                "movups xmmword ptr [{to} + {len} - 16], {tail}",
                from = in(reg) from, to = in(reg) to, len = in(reg) len,
                head = out(xmm_reg) _, tail = out(xmm_reg) _,
                options(nostack, preserves_flags),
            ),
            33..=64 => asm!(
                "movups {a}, xmmword ptr [{from}]",
                "movups {b}, xmmword ptr [{from} + 16]",
                "movups {c}, xmmword ptr [{from} + {len} - 32]",
                "movups {d}, xmmword ptr [{from} + {len} - 16]",
                "movups xmmword ptr [{to}], {a}",
                "movups xmmword ptr [{to} + 16], {b}",
                "movups xmmword ptr [{to} + {len} - 32], {c}",
                "movups xmmword ptr [{to} + {len} - 16], {d}",
                from = in(reg) from, to = in(reg) to, len = in(reg) len,
                a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                options(nostack, preserves_flags),
            ),
            // On AMD's cores `rep movsb` goes a byte at a time if `to` is just ahead of `from`
            // within its page. Packets that lie back to back drift through those offsets.
            65.. if (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096)) => {
                copy_by_blocks(from, to, len);
            }
            _ => copy_string(from, to, len),
        }
    }
}

/// # Safety
///
/// As for [`copy`].
#[inline(always)]
unsafe fn copy_string(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and the ABI keeps the direction flag clear.
    unsafe {
        asm!(
            "rep movsb",
            inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
///
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_by_blocks(from: *const u8, to: *mut u8, len: usize) {
    let whole = len - len % 64;
    // SAFETY: the blocks and the rest are together the bytes that the caller vouches for.
    unsafe {
        (0..whole).step_by(64).for_each(|at| write_block(to.add(at), read_block(from.add(at))));
        copy_string(from.add(whole), to.add(whole), len - whole);
    }
}

/// Replaces each of `count` blocks of 64 bytes by a function of its index and itself, in the
/// widest vectors that the CPU has. It is not atomic.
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
    #[target_feature(enable = "avx2")]
    unsafe fn wide(at: *mut u8, count: usize, change: impl Fn(usize, [u8; 64]) -> [u8; 64]) {
        for index in 0..count {
            let at = at.wrapping_add(64 * index);
            let (mut a, mut b): (__m256i, __m256i);
            // SAFETY: the caller vouches for the block, and any bytes make a vector and an array.
            unsafe {
                asm!("vmovups {a}, [{at}]", "vmovups {b}, [{at} + 32]", at = in(reg) at,
                    a = out(ymm_reg) a, b = out(ymm_reg) b, options(nostack, preserves_flags));
                let block = change(index, transmute::<[__m256i; 2], [u8; 64]>([a, b]));
                [a, b] = transmute::<[u8; 64], [__m256i; 2]>(block);
                asm!("vmovups [{at}], {a}", "vmovups [{at} + 32], {b}", at = in(reg) at,
                    a = in(ymm_reg) a, b = in(ymm_reg) b, options(nostack, preserves_flags));
            }
        }
    }
    announce(at, 64 * count);
    // SAFETY: the caller's promise, and the CPU is asked first.
    unsafe {
        if count > 0 && is_x86_feature_detected!("avx2") {
            return wide(at, count, change);
        }
        for index in 0..count {
            let at = at.add(64 * index);
            write_block(at, change(index, read_block(at)));
        }
    }
}

/// Loads 8 bytes, in no particular order with other accesses.
///
/// # Safety
///
/// They must be mapped for reading. They need no alignment.
#[inline(always)]
pub unsafe fn read_word(from: *const u8) -> u64 {
    announce(from, 8);
    let value;
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        asm!("mov {0}, qword ptr [{1}]", lateout(reg) value, in(reg) from, options(nostack, preserves_flags));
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
    announce(to, 8);
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        asm!("mov qword ptr [{1}], {0}", in(reg) value, in(reg) to, options(nostack, preserves_flags));
    }
}

/// Loads 64 bytes into vector registers.
///
/// # Safety
///
/// As for [`read_word`].
#[inline(always)]
unsafe fn read_block(from: *const u8) -> [u8; 64] {
    announce(from, 64);
    let (a, b, c, d): (__m128i, __m128i, __m128i, __m128i);
    // SAFETY: the caller vouches for the bytes, and any bytes make a vector and an array.
    unsafe {
        asm!(
            "movups {a}, xmmword ptr [{at} + 0]",
            "movups {b}, xmmword ptr [{at} + 16]",
            "movups {c}, xmmword ptr [{at} + 32]",
            "movups {d}, xmmword ptr [{at} + 48]",
            at = in(reg) from,
            a = out(xmm_reg) a, b = out(xmm_reg) b, c = out(xmm_reg) c, d = out(xmm_reg) d,
            options(nostack, preserves_flags),
        );
        transmute([a, b, c, d])
    }
}

/// Stores 64 bytes from vector registers.
///
/// # Safety
///
/// As for [`write_word`].
#[inline(always)]
unsafe fn write_block(to: *mut u8, block: [u8; 64]) {
    announce(to, 64);
    // SAFETY: as in `read_block`.
    unsafe {
        let [a, b, c, d]: [__m128i; 4] = transmute(block);
        asm!(
            "movups xmmword ptr [{at} + 0], {a}",
            "movups xmmword ptr [{at} + 16], {b}",
            "movups xmmword ptr [{at} + 32], {c}",
            "movups xmmword ptr [{at} + 48], {d}",
            at = in(reg) to,
            a = in(xmm_reg) a, b = in(xmm_reg) b, c = in(xmm_reg) c, d = in(xmm_reg) d,
            options(nostack, preserves_flags),
        );
    }
}

/// Adds to a word atomically among CPUs, wrapping, and returns what it held.
///
/// # Safety
///
/// As for [`Word::store`].
#[inline(always)]
pub unsafe fn fetch_add(word: *mut u64, mut value: u64) -> u64 {
    announce(word, 1);
    // SAFETY: one locked access to a word that the caller vouches for.
    unsafe {
        asm!("lock xadd qword ptr [{}], {}", in(reg) word, inout(reg) value, options(nostack));
    }
    value
}

/// Replaces a word that holds `expected`, atomically among CPUs, and returns what it held.
///
/// # Safety
///
/// As for [`Word::store`].
#[inline(always)]
pub unsafe fn compare_swap(word: *mut u64, mut expected: u64, new: u64) -> u64 {
    announce(word, 1);
    // SAFETY: one locked access to a word that the caller vouches for.
    unsafe {
        asm!("lock cmpxchg qword ptr [{}], {}", in(reg) word, in(reg) new,
            inout("rax") expected, options(nostack));
    }
    expected
}
