//! A transport joined to its link: what lies behind a device's lock.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bellpull_base::{clock, os};

use super::Options;
use crate::cm::{Agent, Cm};
use crate::link::{Faulty, Link, Udp, local_gids};
use crate::{
    Counters, DatagramSettings, GsoBatch, Host, Notice, Path, QpConfig, QpError, QpState, QpStatus,
    Receiving, Rights, RnrTimer, Sending, Transport,
};

/// How many batches leave before the socket is looked at again, where a NAK may be waiting.
const BATCHES_PER_ROUND: usize = 4;
/// How many rounds a step may take, so that the lock and the caller are soon released.
const ROUNDS_PER_STEP: usize = 8;
/// When to offer a batch again to a socket that was full.
const RETRY_SEND: Duration = Duration::from_micros(100);

/// A device's control operations. Once one returns, what it removed is not touched again.
pub struct Nic<H: Host> {
    transport: Transport<H>,
    pub(super) link: Faulty<Udp>,
    batch: GsoBatch,
    /// Whether `batch` holds packets that the link has yet to take.
    stalled: bool,
    cm: Box<Agent>,
}

/// How a step ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// Whether any packet came or went.
    pub moved: bool,
    /// When the next step is due if no packet arrives and no doorbell rings.
    pub next: Option<Instant>,
}

impl<H: Host> Nic<H> {
    pub(super) fn open(host: H, options: &Options) -> io::Result<Self> {
        options.faults.validate()?;
        let mut udp = Udp::open(options.address, options.socket_buffer, options.offload)?;
        if let Some(path) = &options.capture {
            udp.capture_to(path)?;
        }
        Ok(Self {
            cm: Box::new(Agent::new(udp.local(), local_gids(udp.local().ip())?, options)?),
            transport: Transport::new(host, udp.buffer()),
            link: Faulty::new(udp, options.faults),
            batch: GsoBatch::new(),
            stalled: false,
        })
    }

    pub(super) fn local(&self) -> SocketAddr {
        self.link.inner().local()
    }

    /// The host.
    pub fn host(&self) -> &H {
        self.transport.host()
    }

    /// The host.
    pub fn host_mut(&mut self) -> &mut H {
        self.transport.host_mut()
    }

    /// The transport.
    pub fn transport(&self) -> &Transport<H> {
        &self.transport
    }

    /// The transport. Whoever connects a queue pair there must [hold](Self::hold_path) its path.
    pub fn transport_mut(&mut self) -> &mut Transport<H> {
        &mut self.transport
    }

    /// What the device has seen and done.
    pub fn counters(&self) -> Counters {
        let transport = self.transport.counters();
        Counters {
            packets_sent: transport.packets_sent + self.cm.mads_sent,
            rejected: transport.rejected - self.cm.mads_received,
            bad_icrc: self.link.inner().bad_icrc,
            send_errors: self.link.inner().send_errors,
            injected_losses: self.link.losses(),
            ..transport
        }
    }

