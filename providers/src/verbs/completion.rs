//! Work completions: how requests end.

use std::fmt;

use bellpull_base::ErrorExt;
use bellpull_hw_specs::roce::Grh;
use bellpull_hw_specs::uverbs::wc_status;

use super::{Buffer, Connection, QpId, Sender};
use crate::provider::Message;
use crate::{Error, ErrorKind};

/// A work completion: the end of one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The wr_id that the request was given.
    #[doc(alias = "wr_id")]
    pub id: u64,
    /// The queue pair on which it ended.
    pub queue_pair: QpId,
    /// What the request was. Unlike the opcode of an `ibv_wc`, this is valid whatever the status.
    #[doc(alias = "opcode")]
    pub operation: Operation,
    /// How it ended. After a failure, see [`QueuePair::failure`](super::QueuePair::failure).
    pub status: Status,
    /// The bytes that a successful request moved, and otherwise 0.
    #[doc(alias = "byte_len")]
    pub len: u32,
    /// The immediate that came with a receive.
    #[doc(alias = "imm_data")]
    pub immediate: Option<u32>,
    /// The buffer that the request held, with its length unchanged.
    pub buffer: Option<Buffer>,
}

impl Completion {
    /// Who sent the datagram that this completion has received. That is kept with the buffer, so
    /// ask before taking the buffer out.
    #[inline(always)]
    #[doc(alias("src_qp", "slid", "ibv_grh"))]
    pub fn sender(&self) -> Option<Sender> {
        let is_datagram = self.operation == Operation::ReceiveDatagram && self.status.is_success();
        let (origin, grh) = self.buffer.as_ref().filter(|_| is_datagram)?.envelope()?;
        Some(Sender::new(origin, &grh))
    }

    /// Fills in a successful receive, whose `len` is that of its memory, with what a CQE says of the
    /// message.
    #[inline(always)]
    pub(super) fn of_message(self, Message { len, immediate, written, .. }: Message) -> Self {
        let (operation, len) = match written {
            true => (Operation::ReceiveWrite, len),
            false => (Operation::Receive, len.min(self.len)),
        };
        Self { operation, len, immediate, ..self }
    }

    /// The same for a datagram.
    #[inline(always)]
    pub(super) fn of_datagram(mut self, Message { len, immediate, origin, .. }: Message) -> Self {
        if let Some(buffer) = &mut self.buffer {
            buffer.set_origin(origin);
        }
        let len = len.saturating_sub(Grh::LEN as u32).min(self.len);
        Self { operation: Operation::ReceiveDatagram, len, immediate, ..self }
    }
}

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Operation {
    /// An RDMA write.
    #[doc(alias = "IBV_WC_RDMA_WRITE")]
    Write,
    /// An RDMA write that also completes a receive.
    WriteWithImmediate,
    /// An RDMA read.
    #[doc(alias = "IBV_WC_RDMA_READ")]
    Read,
    /// A send.
    #[doc(alias = "IBV_WC_SEND")]
    Send,
    /// A send with an immediate.
    SendWithImmediate,
    /// An atomic addition.
    #[doc(alias = "IBV_WC_FETCH_ADD")]
    FetchAdd,
    /// An atomic compare-and-swap.
    #[doc(alias = "IBV_WC_COMP_SWAP")]
    CompareSwap,
    /// A receive. If it succeeded, a send filled it.
    #[doc(alias = "IBV_WC_RECV")]
    Receive,
    /// A receive that a write with immediate used up. Its memory is untouched.
    #[doc(alias = "IBV_WC_RECV_RDMA_WITH_IMM")]
    ReceiveWrite,
    /// A receive of a UD queue pair.
    ReceiveDatagram,
}

/// How a request ended. Any status but `Success` means that its queue pair has failed, and stays so
/// until it is [reset](super::CompletionQueue::reset_qp).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It was done. For a write or a send, the far device has acknowledged it. A datagram has only
    /// been sent.
    #[doc(alias = "IBV_WC_SUCCESS")]
    Success,
    /// A message was longer than its receive, or than the port allows.
    #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
    LocalLength,
    /// The device could not make sense of the request.
    #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
    LocalOperation,
    /// An lkey was wrong, was revoked, or did not cover the memory. The request may still have been
    /// applied: a NIC may look at an atomic's lkey only when the result comes back.
    #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
    LocalProtection,
    /// The queue pair failed or was destroyed first. The request may or may not have been applied.
    #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
    Flushed,
    /// The peer answered with the wrong kind of packet.
    #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
    BadResponse,
    /// The write with immediate that used this receive had a bad rkey.
    #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
    LocalAccess,
    /// The peer cannot serve such a request.
    #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
    RemoteInvalidRequest,
    /// The peer's device refused the rkey, the range or the right.
    #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
    RemoteAccess,
    /// The peer's device failed while it served the request.
    #[doc(alias = "IBV_WC_REM_OP_ERR")]
    RemoteOperation,
    /// The peer never acknowledged. The request may or may not have been applied.
    #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
    RetriesExceeded,
    /// The peer had no receive posted for too long.
    #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
    RnrRetriesExceeded,
    /// Any other failure.
    #[doc(alias("IBV_WC_FATAL_ERR", "IBV_WC_GENERAL_ERR"))]
    Fatal,
}

