//! The entries and doorbells of mlx5.

use std::net::Ipv6Addr;

use bellpull_hw_specs::mlx5::{
    AtomicSeg, Av, CQ_ARM_SN_SHIFT, CQ_CI_MASK, CQ_DB_REQ_NOT_SOL, CQ_DOORBELL, CQE_OPCODE_SHIFT,
    CQE_OWNER_MASK, CQE_SOLICITED, Cqe64, CtrlSeg, DS_MASK, DataSeg, EXTENDED_UD_AV, ErrCqe,
    FENCE_MODE_MASK, INLINE_SEG, INVALID_LKEY, InlDataSeg, RaddrSeg, SEGMENT, STRONG_ORDERING,
    UAR_SIZE, cqe_opcode, ctrl, opcode, syndrome,
};

use super::{Entry, Format, causes, view};
use crate::Result;
use crate::mlx5::status;
use crate::verbs::Status;

const LOW_24: u32 = 0xff_ffff;

/// The opcodes that Bellpull never posts are from `infiniband/mlx5dv.h` too.
fn operation(code: u8) -> &'static str {
    match code {
        opcode::NOP => "no-op",
        0x01 => "send with invalidate",
        opcode::RDMA_WRITE => "RDMA write",
        opcode::RDMA_WRITE_IMM => "RDMA write with immediate",
        opcode::SEND => "send",
        opcode::SEND_IMM => "send with immediate",
        0x0e => "TCP segmentation",
        opcode::RDMA_READ => "RDMA read",
        opcode::ATOMIC_CS => "compare-and-swap",
        opcode::ATOMIC_FA => "fetch-and-add",
        0x14 => "masked compare-and-swap",
        0x15 => "masked fetch-and-add",
        0x1b => "local invalidate",
        0x25 => "memory registration (UMR)",
        _ => "unknown operation",
    }
}

/// Whether `bytes` end as an error CQE does. Other bytes seldom do by chance.
pub(super) fn ends_as_error(bytes: &[u8]) -> bool {
    let Some(&[code, .., op_own]) = bytes.last_chunk::<9>() else { return false };
    let is_known = status(code) != Status::Fatal
        || matches!(code, syndrome::MW_BIND_ERR | syndrome::REMOTE_ABORTED_ERR);
    is_known && is_error(op_own)
}

pub(super) fn is_error(op_own: u8) -> bool {
    matches!(op_own >> CQE_OPCODE_SHIFT, cqe_opcode::REQ_ERR | cqe_opcode::RESP_ERR)
}

pub(super) fn completion(entry: &mut Entry, bytes: &[u8]) -> Result<()> {
    let cqe: Cqe64 = entry.header(bytes)?;
    let kind = cqe.op_own >> CQE_OPCODE_SHIFT;
    let (posted, qpn) = ((cqe.sop_drop_qpn.get() >> 24) as u8, cqe.sop_drop_qpn.get() & LOW_24);
    let (name, subject) = match kind {
        cqe_opcode::REQ => ("requester", operation(posted)),
        cqe_opcode::REQ_ERR => ("requester error", operation(posted)),
        cqe_opcode::RESP_WR_IMM => ("responder: write with immediate", "receive"),
        cqe_opcode::RESP_SEND => ("responder: send", "receive"),
        cqe_opcode::RESP_SEND_IMM => ("responder: send with immediate", "receive"),
        cqe_opcode::RESP_SEND_INV => ("responder: send with invalidate", "receive"),
        cqe_opcode::RESP_ERR => ("responder error", "receive"),
        cqe_opcode::INVALID => ("not written by the NIC", ""),
        _ => ("not a completion of a request", ""),
    };
    entry.field("opcode", kind, name);
    entry.summary = name.into();
    if !subject.is_empty() {
        let outcome = if is_error(cqe.op_own) {
            let error: ErrCqe = view(bytes);
            explain_syndromes(entry, error.syndrome, Some(error.vendor_err_synd))
        } else {
            entry.status = Some(Status::Success);
            "success".into()
        };
        entry.summary = format!("{subject} on QP {qpn:#x}: {outcome}");
        if matches!(kind, cqe_opcode::REQ | cqe_opcode::REQ_ERR) {
            entry.field("wqe_opcode", posted, subject);
        } else if kind != cqe_opcode::RESP_ERR {
            entry.size("byte_cnt", cqe.byte_cnt.get());
            if kind != cqe_opcode::RESP_SEND {
                entry.number("imm_inval_pkey", cqe.imm_inval_pkey.get());
            }
            entry.number("solicited", cqe.op_own & CQE_SOLICITED != 0);
        }
        entry.field("qpn", qpn, format!("queue pair {qpn}"));
        entry.field("wqe_counter", cqe.wqe_counter.get(), "the WQE's place in its queue");
        entry.field("srqn_uidx", cqe.srqn_uidx.get() & LOW_24, "user index, or SRQ number");
    }
    entry.field("owner", cqe.op_own & CQE_OWNER_MASK, "the parity of the ring's lap");
    Ok(())
}

