//! Messages on the data path.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::Duration;

use bellpull::ErrorKind::{
    Cancelled, Exhausted, InvalidInput, PeerFailed, QueueFull, TimedOut, Unsupported,
};
use bellpull::verbs::Progress;
use bellpull::{
    Access, Engine, Event, MessageOptions, Path, PeerId, Request, Worker, WorkerOptions,
};
use bellpull_tests::{Outcome, PATIENCE, allocations_in, assert_same, pattern};
use fastrand::Rng;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::rig::{
    READ_WRITE, Setting, Way, contents, join, poll_until, refused, rounds, uncertain,
};

const SHORT: usize = 1024;
const BRIEF: Duration = Duration::from_millis(100);

fn options(change: impl FnOnce(&mut MessageOptions)) -> WorkerOptions {
    let (mut options, mut messages) = (WorkerOptions::default(), MessageOptions::default());
    (messages.short, messages.buffers, options.max_peers) = (SHORT as u32, 128, 8);
    change(&mut messages);
    options.messages = Some(messages);
    options
}

/// A worker, and its name for the other end.
struct End {
    worker: Worker,
    peer: PeerId,
}

/// Two ends, which use their rings by now if they ever will.
fn pair(setting: &Setting, options: &WorkerOptions) -> Outcome<[End; 2]> {
    let (mut a, mut b) =
        (setting.open()?.worker_with(options)?, setting.open_target()?.worker_with(options)?);
    let [to_b, to_a] = join(setting, &mut a, &mut b)?;
    let (mut a, mut b) = (End { worker: a, peer: to_b }, End { worker: b, peer: to_a });
    warm_up(setting, (&mut a.worker, to_b), &mut b.worker)?;
    warm_up(setting, (&mut b.worker, to_a), &mut a.worker)?;
    Ok([a, b])
}

fn warm_up(setting: &Setting, (from, peer): (&mut Worker, PeerId), to: &mut Worker) -> Outcome {
    poll_until(from, |from| {
        from.peer(peer).unwrap().send("warm").wait().unwrap();
        assert_eq!(to.receive(PATIENCE).unwrap().as_deref(), Some(&b"warm"[..]));
        (from.peer(peer).unwrap().statistics().p2p_bytes > 0) == (setting.way != Way::Rdma)
    });
    Ok(())
}

/// Takes the next message, while its sender is driven too.
fn receive(to: &mut Worker, from: &mut Worker) -> (PeerId, Vec<u8>) {
    let mut found = None;
    poll_until(from, |_| {
        found = to.receive(Duration::ZERO).unwrap().map(|it| (it.sender(), it.to_vec()));
        found.is_some()
    });
    found.unwrap()
}

/// Sends short messages until the peer has room for no more, and counts them.
fn flood(worker: &mut Worker, peer: PeerId) -> Outcome<u64> {
    for count in 0..=64 {
        if let Err(error) = worker.peer(peer)?.send(count).within(BRIEF).post() {
            refused(Err::<(), _>(error), QueueFull);
            worker.peer(peer)?.flush()?;
            return Ok(count);
        }
    }
    panic!("a peer has more than 64 messages that it has not taken");
}

pub fn every_source_and_size_comes_whole_and_in_order(setting: &Setting) -> Outcome {
    let [mut a, mut b] = pair(setting, &options(|_| {}))?;
    let sizes = [0, 1, 56, 57, 64, 65, SHORT, SHORT + 1, 7, 70_000, 5000, (1 << 20) + 1, 32];
    let pool = a.worker.engine().create_buffers(1, 2 << 20)?;
    for source in 0..3 {
        let memories =
            sizes.map(|len| a.worker.engine().allocate_with(len.max(1), &setting.memory));
        let mut requests = Vec::new();
        for (index, (len, memory)) in sizes.into_iter().zip(memories).enumerate() {
            let (bytes, mut peer, memory) =
                (pattern(index as u64, len), a.worker.peer(a.peer)?, memory?);
            requests.push(match source {
                0 => peer.send(&bytes).queue()?,
                1 => {
                    memory.write(0, &bytes).and_then(|()| peer.send(memory.span(..len)?).queue())?
                }
                _ => {
                    let mut buffer = pool.take().expect("a frozen buffer is copied");
                    buffer.set_len(len)?;
                    buffer.copy_from_slice(&bytes);
                    peer.send(&buffer.freeze()).queue()?
                }
            });
        }
        for (index, len) in sizes.into_iter().enumerate() {
            let (sender, bytes) = receive(&mut b.worker, &mut a.worker);
            assert_eq!(sender, b.peer);
            assert_same(
                &bytes,
                &pattern(index as u64, len),
                format!("{len} bytes of kind {source}"),
            );
        }
        a.worker.wait_for_quorum(&requests, requests.len())?;
    }
    assert!(b.worker.receive(Duration::ZERO)?.is_none());
    Ok(())
}

