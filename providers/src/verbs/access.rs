//! The rights that peers may be given.

use std::fmt;
use std::ops::BitOr;

/// What peers may do to registered memory. Combine the constants with `|`.
///
/// The owner's queue pairs can always read and write it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Access(u32);

impl Access {
    /// No remote right.
    #[doc(alias = "IBV_ACCESS_LOCAL_WRITE")]
    pub const NONE: Self = Self(0);
    /// Peers may write.
    #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
    pub const WRITE: Self = Self(1 << 1);
    /// Peers may read.
    #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
    pub const READ: Self = Self(1 << 2);
    /// Peers may fetch-add and compare-and-swap.
    #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
    pub const ATOMIC: Self = Self(1 << 3);
    /// Lets the NIC place writes out of order, which is faster on some hosts. A flag written after
    /// its data may then be seen first.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub const RELAXED_ORDERING: Self = Self(1 << 20);

    /// The three remote rights.
    pub(crate) const RIGHTS: Self = Self::READ.union(Self::WRITE).union(Self::ATOMIC);

    /// Both sets together: `|` for constants.
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether all of `other` is in this set.
    #[inline(always)]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The remote rights alone.
    pub(crate) const fn rights(self) -> Self {
        Self(self.0 & Self::RIGHTS.0)
    }

    /// The set as the bits of `enum ibv_access_flags`. Linux's ABI fixes them, so they can be
    /// stored or sent to a peer.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// The reverse of [`bits`](Self::bits). Flags that have no constant here are dropped.
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits & Self::RIGHTS.union(Self::RELAXED_ORDERING).0)
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [
            (Self::READ, "READ"),
            (Self::WRITE, "WRITE"),
            (Self::ATOMIC, "ATOMIC"),
            (Self::RELAXED_ORDERING, "RELAXED_ORDERING"),
        ];
        let names: Vec<_> = all
            .into_iter()
            .filter_map(|(flag, name)| self.contains(flag).then_some(name))
            .collect();
        if names.is_empty() { f.write_str("NONE") } else { f.write_str(&names.join(" | ")) }
    }
}

#[cfg(test)]
mod tests {
    use bellpull_hw_specs::uverbs::access::*;

    use super::Access;

    #[test]
    fn the_bits_are_the_kernels_and_unknown_ones_are_dropped() {
        let all = [Access::WRITE, Access::READ, Access::ATOMIC, Access::RELAXED_ORDERING];
        let bits = [REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC, RELAXED_ORDERING];
        assert_eq!((all.map(Access::bits), bits.map(Access::from_bits)), (bits, all));
        assert_eq!(Access::from_bits(u32::MAX).bits(), bits.iter().sum());
    }
}
