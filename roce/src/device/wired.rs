//! A transport on a wire of Ethernet frames.

use std::time::Instant;

use bellpull_base::clock;

use crate::{GsoBatch, Host, Transport, Wire};

/// The bytes that all requesters together may have in flight.
const FLIGHT: usize = 1 << 20;
/// How many batches leave in one step, so that the caller is soon released.
const BATCHES_PER_STEP: usize = 16;
/// Few, since each may flush both rings of a queue pair.
const NOTICES_PER_STEP: usize = 16;

/// A NIC whose owner has a network stack of its own, as a virtual machine does. So it has no UDP
/// socket, connection manager or thread: the owner resolves addresses, serves QP1 and calls
/// [`step`](Self::step).
#[derive(Debug)]
pub struct WiredNic<H: Host> {
    /// Its queue pairs.
    pub transport: Transport<H>,
    /// Its port.
    pub wire: Wire,
    batch: GsoBatch,
}

impl<H: Host> WiredNic<H> {
    /// A NIC with no queue pairs.
    pub fn new(host: H, wire: Wire) -> Self {
        Self { transport: Transport::new(host, FLIGHT), wire, batch: GsoBatch::new() }
    }

    /// Starts again with a new host. The old one hears nothing of its queue pairs' end.
    pub fn reset(&mut self, host: H) {
        self.transport = Transport::new(host, FLIGHT);
    }

    /// Does a bounded amount of whatever there is to do. The next step is due after any control
    /// operation, at the time returned, or when the wire's [interest](Wire::interest) is met.
    pub fn step(&mut self) -> Option<Instant> {
        let now = clock::now();
        self.take_notices();
        let Self { transport, wire, batch } = self;
        let slid = wire.lid.unwrap_or(0);
        wire.receive(|route, packet| {
            transport.arriving = route.mac_header;
            transport.handle_packet(now, route.source.ip(), route.destination.ip(), slid, packet);
        });
        // Timers come second: if this process was the slow one, the answers were on the wire.
        transport.handle_timeout(now);
        wire.flush(now);
        for _ in 0..BATCHES_PER_STEP {
            if wire.is_congested() || !transport.poll_transmit(now, batch) {
                break;
            }
            wire.send(batch);
            wire.flush(now);
        }

        let host = transport.host_mut().end_step(now);
        let busy =
            self.take_notices() || self.transport.may_transmit() && !self.wire.is_congested();
        let deadlines =
            [busy.then_some(now), host, self.transport.poll_timeout(), self.wire.deadline(now)];
        deadlines.into_iter().flatten().min()
    }

    /// Returns whether there were any.
    fn take_notices(&mut self) -> bool {
        let take =
            || self.transport.host_mut().poll_notice().map(|it| self.transport.handle_notice(it));
        std::iter::from_fn(take).take(NOTICES_PER_STEP).count() > 0
    }
}
