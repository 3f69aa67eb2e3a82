//! The unreliable datagram service: one packet for each WQE, and one receive for each packet.
//!
//! Nothing is acknowledged, so a send completes as soon as its packet is made. A datagram that has
//! the wrong key, or finds no receive, is dropped without a word to either side.

use std::net::Ipv6Addr;

use bellpull_hw_specs::roce::{CONTROLLED_QKEY, Grh, pkeys_match};

use crate::context::{Failed, QpHost, Stop, message_len, total_len};
use crate::packet::DatagramHeader;
use crate::{
    DatagramSettings, GsoBatch, Host, MAX_SGE, MacHeader, Operation, Origin, Psn, Received,
    RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start, Status,
};

/// A datagram that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    pub source: Ipv6Addr,
    pub destination: Ipv6Addr,
    pub slid: u16,
    pub mac_header: MacHeader,
    pub header: DatagramHeader,
    pub payload: &'a [u8],
}

/// What a UD queue pair has in place of a requester and a responder.
#[derive(Debug)]
pub struct Datagrams {
    pub settings: DatagramSettings,
    /// The queue pair's own number, which its packets carry.
    number: u32,
    /// The next WQE, and the PSN of its packet.
    pub next: Start,
    recv: RecvWqe,
}

impl Datagrams {
    /// Makes every allocation that the queue pair needs.
    pub fn new(number: u32, settings: DatagramSettings) -> Self {
        let recv = RecvWqe { sges: Vec::with_capacity(MAX_SGE), ..RecvWqe::default() };
        Self { settings, number, next: Start { position: 0, psn: Psn::new(0) }, recv }
    }

    /// Adds packets to `batch`, for as long as the WQEs keep to its route.
    pub fn transmit<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        wqe: &mut SendWqe,
        batch: &mut GsoBatch,
    ) -> Result<Stop, Failed> {
        // Bounded like a batch, since WQEs that send nothing would never fill one.
        for _ in 0..GsoBatch::MAX_PACKETS {
            wqe.destination = None;
            if !host.fetch(self.next, wqe) {
                return Ok(Stop::Idle);
            }
            let (len, status) = match self.emit(host, wqe, batch) {
                Ok(Some(len)) => (len, Status::Success),
                Ok(None) => break,
                Err(status) => (0, status),
            };
            let SendWqe { next, tag, signaled, .. } = *wqe;
            let position = std::mem::replace(&mut self.next.position, next);
            let completion = SendCompletion { position, next, tag, signaled, len, status };
            host.device.complete_send(host.qp, completion);
            if status != Status::Success {
                return Err(Failed);
            }
            // One of these can be as much work as a batch.
            if matches!(wqe.operation, Operation::Local) {
                break;
            }
        }
        Ok(Stop::Full)
    }

    /// Makes a WQE's packet and returns the payload's length, or `None` if it needs another batch.
    fn emit<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        wqe: &SendWqe,
        batch: &mut GsoBatch,
    ) -> Result<Option<u32>, Status> {
        let (immediate, to) = match (wqe.operation, &wqe.destination) {
            (Operation::Send(immediate), Some(to)) => (immediate, to),
            (Operation::Nop, _) => return Ok(Some(0)),
            (Operation::Local, _) => return host.device.execute(host.qp, wqe).map(|()| Some(0)),
            (Operation::Invalid(status), _) => return Err(status),
            _ => return Err(Status::LocalQpOperation),
        };
        let len = message_len(wqe);
        if len > self.settings.mtu.bytes().into() {
            return Err(Status::LocalLength);
        }
        let header = DatagramHeader {
            pkey: self.settings.pkey,
            dest_qp: to.qp,
            psn: self.next.psn,
            solicited: wqe.solicited,
            qkey: if to.qkey & CONTROLLED_QKEY == 0 { to.qkey } else { self.settings.qkey },
            source_qp: self.number,
            immediate,
        };
        let packet_len = header.packet_len(len as usize);
        if !batch.accepts_route(&to.route) {
            return Ok(None);
        }
        let Some(packet) = batch.reserve(packet_len) else { return Ok(None) };
        host.gather(wqe, 0, header.emit(packet, len as usize))
            .map_err(|_| Status::LocalProtection)?;
        batch.commit(packet_len);
        self.next.psn = Psn::new(self.next.psn.get() + 1);
        Ok(Some(len as u32))
    }

    /// Gives a datagram to the next receive. Returns false if it was dropped.
    pub fn receive<H: Host>(
        &mut self,
        host: &mut QpHost<'_, H>,
        datagram: &Datagram<'_>,
    ) -> Result<bool, Failed> {
        let (DatagramSettings { qkey, pkey, mtu }, header) = (self.settings, &datagram.header);
        let is_welcome = header.qkey == qkey
            && pkeys_match(header.pkey, pkey)
            && datagram.payload.len() <= mtu.bytes() as usize;
        self.recv.sges.clear();
        (self.recv.tag, self.recv.malformed) = (0, false);
        if !is_welcome || !host.device.take_recv(host.qp, &mut self.recv) {
            return Ok(false);
        }
        let outcome = self.place(host, datagram);
        host.device.complete_recv(host.qp, RecvCompletion { tag: self.recv.tag, outcome });
        outcome.map(|_| true).map_err(|_| Failed)
    }

    /// Writes the route header and the payload into the receive in hand.
    fn place<H: Host>(
        &self,
        host: &mut QpHost<'_, H>,
        &Datagram { source, destination, slid, mac_header, header, payload }: &Datagram<'_>,
    ) -> Result<Received, Status> {
        let (sges, len) = (&self.recv.sges, (Grh::LEN + payload.len()) as u32);
        if self.recv.malformed {
            return Err(Status::LocalQpOperation);
        }
        if u64::from(len) > total_len(sges) {
            return Err(Status::LocalLength);
        }
        let packet_len = header.packet_len(payload.len()) as u16;
        let ip_header = Grh::roce(source, destination, packet_len);
        let grh = host.device.route_header(slid, packet_len, ip_header);
        grh.map_or(Ok(()), |grh| host.scatter_received(sges, 0, &grh.0))
            .and_then(|()| host.scatter_received(sges, Grh::LEN as u32, payload))
            .map_err(|_| Status::LocalProtection)?;
        let DatagramHeader { source_qp: qp, immediate, solicited, pkey, .. } = header;
        let is_ipv4 = source.to_ipv4_mapped().is_some();
        let origin = Some(Origin { qp, slid, has_grh: grh.is_some(), is_ipv4, pkey, mac_header });
        Ok(Received { write: false, len, immediate, invalidated: None, solicited, origin })
    }
}
