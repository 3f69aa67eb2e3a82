//! Opening an mlx5 device.

use std::sync::Arc;

use bellpull_base::error;
use bellpull_hw_specs::mlx5::{self as abi, SEGMENT, SEND_WQE_BB, lib_cap};
use bellpull_hw_specs::uverbs::driver_id;
use zerocopy::IntoBytes;

use super::send_queue::HEADER;
use super::uar_pool::UarPool;
use super::{Cq, address};
use crate::Result;
use crate::dispatch::AnyCompletionRing;
use crate::provider::{AddressVector, Destination, Handle, Opened, Provider};
use crate::seam::Kernel;
use crate::uverbs::{self, Vendor};
use crate::verbs::{CqId, DeviceOptions, LinkLayer};

pub(crate) const VENDOR: Vendor = Vendor {
    name: "mlx5",
    driver_id: driver_id::MLX5,
    abi_versions: &[abi::ABI_VERSION],
    pd_response_len: size_of::<abi::AllocPdResp>(),
    max_retries: 7,
    is_full_with_eio: false,
    doorbell_page_comes_with_pd: false,
    modify_srq_len: 0,
    flushes_until_last_wqe: true,
};

/// The whole blocks that a control segment's count of segments can describe.
const LARGEST_WQE: usize = abi::DS_MASK as usize * SEGMENT / SEND_WQE_BB * SEND_WQE_BB;

#[derive(Debug)]
pub(super) struct Context {
    pub uverbs: Arc<uverbs::Context>,
    pub granted: abi::AllocUcontextResp,
    pub uars: UarPool,
}

pub(crate) fn open(kernel: Arc<dyn Kernel>, options: &DeviceOptions) -> Result<Opened> {
    let request = abi::AllocUcontextReq {
        // With dynamic UARs the kernel checks these two, and then has no use for them.
        total_num_bfregs: 16,
        num_low_latency_bfregs: 4,
        max_cqe_version: 1,
        lib_caps: lib_cap::UAR_4K | lib_cap::DYN_UAR,
        ..Default::default()
    };
    let mut granted = abi::AllocUcontextResp::default();
    let uverbs =
        uverbs::Context::open(kernel, &VENDOR, request.as_bytes(), granted.as_mut_bytes())?;
    if granted.tot_bfregs != 0 {
        return Err(error!(
            Unsupported,
            "its kernel driver has no dynamic UARs; use Linux 5.7 or later"
        ));
    }

    let room = largest_wqe(&granted).saturating_sub(HEADER) as u32;
    let mut capabilities = uverbs.capabilities();
    capabilities.udp_source_port = true;
    capabilities.strong_order = true;
    // One WQE of a shared queue stays unused, and they are linked by 16-bit indices.
    let most_shared = granted.max_srq_recv_wr.min(1 << 16).saturating_sub(1);
    capabilities.max_srq_depth = capabilities.max_srq_depth.min(most_shared);
    capabilities.max_inline = room.saturating_sub(size_of::<abi::InlDataSeg>() as u32);
    capabilities.max_segments =
        (capabilities.max_segments).min(room.min(granted.max_rq_desc_sz.into()) / SEGMENT as u32);

    let blueflame_size = if options.blueflame.unwrap_or(true) { granted.bf_reg_size } else { 0 };
    let uars = UarPool::new(uverbs.clone(), blueflame_size as usize);
    let context = Context { uverbs: uverbs.clone(), granted, uars };
    Ok(Opened { provider: Box::new(Arc::new(context)), control: uverbs, capabilities })
}

/// The most bytes in a send WQE.
pub(super) fn largest_wqe(granted: &abi::AllocUcontextResp) -> usize {
    usize::from(granted.max_sq_desc_sz).min(LARGEST_WQE)
}

impl Provider for Arc<Context> {
    fn create_cq(&self, id: CqId, depth: u32) -> Result<(Handle, AnyCompletionRing)> {
        Cq::create(self, id, depth).map(|cq| (cq.handle, AnyCompletionRing::Mlx5(cq)))
    }

    fn create_ah(
        &self,
        pd: Handle,
        link: LinkLayer,
        to: &AddressVector,
    ) -> Result<(Option<Handle>, Destination)> {
        let (handle, av) = address::create(&self.uverbs, pd, link, to)?;
        Ok((handle, Destination { av, ..Destination::default() }))
    }
}
