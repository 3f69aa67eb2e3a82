//! The cost of posting each kind of operation, as `peers/count/posting.h` has it.

use std::hint::black_box;

use anyhow::{Context, Result, bail, ensure};
use bellpull::{Counter, Memory, Pages, Peer, RemoteKey, Request, Signal, Span};

use crate::harness::{self, named};
use crate::origin::{Client, Effect, Origin};

/// The WQEs in a round. They fit the default queue, so no counted call waits for room.
const ROUND: usize = 96;
/// The operations in a round on an idle link, which drains after each.
const IDLE_ROUND: usize = 16;
const LONG: usize = 16 << 10;
/// The pieces of one vectored put.
const PIECES: usize = 16;
pub const KEY_SIZE: usize = ROUND * LONG;

/// What a loop is given, at run time.
#[derive(Clone, Copy)]
struct Work<'a> {
    count: usize,
    len: usize,
    key: &'a RemoteKey,
    source: &'a Memory,
    sink: &'a Memory,
    pieces: &'a [(usize, Span<'a>)],
    counter: &'a Counter,
    /// The index of each page, at both ends. They come in no order.
    pages: &'a [u32],
    huge_pages: &'a [u32],
}

/// The requests that a loop has started, and the values that they fetched.
struct Started {
    puts: Vec<Request<()>>,
    fetches: Vec<Request<u64>>,
    fetched: Vec<u64>,
}

type Loop = fn(&mut Peer<'_>, &Work<'_>, &mut Started) -> bellpull::Result<()>;

struct Case {
    name: &'static str,
    effect: Effect,
    /// The words of the target's that each operation touches.
    words: usize,
    /// The most WQEs that each operation takes.
    wqes: usize,
    stream: Loop,
    idle: Loop,
}

/// Makes two loops of each operation: a stream, and one that drains the link after each turn.
macro_rules! cases {
    (|$peer:ident, $work:ident, $started:ident, $i:ident, $value:ident|
     $($name:ident($effect:ident, $words:expr, $wqes:expr) => $operation:expr;)*) => {
        [$({
            cases!(@loop stream $name $peer $work $started $i $value { $operation; });
            cases!(@loop idle $name $peer $work $started $i $value {
                $operation;
                skip_drain($peer, $started)?;
            });
            let (name, effect) = (stringify!($name), Effect::$effect);
            Case { name, effect, words: $words, wqes: $wqes, stream, idle }
        }),*]
    };
    (@loop $link:ident $name:ident $peer:ident $work:ident $started:ident $i:ident $value:ident
     $turn:block) => {
        #[inline(never)]
        // SAFETY: no two cases have the same name.
        #[unsafe(export_name = concat!("count_", stringify!($link), "_", stringify!($name)))]
        #[allow(unused_variables, reason = "not every operation has a value or a request")]
        fn $link(
            $peer: &mut Peer<'_>,
            &$work: &Work<'_>,
            $started: &mut Started,
        ) -> bellpull::Result<()> {
            for $i in 0..$work.count {
                let $value = $i as u64 + 1;
                $turn
            }
            Ok(())
        }
    };
}

const CASES: [Case; 16] = cases! { |peer, work, started, i, value|
    put(Write, 1, 1) => peer.put(work.key, 8 * i, value).post()?;
    put_start(Write, 1, 1) => started.puts.push(peer.put(work.key, 8 * i, value).start()?);
    put_count(Write, 1, 1) => peer.put(work.key, 8 * i, value).count(work.counter)?;

    get(Fetch, 1, 1) => peer.get_value::<u64>(work.key, 8 * i).post()?;
    get_start(Fetch, 1, 1) => started.fetches.push(peer.get_value(work.key, 8 * i).start()?);
    get_count(Fetch, 1, 1) => peer.get_value::<u64>(work.key, 8 * i).count(work.counter)?;

    add(Add, 1, 1) => peer.fetch_add(work.key, 8 * i, value).post()?;
    add_start(Add, 1, 1) => started.fetches.push(peer.fetch_add(work.key, 8 * i, value).start()?);
    add_count(Add, 1, 1) => peer.fetch_add(work.key, 8 * i, value).count(work.counter)?;

    put_span(Write, LONG / 8, 1) => {
        let at = i * work.len;
        peer.put(work.key, at, work.source.span(at..at + work.len)?).post()?
    };
    get_span(ReadIntoSink, LONG / 8, 1) => {
        let at = i * work.len;
        peer.get(work.key, at, work.sink.span(at..at + work.len)?).post()?
    };
    // Some NICs need a read between the data and the signal.
    signal(Write, 2, 3) => {
        let signal = Signal::set(work.key, 16 * i + 8, 2 * value);
        peer.put_with_signal(work.key, 16 * i, 2 * value - 1, signal).post()?
    };
    piece(Write, PIECES * LONG / 8, PIECES) => {
        peer.put_vectored(work.key, &work.pieces[PIECES * i..][..PIECES]).post()?
    };
    page(Write, KEY_SIZE / 8, ROUND) => {
        let pages = Pages::new(work.pages, work.len, work.len);
        peer.put_pages(work.key, 0, pages, work.source.span(..)?, pages).post()?
    };
    page_get(ReadIntoSink, KEY_SIZE / 8, ROUND) => {
        let pages = Pages::new(work.pages, work.len, work.len);
        peer.get_pages(work.key, 0, pages, work.sink.span(..)?, pages).post()?
    };
    page_huge(Write, KEY_SIZE / 8, ROUND) => {
        let pages = Pages::new(work.huge_pages, 4 * work.len, 4 * work.len);
        peer.put_pages(work.key, 0, pages, work.source.span(..)?, pages).post()?
    };
};

