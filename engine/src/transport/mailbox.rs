//! A page of each connection's, to which only its peer has an rkey.
//!
//! Its first word is the only one that the peer names, so that offset is part of the protocol.

use bellpull_base::racy::Word;

use crate::verbs::{Access, ProtectionDomain, Region, Registration, Remote, Sink, Source};
use crate::{ErrorKind, Result};

/// The wake credits granted to this end. The peer writes it, and aims its flush reads at it.
pub(super) const CREDITS_IN: usize = 0;
/// Where this end's flush reads land, and any other word that nobody wants. It is never read.
pub(super) const FLUSH_SINK: usize = 64;
/// The source of this end's write to the peer's [`CREDITS_IN`].
pub(super) const CREDITS_OUT: usize = 72;
/// Where the primary lane's atomics and short reads land: a word for each place in its queue.
const FETCHED: usize = 128;

pub(super) struct Mailbox {
    region: Region,
    /// One MR for each device that has a lane, with that device's index.
    registrations: Vec<(usize, Registration)>,
    /// One less than the number of words from [`FETCHED`] on, which is a power of two.
    mask: u32,
}

impl Mailbox {
    /// A mailbox for send queues of `depth` WRs.
    pub fn new<'a>(
        domains: impl Iterator<Item = (usize, &'a ProtectionDomain)>,
        depth: u32,
    ) -> Result<Self> {
        let words = depth.next_power_of_two();
        let region = Region::new(FETCHED + 8 * words as usize)?;
        let register = |(device, domain): (usize, &ProtectionDomain)| {
            let register = |access| domain.register(&region, .., access);
            register_strict_or_relaxed(Access::READ | Access::WRITE, register)
                .map(|mr| (device, mr))
        };
        let registrations = domains.map(register).collect::<Result<_>>()?;
        Ok(Self { region, registrations, mask: words - 1 })
    }

    /// How this end's `device` names it.
    pub fn key(&self, device: usize) -> MailboxKey {
        let mr = self.registration(device);
        MailboxKey {
            host: self.region.as_ptr().expose_provenance(),
            address: mr.remote().address,
            lkey: mr.local_key(),
            mask: self.mask,
        }
    }

    /// How the peer names it, on a lane to this end's `device`.
    pub fn remote(&self, device: usize) -> Remote {
        self.registration(device).remote()
    }

    fn registration(&self, device: usize) -> &Registration {
        &self.registrations.iter().find(|it| it.0 == device).expect("the device has a lane").1
    }

    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.region.word(offset).map(|word| word.store(value))
    }
}

/// Where a mailbox is, for one device and for the CPU. Each lane has a copy, which spares each post
/// and completion several loads and checks.
#[derive(Clone, Copy)]
pub(super) struct MailboxKey {
    address: u64,
    lkey: u32,
    mask: u32,
    host: usize,
}

impl MailboxKey {
    /// The offset of the word that WR `number` fetches. No two outstanding WRs have the same.
    #[inline(always)]
    pub fn fetched_word(self, number: u16) -> usize {
        FETCHED + 8 * (u32::from(number) & self.mask) as usize
    }

    /// What the word at `offset` holds.
    ///
    /// # Safety
    ///
    /// The mailbox must be alive, and `offset` must be one that this module names or gives.
    #[inline(always)]
    pub unsafe fn load(self, offset: usize) -> u64 {
        // SAFETY: the word is aligned and lies in the region, which the caller keeps mapped.
        unsafe { u64::load(std::ptr::with_exposed_provenance(self.host + offset)) }
    }

    /// Up to 8 bytes of the word at `offset`.
    ///
    /// # Safety
    ///
    /// The mailbox must outlive the WR.
    #[inline(always)]
    pub unsafe fn sink(self, offset: usize, len: usize) -> Sink<'static> {
        // SAFETY: the caller keeps the memory mapped, and a region lends no references to it.
        unsafe { Sink::from_raw(self.address + offset as u64, len.min(8) as u32, self.lkey) }
    }

    /// The word at `offset`.
    ///
    /// # Safety
    ///
    /// The mailbox must outlive the WR.
    pub unsafe fn source(self, offset: usize) -> Source<'static> {
        // SAFETY: as in `sink`.
        unsafe { Source::from_raw(self.address + offset as u64, 8, self.lkey) }
    }
}

/// Registers memory that peers may write, with relaxed ordering if the NIC allows nothing else.
/// [`Registration::access`] then says so.
pub(crate) fn register_strict_or_relaxed(
    access: Access,
    register: impl Fn(Access) -> Result<Registration>,
) -> Result<Registration> {
    register(access).or_else(|error| match error.kind() {
        ErrorKind::Unsupported => register(access | Access::RELAXED_ORDERING),
        _ => Err(error),
    })
}
