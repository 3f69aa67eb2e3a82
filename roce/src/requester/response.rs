//! A response has arrived.

use super::{Class, Requester};
use crate::context::{Failed, QpContext};
use crate::packet::{Nak, Response, Syndrome};
use crate::{Host, Psn, RnrTimer, Status, sequence};

/// The `rnr_retry` that never runs out.
const FOREVER: u8 = 7;

impl Requester {
    pub fn handle_response<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        psn: Psn,
        response: Response,
        payload: &[u8],
    ) -> Result<(), Failed> {
        let number = sequence::nearest(psn, self.acked);
        if !(self.acked..self.frontier).contains(&number) {
            return Ok(());
        }

        // Any response acknowledges the requests before it, but cannot stand in for the data of a
        // read or atomic. If it passes one, that data was lost.
        let vouched = number + u64::from(response == Response::Acknowledge(Syndrome::Ack));
        let unanswered = self.awaited.front().map_or(u64::MAX, |piece| piece.start.max(self.acked));
        self.advance(cx, vouched.min(unanswered))?;
        if self.acked < vouched {
            self.go_back(cx, number);
            return Ok(());
        }

        let outcome = match response {
            Response::Acknowledge(Syndrome::Ack) => return Ok(()),
            Response::Acknowledge(Syndrome::ReceiverNotReady(timer)) => {
                return self.wait_for_receive(cx, timer);
            }
            Response::Acknowledge(Syndrome::Nak(nak)) => Err(match nak {
                Nak::Sequence => {
                    self.go_back(cx, number);
                    return Ok(());
                }
                Nak::InvalidRequest => Status::RemoteInvalidRequest,
                Nak::RemoteAccess => Status::RemoteAccess,
                Nak::RemoteOperation => Status::RemoteOperation,
            }),
            // The PSN alone places the data. Responders differ in how they label a resumed read.
            Response::Read { .. } => self.store(cx, Class::Read, payload),
            Response::Atomic(original) => self.store(cx, Class::Atomic, &original.to_ne_bytes()),
        };
        match outcome {
            Ok(()) => self.advance(cx, number + 1),
            Err(status) => Err(self.fail(&mut cx.host, status)),
        }
    }

    /// Scatters the data that answers packet `acked`.
    fn store<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        class: Class,
        data: &[u8],
    ) -> Result<(), Status> {
        let message = self.messages.front().ok_or(Status::BadResponse)?;
        let bytes = message.bytes(self.acked..self.acked + 1, cx.path.mtu);
        if message.class != class || bytes.len() != data.len() {
            return Err(Status::BadResponse);
        }
        message.refetch(cx)?;
        cx.host.scatter(&cx.wqe.sges, bytes.start, data).map_err(|_| Status::LocalProtection)?;
        if self.awaited.front().is_some_and(|piece| piece.end == self.acked + 1) {
            self.awaited.pop_front();
        }
        Ok(())
    }

    /// Takes every packet before `number` as done.
    #[inline]
    fn advance<H: Host>(&mut self, cx: &mut QpContext<'_, H>, number: u64) -> Result<(), Failed> {
        if number <= self.acked {
            return Ok(());
        }
        let before = self.cost_before(0, self.acked);
        self.acked = number;
        self.retire(&mut cx.host)?;
        if self.next < number {
            // More has arrived than was resent, so the originals were only slow.
            self.seek(number);
        } else if self.clock.gave_up_on_flight() && self.next < self.frontier {
            self.window.on_outage();
        }
        self.window.on_acked(self.cost_before(0, number) - before);
        self.clock.on_progress(number, cx.now);
        self.gap.close();
        Ok(())
    }

    /// The response numbered `witness` shows that packet `acked`, or its answer, was lost.
    fn go_back<H: Host>(&mut self, cx: &mut QpContext<'_, H>, witness: u64) {
        if self.gap.is_news(witness) && !self.clock.is_paused() {
            cx.counters.rewinds += 1;
            self.window.on_loss(self.acked..self.next, self.flight(), self.frontier);
            self.seek(self.acked);
            self.clock.on_resend(cx.now);
        }
    }

    fn wait_for_receive<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        timer: RnrTimer,
    ) -> Result<(), Failed> {
        if self.clock.is_paused() {
            return Ok(());
        }
        cx.counters.rnr_naks += 1;
        let allowed = self.settings.rnr_retries;
        if self.clock.pause(cx.now + timer.delay()) > allowed && allowed < FOREVER {
            return Err(self.fail(&mut cx.host, Status::RnrRetryExceeded));
        }
        self.window.cautious = true;
        self.seek(self.acked);
        Ok(())
    }
}
