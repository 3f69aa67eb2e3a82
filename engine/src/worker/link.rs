//! All that a worker keeps for one peer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bellpull_base::{ErrorExt, error};

use super::aborter::QpAborter;
use super::active::Activity;
use super::backlog::{Backlog, earlier_has_failed};
use super::failover::Failover;
use super::messages::Exchange;
use crate::control::Channel;
use crate::import::Import;
use crate::transport::{Connection, LinkIx, Rails, Statistics, Stopped, Watchdog};
use crate::wire::{Offer, Protocol};
use crate::{Error, ErrorKind, Path, PeerId, Result};

/// A transport connection, with the control channel beside it and the state of the two together.
///
/// The fields that an operation touches come first.
#[repr(C)]
pub struct Link {
    id: PeerId,
    gates: Gates,
    operations: u64,
    pub(super) activity: Activity,
    /// Not next to `operations`, or the compiler merges the two increments into a slower vector add.
    mapped_bytes: u64,
    pub(super) rdma: Connection,
    /// While it is the worker's only link to its peer's engine, and has atomics: the number of its
    /// latest routine one. No other link's can overtake those, so their keys are not recorded.
    pub(super) sole_atomic: Option<u64>,
    state: State,
    path: Path,
    /// It leads to this engine itself.
    pub(super) is_loopback: bool,
    incarnation: u64,
    protocol: Protocol,
    /// What it puts in the peer's accumulate locks: a token in the high half, and a count.
    lock_word: u64,
    errors: u64,
    name: String,
    pub(crate) greeting: Box<[u8]>,
    pub(super) watchdog: Watchdog,
    pub(super) aborter: Option<Arc<QpAborter>>,
    control: Option<Control>,
    /// Present once an operation has been queued.
    pub(super) backlog: Option<Box<Backlog>>,
    /// Present if the worker takes messages.
    pub(super) messages: Option<Box<Exchange>>,
    /// Present if both ends have that option, and there are several lanes.
    pub(super) failover: Option<Box<Failover>>,
    /// It is listed in the worker's chores.
    pub(super) has_chores: bool,
}

/// Each gate holds the peer's incarnation while its way is open, and otherwise 0, which is no engine's.
/// So comparing a key's owner with a gate checks the key, the link's state and the path at once.
#[derive(Default)]
#[repr(C)]
struct Gates {
    /// For copies through a mapping.
    mapping: u64,
    /// For WRs on the primary lane. The second is for operations that could use a mapping instead.
    rdma: [u64; 2],
    /// The link is open, has no failover, and has nothing in its backlog that must go first. If not, all
    /// gates are closed.
    is_plain: bool,
}

enum State {
    Vacant,
    /// Its queue pairs wait for the peer's record. It keeps its own if the user will bring that.
    Offered(Option<Box<Offer>>),
    /// They are connected, and the peer's may not be.
    Answered,
    Open,
    /// It is moving to other NICs, and has no lanes that can post.
    Rerouting,
    Failed {
        why: Error,
        /// It had work in flight.
        lost_work: bool,
    },
}

/// A link's control channel, and what the worker has last seen of it.
struct Control {
    channel: Arc<Channel>,
    /// The peer has said goodbye, and waits for this side's work to end.
    is_departing: bool,
    /// An event that has not been taken says that there are messages.
    has_announced: bool,
}

impl Link {
    pub(super) fn vacant() -> Self {
        Self {
            id: PeerId::NONE,
            gates: Gates::default(),
            operations: 0,
            activity: Activity::default(),
            mapped_bytes: 0,
            rdma: Connection::default(),
            sole_atomic: None,
            state: State::Vacant,
            path: Path::Auto,
            is_loopback: false,
            incarnation: 0,
            protocol: Protocol::default(),
            lock_word: 0,
            errors: 0,
            name: String::new(),
            greeting: Box::default(),
            watchdog: Watchdog::default(),
            aborter: None,
            control: None,
            backlog: None,
            messages: None,
            failover: None,
            has_chores: false,
        }
    }

    pub(super) fn offered(id: PeerId, path: Path) -> Self {
        let name = format!("peer {}", id.index());
        Self { id, path, name, state: State::Offered(None), ..Self::vacant() }
    }

