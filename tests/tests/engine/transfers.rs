//! Puts and gets of contiguous bytes, and the connections that carry them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bellpull::ErrorKind::{Closed, InvalidInput, Malformed, QueueFull, Unsupported};
use bellpull::verbs::DeviceKind;
use bellpull::{Access, Signal, WorkerOptions};
use bellpull_tests::{Outcome, PATIENCE, assert_same, is_emulated, pattern};

use crate::rig::{
    READ_WRITE, Setting, Target, Way, contents, kind_of, poll_until, refused, rounds,
};

pub fn every_source_and_size_arrives_whole(setting: &Setting) -> Outcome {
    // Around a word, an inline request and each size of bounce buffer, and past the most of those.
    let sizes = [0, 1, 8, 9, 64, 65, 2048, 2049, 131_072, 131_073, 2_500_001];
    round_trips(setting, &sizes[..sizes.len() - usize::from(is_emulated())])
}

/// Many are in flight at once, around the inline limit and the size of a small bounce buffer. So a
/// bounce buffer that is used again too soon, or is too short, shows in the bytes.
pub fn slices_in_flight_together_arrive_whole(setting: &Setting) -> Outcome {
    const STRIDE: usize = 2056;
    let inline = setting.peer.inline as usize;
    let sizes = [inline, inline + 1, 2047, 2048, 2049].repeat(6);
    for depth in [8, 128] {
        let (target, mut origin) =
            setting.with(|s| s.peer.depth = depth).pair(STRIDE * sizes.len())?;
        let (counter, mut expected) = (origin.worker.counter(), target.bytes());
        for (way, name) in ["post", "start", "count"].into_iter().enumerate() {
            let mut requests = Vec::new();
            for (index, &len) in sizes.iter().enumerate() {
                let (at, data) = (STRIDE * index + 3, pattern((100 * way + index) as u64, len));
                expected[at..][..len].copy_from_slice(&data);
                let (mut peer, key) = origin.peer()?;
                match name {
                    "post" => peer.put(key, at, &data).post()?,
                    "start" => requests.push(peer.put(key, at, &data).start()?),
                    _ => peer.put(key, at, &data).count(&counter)?,
                }
            }
            let worker = &mut origin.worker;
            match name {
                "post" => worker.flush()?,
                "start" => requests.into_iter().try_for_each(|request| worker.wait(request))?,
                _ => worker.wait_for_count(&counter, sizes.len() as u64)?,
            }
            assert_same(&target.bytes(), &expected, format_args!("{name} at a depth of {depth}"));
        }
        assert_eq!(origin.worker.count(&counter)?, sizes.len() as u64);
    }
    Ok(())
}

pub fn beyond_the_message_limit(setting: &Setting) -> Outcome {
    round_trips(&setting.with(|s| s.peer.max_request = Some(8)), &[8, 9, 65, 300])?;
    let shallow = setting.with(|s| (s.peer.max_request, s.peer.depth) = (Some(1000), 4));
    round_trips(&shallow, &[1000, 1001, 20_003])?;

    let (_target, mut origin) = shallow.pair(5008)?;
    let local = origin.worker.engine().allocate(5001)?;
    let (mut peer, key) = origin.peer()?;
    peer.put(key, 0, local.span(..)?).post()?;
    let requests: u64 = origin.worker.statistics().iter().map(|device| device.operations).sum();
    assert!(setting.way != Way::Rdma || requests >= 6, "{requests} requests");
    Ok(())
}

/// Puts from each kind of source, and gets into each kind of destination.
pub fn round_trips(setting: &Setting, sizes: &[usize]) -> Outcome {
    let room = (sizes.iter().max().unwrap() + 16).next_multiple_of(8);
    let (target, mut origin) = setting.pair(room)?;
    let local = origin.worker.engine().allocate(room)?;
    let pool = origin.worker.engine().create_buffers(1, room)?;
    for (seed, &len) in (0..).step_by(3).zip(sizes) {
        let [slice, spanned, buffered] = [0, 1, 2].map(|form| pattern(seed + form, len));
        let mut expected = target.bytes();
        let mut landed = |what, data: &[u8]| {
            expected[3..3 + len].copy_from_slice(data);
            assert_same(&target.bytes(), &expected, format_args!("{what} of {len}"));
        };

        let (mut peer, key) = origin.peer()?;
        peer.put(key, 3, &slice).wait()?;
        landed("a put from a slice", &slice);
        let mut around = contents(&local);
        around[5..5 + len].copy_from_slice(&slice);
        peer.get(key, 3, local.span(5..5 + len)?).wait()?;
        assert_same(&contents(&local), &around, "a get into a span");

        let (mut peer, key) = origin.peer()?;
        local.write(1, &spanned)?;
        peer.put(key, 3, local.span(1..1 + len)?).wait()?;
        landed("a put from a span", &spanned);
        let mut buffer = pool.take().unwrap();
        buffer.set_len(len)?;
        let request = peer.get(key, 3, buffer).start()?;
        let mut buffer = peer.wait(request)?;
        assert_same(&buffer, &spanned, "a get into a buffer");

        let (mut peer, key) = origin.peer()?;
        buffer.copy_from_slice(&buffered);
        assert_eq!(peer.put(key, 3, buffer).wait()?.len(), len);
        landed("a put from a buffer", &buffered);
        let mut found = vec![0; len];
        peer.get(key, 3, &mut found).wait()?;
        assert_same(&found, &buffered, "a get into a slice");
    }
    Ok(())
}

