//! The sending side of one link's messages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bellpull_base::{clock, error};

use super::fetch::{KEPT, capacity_for};
use crate::control::Inbox;
use crate::import::{Import, Imports};
use crate::messages::{MAX_WINDOW, RingWriter, ring_len};
use crate::share::{Attaching, Attachment, LeaseClient};
use crate::transport::{LaneIx, Room, Wr};
use crate::verbs::{Access, Region, Remote, Request};
use crate::wire::{Header, Key, Kind, MessageOffer};
use crate::worker::link_mut::Parts;
use crate::worker::{LinkMut, Posting};
use crate::{Engine, Grant, Memory, MemoryOptions, Result, View};

#[derive(Default)]
pub(crate) struct Outbound {
    /// How many messages have been sent, and how many may be through the device. A long one counts
    /// once it has been fetched.
    sent: u64,
    limit: u64,
    /// What `sent` was before a failover set it back to what the peer has.
    sent_before: u64,
    /// The peer's limits on a message. Both are 0 if it takes none.
    short: usize,
    longest: usize,
    /// Once there is a ring, every short message goes through it.
    ring: Option<(RingWriter, Arc<Import>)>,
    attaching: Option<(Attaching, Key)>,
    /// The number of the latest message that found no credit, and when it first did.
    starved: Option<(u64, Instant)>,
    long: Long,
    /// Memory that the peer can read, for the next long message that has to be copied.
    staging: Option<(Memory, Grant)>,
}

/// What has become of the latest long message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Long {
    Announced,
    #[default]
    Fetched,
    Declined,
}

impl Outbound {
    /// Takes the peer's terms. With a `mapper`, it asks for the peer's ring, and tells whether it could.
    pub(super) fn accept(
        &mut self,
        owner: u64,
        theirs: MessageOffer,
        mapper: Option<(&LeaseClient, &Arc<Inbox>)>,
    ) -> bool {
        (self.short, self.longest) = (theirs.short as usize, theirs.longest as usize);
        self.limit = theirs.credits.into();
        let access = Access::READ | Access::WRITE;
        let key = Key::plain(owner, theirs.ring, ring_len(self.short), access, Remote::default());
        let key = Key { shared: true, multiplexed: true, ..key };
        let ask = |(client, inbox)| Attaching::start(client, &key, inbox).ok();
        self.attaching = mapper.filter(|_| theirs.ring != 0).and_then(ask).map(|it| (it, key));
        self.attaching.is_some()
    }

    #[inline(always)]
    pub(super) fn is_accepted(&self) -> bool {
        self.short > 0
    }

    /// Maps the ring if its owner has just answered, and then tells whether that worked.
    pub(super) fn poll_ring(&mut self, imports: &Imports) -> Option<bool> {
        if self.starved.is_some() {
            self.has_credit();
        }
        let (attaching, key) = self.attaching.take_if(|(attaching, _)| attaching.is_answered())?;
        let Ok(attachment) = attaching.finish(&key) else { return Some(false) };
        let (start, len) = (std::ptr::with_exposed_provenance_mut(attachment.address()), key.len);
        let import = imports.unlisted(key, Ok(attachment));
        Attachment::watch(import.clone());
        // SAFETY: the import keeps these bytes mapped, or blank pages in their place, and nothing makes
        // a reference to them.
        let region = unsafe { Region::from_raw_parts(start, len, import.clone()) };
        self.ring = Some((RingWriter::new(region, self.short), import));
        Some(true)
    }

    pub(super) fn needs_chores(&self) -> bool {
        self.is_behind()
            || self.attaching.is_some()
            || self.ring.is_some() && self.starved.is_some()
    }

    /// Has the peer send a credit when its ring has room, if a message waits for that.
    pub(super) fn ask_for_credit(&self) {
        if let (Some((ring, _)), Some(_)) = (&self.ring, self.starved) {
            ring.ask_for_credit();
        }
    }

    #[inline(always)]
    pub(super) fn on_header(&mut self, header: Header) {
        self.limit = header.limit(self.limit);
    }

    pub(super) fn on_answer(&mut self, answer: Long) {
        if self.long == Long::Announced {
            self.long = answer;
            self.sent += u64::from(answer == Long::Fetched);
        }
    }

