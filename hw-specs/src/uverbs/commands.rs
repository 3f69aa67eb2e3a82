//! Requests and responses of the write-style commands, from `rdma/ib_user_verbs.h`.
//!
//! Through `INVOKE_WRITE` the kernel ignores each request's `response` pointer. Driver data travel
//! in attributes of their own, and are no part of these structs.

use zerocopy::big_endian::U64;

use crate::layout::layouts;

layouts! {
    /// The request of `GET_CONTEXT`.
    struct GetContext = "ib_uverbs_get_context", 8 {
        response: u64,
    }

    /// The response to `GET_CONTEXT`.
    struct GetContextResp = "ib_uverbs_get_context_resp", 8 {
        async_fd: u32,
        num_comp_vectors: u32,
    }

    /// The request of `QUERY_DEVICE`.
    struct QueryDevice = "ib_uverbs_query_device", 8 {
        response: u64,
    }

    /// The response to `QUERY_DEVICE`.
    struct QueryDeviceResp = "ib_uverbs_query_device_resp", 176 {
        fw_ver: u64,
        node_guid: U64,
        sys_image_guid: U64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32 = 40,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32 = 108,
        max_ee: u32,
        max_rdd: u32,
        max_mw: u32,
        max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fmr: u32,
        max_map_per_fmr: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16 = 168,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        reserved: [u8; 4],
    }

    /// The request of `QUERY_PORT`.
    struct QueryPort = "ib_uverbs_query_port", 16 {
        response: u64,
        port_num: u8,
        reserved: [u8; 7],
    }

    /// The response to `QUERY_PORT`.
    struct QueryPortResp = "ib_uverbs_query_port_resp", 40 {
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        gid_tbl_len: u32,
        pkey_tbl_len: u16,
        lid: u16 = 22,
        sm_lid: u16,
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8 = 37,
        flags: u8,
        reserved: u8,
    }

    /// The request of `ALLOC_PD`.
    struct AllocPd = "ib_uverbs_alloc_pd", 8 {
        response: u64,
    }

    /// The response to `ALLOC_PD`.
    struct AllocPdResp = "ib_uverbs_alloc_pd_resp", 4 {
        pd_handle: u32,
    }

    /// The request of `DEALLOC_PD`.
    struct DeallocPd = "ib_uverbs_dealloc_pd", 4 {
        pd_handle: u32,
    }

    /// The request of `REG_MR`.
    struct RegMr = "ib_uverbs_reg_mr", 40 {
        response: u64,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32 = 32,
        access_flags: u32,
    }

    /// The response to `REG_MR`.
    struct RegMrResp = "ib_uverbs_reg_mr_resp", 12 {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
    }

    /// The request of `DEREG_MR`.
    struct DeregMr = "ib_uverbs_dereg_mr", 4 {
        mr_handle: u32,
    }

    /// The request of `CREATE_COMP_CHANNEL`.
    struct CreateCompChannel = "ib_uverbs_create_comp_channel", 8 {
        response: u64,
    }

    /// The response to `CREATE_COMP_CHANNEL`.
    struct CreateCompChannelResp = "ib_uverbs_create_comp_channel_resp", 4 {
        fd: u32,
    }

    /// The request of `CREATE_CQ`.
    struct CreateCq = "ib_uverbs_create_cq", 32 {
        response: u64,
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32 = 24,
        reserved: u32,
    }

    /// The response to `CREATE_CQ`.
    struct CreateCqResp = "ib_uverbs_create_cq_resp", 8 {
        cq_handle: u32,
        cqe: u32,
    }

    /// The request of `RESIZE_CQ`.
    struct ResizeCq = "ib_uverbs_resize_cq", 16 {
        response: u64,
        cq_handle: u32,
        cqe: u32,
    }

    /// The response to `RESIZE_CQ`.
    struct ResizeCqResp = "ib_uverbs_resize_cq_resp", 8 {
        cqe: u32,
        reserved: u32,
    }

    /// The request of `POLL_CQ`.
    struct PollCq = "ib_uverbs_poll_cq", 16 {
        response: u64,
        cq_handle: u32,
        ne: u32,
    }

    /// The response to `POLL_CQ`. The completions follow.
    struct PollCqResp = "ib_uverbs_poll_cq_resp", 8 {
        count: u32,
        reserved: u32,
    }

    /// The request of `DESTROY_CQ`.
    struct DestroyCq = "ib_uverbs_destroy_cq", 16 {
        response: u64,
        cq_handle: u32,
        reserved: u32,
    }

    /// The response to `DESTROY_CQ`.
    struct DestroyCqResp = "ib_uverbs_destroy_cq_resp", 8 {
        comp_events_reported: u32,
        async_events_reported: u32,
    }

    /// The request of `REQ_NOTIFY_CQ`.
    struct ReqNotifyCq = "ib_uverbs_req_notify_cq", 8 {
        cq_handle: u32,
        solicited_only: u32,
    }

    /// The request of `CREATE_QP`.
    struct CreateQp = "ib_uverbs_create_qp", 56 {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8 = 52,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
    }

    /// The response to `CREATE_QP`.
    struct CreateQpResp = "ib_uverbs_create_qp_resp", 32 {
        qp_handle: u32,
        qpn: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        reserved: u32,
    }

    /// An address vector.
    struct QpDest = "ib_uverbs_qp_dest", 32 {
        dgid: [u8; 16],
        flow_label: u32,
        dlid: u16,
        reserved: u16,
        sgid_index: u8 = 24,
        hop_limit: u8,
        traffic_class: u8,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    /// The request of `MODIFY_QP`.
    struct ModifyQp = "ib_uverbs_modify_qp", 112 {
        dest: QpDest,
        alt_dest: QpDest,
        qp_handle: u32 = 64,
        attr_mask: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8 = 96,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        en_sqd_async_notify: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8 = 104,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 2],
    }

    /// The request of `QUERY_QP`.
    struct QueryQp = "ib_uverbs_query_qp", 16 {
        response: u64,
        qp_handle: u32,
        attr_mask: u32,
    }

    /// The response to `QUERY_QP`.
    struct QueryQpResp = "ib_uverbs_query_qp_resp", 128 {
        dest: QpDest,
        alt_dest: QpDest,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8 = 108,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        sq_sig_all: u8 = 122,
        reserved: [u8; 5],
    }

    /// The request of `DESTROY_QP`.
    struct DestroyQp = "ib_uverbs_destroy_qp", 16 {
        response: u64,
        qp_handle: u32,
        reserved: u32,
    }

    /// The response to `DESTROY_QP`.
    struct DestroyQpResp = "ib_uverbs_destroy_qp_resp", 4 {
        events_reported: u32,
    }

    /// The request of `CREATE_AH`.
    struct CreateAh = "ib_uverbs_create_ah", 56 {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        reserved: u32,
        dgid: [u8; 16] = 24 => "attr.grh.dgid",
        flow_label: u32 => "attr.grh.flow_label",
        sgid_index: u8 => "attr.grh.sgid_index",
        hop_limit: u8 => "attr.grh.hop_limit",
        traffic_class: u8 => "attr.grh.traffic_class",
        reserved1: u8 => "attr.grh.reserved",
        dlid: u16 = 48 => "attr.dlid",
        sl: u8 => "attr.sl",
        src_path_bits: u8 => "attr.src_path_bits",
        static_rate: u8 => "attr.static_rate",
        is_global: u8 => "attr.is_global",
        port_num: u8 => "attr.port_num",
        reserved2: u8 => "attr.reserved",
    }

    /// The response to `CREATE_AH`.
    struct CreateAhResp = "ib_uverbs_create_ah_resp", 4 {
        ah_handle: u32,
    }

    /// The request of `DESTROY_AH`.
    struct DestroyAh = "ib_uverbs_destroy_ah", 4 {
        ah_handle: u32,
    }

    /// The request of `CREATE_SRQ`.
    struct CreateSrq = "ib_uverbs_create_srq", 32 {
        response: u64,
        user_handle: u64,
        pd_handle: u32 = 16,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    /// The response to `CREATE_SRQ`.
    struct CreateSrqResp = "ib_uverbs_create_srq_resp", 16 {
        srq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srqn: u32,
    }

    /// The request of `MODIFY_SRQ`.
    struct ModifySrq = "ib_uverbs_modify_srq", 16 {
        srq_handle: u32,
        attr_mask: u32,
        max_wr: u32,
        srq_limit: u32,
    }

    /// The request of `QUERY_SRQ`.
    struct QuerySrq = "ib_uverbs_query_srq", 16 {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The response to `QUERY_SRQ`.
    struct QuerySrqResp = "ib_uverbs_query_srq_resp", 16 {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        reserved: u32,
    }

    /// The request of `DESTROY_SRQ`.
    struct DestroySrq = "ib_uverbs_destroy_srq", 16 {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The response to `DESTROY_SRQ`.
    struct DestroySrqResp = "ib_uverbs_destroy_srq_resp", 4 {
        events_reported: u32,
    }

    /// The request of `POST_SEND`.
    struct PostSend = "ib_uverbs_post_send", 24 {
        response: u64,
        qp_handle: u32,
        wr_count: u32,
        sge_count: u32,
        wqe_size: u32,
    }

    /// What precedes a command that is given to `write`. Its lengths are in 32-bit words.
    struct CmdHdr = "ib_uverbs_cmd_hdr", 8 {
        command: u32,
        /// With this header.
        in_words: u16 = 4,
        out_words: u16 = 6,
    }

    /// The response to `POST_SEND`.
    struct PostSendResp = "ib_uverbs_post_send_resp", 4 {
        bad_wr: u32,
    }
}
