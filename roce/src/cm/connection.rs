//! One connection's state machine (12.9).
//!
//! A connection keeps the last message that it sent. It sends that again when its timer expires, or
//! when the peer shows that it was lost by repeating its own.

use std::net::SocketAddrV6;
use std::time::Instant;

use bellpull_hw_specs::roce::UDP_PORT;
use bellpull_hw_specs::roce::mad::{PERMISSIVE_LID, reason, sidr_status};

use super::manager::{Arrival, Handle, Outbox, Transmit};
use super::message::{
    Body, MAX_ACCEPT_DATA, MAX_ANSWER_DATA, MAX_REJECT_DATA, Message, Service, Subject, Terms,
};
use super::retry::{self, MAX_SILENCE, Retry, SERVICE_TIMEOUT};
use super::search::{place_of, transaction_for};
use super::{Agreement, Error, Event, Search, State, Unreachable};

/// How many more tries a silent service port gets, once port 4791 has said that nobody listens.
const TRIES_AFTER_REJ: u8 = 4;

/// Where a connection's output goes, and what it must know of its device.
pub(super) struct Context<'a> {
    pub now: Instant,
    pub guid: u64,
    pub udp_port: u16,
    pub outbox: &'a mut Outbox,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub handle: Handle,
    pub state: State,
    pub agreement: Agreement,
    /// The peer's communication ID, or 0 until it is known.
    pub remote_id: u32,
    /// For a look-up of a datagram service, that service.
    pub lookup: Option<Service>,
    pub deadline: Option<Instant>,
    /// Whether the application has let go of it.
    pub is_released: bool,
    /// The place at which our request found its listener.
    pub found_at: Option<SocketAddrV6>,
    local_qpn: u32,
    transaction: u64,
    last: Option<Body>,
    retry: Retry,
    /// Present in `ReqSent`.
    search: Option<Search>,
    /// What to report if the search runs out of tries.
    verdict: Option<Event>,
}

impl Connection {
    /// One that the peer has asked for, with the MAD of this `transaction`.
    pub fn passive(handle: Handle, agreement: Agreement, remote_id: u32, transaction: u64) -> Self {
        Self {
            handle,
            state: State::ReqReceived,
            agreement,
            remote_id,
            lookup: None,
            deadline: None,
            is_released: false,
            found_at: None,
            local_qpn: 0,
            transaction,
            last: None,
            retry: Retry::new(),
            search: None,
            verdict: None,
        }
    }

    /// Sends a REQ or a SIDR_REQ.
    pub fn active(
        cx: &mut Context<'_>,
        handle: Handle,
        agreement: Agreement,
        search: Search,
        request: Body,
    ) -> Self {
        let mut this = Self { search: Some(search), ..Self::passive(handle, agreement, 0, 0) };
        match &request {
            Body::Req(request) => this.local_qpn = request.terms.qpn,
            Body::SidrReq { service, .. } => this.lookup = *service,
            _ => {}
        }
        this.ask(cx, State::ReqSent, request);
        this
    }

    /// Whether the peer's queue pair belongs to this connection, and so can be in no other.
    pub fn holds_peer_qp(&self) -> bool {
        self.lookup.is_none()
            && !self.is_released
            && !matches!(self.state, State::ReqSent | State::Timewait | State::Closed)
    }

    pub fn accept(&mut self, cx: &mut Context<'_>, terms: &Terms) -> Result<(), Error> {
        self.expect(&[State::ReqReceived])?;
        if self.lookup.is_some() {
            return self.answer_lookup(cx, sidr_status::SUCCESS, terms.clone());
        }
        fits(&terms.private_data, MAX_ACCEPT_DATA)?;
        self.local_qpn = terms.qpn;
        self.agreement.responder_resources = terms.responder_resources;
        self.agreement.initiator_depth = terms.initiator_depth;
        let reply = Body::Rep { guid: cx.guid, psn: self.agreement.recv_psn, terms: terms.clone() };
        self.ask(cx, State::RepSent, reply);
        Ok(())
    }

    /// Sends the RTU; or, at the end that waits for one, does without it.
    pub fn establish(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        self.expect(&[State::RepReceived, State::RepSent])?;
        match self.state {
            State::RepReceived => self.tell(cx, Body::Rtu),
            _ => self.report(cx, Event::Established),
        }
        self.rest_in(State::Established);
        Ok(())
    }

