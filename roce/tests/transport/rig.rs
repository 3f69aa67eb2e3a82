//! Two transports and a cable, on a clock that jumps to whatever happens next.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use bellpull_roce::link::{Faulty, Link};
use bellpull_roce::packet::{Header, Kind};
use bellpull_roce::{
    Faults, GsoBatch, Mtu, Notice, Path, Psn, QpConfig, Receiving, RecvWqe, Rights, RnrTimer,
    SendWqe, Sending, Sge, Status, Transport,
};

use crate::host::Plain;

pub const A: usize = 0;
pub const B: usize = 1;
pub const GIDS: [Ipv6Addr; 2] = [Ipv6Addr::from_bits(0xA), Ipv6Addr::from_bits(0xB)];
/// The number of each side's first queue pair.
pub const QPN: u32 = 0x100;
pub const MTU: u32 = 256;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub memory: usize,
    pub buffer: usize,
    pub queue_pairs: u32,
    pub config: QpConfig,
    pub mtu: Mtu,
    pub receiving: Receiving,
    pub sending: Sending,
    pub faults: Faults,
}

impl Default for Setup {
    /// The PSNs wrap after the second packet.
    fn default() -> Self {
        let (psn, read_depth, rnr_timer) = (Psn::new(0xFF_FFFE), 4, RnrTimer::new(12));
        Self {
            memory: 1 << 16,
            buffer: 212_992,
            queue_pairs: 1,
            config: QpConfig { send_depth: 256, recv_depth: Some(256) },
            mtu: Mtu::MIN,
            receiving: Receiving { psn, read_depth, rnr_timer, rights: Rights::ALL },
            sending: Sending { psn, read_depth, timeout: 14, retries: 7, rnr_retries: 7 },
            faults: Faults::default(),
        }
    }
}

/// One direction of a 25 Gb/s cable, with 5 µs from end to end.
#[derive(Debug, Default)]
pub struct Cable {
    queue: VecDeque<(Instant, Vec<u8>)>,
    queued: usize,
    /// The most bytes that were ever queued, which a socket would have had to hold.
    pub peak: usize,
}

impl Link for Cable {
    fn send(&mut self, now: Instant, batch: &mut GsoBatch) -> bool {
        for packet in batch.packets() {
            let earliest = now + Duration::from_micros(5);
            let free = self.queue.back().map_or(earliest, |&(last, _)| last.max(earliest));
            let on_the_wire = Duration::from_nanos((packet.len() as u64 + 66) * 8 / 25);
            self.queue.push_back((free + on_the_wire, packet.to_vec()));
            self.queued += packet.len();
        }
        self.peak = self.peak.max(self.queued);
        true
    }

    /// Delivers at the far end.
    fn receive(
        &mut self,
        now: Instant,
        mut to: impl FnMut(&Ipv6Addr, &Ipv6Addr, u16, &[u8]),
    ) -> bool {
        while self.deadline().is_some_and(|due| due <= now) {
            let (_, packet) = self.queue.pop_front().unwrap();
            self.queued -= packet.len();
            to(&Ipv6Addr::UNSPECIFIED, &Ipv6Addr::UNSPECIFIED, 0, &packet);
        }
        false
    }

    fn deadline(&self) -> Option<Instant> {
        self.queue.front().map(|&(due, _)| due)
    }
}

#[derive(Debug)]
pub struct Rig {
    pub sides: [Transport<Plain>; 2],
    /// What each side sends into.
    pub cables: [Faulty<Cable>; 2],
    pub now: Instant,
    setup: Setup,
    batch: GsoBatch,
}

impl Rig {
    pub fn new(setup: Setup) -> Self {
        let sides = [A, B].map(|side| {
            let mut transport = Transport::new(Plain::new(setup.memory, side as u64), setup.buffer);
            for number in QPN..QPN + setup.queue_pairs {
                let name = transport.host_mut().add_qp();
                let path = Path::new(GIDS[side], GIDS[1 - side], 1, number, setup.mtu);
                transport.create_qp(number, name, setup.config).unwrap();
                transport.connect(number, path, setup.receiving).unwrap();
                transport.start(number, setup.sending).unwrap();
            }
            transport
        });
        let cables = [0, 1].map(|side| {
            let mut faults = setup.faults;
            faults.seed ^= side;
            Faulty::new(Cable::default(), faults)
        });
        Self { sides, cables, now: Instant::now(), setup, batch: GsoBatch::new() }
    }

