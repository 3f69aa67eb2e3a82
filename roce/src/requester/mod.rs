//! The half of a queue pair that turns send WQEs into requests, and responses into completions.
//!
//! ```text
//!            acked           next          frontier       assigned
//!   completed  │  in flight   │  to resend    │  never sent  │  not yet fetched
//! ```
//!
//! `next` lags `frontier` only after a loss. Each file beside this one handles one kind of event.

mod response;
mod timeout;
mod transmit;
mod window;

use std::collections::VecDeque;
use std::ops::Range;

use self::timeout::Clock;
use self::window::Window;
use crate::context::{Failed, QpContext, QpHost, message_len};
use crate::sequence::{self, Gap};
use crate::{Host, Mtu, Operation, Psn, SendCompletion, SendWqe, Sending, Start, Status};

/// The most WQEs that one queue pair works on at once.
const MAX_MESSAGES: u32 = 1024;

#[derive(Debug)]
pub struct Requester {
    /// The WQEs that have their PSNs and have not completed, oldest first.
    messages: VecDeque<Message>,
    /// The index in `messages` of the one that holds `next`.
    cursor: usize,
    /// The position of the first WQE that is not in `messages`.
    unfetched: u32,
    /// The packets that each outstanding read request or atomic is to be answered with. A resent
    /// request keeps its end, since the responder may remember the original.
    awaited: VecDeque<Range<u64>>,

    acked: u64,
    next: u64,
    frontier: u64,
    pub retransmitted: u64,
    assigned: u64,
    /// The cost of every packet before `assigned`.
    assigned_cost: u64,
    /// The cost of the packets sent since one asked for an answer.
    unasked: u64,

    settings: Sending,
    window: Window,
    clock: Clock,
    gap: Gap,
}

/// What is remembered of a WQE. The rest stays in the host's ring.
#[derive(Clone, Copy, Debug)]
struct Message {
    position: u32,
    next_position: u32,
    tag: u64,
    len: u32,
    class: Class,
    signaled: bool,
    /// What it will complete with. A failure waits here until the WQEs before it are done.
    status: Status,
    first: u64,
    packets: u32,
    /// The cost of each of its packets, and of all the packets before them.
    packet_cost: u32,
    prior_cost: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// A send or a write.
    Push,
    Read,
    Atomic,
    /// It takes no PSN.
    Local,
}

impl Class {
    #[inline]
    fn of(operation: &Operation) -> Self {
        match operation {
            Operation::Send(_) | Operation::SendInvalidate(_) | Operation::Write(..) => Self::Push,
            Operation::Read(_) => Self::Read,
            Operation::Atomic(..) => Self::Atomic,
            Operation::Nop | Operation::Local | Operation::Invalid(_) => Self::Local,
        }
    }
}

impl Message {
    #[inline]
    fn start(&self) -> Start {
        Start { position: self.position, psn: sequence::psn(self.first) }
    }

    #[inline]
    fn end(&self) -> u64 {
        self.first + u64::from(self.packets)
    }

    #[inline]
    fn cost_before(&self, number: u64) -> u64 {
        self.prior_cost + (number - self.first) * u64::from(self.packet_cost)
    }

    /// The message's bytes that these of its packets carry.
    #[inline]
    fn bytes(&self, packets: Range<u64>, mtu: Mtu) -> Range<u32> {
        let at =
            |number: u64| ((number - self.first) * u64::from(mtu.bytes())).min(self.len.into());
        at(packets.start) as u32..at(packets.end) as u32
    }

    /// Fetches the WQE again. Its owner may have overwritten it meanwhile, against the rules.
    #[inline]
    fn refetch<H: Host>(&self, cx: &mut QpContext<'_, H>) -> Result<(), Status> {
        let same = cx.host.fetch(self.start(), cx.wqe)
            && Class::of(&cx.wqe.operation) == self.class
            && message_len(cx.wqe) == u64::from(self.len);
        if same { Ok(()) } else { Err(Status::LocalQpOperation) }
    }

    #[inline]
    fn complete<H: Host>(&self, host: &mut QpHost<'_, H>, status: Status) {
        let Self { position, next_position: next, tag, signaled, len, .. } = *self;
        let completion = SendCompletion { position, next, tag, signaled, len, status };
        host.device.complete_send(host.qp, completion);
    }
}

impl Requester {
    pub fn new() -> Self {
        Self {
            messages: VecDeque::new(),
            cursor: 0,
            unfetched: 0,
            awaited: VecDeque::new(),
            acked: 0,
            next: 0,
            frontier: 0,
            retransmitted: 0,
            assigned: 0,
            assigned_cost: 0,
            unasked: 0,
            settings: Sending::default(),
            window: Window::new(Mtu::MIN),
            clock: Clock::default(),
            gap: Gap::default(),
        }
    }

    /// Gets ready to send, and makes every allocation that sending needs.
    pub fn start(&mut self, settings: Sending, mtu: Mtu, send_depth: u32) {
        let first = sequence::first(settings.psn);
        (self.acked, self.next, self.frontier, self.assigned) = (first, first, first, first);
        self.messages.reserve_exact(send_depth.clamp(1, MAX_MESSAGES) as usize);
        self.awaited.reserve_exact(settings.read_depth.into());
        self.window = Window::new(mtu);
        self.settings = settings;
    }

    pub fn send_psn(&self) -> Psn {
        sequence::psn(self.frontier)
    }

    /// The cost of the packets in flight, in bytes of socket buffer.
    #[inline]
    pub fn flight(&self) -> u64 {
        self.cost_before(self.cursor, self.next) - self.cost_before(0, self.acked)
    }

    /// The cost of every packet before `number`, which message `index` holds.
    #[inline]
    fn cost_before(&self, index: usize, number: u64) -> u64 {
        self.messages.get(index).map_or(self.assigned_cost, |message| message.cost_before(number))
    }

    /// Makes `number` the next packet to send.
    fn seek(&mut self, number: u64) {
        self.next = number;
        self.cursor = self.messages.partition_point(|message| message.end() <= number);
        self.unasked = 0;
        self.clock.forget_sample();
    }

    /// Completes the WQEs whose packets are all acknowledged, and a failed one whose turn it is.
    #[inline]
    fn retire<H: Host>(&mut self, host: &mut QpHost<'_, H>) -> Result<(), Failed> {
        while let Some(message) = self.messages.front() {
            if message.status != Status::Success {
                return Err(self.fail(host, message.status));
            }
            if message.end() > self.acked {
                break;
            }
            message.complete(host, Status::Success);
            self.messages.pop_front();
            self.cursor = self.cursor.saturating_sub(1);
        }
        Ok(())
    }

    /// Blames the oldest WQE.
    #[cold]
    fn fail<H: Host>(&mut self, host: &mut QpHost<'_, H>, status: Status) -> Failed {
        if let Some(message) = self.messages.pop_front() {
            message.complete(host, status);
        }
        Failed
    }

    /// Completes every WQE as flushed.
    pub fn flush<H: Host>(&mut self, host: &mut QpHost<'_, H>, wqe: &mut SendWqe, depth: u32) {
        self.messages.drain(..).for_each(|message| message.complete(host, Status::Flushed));
        let unfetched = Start { position: self.unfetched, psn: self.send_psn() };
        self.unfetched = host.flush_sends(unfetched, wqe, depth);
    }
}