    pub fn reject(&mut self, cx: &mut Context<'_>, reason: u16, data: &[u8]) -> Result<(), Error> {
        use State::{RepReceived, RepSent, ReqReceived, ReqSent};
        if self.lookup.is_some() {
            self.expect(&[ReqReceived])?;
            let terms = Terms { private_data: data.into(), ..Terms::default() };
            return self.answer_lookup(cx, lookup_status(reason), terms);
        }
        self.expect(&[ReqSent, ReqReceived, RepSent, RepReceived])?;
        fits(data, MAX_REJECT_DATA)?;
        let subject = match self.state {
            ReqReceived => Subject::Req,
            RepReceived => Subject::Rep,
            _ => Subject::Other,
        };
        self.tell(cx, Body::Rej { subject, reason, guid: cx.guid, private_data: data.into() });
        self.close(cx);
        Ok(())
    }

    /// Asks to disconnect, or answers the peer's asking. In any other state it does nothing.
    pub fn disconnect(&mut self, cx: &mut Context<'_>) {
        match self.state {
            State::Established => {
                self.transaction = self.handle.0.into();
                let request = Body::Dreq { remote_qpn: self.agreement.path.dest_qp };
                self.ask(cx, State::DreqSent, request);
            }
            State::DreqReceived => {
                self.tell(cx, Body::Drep);
                self.enter_timewait(cx);
            }
            _ => {}
        }
    }

    /// Ends the connection in whichever way its state allows.
    pub fn release(&mut self, cx: &mut Context<'_>) {
        self.is_released = true;
        match self.state {
            State::ReqSent => self.give_up(cx),
            State::Closed => _ = self.deadline.get_or_insert(cx.now),
            State::Established | State::DreqReceived => self.disconnect(cx),
            State::DreqSent | State::Timewait => {}
            State::ReqReceived | State::RepSent | State::RepReceived => {
                self.reject(cx, reason::CONSUMER_DEFINED, &[]).ok();
            }
        }
    }

    /// Whether a MAD from this address can be the peer's.
    pub fn admits(&self, arrival: Arrival, message: &Message) -> bool {
        match &self.search {
            Some(search) => search.admits(place_of(message), &arrival.source),
            None => {
                arrival.source == self.agreement.path.destination
                    && message.sender == self.remote_id
            }
        }
    }

    /// Takes a MAD that it [`admits`](Self::admits).
    pub fn handle_message(&mut self, cx: &mut Context<'_>, arrival: Arrival, message: Message) {
        use State::*;
        if self.state == ReqSent {
            return self.handle_answer(cx, arrival, message);
        }
        match (self.state, message.body) {
            (ReqReceived, Body::Req(_)) => self.acknowledge(cx, Subject::Req),
            (RepReceived, Body::Rep { .. }) => self.acknowledge(cx, Subject::Rep),
            // The peer repeats itself, so our answer was lost.
            (RepSent, Body::Req(_)) | (Established, Body::Rep { .. }) => self.repeat(cx),
            (Closed, Body::Req(_) | Body::Rep { .. } | Body::Rtu | Body::SidrReq { .. })
                if matches!(self.last, Some(Body::Rej { .. } | Body::SidrRep { .. })) =>
            {
                self.repeat(cx);
            }
            (RepSent, Body::Mra { subject: Subject::Rep, service_timeout }) => {
                self.retry.on_mra(cx.now, service_timeout);
            }
            (RepSent, Body::Rtu) => _ = self.establish(cx),
            (
                ReqReceived | RepSent | RepReceived | Established | DreqSent,
                Body::Rej { reason, private_data, .. },
            ) if self.lookup.is_none() => {
                self.report(cx, Event::Rejected { reason, private_data });
                self.close(cx);
            }
            (_, Body::Dreq { remote_qpn }) if remote_qpn == self.local_qpn => {
                self.handle_dreq(cx, message.transaction);
            }
            (DreqSent, Body::Drep) => {
                self.report(cx, Event::Disconnected { timed_out: false });
                self.enter_timewait(cx);
            }
            _ => {}
        }
    }

