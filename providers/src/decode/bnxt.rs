//! The entries and doorbells of bnxt.

use bellpull_hw_specs::bnxt::{
    AtomicHdr, CQE_PHASE, CQE_TYPE_MASK, CqBase, CqReqEntry, CqResRc, CqResUd, CqTerminal,
    DB_EPOCH, DB_INDEX_MASK, DB_TOGGLE_MASK, DB_TOGGLE_SHIFT, DB_TYPE_SHIFT, DB_XID_MASK,
    DB_XID_SHIFT, HEADER_SLOTS, NO_CONS_IDX, RdmaHdr, RecvHdr, SLOT, SendHdr, Sge, UD_LENGTH_MASK,
    WR_ID_MASK, cqe_type, db_type, req_status, res_flag, res_status, wqe_flag, wqe_type,
};

use super::{Entry, causes, view};
use crate::Result;
use crate::bnxt::{receive_status, send_status};
use crate::verbs::Status;

pub(super) fn completion(entry: &mut Entry, bytes: &[u8]) -> Result<()> {
    let base: CqBase = entry.header(bytes)?;
    let kind = base.cqe_type_toggle & CQE_TYPE_MASK;
    let name = match kind {
        cqe_type::REQ => "send queue",
        cqe_type::RES_RC => "receive",
        cqe_type::RES_UD => "datagram receive",
        cqe_type::NO_OP => "no-op",
        cqe_type::TERMINAL => "the last entry of a failed queue pair",
        cqe_type::CUT_OFF => "the last entry before a resize",
        _ => "unknown type",
    };
    entry.summary = name.into();
    entry.field("cqe_type", kind >> 1, name);
    match kind {
        cqe_type::REQ => {
            let cqe: CqReqEntry = view(bytes);
            let is_ok = cqe.status == req_status::OK;
            let status = if is_ok { Status::Success } else { send_status(cqe.status) };
            outcome(entry, cqe.status, status);
            entry.number("qp_handle", cqe.qp_handle.get());
            let meaning = match is_ok {
                true => "one past the last WQE that is complete",
                false => "one past the failed WQE; with variable WQEs, its first slot",
            };
            entry.field("sq_cons_idx", cqe.sq_cons_idx.get(), meaning);
        }
        cqe_type::RES_RC => receive(entry, &view(bytes)),
        cqe_type::RES_UD => {
            // Its other fields lie where a connection's do.
            let cqe: CqResUd = view(bytes);
            let length = u32::from(cqe.length.get() & UD_LENGTH_MASK).into();
            let flags = (cqe.flags.get() & (res_flag::SRQ | res_flag::IMM)).into();
            receive(entry, &CqResRc { length, flags, ..view(bytes) });
            let high = cqe.src_qp_high_srq_or_rq_wr_id.get() >> 24;
            entry.number("src_qp", high << 16 | u32::from(cqe.src_qp_low.get()));
        }
        cqe_type::TERMINAL => {
            let cqe: CqTerminal = view(bytes);
            entry.number("qp_handle", cqe.qp_handle.get());
            for (name, index) in
                [("sq_cons_idx", cqe.sq_cons_idx), ("rq_cons_idx", cqe.rq_cons_idx)]
            {
                let is_set = index != NO_CONS_IDX;
                entry.field(name, index.get(), if is_set { "how far it came" } else { "none" });
            }
            entry.causes = causes::of(Status::Flushed).into();
        }
        _ => {}
    }
    entry.field("toggle", base.cqe_type_toggle & CQE_PHASE, "the phase of the ring's lap");
    Ok(())
}

fn receive(entry: &mut Entry, cqe: &CqResRc) {
    let status = match cqe.status {
        res_status::OK => Status::Success,
        code => receive_status(code).unwrap_or(Status::Flushed),
    };
    outcome(entry, cqe.status, status);
    entry.number("qp_handle", cqe.qp_handle.get());
    entry.number("wr_id", cqe.srq_or_rq_wr_id.get() & WR_ID_MASK);
    if status.is_success() {
        entry.size("length", cqe.length.get());
        let bits = [
            (res_flag::SRQ, "shared queue"),
            (res_flag::IMM, "immediate"),
            (res_flag::INV, "invalidate"),
            (res_flag::RDMA, "RDMA write"),
        ];
        entry.flags("flags", cqe.flags.get(), &bits);
        if cqe.flags.get() & (res_flag::IMM | res_flag::INV) != 0 {
            entry.number("imm_or_inv_key", cqe.imm_data_or_inv_r_key.get());
        }
    }
}

fn outcome(entry: &mut Entry, code: u8, status: Status) {
    const { assert!(req_status::MEMORY_MGT_OPERATION_ERR == res_status::MEMORY_MGT_OPERATION_ERR) };
    let (name, causes) = match (code, status) {
        (req_status::MEMORY_MGT_OPERATION_ERR, _) => {
            ("memory management error".into(), causes::MEMORY_MANAGEMENT)
        }
        (_, Status::Fatal) => ("unknown status".into(), causes::of(status)),
        _ => (status.to_string(), causes::of(status)),
    };
    entry.summary = format!("{}: {name}", entry.summary);
    (entry.status, entry.causes) = (Some(status), causes.into());
    entry.field("status", code, name);
}

