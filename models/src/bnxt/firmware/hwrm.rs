//! HWRM: the requests by which `bnxt_en` learns of the function, reserves its resources and sets up
//! its rings.

use bellpull_hw_specs::bnxt::hwrm::*;
use bellpull_hw_specs::bnxt::l2::{HwrmCmpl, async_event, entry_type};
use zerocopy::{Immutable, IntoBytes};

use super::ethernet::{Ethernet, LONGEST_MTU, Rings, limit};
use super::fifo::Fifo;
use super::objects::Objects;
use super::{Card, FIRST_DOORBELL, PAGE, Result, VECTORS, parse};
use crate::bnxt::FIRMWARE_VERSION;
use crate::bnxt::pacing::{ROOM_MASK, ROOM_SHIFT};
use crate::nic::{Cause, GuestMemory, Refused};

/// The version of HWRM in Linux 6.12.
const INTERFACE: [u8; 3] = [1, 10, 3];
const LONGEST_REQUEST: u16 = 1024;
/// The size of a response that has only its header, and the byte that ends it.
const SHORTEST_RESPONSE: usize = 16;
const FUNCTION_ID: u16 = 1;

/// A response, with room for its header and its last byte.
type Answer = Result<Vec<u8>>;

fn answer(response: impl IntoBytes + Immutable) -> Answer {
    Ok(response.as_bytes().to_vec())
}

fn done<T>(_: T) -> Vec<u8> {
    vec![0; SHORTEST_RESPONSE]
}

fn created(id: u32) -> Vec<u8> {
    AllocOutput { id: id.into(), ..AllocOutput::default() }.as_bytes().to_vec()
}

#[derive(Debug)]
pub(super) struct Request {
    header: Input,
    bytes: Vec<u8>,
}

impl Request {
    /// Reads the request that is in the window, or to which the window points.
    pub(super) fn fetch(window: &[u8], memory: &GuestMemory) -> Option<Self> {
        let (ShortInput { signature, size, req_addr, .. }, mut bytes) =
            (parse(window), window.to_vec());
        if signature == SHORT_SIGNATURE {
            let fits = (size_of::<Input>() as u16..=LONGEST_REQUEST).contains(&size.get());
            bytes.resize(size.get().into(), 0);
            if !fits || memory.read(req_addr.get(), &mut bytes).is_err() {
                crate::log!(ERROR, "no HWRM request of {size} bytes is at {req_addr:#x}");
                return None;
            }
        }
        Some(Self { header: parse(&bytes), bytes })
    }

    pub(super) fn is_reset(&self) -> bool {
        self.header.req_type == command::FUNC_RESET
    }

    pub(super) fn respond(&self, answer: Answer, memory: &GuestMemory, rings: &Rings) {
        let Input { req_type, seq_id, cmpl_ring, resp_addr, .. } = self.header;
        let (error_code, response) = match answer {
            Ok(response) => (error::SUCCESS, response),
            Err(refused) => (self.error_code(refused), done(())),
        };
        // The driver waits for the length, and then for the last byte.
        let (start, last) = (size_of::<Output>(), response.len() - 1);
        let resp_len = (response.len() as u16).into();
        let header = Output { error_code: error_code.into(), req_type, seq_id, resp_len };
        for (offset, bytes) in
            [(start, &response[start..last]), (0, header.as_bytes()), (last, &[1])]
        {
            _ = memory.write(resp_addr.get().wrapping_add(offset as u64), bytes);
        }
        if cmpl_ring != NO_RING {
            let kind = entry_type::HWRM_DONE.into();
            rings.report(
                cmpl_ring.get(),
                HwrmCmpl { kind, sequence_id: seq_id, ..Default::default() },
            );
        }
    }

