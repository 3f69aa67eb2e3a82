//! Which changes of a queue pair the core allows: `modify_qp` in `core/uverbs_cmd.c`, and
//! `_ib_modify_qp` and `qp_state_table` in `core/verbs.c`.

use bellpull_hw_specs::roce::CONTROLLED_QKEY;
use bellpull_hw_specs::uverbs::qp_mask::*;
use bellpull_hw_specs::uverbs::qp_state::{ERR, INIT, RESET, RTR, RTS, SQD, SQE};
use bellpull_hw_specs::uverbs::{ModifyQp, QueryQpResp};
use nix::errno::Errno::{EINVAL, EOPNOTSUPP, EPERM};

use super::Driver;
use super::port::{PORT_NUMBER, Port};
use crate::user::{Result, refuse, require};

/// The attributes that the plain command may name.
pub(super) const STANDARD_BITS: u32 = (DEST_QPN << 1) - 1;

/// The attributes that a transition of an RC queue pair requires and those that it allows, if it is
/// a transition.
fn rc_masks(from: u8, to: u8) -> Option<(u32, u32)> {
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

/// The same for a UD queue pair.
fn ud_masks(from: u8, to: u8) -> Option<(u32, u32)> {
    Some(match (from, to) {
        (RESET..=ERR, RESET) | (INIT..=ERR, ERR) => (0, 0),
        (RESET, INIT) => (PKEY_INDEX | PORT | QKEY, 0),
        (INIT, INIT) => (0, PKEY_INDEX | PORT | QKEY),
        (INIT, RTR) => (0, PKEY_INDEX | QKEY),
        (RTR, RTS) => (SQ_PSN, CUR_STATE | QKEY),
        (RTS | SQD | SQE, RTS) => (0, CUR_STATE | QKEY),
        (RTS, SQD) => (0, EN_SQD_ASYNC_NOTIFY),
        _ => return None,
    })
}

/// What libibverbs calls the `bits` of a mask.
fn names(bits: u32) -> String {
    let all = bellpull_hw_specs::constants().filter(|it| it.value & u64::from(bits) != 0);
    let names = all.filter_map(|it| Some(format!("IBV_QP_{}", it.name.strip_prefix("IB_QP_")?)));
    Vec::from_iter(names).join(" | ")
}

fn state_name(state: u8) -> &'static str {
    let known = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
    known.get(usize::from(state)).unwrap_or(&"an unknown state")
}

/// Checks a request against a queue pair's attributes, and returns them as it would leave them.
///
/// `now.qp_state` is the state that the driver last set or saw, which the device may have left.
pub(super) fn apply<D: Driver>(
    port: &Port,
    is_ud: bool,
    now: &QueryQpResp,
    request: &ModifyQp,
) -> Result<QueryQpResp> {
    let mask = request.attr_mask;
    let sets = |bit| mask & bit != 0;

    require(!sets(PORT) || request.port_num == PORT_NUMBER, EINVAL, "the only port is 1")?;
    if sets(AV) {
        require(request.dest.port_num == PORT_NUMBER, EINVAL, "ah_attr.port_num must be 1")?;
        port.check_path(&request.dest)?;
        D::check_path(&request.dest)?;
    }
    // Alternate paths are for InfiniBand alone.
    let errno = if port.is_roce() { EINVAL } else { EOPNOTSUPP };
    require(!sets(ALT_PATH), errno, "the model has no alternate paths")?;
    let is_controlled = sets(QKEY) && request.qkey & CONTROLLED_QKEY != 0;
    require(!is_controlled, EPERM, "a Q_Key with the top bit is for privileged processes")?;

    require(!sets(CUR_STATE) || request.cur_qp_state <= ERR, EINVAL, "cur_qp_state is no state")?;
    let from =
        if sets(CUR_STATE) && D::BELIEVES_CUR_STATE { request.cur_qp_state } else { now.qp_state };
    let to = if sets(STATE) { request.qp_state } else { from };
    let invalid = |flaw: &str| {
        refuse(
            EINVAL,
            format_args!("the move from {} to {} {flaw}", state_name(from), state_name(to)),
        )
    };
    let masks = if is_ud { ud_masks(from, to) } else { rc_masks(from, to) };
    let (required, optional) = masks.ok_or_else(|| invalid("does not exist"))?;
    match (required & !mask, mask & !(required | optional | STATE)) {
        (0, 0) => {}
        (0, extra) => return Err(invalid(&format!("does not take {}", names(extra)))),
        (missing, _) => return Err(invalid(&format!("needs {}", names(missing)))),
    }
    // A driver may believe a stated current state, and the firmware then does not.
    require(from == now.qp_state, EINVAL, "cur_qp_state is not the queue pair's state")?;

    let blank = QueryQpResp { sq_sig_all: now.sq_sig_all, ..Default::default() };
    let mut next = if to == RESET { blank } else { *now };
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
        QKEY => qkey,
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
