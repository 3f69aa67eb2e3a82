//! Posting work requests (WRs): the checks and the bookkeeping around a provider's WQE writes.
//!
//! A post checks the WR against the queue pair's limits, has the provider write the WQE and ring
//! the doorbell, and records the WR in the queue's [`WrTable`].
//!
//! All of this is inlined, so that a WR's opcode, flags and length fold to constants, and each
//! check that cannot fail disappears.

use std::fmt;
use std::mem::ManuallyDrop;

use bellpull_base::ErrorExt;

use super::queue_pair::{Qp, State};
use super::wr_table::{WrSummary, WrTable};
use super::{Buffer, Data, IncomingPayload, Operation, Payload, QueuePair, Request, Sge};
use crate::dispatch::AnyWorkQueues;
use crate::hint::{cold, out_of_line};
use crate::provider::{WorkQueues, Wqe};
use crate::{Error, ErrorKind};

/// Why a post was refused. Nothing was posted, and the queue pair is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PostError {
    /// As many requests are outstanding as the queue's depth. Poll, then try again.
    QueueFull,
    /// The queue pair is not connected yet.
    NotConnected,
    /// The queue pair has failed, and takes nothing until it is reset.
    Failed,
    /// The slice is longer than the queue pair's inline limit.
    InlineTooLong,
    /// There are more segments than the queue pair's limit.
    TooManySegments,
    /// The request is longer than the port's largest message, or the datagram than the path's MTU.
    TooLong,
    /// The memory is registered in another protection domain.
    WrongDomain,
    /// An atomic's remote address is not a multiple of 8.
    Misaligned,
    /// An atomic's local memory is not one segment of 8 bytes.
    AtomicSize,
    /// The device has no atomics.
    NoAtomics,
    /// The request is [strongly ordered](Request::strongly_ordered), and the device cannot do that.
    NoStrongOrder,
    /// The queue pair takes its receives from a shared queue.
    SharedReceives,
    /// A UD queue pair can only send.
    NotASend,
    /// The address handle was made in another protection domain, or for another port.
    WrongAddressHandle,
    /// A datagram's receive was given an ordinary buffer, or a reliable connection's shared queue a
    /// [datagram buffer](super::ProtectionDomain::create_datagram_buffers).
    WrongPool,
}

/// A refused post. `?` turns it into an [`Error`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// Why it was refused.
    pub error: PostError,
    /// The buffer that the request held.
    pub buffer: Option<Buffer>,
}

impl QueuePair<'_> {
    /// Posts a request to the send queue, and rings the doorbell.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post<P: Payload>(&mut self, request: Request<P>) -> Result<(), Refused> {
        self.0.post::<_, _, true>(request, Connected)
    }

    /// Posts a request, and leaves the doorbell to [`ring_deferred`](Self::ring_deferred) or to the
    /// next [`post`](Self::post). It is a [`Batch`] that needs no borrow, for requests that come
    /// from separate calls.
    ///
    /// The request is outstanding at once, and takes its place in the queue. But the device need
    /// not start it before the doorbell, so ring before you wait for its completion. A post that
    /// is refused with [`QueueFull`](PostError::QueueFull) rings, so that polling makes room.
    #[inline(always)]
    pub fn post_deferred<P: Payload>(&mut self, request: Request<P>) -> Result<(), Refused> {
        self.0.post::<_, _, false>(request, Connected)
    }

    /// Rings the doorbell for the requests that were [deferred](Self::post_deferred) since the last
    /// doorbell. If there are none, the call is harmless.
    #[inline]
    pub fn ring_deferred(&mut self) {
        self.0.ring_deferred();
    }

    /// Starts a batch, whose requests share one doorbell.
    #[inline(always)]
    #[doc(alias = "ibv_wr_start")]
    pub fn batch(&mut self) -> Batch<'_> {
        Batch { inline: self.0.limits.inline, qp: self.0, written: false }
    }

    /// Posts a receive, for a send or a write with immediate from the peer. This works before the
    /// queue pair is connected.
    #[inline(always)]
    #[doc(alias("ibv_post_recv", "ibv_recv_wr"))]
    pub fn post_receive<P: IncomingPayload>(&mut self, id: u64, into: P) -> Result<(), Refused> {
        let qp = &mut *self.0;
        let checked = qp.measure(&into, 0, qp.limits.receive_segments).and_then(|len| {
            if qp.receive.fits(1) { Ok(len) } else { Err(qp.why_no_room(State::Created)) }
        });
        let len = match checked {
            Ok(len) => len,
            Err(error) => return Err(Refused { error, buffer: into.into_buffer() }),
        };
        note_borrows(&qp.receive, qp.receive.head(), into.data());
        // SAFETY: the queue has room, and the SGEs are within its limit. The memory outlives the
        // WR, for the reasons given in `submit`.
        let position = unsafe { qp.queues.post_receive(into.data(), len) };
        let summary = WrSummary::new(Operation::Receive, len, true);
        qp.receive.push(qp.receive.head(), position, id, summary, into.into_buffer());
        Ok(())
    }
}

