//! A NIC's port on a Unix datagram socket, which carries one Ethernet frame in each datagram, with
//! no FCS. QEMU's `-netdev dgram` does the same.

use std::collections::VecDeque;
use std::net::SocketAddrV6;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bellpull_hw_specs::roce::UDP_PORT;
use nix::poll::{PollFd, PollFlags};

use super::capture::Capture;
use super::frame::{self, Mac};
use crate::icrc::Envelope;
use crate::{GsoBatch, Options, Route};

/// Longer than any jumbo frame.
const LONGEST_FRAME: usize = 1 << 14;
const SHORTEST_FRAME: usize = 14;
/// How many frames a queue holds. One more is dropped.
const QUEUE_DEPTH: usize = 1024;
/// With this many frames waiting to leave, the transport is asked for no more.
const HIGH_WATER: usize = 128;
/// How long a full socket holds traffic up. Then frames are dropped, as by a PFC watchdog, so that a
/// peer that has stopped reading does not stop loopback too.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The first of the UDP source ports that NICs use.
const DEFAULT_SOURCE_PORT: u16 = 0xc000;

/// A port, which sorts frames into RoCE and the rest. It never blocks.
pub struct Wire {
    socket: Option<UnixDatagram>,
    /// The port's addresses. Frames to them loop back, and RoCE to them is the transport's.
    pub macs: Vec<Mac>,
    /// Makes the port InfiniBand, and alone in its subnet: only packets to this LID arrive.
    pub lid: Option<u16>,
    /// Nothing passes, in either direction.
    pub unplugged: bool,
    loss: f64,
    random: fastrand::Rng,
    capture: Option<Capture>,
    unsent: VecDeque<Vec<u8>>,
    /// Since when the socket has taken nothing.
    paused_since: Option<Instant>,
    looped: VecDeque<Vec<u8>>,
    /// The frames that have arrived and are not RoCE.
    ordinary: VecDeque<Vec<u8>>,
    inbox: Box<[u8]>,
}

impl Wire {
    /// A port on a connected `socket`, or with no cable. Of the options it takes the capture, and
    /// the loss with its seed. Only RoCE packets are lost on purpose.
    pub fn open(socket: Option<UnixDatagram>, mac: Mac, options: &Options) -> io::Result<Self> {
        options.faults.validate()?;
        socket.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
        Ok(Self {
            socket,
            macs: vec![mac],
            lid: None,
            unplugged: false,
            loss: options.faults.loss,
            random: fastrand::Rng::with_seed(options.faults.seed),
            capture: options.capture.as_deref().map(Capture::create).transpose()?,
            unsent: VecDeque::new(),
            paused_since: None,
            looped: VecDeque::new(),
            ordinary: VecDeque::new(),
            inbox: vec![0; LONGEST_FRAME + 1].into(),
        })
    }

    /// Queues a frame to leave in the next step. One of an impossible length is dropped.
    pub fn send_frame(&mut self, frame: Vec<u8>) {
        if self.unplugged || !(SHORTEST_FRAME..=LONGEST_FRAME).contains(&frame.len()) {
            return;
        }
        self.capture.iter_mut().for_each(|capture| capture.record_frames([&frame]));
        let is_ours = self.lid.is_some() || self.macs.iter().any(|mac| frame.starts_with(mac));
        enqueue(if is_ours { &mut self.looped } else { &mut self.unsent }, frame);
    }

    /// The oldest frame that has arrived and is not RoCE, whoever it is addressed to.
    pub fn next_frame(&mut self) -> Option<Vec<u8>> {
        self.ordinary.pop_front()
    }

    /// Whether there is a [next frame](Self::next_frame).
    pub fn has_frame(&self) -> bool {
        !self.ordinary.is_empty()
    }

    /// Whether a sender that can wait should do so.
    pub fn is_congested(&self) -> bool {
        self.unsent.len().max(self.looped.len()) >= HIGH_WATER
    }

