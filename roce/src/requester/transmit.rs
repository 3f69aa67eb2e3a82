//! There is room on the link: fetch WQEs and cut them into requests.

use bellpull_base::log;
use bellpull_hw_specs::roce::MAX_MESSAGE;

use super::{Class, Message, Requester, message_len, window};
use crate::context::{Failed, QpContext, Stop};
use crate::packet::{End, Extent, Header, Kind, Request};
use crate::{Access, GsoBatch, Host, Operation, Remote, Start, Status, sequence};

/// Why a message was left before its end.
enum Pause {
    Stop(Stop),
    Fault(Status),
}

const IDLE: Pause = Pause::Stop(Stop::Idle);
const FULL: Pause = Pause::Stop(Stop::Full);

/// The window as it stands during one turn.
struct Room {
    limit: u64,
    flight: u64,
}

impl Requester {
    /// Adds requests to `batch`, keeping the cost in flight within `share`.
    pub fn transmit<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        batch: &mut GsoBatch,
        share: u64,
    ) -> Result<Stop, Failed> {
        let mut room = Room { limit: self.window.limit(share), flight: self.flight() };
        let stop = loop {
            if self.clock.is_paused() || !self.fits(&room, 1) {
                break Stop::Idle;
            }
            match self.transmit_message(cx, batch, &mut room) {
                Ok(()) => self.cursor += 1,
                Err(Pause::Stop(stop)) => break stop,
                Err(Pause::Fault(status)) => {
                    self.messages[self.cursor].status = status;
                    break Stop::Idle;
                }
            }
        };
        // WQEs that failed, or take no PSN, complete without any response.
        let outstanding = self.messages.len();
        self.retire(&mut cx.host)?;
        Ok(if self.messages.len() < outstanding { Stop::Full } else { stop })
    }

    /// Only an answer reopens the window, so it never closes before one has been asked for.
    #[inline]
    fn fits(&self, room: &Room, cost: u64) -> bool {
        room.flight == 0 || room.flight + cost <= room.limit || self.unasked > 0
    }

    #[inline]
    fn transmit_message<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        batch: &mut GsoBatch,
        room: &mut Room,
    ) -> Result<(), Pause> {
        let message = match self.messages.get(self.cursor) {
            Some(message) => self.resume(cx, message)?,
            None => self.admit(cx)?,
        };
        if cx.wqe.fence && self.awaited.front().is_some_and(|read| read.start < message.first) {
            return Err(IDLE);
        }
        while self.next < message.end() {
            match cx.wqe.operation {
                Operation::Read(_) | Operation::Atomic(..) => self.pull(cx, batch, room, &message),
                _ => self.push(cx, batch, room, &message),
            }?;
        }
        Ok(())
    }

    /// Fetches a new WQE and gives it its PSNs.
    #[inline]
    fn admit<H: Host>(&mut self, cx: &mut QpContext<'_, H>) -> Result<Message, Pause> {
        let start = Start { position: self.unfetched, psn: sequence::psn(self.assigned) };
        if self.messages.len() == self.messages.capacity() || !cx.host.fetch(start, cx.wqe) {
            return Err(IDLE);
        }
        // An earlier WQE may yet be resent, and needs its keys as they are.
        if matches!(cx.wqe.operation, Operation::Local) && !self.messages.is_empty() {
            return Err(IDLE);
        }
        let class = Class::of(&cx.wqe.operation);
        let verdict = self.validate(cx, class);
        let len = verdict.unwrap_or(0);
        // A faulty WQE holds a PSN that is never sent, so that nothing passes it.
        let silent = class == Class::Local && verdict.is_ok();
        let message = Message {
            position: start.position,
            next_position: cx.wqe.next,
            tag: cx.wqe.tag,
            len,
            class,
            signaled: cx.wqe.signaled,
            status: Status::Success,
            first: self.assigned,
            packets: if silent { 0 } else { cx.path.mtu.packets(len) },
            packet_cost: window::packet_cost(len, cx.path.mtu),
            prior_cost: self.assigned_cost,
        };
        self.messages.push_back(message);
        self.unfetched = message.next_position;
        self.assigned = message.end();
        self.assigned_cost = message.cost_before(message.end());
        verdict.map(|_| message).map_err(Pause::Fault)
    }

    /// Finds what is wrong with a new WQE before the peer sees any of it, or else its length. A
    /// local operation shows that only by being carried out.
    #[inline]
    fn validate<H: Host>(&self, cx: &mut QpContext<'_, H>, class: Class) -> Result<u32, Status> {
        let len = u32::try_from(message_len(cx.wqe)).ok().filter(|&len| len <= MAX_MESSAGE);
        let access = match (class, cx.wqe.operation) {
            (_, Operation::Invalid(status)) if status != Status::Success => return Err(status),
            (_, Operation::Local) => cx.host.device.execute(cx.host.qp, cx.wqe).map(|()| None)?,
            (Class::Local, _) => None,
            // Gathering a single packet is check enough.
            (Class::Push, _) => (len > Some(cx.path.mtu.bytes())).then_some(Access::LocalRead),
            _ if self.settings.read_depth == 0 || !cx.wqe.inline.is_empty() => {
                return Err(Status::LocalQpOperation);
            }
            (Class::Atomic, _) if len != Some(8) => return Err(Status::LocalLength),
            _ => (!cx.wqe.check_sink_late).then_some(Access::LocalWrite),
        };
        let len = len.ok_or(Status::LocalLength)?;
        if let Some(access) = access {
            cx.host.check(&cx.wqe.sges, access).map_err(|_| Status::LocalProtection)?;
        }
        Ok(len)
    }

    /// Fetches a WQE that was paused, or has to be resent.
    fn resume<H: Host>(
        &self,
        cx: &mut QpContext<'_, H>,
        message: &Message,
    ) -> Result<Message, Pause> {
        if message.status != Status::Success {
            return Err(IDLE);
        }
        if self.next < self.frontier.min(message.end()) {
            let (psn, recorded) = (sequence::psn(self.next), message.start());
            let located = cx.host.device.locate(cx.host.qp, psn, recorded);
            if located != Some(recorded) {
                log!(ERROR, ?psn, ?located, ?recorded, "the retransmission table is wrong");
                return Err(Pause::Fault(Status::LocalQpOperation));
            }
        }
        message.refetch(cx).map_err(Pause::Fault)?;
        Ok(*message)
    }

    /// Emits one packet of a send or write.
    #[inline]
    fn push<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        batch: &mut GsoBatch,
        room: &mut Room,
        message: &Message,
    ) -> Result<(), Pause> {
        if !self.fits(room, 1) {
            return Err(IDLE);
        }
        let (first, last) = (self.next == message.first, self.next + 1 == message.end());
        let end = |immediate| if last { End::Last(immediate) } else { End::More };
        let (request, consumes_receive) = match cx.wqe.operation {
            Operation::Write(remote, immediate) => {
                let first = first.then_some(Extent { remote, len: message.len });
                (Request::Write { first, end: end(immediate) }, immediate.is_some())
            }
            Operation::Send(immediate) => (Request::Send { first, end: end(immediate) }, true),
            Operation::SendInvalidate(key) if last => {
                (Request::SendInvalidate { first, key }, true)
            }
            Operation::SendInvalidate(_) => (Request::Send { first, end: End::More }, true),
            _ => return Err(Pause::Fault(Status::LocalQpOperation)),
        };
        let cost = u64::from(message.packet_cost);
        let header = Header {
            // Twice in a window, so that one half travels while the other is acknowledged.
            ack_request: last
                || self.unasked + cost >= room.limit / 2
                || room.flight + cost >= room.limit,
            solicited: last && consumes_receive && cx.wqe.solicited,
            ordered: first && cx.wqe.ordered,
            ..cx.header(self.next, Kind::Request(request))
        };

        let bytes = message.bytes(self.next..self.next + 1, cx.path.mtu);
        let len = header.packet_len(bytes.len());
        let payload = header.emit(batch.reserve(len).ok_or(FULL)?, bytes.len());
        let gathered = cx.host.gather(cx.wqe, bytes.start, payload);
        gathered.map_err(|_| Pause::Fault(Status::LocalProtection))?;
        batch.commit(len);

        room.flight += cost;
        self.unasked = if header.ack_request { 0 } else { self.unasked + cost };
        self.sent(cx, self.next + 1);
        Ok(())
    }

    /// Emits an atomic, or a request for one piece of a read.
    ///
    /// A responder answers as fast as it can, and a loss costs the rest of the response. So a
    /// long read is asked for in pieces that fit the window, each a read of its own to the peer.
    fn pull<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        batch: &mut GsoBatch,
        room: &mut Room,
        message: &Message,
    ) -> Result<(), Pause> {
        let depth = usize::from(self.settings.read_depth);
        let packet_cost = u64::from(message.packet_cost);
        let asked_before = self.awaited.iter().find(|piece| piece.contains(&self.next));
        let (end, new) = match asked_before {
            Some(piece) => (piece.end, false),
            None if self.awaited.len() >= depth => return Err(IDLE),
            None => {
                let piece = room.limit / packet_cost / depth.min(2) as u64;
                (message.end().min(self.next + piece.max(1)), true)
            }
        };
        let cost = (end - self.next) * packet_cost;
        if !self.fits(room, cost) {
            return Err(IDLE);
        }

        let request = match cx.wqe.operation {
            Operation::Atomic(remote, atomic) => Request::Atomic(remote, atomic),
            Operation::Read(Remote { address, key }) => {
                let bytes = message.bytes(self.next..end, cx.path.mtu);
                let remote = Remote { address: address.wrapping_add(bytes.start.into()), key };
                Request::Read(Extent { remote, len: bytes.end - bytes.start })
            }
            _ => return Err(Pause::Fault(Status::LocalQpOperation)),
        };
        let header = Header { ack_request: true, ..cx.header(self.next, Kind::Request(request)) };
        let len = header.packet_len(0);
        header.emit(batch.reserve(len).ok_or(FULL)?, 0);
        batch.commit(len);

        if new {
            self.awaited.push_back(self.next..end);
        }
        room.flight += cost;
        self.unasked = 0;
        self.sent(cx, end);
        Ok(())
    }

    /// Accounts for a request that took the numbers up to `end`.
    #[inline]
    fn sent<H: Host>(&mut self, cx: &mut QpContext<'_, H>, end: u64) {
        if self.next < self.frontier {
            cx.counters.retransmitted += 1;
            self.retransmitted += 1;
        } else {
            if self.acked == self.frontier {
                self.clock.start(cx.now);
            }
            if self.unasked == 0 {
                self.clock.sample(end, cx.now);
            }
            self.frontier = end;
        }
        self.next = end;
    }
}
