//! Packets as values: everything between the UDP header and the ICRC.

use bellpull_hw_specs::roce::{
    Aeth, AtomicAckEth, AtomicEth, Bth, Deth, ICRC_LEN, Ieth, ImmDt, Reth, opcode as op,
};
pub use bellpull_hw_specs::roce::{Nak, Syndrome};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Atomic, Psn, Remote};

/// The transport headers of a reliable connection's packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The partition key.
    pub pkey: u16,
    /// The queue pair that it is for.
    pub dest_qp: u32,
    /// Its sequence number.
    pub psn: Psn,
    /// Whether it asks for an ACK.
    pub ack_request: bool,
    /// Whether it asks for a solicited event.
    pub solicited: bool,
    /// Whether it starts a request with [strong ordering](crate::SendWqe::ordered).
    pub ordered: bool,
    /// The opcode, with the extended headers that it implies.
    pub kind: Kind,
}

/// Which way a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// To the responder.
    Request(Request),
    /// To the requester, with the message sequence number. Inner read responses have 0.
    Response(Response, u32),
}

/// A request packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Part of a send.
    Send {
        /// Whether it starts the message.
        first: bool,
        /// Whether it ends the message.
        end: End,
    },
    /// The last packet of a send that invalidates one of the responder's keys.
    SendInvalidate {
        /// Whether it also starts the message.
        first: bool,
        /// The rkey.
        key: u32,
    },
    /// Part of a write.
    Write {
        /// The whole message's target, if this packet starts it.
        first: Option<Extent>,
        /// Whether it ends the message.
        end: End,
    },
    /// A read.
    Read(Extent),
    /// An atomic.
    Atomic(Remote, Atomic),
    /// A reliable-connection opcode that we do not implement.
    Unsupported(u8),
}

/// Whether a packet is the last of its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// More follow.
    More,
    /// It is the last, and may carry immediate data.
    Last(Option<u32>),
}

/// A range of the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it starts.
    pub remote: Remote,
    /// Its length in bytes.
    pub len: u32,
}

/// A response packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    /// An ACK or a NAK.
    Acknowledge(Syndrome),
    /// Part of a read's data.
    Read {
        /// Whether it starts the response.
        first: bool,
        /// Whether it ends the response.
        last: bool,
    },
    /// What an atomic's word held.
    Atomic(u64),
}

impl Header {
    /// Splits a packet into its headers and its payload. The ICRC must be there, and is not
    /// checked. Returns `None` for what no reliable connection could have sent.
    #[inline]
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (bth, mut rest) = Reader::open(packet)?;
        let header = Self {
            pkey: bth.pkey.get(),
            dest_qp: bth.dest_qp(),
            psn: bth.psn(),
            ack_request: bth.ack_request(),
            solicited: bth.solicited(),
            ordered: bth.ordered(),
            kind: match bth.opcode {
                op::READ_RESPONSE_FIRST..=op::ATOMIC_ACKNOWLEDGE => rest.response(bth.opcode)?,
                opcode => Kind::Request(rest.request(opcode)?),
            },
        };
        Some((header, rest.payload(&bth)?))
    }

    /// The length of the whole packet, with `payload` bytes, their padding and the ICRC.
    #[inline]
    pub fn packet_len(&self, payload: usize) -> usize {
        let immediate = |end| if let End::Last(Some(_)) = end { size_of::<ImmDt>() } else { 0 };
        let extended = match self.kind {
            Kind::Request(request) => match request {
                Request::Send { end, .. } | Request::Write { first: None, end } => immediate(end),
                Request::Write { first: Some(_), end } => size_of::<Reth>() + immediate(end),
                Request::SendInvalidate { .. } => size_of::<Ieth>(),
                Request::Read(_) => size_of::<Reth>(),
                Request::Atomic(..) => size_of::<AtomicEth>(),
                Request::Unsupported(_) => 0,
            },
            Kind::Response(response, _) => match response {
                Response::Read { first: false, last: false } => 0,
                Response::Read { .. } | Response::Acknowledge(_) => size_of::<Aeth>(),
                Response::Atomic(_) => size_of::<Aeth>() + size_of::<AtomicAckEth>(),
            },
        };
        size_of::<Bth>() + extended + payload.next_multiple_of(4) + ICRC_LEN
    }

    /// Writes the headers and the padding, and returns the room for the payload. The ICRC is left
    /// to [`icrc`](crate::icrc).
    ///
    /// # Panics
    ///
    /// If `packet` is shorter than [`packet_len`](Self::packet_len).
    #[inline]
    pub fn emit<'a>(&self, packet: &'a mut [u8], payload: usize) -> &'a mut [u8] {
        let (base, rest) = packet.split_at_mut(size_of::<Bth>());
        let mut rest = Writer(rest);
        let opcode = match self.kind {
            Kind::Request(request) => rest.request(request),
            Kind::Response(response, msn) => rest.response(response, msn),
        };
        let pad = payload.wrapping_neg() % 4;
        let bth = Bth::new(opcode, self.pkey, self.dest_qp, self.psn, pad)
            .with_solicited(self.solicited)
            .with_ordered(self.ordered)
            .with_ack_request(self.ack_request);
        base.copy_from_slice(bth.as_bytes());
        rest.payload(payload)
    }
}

