//! A second process to test or measure against.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellpull::Secret;

use crate::address::Address;
use crate::flags::DeviceFlags;
use crate::secret;

/// Beyond the engine's timeout, since pinning a large region is slow.
const START_UP: Duration = Duration::from_secs(30);
/// The most that is kept of what it writes to standard error.
const COMPLAINTS: u64 = 16 << 10;

/// A `bellpull serve` on loopback, with a secret of its own. It ends when this is dropped, or when
/// this process dies.
pub struct Target {
    pub address: Address,
    pub secret: Secret,
    _process: Process,
}

struct Process(Child);

impl Target {
    pub fn start(flags: &DeviceFlags, size: usize, timeout: Duration) -> Result<Self> {
        let secret = format!("{:032x}", fastrand::u128(..));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--tethered", "--listen=127.0.0.1:0", &format!("--size={size}")]);
        command.args(flags.to_words()).env(secret::VARIABLE, &secret).env_remove("BELLPULL_PATH");
        command.envs(flags.no_blueflame.then_some(("BELLPULL_BLUEFLAME", "0")));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process(command.spawn().context("cannot start a second process")?);

        let pipes = process.0.stdout.take().zip(process.0.stderr.take());
        let (stdout, stderr) = pipes.context("the second process has no pipes")?;
        let complaints = collect(stderr);
        let (sender, first_line) = mpsc::channel();
        thread::spawn(move || sender.send(BufReader::new(stdout).lines().next()).ok());
        let Ok(line) = first_line.recv_timeout(timeout + START_UP) else {
            bail!("the second process did not start listening within {:?}", timeout + START_UP);
        };
        if let Some(address) =
            line.transpose()?.as_ref().and_then(|l| l.strip_prefix("listening on "))
        {
            let secret = Secret::new(secret)?;
            return Ok(Self { address: address.parse()?, secret, _process: process });
        }
        drop(process);
        let complaints = complaints.join().unwrap_or_default();
        let last = complaints.lines().last().unwrap_or("it gave no reason");
        bail!("the second process failed: {}", last.trim_start_matches("bellpull: "))
    }
}

/// Reads to the end, so that the writer never blocks, and keeps the start.
fn collect(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.by_ref().take(COMPLAINTS).read_to_end(&mut bytes).ok();
        std::io::copy(&mut pipe, &mut std::io::sink()).ok();
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
