//! An operation's whole life, and a flush, as `peers/count/completion.h` has them.

use std::hint::black_box;

use anyhow::{Result, bail, ensure};
use bellpull::{Outcome, Request, Worker};

use crate::harness::{self, named};
use crate::origin::{Client, Effect, Origin};

/// The operations or flushes in a round.
const ROUND: usize = 16;

/// Polls for a request, each time after the NICs have done all that they can. So it makes the
/// polls that the protocol needs, and none that only waits for the network.
#[inline(always)]
pub fn complete<T: Outcome>(worker: &mut Worker, request: Request<T>) -> Result<T, T::Error> {
    harness::skip_settle();
    while !worker.test(&request) {
        harness::skip_settle();
    }
    worker.wait(request)
}

named! {
    fn count_life_put(Client { worker, peer, key }: &mut Client, count: usize) -> Result<()> {
        for i in 0..count {
            let request = worker.peer(*peer)?.put(key, 8 * i, i as u64 + 1).start()?;
            complete(worker, request)?;
        }
        Ok(())
    }

    fn count_life_get(Client { worker, peer, key }: &mut Client, count: usize) -> Result<()> {
        for i in 0..count {
            let request = worker.peer(*peer)?.get_value::<u64>(key, 8 * i).start()?;
            ensure!(complete(worker, request)? == i as u64 + 1, "the value is wrong");
        }
        Ok(())
    }

    fn count_life_add(Client { worker, peer, key }: &mut Client, count: usize) -> Result<()> {
        for i in 0..count {
            let request = worker.peer(*peer)?.fetch_add(key, 8 * i, i as u64 + 1).start()?;
            ensure!(complete(worker, request)? == i as u64 + 1, "the value is wrong");
        }
        Ok(())
    }

    fn count_flush(Client { worker, peer, .. }: &mut Client) -> bellpull::Result<()> {
        let request = worker.peer(*peer)?.start_flush();
        complete(worker, request)
    }
}

/// One 8-byte operation at a time, from its post to its result.
pub fn life(origin: &mut Origin, operation: &str) -> Result<()> {
    let (counted, effect): (fn(&mut Client, usize) -> Result<()>, _) = match operation {
        "put" => (count_life_put, Effect::Write),
        "get" => (count_life_get, Effect::Fetch),
        "add" => (count_life_add, Effect::Add),
        _ => bail!("there is no operation {operation}"),
    };
    warm_up_and_count(origin, effect, ROUND, |client| counted(client, black_box(ROUND)))
}

/// The flush alone, after `puts` of 8 bytes that are not counted.
pub fn flush(origin: &mut Origin, puts: usize) -> Result<()> {
    warm_up_and_count(origin, Effect::Write, ROUND * puts, |client| {
        for first in (0..ROUND * puts).step_by(puts) {
            let mut peer = client.worker.peer(client.peer)?;
            for i in first..first + puts {
                peer.put(&client.key, 8 * i, i as u64 + 1).post()?;
            }
            // Otherwise timing would decide whether bnxt reports a put and the flush in one CQE.
            harness::settle();
            count_flush(client)?;
        }
        Ok(())
    })
}

fn warm_up_and_count(
    origin: &mut Origin,
    effect: Effect,
    words: usize,
    round: impl Fn(&mut Client) -> Result<()>,
) -> Result<()> {
    let mut client = origin.client()?;
    for _ in 0..2 {
        origin.prepare(effect, words)?;
        harness::case_begins();
        round(&mut client)?;
        origin.verify(effect, words)?;
    }
    harness::case_ends(ROUND);
    Ok(client.worker.close(client.peer)?)
}
