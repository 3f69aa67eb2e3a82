//! One end of a connection, from the request to the disconnection.
//!
//! ```text
//! client                                  server
//! Resolving
//! Requesting ──────────── REQ ──────────► Requested
//! Replied    ◄─────────── REP ─────────── Accepted      the queue pair is connected first
//! Established ─────────── RTU ──────────► Established   or at the first message
//! Closing    ──────────── DREQ ─────────► Closed        either end may start
//! Closed     ◄─────────── DREP ───────────
//! ```
//!
//! The connection manager repeats lost messages, and discards repeated and stale ones.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error};

use super::{LOOK_FOR_MESSAGE, LOOK_FOR_REMOVAL, Terms, Wait, address, refusal, rejection, terms};
use crate::provider::cm::{AgreedPath, CmEvent, CmId, Offer, Place, Route};
use crate::verbs::queue_pair::{Lease, Qp, State as QpState};
use crate::verbs::route::Fit;
use crate::verbs::{CompletionQueue, Connection, Device, QpId, QueuePair};
use crate::{Error, ErrorKind, Result};

/// One end of a connection that rdma_cm makes for a queue pair. A client gets it from
/// [`connect`](Self::connect), and a server from a [`Listener`](super::Listener).
///
/// The link carries no data: post on the queue pair as usual. When the link ends or is dropped, the
/// peer is told and the queue pair is [aborted](QueuePair::abort). One that was never connected is
/// left as it was, with its receives, and can try again.
#[derive(Debug)]
#[must_use = "dropping a link ends its connection"]
pub struct Link {
    id: Box<dyn CmId>,
    state: State,
    route: Route,
    private_data: Vec<u8>,
    reject_reason: Option<u16>,
    /// The queue pair, from `connect` or `accept` on.
    qp: Option<(QpId, Lease)>,
    /// Known once the queue pair is connected.
    terms: Option<Terms>,
    was_established: bool,
    device: Device,
    process: Process,
}

#[derive(Debug)]
enum State {
    /// With the private data to send.
    Resolving(Vec<u8>),
    /// The path is known, and the request waits for a call that has the queue pair.
    Resolved(Vec<u8>),
    Requesting,
    /// The reply waits for such a call too.
    Replied(Offer),
    Requested(Offer),
    /// With the count of the queue pair's receives that had ended before.
    Accepted(u64),
    Established,
    Closing,
    Closed,
    Failed(Error),
}

impl Link {
    /// The most private data in [`connect`](Self::connect).
    pub const MAX_CONNECT_DATA: usize = 56;
    /// The most private data in [`accept`](Self::accept).
    pub const MAX_ACCEPT_DATA: usize = 196;
    /// The most private data in [`reject`](Self::reject).
    pub const MAX_REJECT_DATA: usize = 148;

    /// The [reason](Self::reject_reason) if nobody listens at the port.
    pub const REASON_NO_LISTENER: u16 = 8;
    /// The reason if the peer still has a connection to a queue pair of this number.
    pub const REASON_STALE: u16 = 10;
    /// The reason if the peer's program refused, or has ended.
    pub const REASON_REFUSED: u16 = 28;

