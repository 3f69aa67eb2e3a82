//! What MODIFY_QP may change, and what that means to the silicon.

use bellpull_hw_specs::bnxt::rcfw::modify::*;
use bellpull_hw_specs::bnxt::rcfw::state::{ERR, INIT, RESET, RTR, RTS, SQD};
use bellpull_hw_specs::bnxt::rcfw::{ModifyQp, QueryQpResp, qp_access};
use bellpull_hw_specs::roce::DEFAULT_PKEY;
use bellpull_roce::{
    DatagramSettings, Mtu, Path, Psn, QpStatus, Receiving, Rights, RnrTimer, Sending,
};

use super::addresses::{AddressVector, Addresses};
use crate::bnxt::MAX_READS;
use crate::bnxt::firmware::Result;
use crate::nic::{Cause, QpAttributes, State};

const ADDRESS: u32 =
    DGID | FLOW_LABEL | SGID_INDEX | HOP_LIMIT | TRAFFIC_CLASS | DEST_MAC | VLAN_ID;

/// The fields that a move needs and those that it may have, if it is a move.
///
/// These are the rules of verbs, as `__filter_modify_flags` bends them: on the way to RTR Linux adds
/// an MTU and a source GID even for datagrams, and on the way to RTS it drops the RNR timer.
fn fields(is_connected: bool, from: u8, to: u8) -> Option<(u32, u32)> {
    Some(match (from, to, is_connected) {
        (_, RESET, _) | (INIT..=ERR, ERR, _) => (0, 0),
        (RESET, INIT, true) => (PKEY | ACCESS, 0),
        (RESET, INIT, false) => (PKEY | QKEY, 0),
        (INIT, INIT, true) => (0, PKEY | ACCESS),
        (INIT, INIT, false) => (0, PKEY | QKEY),
        (INIT, RTR, true) => (
            ADDRESS | PATH_MTU | DEST_QP_ID | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            PKEY | ACCESS,
        ),
        (INIT, RTR, false) => (PATH_MTU, SGID_INDEX | PKEY | QKEY),
        (RTR, RTS, true) => (SQ_PSN | TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_RD_ATOMIC, ACCESS),
        (RTR, RTS, false) => (SQ_PSN, QKEY),
        (RTS, RTS, true) => (0, ACCESS | MIN_RNR_TIMER),
        (RTS, RTS, false) => (0, QKEY),
        _ => return None,
    })
}

/// All that a queue pair's commands have set since its last reset.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) is_connected: bool,
    pub(super) state: u8,
    pub(super) mtu: Mtu,
    /// The version of RoCE and IP that came with the address.
    network: u8,
    /// The rest, in the form in which a query returns it.
    given: QueryQpResp,
}

impl Settings {
    pub(super) fn new(is_connected: bool) -> Self {
        Self {
            is_connected,
            state: RESET,
            mtu: Mtu::MIN,
            network: 0,
            given: QueryQpResp::default(),
        }
    }

