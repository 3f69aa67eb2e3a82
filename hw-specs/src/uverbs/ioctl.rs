//! The ioctl's envelope, and the numbers of objects, methods and attributes.
//!
//! From `rdma/rdma_user_ioctl_cmds.h` and `rdma/ib_user_ioctl_cmds.h`.

use crate::layout::{constants, layouts};

/// The request number, `_IOWR(0x1b, 1, struct ib_uverbs_ioctl_hdr)`.
pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// What `/sys/class/infiniband_verbs/abi_version` holds.
pub const ABI_VERSION: u32 = 6;

/// The first object, method or attribute number that belongs to a vendor.
pub const DRIVER_NS: u16 = 1 << 12;

layouts! {
    /// Opens every message. The attributes follow.
    struct IoctlHdr = "ib_uverbs_ioctl_hdr", 24 {
        /// Of the header and the attributes together, in bytes.
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32 = 16,
        reserved2: u32,
    }

    /// One argument or result of a method.
    struct Attr = "ib_uverbs_attr", 16 {
        attr_id: u16,
        /// Zero for a handle or a file descriptor.
        len: u16,
        flags: u16,
        attr_data: u16,
        /// A handle, a file descriptor, an input of up to eight bytes, or else a pointer.
        data: u64 = 8,
    }
}

