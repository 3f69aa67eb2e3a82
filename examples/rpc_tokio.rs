//! RPC between processes, with Tokio. At each end, all tasks share one worker.
//!
//! A client's tasks share one connection, and a call's id leads its answer to the task that waits for it.

mod checksums;
mod processes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bellpull::tokio::{AsyncListener, SharedWorker};
use bellpull::{Engine, EngineOptions, Event, PeerId, PeerOptions};
use checksums::{answer, checksum, worker};
use processes::{Child, Outcome};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

const CLIENTS: usize = 3;
/// The tasks of each client, and the calls of each task.
const TASKS: u64 = 64;
const CALLS: u64 = 5;
/// The server's tasks that answer calls.
const HANDLERS: usize = 4;

fn main() -> Outcome {
    processes::play(&[("main", run), ("server", serve), ("client", call_from_tasks)])
}

fn run(_: &str) -> Outcome {
    let mut server = Child::start("server", "")?;
    let address = server.line()?;
    let early = (1..CLIENTS).map(|_| Child::start("client", &address));
    early.collect::<Outcome<Vec<_>>>()?.into_iter().try_for_each(Child::join)?;
    // It sleeps when it has nothing to do, and the next client wakes it.
    server.wait_until_asleep()?;
    Child::start("client", &address)?.join()?;
    server.join()
}

#[tokio::main(flavor = "current_thread")]
async fn serve(_: &str) -> Outcome {
    let engine = Engine::open(&EngineOptions::default())?;
    let (listener, worker) = (engine.listen("127.0.0.1:0")?, SharedWorker::new(worker(&engine)?)?);
    println!("{}", listener.local_addr());

    let mut tasks = JoinSet::new();
    tasks.spawn(accept_clients(worker.clone(), AsyncListener::new(listener)?));
    for _ in 0..HANDLERS {
        tasks.spawn(answer_calls(worker.clone()));
    }
    tasks.spawn(see_clients_off(worker));
    // Only the last one ends, unless another fails.
    tasks.join_next().await.ok_or("no task")??
}

async fn accept_clients(worker: SharedWorker, mut listener: AsyncListener) -> Outcome {
    loop {
        if let Err(error) = worker.accept(listener.next().await?, &PeerOptions::default()) {
            eprintln!("cannot accept a client: {error}");
        }
    }
}

async fn answer_calls(worker: SharedWorker) -> Outcome {
    loop {
        if let (client, Err(error)) = worker.receive(|call| (call.sender(), answer(call))).await? {
            // Otherwise its call would wait for ever.
            eprintln!("dropping a client: {error}");
            worker.with(|worker| worker.abort(client)).ok();
        }
    }
}

async fn see_clients_off(worker: SharedWorker) -> Outcome {
    let mut departed = 0;
    while departed < CLIENTS {
        if let Event::Disconnected(client) = worker.next_event().await? {
            worker.with(|worker| worker.abort(client))?;
            departed += 1;
        }
    }
    println!("the server has seen {departed} clients off");
    Ok(())
}

/// A connection on which any number of tasks make calls.
#[derive(Clone)]
struct Client {
    worker: SharedWorker,
    server: PeerId,
    /// The calls in flight, by id.
    callers: Arc<Mutex<HashMap<u64, oneshot::Sender<Vec<u8>>>>>,
}

impl Client {
    async fn call(&self, id: u64, argument: &[u8]) -> Outcome<Vec<u8>> {
        let (caller, answer) = oneshot::channel();
        self.callers.lock().unwrap().insert(id, caller);
        self.worker.send(self.server, &[&id.to_le_bytes(), argument].concat()).await?;
        Ok(answer.await?)
    }

    async fn pass_answers_on(self) -> Outcome {
        loop {
            let answer = self.worker.receive(|answer| {
                answer
                    .split_first_chunk()
                    .map(|(id, rest)| (u64::from_le_bytes(*id), rest.to_vec()))
            });
            let (id, answer) = answer.await?.ok_or("an answer has no id")?;
            let caller = self.callers.lock().unwrap().remove(&id).ok_or("nobody made that call")?;
            // The caller may have been cancelled.
            caller.send(answer).ok();
        }
    }

    async fn await_failure(self) -> Outcome {
        while self.worker.next_event().await? != Event::Disconnected(self.server) {}
        Err("the server has gone".into())
    }
}

#[tokio::main(worker_threads = 2)]
async fn call_from_tasks(address: &str) -> Outcome {
    let worker = SharedWorker::new(worker(&Engine::open(&EngineOptions::default())?)?)?;
    let server = worker.connect(address, &PeerOptions::default()).await?;
    let client = Client { worker, server, callers: Arc::default() };

    let mut tasks = JoinSet::new();
    tasks.spawn(client.clone().pass_answers_on());
    tasks.spawn(client.clone().await_failure());
    for task in 0..TASKS {
        let client = client.clone();
        tasks.spawn(async move {
            for id in task * CALLS..(task + 1) * CALLS {
                let argument = [id, !id, task].map(u64::to_le_bytes);
                let argument = argument.as_flattened();
                assert_eq!(client.call(id, argument).await?, checksum(argument));
            }
            Ok(())
        });
    }
    // The first two end only if they fail.
    for _ in 0..TASKS {
        tasks.join_next().await.ok_or("no task")???;
    }
    println!("{TASKS} tasks have made {} calls", TASKS * CALLS);
    Ok(client.worker.close(server).await?)
}
