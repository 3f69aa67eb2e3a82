//! There is room on the link: send the answers that are owed, in the order of their PSNs.

use super::execute::dma_target;
use super::{Answer, Content, Inbound, Refusal, Responder};
use crate::context::{Failed, QpContext, Stop};
use crate::packet::{Kind, Nak, Response, Syndrome};
use crate::{Access, Denied, GsoBatch, Host};

impl Responder {
    /// Whether anything may be owed.
    #[inline]
    pub fn owes(&self) -> bool {
        self.ack_due || self.nak_due.is_some() || self.answering < self.answers.len()
    }

    pub fn transmit<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        batch: &mut GsoBatch,
    ) -> Result<Stop, Failed> {
        while let Some(answer) = self.answers.get_mut(self.answering) {
            match answer.transmit(cx, batch) {
                Ok(Stop::Idle) => self.answering += 1,
                Ok(Stop::Full) => return Ok(Stop::Full),
                // The key was revoked after the read had been accepted.
                Err(Denied) if !answer.replay && self.refused.is_none() => {
                    let number = answer.unsent.start;
                    self.answers.truncate(self.answering + 1);
                    self.answers[self.answering].abandon();
                    self.refuse(&mut cx.host, number, Refusal::Access)?;
                }
                // A stray duplicate must not fail a healthy connection. If the requester does
                // still need the data, this NAK fails it there.
                Err(Denied) => {
                    let nak = Response::Acknowledge(Syndrome::Nak(Nak::RemoteAccess));
                    if !emit(cx, batch, answer.unsent.start, nak, answer.msn) {
                        return Ok(Stop::Full);
                    }
                    answer.abandon();
                }
            }
        }

        // A NAK acknowledges the packets before it, but within a message rxe takes only an ACK for
        // progress. Without one it ignores a second NAK, and spends a retry on each later loss.
        let is_gap = self.nak_due == Some(Syndrome::Nak(Nak::Sequence));
        if is_gap
            && self.inbound != Inbound::Nothing
            && self.last_gap.is_some_and(|gap| gap < self.expected)
        {
            if !emit(cx, batch, self.ackable, Response::Acknowledge(Syndrome::Ack), self.msn) {
                return Ok(Stop::Full);
            }
            self.last_gap = None;
        }

        let (number, syndrome) = match self.nak_due {
            Some(nak) => (self.refused.map_or(self.expected, |(number, _)| number), nak),
            None if self.ack_due => (self.ackable, Syndrome::Ack),
            None => return Ok(Stop::Idle),
        };
        if !emit(cx, batch, number, Response::Acknowledge(syndrome), self.msn) {
            return Ok(Stop::Full);
        }
        (self.ack_due, self.nak_due, self.last_gap) = (false, None, is_gap.then_some(number));
        Ok(Stop::Idle)
    }
}

impl Answer {
    fn transmit<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        batch: &mut GsoBatch,
    ) -> Result<Stop, Denied> {
        while !self.unsent.is_empty() {
            let number = self.unsent.start;
            let emitted = match self.content {
                Content::Atomic(word) => emit(cx, batch, number, Response::Atomic(word), self.msn),
                Content::Read(extent, first) => {
                    let mtu = cx.path.mtu.bytes();
                    let offset = (number - first) as u32 * mtu;
                    let payload = (extent.len - offset).min(mtu) as usize;
                    let response =
                        Response::Read { first: offset == 0, last: number + 1 == self.unsent.end };
                    let header = cx.header(number, Kind::Response(response, self.msn));
                    let len = header.packet_len(payload);
                    let Some(packet) = batch.reserve(len) else { return Ok(Stop::Full) };
                    let data = header.emit(packet, payload);
                    if payload > 0 {
                        let dma = dma_target(extent.remote, offset, Access::RemoteRead);
                        cx.host.device.read(cx.host.qp, dma, data)?;
                    }
                    batch.commit(len);
                    true
                }
            };
            if !emitted {
                return Ok(Stop::Full);
            }
            self.unsent.start += 1;
        }
        self.replay = true;
        Ok(Stop::Idle)
    }

    fn abandon(&mut self) {
        self.unsent.start = self.unsent.end;
    }
}

/// Adds a response that has no payload, if the batch has room.
fn emit<H: Host>(
    cx: &QpContext<'_, H>,
    batch: &mut GsoBatch,
    number: u64,
    response: Response,
    msn: u32,
) -> bool {
    let header = cx.header(number, Kind::Response(response, msn));
    let len = header.packet_len(0);
    let Some(packet) = batch.reserve(len) else { return false };
    header.emit(packet, 0);
    batch.commit(len);
    true
}
