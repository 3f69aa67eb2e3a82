//! The control plane: one sleeping thread for each engine, and the TCP connections that it serves.
//!
//! The protocol is in [`session`](crate::session). This layer gives it sockets, locks and time.
//!
//! | Part | What it does |
//! |---|---|
//! | [`Reactor`] | the thread's loop over descriptors and timers |
//! | [`Channel`] | carries one session over TCP, and dispatches its events |
//! | [`Acceptor`] | a listening socket, and the clients that wait to be accepted |
//! | [`Resolver`], [`Dial`] | a client's way from a name to a connected socket |
//! | [`Directory`] | the engine's own keys, about which peers ask |
//! | [`Inbox`] | how this thread gets a worker's attention |
//! | [`Flag`] | how any thread gives a worker an event |

mod acceptor;
mod channel;
mod dial;
mod directory;
mod flag;
mod inbox;
#[cfg(all(test, loom))]
pub(crate) mod loom_sync;
mod reactor;
mod resolver;
mod spare;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use acceptor::{Acceptor, PendingClient};
pub(crate) use channel::Channel;
pub(crate) use dial::Dial;
pub(crate) use directory::Directory;
pub(crate) use flag::Flag;
pub(crate) use inbox::{Inbox, Inboxes, Notice, ReplyTo};
pub(crate) use reactor::{ControlThread, Reactor, Watched};
pub(crate) use resolver::{Resolution, Resolver};
pub(crate) use spare::SpareDescriptor;

/// What all the channels of an engine have in common.
pub(crate) struct ControlPlane {
    pub reactor: Arc<Reactor>,
    pub timeout: Duration,
    pub directory: Directory,
    pub imports: Arc<dyn ImportedKeys>,
}

/// The keys that the engine has unpacked, as the control plane sees them. An owner is named by its
/// incarnation.
pub(crate) trait ImportedKeys: Send + Sync {
    /// The owner has announced that it revoked a key.
    fn on_revoked(&self, owner: u64, grant: u64);

    /// What the channels to this owner must report to.
    fn subscriber(&self, owner: u64) -> Arc<dyn Subscriber>;
}

/// Follows the channels to one owner, so that the revocation of each of its keys is announced on
/// one of them. It is called with no channel locked.
pub(crate) trait Subscriber: Send + Sync {
    fn on_opened(&self, channel: &Arc<Channel>);

    fn on_closed(&self, channel: &Channel);

    /// The owner has answered the oldest [recheck](Channel::recheck) on this channel.
    fn on_rechecked(&self, channel: &Channel, stands: bool);

    /// Whether no recheck is in flight. When this comes true, it wakes each channel's worker.
    fn is_current(&self) -> bool;
}
