//! Holds the emulated network still while instructions are counted.
//!
//! Whether a poll finds a CQE is a race with the model, and a count that depends on a race does
//! not repeat. So the target's NIC, which is a process, is kept stopped. It runs only when the
//! origin asks, from code that is not counted.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Nothing is timed, so this is only for programs that hang.
const PATIENCE: Duration = Duration::from_secs(120);
const GLANCE: Duration = Duration::from_micros(100);

/// The `bellpull emulate` processes at the two ends.
pub struct Network {
    pub origin: Pid,
    pub target: Pid,
}

impl Network {
    /// Answers the origin's requests, of a byte each, until it ends.
    pub fn serve(&self, mut origin: UnixStream) -> Result<()> {
        origin.set_read_timeout(Some(PATIENCE))?;
        let mut request = [0];
        while origin.read(&mut request)? == 1 {
            kill(self.target, Signal::SIGCONT)?;
            match request[0] {
                b'r' => {}
                b's' => {
                    await_rest(&[self.origin, self.target], "S")?;
                    kill(self.target, Signal::SIGSTOP)?;
                    await_rest(&[self.target], "T")?;
                }
                other => bail!("the origin asked for {other}, which means nothing"),
            }
            origin.write_all(&request)?;
        }
        Ok(())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // A stopped process would not see the signal that ends it.
        kill(self.target, Signal::SIGCONT).ok();
    }
}

/// Waits until all the threads of `processes` are in `state` at once: two looks find each of them
/// so, and none has run between the looks. A packet on loopback wakes its receiver before its
/// sender can sleep, so two NICs that are asleep have nothing on its way between them.
fn await_rest(processes: &[Pid], state: &str) -> Result<()> {
    let (deadline, mut before) = (Instant::now() + PATIENCE, None);
    loop {
        let now = context_switches(processes, state)?;
        if now.is_some() && now == before {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "the emulated NICs never came to rest");
        before = now;
        thread::sleep(GLANCE);
    }
}

/// Those of all the threads of `processes`, if each thread is in `state`.
fn context_switches(processes: &[Pid], state: &str) -> Result<Option<u64>> {
    let mut switches = 0;
    for process in processes {
        for thread in fs::read_dir(format!("/proc/{process}/task"))? {
            // A thread that has just ended was not at rest.
            let Ok(status) = fs::read_to_string(thread?.path().join("status")) else {
                return Ok(None);
            };
            for (name, value) in status.lines().filter_map(|line| line.split_once(":\t")) {
                match name {
                    "State" if !value.starts_with(state) => return Ok(None),
                    "voluntary_ctxt_switches" => switches += value.parse::<u64>()?,
                    _ => {}
                }
            }
        }
    }
    Ok(Some(switches))
}
