//! HWRM, the commands by which `bnxt_en` manages a function. From its `bnxt_hsi.h`.
//!
//! They are little-endian. A request opens with an [`Input`], and a response with an [`Output`]. The
//! last byte of a response turns to 1 once all of it is there. A field called `skipped_N` stands for
//! those from offset N on that nothing here reads or sets.

use zerocopy::little_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// Where in BAR 0 a request is written.
pub const WINDOW: u64 = 0;
/// How long that window is.
pub const WINDOW_LEN: usize = 128;
/// The register of BAR 0 that submits the request.
pub const TRIGGER: u64 = 0x100;
/// What tells a [`ShortInput`] from an [`Input`].
pub const SHORT_SIGNATURE: u16 = 0x4321;
/// The id that names no ring.
pub const NO_RING: u16 = 0xffff;

layouts! {
    /// Opens a request.
    struct Input = "input", 16 {
        /// A [`command`].
        req_type: U16,
        /// The ring that is to be told of the response, or [`NO_RING`].
        cmpl_ring: U16 = 2,
        seq_id: U16 = 4,
        target_id: U16 = 6,
        resp_addr: U64 = 8,
    }

    /// Stands in the window for a request that is in memory.
    struct ShortInput = "hwrm_short_input", 16 {
        req_type: U16,
        signature: U16 = 2,
        target_id: U16 = 4,
        size: U16 = 6,
        req_addr: U64 = 8,
    }

    /// Opens a response.
    struct Output = "output", 8 {
        /// An [`error`].
        error_code: U16,
        req_type: U16 = 2,
        seq_id: U16 = 4,
        resp_len: U16 = 6,
    }

    /// What the chip and its firmware are.
    struct VerGetOutput = "hwrm_ver_get_output", 176 {
        skipped_0: [u8; 8],
        hwrm_intf_maj_8b: u8 = 8,
        hwrm_intf_min_8b: u8 = 9,
        hwrm_intf_upd_8b: u8 = 10,
        skipped_11: [u8; 13],
        /// Bits of [`dev_caps`].
        dev_caps_cfg: U32 = 24,
        skipped_28: [u8; 84],
        chip_num: U16 = 112,
        skipped_114: [u8; 4],
        max_req_win_len: U16 = 118,
        max_resp_len: U16 = 120,
        /// In milliseconds.
        def_req_timeout: U16 = 122,
        skipped_124: [u8; 4],
        hwrm_intf_major: U16 = 128,
        hwrm_intf_minor: U16 = 130,
        hwrm_intf_build: U16 = 132,
        skipped_134: [u8; 2],
        hwrm_fw_major: U16 = 136,
        hwrm_fw_minor: U16 = 138,
        hwrm_fw_build: U16 = 140,
        hwrm_fw_patch: U16 = 142,
        skipped_144: [u8; 24],
        max_ext_req_len: U16 = 168,
        /// In seconds.
        max_req_timeout: U16 = 170,
        skipped_172: [u8; 4],
    }

    /// What a function can do.
    struct FuncQcapsOutput = "hwrm_func_qcaps_output", 144 {
        skipped_0: [u8; 8],
        fid: U16 = 8,
        skipped_10: [u8; 2],
        /// Bits of [`func_caps`].
        flags: U32 = 12,
        mac_address: [u8; 6] = 16,
        max_rsscos_ctx: U16 = 22,
        max_cmpl_rings: U16 = 24,
        max_tx_rings: U16 = 26,
        max_rx_rings: U16 = 28,
        max_l2_ctxs: U16 = 30,
        max_vnics: U16 = 32,
        skipped_34: [u8; 4],
        max_stat_ctx: U16 = 38,
        skipped_40: [u8; 32],
        max_hw_ring_grps: U32 = 72,
        skipped_76: [u8; 12],
        flags_ext2: U32 = 88,
        skipped_92: [u8; 52],
    }

    /// How much a function may reserve.
    struct FuncResourceQcapsOutput = "hwrm_func_resource_qcaps_output", 88 {
        skipped_0: [u8; 10],
        max_msix: U16 = 10,
        skipped_12: [u8; 4],
        max_rsscos_ctx: U16 = 16,
        skipped_18: [u8; 2],
        max_cmpl_rings: U16 = 20,
        skipped_22: [u8; 2],
        max_tx_rings: U16 = 24,
        skipped_26: [u8; 2],
        max_rx_rings: U16 = 28,
        skipped_30: [u8; 2],
        max_l2_ctxs: U16 = 32,
        skipped_34: [u8; 2],
        max_vnics: U16 = 36,
        skipped_38: [u8; 2],
        max_stat_ctx: U16 = 40,
        skipped_42: [u8; 2],
        max_hw_ring_grps: U16 = 44,
        skipped_46: [u8; 42],
    }

    /// Reserves resources, or names the ring for asynchronous events.
    struct FuncCfgInput = "hwrm_func_cfg_input", 160 {
        skipped_0: [u8; 18],
        num_msix: U16 = 18,
        /// Bits of [`func_cfg_flag`].
        flags: U32 = 20,
        /// Bits of [`func_cfg`], which say which fields count.
        enables: U32 = 24,
        skipped_28: [u8; 4],
        num_rsscos_ctxs: U16 = 32,
        num_cmpl_rings: U16 = 34,
        num_tx_rings: U16 = 36,
        num_rx_rings: U16 = 38,
        skipped_40: [u8; 2],
        num_vnics: U16 = 42,
        num_stat_ctxs: U16 = 44,
        skipped_46: [u8; 34],
        async_event_cr: U16 = 80,
        skipped_82: [u8; 78],
    }

    /// What a function has reserved.
    struct FuncQcfgOutput = "hwrm_func_qcfg_output", 160 {
        skipped_0: [u8; 8],
        fid: U16 = 8,
        skipped_10: [u8; 6],
        mac_address: [u8; 6] = 16,
        skipped_22: [u8; 2],
        alloc_rsscos_ctx: U16 = 24,
        alloc_cmpl_rings: U16 = 26,
        alloc_tx_rings: U16 = 28,
        alloc_rx_rings: U16 = 30,
        skipped_32: [u8; 2],
        alloc_vnics: U16 = 34,
        skipped_36: [u8; 10],
        max_mtu_configured: U16 = 46,
        skipped_48: [u8; 22],
        alloc_stat_ctx: U16 = 70,
        alloc_msix: U16 = 72,
        skipped_74: [u8; 2],
        /// How much of BAR 2 is the kernel's.
        l2_doorbell_bar_size_kb: U16 = 76,
        skipped_78: [u8; 6],
        /// Where in BAR 2 the doorbell pages start.
        legacy_l2_db_size_kb: U16 = 84,
        skipped_86: [u8; 74],
    }

    /// Where and how the doorbell FIFO shows its room.
    struct FuncDbrPacingQcfgOutput = "hwrm_func_dbr_pacing_qcfg_output", 64 {
        skipped_0: [u8; 16],
        /// An address, with its space in the low two bits.
        dbr_stat_db_fifo_reg: U32 = 16,
        skipped_20: [u8; 8],
        dbr_stat_db_fifo_reg_fifo_room_mask: U32 = 28,
        dbr_stat_db_fifo_reg_fifo_room_shift: u8 = 32,
        skipped_33: [u8; 11],
        dbr_stat_db_max_fifo_depth: U32 = 44,
        skipped_48: [u8; 16],
    }

    /// A port's traffic classes.
    struct QueueQportcfgOutput = "hwrm_queue_qportcfg_output", 168 {
        skipped_0: [u8; 8],
        max_configurable_queues: u8 = 8,
        skipped_9: [u8; 159],
    }

    /// What a port's link can do.
    struct PortPhyQcapsOutput = "hwrm_port_phy_qcaps_output", 40 {
        skipped_0: [u8; 9],
        port_cnt: u8 = 9,
        supported_speeds_force_mode: U16 = 10,
        supported_speeds_auto_mode: U16 = 12,
        skipped_14: [u8; 26],
    }

    /// The state of a port's link.
    struct PortPhyQcfgOutput = "hwrm_port_phy_qcfg_output", 104 {
        skipped_0: [u8; 8],
        link: u8 = 8,
        skipped_9: [u8; 1],
        link_speed: U16 = 10,
        duplex_cfg: u8 = 12,
        skipped_13: [u8; 1],
        support_speeds: U16 = 14,
        force_link_speed: U16 = 16,
        skipped_18: [u8; 36],
        duplex_state: u8 = 54,
        skipped_55: [u8; 49],
    }

    /// What a VNIC, which is a receiver of frames, can do.
    struct VnicQcapsOutput = "hwrm_vnic_qcaps_output", 24 {
        skipped_0: [u8; 8],
        mru: U16 = 8,
        skipped_10: [u8; 14],
    }

    /// Makes a ring of 16-byte entries.
    struct RingAllocInput = "hwrm_ring_alloc_input", 88 {
        skipped_0: [u8; 20],
        /// A [`ring_type`].
        ring_type: u8 = 20,
        skipped_21: [u8; 3],
        page_tbl_addr: U64 = 24,
        /// How far into its first page it starts.
        fbo: U32 = 32,
        /// The logarithm of it.
        page_size: u8 = 36,
        page_tbl_depth: u8 = 37,
        skipped_38: [u8; 2],
        /// In entries.
        length: U32 = 40,
        /// An NQ's MSI-X vector.
        logical_id: U16 = 44,
        /// Where a transmit ring completes.
        cmpl_ring_id: U16 = 46,
        skipped_48: [u8; 4],
        /// The receive ring that an aggregation ring serves.
        rx_ring_id: U16 = 52,
        /// The NQ of a completion ring.
        nq_ring_id: U16 = 54,
        skipped_56: [u8; 24],
        cq_handle: U64 = 80,
    }

    /// Destroys a ring.
    struct RingFreeInput = "hwrm_ring_free_input", 32 {
        skipped_0: [u8; 16],
        ring_type: u8 = 16,
        skipped_17: [u8; 1],
        ring_id: U16 = 18,
        skipped_20: [u8; 12],
    }

    /// Names a new VNIC. Rings, filters and contexts have their ids in the same place.
    struct AllocOutput = "hwrm_vnic_alloc_output", 16 {
        skipped_0: [u8; 8],
        id: U32 = 8 => "vnic_id",
        skipped_12: [u8; 4],
    }

    /// Destroys a VNIC. Filters and contexts have their ids in the same place.
    struct FreeInput = "hwrm_vnic_free_input", 24 {
        skipped_0: [u8; 16],
        id: U32 = 16 => "vnic_id",
        skipped_20: [u8; 4],
    }

    /// Says where a VNIC's frames go.
    struct VnicCfgInput = "hwrm_vnic_cfg_input", 48 {
        skipped_0: [u8; 24],
        vnic_id: U16 = 24,
        skipped_26: [u8; 8],
        /// The longest frame that it takes.
        mru: U16 = 34,
        default_rx_ring_id: U16 = 36,
        default_cmpl_ring_id: U16 = 38,
        skipped_40: [u8; 8],
    }

    /// Steers the frames for an address to a VNIC.
    struct CfaL2FilterAllocInput = "hwrm_cfa_l2_filter_alloc_input", 96 {
        skipped_0: [u8; 24],
        l2_addr: [u8; 6] = 24,
        skipped_30: [u8; 48],
        dst_id: U16 = 78,
        skipped_80: [u8; 16],
    }

    /// Says what else a VNIC receives.
    struct CfaL2SetRxMaskInput = "hwrm_cfa_l2_set_rx_mask_input", 56 {
        skipped_0: [u8; 16],
        vnic_id: U32 = 16,
        /// Bits of [`rx_mask`].
        mask: U32 = 20,
        skipped_24: [u8; 32],
    }
}