/// The transport headers of an unreliable datagram, which is always one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramHeader {
    /// The partition key.
    pub pkey: u16,
    /// The queue pair that it is for.
    pub dest_qp: u32,
    /// Its sequence number, which the receiver ignores.
    pub psn: Psn,
    /// Whether it asks for a solicited event.
    pub solicited: bool,
    /// The Q_Key, which must be that of `dest_qp`.
    pub qkey: u32,
    /// The queue pair that sent it.
    pub source_qp: u32,
    /// The value for the receive completion.
    pub immediate: Option<u32>,
}

impl DatagramHeader {
    /// Like [`Header::parse`]. Returns `None` for anything but a well-formed datagram.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (bth, mut rest) = Reader::open(packet)?;
        let deth: Deth = rest.take()?;
        let header = Self {
            pkey: bth.pkey.get(),
            dest_qp: bth.dest_qp(),
            psn: bth.psn(),
            solicited: bth.solicited(),
            qkey: deth.qkey.get(),
            source_qp: deth.source_qp(),
            immediate: match bth.opcode {
                op::UD_SEND_ONLY => None,
                op::UD_SEND_ONLY_IMMEDIATE => Some(rest.take::<ImmDt>()?.value.get()),
                _ => return None,
            },
        };
        Some((header, rest.payload(&bth)?))
    }

    /// The length of the whole packet, with `payload` bytes, their padding and the ICRC.
    pub fn packet_len(&self, payload: usize) -> usize {
        let immediate = self.immediate.map_or(0, |_| size_of::<ImmDt>());
        size_of::<Bth>() + size_of::<Deth>() + immediate + payload.next_multiple_of(4) + ICRC_LEN
    }

    /// Like [`Header::emit`].
    ///
    /// # Panics
    ///
    /// If `packet` is shorter than [`packet_len`](Self::packet_len).
    pub fn emit<'a>(&self, packet: &'a mut [u8], payload: usize) -> &'a mut [u8] {
        let opcode = self.immediate.map_or(op::UD_SEND_ONLY, |_| op::UD_SEND_ONLY_IMMEDIATE);
        let bth = Bth::new(opcode, self.pkey, self.dest_qp, self.psn, payload.wrapping_neg() % 4);
        let mut rest = Writer(packet);
        rest.put(bth.with_solicited(self.solicited));
        rest.put(Deth::new(self.qkey, self.source_qp));
        if let Some(value) = self.immediate {
            rest.put(ImmDt { value: value.into() });
        }
        rest.payload(payload)
    }
}

/// What is left of a packet after the headers that were taken, short of its ICRC.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    fn open(packet: &'a [u8]) -> Option<(Bth, Self)> {
        let mut rest = Self(packet.split_last_chunk::<ICRC_LEN>()?.0);
        let bth: Bth = rest.take()?;
        (bth.version() == 0 && packet.len().is_multiple_of(4)).then_some((bth, rest))
    }

    #[inline]
    fn payload(self, bth: &Bth) -> Option<&'a [u8]> {
        Some(&self.0[..self.0.len().checked_sub(bth.pad())?])
    }

    #[inline]
    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    #[inline]
    fn extent(&mut self) -> Option<Extent> {
        let Reth { va, rkey, len } = self.take()?;
        Some(Extent { remote: Remote { address: va.get(), key: rkey.get() }, len: len.get() })
    }

    /// Sends and writes have six opcodes each, in the same order. This takes a send's.
    #[inline]
    fn end(&mut self, opcode: u8) -> Option<End> {
        Some(match opcode {
            op::SEND_FIRST | op::SEND_MIDDLE => End::More,
            op::SEND_LAST | op::SEND_ONLY => End::Last(None),
            _ => End::Last(Some(self.take::<ImmDt>()?.value.get())),
        })
    }

    #[inline]
    fn request(&mut self, opcode: u8) -> Option<Request> {
        let starts = |send| matches!(send, op::SEND_FIRST | op::SEND_ONLY..);
        Some(match opcode {
            op::SEND_FIRST..=op::SEND_ONLY_IMMEDIATE => {
                Request::Send { first: starts(opcode), end: self.end(opcode)? }
            }
            op::WRITE_FIRST..=op::WRITE_ONLY_IMMEDIATE => {
                let send = opcode - op::WRITE_FIRST;
                let first = if starts(send) { Some(self.extent()?) } else { None };
                Request::Write { first, end: self.end(send)? }
            }
            op::READ_REQUEST => Request::Read(self.extent()?),
            op::COMPARE_SWAP | op::FETCH_ADD => {
                let AtomicEth { va, rkey, swap_add, compare } = self.take()?;
                let atomic = match opcode {
                    op::FETCH_ADD => Atomic::FetchAdd(swap_add.get()),
                    _ => Atomic::CompareSwap { compare: compare.get(), swap: swap_add.get() },
                };
                Request::Atomic(Remote { address: va.get(), key: rkey.get() }, atomic)
            }
            op::SEND_LAST_INVALIDATE | op::SEND_ONLY_INVALIDATE => Request::SendInvalidate {
                first: opcode == op::SEND_ONLY_INVALIDATE,
                key: self.take::<Ieth>()?.rkey.get(),
            },
            _ if op::is_reliable_connection(opcode) => Request::Unsupported(opcode),
            _ => return None,
        })
    }

    #[inline]
    fn response(&mut self, opcode: u8) -> Option<Kind> {
        if opcode == op::READ_RESPONSE_MIDDLE {
            return Some(Kind::Response(Response::Read { first: false, last: false }, 0));
        }
        let aeth: Aeth = self.take()?;
        let response = match (opcode, aeth.syndrome()?) {
            (op::ACKNOWLEDGE, syndrome) => Response::Acknowledge(syndrome),
            (op::ATOMIC_ACKNOWLEDGE, Syndrome::Ack) => {
                Response::Atomic(self.take::<AtomicAckEth>()?.original.get())
            }
            (_, Syndrome::Ack) => Response::Read {
                first: opcode != op::READ_RESPONSE_LAST,
                last: opcode != op::READ_RESPONSE_FIRST,
            },
            _ => return None,
        };
        Some(Kind::Response(response, aeth.msn()))
    }
}