constants! {
    /// Bits of [`Attr::flags`].
    mod attr_flag: u16 = "UVERBS_ATTR_F_" {
        MANDATORY = 1 << 0,
        VALID_OUTPUT = 1 << 1,
    }

    /// Values of [`IoctlHdr::driver_id`].
    mod driver_id: u32 = "RDMA_DRIVER_" {
        MLX5 = 1,
        BNXT_RE = 6,
        RXE = 14,
    }

    /// Values of [`IoctlHdr::object_id`].
    mod object: u16 = "UVERBS_OBJECT_" {
        DEVICE = 0,
        PD = 1,
        COMP_CHANNEL = 2,
        CQ = 3,
        QP = 4,
        SRQ = 5,
        AH = 6,
        MR = 7,
        ASYNC_EVENT = 16,
    }

    /// Values of [`IoctlHdr::method_id`]. Each object numbers its own.
    mod method: u16 = "UVERBS_METHOD_" {
        INVOKE_WRITE = 0,
        QUERY_PORT = 2,
        GET_CONTEXT = 3,
        QUERY_GID_TABLE = 5,
        QUERY_GID_ENTRY = 6,
        PD_DESTROY = 0,
        AH_DESTROY = 0,
        CQ_CREATE = 0,
        CQ_DESTROY = 1,
        QP_CREATE = 0,
        QP_DESTROY = 1,
        SRQ_CREATE = 0,
        SRQ_DESTROY = 1,
        MR_DESTROY = 1,
        REG_DMABUF_MR = 4,
        ASYNC_EVENT_ALLOC = 0,
    }

    /// Values of [`Attr::attr_id`]. Each method numbers its own.
    mod attr: u16 = "UVERBS_ATTR_" {
        UHW_IN = super::DRIVER_NS,
        UHW_OUT = super::DRIVER_NS + 1,

        CORE_IN = 0,
        CORE_OUT = 1,
        WRITE_CMD = 2,

        QUERY_PORT_PORT_NUM = 0,
        QUERY_PORT_RESP = 1,

        GET_CONTEXT_NUM_COMP_VECTORS = 0,
        GET_CONTEXT_CORE_SUPPORT = 1,

        QUERY_GID_TABLE_ENTRY_SIZE = 0,
        QUERY_GID_TABLE_FLAGS = 1,
        QUERY_GID_TABLE_RESP_ENTRIES = 2,
        QUERY_GID_TABLE_RESP_NUM_ENTRIES = 3,

        QUERY_GID_ENTRY_PORT = 0,
        QUERY_GID_ENTRY_GID_INDEX = 1,
        QUERY_GID_ENTRY_FLAGS = 2,
        QUERY_GID_ENTRY_RESP_ENTRY = 3,

        ASYNC_EVENT_ALLOC_FD_HANDLE = 0,
        DESTROY_PD_HANDLE = 0,
        DESTROY_AH_HANDLE = 0,
        DESTROY_MR_HANDLE = 0,

        REG_DMABUF_MR_HANDLE = 0,
        REG_DMABUF_MR_PD_HANDLE = 1,
        REG_DMABUF_MR_OFFSET = 2,
        REG_DMABUF_MR_LENGTH = 3,
        REG_DMABUF_MR_IOVA = 4,
        REG_DMABUF_MR_FD = 5,
        REG_DMABUF_MR_ACCESS_FLAGS = 6,
        REG_DMABUF_MR_RESP_LKEY = 7,
        REG_DMABUF_MR_RESP_RKEY = 8,

        CREATE_CQ_HANDLE = 0,
        CREATE_CQ_CQE = 1,
        CREATE_CQ_USER_HANDLE = 2,
        CREATE_CQ_COMP_CHANNEL = 3,
        CREATE_CQ_COMP_VECTOR = 4,
        CREATE_CQ_FLAGS = 5,
        CREATE_CQ_RESP_CQE = 6,
        CREATE_CQ_EVENT_FD = 7,

        DESTROY_CQ_HANDLE = 0,
        DESTROY_CQ_RESP = 1,

        CREATE_QP_HANDLE = 0,
        CREATE_QP_PD_HANDLE = 2,
        CREATE_QP_SRQ_HANDLE = 3,
        CREATE_QP_SEND_CQ_HANDLE = 4,
        CREATE_QP_RECV_CQ_HANDLE = 5,
        CREATE_QP_USER_HANDLE = 7,
        CREATE_QP_CAP = 8,
        CREATE_QP_TYPE = 9,
        CREATE_QP_FLAGS = 10,
        CREATE_QP_EVENT_FD = 12,
        CREATE_QP_RESP_CAP = 13,
        CREATE_QP_RESP_QP_NUM = 14,

        DESTROY_QP_HANDLE = 0,
        DESTROY_QP_RESP = 1,

        CREATE_SRQ_HANDLE = 0,
        CREATE_SRQ_PD_HANDLE = 1,
        CREATE_SRQ_USER_HANDLE = 4,
        CREATE_SRQ_MAX_WR = 5,
        CREATE_SRQ_MAX_SGE = 6,
        CREATE_SRQ_LIMIT = 7,
        CREATE_SRQ_TYPE = 9,
        CREATE_SRQ_EVENT_FD = 10,
        CREATE_SRQ_RESP_MAX_WR = 11,
        CREATE_SRQ_RESP_MAX_SGE = 12,

        DESTROY_SRQ_HANDLE = 0,
        DESTROY_SRQ_RESP = 1,
    }

    /// Write-style commands, which `INVOKE_WRITE` carries in `WRITE_CMD`.
    mod cmd: u32 = "IB_USER_VERBS_CMD_" {
        GET_CONTEXT = 0,
        QUERY_DEVICE = 1,
        QUERY_PORT = 2,
        ALLOC_PD = 3,
        DEALLOC_PD = 4,
        CREATE_AH = 5,
        DESTROY_AH = 8,
        REG_MR = 9,
        DEREG_MR = 13,
        CREATE_COMP_CHANNEL = 17,
        CREATE_CQ = 18,
        RESIZE_CQ = 19,
        DESTROY_CQ = 20,
        POLL_CQ = 21,
        REQ_NOTIFY_CQ = 23,
        CREATE_QP = 24,
        QUERY_QP = 25,
        MODIFY_QP = 26,
        DESTROY_QP = 27,
        POST_SEND = 28,
        COMMAND_MASK = 0xff,
        FLAG_EXTENDED = 1 << 31,
        CREATE_SRQ = 32,
        MODIFY_SRQ = 33,
        QUERY_SRQ = 34,
        DESTROY_SRQ = 35,
    }
}