/// All that is known of a CQE whose bytes were not logged.
pub(super) fn from_syndromes(code: u8, vendor: Option<u8>) -> Entry {
    let (summary, fields, causes) = Default::default();
    let mut entry =
        Entry { format: Format::Mlx5Cqe, summary, status: None, fields, causes, len: 0 };
    let outcome = explain_syndromes(&mut entry, code, vendor);
    Entry { summary: format!("{outcome} (the log has only the syndrome)"), ..entry }
}

fn explain_syndromes(entry: &mut Entry, code: u8, vendor: Option<u8>) -> String {
    let status = status(code);
    let (name, causes) = match code {
        syndrome::MW_BIND_ERR => ("memory bind error".into(), causes::MEMORY_MANAGEMENT),
        syndrome::REMOTE_ABORTED_ERR => ("aborted by the peer".into(), causes::of(status)),
        _ if status == Status::Fatal => ("unknown syndrome".into(), causes::of(status)),
        _ => (status.to_string(), causes::of(status)),
    };
    (entry.status, entry.causes) = (Some(status), causes.into());
    entry.field("syndrome", code, &name);
    if let Some(vendor) = vendor {
        // NVIDIA publishes no list. These pairs recur in public bug reports.
        let is_usual = matches!(
            (status, vendor),
            (Status::RetriesExceeded, 0x81)
                | (Status::Flushed, 0xf9)
                | (Status::RemoteAccess, 0x88)
                | (Status::RemoteInvalidRequest, 0x8a)
                | (Status::LocalProtection, 0x51..=0x53)
        );
        let meaning = if is_usual { "usual with this syndrome" } else { "the vendor's own code" };
        entry.field("vendor_err_synd", vendor, meaning);
    }
    name
}

pub(super) fn send(entry: &mut Entry, bytes: &[u8]) -> Result<()> {
    let control: CtrlSeg = entry.header(bytes)?;
    let (first, second) = (control.opmod_idx_opcode.get(), control.qpn_ds.get());
    let (code, qpn, segments) = (first as u8, second >> 8, (second & DS_MASK) as usize);
    let mut rest = &entry.claim(bytes, segments.max(1) * SEGMENT)?[SEGMENT..];
    entry.summary = format!("{} on QP {qpn:#x}", operation(code));
    entry.field("opcode", code, operation(code));
    entry.number("wqe_index", (first >> 8) as u16);
    entry.field("qpn", qpn, format!("queue pair {qpn}"));
    entry.field("ds", segments as u64, format!("{} bytes of WQE", segments * SEGMENT));
    let is_strong = control.fm_ce_se & FENCE_MODE_MASK == STRONG_ORDERING;
    let bits = [
        (ctrl::CQ_UPDATE, "signaled"),
        (ctrl::SOLICITED, "solicited"),
        if is_strong {
            (STRONG_ORDERING, "strong ordering")
        } else {
            (ctrl::INITIATOR_SMALL_FENCE, "small fence")
        },
        (ctrl::FENCE, "fence"),
    ];
    entry.flags("fm_ce_se", control.fm_ce_se, &bits);
    if matches!(code, opcode::RDMA_WRITE_IMM | opcode::SEND_IMM) {
        entry.number("imm", control.imm.get());
    }

    let is_datagram = entry.format == Format::Mlx5Datagram;
    let headers = match code {
        opcode::SEND | opcode::SEND_IMM if is_datagram => address_segments(rest),
        _ if is_datagram => return Ok(()),
        opcode::SEND | opcode::SEND_IMM => 0,
        opcode::RDMA_WRITE | opcode::RDMA_WRITE_IMM | opcode::RDMA_READ => 1,
        opcode::ATOMIC_CS | opcode::ATOMIC_FA => 2,
        _ => return Ok(()),
    };
    if segments <= headers {
        entry.causes.push("The WQE is malformed: ds leaves no room for its opcode's segments.");
        return Ok(());
    }
    if is_datagram {
        address(entry, &rest[..headers * SEGMENT]);
    } else if headers >= 1 {
        let remote: RaddrSeg = view(rest);
        entry.number("raddr", remote.raddr.get());
        entry.number("rkey", remote.rkey.get());
    }
    if headers == 2 {
        let operands: AtomicSeg = view(&rest[SEGMENT..]);
        entry.number("swap_add", operands.swap_add.get());
        entry.number("compare", operands.compare.get());
    }
    rest = &rest[headers * SEGMENT..];
    while !rest.is_empty() {
        let segment: DataSeg = view(rest);
        let mut len = SEGMENT;
        if segment.byte_count.get() & INLINE_SEG == 0 {
            data_segment(entry, &segment);
        } else {
            len = size_of::<InlDataSeg>() + (segment.byte_count.get() & !INLINE_SEG) as usize;
            let Some(data) = rest.get(size_of::<InlDataSeg>()..len) else {
                entry.causes.push("The WQE is malformed: its inline data run past its end.");
                break;
            };
            entry.inline(data);
        }
        rest = &rest[len.next_multiple_of(SEGMENT)..];
    }
    Ok(())
}

