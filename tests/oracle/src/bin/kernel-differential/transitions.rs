//! The moves of a queue pair: from each state that a command can reach, to each state and beyond.

use bellpull_hw_specs::uverbs::qp_mask::*;
use bellpull_hw_specs::uverbs::qp_state::{ERR, INIT, RESET, RTR, RTS};
use bellpull_hw_specs::uverbs::qp_type::{RC, UD};
use bellpull_hw_specs::uverbs::{cmd, mtu};

use crate::cases::{Breadth, Case};
use crate::commands::{RIGHTS, create_qp, query_qp, written};
use crate::fields::Name::{Address, Gid, Qp, Subject};
use crate::message::Message;
use crate::vendor::Vendor;

const STATES: [&str; 8] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "7"];

/// The field that each bit of the mask brings in.
const FIELDS: [(u32, &str); 17] = [
    (CUR_STATE, "cur_qp_state"),
    (ACCESS_FLAGS, "qp_access_flags"),
    (PKEY_INDEX, "pkey_index"),
    (PORT, "port_num"),
    (QKEY, "qkey"),
    (AV, "dest."),
    (PATH_MTU, "path_mtu"),
    (TIMEOUT, "timeout"),
    (RETRY_CNT, "retry_cnt"),
    (RNR_RETRY, "rnr_retry"),
    (RQ_PSN, "rq_psn"),
    (MAX_QP_RD_ATOMIC, "max_rd_atomic"),
    (MIN_RNR_TIMER, "min_rnr_timer"),
    (SQ_PSN, "sq_psn"),
    (MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic"),
    (PATH_MIG_STATE, "path_mig_state"),
    (DEST_QPN, "dest_qp_num"),
];

/// What a library sets on the way to a state. When a queue pair stays in RTS, it is all that may change.
fn usual_mask(kind: u8, from: u8, to: u8) -> u32 {
    match (kind, from, to) {
        (RC, _, INIT) => PKEY_INDEX | PORT | ACCESS_FLAGS,
        (RC, _, RTR) => AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
        (RC, RTS, RTS) => CUR_STATE | ACCESS_FLAGS | MIN_RNR_TIMER | PATH_MIG_STATE,
        (RC, _, RTS) => TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC,
        (UD, _, INIT) => PKEY_INDEX | PORT | QKEY,
        (UD, RTS, RTS) => CUR_STATE | QKEY,
        (UD, _, RTS) => SQ_PSN,
        _ => 0,
    }
}

/// Every field has a good value, so that any bit can be added to the mask.
fn modify(name: &str, kind: u8, from: u8, to: u8) -> Message {
    let mask = STATE | usual_mask(kind, from, to);
    let named = FIELDS.iter().filter(|it| mask & it.0 != 0).map(|it| it.1);
    written(cmd::MODIFY_QP, name)
        .set("qp_handle", Subject)
        .set("attr_mask", mask)
        .set("qp_state", to)
        .set("cur_qp_state", from)
        .set("dest.dgid", Address)
        .set("dest.sgid_index", Gid)
        .set("dest.hop_limit", 255)
        .set("dest.is_global", 1)
        .set("dest.port_num", 1)
        .set("port_num", 1)
        .set("qkey", 0x1111)
        .set("rq_psn", 0x2222)
        .set("sq_psn", 0x3333)
        .set("dest_qp_num", 0x4444)
        .set("qp_access_flags", RIGHTS)
        .set("path_mtu", mtu::MTU_1024)
        .set("max_rd_atomic", 4)
        .set("max_dest_rd_atomic", 8)
        .set("min_rnr_timer", 12)
        .set("timeout", 14)
        .set("retry_cnt", 6)
        .set("rnr_retry", 5)
        .varying(&Vec::from_iter(named.chain(["attr_mask"])))
}

fn case(vendor: Vendor, name: &str, kind: u8, from: u8, to: u8) -> Case {
    let [source, target] = [from, to].map(|state| STATES[usize::from(state)]);
    let title = format!("{name} {} {source} to {target}", if kind == RC { "RC" } else { "UD" });
    let mut case = Case::new(title, modify(name, kind, from, to))
        .on(Qp, create_qp(vendor, "create_qp", kind, false))
        .then([query_qp(Subject)]);
    let route = [RESET, INIT, RTR, RTS, ERR];
    let steps = route.windows(2).take_while(|step| step[0] != from);
    case.before.extend(steps.map(|step| modify("modify_qp", kind, step[0], step[1])));
    case
}

pub fn all(vendor: Vendor) -> Vec<Case> {
    let mut cases = Vec::new();
    for kind in [RC, UD] {
        for from in [RESET, INIT, RTR, RTS, ERR] {
            cases.extend((RESET..=ERR + 1).map(|to| {
                let case = case(vendor, "modify_qp", kind, from, to);
                match (from, to) {
                    (INIT, INIT) => case.varying(&["attr_mask"]),
                    (RESET, INIT) | (INIT, RTR) | (RTR | RTS, RTS) => {
                        Case { breadth: Breadth::Fields, ..case }
                    }
                    (_, RESET) | (INIT.., ERR) => case.alone(),
                    _ => case.alone().bad(),
                }
            }));
        }
    }
    let mut plain = case(vendor, "modify_qp", RC, RESET, INIT);
    plain.command = plain.command.varying(&["qp_handle"]);
    let mut extended = case(vendor, "ex_modify_qp", RC, RTR, RTS);
    let command = extended.command.udata(vendor.modify_qp());
    extended.command = command.varying(&["attr_mask", "rate_limit", "reserved", "udata"]);
    cases.extend([plain, extended]);
    cases
}
