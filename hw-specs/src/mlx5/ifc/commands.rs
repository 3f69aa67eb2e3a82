//! The input and output of commands.

super::structs! {
    /// How every input starts.
    mod mbox_in = "mlx5_ifc_mbox_in_bits", 16 {
        OPCODE @ 0x0: 16,
        OP_MOD @ 0x30: 16,
        /// Where most commands name their object.
        NUMBER @ 0x48: 24,
    }

    /// How every output starts.
    mod mbox_out = "mlx5_ifc_mbox_out_bits", 16 {
        STATUS @ 0x0: 8,
        /// Where a new object's number is.
        NUMBER @ 0x48: 24,
    }

    /// Which versions of the command interface there are.
    mod query_issi_out = "mlx5_ifc_query_issi_out_bits", 112 {
        CURRENT_ISSI @ 0x50: 16,
        SUPPORTED_ISSI_DW0 @ 0x360: 32,
    }

    /// Chooses one.
    mod set_issi_in = "mlx5_ifc_set_issi_in_bits", 16 {
        CURRENT_ISSI @ 0x50: 16,
    }

    /// How many pages of the host's the firmware wants.
    mod query_pages_out = "mlx5_ifc_query_pages_out_bits", 16 {
        NUM_PAGES @ 0x60: 32,
    }

    /// Gives it pages, or asks for them back.
    mod manage_pages_in = "mlx5_ifc_manage_pages_in_bits", 16 {
        INPUT_NUM_ENTRIES @ 0x60: 32,
        PAS @ 0x80: 0,
    }

    /// The pages that it gives back.
    mod manage_pages_out = "mlx5_ifc_manage_pages_out_bits", 16 {
        OUTPUT_NUM_ENTRIES @ 0x40: 32,
        PAS @ 0x80: 0,
    }

    /// A page of capabilities. `set_hca_cap_in` is laid out alike.
    mod query_hca_cap_out = "mlx5_ifc_query_hca_cap_out_bits", 4112 {
        CAPABILITY @ 0x80: 32768,
    }

    /// Who made the card.
    mod query_adapter_out = "mlx5_ifc_query_adapter_out_bits", 272 {
        QUERY_ADAPTER_STRUCT @ 0x80: 2048,
    }

    /// The body of that.
    mod query_adapter_param_block = "mlx5_ifc_query_adapter_param_block_bits", 256 {
        IEEE_VENDOR_ID @ 0xc8: 24,
        VSD_CONTD_PSID @ 0x780: 128,
    }

    /// Keys with a meaning of their own.
    mod query_special_contexts_out = "mlx5_ifc_query_special_contexts_out_bits", 32 {
        TERMINATE_SCATTER_LIST_MKEY @ 0xa0: 32,
    }

    /// Reads or writes a register. The output has its data in the same place.
    mod access_register_in = "mlx5_ifc_access_register_in_bits", 16 {
        REGISTER_ID @ 0x50: 16,
        REGISTER_DATA @ 0x80: 0,
    }

    /// Creates an event queue.
    mod create_eq_in = "mlx5_ifc_create_eq_in_bits", 272 {
        EQ_CONTEXT_ENTRY @ 0x80: 512,
        EVENT_BITMASK @ 0x2c0: 256,
        PAS @ 0x880: 0,
    }

    /// Creates a completion queue. `modify_cq_in` is laid out alike.
    mod create_cq_in = "mlx5_ifc_create_cq_in_bits", 272 {
        CQ_CONTEXT @ 0x80: 512,
        PAS @ 0x880: 0,
    }

    /// Creates a key.
    mod create_mkey_in = "mlx5_ifc_create_mkey_in_bits", 272 {
        MEMORY_KEY_MKEY_ENTRY @ 0x80: 512,
        TRANSLATIONS_OCTWORD_ACTUAL_SIZE @ 0x300: 32,
        KLM_PAS_MTT @ 0x880: 0,
    }

    /// Creates a queue pair. Each transition and `query_qp_out` are laid out alike.
    mod create_qp_in = "mlx5_ifc_create_qp_in_bits", 272 {
        OPT_PARAM_MASK @ 0x80: 32,
        QPC @ 0xc0: 1856,
        PAS @ 0x880: 0,
    }

    /// Changes an SQ. So are RQs, RMPs, RQTs and TIRs created, changed and shown.
    mod modify_sq_in = "mlx5_ifc_modify_sq_in_bits", 272 {
        SQ_STATE @ 0x40: 4,
        MODIFY_BITMASK @ 0x80: 64,
        CTX @ 0x100: 1920,
    }

    /// Creates a TIS.
    mod create_tis_in = "mlx5_ifc_create_tis_in_bits", 192 {
        CTX @ 0x100: 1280,
    }

    /// Creates a flow table. `modify_flow_table_in` is laid out alike.
    mod create_flow_table_in = "mlx5_ifc_create_flow_table_in_bits", 64 {
        TABLE_TYPE @ 0x80: 8,
        FLOW_TABLE_CONTEXT @ 0xc0: 320,
    }

    /// Sets rows of a flow table aside for entries with one mask.
    mod create_flow_group_in = "mlx5_ifc_create_flow_group_in_bits", 1024 {
        START_FLOW_INDEX @ 0xe0: 32,
        END_FLOW_INDEX @ 0x120: 32,
        MATCH_CRITERIA_ENABLE @ 0x1f8: 8,
        MATCH_CRITERIA @ 0x200: 4096,
    }

    /// Frees them. Every command on a table names it in this place.
    mod destroy_flow_group_in = "mlx5_ifc_destroy_flow_group_in_bits", 64 {
        TABLE_ID @ 0xa8: 24,
        GROUP_ID @ 0xc0: 32,
    }

    /// Fills a row. `delete_fte_in` has the index in the same place.
    mod set_fte_in = "mlx5_ifc_set_fte_in_bits", 832 {
        FLOW_INDEX @ 0x100: 32,
        FLOW_CONTEXT @ 0x200: 6144,
    }

    /// Reads a set of counters.
    mod query_q_counter_in = "mlx5_ifc_query_q_counter_in_bits", 32 {
        COUNTER_SET_ID @ 0xf8: 8,
    }

    /// Whether the link is up.
    mod query_vport_state_out = "mlx5_ifc_query_vport_state_out_bits", 16 {
        ADMIN_STATE @ 0x78: 4,
        STATE @ 0x7c: 4,
    }

    /// The Ethernet port.
    mod query_nic_vport_context_out = "mlx5_ifc_query_nic_vport_context_out_bits", 272 {
        NIC_VPORT_CONTEXT @ 0x80: 2048,
    }

    /// Changes it.
    mod modify_nic_vport_context_in = "mlx5_ifc_modify_nic_vport_context_in_bits", 512 {
        FIELD_SELECT @ 0x60: 32,
        NIC_VPORT_CONTEXT @ 0x800: 2048,
    }

    /// What that changes.
    mod modify_nic_vport_field_select = "mlx5_ifc_modify_nic_vport_field_select_bits", 4 {
        MTU @ 0x19: 1,
        ROCE_EN @ 0x1e: 1,
    }

    /// Fills or clears an entry of the GID table.
    mod set_roce_address_in = "mlx5_ifc_set_roce_address_in_bits", 48 {
        ROCE_ADDRESS_INDEX @ 0x40: 16,
        ROCE_ADDRESS @ 0x80: 256,
    }

    /// The InfiniBand port. `modify_hca_vport_context_in` is laid out alike.
    mod query_hca_vport_context_out = "mlx5_ifc_query_hca_vport_context_out_bits", 528 {
        HCA_VPORT_CONTEXT @ 0x80: 4096,
    }

    /// Asks for a GID. A P_Key's index is in the same place.
    mod query_hca_vport_gid_in = "mlx5_ifc_query_hca_vport_gid_in_bits", 16 {
        GID_INDEX @ 0x70: 16,
    }

    /// The GID.
    mod query_hca_vport_gid_out = "mlx5_ifc_query_hca_vport_gid_out_bits", 16 {
        GIDS_NUM @ 0x60: 16,
        GID @ 0x80: 0,
    }

    /// The P_Key, in the low half of a word.
    mod query_hca_vport_pkey_out = "mlx5_ifc_query_hca_vport_pkey_out_bits", 16 {
        PKEY @ 0x80: 0,
    }
}
