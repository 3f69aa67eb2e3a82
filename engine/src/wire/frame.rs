//! What crosses a control connection. `docs/formats.md` defines the bytes.

use bellpull_base::error;
use bellpull_base::record::{self, Format, Reader, Writer};

use crate::{Error, ErrorKind, Result};

const FORMAT: Format = Format { kind: 4, version: 1, name: "control frame" };
/// The longest frame, which is above any message or connection record.
const MAX_LEN: usize = 128 << 10;

/// One unit of the control protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// The client's first frame: the protocol versions that it speaks.
    Hello {
        oldest: u16,
        newest: u16,
        features: u64,
        nonce: [u8; 16],
    },
    /// The version and the features that both sides have.
    Welcome {
        version: u16,
        features: u64,
        nonce: [u8; 16],
        wants_secret: bool,
    },
    /// A connection record and its HMAC: first the client's, then the server's.
    Offer {
        record: Vec<u8>,
        hmac: [u8; 32],
    },
    /// The client's queue pairs are connected.
    Ready,
    /// Why the sender is about to close the connection.
    Refusal {
        kind: ErrorKind,
        reason: String,
    },
    /// Asks for the key that is published under a name.
    Lookup {
        question: u64,
        name: String,
    },
    /// Asks whether a grant stands, and to be told when it ends.
    Check {
        question: u64,
        grant: u64,
    },
    /// The packed key for a lookup, or no bytes for a check.
    Answer {
        question: u64,
        found: Option<Vec<u8>>,
    },
    /// A key that the receiver has checked no longer stands.
    Revoked {
        grant: u64,
    },
    Message(Vec<u8>),
    /// Returns credits: the application has taken this many more messages.
    Taken {
        count: u32,
    },
    /// The sender has flushed, and will close once the receiver has.
    Goodbye,
    /// Asks for a sign of life.
    Ping,
    Pong,
    /// A [step of a failover](super::Reroute).
    Reroute(Vec<u8>),
    /// From a later release, and ignored.
    Unknown,
}

/// The kinds of refusal, by their numbers on the wire. Any other is read as the first.
const REFUSALS: [ErrorKind; 4] = [
    ErrorKind::Unreachable,
    ErrorKind::Unsupported,
    ErrorKind::PermissionDenied,
    ErrorKind::Exhausted,
];

impl Frame {
    pub fn refusal(why: &Error) -> Self {
        Self::Refusal { kind: why.kind(), reason: why.to_string() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::new(FORMAT, 0);
        match self {
            Self::Hello { oldest, newest, features, nonce } => {
                out.put([1]).put(oldest.to_le_bytes()).put(newest.to_le_bytes());
                out.put(features.to_le_bytes()).put(*nonce)
            }
            Self::Welcome { version, features, nonce, wants_secret } => {
                out.put([2]).put(version.to_le_bytes()).put(features.to_le_bytes());
                out.put(*nonce).put([u8::from(*wants_secret)])
            }
            Self::Offer { record, hmac } => out.put([3]).put_bytes(record).put(*hmac),
            Self::Ready => out.put([4]),
            Self::Refusal { kind, reason } => {
                let code = REFUSALS.iter().position(|known| known == kind).unwrap_or(0);
                out.put([5, code as u8]).put_bytes(reason.as_bytes())
            }
            Self::Lookup { question, name } => {
                out.put([6]).put(question.to_le_bytes()).put_bytes(name.as_bytes())
            }
            Self::Check { question, grant } => {
                out.put([7]).put(question.to_le_bytes()).put(grant.to_le_bytes())
            }
            Self::Answer { question, found } => {
                out.put([8]).put(question.to_le_bytes()).put([u8::from(found.is_some())]);
                out.put_bytes(found.as_deref().unwrap_or_default())
            }
            Self::Revoked { grant } => out.put([9]).put(grant.to_le_bytes()),
            Self::Message(bytes) => out.put([10]).put_bytes(bytes),
            Self::Taken { count } => out.put([11]).put(count.to_le_bytes()),
            Self::Goodbye => out.put([12]),
            Self::Ping => out.put([13]),
            Self::Pong => out.put([14]),
            Self::Reroute(step) => out.put([15]).put_bytes(step),
            Self::Unknown => out.put([0]),
        };
        out.finish()
    }

    /// The frame at the start of `bytes` and its length, or `None` if more must come first.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>> {
        let Some(header) = bytes.first_chunk() else { return Ok(None) };
        let Some(len) = record::claimed_len(header).filter(|&len| len <= MAX_LEN) else {
            return Err(error!(Malformed, "the other end does not speak Bellpull's protocol"));
        };
        let Some(whole) = bytes.get(..len) else { return Ok(None) };
        Ok(Some((Self::read(&mut Reader::new(FORMAT, whole)?)?, len)))
    }

