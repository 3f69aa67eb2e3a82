//! Teams: the processes of one job, which address each other's memory by rank and offset.
//!
//! Every rank keeps one connection to a hub in rank 0, which carries no data. Two ranks connect
//! when one first reaches for the other, and a thread there accepts it.

mod hub;
mod join;
pub(crate) mod launcher;
mod member;
mod venue;

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use bellpull_base::{ErrorExt, error};

use self::member::Member;
use crate::wire::Step;
use crate::{
    Access, Grant, Memory, MemoryOptions, Peer, PeerOptions, RemoteKey, Result, Signal, Worker,
};

/// The most ranks in a team.
const MAX_SIZE: usize = 1 << 16;

/// How to [join](Team::join) a team. What is left unset comes from the variable named here, or
/// else from Open MPI's `mpirun`, Slurm's `srun` or `torchrun`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TeamOptions {
    /// This process's rank, from 0, or else `BELLPULL_RANK`.
    pub rank: Option<usize>,
    /// The number of ranks, or else `BELLPULL_SIZE`.
    pub size: Option<usize>,
    /// Rank 0's host, as `HOST` or `HOST:PORT`, or else `BELLPULL_RENDEZVOUS`. With no port, the
    /// job's name picks one from 20000 to 28999.
    pub rendezvous: Option<String>,
    /// A name that no other job has while this one runs, or else `BELLPULL_JOB`.
    pub job: Option<String>,
    /// How long a rank waits for the others, or else `BELLPULL_TEAM_TIMEOUT`. 5 minutes by
    /// default. A rank's death is noticed without it.
    pub timeout: Option<Duration>,
    /// How ranks connect to each other. With a secret, only those that know it can join or connect.
    pub peer: PeerOptions,
}

/// This process's place among those of a job.
///
/// Every rank must call [`allocate`](Self::allocate), [`barrier`](Self::barrier) and
/// [`leave`](Self::leave) in the same order. If a rank dies, fails in one of those calls or drops
/// its team without leaving, the team has failed: every rank's waits end with the reason.
///
/// ```
/// use bellpull::{Engine, EngineOptions, Team, TeamOptions};
///
/// let mut options = TeamOptions::default();
/// # (options.rank, options.size, options.rendezvous) = (Some(0), Some(1), Some("localhost".into()));
/// let mut team = Team::join(&Engine::open(&EngineOptions::default())?, &options)?;
/// let (rank, size) = (team.rank(), team.size());
///
/// let inbox = team.allocate(8)?;
/// let (mut next, key) = team.reach((rank + 1) % size, &inbox)?;
/// next.put(key, 0, 100 + rank as u64).post()?;
/// team.barrier()?;
/// assert_eq!(inbox.local().load(0)?, 100 + ((rank + size - 1) % size) as u64);
/// team.leave()?;
/// # Ok::<(), bellpull::Error>(())
/// ```
pub struct Team {
    member: Member,
    allocations: u64,
    barriers: u64,
    /// A word for each round of a barrier, with the number of the last to get that far.
    rounds: Symmetric,
}

/// Memory of which every rank of a [`Team`] has the same amount.
///
/// Dropping it revokes this rank's part, so pass a barrier first.
#[must_use = "dropping it revokes this rank's part"]
pub struct Symmetric {
    team: u64,
    /// Its place in the order of the team's allocations.
    number: u64,
    memory: Memory,
    _grant: Grant,
    /// By rank.
    keys: Box<[OnceLock<RemoteKey>]>,
}

impl Team {
    fn new(mut member: Member) -> Result<Self> {
        let rounds = Symmetric::new(&mut member, 0, 8 * MAX_SIZE.ilog2() as usize, &shared())?;
        Ok(Self { member, allocations: 0, barriers: 0, rounds })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.size
    }

    /// Allocates `len` zeroed bytes on every rank, and returns when all have. Each rank may read,
    /// write and, if the device has atomics, update all of them. Ranks on one host map them.
    pub fn allocate(&mut self, len: usize) -> Result<Symmetric> {
        self.allocate_with(len, &shared())
    }

    /// As [`allocate`](Self::allocate), with options for this rank's part.
    pub fn allocate_with(&mut self, len: usize, options: &MemoryOptions) -> Result<Symmetric> {
        self.allocations += 1;
        Symmetric::new(&mut self.member, self.allocations, len, options)
    }