/// Requests that share one doorbell, which rings when the batch is dropped.
#[must_use = "an empty batch does nothing"]
pub struct Batch<'a> {
    qp: &'a mut Qp,
    /// A copy of the queue pair's inline limit. The compiler can see that a copy does not change,
    /// and so checks a length once for a whole loop.
    inline: u32,
    written: bool,
}

impl Batch<'_> {
    /// Adds a request. If it is refused, the earlier ones still stand.
    #[inline(always)]
    pub fn post<P: Payload>(&mut self, request: Request<P>) -> Result<(), Refused> {
        let posted = self.qp.submit::<_, _, false>(request, Connected, self.inline);
        match posted {
            Ok(()) => self.written = true,
            Err(Refused { error: PostError::QueueFull, .. }) if self.qp.is_jammed() => {
                self.written = true;
            }
            Err(_) => {}
        }
        posted
    }

    /// Rings the doorbell, as dropping it would.
    #[inline(always)]
    #[doc(alias = "ibv_wr_complete")]
    pub fn ring(self) {
        // Not a plain drop: the compiler does not inline a drop that it also needs for unwinding.
        ManuallyDrop::new(self).ring_if_written();
    }

    #[inline(always)]
    fn ring_if_written(&mut self) {
        if self.written {
            self.qp.queues.ring_send();
        }
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring_if_written();
    }
}

/// Where a request goes, and what it takes to get there.
pub(super) trait Addressee: Copy {
    /// Checks a request whose length is known.
    fn admit(self, qp: &Qp, wqe: &Wqe) -> Result<(), PostError>;

    /// Keeps whatever stands for the addressee alive until the WR with this `number` has retired.
    fn note_borrow(self, table: &WrTable, number: u64);

    /// Writes the WQE, and rings the doorbell if `RING`.
    ///
    /// # Safety
    ///
    /// As for [`WorkQueues::write_send`], and the borrow must have been noted.
    unsafe fn write<const RING: bool>(
        self,
        queues: &mut AnyWorkQueues,
        wqe: Wqe,
        data: Data<'_>,
    ) -> u32;
}

/// The peer of a reliable connection.
#[derive(Clone, Copy)]
struct Connected;

impl Addressee for Connected {
    #[inline(always)]
    fn admit(self, _: &Qp, _: &Wqe) -> Result<(), PostError> {
        Ok(())
    }

    #[inline(always)]
    fn note_borrow(self, _: &WrTable, _: u64) {}

    #[inline(always)]
    unsafe fn write<const RING: bool>(
        self,
        queues: &mut AnyWorkQueues,
        wqe: Wqe,
        data: Data<'_>,
    ) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { if RING { queues.post_send(wqe, data) } else { queues.write_send(wqe, data) } }
    }
}

impl Qp {
    /// Posts one WR that is in no batch, and rings the doorbell if `RING`.
    #[inline(always)]
    pub fn post<P: Payload, A: Addressee, const RING: bool>(
        &mut self,
        request: Request<P>,
        to: A,
    ) -> Result<(), Refused> {
        let posted = self.submit::<P, A, RING>(request, to, self.limits.inline);
        if let Err(Refused { error: PostError::QueueFull, .. }) = posted
            && self.is_jammed()
        {
            self.ring_deferred();
        }
        posted
    }

