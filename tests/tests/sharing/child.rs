//! Other processes: this program again, in a role, with a Unix socket to its parent.

use std::env;
use std::io::{Read, Write};
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitCode};

use bellpull_tests::{Case, Outcome, PATIENCE};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

const ROLE: &str = "SHARING_TEST_ROLE";

/// One end of the socket.
pub struct Line(pub UnixStream);

/// A process that is killed when this is dropped.
pub struct Child {
    process: process::Child,
    line: Line,
}

/// Plays this process's role, if it has one.
pub fn play(roles: &[Case<Line>]) -> Option<ExitCode> {
    let name = env::var(ROLE).ok()?;
    let (_, role) = roles.iter().find(|role| role.0 == name).expect("no such role");
    let line = Line(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    role(&line).unwrap_or_else(|stop| panic!("{name}: {stop:?}"));
    Some(ExitCode::SUCCESS)
}

impl Line {
    pub fn say(&self, bytes: impl AsRef<[u8]>) -> Outcome {
        let bytes = bytes.as_ref();
        Ok((&self.0).write_all(&[&bytes.len().to_le_bytes(), bytes].concat())?)
    }

    pub fn hear(&self) -> Outcome<Vec<u8>> {
        let mut len = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut len)?;
        let mut bytes = vec![0; usize::from_le_bytes(len)];
        (&self.0).read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn hear_text(&self) -> Outcome<String> {
        Ok(String::from_utf8(self.hear()?)?)
    }

    pub fn ask(&self, question: impl AsRef<[u8]>) -> Outcome<String> {
        self.say(question)?;
        self.hear_text()
    }
}

impl Child {
    pub fn start(role: &str) -> Outcome<Self> {
        Self::start_with(role, &[])
    }

    /// It inherits no variable but these, so that no launcher's can reach it.
    pub fn start_with(role: &str, variables: &[(&str, &str)]) -> Outcome<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(2 * PATIENCE))?;
        let mut command = Command::new(env::current_exe()?);
        command.env_clear().env(ROLE, role).envs(variables.iter().copied());
        Ok(Self { process: command.stdin(OwnedFd::from(theirs)).spawn()?, line: Line(ours) })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }

    /// Returns once it has stopped.
    pub fn stop(&self) -> Outcome {
        kill(self.pid(), Signal::SIGSTOP)?;
        waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED))?;
        Ok(())
    }

    pub fn resume(&self) -> Outcome {
        Ok(kill(self.pid(), Signal::SIGCONT)?)
    }

    /// Returns once it has died.
    pub fn kill(&mut self) -> Outcome {
        self.process.kill()?;
        self.process.wait()?;
        Ok(())
    }
}

impl Deref for Child {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill().ok();
    }
}

/// Runs `action` in a forked child of a role, and tells whether it returned true.
pub fn in_fork(action: impl FnOnce() -> bool) -> Outcome<bool> {
    let status = waitpid(fork(action)?, None)?;
    Ok(matches!(status, nix::sys::wait::WaitStatus::Exited(_, 0)))
}

pub fn fork(action: impl FnOnce() -> bool) -> Outcome<Pid> {
    // SAFETY: the child uses only the allocator, which libc keeps usable across a fork, and the
    // calls under test, which must take no lock that another thread may hold.
    match unsafe { nix::unistd::fork() }? {
        nix::unistd::ForkResult::Parent { child } => Ok(child),
        // SAFETY: it ends the process, and runs none of the parent's handlers.
        nix::unistd::ForkResult::Child => unsafe { libc::_exit((!action()).into()) },
    }
}
