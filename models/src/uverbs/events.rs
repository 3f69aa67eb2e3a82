//! Completion channels and asynchronous event files, each played by a pipe.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use bellpull_hw_specs::uverbs::{AsyncEventDesc, CompEventDesc, event};
use nix::errno::Errno::{EBADF, EINVAL};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::IntoBytes;

use crate::lock;
use crate::nic::{AsyncEvent, EventSink};
use crate::user::{Caller, Result, errno_of, refuse};

/// No pipe holds more records than this: sixteen pages of 64 KiB, at eight bytes each.
const MOST_UNREAD: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Completion,
    Async,
}

/// The event files that one open node has handed out.
#[derive(Debug, Default)]
pub(super) struct Files(Vec<EventFile>);

#[derive(Debug)]
struct EventFile {
    kind: Kind,
    /// The pipe's device and inode, by which any duplicate of the caller's end is known.
    identity: (u64, u64),
    writer: File,
    queue: Weak<Queue>,
}

impl Files {
    /// Returns a file descriptor, which is the caller's to close.
    pub(super) fn create(&mut self, caller: Caller, kind: Kind) -> Result<u32> {
        self.0.retain(|file| !file.abandoned());
        let (reader, writer) =
            nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(|errno| errno_of(errno.into()))?;
        let writer = File::from(writer);
        let metadata = writer.metadata().map_err(errno_of)?;
        let identity = (metadata.dev(), metadata.ino());
        self.0.push(EventFile { kind, identity, writer, queue: Weak::new() });
        caller.install(reader)
    }

    /// The queue behind one of the caller's file descriptors.
    pub(super) fn find(&mut self, caller: Caller, kind: Kind, fd: i64) -> Result<Arc<Queue>> {
        let bad = |errno| {
            refuse(errno, format_args!("descriptor {fd} is no {kind:?} event file of this context"))
        };
        let fd = i32::try_from(fd).map_err(|_| bad(EINVAL))?;
        let metadata = std::fs::metadata(caller.descriptor(fd)).map_err(|_| bad(EBADF))?;
        let wanted = (kind, (metadata.dev(), metadata.ino()));
        self.0
            .iter_mut()
            .find(|file| (file.kind, file.identity) == wanted)
            .ok_or_else(|| bad(EBADF))?
            .queue()
    }
}

impl EventFile {
    /// Opens the pipe afresh in both directions: to take records back, never to block whatever
    /// mode the caller sets, and never to raise `SIGPIPE` when the caller closes its end.
    fn queue(&mut self) -> Result<Arc<Queue>> {
        if let Some(queue) = self.queue.upgrade() {
            return Ok(queue);
        }
        let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
        let pipe = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
        let (kind, pipe) = (self.kind, pipe.map_err(errno_of)?);
        // At its full size, since a doorbell can raise an event, and posting allocates nothing.
        let authors = Mutex::new(VecDeque::with_capacity(MOST_UNREAD));
        let queue = Arc::new(Queue { kind, pipe, authors });
        self.queue = Arc::downgrade(&queue);
        Ok(queue)
    }

    /// Whether the caller has closed it, and no object reports to it.
    fn abandoned(&self) -> bool {
        let mut fds = [PollFd::new(self.writer.as_fd(), PollFlags::empty())];
        poll(&mut fds, PollTimeout::ZERO) == Ok(1)
    }
}

/// The device's end of an event file.
#[derive(Debug)]
pub(super) struct Queue {
    kind: Kind,
    pipe: File,
    /// Which source wrote each of the latest records.
    authors: Mutex<VecDeque<u64>>,
}

impl Queue {
    fn push(&self, authors: &mut VecDeque<u64>, author: u64, record: &[u8]) -> bool {
        // A write this small is all or nothing.
        if let Err(error) = (&self.pipe).write(record) {
            crate::log!(ERROR, %error, "an event is lost, because too many are unread");
            return false;
        }
        if authors.len() == MOST_UNREAD {
            authors.pop_front();
        }
        authors.push_back(author);
        true
    }

    /// Takes back an author's unread records, and returns how many there were.
    fn retract(&self, author: u64) -> u32 {
        let mut authors = lock(&self.authors);
        let size = match self.kind {
            Kind::Completion => size_of::<CompEventDesc>(),
            Kind::Async => size_of::<AsyncEventDesc>(),
        };
        // One read, so that a concurrent reader takes only records older than all of these.
        let mut unread = vec![0; authors.len() * size];
        let len = (&self.pipe).read(&mut unread).unwrap_or(0);
        let first = authors.len() - len / size;
        let writers: Vec<_> = authors.drain(..).skip(first).collect();
        let mut retracted = 0;
        for (writer, record) in writers.into_iter().zip(unread.chunks_exact(size)) {
            if writer == author {
                retracted += 1;
            } else {
                self.push(&mut authors, writer, record);
            }
        }
        retracted
    }
}

/// One object's way to an event file. Without a file, its events go nowhere.
#[derive(Debug)]
pub(super) struct Source {
    id: u64,
    queue: Option<Arc<Queue>>,
    user_handle: u64,
    raised: AtomicU32,
}

impl EventSink for Source {
    fn notify(&self) {
        self.write(CompEventDesc { cq_handle: self.user_handle }.as_bytes());
    }

    fn raise(&self, what: AsyncEvent) {
        self.report(match what {
            AsyncEvent::CqError => event::CQ_ERR,
            AsyncEvent::QpFatal => event::QP_FATAL,
            AsyncEvent::QpInvalidRequest => event::QP_REQ_ERR,
            AsyncEvent::QpAccessError => event::QP_ACCESS_ERR,
            AsyncEvent::Established => event::COMM_EST,
            AsyncEvent::LastWqeReached => event::QP_LAST_WQE_REACHED,
            AsyncEvent::SrqError => event::SRQ_ERR,
            AsyncEvent::SrqLimitReached => event::SRQ_LIMIT_REACHED,
        });
    }
}

impl Source {
    pub(super) fn new(queue: Option<Arc<Queue>>, user_handle: u64) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        Arc::new(Self { id, queue, user_handle, raised: AtomicU32::new(0) })
    }

    /// Reports an asynchronous event, one of `enum ib_event_type`.
    pub(super) fn report(&self, event_type: u32) {
        let record = AsyncEventDesc { element: self.user_handle, event_type, reserved: 0 };
        self.write(record.as_bytes());
    }

    fn write(&self, record: &[u8]) {
        if let Some(queue) = &self.queue
            && queue.push(&mut lock(&queue.authors), self.id, record)
        {
            self.raised.fetch_add(1, Relaxed);
        }
    }

    /// Discards the unread events of a destroyed object, and returns how many the caller has read.
    pub(super) fn close(&self) -> u32 {
        match (self.raised.load(Relaxed), &self.queue) {
            (raised @ 1.., Some(queue)) => raised.wrapping_sub(queue.retract(self.id)),
            _ => 0,
        }
    }
}