    /// Posts one WR to the send queue, and rings the doorbell if `RING`.
    #[inline(always)]
    fn submit<P: Payload, A: Addressee, const RING: bool>(
        &mut self,
        Request { mut wqe, id, payload }: Request<P>,
        to: A,
        inline: u32,
    ) -> Result<(), Refused> {
        let (reported, number) = (wqe.signaled || payload.owned_in().is_some(), self.send.head());
        (wqe.signaled, wqe.number) = (reported, number as u32);
        let fills_the_queue = match self.admit(&mut wqe, &payload, to, inline) {
            Ok(fills) => fills,
            Err(error) => return Err(Refused { error, buffer: payload.into_buffer() }),
        };
        let data = payload.data();
        note_borrows(&self.send, number, data);
        to.note_borrow(&self.send, number);
        let queues = &mut self.queues;
        // SAFETY: `admit` checked that the queue has room, and that the data is within its limits.
        // The memory outlives the WR: a `Buffer` moves into the `WrTable`, `note_borrows` defers
        // the freeing of borrowed memory, and whoever called `from_raw` vouches for raw memory.
        let position = unsafe {
            if fills_the_queue {
                // Only a CQE frees room in the send queue, so the WR that fills the queue must be
                // signaled. It is written out of line, so that the flags of all other WRs stay
                // constants.
                data.out_of_line(move |data| {
                    to.write::<RING>(queues, Wqe { signaled: true, ..wqe }, data)
                })
            } else {
                to.write::<RING>(queues, wqe, data)
            }
        };
        let summary = WrSummary::new(wqe.operation, wqe.len, reported);
        self.send.push(number, position, id, summary, payload.into_buffer());
        Ok(())
    }

    /// Checks a WR, and fills in `wqe.len`. Returns true if the WR is unsignaled and takes the last
    /// free place in the send queue.
    ///
    /// Room is checked last. So a WR that can never be posted gets its own error even when the
    /// queue is full, and the caller does not retry it.
    #[inline(always)]
    fn admit(
        &self,
        wqe: &mut Wqe,
        payload: &impl Payload,
        to: impl Addressee,
        inline: u32,
    ) -> Result<bool, PostError> {
        if wqe.strongly_ordered {
            refuse_if(!self.strong_order, PostError::NoStrongOrder)?;
        }
        wqe.len = self.measure(payload, inline, self.limits.send_segments)?;
        to.admit(self, wqe)?;
        if matches!(wqe.operation, Operation::FetchAdd | Operation::CompareSwap) {
            refuse_if(!self.atomics, PostError::NoAtomics)?;
            refuse_if(!wqe.remote.address.is_multiple_of(8), PostError::Misaligned)?;
            let is_one = matches!(payload.data(), Data::One(_) | Data::Many([_]));
            refuse_if(wqe.len != 8 || !is_one, PostError::AtomicSize)?;
        }
        if self.send.fits(if wqe.signaled { 1 } else { 2 }) {
            return Ok(false);
        }
        cold();
        let is_last = !wqe.signaled && out_of_line(|| self.send.fits(1));
        if is_last { Ok(true) } else { Err(self.why_no_room(State::Connected)) }
    }

    /// Checks the payload against the queue pair's limits and protection domain. Returns its
    /// length.
    #[inline(always)]
    fn measure(
        &self,
        payload: &impl Payload,
        inline: u32,
        max_sges: u32,
    ) -> Result<u32, PostError> {
        let foreign =
            |sge: &Sge<'_>| sge.used_by.is_some_and(|used_by| used_by.domain != self.domain_id);
        let len = match payload.data() {
            Data::Inline(bytes) => {
                refuse_if(bytes.len() > inline as usize, PostError::InlineTooLong)?;
                return Ok(bytes.len() as u32);
            }
            Data::One(sge) => {
                let owned_elsewhere = payload.owned_in().is_some_and(|id| id != self.domain_id);
                refuse_if(owned_elsewhere || foreign(&sge), PostError::WrongDomain)?;
                u64::from(sge.len)
            }
            Data::Many(sges) => {
                refuse_if(sges.len() > max_sges as usize, PostError::TooManySegments)?;
                refuse_if(sges.iter().any(foreign), PostError::WrongDomain)?;
                sges.iter().map(|sge| u64::from(sge.len)).sum()
            }
        };
        refuse_if(len > self.max_message.into(), PostError::TooLong)?;
        Ok(len as u32)
    }

