//! Driver data of the uverbs commands, in host byte order.
//!
//! From `rdma/bnxt_re-abi.h`, as rdma-core 65 has it.

use zerocopy::native_endian::U64;

use crate::layout::{constants, layouts};

/// What the device's `abi_version` in sysfs holds, with the kernel's own module.
pub const ABI_VERSION: u32 = 1;

/// The bits of [`UctxResp::chip_id0`] that hold a [`chip_num`].
pub const CHIP_NUM_MASK: u32 = 0xffff;

/// The bit of [`CqResp::comp_mask`] that says that the queue has a toggle page.
pub const CQ_TOGGLE_PAGE_SUPPORT: u64 = 1;

/// The bit of [`SrqResp::comp_mask`] that says that the queue has a toggle page.
pub const SRQ_TOGGLE_PAGE_SUPPORT: u64 = 1;

/// Where `CREATE_AH` leaves the new handle's id, in the context's page at `mmap` offset 0.
pub const AVID_OFFSET: usize = 0x10;

layouts! {
    /// Goes with `GET_CONTEXT`.
    struct UctxReq = "bnxt_re_uctx_req", 8 {
        /// Bits of [`uctx_support`].
        comp_mask: u64,
    }

    /// Comes back from `GET_CONTEXT`.
    struct UctxResp = "bnxt_re_uctx_resp", 48 {
        dev_id: u32,
        max_qp: u32,
        pg_size: u32,
        cqe_sz: u32,
        max_cqd: u32 = 16,
        rsvd: u32,
        /// Bits of [`uctx_mask`].
        comp_mask: u64 = 24,
        /// Chip number in bits 0-15, revision in 16-23, metal in 24-31.
        chip_id0: u32 = 32,
        chip_id1: u32,
        /// A [`wqe_mode`].
        mode: u32 = 40,
        rsvd1: u32,
    }

    /// Comes back from `ALLOC_PD`, straight after the four bytes of the common response.
    struct PdResp = "bnxt_re_pd_resp", 16 {
        pdid: u32,
        dpi: u32,
        /// The `mmap` offset of the context's doorbell page.
        dbr: U64 = 8,
    }

    /// Goes with `CREATE_CQ`.
    struct CqReq = "bnxt_re_cq_req", 24 {
        cq_va: u64,
        cq_handle: u64,
        /// Linux 6.12 ends the struct before this field.
        comp_mask: u64 = 16,
    }

    /// Comes back from `CREATE_CQ`.
    struct CqResp = "bnxt_re_cq_resp", 24 {
        cqid: u32,
        tail: u32,
        /// The phase of the entries of the first lap.
        phase: u32,
        rsvd: u32,
        comp_mask: u64 = 16,
    }

    /// Goes with `RESIZE_CQ`.
    struct ResizeCqReq = "bnxt_re_resize_cq_req", 8 {
        cq_va: u64,
    }

    /// Goes with `CREATE_QP`.
    struct QpReq = "bnxt_re_qp_req", 40 {
        /// The send ring, and straight after it the retransmission table.
        qpsva: u64,
        qprva: u64,
        /// Comes back in every completion.
        qp_handle: u64,
        comp_mask: u64 = 24,
        /// The send ring's depth, with variable entries.
        sq_slots: u32 = 32,
        /// Padding in Linux 6.12.
        sq_npsn: u32,
    }

    /// Comes back from `CREATE_QP`.
    struct QpResp = "bnxt_re_qp_resp", 8 {
        qpid: u32,
        rsvd: u32,
    }

    /// Goes with `CREATE_SRQ`.
    struct SrqReq = "bnxt_re_srq_req", 16 {
        srqva: u64,
        srq_handle: u64,
    }

    /// Comes back from `CREATE_SRQ`.
    struct SrqResp = "bnxt_re_srq_resp", 16 {
        srqid: u32,
        rsvd: u32,
        comp_mask: u64 = 8,
    }
}

