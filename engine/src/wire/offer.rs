//! A connection record: one end's half of a connection. `docs/formats.md` defines the bytes.

use bellpull_base::record::{Format, Reader, Writer};

use super::{MAX_DEVICES, Protocols};
use crate::verbs::{Endpoint, Remote};
use crate::{MessageOptions, PeerOptions, Result};

const FORMAT: Format = Format { kind: 3, version: 1, name: "connection record" };
/// The most queue pairs between two workers.
pub(crate) const MAX_LANES: usize = 16;

const PLACES_BEFORE_ACK: u8 = 1 << 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub incarnation: u64,
    /// The value that the other end stores in one of this end's accumulate locks to hold it.
    pub token: u32,
    /// One for each queue pair. There is at least one, and the first is on the first device.
    pub lanes: Vec<LaneOffer>,
    pub protocols: Protocols,
    /// What this end's application says to the other's.
    pub greeting: Vec<u8>,
    /// Present if this end's worker takes messages.
    pub messages: Option<MessageOffer>,
}

/// What a sender must know of the worker that receives its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MessageOffer {
    /// The size of its receives. Longer messages go by rendezvous.
    pub short: u32,
    pub longest: u32,
    /// How many messages may be sent at first.
    pub credits: u32,
    /// The grant under which a process on its host can map a ring for messages, or 0.
    pub ring: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LaneOffer {
    /// The index of the queue pair's device, and so of the rkey to use from each key.
    pub device: u8,
    /// The device places writes in order, each before its ACK, so an ACK needs no flush read.
    pub places_before_ack: bool,
    /// The word that the other end reads to flush, and to which it writes its wake credits.
    pub mailbox: Remote,
    pub endpoint: Endpoint,
}

impl LaneOffer {
    pub(super) fn write(&self, out: &mut Writer) {
        out.put([self.device, if self.places_before_ack { PLACES_BEFORE_ACK } else { 0 }]);
        out.put(self.mailbox.address.to_le_bytes()).put(self.mailbox.key.to_le_bytes());
        out.put_bytes(&self.endpoint.to_bytes());
    }

    pub(super) fn read(from: &mut Reader<'_>) -> Result<Self> {
        let [device, flags] = from.take()?;
        if usize::from(device) >= MAX_DEVICES {
            return Err(from.bad("device index"));
        }
        let address = u64::from_le_bytes(from.take()?);
        let mailbox = Remote { address, key: u32::from_le_bytes(from.take()?) };
        let endpoint = Endpoint::from_bytes(from.take_bytes()?)?;
        Ok(Self { device, places_before_ack: flags & PLACES_BEFORE_ACK != 0, mailbox, endpoint })
    }
}

impl Offer {
    /// A record of this release, with no greeting and no messages.
    pub fn new(incarnation: u64, token: u32, lanes: Vec<LaneOffer>) -> Self {
        let protocols = Protocols::OURS;
        Self { incarnation, token, lanes, protocols, greeting: Vec::new(), messages: None }
    }

