//! The half of a queue pair that executes the peer's requests and answers them.
//!
//! A request is executed as it arrives. Its answer is only noted, and made when the link has room,
//! so that one ACK serves a whole batch and a read's data is copied once.

mod execute;
mod reply;

use std::collections::VecDeque;
use std::ops::Range;

use crate::context::{Failed, QpContext, QpHost};
use crate::packet::{Extent, Header, Nak, Request, Syndrome};
use crate::sequence::{self, Gap};
use crate::{Event, Host, MAX_SGE, Psn, Receiving, RecvCompletion, RecvWqe, Status};

#[derive(Debug, Default)]
pub struct Responder {
    pub settings: Receiving,
    expected: u64,
    /// The number of messages finished.
    msn: u32,
    gap: Gap,
    /// The message of which some packets have come.
    inbound: Inbound,
    /// The receive in hand, if `holds_recv`.
    recv: RecvWqe,
    holds_recv: bool,

    /// The latest reads and atomics, oldest first, kept for duplicates after they are answered.
    answers: VecDeque<Answer>,
    /// No entry of `answers` before this index has packets to send.
    answering: usize,
    /// The latest packet of a send or write. An ACK never names a read or an atomic, which rxe
    /// would take as their completion.
    ackable: u64,
    ack_due: bool,
    /// A NAK for `expected`, which also does for an ACK.
    nak_due: Option<Syndrome>,
    /// The packet that the latest ACK or NAK asked for, if it was a sequence NAK.
    last_gap: Option<u64>,
    /// The request that failed the queue pair, and why.
    refused: Option<(u64, Nak)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Inbound {
    #[default]
    Nothing,
    Send {
        received: u32,
    },
    Write {
        target: Extent,
        received: u32,
    },
}

/// The response to a read or an atomic.
#[derive(Clone, Debug)]
struct Answer {
    /// The numbers that the original request took.
    span: Range<u64>,
    /// The packets still to send.
    unsent: Range<u64>,
    /// Whether it has been sent to its end before.
    replay: bool,
    msn: u32,
    content: Content,
}

#[derive(Clone, Copy, Debug)]
enum Content {
    /// The range last asked for, and the number of the packet that starts it.
    Read(Extent, u64),
    Atomic(u64),
}

/// Why a request in sequence was not executed.
#[derive(Clone, Copy, Debug)]
enum Refusal {
    NoReceive,
    Invalid,
    Access,
    /// The receive in hand is at fault.
    Receive(Status),
}

impl Responder {
    /// Gets ready to receive, and makes every allocation that receiving needs.
    pub fn start(&mut self, settings: Receiving) {
        self.expected = sequence::first(settings.psn);
        self.ackable = self.expected - 1;
        self.answers.reserve_exact(settings.read_depth.into());
        self.recv.sges.reserve_exact(MAX_SGE);
        self.settings = settings;
    }

    pub fn recv_psn(&self) -> Psn {
        sequence::psn(self.expected)
    }

    #[inline]
    pub fn handle_request<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        header: &Header,
        request: Request,
        payload: &[u8],
    ) -> Result<(), Failed> {
        let number = sequence::nearest(header.psn, self.expected);
        if let Some((_, nak)) = self.refused.filter(|&(refused, _)| number >= refused) {
            // Were the first NAK the only one, its loss would turn the cause into a timeout.
            self.nak_due = Some(Syndrome::Nak(nak));
        } else if number < self.expected {
            cx.counters.duplicates += 1;
            self.repeat(cx, number, request);
        } else if number > self.expected {
            cx.counters.out_of_sequence += 1;
            if self.gap.is_news(number) {
                self.nak_due.get_or_insert(Syndrome::Nak(Nak::Sequence));
            }
        } else {
            self.gap.close();
            // A NAK that has not left is out of date, but what it acknowledged is still owed.
            self.ack_due |= self.nak_due.take().is_some();
            if let Err(refusal) = self.execute(cx, header, request, payload) {
                return self.refuse(&mut cx.host, number, refusal);
            }
        }
        Ok(())
    }

