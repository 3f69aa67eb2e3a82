//! `bellpull decode`: ring entries, and the logs that it finds them in.

use bellpull::ErrorKind;
use bellpull::decode::{Entry, Format, find};

use crate::support::{Input, assert_printable};

const FORMATS: [Format; 6] = [
    Format::Mlx5Cqe,
    Format::Mlx5Wqe,
    Format::Mlx5Datagram,
    Format::Mlx5Receive,
    Format::BnxtCqe,
    Format::BnxtWqe,
];

/// How many entries the `*` of a squeezed dump can stand for.
const MOST_REPEATS: usize = 512;

#[rustfmt::skip]
const WORDS: &[&str] = &[
    include_str!("../../../providers/tests/logs/dpdk.txt"),
    include_str!("../../../providers/tests/logs/kernel.txt"),
    include_str!("../../../providers/tests/logs/libmlx5.txt"),
    "00000000 00000000 00000000 00000000\n", "00000000 00008813 10012abe 0dd0c1d3\n", "00000010: ",
    "00 01 02 03 04 05 06 07 ", "0a0b ", "0x", "\r\n", "\\n", "#012", "\x1b[1m", "[  12.345] ",
    "*\n", "0fffffffffffffff0: ", "|........|", "é", "[1,0]<stderr>:", "MLX5 Error CQ:",
    "dump wqe\n", "vendor syndrome 0x", "cqe error syndrome 0x",
];

pub fn entry(input: &mut Input<'_>) {
    let (format, bytes) = (input.pick(&FORMATS), input.rest());
    match format.decode(bytes) {
        Ok(entry) => {
            check(&entry);
            assert!(entry.len <= bytes.len());
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::Malformed),
    }
}

fn check(entry: &Entry) {
    assert!(!entry.summary.is_empty());
    assert_printable(&entry.to_string());
    format!("{entry:#}").lines().for_each(assert_printable);
}

/// Findings come to an end, and each names a line that there is.
pub fn log(input: &mut Input<'_>) {
    let format = input.any::<bool>().then(|| input.pick(&FORMATS));
    let mut text = input.text(WORDS).into_bytes();
    text.truncate(1 << 13);
    input.edit(&mut text);
    let lines = 1 + text.iter().filter(|byte| b"\r\n".contains(byte)).count() as u64;
    for (index, found) in find(&text[..], format).enumerate() {
        assert!(index < text.len() * MOST_REPEATS, "findings never end");
        match found {
            Ok(found) => {
                check(&found.entry);
                assert!((1..=lines).contains(&found.line), "{found:?}");
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Malformed);
                assert_printable(&error.to_string());
            }
        }
    }
}

/// An entry that is dumped as hex is found as itself.
pub fn dump(input: &mut Input<'_>) {
    let (format, len) = input.pick(&[(Format::Mlx5Cqe, 64), (Format::BnxtCqe, 32)]);
    let (group, offsets) = (input.pick(&[4, 1]), input.any::<bool>());
    let mut bytes = input.rest().to_vec();
    bytes.resize(len, 0);
    // Zeroes are taken for a part of the ring that is unused.
    bytes[len - 1] |= 1;
    let mut text = String::new();
    for (at, byte) in bytes.iter().enumerate() {
        if at % 16 == 0 {
            text += &if offsets { format!("\n{at:08x}:") } else { "\n".into() };
        }
        text += &format!("{}{byte:02x}", if at % group == 0 { " " } else { "" });
    }
    let found = Vec::from_iter(find(text.as_bytes(), Some(format)).map(|it| it.unwrap().entry));
    assert_eq!(found, [format.decode(&bytes).unwrap()], "{text}");
}
