//! Communication management: the management datagrams (MADs) that set up and end a connection.
//!
//! Each is a [`MadHeader`] and one message of [`MESSAGE_LEN`] bytes, sent from QP1 to QP1. The
//! messages are those of 12.6, which Linux declares in `ibta_vol1_c12.h`. A field whose name joins
//! several with `_and_` packs them from the top bit down, and its comment gives their widths.

#![allow(missing_docs, reason = "fields and constants are named as in the specification")]

use core::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The general services queue pair, which every port has.
pub const GSI_QP: u32 = 1;
/// Its well-known Q_Key.
pub const GSI_QKEY: u32 = 0x8001_0000;
/// The length of every MAD.
pub const MAD_LEN: usize = 256;
/// What follows the header.
pub const MESSAGE_LEN: usize = MAD_LEN - size_of::<MadHeader>();
/// The LID that a REQ gives for a port that is addressed by its GID alone.
pub const PERMISSIVE_LID: u16 = 0xFFFF;

/// Which message a MAD holds.
pub mod attribute {
    pub const REQ: u16 = 0x10;
    pub const MRA: u16 = 0x11;
    pub const REJ: u16 = 0x12;
    pub const REP: u16 = 0x13;
    pub const RTU: u16 = 0x14;
    pub const DREQ: u16 = 0x15;
    pub const DREP: u16 = 0x16;
    pub const SIDR_REQ: u16 = 0x17;
    pub const SIDR_REP: u16 = 0x18;
}

/// Why a connection is rejected (12.6.7.2, `enum ib_cm_rej_reason`).
pub mod reason {
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_COMM_ID: u16 = 6;
    /// Nobody listens on the port.
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT_TYPE: u16 = 9;
    /// The queue pair is still part of another connection.
    pub const STALE_CONNECTION: u16 = 10;
    pub const INVALID_GID: u16 = 12;
    pub const INVALID_MTU: u16 = 26;
    /// The application said no.
    pub const CONSUMER_DEFINED: u16 = 28;
    pub const VENDOR_OPTION_NOT_SUPPORTED: u16 = 35;
}

/// The verdict in a [`SidrRep`] (`enum ib_cm_sidr_status`).
pub mod sidr_status {
    pub const SUCCESS: u8 = 0;
    /// Nobody listens on the port.
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECT: u8 = 2;
}

