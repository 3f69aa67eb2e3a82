//! `bellpull put`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde_json::json;

use crate::address::Address;
use crate::client::{Client, ClientFlags};
use crate::output;

const CHUNK: usize = 1 << 20;

const NOTES: &str = "\
When it succeeds, the bytes are in the server's memory. Input that does not fit changes nothing: a
pipe is first read to its end, into a temporary file in TMPDIR if it is long.

Examples:
  bellpull put node7 weights.bin --offset 4k
  echo hello | bellpull put 127.0.0.1:7471 -";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Arguments {
    /// The server, as HOST or HOST:PORT
    #[arg(value_name = "ADDR")]
    address: Address,

    /// The file to write, or - for standard input
    file: PathBuf,

    #[command(flatten)]
    client: ClientFlags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { address, file, client: flags } = arguments;
    let unreadable = || format!("cannot read {file:?}");
    let input = open(file).with_context(unreadable)?;
    let mut client = flags.connect(address)?;
    let room = client.room(flags.offset)?;
    let (mut input, len) = measure(input, room).with_context(unreadable)?;
    let (offset, size) = (flags.offset, client.bytes.len());
    ensure!(
        len <= room,
        "{file:?} does not fit: the server's {size} bytes have room for {room} at offset {offset}"
    );

    send(&mut client, offset, &mut input, len)
        .with_context(|| format!("{file:?} may have been written in part"))?;
    let key = client.bytes.clone();
    let path = client.peer()?.path(&key).transfers.to_string();
    client.close()?;
    if flags.json {
        output::line(json!({ "offset": offset, "len": len, "path": path }))?;
    }
    Ok(())
}

fn open(file: &Path) -> io::Result<File> {
    match file.as_os_str() == "-" {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(file),
    }
}

/// The input and its length, which is counted only as far as shows that it exceeds `room`.
fn measure(mut file: File, room: usize) -> Result<(Box<dyn Read>, usize)> {
    let metadata = file.metadata()?;
    // Files in /proc and /sys claim to be empty, or a page long.
    if metadata.is_file() && metadata.len() > CHUNK as u64 {
        let len = metadata.len().saturating_sub(file.stream_position()?);
        return Ok((Box::new(file), len.try_into()?));
    }
    let mut spool = tempfile::spooled_tempfile(4 * CHUNK);
    let copied = io::copy(&mut file.take((room as u64).saturating_add(1)), &mut spool);
    let len = match copied {
        Err(cause) if metadata.is_dir() => return Err(cause.into()),
        copied => copied.with_context(|| format!("copying it to {:?}", std::env::temp_dir()))?,
    };
    spool.rewind()?;
    Ok((Box::new(spool), len.try_into()?))
}

fn send(client: &mut Client, offset: usize, input: &mut dyn Read, len: usize) -> Result<()> {
    let key = client.bytes.clone();
    let mut peer = client.peer()?;
    let mut buffer = vec![0; len.min(CHUNK)];
    let bar = if len <= CHUNK { ProgressBar::hidden() } else { output::byte_bar(len) };
    for done in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(len - done)];
        input.read_exact(chunk).with_context(|| format!("cannot read on from byte {done}"))?;
        peer.put(&key, offset + done, &*chunk).post()?;
        bar.inc(chunk.len() as u64);
    }
    peer.flush()?;
    ensure!(input.read(&mut [0])? == 0, "it grew beyond {len} bytes while it was read");
    Ok(())
}
