//! Refusing a NIC whose DMA goes through bounce buffers.
//!
//! In a confidential guest, a device that is not trusted cannot reach the process's memory. The
//! kernel gives it a copy, made when the memory is pinned, so the NIC never sees a later WQE and
//! the process never sees a CQE. Only recent kernels say so.

use bellpull_base::error;
use bellpull_hw_specs::uverbs::{ExQueryDevice, ExQueryDeviceResp, cmd};
use zerocopy::IntoBytes;

use super::Call;
use crate::Result;
use crate::seam::Kernel;

/// `IB_UVERBS_DEVICE_CC_DMA_BOUNCE`, which is newer than the headers that distributions ship.
const CC_DMA_BOUNCE: u64 = 1 << 41;

/// Fails if the kernel says that it bounces this device's DMA. `kernel` must have a context.
pub(crate) fn rule_out(kernel: &dyn Kernel, driver_id: u32) -> Result<()> {
    let (request, mut reply) = (ExQueryDevice::default(), ExQueryDeviceResp::default());
    let command = cmd::FLAG_EXTENDED | cmd::QUERY_DEVICE;
    let call = Call::command(command, request.as_bytes(), reply.as_mut_bytes());
    // SAFETY: the command gives the device no memory.
    let answered = unsafe { call.run(kernel, driver_id) }.is_ok();
    // A driver that lacks the extended query predates the flag too.
    if answered && reply.device_cap_flags_ex & CC_DMA_BOUNCE != 0 {
        return Err(error!(
            Unsupported,
            "this is a confidential guest, in which its DMA goes through bounce buffers, and \
             Bellpull's rings must be in memory that it can reach"
        ));
    }
    Ok(())
}
