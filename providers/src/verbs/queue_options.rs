//! Options for creating queues. Start from `default()` and set fields.

use bellpull_base::error;

use super::{Access, Capabilities, PathSettings, SrqId};
use crate::Result;

/// How to create a completion queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CqOptions {
    /// How many completions it holds: 1024 by default. Each queue pair reserves its send and
    /// receive depths from this, and each shared receive queue its depth, so that the queue cannot
    /// overrun.
    pub depth: u32,
    /// Reserves nothing, for many queue pairs that are seldom all busy. The caller must then keep
    /// at most `depth` requests outstanding over all of them, or completions are lost.
    pub oversubscribe: bool,
}

impl CqOptions {
    /// The default options with another depth.
    pub fn with_depth(depth: u32) -> Self {
        Self { depth, oversubscribe: false }
    }
}

impl Default for CqOptions {
    fn default() -> Self {
        Self::with_depth(1024)
    }
}

/// How to create a shared receive queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SrqOptions {
    /// The most outstanding receives: 512 by default.
    #[doc(alias = "max_wr")]
    pub depth: u32,
    /// Whether it is for UD queue pairs, and takes
    /// [datagram buffers](super::ProtectionDomain::create_datagram_buffers). By default it is for
    /// reliable connections. One queue cannot serve both.
    pub datagrams: bool,
}

impl SrqOptions {
    /// The default options with another depth.
    pub fn with_depth(depth: u32) -> Self {
        Self { depth, datagrams: false }
    }
}

impl Default for SrqOptions {
    fn default() -> Self {
        Self::with_depth(512)
    }
}

/// How to create a queue pair. One for datagrams ignores `access`, and the settings that concern
/// retries and reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpOptions {
    /// The sizes of its queues and requests.
    pub limits: QueueLimits,
    /// The remote operations that the queue pair serves: by default all, so that each MR's rights
    /// decide. Some NICs serve reads and writes whatever this says.
    #[doc(alias = "qp_access_flags")]
    pub access: Access,
    /// Settings for its connection. Those that are `None` come from the device's options.
    pub path_settings: PathSettings,
    /// The 24-bit sequence number of its first packet. By default it is unpredictable.
    pub first_psn: Option<u32>,
    /// The shared queue from which it takes its receives, which must belong to the same completion
    /// queue and protection domain. It then has no receive queue of its own, and the receive
    /// fields of `limits` are ignored.
    pub srq: Option<SrqId>,
}

impl QpOptions {
    /// The limits that the queue pair will have.
    pub(super) fn own_limits(&self) -> QueueLimits {
        match self.srq {
            Some(_) => QueueLimits { receive_depth: 0, receive_segments: 1, ..self.limits },
            None => self.limits,
        }
    }
}

impl Default for QpOptions {
    fn default() -> Self {
        Self {
            limits: QueueLimits::default(),
            access: Access::RIGHTS,
            path_settings: PathSettings::default(),
            first_psn: None,
            srq: None,
        }
    }
}

/// The sizes of a queue pair. Every device enforces exactly these, whatever it rounds them to, so
/// a program that fits on one fits on all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueLimits {
    /// The most outstanding sends, writes, reads and atomics: 128 by default.
    #[doc(alias = "max_send_wr")]
    pub send_depth: u32,
    /// The most outstanding receives: 128 by default, and may be 0.
    #[doc(alias = "max_recv_wr")]
    pub receive_depth: u32,
    /// The most SGEs in a send-queue request: 1 by default.
    #[doc(alias = "max_send_sge")]
    pub send_segments: u32,
    /// The most SGEs in a receive: 1 by default.
    #[doc(alias = "max_recv_sge")]
    pub receive_segments: u32,
    /// The most bytes in a request whose data is a plain slice: 64 by default.
    #[doc(alias = "max_inline_data")]
    pub inline: u32,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self {
            send_depth: 128,
            receive_depth: 128,
            send_segments: 1,
            receive_segments: 1,
            inline: 64,
        }
    }
}

impl QueueLimits {
    pub(crate) fn check(&self, device: &Capabilities) -> Result<()> {
        let bounds = [
            ("send_depth", self.send_depth, 1, device.max_queue_depth),
            ("receive_depth", self.receive_depth, 0, device.max_queue_depth),
            ("send_segments", self.send_segments, 1, device.max_segments),
            ("receive_segments", self.receive_segments, 1, device.max_segments),
            ("inline", self.inline, 0, device.max_inline),
        ];
        for (name, value, least, most) in bounds {
            if !(least..=most).contains(&value) {
                return Err(error!(InvalidInput, "{name} is {value}; use {least} to {most}"));
            }
        }
        Ok(())
    }
}