/// Both ends sleep whenever they wait, for a message or for room, so a lost wake stops the test.
pub fn an_echo_between_sleepers_loses_nothing(setting: &Setting) -> Outcome {
    let mut sleepy = options(|_| {});
    sleepy.spin = Duration::ZERO;
    let [mut client, mut server] = pair(setting, &sleepy)?;
    let mut dice = Rng::with_seed(3);
    let mut size = || if dice.u8(..16) == 0 { dice.usize(..40 * SHORT) } else { dice.usize(..100) };
    let calls = Vec::from_iter((0..rounds(100) as u64).map(|seed| pattern(seed, size())));
    let (count, stream) = (calls.len(), rounds(1000) as u64);
    let serving = std::thread::spawn(move || {
        for _ in 0..count {
            let mut call = server.worker.receive(PATIENCE)?.expect("a call");
            let (bytes, mut client) = call.split();
            client.send(bytes).post()?;
        }
        (0..stream).try_for_each(|number| server.worker.peer(server.peer)?.send(number).post())?;
        server.worker.flush().map(|()| server)
    });
    for call in &calls {
        client.worker.peer(client.peer)?.send(call).post()?;
        assert_same(&client.worker.receive(PATIENCE)?.expect("an answer"), call, "an echo");
    }
    for number in 0..stream {
        assert_eq!(client.worker.next_event(PATIENCE), Some(Event::Received(client.peer)));
        assert_eq!(
            client.worker.receive(Duration::ZERO)?.as_deref(),
            Some(&number.to_le_bytes()[..])
        );
    }
    serving.join().unwrap()?;
    Ok(())
}

pub fn long_ones_may_cross(setting: &Setting) -> Outcome {
    let exchange = |mut end: End, seed| -> Outcome<End> {
        end.worker.peer(end.peer)?.send(&pattern(seed, 300_000)).wait()?;
        let theirs = end.worker.receive(PATIENCE)?.expect("the other's").to_vec();
        assert_same(&theirs, &pattern(1 - seed, 300_000), "the other's message");
        Ok(end)
    };
    let [a, b] = pair(setting, &options(|_| {}))?;
    let other = std::thread::spawn(move || exchange(b, 1).ok());
    let _a = exchange(a, 0)?;
    assert!(other.join().unwrap().is_some());
    Ok(())
}

pub fn a_flooding_peer_starves_no_other(setting: &Setting) -> Outcome {
    let options = options(|it| it.buffers = 16);
    let [mut flooder, mut server] = pair(setting, &options)?;
    for number in 0..100u64 {
        flooder.worker.peer(flooder.peer)?.send(number).post()?;
        receive(&mut server.worker, &mut flooder.worker);
    }
    let mut modest = setting.open()?.worker_with(&options)?;
    let [to_server, to_modest] = join(setting, &mut modest, &mut server.worker)?;
    let flooded = flood(&mut flooder.worker, flooder.peer)?;
    assert!(flooded > 3, "a busy peer gets more than its reserve");

    // The server is not even driven, and still has a receive for this.
    modest.peer(to_server)?.send("me too").wait()?;
    let mut served = 0;
    while receive(&mut server.worker, &mut flooder.worker).0 != to_modest {
        served += 1;
        assert!(served <= 64, "the flood has held the other peer up for more than a window");
        drop(flooder.worker.peer(flooder.peer)?.send("more").queue()?);
    }
    Ok(())
}

