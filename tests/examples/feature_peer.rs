//! `feature_peer SCENE owner|client [FEATURE]` tries what the first release lacks on a peer of that release.
//!
//! Each feature must fall back, or give `Unsupported` and leave the connection as it was. The other role
//! is the scene of the same name in `release_peer`, at the other end of standard input.

mod partner;

use std::env;
use std::sync::mpsc;
use std::time::Duration;

use bellpull::verbs::Fault;
use bellpull::{
    Access, Engine, EngineOptions, ErrorKind, Event, Memory, MessageOptions, Pages, Peer, PeerId,
    PeerOptions, RemoteKey, Signal, Worker, WorkerOptions,
};
use bellpull_tests::{assert_same, pattern};
use partner::{Outcome, PATIENCE, Partner};

const PAGE: usize = 32 << 10;
/// The release's memory has room for twice as many.
const PAGES: u32 = 16;

fn main() -> Outcome {
    let (arguments, mut partner) = (Vec::from_iter(env::args()), Partner::on_standard_input()?);
    let (scene, role, feature) = match Vec::from_iter(arguments.iter().map(String::as_str))[1..] {
        ["hook", "owner"] => return vet(&mut partner),
        ["hook", "client"] => return greet_a_plain_server(&mut partner),
        [scene, role, feature] => (scene, role, feature),
        _ => return Err("give a scene, a role and a feature".into()),
    };
    let link = Link::open(partner, scene, role)?;
    match feature {
        "messages" => messages(link),
        "pages" => pages(link),
        "cancellation" => cancellation(link),
        "failover" => failover(link),
        _ => Err("no such feature".into()),
    }
}

fn greeting() -> PeerOptions {
    let mut options = PeerOptions::default();
    options.greeting = pattern(1, 4096);
    options
}

/// A connection to the release, and a key to its memory.
struct Link {
    partner: Partner,
    worker: Worker,
    id: PeerId,
    key: RemoteKey,
    /// Connections by record have none.
    has_channel: bool,
    /// As many pages of this end's as a transfer has.
    ours: Memory,
}

impl Link {
    /// Asks for every new option. The release must ignore the greeting, and give an empty one.
    fn open(mut partner: Partner, scene: &str, role: &str) -> Outcome<Self> {
        let (mut engine, mut worker) = (EngineOptions::default(), WorkerOptions::default());
        engine.devices = vec![Default::default(); 2];
        (worker.messages, worker.failover) = (Some(MessageOptions::default()), true);
        worker.max_peers = 1;
        let (engine, mut options) = (Engine::open(&engine)?, greeting());
        // The two send queues hold only a part of a transfer.
        options.depth = 4;
        let mut worker = engine.worker_with(&worker)?;
        let id = match (scene, role) {
            ("listener", "owner") => {
                let listener = engine.listen("127.0.0.1:0")?;
                partner.send(listener.local_addr().to_string().as_bytes())?;
                let client = listener.next(PATIENCE)?.ok_or("no client has come")?;
                assert_eq!(client.greeting(), b"");
                worker.accept_with(client, &options)?
            }
            ("listener", "client") => {
                let connect =
                    worker.start_connect(String::from_utf8(partner.receive()?)?, &options)?;
                worker.wait(connect)?
            }
            ("record", _) => {
                let (id, ours) = worker.offer(&options)?;
                partner.send(&ours)?;
                let theirs = partner.receive()?;
                assert_eq!(Peer::greeting_in(&theirs)?, b"");
                worker.join(id, &theirs)?;
                partner.meet("joined")?;
                id
            }
            _ => return Err("no such scene or role".into()),
        };
        let mut peer = worker.peer(id)?;
        let unpack = peer.start_unpack(&partner.receive()?)?;
        assert_eq!((peer.greeting(), peer.connections().len()), (&b""[..], 2));
        let (key, ours) = (worker.wait(unpack)?, engine.allocate(PAGES as usize * PAGE)?);
        ours.write(0, &pattern(2, ours.len()))?;
        Ok(Self { partner, worker, id, key, has_channel: scene == "listener", ours })
    }

    /// The release's memory, as it reads that itself.
    fn theirs(&mut self) -> Outcome<Vec<u8>> {
        self.partner.send(b"show your memory")?;
        self.partner.receive()
    }

    /// The connection must still work, and the release must have had no event.
    fn finish(mut self) -> Outcome {
        self.worker.peer(self.id)?.put(&self.key, 8, "still here").wait()?;
        assert_eq!(&self.theirs()?[8..18], b"still here");
        self.partner.meet("done")
    }
}

/// The lists for a transfer between all of this end's pages and the release's odd ones, backwards.
fn page_lists() -> [Vec<u32>; 2] {
    [Vec::from_iter((0..PAGES).rev().map(|page| 2 * page + 1)), Vec::from_iter(0..PAGES)]
}

fn as_pages(lists: &[Vec<u32>; 2]) -> [Pages<'_>; 2] {
    lists.each_ref().map(|list| Pages::new(list, PAGE, PAGE))
}

