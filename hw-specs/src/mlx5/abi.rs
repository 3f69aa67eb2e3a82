//! Driver data of the uverbs commands, in host byte order.
//!
//! From `rdma/mlx5-abi.h` and `rdma/mlx5_user_ioctl_cmds.h`.

use crate::layout::{constants, layouts};

/// What the device's `abi_version` in sysfs holds.
pub const ABI_VERSION: u32 = 1;

/// The user index that means "none". CQE version 0 demands it, and version 1 forbids it.
pub const DEFAULT_UIDX: u32 = 0xff_ffff;

layouts! {
    /// Goes with `GET_CONTEXT`.
    struct AllocUcontextReq = "mlx5_ib_alloc_ucontext_req_v2", 32 {
        total_num_bfregs: u32,
        num_low_latency_bfregs: u32,
        flags: u32,
        comp_mask: u32,
        max_cqe_version: u8 = 16,
        reserved0: u8,
        reserved1: u16,
        reserved2: u32,
        lib_caps: u64 = 24,
    }

    /// Comes back from `GET_CONTEXT`.
    struct AllocUcontextResp = "mlx5_ib_alloc_ucontext_resp", 72 {
        qp_tab_size: u32,
        /// Both halves of a BlueFlame register. Zero without write combining.
        bf_reg_size: u32,
        /// Zero if UARs are dynamic.
        tot_bfregs: u32,
        cache_line_size: u32,
        max_sq_desc_sz: u16 = 16,
        max_rq_desc_sz: u16,
        max_send_wqebb: u32,
        max_recv_wr: u32,
        max_srq_recv_wr: u32,
        num_ports: u16,
        flow_action_flags: u16,
        comp_mask: u32,
        response_length: u32,
        cqe_version: u8 = 44,
        cmds_supp_uhw: u8,
        eth_min_inline: u8,
        clock_info_versions: u8,
        hca_core_clock_offset: u64,
        log_uar_size: u32 = 56,
        num_uars_per_page: u32,
        num_dyn_bfregs: u32,
        dump_fill_mkey: u32,
    }

    /// Comes back from `ALLOC_PD`.
    struct AllocPdResp = "mlx5_ib_alloc_pd_resp", 4 {
        pdn: u32,
    }

    /// Goes with `CREATE_CQ`.
    struct CreateCq = "mlx5_ib_create_cq", 32 {
        buf_addr: u64,
        db_addr: u64,
        cqe_size: u32,
        cqe_comp_en: u8,
        cqe_comp_res_format: u8,
        flags: u16 = 22,
        uar_page_index: u16 = 24,
        reserved0: u16,
        reserved1: u32,
    }

    /// Comes back from `CREATE_CQ`.
    struct CreateCqResp = "mlx5_ib_create_cq_resp", 8 {
        cqn: u32,
        reserved: u32,
    }

    /// Goes with `RESIZE_CQ`.
    struct ResizeCq = "mlx5_ib_resize_cq", 16 {
        buf_addr: u64,
        cqe_size: u16 = 8,
        reserved0: u16,
        reserved1: u32,
    }

    /// Comes back from `CREATE_AH`, on Ethernet.
    struct CreateAhResp = "mlx5_ib_create_ah_resp", 16 {
        response_length: u32,
        dmac: [u8; 6] = 4,
        reserved: [u8; 6],
    }

    /// Goes with `CREATE_SRQ`.
    struct CreateSrq = "mlx5_ib_create_srq", 32 {
        buf_addr: u64,
        db_addr: u64,
        flags: u32 = 16,
        reserved0: u32,
        uidx: u32 = 24,
        reserved1: u32,
    }

    /// Comes back from `CREATE_SRQ`.
    struct CreateSrqResp = "mlx5_ib_create_srq_resp", 8 {
        srqn: u32,
        reserved: u32,
    }

    /// Goes with `CREATE_QP`.
    struct CreateQp = "mlx5_ib_create_qp", 56 {
        /// The receive ring, and straight after it the send ring.
        buf_addr: u64,
        db_addr: u64,
        /// In 64-byte blocks.
        sq_wqe_count: u32,
        rq_wqe_count: u32,
        rq_wqe_shift: u32,
        flags: u32 = 28,
        uidx: u32 = 32,
        /// With `UAR_PAGE_INDEX`, the page id of a UAR object.
        bfreg_index: u32,
        sq_buf_addr: u64,
        ece_options: u32 = 48,
        dci_streams: [u8; 2],
        reserved: u16,
    }

    /// Comes back from `CREATE_QP`.
    struct CreateQpResp = "mlx5_ib_create_qp_resp", 40 {
        bfreg_index: u32,
        ece_options: u32,
        comp_mask: u32,
        tirn: u32,
        tisn: u32,
        rqn: u32,
        sqn: u32,
        reserved1: u32,
        tir_icm_addr: u64 = 32,
    }
}

constants! {
    /// Bits of [`AllocUcontextReq::lib_caps`].
    mod lib_cap: u64 = "MLX5_LIB_CAP_" {
        UAR_4K = 1 << 0 => "MLX5_LIB_CAP_4K_UAR",
        DYN_UAR = 1 << 1,
    }

    /// Bits of [`CreateCq::flags`].
    mod cq_flag: u16 = "MLX5_IB_CREATE_CQ_FLAGS_" {
        CQE_128B_PAD = 1 << 0,
        UAR_PAGE_INDEX = 1 << 1,
        REAL_TIME_TS = 1 << 2,
    }

    /// Bits of [`CreateQp::flags`].
    mod qp_flag: u32 = "MLX5_QP_FLAG_" {
        SIGNATURE = 1 << 0,
        SCATTER_CQE = 1 << 1,
        BFREG_INDEX = 1 << 3,
        ALLOW_SCATTER_CQE = 1 << 8,
        UAR_PAGE_INDEX = 1 << 10,
    }

    /// The vendor's ioctl objects.
    mod object: u16 = "MLX5_IB_OBJECT_" {
        UAR = 0x1008,
    }

    /// Their methods.
    mod method: u16 = "MLX5_IB_METHOD_" {
        UAR_OBJ_ALLOC = 0x1000,
        UAR_OBJ_DESTROY = 0x1001,
    }

    /// Their attributes, and those that the vendor adds to common methods.
    mod attr: u16 = "MLX5_IB_ATTR_" {
        UAR_OBJ_ALLOC_HANDLE = 0x1000,
        /// An input of eight bytes.
        UAR_OBJ_ALLOC_TYPE = 0x1001,
        /// An output of eight bytes.
        UAR_OBJ_ALLOC_MMAP_OFFSET = 0x1002,
        /// An output of four bytes.
        UAR_OBJ_ALLOC_MMAP_LENGTH = 0x1003,
        /// An output of four bytes.
        UAR_OBJ_ALLOC_PAGE_ID = 0x1004,
        UAR_OBJ_DESTROY_HANDLE = 0x1000,
        CREATE_CQ_UAR_INDEX = 0x1002,
    }

    /// How a UAR is mapped: write-combining for BlueFlame, or not cached.
    mod uar_type: u64 = "MLX5_IB_UAPI_UAR_ALLOC_TYPE_" {
        BF = 0,
        NC = 1,
    }
}
