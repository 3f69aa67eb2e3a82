//! Ending the requests of a queue pair that has failed.

use std::collections::VecDeque;

use bellpull_base::{ErrorExt, log};

use super::queue_pair::{Qp, State};
use super::wr_table::{RetiredWr, WrTable};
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
        let other = if queue == Queue::Send { &self.receive } else { &self.send };
        let follows_others = other.retired() > 0 || self.table(queue).has_earlier(position);
        Some(self.end_in_failure(ended, follows_others, status, vendor_error))
    }

    /// As [`fail`](Self::fail), for a receive that has left the shared queue's table.
    pub fn fail_shared(
        &mut self,
        ended: RetiredWr,
        status: Status,
        vendor_error: u32,
    ) -> Completion {
        self.end_in_failure(ended, self.send.retired() > 0, status, vendor_error)
    }

    /// `follows_others` is whether a WR of the queue pair's own queues ended before this one.
    fn end_in_failure(
        &mut self,
        ended: RetiredWr,
        follows_others: bool,
        status: Status,
        vendor_error: u32,
    ) -> Completion {
        let ever_worked = match self.failure {
            Some(failure) => failure.ever_worked,
            None => {
                self.confirm_failure();
                follows_others || self.has_received_shared
            }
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
        ended.into_failure(self.id, status)
    }

    /// Has the device flush the shared receive that the queue pair may be filling. Destroying a
    /// working queue pair writes no CQE, and only a CQE can tell which receive that is.
    pub fn give_up_shared_receive(&mut self) {
        // One that failed to connect may have got as far as RTR, and received there.
        if self.srq.is_none() || self.state == State::Created {
            return;
        }
        match self.stop() {
            Ok(()) => self.domain.device().control().await_last_wqe(self.id),
            Err(error) => log!(DEBUG, %error, "a receive may stay until its SRQ is destroyed"),
        }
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

    /// Stops the queue pair after its first error CQE.
    fn confirm_failure(&mut self) {
        // The device is in the error state already. Asking for it again makes rxe flush a receive
        // that was posted after its last flush, and brings the kernel's record of the state up to
        // date.
        if let Err(error) = self.stop() {
            log!(DEBUG, %error, "cannot confirm that a queue pair has failed");
            self.close();
        }
    }

    fn table(&mut self, queue: Queue) -> &mut WrTable {
        if queue == Queue::Send { &mut self.send } else { &mut self.receive }
    }
}
