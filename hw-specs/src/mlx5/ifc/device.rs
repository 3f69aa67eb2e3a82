//! The structs of `linux/mlx5/device.h` and `qp.h` that only the kernel's driver uses.

super::structs! {
    /// The registers at the start of BAR 0.
    mod init_seg = "mlx5_init_seg", 0x1014 {
        FW_REV_MINOR @ 0x0: 16,
        FW_REV_MAJOR @ 0x10: 16,
        CMDIF_REV @ 0x20: 16,
        FW_REV_SUBMINOR @ 0x30: 16,
        /// The command queue's page. Its low bits read as the next two fields.
        CMDQ_ADDR @ 0x80: 52,
        LOG_CMDQ_SIZE @ 0xb8: 4,
        LOG_CMDQ_STRIDE @ 0xbc: 4,
        /// Takes a bit for each slot of the command queue that is ready.
        CMD_DBELL @ 0xc0: 32,
        INTERNAL_TIMER @ 0x8000: 64,
        /// Stands still only if the firmware has hung.
        HEALTH_COUNTER @ 0x8088: 24,
    }

    /// A slot of the command queue. All but the start of input and output is in chains of blocks.
    mod cmd_layout = "mlx5_cmd_layout", 64 {
        TYPE @ 0x0: 8,
        INLEN @ 0x20: 32,
        IN_PTR @ 0x40: 64,
        IN @ 0x80: 128,
        OUT @ 0x100: 128,
        OUT_PTR @ 0x180: 64,
        OUTLEN @ 0x1c0: 32,
        TOKEN @ 0x1e0: 8,
        STATUS @ 0x1f8: 7,
        /// Set while the slot is the firmware's.
        OWN @ 0x1ff: 1,
    }

    /// A block of a command's input or output.
    mod cmd_prot_block = "mlx5_cmd_prot_block", 576 {
        DATA @ 0x0: 4096,
        NEXT @ 0x1180: 64,
        BLOCK_NUM @ 0x11c0: 32,
        TOKEN @ 0x11e8: 8,
    }

    /// An entry of an event queue. Which fields it has depends on its type.
    mod eqe = "mlx5_eqe", 64 {
        TYPE @ 0x8: 8,
        SUB_TYPE @ 0x18: 8,
        CMD_VECTOR @ 0x100: 32,
        CQ_ERR_CQN @ 0x100: 32,
        PORT @ 0x140: 4,
        CQ_ERR_SYNDROME @ 0x158: 8,
        /// Both `comp.cqn` and `qp_srq.qp_srq_n`.
        QUEUE @ 0x1c0: 32,
        OWNER @ 0x1ff: 1,
    }

    /// Follows the control segment of a UMR entry, which changes a key. An [`mkc`](super::mkc)
    /// follows it, and then a page list or a data segment that leads to one.
    mod umr_ctrl_seg = "mlx5_wqe_umr_ctrl_seg", 48 {
        INLINE @ 0x0: 1,
        /// `MLX5_UMR_CHECK_FREE`.
        FAIL_IF_FREE @ 0x1: 1,
        /// `MLX5_UMR_CHECK_NOT_FREE`.
        FAIL_UNLESS_FREE @ 0x2: 1,
        TRANSLATION_OFFSET_EN @ 0x3: 1,
        XLT_OCTOWORDS @ 0x20: 16,
        XLT_OFFSET @ 0x30: 16,
        MKEY_MASK @ 0x40: 64,
        XLT_OFFSET_47_16 @ 0x80: 32,
    }

    /// Follows the control segment of an entry that sends Ethernet frames.
    mod eth_seg = "mlx5_wqe_eth_seg", 16 {
        L4_CSUM @ 0x20: 1,
        L3_CSUM @ 0x21: 1,
        MSS @ 0x30: 16,
        INLINE_HDR_SZ @ 0x60: 16,
        /// The frame's first bytes, which run on into further segments.
        INLINE_HDR_START @ 0x70: 16,
    }
}
