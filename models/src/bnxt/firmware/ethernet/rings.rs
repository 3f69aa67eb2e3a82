//! The function's rings, of all kinds, and what refers to what among them.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use bellpull_hw_specs::bnxt::db_type;
use bellpull_hw_specs::bnxt::hwrm::{RingAllocInput, RingFreeInput, ring_type};
use bellpull_hw_specs::bnxt::l2::{ENTRY, HwrmCmpl};
use bellpull_hw_specs::bnxt::rcfw::NQ_ID_MASK;

use super::completions::Completions;
use super::limit;
use super::receive::Buffers;
use super::transmit::Transmitter;
use crate::bnxt::Refusal;
use crate::bnxt::doorbell::Doorbell;
use crate::bnxt::firmware::nq::{Notifier, Nq};
use crate::bnxt::firmware::objects::Objects;
use crate::bnxt::firmware::ring::Descriptors;
use crate::bnxt::firmware::{Card, Result, VECTORS};
use crate::bnxt::pbl::{LOG_TABLE_SIZE, Pbl};
use crate::nic::{Cause, Dma, Refused};

/// As deep as `bnxt_re` makes an NQ.
const DEEPEST: u32 = 1 << 17;
/// How soon a transmitter that is held up tries again, if nothing else wakes the device.
const RETRY: Duration = Duration::from_millis(1);

#[derive(Debug)]
enum Ring {
    Nq(Nq),
    Completion(Rc<RefCell<Completions>>),
    Transmit(Transmitter),
    Receive(Rc<RefCell<Buffers>>),
    /// It is kept with its receive ring, which the driver destroys first.
    Aggregation(Weak<RefCell<Buffers>>),
}

impl Ring {
    fn kind(&self) -> u8 {
        match self {
            Self::Nq(_) => ring_type::NQ,
            Self::Completion(_) => ring_type::L2_CMPL,
            Self::Transmit(_) => ring_type::TX,
            Self::Receive(_) => ring_type::RX,
            Self::Aggregation(_) => ring_type::RX_AGG,
        }
    }

    fn is_in_use(&self) -> bool {
        match self {
            Self::Nq(nq) => nq.is_in_use(),
            Self::Completion(ring) => Rc::strong_count(ring) > 1,
            _ => false,
        }
    }
}

#[derive(Debug)]
pub(in crate::bnxt::firmware) struct Rings {
    card: Card,
    all: Objects<Ring>,
}

fn is_no(id: u32, kind: &str) -> Refused {
    Cause::BadParameter.because(format_args!("ring {id:#x} is no {kind}"))
}

impl Rings {
    pub(super) fn new(card: &Card) -> Self {
        Self { card: card.clone(), all: Objects::new("ring", 1..=NQ_ID_MASK, NQ_ID_MASK) }
    }

    pub fn nq(&self, id: u32) -> Result<Nq> {
        let Ring::Nq(nq) = self.all.get(id)? else { return Err(is_no(id, "NQ")) };
        Ok(nq.clone())
    }

    pub(super) fn completions(&self, id: u32) -> Result<Rc<RefCell<Completions>>> {
        let Ring::Completion(ring) = self.all.get(id)? else {
            return Err(is_no(id, "completion ring"));
        };
        Ok(ring.clone())
    }

    pub(super) fn buffers(&self, id: u32) -> Result<&Rc<RefCell<Buffers>>> {
        let Ring::Receive(ring) = self.all.get(id)? else { return Err(is_no(id, "receive ring")) };
        Ok(ring)
    }

    pub fn create(&mut self, request: RingAllocInput) -> Result<u32> {
        self.check_room(request.ring_type)?;
        let (id, memory) = (self.all.free_id()?, self.memory_of(request)?);
        let ring = match request.ring_type {
            ring_type::NQ => {
                let vector = request.logical_id.get();
                let reason = format_args!("there is no MSI-X vector {vector}");
                Cause::BadParameter.unless(vector < VECTORS, reason)?;
                Ring::Nq(Nq::new(memory, self.card.slot.interrupts.clone(), vector))
            }
            ring_type::L2_CMPL => {
                let (nq, handle) = (self.nq(request.nq_ring_id.get().into())?, request.cq_handle);
                let notifier = Notifier::new(nq, handle.get(), self.card.generation.is_p7);
                Ring::Completion(Rc::new(Completions::new(memory, notifier).into()))
            }
            ring_type::TX => Ring::Transmit(Transmitter {
                descriptors: Descriptors::new(memory),
                completions: self.completions(request.cmpl_ring_id.get().into())?,
            }),
            ring_type::RX => {
                let buffers = Buffers { first: Descriptors::new(memory), further: None };
                Ring::Receive(Rc::new(buffers.into()))
            }
            ring_type::RX_AGG => {
                let buffers = self.buffers(request.rx_ring_id.get().into())?;
                let further = &mut buffers.borrow_mut().further;
                Cause::Busy.unless(further.is_none(), "the receive ring has one already")?;
                *further = Some(Descriptors::new(memory));
                Ring::Aggregation(Rc::downgrade(buffers))
            }
            kind => return Err(Cause::BadParameter.because(format_args!("{kind} is no ring type"))),
        };
        self.all.insert(id, ring);
        Ok(id)
    }

