//! The pages of capabilities that `QUERY_HCA_CAP` returns.

super::structs! {
    /// The general page.
    mod cmd_hca_cap = "mlx5_ifc_cmd_hca_cap_bits", 256 {
        LOG_MAX_SRQ_SZ @ 0x80: 8,
        LOG_MAX_QP_SZ @ 0x88: 8,
        LOG_MAX_QP @ 0x9b: 5,
        LOG_MAX_SRQ @ 0xab: 5,
        LOG_MAX_CQ_SZ @ 0xc8: 8,
        RELAXED_ORDERING_WRITE_UMR @ 0xd0: 1,
        LOG_MAX_CQ @ 0xdb: 5,
        LOG_MAX_EQ_SZ @ 0xe0: 8,
        RELAXED_ORDERING_WRITE @ 0xe8: 1,
        LOG_MAX_MKEY @ 0xea: 6,
        LOG_MAX_EQ @ 0xfc: 4,
        LOG_MAX_MRW_SZ @ 0x109: 7,
        UMR_EXTENDED_TRANSLATION_OFFSET @ 0x118: 1,
        LOG_MAX_KLM_LIST_SIZE @ 0x11a: 6,
        LOG_MAX_RA_REQ_QP @ 0x14a: 6,
        LOG_MAX_RA_RES_QP @ 0x15a: 6,
        VPORT_COUNTERS @ 0x181: 1,
        MAX_QP_CNT @ 0x186: 10,
        PKEY_TABLE_SIZE @ 0x190: 16,
        IB_VIRT @ 0x1a2: 1,
        NIC_FLOW_TABLE @ 0x1a6: 1,
        LOCAL_CA_ACK_DELAY @ 0x1ab: 5,
        PORT_TYPE @ 0x1b6: 2,
        NUM_PORTS @ 0x1b8: 8,
        LOG_MAX_MSG @ 0x1c3: 5,
        MAX_TC @ 0x1cc: 4,
        STAT_RATE_SUPPORT @ 0x1e0: 16,
        CQE_VERSION @ 0x1fc: 4,
        ETH_NET_OFFLOADS @ 0x21c: 1,
        ROCE @ 0x21d: 1,
        ATOMIC @ 0x21e: 1,
        CQ_OI @ 0x220: 1,
        CQ_RESIZE @ 0x221: 1,
        CQ_MODERATION @ 0x222: 1,
        PG @ 0x227: 1,
        XRC @ 0x23c: 1,
        UD @ 0x23d: 1,
        RC @ 0x23f: 1,
        UAR_SZ @ 0x24a: 6,
        LOG_PG_SZ @ 0x258: 8,
        BF @ 0x260: 1,
        LOG_BF_REG_SIZE @ 0x26b: 5,
        MAX_WQE_SZ_SQ @ 0x290: 16,
        MAX_WQE_SZ_RQ @ 0x2b0: 16,
        LOG_MAX_TRANSPORT_DOMAIN @ 0x323: 5,
        LOG_MAX_PD @ 0x32b: 5,
        LOG_MAX_XRCD @ 0x33b: 5,
        LOG_MAX_RQ @ 0x363: 5,
        LOG_MAX_SQ @ 0x36b: 5,
        LOG_MAX_TIR @ 0x373: 5,
        LOG_MAX_TIS @ 0x37b: 5,
        LOG_MAX_RMP @ 0x383: 5,
        LOG_MAX_RQT @ 0x38b: 5,
        LOG_MAX_RQT_SIZE @ 0x393: 5,
        LOG_MAX_WQ_SZ @ 0x3db: 5,
        LOG_MAX_VLAN_LIST @ 0x3eb: 5,
        LOG_MAX_CURRENT_MC_LIST @ 0x3f3: 5,
        LOG_MAX_CURRENT_UC_LIST @ 0x3fb: 5,
        MAX_NUM_EQS @ 0x470: 16,
        LOG_UAR_PAGE_SZ @ 0x490: 16,
        DEVICE_FREQUENCY_MHZ @ 0x4c0: 32,
        DEVICE_FREQUENCY_KHZ @ 0x4e0: 32,
    }

    /// Ethernet's offloads.
    mod offload_caps = "mlx5_ifc_per_protocol_networking_offload_caps_bits", 256 {
        CSUM_CAP @ 0x0: 1,
        VLAN_CAP @ 0x1: 1,
        SELF_LB_EN_MODIFIABLE @ 0x8: 1,
        MAX_LSO_CAP @ 0xb: 5,
        WQE_INLINE_MODE @ 0x12: 2,
        RSS_IND_TBL_CAP @ 0x14: 4,
        CQE_CHECKSUM_FULL @ 0x23: 1,
    }

    /// Atomics.
    mod atomic_caps = "mlx5_ifc_atomic_caps_bits", 256 {
        ATOMIC_REQ_8B_ENDIANNESS_MODE @ 0x40: 2,
        SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1 @ 0x46: 1,
        ATOMIC_OPERATIONS @ 0x90: 16,
        ATOMIC_SIZE_QP @ 0xb0: 16,
    }

    /// RoCE.
    mod roce_cap = "mlx5_ifc_roce_cap_bits", 256 {
        SW_R_ROCE_SRC_UDP_PORT @ 0x4: 1,
        L3_TYPE @ 0x8c: 4,
        ROCE_VERSION @ 0x98: 8,
        R_ROCE_DEST_UDP_PORT @ 0xb0: 16,
        R_ROCE_MAX_SRC_UDP_PORT @ 0xc0: 16,
        R_ROCE_MIN_SRC_UDP_PORT @ 0xd0: 16,
        ROCE_ADDRESS_TABLE_SIZE @ 0xf0: 16,
    }

    /// Flow tables, by their type.
    mod flow_table_nic_cap = "mlx5_ifc_flow_table_nic_cap_bits", 4096 {
        FLOW_TABLE_PROPERTIES_NIC_RECEIVE @ 0x200: 512,
    }

    /// One type of flow table.
    mod flow_table_prop_layout = "mlx5_ifc_flow_table_prop_layout_bits", 64 {
        FT_SUPPORT @ 0x0: 1,
        FLOW_MODIFY_EN @ 0x3: 1,
        MODIFY_ROOT @ 0x4: 1,
        IDENTIFIED_MISS_TABLE_MODE @ 0x5: 1,
        FLOW_TABLE_MODIFY @ 0x6: 1,
        LOG_MAX_FT_SIZE @ 0x22: 6,
        MAX_FT_LEVEL @ 0x38: 8,
        LOG_MAX_FT_NUM @ 0x78: 8,
        LOG_MAX_DESTINATION @ 0x98: 8,
        LOG_MAX_FLOW @ 0xb8: 8,
    }
}
