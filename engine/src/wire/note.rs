//! What ranks and their hub say to each other. `docs/formats.md` defines the bytes.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bellpull_base::record::{Format, Reader, Writer};

use crate::Result;

const FORMAT: Format = Format { kind: 9, version: 1, name: "team message" };
/// The most characters of a reason that are passed on.
const MAX_REASON: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// A rank's first message, with the port of its listener. The answer is `Welcome` or `Refused`.
    Hello {
        rank: u32,
        size: u32,
        port: u16,
    },
    /// The answer is `Proceed`, once every rank has said the same.
    Arrive(Step),
    Proceed,
    /// The answer is `Address`.
    Locate {
        rank: u32,
    },
    Address(SocketAddr),
    /// From a rank: why it gives up. From the hub: the first such reason, after which the hub sends
    /// nothing more.
    Failed(String),
    Refused(String),
    /// Admits a rank. `team` is a random number that tells the team from all others.
    Welcome {
        team: u64,
    },
}

/// Something that all ranks do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Join,
    Allocate(u64),
    Leave,
}

impl Note {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::new(FORMAT, 0);
        let brief = |reason: &str| reason.chars().take(MAX_REASON).collect::<String>();
        match self {
            Self::Hello { rank, size, port } => {
                out.put([1]).put(rank.to_le_bytes()).put(size.to_le_bytes()).put(port.to_le_bytes())
            }
            Self::Arrive(Step::Join) => out.put([2]),
            Self::Arrive(Step::Allocate(len)) => out.put([3]).put(len.to_le_bytes()),
            Self::Arrive(Step::Leave) => out.put([4]),
            Self::Proceed => out.put([5]),
            Self::Locate { rank } => out.put([6]).put(rank.to_le_bytes()),
            Self::Address(address) => {
                let ip = match address.ip() {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                    IpAddr::V6(ip) => ip,
                };
                out.put([7]).put(ip.octets()).put(address.port().to_le_bytes())
            }
            Self::Failed(reason) => out.put([8]).put_bytes(brief(reason).as_bytes()),
            Self::Refused(reason) => out.put([9]).put_bytes(brief(reason).as_bytes()),
            Self::Welcome { team } => out.put([10]).put(team.to_le_bytes()),
        };
        out.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let from = &mut Reader::new(FORMAT, bytes)?;
        let number = |from: &mut Reader<'_>| from.take().map(u32::from_le_bytes);
        let port = |from: &mut Reader<'_>| from.take().map(u16::from_le_bytes);
        let reason = |from: &mut Reader<'_>| {
            from.take_bytes().map(|bytes| crate::escaped(&String::from_utf8_lossy(bytes)))
        };
        Ok(match from.take()? {
            [1] => Self::Hello { rank: number(from)?, size: number(from)?, port: port(from)? },
            [2] => Self::Arrive(Step::Join),
            [3] => Self::Arrive(Step::Allocate(u64::from_le_bytes(from.take()?))),
            [4] => Self::Arrive(Step::Leave),
            [5] => Self::Proceed,
            [6] => Self::Locate { rank: number(from)? },
            [7] => {
                let ip = Ipv6Addr::from(from.take::<16>()?).to_canonical();
                Self::Address(SocketAddr::new(ip, port(from)?))
            }
            [8] => Self::Failed(reason(from)?),
            [9] => Self::Refused(reason(from)?),
            [10] => Self::Welcome { team: u64::from_le_bytes(from.take()?) },
            _ => return Err(from.bad("type")),
        })
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Join => f.write_str("join"),
            Self::Allocate(len) => write!(f, "allocate {len} bytes"),
            Self::Leave => f.write_str("leave"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Ranks of different releases must understand each other.
    #[test]
    fn version_1_is_frozen() {
        for (note, body) in [
            (
                Note::Hello { rank: 2, size: 4, port: 0x1234 },
                &b"\x01\x02\0\0\0\x04\0\0\0\x34\x12"[..],
            ),
            (Note::Arrive(Step::Join), b"\x02"),
            (Note::Arrive(Step::Allocate(256)), b"\x03\0\x01\0\0\0\0\0\0"),
            (Note::Arrive(Step::Leave), b"\x04"),
            (Note::Proceed, b"\x05"),
            (Note::Locate { rank: 3 }, b"\x06\x03\0\0\0"),
            (
                Note::Address(([10, 0, 0, 1], 80).into()),
                b"\x07\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\0\0\x01\x50\0",
            ),
            (Note::Failed("no".into()), b"\x08\x02\0\0\0no"),
            (Note::Refused("no".into()), b"\x09\x02\0\0\0no"),
            (Note::Welcome { team: 7 }, b"\x0a\x07\0\0\0\0\0\0\0"),
        ] {
            let bytes = note.to_bytes();
            assert_eq!((&bytes[..4], &bytes[16..bytes.len() - 4]), (&b"BP\x09\x01"[..], body));
            assert_eq!(Note::from_bytes(&bytes).unwrap(), note);
        }
    }

    proptest! {
        #[test]
        fn any_body_is_a_note_or_an_error(kind in 0..12u8, rest: Vec<u8>) {
            let mut out = Writer::new(FORMAT, 0);
            [kind].iter().chain(&rest).for_each(|&byte| _ = out.put([byte]));
            match Note::from_bytes(&out.finish()) {
                Ok(note) => prop_assert_eq!(note.to_bytes()[16], kind),
                Err(error) => prop_assert_eq!(error.kind(), crate::ErrorKind::Malformed),
            }
        }
    }
}
