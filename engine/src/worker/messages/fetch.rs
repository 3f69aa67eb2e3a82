//! The receiver's part in a rendezvous: it reads a long message from its sender's memory.
//!
//! A sender has one long message out at a time, and sends nothing more until it is answered. So the
//! message can join the line when it is whole, and is still in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bellpull_base::error;

use super::Body;
use crate::import::Import;
use crate::messages::MAX_WINDOW;
use crate::share::{Attaching, Attachment};
use crate::transport::{LaneIx, LinkIx, Wr};
use crate::verbs::{Access, Request};
use crate::wire::{Announcement, Key, Kind};
use crate::worker::{Handle, LinkMut, Posting, Worker};
use crate::{Engine, Memory, Path, PeerId, Result, View};

/// Memory up to this size is made in powers of two, and kept for later messages.
pub(super) const KEPT: usize = 1 << 20;
const KEPT_LANDINGS: usize = 4;

/// How much memory to make for a long message of `len` bytes.
pub(super) fn capacity_for(len: usize) -> usize {
    if len <= KEPT { len.next_power_of_two() } else { len }
}

/// The memory that a worker's long messages are read into.
pub(in crate::worker) struct Landings {
    /// The bytes of the messages that have a landing.
    used: Arc<AtomicUsize>,
    most: usize,
    /// The peers that wait for one, oldest first.
    line: VecDeque<PeerId>,
    kept: VecDeque<Memory>,
}

/// Private memory for one message. It counts against the worker's limit until it is dropped.
pub(crate) struct Landing {
    memory: Memory,
    len: usize,
    used: Arc<AtomicUsize>,
}

impl Landings {
    pub fn new(most: usize) -> Self {
        Self { used: Arc::default(), most, line: VecDeque::new(), kept: VecDeque::new() }
    }

    /// A landing for `peer`, or `None` until those before it have theirs and there is room.
    fn take(&mut self, peer: PeerId, len: usize, engine: &Engine) -> Option<Result<Landing>> {
        if !self.line.contains(&peer) {
            self.line.push_back(peer);
        }
        if self.line[0] != peer || self.used.load(Relaxed) + len > self.most {
            return None;
        }
        self.line.pop_front();
        let capacity = capacity_for(len);
        let kept = self.kept.iter().position(|memory| memory.len() == capacity);
        let memory = kept.and_then(|place| self.kept.remove(place));
        Some(memory.map_or_else(|| engine.allocate(capacity), Ok).map(|memory| {
            self.used.fetch_add(len, Relaxed);
            Landing { memory, len, used: self.used.clone() }
        }))
    }

    pub(super) fn leave_line(&mut self, peer: PeerId) {
        self.line.retain(|&other| other != peer);
    }

    /// Takes back the landing of a message that was read whole.
    pub(super) fn recycle(&mut self, landing: Landing) {
        if landing.memory.len() <= KEPT {
            self.kept.truncate(KEPT_LANDINGS - 1);
            self.kept.push_front(landing.memory.clone());
        }
    }
}

impl Landing {
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the memory has at least `len` bytes, and was never granted. Only a fetch writes it,
        // and that gives up the landing once its reads have all completed.
        unsafe { std::slice::from_raw_parts(self.memory.region().as_ptr(), self.len) }
    }
}

impl Drop for Landing {
    fn drop(&mut self) {
        self.used.fetch_sub(self.len, Relaxed);
    }
}

/// A long message that has been announced.
pub(super) struct Fetch {
    len: usize,
    source: Source,
    landing: Option<Landing>,
    /// How many bytes have been asked for.
    done: usize,
    /// The slot that waits for its reads.
    step: Handle,
}

enum Source {
    /// Its owner has been asked to let it be mapped.
    Asked(Attaching, Key),
    Known(Arc<Import>),
}

impl Fetch {
    /// Asks for as much of the message as the lanes take. Tells whether that was the rest.
    fn read(&mut self, op: &mut Posting<'_>) -> Result<bool> {
        let (Source::Known(key), Some(landing)) = (&self.source, &self.landing) else {
            return Ok(false);
        };
        if key.is_mapped {
            let len = Posting::BURST.min(self.len - self.done);
            View(key).copy(
                self.done,
                landing.memory.span(self.done..self.done + len)?,
                Access::READ,
            )?;
            op.on_copy(len);
            self.done += len;
            return Ok(self.done == self.len);
        }
        let lanes = op.link.rdma().stripes(self.len);
        let size = op.piece_size(self.len, lanes);
        while self.done < self.len {
            let (lane, len) =
                (LaneIx::stripe(self.done / size, lanes), size.min(self.len - self.done));
            if !op.is_hungry(lane, size) {
                return Ok(false);
            }
            let (device, rail) =
                (op.link.rdma()[lane].remote_device(), op.link.rdma()[lane].rail());
            let entry =
                key.key.entries.get(device).ok_or_else(|| error!(Malformed, "a bad key"))?;
            let sink = landing.memory.span(self.done..self.done + len)?.sink(rail)?;
            let wr = Wr { fetches: true, bytes: len, ..op.wr() };
            op.post(lane, wr, Request::read(sink, entry.at(self.done as u64)))?;
            self.done += len;
        }
        Ok(true)
    }
}

