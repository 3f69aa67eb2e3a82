//! Memory regions (MRs): registered memory, with its lkey and rkey.

use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bellpull_base::range::select;
use bellpull_base::{ErrorExt, error, log};

use super::keepalive::UsedBy;
use super::{Access, ProtectionDomain, Region, Remote, Sge, Sink, Source};
use crate::provider::{Memory, MrKeys};
use crate::{Error, ErrorKind, Result};

/// A memory region (MR): a range of memory that a device can reach.
///
/// Dropping it is safe at any time. Peers lose their rights at once. The memory stays allocated
/// for local requests that are still outstanding, and they complete as usual unless the
/// registration had remote rights: then they may fail with a local protection error.
#[derive(Debug)]
#[must_use = "dropping a registration revokes it"]
pub struct Registration {
    address: u64,
    len: usize,
    lkey: u32,
    used_by: UsedBy,
    mr: Arc<Mr>,
}

impl Registration {
    pub(super) fn new(mr: Mr) -> Self {
        let used_by = UsedBy::new(mr.domain.0.id);
        let (address, len, lkey) = (mr.address, mr.len, mr.keys.lkey);
        Self { address, len, lkey, used_by, mr: Arc::new(mr) }
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Always false: an empty range cannot be registered.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What peers may do to it.
    pub fn access(&self) -> Access {
        self.mr.access
    }

    /// What a peer needs to address the first byte: an address and the rkey.
    ///
    /// The address is an iova, not a pointer. If the MR has remote rights, no other MR of the
    /// protection domain ever gets the same addresses. So a peer that keeps them after a revocation
    /// reaches nothing, even if the device reuses the rkey.
    #[doc(alias("rkey", "iova"))]
    pub fn remote(&self) -> Remote {
        Remote { address: self.address, key: self.mr.keys.rkey }
    }

    /// The lkey, for [`Source::from_raw`] and [`Sink::from_raw`]. The address that goes with the
    /// lkey is that of [`remote`](Self::remote).
    #[doc(alias = "lkey")]
    pub fn local_key(&self) -> u32 {
        self.lkey
    }

    /// A range, counted from the registration's start, as data to write or send.
    #[inline(always)]
    pub fn source(&self, range: impl RangeBounds<usize>) -> Result<Source<'_>> {
        self.sge(range).map(Source)
    }

    /// A range, counted from the registration's start, as a place to read or receive into.
    #[inline(always)]
    pub fn sink(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_>> {
        self.sge(range).map(Sink)
    }

    #[inline(always)]
    fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge<'_>> {
        let range = select(range, self.len)?;
        let address = self.address + range.start as u64;
        Ok(Sge::borrowed(address, range.end - range.start, self.lkey, &self.used_by))
    }

    /// Deregisters the MR now. When this succeeds, the device no longer touches the memory, and
    /// local requests that still need the MR fail.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn revoke(self) -> Result<()> {
        self.mr.deregister()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.mr.access.rights() != Access::NONE
            && !self.mr.domain.0.deferred_free.is_inherited()
            && let Err(error) = self.mr.deregister()
        {
            log!(WARN, %error, "peers keep their rights to a dropped registration");
        }
        // The MR may be gone, but its addresses must not be reused while an outstanding WR names
        // them, because the device may give the same lkey to a new MR.
        self.mr.domain.0.deferred_free.release(&self.used_by, Box::new(self.mr.clone()));
    }
}

/// The MR as the device knows it. It keeps the registered memory mapped until it is deregistered.
#[derive(Debug)]
pub(super) struct Mr {
    pub domain: ProtectionDomain,
    pub keys: MrKeys,
    address: u64,
    len: usize,
    access: Access,
    registered: AtomicBool,
    region: Option<Region>,
}

impl Mr {
    /// # Safety
    ///
    /// Host memory must lie within `region`.
    pub unsafe fn new(
        domain: &ProtectionDomain,
        memory: Memory<'_>,
        region: Option<Region>,
        access: Access,
    ) -> Result<Self> {
        let (address, len) = match memory {
            Memory::Host { address, len } => (address.expose_provenance() as u64, len),
            Memory::DmaBuf { offset, len, .. } => (offset, len),
        };
        if len == 0 {
            return Err(error!(InvalidInput, "cannot register an empty range"));
        }
        // Some devices check only an atomic's address against the MR's bounds, and others its whole
        // word. With whole words in the MR, both give the same answer.
        if access.contains(Access::ATOMIC) && !(address | len as u64).is_multiple_of(8) {
            return Err(error!(
                Misaligned,
                "atomic rights need whole 8-byte words, not {len} bytes at {address:#x}"
            ));
        }
        domain.0.deferred_free.sweep();
        let is_local = access.rights() == Access::NONE;
        let address = if is_local { address } else { domain.0.iovas.take(address, len)? };
        let register = |access| {
            // SAFETY: `region` is kept until the MR is deregistered, and for ever if that fails.
            unsafe { domain.device().control().register(domain.0.handle, memory, address, access) }
        };
        // A NIC that allows only relaxed ordering says so by refusing anything else.
        let (relaxed, relaxed_only) = (access | Access::RELAXED_ORDERING, &domain.0.relaxed_only);
        let needs_order = access != relaxed && access.contains(Access::WRITE);
        let keys = match relaxed_only.load(Ordering::Relaxed) {
            true if needs_order => return Err(only_relaxed(domain)),
            true => register(relaxed)?,
            false => match register(access) {
                Err(error) if error.kind() == ErrorKind::Unsupported && access != relaxed => {
                    let keys = register(relaxed)?;
                    relaxed_only.store(true, Ordering::Relaxed);
                    keys
                }
                keys => keys?,
            },
        };
        let registered = AtomicBool::new(true);
        let mr = Self { domain: domain.clone(), keys, address, len, access, registered, region };
        if needs_order && relaxed_only.load(Ordering::Relaxed) {
            return Err(only_relaxed(domain));
        }
        Ok(mr)
    }

    /// Only the MR's one `Registration` and the MR's own drop call this, so calls never race.
    fn deregister(&self) -> Result<()> {
        if self.registered.load(Ordering::Relaxed) {
            self.domain.device().control().deregister(self.keys.handle)?;
            self.registered.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        if !self.domain.0.deferred_free.is_inherited()
            && let Err(error) = self.deregister()
        {
            log!(WARN, %error, bytes = self.len, "leaking memory that is still registered");
            std::mem::forget(self.region.take());
        }
    }
}

fn only_relaxed(domain: &ProtectionDomain) -> Error {
    let device = domain.device().name();
    error!(Unsupported, "{device} places writes only with relaxed ordering")
        .remedy("register with RELAXED_ORDERING, and trust no flag that is merely written")
}