    /// Logs the reason, which the code cannot carry.
    fn error_code(&self, Refused { cause, reason }: Refused) -> u16 {
        let kind = self.header.req_type.get();
        if cause == Cause::Unsupported {
            // The driver probes for many features.
            crate::log!(DEBUG, "HWRM request {kind:#x} is refused: {reason}");
            return error::CMD_NOT_SUPPORTED;
        }
        crate::log!(WARN, "HWRM request {kind:#x} is refused: {reason}");
        match cause {
            Cause::BadParameter | Cause::NoSuchObject => error::INVALID_PARAMS,
            Cause::Exhausted => error::RESOURCE_ALLOC_ERROR,
            _ => error::FAIL,
        }
    }
}

/// What belongs to the function as a whole.
#[derive(Debug)]
pub(super) struct Hwrm {
    card: Card,
    /// The function as it stands, with what has been reserved.
    config: FuncQcfgOutput,
    /// The ring that is told of changes of the link.
    event_ring: Option<u16>,
    /// Contexts that are only counted: the model keeps no statistics, and spreads no frames.
    statistics: Objects<()>,
    hashes: Objects<()>,
}

impl Hwrm {
    pub(super) fn new(card: &Card) -> Self {
        let kibibytes = |bytes: u64| ((bytes >> 10) as u16).into();
        let config = FuncQcfgOutput {
            fid: FUNCTION_ID.into(),
            mac_address: card.slot.mac,
            max_mtu_configured: if card.slot.options.jumbo_frames { LONGEST_MTU } else { 1500 }
                .into(),
            legacy_l2_db_size_kb: kibibytes(FIRST_DOORBELL),
            l2_doorbell_bar_size_kb: kibibytes(FIRST_DOORBELL + PAGE),
            ..FuncQcfgOutput::default()
        };
        Self {
            card: card.clone(),
            config,
            event_ring: None,
            statistics: Objects::new("statistics context", 1..=0xfff, limit::STATISTICS.into()),
            hashes: Objects::new("RSS context", 1..=0xfff, limit::HASHES.into()),
        }
    }

    pub(super) fn report_link_change(&self, rings: &Rings) {
        let event = HwrmCmpl {
            kind: entry_type::HWRM_ASYNC_EVENT.into(),
            sequence_id: async_event::LINK_STATUS_CHANGE.into(),
            ..HwrmCmpl::default()
        };
        self.event_ring.iter().for_each(|&ring| rings.report(ring, event));
    }

    pub(super) fn obey(&mut self, request: &Request, ethernet: &mut Ethernet) -> Answer {
        use command::*;
        Cause::Exhausted.unless(self.card.slot.spares_command(), "a fault was injected")?;
        let (Ethernet { rings, vnics, .. }, bytes) = (ethernet, &request.bytes[..]);
        let id = parse::<FreeInput>(bytes).id.get();
        match request.header.req_type.get() {
            VER_GET => answer(self.version()),
            FUNC_QCAPS => answer(self.capabilities()),
            FUNC_RESOURCE_QCAPS => answer(resources()),
            FUNC_QCFG => answer(self.config),
            FUNC_CFG => self.configure(parse(bytes), rings).map(done),
            FUNC_DBR_PACING_QCFG if self.card.slot.options.pacing => answer(self.pacing()),
            QUEUE_QPORTCFG => {
                answer(QueueQportcfgOutput { max_configurable_queues: 1, ..Default::default() })
            }
            PORT_PHY_QCAPS => answer(speeds()),
            PORT_PHY_QCFG => answer(self.link()),

            RING_ALLOC => rings.create(parse(bytes)).map(created),
            RING_FREE => {
                let request: RingFreeInput = parse(bytes);
                rings.destroy(request)?;
                self.event_ring.take_if(|ring| *ring == request.ring_id.get());
                Ok(done(()))
            }
            VNIC_QCAPS => answer(VnicQcapsOutput { mru: LONGEST_MTU.into(), ..Default::default() }),
            VNIC_ALLOC => vnics.create().map(created),
            VNIC_FREE => vnics.destroy(id).map(done),
            VNIC_CFG => vnics.configure(parse(bytes), rings).map(done),
            CFA_L2_FILTER_ALLOC => vnics.add_filter(parse(bytes)).map(created),
            CFA_L2_FILTER_FREE => vnics.remove_filter(id).map(done),
            CFA_L2_SET_RX_MASK => vnics.set_mask(parse(bytes)).map(done),
            STAT_CTX_ALLOC => self.statistics.add(()).map(created),
            STAT_CTX_FREE => self.statistics.remove(id).map(done),
            VNIC_RSS_COS_LB_CTX_ALLOC => self.hashes.add(()).map(created),
            VNIC_RSS_COS_LB_CTX_FREE => self.hashes.remove(id).map(done),

            // The caller carries out a reset.
            FUNC_RESET => Ok(done(())),
            // The driver needs these to succeed, and they concern nothing that is modelled.
            FUNC_DRV_RGTR
            | FUNC_DRV_UNRGTR
            | FW_SET_TIME
            | PORT_PHY_CFG
            | PORT_QSTATS
            | PORT_QSTATS_EXT
            | VNIC_RSS_CFG
            | VNIC_PLCMODES_CFG
            | RING_CMPL_RING_CFG_AGGINT_PARAMS => Ok(done(())),
            _ => Err(Cause::Unsupported.because("it is not modelled")),
        }
    }

