//! Which changes of an RC queue pair the core allows: `modify_qp` in `core/uverbs_cmd.c`, and
//! `_ib_modify_qp` and `qp_state_table` in `core/verbs.c`.

use bellpull_hw_specs::uverbs::qp_mask::*;
use bellpull_hw_specs::uverbs::qp_state::{ERR, INIT, RESET, RTR, RTS, SQD, SQE};
use bellpull_hw_specs::uverbs::{ModifyQp, QueryQpResp};
use nix::errno::Errno::{EINVAL, EOPNOTSUPP};

use super::port::{PORT_NUMBER, Port};
use crate::user::{Result, ensure};

/// The attributes that the plain command may name.
pub(super) const STANDARD_BITS: u32 = (DEST_QPN << 1) - 1;

/// The attributes that a transition requires and those that it allows, if it is a transition.
fn masks(from: u8, to: u8) -> Option<(u32, u32)> {
    let in_rts = CUR_STATE | ALT_PATH | ACCESS_FLAGS | MIN_RNR_TIMER | PATH_MIG_STATE;
    Some(match (from, to) {
        (RESET..=ERR, RESET) | (INIT..=ERR, ERR) | (SQE, RTS) => (0, 0),
        (RESET, INIT) => (PKEY_INDEX | PORT | ACCESS_FLAGS, 0),
        (INIT, INIT) => (0, PKEY_INDEX | PORT | ACCESS_FLAGS),
        (INIT, RTR) => (
            AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            ALT_PATH | ACCESS_FLAGS | PKEY_INDEX,
        ),
        (RTR, RTS) => (TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC, in_rts),
        (RTS | SQD, RTS) => (0, in_rts),
        (RTS, SQD) => (0, EN_SQD_ASYNC_NOTIFY),
        _ => return None,
    })
}

/// Checks a request against a queue pair's attributes, and returns them as it would leave them.
///
/// `now.qp_state` is the state that the driver last set or saw, which the device may have left.
pub(super) fn apply(port: &Port, now: &QueryQpResp, request: &ModifyQp) -> Result<QueryQpResp> {
    let mask = request.attr_mask;
    let sets = |bit| mask & bit != 0;

    ensure(!sets(PORT) || request.port_num == PORT_NUMBER, EINVAL)?;
    if sets(AV) {
        ensure(request.dest.port_num == PORT_NUMBER, EINVAL)?;
        port.check_path(&request.dest)?;
    }
    // Alternate paths are for InfiniBand alone, and the models migrate no path.
    ensure(!sets(ALT_PATH), if port.is_roce() { EINVAL } else { EOPNOTSUPP })?;

    let from = if sets(CUR_STATE) { request.cur_qp_state } else { now.qp_state };
    let to = if sets(STATE) { request.qp_state } else { from };
    let (required, optional) = masks(from, to).ok_or(EINVAL)?;
    ensure(mask & required == required && mask & !(required | optional | STATE) == 0, EINVAL)?;
    ensure(!sets(PKEY_INDEX) || request.pkey_index < port.pkey_table_len(), EINVAL)?;
    ensure(to != SQD, EOPNOTSUPP)?;
    // The kernel believes a stated current state, and the firmware then does not.
    ensure(from == now.qp_state, EINVAL)?;

    let mut next = if to == RESET { QueryQpResp::default() } else { *now };
    macro_rules! take {
        ($($bit:ident => $field:ident $(& $bits:literal)?,)*) => {$(
            if sets($bit) {
                next.$field = request.$field $(& $bits)?;
            }
        )*};
    }
    take! {
        ACCESS_FLAGS => qp_access_flags,
        PKEY_INDEX => pkey_index,
        PORT => port_num,
        AV => dest,
        PATH_MTU => path_mtu,
        TIMEOUT => timeout & 0x1f,
        RETRY_CNT => retry_cnt & 7,
        RNR_RETRY => rnr_retry & 7,
        RQ_PSN => rq_psn & 0xff_ffff,
        SQ_PSN => sq_psn & 0xff_ffff,
        DEST_QPN => dest_qp_num & 0xff_ffff,
        MAX_QP_RD_ATOMIC => max_rd_atomic,
        MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        MIN_RNR_TIMER => min_rnr_timer & 0x1f,
        PATH_MIG_STATE => path_mig_state,
    }
    if sets(AV) && port.is_roce() {
        next.dest.hop_limit = Port::ROUTE_HOP_LIMIT;
    }
    (next.qp_state, next.cur_qp_state) = (to, to);
    Ok(next)
}
