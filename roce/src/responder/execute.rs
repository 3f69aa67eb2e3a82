//! The expected request has arrived.

use bellpull_hw_specs::roce::MAX_MESSAGE;

use super::{Answer, Content, Inbound, Refusal, Responder};
use crate::context::{QpContext, QpHost, total_len};
use crate::packet::{End, Extent, Header, Request};
use crate::{Access, Atomic, DmaTarget, Host, Mtu, Received, RecvCompletion, Remote, Status};

impl Responder {
    #[inline]
    pub(super) fn execute<H: Host>(
        &mut self,
        cx: &mut QpContext<'_, H>,
        header: &Header,
        request: Request,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let (host, mtu) = (&mut cx.host, cx.path.mtu);
        let alone = self.inbound == Inbound::Nothing && payload.is_empty();
        if header.ordered {
            host.device.keep_order(host.qp);
        }
        match request {
            Request::Send { first, end } => {
                check_length(first, end, payload, mtu)?;
                self.send(host, first, end, None, header.solicited, payload)?;
            }
            Request::SendInvalidate { first, key } if host.device.can_invalidate() => {
                check_length(first, End::Last(None), payload, mtu)?;
                self.send(host, first, End::Last(None), Some(key), header.solicited, payload)?;
            }
            Request::Write { first, end } => {
                check_length(first.is_some(), end, payload, mtu)?;
                self.write(host, first, end, header.solicited, payload)?;
            }
            Request::Read(extent) if alone => return self.read(host, extent, mtu),
            Request::Atomic(remote, atomic) if alone => return self.atomic(host, remote, atomic),
            _ => return Err(Refusal::Invalid),
        }
        self.ackable = self.expected;
        self.expected += 1;
        self.ack_due |= header.ack_request;
        Ok(())
    }

