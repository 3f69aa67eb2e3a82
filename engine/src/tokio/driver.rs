//! What lies behind a [`SharedWorker`](super::SharedWorker): the worker under a lock, the tasks that
//! wait on it, and the task that drives it.
//!
//! A task looks for what it awaits with the lock held. If that is not there, it takes a [`Wake`]
//! before it lets go, so nothing can come in between. Whoever has had the lock then wakes the tasks
//! whose waits are over, and no others.
//!
//! | A task that waits for | is woken by |
//! |---|---|
//! | a request | its [`Event::Ended`], with an id that stands for its slot |
//! | an event or a message | its turn: one task is called for each |
//! | anything else | a condition, which the driver tests |

use std::future::{Future, poll_fn};
use std::ops::{Deref, DerefMut};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Poll;
use std::time::Instant;

use ::tokio::sync::Notify;
use ::tokio::sync::futures::OwnedNotified;
use bellpull_base::os::Process;
use bellpull_base::{clock, error};

use super::readiness::Readiness;
use crate::{Error, Event, Outcome, Request, Result, Worker, lock};

/// The ids from here on stand for slots.
const FIRST_SLOT_ID: u64 = 1 << 63;

/// It ends when its task should look again. Dropping it passes a turn on to another task.
pub(super) type Wake = OwnedNotified;

pub(super) struct Shared {
    state: Mutex<State>,
    /// Ends the driver's sleep.
    alarm: Arc<Notify>,
    process: Process,
}

pub(super) struct State {
    pub worker: Worker,
    /// By slot.
    ends: Vec<Arc<Notify>>,
    /// Scratch space for the slots that have ended.
    ended: Vec<u64>,
    /// The next event. It is taken from the worker early, since there is no other way to look.
    event: Option<Event>,
    event_takers: Line,
    receivers: Line,
    conditions: Vec<(Condition, Arc<Notify>)>,
    driver: Driver,
}

type Condition = Box<dyn FnMut(&mut Worker) -> bool + Send>;

/// The tasks that wait for things of which each goes to only one of them.
#[derive(Default)]
struct Line {
    tasks: Arc<Notify>,
    /// One of them has been called, and none has looked since.
    has_called: bool,
}

enum Driver {
    /// It has had something to do since it last read the clock.
    Busy,
    IdleSince(Instant),
    /// It has armed the worker, and must do so again if anybody uses that.
    Asleep,
    Stopped(Error),
}

/// A task's hold on the state.
pub(super) struct Visit<'a> {
    state: MutexGuard<'a, State>,
    alarm: &'a Notify,
}

impl Shared {
    /// Spawns the driver, which ends with the last reference to the result.
    pub fn spawn(worker: Worker) -> Result<Arc<Self>> {
        let readiness = Readiness::new(&worker)?;
        let state = Mutex::new(State {
            worker,
            ends: Vec::new(),
            ended: Vec::new(),
            event: None,
            event_takers: Line::default(),
            receivers: Line::default(),
            conditions: Vec::new(),
            driver: Driver::Busy,
        });
        let shared = Arc::new(Self { state, alarm: Arc::default(), process: Process::current() });
        ::tokio::spawn(drive(Duty(Arc::downgrade(&shared)), shared.alarm.clone(), readiness));
        Ok(shared)
    }

    pub fn visit(&self) -> Visit<'_> {
        Visit { state: lock(&self.state), alarm: &self.alarm }
    }

    /// Repeats `look` until it finds something. Each time that it does not, it says what to await.
    pub async fn until<T, W: Future>(
        &self,
        mut look: impl FnMut(&mut State) -> Result<Result<T, W>>,
    ) -> Result<T> {
        // A task whose waits are always over must not keep the thread from the others.
        ::tokio::task::coop::consume_budget().await;
        loop {
            let wake = {
                let mut state = self.visit();
                match (look(&mut state)?, &state.driver) {
                    (Ok(found), _) => return Ok(found),
                    (Err(_), Driver::Stopped(why)) => return Err(why.clone()),
                    (Err(wake), _) => wake,
                }
            };
            wake.await;
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child would wake its parent's runtime.
        if self.process.is_current() {
            self.alarm.notify_one();
        }
    }
}

/// The driver's hold on the state. If its runtime drops it, no task is left waiting for it.
struct Duty(Weak<Shared>);

impl Duty {
    fn stop(&self, why: Error) {
        if let Some(shared) = self.0.upgrade().filter(|shared| shared.process.is_current()) {
            lock(&shared.state).stop(why);
        }
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.stop(error!(Closed, "the runtime that drove the worker has shut down"));
    }
}

async fn drive(duty: Duty, alarm: Arc<Notify>, readiness: Readiness) {
    while let Some(may_sleep) = duty.0.upgrade().map(|shared| lock(&shared.state).drive()) {
        if !may_sleep {
            ::tokio::task::yield_now().await;
            continue;
        }
        let (mut changed, mut alarm) = (pin!(readiness.changed()), pin!(alarm.notified()));
        let woken = poll_fn(|context| match alarm.as_mut().poll(context) {
            Poll::Ready(()) => Poll::Ready(Ok(())),
            Poll::Pending => changed.as_mut().poll(context),
        });
        if let Err(why) = woken.await {
            return duty.stop(why);
        }
    }
}

