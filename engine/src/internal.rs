//! What the command and the tests need beyond the public API.
//!
//! It exists only with the feature `_internal`, and may change in any release.

use crate::verbs::{Device, Remote};
use crate::{Peer, RemoteKey};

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
}

impl PeerExt for Peer<'_> {
    fn devices(&self) -> impl Iterator<Item = &Device> {
        self.lane_devices()
    }
}
