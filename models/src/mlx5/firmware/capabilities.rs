//! What the card says that it can do. Linux takes each bit as a promise, so most are left clear.

use bellpull_hw_specs::mlx5::ifc::{
    Field, atomic_caps, cap, cmd_hca_cap as general, flow_table_nic_cap, flow_table_prop_layout,
    offload_caps, roce_cap,
};
use bellpull_hw_specs::roce::UDP_PORT;

use super::command::{Failure, Outcome, check, fill};
use super::objects::Kind;
use super::{ethernet, events, paths, steering};
use crate::ModelOptions;
use crate::mlx5::uar::BF_REG_SIZE;
use crate::mlx5::umr::LOG_PAGE;
use crate::mlx5::{
    MAX_CQ_SIZE, MAX_MESSAGE, MAX_QP_SIZE, MAX_READS, MAX_RECV_WQE_SIZE, MAX_SEND_WQE_SIZE,
};

/// Writes a page of capabilities over zeroes.
pub(super) fn query(options: &ModelOptions, page: u32, to: &mut [u8]) -> Outcome {
    match page {
        cap::GENERAL => fill(to, &general(options)),
        cap::ETHERNET_OFFLOADS => fill(to, OFFLOADS),
        cap::ODP => {}
        cap::ATOMIC => fill(to, ATOMICS),
        cap::ROCE => fill(to, ROCE),
        cap::FLOW_TABLE => {
            fill(flow_table_nic_cap::FLOW_TABLE_PROPERTIES_NIC_RECEIVE.of_mut(to), FLOW_TABLES);
        }
        _ => return Err(Failure::bad_parameter(format_args!("there is no page {page:#x}"))),
    }
    Ok(())
}

/// Checks the capabilities that a driver asks for. It may ask for less, and still gets all.
pub(super) fn approve(options: &ModelOptions, page: u32, wanted: &[u8]) -> Outcome {
    let offered = match page {
        cap::GENERAL => &general(options),
        cap::ATOMIC => ATOMICS,
        cap::ROCE => ROCE,
        _ => return Err(Failure::bad_parameter(format_args!("page {page:#x} cannot be set"))),
    };
    offered.iter().try_for_each(|&(field, most)| {
        check(field.get(wanted) <= most, format_args!("{field:?} is above its limit of {most}"))
    })
}

fn general(options: &ModelOptions) -> Vec<(Field, u32)> {
    let log_max = |kind: Kind| kind.numbers(options).end.ilog2();
    let is_ethernet = u32::from(!options.infiniband);
    vec![
        (general::NUM_PORTS, 1),
        (general::PORT_TYPE, is_ethernet),
        (general::ROCE, is_ethernet),
        (general::ETH_NET_OFFLOADS, is_ethernet),
        (general::NIC_FLOW_TABLE, is_ethernet),
        // The driver then asks the firmware about the port, and sends no MADs for that.
        (general::IB_VIRT, options.infiniband.into()),
        // 128 keys, and pages of 4 KiB.
        (general::PKEY_TABLE_SIZE, 0),
        (general::LOG_UAR_PAGE_SZ, 0),
        (general::RC, 1),
        (general::UD, 1),
        // Older kernels refuse a card without it, though they need no XRC queue pair.
        (general::XRC, 1),
        // Linux needs on-demand paging for a dma-buf. Its page says that no operation can fault.
        (general::PG, 1),
        (general::ATOMIC, options.atomics.into()),
        (general::CQE_VERSION, options.user_index.into()),
        (general::CQ_OI, 1),
        (general::CQ_RESIZE, 1),
        (general::CQ_MODERATION, 1),
        (general::BF, 1),
        (general::LOG_BF_REG_SIZE, BF_REG_SIZE.ilog2()),
        (general::UAR_SZ, 5),
        (general::LOG_PG_SZ, LOG_PAGE),
        (general::UMR_EXTENDED_TRANSLATION_OFFSET, 1),
        (general::RELAXED_ORDERING_WRITE, 1),
        (general::RELAXED_ORDERING_WRITE_UMR, 1),
        (general::VPORT_COUNTERS, 1),
        (general::STAT_RATE_SUPPORT, 1),
        (general::LOCAL_CA_ACK_DELAY, 16),
        (general::MAX_TC, 1),
        (general::DEVICE_FREQUENCY_MHZ, 1_000),
        (general::DEVICE_FREQUENCY_KHZ, 1_000_000),
        // Sizes.
        (general::LOG_MAX_MSG, MAX_MESSAGE.ilog2()),
        (general::LOG_MAX_QP_SZ, MAX_QP_SIZE.ilog2()),
        (general::LOG_MAX_SRQ_SZ, MAX_QP_SIZE.ilog2()),
        (general::LOG_MAX_WQ_SZ, MAX_QP_SIZE.ilog2()),
        (general::LOG_MAX_CQ_SZ, MAX_CQ_SIZE.ilog2()),
        (general::LOG_MAX_EQ_SZ, events::LOG_MAX_ENTRIES),
        (general::LOG_MAX_RQT_SIZE, steering::LOG_MAX_RQT_SIZE),
        (general::MAX_WQE_SZ_SQ, MAX_SEND_WQE_SIZE as u32),
        (general::MAX_WQE_SZ_RQ, MAX_RECV_WQE_SIZE as u32),
        (general::LOG_MAX_RA_REQ_QP, MAX_READS.ilog2()),
        (general::LOG_MAX_RA_RES_QP, MAX_READS.ilog2()),
        (general::LOG_MAX_MRW_SZ, u64::BITS),
        (general::LOG_MAX_KLM_LIST_SIZE, 16),
        (general::LOG_MAX_VLAN_LIST, 12),
        (general::LOG_MAX_CURRENT_UC_LIST, 7),
        (general::LOG_MAX_CURRENT_MC_LIST, 14),
        // Counts.
        (general::MAX_NUM_EQS, 64),
        (general::MAX_QP_CNT, Kind::CounterSet.numbers(options).len() as u32),
        (general::LOG_MAX_EQ, log_max(Kind::Eq)),
        (general::LOG_MAX_CQ, log_max(Kind::Cq)),
        (general::LOG_MAX_QP, log_max(Kind::Qp)),
        (general::LOG_MAX_MKEY, log_max(Kind::Mkey)),
        (general::LOG_MAX_PD, log_max(Kind::Pd)),
        (general::LOG_MAX_XRCD, log_max(Kind::Xrcd)),
        (general::LOG_MAX_SRQ, log_max(Kind::Rmp)),
        (general::LOG_MAX_RMP, log_max(Kind::Rmp)),
        (general::LOG_MAX_SQ, Kind::Sq.numbers(options).len().ilog2()),
        (general::LOG_MAX_RQ, log_max(Kind::Rq)),
        (general::LOG_MAX_RQT, log_max(Kind::Rqt)),
        (general::LOG_MAX_TIR, log_max(Kind::Tir)),
        (general::LOG_MAX_TIS, log_max(Kind::Tis)),
        (general::LOG_MAX_TRANSPORT_DOMAIN, log_max(Kind::TransportDomain)),
    ]
}

