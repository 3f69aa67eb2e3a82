//! How large the kernel takes a queue to be. It tells nobody, so a library must work out the same.

use bellpull_hw_specs::bnxt::{
    HEADER_SLOTS, PsnSearchExt, RESERVED_QP_WRS, SLOT, STATIC_WQE_SLOTS, VAR_SLOT_ALIGN,
};
use bellpull_hw_specs::uverbs::QpCap;
use nix::errno::Errno::EINVAL;

use super::{Generation, STATIC_SGES};
use crate::user::{Result, require};

pub(super) const MAX_SQ_SLOTS: u32 = 1 << 16;

/// What the driver and one library have agreed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) generation: Generation,
    pub(super) exact_depths: bool,
    pub(super) variable: bool,
    pub(super) msn_table: bool,
    /// Whether the queue is one of the kernel's own, with no library.
    pub(super) in_kernel: bool,
}

/// A ring as the NIC is told of it, and the memory that the kernel pins for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ring {
    /// In the unit that its doorbell counts.
    pub(super) depth: u32,
    /// That unit, in bytes.
    pub(super) stride: usize,
    pub(super) pinned: usize,
}

impl Ring {
    pub(super) fn exact(depth: u32, stride: usize) -> Self {
        Self { depth, stride, pinned: depth as usize * stride }
    }

    pub(super) fn len(self) -> usize {
        self.depth as usize * self.stride
    }

    pub(super) fn without_table(self) -> Self {
        Self { pinned: self.len(), ..self }
    }
}

/// The size in bytes of an entry with so many segments.
pub(super) fn entry_size(sges: u32) -> usize {
    (HEADER_SLOTS + sges as usize) * SLOT
}

impl Terms {
    /// As `bnxt_re_init_depth`, for `wanted` entries and some `spare` ones.
    fn depth(self, wanted: u32, spare: u32, most: u32) -> u32 {
        let entries = wanted + spare;
        if self.exact_depths { entries } else { entries.next_power_of_two() }.min(most + spare)
    }

    pub(super) fn completion_entries(self, cqe: u32) -> Result<u32> {
        let most = self.generation.max_cqes;
        require((1..=most).contains(&cqe), EINVAL, "cqe is 0, or above max_cqe")
            .map(|()| self.depth(cqe, 1, most))
    }

    /// The send and receive rings, as `bnxt_re_init_qp_attr` has them.
    pub(super) fn rings(self, cap: &QpCap, sq_slots: u32) -> Result<[Ring; 2]> {
        let Generation { max_wqes, max_sges, .. } = self.generation;
        require(
            cap.max_send_wr.max(cap.max_recv_wr) <= max_wqes,
            EINVAL,
            "a queue is deeper than max_qp_wr",
        )?;
        require(
            cap.max_send_sge.max(cap.max_recv_sge) <= max_sges,
            EINVAL,
            "a WQE has more SGEs than max_sge",
        )?;
        require(
            cap.max_inline_data <= max_sges * SLOT as u32,
            EINVAL,
            "max_inline_data is more than a WQE holds",
        )?;
        require(
            !self.variable || (1..=MAX_SQ_SLOTS).contains(&sq_slots),
            EINVAL,
            "the send ring has no slots, or too many",
        )?;
        Ok([self.send_ring(cap.max_send_wr, sq_slots), self.receive_ring(cap)])
    }

    /// As `bnxt_re_create_srq`, whose entries are static whatever the mode.
    pub(super) fn shared_ring(self, max_wr: u32, max_sge: u32) -> Result<Ring> {
        let most = self.generation.max_wqes;
        let reason = "max_wr or max_sge is above the device's limit";
        require(max_wr < most && max_sge <= STATIC_SGES, EINVAL, reason)?;
        Ok(Ring::exact(self.depth(max_wr, 1, most), entry_size(STATIC_SGES)))
    }

    fn send_ring(self, max_send_wr: u32, sq_slots: u32) -> Ring {
        // The NIC is told a rounded count of slots, while the kernel pins by the one that it got.
        let (count, depth, stride) = if self.variable {
            (sq_slots, sq_slots.next_multiple_of(VAR_SLOT_ALIGN), SLOT)
        } else {
            let depth = self.depth(max_send_wr, RESERVED_QP_WRS + 1, self.generation.max_wqes);
            (depth, depth, STATIC_WQE_SLOTS * SLOT)
        };
        // It pins for entries of a PSN table, even where the NIC reads the shorter MSN ones.
        let table = if self.msn_table { count.next_power_of_two() } else { count };
        let pinned = count as usize * stride + table as usize * size_of::<PsnSearchExt>();
        Ring { depth, stride, pinned }
    }

    fn receive_ring(self, cap: &QpCap) -> Ring {
        let depth = self.depth(cap.max_recv_wr, 1, self.generation.max_wqes);
        // A P7 with static entries has its ring pinned for the longest variable ones.
        let (used, pinned) = match self.variable {
            true => (cap.max_recv_sge, cap.max_recv_sge),
            false => (STATIC_SGES, self.generation.max_sges),
        };
        Ring { depth, stride: entry_size(used), pinned: depth as usize * entry_size(pinned) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const P5: Terms = Terms {
        generation: Generation::P5,
        exact_depths: true,
        variable: false,
        msn_table: false,
        in_kernel: false,
    };
    const P7: Terms = Terms { generation: Generation::P7, variable: true, msn_table: true, ..P5 };

    /// Depth, stride and pinned bytes of both rings.
    fn rings(terms: Terms, wrs: u32, sq_slots: u32) -> Result<[(u32, usize, usize); 2]> {
        let cap =
            QpCap { max_send_wr: wrs, max_recv_wr: wrs, max_recv_sge: 2, ..Default::default() };
        Ok(terms.rings(&cap, sq_slots)?.map(|ring| (ring.depth, ring.stride, ring.pinned)))
    }

    #[test]
    fn static_rings_are_padded_then_rounded_then_clamped() {
        assert_eq!(rings(P5, 100, 0), Ok([(229, 128, 229 * 144), (101, 128, 101 * 128)]));
        let rounded = Terms { exact_depths: false, ..P5 };
        assert_eq!(rings(rounded, 128, 0), Ok([(512, 128, 512 * 144), (256, 128, 256 * 128)]));
        assert_eq!(rings(rounded, 32_700, 0).unwrap()[0].0, 32_767 + 129);
        assert_eq!(rings(P5, 32_768, 0), Err(EINVAL));
        assert_eq!([P5, rounded].map(|it| it.completion_entries(64)), [Ok(65), Ok(128)]);
    }

    #[test]
    fn a_p7_pins_more_than_it_reads() {
        assert_eq!(rings(P7, 9, 768), Ok([(768, 16, (768 + 1024) * 16), (10, 64, 640)]));
        let fixed = Terms { variable: false, ..P7 };
        assert_eq!(rings(fixed, 9, 0), Ok([(138, 128, 138 * 128 + 4096), (10, 128, 2400)]));
        assert_eq!([0, 65_537].map(|slots| rings(P7, 9, slots)), [Err(EINVAL); 2]);
    }
}