    /// Each kind is limited to what `FUNC_QCAPS` reports.
    fn check_room(&self, kind: u8) -> Result<()> {
        use ring_type::{L2_CMPL, NQ, RX, RX_AGG, TX};
        let (kinds, most): (&[u8], _) = match kind {
            NQ => (&[NQ], VECTORS),
            L2_CMPL => (&[L2_CMPL], limit::CMPL_RINGS),
            TX => (&[TX], limit::TX_RINGS),
            RX | RX_AGG => (&[RX, RX_AGG], limit::RX_RINGS),
            _ => return Ok(()),
        };
        let count = self.all.iter().filter(|(_, ring)| kinds.contains(&ring.kind())).count();
        let reason = format_args!("all {most} rings of type {kind} are in use");
        Cause::Exhausted.unless(count < most.into(), reason)
    }

    fn memory_of(&self, request: RingAllocInput) -> Result<Dma> {
        let (depth, levels) = (request.length.get(), request.page_tbl_depth);
        let fits = depth.is_power_of_two() && (2..=DEEPEST).contains(&depth);
        Cause::BadParameter.unless(fits, format_args!("no ring has {depth} entries"))?;
        Cause::BadParameter.unless(request.fbo == 0, "the ring starts within its page")?;
        let log_page_size = if levels == 0 { LOG_TABLE_SIZE } else { request.page_size.into() };
        let pbl =
            Pbl { root: request.page_tbl_addr.get(), levels, log_page_size, is_flagged: false };
        pbl.ring(&self.card.slot.memory, depth as usize * ENTRY)
    }

    pub fn destroy(
        &mut self,
        RingFreeInput { ring_type, ring_id, .. }: RingFreeInput,
    ) -> Result<()> {
        let (id, named) = (ring_id.get().into(), ring_type);
        let reason = format_args!("ring {id:#x} is not of type {named}");
        Cause::BadParameter.unless(self.all.get(id)?.kind() == named, reason)?;
        if let Ring::Aggregation(buffers) = self.all.remove_unused(id, Ring::is_in_use)?
            && let Some(buffers) = buffers.upgrade()
        {
            buffers.borrow_mut().further = None;
        }
        Ok(())
    }

    /// Writes an entry of HWRM's own.
    pub fn report(&self, id: u16, entry: HwrmCmpl) {
        match self.all.get(id.into()) {
            Ok(Ring::Nq(nq)) => _ = nq.post(&entry),
            Ok(Ring::Completion(ring)) => ring.borrow_mut().push(&[entry]),
            _ => crate::log!(ERROR, "ring {id:#x} cannot take an entry of HWRM's"),
        }
    }

    pub fn ring(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        use db_type::{CQ, CQ_ARMALL, NQ, NQ_ARM, NQ_MASK, SQ, SRQ};
        let ring = self.all.get_mut(doorbell.xid()).map_err(|_| "its ring does not exist")?;
        match (ring, doorbell.kind()) {
            (Ring::Nq(nq), NQ | NQ_ARM | NQ_MASK) => nq.ring(doorbell),
            (Ring::Completion(ring), CQ | CQ_ARMALL) => ring.borrow_mut().ring(doorbell),
            (Ring::Transmit(ring), SQ) => ring.descriptors.ring(doorbell),
            (Ring::Receive(buffers), SRQ) => buffers.borrow_mut().first.ring(doorbell),
            (Ring::Aggregation(buffers), SRQ) => buffers.upgrade().map_or(Ok(()), |buffers| {
                buffers.borrow_mut().further.iter_mut().try_for_each(|ring| ring.ring(doorbell))
            }),
            _ => Err("its type does not suit its ring"),
        }
    }

    /// Sends what the wire will take, and returns when to try again with the rest.
    pub fn transmit(&mut self, now: Instant) -> Option<Instant> {
        let mut is_held_up = false;
        for ring in self.all.values_mut() {
            if let Ring::Transmit(ring) = ring {
                is_held_up |= ring.run(&self.card.slot.memory, &mut self.card.slot.nic.wire());
            }
        }
        is_held_up.then(|| now + RETRY)
    }
}
