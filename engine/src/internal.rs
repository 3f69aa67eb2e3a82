//! What the command and the tests need beyond the public API.
//!
//! It exists only with the feature `_internal`, and may change in any release.

use crate::control::Notice;
use crate::verbs::{Device, DeviceEvent, Remote};
use crate::{Engine, Peer, RemoteKey};

/// More of [`RemoteKey`].
pub trait RemoteKeyExt {
    /// The address and rkey of its first byte, on the owner's first device.
    fn remote(&self) -> Remote;
}

impl RemoteKeyExt for RemoteKey {
    fn remote(&self) -> Remote {
        self.import.first
    }
}

/// More of [`Peer`].
pub trait PeerExt {
    /// This end's device for each of the [`connections`](Peer::connections).
    fn devices(&self) -> impl Iterator<Item = &Device>;

    /// Stands in for the control connection in a failover, from the first call on. It gives the link
    /// its peer's steps, and takes its own.
    fn exchange_failover_steps(&mut self, theirs: Vec<Vec<u8>>) -> Vec<Vec<u8>>;
}

impl PeerExt for Peer<'_> {
    fn devices(&self) -> impl Iterator<Item = &Device> {
        self.lane_devices()
    }

    fn exchange_failover_steps(&mut self, theirs: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        self.carry_steps(theirs)
    }
}

/// Tells an engine's workers of an event, as if its device with this index had reported it.
pub fn report(engine: &Engine, device: usize, event: DeviceEvent) {
    engine.shared.inboxes.tell_all(Notice::Device(device, event));
}