    fn read(from: &mut Reader<'_>) -> Result<Self> {
        let short = |from: &mut Reader<'_>| from.take().map(u16::from_le_bytes);
        let long = |from: &mut Reader<'_>| from.take().map(u64::from_le_bytes);
        let byte = |from: &mut Reader<'_>| from.take().map(u8::from_le_bytes);
        let text = |from: &mut Reader<'_>| {
            from.take_bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
        };
        Ok(match byte(from)? {
            1 => Self::Hello {
                oldest: short(from)?,
                newest: short(from)?,
                features: long(from)?,
                nonce: from.take()?,
            },
            2 => Self::Welcome {
                version: short(from)?,
                features: long(from)?,
                nonce: from.take()?,
                wants_secret: byte(from)? != 0,
            },
            3 => Self::Offer { record: from.take_bytes()?.to_vec(), hmac: from.take()? },
            4 => Self::Ready,
            5 => Self::Refusal {
                kind: *REFUSALS.get(usize::from(byte(from)?)).unwrap_or(&REFUSALS[0]),
                reason: text(from)?,
            },
            6 => Self::Lookup { question: long(from)?, name: text(from)? },
            7 => Self::Check { question: long(from)?, grant: long(from)? },
            8 => {
                let (question, found) = (long(from)?, byte(from)? != 0);
                Self::Answer { question, found: found.then_some(from.take_bytes()?.to_vec()) }
            }
            9 => Self::Revoked { grant: long(from)? },
            10 => Self::Message(from.take_bytes()?.to_vec()),
            11 => Self::Taken { count: u32::from_le_bytes(from.take()?) },
            12 => Self::Goodbye,
            13 => Self::Ping,
            14 => Self::Pong,
            15 => Self::Reroute(from.take_bytes()?.to_vec()),
            _ => Self::Unknown,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frames() -> impl Strategy<Value = Frame> {
        prop_oneof![
            any::<(u16, u16, u64, [u8; 16])>().prop_map(|(oldest, newest, features, nonce)| {
                Frame::Hello { oldest, newest, features, nonce }
            }),
            any::<(u16, u64, [u8; 16], bool)>().prop_map(
                |(version, features, nonce, wants_secret)| {
                    Frame::Welcome { version, features, nonce, wants_secret }
                }
            ),
            any::<(Vec<u8>, [u8; 32])>().prop_map(|(record, hmac)| Frame::Offer { record, hmac }),
            (prop::sample::select(&REFUSALS[..]), any::<String>())
                .prop_map(|(kind, reason)| Frame::Refusal { kind, reason }),
            any::<(u64, String)>().prop_map(|(question, name)| Frame::Lookup { question, name }),
            any::<(u64, u64)>().prop_map(|(question, grant)| Frame::Check { question, grant }),
            any::<(u64, Option<Vec<u8>>)>()
                .prop_map(|(question, found)| Frame::Answer { question, found }),
            any::<u64>().prop_map(|grant| Frame::Revoked { grant }),
            any::<Vec<u8>>().prop_map(Frame::Message),
            any::<Vec<u8>>().prop_map(Frame::Reroute),
            any::<u32>().prop_map(|count| Frame::Taken { count }),
            prop::sample::select(vec![Frame::Ready, Frame::Goodbye, Frame::Unknown]),
            prop::sample::select(vec![Frame::Ping, Frame::Pong]),
        ]
    }

    proptest! {
        #[test]
        fn comes_back_whole_or_waits(frame in frames(), cut: prop::sample::Index, next: Vec<u8>) {
            let bytes = frame.encode();
            prop_assert_eq!(Frame::decode(&bytes[..cut.index(bytes.len())]).unwrap(), None);
            let stream = [&bytes[..], &next].concat();
            prop_assert_eq!(Frame::decode(&stream).unwrap(), Some((frame, bytes.len())));
        }
    }

    /// Releases must go on understanding each other.
    #[test]
    fn version_1_is_frozen() {
        let (nonce, word) = (*b"sixteen of nonce", || b"ab".to_vec());
        let (question, grant, features) = (1, 2, 3);
        let refusal = |kind| Frame::Refusal { kind, reason: "no".into() };
        let bodies: [(Frame, &[u8]); 19] = [
            (
                Frame::Hello { oldest: 1, newest: 2, features, nonce },
                b"\x01\x01\0\x02\0\x03\0\0\0\0\0\0\0sixteen of nonce",
            ),
            (
                Frame::Welcome { version: 1, features, nonce, wants_secret: true },
                b"\x02\x01\0\x03\0\0\0\0\0\0\0sixteen of nonce\x01",
            ),
            (
                Frame::Offer { record: word(), hmac: *b"thirty-two bytes make up a proof" },
                b"\x03\x02\0\0\0abthirty-two bytes make up a proof",
            ),
            (Frame::Ready, b"\x04"),
            (refusal(ErrorKind::Unreachable), b"\x05\0\x02\0\0\0no"),
            (refusal(ErrorKind::Unsupported), b"\x05\x01\x02\0\0\0no"),
            (refusal(ErrorKind::PermissionDenied), b"\x05\x02\x02\0\0\0no"),
            (refusal(ErrorKind::Exhausted), b"\x05\x03\x02\0\0\0no"),
            (Frame::Lookup { question, name: "ab".into() }, b"\x06\x01\0\0\0\0\0\0\0\x02\0\0\0ab"),
            (Frame::Check { question, grant }, b"\x07\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0"),
            (
                Frame::Answer { question, found: Some(word()) },
                b"\x08\x01\0\0\0\0\0\0\0\x01\x02\0\0\0ab",
            ),
            (Frame::Answer { question, found: None }, b"\x08\x01\0\0\0\0\0\0\0\0\0\0\0\0"),
            (Frame::Revoked { grant }, b"\x09\x02\0\0\0\0\0\0\0"),
            (Frame::Message(word()), b"\x0a\x02\0\0\0ab"),
            (Frame::Taken { count: 5 }, b"\x0b\x05\0\0\0"),
            (Frame::Goodbye, b"\x0c"),
            (Frame::Ping, b"\x0d"),
            (Frame::Pong, b"\x0e"),
            (Frame::Reroute(word()), b"\x0f\x02\0\0\0ab"),
        ];
        for (frame, body) in bodies {
            let bytes = frame.encode();
            assert_eq!(&bytes[16..bytes.len() - 4], body, "{frame:?}");
        }
        assert_eq!(
            Frame::Ready.encode(),
            b"BP\x04\x01\x15\0\0\0\0\0\0\0\0\0\0\0\x04\x2f\x99\xfa\x31"
        );
    }

    #[test]
    fn refuses_other_protocols_and_long_frames_from_the_header_alone() {
        assert!(Frame::decode(b"GET / HTTP/1.1\r\nHost: x\r\n").is_err());
        assert!(Frame::decode(&Frame::Message(vec![0; MAX_LEN]).encode()[..16]).is_err());
    }
}
