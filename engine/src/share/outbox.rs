//! The messages for which a Unix socket has had no room yet.
//!
//! A socket holds only a few hundred, and a program can drop many thousands of keys or grants
//! while the other process is busy or stopped. No sender waits, and no message is lost.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bellpull_base::ErrorExt;
use nix::errno::Errno;

use super::wire::{Message, Reply};
use super::{Segment, socket};
use crate::Error;
use crate::control::Reactor;

pub(super) struct Outbox {
    /// The incarnation of the engine that owns the memory, which each message bears.
    owner: u64,
    unsent: VecDeque<(Message, Vec<Arc<Segment>>)>,
    /// How many of the unsent messages are replies.
    replies: usize,
    /// The socket was full, and the engine's thread will flush when it has room.
    blocked: bool,
}

impl Outbox {
    pub fn new(owner: u64) -> Self {
        Self { owner, unsent: VecDeque::new(), replies: 0, blocked: false }
    }

    pub fn unsent_replies(&self) -> usize {
        self.replies
    }

    /// Sends a message and the descriptors of `files`, now or after those that wait. The socket
    /// must be one that `reactor` watches. After an error, nothing more can be sent on it.
    pub fn send(
        &mut self,
        reactor: &Reactor,
        socket: BorrowedFd<'_>,
        message: Message,
        files: Vec<Arc<Segment>>,
    ) -> nix::Result<()> {
        self.replies += usize::from(matches!(message, Message::Reply(_)));
        self.unsent.push_back((message, files));
        if self.blocked { Ok(()) } else { self.flush(reactor, socket) }
    }

    /// Sends as much as the socket has room for.
    pub fn flush(&mut self, reactor: &Reactor, socket: BorrowedFd<'_>) -> nix::Result<()> {
        while let Some((message, files)) = self.unsent.front_mut() {
            let fds = Vec::from_iter(files.iter().map(|file| file.as_fd()));
            match (socket::send(socket, &message.pack(self.owner), &fds), message) {
                (Ok(()), message) => {
                    self.replies -= usize::from(matches!(message, Message::Reply(_)));
                    self.unsent.pop_front();
                }
                (Err(Errno::EAGAIN), _) => break,
                // Only the descriptors are over a limit, so the importer can still be told.
                (Err(cause @ Errno::ETOOMANYREFS), Message::Reply(reply)) if !files.is_empty() => {
                    *reply = Reply::refusal(reply.lease, &Error::os("pass the memory", cause));
                    files.clear();
                }
                (Err(cause), _) => {
                    self.discard(reactor, socket);
                    return Err(cause);
                }
            }
        }
        self.set_blocked(reactor, socket, !self.unsent.is_empty());
        Ok(())
    }

    pub fn discard(&mut self, reactor: &Reactor, socket: BorrowedFd<'_>) {
        self.unsent = VecDeque::new();
        self.replies = 0;
        self.set_blocked(reactor, socket, false);
    }

    fn set_blocked(&mut self, reactor: &Reactor, socket: BorrowedFd<'_>, blocked: bool) {
        if std::mem::replace(&mut self.blocked, blocked) != blocked {
            reactor.watch_writes(socket, blocked);
        }
    }
}