/// The start of an address vector, with zeroes for what `bytes` lack.
fn vector(bytes: &[u8]) -> Av {
    let mut padded = [0; size_of::<Av>()];
    padded.iter_mut().zip(bytes).for_each(|(to, &from)| *to = from);
    view(&padded)
}

/// Within an InfiniBand subnet, a vector's first segment can do.
fn address_segments(bytes: &[u8]) -> usize {
    if vector(bytes).dqp_dct.get() & EXTENDED_UD_AV == 0 { 1 } else { size_of::<Av>() / SEGMENT }
}

fn address(entry: &mut Entry, bytes: &[u8]) {
    let av = vector(bytes);
    entry.number("qkey", av.qkey.get());
    entry.number("dqp", av.dqp_dct.get() & LOW_24);
    entry.field("rlid", av.rlid.get(), "the peer's LID, or on RoCE the UDP source port");
    if bytes.len() < size_of::<Av>() {
        return;
    }
    entry.number("rmac", av.rmac.iter().fold(0, |mac, &byte| mac << 8 | u64::from(byte)));
    entry.number("tclass", av.tclass);
    let gid = Ipv6Addr::from(av.rgid);
    entry.field("rgid", gid.to_bits() as u64, format!("the low half of {gid}"));
}

/// Only the queue knows its stride, so the entry ends at a terminator or with the bytes.
pub(super) fn receive(entry: &mut Entry, bytes: &[u8]) -> Result<()> {
    /// The longest receive entry is 512 bytes.
    const MOST: usize = 32;
    entry.summary = "receive".into();
    for index in 0..bytes.len().div_ceil(SEGMENT).clamp(1, MOST) {
        let segment: DataSeg = view(&entry.claim(bytes, (index + 1) * SEGMENT)?[index * SEGMENT..]);
        if segment.lkey.get() == INVALID_LKEY {
            entry.field("lkey", INVALID_LKEY, "the end of the list");
            break;
        }
        data_segment(entry, &segment);
    }
    Ok(())
}

fn data_segment(entry: &mut Entry, segment: &DataSeg) {
    match segment.byte_count.get() {
        0 => entry.field("byte_count", 0u32, "2 GiB"),
        bytes => entry.size("byte_count", bytes),
    }
    entry.number("lkey", segment.lkey.get());
    entry.number("addr", segment.addr.get());
}

/// A store of `len` bytes, starting with `first`, at `offset` in the device node.
pub(crate) fn doorbell(offset: u64, first: [u8; 8], len: usize) -> String {
    let (at, word) = (offset as usize % UAR_SIZE, u64::from_be_bytes(first));
    let (high, low) = ((word >> 32) as u32, word as u32);
    if at == CQ_DOORBELL {
        let which = if high & CQ_DB_REQ_NOT_SOL == 0 { "all" } else { "solicited" };
        let (index, sequence) = (high & CQ_CI_MASK, high >> CQ_ARM_SN_SHIFT & 3);
        return format!("mlx5-doorbell: arm for {which}: cqn={low:#x} ci={index:#x} sn={sequence}");
    }
    let how = if len > 8 { format!("BlueFlame of {len} bytes") } else { "send".into() };
    let (qpn, index) = (low >> 8, (high >> 8) as u16);
    format!("mlx5-doorbell: {how}: qpn={qpn:#x} wqe_index={index:#x} register={at:#x}")
}
