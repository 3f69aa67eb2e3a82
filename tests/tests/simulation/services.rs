//! Messages, cancellation and failover between two hosts with two NICs each.
//!
//! The judge is a shadow copy. A *cell* of memory has one transfer at a time. As soon as that has ended,
//! the cell is overwritten, so a write that lands late or twice shows at the next look. A target that
//! sees a put's signal does the same at once, as a consumer would.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bellpull::ErrorKind::{Cancelled, Unreachable};
use bellpull::internal::{self, PeerExt};
use bellpull::verbs::{DeviceEvent, DeviceOptions, Progress};
use bellpull::{
    Access, Engine, EngineOptions, Grant, Memory, MessageOptions, Pages, Path, PeerId, PeerOptions,
    RemoteKey, Request, Result, Signal, Worker, WorkerOptions,
};
use bellpull_base::simulation::{Simulation, Weather};
use bellpull_tests::pattern;
use fastrand::Rng;

const TURNS: usize = 60;
/// The sizes of a story's cells. Their transfers keep to one NIC, take the NICs in turn, or use both.
const SMALL: usize = 3000;
const SPREAD: usize = 33_000;
const STRIPED: usize = 263_000;
/// In each cell.
const PAGES: u32 = 10;
/// Each host's memory has a counter, a signal's word for each cell, the cells for its peer's transfers,
/// and those for its own.
const CELLS: usize = 4;
const COUNTER: usize = 0;
const FOR_EVER: Duration = Duration::from_secs(1000);

/// How much has happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub messages: u64,
    pub transfers: u64,
    pub paged: u64,
    /// Transfers that were large enough for both NICs, and in flight when one was lost.
    pub striped_through_a_loss: u64,
    pub signals: u64,
    pub unknown_signals: u64,
    pub cancelled_midway: u64,
    pub unknown_atomics: u64,
    pub reported_losses: u64,
    /// Those that the link had to outlive although packets were being lost too.
    pub fair_losses_in_bad_weather: u64,
    pub silent_losses: u64,
    pub returns: u64,
    pub failed_links: u64,
    pub restarts: u64,
    /// From a NIC's report to the end of the next operation, on a network that loses nothing else.
    pub longest_pause: Duration,
    /// On a link that was busy at the report: the longest time in which no operation ended.
    pub longest_busy_pause: Duration,
}

fn word_of(cell: usize) -> usize {
    8 * (1 + cell)
}

fn address(host: usize, nic: usize) -> Ipv4Addr {
    [Ipv4Addr::new(192, 0, 2, 1 + host as u8), Ipv4Addr::new(198, 51, 100, 1 + host as u8)][nic]
}

struct Host {
    worker: Worker,
    memory: Memory,
    cell_len: usize,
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
    Transfer(Transfer, Request<()>),
    Add(Request<u64>),
}

impl Operation {
    fn has_ended(&self, worker: &Worker) -> bool {
        match self {
            Self::Send(_, request) | Self::Transfer(_, request) => worker.status(request).is_some(),
            Self::Add(request) => worker.status(request).is_some(),
        }
    }
}

/// Between this cell of the peer's and its twin here.
struct Transfer {
    cell: usize,
    is_put: bool,
    /// What it leaves at its destination.
    bytes: Vec<u8>,
    /// What its signal, if it has one, makes of the cell's word, which is otherwise 0.
    signal: Option<u64>,
    /// The target has seen the signal, and has used the cell again.
    is_consumed: bool,
}

