//! The doorbell: one register for all queues of a context, on a page that is not cached.
//!
//! Each doorbell is one store that names its queue, so threads share the register without a lock.

use std::sync::Arc;

use bellpull_base::os::page_size;
use bellpull_base::{error, log};
use bellpull_hw_specs::bnxt::{self as abi, DB_TOGGLE_MASK, DB_TOGGLE_SHIFT, DB_TYPE_SHIFT};
use zerocopy::IntoBytes;

use super::pacing::Pacing;
use crate::Result;
use crate::mmio::{Doorbells, barrier};
use crate::provider::{Control, Handle};
use crate::seam::Protection;
use crate::uverbs;

/// Mapped once, and unmapped when the context and its last queue have gone.
#[derive(Debug)]
pub(super) struct DoorbellPage {
    // Declared before `_domain`, so that the page is unmapped before the kernel forgets it.
    doorbells: Doorbells,
    pacing: Option<Pacing>,
    _domain: Domain,
}

/// The kernel gives a context its page with its first protection domain, and a completion queue
/// needs the page but has no domain. So the page has one of its own.
#[derive(Debug)]
struct Domain {
    uverbs: Arc<uverbs::Context>,
    handle: Handle,
}

impl DoorbellPage {
    pub fn map(uverbs: &Arc<uverbs::Context>, paced: bool) -> Result<Arc<Self>> {
        let mut response = abi::PdResp::default();
        let handle = uverbs.alloc_pd_with(response.as_mut_bytes())?;
        let domain = Domain { uverbs: uverbs.clone(), handle };
        let offset = response.dbr.get();
        let page = uverbs.map(offset, page_size(), Protection::ReadWrite)?;
        let doorbells = Doorbells::new(page, offset, uverbs.observer());
        let pacing = paced.then(|| Pacing::map(uverbs)).transpose()?;
        Ok(Arc::new(Self { doorbells, pacing, _domain: domain }))
    }

    /// A doorbell of the type `kind`, which is yet to be [named](Doorbell::named).
    pub fn doorbell(self: &Arc<Self>, kind: u8) -> Result<Doorbell> {
        let register = (self.doorbells.register(0, 8))
            .ok_or_else(|| error!(DeviceFailed, "its doorbell page is empty"))?;
        Ok(Doorbell { register, word: abi::doorbell(kind, 0), dice: 0, page: self.clone() })
    }
}

/// One queue's way to the register.
pub(super) struct Doorbell {
    register: *mut u64,
    /// All but the index and the epoch.
    word: u64,
    /// This queue's share of chance in [`Pacing::pace`].
    dice: u16,
    page: Arc<DoorbellPage>,
}

impl Doorbell {
    /// Gives it the id of its queue.
    pub fn named(self, id: u32) -> Self {
        Self { word: self.word | abi::doorbell(0, id), dice: id as u16, ..self }
    }

    /// `index` is already wrapped, and has its epoch. The NIC may drop one that seems to go back.
    #[inline(always)]
    pub fn ring(&mut self, index: u32) {
        self.store(self.word | u64::from(index));
    }

    /// Rings as another `kind`, which arms a completion queue.
    pub fn arm(&mut self, kind: u8, index: u32, toggle: u32) {
        let word = self.word & !(u64::MAX << DB_TYPE_SHIFT) | u64::from(kind) << DB_TYPE_SHIFT;
        self.store(word | u64::from(index | (toggle & DB_TOGGLE_MASK) << DB_TOGGLE_SHIFT));
    }

    #[inline(always)]
    fn store(&mut self, value: u64) {
        let page = &*self.page;
        if let Some(pacing) = &page.pacing {
            pacing.pace(&mut self.dice);
        }
        barrier::before_doorbell();
        // SAFETY: the register came from this page.
        unsafe { page.doorbells.ring(self.register, value.to_le()) };
        barrier::after_doorbell();
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.uverbs.is_inherited() {
            return;
        }
        if let Err(error) = self.uverbs.dealloc_pd(self.handle) {
            log!(DEBUG, %error, "the doorbell's domain stays until the device is closed");
        }
    }
}