    /// Checks a command, and returns the settings as it would leave them.
    pub(super) fn after(self, command: ModifyQp) -> Result<Self> {
        let (mask, packed) =
            (command.modify_mask.get(), command.network_type_en_sqd_async_notify_new_state);
        let sets = |bit| mask & bit != 0;
        let (from, to) = (self.state, if sets(STATE) { packed & 0xf } else { self.state });
        Cause::Unsupported.unless(to != SQD, "the state SQD is not modelled")?;
        let name = format!("the move from state {from} to {to}");
        let illegal = || Cause::WrongState.because(format_args!("{name} does not exist"));
        let (needed, optional) = fields(self.is_connected, from, to).ok_or_else(illegal)?;
        let (missing, extra) = (needed & !mask, mask & !(needed | optional | STATE));
        Cause::BadParameter
            .unless(missing == 0, format_args!("{name} needs fields {missing:#x}"))?;
        Cause::BadParameter
            .unless(extra == 0, format_args!("{name} takes no fields {extra:#x}"))?;

        let mut next = if to == RESET { Self::new(self.is_connected) } else { self };
        next.state = to;
        macro_rules! take {
            ($($bit:ident => $field:ident,)*) => {$(
                if sets($bit) {
                    next.given.$field = command.$field;
                }
            )*};
        }
        take! {
            ACCESS => access,
            PKEY => pkey,
            QKEY => qkey,
            DGID => dgid,
            FLOW_LABEL => flow_label,
            SGID_INDEX => sgid_index,
            HOP_LIMIT => hop_limit,
            TRAFFIC_CLASS => traffic_class,
            DEST_MAC => dest_mac,
            TIMEOUT => timeout,
            RETRY_CNT => retry_cnt,
            RNR_RETRY => rnr_retry,
            MIN_RNR_TIMER => min_rnr_timer,
            RQ_PSN => rq_psn,
            SQ_PSN => sq_psn,
            MAX_RD_ATOMIC => max_rd_atomic,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
            DEST_QP_ID => dest_qp_id,
        }
        if sets(DGID) {
            next.network = packed >> 6;
        }
        if sets(PATH_MTU) {
            let mtu = Mtu::from_code((command.path_mtu_pingpong_push_enable >> 4) + 1);
            next.mtu = mtu.ok_or_else(|| Cause::BadParameter.because("the MTU is above 4096"))?;
        }
        let is_default = !sets(PKEY) || command.pkey == DEFAULT_PKEY;
        Cause::BadParameter.unless(is_default, "the port has only the default partition")?;
        let QpAttributes { sending, receiving, .. } = next.attributes();
        let deepest = sending.read_depth.max(receiving.read_depth);
        Cause::BadParameter.unless(deepest <= MAX_READS, "a read depth is above the card's")?;
        Ok(next)
    }

    pub(super) fn advance(&mut self, status: QpStatus) {
        self.given.sq_psn.set(status.send_psn.get());
        self.given.rq_psn.set(status.recv_psn.get());
    }

    pub(super) fn describe(&self) -> QueryQpResp {
        let path_mtu_dest_vlan_id = (u16::from(self.mtu.code() - 1) << 12).into();
        QueryQpResp { en_sqd_async_notify_state: self.state, path_mtu_dest_vlan_id, ..self.given }
    }

    pub(super) fn attributes(&self) -> QpAttributes {
        let (given, allows) = (self.given, |bit| self.given.access & bit != 0);
        let datagrams =
            DatagramSettings { qkey: given.qkey.get(), pkey: DEFAULT_PKEY, mtu: self.mtu };
        QpAttributes {
            state: match self.state {
                RESET => State::Reset,
                INIT => State::Init,
                RTR => State::Rtr,
                RTS => State::Rts,
                _ => State::Error,
            },
            receiving: Receiving {
                psn: Psn::new(given.rq_psn.get()),
                read_depth: (given.max_dest_rd_atomic / 2).saturating_sub(1),
                rnr_timer: RnrTimer::new(given.min_rnr_timer & 0x1f),
                rights: Rights {
                    read: allows(qp_access::REMOTE_READ),
                    write: allows(qp_access::REMOTE_WRITE),
                    atomic: allows(qp_access::REMOTE_ATOMIC),
                },
            },
            sending: Sending {
                psn: Psn::new(given.sq_psn.get()),
                read_depth: given.max_rd_atomic.saturating_sub(1),
                timeout: given.timeout & 0x1f,
                retries: given.retry_cnt & 7,
                rnr_retries: given.rnr_retry & 7,
            },
            datagrams: (!self.is_connected).then_some(datagrams),
        }
    }

    pub(super) fn path(&self, addresses: &Addresses) -> Result<Path> {
        let QueryQpResp { sgid_index, dgid, dest_mac, traffic_class, dest_qp_id, .. } = self.given;
        let (network, sgid_index) = (self.network, sgid_index.get());
        let vector = AddressVector { network, sgid_index, dgid, dest_mac, traffic_class };
        addresses.path(vector, dest_qp_id.get() & 0xff_ffff, self.mtu)
    }
}
