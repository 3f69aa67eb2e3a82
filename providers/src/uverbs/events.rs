//! A context's asynchronous events, the last of which says that a removed device has let go.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::Duration;

use bellpull_base::ErrorExt;
use bellpull_base::clock::Stopwatch;
use bellpull_base::os::{Notifier, lock};
use bellpull_hw_specs::uverbs::{AsyncEventDesc, event};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::Channel;
use crate::provider::Handle;
use crate::verbs::QpId;
use crate::{Error, Result};

/// How long a teardown waits for an event.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Events {
    channel: Channel,
    state: Mutex<State>,
    /// Readable while [`State::owed`] holds an event.
    owed: Notifier,
    /// Readable when `channel` or `owed` is.
    either: Epoll,
}

#[derive(Debug, Default)]
struct State {
    /// Whether `DEVICE_FATAL` has been read from the channel.
    ended: bool,
    /// The events that are owed to the application, because a teardown read them first.
    owed: VecDeque<AsyncEventDesc>,
    /// The queues that exist, by the kernel's handle.
    subjects: HashMap<Handle, Subject>,
    /// For each queue pair that has a shared receive queue, by its id: whether its last-WQE event
    /// has been read from the channel.
    last_wqe_reached: HashMap<u64, bool>,
}

/// A queue that events can be about, with the id by which they name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    Qp(u64),
    Cq(u64),
    Srq(u64),
}