    /// Goes on from what the peer has `received`, on new queue pairs.
    pub(super) fn resume(&mut self, received: u64, limit: u64) -> Result<()> {
        self.sent_before = self.sent_before.max(self.sent);
        // The answer to a long message may have been lost.
        if received > self.sent_before + 1 || limit > received + u64::from(MAX_WINDOW) {
            return Err(error!(Malformed, "it claims messages that were never sent"));
        }
        (self.sent, self.limit, self.long) = (received, limit, Long::Fetched);
        Ok(())
    }

    /// Whether some messages must be sent again.
    pub fn is_behind(&self) -> bool {
        self.sent < self.sent_before
    }

    fn has_credit(&mut self) -> bool {
        let has_credit = match &mut self.ring {
            Some((ring, _)) => ring.has_room(self.sent),
            None => self.sent < self.limit,
        };
        if has_credit {
            self.starved = None;
        }
        has_credit
    }

    /// The number of the next message.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn long(&self) -> Long {
        self.long
    }

    /// Whether a message of `len` bytes is short, if it is not too long.
    pub fn is_short(&self, len: usize) -> Result<bool> {
        let longest = self.longest.max(self.short);
        if len > longest {
            return Err(error!(InvalidInput, "a message of {len} bytes; the peer takes {longest}"));
        }
        Ok(len <= self.short)
    }

    /// Copies a long message to where the peer can read it.
    pub fn stage(&mut self, engine: &Engine, message: &[u8]) -> Result<(Memory, Grant)> {
        let (capacity, shared) = (capacity_for(message.len()), self.ring.is_some());
        let fits = |(memory, _): &mut (Memory, _)| {
            memory.len() >= capacity && memory.store.backing.is_some() == shared
        };
        let (memory, grant) = match self.staging.take_if(fits) {
            Some(staging) => staging,
            None => {
                let options = MemoryOptions { shared, ..MemoryOptions::default() };
                let memory = engine.allocate_with(capacity, &options)?;
                memory.grant(.., Access::READ).map(|grant| (memory, grant))?
            }
        };
        memory.write(0, message).map(|()| (memory, grant))
    }

    /// Takes back what [`stage`](Self::stage) gave, once the peer has read it.
    pub fn keep(&mut self, staging: (Memory, Grant)) {
        if staging.0.len() <= KEPT {
            self.staging = Some(staging);
        }
    }
}

impl LinkMut<'_> {
    /// Writes a short message to the peer's ring, if nothing has to be waited for. That includes room
    /// for a bell.
    #[inline(always)]
    pub(crate) fn try_send_by_ring(&mut self, message: &[u8]) -> Option<Result<()>> {
        self.messages.as_ref()?.outbound.ring.as_ref()?;
        let Parts { link, rails, .. } = self.parts();
        let has_room = || link.rdma.room(rails, LaneIx::PRIMARY) == Room::Free;
        let is_free =
            link.is_plain() && !link.rdma.is_fenced() && (!link.activity.is_active() || has_room());
        if is_free { self.write_to_ring(message) } else { None }
    }

    /// `None` if the ring has no room for it.
    fn write_to_ring(&mut self, message: &[u8]) -> Option<Result<()>> {
        let Outbound { sent, short, ring, .. } = &mut self.messages.as_mut()?.outbound;
        let (ring, import) = ring.as_mut()?;
        if message.len() > *short || !ring.has_room(*sent) {
            return None;
        }
        let needs_bell = ring.write(*sent, message);
        *sent += 1;
        let written = View(import).confirm();
        if needs_bell && written.is_ok() {
            let index = self.ix();
            self.worker.notify(index, Kind::Bell);
            // A software device would hold the bell back, in the hope of a fuller batch.
            self.worker.progress_outside_jobs();
        }
        Some(written)
    }

    /// Posts a short message on the primary lane, if nothing has to be waited for. Tells whether it did.
    /// Only a planned WR may have more bytes than go inline.
    #[inline(always)]
    pub(crate) fn try_send_by_device(&mut self, wr: Wr, message: &[u8]) -> bool {
        let Parts { link, rails, .. } = self.parts();
        let (is_plain, len) = (link.is_plain(), message.len());
        let Some(exchange) = link.messages.as_deref_mut().filter(|_| is_plain) else {
            return false;
        };
        let Outbound { sent, limit, short, ring, .. } = &exchange.outbound;
        if sent >= limit || len > *short || ring.is_some() {
            return false;
        }
        let (wr, header) = (Wr { bytes: len, slot: None, ..wr }, exchange.header(Kind::Short));
        let is_posted = if wr.is_planned && len > link.rdma.max_inline() {
            link.rdma.try_bounced(rails, wr, message, |it| Request::send_with_immediate(it, header))
        } else {
            link.rdma.sender(rails, LaneIx::PRIMARY).is_some_and(
                #[inline(always)]
                |mut sender| {
                    let request = Request::send_with_immediate(message, header);
                    sender.takes(wr, 0) && sender.post(wr, request).is_ok()
                },
            )
        };
        if is_posted {
            exchange.outbound.sent += 1;
            exchange.on_posted(Kind::Short);
        }
        is_posted
    }

    /// `None` if the peer has room for a message, and otherwise for how long it has had none.
    pub(crate) fn time_without_credit(&mut self) -> Result<Option<Duration>> {
        let (index, outbound) = (self.ix(), self.outbound()?);
        if outbound.has_credit() {
            return Ok(None);
        }
        outbound.starved.take_if(|(number, _)| *number != outbound.sent);
        let (_, since) = *outbound.starved.get_or_insert_with(|| (outbound.sent, clock::now()));
        if outbound.needs_chores() {
            self.worker.add_chore(index);
        }
        Ok(Some(clock::since(since)))
    }
}

