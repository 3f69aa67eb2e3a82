//! Page buffer lists (PBLs): the tables through which a guest's driver describes memory.
//!
//! ```text
//!   0 levels   root ───────────────────────► page
//!   1 level    root ──────────────► table ─► up to 512 pages
//!   2 levels   root ─► directory ─► tables ─► 512 pages each
//! ```

use bellpull_hw_specs::bnxt::rcfw::{QUEUE_PAGE_SIZES, pte};
use zerocopy::IntoBytes;

use crate::nic::{Cause, Dma, GuestMemory, PageList, Refused};

/// The logarithm of the size of a table, which is also that of the smallest page.
pub(super) const LOG_TABLE_SIZE: u32 = 12;
/// How many entries a table has.
pub(super) const TABLE_ENTRIES: u64 = (1 << LOG_TABLE_SIZE) / size_of::<u64>() as u64;
const FLAGS: u64 = (1 << LOG_TABLE_SIZE) - 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pbl {
    pub(super) root: u64,
    pub(super) levels: u8,
    pub(super) log_page_size: u32,
    /// Whether its entries have the valid bit. Those of `bnxt_en`'s NQs have no flags.
    pub(super) is_flagged: bool,
}

impl Pbl {
    /// That of a queue pair's ring, from the byte that has its page size and its levels.
    pub(super) fn of_queue_pair(root: u64, shape: u8) -> Result<Self, Refused> {
        Self::of_queue(root, shape >> 4, shape & 0xf)
    }

    /// Likewise of a completion queue or a shared receive queue, which pack that byte differently.
    pub(super) fn of_shared_queue(root: u64, shape: u8) -> Result<Self, Refused> {
        Self::of_queue(root, shape >> 2 & 7, shape & 3)
    }

    fn of_queue(root: u64, code: u8, levels: u8) -> Result<Self, Refused> {
        let unknown = || Cause::BadParameter.because(format_args!("{code} is no page size"));
        let log_page_size = *QUEUE_PAGE_SIZES.get(usize::from(code)).ok_or_else(unknown)?;
        Ok(Self { root, levels, log_page_size, is_flagged: true })
    }

    /// How many pages hold `len` bytes whose first is at `address`.
    pub(super) fn pages(self, address: u64, len: u64) -> Result<u64, Refused> {
        let log = self.log_page_size;
        let reason = format_args!("no page has 2^{log} bytes");
        Cause::BadParameter.unless((LOG_TABLE_SIZE..u64::BITS).contains(&log), reason)?;
        Ok((address % (1 << log)).saturating_add(len).div_ceil(1 << log))
    }

    /// Copies the first `count` pages' addresses. The caller has bounded that.
    pub(super) fn read(self, memory: &GuestMemory, count: u64) -> Result<PageList, Refused> {
        let mut pages = match (self.levels, count) {
            (0, ..=1) => vec![self.root],
            (1, ..=TABLE_ENTRIES) => self.table(memory, self.root, count)?,
            (2, _) => {
                let mut pages = Vec::with_capacity(count as usize);
                for table in self.table(memory, self.root, count.div_ceil(TABLE_ENTRIES))? {
                    let left = count - pages.len() as u64;
                    pages.extend(self.table(memory, table & !FLAGS, left.min(TABLE_ENTRIES))?);
                }
                pages
            }
            (levels, _) => {
                let reason = format_args!("no page list of {levels} levels has {count} pages");
                return Err(Cause::BadParameter.because(reason));
            }
        };
        let ends_early = pages.iter().rev().skip(1).any(|entry| entry & pte::LAST != 0);
        let reason = format_args!("the page list has its last page before {count} are listed");
        Cause::BadParameter.unless(!ends_early, reason)?;
        pages.iter_mut().for_each(|entry| *entry &= !FLAGS);
        PageList::new(self.log_page_size, pages)
    }

    /// A ring of `len` bytes, which the caller has bounded.
    pub(super) fn ring(self, memory: &GuestMemory, len: usize) -> Result<Dma, Refused> {
        Dma::paged(memory, self.read(memory, self.pages(0, len as u64)?)?, 0, len)
    }

    fn table(self, memory: &GuestMemory, address: u64, count: u64) -> Result<Vec<u64>, Refused> {
        let mut entries = vec![0_u64; count as usize];
        memory.read(address, entries.as_mut_bytes())?;
        let needed = if self.is_flagged { pte::VALID } else { u64::MAX };
        let valid = entries.iter().take_while(|&entry| entry & needed != 0).count();
        let reason = format_args!("the table at {address:#x} has {valid} entries, not {count}");
        Cause::BadParameter.unless(valid == entries.len(), reason).map(|()| entries)
    }
}