pub fn wait_in_the_backlog_for_a_slow_receiver(setting: &Setting) -> Outcome {
    let mut options = options(|_| {});
    options.backlog = 10;
    let [mut a, mut b] = pair(setting, &options)?;
    let flooded = flood(&mut a.worker, a.peer)?;
    let mut queued: Vec<Request<()>> = Vec::new();
    for number in flooded..flooded + 10 {
        queued.push(a.worker.peer(a.peer)?.send(number).queue()?);
    }
    refused(a.worker.peer(a.peer)?.send(0u64).queue(), QueueFull);
    refused(a.worker.cancel(queued.remove(3)), Cancelled);
    for number in (0..flooded + 10).filter(|&number| number != flooded + 3) {
        assert_eq!(receive(&mut b.worker, &mut a.worker).1, number.to_le_bytes());
    }
    Ok(a.worker.wait_for_quorum(&queued, 9)?)
}

pub fn long_ones_share_a_bounded_memory(setting: &Setting) -> Outcome {
    let [mut a, mut b] = pair(setting, &options(|it| it.longest = 10_000))?;
    let error = refused(a.worker.peer(a.peer)?.send(&[0u8; 10_001]).post(), InvalidInput);
    assert!(error.to_string().contains("10000"), "{error}");
    let mut send = |seed| a.worker.peer(a.peer)?.send(&pattern(seed, 6000)).queue();
    let [first, second] = [send(0)?, send(1)?];
    poll_until(&mut b.worker, |_| a.worker.test(&first));
    for _ in 0..1000 {
        b.worker.progress();
        assert!(!a.worker.test(&second), "the receiver holds more than its limit");
    }
    for seed in 0..2 {
        assert_same(&receive(&mut b.worker, &mut a.worker).1, &pattern(seed, 6000), "a message");
    }
    Ok(a.worker.wait(second)?)
}

pub fn a_receiver_that_takes_none_ends_every_wait(setting: &Setting) -> Outcome {
    let setting = setting.with(|it| it.engine.timeout = Some(Duration::from_secs(1)));
    let [mut a, _b] = pair(&setting, &options(|_| {}))?;
    let [mut c, _d] = pair(&setting, &options(|_| {}))?;
    let long = c.worker.peer(c.peer)?.send(&[0u8; 5000]).queue()?;
    flood(&mut a.worker, a.peer)?;
    let short = a.worker.peer(a.peer)?.send("late").queue()?;
    refused(a.worker.wait(short), TimedOut);
    assert!(a.worker.peer(a.peer)?.failure().is_none());
    uncertain(c.worker.wait(long), PeerFailed);
    Ok(())
}

pub fn come_before_the_disconnection(setting: &Setting) -> Outcome {
    let [mut server, mut client] =
        [(); 2].map(|()| setting.open().ok().unwrap().worker_with(&options(|_| {})).unwrap());
    let listener = server.engine().listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    let (go_on, may_go_on) = std::sync::mpsc::channel();
    let talking = std::thread::spawn(move || {
        let peer = client.connect(address)?;
        client.peer(peer)?.send("first").wait()?;
        may_go_on.recv().unwrap();
        client.peer(peer)?.send("last").post()?;
        client.close(peer)
    });
    let peer = server.accept(listener.next(PATIENCE)?.expect("a client"))?;
    assert_eq!(server.next_event(PATIENCE), Some(Event::Received(peer)));
    go_on.send(()).unwrap();
    poll_until(&mut server, |server| server.peer(peer).unwrap().failure().is_some());
    for text in ["first", "last"] {
        assert_eq!(server.next_event(PATIENCE), Some(Event::Received(peer)));
        assert_eq!(server.receive(Duration::ZERO)?.as_deref(), Some(text.as_bytes()));
    }
    assert_eq!(server.next_event(PATIENCE), Some(Event::Disconnected(peer)));
    assert_eq!(server.next_event(Duration::ZERO), None);
    Ok(talking.join().unwrap()?)
}

