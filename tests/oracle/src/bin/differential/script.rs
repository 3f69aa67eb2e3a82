//! The seeded random sequences that both drivers are given.

use bellpull_providers::{Capabilities, Operation, QueueLimits};
use fastrand::Rng;

/// The size of the one registration, to which all offsets refer.
pub const MEMORY: u64 = 1 << 18;
/// A key that nobody has registered.
pub const FORGED_KEY: u32 = 0xdead_00be;

/// The size of each buffer of a pool. They lie in a row, in a registration of their own.
pub const BUFFER: u32 = 1024;

const LONGEST_MESSAGE: u32 = 40_000;
const LONGEST_BATCH: u32 = 64;

/// Two queue pairs on one completion queue, which talk to each other.
#[derive(Debug)]
pub struct Setup {
    pub cq_depth: u32,
    pub mtu: u32,
    pub limits: [QueueLimits; 2],
    pub first_psns: [u32; 2],
    /// The depth of the shared queue from which both receive, if they have one.
    pub srq_depth: Option<u32>,
    /// How many buffers there are to receive into.
    pub buffers: u32,
    /// Present if the queue pairs are UD.
    pub datagrams: Option<Datagrams>,
}

/// The queue pairs' Q_Keys, and what goes into the one address handle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Datagrams {
    pub qkeys: [u32; 2],
    pub service_level: u8,
    pub traffic_class: u8,
    /// Of 14 bits, which are then those of the UDP source port. It is 0 where none can be chosen.
    pub flow_label: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub offset: u64,
    pub len: u32,
    pub forged: bool,
}

#[derive(Debug)]
pub enum Data {
    /// Each byte is 7 more than the one before.
    Inline {
        len: u32,
        first: u8,
    },
    Segments(Vec<Segment>),
}

#[derive(Debug)]
pub struct Request {
    pub id: u64,
    pub operation: Operation,
    pub signaled: bool,
    pub fenced: bool,
    pub solicited: bool,
    pub immediate: u32,
    pub operand: u64,
    pub compare: u64,
    pub remote: Segment,
    pub data: Data,
}

#[derive(Debug)]
pub enum Post {
    /// Requests that share a doorbell.
    Send {
        qp: usize,
        batch: Vec<Request>,
    },
    Receive {
        qp: usize,
        id: u64,
        segments: Vec<Segment>,
    },
    /// A receive into the start of the buffer with this index. It goes to the shared queue, if
    /// there is one, and otherwise to `qp`.
    BufferReceive {
        qp: usize,
        id: u64,
        buffer: u32,
        len: u32,
    },
}

/// Work that fits the queues, and that completes before the next round starts.
#[derive(Debug, Default)]
pub struct Round {
    pub posts: Vec<Post>,
    /// The last id of each queue that completes by itself.
    pub awaited: Vec<u64>,
    /// The request that is meant to fail.
    pub culprit: Option<u64>,
    /// Receives that end only when the queue pairs are aborted.
    pub stranded: Vec<u64>,
    pub sends: u64,
    pub receives: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    LocalKey,
    RemoteKey,
    RemoteRange,
    ShortReceive,
}

pub struct Script {
    pub random: Rng,
    pub setup: Setup,
    next_id: u64,
}

impl Script {
    pub fn new(mut random: Rng, device: &Capabilities, least_depth: u32) -> Self {
        let limits = [(); 2].map(|()| {
            let mut limits = QueueLimits::default();
            limits.send_depth = least_depth + mostly_small(&mut random, 299);
            limits.receive_depth = mostly_small(&mut random, 300);
            // Of mlx5's limit, rdma-core keeps back a segment.
            limits.send_segments = 1 + mostly_small(&mut random, device.max_segments.min(29) - 1);
            limits.receive_segments = 1 + mostly_small(&mut random, device.max_segments - 1);
            limits.inline = mostly_small(&mut random, device.max_inline);
            limits
        });
        let needed: u32 = limits.iter().map(|it| it.send_depth + it.receive_depth).sum();
        let setup = Setup {
            cq_depth: needed + mostly_small(&mut random, 100),
            mtu: 256 << random.u32(0..5),
            limits,
            srq_depth: None,
            buffers: 0,
            datagrams: None,
            // Most are soon to wrap.
            first_psns: [(); 2].map(|()| 0xff_ffff - (random.u32(..1 << 24) >> random.u32(..24))),
        };
        Self { random, setup, next_id: 1 }
    }

    /// A round in which nothing fails. Both queue pairs send, unless it is `one_way`.
    pub fn round(&mut self, one_way: bool) -> Round {
        let mut round = Round::default();
        let mut left = self.setup.limits.map(|limits| match self.random.bool() {
            true => limits.send_depth,
            false => self.random.u32(1..=limits.send_depth),
        });
        left[1] *= u32::from(!one_way);
        let mut receives = self.setup.limits.map(|limits| limits.receive_depth);
        while left != [0, 0] {
            let qp =
                if left.contains(&0) { usize::from(left[0] == 0) } else { self.random.usize(..2) };
            let count = left[qp].min(1 + mostly_small(&mut self.random, LONGEST_BATCH - 1));
            let count = if self.random.bool() { 1 } else { count };
            left[qp] -= count;
            let mut batch: Vec<_> = (0..count)
                .map(|_| self.request(qp, &mut receives[1 - qp], None, &mut round))
                .collect();
            if let Some(last) = batch.last_mut().filter(|_| left[qp] == 0) {
                last.signaled = true;
                round.awaited.push(last.id);
            }
            round.posts.push(Post::Send { qp, batch });
        }
        round.awaited.append(&mut round.stranded);
        round
    }