struct Story<'a> {
    world: &'a Simulation,
    random: Rng,
    worker: WorkerOptions,
    peer: PeerOptions,
    hosts: Vec<Host>,
    /// The host and the NIC that are cut off, and whether that was reported.
    outage: Option<(usize, usize, bool)>,
    /// Few packets are lost, and only NICs that say so fail. So while both hosts live, the link and all
    /// but its atomics and signals must succeed.
    fair: bool,
    weather: Weather,
    cell_len: usize,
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
        let cell_len = match random.u8(..60) {
            0 => STRIPED,
            1..5 => SPREAD,
            _ => SMALL,
        };
        if cell_len > SMALL {
            peer.max_request = peer.max_request.map(|_| 20_000);
            peer.path_settings.set("mtu", "4096").unwrap();
        }
        let fair = random.bool();
        let mut chance = || random.choice([0.0, 0.02, 0.2]).unwrap();
        let (duplication, reordering, loss) = (chance(), chance(), chance());
        let loss = if fair { random.choice([0.0, 0.01]).unwrap() } else { loss };
        let straggle = Duration::from_micros(random.choice([20, 4000]).unwrap());
        let weather = Weather { loss, duplication, reordering, straggle, ..Weather::default() };
        Story {
            world,
            random,
            worker,
            peer,
            hosts: Vec::new(),
            outage: None,
            fair,
            weather,
            cell_len,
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
        self.world.change_weather(|it| *it = self.weather.clone());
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
        let memory = engine.allocate(word_of(2 * CELLS) + 2 * CELLS * self.cell_len)?;
        Ok(Host {
            worker: engine.worker_with(&self.worker)?,
            grant: memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?,
            memory,
            cell_len: self.cell_len,
            peer: None,
            shadow: std::array::from_fn(|_| Some(vec![0; self.cell_len])),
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
        match self.random.u8(..100) {
            0 if self.random.bool() => self.restart(here)?,
            1..3 if !self.fair => self.lose_nic(here, false)?,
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
        // Stragglers add up in a long transfer or a queue, with or without a failover.
        let is_calm = self.weather.reordering == 0.0;
        let is_timed = self.fair && self.weather.loss == 0.0 && self.random.bool();
        let is_timed = is_timed && (is_calm || self.cell_len == SMALL);
        let stays_busy = is_calm && self.random.bool();
        if is_timed && !stays_busy {
            // So that the pause is not that of a queue, or of the last NIC's return.
            self.finish_all()?;
        }
        let [near, far]: [Ipv6Addr; 2] =
            [host, 1 - host].map(|it| address(it, nic).to_ipv6_mapped());
        self.world.change_weather(|weather| weather.cuts = vec![(near, far), (far, near)]);
        self.outage = Some((host, nic, is_reported));
        if self.cell_len == STRIPED {
            let operations = self.hosts.iter().flat_map(|host| &host.operations);
            self.tally.striped_through_a_loss +=
                operations.filter(|it| matches!(it, Operation::Transfer(..))).count() as u64;
        }
        if !is_reported {
            self.tally.silent_losses += 1;
            return Ok(());
        }
        internal::report(self.hosts[host].worker.engine(), nic, DeviceEvent::PortDown(1));
        self.tally.reported_losses += 1;
        self.tally.fair_losses_in_bad_weather += u64::from(self.fair && self.weather.loss > 0.0);
        if is_timed {
            self.time_pause(stays_busy)?;
        }
        Ok(())
    }

    /// Adds a transfer to one host's work, and times each wait for an operation's end until none is left.
    fn time_pause(&mut self, is_busy: bool) -> Result<()> {
        let here = self.random.usize(..2);
        self.transfer(here)?;
        while let left @ 1.. = self.hosts[here].operations.len() {
            let start = self.world.age();
            while self.hosts[here].operations.len() == left {
                // The clock leaps by up to 50 ms when the network is quiet. If a host had work to do
                // then, the pause would be the story's and not the engine's.
                if !self.run_hosts(true)? {
                    self.world.idle();
                }
            }
            let pause = self.world.age() - start;
            assert!(pause < Duration::from_millis(100), "the link has paused for {pause:?}");
            let Tally { longest_pause, longest_busy_pause, .. } = self.tally;
            let longest = if is_busy { longest_busy_pause } else { longest_pause };
            *longest = pause.max(*longest);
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
        let mut bytes = if is_put { ours } else { theirs }.clone();
        let (start, at) = (host.start_of(CELLS + cell), other.start_of(cell));
        let span = host.memory.span(start..start + self.cell_len)?;

        // A paged transfer rotates the pages.
        let (is_paged, page) = (self.random.u8(..3) == 0, self.cell_len / PAGES as usize);
        let shift = if is_paged { self.random.u32(..PAGES) } else { 0 };
        bytes.rotate_left(shift as usize * page);
        let indices = [shift, 0].map(|by| Vec::from_iter((0..PAGES).map(|it| (it + by) % PAGES)));
        let [from, to] = indices.each_ref().map(|indices| Pages::new(indices, page, page));

        let (id, key) = host.peer.as_ref().unwrap();
        let mut peer = host.worker.peer(*id)?;
        let value = (is_put && self.random.bool()).then_some(self.serial);
        let adds = value.is_some() && self.random.u8(..4) == 0;
        let make = if adds { Signal::add } else { Signal::set };
        let request = match (is_put, is_paged, value.map(|it| make(key, word_of(cell), it))) {
            (true, true, Some(signal)) => {
                peer.put_pages_with_signal(key, at, to, span, from, signal).queue()
            }
            (true, true, None) => peer.put_pages(key, at, to, span, from).queue(),
            (true, false, Some(signal)) => peer.put_with_signal(key, at, span, signal).queue(),
            (true, false, None) if self.random.bool() => peer.put(key, at, span).queue(),
            (true, false, None) => peer.put(key, at, &bytes).queue(),
            (false, true, _) => peer.get_pages(key, at, from, span, to).queue(),
            (false, false, _) => peer.get(key, at, span).queue(),
        };
        // Only the first NIC serves atomics.
        let lacks_nic = adds && request.as_ref().is_err_and(|it| it.kind() == Unreachable);
        if let Some(request) = accepted(request, self.fair && !lacks_nic) {
            (host.shadow[CELLS + cell], other.shadow[cell]) = (None, None);
            let transfer = Transfer { cell, is_put, bytes, signal: value, is_consumed: false };
            host.operations.push(Operation::Transfer(transfer, request));
            self.tally.paged += u64::from(is_paged);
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
            Some(Operation::Send(_, request) | Operation::Transfer(_, request)) => {
                worker.start_cancel(request)
            }
            Some(Operation::Add(request)) => worker.start_cancel(request),
            None => {}
        }
    }

    /// Lets time pass, and gives each host a chance to run.
    fn step(&mut self) -> Result<()> {
        self.world.idle();
        self.run_hosts(false).map(drop)
    }

    /// Unless they `are_prompt`, a host may miss its turn or leave messages untaken. Tells whether either
    /// had anything to do.
    fn run_hosts(&mut self, are_prompt: bool) -> Result<bool> {
        assert!(self.world.age() < FOR_EVER, "an operation never ends");
        let (mut has_moved, messages) = (false, self.tally.messages);
        for here in 0..2 {
            self.hosts[here].worker.engine().devices().for_each(|device| device.progress());
            self.consume(1 - here);
            if !are_prompt && self.random.u8(..4) == 0 {
                continue;
            }
            let theirs = std::mem::take(&mut self.hosts[1 - here].steps);
            let host = &mut self.hosts[here];
            let ours = host.worker.peer(host.id())?.exchange_failover_steps(theirs);
            host.steps.extend(ours);
            has_moved |= host.worker.progress() || !host.steps.is_empty();
            has_moved |= host.operations.iter().any(|it| it.has_ended(&host.worker));
            self.collect(here)?;
            let takes = if are_prompt { 3 } else { self.random.usize(..4) };
            (0..takes).try_for_each(|_| self.receive(here))?;
            // A receive drives the worker too.
            let host = &self.hosts[here];
            has_moved |= host.operations.iter().any(|it| it.has_ended(&host.worker));
        }
        if self.hosts.iter_mut().any(Host::has_failed) {
            let failures =
                self.hosts.iter_mut().map(|it| it.worker.peer(it.id()).unwrap().failure().cloned());
            assert!(!self.fair, "the link has failed: {:?}", Vec::from_iter(failures));
            self.tally.failed_links += 1;
            self.reconnect()?;
        }
        Ok(has_moved || self.tally.messages > messages)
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

    /// Has the target of a host's puts take the data of each whose signal it sees.
    fn consume(&mut self, here: usize) {
        let [host, other] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        for operation in &mut host.operations {
            if let Operation::Transfer(put @ Transfer { signal: Some(_), .. }, _) = operation
                && let word @ 1.. = other.word(put.cell)
            {
                assert!(put.signal == Some(word) && !put.is_consumed, "a signal came twice");
                assert!(other.read(put.cell) == put.bytes, "a signal has overtaken its data");
                self.serial += 1;
                other.overwrite(put.cell, self.serial);
                put.is_consumed = true;
                self.tally.signals += 1;
            }
        }
    }

    /// Judges the operations of a host's that have ended.
    fn collect(&mut self, here: usize) -> Result<()> {
        self.consume(here);
        let [host, other] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        let ended = Vec::from_iter(host.operations.extract_if(.., |it| it.has_ended(&host.worker)));
        for operation in ended {
            match operation {
                Operation::Send(serial, request) => {
                    let result = host.worker.wait(request);
                    host.on_sent(serial, &result);
                    is_over(&result, self.fair);
                }
                Operation::Transfer(transfer, request) => {
                    let (cell, result) = (transfer.cell, host.worker.wait(request));
                    transfer.judge(&result, host, other);
                    self.tally.transfers += u64::from(result.is_ok());
                    // A link that has moved has left its old queue pairs behind, at both ends.
                    let has_lost_signal = transfer.signal.is_some()
                        && result.as_ref().is_err_and(|it| it.kind() == Unreachable)
                        && host.peer.is_some()
                        && !host.has_failed();
                    self.tally.unknown_signals += u64::from(has_lost_signal);
                    if has_lost_signal || is_over(&result, self.fair) {
                        self.tally.cancelled_midway += u64::from(
                            result.is_err_and(|it| it.kind() == Cancelled && it.may_have_applied()),
                        );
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
                host.memory.store(word_of(cell), 0)?;
            }
            host.worker.progress();
        }
        self.connect()
    }

    /// Kills a host, whose peer must find that out for itself. The new process has the addresses of the
    /// old, and gets the packets that were meant for it.
    fn restart(&mut self, here: usize) -> Result<()> {
        let (reborn, was_fair) = (self.boot(here)?, std::mem::take(&mut self.fair));
        let [dead, survivor] = self.hosts.get_disjoint_mut([here, 1 - here]).unwrap();
        // Without a control connection, nothing tells of a death unless work goes unanswered.
        let (id, key) = survivor.peer.as_ref().unwrap();
        let mut peer = survivor.worker.peer(*id)?;
        peer.exchange_failover_steps(std::mem::take(&mut dead.steps));
        let probe = peer.get_value::<u64>(key, COUNTER).queue()?;
        while !self.hosts[1 - here].has_failed() {
            assert!(self.world.age() < FOR_EVER, "a link has outlived its peer");
            self.world.idle();
            for engine in [reborn.worker.engine(), self.hosts[1 - here].worker.engine()] {
                engine.devices().for_each(|device| device.progress());
            }
            self.hosts[1 - here].worker.progress();
        }
        assert!(self.hosts[1 - here].worker.wait(probe).is_err(), "the dead have answered");
        self.collect(1 - here)?;
        self.restore_nic();
        self.hosts[here] = reborn;
        self.tally.restarts += 1;
        self.fair = was_fair;
        self.reconnect()
    }
}

impl Transfer {
    /// Checks that the memory at both ends is as its `result` says.
    fn judge(&self, result: &Result<()>, origin: &Host, target: &Host) {
        match result {
            _ if self.is_consumed => {
                target.audit(self.cell);
                let denies =
                    |it: &bellpull::Error| it.kind() == Cancelled || !it.may_have_applied();
                assert!(!result.as_ref().is_err_and(denies), "its signal came, yet {result:?}");
            }
            Ok(()) => {
                assert!(self.signal.is_none(), "a put is complete, and its signal has not come");
                let landed = match self.is_put {
                    true => target.read(self.cell),
                    false => origin.read(CELLS + self.cell),
                };
                assert!(landed == self.bytes, "a transfer is complete, and has not landed");
            }
            Err(_) => {}
        }
    }
}

impl Host {
    fn id(&self) -> PeerId {
        self.peer.as_ref().unwrap().0
    }

    fn has_failed(&mut self) -> bool {
        self.worker.peer(self.id()).unwrap().failure().is_some()
    }

    fn start_of(&self, cell: usize) -> usize {
        word_of(2 * CELLS) + cell * self.cell_len
    }

    fn word(&self, cell: usize) -> u64 {
        self.memory.load(word_of(cell)).unwrap()
    }

    fn read(&self, cell: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.cell_len];
        self.memory.read(self.start_of(cell), &mut bytes).unwrap();
        bytes
    }

    fn overwrite(&mut self, cell: usize, seed: u64) {
        let start = self.start_of(cell);
        self.memory.write(start, self.shadow[cell].insert(pattern(seed, self.cell_len))).unwrap();
        self.memory.store(word_of(cell), 0).unwrap();
    }

    fn audit(&self, cell: usize) {
        let holds = |due: &Vec<u8>| *due == self.read(cell) && self.word(cell) == 0;
        let is_intact = self.shadow[cell].as_ref().is_none_or(holds);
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
    assert!(!fair || error.kind() == Cancelled, "{error}");
    error.kind() == Cancelled || !error.may_have_applied()
}
