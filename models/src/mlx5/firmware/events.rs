//! Event queues, through which the card interrupts its driver.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bellpull_hw_specs::mlx5::ifc::{Field, create_eq_in, eqc, eqe, event};

use super::command::{Buffer, Command, Outcome, check, fill};
use super::objects::{Kind, cost_of};
use super::{Card, VECTORS};
use crate::lock;
use crate::nic::{AsyncEvent, Dma, EventSink};
use crate::pci::Interrupts;

pub(super) const LOG_MAX_ENTRIES: u32 = 22;
/// Counters of entries have 24 bits.
const COUNTER_MASK: u32 = 0xff_ffff;

#[derive(Debug)]
struct Eq {
    ring: Dma,
    uar: u32,
    vector: u32,
    /// A bit for each type of event that it takes, apart from completions.
    subscriptions: u64,
    produced: u32,
    consumed: u32,
    is_armed: bool,
}

impl Eq {
    fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed) & COUNTER_MASK
    }

    fn wants(&self, kind: u8) -> bool {
        self.subscriptions >> kind & 1 != 0
    }

    fn push(&mut self, kind: u8, fields: &[(Field, u32)], interrupts: &Interrupts) {
        let entries = (self.ring.len() / eqe::SIZE) as u32;
        if self.unread() >= entries {
            return crate::log!(ERROR, "an event of type {kind:#x} is lost, since its EQ is full");
        }
        let mut entry = [0; eqe::SIZE];
        fill(&mut entry, &[(eqe::TYPE, kind.into()), (eqe::OWNER, self.produced / entries % 2)]);
        fill(&mut entry, fields);
        let offset = (self.produced % entries) as usize * eqe::SIZE;
        self.ring.publish(offset, &entry, eqe::OWNER.bytes().start);
        self.produced = self.produced.wrapping_add(1);
        self.interrupt_if_due(interrupts);
    }

    fn interrupt_if_due(&mut self, interrupts: &Interrupts) {
        if self.unread() > 0 && std::mem::take(&mut self.is_armed) {
            interrupts.raise(self.vector);
        }
    }
}

/// All the event queues. Clones are the same queues.
#[derive(Clone, Debug)]
pub(super) struct Events {
    queues: Arc<Mutex<BTreeMap<u32, Eq>>>,
    interrupts: Interrupts,
}

impl Events {
    pub(super) fn new(interrupts: &Interrupts) -> Self {
        Self { queues: Arc::default(), interrupts: interrupts.clone() }
    }

    pub(super) fn wants(&self, kind: u8) -> bool {
        lock(&self.queues).values().any(|eq| eq.wants(kind))
    }

    /// Whether an event queue is rung through this UAR, which is then the kernel's.
    pub(super) fn has_queue_on(&self, uar: u32) -> bool {
        lock(&self.queues).values().any(|eq| eq.uar == uar)
    }

    /// Reports an event to each queue that has subscribed to its type.
    pub(super) fn broadcast(&self, kind: u8, fields: &[(Field, u32)]) {
        for eq in lock(&self.queues).values_mut().filter(|eq| eq.wants(kind)) {
            eq.push(kind, fields, &self.interrupts);
        }
    }

    /// Takes a doorbell: a queue's number, and below it how many entries have been consumed.
    pub(super) fn ring(&self, uar: u32, doorbell: u32, arms: bool) {
        let (mut queues, eqn) = (lock(&self.queues), doorbell >> 24);
        let Some(eq) = queues.get_mut(&eqn).filter(|eq| eq.uar == uar) else {
            return crate::log!(ERROR, "a doorbell names EQ {eqn:#x}, which is not of its UAR");
        };
        eq.consumed = doorbell & COUNTER_MASK;
        eq.is_armed |= arms;
        eq.interrupt_if_due(&self.interrupts);
    }

    /// Where the chip reports on the queue with this number. Only a completion queue has an `eqn`.
    pub(super) fn sink(&self, queue: u32, eqn: Option<u32>) -> Arc<dyn EventSink> {
        Arc::new(Sink { events: self.clone(), queue, eqn })
    }
}

#[derive(Debug)]
struct Sink {
    events: Events,
    queue: u32,
    eqn: Option<u32>,
}

impl EventSink for Sink {
    fn notify(&self) {
        let mut queues = lock(&self.events.queues);
        if let Some(eq) = self.eqn.and_then(|eqn| queues.get_mut(&eqn)) {
            eq.push(event::COMP, &[(eqe::QUEUE, self.queue)], &self.events.interrupts);
        }
    }

    fn raise(&self, what: AsyncEvent) {
        const OVERRUN: u32 = 1;
        let kind = match what {
            AsyncEvent::CqError => {
                let fields = [(eqe::CQ_ERR_CQN, self.queue), (eqe::CQ_ERR_SYNDROME, OVERRUN)];
                return self.events.broadcast(event::CQ_ERROR, &fields);
            }
            AsyncEvent::QpFatal => event::WQ_CATAS_ERROR,
            AsyncEvent::QpInvalidRequest => event::WQ_INVAL_REQ_ERROR,
            AsyncEvent::QpAccessError => event::WQ_ACCESS_ERROR,
            AsyncEvent::Established => event::COMM_EST,
            AsyncEvent::LastWqeReached => event::SRQ_LAST_WQE,
            AsyncEvent::SrqError => event::SRQ_CATAS_ERROR,
            AsyncEvent::SrqLimitReached => event::SRQ_RQ_LIMIT,
        };
        self.events.broadcast(kind, &[(eqe::QUEUE, self.queue)]);
    }
}

pub(super) fn create(card: &mut Card, command: Command<'_>, output: &mut [u8]) -> Outcome {
    let input = command.body(create_eq_in::SIZE)?;
    let context = create_eq_in::EQ_CONTEXT_ENTRY.of(input);
    let (log_entries, vector) = (eqc::LOG_EQ_SIZE.get(context), eqc::INTR.get(context));
    check(log_entries <= LOG_MAX_ENTRIES, "the EQ is too large")?;
    check(vector < VECTORS.into(), format_args!("there is no interrupt vector {vector}"))?;
    let uar = card.objects.find(Kind::Uar, eqc::UAR_PAGE.get(context))?;
    let buffer = Buffer {
        list: create_eq_in::PAS.of(input),
        log_page_size: eqc::LOG_PAGE_SIZE.get(context),
        page_offset: eqc::PAGE_OFFSET.get(context),
    };
    let ring = buffer.ring(&card.slot.memory, eqe::SIZE << log_entries)?;
    let subscriptions = u64::from_be_bytes(create_eq_in::EVENT_BITMASK.array(input));

    let eqn = card.objects.create(Kind::Eq, &[], cost_of(&ring), output)?;
    let eq = Eq { ring, uar, vector, subscriptions, produced: 0, consumed: 0, is_armed: false };
    lock(&card.events.queues).insert(eqn, eq);
    Ok(())
}

pub(super) fn destroy(card: &mut Card, eqn: u32) -> Outcome {
    card.objects.destroy(Kind::Eq, eqn)?;
    lock(&card.events.queues).remove(&eqn);
    Ok(())
}
