//! The envelope of records, as `docs/formats.md` defines it, and what holds for every kind.

use bellpull::ErrorKind;
use bellpull::fuzzing::repack;

use super::{Input, assert_printable};

pub const HEADER: usize = 16;
const CHECKSUM: usize = 4;

pub fn seal(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut record = [&[b'B', b'P', kind, 1][..], &[0; HEADER - 4], body, &[0; CHECKSUM]].concat();
    mend(&mut record);
    record
}

pub fn body(record: &[u8]) -> &[u8] {
    &record[HEADER..record.len() - CHECKSUM]
}

/// Puts the length and the checksum right.
fn mend(record: &mut [u8]) {
    let len = record.len();
    if len >= HEADER + CHECKSUM {
        record[4..8].copy_from_slice(&(len as u32).to_le_bytes());
        let (sealed, checksum) = record.split_at_mut(len - CHECKSUM);
        checksum.copy_from_slice(&crc32fast::hash(sealed).to_le_bytes());
    }
}

/// Alters a record, and seals it again with all the records inside it.
pub fn forge(input: &mut Input<'_>, honest: &[u8]) -> Vec<u8> {
    let mut record = honest.to_vec();
    input.edit(&mut record);
    for at in (HEADER..record.len()).rev() {
        // A record inside another follows its length.
        if let [low, high, 0, 0, b'B', b'P', ..] = record[at - 4..]
            && let Some(inner) = record[at..].get_mut(..u16::from_le_bytes([low, high]).into())
        {
            mend(inner);
        }
    }
    mend(&mut record);
    record
}

/// Any bytes are refused with a clear error, or mean something that survives being packed again.
/// Returns that, which no damage must get past.
pub fn check(input: &mut Input<'_>, kind: u8, record: &[u8]) -> Option<Vec<u8>> {
    let packed = repack(kind, record)
        .inspect_err(|error| {
            assert!(matches!(error.kind(), ErrorKind::Malformed | ErrorKind::Unsupported));
            assert_printable(&error.to_string());
        })
        .ok()?;
    assert_eq!(repack(kind, &packed).unwrap(), packed);

    let (at, mut damaged) = (input.below(packed.len()), packed.clone());
    damaged[at] ^= input.any::<u8>().max(1);
    assert!(repack(kind, &damaged).is_err() && repack(kind, &packed[..at]).is_err());
    Some(packed)
}
