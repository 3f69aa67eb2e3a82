//! A queue pair: a requester, a responder, and the state that they share.
//!
//! A UD queue pair never gets a path, so both of those stay idle. It has [`Datagrams`] instead.

use std::net::Ipv6Addr;
use std::time::Instant;

use bellpull_hw_specs::roce::pkeys_match;

use crate::context::{Failed, QpContext, QpHost, Stop};
use crate::datagram::{Datagram, Datagrams};
use crate::packet::{Header, Kind};
use crate::requester::Requester;
use crate::responder::Responder;
use crate::{Counters, Event, GsoBatch, Host, Path, QpConfig, QpState, QpStatus, Route, SendWqe};

/// What all the queue pairs of a device use in turn.
#[derive(Debug)]
pub struct Common<H> {
    pub host: H,
    pub counters: Counters,
    pub wqe: SendWqe,
}

impl<H: Host> Common<H> {
    #[inline]
    fn cx<'a>(&'a mut self, qp: H::Qp, path: &'a Path, now: Instant) -> QpContext<'a, H> {
        let Self { host, counters, wqe } = self;
        QpContext { host: QpHost { device: host, qp }, path, counters, wqe, now }
    }
}

#[derive(Debug)]
pub struct Qp<Name> {
    pub name: Name,
    pub config: QpConfig,
    pub state: QpState,
    pub path: Option<Path>,
    pub requester: Requester,
    pub responder: Responder,
    pub datagrams: Option<Box<Datagrams>>,
    heard_from_peer: bool,
    /// Whether the responder adds to the next batch first. The halves alternate while batches fill
    /// up. Otherwise requests lead, so that an ACK, being shorter, can ride behind them.
    replies_lead: bool,
}

impl<Name: Copy> Qp<Name> {
    pub fn new(name: Name, config: QpConfig) -> Self {
        Self {
            name,
            config,
            state: QpState::Idle,
            path: None,
            requester: Requester::new(),
            responder: Responder::default(),
            datagrams: None,
            heard_from_peer: false,
            replies_lead: false,
        }
    }

    pub fn status(&self) -> QpStatus {
        QpStatus {
            state: self.state,
            send_psn: self.datagrams.as_ref().map_or(self.requester.send_psn(), |it| it.next.psn),
            recv_psn: self.responder.recv_psn(),
            heard_from_peer: self.heard_from_peer,
            retransmitted: self.requester.retransmitted,
        }
    }

    #[inline]
    fn answers(&self) -> bool {
        self.state != QpState::Error || self.responder.has_refused()
    }

    /// Whether a packet between these addresses, with this partition key, is from the peer.
    #[inline]
    pub fn admits(&self, source: &Ipv6Addr, destination: &Ipv6Addr, pkey: u16) -> bool {
        self.path.as_ref().is_some_and(|path| {
            (source, destination) == (&path.destination, &path.source)
                && pkeys_match(pkey, path.pkey)
        })
    }

    /// Returns whether there may now be something to send.
    #[inline]
    pub fn handle_packet<H: Host<Qp = Name>>(
        &mut self,
        common: &mut Common<H>,
        now: Instant,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let Some(path) = self.path.as_ref().filter(|_| self.answers()) else { return false };
        let cx = &mut common.cx(self.name, path, now);
        if !std::mem::replace(&mut self.heard_from_peer, true) && self.state == QpState::Receiving {
            cx.host.device.event(self.name, Event::Established);
        }
        let outcome = match header.kind {
            Kind::Request(request) => self.responder.handle_request(cx, header, request, payload),
            Kind::Response(response, _) if self.state == QpState::Sending => {
                self.requester.handle_response(cx, header.psn, response, payload)
            }
            Kind::Response(..) => return false,
        };
        if outcome.is_err() {
            self.fail(common);
        }
        matches!(header.kind, Kind::Response(..)) || self.responder.owes()
    }

    /// Returns whether a receive took it.
    pub fn handle_datagram<H: Host<Qp = Name>>(
        &mut self,
        common: &mut Common<H>,
        datagram: &Datagram<'_>,
    ) -> bool {
        let Some(datagrams) = self.datagrams.as_mut().filter(|_| self.state != QpState::Error)
        else {
            return false;
        };
        let host = &mut QpHost { device: &mut common.host, qp: self.name };
        datagrams.receive(host, datagram).unwrap_or_else(|Failed| {
            self.fail(common);
            true
        })
    }

    pub fn handle_timeout<H: Host<Qp = Name>>(&mut self, common: &mut Common<H>, now: Instant) {
        if let Some(path) = &self.path
            && self.requester.handle_timeout(&mut common.cx(self.name, path, now)).is_err()
        {
            self.fail(common);
        }
    }

    /// Adds packets to `batch`, keeping the cost of the requests in flight within `share`.
    pub fn transmit<H: Host<Qp = Name>>(
        &mut self,
        common: &mut Common<H>,
        now: Instant,
        batch: &mut GsoBatch,
        share: u64,
    ) -> Stop {
        let Some(path) = self.path.as_ref().filter(|_| self.answers()) else {
            return self.transmit_datagrams(common, batch);
        };
        if !batch.accepts_route(&Route::from(path)) {
            return Stop::Full;
        }
        let cx = &mut common.cx(self.name, path, now);
        let mut full = false;
        for replies in [self.replies_lead, !self.replies_lead] {
            let outcome = match replies {
                true => self.responder.transmit(cx, batch),
                false if self.state == QpState::Sending => {
                    self.requester.transmit(cx, batch, share)
                }
                false => Ok(Stop::Idle),
            };
            match outcome {
                Ok(stop) => full |= stop == Stop::Full,
                Err(Failed) => {
                    self.fail(common);
                    // There may be a NAK to send.
                    return Stop::Full;
                }
            }
        }
        self.replies_lead = full && !self.replies_lead;
        if full { Stop::Full } else { Stop::Idle }
    }

    fn transmit_datagrams<H: Host<Qp = Name>>(
        &mut self,
        common: &mut Common<H>,
        batch: &mut GsoBatch,
    ) -> Stop {
        let Some(datagrams) = self.datagrams.as_mut().filter(|_| self.state == QpState::Sending)
        else {
            return Stop::Idle;
        };
        let host = &mut QpHost { device: &mut common.host, qp: self.name };
        datagrams.transmit(host, &mut common.wqe, batch).unwrap_or_else(|Failed| {
            self.fail(common);
            // The flush was a turn's work.
            Stop::Full
        })
    }

    /// Enters the error state, if not there yet, and flushes what has been posted.
    #[cold]
    pub fn fail<H: Host<Qp = Name>>(&mut self, common: &mut Common<H>) {
        let before = std::mem::replace(&mut self.state, QpState::Error);
        let host = &mut QpHost { device: &mut common.host, qp: self.name };
        let (wqe, depth) = (&mut common.wqe, self.config.send_depth);
        match &mut self.datagrams {
            Some(datagrams) => {
                datagrams.next.position = host.flush_sends(datagrams.next, wqe, depth)
            }
            None => self.requester.flush(host, wqe, depth),
        }
        self.responder.flush(host, self.config.recv_depth.unwrap_or(0));
        if before != QpState::Error && self.config.recv_depth.is_none() {
            common.host.event(self.name, Event::LastWqeReached);
        }
    }
}
