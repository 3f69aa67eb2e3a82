//! Reading CQEs.
//!
//! The NIC writes each entry with the phase of its lap, so nothing needs clearing. An entry that
//! stands for several completions stays in the ring until the last of them has been taken.
//!
//! The NIC flushes nothing. It ends a failed queue pair with a terminal entry, which is passed on
//! as [`CqeKind::Abandoned`]. In case that entry never comes, any other sign of failure goes into
//! an inbox, and has the same effect as soon as the ring is empty.
//!
//! bnxt_re never reports an overrun. But the NIC can only lose an entry when the ring is full, and
//! a caller that keeps within the queue's depth never fills it. So each doorbell looks whether the
//! NIC had used all the room that the doorbell before gave it, and if so the queue is given up.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bellpull_base::{error, log};
use bellpull_hw_specs::bnxt::{
    self as abi, CqBase, NO_CONS_IDX, cqe_type, db_type, req_status, res_status,
};
use zerocopy::IntoBytes;

use super::context::Context;
use super::cursor::Cursor;
use super::doorbell::Doorbell;
use super::entry::Entry;
use super::send_errors::SendErrors;
use super::shape::doorbell_interval;
use super::toggle::Toggle;
use super::tracker::Tracker;
use super::{Queues, Srq};
use crate::Result;
use crate::dump::Dump;
use crate::mmio::barrier;
use crate::pages::Pages;
use crate::provider::{
    CompletionRing, Control, Cqe, CqeKind, FastPoll, Handle, Message, NewQp, NewSrq, QpInit, Queue,
    RingCursor,
};
use crate::uverbs::{Channel, Inbox};
use crate::verbs::{CqId, QpId, SrqId, Status};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Overrun {
    No,
    /// The caller hears of it after the entries that are still in the ring.
    Unreported,
    Reported,
}

pub(crate) struct Cq {
    cursor: Cursor,
    /// By [`QpId::index`].
    trackers: Vec<Option<Tracker>>,
    /// How many sends and receives each queue pair can have outstanding.
    capacities: HashMap<QpId, u32>,
    /// The same for each shared receive queue.
    shared_capacities: HashMap<SrqId, u32>,
    failed: Arc<Inbox>,
    doorbell: Doorbell,
    /// How many entries may be read before the NIC hears of it.
    interval: u32,
    depth: u32,
    overrun: Overrun,
    /// Whether its queue pairs can fill the ring to the last place, but no further.
    fits_exactly: bool,
    send_errors: Arc<SendErrors>,
    toggle: Option<Toggle>,
    pub(super) handle: Handle,
    channel: Channel,
    context: Arc<Context>,
    memory: Arc<Pages>,
}

// SAFETY: the pointers are into mappings that move with them. The queue pairs whose rings the
// trackers read belong to the same completion queue, and so to the same thread.
unsafe impl Send for Cq {}

impl Cq {
    pub(super) fn create(context: &Arc<Context>, id: CqId, depth: u32) -> Result<Self> {
        let (uverbs, requested) = (&context.uverbs, 2 * depth);
        let doorbell = context.doorbell_page()?.doorbell(db_type::CQ)?;
        let entries = context.rules.completion_entries(requested);
        let memory = Arc::new(Pages::ring(entries as usize * size_of::<CqBase>())?);
        let cq_va = memory.as_ptr().expose_provenance() as u64;
        let request = abi::CqReq { cq_va, cq_handle: id.0, comp_mask: 0 };
        let mut response = abi::CqResp::default();
        // SAFETY: `memory` is dropped only after the queue is destroyed, here or by its owner.
        let (handle, channel) = unsafe {
            let (request, response) = (request.as_bytes(), response.as_mut_bytes());
            uverbs.create_cq(id, requested, memory.len(), None, request, response)
        }?;
        let has_toggle = response.comp_mask & abi::CQ_TOGGLE_PAGE_SUPPORT != 0;
        let toggle = match has_toggle.then(|| Toggle::map(uverbs, response.cqid)).transpose() {
            Ok(toggle) => toggle,
            Err(error) => {
                if let Err(error) = uverbs.destroy_cq(handle) {
                    log!(WARN, %error, "leaking a completion queue");
                    std::mem::forget(memory);
                }
                return Err(error);
            }
        };
        let mut cq = Self {
            cursor: Cursor::new(memory.as_ptr().cast(), entries, response.phase),
            trackers: Vec::new(),
            capacities: HashMap::new(),
            shared_capacities: HashMap::new(),
            failed: Arc::default(),
            doorbell: doorbell.named(response.cqid),
            interval: 1,
            depth,
            overrun: Overrun::No,
            fits_exactly: false,
            send_errors: Arc::new(SendErrors::new(memory.clone())),
            toggle,
            handle,
            channel,
            context: context.clone(),
            memory,
        };
        cq.choose_interval();
        Ok(cq)
    }

