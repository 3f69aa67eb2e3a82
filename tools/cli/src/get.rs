//! `bellpull get`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use indicatif::ProgressBar;

use crate::address::Address;
use crate::client::ClientFlags;
use crate::{flags, output};

const CHUNK: usize = 2 << 20;

const NOTES: &str = "\
With --json, the bytes are in hexadecimal.

Examples:
  bellpull get node7 --len 50MB > weights.bin
  bellpull get 127.0.0.1:7471 --offset 0x1000 --len 64 | xxd";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Arguments {
    /// The server, as HOST or HOST:PORT
    #[arg(value_name = "ADDR")]
    address: Address,

    /// How many bytes, such as 4096, 4k or 64MiB
    #[arg(long, value_name = "N", value_parser = flags::size)]
    len: usize,

    #[command(flatten)]
    client: ClientFlags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let &Arguments { ref address, len, client: ref flags } = arguments;
    let offset = flags.offset;
    let mut client = flags.connect(address)?;
    client.check_fit(offset, len)?;
    let key = client.bytes.clone();
    let mut peer = client.peer()?;

    // The bytes may be too many to hold, so the JSON is written as they come.
    if flags.json {
        let path = peer.path(&key).transfers;
        let head = format!(r#"{{"offset":{offset},"len":{len},"path":"{path}","hex":""#);
        output::write(head.as_bytes())?;
    }
    let mut buffer = vec![0; len.min(CHUNK)];
    let quiet = len <= CHUNK || io::stdout().is_terminal();
    let bar = if quiet { ProgressBar::hidden() } else { output::byte_bar(len) };
    for done in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(len - done)];
        peer.get(&key, offset + done, &mut *chunk).wait()?;
        if flags.json { output::write(&hex(chunk)) } else { output::write(chunk) }?;
        bar.inc(chunk.len() as u64);
    }
    if flags.json {
        output::line(r#""}"#)?;
    }
    client.close()
}

fn hex(bytes: &[u8]) -> Vec<u8> {
    let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}
