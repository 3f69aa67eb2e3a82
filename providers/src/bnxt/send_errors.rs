//! Finds out, from any thread, whether a queue pair's own request has failed.
//!
//! bnxt_re raises `QP_ACCESS_ERR` when a peer uses a bad key, but also when this end's retries run
//! out, and `QP_REQ_ERR` is as ambiguous. Only the error CQE of a request tells them apart.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bellpull_base::os::{Process, lock};
use bellpull_hw_specs::bnxt::{CqBase, cqe_type, req_status};

use super::entry::Entry;
use super::send_status;
use crate::pages::Pages;
use crate::uverbs::FailedRequests;
use crate::verbs::{QpId, Status};

/// An error entry's place in the ring, whether it has phase 0, and its status.
type Found = (usize, bool, Status);

/// The failed send requests of one completion queue.
#[derive(Debug)]
pub(super) struct SendErrors {
    ring: Arc<Pages>,
    /// Those that have been polled, since the NIC may then overwrite their entries.
    polled: Mutex<HashMap<QpId, Status>>,
    /// Those that are left in the ring from an earlier queue pair with the same id.
    disowned: Mutex<HashMap<QpId, Vec<Found>>>,
    /// A forked child does not have the ring.
    process: Process,
}

impl SendErrors {
    /// `ring` must hold the completion ring and nothing else.
    pub fn new(ring: Arc<Pages>) -> Self {
        Self {
            ring,
            polled: Mutex::default(),
            disowned: Mutex::default(),
            process: Process::current(),
        }
    }

    /// Must be called before the failed request's entry is handed back to the NIC.
    pub fn note_polled(&self, id: QpId, status: Status) {
        lock(&self.polled).insert(id, status);
    }

    pub fn forget(&self, id: QpId) {
        lock(&self.polled).remove(&id);
        lock(&self.disowned).remove(&id);
    }

    /// The id is about to name another queue pair, which has no part in the entries so far.
    pub fn disown(&self, id: QpId) {
        lock(&self.disowned).insert(id, self.in_ring(id).collect());
    }

    fn find_in_ring(&self, id: QpId) -> Option<Status> {
        let disowned = lock(&self.disowned).get(&id).cloned().unwrap_or_default();
        self.in_ring(id).find(|found| !disowned.contains(found)).map(|(_, _, status)| status)
    }

    /// The error entries of any lap that have this id.
    fn in_ring(&self, id: QpId) -> impl Iterator<Item = Found> {
        let start = self.ring.as_ptr().cast::<CqBase>();
        (0..self.ring.len() / size_of::<CqBase>()).filter_map(move |index| {
            // SAFETY: the entry lies within the mapping, which `self` keeps.
            let entry = unsafe { Entry::latest(start.add(index)) };
            let is_error = entry.kind() == cqe_type::REQ && entry.status() != req_status::OK;
            (is_error && entry.progress().0 == id)
                .then(|| (index, entry.of_lap(0).is_some(), send_status(entry.status())))
        })
    }
}

impl FailedRequests for SendErrors {
    fn status(&self, id: QpId) -> Option<Status> {
        if !self.process.is_current() {
            return None;
        }
        let polled = || lock(&self.polled).get(&id).copied();
        // The entry can be polled and overwritten during the search, hence the second look.
        let status = polled().or_else(|| self.find_in_ring(id)).or_else(polled);
        status.filter(|&status| status != Status::Flushed)
    }
}
