//! What two workers say to move their link to other NICs. `docs/formats.md` defines the bytes.

use bellpull_base::record::{Format, Reader, Writer};

use super::{LaneOffer, MAX_LANES};
use crate::Result;

const FORMAT: Format = Format { kind: 11, version: 1, name: "step of a failover" };

/// One step towards the queue pairs of an *epoch*. Those that a link starts with are epoch 0's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reroute {
    pub epoch: u32,
    pub step: RerouteStep,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RerouteStep {
    /// The sender has nothing in flight in this epoch, and asks for the next, with every NIC.
    Quiet,
    /// The sender has destroyed its queue pairs of all earlier epochs, and has made these.
    Offer(Reoffer),
    /// It has connected them.
    Ready,
    /// It has had no answer to its `Quiet`, and posts again.
    Resumed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reoffer {
    /// As in a connection record.
    pub token: u32,
    /// How many messages the sender has received, and how many it may be sent in all.
    pub received: u64,
    pub limit: u64,
    /// Each has the number that its forerunner had in the sender's connection record.
    pub lanes: Vec<(u8, LaneOffer)>,
}

impl Reroute {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::new(FORMAT, 0);
        out.put(self.epoch.to_le_bytes());
        match &self.step {
            RerouteStep::Quiet => _ = out.put([1]),
            RerouteStep::Offer(Reoffer { token, received, limit, lanes }) => {
                out.put([2]).put(token.to_le_bytes()).put(received.to_le_bytes());
                out.put(limit.to_le_bytes()).put([lanes.len() as u8]);
                lanes.iter().for_each(|(number, lane)| lane.write(out.put([*number])));
            }
            RerouteStep::Ready => _ = out.put([3]),
            RerouteStep::Resumed => _ = out.put([4]),
        }
        out.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(FORMAT, bytes)?;
        let epoch = u32::from_le_bytes(from.take()?);
        let step = match from.take()? {
            [1] => RerouteStep::Quiet,
            [2] => {
                let token = u32::from_le_bytes(from.take()?);
                let [received, limit] = [from.take()?, from.take()?].map(u64::from_le_bytes);
                let [count] = from.take()?;
                if usize::from(count) > MAX_LANES || token == 0 {
                    return Err(from.bad("count of queue pairs, or token"));
                }
                let lane = |_| Ok((u8::from_le_bytes(from.take()?), LaneOffer::read(&mut from)?));
                let lanes = (0..count).map(lane).collect::<Result<_>>()?;
                RerouteStep::Offer(Reoffer { token, received, limit, lanes })
            }
            [3] => RerouteStep::Ready,
            [4] => RerouteStep::Resumed,
            _ => return Err(from.bad("type")),
        };
        Ok(Self { epoch, step })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::verbs::{Endpoint, Mtu, Remote};

    fn offer() -> Reroute {
        let endpoint =
            Endpoint::new(0x11, 1, std::net::IpAddr::from([10, 0, 0, 1]).into(), Mtu::MAX);
        let mailbox = Remote { address: 0x1000, key: 0x22 };
        let lanes = vec![(5, LaneOffer { device: 1, places_before_ack: true, mailbox, endpoint })];
        Reroute {
            epoch: 9,
            step: RerouteStep::Offer(Reoffer { token: 7, received: 2, limit: 3, lanes }),
        }
    }

    /// Releases must go on understanding each other.
    #[test]
    fn version_1_is_frozen() {
        let steps: [(_, &[u8]); 4] = [
            (Reroute { epoch: 9, step: RerouteStep::Quiet }, b"\x09\0\0\0\x01"),
            (
                offer(),
                b"\x09\0\0\0\x02\x07\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x01\x05\x01\x01\0\x10\0\0\0\0\0\0\x22\0\0\0",
            ),
            (Reroute { epoch: 9, step: RerouteStep::Ready }, b"\x09\0\0\0\x03"),
            (Reroute { epoch: 9, step: RerouteStep::Resumed }, b"\x09\0\0\0\x04"),
        ];
        for (step, start) in steps {
            let bytes = step.to_bytes();
            assert!(bytes.starts_with(b"BP\x0b\x01") && bytes[16..].starts_with(start), "{step:?}");
            assert_eq!(Reroute::from_bytes(&bytes).unwrap(), step);
        }
    }

    proptest! {
        #[test]
        fn any_sealed_body_is_read_or_refused(cut: prop::sample::Index, changes: [(prop::sample::Index, u8); 2]) {
            let bytes = offer().to_bytes();
            let mut body = bytes[16..bytes.len() - 4].to_vec();
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut body) = *byte);
            body.truncate(cut.index(2 * body.len()));
            let mut out = Writer::new(FORMAT, 0);
            body.iter().for_each(|&byte| _ = out.put([byte]));
            if let Ok(read) = Reroute::from_bytes(&out.finish()) {
                prop_assert_eq!(Reroute::from_bytes(&read.to_bytes()).unwrap(), read);
            }
        }
    }
}
