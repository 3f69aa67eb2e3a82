//! A queue pair, as its owner sees it.

use std::sync::Arc;

use bellpull_base::{ErrorExt, error};
use bellpull_roce::{GsoBatch, QpConfig, Rights};

use super::completion_queue::Completions;
use super::context::{Context, MAX_QUEUE_PAIRS};
use super::host::Qp;
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use crate::dispatch::AnyWorkQueues;
use crate::dump::Dump;
use crate::provider::{Destination, Handle, NewQp, QpInit, WorkQueues, Wqe};
use crate::verbs::Data;
use crate::{Error, Result};

/// What the owner and the device share.
#[derive(Debug)]
pub(super) struct Rings {
    pub send: SendQueue,
    pub receive: ReceiveQueue,
}

impl Rings {
    /// As the device, while the owner waits: empties both.
    pub fn reset(&self) {
        self.send.0.publish(0);
        self.receive.reset();
    }
}

pub(crate) struct Queues {
    rings: Arc<Rings>,
    /// The positions of the next send and the next receive.
    send_head: u32,
    receive_head: u32,
    /// `send_head` when the doorbell last rang.
    rung_at: u32,
    /// How many requests wait behind a doorbell that the device has not heard.
    unheard: u32,
    handle: Handle,
    context: Arc<Context>,
}

impl Queues {
    pub(super) fn create(
        context: &Arc<Context>,
        completions: &Arc<Completions>,
        &QpInit { pd: domain, id, ref limits, srq, .. }: &QpInit,
    ) -> Result<NewQp> {
        let (send, receive) = (SendQueue::new(limits)?, ReceiveQueue::new(limits)?);
        let (send_positions, receive_positions) = (send.0.entries(), receive.ring.entries());
        let rings = Arc::new(Rings { send, receive });

        let mut nic = context.lock()?;
        let handle = nic.host().qps.vacant_key() as Handle;
        if handle >= MAX_QUEUE_PAIRS {
            return Err(error!(Exhausted, "all of its {MAX_QUEUE_PAIRS} queue pairs are in use")
                .remedy("destroy some, or open the device again"));
        }
        let recv_depth = srq.is_none().then_some(limits.receive_depth);
        let config = QpConfig { send_depth: limits.send_depth, recv_depth };
        let number = nic
            .create_qp(handle, config, 24)
            .map_err(|cause| Error::os("create a queue pair", cause))?;
        nic.host_mut().qps.insert(Qp {
            id,
            number,
            domain,
            rights: Rights::default(),
            rings: rings.clone(),
            receive_tail: 0,
            srq,
            completions: completions.clone(),
        });

        let context = context.clone();
        let queues =
            Self { rings, send_head: 0, receive_head: 0, rung_at: 0, unheard: 0, handle, context };
        let queues = AnyWorkQueues::Soft(queues);
        Ok(NewQp { handle, number, queues, send_positions, receive_positions })
    }

    pub fn has_unrung_sends(&self) -> bool {
        self.rung_at != self.send_head
    }

    #[inline]
    fn advance_send(&mut self) -> u32 {
        let position = self.send_head;
        self.send_head = position.wrapping_add(1);
        position
    }

    /// Returns whether the device had heard every earlier ring.
    #[inline]
    fn ring(&self) -> bool {
        let Context { device, doorbells, .. } = &*self.context;
        let is_news = !device.is_inherited() && doorbells.ring(self.handle);
        if is_news {
            device.kick();
        }
        is_news
    }
}

impl WorkQueues for Queues {
    #[inline(never)]
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        let position = self.advance_send();
        self.rings.send.write(position, wqe, data);
        position
    }

    #[inline(never)]
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        let position = self.advance_send();
        self.rings.send.write_datagram(position, wqe, to, data);
        position
    }

    /// Requests wait for the next poll, so that many can leave in one system call. Once they would
    /// fill that call, there is nothing more to gain.
    #[inline(never)]
    fn ring_send(&mut self) {
        self.rings.send.0.publish(self.send_head);
        let written = self.send_head.wrapping_sub(self.rung_at);
        self.rung_at = self.send_head;
        self.unheard = written + if self.ring() { 0 } else { self.unheard };
        if self.unheard as usize >= GsoBatch::MAX_PACKETS {
            self.unheard = 0;
            self.context.device.poll();
        }
    }

    #[inline(never)]
    unsafe fn post_receive(&mut self, data: Data<'_>, _len: u32) -> u32 {
        let position = self.receive_head;
        self.receive_head = position.wrapping_add(1);
        if self.rings.receive.post(position, data.segments()) {
            self.ring();
        }
        position
    }

    fn reset(&mut self) {
        (self.send_head, self.receive_head, self.rung_at, self.unheard) = (0, 0, 0, 0);
    }

    fn dump(&self, to: &mut Dump) {
        self.rings.send.0.dump("send", self.send_head, to);
        self.rings.receive.ring.dump("receive", self.receive_head, to);
    }
}