named! {
    fn skip_drain(peer: &mut Peer<'_>, started: &mut Started) -> bellpull::Result<()> {
        drain(peer, started)
    }
}

/// Completes all that is in flight, and holds the network again.
fn drain(peer: &mut Peer<'_>, started: &mut Started) -> bellpull::Result<()> {
    harness::release();
    peer.flush()?;
    for request in started.puts.drain(..) {
        peer.wait(request)?;
    }
    for request in started.fetches.drain(..) {
        started.fetched.push(peer.wait(request)?);
    }
    harness::settle();
    Ok(())
}

/// Counts the case `name` on a `link` that is in a `stream` or `idle`, after a round that warms it
/// up. Or else on a new worker: `new` is the first round of a stream, and `first` its first call.
pub fn run(origin: &mut Origin, link: &str, name: &str) -> Result<()> {
    let case = CASES.iter().find(|case| case.name == name).context("there is no such case")?;
    let fitting = ROUND / case.wqes;
    let (counted, count, rounds) = match link {
        "stream" => (case.stream, fitting, 2),
        "idle" => (case.idle, fitting.min(IDLE_ROUND), 2),
        "new" => (case.stream, fitting, 1),
        "first" => (case.stream, 1, 1),
        _ => bail!("a link cannot be {link}"),
    };
    let mut client = origin.client()?;
    for _ in 0..rounds {
        origin.prepare(case.effect, count * case.words)?;
        harness::case_begins();
        round(origin, &mut client, case, counted, count)?;
        origin.verify(case.effect, count * case.words)?;
    }
    harness::case_ends(match name {
        "piece" => count * PIECES,
        "page" | "page_get" => count * ROUND,
        "page_huge" => count * ROUND / 4,
        _ => count,
    });
    Ok(client.worker.close(client.peer)?)
}

fn round(
    origin: &Origin,
    Client { worker, peer, key }: &mut Client,
    case: &Case,
    counted: Loop,
    count: usize,
) -> Result<()> {
    let Origin { source, sink, .. } = origin;
    let piece = |at| Ok((at, source.span(at..at + LONG)?));
    let pieces = (0..KEY_SIZE).step_by(LONG).map(piece).collect::<Result<Vec<_>>>()?;
    let counter = worker.counter();
    let shuffled = |count: u32| Vec::from_iter((0..count).map(|index| index * 7 % count));
    let (pages, huge_pages) = (&shuffled(ROUND as u32), &shuffled(ROUND as u32 / 4));
    let work = Work {
        count,
        len: LONG,
        key,
        source,
        sink,
        pieces: &pieces,
        counter: &counter,
        pages,
        huge_pages,
    };
    let mut started = Started {
        puts: Vec::with_capacity(count),
        fetches: Vec::with_capacity(count),
        fetched: Vec::new(),
    };

    let mut peer = worker.peer(*peer)?;
    let before = peer.statistics().rdma_bytes;
    counted(&mut peer, black_box(&work), &mut started)?;
    drain(&mut peer, &mut started)?;

    let moved = (peer.statistics().rdma_bytes - before) as usize;
    ensure!(moved >= 8 * case.words * count, "only {moved} bytes went by RDMA");
    if case.name.ends_with("_count") {
        ensure!(worker.count(&counter)? == count as u64, "the counter is wrong");
    }
    if case.name.ends_with("_start") && case.effect != Effect::Write {
        ensure!(started.fetched.into_iter().eq(1..=count as u64), "the fetched values are wrong");
    }
    Ok(())
}