    fn choose_interval(&mut self) {
        let (entries, qps) = (self.cursor.entries(), self.capacities.len() as u32);
        let capacities = self.capacities.values().chain(self.shared_capacities.values());
        let requests = || capacities.copied().map(u64::from).sum::<u64>();
        self.interval = doorbell_interval(entries, self.depth, qps);
        self.fits_exactly = self.depth + qps + 1 == entries && requests() <= self.depth.into();
        self.settle();
    }

    #[inline(always)]
    fn consume(&mut self) {
        if self.cursor.step() {
            self.settle();
        }
    }

    #[cold]
    #[inline(never)]
    fn settle(&mut self) {
        if self.cursor.settle(self.interval) {
            self.doorbell.ring(self.cursor.index());
            self.look_for_overrun();
        }
    }

    /// Must follow each doorbell.
    fn look_for_overrun(&mut self) {
        let (last, phase) = self.cursor.note_doorbell();
        // SAFETY: the cursor gives entries of the ring, which `self` keeps.
        let was_full = unsafe { Entry::latest(last) }.of_lap(phase).is_some();
        if was_full && !self.fits_exactly && self.overrun == Overrun::No {
            self.overrun = Overrun::Unreported;
            self.failed.alert();
            // Any of them may have lost an entry, and none will get another.
            self.trackers.iter().flatten().for_each(|tracker| self.failed.put(tracker.id));
        }
    }

    /// The entry at the cursor, if the NIC has written it.
    #[inline(always)]
    fn peek(&self) -> Option<Entry> {
        // SAFETY: the cursor is at an entry of the ring, which `self` keeps.
        let entry = unsafe { Entry::latest(self.cursor.entry()) }.of_lap(self.cursor.phase())?;
        barrier::from_device();
        Some(entry)
    }

    /// `None` for a queue pair that is gone, since destroying one can itself leave an entry.
    #[inline(always)]
    fn tracker(&mut self, id: QpId) -> Option<&mut Tracker> {
        self.trackers.get_mut(id.index())?.as_mut().filter(|tracker| tracker.id == id)
    }

    /// The entry's next completion, and whether that is its last.
    fn send_entry(&mut self, entry: Entry) -> (Option<Cqe>, bool) {
        let (id, reported) = entry.progress();
        let Some(tracker) = self.tracker(id).filter(|tracker| !tracker.is_halted()) else {
            return (None, true);
        };
        if entry.status() == req_status::OK {
            return match tracker.distance(reported) {
                Some(0) => (None, true),
                Some(distance) => {
                    let (position, passed) = tracker.pass(distance);
                    (Some(sent(id, position)), passed == distance)
                }
                None => (Some(unknown(entry.kind())), true),
            };
        }
        // If the entry makes no sense, the oldest request takes the blame.
        if let Some(earlier @ 1..) = tracker.before_failure(reported) {
            return (Some(sent(id, tracker.pass(earlier).0)), false);
        }
        let position = tracker.halt();
        self.failed.put(id);
        let (status, vendor_error) = (send_status(entry.status()), entry.status().into());
        self.send_errors.note_polled(id, status);
        let kind = CqeKind::Failed { queue: Queue::Send, status, vendor_error };
        (Some(Cqe { qp: id.tag(), position, kind }), true)
    }

