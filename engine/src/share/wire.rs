//! What crosses the connection between an importer and an owner. `docs/formats.md` defines the
//! bytes.

use bellpull_base::ErrorExt;
use bellpull_base::record::{Format, Reader, Writer};

use crate::{Error, ErrorKind, Result};

const REQUEST: Format = Format { kind: 5, version: 1, name: "request to map memory" };
const REPLY: Format = Format { kind: 6, version: 1, name: "reply to a request to map memory" };
const LEASE_END: Format = Format { kind: 10, version: 1, name: "end of a lease" };
/// Whatever a packet has beyond this is discarded.
pub(super) const MAX_PACKET: usize = 1024;

/// The importer's number for a lease, which it never uses twice on one connection.
pub(crate) type LeaseId = u64;
/// The lease of a connection that has only one, as in the first release. It is not sent.
pub(super) const ONLY_LEASE: LeaseId = 0;

/// A reply's flag: the refusal is for a limit.
const EXHAUSTED: u8 = 1 << 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// From the importer: asks to map the memory of a grant.
    Request { grant: u64, lease: LeaseId },
    /// From the owner: answers a request.
    Reply(Reply),
    /// From the owner it recalls the lease, and from the importer it releases it.
    End { lease: LeaseId },
}

/// A reply's descriptors are the memory's and then, if the key has one, its lock's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reply {
    /// The lease that was asked for. A refusal of the whole connection has [`ONLY_LEASE`].
    pub lease: LeaseId,
    /// Where the key's range starts in the memory's file.
    pub offset: usize,
    /// The value that the importer stores in the accumulate lock to hold it.
    pub token: u32,
    /// Why the memory may not be mapped, or empty.
    pub refusal: String,
    /// The refusal is for a limit that the owner has met.
    pub exhausted: bool,
}

impl Reply {
    pub fn refusal(lease: LeaseId, why: &Error) -> Self {
        let exhausted = why.kind() == ErrorKind::Exhausted;
        Self { lease, offset: 0, token: 0, refusal: why.to_string(), exhausted }
    }

    /// The error that a refusal gives the importer.
    pub fn error(&self) -> Error {
        let kind = if self.exhausted { ErrorKind::Exhausted } else { ErrorKind::PermissionDenied };
        Error::new(kind, format!("its owner refused: {}", self.refusal))
    }
}

impl Message {
    pub fn pack(&self, owner: u64) -> Vec<u8> {
        let mut out;
        match self {
            Self::Request { grant, lease } => {
                out = Writer::new(REQUEST, owner);
                out.put(grant.to_le_bytes());
                if *lease != ONLY_LEASE {
                    out.put(lease.to_le_bytes());
                }
            }
            Self::Reply(Reply { lease, offset, token, refusal, exhausted }) => {
                out = Writer::new(REPLY, owner);
                out.put(offset.to_le_bytes()).put(token.to_le_bytes());
                out.put_bytes(refusal.as_bytes());
                if *lease != ONLY_LEASE || *exhausted {
                    out.put(lease.to_le_bytes()).put([if *exhausted { EXHAUSTED } else { 0 }]);
                }
            }
            Self::End { lease } => {
                out = Writer::new(LEASE_END, owner);
                out.put(lease.to_le_bytes());
            }
        }
        out.finish()
    }

    /// The fields that the first release does not send are read as 0.
    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        match bytes.get(2) {
            Some(&kind) if kind == REPLY.kind => {
                let mut from = Reader::new(REPLY, bytes)?;
                let offset = usize::from_le_bytes(from.take()?);
                let token = u32::from_le_bytes(from.take()?);
                let refusal = crate::escaped(&String::from_utf8_lossy(from.take_bytes()?));
                let [lease @ .., flags]: [u8; 9] = from.take().unwrap_or_default();
                let (lease, exhausted) = (u64::from_le_bytes(lease), flags & EXHAUSTED != 0);
                Ok(Self::Reply(Reply { lease, offset, token, refusal, exhausted }))
            }
            Some(&kind) if kind == LEASE_END.kind => {
                Ok(Self::End { lease: u64::from_le_bytes(Reader::new(LEASE_END, bytes)?.take()?) })
            }
            _ => {
                let mut from = Reader::new(REQUEST, bytes)?;
                let grant = u64::from_le_bytes(from.take()?);
                let lease = from.take().map_or(ONLY_LEASE, u64::from_le_bytes);
                Ok(Self::Request { grant, lease })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Releases must go on understanding each other.
    #[test]
    fn version_1_is_frozen() {
        let address = crate::share::socket::address(0xAB).unwrap();
        assert_eq!(address.as_abstract().unwrap(), b"bellpull-00000000000000ab");
        let check = |message: Message, stored: &[u8]| {
            assert_eq!(message.pack(9), stored);
            assert_eq!(Message::unpack(stored).unwrap(), message);
        };

        let stored = b"BP\x05\x01\x1c\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\
            \xb1\x86\x83h";
        check(Message::Request { grant: 7, lease: ONLY_LEASE }, stored);
        let stored = b"BP\x05\x01\x24\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\
            \x05\0\0\0\0\0\0\0\x9e\x18\x71\xcd";
        check(Message::Request { grant: 7, lease: 5 }, stored);

        let refusal = "no".into();
        let reply = Reply { lease: ONLY_LEASE, offset: 4096, token: 3, refusal, exhausted: false };
        let stored = b"BP\x06\x01\x26\0\0\0\x09\0\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\
            \x03\0\0\0\x02\0\0\0no\x56\x56s\x9c";
        check(Message::Reply(reply.clone()), stored);
        let stored = b"BP\x06\x01\x2f\0\0\0\x09\0\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\
            \x03\0\0\0\x02\0\0\0\x6e\x6f\x05\0\0\0\0\0\0\0\x01\x66\xe3\xee\xa9";
        check(Message::Reply(Reply { lease: 5, exhausted: true, ..reply }), stored);

        let stored = b"BP\x0a\x01\x1c\0\0\0\x09\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\
            \x8c\x99\x3c\xf6";
        check(Message::End { lease: 5 }, stored);
    }

    fn message() -> impl Strategy<Value = Message> {
        let lease = || prop_oneof![Just(ONLY_LEASE), any::<u64>()];
        let reply = (lease(), any::<(usize, u32, bool, bool)>()).prop_map(|(lease, fields)| {
            let (offset, token, refused, exhausted) = fields;
            Reply { lease, offset, token, refusal: "no".repeat(refused.into()), exhausted }
        });
        prop_oneof![
            (any::<u64>(), lease()).prop_map(|(grant, lease)| Message::Request { grant, lease }),
            reply.prop_map(Message::Reply),
            lease().prop_map(|lease| Message::End { lease }),
        ]
    }

    proptest! {
        #[test]
        fn a_message_opens_whole_or_not_at_all(message in message(), cut: prop::sample::Index) {
            let bytes = message.pack(9);
            prop_assert_eq!(Message::unpack(&bytes).unwrap(), message);
            prop_assert!(Message::unpack(&bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}
