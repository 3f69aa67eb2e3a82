//! Starts the model and the program, and stands by until the program ends.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::{env, io, thread};

use bellpull_models::{Machine, Model, ModelOptions};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{SockFlag, accept4};
use nix::unistd::Pid;

use crate::root::{PRELOAD, Root};
use crate::wire::{CM_NODE, NODE};
use crate::{channel, connection, during, kin, program};

/// The signals that are meant for the program, when somebody sends them to its supervisor.
const FORWARDED: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2];

/// Internal: why a program did not run to its end.
#[derive(Debug)]
pub enum Failure {
    /// The device could not be provided.
    Emulation(io::Error),
    /// The program could not be started.
    Program(io::Error),
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Emulation(error.into())
    }
}

/// Internal: runs a program with a model as its only RDMA device, and returns how it ended.
/// With a `job`, its rdma_cm meets only the emulations of that name.
///
/// It takes over the process's signals, so call it from the only thread, and exit afterwards.
pub fn run(
    model: Model,
    options: &ModelOptions,
    job: Option<&str>,
    program: &OsStr,
    arguments: &[OsString],
) -> Result<ExitStatus, Failure> {
    let (mut command, mut options) = (Command::new(program), options.clone());
    command.args(arguments);
    (options.emulated, options.aliases) = (true, kin::aliases(job));
    supervise(model, command, || bellpull_models::boot(model, &options, false))
}

/// Internal: as [`run`], on the machine that `boot` starts. Only from then on may there be threads.
pub fn supervise(
    model: Model,
    mut command: Command,
    boot: impl FnOnce() -> io::Result<Arc<dyn Machine>>,
) -> Result<ExitStatus, Failure> {
    let program = &command.get_program().to_owned();
    if PRELOAD.is_empty() {
        let problem = "emulation needs x86-64 and glibc; here, programs that use Bellpull can \
                       open the models by name";
        return Err(io::Error::new(io::ErrorKind::Unsupported, problem).into());
    }
    program::check(program)?;

    // Blocked before any thread starts, so that they arrive only here.
    let watched: SigSet = FORWARDED.into_iter().chain([SIGCHLD]).collect();
    let mut mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    // SAFETY: no handler is involved. If it were left ignored, the program's status would be lost.
    unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;

    let machine = boot().map_err(during("start the model"))?;
    let root = Root::create(model, &*machine)
        .map_err(during(format!("keep the device's files in {}", env::temp_dir().display())))?;
    let listen = |path| root.listen(path).map_err(during("create the device node"));
    let nodes: Nodes = [(listen(NODE)?, connection::serve), (listen(CM_NODE)?, channel::serve)];

    command.envs(root.environment());
    mask.remove(SIGSEGV);
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || Ok(prctl::set_pdeathsig(SIGKILL).and(mask.thread_set_mask())?));
    }
    let child = command.spawn().map_err(during(format!("run {}", program.display())));
    let mut child = child.map_err(Failure::Program)?;

    // The model holds several files for each that the program does.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    let status = stand_by(&mut child, &signals, &nodes, &machine)?;
    machine.hang_up();
    Ok(status)
}

/// Serves one open of a node.
type Serve = fn(Arc<dyn Machine>, OwnedFd) -> io::Result<()>;
/// Each node's listening socket.
type Nodes = [(OwnedFd, Serve); 2];

fn stand_by(
    child: &mut Child,
    signals: &SignalFd,
    nodes: &Nodes,
    machine: &Arc<dyn Machine>,
) -> io::Result<ExitStatus> {
    loop {
        let mut fds = [signals.as_fd(), nodes[0].0.as_fd(), nodes[1].0.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut fds, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        while let Some(info) = signals.read_signal()? {
            // A terminal signals the whole group, so the program has that one already.
            if info.ssi_code <= 0 && info.ssi_signo != SIGCHLD as u32 {
                let _ = kill(
                    Pid::from_raw(child.id() as i32),
                    Signal::try_from(info.ssi_signo as i32)?,
                );
            }
        }
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for (listener, serve) in nodes {
            accept(listener, *serve, machine)
                .map_err(during("serve another open of the device"))?;
        }
    }
}

fn accept(listener: &OwnedFd, serve: Serve, machine: &Arc<dyn Machine>) -> io::Result<()> {
    let socket = match accept4(listener, SockFlag::SOCK_CLOEXEC) {
        Ok(socket) => socket,
        Err(Errno::EAGAIN | Errno::ECONNABORTED) => return Ok(()),
        Err(errno) => return Err(errno.into()),
    };
    let machine = machine.clone();
    let serve = move || {
        if let Err(error) = serve(machine, socket) {
            tracing::error!("an open device is cut off: {error}");
        }
    };
    thread::Builder::new().name("bellpull-node".into()).spawn(serve).map(drop)
}