impl Subject {
    fn of(record: &AsyncEventDesc) -> Option<Self> {
        let id = record.element;
        match record.event_type {
            event::CQ_ERR => Some(Self::Cq(id)),
            event::QP_FATAL..=event::PATH_MIG_ERR | event::QP_LAST_WQE_REACHED => {
                Some(Self::Qp(id))
            }
            event::SRQ_ERR | event::SRQ_LIMIT_REACHED => Some(Self::Srq(id)),
            _ => None,
        }
    }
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
        Ok(Self { channel, state: Mutex::default(), owed, either })
    }

    /// Never blocks.
    pub fn take(&self) -> io::Result<Option<AsyncEventDesc>> {
        let mut state = lock(&self.state);
        let Some(record) = state.owed.pop_front() else { return self.read(&mut state) };
        if state.owed.is_empty() {
            self.owed.clear();
        }
        Ok(Some(record))
    }

    /// Waits for up to a second for the end of a removal, and tells whether it came.
    ///
    /// `ib_uverbs_free_hw_resources` refuses commands first, and the NIC goes on writing until
    /// `DEVICE_FATAL` says that the objects are gone. The events before that one are discarded.
    pub fn await_end(&self) -> bool {
        self.wait_until(|state| {
            state.owed.retain(|record| record.event_type == event::DEVICE_FATAL);
            state.ended
        })
    }

    /// Notes a new queue. End it with [`destroy`](Self::destroy).
    pub fn add(&self, handle: Handle, subject: Subject) {
        lock(&self.state).subjects.insert(handle, subject);
    }

    /// Notes that a new queue pair has a shared receive queue.
    pub fn expect_last_wqe(&self, id: QpId) {
        lock(&self.state).last_wqe_reached.insert(id.to_bits(), false);
    }

    /// Waits for up to a second until such a queue pair has let go of its shared queue, and tells
    /// whether it has. The application still gets every event.
    pub fn await_last_wqe(&self, id: QpId) -> bool {
        self.wait_until(|state| {
            state.ended || state.last_wqe_reached.get(&id.to_bits()) != Some(&false)
        })
    }

    /// Runs the `command` that destroys a queue, and then discards the queue's unread events, as the
    /// kernel does with those that it still has.
    pub fn destroy(&self, handle: Handle, command: impl FnOnce() -> Result<()>) -> Result<()> {
        // After the command, the handle can name another thread's new queue.
        let subject = lock(&self.state).subjects.remove(&handle);
        let result = command();
        let (mut state, Some(subject)) = (lock(&self.state), subject) else { return result };
        if result.is_err() {
            state.subjects.insert(handle, subject);
            return result;
        }
        if let Subject::Qp(id) = subject {
            state.last_wqe_reached.remove(&id);
        }
        if !state.owed.is_empty() {
            state.owed.retain(|record| Subject::of(record) != Some(subject));
            self.show_owed(&state);
        }
        result
    }

    /// Discards the unread events of a queue pair that has been reset, which the kernel keeps.
    pub fn restart(&self, qp: Handle) {
        self.wait_until(|state| {
            if let Some(&subject @ Subject::Qp(id)) = state.subjects.get(&qp) {
                state.owed.retain(|record| Subject::of(record) != Some(subject));
                state.last_wqe_reached.entry(id).and_modify(|reached| *reached = false);
            }
            true
        });
    }

    /// Reads events on the application's behalf for up to a second, until `is_done`.
    fn wait_until(&self, is_done: impl Fn(&mut State) -> bool) -> bool {
        let look = || {
            let mut state = lock(&self.state);
            while let Ok(Some(record)) = self.read(&mut state) {
                state.owed.push_back(record);
            }
            let done = is_done(&mut state);
            self.show_owed(&state);
            done
        };
        let start = Stopwatch::start();
        while !look() {
            if start.elapsed() >= PATIENCE {
                return false;
            }
            // Another thread may take the event first. Whatever ends the sleep, the loop looks again.
            let _ = poll(&mut [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)], 1_u8);
        }
        true
    }

    fn show_owed(&self, state: &State) {
        if state.owed.is_empty() {
            self.owed.clear();
        } else {
            self.owed.notify();
        }
    }

    /// The channel's next event. rxe repeats the last-WQE event whenever a failed queue pair's
    /// responder runs, and only the first is passed on.
    fn read(&self, state: &mut State) -> io::Result<Option<AsyncEventDesc>> {
        while let Some(record) = self.channel.take::<AsyncEventDesc>()? {
            state.ended |= record.event_type == event::DEVICE_FATAL;
            let is_repeat = record.event_type == event::QP_LAST_WQE_REACHED
                && (state.last_wqe_reached.get_mut(&record.element))
                    .is_some_and(|reached| std::mem::replace(reached, true));
            if !is_repeat {
                return Ok(Some(record));
            }
        }
        Ok(None)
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
    fn waiting_for_the_last_wqe_loses_no_event_and_repeats_none() {
        let (reader, mut writer) = io::pipe().unwrap();
        // SAFETY: the descriptor is open, and given away.
        let events = Events::new(unsafe { Channel::adopt(reader.into_raw_fd() as u32) }.unwrap());
        let (events, [a, b]) = (events.unwrap(), [1 << 32, 2 << 32]);
        let mut raise = |event_type, element| {
            let record = AsyncEventDesc { element, event_type, ..Default::default() };
            writer.write_all(record.as_bytes()).unwrap();
        };
        let is_readable =
            || poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], 0_u8) == Ok(1);
        events.add(7, Subject::Qp(a));
        [a, b].into_iter().for_each(|id| events.expect_last_wqe(QpId::from_bits(id)));
        // A plain queue pair, a CQ and an SRQ, whose ids can be equal.
        for (handle, subject) in [(1, Subject::Qp(3)), (2, Subject::Cq(3)), (3, Subject::Srq(3))] {
            events.add(handle, subject);
        }
        raise(event::QP_ACCESS_ERR, 3);
        raise(event::CQ_ERR, 3);
        raise(event::SRQ_LIMIT_REACHED, 3);

        raise(event::SRQ_LIMIT_REACHED, a);
        raise(event::QP_LAST_WQE_REACHED, b);
        raise(event::QP_LAST_WQE_REACHED, b);
        assert!(!events.await_last_wqe(QpId::from_bits(a)));
        raise(event::QP_LAST_WQE_REACHED, a);
        assert!(events.await_last_wqe(QpId::from_bits(a)));
        let refusal = || Err(Error::new(crate::ErrorKind::DeviceFailed, "planted"));
        assert!(events.destroy(1, refusal).is_err() && events.destroy(2, refusal).is_err());
        [7, 1, 3].into_iter().for_each(|handle| events.destroy(handle, || Ok(())).unwrap());
        assert!(is_readable());
        let rest = std::iter::from_fn(|| events.take().unwrap());
        let rest = Vec::from_iter(rest.map(|record| (record.event_type, record.element)));
        assert_eq!(
            rest,
            [(event::CQ_ERR, 3), (event::SRQ_LIMIT_REACHED, a), (event::QP_LAST_WQE_REACHED, b)]
        );
        assert!(!is_readable());
    }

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
