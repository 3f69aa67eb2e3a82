//! A virtual machine's memory, as a device reaches it.
//!
//! ```text
//!   key and address ── GuestKeys ──► offset ── PageList ──► bus address ── GuestMemory ──► RAM
//! ```
//!
//! The guest chooses every number on that way, and can unmap a bus address at any time. So no
//! pointer is kept: each access takes the whole way, and only its last step is trusted.

mod keys;
mod memory;
mod pages;

pub(crate) use self::keys::{GuestKeys, Key, Translation};
pub(crate) use self::memory::{DmaFault, GuestMemory, Window};
pub(crate) use self::pages::PageList;
