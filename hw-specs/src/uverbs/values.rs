//! The enumerations and flags of verbs, from `rdma/ib_verbs.h` and the uapi headers.

use crate::layout::constants;

constants! {
    /// Why a work request ended.
    mod wc_status: u32 = "IB_WC_" {
        SUCCESS = 0,
        LOC_LEN_ERR = 1,
        LOC_QP_OP_ERR = 2,
        LOC_PROT_ERR = 4,
        WR_FLUSH_ERR = 5,
        MW_BIND_ERR = 6,
        BAD_RESP_ERR = 7,
        LOC_ACCESS_ERR = 8,
        REM_INV_REQ_ERR = 9,
        REM_ACCESS_ERR = 10,
        REM_OP_ERR = 11,
        RETRY_EXC_ERR = 12,
        RNR_RETRY_EXC_ERR = 13,
        REM_ABORT_ERR = 16,
        FATAL_ERR = 19,
        RESP_TIMEOUT_ERR = 20,
        GENERAL_ERR = 21,
    }

    /// What a successful completion completes.
    mod wc_opcode: u32 = "IB_WC_" {
        SEND = 0,
        RDMA_WRITE = 1,
        RDMA_READ = 2,
        COMP_SWAP = 3,
        FETCH_ADD = 4,
        RECV = 128,
        RECV_RDMA_WITH_IMM = 129,
    }

    /// Bits of a completion's `wc_flags`.
    mod wc_flag: u32 = "IB_WC_" {
        GRH = 1 << 0,
        WITH_IMM = 1 << 1,
    }

    /// What a send work request asks for.
    mod wr_opcode: u32 = "IB_UVERBS_WR_" {
        RDMA_WRITE = 0,
        RDMA_WRITE_WITH_IMM = 1,
        SEND = 2,
        SEND_WITH_IMM = 3,
        RDMA_READ = 4,
        ATOMIC_CMP_AND_SWP = 5,
        ATOMIC_FETCH_AND_ADD = 6,
    }

    /// Bits of a work request's `send_flags`.
    mod send_flag: u32 = "IB_SEND_" {
        FENCE = 1 << 0,
        SIGNALED = 1 << 1,
        SOLICITED = 1 << 2,
        INLINE = 1 << 3,
    }

    /// Rights of a memory region or a queue pair.
    mod access: u32 = "IB_UVERBS_ACCESS_" {
        LOCAL_WRITE = 1 << 0,
        REMOTE_WRITE = 1 << 1,
        REMOTE_READ = 1 << 2,
        REMOTE_ATOMIC = 1 << 3,
        MW_BIND = 1 << 4,
        ZERO_BASED = 1 << 5,
        ON_DEMAND = 1 << 6,
        HUGETLB = 1 << 7,
        FLUSH_GLOBAL = 1 << 8,
        FLUSH_PERSISTENT = 1 << 9,
        RELAXED_ORDERING = 1 << 20,
        /// Bits that a driver may ignore.
        OPTIONAL_RANGE = 0x3ff << 20,
    }

    /// Options of a completion queue.
    mod cq_flag: u32 = "IB_UVERBS_CQ_FLAGS_" {
        TIMESTAMP_COMPLETION = 1 << 0,
        IGNORE_OVERRUN = 1 << 1,
    }

    /// Options of a queue pair, for the method `QP_CREATE`.
    mod qp_create: u32 = "IB_UVERBS_QP_CREATE_" {
        SQ_SIG_ALL = 1 << 12,
    }

    /// Which fields a `MODIFY_QP` sets.
    mod qp_mask: u32 = "IB_QP_" {
        STATE = 1 << 0,
        CUR_STATE = 1 << 1,
        EN_SQD_ASYNC_NOTIFY = 1 << 2,
        ACCESS_FLAGS = 1 << 3,
        PKEY_INDEX = 1 << 4,
        PORT = 1 << 5,
        QKEY = 1 << 6,
        AV = 1 << 7,
        PATH_MTU = 1 << 8,
        TIMEOUT = 1 << 9,
        RETRY_CNT = 1 << 10,
        RNR_RETRY = 1 << 11,
        RQ_PSN = 1 << 12,
        MAX_QP_RD_ATOMIC = 1 << 13,
        ALT_PATH = 1 << 14,
        MIN_RNR_TIMER = 1 << 15,
        SQ_PSN = 1 << 16,
        MAX_DEST_RD_ATOMIC = 1 << 17,
        PATH_MIG_STATE = 1 << 18,
        CAP = 1 << 19,
        DEST_QPN = 1 << 20,
        RATE_LIMIT = 1 << 25,
    }

    /// States of a queue pair.
    mod qp_state: u8 = "IB_QPS_" {
        RESET = 0,
        INIT = 1,
        RTR = 2,
        RTS = 3,
        SQD = 4,
        SQE = 5,
        ERR = 6,
    }

    /// Transports.
    mod qp_type: u8 = "IB_UVERBS_QPT_" {
        RC = 2,
        UC = 3,
        UD = 4,
    }

    /// Path MTUs: code `n` stands for `128 << n` bytes.
    mod mtu: u8 = "IB_" {
        MTU_256 = 1,
        MTU_512 = 2,
        MTU_1024 = 3,
        MTU_2048 = 4,
        MTU_4096 = 5,
    }

    /// Logical states of a port.
    mod port_state: u8 = "IB_PORT_" {
        DOWN = 1,
        INIT = 2,
        ARMED = 3,
        ACTIVE = 4,
        ACTIVE_DEFER = 5,
    }

    /// Bits of a port's `flags`.
    mod port_flag: u8 = "IB_UVERBS_QPF_" {
        GRH_REQUIRED = 1 << 0,
    }

    /// What a port is plugged into.
    mod link_layer: u8 = "IB_LINK_LAYER_" {
        UNSPECIFIED = 0,
        INFINIBAND = 1,
        ETHERNET = 2,
    }

    /// What a device's atomics are atomic against: nothing, the device itself, or everything.
    mod atomic_cap: u32 = "IB_ATOMIC_" {
        NONE = 0,
        HCA = 1,
        GLOB = 2,
    }

    /// The protocol that a GID speaks.
    mod gid_type: u32 = "IB_UVERBS_GID_TYPE_" {
        IB = 0,
        ROCE_V1 = 1,
        ROCE_V2 = 2,
    }

    /// Asynchronous events.
    mod event: u32 = "IB_EVENT_" {
        CQ_ERR = 0,
        QP_FATAL = 1,
        QP_REQ_ERR = 2,
        QP_ACCESS_ERR = 3,
        COMM_EST = 4,
        SQ_DRAINED = 5,
        PATH_MIG = 6,
        PATH_MIG_ERR = 7,
        DEVICE_FATAL = 8,
        PORT_ACTIVE = 9,
        PORT_ERR = 10,
        LID_CHANGE = 11,
        PKEY_CHANGE = 12,
        SM_CHANGE = 13,
        SRQ_ERR = 14,
        SRQ_LIMIT_REACHED = 15,
        QP_LAST_WQE_REACHED = 16,
        CLIENT_REREGISTER = 17,
        GID_CHANGE = 18,
    }

    /// Which attributes of a shared receive queue to modify.
    mod srq_mask: u32 = "IBV_SRQ_" {
        MAX_WR = 1 << 0,
        LIMIT = 1 << 1,
    }
}