    /// Keeps this end's record until [`take_offer`](Self::take_offer).
    pub(super) fn keep_offer(&mut self, ours: &Offer) {
        if let State::Offered(kept) = &mut self.state {
            *kept = Some(Box::new(ours.clone()));
        }
    }

    pub(super) fn take_offer(&mut self) -> Option<Box<Offer>> {
        match &mut self.state {
            State::Offered(kept) => kept.take(),
            _ => None,
        }
    }

    /// Opens it, once its lanes are joined to those in `theirs`.
    pub(super) fn open(&mut self, theirs: &Offer, protocol: Protocol) {
        if let Some(path) = self.rdma.primary().and_then(|lane| lane.path()) {
            self.name = format!("the peer at {}", path.remote);
        }
        self.incarnation = theirs.incarnation;
        self.set_lock_token(theirs.token);
        self.protocol = protocol;
        self.greeting = theirs.greeting[..].into();
        self.set_state(State::Open);
    }

    pub(super) fn set_lock_token(&mut self, token: u32) {
        self.lock_word = u64::from(token) << 32;
    }

    /// Destroys its queue pairs, and posts nothing until it has others and is [resumed](Self::resume).
    pub(super) fn suspend(&mut self, rails: &mut Rails) -> Stopped {
        self.set_state(State::Rerouting);
        let stopped = self.rdma.stop(rails, false);
        self.aborter = None;
        stopped
    }

    pub(super) fn resume(&mut self) {
        self.set_state(State::Open);
    }

    /// Gives an open link its control channel. Unless the peer `is_connected` already, no work is
    /// posted until the channel says that it is.
    pub(super) fn attach(&mut self, channel: &Arc<Channel>, is_connected: bool) {
        self.name = format!("peer {}", channel.address);
        self.activity.show_in(channel.busy.clone());
        let channel = channel.clone();
        self.control = Some(Control { channel, is_departing: false, has_announced: false });
        if !is_connected {
            self.set_state(State::Answered);
        }
    }

    /// Catches up with its control channel. Tells whether to announce that there are messages.
    pub(super) fn read_channel(&mut self) -> bool {
        let Some(control) = &mut self.control else { return false };
        control.is_departing = control.channel.is_departing();
        let is_news = !control.has_announced && control.channel.has_message();
        control.has_announced |= is_news;
        self.open_if_confirmed();
        is_news
    }

    /// Opens a link that was accepted, if its client has confirmed by now.
    pub(super) fn open_if_confirmed(&mut self) {
        if matches!(self.state, State::Answered) && self.channel().is_some_and(|it| it.is_open()) {
            self.set_state(State::Open);
        }
    }

    /// Lets later messages be announced, now that the user has taken the event for the earlier ones.
    pub(super) fn on_message_event_taken(&mut self) {
        if let Some(control) = &mut self.control {
            control.has_announced = false;
        }
    }

    /// Fails it for good, and destroys its queue pairs. `why` already names the peer.
    pub(super) fn stop(&mut self, rails: &mut Rails, why: Error) -> Stopped {
        let has_failed = why.kind() != ErrorKind::Closed;
        self.errors += u64::from(has_failed);
        self.set_state(State::Failed {
            why,
            lost_work: !self.rdma.is_settled() || self.has_jobs(),
        });
        let stopped = self.rdma.stop(rails, has_failed);
        // The peer's locks are broken once this is gone, so it had to outlive the queue pairs.
        self.aborter = None;
        stopped
    }

    pub(crate) fn set_path(&mut self, path: Path) {
        self.path = path;
        self.update_gates();
    }

    /// As [`Connection::try_fence`].
    pub(super) fn try_fence(&mut self) -> bool {
        let is_fenced = self.rdma.try_fence();
        self.update_gates();
        is_fenced
    }

    /// Lets work take other ways again, if all that came before its fence is placed.
    #[inline(always)]
    pub(super) fn lift_fence(&mut self) {
        if self.rdma.lift_fence() {
            self.update_gates();
        }
    }

    /// Ends what waited for all of its WRs to be placed: a fence, or a peer that has said goodbye.
    #[inline(always)]
    pub(super) fn on_idle(&mut self) {
        self.lift_fence();
        if self.is_departing() {
            self.hang_up_if_done();
        }
    }

