//! Racy accesses on x86-64, where plain loads acquire and plain stores release.

use std::arch::asm;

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
                announce(from, 1);
                let value;
                // SAFETY: one aligned load, from memory that the caller vouches for.
                unsafe {
                    asm!($load, at = in(reg) from, value = lateout($class) value,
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

word!(u8, reg_byte, "mov {value}, byte ptr [{at}]", "mov byte ptr [{at}], {value}");
word!(u16, reg, "movzx {value:e}, word ptr [{at}]", "mov word ptr [{at}], {value:x}");
word!(u32, reg, "mov {value:e}, dword ptr [{at}]", "mov dword ptr [{at}], {value:e}");
word!(u64, reg, "mov {value}, qword ptr [{at}]", "mov qword ptr [{at}], {value}");

/// Copies `len` bytes, in no particular order. Either side may be shared.
///
/// # Safety
///
/// Both ranges must be mapped, and no Rust reference other than its source may cover `to`.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    announce(from, len);
    announce(to, len);
    // SAFETY: each arm stays within the `len` bytes that the caller vouches for, and the ABI
    // keeps the direction flag clear.
    unsafe {
        match len {
            // A word may be a lock or a signal, which its reader clears as soon as it is stored.
            8 => asm!(
                "mov {word}, qword ptr [{from}]",
                "mov qword ptr [{to}], {word}",
                from = in(reg) from, to = in(reg) to, word = out(reg) _,
                options(nostack, preserves_flags),
            ),
            // `rep movsb` takes tens of cycles to start, so short copies are two moves that may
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
            _ => asm!(
                "rep movsb",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            ),
        }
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