    fn version(&self) -> VerGetOutput {
        let [hwrm_intf_maj_8b, hwrm_intf_min_8b, hwrm_intf_upd_8b] = INTERFACE;
        let wide = |part: u8| u16::from(part).into();
        let [hwrm_intf_major, hwrm_intf_minor, hwrm_intf_build] = INTERFACE.map(wide);
        let [hwrm_fw_major, hwrm_fw_minor, hwrm_fw_build, hwrm_fw_patch] =
            FIRMWARE_VERSION.map(wide);
        VerGetOutput {
            hwrm_intf_maj_8b,
            hwrm_intf_min_8b,
            hwrm_intf_upd_8b,
            hwrm_intf_major,
            hwrm_intf_minor,
            hwrm_intf_build,
            hwrm_fw_major,
            hwrm_fw_minor,
            hwrm_fw_build,
            hwrm_fw_patch,
            chip_num: self.card.slot.options.chip.unwrap_or(self.card.generation.chip).into(),
            // A short request costs the guest five stores, and a long one 33.
            dev_caps_cfg: (dev_caps::SHORT_CMD_SUPPORTED | dev_caps::SHORT_CMD_REQUIRED).into(),
            max_req_win_len: (WINDOW_LEN as u16).into(),
            max_ext_req_len: LONGEST_REQUEST.into(),
            max_resp_len: (PAGE as u16).into(),
            // Long, since a busy host can hold the device up while the guest's clock runs.
            def_req_timeout: 30_000.into(),
            max_req_timeout: 40.into(),
            ..VerGetOutput::default()
        }
    }

    fn capabilities(&self) -> FuncQcapsOutput {
        let (most, paces) = (resources(), self.card.slot.options.pacing);
        FuncQcapsOutput {
            fid: FUNCTION_ID.into(),
            mac_address: self.card.slot.mac,
            flags: (func_caps::ROCE_V2_SUPPORTED | func_caps::VLAN_ACCELERATION_TX_DISABLED).into(),
            flags_ext2: if paces { func_caps::EXT2_DBR_PACING_EXT_SUPPORTED } else { 0 }.into(),
            max_rsscos_ctx: most.max_rsscos_ctx,
            max_cmpl_rings: most.max_cmpl_rings,
            max_tx_rings: most.max_tx_rings,
            max_rx_rings: most.max_rx_rings,
            max_l2_ctxs: most.max_l2_ctxs,
            max_vnics: most.max_vnics,
            max_stat_ctx: most.max_stat_ctx,
            max_hw_ring_grps: most.max_hw_ring_grps.into(),
            ..FuncQcapsOutput::default()
        }
    }

