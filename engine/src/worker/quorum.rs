//! Following requests without taking them: their status, their events, and quorums of them.

use bellpull_base::{ErrorExt, error};

use super::{Outcome, Request, Worker};
use crate::{Error, Result};

impl Worker {
    /// Waits until `needed` of the requests have succeeded.
    ///
    /// It only borrows them, so however it ends, each is still there with its result and its buffer.
    /// [`status`](Self::status) tells which have ended and how, and [`wait`](Self::wait) takes
    /// a result. Drop those that are of no more interest.
    ///
    /// | It fails | With |
    /// |---|---|
    /// | as soon as too many have failed | the error of the first of those in `requests` |
    /// | at the deadline of [`within`](Self::within) | [`TimedOut`](crate::ErrorKind::TimedOut) |
    /// | at once, if one is another worker's or there are fewer than `needed` | [`InvalidInput`](crate::ErrorKind::InvalidInput) |
    ///
    /// It allocates only to make an error.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let grant = engine.allocate(4096)?.grant(.., Access::READ | Access::WRITE)?;
    /// # let server = engine.listen("127.0.0.1:0")?.serve()?;
    /// # let (mut worker, mut replicas) = (engine.worker()?, Vec::new());
    /// # for _ in 0..3 {
    /// #     let id = worker.connect(server.local_addr())?;
    /// #     replicas.push((id, worker.peer(id)?.unpack(&grant.pack())?));
    /// # }
    /// let mut puts = Vec::new();
    /// for (id, key) in &replicas {
    ///     // A replica that is known to have failed refuses the put, and is left out.
    ///     puts.extend(worker.peer(*id)?.put(key, 0, "an entry").start().ok());
    /// }
    /// let committed = worker.wait_for_quorum(&puts, 2);
    /// for (nth, put) in puts.iter().enumerate() {
    ///     match worker.status(put) {
    ///         Some(Ok(())) => println!("the replica of put {nth} has it"),
    ///         Some(Err(error)) => println!("the replica of put {nth} has failed: {error}"),
    ///         None => println!("the replica of put {nth} is behind"),
    ///     }
    /// }
    /// committed?;
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias("MPI_Waitsome", "MPI_Waitany", "MPI_Waitall"))]
    pub fn wait_for_quorum<T: Outcome>(
        &mut self,
        requests: &[Request<T>],
        needed: usize,
    ) -> Result<()> {
        self.block(self.deadline, |worker| worker.poll_quorum(requests, needed)).unwrap_or_else(
            || {
                let succeeded = requests.iter().filter_map(|it| self.status(it)?.ok()).count();
                let all = requests.len();
                Err(error!(
                    TimedOut,
                    "{succeeded} of {all} requests had succeeded at the deadline, and {needed} must"
                )
                .uncertain())
            },
        )
    }

    /// How a request has ended, or `None` while it is in flight. Unlike [`test`](Self::test) it
    /// makes no progress, and unlike [`wait`](Self::wait) it leaves the request as it is.
    ///
    /// For another worker's request it gives [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let grant = engine.allocate(4096)?.grant(.., Access::READ | Access::WRITE)?;
    /// # let mut worker = engine.worker()?;
    /// # let id = worker.loopback()?;
    /// # let key = worker.peer(id)?.unpack(&grant.pack())?;
    /// let request = worker.peer(id)?.get_value::<u64>(&key, 0).start()?;
    /// worker.flush()?;
    /// assert!(matches!(worker.status(&request), Some(Ok(()))));
    /// assert_eq!(worker.wait(request)?, 0);
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias = "MPI_Request_get_status")]
    pub fn status<T: Outcome>(&self, request: &Request<T>) -> Option<Result<()>> {
        match self.slots.find(&request.handle) {
            Ok(slot) => Some(self.slots.status(slot)?.map_err(Error::clone)),
            Err(error) => Some(Err(error)),
        }
    }

    /// Makes the end of any request an [`Event::Ended`](crate::Event::Ended) with `id`, even if it
    /// has come already. While the request is in flight, a later id replaces an earlier one.
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, Event};
    /// # let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
    /// # let id = worker.loopback()?;
    /// let flush = worker.peer(id)?.start_flush();
    /// worker.announce(&flush, 7)?;
    /// assert_eq!(worker.next_event(std::time::Duration::from_secs(5)), Some(Event::Ended(7)));
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    pub fn announce<T: Outcome>(&mut self, request: &Request<T>, id: u64) -> Result<()> {
        let slot = self.slots.find(&request.handle)?;
        self.slots[slot].set_id(id);
        if self.slots[slot].has_ended() {
            self.events.push_ended(id, &mut self.slots);
        }
        Ok(())
    }

    /// The non-blocking form of [`wait_for_quorum`](Self::wait_for_quorum).
    pub(crate) fn poll_quorum<T: Outcome>(
        &self,
        requests: &[Request<T>],
        needed: usize,
    ) -> Option<Result<()>> {
        if let Some(index) = requests.iter().position(|it| self.slots.find(&it.handle).is_err()) {
            let error = error!(InvalidInput, "request {index} belongs to another worker");
            return Some(Err(error.uncertain()));
        }
        verdict(requests.iter().map(|request| self.slots.status(request.slot())), needed)
    }
}

