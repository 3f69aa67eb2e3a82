//! One rank's connections: to the hub, and to the ranks that it has talked to.

use std::net::IpAddr;
use std::time::Duration;

use bellpull_base::{ErrorExt, error};

use super::join::team_failed;
use crate::wire::{Note, Step};
use crate::{Error, ErrorKind, Memory, Peer, PeerId, PeerOptions, Result, Server, Worker};

pub(super) struct Member {
    pub team: u64,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub worker: Worker,
    pub hub: PeerId,
    pub hub_ip: IpAddr,
    /// By rank.
    pub peers: Vec<Option<PeerId>>,
    pub peer_options: PeerOptions,
    /// What every call returns from now on.
    pub failure: Option<Error>,
    /// Accepts the ranks that talk to this one.
    pub _server: Server,
    pub _hub_server: Option<Server>,
}

impl Member {
    /// Runs something that other ranks depend on. If it fails, so does the team.
    pub fn for_all<T>(&mut self, action: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.check()?;
        action(self).map_err(|error| self.give_up(error))
    }

    /// Fails if the team is known to have.
    pub fn check(&mut self) -> Result<()> {
        if self.failure.is_none()
            && let Some(error) = self.worker.peer(self.hub)?.failure().cloned()
        {
            self.give_up(error);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Tells the hub, and hears from it what went wrong first: `error` may be only an effect.
    fn give_up(&mut self, error: Error) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        let (patience, mut verdict) = (self.worker.engine().timeout(), None);
        self.worker.within(patience, |worker| {
            let Ok(mut hub) = worker.peer(self.hub) else { return };
            hub.send_message(&Note::Failed(error.to_string()).to_bytes()).ok();
            let answers = std::iter::from_fn(|| hub.receive_message(patience).ok().flatten());
            verdict = answers.take(2).find_map(|bytes| match Note::from_bytes(&bytes) {
                Ok(Note::Failed(why)) => Some(why),
                _ => None,
            });
            // With no verdict, it is rank 0 that has gone.
            verdict = verdict.take().or_else(|| hub.failure().map(Error::to_string));
        });
        let own = format!("rank {}: ", self.rank);
        let was_first = verdict.as_ref().is_some_and(|why| why.starts_with(&own));
        let kind = if was_first { error.kind() } else { ErrorKind::PeerFailed };
        let why = verdict.unwrap_or_else(|| error.to_string());
        self.failure.insert(team_failed(why).with_kind(kind)).clone()
    }

    /// Waits until every rank has come to `step`.
    pub fn meet(&mut self, step: Step) -> Result<()> {
        self.for_all(|member| match member.ask(&Note::Arrive(step))? {
            Note::Proceed => Ok(()),
            other => Err(unexpected(&other)),
        })
    }

    fn ask(&mut self, question: &Note) -> Result<Note> {
        let (timeout, mut hub) = (self.timeout, self.worker.peer(self.hub)?);
        hub.send_message(&question.to_bytes())?;
        let answer = hub.receive_message(timeout)?;
        match Note::from_bytes(&answer.ok_or_else(|| error!(TimedOut, "it waited {timeout:?}"))?)? {
            Note::Failed(why) => Err(self.failure.insert(team_failed(why)).clone()),
            answer => Ok(answer),
        }
    }

    /// The connection to a rank of the team, which is made when first asked for.
    #[inline]
    pub fn peer(&mut self, rank: usize) -> Result<Peer<'_>> {
        let id = match self.peers[rank] {
            Some(id) => id,
            None => self.for_all(|member| member.connect(rank))?,
        };
        self.worker.peer(id)
    }

    #[cold]
    fn connect(&mut self, rank: usize) -> Result<PeerId> {
        let mut address = match self.ask(&Note::Locate { rank: rank as u32 })? {
            Note::Address(address) => address,
            other => return Err(unexpected(&other)),
        };
        // The hub sees the ranks of its own host on loopback.
        if address.ip().is_loopback() {
            address.set_ip(self.hub_ip);
        }
        let name = format!("rank {rank}");
        let id =
            self.worker.connect_with(address, &self.peer_options).map_err(|e| e.about(&name))?;
        self.worker.peer(id)?.set_name(name);
        Ok(*self.peers[rank].insert(id))
    }

    /// Waits for a word of this rank's. The hub hangs up when any rank fails, which ends the wait.
    pub fn wait_until(
        &mut self,
        memory: &Memory,
        offset: usize,
        condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        self.worker.peer(self.hub)?.wait_until(memory, offset, self.timeout, condition)
    }

    pub fn leave(&mut self) -> Result<()> {
        self.for_all(|member| member.worker.flush())?;
        self.meet(Step::Leave)?;
        self.failure = Some(error!(Closed, "this rank has left the team"));
        // Every rank has flushed, so there is nothing to wait for. A goodbye only spares the
        // other end a warning.
        let peers: Vec<_> = self.worker.peers().collect();
        peers.into_iter().for_each(|peer| drop(self.worker.close(peer)));
        Ok(())
    }
}

fn unexpected(note: &Note) -> Error {
    error!(Malformed, "rank 0 answered with {note:?}")
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.worker.engine().shared.is_inherited() {
            self.give_up(error!(PeerFailed, "it dropped the team without `leave`"));
        }
    }
}
