//! Opening an rxe device.

use std::sync::Arc;

use bellpull_base::{ErrorExt, error};
use bellpull_hw_specs::rxe::{CreateAhResp, ModifySrqCmd, Sge};
use bellpull_hw_specs::uverbs::driver_id;
use zerocopy::IntoBytes;

use super::Cq;
use crate::Result;
use crate::dispatch::AnyCompletionRing;
use crate::provider::{AddressVector, Control, Destination, Handle, Opened, Provider};
use crate::seam::Kernel;
use crate::uverbs::{self, Vendor};
use crate::verbs::{CqId, LinkLayer};

pub(crate) const VENDOR: Vendor = Vendor {
    name: "rxe",
    driver_id: driver_id::RXE,
    // They differ only on 32-bit hosts.
    abi_versions: &[1, 2],
    pd_response_len: 0,
    // rxe takes 7 to mean for ever, and a dead peer would then hang every wait.
    max_retries: 6,
    is_full_with_eio: false,
    doorbell_page_comes_with_pd: false,
    modify_srq_len: size_of::<ModifySrqCmd>(),
    // It raises the event, but never flushes a shared receive.
    flushes_until_last_wqe: false,
};

#[derive(Debug)]
struct Context(Arc<uverbs::Context>);

pub(crate) fn open(kernel: Arc<dyn Kernel>) -> Result<Opened> {
    let uverbs = uverbs::Context::open(kernel, &VENDOR, &[], &mut [])?;
    let mut capabilities = uverbs.capabilities();
    // Inline data take the place of the gather list.
    capabilities.max_inline = capabilities.max_segments.saturating_mul(size_of::<Sge>() as u32);
    capabilities.udp_source_port = true;
    capabilities.places_before_ack = true;
    Ok(Opened { provider: Box::new(Context(uverbs.clone())), control: uverbs, capabilities })
}

impl Provider for Context {
    fn create_cq(&self, id: CqId, depth: u32) -> Result<(Handle, AnyCompletionRing)> {
        Cq::create(&self.0, id, depth).map(|cq| (cq.handle, AnyCompletionRing::Rxe(cq)))
    }

    fn create_ah(
        &self,
        pd: Handle,
        _: LinkLayer,
        to: &AddressVector,
    ) -> Result<(Option<Handle>, Destination)> {
        let mut response = CreateAhResp::default();
        let handle = self.0.create_ah(pd, to, response.as_mut_bytes())?;
        if response.ah_num == 0 {
            self.0.destroy_ah(handle)?;
            return Err(error!(
                Unsupported,
                "this kernel's rxe does not number its address handles"
            )
            .remedy("use Linux 5.16 or later"));
        }
        Ok((Some(handle), Destination { ah_number: response.ah_num, ..Destination::default() }))
    }
}
