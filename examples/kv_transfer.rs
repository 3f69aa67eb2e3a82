//! A KV cache moves from a prefill process to a decode process, in pages, over two NICs.
//!
//! Decode asks for a request's pages by a message, and prefill puts them and answers. On the way decode
//! cancels a request and uses its pages again, loses a NIC, and outlives a restart of prefill.
//!
//! The second NIC is always a model, since that can be unplugged.

mod processes;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bellpull::verbs::{DeviceOptions, Fault};
use bellpull::{
    Access, Engine, EngineOptions, ErrorKind, Event, Listener, Memory, MessageOptions, Pages,
    PeerId, Worker, WorkerOptions,
};
use processes::{Child, Outcome, PATIENCE};

const PAGE: usize = 64 << 10;
const PAGES: u32 = 32;
/// How many pages each request has.
const TAKEN: usize = 16;

/// A message is one of these, a request's id, and then for `FILL` the index of each page.
const FILL: u8 = 0;
const CANCEL: u8 = 1;
const FILLED: u8 = 2;
const CANCELLED: u8 = 3;

fn main() -> Outcome {
    processes::play(&[("decode", decode), ("prefill", prefill)])
}

fn open() -> Outcome<Worker> {
    let (mut engine, mut worker) = (EngineOptions::default(), WorkerOptions::default());
    engine.devices = vec![DeviceOptions::default(), DeviceOptions::named("mlx5-model")];
    (worker.messages, worker.failover) = (Some(MessageOptions::default()), true);
    worker.max_peers = 8;
    Ok(Engine::open(&engine)?.worker_with(&worker)?)
}

/// What prefill computes for the `nth` page of a request.
fn page_of(id: u8, nth: usize) -> Vec<u8> {
    vec![id * TAKEN as u8 + nth as u8; PAGE]
}

fn prefill(address: &str) -> Outcome {
    let mut worker = open()?;
    let decode = worker.connect(address)?;
    let cache = worker.peer(decode)?.look_up("cache")?;
    let (ours, mut transfers) = (Vec::from_iter(0..TAKEN as u32), HashMap::new());
    loop {
        match worker.next_event(PATIENCE).ok_or("decode has gone quiet")? {
            Event::Received(_) => {
                let message = worker.receive(Duration::ZERO)?.ok_or("no message")?.to_vec();
                match message[..] {
                    [FILL, id, ref theirs @ ..] => {
                        let pages = (0..TAKEN).map(|nth| page_of(id, nth));
                        let computed = worker.engine().register(Vec::from_iter(pages).concat())?;
                        let theirs = Vec::from_iter(theirs.iter().map(|&index| u32::from(index)));
                        let [to, from] = [&theirs, &ours].map(|it| Pages::new(it, PAGE, PAGE));
                        let mut peer = worker.peer(decode)?;
                        let put =
                            peer.put_pages(&cache, 0, to, computed.span(..)?, from).queue()?;
                        worker.announce(&put, id.into())?;
                        transfers.insert(id, put);
                    }
                    [CANCEL, id] => {
                        transfers.get(&id).into_iter().for_each(|it| worker.start_cancel(it))
                    }
                    _ => return Err("a bad message".into()),
                }
            }
            Event::Ended(id) => {
                let put = transfers.remove(&(id as u8)).ok_or("no such transfer")?;
                // Either way, nothing more of the transfer lands.
                let answer = match worker.wait(put) {
                    Err(error) if error.kind() == ErrorKind::Cancelled => CANCELLED,
                    ended => ended.map(|()| FILLED)?,
                };
                worker.peer(decode)?.send(&[answer, id as u8]).post()?;
            }
            _ => return Ok(()),
        }
    }
}

struct Decode {
    worker: Worker,
    cache: Memory,
    prefill: PeerId,
}

fn decode(_: &str) -> Outcome {
    let mut worker = open()?;
    let engine = worker.engine().clone();
    let cache = engine.allocate(PAGES as usize * PAGE)?;
    let grant = cache.grant(.., Access::WRITE)?;
    grant.publish("cache")?;
    let listener = engine.listen("127.0.0.1:0")?;
    let (child, prefill) = start_prefill(&mut worker, &listener)?;
    let mut decode = Decode { worker, cache, prefill };
    let [evens, odds] = [0, 1].map(|first| Vec::from_iter((first..PAGES as u8).step_by(2).rev()));

    decode.ask(1, &evens)?;
    decode.check(1, &evens)?;

    decode.ask(2, &odds)?;
    decode.worker.peer(prefill)?.send(&[CANCEL, 2]).post()?;
    let was_in_time = decode.answer(2)? == CANCELLED;
    decode.ask(3, &odds)?;
    decode.check(3, &odds)?;
    println!("a request was cancelled {}", if was_in_time { "in time" } else { "too late" });

    let nic = engine.devices().last().ok_or("no device")?;
    decode.ask(4, &evens)?;
    let (first_word, start) = (usize::from(evens[0]) * PAGE, Instant::now());
    while decode.cache.load(first_word)? as u8 != page_of(4, 0)[0] && start.elapsed() < PATIENCE {
        decode.worker.progress();
    }
    nic.inject(Fault::PortDown)?;
    decode.check(4, &evens)?;
    decode.await_nics(1)?;
    nic.inject(Fault::PortUp)?;
    decode.await_nics(2)?;
    println!("a NIC was lost once a transfer had begun to land, and taken back");

    drop(child);
    assert_eq!(decode.worker.next_event(PATIENCE), Some(Event::Disconnected(prefill)));
    decode.worker.abort(prefill)?;
    let child;
    (child, decode.prefill) = start_prefill(&mut decode.worker, &listener)?;
    decode.ask(5, &odds)?;
    decode.check(5, &odds)?;
    println!("a new prefill has taken over");
    decode.worker.close(decode.prefill)?;
    child.join()
}

fn start_prefill(worker: &mut Worker, listener: &Listener) -> Outcome<(Child, PeerId)> {
    let child = Child::start("prefill", &listener.local_addr().to_string())?;
    Ok((child, worker.accept(listener.next(PATIENCE)?.ok_or("prefill did not come")?)?))
}

impl Decode {
    fn ask(&mut self, id: u8, pages: &[u8]) -> Outcome {
        Ok(self.worker.peer(self.prefill)?.send(&[&[FILL, id], pages].concat()).post()?)
    }

    fn answer(&mut self, id: u8) -> Outcome<u8> {
        match self.worker.receive(PATIENCE)?.as_deref() {
            Some(&[answer, of]) if of == id => Ok(answer),
            other => Err(format!("request {id} has the answer {other:?}").into()),
        }
    }

    fn check(&mut self, id: u8, pages: &[u8]) -> Outcome {
        assert_eq!(self.answer(id)?, FILLED);
        let mut page = vec![0; PAGE];
        for (nth, &index) in pages.iter().enumerate() {
            self.cache.read(usize::from(index) * PAGE, &mut page)?;
            assert!(page == page_of(id, nth), "page {nth} of request {id} is wrong");
        }
        Ok(())
    }

    /// Drives the worker until the link has queue pairs on so many NICs.
    fn await_nics(&mut self, count: usize) -> Outcome {
        for _ in 0..PATIENCE.as_millis() {
            if self.worker.peer(self.prefill)?.connections().len() == count {
                return Ok(self.worker.peer(self.prefill)?.flush()?);
            }
            assert_eq!(self.worker.next_event(Duration::from_millis(1)), None);
        }
        Err(format!("the link never came to have {count} NICs").into())
    }
}
