//! A link that misbehaves on purpose, and repeatably.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use super::Link;
use crate::{GsoBatch, Route};

/// What to do to the packets that a device sends. The default does nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Faults {
    /// The same seed picks the same packets out of the same stream.
    pub seed: u64,
    /// The chance that a packet is dropped, from 0 to 1.
    pub loss: f64,
    /// The chance that a packet is sent twice.
    pub duplication: f64,
    /// The chance that a packet is held back for up to 200 µs, so that later ones pass it.
    pub reordering: f64,
    /// How long every packet is held back.
    pub delay: Duration,
}

impl Faults {
    const MAX_DELAY: Duration = Duration::from_secs(60);

    pub(crate) fn validate(&self) -> io::Result<()> {
        let chances = [
            ("loss", self.loss),
            ("duplication", self.duplication),
            ("reordering", self.reordering),
        ];
        let problem = match chances.iter().find(|(_, chance)| !(0.0..=1.0).contains(chance)) {
            Some((name, chance)) => format!("the {name} rate is {chance}; give one from 0 to 1"),
            None if self.delay > Self::MAX_DELAY => {
                format!("the delay is {:?}; give at most {:?}", self.delay, Self::MAX_DELAY)
            }
            None => return Ok(()),
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }
}

const MAX_STRAGGLE_NANOS: u64 = 200_000;
/// Like a router's queue, this one drops what it cannot hold.
const MAX_HELD: usize = 8192;

/// Applies [`Faults`] to what is sent through another link.
#[derive(Debug)]
pub struct Faulty<L> {
    inner: L,
    faults: Faults,
    random: fastrand::Rng,
    /// When each held packet is due, its place in the order of arrival, and its index in `cells`.
    held: BinaryHeap<Reverse<(Instant, u64, usize)>>,
    cells: Vec<(Route, Vec<u8>)>,
    vacant: Vec<usize>,
    arrivals: u64,
    /// Where the packets that are due are gathered.
    outgoing: GsoBatch,
    losses: u64,
    /// Nothing passes, in either direction.
    pub(crate) unplugged: bool,
}

impl<L: Link> Faulty<L> {
    /// Wraps `inner`.
    pub fn new(inner: L, faults: Faults) -> Self {
        Self {
            inner,
            faults,
            random: fastrand::Rng::with_seed(faults.seed),
            held: BinaryHeap::new(),
            cells: Vec::new(),
            vacant: Vec::new(),
            arrivals: 0,
            outgoing: GsoBatch::new(),
            losses: 0,
            unplugged: false,
        }
    }

    /// The wrapped link.
    pub fn inner(&self) -> &L {
        &self.inner
    }

    /// The wrapped link.
    pub fn inner_mut(&mut self) -> &mut L {
        &mut self.inner
    }

    /// Changes the faults from the next packet on.
    pub fn set(&mut self, faults: Faults) {
        self.faults = faults;
        self.random.seed(faults.seed);
    }

    /// How many packets have been dropped.
    pub fn losses(&self) -> u64 {
        self.losses
    }

    /// Decides a packet's fate, and returns whether it leaves now.
    fn spares(&mut self, now: Instant, route: &Route, packet: &[u8]) -> bool {
        let Faults { loss, duplication, reordering, delay, .. } = self.faults;
        if self.random.f64() < loss {
            self.losses += 1;
            return false;
        }
        if self.random.f64() < duplication {
            let due = now + delay + self.straggle();
            self.hold(due, route, packet);
        }
        let late = self.random.f64() < reordering;
        let delay = if late { delay + self.straggle() } else { delay };
        if !delay.is_zero() {
            self.hold(now + delay, route, packet);
        }
        delay.is_zero()
    }

    fn straggle(&mut self) -> Duration {
        Duration::from_nanos(self.random.u64(1..=MAX_STRAGGLE_NANOS))
    }

    fn hold(&mut self, due: Instant, route: &Route, packet: &[u8]) {
        if self.held.len() == MAX_HELD {
            self.losses += 1;
            return;
        }
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.cells.push((*route, Vec::new()));
            self.cells.len() - 1
        });
        self.cells[index].0 = *route;
        packet.clone_into(&mut self.cells[index].1);
        self.arrivals += 1;
        self.held.push(Reverse((due, self.arrivals, index)));
    }

    /// Sends the held packets that are due.
    fn release(&mut self, now: Instant) {
        while let Some(&Reverse((due, _, index))) = self.held.peek()
            && due <= now
        {
            let (route, packet) = &self.cells[index];
            if self.outgoing.accepts_route(route)
                && let Some(room) = self.outgoing.reserve(packet.len())
            {
                room.copy_from_slice(packet);
                self.outgoing.commit(packet.len());
                self.held.pop();
                self.vacant.push(index);
            } else {
                self.dispatch(now);
            }
        }
        self.dispatch(now);
    }

    fn dispatch(&mut self, now: Instant) {
        if !self.outgoing.is_empty() && !self.inner.send(now, &mut self.outgoing) {
            self.losses += self.outgoing.len() as u64;
        }
        self.outgoing.clear();
    }
}

impl<L: Link> Link for Faulty<L> {
    #[inline]
    fn send(&mut self, now: Instant, batch: &mut GsoBatch) -> bool {
        if self.unplugged {
            self.losses += batch.len() as u64;
            return true;
        }
        if self.faults == (Faults { seed: self.faults.seed, ..Faults::default() }) {
            return self.inner.send(now, batch);
        }
        self.release(now);
        let route = *batch.route();
        batch.retain(|packet| self.spares(now, &route, packet));
        if !batch.is_empty() && !self.inner.send(now, batch) {
            self.losses += batch.len() as u64;
        }
        true
    }

    #[inline]
    fn receive(
        &mut self,
        now: Instant,
        mut deliver: impl FnMut(&Ipv6Addr, &Ipv6Addr, u16, &[u8]),
    ) -> bool {
        if !self.held.is_empty() {
            self.release(now);
        }
        let unplugged = self.unplugged;
        self.inner.receive(now, |source, destination, slid, packet| {
            if !unplugged {
                deliver(source, destination, slid, packet);
            }
        })
    }

    fn deadline(&self) -> Option<Instant> {
        let due = self.held.peek().map(|&Reverse((due, ..))| due);
        due.into_iter().chain(self.inner.deadline()).min()
    }
}
