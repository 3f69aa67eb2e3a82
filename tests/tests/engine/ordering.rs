//! Fences, on models that place writes late and, where they may, out of order.

use bellpull::{Access, ErrorKind, Path, RemoteKey, Signal};
use bellpull_tests::{Outcome, assert_same, pattern};
use fastrand::Rng;

use crate::rig::{
    ALL, Origin, READ_WRITE, Setting, Target, Way, contents, poll_until, refused, rounds,
};

pub fn fences(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(4096)?;
    let keys = [origin.key.clone()];
    apply_in_turn(&target, &mut origin, &keys, &[8, 64, 4096], rounds(100))
}

pub fn relaxed_memory(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.with(|s| s.flags = Access::RELAXED_ORDERING).pair(8192)?;
    let strict = target.memory.grant(.., READ_WRITE)?;
    let keys = [origin.key.clone(), origin.peer()?.0.unpack(&strict.pack())?];
    apply_in_turn(&target, &mut origin, &keys, &[8, 64, 4096], rounds(100))?;

    for round in 1..=rounds(80) {
        let (data, value) = (pattern(round as u64, [8, 8000][round / 8 % 2]), round as u64);
        let (key, signal) = (&keys[round % 2], Signal::set(&keys[round / 2 % 2], 0, value));
        let (mut peer, _) = origin.peer()?;
        match round / 4 % 2 {
            0 => peer.put_with_signal(key, 8, &data, signal).post()?,
            _ => peer.put(key, 8, &data).post().and_then(|()| peer.signal(signal).post())?,
        }
        poll_until(&mut origin.worker, |_| target.word(0) == value);
        assert_same(&target.bytes()[8..][..data.len()], &data, format_args!("signal {round}"));
    }
    Ok(())
}

/// The engine tells its peers. A program that posts for itself must know, so it has to ask.
pub fn a_nic_that_allows_only_relaxed_ordering(setting: &Setting) -> Outcome {
    let (target, origin) = setting.pair(8)?;
    assert_eq!(origin.key.access(), ALL | Access::RELAXED_ORDERING);

    let domain = target.engine.devices().next().expect("a device").create_pd()?;
    let register = |access| domain.register(target.memory.region(), .., access);
    let error = refused(register(Access::WRITE), ErrorKind::Unsupported);
    assert!(error.to_string().contains("register with RELAXED_ORDERING"), "{error}");
    for access in [Access::NONE, Access::READ, Access::WRITE | Access::RELAXED_ORDERING] {
        assert_eq!(register(access)?.access(), access);
    }
    Ok(())
}

/// Two keys to the same bytes, of which only one is mapped, and transfers that are striped.
pub fn across_paths_and_stripes(setting: &Setting) -> Outcome {
    const LEN: usize = 256 << 10;
    let setting = setting.with(|s| {
        (s.way, s.engine.path, s.memory.shared) = (Way::P2p, Some(Path::Auto), true);
        s.peer.queue_pairs = 3;
    });
    let (target, mut origin) = setting.pair(LEN)?;
    let private = target.engine.register(target.memory.region().clone())?.grant(.., READ_WRITE)?;
    let keys = [origin.key.clone(), origin.peer()?.0.unpack(&private.pack())?];
    let (peer, _) = origin.peer()?;
    assert_eq!(keys.each_ref().map(|key| peer.path(key).transfers), [Path::P2p, Path::Rdma]);
    apply_in_turn(&target, &mut origin, &keys, &[8, 8, 4096, LEN], rounds(40))
}

/// The peer lists its NICs in another order, so a buffer leaves on another queue pair than a value.
pub fn a_fence_orders_buffers_on_another_plane(setting: &Setting) -> Outcome {
    const LEN: usize = 16 << 10;
    let (target, mut origin) = setting.pair(LEN)?;
    let (pool, last) = (origin.worker.engine().create_buffers(3, LEN)?, LEN / 8 - 1);
    let filled = |data: &[u8]| {
        let mut buffer = pool.take().unwrap();
        buffer.copy_from_slice(data);
        buffer
    };
    let count = rounds(20) as u64;
    for round in 1..=count {
        let [first, second] = [0, 100].map(|seed| pattern(seed + round, LEN));
        let (mut peer, key) = origin.peer()?;
        peer.put(key, 0, filled(&first)).post()?;
        peer.fence()?;
        assert_same(&target.bytes(), &first, "a buffer that a fence has flushed");

        let read = peer.get(key, 0, pool.take().unwrap()).start()?;
        peer.fence()?;
        peer.put(key, 8 * last, round).post()?;
        assert_same(&peer.wait(read)?, &first, "a get before a fence");
        peer.flush()?;
        assert_eq!(target.word(last), round);

        peer.batch(|peer| {
            peer.put(key, 0, round).post()?;
            peer.fence()?;
            Outcome::Ok(peer.put(key, 0, filled(&second)).post()?)
        })?;
        peer.flush()?;
        assert_same(&target.bytes(), &second, "a buffer after a fence");
    }
    let shares: Vec<_> = origin.worker.statistics().iter().map(|one| one.rdma_bytes).collect();
    let len = LEN as u64;
    assert_eq!(shares, [2 * len, len + 16].map(|bytes| count * bytes), "only the last is copied");
    Ok(())
}

/// Posts a put, a get and a put on the same bytes, with fences between.
fn apply_in_turn(
    target: &Target,
    origin: &mut Origin,
    keys: &[RemoteKey],
    sizes: &[usize],
    rounds: usize,
) -> Outcome {
    let local = origin.worker.engine().allocate(target.memory.len())?;
    let mut rng = Rng::with_seed(3);
    for round in 0..rounds {
        let [first, read, second] = [(); 3].map(|()| sizes[rng.usize(..sizes.len())]);
        let (first, second) = (pattern(rng.u64(..), first), pattern(rng.u64(..), second));
        let mut expected = target.bytes();
        // At the end, where the last stripe is.
        let end = |len: usize| target.memory.len() - len;

        let (mut peer, _) = origin.peer()?;
        peer.put(&keys[rng.usize(..keys.len())], end(first.len()), &first).post()?;
        peer.fence()?;
        expected[end(first.len())..].copy_from_slice(&first);
        let between = rng.bool().then(|| expected[end(read)..].to_vec());
        if between.is_some() {
            let (mut peer, _) = origin.peer()?;
            peer.get(&keys[rng.usize(..keys.len())], end(read), local.span(..read)?).post()?;
            peer.fence()?;
        }
        let (mut peer, _) = origin.peer()?;
        peer.put(&keys[rng.usize(..keys.len())], end(second.len()), &second).post()?;
        peer.flush()?;
        expected[end(second.len())..].copy_from_slice(&second);

        assert_same(&target.bytes(), &expected, format_args!("the puts of round {round}"));
        if let Some(between) = between {
            assert_same(&contents(&local)[..read], &between, format_args!("get {round}"));
        }
    }
    Ok(())
}
