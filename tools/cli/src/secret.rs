//! The shared secret. It is never a flag's value, which every user of the host could read.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellpull::Secret;

pub const VARIABLE: &str = "BELLPULL_SECRET";
const LONGEST: usize = 4096;

/// The secret in `file`, or else in the environment. An empty one is an error, so that a script's
/// unset variable cannot open a server to all.
pub fn find(file: Option<&Path>) -> Result<Option<Secret>> {
    match (file, std::env::var_os(VARIABLE)) {
        (Some(file), _) => read(file).with_context(|| format!("secret file {file:?}")).map(Some),
        (None, Some(value)) => Secret::new(tidy(value.into_vec())).context(VARIABLE).map(Some),
        (None, None) => Ok(None),
    }
}

fn read(file: &Path) -> Result<Secret> {
    let mut bytes = Vec::new();
    File::open(file)?.take(LONGEST as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= LONGEST, "it is longer than {LONGEST} bytes");
    Ok(Secret::new(tidy(bytes))?)
}

/// Text loses what editors add: its encoding, its line ends and the space around it. Other bytes
/// are taken as they are.
fn tidy(bytes: Vec<u8>) -> Vec<u8> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else { return None };
        char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    let text = match bytes[..] {
        [0xFF, 0xFE, ..] => utf16(u16::from_le_bytes),
        [0xFE, 0xFF, ..] => utf16(u16::from_be_bytes),
        _ => str::from_utf8(&bytes).ok().map(String::from),
    };
    let Some(text) = text else { return bytes };
    text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::tidy;

    #[test]
    fn editors_do_not_change_a_secret() {
        let saved: [&[u8]; 5] =
            [b"ab", b" ab\r\n\n", b"\xEF\xBB\xBFab\n", b"\xFF\xFEa\0b\0\n\0", b"\xFE\xFF\0a\0b"];
        for bytes in saved {
            assert_eq!(tidy(bytes.to_vec()), b"ab", "{bytes:?}");
        }
        assert_eq!(tidy(b"\xFF\x80 \n".to_vec()), b"\xFF\x80 \n");
    }
}