/// Each peer leaves with its window full, so a receive that was not posted again would be missed.
pub fn a_closed_peer_leaves_its_receives_to_the_next(setting: &Setting) -> Outcome {
    let mut options = options(|it| it.buffers = 0);
    options.max_peers = 1;
    let (mut a, mut b) =
        (setting.open()?.worker_with(&options)?, setting.open()?.worker_with(&options)?);
    for round in 0..8 {
        let [to_b, to_a] = join(setting, &mut a, &mut b)?;
        (0..2).try_for_each(|_| a.peer(to_b)?.send("unread").wait())?;
        if round % 2 == 0 {
            assert_eq!(b.next_event(PATIENCE), Some(Event::Received(to_a)));
        }
        a.abort(to_b)?;
        b.abort(to_a)?;
        assert!(b.receive(Duration::ZERO)?.is_none());
    }
    Ok(())
}

pub fn a_worker_takes_as_many_peers_as_its_device_has_receives(setting: &Setting) -> Outcome {
    let (engine, mut defaults) = (setting.open()?, WorkerOptions::default());
    defaults.messages = Some(MessageOptions::default());
    engine.worker_with(&defaults)?;

    let most = engine.devices().next().unwrap().capabilities().max_srq_depth;
    let with_room = |left| options(|it| (it.short, it.buffers) = (256, most - left));
    refused(engine.worker_with(&with_room(9)), InvalidInput);
    let mut worker = engine.worker_with(&with_room(2 * 9 + 1))?;
    let (first, _) = worker.offer(&setting.peer)?;
    worker.offer(&setting.peer)?;
    refused(worker.offer(&setting.peer), Exhausted);
    worker.abort(first)?;
    worker.offer(&setting.peer)?;
    Ok(())
}

pub fn follow_a_fence_and_leave_signals_their_wakes(setting: &Setting) -> Outcome {
    const LEN: usize = 40_000;
    let [mut a, mut b] = pair(setting, &options(|_| {}))?;
    // It is never mapped, so a message in a ring could pass the put.
    let memory = b.worker.engine().allocate(LEN)?;
    let grant = memory.grant(.., READ_WRITE | setting.flags)?;
    a.worker.peer(a.peer)?.set_path(bellpull::Path::Auto)?;
    let key = a.worker.peer(a.peer)?.unpack(&grant.pack())?;
    for seed in 0..rounds(30) as u64 {
        let mut peer = a.worker.peer(a.peer)?;
        peer.put(&key, 0, &pattern(seed, LEN)).post()?;
        peer.fence()?;
        peer.send(seed).post()?;
        assert_eq!(receive(&mut b.worker, &mut a.worker).1, seed.to_le_bytes());
        assert_same(&contents(&memory), &pattern(seed, LEN), "the put before the fence");
    }
    a.worker.flush()?;
    memory.store(0, 0)?;
    let sleeper = std::thread::spawn(move || {
        for value in 1..=5 {
            b.worker.wait_until(&memory, 0, PATIENCE, |word| word == value)?;
            b.worker.peer(b.peer)?.send(value).wait()?;
        }
        Ok::<_, bellpull::Error>(b)
    });
    for value in 1..=5 {
        a.worker.peer(a.peer)?.signal(bellpull::Signal::set(&key, 0, value)).wait()?;
        assert_eq!(a.worker.receive(PATIENCE)?.as_deref(), Some(&value.to_le_bytes()[..]));
    }
    sleeper.join().unwrap()?;
    Ok(())
}

/// With no spare receives a window is 3, so two messages that are taken are worth a credit.
pub fn a_credit_goes_with_the_answer_or_else_when_the_message_is_dropped(
    setting: &Setting,
) -> Outcome {
    let [mut client, mut server] = pair(setting, &options(|it| it.buffers = 0))?;
    let wrs = |worker: &Worker| worker.statistics()[0].operations;
    assert_eq!(flood(&mut client.worker, client.peer)?, 3);
    let before = wrs(&server.worker);
    drop(server.worker.receive(PATIENCE)?.expect("a message"));
    let mut call = server.worker.receive(PATIENCE)?.expect("a call");
    let (bytes, mut caller) = call.split();
    caller.send(bytes).post()?;
    drop(call);
    assert_eq!(wrs(&server.worker) - before, 1, "a credit has gone by itself");
    receive(&mut client.worker, &mut server.worker);

    assert_eq!(flood(&mut client.worker, client.peer)?, 2);
    for _ in 0..2 {
        drop(server.worker.receive(PATIENCE)?.expect("a message"));
    }
    // The server is driven no more.
    Ok(client.worker.peer(client.peer)?.send("there is room").wait()?)
}

