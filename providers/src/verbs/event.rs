//! What a device reports apart from completions.

use super::{CqId, QpId, SrqId, Status};

/// Something that happened to a device. The object that it names may be gone by now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port with this number can carry traffic.
    #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
    PortUp(u8),
    /// The port with this number lost its link.
    #[doc(alias = "IBV_EVENT_PORT_ERR")]
    PortDown(u8),
    /// The GIDs, LID or partition keys of the port with this number changed.
    #[doc(alias("IBV_EVENT_GID_CHANGE", "IBV_EVENT_LID_CHANGE", "IBV_EVENT_PKEY_CHANGE"))]
    AddressChanged(u8),
    /// A queue pair failed with no request to report it on, as when its peer used a bad rkey. The
    /// status is [`Status::RemoteAccess`] or [`Status::RemoteInvalidRequest`] if that is what the
    /// peer was told, and otherwise [`Status::Fatal`].
    ///
    /// bnxt raises it after a failed request too. The status is then that request's.
    #[doc(alias("IBV_EVENT_QP_FATAL", "IBV_EVENT_QP_ACCESS_ERR", "IBV_EVENT_QP_REQ_ERR"))]
    QueuePairFailed(QpId, Status),
    /// A completion queue overran or broke, and completions were lost. bnxt has no such event:
    /// there, [`poll`](super::CompletionQueue::poll) returns an error.
    #[doc(alias = "IBV_EVENT_CQ_ERR")]
    CompletionQueueFailed(CqId),
    /// The device was removed or has failed. Its queues will stay silent.
    #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
    DeviceFailed,
    /// A shared receive queue has fallen below the limit that it was
    /// [armed](super::SharedReceiveQueue::arm) with, and is no longer armed.
    #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
    SrqLimitReached(SrqId),
    /// A shared receive queue broke. Destroy its queue pairs, and then the queue itself.
    #[doc(alias = "IBV_EVENT_SRQ_ERR")]
    SrqFailed(SrqId),
    /// A queue pair has failed, and will take no more receives from its shared queue. There is no
    /// need to wait for this before destroying it.
    ///
    /// bnxt raises it only if the firmware names no cause for the failure.
    #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
    LastWqeReached(QpId),
}