    /// A rank, and the key to its part of `memory`. The first call for a rank connects to it.
    ///
    /// A rank reaches itself in this way for atomics, so that they are atomic against the others'.
    #[inline]
    pub fn reach<'m>(
        &mut self,
        rank: usize,
        memory: &'m Symmetric,
    ) -> Result<(Peer<'_>, &'m RemoteKey)> {
        if memory.team != self.member.team {
            return Err(error!(ForeignKey, "the memory is another team's"));
        }
        memory.reach(&mut self.member, rank)
    }

    /// Waits until the aligned 64-bit word at `offset` in this rank's part of `memory` satisfies
    /// `condition`, and gives its value. Change the word with a [`Signal`], which wakes the waiter.
    ///
    /// The wait ends with an error if the team fails, or at the team's timeout.
    pub fn wait_until(
        &mut self,
        memory: &Symmetric,
        offset: usize,
        condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        self.member.check()?;
        let waited = self.member.wait_until(&memory.memory, offset, condition);
        waited.or_else(|error| self.member.check().and(Err(error)))
    }

    /// Waits until every rank has called it. All that any rank did before is then complete.
    ///
    /// It needs no atomics. Each rank signals, and so connects to, log₂ of the team's size others.
    pub fn barrier(&mut self) -> Result<()> {
        self.barriers += 1;
        let (number, rounds) = (self.barriers, &self.rounds);
        self.member.for_all(|member| {
            member.worker.flush()?;
            // Dissemination: after each round, a rank has heard of twice as many before it.
            for round in 0..member.size.next_power_of_two().ilog2() as usize {
                let (to, word) = ((member.rank + (1 << round)) % member.size, 8 * round);
                let (mut peer, key) = rounds.reach(member, to)?;
                let signalled = peer.signal(Signal::set(key, word, number)).wait();
                signalled.map_err(|error| error.about(format_args!("signalling rank {to}")))?;
                let from = (member.rank + member.size - (1 << round)) % member.size;
                // The sender may be in the next barrier already.
                let heard = member.wait_until(&rounds.memory, word, |seen| seen >= number);
                heard.map_err(|error| {
                    error.about(format_args!("awaiting rank {from} in a barrier"))
                })?;
            }
            Ok(())
        })
    }

    /// The worker that is connected to the other ranks, for requests, counters and flushes.
    ///
    /// One of its peers is the team's own line to rank 0. Close none, and take no messages.
    pub fn worker(&mut self) -> &mut Worker {
        &mut self.member.worker
    }

    /// Flushes, waits until every rank has called it, and disconnects.
    pub fn leave(mut self) -> Result<()> {
        self.member.leave()
    }
}

fn shared() -> MemoryOptions {
    MemoryOptions { shared: true, ..MemoryOptions::default() }
}

impl Symmetric {
    fn new(member: &mut Member, number: u64, len: usize, options: &MemoryOptions) -> Result<Self> {
        let (team, rank) = (member.team, member.rank);
        let name = Self::name(team, number, rank);
        let (memory, grant) = member.for_all(|member| {
            let engine = member.worker.engine();
            // A key with atomic rights covers whole words.
            let words = len.checked_next_multiple_of(8).unwrap_or(len);
            let memory = engine.allocate_with(words, options)?;
            let atomic = if engine.has_atomics() { Access::ATOMIC } else { Access::NONE };
            let grant = memory.grant(.., Access::READ | Access::WRITE | atomic)?;
            grant.publish(&name).map(|()| (memory, grant))
        })?;
        member.meet(Step::Allocate(len as u64))?;
        let keys = (0..member.size).map(|_| OnceLock::new()).collect();
        Ok(Self { team, number, memory, _grant: grant, keys })
    }

    /// Under which a rank publishes its part. Several ranks may be threads of one engine.
    fn name(team: u64, number: u64, rank: usize) -> String {
        format!("team/{team:016x}/{number}/{rank}")
    }

    /// This rank's part. Its length is rounded up to whole 64-bit words.
    pub fn local(&self) -> &Memory {
        &self.memory
    }

    #[inline]
    fn reach<'t>(&self, member: &'t mut Member, rank: usize) -> Result<(Peer<'t>, &RemoteKey)> {
        let Some(slot) = self.keys.get(rank) else {
            return Err(error!(NotFound, "no rank {rank} in a team of {}", member.size));
        };
        member.check()?;
        let key = match slot.get() {
            Some(key) => key,
            None => {
                let key = member.peer(rank)?.look_up(&Self::name(self.team, self.number, rank))?;
                slot.get_or_init(|| key)
            }
        };
        Ok((member.peer(rank)?, key))
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Team(rank {} of {})", self.rank(), self.size())
    }
}

impl fmt::Debug for Symmetric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Symmetric({} bytes on {} ranks)", self.memory.len(), self.keys.len())
    }
}
