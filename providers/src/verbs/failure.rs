//! Ending the requests of a queue pair that has failed.

use std::collections::VecDeque;

use bellpull_base::{ErrorExt, log};

use super::queue_pair::Qp;
use super::wr_table::WrTable;
use super::{Completion, Failure, Status};
use crate::Result;
use crate::dump::Dump;
use crate::provider::{Queue, WorkQueues};

impl Qp {
    /// Moves the queue pair to the error state, unless the device is known to have stopped it
    /// already.
    pub fn stop(&mut self) -> Result<()> {
        if !self.stopped {
            self.domain.device().control().fail_qp(self.handle)?;
            self.stopped = true;
            // The device flushes only the WQEs that it has been told of. This comes after the
            // change of state, so that a deferred WR is flushed and never executed.
            if self.queues.flushes_only_rung_sends() {
                self.ring_deferred();
            }
        }
        self.close();
        Ok(())
    }

    /// Retires the WR that an error CQE names, and records the queue pair's first cause of failure.
    /// Returns `None` if the `WrTable` rejects the position.
    pub fn fail(
        &mut self,
        queue: Queue,
        position: u32,
        mut status: Status,
        vendor_error: u32,
    ) -> Option<Completion> {
        let ended = self.table(queue).retire(position)?;
        if (queue, status) == (Queue::Send, Status::Flushed) {
            status = self.queues.status_of_flushed(position);
        }
        let ever_worked = match self.failure {
            Some(failure) => failure.ever_worked,
            None => self.first_failure(queue, position),
        };
        // The send and receive queues report in any order, so a flush CQE can come before the CQE
        // of the error that caused it.
        let is_cause = |known: Failure| known.status == Status::Flushed && status != known.status;
        if self.failure.is_none_or(is_cause) {
            let (id, operation, connection) =
                (ended.id, ended.summary.operation(), self.connection);
            self.failure =
                Some(Failure { id, operation, status, vendor_error, ever_worked, connection });
        }
        Some(ended.into_failure(self.id, status))
    }

    /// Flushes both queues in software, for a device that writes no flush CQEs or whose CQEs cannot
    /// be trusted. A buffer must not come back while the NIC can still write it, so the queue pair
    /// is stopped first.
    pub fn flush(&mut self, into: &mut VecDeque<Result<Completion>>) {
        self.close();
        if let Err(error) = self.stop() {
            let error = error.remedy("its requests end at the latest when it is destroyed");
            return into.push_back(Err(error.about(self.domain.device().name())));
        }
        for queue in [Queue::Send, Queue::Receive] {
            for position in self.table(queue).positions() {
                into.extend(self.fail(queue, position, Status::Flushed, 0).map(Ok));
            }
        }
    }

    /// Describes its state, and then its rings.
    pub fn dump(&self, to: &mut Dump) {
        to.line(format_args!("queue pair of {}: {:?}", self.domain.device().name(), self.state));
        if let Some(connection) = self.connection {
            to.line(format_args!("from {connection}"));
        }
        if let Some(failure) = self.failure {
            to.line(failure);
        }
        for (name, table) in [("sends", &self.send), ("receives", &self.receive)] {
            to.line(format_args!("{name}: {} posted, {} ended", table.head(), table.retired()));
        }
        self.queues.dump(to);
    }

    /// Stops the queue pair after its first error CQE. Returns whether any WR had succeeded before.
    fn first_failure(&mut self, queue: Queue, position: u32) -> bool {
        // The device is in the error state already. Asking for it again makes rxe flush a receive
        // that was posted after its last flush, and brings the kernel's record of the state up to
        // date.
        if let Err(error) = self.stop() {
            log!(DEBUG, %error, "cannot confirm that a queue pair has failed");
            self.close();
        }
        let other = if queue == Queue::Send { &self.receive } else { &self.send };
        other.retired() > 0 || self.table(queue).has_earlier(position)
    }

    fn table(&mut self, queue: Queue) -> &mut WrTable {
        if queue == Queue::Send { &mut self.send } else { &mut self.receive }
    }
}
