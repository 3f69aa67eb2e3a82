//! Page lists, which make one range out of scattered bus addresses.

use std::ops::Range;

use super::{DmaFault, GuestMemory};
use crate::nic::{Cause, Refused};

/// Pages of one size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PageList {
    log_page_size: u32,
    /// The bus address of each, with no flags in it.
    pub(crate) addresses: Vec<u64>,
}

impl PageList {
    pub(crate) fn new(log_page_size: u32, addresses: Vec<u64>) -> Result<Self, Refused> {
        let mut pages = Self { log_page_size: 0, addresses };
        pages.set_log_page_size(log_page_size).map(|()| pages)
    }

    /// One page, longer than any memory.
    pub(crate) fn starting_at(address: u64) -> Self {
        Self { log_page_size: u64::BITS - 1, addresses: vec![address] }
    }

    pub(crate) fn set_log_page_size(&mut self, log: u32) -> Result<(), Refused> {
        Cause::BadParameter.unless(log < u64::BITS, format_args!("no page has 2^{log} bytes"))?;
        self.log_page_size = log;
        Ok(())
    }

    pub(crate) fn page_size(&self) -> u64 {
        1 << self.log_page_size
    }

    /// Whether there are pages for `len` bytes at `offset`.
    pub(crate) fn holds(&self, offset: u64, len: u64) -> bool {
        let pages = offset.checked_add(len).map(|end| end.div_ceil(self.page_size()));
        pages.is_some_and(|pages| pages <= self.addresses.len() as u64)
    }

    /// The bus address of `len` bytes at `offset`, which must lie in one page.
    pub(crate) fn address(&self, offset: u64, len: usize) -> Result<u64, DmaFault> {
        let page = self.addresses.get((offset >> self.log_page_size) as usize).ok_or(DmaFault)?;
        let within = offset % self.page_size();
        page.checked_add(within).filter(|_| len as u64 <= self.page_size() - within).ok_or(DmaFault)
    }

    pub(crate) fn read(
        &self,
        memory: &GuestMemory,
        offset: u64,
        to: &mut [u8],
    ) -> Result<(), DmaFault> {
        self.each_page(offset, to.len(), |address, part| memory.read(address, &mut to[part]))
    }

    pub(crate) fn write(
        &self,
        memory: &GuestMemory,
        offset: u64,
        from: &[u8],
    ) -> Result<(), DmaFault> {
        self.each_page(offset, from.len(), |address, part| memory.write(address, &from[part]))
    }

    /// Visits `len` bytes page by page: each piece's bus address, and its range among them.
    fn each_page(
        &self,
        offset: u64,
        len: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Result<(), DmaFault>,
    ) -> Result<(), DmaFault> {
        let mut done = 0;
        while done < len {
            let at = offset.checked_add(done as u64).ok_or(DmaFault)?;
            let step = (self.page_size() - at % self.page_size()).min((len - done) as u64) as usize;
            visit(self.address(at, step)?, done..done + step)?;
            done += step;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::nic::Dma;

    const RAM: usize = 1024;

    proptest! {
        #[test]
        fn each_byte_of_a_ring_is_where_its_page_says(
            log in 0..8u32,
            order in Just(Vec::from_iter(0..8u64)).prop_shuffle(),
            (start, len, offset) in (0..128usize, 0..600usize, 0..300usize),
            bytes in vec(1..=255u8, 0..400),
        ) {
            let (memory, _) = GuestMemory::flat(RAM as u64);
            let pages = PageList::new(log, order.iter().map(|page| page << log).collect()).unwrap();
            let ring = Dma::paged(&memory, pages, start as u64, len);
            assert_eq!(ring.is_ok(), start + len <= 8 << log);
            let Ok(ring) = ring else { return Ok(()) };
            ring.part(offset, usize::MAX).write(0, &bytes[..]);

            let (mut expected, fitting) = ([0; RAM], &bytes[..bytes.len().min(len.saturating_sub(offset))]);
            for (at, &byte) in (start + offset..).zip(fitting) {
                expected[((order[at >> log] as usize) << log) + at % (1 << log)] = byte;
            }
            assert_eq!(memory.get::<[u8; RAM]>(0), Ok(expected));
            let mut read = vec![0; fitting.len()];
            ring.read(offset, &mut read);
            assert_eq!(read, fitting);
        }

        #[test]
        fn wild_numbers_fault(log in 0..80u32, page in RAM as u64.., offset: u64) {
            let (memory, _) = GuestMemory::flat(RAM as u64);
            let Ok(pages) = PageList::new(log, vec![page, u64::MAX]) else {
                assert!(log >= 64);
                return Ok(());
            };
            for offset in [0, offset, pages.page_size(), u64::MAX] {
                assert_eq!(pages.write(&memory, offset, &[1; 9]), Err(DmaFault));
            }
        }
    }
}