impl Posting<'_> {
    /// Sends a short message, once the peer has room for it.
    pub(crate) fn send_short(&mut self, message: &[u8]) -> Result<()> {
        self.await_credit()?;
        if self.link.outbound()?.ring.is_some() {
            self.pass_fence()?;
            self.admit(LaneIx::PRIMARY, Wr { internal: true, ..Wr::default() })?;
            let Some(written) = self.link.write_to_ring(message) else {
                return Err(error!(QueueFull, "{} has no room in its ring", self.link.name()));
            };
            self.on_copy(message.len());
            return written;
        }
        self.post_send(Kind::Short, message)?;
        self.link.outbound()?.sent += 1;
        Ok(())
    }

    /// Sends an [`Announcement`](crate::wire::Announcement), once the peer has room for a message.
    pub(crate) fn announce(&mut self, announcement: &[u8]) -> Result<()> {
        self.await_credit()?;
        self.post_send(Kind::Long, announcement)?;
        self.link.outbound()?.long = Long::Announced;
        Ok(())
    }

    fn await_credit(&mut self) -> Result<()> {
        let look = |link: &mut LinkMut<'_>| match link.is_ready()? {
            true => link.time_without_credit().map(|time| time.is_none().then_some(())),
            false => Ok(None),
        };
        if look(&mut self.link)?.is_some() {
            return Ok(());
        }
        let deadline = Some(self.contention_deadline());
        self.link.drive(deadline, |link| look(link).transpose()).unwrap_or_else(|| {
            let name = self.link.name();
            Err(error!(QueueFull, "{name} had still not taken its messages at the deadline"))
        })
    }

    fn post_send(&mut self, kind: Kind, bytes: &[u8]) -> Result<()> {
        let wr = Wr { bytes: bytes.len(), awaited: self.slot().is_some(), ..self.wr() };
        let buffer = match bytes.len() > self.link.rdma.max_inline() {
            true => Some(self.bounce_whole(bytes)?),
            false => None,
        };
        // The limit may rise during a wait, so the header is made after the last.
        self.admit(LaneIx::PRIMARY, wr)?;
        let header = self.link.messages.as_ref().map_or(0, |exchange| exchange.header(kind));
        match buffer {
            Some(buffer) => {
                let send = |buffer| Request::send_with_immediate(buffer, header);
                let wr = Wr { bounced: true, ..wr };
                self.post_buffer(LaneIx::PRIMARY, wr, buffer, send).map_err(|(error, _)| error)?;
            }
            None => self.post(LaneIx::PRIMARY, wr, Request::send_with_immediate(bytes, header))?,
        }
        self.link.messages.iter_mut().for_each(|exchange| exchange.on_posted(kind));
        Ok(())
    }
}