    /// What to sleep on: a frame, and room for those that wait.
    pub fn interest(&self) -> Option<PollFd<'_>> {
        let room = if self.unsent.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        Some(PollFd::new(self.socket.as_ref()?.as_fd(), PollFlags::POLLIN | room))
    }

    /// When the port needs a step even if its socket stays quiet.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let pause = self.paused_since.filter(|_| !self.unsent.is_empty());
        if self.looped.is_empty() { pause.map(|since| since + LONGEST_PAUSE) } else { Some(now) }
    }

    /// Seals a batch's packets, and queues them in frames.
    pub(crate) fn send(&mut self, batch: &mut GsoBatch) {
        let mut route = *batch.route();
        if self.lid.is_some_and(|lid| lid != route.destination.port()) {
            return;
        }
        route.destination = SocketAddrV6::new(*route.destination.ip(), UDP_PORT, 0, 0);
        if route.source.port() == 0 {
            route.source.set_port(DEFAULT_SOURCE_PORT);
        }
        let (bytes, stride) = batch.bytes_mut();
        for packet in bytes.chunks_mut(stride) {
            if self.random.f64() >= self.loss {
                Envelope::new(route.source, route.destination, packet.len()).seal(0, packet);
                self.send_frame(frame::wrap(&route, 0, packet));
            }
        }
    }

    /// Gives the socket as many frames as it takes.
    pub(crate) fn flush(&mut self, now: Instant) {
        let Some(socket) = self.socket.as_ref().filter(|_| !self.unplugged) else {
            return self.unsent.clear();
        };
        while let Some(frame) = self.unsent.front() {
            // After any other error nobody is at the far end, and the frame is lost.
            if socket.send(frame).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                if now >= *self.paused_since.get_or_insert(now) + LONGEST_PAUSE {
                    self.unsent.clear();
                }
                return;
            }
            self.unsent.pop_front();
            self.paused_since = None;
        }
    }

    /// Takes in some frames, and hands the intact RoCE packets among them to `deliver`.
    pub(crate) fn receive(&mut self, mut deliver: impl FnMut(&Route, &[u8])) {
        while let Some(frame) = self.looped.pop_front() {
            self.sort(frame, &mut deliver);
        }
        for _ in 0..HIGH_WATER {
            let Some(Ok(len)) = self.socket.as_ref().map(|it| it.recv(&mut self.inbox)) else {
                return;
            };
            let is_heard = !self.unplugged && self.lid.is_none();
            if is_heard && (SHORTEST_FRAME..=LONGEST_FRAME).contains(&len) {
                let frame = self.inbox[..len].to_vec();
                self.capture.iter_mut().for_each(|capture| capture.record_frames([&frame]));
                self.sort(frame, &mut deliver);
            }
        }
    }

    fn sort(&mut self, frame: Vec<u8>, deliver: &mut impl FnMut(&Route, &[u8])) {
        let is_ours = |(route, _): &(Route, _)| {
            self.lid.is_some() || self.macs.contains(&route.mac_header.destination)
        };
        let Some((route, packet)) = frame::unwrap(&frame).filter(is_ours) else {
            return enqueue(&mut self.ordinary, frame);
        };
        if Envelope::new(route.source, route.destination, packet.len()).verify(0, packet) {
            deliver(&route, packet);
        }
    }
}

fn enqueue(queue: &mut VecDeque<Vec<u8>>, frame: Vec<u8>) {
    if queue.len() < QUEUE_DEPTH {
        queue.push_back(frame);
    }
}

impl fmt::Debug for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wire").field("macs", &self.macs).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Mac = [2, 0, 0, 0, 0, 1];

    fn plugged() -> (Wire, UnixDatagram) {
        let (near, far) = UnixDatagram::pair().unwrap();
        far.set_nonblocking(true).unwrap();
        (Wire::open(Some(near), OURS, &Options::default()).unwrap(), far)
    }

    #[test]
    fn a_full_socket_is_back_pressure_and_after_a_pause_loss() {
        let ((mut wire, far), start) = (plugged(), Instant::now());
        while !wire.is_congested() {
            wire.send_frame(vec![0xff; 9014]);
            wire.flush(start);
        }
        assert_eq!(wire.deadline(start), Some(start + LONGEST_PAUSE));
        assert_eq!(far.recv(&mut [0; LONGEST_FRAME]).unwrap(), 9014);
        wire.flush(start + LONGEST_PAUSE);
        assert_eq!(wire.unsent.len(), HIGH_WATER - 1, "progress starts the pause again");
        wire.flush(start + 2 * LONGEST_PAUSE);
        assert_eq!((wire.unsent.len(), wire.deadline(start)), (0, None));
    }

    #[test]
    fn only_intact_roce_to_our_address_is_the_transports() {
        let (mut wire, far) = plugged();
        let end = |text: &str| text.parse().unwrap();
        let mut route = Route {
            source: end("[::ffff:192.0.2.1]:49153"),
            destination: end("[::ffff:192.0.2.2]:4791"),
            traffic_class: 0,
            mac_header: crate::MacHeader::default(),
        };
        let mut packet = [7; 20];
        Envelope::new(route.source, route.destination, packet.len()).seal(9, &mut packet);
        let anothers = frame::wrap(&route, 9, &packet);
        route.mac_header.destination = OURS;
        let (good, damaged) = (frame::wrap(&route, 9, &packet), frame::wrap(&route, 9, &[7; 20]));
        for frame in [&damaged[..], &good, &anothers, &[0; 13], &[0; LONGEST_FRAME + 9]] {
            far.send(frame).unwrap();
        }
        let mut delivered = Vec::new();
        wire.receive(|&route, packet| delivered.push((route, packet.to_vec())));
        assert_eq!(delivered, [(route, packet.to_vec())]);
        assert_eq!([wire.next_frame(), wire.next_frame()], [Some(anothers), None]);

        wire.unplugged = true;
        far.send(&good).unwrap();
        wire.send_frame(vec![0xff; 60]);
        wire.flush(Instant::now());
        wire.receive(|_, _| panic!("a packet arrived with no cable"));
        assert_eq!(far.recv(&mut []).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
