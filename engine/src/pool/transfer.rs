//! Passing a pool over a Unix socket.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bellpull_base::clock::Stopwatch;
use bellpull_base::{ErrorExt, error, record};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::Pool;
use crate::engine::FOR_EVER;
use crate::share::socket::{self, Packet};
use crate::{Error, ErrorKind, Result};

impl Pool {
    /// Sends it to [`receive`](Self::receive) at the other end of `socket`, without waiting.
    ///
    /// That end must be this user's, or [allowed](crate::PoolOptions::share_with_users). It is
    /// judged by who connected it, or made the pair.
    pub fn send(&self, socket: &UnixStream) -> Result<()> {
        socket::check_user(socket.as_fd(), &self.0.other_users, "PoolOptions")?;
        let (handle, fd) = self.export()?;
        socket::send(socket.as_fd(), &handle, &[fd.as_fd()]).map_err(|cause| {
            let error = Error::os("write to a Unix socket", cause);
            match cause {
                Errno::EAGAIN => error.with_kind(ErrorKind::QueueFull),
                Errno::EPIPE => error.with_kind(ErrorKind::Closed),
                _ => error,
            }
        })
    }

    /// Waits for up to `timeout` for a pool that was [sent](Self::send), and
    /// [imports](Self::import) it. It reads nothing that follows the pool on the socket.
    pub fn receive(socket: &UnixStream, timeout: Duration) -> Result<Self> {
        let (stopwatch, timeout) = (Stopwatch::start(), timeout.min(FOR_EVER));
        let mut reader = PoolReader { socket, stopwatch, timeout, bytes: Vec::new(), fd: None };
        reader.fill(record::HEADER)?;
        let len = reader.bytes.first_chunk().and_then(record::claimed_len);
        reader.fill(len.ok_or_else(|| error!(Malformed, "what came is not a pool handle"))?)?;
        let fd = reader.fd.ok_or_else(|| error!(Malformed, "the pool came with no descriptor"))?;
        Self::import(&reader.bytes, fd)
    }
}

/// Collects a pool's handle and its descriptor from a stream socket.
struct PoolReader<'a> {
    socket: &'a UnixStream,
    stopwatch: Stopwatch,
    timeout: Duration,
    bytes: Vec<u8>,
    fd: Option<OwnedFd>,
}

impl PoolReader<'_> {
    /// Reads until it has `len` bytes.
    fn fill(&mut self, len: usize) -> Result<()> {
        let socket = self.socket.as_fd();
        while self.bytes.len() < len {
            let left = self.stopwatch.left_of(self.timeout);
            let mut fds = [PollFd::new(socket, PollFlags::POLLIN)];
            let read = ppoll(&mut fds, Some(left.into()), None).and_then(|ready| match ready {
                0 => Err(Errno::ETIMEDOUT),
                _ => socket::receive(socket, len - self.bytes.len()),
            });
            match read {
                Ok(Packet { bytes, .. }) if bytes.is_empty() => {
                    return Err(error!(Closed, "the socket was closed before a pool had come"));
                }
                Ok(Packet { bytes, fds: Ok(fds) }) => {
                    self.bytes.extend(bytes);
                    self.fd = self.fd.take().or(fds.into_iter().next());
                }
                Err(Errno::EINTR | Errno::EAGAIN) => {}
                Ok(Packet { fds: Err(cause), .. }) | Err(cause) => {
                    return Err(Error::os("receive a pool", cause));
                }
            }
        }
        Ok(())
    }
}
