//! The parts of the device that a queue pair borrows while it handles one event.

use std::ops::Range;
use std::time::Instant;

use crate::packet::{Header, Kind};
use crate::{
    Access, Counters, Denied, DmaTarget, Host, Path, SendCompletion, SendWqe, Sge, Start, Status,
    sequence,
};

pub struct QpContext<'a, H: Host> {
    pub host: QpHost<'a, H>,
    pub path: &'a Path,
    pub counters: &'a mut Counters,
    /// The send WQE fetched last. One serves the whole device.
    pub wqe: &'a mut SendWqe,
    pub now: Instant,
}

impl<H: Host> QpContext<'_, H> {
    /// The header of a packet to the peer, with no flag raised.
    #[inline]
    pub fn header(&self, number: u64, kind: Kind) -> Header {
        Header {
            pkey: self.path.pkey,
            dest_qp: self.path.dest_qp,
            psn: sequence::psn(number),
            ack_request: false,
            solicited: false,
            ordered: false,
            kind,
        }
    }
}

/// The [`Host`], together with the host's name for one queue pair.
pub struct QpHost<'a, H: Host> {
    pub device: &'a mut H,
    pub qp: H::Qp,
}

impl<H: Host> QpHost<'_, H> {
    #[inline]
    pub fn fetch(&mut self, start: Start, wqe: &mut SendWqe) -> bool {
        wqe.sges.clear();
        wqe.inline.clear();
        (wqe.tag, wqe.operation) = Default::default();
        (wqe.signaled, wqe.fence, wqe.solicited) = (false, false, false);
        wqe.check_sink_late = false;
        wqe.ordered = false;
        self.device.fetch_send(self.qp, start, wqe)
    }

    /// Completes the WQEs from `start` on as flushed, and returns the position after them. A ring
    /// holds at most `depth`, whatever its indices claim.
    pub fn flush_sends(&mut self, mut start: Start, wqe: &mut SendWqe, depth: u32) -> u32 {
        for _ in 0..depth {
            if !self.fetch(start, wqe) {
                break;
            }
            let SendWqe { next, tag, signaled, .. } = *wqe;
            let status = Status::Flushed;
            let position = std::mem::replace(&mut start.position, next);
            let completion = SendCompletion { position, next, tag, signaled, len: 0, status };
            self.device.complete_send(self.qp, completion);
        }
        start.position
    }

    pub fn check(&mut self, sges: &[Sge], access: Access) -> Result<(), Denied> {
        sges.iter().filter(|sge| sge.len > 0).try_for_each(|&Sge { address, len, key }| {
            self.device.check(self.qp, DmaTarget { address, key, access }, len)
        })
    }

    /// Fills `to` with the message's bytes from `offset` on.
    #[inline]
    pub fn gather(&mut self, wqe: &SendWqe, offset: u32, to: &mut [u8]) -> Result<(), Denied> {
        let inline = wqe.inline.get(offset as usize..).unwrap_or_default();
        let (head, tail) = to.split_at_mut(inline.len().min(to.len()));
        head.copy_from_slice(&inline[..head.len()]);
        let offset = offset.saturating_sub(wqe.inline.len() as u32);
        walk(&wqe.sges, offset, tail.len(), Access::LocalRead, |target, part| {
            self.device.read(self.qp, target, &mut tail[part])
        })
    }

    /// Stores `from` as the bytes of a read's or an atomic's result, from `offset` on.
    #[inline]
    pub fn scatter(&mut self, sges: &[Sge], offset: u32, from: &[u8]) -> Result<(), Denied> {
        walk(sges, offset, from.len(), Access::LocalWrite, |target, part| {
            self.device.write(self.qp, target, &from[part])
        })
    }

    /// Stores `from` as a received message's bytes from `offset` on.
    #[inline]
    pub fn scatter_received(
        &mut self,
        sges: &[Sge],
        offset: u32,
        from: &[u8],
    ) -> Result<(), Denied> {
        walk(sges, offset, from.len(), Access::LocalWrite, |target, part| {
            self.device.write_received(self.qp, target, &from[part])
        })
    }
}

#[inline]
pub fn total_len(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.len)).sum()
}

#[inline]
pub fn message_len(wqe: &SendWqe) -> u64 {
    wqe.inline.len() as u64 + total_len(&wqe.sges)
}

/// Visits `len` bytes of a list from `offset` on: each piece's target, and its range among them.
#[inline]
fn walk(
    sges: &[Sge],
    mut offset: u32,
    len: usize,
    access: Access,
    mut visit: impl FnMut(DmaTarget, Range<usize>) -> Result<(), Denied>,
) -> Result<(), Denied> {
    let mut sges = sges.iter();
    let mut done = 0;
    while done < len {
        let sge = sges.next().ok_or(Denied)?;
        if offset < sge.len {
            let end = len.min(done + (sge.len - offset) as usize);
            let address = sge.address.checked_add(offset.into()).ok_or(Denied)?;
            visit(DmaTarget { address, key: sge.key, access }, done..end)?;
            done = end;
        }
        offset = offset.saturating_sub(sge.len);
    }
    Ok(())
}

/// Why a queue pair stopped adding packets to a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It has nothing that may be sent now.
    Idle,
    /// Its next packet needs another batch, or it has done a turn's work that sends nothing.
    Full,
}

/// The queue pair must enter the error state. The cause has been reported already.
#[derive(Debug)]
pub struct Failed;
