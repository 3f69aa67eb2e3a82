//! Unreliable-datagram (UD) queue pairs, each of which talks to any number of peers.

use std::fmt;

use super::buffer::ReceiveKey;
use super::post::refuse_if;
use super::queue_pair::{Qp, State};
use super::wr_table::WrSummary;
use super::{
    AbortHandle, AddressHandle, Buffer, Data, Endpoint, Failure, Mtu, Operation, OutgoingPayload,
    PostError, QpId, QueueLimits, Refused, Request, Sender,
};
use crate::Result;
use crate::provider::{Transport, WorkQueues};

/// A UD queue pair, borrowed from the completion queue that owns it.
///
/// A datagram is one packet, and nothing acknowledges it. It may be lost, repeated or overtaken. It
/// is dropped if its Q_Key is wrong, or if no receive is posted. Its sender never hears of that.
///
/// The methods that share a name with those of a [`QueuePair`](super::QueuePair) do the same.
pub struct DatagramQueuePair<'a>(pub(super) &'a mut Qp);

impl DatagramQueuePair<'_> {
    /// The id by which its completion queue knows it.
    pub fn id(&self) -> QpId {
        self.0.id
    }

    /// What a peer needs, beside the Q_Key, in order to [`resolve`](Self::resolve) it.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.site.endpoint
    }

    /// Makes the handle with which to reach a peer's UD queue pair, whose Q_Key is `qkey`. On RoCE
    /// this can block for up to five seconds, while the kernel looks for the peer's MAC address. On
    /// InfiniBand both queue pairs must be in one partition.
    #[doc(alias = "ibv_create_ah")]
    pub fn resolve(&self, remote: &Endpoint, qkey: u32) -> Result<AddressHandle> {
        let (way, vector) = self.0.site.way_to(remote)?;
        self.0.site.partitions.index_for(remote)?;
        AddressHandle::create(self.0, (way.mtu, vector), remote.number, qkey)
    }

    /// As [`resolve`](Self::resolve), for the sender of a datagram. A datagram tells neither its
    /// sender's own Q_Key nor its MTU, so the handle has this end's MTU. It has the
    /// datagram's service level and traffic class, unless the queue pair's settings name them.
    ///
    /// The sender chose its address, so expect errors. On RoCE the kernel looks for its MAC address
    /// only once, which can still block for a second.
    #[doc(alias("ibv_create_ah_from_wc", "ibv_init_ah_from_wc"))]
    pub fn reply_to(&self, sender: &Sender, qkey: u32) -> Result<AddressHandle> {
        AddressHandle::create(self.0, self.0.site.way_back(sender)?, sender.number, qkey)
    }

    /// Posts a [send](Request::send), with or without an immediate, and rings the doorbell. One that
    /// is longer than the handle's [`max_message`](AddressHandle::max_message) is refused.
    #[inline(always)]
    #[doc(alias("ibv_post_send", "ibv_wr_set_ud_addr"))]
    pub fn post<P: OutgoingPayload>(
        &mut self,
        request: Request<P>,
        to: &AddressHandle,
    ) -> Result<(), Refused> {
        self.0.post::<_, _, true>(request, to)
    }

    /// Posts a send, and leaves the doorbell to [`ring_deferred`](Self::ring_deferred) or to the next
    /// [`post`](Self::post).
    #[inline(always)]
    pub fn post_deferred<P: OutgoingPayload>(
        &mut self,
        request: Request<P>,
        to: &AddressHandle,
    ) -> Result<(), Refused> {
        self.0.post::<_, _, false>(request, to)
    }

    /// Rings the doorbell for the sends that were deferred, if any.
    #[inline]
    pub fn ring_deferred(&mut self) {
        self.0.ring_deferred();
    }

    /// Posts a receive, into a [datagram buffer](super::ProtectionDomain::create_datagram_buffers).
    ///
    /// A datagram that is longer than its receive fails the queue pair, though rxe drops it instead
    /// unless the receive is shared. So where strangers can send, make each buffer
    /// [`max_message`](Self::max_message) long.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn post_receive(&mut self, id: u64, into: Buffer) -> Result<(), Refused> {
        let (qp, sge) = (&mut *self.0, into.receive_sge());
        let checked = (ReceiveKey::new(qp.domain_id, Transport::Ud).admit(&into))
            .and_then(|()| refuse_if(sge.len > qp.max_message, PostError::TooLong))
            .and_then(|()| {
                if qp.receive.fits(1) { Ok(()) } else { Err(qp.why_no_room(State::Created)) }
            });
        if let Err(error) = checked {
            return Err(Refused { error, buffer: Some(into) });
        }
        // SAFETY: the queue has room, and takes at least one SGE. Its table keeps the buffer.
        let position = unsafe { qp.queues.post_receive(Data::One(sge), sge.len) };
        let summary = WrSummary::new(Operation::ReceiveDatagram, into.len() as u32, true);
        qp.receive.push(qp.receive.head(), position, id, summary, Some(into));
        Ok(())
    }

    /// The sizes that it was created with.
    pub fn limits(&self) -> QueueLimits {
        self.0.limits
    }

    /// The most bytes in a datagram that it can receive, which is the largest MTU. Most devices
    /// take a datagram that is above their port's MTU, if the link has carried it.
    pub fn max_message(&self) -> u32 {
        Mtu::MAX.bytes()
    }

    /// How many more requests its send queue takes now.
    #[inline(always)]
    pub fn send_room(&self) -> u32 {
        self.0.send.free()
    }

    /// Moves the queue pair to the error state, and so flushes its outstanding requests.
    pub fn abort(&mut self) -> Result<()> {
        self.0.stop()
    }

    /// A handle with which another thread can [`abort`](Self::abort) the queue pair.
    pub fn abort_handle(&self) -> AbortHandle {
        self.0.abort_handle.clone()
    }

    /// The first failed request that was polled, if any.
    pub fn failure(&self) -> Option<Failure> {
        self.0.failure
    }
}

impl fmt::Debug for DatagramQueuePair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatagramQueuePair")
            .field("number", &self.endpoint().number)
            .field("failed", &(self.0.state == State::Failed))
            .field("sends", &self.0.send.outstanding())
            .field("receives", &self.0.receive.outstanding())
            .finish()
    }
}
