//! The name of a connection, which the control plane and the worker both use.

/// Names a connection to its [`Worker`](crate::Worker). One that is stale, or from another worker,
/// is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ucp_ep_h")]
pub struct PeerId(u64);

impl PeerId {
    /// Equal to the id of no connection.
    pub(crate) const NONE: Self = Self(u64::MAX);

    /// `index` is the connection's place in its worker's table, and `serial` tells it from the
    /// other connections that have had that place.
    pub(crate) fn new(serial: u32, index: usize) -> Self {
        Self(u64::from(serial) << 32 | index as u64)
    }

    /// A small number that no other open peer of its worker has. It suits a table.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }
}
