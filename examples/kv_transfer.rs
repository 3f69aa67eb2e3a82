//! A KV cache moves from a prefill process to a decode process, in pages, over two NICs.
//!
//! Decode sends a request's id, prefill computes its pages and answers, and decode gets them into its
//! cache. On the way decode cancels a transfer and uses its pages again, loses a NIC, and outlives a
//! restart of prefill.
//!
//! Only a model can be unplugged. So beside any other device, the second NIC is a model.

mod processes;

use std::time::Duration;

use bellpull::verbs::{self, DeviceKind, DeviceOptions, Fault};
use bellpull::{
    Access, Engine, EngineOptions, ErrorKind, Event, Listener, Memory, MessageOptions, Pages,
    PeerId, PeerOptions, RemoteKey, Request, Worker, WorkerOptions,
};
use processes::{Child, Outcome, PATIENCE};

const PAGE: usize = 64 << 10;
/// How many pages each request has. The cache has room for two requests.
const PAGES: usize = 24;
/// The two send queues together hold fewer WRs than a request has pages. The rest wait in the backlog
/// until the worker is driven, so a transfer that has just been queued is sure to be under way.
const DEPTH: u32 = 8;

fn main() -> Outcome {
    processes::play(&[("decode", decode), ("prefill", prefill)])
}

fn open() -> Outcome<Worker> {
    let first = verbs::open(&DeviceOptions::default())?;
    let name = if first.kind() == DeviceKind::Model { first.name() } else { "mlx5-model" };
    let second = verbs::open(&DeviceOptions::named(name))?;
    let mut options = WorkerOptions::default();
    (options.messages, options.failover) = (Some(MessageOptions::default()), true);
    options.max_peers = 8;
    let engine = Engine::with_devices(vec![first, second], &EngineOptions::default())?;
    Ok(engine.worker_with(&options)?)
}

/// What prefill computes for the `nth` page of a request.
fn page_of(id: u8, nth: usize) -> Vec<u8> {
    vec![id * PAGES as u8 + nth as u8; PAGE]
}

fn prefill(address: &str) -> Outcome {
    let mut worker = open()?;
    let pages = worker.engine().allocate(PAGES * PAGE)?;
    let grant = pages.grant(.., Access::READ)?;
    grant.publish("pages")?;
    let decode = worker.connect(address)?;
    // Decode asks again only when its last transfer has ended, so each request can have the same pages.
    while let Event::Received(_) = worker.next_event(PATIENCE).ok_or("decode has gone quiet")? {
        let request = worker.receive(Duration::ZERO)?.ok_or("no message")?.to_vec();
        let [id] = request[..] else { return Err("a bad message".into()) };
        (0..PAGES).try_for_each(|nth| pages.write(nth * PAGE, &page_of(id, nth)))?;
        worker.peer(decode)?.send(&[id]).post()?;
    }
    Ok(())
}

struct Decode {
    worker: Worker,
    cache: Memory,
    prefill: PeerId,
    /// Prefill's pages.
    key: RemoteKey,
}

fn decode(_: &str) -> Outcome {
    let mut worker = open()?;
    let engine = worker.engine().clone();
    let [first, second] = Vec::from_iter(engine.devices())[..] else {
        return Err("no NICs".into());
    };
    println!("the first NIC is {}, and the one to unplug is {}", first.name(), second.name());
    let (cache, listener) = (engine.allocate(2 * PAGES * PAGE)?, engine.listen("127.0.0.1:0")?);
    let (child, prefill, key) = start_prefill(&mut worker, &listener)?;
    let mut decode = Decode { worker, cache, prefill, key };
    let [evens, odds] = [0, 1].map(|at| Vec::from_iter((at..2 * PAGES as u32).step_by(2).rev()));

    let transfer = decode.fetch(1, &odds)?;
    let cancelled = decode.worker.cancel(transfer).map_err(|error| error.kind());
    assert_eq!(cancelled, Err(ErrorKind::Cancelled));
    let landed = decode.count(&odds, |nth| page_of(1, nth))?;
    assert!((1..PAGES).contains(&landed), "{landed} pages have landed");
    // Nothing more of it lands, so its pages keep what is written now, while other work goes on.
    odds.iter().try_for_each(|&index| decode.cache.write(index as usize * PAGE, &[0; PAGE]))?;
    decode.fetch_and_check(2, &evens, || Ok(()))?;
    assert_eq!(decode.count(&odds, |_| vec![0; PAGE])?, PAGES);
    decode.fetch_and_check(3, &odds, || Ok(()))?;
    println!("a transfer was cancelled after {landed} pages of {PAGES}, and they were used again");

    decode.fetch_and_check(4, &evens, || second.inject(Fault::PortDown))?;
    decode.await_nics(1)?;
    second.inject(Fault::PortUp)?;
    decode.await_nics(2)?;
    let before = decode.worker.statistics()[1].operations;
    decode.fetch_and_check(5, &evens, || Ok(()))?;
    assert!(decode.worker.statistics()[1].operations > before, "the second NIC is idle");
    println!("the second NIC was lost in the middle of a transfer, and taken back");

    drop(child);
    assert_eq!(decode.worker.next_event(PATIENCE), Some(Event::Disconnected(prefill)));
    decode.worker.abort(prefill)?;
    let child;
    (child, decode.prefill, decode.key) = start_prefill(&mut decode.worker, &listener)?;
    decode.fetch_and_check(6, &odds, || Ok(()))?;
    println!("a new prefill has taken over");
    decode.worker.close(decode.prefill)?;
    child.join()
}

fn start_prefill(worker: &mut Worker, listener: &Listener) -> Outcome<(Child, PeerId, RemoteKey)> {
    let child = Child::start("prefill", &listener.local_addr().to_string())?;
    let mut options = PeerOptions::default();
    options.depth = DEPTH;
    let id =
        worker.accept_with(listener.next(PATIENCE)?.ok_or("prefill did not come")?, &options)?;
    Ok((child, id, worker.peer(id)?.look_up("pages")?))
}

impl Decode {
    /// Has prefill compute a request's pages, and starts to get them into these `places` of the cache.
    fn fetch(&mut self, id: u8, places: &[u32]) -> Outcome<Request<()>> {
        self.worker.peer(self.prefill)?.send(&[id]).wait()?;
        assert_eq!(self.worker.receive(PATIENCE)?.as_deref(), Some(&[id][..]));
        let in_order = Vec::from_iter(0..PAGES as u32);
        let [from, to] = [&in_order, places].map(|indices| Pages::new(indices, PAGE, PAGE));
        let mut prefill = self.worker.peer(self.prefill)?;
        Ok(prefill.get_pages(&self.key, 0, from, self.cache.span(..)?, to).queue()?)
    }

    fn fetch_and_check(
        &mut self,
        id: u8,
        places: &[u32],
        meanwhile: impl FnOnce() -> bellpull::Result<()>,
    ) -> Outcome {
        let transfer = self.fetch(id, places)?;
        meanwhile()?;
        self.worker.wait(transfer)?;
        assert_eq!(self.count(places, |nth| page_of(id, nth))?, PAGES, "request {id}");
        Ok(())
    }

    /// How many of these `places` hold the page that is `expected`.
    fn count(&self, places: &[u32], expected: impl Fn(usize) -> Vec<u8>) -> Outcome<usize> {
        let (mut page, mut count) = (vec![0; PAGE], 0);
        for (nth, &index) in places.iter().enumerate() {
            self.cache.read(index as usize * PAGE, &mut page)?;
            count += usize::from(page == expected(nth));
        }
        Ok(count)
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
