//! One seed's story: operations and mishaps, then fair weather, in which all must work again.

use std::collections::BTreeMap;
use std::time::Duration;

use bellpull::{Event, Result, Worker};
use bellpull_base::simulation::{Simulation, Weather};
use fastrand::Rng;

use crate::handshake;
use crate::host::{BUFFERS, Host, Settings};
use crate::operation::{self, Stage};
use crate::reference::{Effect, End, Reference};

const TURNS: usize = 48;
/// Far more than the timeouts of all of a story's operations, one after the other.
const FOR_EVER: Duration = Duration::from_secs(1000);

/// How much has happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub complete: u64,
    pub refused: u64,
    pub unknown: u64,
    pub partitions: u64,
    pub restarts: u64,
    pub retransmissions: u64,
    pub handshakes: u64,
    pub failed_handshakes: u64,
}

struct Pending {
    /// From one host to another.
    route: [usize; 2],
    reference: usize,
    effect: Effect,
    /// `None` if it was only posted.
    collect: Option<Collect>,
}

type Collect = Box<dyn FnOnce(&mut Worker) -> End>;

struct Story<'a> {
    world: &'a Simulation,
    random: Rng,
    settings: Settings,
    hosts: Vec<Host>,
    /// One for each run of a host.
    references: Vec<Reference>,
    pending: BTreeMap<u64, Pending>,
    operations: u64,
    /// Nothing is lost, so nothing may fail.
    fair: bool,
    tally: &'a mut Tally,
}

/// Panics if anything is amiss. Returns a digest of the packets.
pub fn tell(seed: u64, tally: &mut Tally) -> u64 {
    Simulation::run(seed, |world| {
        let mut random = Rng::with_seed(!seed);
        let (settings, fair) = (Settings::invent(&mut random), random.u8(..5) == 0);
        let (hosts, references, pending) = Default::default();
        Story { world, random, settings, hosts, references, pending, operations: 0, fair, tally }
            .unfold()
            .unwrap();
        world.history()
    })
}

