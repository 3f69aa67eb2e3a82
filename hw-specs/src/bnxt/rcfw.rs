//! RCFW, the commands by which `bnxt_re` manages RoCE. From its `roce_hsi.h`.
//!
//! They are little-endian. The driver puts each in whole slots of a queue, the CMDQ, and it opens
//! with a [`CmdqBase`]. The answer is one entry of an NQ, the CREQ, and for a query also a side buffer.
//! A field called `skipped_N` stands for those from offset N on that nothing here reads or sets.

use zerocopy::little_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// Where in BAR 0 the [`CmdqInit`] is.
pub const MAILBOX: u64 = 0x600;
/// The register of BAR 0 that announces a new producer index.
pub const TRIGGER: u64 = 0x700;
/// The bit of a producer index that says that the queue has started again from 0.
pub const FIRST_FLAG: u32 = 1 << 31;
/// The first word of a command that is wrapped in a [`Tlv`].
pub const TLV_ENCAP: u16 = 0x8000;
/// The type of every entry of the CREQ.
pub const QP_EVENT: u8 = 0x38;
/// The `event` of a [`QpErrorNotification`].
pub const QP_ERROR_NOTIFICATION: u8 = 0xc0;
/// The bits of a `cq_fco_cnq_id` or an `eventq_id` that name an NQ.
pub const NQ_ID_MASK: u32 = 0xfff;
/// The bits of a GID's `vlan` that hold its VLAN.
pub const VLAN_ID_MASK: u16 = 0xfff;
/// The bit that says that it has one.
pub const VLAN_EN: u16 = 0x8000;
/// The logarithms of the page sizes that a queue can have, by their codes.
pub const QUEUE_PAGE_SIZES: [u32; 6] = [12, 13, 16, 21, 23, 30];