/// Declares structs that lie on the wire as they do in memory, and asserts sizes and offsets.
macro_rules! messages {
    ($(
        $(#[$meta:meta])*
        struct $name:ident, $size:tt {
            $($(#[$field_meta:meta])* $field:ident: $type:ty $(= $offset:literal)?,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $($(assert!(offset_of!($name, $field) == $offset);)?)*
        };
    )*};
}

messages! {
    /// What every MAD starts with (13.4.3, `struct ib_mad_hdr`).
    struct MadHeader, 24 {
        base_version: u8,
        class: u8,
        class_version: u8,
        method: u8,
        status: U16,
        class_specific: U16,
        /// An answer repeats that of its question.
        transaction: U64 = 8,
        attribute: U16 = 16,
        reserved: U16,
        attribute_modifier: U32,
    }

    /// A path in a [`Req`]. "Local" is the end that sends it.
    struct ReqPath, 44 {
        local_lid: U16,
        remote_lid: U16,
        local_gid: [u8; 16] = 4,
        remote_gid: [u8; 16] = 20,
        /// 20 bits, 6 reserved, and 6.
        flow_label_and_rate: U32 = 36,
        traffic_class: u8,
        hop_limit: u8,
        /// 4 bits and 1.
        service_level_and_subnet_local: u8,
        /// In the top 5 bits.
        ack_timeout: u8 = 43,
    }

    /// Requests a connection.
    struct Req, MESSAGE_LEN {
        local_id: U32,
        vendor_id: U32,
        service_id: U64 = 8,
        guid: U64 = 16,
        reserved: U32,
        qkey: U32 = 28,
        /// 24 bits and 8.
        qpn_and_responder_resources: U32 = 32,
        /// 24 bits and 8.
        local_eecn_and_initiator_depth: U32 = 36,
        remote_eecn: [u8; 3] = 40,
        /// 5 bits, 2 and 1. The timeout is how long the sender waits for an answer.
        timeout_and_transport_and_flow_control: u8 = 43,
        /// 24 bits, 5 and 3. The timeout is how long the receiver should wait for one.
        psn_and_timeout_and_retries: U32 = 44,
        pkey: U16 = 48,
        /// 4 bits, 1 and 3.
        mtu_and_rdc_and_rnr_retries: u8 = 50,
        /// 4 bits, 1 and 3.
        cm_retries_and_srq_and_extended_transport: u8 = 51,
        primary: ReqPath = 52,
        alternate: ReqPath = 96,
        private_data: [u8; 92] = 140,
    }

    /// "Message receipt acknowledgement": the answer will take a while.
    struct Mra, MESSAGE_LEN {
        local_id: U32,
        remote_id: U32,
        /// In the top 2 bits: 0 for a REQ, 1 for a REP.
        message: u8 = 8,
        /// In the top 5 bits.
        service_timeout: u8 = 9,
        private_data: [u8; 222] = 10,
    }

    /// Rejects a connection, or gives up on one.
    struct Rej, MESSAGE_LEN {
        local_id: U32,
        remote_id: U32,
        /// In the top 2 bits: 0 for a REQ, 1 for a REP, 2 for neither.
        message: u8 = 8,
        /// In the top 7 bits.
        information_len: u8 = 9,
        reason: U16 = 10,
        /// After a timeout, the sender's GUID.
        information: [u8; 72] = 12,
        private_data: [u8; 148] = 84,
    }

    /// Replies to a [`Req`], and accepts it.
    struct Rep, MESSAGE_LEN {
        local_id: U32,
        remote_id: U32,
        qkey: U32,
        /// In the top 24 bits, as are the next two.
        qpn: U32 = 12,
        eecn: U32,
        psn: U32 = 20,
        responder_resources: u8 = 24,
        initiator_depth: u8,
        /// 5 bits, 2 and 1.
        ack_delay_and_failover_and_flow_control: u8 = 26,
        /// 3 bits and 1.
        rnr_retries_and_srq: u8 = 27,
        guid: U64 = 28,
        private_data: [u8; 196] = 36,
    }

    /// An RTU, "ready to use", which answers a [`Rep`]; or a DREP, which answers a [`Dreq`].
    struct Confirmation, MESSAGE_LEN {
        local_id: U32,
        remote_id: U32,
        private_data: [u8; 224] = 8,
    }

    /// Requests a disconnection.
    struct Dreq, MESSAGE_LEN {
        local_id: U32,
        remote_id: U32,
        /// In the top 24 bits.
        remote_qpn: U32 = 8,
        private_data: [u8; 220] = 12,
    }

    /// "Service ID resolution": asks which UD queue pair serves a port.
    struct SidrReq, MESSAGE_LEN {
        request_id: U32,
        pkey: U16 = 4,
        reserved: U16,
        service_id: U64 = 8,
        private_data: [u8; 216] = 16,
    }

    /// Answers a [`SidrReq`].
    struct SidrRep, MESSAGE_LEN {
        request_id: U32,
        status: u8 = 4,
        information_len: u8,
        vendor_id: U16,
        /// In the top 24 bits.
        qpn: U32 = 8,
        service_id: U64 = 12,
        qkey: U32 = 20,
        information: [u8; 72] = 24,
        private_data: [u8; 136] = 96,
    }

    /// Opens the private data of a request that names its ends by IP address (annex A11,
    /// `struct cma_hdr`). The destination's port is the low 16 bits of the service ID.
    struct IpHeader, 36 {
        version: u8,
        /// In the top 4 bits.
        ip_version: u8,
        source_port: U16,
        /// An IPv4 address is in the last four bytes, after zeroes.
        source: [u8; 16] = 4,
        destination: [u8; 16] = 20,
    }
}

impl MadHeader {
    /// The header of a communication manager's message: class 7, version 2, method `Send`.
    pub fn new(attribute: u16, transaction: u64) -> Self {
        Self {
            base_version: 1,
            class: 0x07,
            class_version: 2,
            method: 0x03,
            transaction: transaction.into(),
            attribute: attribute.into(),
            ..Self::default()
        }
    }

    /// Whether it is such a header.
    pub fn is_cm(&self) -> bool {
        self.as_bytes()[..4] == Self::new(0, 0).as_bytes()[..4]
    }
}
