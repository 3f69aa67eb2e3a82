//! A worker's connection to one peer.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bellpull_providers::error;

use super::Statistics;
use super::atomic_order::KeyId;
use super::failure::Silence;
use super::lane::Lane;
use crate::control::{Channel, Inbox, Notice};
use crate::memory::Holder;
use crate::verbs::{Region, Registration};
use crate::wire::{Offer, Protocol};
use crate::{Error, Path, PeerId, Result, lock};

/// The places in a mailbox. The peer writes how many wakes it has room for, and proofs read that
/// word at the peer into the one that nobody looks at. The next is the source of this end's count.
/// Fetched words follow, one for each place in the send queue.
pub(crate) const WAKES_ALLOWED: usize = 0;
pub(crate) const DISCARD: usize = 64;
pub(crate) const WAKES_GRANTED: usize = 72;
pub(crate) const FETCHED: usize = 128;

/// What an operation touches comes first.
#[repr(C)]
pub(crate) struct Link {
    pub id: PeerId,
    /// The peer's incarnation while mapped keys need no other check, and otherwise 0.
    pub direct_for: u64,
    /// Apart from the count of bytes: as one vector, the two would take far longer to update.
    pub operations: u64,
    /// As `direct_for`, for inline writes on the first lane.
    pub posted_for: u64,
    pub direct_bytes: u64,
    /// Its place in the worker's list, while it has work that is not known to be complete.
    pub active: Option<usize>,
    /// It failed with such work.
    pub lost: bool,
    /// The first leads to the peer's first device, and carries atomics, signals and short
    /// transfers. A link that has failed has none.
    pub lanes: Vec<Lane>,
    pub state: State,
    pub incarnation: u64,
    pub protocol: Protocol,
    pub path: Path,
    /// Until this request of the first lane is visible, nothing may take another way.
    pub fence: u64,
    /// The latest write on the first lane that the peer may place out of order.
    pub relaxed: u64,
    /// The lanes on which the present operation has posted, as bits.
    pub touched: u16,
    /// The bytes of bounce buffers that it holds.
    pub bounced: usize,
    pub max_request: usize,
    /// The most bytes that a request carries itself.
    pub inline: usize,
    /// It is in the worker's list of those that need a proof.
    pub unproven: bool,
    /// The peer has said goodbye, and waits for this side's work to end.
    pub departing: bool,
    /// An event says that it has messages.
    pub announced: bool,
    pub silence: Option<Silence>,
    pub wakes: WakeCounts,
    /// With what it holds the peer's accumulate locks: a token, and a count below it.
    pub lock_word: u64,
    pub errors: u64,
    /// The traffic of its lanes, once they are gone.
    pub past: Statistics,
    pub questions: u64,
    pub name: String,
    pub channel: Option<Arc<Channel>>,
    pub mailbox: Option<Mailbox>,
    pub switch: Option<Arc<Switch>>,
    /// This end's record, until `join` brings the peer's.
    pub offer: Option<Box<Offer>>,
    /// Its atomics in flight, oldest first: the number of each request, and its key.
    pub atomics: VecDeque<(u64, KeyId)>,
}

pub(crate) enum State {
    Vacant,
    /// Its queue pairs wait for the peer's record.
    Offered,
    /// They are connected, and the peer's may not be.
    Answered,
    Open,
    Failed(Error),
}

#[derive(Default)]
pub(crate) struct WakeCounts {
    /// To the peer.
    pub sent: u64,
    /// From it.
    pub allowed: u64,
    pub received: u64,
    /// The lane on which they arrive: the one on this end's first device.
    pub lane: usize,
    /// The request of the first lane that last told the peer how many are allowed.
    pub told: u64,
}

/// A page that only this peer has a key to, registered on each device that has a lane.
pub(crate) struct Mailbox {
    pub region: Region,
    pub registrations: Vec<Registration>,
}

