//! One call at a time, beside a stream of long puts to the same server.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellpull::{Memory, Path, PeerId, RemoteKey, Request, Span, Worker};

use crate::engine::Session;
use crate::server::PATIENCE;
use crate::{call, clock};

/// The name of the server's memory, and its size, which is that of each put.
pub const NAME: &str = "bulk";
pub const SIZE: usize = 1 << 20;
/// The puts in flight.
const PUTS: usize = 4;
/// A percentile takes more calls than a mean does, and these are slow.
const SPAN: Duration = Duration::from_millis(300);

fn pattern() -> Vec<u8> {
    (0..SIZE).map(|at| (at % 251) as u8).collect()
}

pub fn check(memory: &Memory) -> Result<()> {
    let mut found = vec![0; SIZE];
    memory.read(0, &mut found)?;
    ensure!(found == pattern(), "the puts have arrived changed");
    Ok(())
}

struct Stream<'a> {
    peer: PeerId,
    key: RemoteKey,
    source: Span<'a>,
    in_flight: VecDeque<Request<()>>,
    completed: usize,
}

impl Stream<'_> {
    /// Starts a put for each that has ended. It never waits.
    fn refill(&mut self, worker: &mut Worker) -> Result<()> {
        while let Some(status) = self.in_flight.front().and_then(|put| worker.status(put)) {
            status?;
            self.in_flight.pop_front();
            self.completed += 1;
        }
        while self.in_flight.len() < PUTS {
            self.in_flight
                .push_back(worker.peer(self.peer)?.put(&self.key, 0, self.source).queue()?);
        }
        Ok(())
    }
}

/// The puts share the calls' connection, or with two `connections` have their own.
pub fn run(connections: usize) -> Result<()> {
    let (session, mut worker) = Session::start(Path::Rdma, connections)?;
    let (server, peer) = (session.peers[0], session.peers[connections - 1]);
    let (key, memory) = (worker.peer(peer)?.look_up(NAME)?, worker.engine().allocate(SIZE)?);
    memory.write(0, &pattern())?;
    let source = memory.span(..)?;
    let mut stream = Stream { peer, key, source, in_flight: VecDeque::new(), completed: 0 };

    let mut numbers = 0..;
    let mut run_for = |span| {
        let (start, before, mut times) = (Instant::now(), stream.completed, Vec::new());
        for number in numbers.by_ref().take_while(|_| start.elapsed() < span) {
            stream.refill(&mut worker)?;
            times.push(clock::time(|| {
                worker.peer(server)?.send(&call::request(number)[..]).post()?;
                loop {
                    if let Some(answer) = worker.receive(Duration::ZERO)? {
                        return call::check(&answer, number);
                    }
                    stream.refill(&mut worker)?;
                    ensure!(start.elapsed() < PATIENCE, "no answer has come");
                }
            })?);
        }
        anyhow::Ok((times, start.elapsed(), stream.completed - before))
    };
    run_for(SPAN / 10)?;
    let (mut times, elapsed, puts) = run_for(SPAN)?;
    ensure!(puts > 0, "no put has completed");
    println!("median {}", clock::percentile(&mut times, 0.5));
    println!("p99 {}", clock::percentile(&mut times, 0.99));
    println!("put {}", elapsed.as_nanos() as f64 / puts as f64);
    worker.flush()?;
    session.finish(&mut worker, Some(NAME))
}
