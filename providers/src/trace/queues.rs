//! Queues that log what passes through them.
//!
//! For a NIC that is the entry in its ring, decoded. The other devices have no vendor's format, so
//! it is the request or the completion as the provider has it.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Output, describe, doorbells};
use crate::Result;
use crate::dispatch::{AnyCompletionRing, AnySharedQueue, AnyWorkQueues};
use crate::dump::Dump;
use crate::provider::{
    CompletionRing, Cqe, CqeKind, Destination, Handle, NewQp, NewSrq, Path, QpInit, Queue,
    RingCursor, SharedQueue, WorkQueues, Wqe,
};
use crate::verbs::{CqId, Data, QpId, Sge, SrqId, Status};

pub(crate) struct Queues {
    inner: AnyWorkQueues,
    subject: String,
    output: &'static Output,
}

impl Queues {
    pub fn inner(&self) -> &AnyWorkQueues {
        &self.inner
    }

    /// Logs the entry that `write` adds to `queue`, and then the doorbells that it rings.
    fn write(
        &mut self,
        queue: Queue,
        request: impl FnOnce() -> String,
        write: impl FnOnce(&mut AnyWorkQueues) -> u32,
    ) -> u32 {
        let cursor = self.inner.cursor(queue);
        let position = write(&mut self.inner);
        let entry = match cursor {
            // SAFETY: the queue is `self.inner`.
            Some(cursor) => unsafe { describe(&cursor) },
            None => format!("wqe: {} position={position:#x}", request()),
        };
        let rung = doorbells(cursor.map(|cursor| cursor.format));
        self.output.log(&self.subject, [entry].into_iter().chain(rung));
        position
    }
}

fn request(Wqe { operation, signaled, len, remote, immediate, .. }: Wqe) -> String {
    let (address, key, signaled) = (remote.address, remote.key, u8::from(signaled));
    format!(
        "{operation:?}: signaled={signaled} len={len:#x} raddr={address:#x} rkey={key:#x} \
         imm={immediate:#x}"
    )
}

fn datagram(Wqe { operation, signaled, len, immediate, .. }: Wqe, to: &Destination) -> String {
    let (Destination { number, qkey, ah_number, .. }, signaled) = (to, u8::from(signaled));
    format!(
        "{operation:?}: signaled={signaled} len={len:#x} ah={ah_number:#x} dqpn={number:#x} \
         qkey={qkey:#x} imm={immediate:#x}"
    )
}

impl WorkQueues for Queues {
    fn connected(&mut self, path: &Path) {
        self.inner.connected(path);
    }

    #[inline(never)]
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        self.write(Queue::Send, || request(wqe), |inner| unsafe { inner.write_send(wqe, data) })
    }

    #[inline(never)]
    fn ring_send(&mut self) {
        self.inner.ring_send();
        let format = self.inner.cursor(Queue::Send).map(|cursor| cursor.format);
        self.output.log(&self.subject, doorbells(format));
    }

    #[inline(never)]
    unsafe fn post_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        self.write(Queue::Send, || request(wqe), |inner| unsafe { inner.post_send(wqe, data) })
    }

    #[inline(never)]
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        self.write(
            Queue::Send,
            || datagram(wqe, to),
            |it| unsafe { it.write_datagram(wqe, to, data) },
        )
    }

    #[inline(never)]
    unsafe fn post_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        self.write(
            Queue::Send,
            || datagram(wqe, to),
            |it| unsafe { it.post_datagram(wqe, to, data) },
        )
    }

    #[inline(never)]
    unsafe fn post_receive(&mut self, data: Data<'_>, len: u32) -> u32 {
        let request = || format!("Receive: len={len:#x}");
        // SAFETY: the caller's promise is passed on.
        self.write(Queue::Receive, request, |inner| unsafe { inner.post_receive(data, len) })
    }

    fn can_reset(&self) -> bool {
        self.inner.can_reset()
    }

    fn reset(&mut self) {
        self.inner.reset();
        self.output.log(&self.subject, ["reset".into()]);
    }

    fn status_of_flushed(&self, position: u32) -> Status {
        self.inner.status_of_flushed(position)
    }

    fn stops_dma_in_error_state(&self) -> bool {
        self.inner.stops_dma_in_error_state()
    }

    fn cursor(&self, queue: Queue) -> Option<RingCursor> {
        self.inner.cursor(queue)
    }

    fn dump(&self, to: &mut Dump) {
        self.inner.dump(to);
    }
}

pub(crate) struct Srq {
    inner: AnySharedQueue,
    subject: String,
    output: &'static Output,
}

impl SharedQueue for Srq {
    #[inline(never)]
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>) {
        let cursor = self.inner.cursor(position);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.post(position, sge) };
        let entry = match cursor {
            // SAFETY: the queue is `self.inner`.
            Some(cursor) => unsafe { describe(&cursor) },
            None => format!("wqe: Receive: len={:#x} position={position:#x}", sge.len),
        };
        let rung = doorbells(cursor.map(|cursor| cursor.format));
        self.output.log(&self.subject, [entry].into_iter().chain(rung));
    }

    fn release(&mut self, position: u32) {
        self.inner.release(position);
    }

    fn dump(&self, to: &mut Dump) {
        self.inner.dump(to);
    }
}