layouts! {
    /// Describes the CMDQ.
    struct CmdqInit = "cmdq_init", 16 {
        cmdq_pbl: U64,
        /// Its slots from bit 2 on, and below them the levels of its page table.
        cmdq_size_cmdq_lvl: U16 = 8,
        creq_ring_id: U16 = 10,
        /// It counts slots, in 16 bits, and may have the [`FIRST_FLAG`].
        prod_idx: U32 = 12,
    }

    /// Opens a command.
    struct CmdqBase = "cmdq_base", 16 {
        /// An [`opcode`].
        opcode: u8,
        /// In slots.
        cmd_size: u8 = 1,
        flags: U16 = 2,
        cookie: U16 = 4,
        /// The size of the side buffer, in slots.
        resp_size: u8 = 6,
        skipped_7: [u8; 1],
        resp_addr: U64 = 8,
    }

    /// A slot that comes before a command which has extensions behind it. From `qplib_tlv.h`.
    struct Tlv = "roce_tlv", 16 {
        cmd_discr: U16 => "tlv.cmd_discr",
        skipped_2: [u8; 6],
        /// In slots, with this one.
        total_size: u8 = 8,
        skipped_9: [u8; 7],
    }

    /// Answers a command. All answers have these fields, but for the count of events.
    struct Response = "creq_destroy_cq_resp", 16 {
        kind: u8 => "type",
        /// A [`status`].
        status: u8 = 1,
        cookie: U16 = 2,
        /// The id of a new object.
        xid: U32 = 4,
        v: u8 = 8,
        /// The command's opcode.
        event: u8 = 9,
        skipped_10: [u8; 2],
        /// How many events a destroyed CQ has raised.
        total_cnq_events: U16 = 12,
        skipped_14: [u8; 2],
    }

    /// Says that a queue pair has failed.
    struct QpErrorNotification = "creq_qp_error_notification", 16 {
        kind: u8 => "type",
        skipped_1: [u8; 3],
        xid: U32 = 4,
        v: u8 = 8,
        event: u8 = 9,
        skipped_10: [u8; 1],
        /// A [`reason`].
        res_err_state_reason: u8 = 11,
        skipped_12: [u8; 4],
    }

    /// A command that only names an object, as do the others that destroy or query one.
    struct Named = "cmdq_destroy_qp", 24 {
        skipped_0: [u8; 16],
        id: U32 = 16 => "qp_cid",
        skipped_20: [u8; 4],
    }

    /// A function's limits.
    struct QueryFuncResp = "creq_query_func_resp_sb", 160 {
        skipped_0: [u8; 8],
        max_mr_size: U64 = 8,
        max_qp: U32 = 16,
        max_qp_wr: U16 = 20,
        /// Bits of [`dev_cap`].
        dev_cap_flags: U16 = 22,
        max_cq: U32 = 24,
        max_cqe: U32 = 28,
        max_pd: U32 = 32,
        max_sge: u8 = 36,
        max_srq_sge: u8 = 37,
        max_qp_rd_atom: u8 = 38,
        max_qp_init_rd_atom: u8 = 39,
        max_mr: U32 = 40,
        skipped_44: [u8; 8],
        max_ah: U32 = 52,
        skipped_56: [u8; 4],
        max_srq_wr: U32 = 60,
        max_pkeys: U32 = 64,
        max_inline_data: U32 = 68,
        skipped_72: [u8; 1],
        /// One less than the pages of BAR 2 before the first doorbell page.
        l2_db_space_size: u8 = 73,
        max_srq: U16 = 74,
        max_gid: U32 = 76,
        skipped_80: [u8; 48],
        max_dpi: U32 = 128,
        max_sge_var_wqe: u8 = 132,
        skipped_133: [u8; 9],
        /// Bits of [`dev_cap_2`].
        dev_cap_ext_flags_2: U16 = 142,
        skipped_144: [u8; 16],
    }

    /// Makes a completion queue.
    struct CreateCq = "cmdq_create_cq", 56 {
        skipped_0: [u8; 16],
        cq_handle: U64 = 16,
        /// The code of its page size from bit 2 on, and below that the levels of its page table.
        pg_size_lvl: U32 = 24,
        cq_fco_cnq_id: U32 = 28,
        dpi: U32 = 32,
        cq_size: U32 = 36,
        pbl: U64 = 40,
        skipped_48: [u8; 8],
    }

    /// Gives it another ring.
    struct ResizeCq = "cmdq_resize_cq", 40 {
        skipped_0: [u8; 16],
        cq_cid: U32 = 16,
        /// Its entries in bits 5-28, and below them as [`CreateCq::pg_size_lvl`].
        new_cq_size_pg_size_lvl: U32 = 20,
        new_pbl: U64 = 24,
        skipped_32: [u8; 8],
    }

    /// Makes a shared receive queue.
    struct CreateSrq = "cmdq_create_srq", 56 {
        skipped_0: [u8; 16],
        srq_handle: U64 = 16,
        /// As [`CreateCq::pg_size_lvl`].
        pg_size_lvl: U16 = 24,
        eventq_id: U16 = 26,
        srq_size: U16 = 28,
        skipped_30: [u8; 2],
        dpi: U32 = 32,
        pd_id: U32 = 36,
        pbl: U64 = 40,
        skipped_48: [u8; 8],
    }

    /// Describes one.
    struct QuerySrqResp = "creq_query_srq_resp_sb", 32 {
        skipped_0: [u8; 8],
        xid: U32 = 8,
        srq_limit: U16 = 12,
        skipped_14: [u8; 18],
    }

    /// Makes a queue pair.
    struct CreateQp = "cmdq_create_qp", 104 {
        skipped_0: [u8; 16],
        qp_handle: U64 = 16,
        /// Bits of [`qp_flag`].
        qp_flags: U32 = 24,
        /// A [`qp_type`].
        kind: u8 = 28 => "type",
        /// The code of the page size in the high half, and the levels of the page table in the low.
        sq_pg_size_sq_lvl: u8 = 29,
        rq_pg_size_rq_lvl: u8 = 30,
        skipped_31: [u8; 1],
        dpi: U32 = 32,
        /// In slots if its entries are variable, and otherwise in entries.
        sq_size: U32 = 36,
        rq_size: U32 = 40,
        skipped_44: [u8; 2],
        /// In the low four bits, how many segments a receive has room for.
        rq_fwo_rq_sge: U16 = 46,
        scq_cid: U32 = 48,
        rcq_cid: U32 = 52,
        srq_cid: U32 = 56,
        pd_id: U32 = 60,
        sq_pbl: U64 = 64,
        rq_pbl: U64 = 72,
        skipped_80: [u8; 24],
    }

    /// Changes one.
    struct ModifyQp = "cmdq_modify_qp", 144 {
        skipped_0: [u8; 16],
        /// Bits of [`modify`], which say which fields count.
        modify_mask: U32 = 16,
        qp_cid: U32 = 20,
        /// A [`network`] in bits 6-7, and a [`state`] in bits 0-3.
        network_type_en_sqd_async_notify_new_state: u8 = 24,
        access: u8 = 25,
        pkey: U16 = 26,
        qkey: U32 = 28,
        dgid: [u8; 16] = 32,
        flow_label: U32 = 48,
        sgid_index: U16 = 52,
        hop_limit: u8 = 54,
        traffic_class: u8 = 55,
        dest_mac: [u8; 6] = 56,
        skipped_62: [u8; 1],
        /// From bit 4 on, how often 256 bytes are doubled.
        path_mtu_pingpong_push_enable: u8 = 63,
        timeout: u8 = 64,
        retry_cnt: u8 = 65,
        rnr_retry: u8 = 66,
        min_rnr_timer: u8 = 67,
        rq_psn: U32 = 68,
        sq_psn: U32 = 72,
        /// One more than the reads that it may have outstanding.
        max_rd_atomic: u8 = 76,
        /// Twice one more than those of its peer.
        max_dest_rd_atomic: u8 = 77,
        skipped_78: [u8; 18],
        dest_qp_id: U32 = 96,
        skipped_100: [u8; 44],
    }

    /// Describes one, in the terms of [`ModifyQp`].
    struct QueryQpResp = "creq_query_qp_resp_sb", 104 {
        skipped_0: [u8; 8],
        xid: U32 = 8,
        en_sqd_async_notify_state: u8 = 12,
        access: u8 = 13,
        pkey: U16 = 14,
        qkey: U32 = 16,
        skipped_20: [u8; 4],
        dgid: [u8; 16] = 24,
        flow_label: U32 = 40,
        sgid_index: U16 = 44,
        hop_limit: u8 = 46,
        traffic_class: u8 = 47,
        dest_mac: [u8; 6] = 48,
        /// The MTU is from bit 12 on.
        path_mtu_dest_vlan_id: U16 = 54,
        timeout: u8 = 56,
        retry_cnt: u8 = 57,
        rnr_retry: u8 = 58,
        min_rnr_timer: u8 = 59,
        rq_psn: U32 = 60,
        sq_psn: U32 = 64,
        max_rd_atomic: u8 = 68,
        max_dest_rd_atomic: u8 = 69,
        skipped_70: [u8; 18],
        dest_qp_id: U32 = 88,
        skipped_92: [u8; 12],
    }

    /// Makes a key that opens nothing yet.
    struct AllocateMrw = "cmdq_allocate_mrw", 32 {
        skipped_0: [u8; 24],
        /// An [`mrw_type`].
        mrw_flags: u8 = 24,
        /// [`CONSUMER_OWNED_KEY`](mrw_access::CONSUMER_OWNED_KEY) if WQEs are to register it.
        access: u8 = 25,
        skipped_26: [u8; 2],
        pd_id: U32 = 28,
    }

    /// Has a key open memory.
    struct RegisterMr = "cmdq_register_mr", 56 {
        skipped_0: [u8; 2],
        /// Bits of [`register_flag`].
        flags: U16 = 2,
        skipped_4: [u8; 12],
        /// The logarithm of the page size in bits 2-6, and below it the levels of the page table.
        log2_pg_size_lvl: u8 = 16,
        /// Bits of [`mr_access`].
        access: u8 = 17,
        log2_pbl_pg_size: U16 = 18,
        /// With [`ALLOC_MR`](register_flag::ALLOC_MR), the protection domain of a new key.
        key: U32 = 20,
        pbl: U64 = 24,
        va: U64 = 32,
        mr_size: U64 = 40,
        skipped_48: [u8; 8],
    }

    /// Destroys a key.
    struct DeallocateKey = "cmdq_deallocate_key", 24 {
        skipped_0: [u8; 20],
        key: U32 = 20,
    }

    /// Changes a source GID. `struct cmdq_add_gid` is the same, with no index.
    struct ModifyGid = "cmdq_modify_gid", 48 {
        skipped_0: [u8; 16],
        /// Its last byte comes first.
        gid: [u8; 16] = 16,
        /// The bytes of each pair are swapped.
        src_mac: [u8; 6] = 32,
        vlan: U16 = 38,
        skipped_40: [u8; 2],
        gid_index: U16 = 42,
        skipped_44: [u8; 4],
    }

    /// Makes an address handle.
    struct CreateAh = "cmdq_create_ah", 64 {
        skipped_0: [u8; 24],
        dgid: [u8; 16] = 24,
        /// A [`network`].
        kind: u8 = 40 => "type",
        skipped_41: [u8; 1],
        sgid_index: U16 = 42,
        skipped_44: [u8; 4],
        pd_id: U32 = 48,
        skipped_52: [u8; 4],
        dest_mac: [u8; 6] = 56,
        traffic_class: u8 = 62,
        skipped_63: [u8; 1],
    }
}

