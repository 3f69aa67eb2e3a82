//! The keys that an engine has unpacked. A [`RemoteKey`](crate::RemoteKey) is a handle to one.

mod subscriptions;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bellpull_base::{ErrorExt, error};

use self::subscriptions::Subscriptions;
use crate::location::Location;
use crate::share::{Attachment, MappedKey};
use crate::verbs::{Access, Remote};
use crate::weak_map::WeakMap;
use crate::wire::Key;
use crate::{Error, ErrorKind, Result, lock};

/// A key's owner and grant, which stay the same however often it is unpacked.
pub(crate) type KeyId = (u64, u64);

/// An unpacked key. The fields that an operation touches come first.
#[repr(C)]
pub(crate) struct Import {
    pub owner: u64,
    /// The first byte, on the owner's first device.
    pub first: Remote,
    /// The first byte in this process, if it is mapped.
    pub mapped: usize,
    pub posted_writes: Gate,
    pub posted_reads: Gate,
    pub posted_atomics: Gate,
    pub direct_writes: Gate,
    pub direct_reads: Gate,
    pub direct_atomics: Gate,
    revoked: AtomicBool,
    pub is_mapped: bool,
    /// It is mapped, and the owner's device is atomic against the CPU.
    pub has_cpu_atomics: bool,
    /// That would be so if it were mapped. A key may be mapped one time that it is unpacked and not the
    /// time before, so its atomics on a device must be on record either way.
    pub may_meet_cpu_atomics: bool,
    /// Writes to it may be placed out of order with others in the same queue.
    pub is_relaxed: bool,
    /// Its first byte, if a span in this process could overlap it.
    pub location: Option<Location>,
    pub key: Key,
    /// The mapping, or why there is none.
    pub attachment: Result<Attachment>,
    pub subscriptions: Arc<Subscriptions>,
}

/// A gate lets one comparison check an operation's bounds, its right, its path and the key's
/// revocation. It holds one more than the key's length if the fast path may be taken, and otherwise
/// 0, which admits nothing.
pub(crate) struct Gate(AtomicUsize);

impl Gate {
    #[inline(always)]
    pub fn admits(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end < self.0.load(Ordering::Relaxed))
    }
}

impl Import {
    pub fn new(
        key: Key,
        attachment: Result<Attachment>,
        subscriptions: Arc<Subscriptions>,
    ) -> Self {
        let gate = |right, open: bool| {
            Gate(AtomicUsize::new(if open && key.access.contains(right) { key.len + 1 } else { 0 }))
        };
        let (mapped, takes_first) = (attachment.is_ok(), key.avoided & 1 == 0);
        Self {
            owner: key.owner,
            first: key.entries[0],
            mapped: attachment.as_ref().map_or(0, Attachment::address),
            posted_writes: gate(Access::WRITE, takes_first && !key.is_relaxed()),
            posted_reads: gate(Access::READ, takes_first),
            posted_atomics: gate(Access::ATOMIC, true),
            direct_writes: gate(Access::WRITE, mapped),
            direct_reads: gate(Access::READ, mapped),
            direct_atomics: gate(Access::ATOMIC, mapped && key.cpu_atomics),
            location: Location::of_key(&key, attachment.as_ref().ok().map(Attachment::address)),
            revoked: AtomicBool::new(false),
            is_mapped: mapped,
            has_cpu_atomics: mapped && key.cpu_atomics,
            may_meet_cpu_atomics: key.shared && key.cpu_atomics,
            is_relaxed: key.is_relaxed(),
            key,
            attachment,
            subscriptions,
        }
    }

    #[inline(always)]
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub fn id(&self) -> KeyId {
        (self.owner, self.key.grant)
    }

    #[inline(always)]
    pub fn covers(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.key.len)
    }

    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::SeqCst);
        let posted = [&self.posted_writes, &self.posted_reads, &self.posted_atomics];
        for gate in posted.into_iter().chain([
            &self.direct_writes,
            &self.direct_reads,
            &self.direct_atomics,
        ]) {
            gate.0.store(0, Ordering::Relaxed);
        }
    }

    /// Checks that the key stands, gives `right`, and covers `len` bytes at `offset`.
    #[inline]
    pub fn check(&self, right: Access, offset: usize, len: usize) -> Result<()> {
        let is_allowed =
            !self.is_revoked() && self.key.access.contains(right) && self.covers(offset, len);
        if is_allowed { Ok(()) } else { Err(self.refusal(right, offset, len)) }
    }

    #[cold]
    fn refusal(&self, right: Access, offset: usize, len: usize) -> Error {
        let Key { access, len: size, .. } = self.key;
        if self.is_revoked() {
            Self::revoked()
        } else if !access.contains(right) {
            error!(PermissionDenied, "this needs {right:?}, and the key gives {access:?}")
        } else {
            error!(OutOfBounds, "{len} bytes at offset {offset} are outside the key's {size} bytes")
        }
    }

    /// As [`check`](Self::check), for elements of `width` bytes that must each be aligned.
    pub fn check_aligned(
        &self,
        right: Access,
        offset: usize,
        len: usize,
        width: usize,
    ) -> Result<()> {
        self.check(right, offset, len)?;
        if !(self.first.address + offset as u64).is_multiple_of(width as u64) {
            return Err(error!(
                Misaligned,
                "offset {offset} is not aligned to the {width} bytes of the value"
            ));
        }
        Ok(())
    }

    #[cold]
    pub fn revoked() -> Error {
        error!(Revoked, "the key was revoked, or its owner has gone; get a new one")
    }

    /// The error of a key that must be mapped, and for this reason is not.
    #[cold]
    pub fn unmapped(why: &Error) -> Error {
        let error =
            error!(Unreachable, "the path is forced to p2p, and the memory is not mapped: {why}");
        if why.kind() == ErrorKind::Exhausted { error.with_kind(why.kind()) } else { error }
    }
}

impl MappedKey for Import {
    fn attachment(&self) -> Option<&Attachment> {
        self.attachment.as_ref().ok()
    }

    fn mark_revoked(&self) {
        self.revoke();
    }
}

/// An engine's unpacked keys.
#[derive(Default)]
pub(crate) struct Imports {
    keys: Mutex<WeakMap<KeyId, Import>>,
    /// By owner.
    subscriptions: Mutex<WeakMap<u64, Subscriptions>>,
}

impl Imports {
    pub fn find(&self, owner: u64, grant: u64) -> Option<Arc<Import>> {
        lock(&self.keys).get(&(owner, grant))
    }

    pub fn subscriptions(&self, owner: u64) -> Arc<Subscriptions> {
        let mut owners = lock(&self.subscriptions);
        owners.get(&owner).unwrap_or_else(|| {
            let subscriptions = Arc::default();
            owners.insert(owner, Arc::downgrade(&subscriptions));
            subscriptions
        })
    }

    /// A key that only the engine uses, and that hears of its revocation only through its mapping.
    pub fn unlisted(&self, key: Key, attachment: Result<Attachment>) -> Arc<Import> {
        let subscriptions = self.subscriptions(key.owner);
        Arc::new(Import::new(key, attachment, subscriptions))
    }

    /// Enters `import`, unless another thread has just entered the same key: then that is used.
    pub fn enter(&self, import: Arc<Import>) -> Arc<Import> {
        let (mut imports, id) = (lock(&self.keys), import.id());
        imports.get(&id).unwrap_or_else(|| {
            imports.insert(id, Arc::downgrade(&import));
            import
        })
    }

    pub fn revoke(&self, owner: u64, grant: u64) {
        if let Some(import) = self.find(owner, grant) {
            import.revoke();
        }
    }
}