impl Link {
    pub fn vacant() -> Self {
        Self {
            // No id has this index.
            id: PeerId::NONE,
            direct_for: 0,
            posted_for: 0,
            operations: 0,
            direct_bytes: 0,
            active: None,
            lost: false,
            lanes: Vec::new(),
            state: State::Vacant,
            incarnation: 0,
            protocol: Protocol::default(),
            path: Path::Auto,
            fence: 0,
            relaxed: 0,
            touched: 0,
            bounced: 0,
            max_request: usize::MAX,
            inline: 0,
            unproven: false,
            departing: false,
            announced: false,
            silence: None,
            wakes: WakeCounts::default(),
            lock_word: 0,
            errors: 0,
            past: Statistics::default(),
            questions: 0,
            name: String::new(),
            channel: None,
            mailbox: None,
            switch: None,
            offer: None,
            atomics: VecDeque::new(),
        }
    }

    pub fn is_vacant(&self) -> bool {
        matches!(self.state, State::Vacant)
    }

    pub fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// Whether it can take a request now, or why it never will.
    pub fn is_open(&self) -> Result<bool> {
        match &self.state {
            State::Open => Ok(true),
            State::Answered => Ok(false),
            State::Failed(error) if error.kind() == crate::ErrorKind::Closed => Err(error.clone()),
            State::Failed(error) => Err(error.clone().with_kind(crate::ErrorKind::PeerFailed)),
            State::Offered | State::Vacant => {
                Err(error!(InvalidInput, "the peer is not connected; give `join` its record"))
            }
        }
    }

    /// Whether all of the caller's work is complete.
    pub fn is_settled(&self) -> bool {
        self.lanes.iter().all(|lane| lane.visible >= lane.last_work())
    }

    /// Whether a fence still holds back whatever does not go down the first lane.
    pub fn is_fenced(&self) -> bool {
        self.lanes.first().is_some_and(|lane| lane.visible < self.fence)
    }

    /// Opens or closes the fast paths, after a change to anything that they leave unchecked.
    pub fn set_gates(&mut self) {
        let open = matches!(self.state, State::Open);
        let gate = |wanted: bool| if open && wanted { self.incarnation } else { 0 };
        self.direct_for = gate(self.path != Path::Rdma && !self.is_fenced());
        self.posted_for = gate(self.path != Path::P2p && self.leads_from_first_device());
    }

    /// Whether the first lane is on the device to which the engine's buffers belong. It is not if
    /// the peer lists its NICs in another order.
    pub fn leads_from_first_device(&self) -> bool {
        self.lanes.first().is_some_and(|lane| lane.rail == 0)
    }

    /// A word of its mailbox.
    pub fn mail(&self, offset: usize) -> u64 {
        let word = self.mailbox.as_ref().and_then(|mailbox| mailbox.region.word(offset).ok());
        word.map_or(0, |word| word.load())
    }

    pub fn set_active(&mut self, place: Option<usize>) {
        (self.active, self.silence) = (place, None);
        if let Some(channel) = &self.channel {
            channel.busy.store(place.is_some(), Ordering::Relaxed);
        }
    }
}

type Breaker = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// Lets the engine's thread cut off a peer that sits on a lock, though its worker is elsewhere.
pub(crate) struct Switch {
    /// One for each queue pair. The worker holds the lock while it destroys them.
    pub breakers: Mutex<Vec<Breaker>>,
    pub thrown: AtomicBool,
    pub inbox: Arc<Inbox>,
    pub peer: PeerId,
}

impl Holder for Switch {
    fn cut_off(&self) -> bool {
        self.thrown.store(true, Ordering::Release);
        let broken = lock(&self.breakers).iter().try_for_each(|breaker| breaker());
        self.inbox.tell(Notice::Channel(self.peer));
        broken.inspect_err(|error| crate::log!(ERROR, %error, "cannot cut a peer off")).is_ok()
    }
}
