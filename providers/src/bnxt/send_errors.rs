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

/// The failed send requests of one completion queue.
#[derive(Debug)]
pub(super) struct SendErrors {
    ring: Arc<Pages>,
    /// Those that have been polled, since the NIC may then overwrite their entries.
    polled: Mutex<HashMap<QpId, Status>>,
    /// A forked child does not have the ring.
    process: Process,
}

impl SendErrors {
    /// `ring` must hold the completion ring and nothing else.
    pub fn new(ring: Arc<Pages>) -> Self {
        Self { ring, polled: Mutex::default(), process: Process::current() }
    }

    /// Must be called before the failed request's entry is handed back to the NIC.
    pub fn note_polled(&self, id: QpId, status: Status) {
        lock(&self.polled).insert(id, status);
    }

    pub fn forget(&self, id: QpId) {
        lock(&self.polled).remove(&id);
    }

    /// No two queue pairs ever have one id, so entries of earlier laps cannot mislead.
    fn find_in_ring(&self, id: QpId) -> Option<Status> {
        let start = self.ring.as_ptr().cast::<CqBase>();
        (0..self.ring.len() / size_of::<CqBase>())
            // SAFETY: the entry lies within the mapping, which `self` keeps.
            .map(|index| unsafe { Entry::latest(start.add(index)) })
            .filter(|entry| entry.kind() == cqe_type::REQ && entry.status() != req_status::OK)
            .find(|entry| entry.progress().0 == id)
            .map(|entry| send_status(entry.status()))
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