pub fn typed_values(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(24)?;
    let (mut peer, key) = origin.peer()?;
    peer.put(key, 0, -2i8).post()?;
    peer.put(key, 1, 0x0201u16).post()?;
    peer.put(key, 3, 1.5f32).post()?;
    peer.put(key, 7, &[-3i32, 4]).post()?;
    peer.put(key, 15, "text").post()?;
    peer.flush()?;
    assert_eq!(target.bytes(), b"\xfe\x01\x02\0\0\xc0\x3f\xfd\xff\xff\xff\x04\0\0\0text\0\0\0\0\0");

    let (mut peer, key) = origin.peer()?;
    let word = peer.get_value::<u64>(key, 7).start()?;
    let (byte, float) = (peer.get_value::<i8>(key, 0).start()?, peer.get_value(key, 3).start()?);
    let mut pair = [0i32; 2];
    peer.get(key, 7, &mut pair).wait()?;
    assert_eq!((peer.wait(float)?, peer.wait(byte)?, pair), (1.5f32, -2, [-3, 4]));
    assert_eq!(peer.wait(word)?, 0x4_ffff_fffd);
    Ok(())
}

pub fn batches(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.with(|s| s.peer.depth = 16).pair(8 * 100)?;
    for (round, count) in (1u64..).zip([1, 14, 15, 16, 17, 100, 1, 100]) {
        let (mut peer, key) = origin.peer()?;
        let seen = peer.batch(|peer| {
            (0..count).try_for_each(|index| peer.put(key, 8 * index, round).post())?;
            peer.fence()?;
            let seen = peer.get_value::<u64>(key, 8 * (count - 1)).wait();
            peer.put(key, 0, !round).post().and(seen)
        })?;
        assert_eq!(seen, round);
        // The batch has rung its doorbell, so its last put lands with no help from this worker.
        poll_until(&mut target.engine.worker()?, |_| target.word(0) == !round);
        assert!((1..count).all(|index| target.word(index) == round));
    }
    Ok(())
}

pub fn many_peers_on_one_worker(setting: &Setting) -> Outcome {
    let targets: Vec<Target> = (0..3).map(|_| setting.target(8 * 400)).collect::<Outcome<_>>()?;
    let mut options = WorkerOptions::default();
    options.max_outstanding = 8;
    let mut worker = setting.open()?.worker_with(&options)?;
    let mut peers = Vec::new();
    for target in targets.iter().cycle().take(6) {
        let id = worker.connect(target.server.local_addr())?;
        peers.push((id, worker.peer(id)?.look_up("memory")?));
    }
    let count = rounds(400);
    for (index, (id, key)) in peers.iter().cycle().take(count).enumerate() {
        worker.peer(*id)?.put(key, 8 * index, !index as u64).post()?;
    }
    worker.flush()?;
    assert!((0..count).all(|index| targets[index % 3].word(index) == !index as u64));
    Ok(())
}

pub fn records_connect_without_tcp(setting: &Setting) -> Outcome {
    let (target, mut origin) = (setting.target(8)?, setting.open()?.worker()?);
    let mut passive = target.engine.worker()?;
    let (there, from_origin) = origin.offer(&setting.with(|s| s.peer.queue_pairs = 2).peer)?;
    let (here, from_target) = passive.offer(&setting.peer)?;
    refused(origin.join(there, &from_target[1..]), Malformed);
    passive.join(here, &from_origin)?;
    origin.join(there, &from_target)?;

    let mut peer = origin.peer(there)?;
    assert_eq!(peer.connections().len(), 1);
    let key = peer.unpack(&target.grant.pack())?;
    assert_eq!(peer.compare_swap(&key, 0, 0, 7).wait()?, 0);
    assert_eq!(peer.compare_swap(&key, 0, 0, 9).wait()?, 7);
    assert_eq!(target.word(0), 7);
    refused(peer.look_up("memory"), Unsupported);
    Ok(())
}