/// A caller that seldom makes progress would otherwise fall behind, and take its peers for silent.
pub fn one_progress_takes_the_completions_between_them(setting: &Setting) -> Outcome {
    let [mut a, mut b] = pair(setting, &options(|_| {}))?;
    let grant = b.worker.engine().allocate(8)?.grant(.., Access::READ)?;
    let key = a.worker.peer(a.peer)?.unpack(&grant.pack())?;
    let (mut gets, words) = (Vec::new(), a.worker.engine().allocate(8)?);
    for _ in 0..4 {
        b.worker.peer(b.peer)?.send("between").wait()?;
        // Once this word has changed, the gets before this one have their CQEs.
        words.store(0, 1)?;
        gets.push(a.worker.peer(a.peer)?.get(&key, 0, words.span(..)?).start()?);
        poll_until(&mut b.worker, |_| words.load(0).unwrap() == 0);
    }
    a.worker.progress();
    assert!(gets[..3].iter().all(|get| a.worker.status(get).is_some()));
    Ok(())
}

/// A worker that polls a ring drives `soft` only now and then. Here nothing else drives it.
pub fn come_by_the_device_while_a_ring_is_polled(setting: &Setting) -> Outcome {
    let open = |path, progress| -> Outcome<_> {
        let mut engine = setting.engine.clone();
        (engine.path, engine.devices[0].progress) = (Some(path), progress);
        Ok(Engine::open(&engine)?.worker_with(&options(|_| {}))?)
    };
    let mut server = open(Path::Auto, Progress::Manual)?;
    let (mut near, mut far) =
        (open(Path::Auto, Progress::default())?, open(Path::Rdma, Progress::default())?);
    let [from_near, to_near] = join(setting, &mut near, &mut server)?;
    let [from_far, to_far] = join(setting, &mut far, &mut server)?;
    let mut by_ring = 0;
    poll_until(&mut near, |near| {
        near.peer(from_near).unwrap().send("near").post().unwrap();
        assert_eq!(receive(&mut server, near).0, to_near);
        far.peer(from_far).unwrap().send("far").post().unwrap();
        assert_eq!(receive(&mut server, &mut far), (to_far, b"far".into()));
        by_ring += usize::from(near.peer(from_near).unwrap().statistics().p2p_bytes > 0);
        by_ring == 10
    });
    Ok(())
}

pub fn short_ones_need_no_allocation(setting: &Setting) -> Outcome {
    let [mut a, mut b] = pair(setting, &options(|_| {}))?;
    let count = rounds(400);
    let mut round = || {
        for len in (0..count).map(|number| [32, 500][number % 2]) {
            a.worker.peer(a.peer).unwrap().send(&[7u8; 500][..len]).post().unwrap();
            a.worker.progress();
            assert_eq!(b.worker.receive(PATIENCE).unwrap().map(|it| it.len()), Some(len));
            a.worker.flush().unwrap();
        }
        Ok(())
    };
    round()?;
    assert_eq!(allocations_in(round)?, 0);
    Ok(())
}

pub fn need_both_ends(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (mut with, mut without) = (engine.worker_with(&options(|_| {}))?, engine.worker()?);
    let [to_without, to_with] = join(setting, &mut with, &mut without)?;
    refused(with.peer(to_without)?.send("hello").post(), Unsupported);
    refused(without.peer(to_with)?.send("hello").queue(), Unsupported);
    refused(without.receive(Duration::ZERO), InvalidInput);

    let grant = engine.allocate_with(8, &setting.memory)?.grant(.., Access::READ)?;
    let key = without.peer(to_with)?.unpack(&grant.pack())?;
    assert_eq!(without.peer(to_with)?.get_value::<u64>(&key, 0).wait()?, 0);
    let bad: [fn(&mut MessageOptions); 4] = [
        |it| it.short = 255,
        |it| it.longest = 100,
        |it| it.longest = 1 << 31,
        |it| it.buffers = u32::MAX,
    ];
    for change in bad {
        refused(engine.worker_with(&options(change)), InvalidInput);
    }
    Ok(())
}