    /// Answers a request that has been executed before, and does not execute it again.
    fn repeat<H: Host>(&mut self, cx: &mut QpContext<'_, H>, number: u64, request: Request) {
        if let Request::Send { .. } | Request::SendInvalidate { .. } | Request::Write { .. } =
            request
        {
            self.ack_due = true;
            return;
        }
        // If it is too old to be remembered, the requester has had its answer.
        let Some(index) = self.answers.iter().position(|answer| answer.span.contains(&number))
        else {
            return;
        };
        let answer = &mut self.answers[index];
        if !answer.replay && number >= answer.unsent.start {
            return;
        }
        match (request, answer.content) {
            (Request::Atomic(..), Content::Atomic(_)) => answer.unsent = answer.span.clone(),
            (Request::Read(extent), Content::Read(..)) => {
                let end = number + u64::from(cx.path.mtu.packets(extent.len));
                if end <= answer.span.end {
                    (answer.unsent, answer.content) = (number..end, Content::Read(extent, number));
                }
            }
            _ => {}
        }
        self.answering = self.answering.min(index);
    }

    /// Tells both sides why request `number` was not executed. Our side hears of it through the
    /// receive in hand if there is one, and otherwise through an event.
    #[cold]
    fn refuse<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        number: u64,
        refusal: Refusal,
    ) -> Result<(), Failed> {
        let (nak, status) = match refusal {
            Refusal::NoReceive => {
                self.nak_due = Some(Syndrome::ReceiverNotReady(self.settings.rnr_timer));
                // The packets behind this one need no NAK of their own.
                self.gap.is_news(number);
                return Ok(());
            }
            Refusal::Invalid => (Nak::InvalidRequest, Status::RemoteInvalidRequest),
            Refusal::Access => (Nak::RemoteAccess, Status::Flushed),
            Refusal::Receive(status @ Status::LocalLength) => (Nak::InvalidRequest, status),
            Refusal::Receive(status) => (Nak::RemoteOperation, status),
        };
        if nak == Nak::RemoteAccess {
            host.device.event(host.qp, Event::AccessViolation);
        } else if !self.holds_recv {
            host.device.event(host.qp, Event::InvalidRequest);
        }
        self.fail_recv(host, status);
        self.refused = Some((number, nak));
        self.nak_due = Some(Syndrome::Nak(nak));
        Err(Failed)
    }

    /// Whether the queue pair failed on a request. It then goes on answering the requests before
    /// that one, so that the requester blames the right WQE even if packets are lost.
    pub fn has_refused(&self) -> bool {
        self.refused.is_some()
    }

    /// Stops answering for good.
    pub fn silence(&mut self) {
        self.refused = None;
    }

    fn take_recv<H: Host>(&mut self, host: &mut QpHost<'_, H>) -> bool {
        self.recv.sges.clear();
        (self.recv.tag, self.recv.malformed) = (0, false);
        self.holds_recv = host.device.take_recv(host.qp, &mut self.recv);
        self.holds_recv
    }

    fn fail_recv<H: Host>(&mut self, host: &mut QpHost<'_, H>, status: Status) {
        if std::mem::take(&mut self.holds_recv) {
            let completion = RecvCompletion { tag: self.recv.tag, outcome: Err(status) };
            host.device.complete_recv(host.qp, completion);
        }
    }

    /// Completes the receive in hand as flushed, and up to `depth` more.
    pub fn flush<H: Host>(&mut self, host: &mut QpHost<'_, H>, depth: u32) {
        self.fail_recv(host, Status::Flushed);
        for _ in 0..depth {
            if !self.take_recv(host) {
                break;
            }
            self.fail_recv(host, Status::Flushed);
        }
    }
}