    /// Starts to connect a new queue pair to the server at `address`. Go on with
    /// [`wait_established`](Self::wait_established) or [`poll_established`](Self::poll_established).
    ///
    /// It blocks only to look a name up. Of several addresses it takes the first for which the
    /// device has one of the same kind.
    #[doc(alias("rdma_connect", "rdma_resolve_addr", "rdma_resolve_route", "rdma_create_ep"))]
    pub fn connect(
        cq: &mut CompletionQueue,
        qp: QpId,
        address: impl ToSocketAddrs,
        private_data: &[u8],
    ) -> Result<Self> {
        check_len("request", private_data, Self::MAX_CONNECT_DATA)?;
        let QueuePair(qp) = cq.qp(qp)?;
        qp.check_unused()?;
        let device = qp.domain.device().clone();
        let (id, route) = address::first_that_works(address, |mut peer| {
            if peer.ip().is_unspecified() || peer.ip().is_multicast() || peer.port() == 0 {
                return Err(error!(InvalidInput, "{peer} is not the address of one server"));
            }
            let source = address::source(&device, &qp.site.port, &qp.site.settings, peer)?;
            if let (SocketAddr::V6(peer), Some(SocketAddr::V6(source))) = (&mut peer, source) {
                peer.set_scope_id(source.scope_id());
            }
            let mut id = device.create_cm_id()?;
            id.resolve(source, peer, &qp.site.settings)
                .map_err(|it| unresolved(&device, peer, it))?;
            let local = source.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
            Ok((id, Route { local, peer, place: Place::EveryDevice }))
        })?;
        let mut link = Self::new(&device, id, route, State::Resolving(private_data.into()));
        link.qp = Some((qp.id, qp.lend()));
        Ok(link)
    }

    pub(super) fn requested(
        device: &Device,
        id: Box<dyn CmId>,
        route: Route,
        offer: Offer,
    ) -> Self {
        let private_data = offer.private_data.clone();
        let mut link = Self::new(device, id, route, State::Requested(offer));
        link.private_data = private_data;
        link
    }

    fn new(device: &Device, id: Box<dyn CmId>, route: Route, state: State) -> Self {
        Self {
            id,
            state,
            route,
            private_data: Vec::new(),
            reject_reason: None,
            qp: None,
            terms: None,
            was_established: false,
            device: device.clone(),
            process: Process::current(),
        }
    }

    /// Accepts a request, and connects a new queue pair to the client's. Post its receives first,
    /// as the client may send at once. Go on as after [`connect`](Self::connect): a request that
    /// is posted before the link is established can reach the client too soon, and be retried.
    ///
    /// A bad argument leaves the request standing. Any other error rejects it.
    #[doc(alias = "rdma_accept")]
    pub fn accept(
        &mut self,
        cq: &mut CompletionQueue,
        qp: QpId,
        private_data: &[u8],
    ) -> Result<()> {
        check_len("reply", private_data, Self::MAX_ACCEPT_DATA)?;
        let request = self.request()?.clone();
        if !cq.device().is(&self.device) {
            return Err(error!(InvalidInput, "the queue pair is not of the listener's `Device`"));
        }
        let QueuePair(qp) = cq.qp(qp)?;
        qp.check_unused()?;
        self.qp = Some((qp.id, qp.lend()));
        let retries = qp.site.settings.retries.unwrap_or(request.retries);
        let terms = Terms { retries, ..Terms::wanted(qp) }.narrowed(&qp.site.settings, &request);
        self.attempt(|link| {
            link.connect_qp(qp, terms)?;
            link.id.accept(&terms.offer(qp, private_data)).map_err(|it| link.lost("accept", it))?;
            link.state = State::Accepted(qp.receive.retired());
            Ok(())
        })
    }