pub fn messages(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (listener, mut server) = (engine.listen("127.0.0.1:0")?, engine.worker()?);
    let (mut client, address) = (setting.open()?.worker()?, listener.local_addr());
    let (there, here) = std::thread::scope(|scope| {
        let connecting = scope.spawn(|| client.connect(address));
        let here = server.accept(listener.next(PATIENCE)?.expect("a client"))?;
        Outcome::Ok((connecting.join().unwrap()?, here))
    })?;
    let message = |number: u64| pattern(number, [0, 1, 16 << 10][number as usize % 3]);
    refused(client.peer(there)?.send_message(&[0; (16 << 10) + 1]), InvalidInput);
    (0..64).try_for_each(|number| client.peer(there)?.send_message(&message(number)))?;
    refused(
        client.within(Duration::ZERO, |client| client.peer(there)?.send_message(b"")),
        QueueFull,
    );
    for number in 0..100 {
        assert_eq!(server.peer(here)?.receive_message(PATIENCE)?, Some(message(number)));
        if (32..68).contains(&number) {
            client.peer(there)?.send_message(&message(number + 32))?;
        } else if number == 68 {
            client.close(there)?;
        }
    }
    refused(server.peer(here)?.receive_message(PATIENCE), Closed);
    Ok(())
}

pub fn statistics(setting: &Setting) -> Outcome {
    let (_target, mut origin) = setting.pair(4096)?;
    let (mut peer, key) = origin.peer()?;
    peer.put(key, 0, 1u32).post()?;
    peer.put(key, 8, &[1u8; 3000]).post()?;
    peer.get(key, 0, &mut [0u8; 500]).wait()?;
    peer.put(key, 4096, 1u8).post().unwrap_err();
    let counts = peer.statistics();
    let bytes = if setting.way == Way::Rdma { (3504, 0) } else { (0, 3504) };
    assert_eq!((counts.operations, counts.errors), (3, 1));
    assert_eq!((counts.rdma_bytes, counts.p2p_bytes), bytes);
    origin.worker.close(origin.id)?;
    assert_eq!(origin.worker.statistics()[0].rdma_bytes, bytes.0, "they outlast the peer");

    if setting.way == Way::Rdma && kind_of(origin.worker.engine()) == DeviceKind::Embedded {
        let lossy = setting.with(|s| s.engine.devices[0].loss = Some(0.05));
        let (_target, mut origin) = lossy.pair(1 << 20)?;
        let (mut peer, key) = origin.peer()?;
        peer.put(key, 0, &vec![0u8; 1 << 20]).wait()?;
        let resent = peer.statistics().retransmissions;
        assert!(resent > Some(0) && origin.worker.statistics()[0].retransmissions >= resent);
    }
    Ok(())
}

pub fn dma_buf(setting: &Setting) -> Outcome {
    const LEN: usize = 1 << 16;
    let (target, mut origin) = setting.pair(8)?;
    let exported = || bellpull_tests::dma_buf(kind_of(&target.engine), LEN);
    let read = |file: &File| {
        let mut bytes = vec![0; LEN];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes)
    };
    let ((theirs, far), (ours, near)) = (exported()?, exported()?);
    let theirs = target.engine.register_dma_buf(theirs);
    if !matches!(kind_of(&target.engine), DeviceKind::Model | DeviceKind::Hardware) {
        refused(theirs, Unsupported);
        return Ok(());
    }
    let (theirs, ours) = (theirs?, origin.worker.engine().register_dma_buf(ours)?);
    refused(theirs.grant(.., Access::WRITE), InvalidInput);
    let grant = theirs.grant(.., READ_WRITE)?;
    let (mut peer, flag) = origin.peer()?;
    let key = peer.unpack(&grant.pack())?;
    assert!(key.view().is_none());

    peer.put(&key, 0, &pattern(1, LEN)).wait()?;
    assert_same(&read(&far)?, &pattern(1, LEN), "a put from a slice");
    peer.get(&key, 0, ours.span(..)?).wait()?;
    assert_same(&read(&near)?, &pattern(1, LEN), "a get into device memory");
    near.write_all_at(&pattern(2, LEN), 0)?;
    peer.put_with_signal(&key, 0, ours.span(..)?, Signal::set(flag, 0, 1)).post()?;
    poll_until(&mut origin.worker, |_| target.word(0) == 1);
    assert_same(&read(&far)?, &pattern(2, LEN), "a put from device memory");
    Ok(())
}
