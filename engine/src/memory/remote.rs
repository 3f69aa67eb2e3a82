//! A peer's side of a key.

use std::fmt;
use std::sync::Arc;

use crate::Engine;
use crate::import::Import;
use crate::verbs::Access;

/// The right to use a range of a peer's memory, which is addressed by offset from 0.
///
/// Clones share it, and it works with any of the engine's workers that is connected to its owner.
#[doc(alias("rkey", "ucp_rkey_h"))]
#[derive(Clone)]
pub struct RemoteKey {
    pub(crate) import: Arc<Import>,
    /// Its thread answers the owner's revocation.
    _engine: Engine,
}

impl RemoteKey {
    pub(crate) fn new(engine: &Engine, import: Arc<Import>) -> Self {
        Self { import, _engine: engine.clone() }
    }

    /// The size of its range in bytes.
    pub fn len(&self) -> usize {
        self.import.key.len
    }

    /// Always false.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What it allows.
    pub fn access(&self) -> Access {
        self.import.key.access
    }

    /// Whether this process has heard that the owner revoked it. It hears over any of the engine's
    /// control connections to that owner, or when the next one opens.
    pub fn is_revoked(&self) -> bool {
        self.import.is_revoked()
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({} bytes, {:?})", self.len(), self.access())
    }
}
