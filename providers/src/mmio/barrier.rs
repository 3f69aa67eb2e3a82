//! Ordering between the CPU and a device, and stores of a fixed width.
//!
//! Rust's fences will not do. They order threads, which on aarch64 leaves out devices, and on
//! x86-64 they leave out write-combining buffers. Each function here is a compiler barrier too.

use std::arch::asm;

macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($aarch64, options(nostack, preserves_flags));
        }
    };
}

/// The device sees earlier stores to memory before later ones: a WQE before the doorbell record
/// that announces it. It pairs with the device's read of that record.
#[inline(always)]
pub(crate) fn to_device() {
    barrier!(x86_64: "", aarch64: "dmb oshst");
}

/// Earlier loads finish before later loads and stores: a CQE's ownership before its other fields
/// and its data, and those before the store that hands the entry back. It pairs with the device's
/// write of the CQE, which follows the data.
///
/// x86-64 never reorders loads from write-back memory, so like the kernel's `dma_rmb` this is no
/// instruction there.
#[inline(always)]
pub(crate) fn from_device() {
    barrier!(x86_64: "", aarch64: "dmb oshld");
}

/// Earlier stores to memory are visible before a store to a register, even a write-combining one:
/// the device must not fetch a WQE that is still in a store buffer.
#[inline(always)]
pub(crate) fn before_doorbell() {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}

/// Empties this CPU's write-combining buffers. Otherwise a doorbell can linger there, and one from
/// the next CPU that runs the queue can overtake it.
#[inline(always)]
pub(crate) fn after_doorbell() {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}

/// One 64-bit store. On aarch64 it has no writeback, which a hypervisor could not emulate.
///
/// # Safety
///
/// `to` must be aligned and mapped.
#[inline(always)]
pub(super) unsafe fn store_register(to: *mut u64, value: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov qword ptr [{}], {}", in(reg) to, in(reg) value, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("str {1}, [{0}]", in(reg) to, in(reg) value, options(nostack, preserves_flags));
    }
}

/// Fills one write-combining buffer: 64 bytes, in order, with nothing between the stores.
///
/// # Safety
///
/// Both must be aligned to 64 bytes, and mapped for as many.
#[inline(always)]
pub(super) unsafe fn store_block(to: *mut u64, from: *const u8) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "movaps {a}, [{from}]",
            "movaps {b}, [{from} + 16]",
            "movaps {c}, [{from} + 32]",
            "movaps {d}, [{from} + 48]",
            "movaps [{to}], {a}",
            "movaps [{to} + 16], {b}",
            "movaps [{to} + 32], {c}",
            "movaps [{to} + 48], {d}",
            from = in(reg) from, to = in(reg) to,
            a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ld1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{from}]",
            "st1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            from = in(reg) from, to = in(reg) to,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
}
