//! Address handles, which are entries in a table of the NIC's.

use bellpull_base::os::page_size;
use bellpull_base::racy::Word;
use bellpull_hw_specs::bnxt::{AVID_MASK, AVID_OFFSET};

use crate::pages::Pages;
use crate::provider::{AddressVector, Handle};
use crate::seam::Protection;
use crate::{Result, uverbs};

/// The page on which the kernel leaves the id of a context's latest address handle, since the
/// command's response has no room for it. So the context creates one at a time.
#[derive(Debug, Default)]
pub(super) struct SharedPage(Option<Pages>);

impl SharedPage {
    /// Returns the kernel's handle, and the id by which a WQE names it.
    pub fn create_ah(
        &mut self,
        uverbs: &uverbs::Context,
        pd: Handle,
        to: &AddressVector,
    ) -> Result<(Handle, u32)> {
        let page = match &mut self.0 {
            Some(page) => page,
            unmapped => unmapped.insert(uverbs.map(0, page_size(), Protection::Read)?),
        };
        let handle = uverbs.create_ah(pd, to, &mut [])?;
        // SAFETY: an aligned word of the page. A forked child lacks the page, but the command would
        // have failed there.
        let id = unsafe { u32::load(page.as_ptr().add(AVID_OFFSET).cast()) };
        Ok((handle, id & AVID_MASK))
    }
}