    /// The connection manager.
    pub fn cm(&mut self) -> Cm<'_> {
        Cm::new(&mut self.cm, &mut self.link)
    }

    pub(super) fn gids(&self) -> &[crate::LocalGid] {
        self.cm.gids()
    }

    /// Pulls the cable, or puts it back.
    pub fn set_unplugged(&mut self, unplugged: bool) {
        self.link.unplugged = unplugged;
    }

    /// Adds an idle queue pair, which the host knows as `name`, and returns its number: an
    /// unpredictable one of at most `bits` bits. The wire has room for 24.
    pub fn create_qp(&mut self, name: H::Qp, config: QpConfig, bits: u32) -> io::Result<u32> {
        for _ in 0..1000 {
            let number = os::random()? as u32 >> (32 - bits.clamp(1, 24));
            if self.transport.create_qp(number, name, config).is_ok() {
                return Ok(number);
            }
        }
        Err(io::Error::new(io::ErrorKind::OutOfMemory, "no queue pair number is free"))
    }

    /// Moves an idle queue pair to RTR, and binds the ports that its path needs.
    pub fn connect(&mut self, number: u32, path: Path, settings: Receiving) -> io::Result<()> {
        match self.transport.status(number)?.state {
            QpState::Idle => self.link.inner_mut().open_path(&path)?,
            state => return Err(QpError::WrongState(state).into()),
        }
        Ok(self.transport.connect(number, path, settings)?)
    }

    /// See [`Transport::open_datagrams`].
    pub fn open_datagrams(
        &mut self,
        number: u32,
        settings: DatagramSettings,
    ) -> Result<(), QpError> {
        self.transport.open_datagrams(number, settings)
    }

    /// Binds the ports that an address handle's path needs, until it is [released](Self::release_path).
    pub fn hold_path(&mut self, path: &Path) -> io::Result<()> {
        self.link.inner_mut().open_path(path)
    }

    /// Undoes one [`hold_path`](Self::hold_path).
    pub fn release_path(&mut self, path: &Path) {
        self.link.inner_mut().close_path(path);
    }

    /// See [`Transport::start`].
    pub fn start(&mut self, number: u32, settings: Sending) -> Result<(), QpError> {
        self.transport.start(number, settings)
    }

    /// See [`Transport::set_rights`].
    pub fn set_rights(&mut self, number: u32, rights: Rights) -> Result<(), QpError> {
        self.transport.set_rights(number, rights)
    }

    /// See [`Transport::set_rnr_timer`].
    pub fn set_rnr_timer(&mut self, number: u32, timer: RnrTimer) -> Result<(), QpError> {
        self.transport.set_rnr_timer(number, timer)
    }

    /// See [`Transport::fail`].
    pub fn fail(&mut self, number: u32) -> Result<(), QpError> {
        self.transport.fail(number)
    }

    /// See [`Transport::reset`].
    pub fn reset(&mut self, number: u32) -> Result<(), QpError> {
        self.close_path(number);
        self.transport.reset(number)
    }

    /// See [`Transport::destroy_qp`].
    pub fn destroy_qp(&mut self, number: u32) -> Result<(), QpError> {
        self.close_path(number);
        self.transport.destroy_qp(number)
    }

    /// See [`Transport::status`].
    pub fn status(&self, number: u32) -> Result<QpStatus, QpError> {
        self.transport.status(number)
    }

    /// Rings a doorbell from under the lock, for a host that does not queue its notices.
    pub fn doorbell(&mut self, number: u32) {
        self.transport.handle_notice(Notice::Doorbell(number));
    }

    fn close_path(&mut self, number: u32) {
        if let Some(path) = self.transport.path(number) {
            self.release_path(&path);
        }
    }

    /// Does a bounded amount of whatever there is to do.
    pub(super) fn step(&mut self) -> Step {
        let mut now = clock::now();
        self.take_notices();
        let mut moved = self.transmit(&mut now);
        let mut more = false;
        for _ in 0..ROUNDS_PER_STEP {
            let (transport, cm) = (&mut self.transport, &mut self.cm);
            more = self.link.receive(now, |source, destination, slid, packet| {
                if !transport.handle_packet(now, source, destination, slid, packet) {
                    cm.handle_packet(now, source, destination, slid, packet);
                }
                moved = true;
            });
            moved |= self.transmit(&mut now);
            if !more && (self.stalled || !self.transport.may_transmit()) {
                break;
            }
        }
        let cm = if self.cm.is_busy() { self.step_cm(now, &mut moved) } else { None };
        // Timers come last: if this process was the slow one, the answers were in the socket.
        self.transport.handle_timeout(now);
        moved |= self.transmit(&mut now);

        let host = self.transport.host_mut().end_step(now);
        let busy = self.take_notices() || more || self.transport.may_transmit() && !self.stalled;
        let own = if busy { Some(now) } else { self.stalled.then(|| now + RETRY_SEND) };
        let deadlines = [own, host, cm, self.transport.poll_timeout(), self.link.deadline()];
        Step { moved, next: deadlines.into_iter().flatten().min() }
    }

    /// Gives the connection manager its turn, and returns when it needs the next.
    #[inline(never)]
    fn step_cm(&mut self, now: Instant, moved: &mut bool) -> Option<Instant> {
        let Self { transport, link, cm, .. } = self;
        if cm.wants_look(now) {
            let is_plugged = !link.unplugged;
            let refusals = link.inner_mut().receive_leased(|source, destination, slid, packet| {
                // A path to rxe or a NIC shares port 4791 with the manager.
                if is_plugged && !transport.handle_packet(now, source, destination, slid, packet) {
                    cm.handle_packet(now, source, destination, slid, packet);
                }
                *moved = true;
            });
            for undelivered in &refusals {
                cm.handle_refusal(now, undelivered);
            }
        }
        cm.step(now, link)
    }

    #[inline]
    fn take_notices(&mut self) -> bool {
        // Bounded, since other threads may be adding to them.
        for taken in 0..4096 {
            match self.transport.host_mut().poll_notice() {
                Some(notice) => self.transport.handle_notice(notice),
                None => return taken > 0,
            }
        }
        true
    }

    /// Sends a few batches, keeps `now` up to date, and returns whether any left.
    #[inline]
    fn transmit(&mut self, now: &mut Instant) -> bool {
        for sent in 0..BATCHES_PER_ROUND {
            if !self.stalled && !self.transport.poll_transmit(*now, &mut self.batch) {
                return sent > 0;
            }
            self.stalled = !self.link.send(*now, &mut self.batch);
            if self.stalled {
                return sent > 0;
            }
            *now = clock::now();
        }
        true
    }
}

impl<H: Host> fmt::Debug for Nic<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nic").field(&self.transport).field(self.link.inner()).finish()
    }
}