/// Ends as soon as any of `wakes` does.
pub(super) async fn any(mut wakes: Vec<Pin<Box<Wake>>>) {
    poll_fn(|context| match wakes.iter_mut().any(|wake| wake.as_mut().poll(context).is_ready()) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await
}

impl State {
    /// A wake for the end of a request that is in flight.
    pub fn on_end<T: Outcome>(&mut self, request: &Request<T>) -> Result<Wake> {
        let slot = request.slot().0;
        self.worker.announce(request, FIRST_SLOT_ID + u64::from(slot))?;
        if self.ends.len() <= slot as usize {
            self.ends.resize_with(slot as usize + 1, Arc::default);
        }
        Ok(self.ends[slot as usize].clone().notified_owned())
    }

    /// A wake for when `condition` holds. Whatever makes it hold must also wake the worker.
    pub fn once(&mut self, condition: impl FnMut(&mut Worker) -> bool + Send + 'static) -> Wake {
        let task = Arc::<Notify>::default();
        self.conditions.push((Box::new(condition), task.clone()));
        task.notified_owned()
    }

    /// The next event, or a place in the line for one.
    pub fn take_event(&mut self) -> Result<Event, Wake> {
        let event = self.event.take().or_else(|| self.poll_event());
        self.event_takers.on_look(event)
    }

    /// Whether there is a message, or else a place in the line for one.
    pub fn expect_message(&mut self) -> Result<(), Wake> {
        self.receivers.on_look(self.worker.peek_message().map(drop))
    }

    /// The worker's next event for the application.
    fn poll_event(&mut self) -> Option<Event> {
        std::iter::from_fn(|| self.worker.poll_sources()).find(|&event| match event {
            Event::Ended(id @ FIRST_SLOT_ID..) => {
                wake_slot(&self.ends, id);
                false
            }
            _ => true,
        })
    }

    /// Wakes the tasks whose requests have ended, and one each for an event and for a message.
    fn wake_tasks(&mut self) {
        // This comes first, since it may drive the worker.
        self.event =
            self.event.filter(|&it| self.worker.still_has(it)).or_else(|| self.poll_event());
        self.event_takers.call_if(|| self.event.is_some());
        self.receivers.call_if(|| self.worker.peek_message().is_some());
        self.worker.extract_ended(|id| {
            self.ended.extend((id >= FIRST_SLOT_ID).then_some(id));
            id >= FIRST_SLOT_ID
        });
        self.ended.drain(..).rev().for_each(|id| wake_slot(&self.ends, id));
    }

    /// One turn of the driver. Tells whether it has armed the worker, and may sleep.
    fn drive(&mut self) -> bool {
        let is_busy = self.worker.progress();
        self.driver = match self.driver {
            _ if is_busy => Driver::Busy,
            Driver::IdleSince(start) if clock::since(start) < self.worker.patience() => {
                Driver::IdleSince(start)
            }
            Driver::Busy => Driver::IdleSince(clock::now()),
            _ => Driver::Asleep,
        };
        let may_sleep = matches!(self.driver, Driver::Asleep);
        match may_sleep {
            true if self.worker.watches_words() => self.worker.arm(),
            true => self.worker.prepare_to_sleep(),
            false => {}
        }
        let had_event = self.event.is_some();
        self.wake_tasks();
        self.test_conditions();
        // Finding an event may have driven the worker, which must then be armed again.
        may_sleep && had_event == self.event.is_some()
    }

    fn test_conditions(&mut self) {
        self.conditions.retain_mut(|(holds, task)| {
            let is_over = Arc::strong_count(task) == 1 || holds(&mut self.worker);
            if is_over {
                task.notify_waiters();
            }
            !is_over
        });
    }

    fn stop(&mut self, why: Error) {
        if !matches!(self.driver, Driver::Stopped(_)) {
            self.driver = Driver::Stopped(why);
        }
        let lines = [&self.event_takers.tasks, &self.receivers.tasks];
        let others = self.conditions.iter().map(|(_, task)| task);
        self.ends.iter().chain(lines).chain(others).for_each(|tasks| tasks.notify_waiters());
    }
}

fn wake_slot(ends: &[Arc<Notify>], id: u64) {
    ends.get((id - FIRST_SLOT_ID) as usize).inspect(|tasks| tasks.notify_waiters());
}

impl Line {
    /// Gives a task what it has found, or else a place.
    fn on_look<T>(&mut self, found: Option<T>) -> Result<T, Wake> {
        self.has_called = false;
        found.ok_or_else(|| self.tasks.clone().notified_owned())
    }

    fn call_if(&mut self, is_there: impl FnOnce() -> bool) {
        if !self.has_called && is_there() {
            self.has_called = true;
            self.tasks.notify_one();
        }
    }
}

impl Deref for Visit<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Visit<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.state.wake_tasks();
        match self.state.driver {
            Driver::Stopped(_) => return,
            Driver::Asleep => self.alarm.notify_one(),
            Driver::Busy | Driver::IdleSince(_) => {}
        }
        self.state.driver = Driver::Busy;
    }
}