    /// What a receive entry names, unless it comes too late.
    #[inline(always)]
    fn awaited_receive(&mut self, entry: Entry) -> Option<(QpId, u32, bool)> {
        let named @ (id, _, is_shared) = entry.receive();
        // Software cannot flush a shared receive, as only this entry tells which the NIC had taken.
        self.tracker(id).filter(|tracker| !tracker.is_abandoned() || is_shared).map(|_| named)
    }

    fn receive_entry(&mut self, entry: Entry) -> Option<Cqe> {
        let (id, position, is_shared) = self.awaited_receive(entry)?;
        let kind = if entry.status() == res_status::OK {
            CqeKind::Received(entry.message())
        } else {
            self.failed.put(id);
            let (status, vendor_error) = match receive_status(entry.status()) {
                Some(status) => (status, entry.status().into()),
                None if is_shared => (Status::Flushed, 0),
                None => return None,
            };
            CqeKind::Failed { queue: Queue::Receive, status, vendor_error }
        };
        Some(Cqe { qp: id.tag(), position, kind })
    }

    /// First the sends that it reports as done, then the end of the queue pair.
    fn terminal_entry(&mut self, entry: Entry) -> (Option<Cqe>, bool) {
        let (id, reported) = entry.progress();
        let Some(tracker) = self.tracker(id) else { return (None, true) };
        match tracker.distance(reported).filter(|_| reported != NO_CONS_IDX) {
            Some(distance @ 1..) => (Some(sent(id, tracker.pass(distance).0)), false),
            _ => (Some(abandon(tracker)), true),
        }
    }
}