impl Story<'_> {
    fn unfold(mut self) -> Result<()> {
        for index in 0..self.random.choice([2, 2, 2, 3]).unwrap() {
            self.hosts.push(Host::boot(index, &self.settings, &mut self.references)?);
        }
        self.drive_devices();
        self.routes().try_for_each(|route| self.mend(route))?;
        let weather = self.invent_weather();
        self.world.change_weather(|it| *it = weather);
        (0..TURNS).try_for_each(|_| self.take_turn())?;
        self.finish_all()?;

        // A straggler from the bad times may still arrive.
        self.world.change_weather(|it| *it = Weather::default());
        self.fair = true;
        self.routes().try_for_each(|route| self.reconnect(route))?;
        self.routes().try_for_each(|route| self.operate(route))?;
        self.finish_all()?;
        self.references.iter().for_each(Reference::audit);
        for host in &self.hosts {
            assert_eq!(host.buffers.available(), BUFFERS, "a buffer has not come back");
            let statistics = host.worker.statistics();
            self.tally.retransmissions += statistics[0].retransmissions.unwrap_or(0);
        }
        Ok(())
    }

    fn invent_weather(&mut self) -> Weather {
        let mut chance = || self.random.choice([0.0, 0.0, 0.02, 0.1, 0.3]).unwrap();
        let (duplication, reordering) = (chance(), chance());
        let (loss, corruption) = if self.fair { (0.0, 0.0) } else { (chance(), chance()) };
        let straggle = Duration::from_micros(self.random.choice([20, 300, 4000]).unwrap());
        Weather { loss, duplication, reordering, corruption, straggle, cuts: Vec::new() }
    }

    fn routes(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let count = self.hosts.len();
        (0..count).flat_map(move |from| (1..count).map(move |on| [from, (from + on) % count]))
    }

    /// Has each device work whenever this thread is idle, as its own thread would.
    fn drive_devices(&self) {
        let devices: Vec<_> = self.hosts.iter().map(|host| host.device.clone()).collect();
        let world = self.world.clone();
        let born = world.age();
        self.world.meanwhile(move || {
            assert!(world.age() - born < FOR_EVER, "a wait never ends");
            devices.iter().for_each(|device| device.progress());
        });
    }

    fn take_turn(&mut self) -> Result<()> {
        let routes: Vec<_> = self.routes().collect();
        let route @ [from, to] = self.random.choice(routes).unwrap();
        match self.random.u8(if self.fair { 4..100 } else { 0..100 }) {
            0 => self.restart(from)?,
            1 => self.disconnect(route)?,
            2 | 3 => {
                let (here, there) = (self.settings.gid(from), self.settings.gid(to));
                let cuts = &[(here, there), (there, here)][..self.random.usize(1..=2)];
                self.world.change_weather(|weather| weather.cuts.extend(cuts));
                self.tally.partitions += 1;
            }
            4..12 => self.world.change_weather(|weather| weather.cuts.clear()),
            12..20 => self.mend(route)?,
            20..24 => self.flush(route)?,
            24..44 => (0..self.random.choice([1, 3, 20]).unwrap()).for_each(|_| self.step()),
            _ => self.operate(route)?,
        }
        Ok(())
    }

    fn operate(&mut self, route @ [from, to]: [usize; 2]) -> Result<()> {
        let Host { worker, buffers, links, .. } = &mut self.hosts[from];
        let Some(link) = &links[to] else { return Ok(()) };
        self.operations += 1;
        let (id, reference, target) = (self.operations, link.reference, worker.peer(link.peer)?);
        let memory = &mut self.references[reference];
        let invented =
            operation::invent(&mut self.random, (target, &link.key), buffers, memory, id);
        let Some((effect, stage)) = invented else { return Ok(()) };
        let collect = match stage {
            Stage::Started(collect) => Some(collect),
            Stage::Posted => None,
            Stage::Ended(end) => {
                self.settle(reference, effect, end);
                return Ok(());
            }
        };
        self.pending.insert(id, Pending { route, reference, effect, collect });
        Ok(())
    }

    fn settle(&mut self, reference: usize, effect: Effect, end: End) {
        assert!(!self.fair || matches!(end, End::Complete(_)), "{end:?}, in fair weather");
        *match end {
            End::Complete(_) => &mut self.tally.complete,
            End::NotApplied => &mut self.tally.refused,
            End::Unknown => &mut self.tally.unknown,
        } += 1;
        self.references[reference].settle(effect, end);
    }

    /// Ends the pending operations that no event will announce.
    fn settle_where(&mut self, chosen: impl Fn(&Pending) -> bool, end: impl Fn() -> End) {
        let ids = self.pending.iter().filter(|(_, it)| chosen(it)).map(|(&id, _)| id);
        for id in ids.collect::<Vec<_>>() {
            let Pending { reference, effect, .. } = self.pending.remove(&id).unwrap();
            self.settle(reference, effect, end());
        }
    }

    fn step(&mut self) {
        self.world.idle();
        (0..self.hosts.len()).for_each(|index| self.take_events(index));
    }

    fn take_events(&mut self, index: usize) {
        while let Some(event) = self.hosts[index].worker.next_event(Duration::ZERO) {
            if let Event::Ended(id) = event {
                let pending = self.pending.remove(&id).expect("an operation ends only once");
                let collect = pending.collect.expect("only a request announces its end");
                let end = self.hosts[index].worker.within(Duration::ZERO, collect);
                self.settle(pending.reference, pending.effect, end);
            }
        }
    }

    fn flush(&mut self, route @ [from, to]: [usize; 2]) -> Result<()> {
        let Host { worker, links, .. } = &mut self.hosts[from];
        let Some(link) = &links[to] else { return Ok(()) };
        let flushed = worker.peer(link.peer)?.flush().is_ok();
        let end = || if flushed { End::Complete(None) } else { End::Unknown };
        self.settle_where(|it| it.route == route && it.collect.is_none(), end);
        self.expect_none_on(route);
        Ok(())
    }

    fn expect_none_on(&mut self, route: [usize; 2]) {
        self.take_events(route[0]);
        assert!(self.pending.values().all(|it| it.route != route), "an operation has not ended");
    }

    /// Lets requests end by themselves, and only then flushes what was posted.
    fn finish_all(&mut self) -> Result<()> {
        while self.pending.values().any(|it| it.collect.is_some()) {
            self.step();
        }
        self.routes().try_for_each(|route| self.flush(route))
    }

    /// One end aborts, and the other is not told.
    fn disconnect(&mut self, route @ [from, to]: [usize; 2]) -> Result<()> {
        let Some(link) = self.hosts[from].links[to].take() else { return Ok(()) };
        self.hosts[from].worker.abort(link.peer)?;
        self.settle_where(|it| it.route == route && it.collect.is_none(), || End::Unknown);
        self.expect_none_on(route);
        Ok(())
    }

    fn reconnect(&mut self, [a, b]: [usize; 2]) -> Result<()> {
        if a < b {
            self.disconnect([a, b])?;
            self.disconnect([b, a])?;
            self.connect([a, b])?;
        }
        Ok(())
    }

    /// Connects by the handshake. If that fails, or in its place, it connects by records, which no
    /// weather can stop, so that the story always has a connection to use.
    fn connect(&mut self, mut route: [usize; 2]) -> Result<()> {
        if self.random.u8(..4) > 0 {
            self.random.shuffle(&mut route);
            let hosts = (&mut self.hosts[..], &self.settings);
            if handshake::connect(self.world, &mut self.random, hosts, route, self.fair)? {
                self.tally.handshakes += 1;
                return Ok(());
            }
            assert!(!self.fair, "a handshake has failed in fair weather");
            self.tally.failed_handshakes += 1;
        }
        Host::connect(&mut self.hosts, route, &self.settings)
    }

    /// Connects again, if this end knows that it must.
    fn mend(&mut self, [from, to]: [usize; 2]) -> Result<()> {
        let Host { worker, links, .. } = &mut self.hosts[from];
        match &links[to] {
            Some(link) if worker.peer(link.peer)?.failure().is_none() => Ok(()),
            _ => self.reconnect([from.min(to), from.max(to)]),
        }
    }

    /// The new process has the address of the old, and gets the packets that were meant for it.
    fn restart(&mut self, index: usize) -> Result<()> {
        self.hosts[index] = Host::boot(index, &self.settings, &mut self.references)?;
        self.drive_devices();
        self.settle_where(|it| it.route[0] == index, || End::Unknown);
        self.tally.restarts += 1;
        Ok(())
    }
}

impl Drop for Story<'_> {
    fn drop(&mut self) {
        self.world.meanwhile(|| ());
        if std::thread::panicking() {
            eprintln!("{:?}\n{:?}", self.world, self.settings);
        }
    }
}
