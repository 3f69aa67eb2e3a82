//! The protocol's versions and optional features, and which of them two ends share.
//!
//! Each end states its own in its connection record, where the secret vouches for them. The hello
//! and the welcome repeat them only so that a mismatch shows before any queue pair is made.

use bellpull_base::{ErrorExt, error};

use crate::Result;

/// Queue pairs are paired by subnet, and not by their order in the records.
pub(crate) const PAIRING_BY_SUBNET: u64 = 1 << 0;

/// The link moves to other NICs when one is lost. Only a worker that has that option states it.
pub(crate) const FAILOVER: u64 = 1 << 1;

/// What one end can speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Protocols {
    pub oldest: u16,
    pub newest: u16,
    pub features: u64,
}

/// What a connection speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Protocol {
    pub version: u16,
    pub features: u64,
}

impl Protocols {
    /// What this release speaks.
    pub const OURS: Self = Self { oldest: 1, newest: 1, features: PAIRING_BY_SUBNET };
    /// What is assumed of an end whose record states nothing, as the first release's do.
    pub const UNSTATED: Self = Self { oldest: 1, newest: 1, features: 0 };

    /// The newest version that both ends speak, with the features that both have.
    pub fn meet(self, other: Self) -> Result<Protocol> {
        let version = self.newest.min(other.newest);
        if version < self.oldest.max(other.oldest) {
            let [one, another] = [self, other].map(|end| end.oldest..=end.newest);
            return Err(error!(
                Unsupported,
                "one end speaks versions {one:?} of the protocol and the other {another:?}"
            )
            .remedy("upgrade the older one"));
        }
        Ok(Protocol { version, features: self.features & other.features })
    }
}

impl Protocol {
    pub fn has(self, feature: u64) -> bool {
        self.features & feature != 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn protocols() -> impl Strategy<Value = Protocols> {
        (0..5u16, 0..5u16, any::<u64>()).prop_map(|(oldest, newest, features)| Protocols {
            oldest,
            newest,
            features,
        })
    }

    proptest! {
        #[test]
        fn both_ends_take_the_newest_that_they_share(a in protocols(), b in protocols()) {
            let speaks = |end: Protocols, version| (end.oldest..=end.newest).contains(&version);
            let version = (0..5).rfind(|&version| speaks(a, version) && speaks(b, version));
            let due = version.map(|version| Protocol { version, features: a.features & b.features });
            prop_assert_eq!((a.meet(b).ok(), b.meet(a).ok()), (due, due));
        }
    }
}