    /// Its bytes, with the greeting in `options`.
    pub fn greet(&self, options: &PeerOptions) -> Vec<u8> {
        Self { greeting: options.greeting.clone(), ..self.clone() }.to_bytes()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::new(FORMAT, self.incarnation);
        out.put(self.token.to_le_bytes()).put([self.lanes.len() as u8]);
        self.lanes.iter().for_each(|lane| lane.write(&mut out));
        let has_more = !self.greeting.is_empty() || self.messages.is_some();
        if self.protocols != Protocols::UNSTATED || has_more {
            let Protocols { oldest, newest, features } = self.protocols;
            out.put(oldest.to_le_bytes()).put(newest.to_le_bytes()).put(features.to_le_bytes());
        }
        if has_more {
            let none = MessageOffer { short: 0, longest: 0, credits: 0, ring: 0 };
            let MessageOffer { short, longest, credits, ring } = self.messages.unwrap_or(none);
            out.put_bytes(&self.greeting).put(short.to_le_bytes()).put(longest.to_le_bytes());
            out.put(credits.to_le_bytes()).put(ring.to_le_bytes());
        }
        out.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(FORMAT, bytes)?;
        let token = u32::from_le_bytes(from.take()?);
        let [count] = from.take()?;
        if !(1..=MAX_LANES).contains(&count.into()) {
            return Err(from.bad("count of queue pairs"));
        }
        if token == 0 || from.incarnation == 0 {
            return Err(from.bad("identity"));
        }
        let lanes = (0..count).map(|_| LaneOffer::read(&mut from)).collect::<Result<Vec<_>>>()?;
        if lanes[0].device != 0 {
            return Err(from.bad("device index"));
        }
        let protocols = match from.is_empty() {
            true => Protocols::UNSTATED,
            false => Protocols {
                oldest: u16::from_le_bytes(from.take()?),
                newest: u16::from_le_bytes(from.take()?),
                features: u64::from_le_bytes(from.take()?),
            },
        };
        let mut offer = Self { protocols, ..Self::new(from.incarnation, token, lanes) };
        if !from.is_empty() {
            offer.greeting = from.take_bytes()?.to_vec();
            if offer.greeting.len() > PeerOptions::MAX_GREETING {
                return Err(from.bad("length of the greeting"));
            }
            let [short, longest, credits] =
                [from.take()?, from.take()?, from.take()?].map(u32::from_le_bytes);
            let ring = u64::from_le_bytes(from.take()?);
            if short != 0 && !MessageOptions::SHORT.contains(&short) {
                return Err(from.bad("size of a short message"));
            }
            offer.messages = (short != 0).then_some(MessageOffer { short, longest, credits, ring });
        }
        Ok(offer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::Mtu;

    /// Users keep these bytes, so they must open in every release.
    #[test]
    fn version_1_is_frozen() {
        let gid = std::net::IpAddr::from([10, 0, 0, 1]).into();
        let lane = LaneOffer {
            device: 0,
            places_before_ack: true,
            mailbox: Remote { address: 0x1000, key: 0x22 },
            endpoint: Endpoint::new(0x11, 0xABCDEF, gid, Mtu::MAX),
        };
        let offer = Offer { protocols: Protocols::UNSTATED, ..Offer::new(9, 7, vec![lane]) };
        let stored = b"BP\x03\x01\x67\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\x01\0\x01\0\x10\0\0\0\0\0\
            \0\x22\0\0\0\x3c\0\0\0\x42\x50\x01\x01\x3c\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
            \0\0\0\x11\0\0\0\xef\xcd\xab\0\0\0\x02\x01\0\x01\0\0\0\0\0\0\0\0\0\0\xff\
            \xff\x0a\0\0\x01\0\x05\xae\x1b\xa7\x28\xee\x51\x73\x34";
        assert_eq!(offer.to_bytes(), stored);
        assert_eq!(Offer::from_bytes(stored).unwrap(), offer);

        let offer = Offer { protocols: Protocols { oldest: 1, newest: 2, features: 3 }, ..offer };
        let (bytes, body) = (offer.to_bytes(), &stored[8..stored.len() - 4]);
        let appended = b"\x01\0\x02\0\x03\0\0\0\0\0\0\0";
        assert_eq!(bytes[8..bytes.len() - 4], [body, appended].concat());
        assert_eq!(Offer::from_bytes(&bytes).unwrap(), offer);

        let messages = Some(MessageOffer { short: 256, longest: 2, credits: 4, ring: 3 });
        let offer = Offer { greeting: b"hi".to_vec(), messages, ..offer };
        let (bytes, more) =
            (offer.to_bytes(), b"\x02\0\0\0hi\0\x01\0\0\x02\0\0\0\x04\0\0\0\x03\0\0\0\0\0\0\0");
        assert_eq!(bytes[8..bytes.len() - 4], [body, appended, more].concat());
        assert_eq!(Offer::from_bytes(&bytes).unwrap(), offer);

        let opens = |len| {
            Offer::from_bytes(&Offer { greeting: vec![0; len], ..offer.clone() }.to_bytes()).is_ok()
        };
        assert_eq!([4096, 4097].map(opens), [true, false]);
    }
}
