//! Serves one open of `rdma_cm`, from the first message to the last close.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellpull_models::{Machine, Process, Readiness};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};

use crate::connection::{Connection, garbled};
use crate::wire::Message;

/// Keeps a token in the program's socket while an event waits.
#[derive(Debug)]
struct Tokens {
    connection: Arc<Connection>,
    /// How many of them stand for events that are gone. Only the program can take them out.
    stale: AtomicU32,
}

impl Readiness for Tokens {
    fn set(&self, is_ready: bool) {
        if is_ready {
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
    let process = Process::new(directory, memory, |_| Err(Errno::EIO.into()));
    let tokens = Arc::new(Tokens { connection: connection.clone(), stale: 0.into() });
    let session = match machine.serve_cm(process, fd, tokens.clone()) {
        Ok(session) => session,
        Err(error) => return connection.answer(Err(error)),
    };
    connection.answer(Ok(None))?;

    while let Some((question, mut files)) = connection.receive()? {
        let asker = Connection(files.pop().ok_or(Errno::EMFILE)?);
        let result = match question {
            Message::Write { address, len } => session.write(address, len),
            Message::Settle => Ok(()),
            _ => return Err(garbled()),
        };
        (0..tokens.stale.swap(0, Relaxed)).try_for_each(|_| asker.send(Message::Retract, None))?;
        asker.answer(result.map(|()| None))?;
    }
    Ok(())
}
