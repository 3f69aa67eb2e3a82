//! Counts for operators.

use super::Worker;
use super::lane::Lane;
use crate::Peer;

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
    fn add(&mut self, other: Self) {
        self.operations += other.operations;
        self.rdma_bytes += other.rdma_bytes;
        self.errors += other.errors;
        if let Some(more) = other.retransmissions {
            *self.retransmissions.get_or_insert(0) += more;
        }
    }
}

impl Worker {
    /// Its counts for each of the engine's devices, in order.
    pub fn statistics(&self) -> Vec<Statistics> {
        let mut devices: Vec<_> = self.rails.iter().map(|rail| rail.past).collect();
        for lane in self.links.iter().flat_map(|link| &link.lanes) {
            devices[lane.rail].add(self.lane_statistics(lane));
        }
        devices
    }

    fn lane_statistics(&self, lane: &Lane) -> Statistics {
        Statistics {
            operations: lane.posted,
            rdma_bytes: lane.bytes,
            retransmissions: self.rails[lane.rail].cq.retransmissions(lane.qp),
            ..Statistics::default()
        }
    }

    /// Keeps the counts of a link whose lanes are about to go.
    pub(super) fn retire_statistics(&mut self, index: usize, failed: bool) {
        for number in 0..self.links[index].lanes.len() {
            let lane = &self.links[index].lanes[number];
            let counts = self.lane_statistics(lane);
            self.rails[lane.rail].past.add(Statistics { errors: failed.into(), ..counts });
            self.links[index].past.add(counts);
        }
    }
}

impl Peer<'_> {
    /// The counts for this peer.
    pub fn statistics(&self) -> Statistics {
        let link = self.link();
        let mut counts = link.past;
        link.lanes.iter().for_each(|lane| counts.add(self.worker.lane_statistics(lane)));
        Statistics {
            operations: link.operations,
            p2p_bytes: link.direct_bytes,
            errors: link.errors,
            ..counts
        }
    }
}