    /// Takes an answer to our request, from one of the places that were asked.
    fn handle_answer(&mut self, cx: &mut Context<'_>, arrival: Arrival, message: Message) {
        let place = place_of(&message);
        let is_lookup = self.lookup.is_some();
        match message.body {
            Body::Mra { subject: Subject::Req, service_timeout } if !is_lookup => {
                self.search.iter_mut().for_each(|search| search.settle_on(place));
                self.verdict = None;
                self.retry.on_mra(cx.now, service_timeout);
            }
            Body::Rep { guid, psn, terms } if !is_lookup => {
                self.meet(arrival, place, terms.qpn);
                (self.remote_id, self.transaction) = (message.sender, message.transaction);
                self.agreement = Agreement {
                    peer_guid: guid,
                    send_psn: psn,
                    responder_resources: terms.initiator_depth,
                    initiator_depth: terms.responder_resources,
                    rnr_retries: terms.rnr_retries,
                    ..self.agreement
                };
                self.rest_in(State::RepReceived);
                self.report(cx, Event::Reply(terms));
            }
            Body::SidrRep { status: sidr_status::SUCCESS, terms, .. } if is_lookup => {
                self.meet(arrival, place, terms.qpn);
                self.report(cx, Event::Resolved(terms));
                self.close(cx);
            }
            Body::SidrRep { status, terms, .. } if is_lookup => {
                self.handle_rejection(cx, place, status.into(), terms.private_data);
            }
            Body::Rej { reason, private_data, .. } if !is_lookup => {
                self.handle_rejection(cx, place, reason, private_data);
            }
            _ => {}
        }
    }

    /// Ends the search: the peer is whoever has answered for `place`.
    fn meet(&mut self, arrival: Arrival, place: usize, qpn: u32) {
        self.found_at = self.search.as_ref().map(|search| search.address(place));
        let is_well_known = self.search.take().is_some_and(|search| search.is_well_known(place));
        let path = &mut self.agreement.path;
        path.destination = arrival.source;
        path.dlid = match arrival.slid {
            _ if is_well_known => 0,
            // A software device that happens to listen on 4791 still sends to our own port.
            0 => UDP_PORT,
            port => port,
        };
        path.dest_qp = qpn;
    }

    fn handle_rejection(&mut self, cx: &mut Context<'_>, place: usize, reason: u16, data: Vec<u8>) {
        let rejected = Event::Rejected { reason, private_data: data };
        if reason != self.nobody_listens() {
            self.report(cx, rejected);
            return self.close(cx);
        }
        // A host that has rxe may have a software device too, whose request was only lost.
        if self.search.as_ref().is_some_and(|search| search.is_well_known(place)) {
            self.verdict = Some(rejected.clone());
            self.retry.limit(TRIES_AFTER_REJ);
        }
        self.strike(cx, place, rejected);
    }

    /// The request could not be delivered to `address`. With no `cause`, that port is closed.
    pub fn handle_refusal(
        &mut self,
        cx: &mut Context<'_>,
        address: SocketAddrV6,
        cause: Option<Unreachable>,
    ) {
        let Some(place) = self.search.as_ref().and_then(|search| search.find(address)) else {
            return;
        };
        let outcome = match cause {
            Some(cause) => Event::Unreachable(cause),
            None if self.retry.was_acknowledged() => Event::Unreachable(Unreachable::Gone),
            None => Event::Rejected { reason: self.nobody_listens(), private_data: Vec::new() },
        };
        self.strike(cx, place, outcome);
    }

    fn nobody_listens(&self) -> u16 {
        self.lookup.map_or(reason::INVALID_SERVICE_ID, |_| sidr_status::UNSUPPORTED.into())
    }

    /// Goes on to the next place, or with none left reports `outcome`.
    fn strike(&mut self, cx: &mut Context<'_>, place: usize, outcome: Event) {
        let Some(search) = &mut self.search else { return };
        let before = search.current();
        if !search.strike(place) {
            let outcome = self.verdict.take().unwrap_or(outcome);
            self.report(cx, outcome);
            self.close(cx);
        } else if search.current() != before {
            self.repeat(cx);
        }
    }