/// Those pages of the release's `memory`, in the order of this end's.
fn odd_pages(memory: &[u8]) -> Vec<&[u8]> {
    memory.rchunks(PAGE).step_by(2).collect()
}

fn messages(mut link: Link) -> Outcome {
    let mut peer = link.worker.peer(link.id)?;
    for message in [&pattern(3, 32), &pattern(3, 100_000)] {
        let refusals = [peer.send(message).wait().err(), peer.send(message).queue().err()];
        let refusals = refusals.map(|error| error.map(|it| (it.kind(), it.may_have_applied())));
        assert_eq!(refusals, [Some((ErrorKind::Unsupported, false)); 2]);
    }
    assert!(link.worker.receive(Duration::ZERO)?.is_none());
    link.finish()
}

/// They need nothing of the target but its memory, and its wake-up for a signal.
fn pages(mut link: Link) -> Outcome {
    let (lists, key, sent) = (page_lists(), link.key.clone(), pattern(2, link.ours.len()));
    let [remote, local] = as_pages(&lists);
    link.partner.send(b"await a signal")?;
    let (mut peer, signal) = (link.worker.peer(link.id)?, Signal::add(&key, 0, 1));
    peer.put_pages_with_signal(&key, 0, remote, link.ours.span(..)?, local, signal).wait()?;
    assert_same(&odd_pages(&link.theirs()?).concat(), &sent, "the pages that were put");

    let (back, mut bytes) = (link.worker.engine().allocate(sent.len())?, vec![0; sent.len()]);
    link.worker.peer(link.id)?.get_pages(&key, 0, remote, back.span(..)?, local).wait()?;
    back.read(0, &mut bytes)?;
    assert_same(&bytes, &sent, "the pages that were got");
    link.finish()
}

/// Its fence is a flush, which the release's device answers like any other.
fn cancellation(mut link: Link) -> Outcome {
    let lists = page_lists();
    let ([remote, local], mut peer) = (as_pages(&lists), link.worker.peer(link.id)?);
    let put = peer.put_pages(&link.key, 0, remote, link.ours.span(..)?, local).queue()?;
    let error = link.worker.cancel(put).expect_err("most of it was in the backlog");
    assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::Cancelled, true));
    let at_the_fence = link.theirs()?;
    let landed = odd_pages(&at_the_fence).into_iter().filter(|&page| page != [0; PAGE]).count();
    assert!((1..PAGES as usize).contains(&landed), "{landed} pages have landed");
    link.worker.peer(link.id)?.flush()?;
    assert_same(&link.theirs()?, &at_the_fence, "the memory after the fence");
    link.finish()
}

/// The link does without, so the loss of a NIC ends it at once, with no wait for the release to move.
fn failover(mut link: Link) -> Outcome {
    link.worker.peer(link.id)?.put(&link.key, 0, link.ours.span(..)?).wait()?;
    assert_same(&link.theirs()?[..link.ours.len()], &pattern(2, link.ours.len()), "a spread put");
    link.worker.engine().devices().last().ok_or("no device")?.inject(Fault::Removal)?;
    assert_eq!(link.worker.next_event(PATIENCE), Some(Event::Disconnected(link.id)));
    let failure = link.worker.peer(link.id)?.failure().map(|error| error.kind());
    assert_eq!(failure, Some(ErrorKind::DeviceFailed));
    if link.has_channel {
        link.partner.send(b"await the end")?;
    }
    link.partner.meet("done")
}

/// A hook refuses the release once, and then admits it with a greeting that it must ignore.
fn vet(client: &mut Partner) -> Outcome {
    let engine = Engine::open(&EngineOptions::default())?;
    let memory = engine.allocate(8)?;
    let grant = memory.grant(.., Access::WRITE)?;
    grant.publish("memory")?;
    let (mut verdicts, (departures, departed)) = ([false, true].into_iter(), mpsc::channel());
    let server = engine.listen("127.0.0.1:0")?.serve_with_hooks(
        &WorkerOptions::default(),
        &PeerOptions::default(),
        move |client| match verdicts.next() {
            Some(true) => Ok((greeting().greeting, client.greeting().to_vec())),
            _ => Err("come back later".into()),
        },
        move |greeting, why| departures.send((greeting, why.kind())).unwrap(),
    )?;
    (0..2).try_for_each(|_| client.send(server.local_addr().to_string().as_bytes()))?;
    client.meet("put")?;
    assert_eq!(departed.recv_timeout(PATIENCE)?, (Vec::new(), ErrorKind::Closed));
    assert_eq!(memory.load(0)?, 7);
    Ok(())
}

/// A client that expects a hook finds none: it is admitted, and its greeting gets no answer.
fn greet_a_plain_server(owner: &mut Partner) -> Outcome {
    let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
    let id = worker.connect_with(String::from_utf8(owner.receive()?)?, &greeting())?;
    assert_eq!(worker.peer(id)?.greeting(), b"");
    let look_up = worker.peer(id)?.start_look_up("memory")?;
    let key = worker.wait(look_up)?;
    worker.peer(id)?.put(&key, 0, 7_u64).wait()?;
    owner.meet("put")
}