/// Writes extended headers. Its methods return the opcode that announces them.
struct Writer<'a>(&'a mut [u8]);

impl<'a> Writer<'a> {
    /// Writes the padding behind a payload of `len` bytes, and returns the payload's room.
    #[inline]
    fn payload(self, len: usize) -> &'a mut [u8] {
        // The ICRC's room makes four bytes always fit, and a fixed length needs no call.
        self.0[len..len + 4].fill(0);
        &mut self.0[..len]
    }

    #[inline]
    fn put<T: IntoBytes + Immutable>(&mut self, value: T) {
        let (room, rest) = std::mem::take(&mut self.0).split_at_mut(size_of::<T>());
        room.copy_from_slice(value.as_bytes());
        self.0 = rest;
    }

    #[inline]
    fn extent(&mut self, Extent { remote, len }: Extent) {
        self.put(Reth { va: remote.address.into(), rkey: remote.key.into(), len: len.into() });
    }

    #[inline]
    fn send(&mut self, first: bool, end: End) -> u8 {
        match end {
            End::More if first => op::SEND_FIRST,
            End::More => op::SEND_MIDDLE,
            End::Last(None) if first => op::SEND_ONLY,
            End::Last(None) => op::SEND_LAST,
            End::Last(Some(value)) => {
                self.put(ImmDt { value: value.into() });
                if first { op::SEND_ONLY_IMMEDIATE } else { op::SEND_LAST_IMMEDIATE }
            }
        }
    }

    #[inline]
    fn request(&mut self, request: Request) -> u8 {
        match request {
            Request::Send { first, end } => self.send(first, end),
            Request::SendInvalidate { first, key } => {
                self.put(Ieth { rkey: key.into() });
                if first { op::SEND_ONLY_INVALIDATE } else { op::SEND_LAST_INVALIDATE }
            }
            Request::Write { first, end } => {
                if let Some(extent) = first {
                    self.extent(extent);
                }
                op::WRITE_FIRST + self.send(first.is_some(), end)
            }
            Request::Read(extent) => {
                self.extent(extent);
                op::READ_REQUEST
            }
            Request::Atomic(remote, atomic) => {
                let (opcode, swap_add, compare) = match atomic {
                    Atomic::FetchAdd(addend) => (op::FETCH_ADD, addend, 0),
                    Atomic::CompareSwap { compare, swap } => (op::COMPARE_SWAP, swap, compare),
                };
                self.put(AtomicEth {
                    va: remote.address.into(),
                    rkey: remote.key.into(),
                    swap_add: swap_add.into(),
                    compare: compare.into(),
                });
                opcode
            }
            Request::Unsupported(opcode) => opcode,
        }
    }

    #[inline]
    fn response(&mut self, response: Response, msn: u32) -> u8 {
        let (opcode, syndrome) = match response {
            Response::Acknowledge(syndrome) => (op::ACKNOWLEDGE, syndrome),
            Response::Atomic(_) => (op::ATOMIC_ACKNOWLEDGE, Syndrome::Ack),
            Response::Read { first: false, last: false } => return op::READ_RESPONSE_MIDDLE,
            Response::Read { first: true, last: false } => (op::READ_RESPONSE_FIRST, Syndrome::Ack),
            Response::Read { first: false, last: true } => (op::READ_RESPONSE_LAST, Syndrome::Ack),
            Response::Read { first: true, last: true } => (op::READ_RESPONSE_ONLY, Syndrome::Ack),
        };
        self.put(Aeth::new(syndrome, msn));
        if let Response::Atomic(original) = response {
            self.put(AtomicAckEth { original: original.into() });
        }
        opcode
    }
}
