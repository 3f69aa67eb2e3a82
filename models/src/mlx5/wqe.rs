//! Reads a send entry as the NIC does.

use std::fmt::Debug;

use bellpull_hw_specs::mlx5::{
    AtomicSeg, Av, CtrlSeg, DS_MASK, DataSeg, EXTENDED_UD_AV, FENCE_MODE_MASK, INLINE_SEG,
    INVALID_LKEY, InlDataSeg, RaddrSeg, SEGMENT, SEND_WQE_BB, STRONG_ORDERING, ctrl, opcode,
};
use bellpull_roce::{
    Atomic, Destination, Operation, Path, RecvWqe, Remote, Route, SendWqe, Sge, Status,
};
use zerocopy::{FromBytes, IntoBytes};

use super::MAX_MESSAGE;
use crate::nic::Dma;

/// What is wrong with an entry: the status that reports it, and the reason for the log.
pub(super) type Flaw = (Status, &'static str);

/// The port's tables, by which a datagram's address vector becomes a path.
pub(super) trait Router: Debug + Send + Sync {
    fn path(&self, av: &Av) -> Result<Path, &'static str>;
}

pub(super) fn require(condition: bool, reason: &'static str) -> Result<(), Flaw> {
    if condition { Ok(()) } else { Err((Status::LocalQpOperation, reason)) }
}

/// The fields of a control segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Control(pub(super) CtrlSeg);

impl Control {
    /// As much of one as a doorbell carries.
    pub(super) fn of_doorbell(doorbell: &[u8; 8]) -> Self {
        let mut control = CtrlSeg::default();
        control.as_mut_bytes()[..8].copy_from_slice(doorbell);
        Self(control)
    }

    pub(super) fn opcode(self) -> u8 {
        self.0.opmod_idx_opcode.get() as u8
    }

    pub(super) fn counter(self) -> u16 {
        (self.0.opmod_idx_opcode.get() >> 8) as u16
    }

    pub(super) fn qpn(self) -> u32 {
        self.0.qpn_ds.get() >> 8
    }

    /// The entry's size in bytes.
    pub(super) fn size(self) -> usize {
        (self.0.qpn_ds.get() & DS_MASK) as usize * SEGMENT
    }

    /// How much of the ring it takes. Even one that claims no size takes a block.
    pub(super) fn blocks(self) -> u16 {
        self.size().div_ceil(SEND_WQE_BB).max(1) as u16
    }

    pub(super) fn ring_bytes(self) -> usize {
        usize::from(self.blocks()) * SEND_WQE_BB
    }

    pub(super) fn signaled(self) -> bool {
        self.0.fm_ce_se & ctrl::CQ_UPDATE != 0
    }
}

/// A data segment, whose byte count has no zero.
pub(super) fn sge(segment: DataSeg) -> Sge {
    let len = match segment.byte_count.get() & !INLINE_SEG {
        0 => 1 << 31,
        len => len,
    };
    Sge { address: segment.addr.get(), len, key: segment.lkey.get() }
}

/// Reads the data segments of a receive entry, up to the key that ends them early.
pub(super) fn scatter_list(entry: &Dma, wqe: &mut RecvWqe) {
    let segments = (0..entry.len()).step_by(SEGMENT).map(|at| entry.get(at));
    wqe.sges.extend(segments.take_while(|it: &DataSeg| it.lkey != INVALID_LKEY).map(sge));
}

pub(super) fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, Flaw> {
    let short = (Status::LocalQpOperation, "its ds leaves no room for a segment that it needs");
    let (segment, after) = T::read_from_prefix(rest).map_err(|_| short)?;
    *rest = after;
    Ok(segment)
}

fn take_remote(rest: &mut &[u8]) -> Result<Remote, Flaw> {
    take(rest).map(|it: RaddrSeg| Remote { address: it.raddr.get(), key: it.rkey.get() })
}

/// Takes a datagram's address vector. Within an InfiniBand subnet its first segment can do.
fn take_destination(rest: &mut &[u8], router: &dyn Router) -> Result<Destination, Flaw> {
    let mut av = Av::default();
    av.as_mut_bytes()[..SEGMENT].copy_from_slice(&take::<[u8; SEGMENT]>(rest)?);
    if av.dqp_dct.get() & EXTENDED_UD_AV != 0 {
        av.as_mut_bytes()[SEGMENT..].copy_from_slice(&take::<[u8; 2 * SEGMENT]>(rest)?);
    }
    let path = router.path(&av).map_err(|reason| (Status::LocalQpOperation, reason))?;
    Ok(Destination { route: Route::from(&path), qp: path.dest_qp, qkey: av.qkey.get() })
}

/// Takes the control segment of the entry at `counter` of queue `qpn`.
pub(super) fn take_control(rest: &mut &[u8], qpn: u32, counter: u16) -> Result<Control, Flaw> {
    let control = Control(take(rest)?);
    let CtrlSeg { opmod_idx_opcode, qpn_ds, signature, dci_stream_channel_id, .. } = control.0;
    require(control.qpn() == qpn, "it names another queue pair")?;
    require(control.counter() == counter, "its index is not its place in the ring")?;
    require(opmod_idx_opcode.get() >> 24 == 0, "it has an opcode modifier")?;
    require(qpn_ds.get() & 0xff & !DS_MASK == 0, "its ds overflows six bits")?;
    require(signature == 0 && dci_stream_channel_id == 0, "control bytes 8 to 10 are not zero")?;
    Ok(control)
}

/// Parses the `rest` of a queue pair's entry. Only a UD queue pair has a `router`.
pub(super) fn parse(
    control: Control,
    mut rest: &[u8],
    router: Option<&dyn Router>,
    wqe: &mut SendWqe,
) -> Result<(), Flaw> {
    let (CtrlSeg { fm_ce_se, imm, .. }, rest) = (control.0, &mut rest);
    // The small fence of mode 1 orders only key updates. Modes 2 to 4 wait for reads and atomics,
    // and only mode 3 for writes too.
    let fence_mode = fm_ce_se >> 5;
    require(fence_mode <= 4, "its fence mode is reserved")?;

    wqe.fence = fence_mode >= 2;
    wqe.ordered = fm_ce_se & FENCE_MODE_MASK == STRONG_ORDERING;
    wqe.solicited = fm_ce_se & ctrl::SOLICITED != 0;
    // A ConnectX sends a read or an atomic without looking at its lkey.
    wqe.check_sink_late = true;

    wqe.operation = match control.opcode() {
        opcode::NOP => Operation::Nop,
        opcode::SEND => Operation::Send(None),
        opcode::SEND_IMM => Operation::Send(Some(imm.get())),
        opcode::SEND_INVAL => Operation::SendInvalidate(imm.get()),
        opcode::UMR => {
            // The key, and then the segments that `umr::execute` reads when their turn comes.
            wqe.inline.extend(imm.as_bytes().iter().chain(*rest));
            Operation::Local
        }
        opcode::RDMA_WRITE => Operation::Write(take_remote(rest)?, None),
        opcode::RDMA_WRITE_IMM => Operation::Write(take_remote(rest)?, Some(imm.get())),
        opcode::RDMA_READ => Operation::Read(take_remote(rest)?),
        opcode::ATOMIC_FA => {
            let (word, AtomicSeg { swap_add, .. }) = (take_remote(rest)?, take(rest)?);
            Operation::Atomic(word, Atomic::FetchAdd(swap_add.get()))
        }
        opcode::ATOMIC_CS => {
            let (word, AtomicSeg { swap_add, compare }) = (take_remote(rest)?, take(rest)?);
            let (compare, swap) = (compare.get(), swap_add.get());
            Operation::Atomic(word, Atomic::CompareSwap { compare, swap })
        }
        _ => return Err((Status::LocalQpOperation, "its opcode is not modelled")),
    };

    if let Some(router) = router.filter(|_| wqe.operation != Operation::Nop) {
        require(matches!(wqe.operation, Operation::Send(_)), "a UD queue pair can only send")?;
        wqe.destination = Some(take_destination(rest, router)?);
    }
    match wqe.operation {
        Operation::Send(_) | Operation::SendInvalidate(_) | Operation::Write(..) => {
            take_data(rest, true, wqe)?
        }
        Operation::Read(_) => take_data(rest, false, wqe)?,
        Operation::Atomic(..) => {
            take_data(rest, false, wqe)?;
            require(wqe.sges.len() == 1, "an atomic needs one data segment")?;
        }
        Operation::Nop | Operation::Local | Operation::Invalid(_) => {}
    }
    let len: u64 = wqe.sges.iter().map(|sge| u64::from(sge.len)).sum();
    if len + wqe.inline.len() as u64 > MAX_MESSAGE {
        return Err((Status::LocalLength, "it is too long (a byte count of 0 means 2 GiB)"));
    }
    Ok(())
}

/// Takes the rest of an entry: inline segments, and then data segments.
pub(super) fn take_data(rest: &mut &[u8], may_inline: bool, wqe: &mut SendWqe) -> Result<(), Flaw> {
    while let Ok((InlDataSeg { byte_count }, after)) = InlDataSeg::read_from_prefix(rest) {
        if byte_count.get() & INLINE_SEG == 0 {
            wqe.sges.push(sge(take(rest)?));
            continue;
        }
        let len = (byte_count.get() & !INLINE_SEG) as usize;
        require(may_inline, "a read or an atomic has inline data")?;
        require(wqe.sges.is_empty(), "inline data follow a data segment")?;
        require(len <= after.len(), "its inline data run past its ds")?;
        wqe.inline.extend(&after[..len]);
        *rest =
            rest.get((size_of::<InlDataSeg>() + len).next_multiple_of(SEGMENT)..).unwrap_or(&[]);
    }
    Ok(())
}
