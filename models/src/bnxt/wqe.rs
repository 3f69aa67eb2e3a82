//! Reads send and receive entries as the NIC does.

use bellpull_hw_specs::bnxt::{
    self, AVID_MASK, AtomicHdr, HEADER_SLOTS, RdmaHdr, RecvHdr, SLOT, SendHdr, wqe_flag, wqe_type,
};
use bellpull_roce::{Atomic, Destination, Operation, Remote, Route, SendWqe, Sge, Status};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::VARIABLE_SGES;

/// The largest entry of either kind, in bytes.
pub(super) const MAX_SIZE: usize = (HEADER_SLOTS + VARIABLE_SGES as usize) * SLOT;
/// The longest message, in bytes.
const MAX_MESSAGE: u64 = 1 << 30;

/// What is wrong with an entry: the status that reports it, and the reason for the log.
pub(super) type Flaw = (Status, &'static str);

fn require(condition: bool, reason: &'static str) -> Result<(), Flaw> {
    if condition { Ok(()) } else { Err((Status::LocalQpOperation, reason)) }
}

/// How many slots an entry uses. Where its type settles that, Linux does not state it.
pub(super) fn slots(header: SendHdr) -> u8 {
    match (header.wqe_type, header.wqe_size) {
        (wqe_type::LOC_INVAL | wqe_type::FR_PMR, _) => HEADER_SLOTS as u8,
        (wqe_type::ATOMIC_FA | wqe_type::ATOMIC_CS, 0) => HEADER_SLOTS as u8 + 1,
        (_, stated) => stated,
    }
}

/// Splits an entry into its header, and the rest of the slots that it uses.
fn split<Header: FromBytes>(entry: &[u8]) -> Result<(Header, &[u8]), Flaw> {
    let unfit = (Status::LocalQpOperation, "its size is less than a header, or more than its room");
    let slots = slots(SendHdr::read_from_prefix(entry).map_err(|_| unfit)?.0);
    let used = entry.get(..usize::from(slots) * SLOT).ok_or(unfit)?;
    Header::read_from_prefix(used).map_err(|_| unfit)
}

fn sges(slots: &[u8]) -> impl Iterator<Item = Sge> {
    let segments = slots.chunks_exact(SLOT).flat_map(bnxt::Sge::read_from_bytes);
    segments.map(|it| Sge { address: it.va_or_pa.get(), len: it.size.get(), key: it.l_key.get() })
}

/// Parses a send entry, given all the room that it may take.
pub(super) fn parse_send(entry: &[u8], wqe: &mut SendWqe) -> Result<(), Flaw> {
    use wqe_flag::{INLINE, RD_OR_ATOMIC_FENCE, SE, SIGNAL_COMP, UC_FENCE};
    const FENCES: u8 = RD_OR_ATOMIC_FENCE | UC_FENCE;

    let (header, rest) = split::<RdmaHdr>(entry)?;
    let RdmaHdr { flags, imm_data, length, remote_va, remote_key, .. } = header;
    require(flags & !(SIGNAL_COMP | FENCES | SE | INLINE) == 0, "it has an unknown flag")?;
    wqe.signaled = flags & SIGNAL_COMP != 0;
    wqe.fence = flags & FENCES != 0;
    wqe.solicited = flags & SE != 0;

    let remote = Remote { address: remote_va.get(), key: remote_key.get() };
    let AtomicHdr { remote_va, remote_key, swap_data, cmp_data, .. } = transmute!(header);
    let word = Remote { address: remote_va.get(), key: remote_key.get() };
    let (compare, swap) = (cmp_data.get(), swap_data.get());
    wqe.operation = match header.wqe_type {
        wqe_type::SEND => Operation::Send(None),
        wqe_type::SEND_IMM => Operation::Send(Some(imm_data.get())),
        wqe_type::SEND_INVAL => Operation::SendInvalidate(imm_data.get()),
        wqe_type::RDMA_WRITE => Operation::Write(remote, None),
        wqe_type::RDMA_WRITE_IMM => Operation::Write(remote, Some(imm_data.get())),
        wqe_type::RDMA_READ => Operation::Read(remote),
        wqe_type::ATOMIC_FA => Operation::Atomic(word, Atomic::FetchAdd(swap)),
        wqe_type::ATOMIC_CS => Operation::Atomic(word, Atomic::CompareSwap { compare, swap }),
        wqe_type::LOC_INVAL | wqe_type::FR_PMR => {
            wqe.operation = Operation::Local;
            wqe.inline.extend(header.as_bytes());
            return Ok(());
        }
        _ => return Err((Status::LocalQpOperation, "its type is not modelled")),
    };

    if flags & INLINE != 0 {
        let pushes = !matches!(wqe.operation, Operation::Read(_) | Operation::Atomic(..));
        require(pushes, "a read or an atomic has inline data")?;
        require(length.get() as usize <= rest.len(), "its inline data run past its size")?;
        wqe.inline.extend(&rest[..length.get() as usize]);
        return Ok(());
    }
    wqe.sges.extend(sges(rest));
    if let Operation::Atomic(..) = wqe.operation {
        return require(wqe.sges.len() == 1, "an atomic needs one segment");
    }
    let total: u64 = wqe.sges.iter().map(|sge| u64::from(sge.len)).sum();
    if total > MAX_MESSAGE {
        return Err((Status::LocalLength, "it is too long"));
    }
    require(total == u64::from(length.get()), "its length is not that of its segments")
}

/// The same for a UD queue pair, whose address handles are known to `route_of`.
pub(super) fn parse_datagram(
    entry: &[u8],
    route_of: impl FnOnce(u32) -> Option<Route>,
    wqe: &mut SendWqe,
) -> Result<(), Flaw> {
    parse_send(entry, wqe)?;
    require(matches!(wqe.operation, Operation::Send(_)), "a UD queue pair can only send")?;
    let (SendHdr { q_key, dst_qp, avid, .. }, _) = split(entry)?;
    let route = route_of(avid.get() & AVID_MASK);
    wqe.destination = route.map(|route| Destination { route, qp: dst_qp.get(), qkey: q_key.get() });
    require(route.is_some(), "its address handle is gone, or is another protection domain's")
}

/// Parses a receive entry, given all the room that it may take.
pub(super) fn parse_receive(entry: &[u8], to: &mut Vec<Sge>) -> Result<(), Flaw> {
    let (header, rest) = split::<RecvHdr>(entry)?;
    require(header.wqe_type == wqe_type::RECV, "it is not a receive")?;
    require(!rest.is_empty(), "it has no segment, not even an empty one")?;
    to.extend(sges(rest));
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn nothing_is_taken_from_beyond_an_entrys_size(
            start in (0..wqe_type::LOC_INVAL, 0u8..32, 1u8..18),
            length in 0u32..256,
            mut entry in vec(any::<u8>(), 12..=MAX_SIZE),
        ) {
            (entry[0], entry[1], entry[2]) = start;
            entry[8..12].copy_from_slice(&length.to_le_bytes());
            let room = entry.len().min(usize::from(start.2) * SLOT);
            let mut wqe = SendWqe::default();
            if parse_send(&entry, &mut wqe).is_ok() {
                assert!((HEADER_SLOTS + wqe.sges.len()) * SLOT + wqe.inline.len() <= room);
            }
            entry[0] = wqe_type::RECV;
            let mut sges = Vec::new();
            if parse_receive(&entry, &mut sges).is_ok() {
                assert_eq!((HEADER_SLOTS + sges.len()) * SLOT, room);
            }
        }
    }
}