impl Worker {
    /// Fails if the peer has broken the protocol.
    pub(super) fn begin_fetch(&mut self, index: LinkIx, announced: Announcement) -> Result<()> {
        let Announcement { len, key } = announced;
        let link = &mut self.links[index];
        let (owner, may_map) = (link.incarnation(), key.shared && link.path() != Path::Rdma);
        let (Some(exchange), Some(arrivals)) = (&mut link.messages, &self.arrivals) else {
            return Ok(());
        };
        let inbound = &mut exchange.inbound;
        if inbound.fetch.is_some() || inbound.window.untaken() >= MAX_WINDOW.into() {
            return Err(error!(Malformed, "it announced a long message out of turn"));
        }
        if len > arrivals.landings.most || key.owner != owner {
            return Err(error!(Malformed, "it announced a message that this end cannot take"));
        }
        let shared = &self.engine.shared;
        let source = match inbound.latest_key.take().filter(|latest| latest.key == key) {
            Some(latest) => Source::Known(latest),
            None => {
                let ask = || Attaching::start(&shared.lease_client, &key, &self.sleep.inbox).ok();
                match may_map.then(ask).flatten() {
                    Some(attaching) => Source::Asked(attaching, key),
                    None => Source::Known(
                        shared.imports.unlisted(key, Err(error!(Unsupported, "it is not mapped"))),
                    ),
                }
            }
        };
        let step = self.slots.open();
        inbound.fetch = Some(Box::new(Fetch { len, source, landing: None, done: 0, step }));
        self.add_chore(index);
        Ok(())
    }

    /// Tells whether anything moved.
    pub(super) fn advance_fetch(&mut self, index: LinkIx) -> bool {
        let link = &mut self.links[index];
        let (peer, is_open) = (link.id(), link.is_open());
        let exchange = link.messages.as_mut().filter(|_| is_open);
        let Some(mut fetch) = exchange.and_then(|it| it.inbound.fetch.take()) else { return false };
        let before = fetch.done;
        let outcome;
        (*fetch, outcome) = self.fetch_more(index, *fetch);
        let link = &mut self.links[index];
        // The link may have failed meanwhile, and then the fetch ends with it.
        let is_open = link.is_open();
        let (Some(exchange), Some(arrivals)) =
            (link.messages.as_mut().filter(|_| is_open), &mut self.arrivals)
        else {
            return true;
        };
        let (inbound, has_landed) =
            (&mut exchange.inbound, self.slots[fetch.step.slot()].has_ended());
        match outcome {
            Err(why) => {
                crate::log!(WARN, len = fetch.len, %why, "cannot fetch a long message");
                exchange.owe(Kind::Declined);
            }
            Ok(true) if has_landed => {
                let Fetch { source, landing, step, .. } = *fetch;
                self.slots.abandon(step);
                if let Source::Known(key) = source {
                    inbound.latest_key = Some(key).filter(|key| key.key.len <= KEPT);
                }
                inbound.window.on_arrival();
                if inbound.peek_ring().is_some() {
                    arrivals.poll_ring(peer, inbound);
                }
                landing.into_iter().for_each(|it| arrivals.push(peer, Body::Long(Box::new(it))));
                exchange.owe(Kind::Fetched);
            }
            Ok(_) => {
                let has_moved = fetch.done != before;
                inbound.fetch = Some(fetch);
                return has_moved;
            }
        }
        true
    }

    /// Takes a fetch as far as it can go now. Also tells whether all of it has been asked for.
    fn fetch_more(&mut self, index: LinkIx, mut fetch: Fetch) -> (Fetch, Result<bool>) {
        fetch.source = match fetch.source {
            Source::Asked(attaching, key) if attaching.is_answered() => {
                let attachment = attaching.finish(&key);
                let import = self.engine.shared.imports.unlisted(key, attachment);
                Attachment::watch(import.clone());
                Source::Known(import)
            }
            source => source,
        };
        if let (Source::Known(_), None, Some(arrivals)) =
            (&fetch.source, &fetch.landing, &mut self.arrivals)
        {
            let peer = self.links[index].id();
            match arrivals.landings.take(peer, fetch.len, &self.engine).transpose() {
                Ok(landing) => fetch.landing = landing,
                Err(why) => return (fetch, Err(why)),
            }
        }
        if fetch.done == fetch.len {
            return (fetch, Ok(true));
        }
        let step = fetch.step.slot();
        let outcome = Posting::turn(LinkMut::new(self, index), step, |op| fetch.read(op));
        (fetch, outcome)
    }
}
