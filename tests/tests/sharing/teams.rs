//! Teams at work, and teams that fail.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use bellpull::ErrorKind::*;
use bellpull::{Engine, EngineOptions, Path, Signal, Team, TeamOptions};
use bellpull_tests::{Case, Outcome, PATIENCE, cases};

use crate::child::{Child, Line};
use crate::{options, refused};

pub const ON_EACH_DEVICE: &[Case<str>] =
    cases![a_barrier_completes_every_put, every_rank_adds_to_one_word];
pub const ONCE: &[Case<str>] = cases![
    teams_of_every_small_size_pass_barriers,
    a_barrier_needs_no_atomics,
    ranks_connect_only_when_they_talk,
    a_dead_rank_ends_every_wait,
    a_rank_that_drops_its_team_fails_it,
    ranks_that_disagree_are_told_so,
    a_late_rank_is_named,
    a_timeout_in_a_barrier_fails_every_rank,
    a_wrong_rank_or_memory_changes_nothing,
];
pub const ROLES: &[Case<Line>] = cases![waiting_rank, launched_rank];

/// A name that no other team on this host has.
pub fn new_job() -> String {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    format!("test {} {}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed))
}

pub fn place(job: &str, rank: usize, size: usize) -> TeamOptions {
    let mut options = TeamOptions::default();
    (options.rank, options.size, options.job) = (Some(rank), Some(size), Some(job.into()));
    (options.rendezvous, options.timeout) = (Some("localhost".into()), Some(PATIENCE));
    options
}

/// Runs `work` on `count` threads, with the number of each.
pub fn threads(count: usize, work: impl Fn(usize) -> Outcome + Sync) -> Outcome {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Runs `work` on each rank of a new team, which is a thread with an engine of its own.
fn ranks(engine: &EngineOptions, size: usize, work: impl Fn(Team) -> Outcome + Sync) -> Outcome {
    let job = new_job();
    threads(size, |rank| work(Team::join(&Engine::open(engine)?, &place(&job, rank, size))?))
}

/// Each rank writes to every rank, and finds every rank's word after one barrier.
fn all_to_all(mut team: Team) -> Outcome {
    let (rank, size) = (team.rank(), team.size());
    let board = team.allocate(8 * size)?;
    for round in 1..=5 {
        for other in 0..size {
            let (mut peer, key) = team.reach(other, &board)?;
            peer.put(key, 8 * rank, (100 * round + rank) as u64).post()?;
        }
        team.barrier()?;
        for other in 0..size {
            assert_eq!(board.local().load(8 * other)?, (100 * round + other) as u64);
        }
        team.barrier()?;
    }
    Ok(team.leave()?)
}

fn by_rdma(device: &str) -> EngineOptions {
    let mut options = options(device);
    options.path = Some(Path::Rdma);
    options
}

fn a_barrier_completes_every_put(device: &str) -> Outcome {
    ranks(&options(device), 3, all_to_all)?;
    ranks(&by_rdma(device), 3, all_to_all)
}

fn teams_of_every_small_size_pass_barriers(device: &str) -> Outcome {
    [1, 2, 4, 5].into_iter().try_for_each(|size| ranks(&options(device), size, all_to_all))
}

fn a_barrier_needs_no_atomics(_: &str) -> Outcome {
    let mut options = by_rdma("bnxt-p5-model");
    options.devices[0].model = Some("no-atomics".into());
    assert!(!Engine::open(&options)?.has_atomics());
    ranks(&options, 3, all_to_all)
}

fn every_rank_adds_to_one_word(device: &str) -> Outcome {
    ranks(&options(device), 3, |mut team| {
        let counter = team.allocate(1)?;
        for _ in 0..100 {
            let (mut root, key) = team.reach(0, &counter)?;
            root.signal(Signal::add(key, 0, 1)).post()?;
        }
        if team.rank() == 0 {
            assert_eq!(team.wait_until(&counter, 0, |sum| sum >= 300)?, 300);
        }
        Ok(team.leave()?)
    })
}

fn ranks_connect_only_when_they_talk(device: &str) -> Outcome {
    ranks(&options(device), 8, |mut team| {
        let memory = team.allocate(8)?;
        assert_eq!(team.worker().peers().count(), 1, "the hub");
        for _ in 0..2 {
            team.reach((team.rank() + 1) % 8, &memory)?;
            assert_eq!(team.worker().peers().count(), 2, "and the next rank");
        }
        team.barrier()?;
        assert_eq!(team.worker().peers().count(), 4, "and those 2 and 4 further on");
        Ok(team.leave()?)
    })
}

fn join_as_launched() -> bellpull::Result<Team> {
    Team::join(&Engine::open(&EngineOptions::default())?, &TeamOptions::default())
}

fn launched_rank(parent: &Line) -> Outcome {
    let team = match join_as_launched() {
        Ok(team) => team,
        Err(error) => return parent.say(error.to_string()),
    };
    let name = format!("{team:?}");
    all_to_all(team)?;
    parent.say(name)
}

/// Waits in the way that it is told to, and reports the error.
fn waiting_rank(parent: &Line) -> Outcome {
    let mut team = join_as_launched()?;
    let memory = team.allocate(8)?;
    let error = match &*parent.ask("ready")? {
        "barrier" => team.barrier().unwrap_err(),
        "word" => team.wait_until(&memory, 0, |word| word != 0).unwrap_err(),
        "allocate" => team.allocate(8).unwrap_err(),
        _ => return parent.say(format!("{:?}", team.leave().unwrap_err())),
    };
    refused(team.reach(0, &memory), error.kind(), &error.to_string());
    parent.ask(format!("{error:?}")).map(drop)
}

/// The team's timeout is the default of minutes, so only the death can end these waits in time.
fn a_dead_rank_ends_every_wait(device: &str) -> Outcome {
    for (victim, waits) in [(2, ["word", "barrier", "allocate"]), (0, ["leave", "word", "barrier"])]
    {
        let job = new_job();
        let start = |rank: usize| {
            let rank = rank.to_string();
            let variables = [
                ("BELLPULL_DEVICE", device),
                ("BELLPULL_TIMEOUT", "30s"),
                ("BELLPULL_RANK", &rank),
                ("BELLPULL_SIZE", "4"),
                ("BELLPULL_RENDEZVOUS", "localhost"),
                ("BELLPULL_JOB", &job),
            ];
            Child::start_with("waiting_rank", &variables)
        };
        let mut children = (0..4).map(start).collect::<Outcome<Vec<_>>>()?;
        children.iter().try_for_each(|child| child.hear().map(drop))?;
        let mut doomed = children.remove(victim);
        children.iter().zip(waits).try_for_each(|(child, wait)| child.say(wait))?;
        doomed.kill()?;
        for child in &children {
            let error = child.hear_text()?;
            assert!(
                error.contains("PeerFailed") && error.contains(&format!("rank {victim}")),
                "{error}"
            );
        }
    }
    Ok(())
}

fn a_rank_that_drops_its_team_fails_it(device: &str) -> Outcome {
    ranks(&options(device), 3, |team| {
        if team.rank() != 1 {
            refused(team.leave(), PeerFailed, "rank 1: it dropped the team without `leave`");
        }
        Ok(())
    })
}

fn ranks_that_disagree_are_told_so(device: &str) -> Outcome {
    ranks(&options(device), 2, |mut team| {
        let allocated = team.allocate(8 << team.rank());
        refused(allocated, PeerFailed, "to allocate 16 bytes");
        Ok(())
    })?;
    ranks(&options(device), 2, |mut team| {
        let (len, kind) = [(8, PeerFailed), (0, InvalidInput)][team.rank()];
        refused(team.allocate(len), kind, "rank 1: cannot allocate 0 bytes");
        Ok(())
    })
}

fn a_late_rank_is_named(device: &str) -> Outcome {
    let mut alone = place(&new_job(), 0, 12);
    alone.timeout = Some(Duration::from_millis(50));
    let absent = "ranks [1, 2, 3, 4, 5, 6, 7, 8] and 3 more had not come to join";
    refused(Team::join(&crate::open(device)?, &alone), TimedOut, absent);
    alone.rank = Some(1);
    refused(Team::join(&crate::open(device)?, &alone), TimedOut, "rank 0 was not found");
    Ok(())
}

fn a_timeout_in_a_barrier_fails_every_rank(device: &str) -> Outcome {
    let job = new_job();
    threads(2, |rank| {
        let mut place = place(&job, rank, 2);
        place.timeout = Some([PATIENCE, Duration::from_secs(2)][rank]);
        let mut team = Team::join(&crate::open(device)?, &place)?;
        let memory = team.allocate(8)?;
        let why = "rank 1: awaiting rank 0 in a barrier";
        match rank {
            0 => refused(team.wait_until(&memory, 0, |word| word != 0), PeerFailed, why),
            _ => refused(team.barrier(), TimedOut, why),
        }
        Ok(())
    })
}

fn a_wrong_rank_or_memory_changes_nothing(device: &str) -> Outcome {
    let (engine, place) = (crate::open(device)?, place(&new_job(), 0, 1));
    let (mut team, mut other) = (Team::join(&engine, &place)?, Team::join(&engine, &place)?);
    let (memory, foreign) = (team.allocate(8)?, other.allocate(8)?);
    refused(team.reach(1, &memory), NotFound, "no rank 1 in a team of 1");
    refused(team.reach(0, &foreign), ForeignKey, "another team's");
    refused(team.wait_until(&memory, 8, |_| true), OutOfBounds, "offset 8");
    all_to_all(team)
}