constants! {
    /// The chips of the P5 and P7 generations. These are not PCI device ids.
    mod chip_num: u32 = "CHIP_NUM_" {
        /// P5.
        BCM57508 = 0x1750 => "CHIP_NUM_57508",
        /// P5.
        BCM57504 = 0x1751 => "CHIP_NUM_57504",
        /// P5.
        BCM57502 = 0x1752 => "CHIP_NUM_57502",
        /// P7.
        BCM57608 = 0x1760 => "CHIP_NUM_57608",
        /// P7.
        BCM58818 = 0xd818 => "CHIP_NUM_58818",
    }

    /// Bits of [`UctxReq::comp_mask`].
    mod uctx_support: u64 = "BNXT_RE_COMP_MASK_REQ_UCNTX_" {
        /// Despite its name, asks that depths not be rounded up to powers of two.
        POW2_SUPPORT = 0x01,
        VAR_WQE_SUPPORT = 0x02,
    }

    /// Bits of [`UctxResp::comp_mask`].
    mod uctx_mask: u64 = "BNXT_RE_UCNTX_CMASK_" {
        HAVE_CCTX = 0x01,
        HAVE_MODE = 0x02,
        WC_DPI_ENABLED = 0x04,
        DBR_PACING_ENABLED = 0x08,
        POW2_DISABLED = 0x10,
        MSN_TABLE_ENABLED = 0x40,
        QP_RATE_LIMIT_ENABLED = 0x80,
    }

    /// Whether a send entry takes eight slots, or as many as it needs.
    mod wqe_mode: u32 = "BNXT_QPLIB_WQE_MODE_" {
        STATIC = 0,
        VARIABLE = 1,
    }

    /// The vendor's ioctl objects.
    mod object: u16 = "BNXT_RE_OBJECT_" {
        ALLOC_PAGE = 0x1000,
        NOTIFY_DRV = 0x1001,
        GET_TOGGLE_MEM = 0x1002,
    }

    /// Their methods.
    mod method: u16 = "BNXT_RE_METHOD_" {
        ALLOC_PAGE = 0x1000,
        DESTROY_PAGE = 0x1001,
        NOTIFY_DRV = 0x1000,
        GET_TOGGLE_MEM = 0x1000,
        RELEASE_TOGGLE_MEM = 0x1001,
    }

    /// Their attributes.
    mod attr: u16 = "BNXT_RE_" {
        ALLOC_PAGE_HANDLE = 0x1000,
        /// An input of eight bytes: a [`page_type`](super::page_type).
        ALLOC_PAGE_TYPE = 0x1001,
        /// An output of four bytes.
        ALLOC_PAGE_DPI = 0x1002,
        /// An output of eight bytes.
        ALLOC_PAGE_MMAP_OFFSET = 0x1003,
        /// An output of four bytes.
        ALLOC_PAGE_MMAP_LENGTH = 0x1004,
        DESTROY_PAGE_HANDLE = 0x1000,
        TOGGLE_MEM_HANDLE = 0x1000,
        /// An input of eight bytes: a [`toggle_mem`](super::toggle_mem).
        TOGGLE_MEM_TYPE = 0x1001,
        /// An input of four bytes: the queue's id.
        TOGGLE_MEM_RES_ID = 0x1002,
        /// An output of eight bytes: the offset to pass to `mmap`.
        TOGGLE_MEM_MMAP_PAGE = 0x1003,
        /// An output of four bytes: where in the mapping the toggle lies.
        TOGGLE_MEM_MMAP_OFFSET = 0x1004,
        /// An output of four bytes.
        TOGGLE_MEM_MMAP_LENGTH = 0x1005,
        RELEASE_TOGGLE_MEM_HANDLE = 0x1000,
    }

    /// The pages that `ALLOC_PAGE` offers.
    mod page_type: u64 = "BNXT_RE_ALLOC_" {
        /// For pushing small entries.
        WC_PAGE = 0,
        /// The registers among which lies the doorbell FIFO's.
        DBR_BAR_PAGE = 1,
        /// The kernel's [`PacingData`](crate::bnxt::PacingData), read-only.
        DBR_PAGE = 2,
    }

    /// The kinds of queue that have a toggle page.
    mod toggle_mem: u64 = "BNXT_RE_" {
        CQ_TOGGLE_MEM = 0,
        SRQ_TOGGLE_MEM = 1,
    }
}