impl CompletionRing for Cq {
    fn create_srq(&mut self, pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq> {
        let srq = Srq::create(&self.context, (pd, id), depth)?;
        self.shared_capacities.insert(id, depth);
        self.choose_interval();
        Ok(srq)
    }

    fn forget_srq(&mut self, id: SrqId) {
        self.shared_capacities.remove(&id);
        self.choose_interval();
    }

    fn create_qp(&mut self, init @ &QpInit { id, limits, .. }: &QpInit) -> Result<NewQp> {
        if self.overrun != Overrun::No {
            return Err(error!(DeviceFailed, "the completion queue has overrun; create another"));
        }
        let (qp, tracker) = Queues::create(&self.context, self.handle, init)?;
        self.context.uverbs.watch(qp.handle, id, self.failed.clone(), self.send_errors.clone());
        let index = id.index();
        self.trackers.resize_with(self.trackers.len().max(index + 1), || None);
        self.trackers[index] = Some(tracker);
        self.capacities.insert(id, limits.send_depth + limits.receive_depth);
        self.choose_interval();
        Ok(qp)
    }

    fn forget_qp(&mut self, id: QpId) {
        if let Some(tracker) = self.trackers.get_mut(id.index()) {
            *tracker = None;
        }
        self.capacities.remove(&id);
        self.send_errors.forget(id);
        self.choose_interval();
    }

    fn reuse_id(&mut self, id: QpId) {
        self.failed.remove(id);
        self.send_errors.disown(id);
    }

    #[inline(always)]
    fn poll_fast(&mut self) -> FastPoll {
        let Some(entry) = self.peek() else {
            return if self.failed.is_empty() { FastPoll::Empty } else { FastPoll::Other };
        };
        if entry.kind() != cqe_type::REQ || entry.status() != req_status::OK {
            return FastPoll::Other;
        }
        let (id, reported) = entry.progress();
        let passed = self.tracker(id).and_then(|tracker| tracker.pass_quickly(reported));
        let Some((position, spent)) = passed else { return FastPoll::Other };
        if spent {
            self.consume();
        }
        FastPoll::Sent { qp: id.tag(), position }
    }

    #[inline(always)]
    fn next_received(&mut self) -> Option<(u32, u32, Message)> {
        let entry = self.peek()?;
        let is_receive = matches!(entry.kind(), cqe_type::RES_RC | cqe_type::RES_UD);
        if !is_receive || entry.status() != res_status::OK {
            return None;
        }
        let (id, position, _) = self.awaited_receive(entry)?;
        let message = entry.message();
        self.consume();
        Some((id.tag(), position, message))
    }

    fn next(&mut self) -> Option<Cqe> {
        for _ in 0..self.cursor.entries() {
            let Some(entry) = self.peek() else {
                if self.overrun == Overrun::Unreported {
                    self.overrun = Overrun::Reported;
                    return Some(Cqe { qp: 0, position: 0, kind: CqeKind::Overrun });
                }
                let id = self.failed.take()?;
                match self.tracker(id) {
                    Some(tracker) => return Some(abandon(tracker)),
                    None => continue,
                }
            };
            let (cqe, spent) = match entry.kind() {
                cqe_type::REQ => self.send_entry(entry),
                cqe_type::RES_RC | cqe_type::RES_UD => (self.receive_entry(entry), true),
                cqe_type::TERMINAL => self.terminal_entry(entry),
                cqe_type::NO_OP => (None, true),
                kind => (Some(unknown(kind)), true),
            };
            if spent {
                self.consume();
            }
            if cqe.is_some() {
                return cqe;
            }
        }
        None
    }

    fn arm(&mut self, solicited_only: bool) -> Result<()> {
        // The kernel stores the toggle before it raises the event, so it is read after the events.
        self.channel.drain()?;
        let toggle = self.toggle.as_ref().map_or(0, Toggle::get);
        let kind = if solicited_only { db_type::CQ_ARMSE } else { db_type::CQ_ARMALL };
        self.doorbell.arm(kind, self.cursor.index(), toggle);
        self.look_for_overrun();
        Ok(())
    }

    fn cursor(&self) -> Option<RingCursor> {
        Some(self.cursor.for_trace())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn dump(&self, to: &mut Dump) {
        let (cursor, ring) = (&self.cursor, self.memory.as_ptr());
        let (entries, index, phase) = (cursor.entries() as usize, cursor.index(), cursor.phase());
        to.line(format_args!(
            "bnxt completion ring: {entries} entries, read to index {index:#x}, phase {phase}"
        ));
        to.ring(
            &self.memory,
            ring,
            entries * size_of::<CqBase>(),
            cursor.entry().addr() - ring.addr(),
        );
    }
}

fn sent(id: QpId, position: u32) -> Cqe {
    Cqe { qp: id.tag(), position, kind: CqeKind::Sent }
}

fn abandon(tracker: &mut Tracker) -> Cqe {
    Cqe { qp: tracker.id.tag(), position: tracker.abandon(), kind: CqeKind::Abandoned }
}

fn unknown(kind: u8) -> Cqe {
    Cqe { qp: 0, position: 0, kind: CqeKind::Unknown((kind >> 1).into()) }
}

pub(crate) fn send_status(code: u8) -> Status {
    match code {
        req_status::BAD_RESPONSE_ERR => Status::BadResponse,
        req_status::LOCAL_LENGTH_ERR => Status::LocalLength,
        req_status::LOCAL_QP_OPERATION_ERR => Status::LocalOperation,
        req_status::LOCAL_PROTECTION_ERR => Status::LocalProtection,
        req_status::REMOTE_INVALID_REQUEST_ERR => Status::RemoteInvalidRequest,
        req_status::REMOTE_ACCESS_ERR => Status::RemoteAccess,
        req_status::REMOTE_OPERATION_ERR => Status::RemoteOperation,
        req_status::RNR_NAK_RETRY_CNT_ERR => Status::RnrRetriesExceeded,
        req_status::TRANSPORT_RETRY_CNT_ERR => Status::RetriesExceeded,
        req_status::WORK_REQUEST_FLUSHED_ERR => Status::Flushed,
        _ => Status::Fatal,
    }
}

/// `None` for a flush, which is left to software so that all receives end alike.
pub(crate) fn receive_status(code: u8) -> Option<Status> {
    Some(match code {
        res_status::LOCAL_ACCESS_ERROR => Status::LocalAccess,
        res_status::LOCAL_LENGTH_ERR => Status::LocalLength,
        res_status::LOCAL_PROTECTION_ERR => Status::LocalProtection,
        res_status::LOCAL_QP_OPERATION_ERR => Status::LocalOperation,
        res_status::REMOTE_INVALID_REQUEST_ERR => Status::RemoteInvalidRequest,
        res_status::WORK_REQUEST_FLUSHED_ERR | res_status::HW_FLUSH_ERR => return None,
        _ => Status::Fatal,
    })
}