impl Status {
    /// Whether it is `Success`.
    #[inline(always)]
    pub fn is_success(self) -> bool {
        self == Self::Success
    }

    /// From `enum ib_wc_status`.
    pub(crate) fn from_code(code: u32) -> Self {
        match code {
            wc_status::SUCCESS => Self::Success,
            wc_status::LOC_LEN_ERR => Self::LocalLength,
            wc_status::LOC_QP_OP_ERR => Self::LocalOperation,
            wc_status::LOC_PROT_ERR => Self::LocalProtection,
            wc_status::WR_FLUSH_ERR => Self::Flushed,
            wc_status::BAD_RESP_ERR => Self::BadResponse,
            wc_status::LOC_ACCESS_ERR => Self::LocalAccess,
            wc_status::REM_INV_REQ_ERR => Self::RemoteInvalidRequest,
            wc_status::REM_ACCESS_ERR => Self::RemoteAccess,
            wc_status::REM_OP_ERR => Self::RemoteOperation,
            wc_status::RETRY_EXC_ERR => Self::RetriesExceeded,
            wc_status::RNR_RETRY_EXC_ERR => Self::RnrRetriesExceeded,
            _ => Self::Fatal,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::LocalLength => "local length error",
            Self::LocalOperation => "local operation error",
            Self::LocalProtection => "local protection error",
            Self::Flushed => "flushed",
            Self::BadResponse => "bad response",
            Self::LocalAccess => "local access error",
            Self::RemoteInvalidRequest => "remote invalid request",
            Self::RemoteAccess => "remote access error",
            Self::RemoteOperation => "remote operation error",
            Self::RetriesExceeded => "retries exceeded",
            Self::RnrRetriesExceeded => "receiver-not-ready retries exceeded",
            Self::Fatal => "fatal error",
        })
    }
}

/// The first request of a queue pair to fail, which is why the later ones were flushed. Its text
/// names the path, and says where to look.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The request's wr_id.
    pub id: u64,
    /// What it was.
    pub operation: Operation,
    /// How it ended.
    pub status: Status,
    /// The vendor's own code, for a bug report.
    #[doc(alias = "vendor_err")]
    pub vendor_error: u32,
    /// Whether any request had succeeded before.
    pub ever_worked: bool,
    pub(super) connection: Option<Connection>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} failed: {}", self.operation, self.status)?;
        if self.vendor_error != 0 {
            write!(f, " (vendor error {:#x})", self.vendor_error)?;
        }
        if let Some(connection) = &self.connection {
            write!(f, ", from {connection}")?;
        }
        f.write_str(match self.status {
            Status::RetriesExceeded if self.ever_worked => {
                "; the path had worked, so the peer or the link has probably gone"
            }
            Status::RetriesExceeded => {
                "; the path has never worked: check that the peer has connected its end, that the \
                 GIDs reach each other, and the firewall and MTU between them"
            }
            Status::RnrRetriesExceeded => "; post receives at the peer first, or raise rnr-retries",
            Status::RemoteAccess => {
                "; check that the key is still registered, covers the range and grants the right"
            }
            // rxe's status for a datagram that is too long for a shared receive.
            Status::RemoteInvalidRequest if self.operation == Operation::ReceiveDatagram => {
                "; post longer receives"
            }
            Status::RemoteInvalidRequest => {
                "; check that the peer's receive is long enough, and that it serves this operation"
            }
            // rxe reports both causes with this one status.
            Status::RemoteOperation => {
                "; check that the peer's receive is long enough, and still registered"
            }
            Status::LocalOperation if self.operation == Operation::Receive => {
                "; check that the receive is long enough, and still registered"
            }
            Status::LocalProtection
                if matches!(self.operation, Operation::FetchAdd | Operation::CompareSwap) =>
            {
                "; it may have been applied all the same; check that the local memory is still \
                 registered"
            }
            Status::LocalProtection | Status::LocalOperation => {
                "; check that the local memory is still registered"
            }
            Status::LocalLength => "; post longer receives",
            Status::Flushed => "; the queue pair was aborted, or failed while serving the peer",
            _ => "",
        })
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::PeerFailed, failure.to_string()).uncertain()
    }
}