pub(crate) struct Cq {
    inner: AnyCompletionRing,
    device: String,
    subject: String,
    output: &'static Output,
    /// The queue pairs' numbers, by [`QpId::index`].
    numbers: Vec<u32>,
}

impl Cq {
    /// `inner` itself, unless there is a trace.
    pub fn wrap(inner: AnyCompletionRing, device: &str, id: CqId) -> AnyCompletionRing {
        let Ok(Some(output)) = Output::get() else { return inner };
        let (device, subject) = (device.to_owned(), format!("{device} cq={}", id.0));
        let cq = Self { inner, device, subject, output, numbers: Vec::new() };
        AnyCompletionRing::Traced(Box::new(cq))
    }

    /// Logs the entries that `call` moves past, and then the doorbells that it rings.
    ///
    /// The NIC cannot have reused them yet, as the ring has room for all outstanding requests.
    fn watch<T>(&mut self, call: impl FnOnce(&mut AnyCompletionRing) -> T) -> T {
        let before = self.inner.cursor();
        let result = call(&mut self.inner);
        if let Some((mut cursor, after)) = before.zip(self.inner.cursor()) {
            while cursor.next != after.next {
                // SAFETY: the queue is `self.inner`.
                self.output.log(&self.subject, [unsafe { describe(&cursor) }]);
                cursor.next = (cursor.next + cursor.longest) % cursor.len;
            }
            self.output.log(&self.subject, doorbells(Some(cursor.format)));
        }
        result
    }

    fn taken(&self, cqe: Option<Cqe>) -> Option<Cqe> {
        let Cqe { qp, position, kind } = cqe?;
        let outcome = match kind {
            CqeKind::Abandoned => "the rest is flushed in software".into(),
            CqeKind::Overrun => "the ring has overrun".into(),
            _ if self.inner.cursor().is_some() => return cqe,
            CqeKind::Sent => "success".into(),
            CqeKind::Received(message) => format!("received {} bytes", message.len),
            CqeKind::Failed { status, .. } => status.to_string(),
            CqeKind::Unknown(opcode) => format!("unknown opcode {opcode:#x}"),
        };
        let number = self.numbers.get(qp as usize).copied().unwrap_or_default();
        let event = format!("cqe: {outcome}: qpn={number:#x} position={position:#x}");
        self.output.log(&self.subject, [event]);
        cqe
    }
}

impl CompletionRing for Cq {
    fn create_qp(&mut self, init: &QpInit) -> Result<NewQp> {
        let qp = self.watch(|inner| inner.create_qp(init))?;
        let (id, index) = (init.id, init.id.index());
        self.numbers.resize(self.numbers.len().max(index + 1), 0);
        self.numbers[index] = qp.number;
        let subject = format!("{} qp={:#x}", self.device, qp.number);
        let created = format!("created: index={index:#x} qp_handle={:#x}", id.to_bits());
        self.output.log(&subject, [created]);
        let queues = Queues { inner: qp.queues, subject, output: self.output };
        Ok(NewQp { queues: AnyWorkQueues::Traced(Box::new(queues)), ..qp })
    }

    fn create_srq(&mut self, pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq> {
        let srq = self.watch(|inner| inner.create_srq(pd, id, depth))?;
        let subject = format!("{} srq={:#x}", self.device, srq.handle);
        let queue = Srq { inner: srq.queue, subject, output: self.output };
        Ok(NewSrq { queue: AnySharedQueue::Traced(Box::new(queue)), ..srq })
    }

    fn forget_srq(&mut self, id: SrqId) {
        self.watch(|inner| inner.forget_srq(id));
    }

    fn forget_qp(&mut self, id: QpId) {
        self.watch(|inner| inner.forget_qp(id));
    }

    fn reuse_id(&mut self, id: QpId) {
        self.inner.reuse_id(id);
    }

    #[inline(never)]
    fn next(&mut self) -> Option<Cqe> {
        let cqe = self.watch(CompletionRing::next);
        self.taken(cqe)
    }

    fn next_waiting(&mut self) -> Option<Cqe> {
        let cqe = self.watch(CompletionRing::next_waiting);
        self.taken(cqe)
    }

    fn moved_packets(&mut self) -> bool {
        self.inner.moved_packets()
    }

    fn arm(&mut self, solicited_only: bool) -> Result<()> {
        self.watch(|inner| inner.arm(solicited_only))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.inner.fd()
    }

    fn sleep(&mut self, timeout: Duration) -> Result<Option<Cqe>> {
        self.watch(|inner| inner.sleep(timeout)).map(|cqe| self.taken(cqe))
    }

    fn cursor(&self) -> Option<RingCursor> {
        self.inner.cursor()
    }

    fn dump(&self, to: &mut Dump) {
        self.inner.dump(to);
    }
}
