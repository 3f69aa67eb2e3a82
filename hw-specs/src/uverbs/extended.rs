//! Requests and responses of the extended commands, and structs that only ioctl methods carry.
//!
//! These grow at the end: a kernel accepts a shorter one, and a longer one whose tail is zero.

use super::{CreateCqResp, CreateQpResp, ModifyQp, QueryDeviceResp, QueryPortResp};
use crate::layout::layouts;

layouts! {
    /// The request of extended `QUERY_DEVICE`.
    struct ExQueryDevice = "ib_uverbs_ex_query_device", 8 {
        comp_mask: u32,
        reserved: u32,
    }

    /// The response to extended `QUERY_DEVICE`.
    struct ExQueryDeviceResp = "ib_uverbs_ex_query_device_resp", 304 {
        base: QueryDeviceResp,
        comp_mask: u32,
        response_length: u32 = 180,
        odp_caps: [u64; 3],
        timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64 = 224,
        /// Capabilities that do not concern RC.
        unused: [u64; 9] => "rss_caps",
    }

    /// The request of extended `CREATE_CQ`.
    struct ExCreateCq = "ib_uverbs_ex_create_cq", 32 {
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        comp_mask: u32,
        flags: u32 = 24,
        reserved: u32,
    }

    /// The response to extended `CREATE_CQ`.
    struct ExCreateCqResp = "ib_uverbs_ex_create_cq_resp", 16 {
        base: CreateCqResp,
        comp_mask: u32,
        response_length: u32,
    }

    /// The request of extended `CREATE_QP`.
    struct ExCreateQp = "ib_uverbs_ex_create_qp", 64 {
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
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
        comp_mask: u32 = 48,
        create_flags: u32,
        rwq_ind_tbl_handle: u32,
        source_qpn: u32,
    }

    /// The response to extended `CREATE_QP`.
    struct ExCreateQpResp = "ib_uverbs_ex_create_qp_resp", 40 {
        base: CreateQpResp,
        comp_mask: u32,
        response_length: u32,
    }

    /// The request of extended `MODIFY_QP`.
    struct ExModifyQp = "ib_uverbs_ex_modify_qp", 120 {
        base: ModifyQp,
        rate_limit: u32,
        reserved: u32,
    }

    /// The response to extended `MODIFY_QP`.
    struct ExModifyQpResp = "ib_uverbs_ex_modify_qp_resp", 8 {
        comp_mask: u32,
        response_length: u32,
    }

    /// The response of the method `QUERY_PORT`.
    struct QueryPortRespEx = "ib_uverbs_query_port_resp_ex", 48 {
        legacy_resp: QueryPortResp,
        port_cap_flags2: u16,
        reserved: [u8; 2],
        active_speed_ex: u32 = 44,
    }

    /// A queue pair's capacities, for the method `QP_CREATE`.
    struct QpCap = "ib_uverbs_qp_cap", 20 {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
}