/// Whether `needed` requests have succeeded, given the status of each. `None` while that is open.
fn verdict<'a>(
    statuses: impl ExactSizeIterator<Item = Option<Result<(), &'a Error>>>,
    needed: usize,
) -> Option<Result<()>> {
    let all = statuses.len();
    if needed > all {
        let error = error!(InvalidInput, "cannot wait for {needed} of {all} requests");
        return Some(Err(if all > 0 { error.uncertain() } else { error }));
    }
    let (mut succeeded, mut failed, mut first_error) = (0, 0, None);
    for result in statuses.flatten() {
        match result {
            Ok(()) => succeeded += 1,
            Err(error) => {
                failed += 1;
                first_error.get_or_insert(error);
            }
        }
    }
    if succeeded >= needed {
        return Some(Ok(()));
    }
    let error = first_error.filter(|_| all - failed < needed)?;
    let tally = format_args!("{failed} of {all} requests have failed, so {needed} cannot succeed");
    // The other requests may have applied, whatever this one did.
    Some(Err(error.clone().about(tally).uncertain()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;

    proptest! {
        /// It is open exactly while the ends of the requests in flight could still decide it.
        #[test]
        fn a_verdict_comes_as_soon_as_it_is_certain(
            ends in prop::collection::vec(prop::option::of(any::<bool>()), 0..7),
            needed in 0..8usize,
        ) {
            let errors = Vec::from_iter((0..ends.len()).map(|it| error!(PeerFailed, "#{it}")));
            let statuses = (ends.iter().zip(&errors))
                .map(|(end, error)| end.map(|is_ok| if is_ok { Ok(()) } else { Err(error) }));
            let is_reached_if =
                |rest| ends.iter().filter(|end| end.unwrap_or(rest)).count() >= needed;
            match verdict(statuses, needed) {
                None => prop_assert!(is_reached_if(true) && !is_reached_if(false)),
                Some(Ok(())) => prop_assert!(is_reached_if(false)),
                Some(Err(error)) if needed > ends.len() => {
                    prop_assert_eq!(error.kind(), ErrorKind::InvalidInput);
                }
                Some(Err(error)) => {
                    prop_assert!(!is_reached_if(true) && error.may_have_applied());
                    prop_assert_eq!(error.kind(), ErrorKind::PeerFailed);
                    let first = ends.iter().position(|&end| end == Some(false)).unwrap();
                    let name = format!("#{first}");
                    prop_assert!(error.to_string().contains(&name));
                }
            }
        }
    }
}