/// Each end acts at random, so long messages overtake the ring, and wait behind each other.
pub fn any_mix_keeps_its_order(setting: &Setting) -> Outcome {
    let ([mut a, mut b], mut dice) = (pair(setting, &options(|_| {}))?, Rng::with_seed(5));
    let (mut due, mut number) = (VecDeque::new(), 0);
    while number < 300 || !due.is_empty() {
        match dice.u8(..8) {
            0 if number < 300 => {
                let len = dice.choice([8, 8, 2 * SHORT]).unwrap();
                drop(a.worker.peer(a.peer)?.send(&pattern(number, len)).queue()?);
                due.push_back(pattern(number, len));
                number += 1;
            }
            1 => {
                if let Some(next) = b.worker.receive(Duration::ZERO)? {
                    assert_same(&next, &due.pop_front().expect("one is due"), "the next message");
                }
            }
            _ => _ = [a.worker.progress(), b.worker.progress()],
        }
    }
    Ok(())
}

pub fn an_event_loop_that_takes_one_is_woken_by_the_next(setting: &Setting) -> Outcome {
    let [mut a, mut b] = pair(setting, &options(|_| {}))?;
    for text in ["first", "second"] {
        a.worker.peer(a.peer)?.send(text).wait()?;
        a.worker.flush()?;
        let (mut readable, mut has_come) =
            ([PollFd::new(b.worker.as_fd(), PollFlags::POLLIN)], false);
        assert!(text == "first" || poll(&mut readable, PollTimeout::try_from(PATIENCE)?)? == 1);
        while poll(&mut [PollFd::new(b.worker.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)? == 1
            || !has_come
        {
            b.worker.arm();
            has_come |= b.worker.next_event(Duration::ZERO) == Some(Event::Received(b.peer));
        }
        assert_eq!(b.worker.receive(Duration::ZERO)?.as_deref(), Some(text.as_bytes()));
        assert_eq!(b.worker.next_event(Duration::ZERO), None);
    }
    Ok(())
}

pub fn a_long_one_is_complete_although_its_receiver_closes_at_once(setting: &Setting) -> Outcome {
    let mut server = setting.open()?.worker_with(&options(|_| {}))?;
    let mut client = setting.open()?.worker_with(&options(|_| {}))?;
    let listener = server.engine().listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    let serving = std::thread::spawn(move || {
        let peer = server.accept(listener.next(PATIENCE)?.expect("a client"))?;
        assert_eq!(server.receive(PATIENCE)?.map(|it| it.len()), Some(5000));
        server.close(peer)
    });
    let peer = client.connect(address)?;
    let last = client.peer(peer)?.send(&[0u8; 5000]).queue()?;
    serving.join().unwrap()?;
    Ok(client.wait(last)?)
}

pub fn a_huge_one_holds_up_only_huge_ones(setting: &Setting) -> Outcome {
    const HUGE: usize = (1 << 20) + 1;
    let options = options(|it| it.longest = HUGE as u32);
    let mut hasty = setting.clone();
    hasty.engine.timeout = Some(Duration::from_secs(2));
    let mut server = hasty.open()?.worker_with(&options)?;
    let mut client = setting.open()?.worker_with(&options)?;
    let [hog, other] =
        [join(setting, &mut client, &mut server)?, join(setting, &mut client, &mut server)?];
    let mut send = |peer, len| {
        let request = client.peer(peer)?.send(&vec![0u8; len]).queue()?;
        poll_until(&mut server, |_| client.test(&request));
        client.wait(request)
    };
    send(hog[0], HUGE)?;
    send(other[0], 5000)?;
    uncertain(send(other[0], HUGE), Exhausted);
    Ok(send(other[0], 8)?)
}
