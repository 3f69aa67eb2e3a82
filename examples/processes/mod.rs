//! Starting the other processes of an example: this program again, in another role.

#![allow(dead_code, reason = "each example uses a part")]

use std::io::{self, BufRead, BufReader};
use std::process::{self, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A role's name, and what plays it. That is given the argument of [`Child::start`].
pub type Role = (&'static str, fn(&str) -> Outcome);

/// The deadline of a wait that should succeed.
pub const PATIENCE: Duration = Duration::from_secs(30);

const ROLE: &str = "EXAMPLE_ROLE";

/// Plays the role that this process was started for. With none, it has the first role played on each
/// of `BELLPULL_TEST_DEVICES`, or else on `soft` and a model. The roles open the default device.
pub fn play(roles: &[Role]) -> Outcome {
    if let Ok(part) = env::var(ROLE) {
        // The parent holds standard input open, so a child never outlives it.
        thread::spawn(|| {
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            process::exit(1)
        });
        let (name, argument) = part.split_once(' ').ok_or("the role has no argument")?;
        return roles.iter().find(|role| role.0 == name).ok_or("no such role")?.1(argument);
    }
    let devices = env::var("BELLPULL_TEST_DEVICES");
    let runs = match &devices {
        Ok(devices) => devices.split(',').map(|device| (device.trim(), "rdma")).collect(),
        // On one host, the path `auto` uses shared memory where it can.
        Err(_) => vec![("soft", "rdma"), ("mlx5-model", "rdma"), ("soft", "auto")],
    };
    for (device, path) in runs {
        println!("on {device}, with the path {path}:");
        let mut command = command(roles[0].0, "")?;
        command.env("BELLPULL_DEVICE", device).env("BELLPULL_PATH", path);
        // A busy host must not be taken for a dead peer.
        command.env("BELLPULL_TIMEOUT", format!("{PATIENCE:?}"));
        Child::spawn(&mut command)?.join()?;
    }
    Ok(())
}

fn command(role: &str, argument: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(ROLE, format!("{role} {argument}")).stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

/// Dropping it kills it.
pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
    _lifeline: Option<ChildStdin>,
}

impl Child {
    pub fn start(role: &str, argument: &str) -> Outcome<Self> {
        Self::spawn(&mut command(role, argument)?)
    }

    fn spawn(command: &mut Command) -> Outcome<Self> {
        let mut process = command.spawn()?;
        let output = BufReader::new(process.stdout.take().ok_or("it has no pipe")?);
        Ok(Self { _lifeline: process.stdin.take(), output, process })
    }

    /// The next line that it prints.
    pub fn line(&mut self) -> Outcome<String> {
        Ok((&mut self.output).lines().next().ok_or("the child has ended")??)
    }

    /// Fails unless its main thread goes to sleep.
    pub fn wait_until_asleep(&self) -> Outcome {
        let (status, start) = (format!("/proc/{}/status", self.process.id()), Instant::now());
        while !fs::read_to_string(&status)?.contains("(sleeping)") {
            if start.elapsed() > PATIENCE {
                return Err("the child never sleeps".into());
            }
            thread::yield_now();
        }
        Ok(())
    }

    /// Stops it for as long as `meanwhile` runs.
    pub fn stall<T>(&self, meanwhile: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let pid = Pid::from_raw(self.process.id().try_into()?);
        kill(pid, Signal::SIGSTOP)?;
        waitpid(pid, Some(WaitPidFlag::WUNTRACED))?;
        let outcome = meanwhile();
        kill(pid, Signal::SIGCONT)?;
        outcome
    }

    /// Passes on the rest of what it prints, and waits for it to succeed.
    pub fn join(mut self) -> Outcome {
        io::copy(&mut self.output, &mut io::stdout())?;
        let status = self.process.wait()?;
        if status.success() { Ok(()) } else { Err(format!("a child ended with {status}").into()) }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