    pub fn host(&mut self, side: usize) -> &mut Plain {
        self.sides[side].host_mut()
    }

    pub fn post_on(&mut self, side: usize, qp: u32, wqe: SendWqe) {
        self.host(side).queues[qp as usize].sends.push_back(wqe);
        self.sides[side].handle_notice(Notice::Doorbell(QPN + qp));
    }

    pub fn post(&mut self, side: usize, wqe: SendWqe) {
        self.post_on(side, 0, wqe);
    }

    pub fn post_recv(&mut self, side: usize, sges: &[Sge]) {
        let wqe = RecvWqe { sges: sges.to_vec(), ..RecvWqe::default() };
        self.host(side).queues[0].recvs.push_back(wqe);
        self.sides[side].handle_notice(Notice::Doorbell(QPN));
    }

    /// How a side's send WQEs have ended so far.
    pub fn statuses(&mut self, side: usize) -> Vec<Status> {
        self.host(side).sent.iter().map(|completion| completion.status).collect()
    }

    /// Sends what can be sent, and goes to the next event. Returns false if there is none.
    pub fn step(&mut self) -> bool {
        for (side, cable) in self.sides.iter_mut().zip(&mut self.cables) {
            while side.may_transmit() {
                if side.poll_transmit(self.now, &mut self.batch) {
                    cable.send(self.now, &mut self.batch);
                }
            }
        }
        let timers = self.sides.iter().map(Transport::poll_timeout);
        let Some(next) = timers.chain(self.cables.iter().map(Link::deadline)).flatten().min()
        else {
            return false;
        };
        self.now = self.now.max(next);
        for (from, to) in [(A, B), (B, A)] {
            let (now, side) = (self.now, &mut self.sides[to]);
            self.cables[from].receive(now, |_, _, _, packet| {
                side.handle_packet(now, &GIDS[from], &GIDS[to], 0, packet);
            });
            side.handle_timeout(now);
        }
        true
    }

    /// Runs until nothing is left to happen, and returns how long that took.
    pub fn run(&mut self) -> Duration {
        let start = self.now;
        while self.step() {
            assert!(self.now - start < Duration::from_secs(600), "no end: {:#?}", self.sides);
        }
        self.now - start
    }

    /// Takes what a side has to send, bypassing the cable: each packet's distance from the first
    /// PSN, its header and its payload.
    pub fn intercept(&mut self, side: usize) -> Vec<(i32, Header, Vec<u8>)> {
        let mut packets = Vec::new();
        while self.sides[side].poll_transmit(self.now, &mut self.batch) {
            for packet in self.batch.packets() {
                let (header, payload) = Header::parse(packet).unwrap();
                packets.push((header.psn.since(self.setup.sending.psn), header, payload.to_vec()));
            }
        }
        packets
    }

    /// A packet for the first queue pair, `offset` after the first PSN.
    pub fn header(&self, offset: i32, kind: Kind) -> Header {
        let psn = self.setup.sending.psn.after(offset as u32);
        Header {
            pkey: 0xFFFF,
            dest_qp: QPN,
            psn,
            ack_request: true,
            solicited: false,
            ordered: false,
            kind,
        }
    }

    /// Gives a side a packet as if from its peer.
    pub fn inject(&mut self, side: usize, offset: i32, kind: Kind, payload: &[u8]) {
        let packet = packet(&self.header(offset, kind), payload);
        self.sides[side].handle_packet(self.now, &GIDS[1 - side], &GIDS[side], 0, &packet);
    }

    /// Lets a side's next timer expire.
    pub fn expire(&mut self, side: usize) {
        self.now = self.sides[side].poll_timeout().unwrap();
        self.sides[side].handle_timeout(self.now);
    }
}

pub fn packet(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; header.packet_len(payload.len())];
    header.emit(&mut packet, payload.len()).copy_from_slice(payload);
    packet
}

pub fn lossy(loss: f64, seed: u64) -> Faults {
    let mut faults = Faults::default();
    (faults.loss, faults.seed) = (loss, seed);
    faults
}
