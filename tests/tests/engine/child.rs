//! Other processes: this program again, in a role.

use std::env;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{self, Command, ExitCode, Stdio};

use bellpull_tests::{Case, Outcome, cases};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::rig::{Setting, Way};
use crate::{accumulate, connecting, footprint, locks, overtaking};

const MARK: &str = "--play";
const ROLES: &[Case<Part>] = cases![
    accumulate::contender,
    connecting::owner,
    locks::holder,
    overtaking::late_owner,
    footprint::adder,
    footprint::idler
];

/// What a child is told.
pub struct Part {
    pub setting: Setting,
    pub target: SocketAddr,
    pub rank: u64,
}

/// Plays a role, if this process was started for one.
pub fn play_role() -> Option<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [_, role, device, way, target, rank] = &arguments[..] else { return None };
    (arguments[0] == MARK).then(|| {
        let ways = [Way::Rdma, Way::P2p, Way::Mixed];
        let way = ways.into_iter().find(|known| format!("{known:?}") == *way).expect("a way");
        let (target, rank) = (target.parse().expect("an address"), rank.parse().expect("a rank"));
        let (_, play) = ROLES.iter().find(|(name, _)| name == role).expect("a role");
        play(&Part { setting: Setting::new(device, way), target, rank }).expect(role);
        ExitCode::SUCCESS
    })
}

/// Dropping it kills it.
pub struct Child(process::Child);

impl Child {
    pub fn spawn(role: &str, setting: &Setting, target: SocketAddr, rank: u64) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args([MARK, role]).args(&setting.engine.devices[0].name);
        command.args([format!("{:?}", setting.way), target.to_string(), rank.to_string()]);
        command.envs(setting.engine.devices[0].model.iter().map(|name| ("BELLPULL_MODEL", name)));
        if cfg!(asan) {
            // That check's stand-in stack grows by megabytes, and a child may measure its memory.
            command.env("ASAN_OPTIONS", "detect_stack_use_after_return=0");
        }
        Ok(Self(command.stdout(Stdio::piped()).spawn()?))
    }

    /// Waits for the one line that it prints.
    pub fn ready(&mut self) -> Outcome {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().expect("a pipe")).read_line(&mut line)?;
        assert_eq!(line, "ready\n");
        Ok(())
    }

    /// Returns once all of its threads have stopped.
    pub fn stop(&self) -> Outcome {
        kill(self.pid(), Signal::SIGSTOP)?;
        let status = waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED))?;
        assert_eq!(status, WaitStatus::Stopped(self.pid(), Signal::SIGSTOP));
        Ok(())
    }

    pub fn resume(&self) -> Outcome {
        Ok(kill(self.pid(), Signal::SIGCONT)?)
    }

    /// Waits for it to succeed.
    pub fn join(mut self) -> Outcome {
        let status = self.0.wait()?;
        assert!(status.success(), "the child ended with {status}");
        Ok(())
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
