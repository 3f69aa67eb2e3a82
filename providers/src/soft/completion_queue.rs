//! Completion queues. Finding one empty is what drives the device.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bellpull_base::os::Notifier;

use super::context::Context;
use super::{Queues, Srq};
use crate::Result;
use crate::dump::Dump;
use crate::provider::{CompletionRing, Cqe, Handle, NewQp, NewSrq, QpInit};
use crate::sync::{ArrayQueue, AtomicBool, AtomicU8, fence};
use crate::verbs::{CqId, SrqId};

const UNARMED: u8 = 0;
const ARMED_FOR_SOLICITED: u8 = 1;
const ARMED_FOR_ALL: u8 = 2;

/// What the owner and the device share.
#[derive(Debug)]
pub(super) struct Completions {
    pub id: CqId,
    entries: ArrayQueue<Cqe>,
    armed: AtomicU8,
    overran: AtomicBool,
    notifier: Notifier,
}

impl Completions {
    pub fn new(id: CqId, depth: u32) -> Result<Self> {
        let (entries, notifier) = (ArrayQueue::new(depth as usize), Notifier::new()?);
        Ok(Self { id, entries, armed: UNARMED.into(), overran: false.into(), notifier })
    }

    /// As the device, adds an entry. Returns false if it is lost, as all are after an overrun: a
    /// later one would vouch for the requests whose entries are missing.
    #[inline]
    pub fn push(&self, cqe: Cqe, solicited: bool) -> bool {
        if self.has_overrun() || self.entries.push(cqe).is_err() {
            self.overran.store(true, Relaxed);
            return false;
        }
        // With the fence in `arm`: the owner's next look finds this entry, or we see the arming.
        fence(SeqCst);
        let needed = if solicited { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL };
        if self.armed.load(Relaxed) >= needed && self.armed.swap(UNARMED, SeqCst) != UNARMED {
            self.notifier.notify();
        }
        true
    }

    #[inline]
    pub fn has_overrun(&self) -> bool {
        self.overran.load(Relaxed)
    }

    #[inline]
    pub fn pop(&self) -> Option<Cqe> {
        // Finding it empty by `pop` would cost a fence.
        if self.entries.is_empty() { None } else { self.entries.pop() }
    }

    /// As the owner, asks for the descriptor to be raised by the next entry.
    pub fn arm(&self, solicited_only: bool) {
        self.notifier.clear();
        self.armed.store(if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL }, Relaxed);
        fence(SeqCst);
    }
}

impl AsFd for Completions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

pub(crate) struct Cq {
    completions: Arc<Completions>,
    context: Arc<Context>,
    pub(super) handle: Handle,
    /// The device's count, when it was last asked for.
    busy_steps: u32,
}

impl Cq {
    pub(super) fn create(context: &Arc<Context>, id: CqId, depth: u32) -> Result<Self> {
        let completions = Arc::new(Completions::new(id, depth)?);
        let handle = context.lock()?.host_mut().cqs.insert(id) as Handle;
        Ok(Self { completions, context: context.clone(), handle, busy_steps: 0 })
    }
}

impl CompletionRing for Cq {
    fn create_srq(&mut self, _pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq> {
        Srq::create(&self.context, id, depth)
    }

    fn create_qp(&mut self, init: &QpInit) -> Result<NewQp> {
        Queues::create(&self.context, &self.completions, init)
    }

    #[inline(never)]
    fn next(&mut self) -> Option<Cqe> {
        let (completions, device) = (&*self.completions, &self.context.device);
        if device.is_inherited() {
            return None;
        }
        completions.pop().or_else(|| {
            device.poll();
            let cqe = completions.pop();
            // Whoever finds an armed queue empty is about to sleep on its descriptor.
            if cqe.is_none() && completions.armed.load(Relaxed) != UNARMED {
                device.hand_over();
            }
            cqe
        })
    }

    fn next_waiting(&mut self) -> Option<Cqe> {
        if self.context.device.is_inherited() { None } else { self.completions.pop() }
    }

    fn moved_packets(&mut self) -> bool {
        let busy_steps = self.context.device.busy_steps();
        std::mem::replace(&mut self.busy_steps, busy_steps) != busy_steps
    }

    fn arm(&mut self, solicited_only: bool) -> Result<()> {
        self.context.check_process().map(|()| self.completions.arm(solicited_only))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }

    fn sleep(&mut self, timeout: Duration) -> Result<Option<Cqe>> {
        self.context.check_process()?;
        let is_ready = |completions: &Completions| !completions.entries.is_empty();
        let left = self.context.device.linger(timeout, || is_ready(&self.completions));
        if !is_ready(&self.completions) && !left.is_zero() {
            self.arm(false)?;
            if !is_ready(&self.completions) {
                self.context.device.sleep(self.fd(), left);
            }
        }
        Ok(self.completions.pop())
    }

    fn dump(&self, to: &mut Dump) {
        let entries = &self.completions.entries;
        let (size, unread, overran) =
            (entries.capacity(), entries.len(), self.completions.has_overrun());
        to.line(format_args!(
            "soft completion ring: {size} entries, {unread} unread, overrun: {overran}"
        ));
    }
}