    /// Rejects a request. Dropping the link does so too, with no data.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        check_len("rejection", private_data, Self::MAX_REJECT_DATA)?;
        self.request()?;
        self.attempt(|link| link.id.reject(private_data).map_err(|it| link.lost("reject", it)))?;
        self.end(State::Closed);
        Ok(())
    }

    /// Takes the handshake as far as it goes without waiting, and tells whether it is done. `cq`
    /// owns the queue pair. Once this is true it stays so, even if the link has since ended.
    /// Follow it at once with [`poll_closed`](Self::poll_closed), as the peer may have left.
    ///
    /// With nobody listening the error is `Unreachable`, and for any other
    /// [rejection](Self::reject_reason) `PeerFailed`. The kernel gives a silent peer a minute or
    /// more, and `soft` seven seconds. To give up sooner, drop the link.
    #[doc(alias("rdma_establish", "rdma_notify", "RDMA_CM_EVENT_ESTABLISHED"))]
    pub fn poll_established(&mut self, cq: &mut CompletionQueue) -> Result<bool> {
        if !self.was_established && !matches!(self.state, State::Requested(_)) {
            // A disconnection that waits behind the RTU stays, and keeps the descriptor readable.
            self.take_events_until(|link| link.was_established)?;
        }
        if self.was_established {
            return Ok(true);
        }
        let (Some((qp, lease)), false) = (&self.qp, matches!(self.state, State::Closed)) else {
            return Err(error!(InvalidInput, "the link was not accepted, or was given up"));
        };
        if !lease.is_valid() {
            self.end(State::Failed(stopped()));
            return Err(stopped());
        }
        let QueuePair(qp) = cq.qp(*qp)?;
        self.attempt(|link| link.advance(qp))?;
        Ok(self.was_established)
    }

    /// Sleeps until the handshake is done. After `TimedOut` it goes on, and can be awaited again.
    pub fn wait_established(&mut self, cq: &mut CompletionQueue, timeout: Duration) -> Result<()> {
        let wait = Wait::new(timeout);
        while !self.poll_established(cq)? {
            let is_accepted = matches!(self.state, State::Accepted(_));
            if !wait
                .sleep(&*self.id, if is_accepted { LOOK_FOR_MESSAGE } else { LOOK_FOR_REMOVAL })?
            {
                return Err(self.timed_out(timeout));
            }
            if is_accepted {
                cq.poller.read_ahead();
            }
        }
        Ok(())
    }

    /// Aborts the queue pair and tells the peer, without waiting. Requests in flight are flushed,
    /// so poll their completions first. A handshake that is under way is given up.
    ///
    /// Dropping the link tells the peer once. This repeats itself until the link
    /// [is closed](Self::poll_closed).
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) -> Result<()> {
        self.take_events()?;
        match self.state {
            State::Established => self.attempt(|link| {
                link.release_qp();
                link.state = State::Closing;
                link.id.disconnect().map_err(|cause| link.lost("disconnect", cause))
            }),
            State::Closing => Ok(()),
            _ => {
                self.end(State::Closed);
                Ok(())
            }
        }
    }

    /// Tells, without waiting, whether either end has disconnected and the other has heard.
    ///
    /// The peer's disconnection takes effect here: the call answers it, and aborts the queue pair,
    /// which flushes its receives. So watch the link's descriptor beside the completion queue's,
    /// or give the link to a thread that [waits](Self::wait_closed). A peer whose host dies says
    /// nothing, and shows only as a failed request.
    ///
    /// During the handshake this is false, and leaves all news to
    /// [`poll_established`](Self::poll_established).
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    pub fn poll_closed(&mut self) -> Result<bool> {
        match self.state {
            State::Established | State::Closing | State::Closed | State::Failed(_) => {
                self.take_events()?
            }
            _ => self.check_process()?,
        }
        Ok(matches!(self.state, State::Closed))
    }

    /// Sleeps for up to `timeout` until the link [is closed](Self::poll_closed), and tells whether
    /// it is.
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<bool> {
        let wait = Wait::new(timeout);
        loop {
            self.take_events()?;
            let is_closed = matches!(self.state, State::Closed);
            if is_closed || !wait.sleep(&*self.id, LOOK_FOR_REMOVAL)? {
                return Ok(is_closed);
            }
        }
    }

    /// The private data of the peer's request, reply or rejection, or nothing before that. The wire
    /// carries no length, so it is padded with zeroes to the most that the message holds.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Why the peer rejected the link, if it has, such as [`REASON_STALE`](Self::REASON_STALE).
    /// IBTA 12.6.7.2 lists the reasons.
    #[doc(alias = "RDMA_CM_EVENT_REJECTED")]
    pub fn reject_reason(&self) -> Option<u16> {
        self.reject_reason
    }

    /// What the two ends agreed on, once the queue pair is connected. Of a request that waits for
    /// an answer, the most that the client allows.
    #[doc(alias = "rdma_conn_param")]
    pub fn terms(&self) -> Option<Terms> {
        match &self.state {
            State::Requested(request) => Some(Terms::requested(request)),
            _ => self.terms,
        }
    }

    /// This end's address. A client's has port 0 until its path is known.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.route.local
    }

    /// The peer's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.route.peer
    }

    fn take_events(&mut self) -> Result<()> {
        self.take_events_until(|_| false)
    }

    /// Takes the steps that need no queue pair, until there are no more or the link `is_done`.
    fn take_events_until(&mut self, is_done: fn(&Self) -> bool) -> Result<()> {
        self.check_process()?;
        match &self.state {
            State::Failed(error) => return Err(error.clone()),
            State::Closed => return Ok(()),
            _ => {}
        }
        self.attempt(|link| {
            while let Some(event) = link.id.next_event().map_err(|it| link.lost("hear from", it))? {
                link.handle(event)?;
                if matches!(link.state, State::Closed) || is_done(link) {
                    return Ok(());
                }
            }
            link.device.failure().map_or(Ok(()), Err)
        })
    }

    fn handle(&mut self, event: CmEvent) -> Result<()> {
        let peer = self.route.peer;
        match (event, &mut self.state) {
            (CmEvent::Resolved(outcome), State::Resolving(data)) => {
                self.state = State::Resolved(std::mem::take(data));
                self.route = (outcome.and_then(|()| self.id.route()))
                    .map_err(|cause| unresolved(&self.device, peer, cause))?;
            }
            (CmEvent::Reply(reply), State::Requesting) => {
                self.private_data.clone_from(&reply.private_data);
                self.state = State::Replied(reply);
            }
            (CmEvent::Established, State::Accepted(_)) => self.establish(),
            (CmEvent::Disconnected, state) => {
                // A client disconnects only after its RTU, which may have been lost.
                self.was_established |= matches!(state, State::Accepted(_));
                self.end(State::Closed);
            }
            (CmEvent::Rejected { reason, private_data }, _) => {
                (self.reject_reason, self.private_data) = (Some(reason), private_data);
                return Err(rejection::explain(peer, reason));
            }
            (CmEvent::Unanswered(why), state) => {
                return Err(match state {
                    State::Requesting => error!(Unreachable, "cannot reach {peer}: {why}")
                        .remedy("check that it has an RDMA device at that address"),
                    _ => error!(PeerFailed, "{peer} has stopped answering: {why}"),
                });
            }
            (CmEvent::DeviceRemoved, _) => {
                return Err(error!(DeviceFailed, "{} was removed", self.device.name()));
            }
            // Such as the event for an RTU that a message has overtaken.
            _ => {}
        }
        Ok(())
    }

    /// Takes the steps that need the queue pair.
    fn advance(&mut self, qp: &mut Qp) -> Result<()> {
        if qp.state == QpState::Failed && self.terms.is_none() {
            return Err(stopped());
        }
        match &self.state {
            State::Resolved(data) => {
                let request = Terms::wanted(qp).offer(qp, data);
                self.check_route(qp)?;
                self.id.connect(&request).map_err(|cause| self.refused("connect to", cause))?;
                self.state = State::Requesting;
            }
            State::Replied(reply) => {
                self.connect_qp(qp, Terms::replied(qp, reply)?)?;
                self.id.confirm().map_err(|cause| self.lost("connect to", cause))?;
                self.establish();
            }
            &State::Accepted(before) if qp.has_received_since(before) => {
                // This stops the repeats of the reply. It is refused if the RTU has just come.
                self.id.notify().ok();
                self.establish();
            }
            _ => {}
        }
        Ok(())
    }

    fn check_route(&self, qp: &Qp) -> Result<()> {
        let Place::Port { number, mtu } = self.route.place else {
            let (peer, device) = (self.route.peer.ip(), self.device.name());
            return Err(error!(Unreachable, "the route to {peer} does not leave by {device}")
                .remedy("open the device that it leaves by, as `cm::open_for` does"));
        };
        terms::check_path(qp, number, mtu)
    }

    fn connect_qp(&mut self, qp: &mut Qp, terms: Terms) -> Result<()> {
        self.check_route(qp)?;
        let agreed = self.id.path().map_err(|cause| self.lost("connect to", cause))?;
        if agreed.vector.port != qp.site.port.number {
            qp.move_to(agreed.vector.port)?;
        }
        let path = terms.apply(&qp.site, agreed)?;
        let AgreedPath { local, remote, remote_number, mtu, .. } = agreed;
        qp.connect_by(&path, Connection { local, remote, remote_number, mtu, fit: Fit::Managed })?;
        self.terms = Some(terms);
        Ok(())
    }

    fn establish(&mut self) {
        (self.state, self.was_established) = (State::Established, true);
    }

    /// Runs a step whose failure ends the link.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        step(self).inspect_err(|error| self.end(State::Failed(error.clone())))
    }

    /// The queue pair stops first, so that a peer that hears of the end can rely on it.
    fn end(&mut self, state: State) {
        self.release_qp();
        self.id.close();
        self.state = state;
    }

    fn release_qp(&self) {
        match &self.qp {
            Some((_, lease)) if self.terms.is_some() => lease.abort(),
            Some((_, lease)) => lease.end(),
            None => {}
        }
    }

    fn request(&self) -> Result<&Offer> {
        self.check_process()?;
        match &self.state {
            State::Requested(request) => Ok(request),
            State::Failed(error) => Err(error.clone()),
            _ => Err(error!(InvalidInput, "the link is not a request that waits for an answer")),
        }
    }

    fn check_process(&self) -> Result<()> {
        match self.process.is_current() {
            true => Ok(()),
            false => Err(error!(InvalidInput, "the link was made before a fork")),
        }
    }

    /// The error for a step that the connection manager refused.
    fn refused(&self, action: &str, cause: io::Error) -> Error {
        refusal(&self.device, format_args!("{action} {}", self.route.peer), cause)
    }

    /// The same, once the peer has a part in it. We take each step only in its turn, so if it is
    /// invalid, a rejection or a timeout has ended the connection meanwhile. An event may say how.
    fn lost(&mut self, action: &str, cause: io::Error) -> Error {
        let error = self.refused(action, cause);
        if error.raw_os_error() != Some(libc::EINVAL) {
            return error;
        }
        while let Ok(Some(event)) = self.id.next_event() {
            if let Err(why) = self.handle(event) {
                return why;
            }
        }
        error!(PeerFailed, "{} has given the connection up", self.route.peer)
    }

    fn timed_out(&self, timeout: Duration) -> Error {
        let awaited = match self.state {
            State::Resolving(_) | State::Resolved(_) => "a path to",
            State::Accepted(_) => "a confirmation from",
            _ => "an answer from",
        };
        error!(TimedOut, "waited {timeout:?} for {awaited} {}", self.route.peer)
    }
}

impl AsFd for Link {
    /// The descriptor that is readable when [`poll_established`](Self::poll_established), or after
    /// that [`poll_closed`](Self::poll_closed), is worth calling. Do not read it.
    ///
    /// Call `poll_closed` once as soon as the link is established, without waiting for this. If the
    /// client's confirmation is lost, its disconnection is both events in one.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.end(State::Closed);
        }
    }
}

fn check_len(message: &str, data: &[u8], most: usize) -> Result<()> {
    match data.len() {
        len if len > most => {
            Err(error!(InvalidInput, "{len} bytes of private data; a {message} holds {most}"))
        }
        _ => Ok(()),
    }
}

fn stopped() -> Error {
    error!(InvalidInput, "the queue pair was stopped during the handshake")
}

fn unresolved(device: &Device, peer: SocketAddr, cause: io::Error) -> Error {
    let error = refusal(device, format_args!("find a path to {}", peer.ip()), cause);
    match error.kind() {
        ErrorKind::DeviceFailed | ErrorKind::Exhausted | ErrorKind::PermissionDenied => error,
        _ => error.with_kind(ErrorKind::Unreachable).remedy("try to ping it from this device"),
    }
}
