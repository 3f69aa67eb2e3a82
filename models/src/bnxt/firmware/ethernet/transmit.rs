//! A transmit ring: from buffer descriptors (BDs) to frames.

use std::cell::RefCell;
use std::rc::Rc;

use bellpull_hw_specs::bnxt::l2::{
    BD_CNT_SHIFT, Bd, Cmp, HSIZE_SHIFT, TxBdExt, entry_type, offload, tx_flag,
};
use bellpull_roce::Wire;

use super::completions::Completions;
use crate::bnxt::Refusal;
use crate::bnxt::firmware::ring::Descriptors;
use crate::nic::GuestMemory;
use crate::pci::offload::Offloads;

/// The most that Linux hands over to be segmented, and its headers.
const LONGEST_PACKET: usize = (1 << 16) + 512;
/// How many packets one run takes, so that an unplugged wire does not let it go on for long.
const BATCH: usize = 64;

#[derive(Debug)]
pub(super) struct Transmitter {
    pub(super) descriptors: Descriptors,
    pub(super) completions: Rc<RefCell<Completions>>,
}

impl Transmitter {
    /// Sends the packets that have been announced whole, and returns whether any has to wait.
    pub(super) fn run(&mut self, memory: &GuestMemory, wire: &mut Wire) -> bool {
        for _ in 0..BATCH {
            let Some(first) = self.descriptors.peek::<Bd>(0) else { return false };
            let count = match (first.flags_type.get() & tx_flag::FLAGS_BD_CNT) >> BD_CNT_SHIFT {
                0 => 32,
                count => count.into(),
            };
            // A doorbell brings the rest of the BDs, or room for the completion.
            if count > self.descriptors.waiting() || self.completions.borrow().room() == 0 {
                return false;
            }
            if wire.is_congested() {
                break;
            }
            if let Err(reason) = self.send(first, count, memory, wire) {
                crate::log!(ERROR, "a packet of {count} BDs is not sent: {reason}");
            }
            self.descriptors.take(count);
            if first.flags_type.get() & tx_flag::FLAGS_NO_CMPL == 0 {
                let flags_type = entry_type::TX_L2_CMP.into();
                let completion = Cmp { flags_type, opaque: first.opaque, ..Cmp::default() };
                self.completions.borrow_mut().push(&[completion]);
            }
        }
        true
    }

    fn send(
        &self,
        first: Bd,
        count: u32,
        memory: &GuestMemory,
        wire: &mut Wire,
    ) -> Result<(), Refusal> {
        let is_long = first.flags_type.get() & tx_flag::TYPE_LONG_TX_BD != 0;
        let further = (1 + u32::from(is_long)..count).filter_map(|at| self.descriptors.peek(at));
        let (mut packet, mut has_ended) = (Vec::new(), false);
        for Bd { flags_type, len, address, .. } in [first].into_iter().chain(further) {
            let (start, end) = (packet.len(), packet.len() + usize::from(len.get()));
            if has_ended || end > LONGEST_PACKET {
                return Err("it goes on after its end, or is too long");
            }
            packet.resize(end, 0);
            memory.read(address.get(), &mut packet[start..]).map_err(|_| "it cannot be read")?;
            has_ended = flags_type.get() & tx_flag::FLAGS_PACKET_END != 0;
        }
        if !has_ended {
            return Err("its last BD does not end it");
        }

        let header = self.descriptors.peek(1).filter(|_| is_long && count > 1);
        let TxBdExt { hsize_lflags, mss, .. } = header.unwrap_or_default();
        let (flags, mss) = (hsize_lflags.get(), mss.get() as usize);
        let (cuts, headers) =
            (flags & offload::LSO != 0, 2 * (flags >> HSIZE_SHIFT & 0x1ff) as usize);
        if cuts && mss == 0 {
            return Err("its segments would be empty");
        }
        let offloads = Offloads {
            ip_checksum: cuts,
            l4_checksum: cuts || flags & offload::TCP_UDP_CHKSUM != 0,
            segments: cuts.then_some((headers, mss)),
        };
        offloads.apply(packet, |frame| wire.send_frame(frame));
        Ok(())
    }
}