constants! {
    /// What a request asks for.
    mod command: u16 = "HWRM_" {
        VER_GET = 0x0,
        FUNC_RESET = 0x11,
        FUNC_QCAPS = 0x15,
        FUNC_QCFG = 0x16,
        FUNC_CFG = 0x17,
        FUNC_DRV_UNRGTR = 0x1a,
        FUNC_DRV_RGTR = 0x1d,
        PORT_PHY_CFG = 0x20,
        PORT_QSTATS = 0x23,
        PORT_PHY_QCFG = 0x27,
        PORT_PHY_QCAPS = 0x2a,
        QUEUE_QPORTCFG = 0x30,
        VNIC_ALLOC = 0x40,
        VNIC_FREE = 0x41,
        VNIC_CFG = 0x42,
        VNIC_RSS_CFG = 0x46,
        VNIC_PLCMODES_CFG = 0x48,
        VNIC_QCAPS = 0x4a,
        RING_ALLOC = 0x50,
        RING_FREE = 0x51,
        RING_CMPL_RING_CFG_AGGINT_PARAMS = 0x53,
        VNIC_RSS_COS_LB_CTX_ALLOC = 0x70,
        VNIC_RSS_COS_LB_CTX_FREE = 0x71,
        CFA_L2_FILTER_ALLOC = 0x90,
        CFA_L2_FILTER_FREE = 0x91,
        CFA_L2_SET_RX_MASK = 0x93,
        STAT_CTX_ALLOC = 0xb0,
        STAT_CTX_FREE = 0xb1,
        PORT_QSTATS_EXT = 0xb4,
        FW_SET_TIME = 0xc8,
        FUNC_RESOURCE_QCAPS = 0x190,
        FUNC_DBR_PACING_QCFG = 0x1a6,
    }

    /// How a request ended.
    mod error: u16 = "HWRM_ERR_CODE_" {
        SUCCESS = 0x0,
        FAIL = 0x1,
        INVALID_PARAMS = 0x2,
        RESOURCE_ALLOC_ERROR = 0x4,
        CMD_NOT_SUPPORTED = 0xffff,
    }

    /// Bits of [`VerGetOutput::dev_caps_cfg`].
    mod dev_caps: u32 = "VER_GET_RESP_DEV_CAPS_CFG_" {
        SHORT_CMD_SUPPORTED = 0x4,
        SHORT_CMD_REQUIRED = 0x8,
    }

    /// Bits of [`FuncQcapsOutput::flags`], and one of `flags_ext2`.
    mod func_caps: u32 = "FUNC_QCAPS_RESP_FLAGS_" {
        ROCE_V2_SUPPORTED = 0x10,
        VLAN_ACCELERATION_TX_DISABLED = 0x8000000,
        EXT2_DBR_PACING_EXT_SUPPORTED = 0x8,
    }

    /// Bits of [`FuncCfgInput::enables`].
    mod func_cfg: u32 = "FUNC_CFG_REQ_ENABLES_" {
        NUM_RSSCOS_CTXS = 0x4,
        NUM_CMPL_RINGS = 0x8,
        NUM_TX_RINGS = 0x10,
        NUM_RX_RINGS = 0x20,
        NUM_VNICS = 0x80,
        NUM_STAT_CTXS = 0x100,
        ASYNC_EVENT_CR = 0x4000,
        NUM_MSIX = 0x200000,
    }

    /// Bits of [`FuncCfgInput::flags`]. With this one it only asks whether there is enough.
    mod func_cfg_flag: u32 = "FUNC_CFG_REQ_FLAGS_" {
        TX_ASSETS_TEST = 0x2000,
    }

    /// The address space of the chip's own registers.
    mod pacing: u32 = "FUNC_DBR_PACING_QCFG_RESP_DBR_STAT_DB_FIFO_REG_" {
        ADDR_SPACE_GRC = 0x1,
    }

    /// Values of [`PortPhyQcfgOutput::link`], and of its duplex fields.
    mod link: u8 = "PORT_PHY_QCFG_RESP_" {
        LINK_NO_LINK = 0x0,
        LINK_LINK = 0x2,
        DUPLEX_STATE_FULL = 0x1,
    }

    /// 100 Gb/s as a speed, and as a bit in a mask of speeds.
    mod speed: u16 = "PORT_PHY_QCFG_RESP_" {
        LINK_SPEED_100GB = 0x3e8,
        SUPPORT_SPEEDS_100GB = 0x800,
    }

    /// The kinds of ring.
    mod ring_type: u8 = "RING_ALLOC_REQ_RING_TYPE_" {
        L2_CMPL = 0x0,
        TX = 0x1,
        RX = 0x2,
        RX_AGG = 0x4,
        NQ = 0x5,
    }

    /// Bits of [`CfaL2SetRxMaskInput::mask`].
    mod rx_mask: u32 = "CFA_L2_SET_RX_MASK_REQ_MASK_" {
        MCAST = 0x2,
        ALL_MCAST = 0x4,
        BCAST = 0x8,
        PROMISCUOUS = 0x10,
    }
}