/// `mlx5_core` makes no network interface without checksums, LSO, VLANs and RSS.
const OFFLOADS: &[(Field, u32)] = &[
    (offload_caps::CSUM_CAP, 1),
    (offload_caps::CQE_CHECKSUM_FULL, 1),
    (offload_caps::MAX_LSO_CAP, ethernet::LOG_MAX_SEND),
    (offload_caps::VLAN_CAP, 1),
    (offload_caps::RSS_IND_TBL_CAP, steering::LOG_MAX_RQT_SIZE),
    (offload_caps::SELF_LB_EN_MODIFIABLE, 1),
    // No header need be inline.
    (offload_caps::WQE_INLINE_MODE, 2),
];

/// Compare-and-swap and fetch-and-add, of 8 bytes in the host's byte order.
const ATOMICS: &[(Field, u32)] = &[
    (atomic_caps::ATOMIC_OPERATIONS, 0b11),
    (atomic_caps::ATOMIC_SIZE_QP, 1 << 3),
    (atomic_caps::SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1, 1),
    (atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE, 1),
];

/// Both versions are offered, so that GIDs have the indices that they have on a card.
const ROCE: &[(Field, u32)] = &[
    (roce_cap::ROCE_VERSION, 1 | 1 << paths::ROCE_V2),
    (roce_cap::L3_TYPE, 0b111),
    (roce_cap::ROCE_ADDRESS_TABLE_SIZE, paths::ROCE_GIDS),
    (roce_cap::SW_R_ROCE_SRC_UDP_PORT, 1),
    (roce_cap::R_ROCE_MIN_SRC_UDP_PORT, 0xc000),
    (roce_cap::R_ROCE_MAX_SRC_UDP_PORT, 0xffff),
    (roce_cap::R_ROCE_DEST_UDP_PORT, UDP_PORT as u32),
];

const FLOW_TABLES: &[(Field, u32)] = &[
    (flow_table_prop_layout::FT_SUPPORT, 1),
    (flow_table_prop_layout::FLOW_MODIFY_EN, 1),
    (flow_table_prop_layout::MODIFY_ROOT, 1),
    (flow_table_prop_layout::IDENTIFIED_MISS_TABLE_MODE, 1),
    (flow_table_prop_layout::FLOW_TABLE_MODIFY, 1),
    (flow_table_prop_layout::MAX_FT_LEVEL, u8::MAX as u32),
    (flow_table_prop_layout::LOG_MAX_FT_SIZE, steering::LOG_MAX_ROWS),
    (flow_table_prop_layout::LOG_MAX_FT_NUM, 16),
    (flow_table_prop_layout::LOG_MAX_FLOW, steering::LOG_MAX_ENTRIES),
    (flow_table_prop_layout::LOG_MAX_DESTINATION, 0),
];