    fn configure(&mut self, asked: FuncCfgInput, rings: &Rings) -> Result<()> {
        use func_cfg::*;
        let (mut config, sets) = (self.config, |bit| asked.enables.get() & bit != 0);
        for (bit, count, most, reserved) in [
            (NUM_MSIX, asked.num_msix, VECTORS, &mut config.alloc_msix),
            (NUM_TX_RINGS, asked.num_tx_rings, limit::TX_RINGS, &mut config.alloc_tx_rings),
            (NUM_RX_RINGS, asked.num_rx_rings, limit::RX_RINGS, &mut config.alloc_rx_rings),
            (NUM_CMPL_RINGS, asked.num_cmpl_rings, limit::CMPL_RINGS, &mut config.alloc_cmpl_rings),
            (NUM_VNICS, asked.num_vnics, limit::VNICS, &mut config.alloc_vnics),
            (NUM_STAT_CTXS, asked.num_stat_ctxs, limit::STATISTICS, &mut config.alloc_stat_ctx),
            (NUM_RSSCOS_CTXS, asked.num_rsscos_ctxs, limit::HASHES, &mut config.alloc_rsscos_ctx),
        ] {
            if sets(bit) {
                let reason = format_args!("it reserves {count} of resource {bit:#x}, of {most}");
                Cause::Exhausted.unless(count <= most, reason)?;
                *reserved = count;
            }
        }
        if sets(ASYNC_EVENT_CR) {
            rings.nq(asked.async_event_cr.get().into())?;
            self.event_ring = Some(asked.async_event_cr.get());
        }
        if asked.flags.get() & func_cfg_flag::TX_ASSETS_TEST == 0 {
            self.config = config;
        }
        Ok(())
    }

    fn pacing(&self) -> FuncDbrPacingQcfgOutput {
        FuncDbrPacingQcfgOutput {
            dbr_stat_db_fifo_reg: (Fifo::ADDRESS | pacing::ADDR_SPACE_GRC).into(),
            dbr_stat_db_fifo_reg_fifo_room_mask: ROOM_MASK.into(),
            dbr_stat_db_fifo_reg_fifo_room_shift: ROOM_SHIFT as u8,
            dbr_stat_db_max_fifo_depth: self.card.generation.fifo_depth.into(),
            ..FuncDbrPacingQcfgOutput::default()
        }
    }

    fn link(&self) -> PortPhyQcfgOutput {
        let is_up = !self.card.slot.nic.wire().unplugged;
        PortPhyQcfgOutput {
            link: if is_up { link::LINK_LINK } else { link::LINK_NO_LINK },
            link_speed: speed::LINK_SPEED_100GB.into(),
            force_link_speed: speed::LINK_SPEED_100GB.into(),
            support_speeds: speed::SUPPORT_SPEEDS_100GB.into(),
            duplex_cfg: link::DUPLEX_STATE_FULL,
            duplex_state: link::DUPLEX_STATE_FULL,
            ..PortPhyQcfgOutput::default()
        }
    }
}

fn resources() -> FuncResourceQcapsOutput {
    FuncResourceQcapsOutput {
        max_msix: VECTORS.into(),
        max_rsscos_ctx: limit::HASHES.into(),
        max_cmpl_rings: limit::CMPL_RINGS.into(),
        max_tx_rings: limit::TX_RINGS.into(),
        max_rx_rings: limit::RX_RINGS.into(),
        max_hw_ring_grps: limit::RX_RINGS.into(),
        max_l2_ctxs: limit::FILTERS.into(),
        max_vnics: limit::VNICS.into(),
        max_stat_ctx: limit::STATISTICS.into(),
        ..FuncResourceQcapsOutput::default()
    }
}

fn speeds() -> PortPhyQcapsOutput {
    PortPhyQcapsOutput {
        port_cnt: 1,
        supported_speeds_force_mode: speed::SUPPORT_SPEEDS_100GB.into(),
        supported_speeds_auto_mode: speed::SUPPORT_SPEEDS_100GB.into(),
        ..PortPhyQcapsOutput::default()
    }
}
