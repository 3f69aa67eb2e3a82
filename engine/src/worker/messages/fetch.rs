//! The receiver's part in a rendezvous: it reads a long message from its sender's memory.
//!
//! A sender has one long message out at a time, and sends nothing more until it is answered. So the
//! message can join the line when it is whole, and is still in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use bellpull_base::{clock, error};

use super::Body;
use crate::import::Import;
use crate::messages::MAX_WINDOW;
use crate::share::{Attaching, Attachment};
use crate::transport::{Avoided, LinkIx, Wr};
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
    /// For messages of up to [`KEPT`] bytes, and for longer ones. So no huge message holds up the rest.
    budgets: [Budget; 2],
    kept: VecDeque<Memory>,
}

struct Budget {
    /// The bytes of the messages that have a landing.
    used: Arc<AtomicUsize>,
    most: usize,
    /// The peers that wait for one, oldest first.
    line: VecDeque<PeerId>,
}

/// Private memory for one message. It counts against its budget until it is dropped.
pub(crate) struct Landing {
    memory: Memory,
    len: usize,
    used: Arc<AtomicUsize>,
    /// The message's number in its sender's sequence is at most this.
    pub(super) latest_number: u64,
}

impl Landings {
    pub fn new(longest: usize) -> Self {
        let budget = |most| Budget { used: Arc::default(), most, line: VecDeque::new() };
        Self { budgets: [longest.min(64 * KEPT), longest].map(budget), kept: VecDeque::new() }
    }

    /// A landing for `peer`, or `None` until those before it have theirs and there is room.
    fn take(&mut self, peer: PeerId, len: usize, engine: &Engine) -> Option<Result<Landing>> {
        let Budget { used, most, line } = &mut self.budgets[usize::from(len > KEPT)];
        if !line.contains(&peer) {
            line.push_back(peer);
        }
        if line[0] != peer || used.load(Relaxed) + len > *most {
            return None;
        }
        line.pop_front();
        let capacity = capacity_for(len);
        let kept = self.kept.iter().position(|memory| memory.len() == capacity);
        let memory = kept.and_then(|place| self.kept.remove(place));
        Some(memory.map_or_else(|| engine.allocate(capacity), Ok).map(|memory| {
            used.fetch_add(len, Relaxed);
            Landing { memory, len, used: used.clone(), latest_number: 0 }
        }))
    }

    pub(super) fn leave_line(&mut self, peer: PeerId) {
        self.budgets.iter_mut().for_each(|budget| budget.line.retain(|&other| other != peer));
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
    /// When to decline it if it still has no landing. That is well before its sender gives the link up.
    deadline: Instant,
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
        let stripes = op.link.rdma.stripes(self.len, Avoided { ours: 0, theirs: key.key.avoided });
        let size = op.piece_size(self.len, stripes.count());
        while self.done < self.len {
            let (lane, len) = (stripes.lane(self.done / size), size.min(self.len - self.done));
            if !op.is_hungry(lane, size) {
                return Ok(false);
            }
            let (device, rail) =
                (op.link.rdma()[lane].remote_device(), op.link.rdma()[lane].rail());
            let entry =
                key.key.entries.get(device).ok_or_else(|| error!(Malformed, "a bad key"))?;
            let sink = landing.memory.span(self.done..self.done + len)?.sink(rail)?;
            // It is no work of the caller's, which a flush would wait for or a failure lose.
            let step = self.step.slot();
            let wr =
                Wr { fetches: true, internal: true, bytes: len, waiter: Some(step), ..op.wr() };
            op.post(lane, wr, Request::read(sink, entry.at(self.done as u64)))?;
            op.link.slots()[step].add_parts(1);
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
        if len > arrivals.options.longest as usize || key.owner != owner {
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
        let (step, deadline) = (self.slots.open(), clock::now() + shared.timeout / 2);
        inbound.fetch =
            Some(Box::new(Fetch { len, source, landing: None, deadline, done: 0, step }));
        self.add_chore(index);
        Ok(())
    }

    /// Tells whether anything moved.
    pub(super) fn advance_fetch(&mut self, index: LinkIx) -> bool {
        let link = &mut self.links[index];
        let (peer, may_feed) = (link.id(), link.may_feed());
        let exchange = link.messages.as_mut().filter(|_| may_feed);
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
                arrivals.landings.leave_line(peer);
                exchange.owe(Kind::Declined);
            }
            Ok(true) if has_landed => {
                let Fetch { source, landing, step, .. } = *fetch;
                self.slots.abandon(step);
                if let Source::Known(key) = source {
                    inbound.latest_key = Some(key).filter(|key| key.key.len <= KEPT);
                }
                if let Some(mut landing) = landing {
                    landing.latest_number = inbound.window.taken() + u64::from(MAX_WINDOW);
                    inbound.window.on_arrival();
                    arrivals.push(peer, Body::Long(Box::new(landing)));
                }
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
        if fetch.landing.is_none() && clock::now() >= fetch.deadline {
            return (
                fetch,
                Err(error!(Exhausted, "long messages that were not taken leave no room")),
            );
        }
        if fetch.done == fetch.len {
            return (fetch, Ok(true));
        }
        let step = fetch.step.slot();
        let outcome = Posting::turn(LinkMut::new(self, index), step, |op| {
            fetch
                .read(op)
                .or_else(|why| if op.link.discover_removal() { Ok(false) } else { Err(why) })
        });
        (fetch, outcome)
    }
}
