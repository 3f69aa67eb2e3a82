//! The queue in which `bnxt_re` puts its commands.

use bellpull_hw_specs::bnxt::SLOT;
use bellpull_hw_specs::bnxt::rcfw::{CmdqBase, CmdqInit, FIRST_FLAG, TLV_ENCAP, Tlv};

use super::parse;
use crate::nic::{Dma, GuestMemory};

#[derive(Debug, Default)]
pub(super) struct CommandQueue {
    /// The mailbox, as it was at the last trigger.
    mailbox: CmdqInit,
    /// It counts slots, as the producer index does.
    consumer: u16,
}

#[derive(Debug)]
pub(super) struct Command {
    pub(super) base: CmdqBase,
    /// All of it from the base on, or `None` if its size is impossible.
    pub(super) bytes: Option<Vec<u8>>,
    /// The NQ that takes its answer.
    pub(super) creq: u16,
}

impl CommandQueue {
    pub(super) fn announce(&mut self, mailbox: CmdqInit) {
        if mailbox.prod_idx.get() & FIRST_FLAG != 0 {
            self.consumer = 0;
        }
        self.mailbox = mailbox;
        let (depth, levels) = (self.depth(), mailbox.cmdq_size_cmdq_lvl.get() & 3);
        if !depth.is_power_of_two() || levels != 0 || self.waiting() >= depth {
            crate::log!(ERROR, ?mailbox, "the command queue is malformed, or overfull");
            self.consumer = mailbox.prod_idx.get() as u16;
        }
    }

    fn depth(&self) -> u16 {
        self.mailbox.cmdq_size_cmdq_lvl.get() >> 2
    }

    fn waiting(&self) -> u16 {
        (self.mailbox.prod_idx.get() as u16).wrapping_sub(self.consumer)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting() == 0
    }

    /// Takes the oldest command. One of an impossible size takes with it all that follow.
    pub(super) fn next(&mut self, memory: &GuestMemory) -> Option<Command> {
        if self.is_empty() {
            return None;
        }
        let (start, depth) = (usize::from(self.consumer), usize::from(self.depth()));
        let ring = Dma::contiguous(memory, self.mailbox.cmdq_pbl.get(), depth * SLOT);
        let slot =
            |number: u16| ring.get::<[u8; SLOT]>((start + usize::from(number)) % depth * SLOT);

        let tlv: Tlv = parse(&slot(0));
        let first = u16::from(tlv.cmd_discr == TLV_ENCAP);
        let base: CmdqBase = parse(&slot(first));
        let size = u16::from(if first == 0 { base.cmd_size } else { tlv.total_size });
        let is_whole = first < size && size <= self.waiting();
        let bytes = is_whole.then(|| (first..size).flat_map(slot).collect());
        self.consumer = self.consumer.wrapping_add(if is_whole { size } else { self.waiting() });
        Some(Command { base, bytes, creq: self.mailbox.creq_ring_id.get() })
    }
}