    fn send<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        first: bool,
        end: End,
        invalidated: Option<u32>,
        solicited: bool,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let offset = match (self.inbound, first) {
            (Inbound::Nothing, true) => self.need_recv(host).map(|()| 0)?,
            (Inbound::Send { received }, false) => received,
            _ => return Err(Refusal::Invalid),
        };
        let len = offset + payload.len() as u32;
        if u64::from(len) > total_len(&self.recv.sges).min(MAX_MESSAGE.into()) {
            return Err(Refusal::Receive(Status::LocalLength));
        }
        host.scatter_received(&self.recv.sges, offset, payload)
            .map_err(|_| Refusal::Receive(Status::LocalProtection))?;
        if let Some(key) = invalidated {
            host.device.invalidate(host.qp, key).map_err(|_| Refusal::Invalid)?;
        }
        match end {
            End::More => self.inbound = Inbound::Send { received: len },
            End::Last(immediate) => {
                self.finish(
                    host,
                    Received { write: false, len, immediate, invalidated, solicited, origin: None },
                );
            }
        }
        Ok(())
    }

    #[inline]
    fn write<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        first: Option<Extent>,
        end: End,
        solicited: bool,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let (target, offset) = match (self.inbound, first) {
            (Inbound::Nothing, Some(target)) => (target, 0),
            (Inbound::Write { target, received }, None) => (target, received),
            _ => return Err(Refusal::Invalid),
        };
        let len = offset + payload.len() as u32;
        let as_announced = if end == End::More { len < target.len } else { len == target.len };
        if !as_announced || target.len > MAX_MESSAGE || !self.settings.rights.write {
            return Err(Refusal::Invalid);
        }
        // No byte lands and no receive is taken unless the whole range is granted. For a plain
        // write in one packet, the copy's own check says so.
        if first.is_some() && end != End::Last(None) {
            check(host, target, Access::RemoteWrite)?;
        }
        if let End::Last(Some(_)) = end {
            self.need_recv(host)?;
        }
        if !payload.is_empty() {
            let dma = dma_target(target.remote, offset, Access::RemoteWrite);
            host.device.write(host.qp, dma, payload).map_err(|_| Refusal::Access)?;
        }
        match end {
            End::More => self.inbound = Inbound::Write { target, received: len },
            End::Last(immediate) => {
                self.finish(
                    host,
                    Received {
                        write: true,
                        len,
                        immediate,
                        invalidated: None,
                        solicited,
                        origin: None,
                    },
                );
            }
        }
        Ok(())
    }

    fn need_recv<H: Host>(&mut self, host: &mut QpHost<'_, H>) -> Result<(), Refusal> {
        match self.take_recv(host) {
            false => Err(Refusal::NoReceive),
            true if self.recv.malformed => Err(Refusal::Receive(Status::LocalQpOperation)),
            true => Ok(()),
        }
    }

    /// Ends a send or write, and completes its receive if it took one.
    #[inline]
    fn finish<H: Host>(&mut self, host: &mut QpHost<'_, H>, received: Received) {
        self.inbound = Inbound::Nothing;
        self.msn = self.msn.wrapping_add(1);
        if std::mem::take(&mut self.holds_recv) {
            let completion = RecvCompletion { tag: self.recv.tag, outcome: Ok(received) };
            host.device.complete_recv(host.qp, completion);
        }
    }

    fn read<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        extent: Extent,
        mtu: Mtu,
    ) -> Result<(), Refusal> {
        if extent.len > MAX_MESSAGE || !self.settings.rights.read || !self.can_answer() {
            return Err(Refusal::Invalid);
        }
        check(host, extent, Access::RemoteRead)?;
        self.answer(mtu.packets(extent.len), Content::Read(extent, self.expected));
        Ok(())
    }

    fn atomic<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        remote: Remote,
        atomic: Atomic,
    ) -> Result<(), Refusal> {
        if !remote.address.is_multiple_of(8) || !self.settings.rights.atomic || !self.can_answer() {
            return Err(Refusal::Invalid);
        }
        let original =
            host.device.atomic(host.qp, dma_target(remote, 0, Access::RemoteAtomic), atomic);
        self.answer(1, Content::Atomic(original.map_err(|_| Refusal::Access)?));
        Ok(())
    }

    /// A requester that keeps to the depth has had the oldest answer before it needs its place.
    fn can_answer(&self) -> bool {
        self.answers.len() < self.settings.read_depth.into()
            || self.answers.front().is_some_and(|oldest| oldest.replay)
    }

    fn answer(&mut self, packets: u32, content: Content) {
        if self.answers.len() >= self.settings.read_depth.into() {
            self.answers.pop_front();
            self.answering = self.answering.saturating_sub(1);
        }
        let span = self.expected..self.expected + u64::from(packets);
        self.expected = span.end;
        self.msn = self.msn.wrapping_add(1);
        let (unsent, msn) = (span.clone(), self.msn);
        self.answers.push_back(Answer { span, unsent, replay: false, msn, content });
        // The answer will acknowledge all that came before.
        self.ack_due = false;
    }
}

/// Every packet but a message's last is full, and only a lone one may be empty.
#[inline]
fn check_length(first: bool, end: End, payload: &[u8], mtu: Mtu) -> Result<(), Refusal> {
    let full = mtu.bytes() as usize;
    let least = if end == End::More { full } else { usize::from(!first) };
    if (least..=full).contains(&payload.len()) { Ok(()) } else { Err(Refusal::Invalid) }
}

/// An empty range needs no valid key or address (C9-88).
fn check<H: Host>(host: &mut QpHost<'_, H>, extent: Extent, access: Access) -> Result<(), Refusal> {
    if extent.len == 0 {
        return Ok(());
    }
    let dma = dma_target(extent.remote, 0, access);
    host.device.check(host.qp, dma, extent.len).map_err(|_| Refusal::Access)
}

#[inline]
pub(super) fn dma_target(remote: Remote, offset: u32, access: Access) -> DmaTarget {
    DmaTarget { address: remote.address.wrapping_add(offset.into()), key: remote.key, access }
}
