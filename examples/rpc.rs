//! RPC between processes: many clients, and one server thread that sleeps when it is idle.
//!
//! The server has a single wait, for new clients, calls and departures.

mod checksums;
mod processes;

use std::thread;
use std::time::Duration;

use bellpull::{Engine, EngineOptions, ErrorKind, Event, PeerOptions};
use checksums::{answer, checksum, worker};
use processes::{Child, Outcome, PATIENCE};

const GREETING: &[u8] = b"checksums, version 1";
const PROCESSES: usize = 3;
/// The clients in each process.
const THREADS: usize = 4;
const CALLS: u64 = 100;
/// How many calls each client has in flight.
const WINDOW: u64 = 8;

fn main() -> Outcome {
    processes::play(&[("main", run), ("server", serve), ("clients", call_from_threads)])
}

fn run(_: &str) -> Outcome {
    let mut server = Child::start("server", "")?;
    let address = server.line()?;

    let stranger = worker(&Engine::open(&EngineOptions::default())?)?.connect(&address);
    assert_eq!(stranger.map_err(|error| error.kind()), Err(ErrorKind::PermissionDenied));
    let first = Child::start("clients", &address)?;
    let second = Child::start("clients", &address)?;
    first.join().and(second.join())?;
    // It sleeps when it has nothing to do, and the next clients wake it.
    server.wait_until_asleep()?;
    (2..PROCESSES).try_for_each(|_| Child::start("clients", &address)?.join())?;
    server.join()
}

fn serve(_: &str) -> Outcome {
    let engine = Engine::open(&EngineOptions::default())?;
    let (listener, mut worker) = (engine.listen("127.0.0.1:0")?, worker(&engine)?);
    worker.watch_listener(&listener, 0)?;
    println!("{}", listener.local_addr());

    let (mut answered, mut departed) = (0, 0);
    while departed < PROCESSES * THREADS {
        match worker.next_event(Duration::MAX) {
            Some(Event::Incoming(_)) => match listener.next(Duration::ZERO)? {
                Some(client) if client.greeting() == GREETING => {
                    // With no time, a client whose MAC address is unknown gets only one search.
                    if let Err(error) = worker.within(Duration::ZERO, |it| it.accept(client)) {
                        eprintln!("cannot accept a client: {error}");
                    }
                }
                Some(client) => client.refuse("this is the checksum service, version 1"),
                None => {}
            },
            Some(Event::Received(client)) => {
                let outcome = worker.receive(Duration::ZERO)?.map(answer);
                answered += u64::from(matches!(outcome, Some(Ok(()))));
                // A client that makes bad calls, or takes no answers, holds up no other.
                if let Some(Err(error)) = outcome {
                    eprintln!("dropping a client: {error}");
                    worker.abort(client)?;
                    departed += 1;
                }
            }
            Some(Event::Disconnected(client)) => {
                worker.abort(client)?;
                departed += 1;
            }
            _ => {}
        }
    }
    assert_eq!(answered, (PROCESSES * THREADS) as u64 * CALLS);
    println!("the server answered {answered} calls from {departed} clients");
    Ok(())
}

fn call_from_threads(address: &str) -> Outcome {
    let engine = Engine::open(&EngineOptions::default())?;
    thread::scope(|scope| {
        let clients = [(); THREADS].map(|()| scope.spawn(|| call(&engine, address)));
        clients.into_iter().try_for_each(|client| client.join().expect("a client has panicked"))
    })
}

/// Most arguments are short. A few are long enough to go by rendezvous.
fn argument(id: u64) -> Vec<u8> {
    let len = if id % 50 == 7 { 20_000 } else { 24 };
    (0..=u8::MAX).cycle().skip(id as usize).take(len).collect()
}

fn call(engine: &Engine, address: &str) -> Outcome {
    let (mut worker, mut options) = (worker(engine)?, PeerOptions::default());
    options.greeting = GREETING.into();
    let server = worker.connect_with(address, &options)?;

    for next in 0..CALLS + WINDOW {
        // A peer's messages keep their order, so the answer that comes is that to the oldest call.
        if let Some(id) = next.checked_sub(WINDOW) {
            let answer = worker.receive(PATIENCE)?.ok_or("the server does not answer")?;
            assert_eq!(*answer, *[id.to_le_bytes(), checksum(&argument(id))].as_flattened());
        }
        if next < CALLS {
            let call = [&next.to_le_bytes()[..], &argument(next)].concat();
            worker.peer(server)?.send(&call).post()?;
        }
    }
    Ok(worker.close(server)?)
}
