//! Messages, cancellation and failover between two hosts with two NICs each.
//!
//! The judge is a shadow copy. A *cell* of memory has one transfer at a time. As soon as that has ended,
//! the cell is overwritten, so a write that lands late or twice shows at the next look.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bellpull::internal::{self, PeerExt};
use bellpull::verbs::{DeviceEvent, DeviceOptions, Progress};
use bellpull::{
    Access, Engine, EngineOptions, ErrorKind, Grant, Memory, MessageOptions, Path, PeerId,
    PeerOptions, RemoteKey, Request, Result, Worker, WorkerOptions,
};
use bellpull_base::simulation::{Simulation, Weather};
use bellpull_tests::pattern;
use fastrand::Rng;

const TURNS: usize = 60;
const CELL: usize = 3000;
/// Each host's memory has the cells for its peer's transfers, those for its own, and then a counter.
const CELLS: usize = 4;
const COUNTER: usize = 2 * CELLS * CELL;
const FOR_EVER: Duration = Duration::from_secs(1000);

/// How much has happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    pub transfers: u64,
    pub cancelled_midway: u64,
    pub unknown_atomics: u64,
    pub reported_losses: u64,
    pub silent_losses: u64,
    pub returns: u64,
    pub failed_links: u64,
    pub restarts: u64,
    /// From a NIC's report to the end of the next operation, on a network that loses nothing else.
    pub longest_pause: Duration,
}

fn address(host: usize, nic: usize) -> Ipv4Addr {
    [Ipv4Addr::new(192, 0, 2, 1 + host as u8), Ipv4Addr::new(198, 51, 100, 1 + host as u8)][nic]
}

struct Host {
    worker: Worker,
    memory: Memory,
    grant: Grant,
    peer: Option<(PeerId, RemoteKey)>,
    /// What each cell holds, unless a transfer may still change it.
    shadow: [Option<Vec<u8>>; 2 * CELLS],
    /// The least and the most that its counter can hold.
    counted: (u64, u64),
    /// The messages that it has queued and its peer has not taken, with whether each is complete.
    messages: VecDeque<(u64, usize, bool)>,
    /// Those that a later one has overtaken, and which so must not be complete.
    passed_over: Vec<u64>,
    operations: Vec<Operation>,
    /// Its steps of a failover, on their way to the peer.
    steps: Vec<Vec<u8>>,
}

enum Operation {
    Send(u64, Request<()>),
    /// Between this cell of the peer's and its twin here. It leaves these bytes at its destination.
    Transfer {
        cell: usize,
        is_put: bool,
        bytes: Vec<u8>,
        request: Request<()>,
    },
    Add(Request<u64>),
}

struct Story<'a> {
    world: &'a Simulation,
    random: Rng,
    worker: WorkerOptions,
    peer: PeerOptions,
    hosts: Vec<Host>,
    /// The host and the NIC that are cut off, and whether that was reported.
    outage: Option<(usize, usize, bool)>,
    /// Only NICs that say so fail, so the link and all but its atomics must succeed.
    fair: bool,
    serial: u64,
    tally: &'a mut Tally,
}

/// Panics if anything is amiss.
pub fn tell(seed: u64, tally: &mut Tally) {
    Simulation::run(seed, |world| {
        let mut random = Rng::with_seed(!seed);
        let (mut worker, mut peer, mut messages) =
            (WorkerOptions::default(), PeerOptions::default(), MessageOptions::default());
        (messages.short, messages.longest) = (256, 4000);
        messages.buffers = random.choice([0, 8, 40]).unwrap();
        (worker.spin, worker.max_peers, worker.failover) = (Duration::MAX, 1, true);
        (worker.max_outstanding, worker.messages) =
            (random.choice([2, 64]).unwrap(), Some(messages));
        (peer.depth, peer.max_request) =
            (random.choice([4, 32]).unwrap(), random.choice([None, Some(300)]).unwrap());
        peer.path_settings.set("mtu", random.choice(["256", "1024"]).unwrap()).unwrap();
        peer.path_settings.ack_timeout = random.choice([8, 800]).map(Duration::from_millis);
        let fair = random.bool();
        Story {
            world,
            random,
            worker,
            peer,
            hosts: Vec::new(),
            outage: None,
            fair,
            serial: 0,
            tally,
        }
        .unfold()
        .unwrap();
    });
}

