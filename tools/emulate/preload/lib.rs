//! The library that `bellpull emulate` preloads into a program.
//!
//! It holds no model. It turns the program's use of a device node into messages to the supervisor,
//! much as the CPU turns it into system calls and bus cycles:
//!
//! - [`files`] shows the emulated sysfs and `/dev/infiniband` in place of the host's.
//! - [`node`] opens the node, and passes on its ioctls.
//! - [`channel`] opens `rdma_cm`, and passes on what is written to it.
//! - [`registers`] maps its doorbell pages read-only, so that each store faults.
//! - [`trap`] takes the fault, has [`store`] decode the instruction, reports it and skips it.
//!
//! It may be called before `main`, from an allocator and from a signal handler, so it allocates
//! nothing, starts no thread and has no thread-local state.

#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#![no_std]

#[cfg(not(panic = "abort"))]
extern crate std;

mod channel;
mod files;
mod node;
mod registers;
mod socket;
mod store;
mod sys;
mod trap;
mod wire;

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    sys::complain("the preloaded library has met a bug of its own");
    sys::abort()
}
