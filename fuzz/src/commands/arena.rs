//! The only memory that a command can name.
//!
//! A model believes any address that is mapped, as a kernel does, and a fuzzer learns addresses
//! from comparisons. So every word that could be one is spoilt before it is sent, and a
//! [`pointer`] is the one way to name memory.

use std::ffi::c_void;

use bellpull_hw_specs::uverbs::{Attr, IoctlHdr};
use bellpull_providers::seam::Kernel;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::tape::Call;
use crate::node::Pages;
use crate::support::{GUARD, assert_guarded};

/// The size of the field, where pointers lead.
pub const FIELD: usize = 1 << 18;
/// The longest argument.
pub const LONGEST: usize = 512;
const MOST_ARGUMENTS: usize = 16;
/// An argument and the guard behind it.
const SLOT: usize = LONGEST + 8;
/// A multiple of any page size.
const FENCE: usize = 1 << 16;
const POINTER: u64 = 0xf1e1_d000;

/// A word that stands for the address of `offset` in the field.
pub fn pointer(offset: u32) -> u64 {
    POINTER << 32 | u64::from(offset)
}

/// Turns this process's addresses into pointers.
pub fn relocate(bytes: &mut [u8]) {
    map_words(bytes, |word| if is_mapped(word) { pointer(word as u32 % 4096) } else { word });
}

fn map_words(bytes: &mut [u8], change: impl Fn(u64) -> u64) {
    for word in bytes.as_chunks_mut().0 {
        *word = change(u64::from_ne_bytes(*word)).to_ne_bytes();
    }
}

fn is_mapped(address: u64) -> bool {
    let page = (address - address % 4096) as *mut c_void;
    // SAFETY: an asynchronous `msync` does nothing, but fails where nothing is mapped.
    address >= 4096 && unsafe { libc::msync(page, 1, libc::MS_ASYNC) } == 0
}

pub struct Arena {
    /// Ends in a fence, so that no range which starts in it goes on into other memory.
    field: Pages,
    /// A slot for each long argument.
    desk: Pages,
}

impl Arena {
    pub fn new() -> Self {
        let field = Pages::new(FIELD + FENCE);
        // SAFETY: the pages are the end of a new mapping, which nothing uses.
        let status = unsafe { libc::mprotect(field.address(FIELD) as _, FENCE, libc::PROT_NONE) };
        assert_eq!(status, 0);
        Self { field, desk: Pages::new(MOST_ARGUMENTS * SLOT) }
    }

    fn confine(&self, bytes: &mut [u8]) {
        map_words(bytes, |word| match word >> 32 {
            POINTER => self.field.address(word as u32 as usize % FIELD),
            // The heap and new mappings lie here, and a sanitizer's own memory below.
            0x1000..0x1_0000 => word | 1 << 63,
            ..0x1000 if is_mapped(word) => word | 1 << 63,
            _ => word,
        });
    }

    /// Makes a call, and checks that the model wrote past the end of no argument.
    ///
    /// # Safety
    ///
    /// The arena must outlive the node.
    pub unsafe fn send(&self, node: &dyn Kernel, call: &Call) -> Result<(), Errno> {
        let (mut attrs, mut guards) = (Vec::new(), Vec::new());
        for (slot, argument) in (0..MOST_ARGUMENTS).map(|index| index * SLOT).zip(&call.arguments) {
            let (mut attr, mut bytes) = (argument.attr, argument.bytes.clone());
            bytes.truncate(LONGEST);
            self.confine(&mut bytes);
            self.confine(attr.data.as_mut_bytes());
            if bytes.len() > 8 {
                (attr.data, attr.len) = (self.desk.address(slot), bytes.len() as u16);
                guards.push(slot + bytes.len());
                self.desk.put(slot, &[&bytes[..], &[GUARD; 8]].concat()[..]);
            } else if attr.len > 8 {
                // Words that were read from anywhere else would not have been confined.
                attr.data = 0;
            }
            attrs.push(attr);
        }
        let mut header = call.header;
        let length = size_of::<IoctlHdr>() + attrs.len() * size_of::<Attr>();
        header.length = header.length.wrapping_add(length as u16);
        header.num_attrs = header.num_attrs.wrapping_add(attrs.len() as u16);

        let mut message = [header.as_bytes(), attrs.as_bytes()].concat();
        // SAFETY: each address in the message and its arguments is in the arena, or unmapped.
        let result = unsafe { node.ioctl(&mut message) };
        guards.into_iter().for_each(|at| assert_guarded(&self.desk.get::<[u8; 8]>(at)));
        result.map_err(|error| Errno::from_raw(error.raw_os_error().expect("an errno")))
    }
}