impl Story<'_> {
    fn unfold(&mut self) -> Result<()> {
        self.hosts = vec![self.boot(0)?, self.boot(1)?];
        self.connect()?;
        let mut chance = || self.random.choice([0.0, 0.02, 0.2]).unwrap();
        let (duplication, reordering) = (chance(), chance());
        let loss = if self.fair { 0.0 } else { chance() };
        let straggle = Duration::from_micros(self.random.choice([20, 4000]).unwrap());
        let weather = Weather { loss, duplication, reordering, straggle, ..Weather::default() };
        self.world.change_weather(|it| *it = weather);
        (0..TURNS).try_for_each(|_| self.take_turn())?;

        self.finish_all()?;
        self.restore_nic();
        // Whatever still straggles arrives meanwhile.
        (0..12).try_for_each(|_| self.step())?;
        for host in &self.hosts {
            (0..2 * CELLS).for_each(|cell| host.audit(cell));
            assert!((host.counted.0..=host.counted.1).contains(&host.memory.load(COUNTER)?));
        }
        if self.fair {
            self.step_until(|story| {
                let lanes =
                    |host: &mut Host| host.worker.peer(host.id()).unwrap().connections().len();
                story.hosts.iter_mut().all(|host| lanes(host) == 2)
            })?;
        }
        Ok(())
    }

    fn boot(&self, index: usize) -> Result<Host> {
        let mut options = EngineOptions::default();
        options.path = Some(Path::Rdma);
        options.timeout = Some(Duration::from_secs(5));
        options.devices = Vec::from_iter((0..2).map(|nic| {
            let mut device = DeviceOptions::named("soft");
            device.address = Some((address(index, nic), 4791).into());
            (device.progress, device.loss) = (Progress::Manual, Some(0.0));
            device
        }));
        let engine = Engine::open(&options)?;
        let memory = engine.allocate(COUNTER + 8)?;
        Ok(Host {
            worker: engine.worker_with(&self.worker)?,
            grant: memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?,
            memory,
            peer: None,
            shadow: std::array::from_fn(|_| Some(vec![0; CELL])),
            counted: (0, 0),
            messages: VecDeque::new(),
            passed_over: Vec::new(),
            operations: Vec::new(),
            steps: Vec::new(),
        })
    }

    fn connect(&mut self) -> Result<()> {
        let [a, b] = &mut self.hosts[..] else { unreachable!() };
        let offers = [a.worker.offer(&self.peer)?, b.worker.offer(&self.peer)?];
        let keys = [a.grant.pack(), b.grant.pack()];
        for (here, host) in self.hosts.iter_mut().enumerate() {
            let id = offers[here].0;
            host.worker.join(id, &offers[1 - here].1)?;
            host.worker.peer(id)?.exchange_failover_steps(Vec::new());
            host.peer = Some((id, host.worker.peer(id)?.unpack(&keys[1 - here])?));
        }
        Ok(())
    }

    fn take_turn(&mut self) -> Result<()> {
        let here = self.random.usize(..2);
        self.serial += 1;
        match self.random.u8(if self.fair { 3..100 } else { 0..100 }) {
            0 => self.restart(here)?,
            1..3 => self.lose_nic(here, false)?,
            3..8 => self.lose_nic(here, true)?,
            8..12 => self.restore_nic(),
            12..20 => self.cancel(here),
            20..45 => self.send(here),
            45..65 => self.transfer(here)?,
            65..70 => self.add(here),
            _ => (0..self.random.choice([1, 2, 10]).unwrap()).try_for_each(|_| self.step())?,
        }
        Ok(())
    }

    fn lose_nic(&mut self, host: usize, is_reported: bool) -> Result<()> {
        if self.outage.is_some() {
            return Ok(());
        }
        let nic = self.random.usize(..2);
        let is_timed = self.fair && self.random.bool();
        if is_timed {
            // So that the pause is not that of a queue, or of the last NIC's return.
            self.finish_all()?;
        }
        let [near, far]: [Ipv6Addr; 2] =
            [host, 1 - host].map(|it| address(it, nic).to_ipv6_mapped());
        self.world.change_weather(|weather| weather.cuts = vec![(near, far), (far, near)]);
        self.outage = Some((host, nic, is_reported));
        if !is_reported {
            self.tally.silent_losses += 1;
            return Ok(());
        }
        internal::report(self.hosts[host].worker.engine(), nic, DeviceEvent::PortDown(1));
        self.tally.reported_losses += 1;
        if is_timed {
            let (start, here) = (self.world.age(), self.random.usize(..2));
            self.transfer(here)?;
            self.step_until(|story| story.hosts[here].operations.is_empty())?;
            self.tally.longest_pause = self.tally.longest_pause.max(self.world.age() - start);
        }
        Ok(())
    }

    fn restore_nic(&mut self) {
        let Some((host, nic, is_reported)) = self.outage.take() else { return };
        self.world.change_weather(|weather| weather.cuts.clear());
        if is_reported {
            internal::report(self.hosts[host].worker.engine(), nic, DeviceEvent::PortUp(1));
            self.tally.returns += 1;
        }
    }

    fn send(&mut self, here: usize) {
        let most = self.random.choice([20, 300, 4000]).unwrap();
        let (serial, len, host) = (self.serial, self.random.usize(8..=most), &mut self.hosts[here]);
        let request = host.worker.peer(host.id()).unwrap().send(&message(serial, len)).queue();
        let Some(request) = accepted(request, self.fair) else { return };
        host.messages.push_back((serial, len, false));
        host.operations.push(Operation::Send(serial, request));
    }

    fn transfer(&mut self, here: usize) -> Result<()> {
        let (cell, is_put) = (self.random.usize(..CELLS), self.random.bool());
        let [host, other] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        host.audit(CELLS + cell);
        other.audit(cell);
        let (Some(ours), Some(theirs)) = (&host.shadow[CELLS + cell], &other.shadow[cell]) else {
            return Ok(());
        };
        let bytes = if is_put { ours } else { theirs }.clone();
        let span = host.memory.span((CELLS + cell) * CELL..(CELLS + cell + 1) * CELL)?;
        let (id, key) = host.peer.as_ref().unwrap();
        let mut peer = host.worker.peer(*id)?;
        let request = match (is_put, self.random.bool()) {
            (true, true) => peer.put(key, cell * CELL, span).queue(),
            (true, false) => peer.put(key, cell * CELL, &bytes).queue(),
            (false, _) => peer.get(key, cell * CELL, span).queue(),
        };
        if let Some(request) = accepted(request, self.fair) {
            (host.shadow[CELLS + cell], other.shadow[cell]) = (None, None);
            host.operations.push(Operation::Transfer { cell, is_put, bytes, request });
        }
        Ok(())
    }

    fn add(&mut self, here: usize) {
        let [host, other] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        let (id, key) = host.peer.as_ref().unwrap();
        if let Ok(request) = host.worker.peer(*id).unwrap().fetch_add(key, COUNTER, 1).queue() {
            host.operations.push(Operation::Add(request));
            other.counted.1 += 1;
        }
    }

    fn cancel(&mut self, here: usize) {
        let Host { worker, operations, .. } = &mut self.hosts[here];
        match self.random.choice(operations.iter()) {
            Some(Operation::Send(_, request) | Operation::Transfer { request, .. }) => {
                worker.start_cancel(request)
            }
            Some(Operation::Add(request)) => worker.start_cancel(request),
            None => {}
        }
    }

    /// Lets time pass, and gives each host a chance to run.
    fn step(&mut self) -> Result<()> {
        assert!(self.world.age() < FOR_EVER, "an operation never ends");
        self.world.idle();
        for here in 0..2 {
            self.hosts[here].worker.engine().devices().for_each(|device| device.progress());
            if self.random.u8(..4) == 0 {
                continue;
            }
            let theirs = std::mem::take(&mut self.hosts[1 - here].steps);
            let host = &mut self.hosts[here];
            let ours = host.worker.peer(host.id())?.exchange_failover_steps(theirs);
            host.steps.extend(ours);
            host.worker.progress();
            self.collect(here)?;
            (0..self.random.usize(..4)).try_for_each(|_| self.receive(here))?;
        }
        if self
            .hosts
            .iter_mut()
            .any(|host| host.worker.peer(host.id()).unwrap().failure().is_some())
        {
            let failures =
                self.hosts.iter_mut().map(|it| it.worker.peer(it.id()).unwrap().failure().cloned());
            assert!(!self.fair, "the link has failed: {:?}", Vec::from_iter(failures));
            self.tally.failed_links += 1;
            self.reconnect()?;
        }
        Ok(())
    }

    fn step_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> Result<()> {
        while !is_done(self) {
            self.step()?;
        }
        Ok(())
    }

    /// Waits until every operation has ended, and every message that was complete has been taken.
    fn finish_all(&mut self) -> Result<()> {
        let is_done =
            |host: &Host| host.operations.is_empty() && host.messages.iter().all(|it| !it.2);
        self.step_until(|story| story.hosts.iter().all(is_done))
    }

    fn receive(&mut self, here: usize) -> Result<()> {
        let [host, other] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        if let Some(received) = host.worker.receive(Duration::ZERO)? {
            // Each message before it must be one that has yet to be reported as not sent.
            let serial = u64::from_le_bytes(*received.first_chunk().unwrap());
            let place = other
                .messages
                .iter()
                .position(|it| it.0 == serial)
                .expect("it came twice, or was cancelled");
            assert!(
                other.messages.iter().take(place).all(|it| !it.2),
                "one before {serial} is missing"
            );
            other.passed_over.extend(other.messages.drain(..place).map(|it| it.0));
            let (_, len, _) = other.messages.pop_front().unwrap();
            assert!(*received == message(serial, len), "message {serial} is garbled");
            self.tally.messages += 1;
        }
        Ok(())
    }

    /// Judges the operations of a host's that have ended.
    fn collect(&mut self, here: usize) -> Result<()> {
        let [host, other] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        let worker = &host.worker;
        let ended = Vec::from_iter(host.operations.extract_if(.., |operation| match operation {
            Operation::Send(_, request) | Operation::Transfer { request, .. } => {
                worker.status(request).is_some()
            }
            Operation::Add(request) => worker.status(request).is_some(),
        }));
        for operation in ended {
            match operation {
                Operation::Send(serial, request) => {
                    let result = host.worker.wait(request);
                    host.on_sent(serial, &result);
                    is_over(&result, self.fair);
                }
                Operation::Transfer { cell, is_put, bytes, request } => {
                    let result = host.worker.wait(request);
                    let landed = if is_put { other.read(cell) } else { host.read(CELLS + cell) };
                    assert!(
                        result.is_err() || landed == bytes,
                        "a transfer is complete, and has not landed"
                    );
                    self.tally.transfers += u64::from(result.is_ok());
                    if is_over(&result, self.fair) {
                        self.tally.cancelled_midway +=
                            u64::from(result.is_err_and(|it| it.may_have_applied()));
                        self.serial += 2;
                        host.overwrite(CELLS + cell, self.serial);
                        other.overwrite(cell, self.serial - 1);
                    }
                }
                Operation::Add(request) => match host.worker.wait(request) {
                    Ok(_) => other.counted.0 += 1,
                    Err(error) if error.may_have_applied() => self.tally.unknown_atomics += 1,
                    Err(_) => other.counted.1 -= 1,
                },
            }
        }
        Ok(())
    }

    /// Both ends give the link up, and make another.
    fn reconnect(&mut self) -> Result<()> {
        self.restore_nic();
        for here in 0..2 {
            let host = &mut self.hosts[here];
            if let Some((id, _)) = host.peer.take() {
                host.worker.abort(id)?;
            }
            self.collect(here)?;
            assert!(self.hosts[here].operations.is_empty(), "an operation has outlived its link");
        }
        for host in &mut self.hosts {
            (host.messages, host.steps) = Default::default();
            // With the queue pairs of both ends gone, no cell can change.
            for cell in 0..2 * CELLS {
                host.audit(cell);
                host.shadow[cell] = Some(host.read(cell));
            }
            host.worker.progress();
        }
        self.connect()
    }

    /// The new process has the addresses of the old, and gets the packets that were meant for it.
    fn restart(&mut self, here: usize) -> Result<()> {
        let other = &mut self.hosts[1 - here];
        other.worker.abort(other.peer.take().unwrap().0)?;
        self.collect(1 - here)?;
        self.restore_nic();
        self.hosts[here] = self.boot(here)?;
        self.tally.restarts += 1;
        self.reconnect()
    }
}