    #[inline(never)]
    pub fn ring_deferred(&mut self) {
        if self.may_have_deferred() {
            self.queues.ring_send();
        }
    }

    #[inline(always)]
    fn may_have_deferred(&self) -> bool {
        self.send.outstanding() > 0 && self.queues.may_ring_send()
    }

    /// Whether a full send queue needs a doorbell, since deferred WRs would never complete and make
    /// room. It says so only once, however often the caller tries again.
    #[cold]
    fn is_jammed(&mut self) -> bool {
        let head = self.send.head();
        std::mem::replace(&mut self.head_when_full, head) != head && self.may_have_deferred()
    }

    /// Why a `WrTable` refused a post. `needed` is the first state in which its queue takes posts.
    #[cold]
    pub fn why_no_room(&self, needed: State) -> PostError {
        match self.state {
            _ if needed == State::Created && self.srq.is_some() => PostError::SharedReceives,
            State::Failed => PostError::Failed,
            State::Created if needed == State::Connected => PostError::NotConnected,
            _ => PostError::QueueFull,
        }
    }
}

/// Keeps the memory that the next WR borrows from being freed before that WR has retired.
#[inline(always)]
fn note_borrows(table: &WrTable, number: u64, data: Data<'_>) {
    data.for_each_sge(|sge| {
        if let Some(used_by) = sge.used_by {
            table.note_borrow(number, used_by);
        }
    });
}

#[inline(always)]
pub(super) fn refuse_if(condition: bool, error: PostError) -> Result<(), PostError> {
    if condition {
        cold();
        return Err(error);
    }
    Ok(())
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::QueueFull => "the queue is full; poll for completions, or make it deeper",
            Self::NotConnected => "the queue pair is not connected yet",
            Self::Failed => "the queue pair has failed; its `failure` says why",
            Self::InlineTooLong => {
                "the slice is above the queue pair's inline limit; raise that, or post a buffer"
            }
            Self::TooManySegments => "the request has more segments than the queue pair's limit",
            Self::TooLong => {
                "the request is longer than the port's largest message, or the datagram than the \
                 path's MTU; split it"
            }
            Self::WrongDomain => {
                "the memory and the queue pair are in different protection domains"
            }
            Self::Misaligned => "an atomic's remote address must be a multiple of 8",
            Self::AtomicSize => "an atomic's result needs one segment of exactly 8 bytes",
            Self::SharedReceives => "the queue pair has a shared receive queue; post to that",
            Self::NotASend => "a UD queue pair can only send; RDMA and atomics need a connection",
            Self::WrongAddressHandle => {
                "the address handle belongs to another protection domain or port than the queue pair"
            }
            Self::WrongPool => {
                "datagrams are received into buffers from `create_datagram_buffers`, and a shared \
                 queue of connections takes those from `create_buffers`"
            }
            Self::NoAtomics => "the device has no atomic operations",
            Self::NoStrongOrder => {
                "the device has no strong ordering; post a read, and then fence the write"
            }
        })
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    #[cold]
    fn from(error: PostError) -> Self {
        let kind = match error {
            PostError::QueueFull => ErrorKind::QueueFull,
            PostError::Failed => ErrorKind::PeerFailed,
            PostError::Misaligned => ErrorKind::Misaligned,
            PostError::NoAtomics | PostError::NoStrongOrder => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<Refused> for Error {
    #[inline]
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refused {}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("queue_pair", &self.qp.id).finish_non_exhaustive()
    }
}
