//! The importer's mapping of one key.

use std::sync::Arc;

use bellpull_base::error;

use super::budget::MappingPermit;
use super::owner_connection::LeaseGuard;
use super::{LeaseClient, Mapping, Segment};
use crate::Result;
use crate::control::ReplyTo;
use crate::wire::Key;

/// A key's range, mapped in this process. The mappings come first, so that they are dropped before
/// the lease is released.
pub(crate) struct Attachment {
    memory: Mapping,
    /// The accumulate lock, and the token with which to hold it.
    pub lock: Option<(Mapping, u32)>,
    lease: LeaseGuard,
    _permit: MappingPermit,
}

/// An unpacked key, as its lease sees it.
pub(crate) trait MappedKey: Send + Sync {
    /// The key's mapping, if it has one.
    fn attachment(&self) -> Option<&Attachment>;

    /// Makes every later use of the key fail.
    fn mark_revoked(&self);
}

/// A request for a key's memory, until the owner's reply has been mapped.
pub(crate) struct Attaching {
    lease: LeaseGuard,
    permit: MappingPermit,
}

impl Attaching {
    /// Asks the key's owner for its memory. `asker` is woken once there is an answer.
    pub fn start(client: &LeaseClient, key: &Key, asker: impl Into<ReplyTo>) -> Result<Self> {
        let permit = MappingPermit::for_key(key)?;
        let lease = client.ask(key)?;
        lease.wake_on_answer(asker.into());
        Ok(Self { lease, permit })
    }

    pub fn is_answered(&self) -> bool {
        self.lease.is_answered()
    }

    /// Maps the memory. It fails if there is no answer yet.
    pub fn finish(self, key: &Key) -> Result<Attachment> {
        let Self { lease, permit } = self;
        let (reply, fds) = lease.take_reply()?;

        let mismatch =
            || error!(Malformed, "the memory that its owner sent does not match the key");
        let mut segments = fds.into_iter().map(Segment::adopt);
        let memory = segments.next().ok_or_else(mismatch)??.map(reply.offset, key.len)?;
        let lock = segments.next().map(|segment| segment?.map(0, 8)).transpose()?;
        let skew = memory.start().addr() as u64 ^ key.entries[0].address;
        if !skew.is_multiple_of(8) || lock.is_some() != key.lock.is_some() || reply.token == 0 {
            return Err(mismatch());
        }
        let lock = lock.map(|lock| (lock, reply.token));
        Ok(Attachment { memory, lock, lease, _permit: permit })
    }
}

impl Attachment {
    pub fn address(&self) -> usize {
        self.memory.start().expose_provenance()
    }

    /// Has the engine's thread answer a recall of `import`, if that is mapped.
    pub fn watch(import: Arc<dyn MappedKey>) {
        if import.attachment().is_some_and(|attachment| !attachment.lease.watch(&import)) {
            Self::surrender(&*import);
        }
    }

    /// Revokes the key, puts blank pages in place of its mappings, and tells the owner.
    pub(super) fn surrender(import: &dyn MappedKey) {
        // This comes first, so that a thread that has met the blank pages finds the key revoked.
        import.mark_revoked();
        let Some(Self { memory, lock, lease, .. }) = import.attachment() else { return };
        match memory.blank().and_then(|()| lock.iter().try_for_each(|(lock, _)| lock.blank())) {
            Ok(()) => lease.release(),
            Err(error) => {
                crate::log!(ERROR, %error, "a revoked mapping stays until its key is dropped");
            }
        }
    }
}
