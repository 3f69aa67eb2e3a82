//! The one register through which a process announces everything, and the order that it demands.

use bellpull_hw_specs::bnxt::{
    DB_EPOCH, DB_INDEX_MASK, DB_TOGGLE_MASK, DB_TOGGLE_SHIFT, DB_TYPE_SHIFT, DB_VALID, DB_XID_MASK,
    DB_XID_SHIFT, db_type,
};

use super::pages::Page;
use super::qp::Qp;
use super::srq::Srqs;
use super::{KERNEL_DPI, Refusal};
use crate::nic::{Armed, Carrier, Nic};

/// A store to the register.
#[derive(Clone, Copy, Debug)]
pub(super) struct Doorbell {
    pub(super) word: u64,
    /// The doorbell page that it came through.
    pub(super) dpi: u32,
}

impl Doorbell {
    /// A [`db_type`].
    pub(super) fn kind(self) -> u8 {
        (self.word >> DB_TYPE_SHIFT) as u8
    }

    /// The queue that it names.
    pub(super) fn xid(self) -> u32 {
        (self.word >> DB_XID_SHIFT) as u32 & DB_XID_MASK
    }

    pub(super) fn toggle(self) -> u32 {
        (self.word >> DB_TOGGLE_SHIFT) as u32 & DB_TOGGLE_MASK
    }

    /// Passes it to the queue that it names.
    pub(super) fn deliver(
        self,
        nic: &Nic<Qp, impl Carrier<Qp>>,
        srqs: &Srqs,
        needs_valid_bit: bool,
    ) {
        let (dpi, xid) = (self.dpi, self.xid());
        let owns = |page| page == dpi;
        let to_cq = |armed| nic.ring_cq(xid, |cq| cq.ring(self, armed));
        match self.kind() {
            _ if needs_valid_bit && self.word & DB_VALID == 0 => {
                crate::log!(ERROR, "doorbell {:#x} lacks the valid bit", self.word);
            }
            db_type::SQ => nic.ring_sq(xid, owns, |qp| qp.ring_send(self)),
            db_type::RQ => nic.ring_rq(xid, owns, |qp| qp.ring_receive(self)),
            db_type::SRQ => srqs.ring(dpi, xid, |srq| srq.ring(self)),
            db_type::SRQ_ARM => srqs.ring(dpi, xid, |srq| srq.ring_to_arm(self)),
            db_type::CQ => to_cq(Armed::No),
            db_type::CQ_ARMSE => to_cq(Armed::ForSolicited),
            db_type::CQ_ARMALL => to_cq(Armed::ForAny),
            db_type::CQ_CUT_ACK => nic.ring_cq(xid, |cq| cq.acknowledge_cut_off(self)),
            // The kernel lets a queue be armed again, after each event. Here it always can be.
            db_type::CQ_ARMENA | db_type::SRQ_ARMENA if dpi == KERNEL_DPI => {}
            db_type::NULL => {}
            _ => crate::log!(ERROR, "doorbell {:#x} is of a type that is not modelled", self.word),
        }
    }
}

/// How software learns the count of a queue's events, two bits of which a P7 wants back when the
/// queue is armed.
#[derive(Debug)]
pub(super) enum Toggle {
    /// A P5 wants none.
    Absent,
    /// Each event carries it to the guest's kernel.
    InEvents,
    /// The model of the kernel shows it to the process.
    OnPage(Page),
}

impl Toggle {
    pub(super) fn is_echoed(&self) -> bool {
        !matches!(self, Self::Absent)
    }

    pub(super) fn page(&self) -> Option<u32> {
        if let Self::OnPage(page) = self { Some(page.number) } else { None }
    }

    pub(super) fn show(&self, events: u32) {
        if let Self::OnPage(page) = self {
            page.write(0, &(events & DB_TOGGLE_MASK));
        }
    }
}

/// The numbering of a ring. A *position* is an index and an epoch in one, and so repeats after two
/// laps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Laps {
    pub(super) depth: u32,
}

impl Laps {
    pub(super) fn index(self, position: u32) -> u32 {
        position % self.depth
    }

    pub(super) fn after(self, position: u32, count: u32) -> u32 {
        (position + count) % (2 * self.depth)
    }

    pub(super) fn distance(self, from: u32, to: u32) -> u32 {
        (to + 2 * self.depth - from) % (2 * self.depth)
    }

    /// The position that a doorbell names, which must be `from` or up to `room` beyond it. A wrong
    /// epoch is a whole lap out, and no ring has that much room.
    pub(super) fn accept(self, doorbell: Doorbell, from: u32, room: u32) -> Result<u32, Refusal> {
        let index = (doorbell.word & DB_INDEX_MASK) as u32;
        if index >= self.depth {
            return Err("its index is past the end of the ring, as the kernel sized it");
        }
        let position = match (doorbell.word & DB_VALID, doorbell.word & DB_EPOCH) {
            // A P5 is older than both bits, and Linux still serves the libraries that set neither.
            (0, _) => self.after(from, (index + self.depth - self.index(from)) % self.depth),
            (_, 0) => index,
            _ => index + self.depth,
        };
        match self.distance(from, position) {
            step if step <= room => Ok(position),
            step if step >= self.depth => Err("it is out of order: its epoch or index is wrong"),
            _ => Err("it goes further than the ring allows"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn only_the_right_epoch_is_accepted(depth in 2u32..70_000, before: u32, step: u32) {
            let (laps, step) = (Laps { depth }, step % depth);
            let (before, lap) = (u64::from(before), u64::from(depth));
            let count = before + u64::from(step);
            let word = DB_VALID | (count % lap) | (count / lap % 2 * DB_EPOCH);
            let from = (before % (2 * lap)) as u32;
            let accept = |word, room| laps.accept(Doorbell { word, dpi: 0 }, from, room);
            assert_eq!(accept(word, step), Ok(laps.after(from, step)));
            assert_eq!(accept(count % lap, step), accept(word, step));
            assert!(accept(word ^ DB_EPOCH, depth - 1).is_err());
            assert!(step == 0 || accept(word, step - 1).is_err());
        }
    }
}