constants! {
    /// What a command asks for.
    mod opcode: u8 = "CMDQ_BASE_OPCODE_" {
        CREATE_QP = 0x1,
        DESTROY_QP = 0x2,
        MODIFY_QP = 0x3,
        QUERY_QP = 0x4,
        CREATE_SRQ = 0x5,
        DESTROY_SRQ = 0x6,
        QUERY_SRQ = 0x8,
        CREATE_CQ = 0x9,
        DESTROY_CQ = 0xa,
        RESIZE_CQ = 0xc,
        ALLOCATE_MRW = 0xd,
        DEALLOCATE_KEY = 0xe,
        REGISTER_MR = 0xf,
        ADD_GID = 0x11,
        DELETE_GID = 0x12,
        CREATE_AH = 0x15,
        DESTROY_AH = 0x16,
        MODIFY_GID = 0x17,
        INITIALIZE_FW = 0x80,
        DEINITIALIZE_FW = 0x81,
        QUERY_FUNC = 0x83,
        QUERY_VERSION = 0x8b,
        MODIFY_ROCE_CC = 0x8c,
        QUERY_ROCE_CC = 0x8d,
        QUERY_ROCE_STATS = 0x8e,
    }

    /// How a command ended.
    mod status: u8 = "CREQ_QP_EVENT_STATUS_" {
        SUCCESS = 0x0,
        FAIL = 0x1,
        RESOURCES = 0x2,
        NOT_IMPLEMENTED = 0x4,
        INVALID_PARAMETER = 0x5,
    }

    /// Why a queue pair has failed.
    mod reason: u8 = "CREQ_QP_ERROR_NOTIFICATION_RES_ERR_STATE_REASON_" {
        NO_ERROR = 0x0,
        RES_OPCODE_ERROR = 0x4,
        RES_RX_NO_PERMISSION = 0x8,
        RES_MEMORY_ERROR = 0x12,
    }

    /// Bits of [`QueryFuncResp::dev_cap_flags`].
    mod dev_cap: u16 = "CREQ_QUERY_FUNC_RESP_SB_" {
        MR_REGISTER_ALLOC = 0x20,
    }

    /// Bits of [`QueryFuncResp::dev_cap_ext_flags_2`].
    mod dev_cap_2: u16 = "CREQ_QUERY_FUNC_RESP_SB_" {
        MEMORY_REGION_RO_SUPPORTED = 0x8,
        REQ_RETRANSMISSION_SUPPORT_HOST_MSN_TABLE = 0x10,
    }

    /// The kinds of queue pair.
    mod qp_type: u8 = "CMDQ_CREATE_QP_TYPE_" {
        RC = 0x2,
        UD = 0x4,
        GSI = 0x7,
    }

    /// Bits of [`CreateQp::qp_flags`].
    mod qp_flag: u32 = "CMDQ_CREATE_QP_QP_FLAGS_" {
        SRQ_USED = 0x1,
        FORCE_COMPLETION = 0x2,
        RESERVED_LKEY_ENABLE = 0x4,
        FR_PMR_ENABLED = 0x8,
        VARIABLE_SIZED_WQE_ENABLED = 0x10,
    }

    /// Bits of [`ModifyQp::modify_mask`].
    mod modify: u32 = "CMDQ_MODIFY_QP_MODIFY_MASK_" {
        STATE = 0x1,
        ACCESS = 0x4,
        PKEY = 0x8,
        QKEY = 0x10,
        DGID = 0x20,
        FLOW_LABEL = 0x40,
        SGID_INDEX = 0x80,
        HOP_LIMIT = 0x100,
        TRAFFIC_CLASS = 0x200,
        DEST_MAC = 0x400,
        PATH_MTU = 0x1000,
        TIMEOUT = 0x2000,
        RETRY_CNT = 0x4000,
        RNR_RETRY = 0x8000,
        RQ_PSN = 0x10000,
        MAX_RD_ATOMIC = 0x20000,
        MIN_RNR_TIMER = 0x40000,
        SQ_PSN = 0x80000,
        MAX_DEST_RD_ATOMIC = 0x100000,
        DEST_QP_ID = 0x4000000,
        VLAN_ID = 0x10000000,
    }

    /// The states of a queue pair.
    mod state: u8 = "CMDQ_MODIFY_QP_NEW_STATE_" {
        RESET = 0x0,
        INIT = 0x1,
        RTR = 0x2,
        RTS = 0x3,
        SQD = 0x4,
        ERR = 0x6,
    }

    /// What a queue pair's peer may do.
    mod qp_access: u8 = "CMDQ_MODIFY_QP_ACCESS_" {
        REMOTE_WRITE = 0x2,
        REMOTE_READ = 0x4,
        REMOTE_ATOMIC = 0x8,
    }

    /// The versions of RoCE and IP.
    mod network: u8 = "CMDQ_CREATE_AH_TYPE_" {
        V1 = 0x0,
        V2IPV4 = 0x2,
        V2IPV6 = 0x3,
    }

    /// The kinds of key: regions, physical regions, and then windows.
    mod mrw_type: u8 = "CMDQ_ALLOCATE_MRW_MRW_FLAGS_" {
        MR = 0x0,
        PMR = 0x1,
        MW_TYPE2B = 0x4,
    }

    /// Bits of [`AllocateMrw::access`].
    mod mrw_access: u8 = "CMDQ_ALLOCATE_MRW_ACCESS_" {
        CONSUMER_OWNED_KEY = 0x20,
    }

    /// Bits of [`RegisterMr::flags`].
    mod register_flag: u16 = "CMDQ_REGISTER_MR_FLAGS_" {
        ALLOC_MR = 0x1,
        ENABLE_RO = 0x4,
    }

    /// What a key allows. Reading and writing have the opposite bits in [`qp_access`].
    mod mr_access: u8 = "CMDQ_REGISTER_MR_ACCESS_" {
        LOCAL_WRITE = 0x1,
        REMOTE_READ = 0x2,
        REMOTE_WRITE = 0x4,
        REMOTE_ATOMIC = 0x8,
        ZERO_BASED = 0x20,
    }

    /// The flags in an entry of a page table.
    mod pte: u64 = "PTU_PTE_" {
        VALID = 0x1,
        /// No page of the queue follows.
        LAST = 0x2,
    }
}
