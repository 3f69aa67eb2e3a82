//! The envelope around all bytes that leave the process. `docs/formats.md` defines it.

use crate::{Result, error};

const MAGIC: [u8; 2] = *b"BP";
/// Bytes before the body: magic, kind, version, length and incarnation.
pub const HEADER: usize = 16;
const CHECKSUM: usize = 4;
/// The longest record of any kind.
pub const MAX_LEN: usize = 1 << 20;

/// One kind of record, and the newest version of it that this build reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The kind byte.
    pub kind: u8,
    /// The version byte. Appending fields does not change it.
    pub version: u8,
    /// What errors call it.
    pub name: &'static str,
}

/// Builds a record. Integers are little-endian.
#[derive(Debug)]
pub struct Writer(Vec<u8>);

impl Writer {
    /// Starts a record that belongs to `incarnation`.
    pub fn new(format: Format, incarnation: u64) -> Self {
        let mut writer = Self(Vec::with_capacity(128));
        writer.put(MAGIC).put([format.kind, format.version]).put([0; 4]);
        writer.put(incarnation.to_le_bytes());
        writer
    }

    /// Appends a field of fixed size.
    pub fn put<const N: usize>(&mut self, field: [u8; N]) -> &mut Self {
        self.0.extend_from_slice(&field);
        self
    }

    /// Appends a 32-bit length and that many bytes.
    pub fn put_bytes(&mut self, field: &[u8]) -> &mut Self {
        self.put((field.len() as u32).to_le_bytes());
        self.0.extend_from_slice(field);
        self
    }

    /// Seals the record with its length and checksum.
    pub fn finish(mut self) -> Vec<u8> {
        let len = (self.0.len() + CHECKSUM) as u32;
        self.0[4..8].copy_from_slice(&len.to_le_bytes());
        let checksum = crc32fast::hash(&self.0);
        self.put(checksum.to_le_bytes());
        self.0
    }
}

/// The length that a header claims for its whole record, if it is a plausible header.
pub fn claimed_len(header: &[u8; HEADER]) -> Option<usize> {
    let len = u32::from_le_bytes([header[4], header[5], header[6], header[7]]) as usize;
    (header[..2] == MAGIC && (HEADER + CHECKSUM..=MAX_LEN).contains(&len)).then_some(len)
}

/// Takes a record apart. Fields that it is not asked for are ignored: a later release added them.
#[derive(Debug)]
pub struct Reader<'a> {
    name: &'static str,
    rest: &'a [u8],
    /// Whose record this is.
    pub incarnation: u64,
}

impl<'a> Reader<'a> {
    /// Checks the envelope.
    pub fn new(format: Format, bytes: &'a [u8]) -> Result<Self> {
        let (name, len) = (format.name, bytes.len());
        let Some(header) = bytes.first_chunk() else {
            return Err(error!(Malformed, "the {name} is truncated: it has only {len} bytes"));
        };
        match claimed_len(header) {
            None => return Err(error!(Malformed, "these {len} bytes are not a Bellpull {name}")),
            Some(claimed) if claimed != len => {
                return Err(error!(Malformed, "the {name} has {len} bytes but claims {claimed}"));
            }
            Some(_) => {}
        }
        let (sealed, checksum) = bytes.split_at(len - CHECKSUM);
        if crc32fast::hash(sealed).to_le_bytes() != checksum {
            return Err(error!(Malformed, "the {name} was altered: its checksum is wrong"));
        }
        let (kind, version) = (header[2], header[3]);
        if kind != format.kind {
            return Err(error!(Malformed, "this is another kind of record, not a {name}"));
        }
        if version > format.version {
            return Err(error!(
                Unsupported,
                "the {name} has version {version} and this Bellpull reads up to {}; upgrade it",
                format.version
            ));
        }
        let mut reader = Self { name, rest: &sealed[8..], incarnation: 0 };
        reader.incarnation = u64::from_le_bytes(reader.take()?);
        Ok(reader)
    }

    /// Reads a field of fixed size.
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self.rest.split_first_chunk().ok_or_else(|| self.bad("last field"))?;
        self.rest = rest;
        Ok(*field)
    }

    /// Reads what [`Writer::put_bytes`] wrote.
    pub fn take_bytes(&mut self) -> Result<&'a [u8]> {
        let len = u32::from_le_bytes(self.take()?) as usize;
        let (field, rest) = self.rest.split_at_checked(len).ok_or_else(|| self.bad("length"))?;
        self.rest = rest;
        Ok(field)
    }

    /// Whether it has no more fields, as when its writer's release had not yet added them.
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// The error for a `field` whose value makes no sense.
    pub fn bad(&self, field: &str) -> crate::Error {
        error!(Malformed, "the {} has an invalid {field}", self.name)
    }
}

/// An unpredictable number, for incarnations and first PSNs.
pub fn random() -> Result<u64> {
    crate::os::random().map_err(|cause| error!(Io, "cannot get random numbers: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;

    const FORMAT: Format = Format { kind: 200, version: 1, name: "sample" };

    fn sample(format: Format, body: &[u8]) -> Vec<u8> {
        let mut writer = Writer::new(format, 42);
        writer.put_bytes(body);
        writer.finish()
    }

    #[test]
    fn a_newer_version_and_another_kind_are_told_apart() {
        let kind = |format| Reader::new(FORMAT, &sample(format, b"")).unwrap_err().kind();
        assert_eq!(kind(Format { version: 2, ..FORMAT }), ErrorKind::Unsupported);
        assert_eq!(kind(Format { kind: 201, ..FORMAT }), ErrorKind::Malformed);
    }

    proptest! {
        #[test]
        fn opens_whole_or_not_at_all(body: Vec<u8>, at: prop::sample::Index, flip in 1u8..) {
            let mut bytes = sample(FORMAT, &body);
            let mut reader = Reader::new(FORMAT, &bytes).unwrap();
            prop_assert_eq!((reader.incarnation, reader.take_bytes().unwrap()), (42, &body[..]));
            prop_assert!(reader.take::<1>().is_err());

            let at = at.index(bytes.len());
            prop_assert!(Reader::new(FORMAT, &bytes[..at]).is_err());
            bytes[at] ^= flip;
            prop_assert_eq!(Reader::new(FORMAT, &bytes).unwrap_err().kind(), ErrorKind::Malformed);
        }
    }
}
