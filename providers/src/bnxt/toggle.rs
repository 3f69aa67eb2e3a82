//! A completion queue's toggle page.
//!
//! Each event carries two bits that the next arming must echo, or Thor2 ignores it as stale. The
//! kernel sees the events, and leaves the bits on a page that the process can only read.

use std::sync::Arc;

use bellpull_base::os::page_size;
use bellpull_base::racy::Word;
use bellpull_base::{ErrorExt, error, log};
use bellpull_hw_specs::bnxt::{attr, method, object, toggle_mem};
use zerocopy::IntoBytes;

use crate::pages::Pages;
use crate::provider::Handle;
use crate::seam::Protection;
use crate::uverbs::{self, Call};
use crate::{Error, Result};

pub(super) struct Toggle {
    // Declared before `_object`, so that the page is unmapped before it is released.
    page: Pages,
    at: usize,
    _object: ToggleObject,
}

struct ToggleObject {
    uverbs: Arc<uverbs::Context>,
    handle: Handle,
}

impl Toggle {
    pub fn map(uverbs: &Arc<uverbs::Context>, cq: u32) -> Result<Self> {
        let (mut offset, mut len, mut at) = (0u64, 0u32, 0u32);
        let call = Call::new(object::GET_TOGGLE_MEM, method::GET_TOGGLE_MEM)
            .object(attr::TOGGLE_MEM_HANDLE, 0)
            .input_value(attr::TOGGLE_MEM_TYPE, toggle_mem::CQ_TOGGLE_MEM.as_bytes())
            .input_value(attr::TOGGLE_MEM_RES_ID, cq.as_bytes())
            .output(attr::TOGGLE_MEM_MMAP_PAGE, offset.as_mut_bytes())
            .output(attr::TOGGLE_MEM_MMAP_LENGTH, len.as_mut_bytes())
            .output(attr::TOGGLE_MEM_MMAP_OFFSET, at.as_mut_bytes());
        // SAFETY: the command gives the device no memory.
        let handle = unsafe { uverbs.call(call) }
            .map_err(|cause| Error::os("get a completion queue's toggle page", cause))?;
        let object = ToggleObject { uverbs: uverbs.clone(), handle };
        let page = uverbs.map(offset, (len as usize).max(page_size()), Protection::Read)?;
        let at = at as usize;
        if !at.is_multiple_of(4) || at + 4 > page.len() {
            return Err(error!(DeviceFailed, "its toggle lies at byte {at} of {len}"));
        }
        Ok(Self { page, at, _object: object })
    }

    pub fn get(&self) -> u32 {
        // SAFETY: the word was checked to be aligned and within the page.
        unsafe { u32::load(self.page.as_ptr().add(self.at).cast()) }
    }
}

impl Drop for ToggleObject {
    fn drop(&mut self) {
        if self.uverbs.is_inherited() {
            return;
        }
        let call = Call::new(object::GET_TOGGLE_MEM, method::RELEASE_TOGGLE_MEM)
            .object(attr::RELEASE_TOGGLE_MEM_HANDLE, self.handle);
        // SAFETY: the command gives the device no memory.
        if let Err(cause) = unsafe { self.uverbs.call(call) } {
            log!(DEBUG, %cause, "a toggle page stays allocated until the device is closed");
        }
    }
}
