//! Serves one open of `rdma_cm`, from the first message to the last close.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use bellpull_models::{CmSession, Machine, Process, Readiness};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, send};

use crate::connection::{Connection, garbled};
use crate::wire::Message;

/// The longest that a thread may take from its wake-up to asking for its event.
const GRACE: Duration = Duration::from_millis(100);

/// Keeps a token in the program's socket while an event waits.
#[derive(Debug)]
struct Tokens {
    connection: Arc<Connection>,
    /// How many of them stand for events that are gone. Only the program can take them out.
    stale: AtomicU32,
    /// When the last one was sent.
    sent_at: Mutex<Instant>,
}

impl Tokens {
    /// Whether a thread that the last one has woken may still be on its way.
    fn are_fresh(&self) -> bool {
        self.sent_at.lock().unwrap_or_else(PoisonError::into_inner).elapsed() < GRACE
    }
}

impl Readiness for Tokens {
    fn set(&self, is_ready: bool) {
        if is_ready {
            *self.sent_at.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
            // This fails only if the program has closed the channel.
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = send(self.connection.0.as_raw_fd(), &[0], flags);
        } else {
            self.stale.fetch_add(1, Relaxed);
        }
    }
}

/// Returns when the channel has been closed, and the IDs that were left are destroyed.
pub(crate) fn serve(machine: Arc<dyn Machine>, socket: OwnedFd) -> io::Result<()> {
    let connection = Arc::new(Connection(socket));
    let Some((Message::OpenChannel { fd }, files)) = connection.receive()? else { return Ok(()) };
    let [directory, memory] = files.try_into().map_err(|_| Errno::EMFILE)?;
    let threads = format!("/proc/self/fd/{}/task", directory.as_raw_fd()).into();
    let process = Process::new(directory, memory, |_| Err(Errno::EIO.into()));
    let (stale, sent_at) = (0.into(), Instant::now().into());
    let tokens = Arc::new(Tokens { connection: connection.clone(), stale, sent_at });
    let session = match machine.serve_cm(process, fd, tokens.clone()) {
        Ok(session) => session,
        Err(error) => return connection.answer(Err(error)),
    };
    connection.answer(Ok(None))?;

    let channel = Channel { connection, tokens, session, threads };
    while let Some(question) = channel.next_question()? {
        channel.serve(&question)?;
    }
    Ok(())
}

struct Channel {
    connection: Arc<Connection>,
    tokens: Arc<Tokens>,
    session: Box<dyn CmSession>,
    /// The program's `/proc/self/task`.
    threads: PathBuf,
}

struct Question {
    message: Message,
    asker: Connection,
}

impl Channel {
    fn next_question(&self) -> io::Result<Option<Question>> {
        let Some((message, mut files)) = self.connection.receive()? else { return Ok(None) };
        if !matches!(message, Message::Write { .. } | Message::Settle) {
            return Err(garbled());
        }
        Ok(Some(Question { message, asker: Connection(files.pop().ok_or(Errno::EMFILE)?) }))
    }

    fn run(&self, question: &Question, spares_events: bool) -> io::Result<()> {
        let Message::Write { address, len, .. } = question.message else { return Ok(()) };
        self.session.write(address, len.into(), spares_events)
    }

    fn answer(&self, Question { asker, .. }: &Question, result: io::Result<()>) -> io::Result<()> {
        let stale = self.tokens.stale.swap(0, Relaxed);
        (0..stale).try_for_each(|_| asker.send(Message::Retract, None))?;
        asker.answer(result.map(|()| None))
    }

    /// Runs a command, and answers it.
    ///
    /// Destroying an ID takes its events with it. If `poll` has just woken another thread for one,
    /// that thread then waits for an event for ever. On Linux this race lasts for one wake-up. Here
    /// it would last for as long as a command takes, so the thread that takes events goes first.
    fn serve(&self, question: &Question) -> io::Result<()> {
        let taker = if let Message::Write { taker, .. } = question.message { taker } else { 0 };
        let mut spares_events = taker != 0;
        loop {
            match self.run(question, spares_events) {
                Err(error) if spares_events && error.raw_os_error() == Some(libc::EBUSY) => {}
                result => return self.answer(question, result),
            }
            spares_events = self.tokens.are_fresh() && self.wait_for(taker)?;
        }
    }

    /// Serves another thread's question, or waits a moment for one. Returns false if none can be
    /// expected, since `taker` sleeps.
    fn wait_for(&self, taker: u32) -> io::Result<bool> {
        let status = fs::read_to_string(self.threads.join(format!("{taker}/status")));
        let is_running = status.is_ok_and(|it| it.contains("State:\tR"));
        let mut fds = [PollFd::new(self.connection.0.as_fd(), PollFlags::POLLIN)];
        if poll(&mut fds, u8::from(is_running)) != Ok(1) {
            return Ok(is_running);
        }
        let Some(question) = self.next_question()? else { return Ok(false) };
        self.answer(&question, self.run(&question, false)).map(|()| true)
    }
}
