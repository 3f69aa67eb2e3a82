//! Ranks that find their own team, and no other.

use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use bellpull::ErrorKind::*;
use bellpull::{Secret, Team};
use bellpull_tests::{Case, Outcome, cases};

use crate::child::Child;
use crate::teams::{new_job, place, threads};
use crate::{eventually, open, refused};

pub const ONCE: &[Case<str>] = cases![
    each_launchers_variables_make_a_team,
    a_job_passes_over_a_port_that_another_has,
    a_job_forms_one_team_after_another,
    an_intruder_is_refused_and_the_team_forms,
    rank_0_says_if_it_is_not_where_the_others_look,
];

/// Starts a rank with `settings`, in which `#` stands for its number and `JOB` for the job's name.
fn launch(device: &str, settings: &str, job: &str, rank: usize) -> Outcome<Child> {
    let settings = settings.replace('#', &rank.to_string()).replace("=JOB", &format!("={job}"));
    let mut variables: Vec<_> =
        settings.split(", ").flat_map(|pair| pair.split_once('=')).collect();
    variables.extend([("BELLPULL_DEVICE", device), ("BELLPULL_TIMEOUT", "30s")]);
    Child::start_with("launched_rank", &variables)
}

fn each_launchers_variables_make_a_team(device: &str) -> Outcome {
    let store = TcpListener::bind("127.0.0.1:0")?;
    let torchrun = format!(
        "RANK=#, WORLD_SIZE=2, LOCAL_WORLD_SIZE=1, MASTER_ADDR=localhost, MASTER_PORT={}, \
         TORCHELASTIC_RUN_ID=none",
        store.local_addr()?.port()
    );
    let launchers = [
        "OMPI_COMM_WORLD_RANK=#, OMPI_COMM_WORLD_SIZE=2, OMPI_COMM_WORLD_LOCAL_SIZE=2, \
         PMIX_NAMESPACE=JOB",
        "SLURM_PROCID=#, SLURM_STEP_NUM_TASKS=2, SLURM_STEP_NUM_NODES=1, SLURM_JOB_ID=JOB",
        &torchrun,
        "BELLPULL_RANK= #\r, BELLPULL_SIZE=02 , BELLPULL_RENDEZVOUS=tcp://LocalHost, \
         BELLPULL_JOB=JOB",
    ];
    let mut children = Vec::new();
    for settings in launchers {
        let job = new_job();
        children.extend([launch(device, settings, &job, 1)?, launch(device, settings, &job, 0)?]);
    }
    for (child, rank) in children.iter().zip([1, 0].into_iter().cycle()) {
        assert_eq!(child.hear_text()?, format!("Team(rank {rank} of 2)"));
    }
    Ok(())
}

/// The ports that a job's name picks, as the error of a rank that finds nobody lists them.
fn ports(device: &str, job: &str) -> Outcome<Vec<u16>> {
    let mut options = place(job, 1, 2);
    options.timeout = Some(std::time::Duration::from_nanos(1));
    let error = Team::join(&open(device)?, &options).unwrap_err().to_string();
    let list = error.split(['[', ']']).nth(1).unwrap();
    Ok(list.split(", ").map(str::parse).collect::<Result<_, _>>()?)
}

fn a_job_passes_over_a_port_that_another_has(device: &str) -> Outcome {
    let (job, rival) = (new_job(), new_job());
    let port = ports(device, &job)?[0];
    let join_rival = |rank| {
        let mut options = place(&rival, rank, 2);
        options.rendezvous = Some(format!("127.0.0.1:{port}"));
        Ok(Team::join(&open(device)?, &options)?.leave()?)
    };
    threads(2, |thread| {
        if thread == 0 {
            return join_rival(0);
        }
        // The rival has the port, and a seat for just such a rank 1.
        eventually(|| TcpStream::connect(("127.0.0.1", port)))?;
        threads(2, |rank| Ok(Team::join(&open(device)?, &place(&job, rank, 2))?.leave()?))?;
        join_rival(1)
    })
}

fn a_job_forms_one_team_after_another(device: &str) -> Outcome {
    let job = new_job();
    threads(3, |rank| {
        let (engine, place) = (open(device)?, place(&job, rank, 3));
        let mut first = Team::join(&engine, &place)?;
        for _ in 0..3 {
            Team::join(&engine, &place)?.leave()?;
        }
        first.barrier()?;
        Ok(first.leave()?)
    })
}

fn an_intruder_is_refused_and_the_team_forms(device: &str) -> Outcome {
    let job = new_job();
    let address = format!("127.0.0.1:{}", ports(device, &job)?[0]);
    let join = |rank, size, secret: &str| {
        let mut options = place(&job, rank, size);
        (options.rendezvous, options.peer.secret) =
            (Some(address.clone()), Some(Secret::new(secret)?));
        Team::join(&open(device)?, &options)
    };
    let (done, results) = mpsc::channel();
    std::thread::scope(|scope| {
        for rank in [0, 1, 1] {
            let done = done.clone();
            scope.spawn(move || done.send(join(rank, 3, "ours").and_then(Team::leave)));
        }
        refused(results.recv()?, InvalidInput, "another process is rank 1");
        refused(join(2, 4, "ours"), InvalidInput, "its team has 3 ranks, not 4");
        refused(join(2, 3, "theirs"), PermissionDenied, "secrets differ");
        refused(join(0, 3, "ours"), Exhausted, "is in use");
        join(2, 3, "ours")?.leave()?;
        results.iter().take(2).try_for_each(|result| Ok(result?))
    })
}

fn rank_0_says_if_it_is_not_where_the_others_look(device: &str) -> Outcome {
    // Rank 0 only tries to bind this address, which is reserved for documentation.
    let settings = "OMPI_COMM_WORLD_RANK=#, OMPI_COMM_WORLD_SIZE=2, \
        OMPI_MCA_orte_hnp_uri=1.0;tcp://203.0.113.9:1";
    let error = launch(device, settings, "", 0)?.hear_text()?;
    assert!(error.contains("at 203.0.113.9, and it is not there"), "{error}");
    Ok(())
}
