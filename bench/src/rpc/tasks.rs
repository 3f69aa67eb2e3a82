//! A window of calls through the Tokio handle: each from a task of its own, which awaits its answer.
//!
//! The runtime has one thread, as the client that polls has, and the server is the same.

use anyhow::{Context, Result};
use bellpull::tokio::SharedWorker;
use bellpull::{Path, PeerId};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinSet;

use crate::call::{self, Bytes};
use crate::engine::Session;
use crate::load::{self, BATCH, SPAN, WINDOW};

/// Makes every [`WINDOW`]th call, from `first` on.
async fn make_calls(
    worker: SharedWorker,
    server: PeerId,
    first: u64,
    mut answers: Receiver<Bytes>,
) -> Result<()> {
    let mut number = first;
    loop {
        worker.send(server, &call::request(number)).await?;
        call::check(&answers.recv().await.context("the answers have ended")?, number)?;
        number += WINDOW;
    }
}

/// Passes a batch of answers to their callers.
async fn pass_answers_on(worker: SharedWorker, callers: &[Sender<Bytes>]) -> Result<()> {
    for _ in 0..BATCH {
        let answer = worker.receive(|answer| Bytes::try_from(&*answer)).await??;
        callers[(call::number_of(&answer)? % WINDOW) as usize].try_send(answer)?;
    }
    Ok(())
}

pub fn run(path: Path) -> Result<()> {
    let (session, worker) = Session::start(path, 1)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _inside = runtime.enter();
    let (worker, mut tasks) = (SharedWorker::new(worker)?, JoinSet::new());
    let spawn_caller = |first| {
        let (caller, answers) = mpsc::channel(1);
        tasks.spawn(make_calls(worker.clone(), session.peers[0], first, answers));
        caller
    };
    let callers: &[_] = Vec::from_iter((0..WINDOW).map(spawn_caller)).leak();
    load::mean("window", SPAN, || {
        tasks.spawn(pass_answers_on(worker.clone(), callers));
        // A caller ends only if it fails.
        runtime.block_on(tasks.join_next()).context("no task is left")??
    })?;
    runtime.block_on(tasks.shutdown());
    worker.with(|worker| session.finish(worker, None))
}
