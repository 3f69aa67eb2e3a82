//! Counts for operators.

/// What a worker has done with one peer, or on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// For a peer, the operations on any path. For a device, the requests posted to it: an
    /// operation may take several, and the engine adds a few of its own.
    pub operations: u64,
    /// The bytes moved by RDMA, in either direction.
    pub rdma_bytes: u64,
    /// The bytes moved through mappings.
    pub p2p_bytes: u64,
    /// Connections that failed and, for a peer, operations that were refused.
    pub errors: u64,
    /// The packets sent again, where the device tells.
    pub retransmissions: Option<u64>,
}

impl Statistics {
    pub(crate) fn add(&mut self, other: Self) {
        self.operations += other.operations;
        self.rdma_bytes += other.rdma_bytes;
        self.errors += other.errors;
        if let Some(more) = other.retransmissions {
            *self.retransmissions.get_or_insert(0) += more;
        }
    }
}
