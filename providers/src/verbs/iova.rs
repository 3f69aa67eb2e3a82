//! The addresses by which peers name registered memory.
//!
//! An rkey alone does not tell an old MR from a new one: mlx5 gives a freed rkey, unchanged, to the
//! next registration, and `mmap` gives out a freed address again too. A peer's late write would
//! then land in somebody else's memory. So each MR with remote rights gets a range of I/O virtual
//! addresses (iovas) that no other MR of its protection domain ever has, and the device refuses
//! the old address as out of bounds.

use std::sync::atomic::{AtomicU64, Ordering};

use bellpull_base::{ErrorExt, error, os, record};

use crate::Result;

/// Above every process's addresses, so that a pointer is never a valid iova by accident.
const FIRST: u64 = 1 << 60;
const END: u64 = 1 << 63;
/// The largest page that a NIC can map with one translation entry.
const LARGEST_PAGE: u64 = 1 << 31;

/// One protection domain's supply of iovas: at least 6 EiB, of which a registration takes up to
/// three times its pages.
#[derive(Debug)]
pub(super) struct Iovas {
    next: AtomicU64,
    may_wrap: bool,
}

impl Iovas {
    /// Starts at a random place, so that an rkey from before a restart misses too.
    ///
    /// With `may_wrap`, the supply starts over when it is used up. That is for `soft`, which can
    /// register terabytes in no time, and draws each rkey at random.
    pub fn new(may_wrap: bool) -> Result<Self> {
        Ok(Self { next: AtomicU64::new(FIRST + record::random()? % FIRST), may_wrap })
    }

    /// The iova for `len` bytes at `address`. Both have the same offset in any page that the NIC
    /// could be told to use, which is at most the smallest that holds all the small pages touched.
    /// A newer kernel would otherwise pick smaller pages, and mlx5 up to Linux 5.10, which goes by
    /// the address alone, would reach the wrong bytes.
    pub fn take(&self, address: u64, len: usize) -> Result<u64> {
        let (len, small_page) = (len as u64, os::page_size() as u64);
        let touched = len.saturating_add(address % small_page);
        let page = touched.clamp(small_page, LARGEST_PAGE).next_power_of_two();
        let fit = |from: u64| {
            let iova = from + address.wrapping_sub(from) % page;
            iova.checked_add(len).is_some_and(|end| end <= END).then_some(iova)
        };
        let mut iova = 0;
        let advance = |next| {
            iova = fit(next).or_else(|| fit(FIRST).filter(|_| self.may_wrap))?;
            Some(iova + len)
        };
        match self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance) {
            Ok(_) => Ok(iova),
            Err(_) => Err(error!(Exhausted, "the protection domain has used up its addresses")
                .remedy("open another engine, or create another domain")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;

    proptest! {
        #[test]
        fn ranges_never_overlap_and_keep_their_offset_in_a_page(
            ranges in prop::collection::vec((0..1u64 << 47, 0..40u32, 1..5000usize), 1..50),
        ) {
            let (iovas, mut end) = (Iovas::new(false).unwrap(), FIRST);
            for (address, shift, extra) in ranges {
                let len = (1 << shift) + extra - 1;
                let iova = iovas.take(address, len).unwrap();
                prop_assert!(iova >= end);
                end = iova + len as u64;
                // As `mlx5_ib_cont_pages` of Linux 5.10 finds it, for contiguous memory.
                let small = os::page_size() as u64;
                let pages = (address + len as u64).div_ceil(small) - address / small;
                let page = (pages.next_power_of_two() * small).min(1 << 31);
                prop_assert_eq!(iova % page, address % page);
            }
        }
    }

    #[test]
    fn a_nic_never_gets_an_address_twice() {
        let nearly_spent = |may_wrap| Iovas { next: AtomicU64::new(END - 8), may_wrap };
        assert_eq!(nearly_spent(false).take(0, 8).unwrap_err().kind(), ErrorKind::Exhausted);
        assert_eq!(nearly_spent(true).take(0, 8).unwrap(), FIRST);
    }
}