    /// The last round: one batch in which a request may fail, and receives that nothing fills.
    pub fn finale(&mut self) -> Round {
        use Fault::*;
        let mut round = Round::default();
        let qp = self.random.usize(..2);
        let mut receives = self.setup.limits[1 - qp].receive_depth;
        let count = self.random.u32(1..=self.setup.limits[qp].send_depth.min(LONGEST_BATCH));
        let failing = self.random.u32(..count);
        let fault = [None, Some(LocalKey), Some(RemoteKey), Some(RemoteRange), Some(ShortReceive)]
            [self.random.usize(..5)];
        let mut batch: Vec<_> = (0..count)
            .map(|index| {
                self.request(qp, &mut receives, fault.filter(|_| index == failing), &mut round)
            })
            .collect();
        if let Some(last) = batch.last_mut() {
            last.signaled = true;
            round.awaited.push(last.id);
        }
        round.posts.push(Post::Send { qp, batch });
        for _ in 0..self.random.u32(..=receives) {
            self.receive(1 - qp, 100, &mut round);
        }
        round
    }

    /// Makes a request, and adds the receive that it needs to the round.
    fn request(
        &mut self,
        qp: usize,
        receives: &mut u32,
        fault: Option<Fault>,
        round: &mut Round,
    ) -> Request {
        use Operation::*;
        let fault = fault.filter(|&fault| fault != Fault::ShortReceive || *receives > 0);
        let choices: &[_] = match (fault, *receives) {
            (Some(Fault::ShortReceive), _) => &[Send, SendWithImmediate],
            (Some(_), _) | (_, 0) => &[Write, Read, FetchAdd, CompareSwap],
            _ => &[Write, Read, FetchAdd, CompareSwap, Send, SendWithImmediate, WriteWithImmediate],
        };
        let operation = choices[self.random.usize(..choices.len())];
        let (limits, is_atomic) =
            (self.setup.limits[qp], matches!(operation, FetchAdd | CompareSwap));
        let inline = !is_atomic && operation != Read && fault.is_none() && self.random.bool();
        let len = match () {
            () if is_atomic => 8,
            () if inline => mostly_small(&mut self.random, limits.inline),
            // No key is checked for an empty message.
            () => self.length().max(fault.is_some().into()),
        };
        let data = if inline {
            Data::Inline { len, first: self.random.u8(..) }
        } else {
            let mut segments = self.split(len, if is_atomic { 1 } else { limits.send_segments });
            segments.iter_mut().for_each(|it| it.forged = fault == Some(Fault::LocalKey));
            Data::Segments(segments)
        };
        let mut remote = Segment { forged: fault == Some(Fault::RemoteKey), ..self.segment(len) };
        remote.offset &= if is_atomic { !7 } else { !0 };
        remote.offset += if fault == Some(Fault::RemoteRange) { MEMORY } else { 0 };

        let is_received = matches!(operation, Send | SendWithImmediate | WriteWithImmediate);
        if is_received {
            *receives -= 1;
            let room = match fault {
                Some(Fault::ShortReceive) => len - 1,
                _ if operation == WriteWithImmediate => self.random.u32(..2),
                _ => len + mostly_small(&mut self.random, 100),
            };
            self.receive(1 - qp, room, round);
        }
        let id = self.new_id();
        round.culprit = round.culprit.or(fault.map(|_| id));
        round.sends += 1;
        let random = &mut self.random;
        Request {
            id,
            operation,
            signaled: random.bool(),
            fenced: random.u8(..8) == 0,
            solicited: is_received && random.u8(..8) == 0,
            immediate: random.u32(..),
            operand: random.u64(..),
            compare: random.u64(..),
            remote,
            data,
        }
    }

    fn receive(&mut self, qp: usize, len: u32, round: &mut Round) {
        let (id, segments) =
            (self.new_id(), self.split(len, self.setup.limits[qp].receive_segments));
        round.posts.push(Post::Receive { qp, id, segments });
        round.stranded.push(id);
        round.receives += 1;
    }

    /// Often within a byte of a whole number of packets.
    fn length(&mut self) -> u32 {
        match self.random.u8(..32) {
            0 => mostly_small(&mut self.random, LONGEST_MESSAGE),
            1..6 => self.setup.mtu * self.random.u32(1..4) + self.random.u32(..3) - 1,
            _ => mostly_small(&mut self.random, 300),
        }
    }

    /// Cuts `len` bytes into at most so many segments, some of which may be empty.
    fn split(&mut self, mut len: u32, most: u32) -> Vec<Segment> {
        let count = mostly_small(&mut self.random, most).max((len > 0).into());
        let mut piece = |index| {
            let taken = if index == count { len } else { mostly_small(&mut self.random, len) };
            len -= taken;
            self.segment(taken)
        };
        (1..=count).map(&mut piece).collect()
    }

    fn segment(&mut self, len: u32) -> Segment {
        Segment { offset: self.random.u64(..MEMORY - u64::from(len)), len, forged: false }
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

/// Up to `most`, with each order of magnitude about as likely, and `most` itself likely too.
fn mostly_small(random: &mut Rng, most: u32) -> u32 {
    let bits = random.u32(1..=most.max(1).ilog2() + 1);
    random.u32(..1 << bits).min(most)
}