pub(super) fn request(entry: &mut Entry, bytes: &[u8]) -> Result<()> {
    let header: SendHdr = entry.header(bytes)?;
    let (kind, slots) = (header.wqe_type, usize::from(header.wqe_size));
    let data = &entry.claim(bytes, slots.max(HEADER_SLOTS) * SLOT)?[HEADER_SLOTS * SLOT..];
    let name = match kind {
        wqe_type::SEND => "send",
        wqe_type::SEND_IMM => "send with immediate",
        wqe_type::SEND_INVAL => "send with invalidate",
        wqe_type::RDMA_WRITE => "RDMA write",
        wqe_type::RDMA_WRITE_IMM => "RDMA write with immediate",
        wqe_type::RDMA_READ => "RDMA read",
        wqe_type::ATOMIC_CS => "compare-and-swap",
        wqe_type::ATOMIC_FA => "fetch-and-add",
        wqe_type::LOC_INVAL => "local invalidate",
        wqe_type::BIND => "bind",
        wqe_type::RECV => "receive",
        _ => "unknown operation",
    };
    entry.summary = name.into();
    entry.field("wqe_type", kind, name);
    let bits = [
        (wqe_flag::SIGNAL_COMP, "signaled"),
        (wqe_flag::RD_OR_ATOMIC_FENCE, "fence"),
        (wqe_flag::UC_FENCE, "full fence"),
        (wqe_flag::SE, "solicited"),
        (wqe_flag::INLINE, "inline"),
    ];
    entry.flags("flags", header.flags, &bits);
    entry.field("wqe_size", header.wqe_size, format!("{} bytes of WQE", slots * SLOT));
    if slots < HEADER_SLOTS {
        entry.causes.push("The WQE is malformed: wqe_size leaves no room for its header.");
    }
    if matches!(kind, wqe_type::SEND_IMM | wqe_type::SEND_INVAL | wqe_type::RDMA_WRITE_IMM) {
        entry.number("imm_or_inv_key", header.inv_key_or_imm_data.get());
    }

    match kind {
        wqe_type::SEND | wqe_type::SEND_IMM | wqe_type::SEND_INVAL => {
            entry.size("length", header.length.get());
            // Only a datagram names its peer.
            if header.dst_qp != 0 {
                entry.number("q_key", header.q_key.get());
                entry.number("dst_qp", header.dst_qp.get());
                entry.number("avid", header.avid.get());
            }
        }
        wqe_type::RDMA_WRITE | wqe_type::RDMA_WRITE_IMM | wqe_type::RDMA_READ => {
            let header: RdmaHdr = view(bytes);
            entry.size("length", header.length.get());
            entry.number("remote_va", header.remote_va.get());
            entry.number("remote_key", header.remote_key.get());
        }
        wqe_type::ATOMIC_CS | wqe_type::ATOMIC_FA => {
            let header: AtomicHdr = view(bytes);
            entry.number("remote_va", header.remote_va.get());
            entry.number("remote_key", header.remote_key.get());
            entry.number("swap_data", header.swap_data.get());
            entry.number("cmp_data", header.cmp_data.get());
        }
        wqe_type::RECV => entry.number("wr_id", view::<RecvHdr>(bytes).wr_id[0].get()),
        _ => return Ok(()),
    }

    if header.flags & wqe_flag::INLINE == 0 {
        for segment in data.chunks(SLOT).map(view::<Sge>) {
            entry.size("size", segment.size.get());
            entry.number("l_key", segment.l_key.get());
            entry.number("va", segment.va_or_pa.get());
        }
    } else if let Some(data) = data.get(..header.length.get() as usize) {
        entry.inline(data);
    } else {
        entry.causes.push("The WQE is malformed: its inline data run past its end.");
    }
    Ok(())
}

pub(crate) fn doorbell(bytes: [u8; 8]) -> String {
    let word = u64::from_le_bytes(bytes);
    let kind = match (word >> DB_TYPE_SHIFT) as u8 {
        db_type::SQ => "send",
        db_type::RQ => "receive",
        db_type::SRQ => "shared receive",
        db_type::CQ => "completions read",
        db_type::CQ_ARMSE => "arm for solicited",
        db_type::CQ_ARMALL => "arm for all",
        _ => "other",
    };
    format!(
        "bnxt-doorbell: {kind}: xid={:#x} index={:#x} epoch={} toggle={}",
        (word >> DB_XID_SHIFT) as u32 & DB_XID_MASK,
        word & DB_INDEX_MASK,
        u8::from(word & DB_EPOCH != 0),
        (word >> DB_TOGGLE_SHIFT) as u32 & DB_TOGGLE_MASK,
    )
}