    /// Ends the wait of a peer that has said goodbye, unless this end has work left.
    #[cold]
    pub(super) fn hang_up_if_done(&self) {
        let has_work = self.activity.is_active() || self.has_jobs();
        if let Some(channel) = self.channel().filter(|_| self.is_departing() && !has_work) {
            channel.close(crate::session::departed());
        }
    }

    /// Follows a change to its backlog.
    pub(super) fn on_backlog_changed(&mut self) {
        self.update_gates();
        self.channel().inspect(|it| it.has_backlog.store(self.has_jobs(), Ordering::Relaxed));
        self.hang_up_if_done();
    }

    fn set_state(&mut self, state: State) {
        self.state = state;
        self.update_gates();
    }

    fn update_gates(&mut self) {
        let is_plain = self.is_open() && !self.has_waiting_jobs() && self.failover.is_none();
        let gate = |allowed: bool| if is_plain && allowed { self.incarnation } else { 0 };
        self.gates = Gates {
            is_plain,
            mapping: gate(self.path != Path::Rdma && !self.rdma.is_fenced()),
            rdma: [gate(self.path != Path::P2p), gate(self.path == Path::Rdma)],
        };
    }

    /// Whether an operation may be posted with no regard to a backlog.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.gates.is_plain
    }

    /// Whether its backlog has operations that have not ended.
    pub(super) fn has_jobs(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.is_empty())
    }

    /// Whether it has any that are not posted whole.
    pub(crate) fn has_waiting_jobs(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.has_waiting())
    }

    pub(super) fn needs_chores(&self) -> bool {
        let is_alive = self.failure().is_none();
        self.has_jobs()
            || self.messages.as_ref().is_some_and(|exchange| exchange.needs_chores())
            || self.failover.as_ref().is_some_and(|failover| is_alive && failover.needs_chores())
    }

    /// Whether its chores have a deadline, with no WR in flight to keep the worker's timer going.
    pub(super) fn awaits_peer(&self) -> bool {
        self.has_waiting_jobs()
            || self.messages.as_ref().is_some_and(|it| it.is_fetching())
            || !self.may_feed() && self.failure().is_none()
    }

    /// Whether its backlog may be posted.
    pub(super) fn may_feed(&self) -> bool {
        self.is_open() && self.failover.as_ref().is_none_or(|failover| failover.is_steady())
    }

    pub(crate) fn has_failover(&self) -> bool {
        self.failover.is_some()
    }

    pub(super) fn is_rerouting(&self) -> bool {
        matches!(self.state, State::Rerouting)
    }

    /// The failure of a posted operation that has not ended the link, if no flush has reported it.
    pub(crate) fn take_unreported(&mut self) -> Option<Error> {
        self.backlog.as_mut()?.unreported.take()
    }

    /// Fails while there is such a failure, for what must come after every earlier operation.
    pub(crate) fn check_unreported(&self) -> Result<()> {
        let unreported = self.backlog.as_ref().and_then(|backlog| backlog.unreported.as_ref());
        unreported.map_or(Ok(()), |why| Err(earlier_has_failed(why)))
    }

    /// Whether it is open, `key` is its peer's, and a mapping may be used at once.
    #[inline(always)]
    pub(crate) fn admits_mapping(&self, key: &Import) -> bool {
        self.gates.mapping == key.owner
    }

    /// Whether it is open, `key` is its peer's, and RDMA is the way for an operation that
    /// `could_map` the key.
    #[inline(always)]
    pub(crate) fn admits_rdma(&self, key: &Import, could_map: bool) -> bool {
        self.gates.rdma[usize::from(could_map)] == key.owner
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> PeerId {
        self.id
    }

    #[inline(always)]
    pub(super) fn ix(&self) -> LinkIx {
        LinkIx(self.id.index() as u32)
    }

    /// The name by which errors call the peer.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn set_name(&mut self, name: String) {
        self.name = name;
    }

    #[inline(always)]
    pub(crate) fn rdma(&self) -> &Connection {
        &self.rdma
    }

    #[inline(always)]
    pub(crate) fn path(&self) -> Path {
        self.path
    }

    /// That of the peer's engine.
    #[inline(always)]
    pub(crate) fn incarnation(&self) -> u64 {
        self.incarnation
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline(always)]
    pub(crate) fn is_loopback(&self) -> bool {
        self.is_loopback
    }

    pub(crate) fn channel(&self) -> Option<&Arc<Channel>> {
        self.control.as_ref().map(|control| &control.channel)
    }

    pub(crate) fn require_channel(&self) -> Result<&Arc<Channel>> {
        self.channel().ok_or_else(|| {
            error!(Unsupported, "{} has no control connection, so no names or messages", self.name)
                .remedy("connect through a listener")
        })
    }

    /// Checks that the peer is there, and is the engine `owner`.
    #[inline]
    pub(crate) fn check_owner(&self, owner: u64) -> Result<()> {
        self.is_ready()?;
        if owner == self.incarnation { Ok(()) } else { Err(self.foreign_key()) }
    }

    #[cold]
    pub(crate) fn foreign_key(&self) -> Error {
        error!(ForeignKey, "the key is not from {}, or is from before it restarted", self.name)
    }

    #[inline(always)]
    pub(super) fn is_departing(&self) -> bool {
        self.control.as_ref().is_some_and(|control| control.is_departing)
    }

    pub(super) fn is_vacant(&self) -> bool {
        matches!(self.state, State::Vacant)
    }

    pub(super) fn is_offered(&self) -> bool {
        matches!(self.state, State::Offered(_))
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Failed { why, .. } => Some(why),
            _ => None,
        }
    }

    /// Its failure, if it had work in flight then.
    #[inline(always)]
    pub(super) fn loss(&self) -> Option<&Error> {
        match &self.state {
            State::Failed { why, lost_work: true } => Some(why),
            _ => None,
        }
    }

    /// Whether it takes work now, or else why it never will.
    #[inline(always)]
    pub(crate) fn is_ready(&self) -> Result<bool> {
        if self.is_open() { Ok(true) } else { self.why_not_ready().map_or(Ok(false), Err) }
    }

    /// As [`is_ready`](Self::is_ready) for its control connection, which a failover leaves alone.
    pub(super) fn can_talk(&self) -> Result<bool> {
        if matches!(self.state, State::Rerouting) { Ok(true) } else { self.is_ready() }
    }

    #[cold]
    fn why_not_ready(&self) -> Option<Error> {
        match &self.state {
            State::Open | State::Answered => None,
            State::Rerouting => self.failover.as_ref()?.interruption().cloned(),
            State::Failed { why, .. } if why.kind() == ErrorKind::Closed => Some(why.clone()),
            State::Failed { why, .. } => Some(why.clone().with_kind(ErrorKind::PeerFailed)),
            State::Offered(_) | State::Vacant => {
                Some(error!(InvalidInput, "the peer is not connected; give `join` its record"))
            }
        }
    }

    /// What a flush comes to, once that is known.
    #[inline]
    pub(crate) fn flush_result(&self) -> Option<Result<()>> {
        match self.loss() {
            Some(error) => Some(Err(error.clone().uncertain())),
            None => self.rdma.is_settled().then_some(Ok(())),
        }
    }

    /// The lock word for a new hold. Its count lets the target tell many holds from one long one.
    #[inline(always)]
    pub(crate) fn next_lock_word(&mut self) -> u64 {
        let count = (self.lock_word as u32).wrapping_add(1);
        self.lock_word = self.lock_word & !u64::from(u32::MAX) | u64::from(count);
        self.lock_word
    }

    #[inline(always)]
    pub(crate) fn count_operation(&mut self) {
        self.operations += 1;
    }

    #[inline(always)]
    pub(crate) fn count_mapped_bytes(&mut self, bytes: usize) {
        self.mapped_bytes += bytes as u64;
    }

    pub(crate) fn count_error(&mut self) {
        self.errors += 1;
    }

    /// Moves the latest operation to the errors. One through a mapping is counted before its copy,
    /// and fails after it if a revocation came in between.
    #[cold]
    pub(crate) fn recount_as_error(&mut self) {
        self.operations -= 1;
        self.errors += 1;
    }

    pub(super) fn statistics(&self, rails: &Rails) -> Statistics {
        let Self { operations, mapped_bytes: p2p_bytes, errors, .. } = *self;
        Statistics { operations, p2p_bytes, errors, ..self.rdma.statistics(rails) }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(test)]
mod tests;