    fn handle_dreq(&mut self, cx: &mut Context<'_>, transaction: u64) {
        use State::{Closed, DreqSent, Established, RepSent, Timewait};
        let before = self.state;
        if matches!(before, Timewait | Closed) {
            self.transaction = transaction;
            return self.send(cx, Body::Drep);
        }
        if !matches!(before, RepSent | Established | DreqSent) {
            return;
        }
        // As in Linux, an application whose RTU was lost never hears that it was established.
        self.transaction = transaction;
        self.rest_in(State::DreqReceived);
        self.report(cx, Event::Disconnected { timed_out: false });
        // If the two DREQs have crossed, this end's application is done already.
        if before == DreqSent {
            self.disconnect(cx);
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut Context<'_>) {
        self.deadline = None;
        match self.state {
            State::Timewait => return self.close(cx),
            State::ReqSent | State::RepSent | State::DreqSent => {}
            _ => return,
        }
        self.deadline = self.retry.spend(cx.now);
        if self.deadline.is_some() {
            self.search.iter_mut().for_each(Search::on_silence);
            self.repeat(cx);
        } else if self.state == State::DreqSent {
            self.report(cx, Event::Disconnected { timed_out: true });
            self.enter_timewait(cx);
        } else {
            let cause = match self.retry.ran_out_of_time(cx.now) {
                true => Unreachable::Undecided,
                false => Unreachable::Silent,
            };
            let outcome = self.verdict.take().unwrap_or(Event::Unreachable(cause));
            self.report(cx, outcome);
            self.give_up(cx);
        }
    }

    /// Tells a peer that may be there after all not to wait for us.
    fn give_up(&mut self, cx: &mut Context<'_>) {
        if self.reject(cx, reason::TIMEOUT, &[]).is_err() {
            self.close(cx);
        }
    }

    fn answer_lookup(
        &mut self,
        cx: &mut Context<'_>,
        status: u8,
        terms: Terms,
    ) -> Result<(), Error> {
        fits(&terms.private_data, MAX_ANSWER_DATA)?;
        let service_id = self.lookup.map_or(0, Service::id);
        self.tell(cx, Body::SidrRep { service_id, status, terms });
        self.close(cx);
        Ok(())
    }

    fn expect(&self, states: &[State]) -> Result<(), Error> {
        if states.contains(&self.state) {
            return Ok(());
        }
        Err(Error::WrongState(match self.state {
            State::ReqSent | State::RepSent => "is waiting for its peer",
            State::ReqReceived => "has a request that it has yet to accept",
            State::RepReceived => "has been accepted by its peer",
            State::Established => "is connected",
            _ => "has lost its connection",
        }))
    }

    /// Enters a state in which only the application or the peer can act.
    fn rest_in(&mut self, state: State) {
        (self.state, self.deadline) = (state, None);
    }

    /// A packet lives for half of the ACK timeout at most, and so does its answer.
    fn enter_timewait(&mut self, cx: &Context<'_>) {
        let lifetime = retry::duration(self.agreement.ack_timeout).min(MAX_SILENCE);
        (self.state, self.deadline) = (State::Timewait, Some(cx.now + lifetime));
    }

    fn close(&mut self, cx: &mut Context<'_>) {
        if self.state == State::Timewait {
            self.report(cx, Event::TimewaitExit);
        }
        cx.outbox.closed(self.handle);
        (self.state, self.deadline) = (State::Closed, Some(cx.now + MAX_SILENCE));
        self.search = None;
    }

    fn report(&self, cx: &mut Context<'_>, event: Event) {
        if !self.is_released {
            cx.outbox.event(self.handle, event);
        }
    }

    /// Sends a message that needs an answer.
    fn ask(&mut self, cx: &mut Context<'_>, state: State, body: Body) {
        (self.state, self.retry) = (state, Retry::new());
        self.deadline = self.retry.spend(cx.now);
        self.tell(cx, body);
    }

    fn tell(&mut self, cx: &mut Context<'_>, body: Body) {
        self.last = Some(body);
        self.repeat(cx);
    }

    fn repeat(&self, cx: &mut Context<'_>) {
        if let Some(body) = &self.last {
            self.send(cx, body.clone());
        }
    }

    fn acknowledge(&self, cx: &mut Context<'_>, subject: Subject) {
        self.send(cx, Body::Mra { subject, service_timeout: SERVICE_TIMEOUT });
    }

    fn send(&self, cx: &mut Context<'_>, mut body: Body) {
        let path = &self.agreement.path;
        let (mut route, mut transaction) = (crate::Route::from(path), self.transaction);
        let mut is_well_known = path.dlid == 0;
        if let Some(search) = &self.search {
            let (place, destination) = search.current();
            (route.source, route.destination) = (search.source(), destination);
            is_well_known = search.is_well_known(place);
            transaction = transaction_for(place, self.handle);
            if let Body::Req(request) = &mut body {
                request.gids[1] = *destination.ip();
                request.lid = if is_well_known { PERMISSIVE_LID } else { cx.udp_port };
            }
        }
        let message =
            Message { transaction, sender: self.handle.0, receiver: self.remote_id, body };
        let awaits_4791 = (is_well_known && self.state != State::Closed).then_some(self.handle);
        cx.outbox.transmit(Transmit { route, pkey: path.pkey, message, awaits_4791 });
    }
}

/// What a look-up is told in place of a REJ's reason.
pub(super) fn lookup_status(reason: u16) -> u8 {
    match reason {
        reason::INVALID_SERVICE_ID => sidr_status::UNSUPPORTED,
        _ => sidr_status::REJECT,
    }
}

pub(super) fn fits(private_data: &[u8], room: usize) -> Result<(), Error> {
    if private_data.len() <= room { Ok(()) } else { Err(Error::TooLong(room)) }
}
