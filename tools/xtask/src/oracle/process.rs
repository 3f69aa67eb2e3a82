//! Programs that run with a deadline, and whose output is kept.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// No check is timed, so this is only for programs that hang.
const PATIENCE: Duration = Duration::from_secs(180);
const GLANCE: Duration = Duration::from_millis(5);

/// A running program. Dropping it kills it.
pub struct Process {
    child: Child,
    title: String,
    /// Both of its streams.
    log: File,
    patience: Duration,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        Self::start_with_input(command, Stdio::null())
    }

    pub fn start_with_input(command: &mut Command, input: impl Into<Stdio>) -> Result<Self> {
        let (title, log) = (format!("{command:?}"), tempfile::tempfile()?);
        command.stdin(input).stdout(log.try_clone()?).stderr(log.try_clone()?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        let child = command.spawn().with_context(|| format!("cannot start {title}"))?;
        Ok(Self { child, title, log, patience: PATIENCE })
    }

    /// Gives it this long before it is taken to hang.
    pub fn allow(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Waits until something listens on a TCP port in its network namespace. A trial connection
    /// would be taken for the client's.
    pub fn await_listener(&mut self, port: u16) -> Result<()> {
        let (local, id) = (format!(":{port:04X}"), self.child.id());
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            matches!(fields[..], [_, address, _, "0A", ..] if address.ends_with(&local))
        };
        let table = |name| fs::read_to_string(format!("/proc/{id}/net/{name}")).unwrap_or_default();
        self.await_listening(|| (table("tcp") + &table("tcp6")).lines().any(listens))
    }

    /// Waits until `listens` says that it does.
    pub fn await_listening(&mut self, listens: impl Fn() -> bool) -> Result<()> {
        match self.watch(|_| listens())? {
            None => Ok(()),
            Some(status) => bail!("{} never listened ({status})\n{}", self.title, self.printed()),
        }
    }

    /// Waits until it has printed `text`, and returns all that it has printed.
    pub fn await_text(&mut self, text: &str) -> Result<String> {
        match self.watch(|process| process.printed().contains(text))? {
            None => Ok(self.printed()),
            Some(status) => bail!("{} ended early ({status})\n{}", self.title, self.printed()),
        }
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// Asks it to stop, with SIGTERM.
    pub fn terminate(&self) -> Result<()> {
        Ok(kill(self.id(), Signal::SIGTERM)?)
    }

    /// Waits for its end, and returns its status and what it printed.
    pub fn end(mut self) -> Result<(ExitStatus, String)> {
        Ok((self.watch(|_| false)?.context("it has ended")?, self.printed()))
    }

    /// Waits for it to succeed, and returns what it printed. A model's error is a failure too,
    /// whether or not the program noticed.
    pub fn succeed(self) -> Result<String> {
        let title = self.title.clone();
        let (status, printed) = self.end()?;
        ensure!(status.success(), "{title} failed ({status})\n{printed}");
        ensure!(!printed.contains("ERROR bellpull"), "a model found fault with {title}\n{printed}");
        Ok(printed)
    }

    /// Returns its status if it ends before `done`.
    fn watch(&mut self, done: impl Fn(&Self) -> bool) -> Result<Option<ExitStatus>> {
        let deadline = Instant::now() + self.patience;
        while !done(self) {
            if let Some(status) = self.child.try_wait()? {
                return Ok(Some(status));
            }
            ensure!(Instant::now() < deadline, "{} hangs\n{}", self.title, self.printed());
            thread::sleep(GLANCE);
        }
        Ok(None)
    }

    fn printed(&self) -> String {
        let mut bytes = vec![0; self.log.metadata().map_or(0, |log| log.len() as usize)];
        let _ = self.log.read_exact_at(&mut bytes, 0);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a program that must succeed, and returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    Process::start(command)?.succeed()
}

/// Runs a server and its client, which take their TCP port as `-p PORT` and the server's address
/// last. Returns what each printed.
pub fn pair(server: &mut Command, client: &mut Command, host: &str) -> Result<[String; 2]> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let mut server = Process::start(server.args(["-p", &port.to_string()]))?;
    server.await_listener(port)?;
    let client = run(client.args(["-p", &port.to_string(), host]))
        .with_context(|| format!("the server printed:\n{}\nand its client", server.printed()))?;
    Ok([server.succeed()?, client])
}

/// Repeats `attempt` until it succeeds, for a change that no event announces.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(GLANCE),
            outcome => return outcome,
        }
    }
}

/// Fails unless a program printed this.
pub fn expect(printed: &str, text: &str) -> Result<()> {
    ensure!(printed.contains(text), "{text:?} is missing from:\n{printed}");
    Ok(())
}
