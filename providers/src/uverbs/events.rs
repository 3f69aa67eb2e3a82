//! A context's asynchronous events, the last of which says that a removed device has let go.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use bellpull_base::ErrorExt;
use bellpull_base::os::Notifier;
use bellpull_hw_specs::uverbs::{AsyncEventDesc, event};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::Channel;
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Events {
    channel: Channel,
    /// Whether `DEVICE_FATAL` has been read from the channel.
    ended: AtomicBool,
    /// Readable while `DEVICE_FATAL` is owed to the application, because a teardown read it first.
    owed: Notifier,
    /// Readable when `channel` or `owed` is.
    either: Epoll,
}

impl Events {
    pub fn new(channel: Channel) -> Result<Self> {
        let owed = Notifier::new()?;
        let create = || {
            let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for fd in [channel.as_fd(), owed.as_fd()] {
                either.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            nix::Result::Ok(either)
        };
        let either = create().map_err(|cause| Error::os("watch for events", cause))?;
        Ok(Self { channel, ended: false.into(), owed, either })
    }

    /// Never blocks.
    pub fn take(&self) -> io::Result<Option<AsyncEventDesc>> {
        if self.ended.load(Acquire) && self.owed.clear() {
            return Ok(Some(AsyncEventDesc {
                event_type: event::DEVICE_FATAL,
                ..Default::default()
            }));
        }
        Ok(self.channel.take()?.inspect(|record| _ = self.note(record)))
    }

    /// Waits for up to a second for the end of a removal, and tells whether it came.
    ///
    /// `ib_uverbs_free_hw_resources` refuses commands first, and the NIC goes on writing until
    /// `DEVICE_FATAL` says that the objects are gone. The events before that one are discarded.
    pub fn await_end(&self) -> bool {
        for _ in 0..100 {
            while let Ok(Some(record)) = self.channel.take() {
                if self.note(&record) {
                    self.owed.notify();
                }
            }
            if self.ended.load(Acquire) {
                break;
            }
            // Whatever ends the sleep, the loop looks again.
            let _ = poll(&mut [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)], 10_u8);
        }
        self.ended.load(Acquire)
    }

    /// Tells whether the record is the last.
    fn note(&self, record: &AsyncEventDesc) -> bool {
        let is_last = record.event_type == event::DEVICE_FATAL;
        self.ended.fetch_or(is_last, Release);
        is_last
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.either.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::IntoRawFd;

    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn only_the_last_event_ends_a_removal_and_its_reader_still_gets_it() {
        let (reader, mut writer) = io::pipe().unwrap();
        // SAFETY: the descriptor is open, and given away.
        let events = Events::new(unsafe { Channel::adopt(reader.into_raw_fd() as u32) }.unwrap());
        let events = events.unwrap();
        let mut raise = |event_type| {
            writer
                .write_all(AsyncEventDesc { event_type, ..Default::default() }.as_bytes())
                .unwrap();
        };
        let is_readable =
            || poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], 0_u8) == Ok(1);

        raise(event::PORT_ERR);
        assert!(is_readable() && !events.await_end());
        raise(event::PORT_ERR);
        raise(event::DEVICE_FATAL);
        assert!(events.await_end() && is_readable());
        assert_eq!(events.take().unwrap().unwrap().event_type, event::DEVICE_FATAL);
        assert!(events.await_end() && !is_readable() && events.take().unwrap().is_none());
    }
}
