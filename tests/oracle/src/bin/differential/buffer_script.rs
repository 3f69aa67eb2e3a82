//! Seeded random sequences of messages into buffers: those of a shared receive queue, datagrams,
//! or both.

use std::collections::VecDeque;

use bellpull_providers::{Capabilities, Operation};
use fastrand::Rng;

use crate::script::{BUFFER, Data, Datagrams, Post, Request, Round, Script, Segment, Setup};

/// Few enough that no socket drops one.
const MOST_DATAGRAMS: usize = 40;

pub struct BufferScript {
    pub random: Rng,
    pub setup: Setup,
    next_id: u64,
    /// The buffers that no receive holds.
    free: Vec<u32>,
    /// The id, buffer and length of each receive that is posted, oldest first.
    waiting: VecDeque<(u64, u32, u32)>,
}

impl BufferScript {
    pub fn new(
        random: Rng,
        device: &Capabilities,
        least_depth: u32,
        shared: bool,
        datagrams: bool,
    ) -> Self {
        let Script { mut random, mut setup, .. } = Script::new(random, device, least_depth);
        let depth = least_depth + (random.u32(..300) >> random.u32(..8));
        (setup.buffers, setup.srq_depth) = (depth, shared.then_some(depth));
        setup.cq_depth += 2 * depth;
        for limits in &mut setup.limits {
            limits.receive_depth = if shared { 0 } else { depth };
        }
        if datagrams {
            setup.mtu = BUFFER;
            setup.datagrams = Some(Datagrams {
                qkeys: [(); 2].map(|()| random.u32(..1 << 31)),
                service_level: random.u8(..8),
                traffic_class: random.u8(..),
                flow_label: if device.udp_source_port { random.u16(1..1 << 14) } else { 0 },
            });
            // An mlx5's address vector leaves that much less for the data.
            for limits in &mut setup.limits {
                limits.inline = limits.inline.min(device.max_inline - 32);
                limits.send_segments = limits.send_segments.min(27);
            }
        }
        Self { random, setup, next_id: 1, free: (0..depth).collect(), waiting: VecDeque::new() }
    }

    /// Posts some receives, and has one of the queue pairs use some of them. Only a shared queue
    /// keeps any for a later round.
    pub fn round(&mut self) -> Round {
        let (mut round, qp) = (Round::default(), self.random.usize(..2));
        let mut most = self.setup.limits[qp].send_depth as usize;
        if self.setup.datagrams.is_some() {
            most = most.min(MOST_DATAGRAMS);
        }
        let is_shared = self.setup.srq_depth.is_some();
        self.random.shuffle(&mut self.free);
        let kept = if self.random.bool() { 0 } else { self.random.usize(..self.free.len()) };
        let kept = if is_shared { kept } else { kept.max(self.free.len().saturating_sub(most)) };
        for buffer in self.free.split_off(kept) {
            let (id, len) = (self.id(), self.random.u32(1..=BUFFER));
            self.waiting.push_back((id, buffer, len));
            round.posts.push(Post::BufferReceive { qp: 1 - qp, id, buffer, len });
            round.receives += 1;
        }

        let most = most.min(self.waiting.len());
        let count = if is_shared { self.random.usize(1..=most) } else { most };
        let mut batch = Vec::new();
        for (left, (receive, buffer, room)) in
            (0..count).rev().zip(Vec::from_iter(self.waiting.drain(..count)))
        {
            let mut request = self.message(qp, room);
            request.signaled |= left == 0;
            round
                .awaited
                .extend([receive].into_iter().chain(request.signaled.then_some(request.id)));
            batch.push(request);
            if left == 0 || self.random.u8(..4) > 0 {
                round.posts.push(Post::Send { qp, batch: std::mem::take(&mut batch) });
            }
            round.sends += 1;
            self.free.push(buffer);
        }
        round
    }

    /// A request that takes a receive, and fits in `room` bytes.
    fn message(&mut self, qp: usize, room: u32) -> Request {
        use Operation::{Send, SendWithImmediate, WriteWithImmediate};
        let operations = if self.setup.datagrams.is_some() { 2 } else { 3 };
        let (limits, id, random) = (self.setup.limits[qp], self.id(), &mut self.random);
        let (len, data) = if random.bool() {
            let len = random.u32(..=room.min(limits.inline));
            (len, Data::Inline { len, first: random.u8(..) })
        } else {
            let count = random.u32(1..=limits.send_segments.min(room));
            let segment = |_| Segment {
                offset: random.u64(..1000),
                len: random.u32(1..=room / count),
                forged: false,
            };
            let segments = Vec::from_iter((0..count).map(segment));
            (segments.iter().map(|it| it.len).sum(), Data::Segments(segments))
        };
        Request {
            id,
            operation: [Send, SendWithImmediate, WriteWithImmediate][random.usize(..operations)],
            signaled: random.bool(),
            fenced: false,
            solicited: random.bool(),
            immediate: random.u32(..),
            operand: 0,
            compare: 0,
            remote: Segment { offset: 4 * u64::from(BUFFER), len, forged: false },
            data,
        }
    }

    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}
