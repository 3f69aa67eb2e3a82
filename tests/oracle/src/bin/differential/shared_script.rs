//! Seeded random sequences for a shared receive queue.

use std::collections::VecDeque;

use bellpull_providers::{Capabilities, Operation};
use fastrand::Rng;

use crate::script::{BUFFER, Data, Post, Request, Round, Script, Segment, Setup};

pub struct SharedScript {
    pub random: Rng,
    pub setup: Setup,
    next_id: u64,
    /// The buffers that no receive holds.
    free: Vec<u32>,
    /// The id, buffer and length of each receive that is posted, oldest first.
    waiting: VecDeque<(u64, u32, u32)>,
}

impl SharedScript {
    pub fn new(random: Rng, device: &Capabilities, least_depth: u32) -> Self {
        let Script { mut random, mut setup, .. } = Script::new(random, device, least_depth);
        let depth = least_depth + (random.u32(..300) >> random.u32(..8));
        setup.limits.iter_mut().for_each(|limits| limits.receive_depth = 0);
        (setup.srq_depth, setup.cq_depth) = (Some(depth), setup.cq_depth + depth);
        Self { random, setup, next_id: 1, free: (0..depth).collect(), waiting: VecDeque::new() }
    }

    /// Tops the queue up to some level, and has one of the queue pairs use some of its receives.
    pub fn round(&mut self) -> Round {
        let mut round = Round::default();
        self.random.shuffle(&mut self.free);
        let kept = if self.random.bool() { 0 } else { self.random.usize(..self.free.len()) };
        for buffer in self.free.split_off(kept) {
            let (id, len) = (self.id(), self.random.u32(1..=BUFFER));
            self.waiting.push_back((id, buffer, len));
            round.posts.push(Post::SharedReceive { id, buffer, len });
            round.receives += 1;
        }
        let qp = self.random.usize(..2);
        let most = self.waiting.len().min(self.setup.limits[qp].send_depth as usize);
        let count = self.random.usize(1..=most);
        for (receive, buffer, room) in Vec::from_iter(self.waiting.drain(..count)) {
            let request = self.message(room);
            round.awaited.extend([receive, request.id]);
            round.posts.push(Post::Send { qp, batch: vec![request] });
            round.sends += 1;
            self.free.push(buffer);
        }
        round
    }

    /// A request that takes a receive, and fits in `room` bytes.
    fn message(&mut self, room: u32) -> Request {
        use Operation::{Send, SendWithImmediate, WriteWithImmediate};
        let segment = Segment { offset: 0, len: self.random.u32(1..=room), forged: false };
        Request {
            id: self.id(),
            operation: [Send, SendWithImmediate, WriteWithImmediate][self.random.usize(..3)],
            signaled: true,
            fenced: false,
            solicited: self.random.bool(),
            immediate: self.random.u32(..),
            operand: 0,
            compare: 0,
            remote: Segment { offset: BUFFER.into(), ..segment },
            data: Data::Segments(vec![segment]),
        }
    }

    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}
