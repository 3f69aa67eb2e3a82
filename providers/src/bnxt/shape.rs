//! The sizes of the rings.
//!
//! The kernel works most of them out for itself and does not say what it found, so these formulas
//! must be its own: `bnxt_re_init_sq_attr`, `bnxt_re_init_rq_attr`, `bnxt_re_init_user_qp` and
//! `bnxt_re_create_cq`. A difference would show only when a ring first wraps.

use bellpull_base::error;
use bellpull_hw_specs::bnxt::{
    HEADER_SLOTS, PsnSearchExt, RESERVED_QP_WRS, SLOT, STATIC_WQE_SLOTS, VAR_SLOT_ALIGN,
};

use crate::Result;
use crate::verbs::QueueLimits;

/// The slots of the longest variable WQE: a header and 13 segments.
pub(super) const LONGEST_WQE: usize = 15;

/// A slot's index must fit the 16 bits that tables and completions have for it.
const MAX_SLOTS: u32 = 1 << 16;

/// What the kernel granted. Each is a decision of its own, whatever the chip.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// Whether a WQE takes only the slots that it needs.
    pub variable: bool,
    /// Whether the NIC retransmits from an MSN table, and not from a PSN table.
    pub msn_table: bool,
    /// Whether depths are rounded up to powers of two.
    pub powers_of_two: bool,
    pub max_requests: u32,
    pub max_completions: u32,
}

/// A send ring and the table that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SendShape {
    pub variable: bool,
    /// Where the doorbell's index wraps. It counts slots in a variable ring, and otherwise WQEs.
    pub size: u32,
    /// The most that one WQE adds to that index.
    pub longest: u32,
    /// The places in the MSN table, a power of two. Without one, there is a PSN table.
    pub msn_entries: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReceiveShape {
    pub entries: u32,
    /// In bytes.
    pub stride: usize,
}

impl Rules {
    pub fn longest_wqe(&self) -> usize {
        if self.variable { LONGEST_WQE } else { STATIC_WQE_SLOTS }
    }

    pub fn send(&self, limits: &QueueLimits) -> Result<SendShape> {
        let spare = RESERVED_QP_WRS + 1;
        let requests = self.round(limits.send_depth + spare);
        if !self.variable {
            let size = requests.min(self.max_requests + spare);
            let msn_entries = self.msn_table.then(|| size.next_power_of_two());
            return Ok(SendShape { variable: false, size, longest: 1, msn_entries });
        }
        // Every request may be the longest, so that a post need count only requests.
        let data = limits.send_segments.max(limits.inline.div_ceil(SLOT as u32));
        let longest = HEADER_SLOTS as u32 + data;
        let size = (requests * longest).next_multiple_of(VAR_SLOT_ALIGN);
        if size > MAX_SLOTS {
            let most = MAX_SLOTS / longest;
            let most = if self.powers_of_two { 1 << most.ilog2() } else { most };
            return Err(error!(
                InvalidInput,
                "send_depth is {}, and with this inline size and these segments the NIC allows {}",
                limits.send_depth,
                most - spare
            ));
        }
        let msn_entries = self.msn_table.then(|| size.next_power_of_two() / 2);
        Ok(SendShape { variable: true, size, longest, msn_entries })
    }

    pub fn receive(&self, limits: &QueueLimits) -> ReceiveShape {
        let slots = match self.variable {
            true => HEADER_SLOTS + limits.receive_segments as usize,
            false => STATIC_WQE_SLOTS,
        };
        let entries = self.round(limits.receive_depth + 1).min(self.max_requests + 1);
        ReceiveShape { entries, stride: slots * SLOT }
    }

    /// As `bnxt_re_create_srq`, whose WQEs are static whatever the mode.
    pub fn shared_receive(&self, depth: u32, max_srq_wr: u32) -> ReceiveShape {
        let entries = self.round(depth + 1).min(max_srq_wr + 1);
        ReceiveShape { entries, stride: STATIC_WQE_SLOTS * SLOT }
    }

    /// A completion ring is twice as deep as asked, so that its doorbell can be rare, and that
    /// doorbell's index has 24 bits.
    pub fn deepest_cq(&self) -> u32 {
        self.max_completions.min(1 << 23) / 2
    }

    /// The entries of the ring that the kernel sets up when it is asked for `requested`.
    pub fn completion_entries(&self, requested: u32) -> u32 {
        self.round(requested + 1).min(self.max_completions.saturating_add(1))
    }

    fn round(&self, entries: u32) -> u32 {
        if self.powers_of_two { entries.next_power_of_two() } else { entries }
    }
}

