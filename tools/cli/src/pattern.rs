//! Data to send, and checking what came back.

use std::fmt::Debug;

use anyhow::{Result, bail, ensure};

/// Bytes that depend only on `seed`, and in which a shifted, stale or repeated piece shows.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Names the first wrong byte of those from `offset` on.
pub fn compare(offset: usize, found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let wrong = found.iter().zip(expected).enumerate().find(|(_, (a, b))| a != b);
    let Some((index, (found, expected))) = wrong else {
        bail!("wrong data: {} bytes, not {}", found.len(), expected.len());
    };
    bail!("wrong data at offset {}: {found:#04x}, not {expected:#04x}", offset + index)
}

/// As [`compare`], for the one value at `offset`.
pub fn expect<T: PartialEq + Debug>(offset: usize, found: T, expected: T) -> Result<()> {
    ensure!(found == expected, "wrong data at offset {offset}: {found:?}, not {expected:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_wrong_offset_is_named() {
        let error = compare(100, &[1, 2, 9, 9], &[1, 2, 3, 4]).unwrap_err();
        assert_eq!(error.to_string(), "wrong data at offset 102: 0x09, not 0x03");
        assert!(compare(0, &[1], &[1, 2]).is_err());
    }
}