impl Host {
    fn id(&self) -> PeerId {
        self.peer.as_ref().unwrap().0
    }

    fn read(&self, cell: usize) -> Vec<u8> {
        let mut bytes = vec![0; CELL];
        self.memory.read(cell * CELL, &mut bytes).unwrap();
        bytes
    }

    fn overwrite(&mut self, cell: usize, seed: u64) {
        self.memory.write(cell * CELL, self.shadow[cell].insert(pattern(seed, CELL))).unwrap();
    }

    fn audit(&self, cell: usize) {
        let is_intact = self.shadow[cell].as_ref().is_none_or(|due| *due == self.read(cell));
        assert!(is_intact, "cell {cell} has changed after its transfer had ended");
    }

    fn on_sent(&mut self, serial: u64, result: &Result<()>) {
        let place = self.messages.iter().position(|it| it.0 == serial);
        match (result, place) {
            (Ok(()), Some(place)) => self.messages[place].2 = true,
            (Ok(()), None) => {
                assert!(!self.passed_over.contains(&serial), "message {serial} was lost")
            }
            (Err(error), _) if error.may_have_applied() => {}
            (Err(_), Some(place)) => _ = self.messages.remove(place),
            (Err(_), None) => assert!(
                self.passed_over.contains(&serial),
                "message {serial} was not sent, and came"
            ),
        }
    }
}

fn message(serial: u64, len: usize) -> Vec<u8> {
    [&serial.to_le_bytes()[..], &pattern(serial, len - 8)].concat()
}

fn accepted<T>(queued: Result<T>, fair: bool) -> Option<T> {
    queued.inspect_err(|error| assert!(!fair, "{error}")).ok()
}

/// Whether a result promises that nothing more of its operation lands.
fn is_over(result: &Result<()>, fair: bool) -> bool {
    let Err(error) = result else { return true };
    assert!(!fair || error.kind() == ErrorKind::Cancelled, "{error}");
    error.kind() == ErrorKind::Cancelled || !error.may_have_applied()
}
