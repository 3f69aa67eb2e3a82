//! What the firmware keeps of each object, and of its port.

super::structs! {
    /// An event queue.
    mod eqc = "mlx5_ifc_eqc_bits", 64 {
        PAGE_OFFSET @ 0x54: 6,
        LOG_EQ_SIZE @ 0x63: 5,
        UAR_PAGE @ 0x68: 24,
        INTR @ 0xb4: 12,
        LOG_PAGE_SIZE @ 0xc3: 5,
    }

    /// A completion queue.
    mod cqc = "mlx5_ifc_cqc_bits", 64 {
        CQE_SZ @ 0x8: 3,
        OI @ 0xe: 1,
        CQE_COMP_EN @ 0x11: 1,
        PAGE_OFFSET @ 0x54: 6,
        LOG_CQ_SIZE @ 0x63: 5,
        UAR_PAGE @ 0x68: 24,
        C_EQN_OR_APU_ELEMENT @ 0xa0: 32,
        LOG_PAGE_SIZE @ 0xc3: 5,
        DBR_ADDR @ 0x1c0: 64,
    }

    /// A queue pair.
    mod qpc = "mlx5_ifc_qpc_bits", 232 {
        STATE @ 0x0: 4,
        ST @ 0x8: 8,
        PM_STATE @ 0x13: 2,
        WQ_SIGNATURE @ 0x20: 1,
        PD @ 0x28: 24,
        MTU @ 0x40: 3,
        LOG_MSG_MAX @ 0x43: 5,
        LOG_RQ_SIZE @ 0x49: 4,
        LOG_RQ_STRIDE @ 0x4d: 3,
        NO_SQ @ 0x50: 1,
        LOG_SQ_SIZE @ 0x51: 4,
        UAR_PAGE @ 0x68: 24,
        USER_INDEX @ 0x88: 24,
        LOG_PAGE_SIZE @ 0xa3: 5,
        REMOTE_QPN @ 0xa8: 24,
        PRIMARY_ADDRESS_PATH @ 0xc0: 352,
        LOG_SRA_MAX @ 0x388: 3,
        RETRY_COUNT @ 0x38d: 3,
        RNR_RETRY @ 0x390: 3,
        FRE @ 0x394: 1,
        NEXT_SEND_PSN @ 0x3c8: 24,
        CQN_SND @ 0x3e8: 24,
        LOG_RRA_MAX @ 0x488: 3,
        RRE @ 0x490: 1,
        RWE @ 0x491: 1,
        RAE @ 0x492: 1,
        PAGE_OFFSET @ 0x494: 6,
        MIN_RNR_NAK @ 0x4a3: 5,
        NEXT_RCV_PSN @ 0x4a8: 24,
        CQN_RCV @ 0x4e8: 24,
        DBR_ADDR @ 0x500: 64,
        Q_KEY @ 0x540: 32,
        RQ_TYPE @ 0x565: 3,
        SRQN_RMPN_XRQN @ 0x568: 24,
    }

    /// A queue pair's path.
    mod ads = "mlx5_ifc_ads_bits", 44 {
        PKEY_INDEX @ 0x10: 16,
        GRH @ 0x28: 1,
        RLID @ 0x30: 16,
        ACK_TIMEOUT @ 0x40: 5,
        SRC_ADDR_INDEX @ 0x48: 8,
        TCLASS @ 0x64: 8,
        RGID_RIP @ 0x80: 128,
        DSCP @ 0x10a: 6,
        UDP_SPORT @ 0x110: 16,
        ETH_PRIO @ 0x121: 3,
        VHCA_PORT_NUM @ 0x128: 8,
        RMAC_47_32 @ 0x130: 16,
    }

    /// A memory key.
    mod mkc = "mlx5_ifc_mkc_bits", 64 {
        FREE @ 0x1: 1,
        ACCESS_MODE_4_2 @ 0x3: 3,
        RELAXED_ORDERING_WRITE @ 0xd: 1,
        A @ 0x11: 1,
        RW @ 0x12: 1,
        RR @ 0x13: 1,
        LW @ 0x14: 1,
        ACCESS_MODE_1_0 @ 0x16: 2,
        MKEY_7_0 @ 0x38: 8,
        LENGTH64 @ 0x60: 1,
        BSF_EN @ 0x61: 1,
        EN_RINVAL @ 0x67: 1,
        PD @ 0x68: 24,
        START_ADDR @ 0x80: 64,
        LEN @ 0xc0: 64,
        TRANSLATIONS_OCTWORD_SIZE @ 0x1a0: 32,
        LOG_PAGE_SIZE @ 0x1da: 6,
    }

    /// The ring of an SQ, an RQ or an RMP.
    mod wq = "mlx5_ifc_wq_bits", 192 {
        WQ_TYPE @ 0x0: 4,
        WQ_SIGNATURE @ 0x4: 1,
        PAGE_OFFSET @ 0x2b: 5,
        LWM @ 0x30: 16,
        PD @ 0x48: 24,
        UAR_PAGE @ 0x68: 24,
        DBR_ADDR @ 0x80: 64,
        LOG_WQ_STRIDE @ 0x10c: 4,
        LOG_WQ_PG_SZ @ 0x113: 5,
        LOG_WQ_SZ @ 0x11b: 5,
        PAS @ 0x600: 0,
    }

    /// A receive memory pool, which verbs calls a shared receive queue.
    mod rmpc = "mlx5_ifc_rmpc_bits", 240 {
        STATE @ 0x8: 4,
        WQ @ 0x180: 1536,
    }

    /// An Ethernet send queue.
    mod sqc = "mlx5_ifc_sqc_bits", 240 {
        STATE @ 0x8: 4,
        CQN @ 0x48: 24,
        TIS_LST_SZ @ 0x100: 16,
        TIS_NUM_0 @ 0x168: 24,
        WQ @ 0x180: 1536,
    }

    /// An Ethernet receive queue.
    mod rqc = "mlx5_ifc_rqc_bits", 240 {
        VSD @ 0x3: 1,
        MEM_RQ_TYPE @ 0x4: 4,
        STATE @ 0x8: 4,
        CQN @ 0x48: 24,
        WQ @ 0x180: 1536,
    }

    /// A table of RQs, over which frames are spread.
    mod rqtc = "mlx5_ifc_rqtc_bits", 240 {
        RQT_MAX_SIZE @ 0xb0: 16,
        RQT_ACTUAL_SIZE @ 0xd0: 16,
        RQ_NUM @ 0x780: 0,
    }

    /// A transport interface for receiving, which leads to an RQ or a table of them.
    mod tirc = "mlx5_ifc_tirc_bits", 240 {
        DISP_TYPE @ 0x20: 4,
        INLINE_RQN @ 0xe8: 24,
        INDIRECT_TABLE @ 0x108: 24,
        TRANSPORT_DOMAIN @ 0x128: 24,
    }

    /// A transport interface for sending.
    mod tisc = "mlx5_ifc_tisc_bits", 160 {
        TRANSPORT_DOMAIN @ 0x128: 24,
    }

    /// A flow table.
    mod flow_table_context = "mlx5_ifc_flow_table_context_bits", 40 {
        TABLE_MISS_ACTION @ 0x4: 4,
        LEVEL @ 0x8: 8,
        LOG_SIZE @ 0x18: 8,
        TABLE_MISS_ID @ 0x28: 24,
    }

    /// An entry of a flow table.
    mod flow_context = "mlx5_ifc_flow_context_bits", 768 {
        GROUP_ID @ 0x20: 32,
        ACTION @ 0x70: 16,
        DESTINATION_LIST_SIZE @ 0x88: 24,
        MATCH_VALUE @ 0x200: 4096,
        DESTINATION @ 0x1800: 0,
    }

    /// Where such an entry sends a frame.
    mod dest_format = "mlx5_ifc_dest_format_struct_bits", 8 {
        DESTINATION_TYPE @ 0x0: 8,
        DESTINATION_ID @ 0x8: 24,
    }

    /// The headers of a frame, as flow tables match them.
    mod lyr_2_4 = "mlx5_ifc_fte_match_set_lyr_2_4_bits", 64 {
        SMAC_47_16 @ 0x0: 32,
        ETHERTYPE @ 0x30: 16,
        DMAC_47_16 @ 0x40: 32,
        FIRST_VID @ 0x74: 12,
        IP_PROTOCOL @ 0x80: 8,
        CVLAN_TAG @ 0x90: 1,
    }

    /// An Ethernet port, as one function sees it.
    mod nic_vport_context = "mlx5_ifc_nic_vport_context_bits", 256 {
        ROCE_EN @ 0x1f: 1,
        MTU @ 0x130: 16,
        SYSTEM_IMAGE_GUID @ 0x140: 64,
        PORT_GUID @ 0x180: 64,
        NODE_GUID @ 0x1c0: 64,
        PERMANENT_ADDRESS @ 0x7a0: 64,
    }

    /// An InfiniBand port, likewise.
    mod hca_vport_context = "mlx5_ifc_hca_vport_context_bits", 512 {
        GRH_REQUIRED @ 0x103: 1,
        PORT_PHYSICAL_STATE @ 0x110: 4,
        PORT_STATE @ 0x118: 4,
        VPORT_STATE @ 0x11c: 4,
        SYSTEM_IMAGE_GUID @ 0x140: 64,
        PORT_GUID @ 0x180: 64,
        NODE_GUID @ 0x1c0: 64,
        CAP_MASK1 @ 0x200: 32,
        /// The bits of that which can be changed, or are to be.
        CAP_MASK1_FIELD_SELECT @ 0x220: 32,
        LID @ 0x300: 16,
        SUBNET_TIMEOUT @ 0x31b: 5,
        SM_LID @ 0x320: 16,
    }

    /// An entry of the GID table.
    mod roce_addr_layout = "mlx5_ifc_roce_addr_layout_bits", 32 {
        SOURCE_L3_ADDRESS @ 0x0: 128,
        VLAN_VALID @ 0x83: 1,
        VLAN_ID @ 0x84: 12,
        SOURCE_MAC_47_32 @ 0x90: 16,
        ROCE_VERSION @ 0xd8: 8,
    }

    /// The port's speed.
    mod ptys_reg = "mlx5_ifc_ptys_reg_bits", 64 {
        ETH_PROTO_CAPABILITY @ 0x60: 32,
        ETH_PROTO_ADMIN @ 0xc0: 32,
        ETH_PROTO_OPER @ 0x120: 32,
        IB_LINK_WIDTH_OPER @ 0x140: 16,
        IB_PROTO_OPER @ 0x150: 16,
    }

    /// Its MTU.
    mod pmtu_reg = "mlx5_ifc_pmtu_reg_bits", 16 {
        MAX_MTU @ 0x20: 16,
        ADMIN_MTU @ 0x40: 16,
        OPER_MTU @ 0x60: 16,
    }

    /// Its state.
    mod paos_reg = "mlx5_ifc_paos_reg_bits", 16 {
        ADMIN_STATUS @ 0x14: 4,
        OPER_STATUS @ 0x1c: 4,
    }

    /// Its virtual lanes.
    mod pvlc_reg = "mlx5_ifc_pvlc_reg_bits", 16 {
        VL_HW_CAP @ 0x3c: 4,
    }
}
