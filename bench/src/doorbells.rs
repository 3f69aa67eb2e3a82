//! Switching off the trap with which `bellpull emulate` sees doorbells.
//!
//! It maps register pages read-only. Made writable, they are ordinary memory: a store costs what
//! it would cost the CPU on a NIC, less PCIe, and the model hears nothing.

use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use nix::sys::mman::{ProtFlags, mprotect};

pub struct Doorbells(Vec<(usize, usize)>);

impl Doorbells {
    /// The pages of every queue that exists now.
    pub fn find() -> Result<Self> {
        let mut ranges = Vec::new();
        for line in std::fs::read_to_string("/proc/self/maps")?.lines() {
            if line.contains(" r--s ") && line.contains("/memfd:") {
                let (start, rest) = line.split_once('-').context("a strange mapping")?;
                let address = |text| usize::from_str_radix(text, 16);
                ranges.push((address(start)?, address(rest.split(' ').next().unwrap_or(rest))?));
            }
        }
        ensure!(
            !ranges.is_empty(),
            "there are no doorbell pages: run this under `bellpull emulate`"
        );
        Ok(Self(ranges))
    }

    pub fn mute(&self) -> Result<()> {
        self.protect(ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)
    }

    pub fn unmute(&self) -> Result<()> {
        self.protect(ProtFlags::PROT_READ)
    }

    fn protect(&self, rights: ProtFlags) -> Result<()> {
        for &(start, end) in &self.0 {
            let pages =
                NonNull::new(std::ptr::with_exposed_provenance_mut(start)).context("null")?;
            // SAFETY: these pages are registers, and a store to them works either way.
            unsafe { mprotect(pages, end - start, rights) }?;
        }
        Ok(())
    }
}