/// After how many entries of a completion ring its doorbell must ring.
///
/// The ring must hold `depth` completions and each queue pair's terminal entry, and one place stays
/// empty. One more is kept, so that only an overrun fills the ring. What is left over can hold
/// entries that the NIC does not know to be free.
pub(super) fn doorbell_interval(entries: u32, depth: u32, qps: u32) -> u32 {
    entries.saturating_sub(depth + qps + 1).clamp(1, entries / 2)
}

impl SendShape {
    /// The bytes that one step of the doorbell's index covers.
    pub fn unit(&self) -> usize {
        if self.variable { SLOT } else { STATIC_WQE_SLOTS * SLOT }
    }

    pub fn ring_bytes(&self) -> usize {
        self.size as usize * self.unit()
    }

    /// The kernel pins long entries even for an MSN table, which needs at most half of that.
    pub fn pinned_bytes(&self) -> usize {
        let entries = self.msn_entries.map_or(self.size, |_| self.size.next_power_of_two());
        self.ring_bytes() + entries as usize * size_of::<PsnSearchExt>()
    }
}

impl ReceiveShape {
    pub fn bytes(&self) -> usize {
        self.entries as usize * self.stride
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THOR: Rules = Rules {
        variable: false,
        msn_table: false,
        powers_of_two: false,
        max_requests: 1000,
        max_completions: 5000,
    };
    const THOR2: Rules = Rules { variable: true, msn_table: true, max_requests: 4351, ..THOR };

    fn limits(depth: u32, inline: u32) -> QueueLimits {
        QueueLimits { send_depth: depth, receive_depth: depth, inline, ..Default::default() }
    }

    #[test]
    fn static_rings_are_the_kernels() {
        let send = |rules: Rules, depth| rules.send(&limits(depth, 0)).unwrap();
        let rounding = Rules { powers_of_two: true, ..THOR };
        assert_eq!((send(THOR, 128).size, send(THOR, 128).pinned_bytes()), (257, 257 * 144));
        assert_eq!([127, 128, 1000].map(|depth| send(rounding, depth).size), [256, 512, 1129]);
        let with_msn = send(Rules { msn_table: true, ..THOR }, 128);
        assert_eq!(with_msn.msn_entries, Some(512));
        assert_eq!(with_msn.pinned_bytes(), 257 * 128 + 512 * 16);

        let receive = |rules: Rules, depth| rules.receive(&limits(depth, 0));
        assert_eq!(receive(THOR, 0), ReceiveShape { entries: 1, stride: 128 });
        assert_eq!([127, 128, 600].map(|depth| receive(rounding, depth).entries), [128, 256, 1001]);
        assert_eq!(THOR.completion_entries(2048), 2049);
        assert_eq!([2047, 2048, 5000].map(|n| rounding.completion_entries(n)), [2048, 4096, 5001]);
    }

    #[test]
    fn variable_rings_are_whole_groups_of_slots() {
        let shape = THOR2.send(&limits(128, 64)).unwrap();
        assert_eq!((shape.size, shape.longest, shape.msn_entries), (1792, 6, Some(1024)));
        assert_eq!(shape.pinned_bytes(), (1792 + 2048) * 16);
        assert_eq!(THOR2.receive(&limits(128, 64)), ReceiveShape { entries: 129, stride: 48 });
    }

    #[test]
    fn a_completion_ring_survives_the_failure_of_every_queue_pair() {
        for rules in [THOR, Rules { powers_of_two: true, ..THOR }] {
            for depth in (1..70).chain([rules.deepest_cq()]) {
                let entries = rules.completion_entries(2 * depth);
                for qps in 0..=depth {
                    let untold = doorbell_interval(entries, depth, qps) - 1;
                    assert!(untold + depth + qps < entries, "{depth} deep, {qps} queue pairs");
                    let is_full = untold + depth + qps + 1 == entries;
                    assert_eq!(is_full, depth + qps + 1 == entries, "{depth} deep, {qps}");
                }
                // With one queue pair it rings twice a lap, as rdma-core does.
                assert!(entries / 2 - doorbell_interval(entries, depth, 1) <= 1);
            }
        }
    }

    #[test]
    fn a_refusal_names_the_depth_that_fits() {
        for (rules, most) in [(THOR2, 4240), (Rules { powers_of_two: true, ..THOR2 }, 3967)] {
            assert!(rules.send(&limits(most, 208)).is_ok());
            let refusal = rules.send(&limits(most + 1, 208)).unwrap_err().to_string();
            assert!(refusal.ends_with(&format!("allows {most}")), "{refusal}");
        }
    }
}
