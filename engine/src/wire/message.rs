//! What goes with a message on the data path. `docs/formats.md` defines the bytes.

use bellpull_base::error;

use super::Key;
use crate::Result;

/// The bits of a sender's limit that a header carries.
const LIMIT_BITS: u32 = 24;

/// What a send is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Its bytes are a message.
    Short = 1,
    /// Its bytes are an [`Announcement`] of a long message.
    Long = 2,
    /// It only carries the limit.
    Credit = 3,
    /// The long message has been read.
    Fetched = 4,
    /// The long message could not be read, and does not count.
    Declined = 5,
    /// The ring has a message, and was not being polled.
    Bell = 6,
    /// The ring will never be used.
    NoRing = 7,
}

/// The immediate of each send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header(pub u32);

impl Header {
    /// `limit` is how many messages the other end may send in all.
    #[inline(always)]
    pub fn new(kind: Kind, limit: u64) -> Self {
        Self((limit as u32) << (32 - LIMIT_BITS) | kind as u32)
    }

    /// `None` if it is from a later release.
    #[inline(always)]
    pub fn kind(self) -> Option<Kind> {
        use Kind::*;
        [Short, Long, Credit, Fetched, Declined, Bell, NoRing]
            .into_iter()
            .find(|&kind| self.is(kind))
    }

    #[inline(always)]
    pub fn is(self, kind: Kind) -> bool {
        self.0 as u8 == kind as u8
    }

    /// The whole limit, given the one that was `known`. It never falls.
    #[inline(always)]
    pub fn limit(self, known: u64) -> u64 {
        let shift = 32 - LIMIT_BITS;
        let rise = self.0.wrapping_sub((known as u32) << shift).cast_signed() >> shift;
        if rise > 0 { known + rise as u64 } else { known }
    }
}

/// Says where a long message can be read: in the first `len` bytes of a key's range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Announcement {
    pub len: usize,
    pub key: Key,
}

impl Announcement {
    pub fn encode(len: usize, packed_key: &[u8]) -> Vec<u8> {
        [&(len as u32).to_le_bytes(), packed_key].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let malformed = || error!(Malformed, "its long message does not fit its key");
        let (len, key) = bytes.split_first_chunk().ok_or_else(malformed)?;
        let (len, key) = (u32::from_le_bytes(*len) as usize, Key::from_bytes(key)?);
        if (1..=key.len).contains(&len) { Ok(Self { len, key }) } else { Err(malformed()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::verbs::{Access, Remote};

    proptest! {
        #[test]
        fn a_limit_survives_wrapping_and_a_stale_one_changes_nothing(
            known in prop_oneof![100..200u64, (1u64 << 24) - 50..(1 << 24) + 50, 1u64 << 40..1 << 41],
            change in -100..100i64,
        ) {
            let limit = known.wrapping_add_signed(change);
            let header = Header::new(Kind::NoRing, limit);
            prop_assert_eq!((header.kind(), header.limit(known)), (Some(Kind::NoRing), limit.max(known)));
        }
    }

    /// Releases must go on understanding each other.
    #[test]
    fn version_1_is_frozen() {
        use Kind::*;
        let headers = [Short, Long, Credit, Fetched, Declined, Bell, NoRing]
            .map(|kind| Header::new(kind, 0x1ABCDEF).0);
        assert_eq!(headers, std::array::from_fn(|index| 0xABCDEF01 + index as u32));
        assert_eq!([Header(0).kind(), Header(8).kind()], [None; 2]);
        assert_eq!(Announcement::encode(0x102, b"key"), b"\x02\x01\0\0key");
    }

    #[test]
    fn an_announcement_stays_within_its_key() {
        let key = Key::plain(9, 7, 100, Access::READ, Remote::default());
        let decode = |len| Announcement::decode(&Announcement::encode(len, &key.to_bytes())).ok();
        assert_eq!(decode(100), Some(Announcement { len: 100, key: key.clone() }));
        assert_eq!([decode(0), decode(101)], [None, None]);
        assert!(Announcement::decode(b"abc").is_err());
    }
}
