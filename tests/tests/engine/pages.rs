//! Paged transfers, and frozen buffers that many puts share.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bellpull::ErrorKind::{
    Cancelled, InvalidInput, OutOfBounds, PermissionDenied, QueueFull, TimedOut,
};
use bellpull::verbs::DmaBuf;
use bellpull::{Access, Pages, Signal};
use bellpull_tests::{Outcome, assert_same, pattern};
use fastrand::Rng;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::rig::{
    READ_WRITE, Setting, Stalled, contents, poll_until, refused, rounds, uncertain, wrs_posted,
};

/// `count` different indices below `total`, in any order.
fn draw(rng: &mut Rng, count: usize, total: usize) -> Vec<u32> {
    let mut indices = Vec::from_iter(0..total as u32);
    rng.shuffle(&mut indices);
    indices[..count].to_vec()
}

/// The transfer on plain memory. Each side is its bytes, its indices and its stride.
fn copy(to: (&mut [u8], &[u32], usize), from: (&[u8], &[u32], usize), len: usize) {
    for (&there, &here) in to.1.iter().zip(from.1) {
        let page = &from.0[here as usize * from.2..][..len];
        to.0[there as usize * to.2..][..len].copy_from_slice(page);
    }
}

pub fn match_plain_copies(setting: &Setting) -> Outcome {
    const LEN: usize = 3 << 19;
    let mut rng = Rng::with_seed(1);
    for (depth, queue_pairs) in [(4, 1), (128, 1), (16, 3)] {
        let setting = setting.with(|s| (s.peer.depth, s.peer.queue_pairs) = (depth, queue_pairs));
        let (target, mut origin) = setting.pair(LEN)?;
        let (local, counter) = (origin.worker.engine().allocate(LEN)?, origin.worker.counter());
        let (mut theirs, mut ours) = (pattern(1, LEN), pattern(2, LEN));
        target.memory.write(0, &theirs)?;
        local.write(0, &ours)?;
        let sizes = [(0, 5), (9, 0), (1, 300), (100, 1), (4096, rounds(300)), (300_000, 2)];
        let cases = sizes.into_iter().flat_map(|size| [(size, false), (size, true)]);
        let mut counted = 0;
        for ((len, count), gets) in cases {
            let (offset, start) = (rng.usize(..999), rng.usize(..999));
            let [far, near] = [(); 2].map(|()| len + rng.usize(1..99));
            let [there, here] = [far, near].map(|it| draw(&mut rng, count, (LEN - 999) / it));
            let (remote, pages) = (Pages::new(&there, len, far), Pages::new(&here, len, near));
            let (span, way) = (local.span(start..)?, rng.u8(..3));
            let (mut peer, key) = origin.peer()?;
            macro_rules! run {
                ($operation:expr) => {
                    match way {
                        0 => $operation.wait()?,
                        1 => $operation.post().and_then(|()| peer.flush())?,
                        _ => {
                            $operation.count(&counter)?;
                            counted += 1;
                            origin.worker.wait_for_count(&counter, counted)?;
                        }
                    }
                };
            }
            if gets {
                run!(peer.get_pages(key, offset, remote, span, pages));
                copy((&mut ours[start..], &here, near), (&theirs[offset..], &there, far), len);
            } else {
                run!(peer.put_pages(key, offset, remote, span, pages));
                copy((&mut theirs[offset..], &there, far), (&ours[start..], &here, near), len);
            }
            assert_same(&target.bytes(), &theirs, format!("their {count} pages of {len} bytes"));
            assert_same(&contents(&local), &ours, format!("our {count} pages of {len} bytes"));
        }
    }
    Ok(())
}

/// Each round writes the same pages, reads them back behind a fence, and signals.
pub fn keep_behind_fences_and_ahead_of_signals(setting: &Setting) -> Outcome {
    const PAGE: usize = 8192;
    for (count, queue_pairs) in [(8, 1), (40, 2)] {
        let len = count * PAGE;
        let (target, mut origin) =
            setting.with(|s| s.peer.queue_pairs = queue_pairs).pair(len + 8)?;
        let local = origin.worker.engine().allocate(3 * len)?;
        let indices = Vec::from_iter((0..count as u32).rev());
        let pages = Pages::new(&indices, PAGE, PAGE);
        for round in 1..=rounds(20) as u64 {
            let [old, new] = [round << 8, round].map(|seed| pattern(seed, len));
            local.write(0, &[&old[..], &new[..]].concat())?;
            let (mut peer, key) = origin.peer()?;
            peer.put_pages(key, 8, pages, local.span(..len)?, pages).post()?;
            peer.fence()?;
            peer.get_pages(key, 8, pages, local.span(2 * len..)?, pages).post()?;
            peer.fence()?;
            peer.put_pages(key, 8, pages, local.span(len..2 * len)?, pages).post()?;
            peer.signal(Signal::set(key, 0, round)).post()?;
            poll_until(&mut origin.worker, |_| target.word(0) == round);
            assert_same(&target.bytes()[8..], &new, "the pages at the signal");
            origin.worker.flush()?;
            assert_same(&contents(&local)[2 * len..], &old, "the pages between the fences");
        }
    }
    Ok(())
}

pub fn bad_ones_post_nothing(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(4096)?;
    let local = origin.worker.engine().allocate(4096)?;
    local.write(0, &pattern(1, 4096))?;
    let (good, span) = (Pages::new(&[0, 3], 1024, 1024), local.span(..)?);
    let read_only = target.memory.grant(.., Access::READ)?;
    let (mut peer, key) = origin.peer()?;
    for (bad, kind) in [
        (Pages::new(&[0], 1024, 1024), InvalidInput),
        (Pages::new(&[0, 1], 1000, 1024), InvalidInput),
        (Pages::new(&[0, 1], 1024, 1023), InvalidInput),
        (Pages::new(&[0, 4], 1024, 1024), OutOfBounds),
        (Pages::new(&[0, 3], 1024, 1025), OutOfBounds),
        (Pages::new(&[0, u32::MAX], 1024, usize::MAX), OutOfBounds),
    ] {
        for (remote, pages) in [(good, bad), (bad, good)] {
            refused(peer.put_pages(key, 0, remote, span, pages).wait(), kind);
            refused(peer.get_pages(key, 0, remote, span, pages).wait(), kind);
        }
    }
    refused(peer.put_pages(key, 1, good, span, good).wait(), OutOfBounds);
    refused(peer.put_pages(key, usize::MAX, good, span, good).wait(), OutOfBounds);
    let read_only = peer.unpack(&read_only.pack())?;
    refused(peer.put_pages(&read_only, 0, good, span, good).wait(), PermissionDenied);
    assert_eq!(wrs_posted(&origin.worker), 0);
    assert_same(&target.bytes(), &[0; 4096], "the target");
    Ok(())
}

/// Every page moves to the place of the next, within one memory.
pub fn may_overlap_their_targets(setting: &Setting) -> Outcome {
    const PAGE: usize = 1000;
    let target = setting.target(8 * PAGE)?;
    let mut worker = target.engine.worker()?;
    let id = worker.loopback()?;
    let mut peer = worker.peer(id)?;
    let (key, span) = (peer.unpack(&target.grant.pack())?, target.memory.span(..)?);
    let [from, to] = [0, 1].map(|shift| Vec::from_iter((0..8).map(|it| (it + shift) % 8)));
    let (from, to) = (Pages::new(&from, PAGE, PAGE), Pages::new(&to, PAGE, PAGE));
    let mut expected = pattern(1, 8 * PAGE);
    target.memory.write(0, &expected)?;
    peer.put_pages(&key, 0, to, span, from).wait()?;
    peer.get_pages(&key, 0, from, span, to).wait()?;
    expected.rotate_right(2 * PAGE);
    assert_same(&target.bytes(), &expected, "the rotated pages");
    Ok(())
}

pub fn spread_evenly_over_devices(setting: &Setting) -> Outcome {
    const PAGE: usize = 16 << 10;
    let setting = setting.with(|s| s.engine.devices = vec![s.engine.devices[0].clone(); 2]);
    let (_target, mut origin) = setting.pair(32 * PAGE)?;
    let (local, indices) = (origin.worker.engine().allocate(32 * PAGE)?, Vec::from_iter(0..32));
    let pages = Pages::new(&indices, PAGE, PAGE);
    let (mut peer, key) = origin.peer()?;
    peer.put_pages(key, 0, pages, local.span(..)?, pages).wait()?;
    peer.get_pages(key, 0, pages, local.span(..)?, pages).wait()?;
    let bytes = Vec::from_iter(origin.worker.statistics().iter().map(|it| it.rdma_bytes as usize));
    assert_eq!(bytes, [32 * PAGE; 2]);
    Ok(())
}

pub fn another_engines_span_is_refused(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(4096)?;
    let (foreign, pages) = (setting.open()?.allocate(4096)?, Pages::new(&[0, 1, 2], 64, 64));
    foreign.write(0, &pattern(1, 4096))?;
    let (mut peer, key) = origin.peer()?;
    refused(peer.put_pages(key, 0, pages, foreign.span(..)?, pages).wait(), InvalidInput);
    peer.put(key, 4088, 7u64).wait()?;
    assert_same(&target.bytes()[..4088], &[0; 4088], "the target");
    Ok(())
}

/// The source is dropped while the queue is full of its pages.
pub fn stop_at_a_deadline_and_outlive_their_memory(setting: &Setting) -> Outcome {
    const PAGE: usize = 256;
    let (mut stalled, mut origin) = Stalled::new(&setting.with(|s| s.peer.depth = 8), 64 * PAGE)?;
    let (local, indices) = (origin.worker.engine().allocate(64 * PAGE)?, Vec::from_iter(0..64));
    let (pages, data) = (Pages::new(&indices, PAGE, PAGE), pattern(1, 64 * PAGE));
    local.write(0, &data)?;
    let (mut peer, key) = origin.peer()?;
    let put = peer.put_pages(key, 0, pages, local.span(..)?, pages);
    uncertain(put.within(Duration::ZERO).post(), TimedOut);
    drop(local);
    stalled.resume()?;
    peer.flush()?;
    let mut expected = data[..7 * PAGE].to_vec();
    expected.resize(64 * PAGE, 0);
    assert_same(&stalled.target.bytes(), &expected, "the pages that fitted the queue");
    Ok(())
}

pub fn to_a_dma_buf_need_one_flushing_read(setting: &Setting) -> Outcome {
    const PAGE: usize = 4096;
    let (target, mut origin) = setting.pair(8)?;
    let file = File::from(memfd_create(c"dma-buf", MFdFlags::MFD_CLOEXEC)?);
    file.set_len(32 * PAGE as u64)?;
    let theirs = target.engine.register_dma_buf(DmaBuf::new(file.try_clone()?.into())?)?;
    let grant = theirs.grant(.., READ_WRITE)?;
    let (local, indices) = (origin.worker.engine().allocate(32 * PAGE)?, Vec::from_iter(0..32));
    let (pages, mut found) = (Pages::new(&indices, PAGE, PAGE), vec![0; 32 * PAGE]);
    local.write(0, &pattern(1, 32 * PAGE))?;
    let (mut peer, _) = origin.peer()?;
    let key = peer.unpack(&grant.pack())?;
    peer.put_pages(&key, 0, pages, local.span(..)?, pages).wait()?;
    file.read_exact_at(&mut found, 0)?;
    assert_same(&found, &contents(&local), "the device's memory");
    assert_eq!(wrs_posted(&origin.worker), 32 + 1);
    Ok(())
}

/// The queue fills at each kind of place, and a later flush must have no write left to cover, since it
/// would read the host's memory.
pub fn to_a_dma_buf_are_flushed_although_they_time_out(setting: &Setting) -> Outcome {
    for (depth, is_paged) in (4..10).flat_map(|depth| [(depth, true), (depth, false)]) {
        let (mut stalled, mut origin) = Stalled::new(&setting.with(|s| s.peer.depth = depth), 8)?;
        let file = File::from(memfd_create(c"dma-buf", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(4096)?;
        let theirs = stalled.target.engine.register_dma_buf(DmaBuf::new(file.into())?)?;
        let (grant, local) =
            (theirs.grant(.., READ_WRITE)?, origin.worker.engine().allocate(4096)?);
        let (indices, span) = (Vec::from_iter(0..16), local.span(..)?);
        let (mut peer, _) = origin.peer()?;
        let (key, pages) = (peer.unpack(&grant.pack())?, Pages::new(&indices, 256, 256));
        if is_paged {
            uncertain(
                peer.put_pages(&key, 0, pages, span, pages).within(Duration::ZERO).post(),
                TimedOut,
            );
        } else {
            let mut puts =
                std::iter::repeat_with(|| peer.put(&key, 0, span).within(Duration::ZERO).post());
            refused(puts.find(Result::is_err).expect("the queue fills"), QueueFull);
        }
        let posted = wrs_posted(&origin.worker);
        stalled.resume()?;
        origin.worker.flush()?;
        assert_eq!(wrs_posted(&origin.worker), posted, "at a depth of {depth}");
    }
    Ok(())
}

pub fn a_frozen_buffer_goes_to_many_peers(setting: &Setting) -> Outcome {
    const LEN: usize = 300_000;
    let (first, mut origin) = setting.pair(LEN + 8)?;
    let second = setting.target(LEN + 8)?;
    let other = origin.worker.connect_with(second.server.local_addr(), &setting.peer)?;
    let keys = [origin.key.clone(), origin.worker.peer(other)?.look_up("memory")?];
    let pool = origin.worker.engine().create_buffers(1, LEN)?;
    for (round, len) in (1..).zip([0, 8, 1000, LEN]) {
        let mut buffer = pool.take().expect("the last round has given it back");
        buffer.set_len(len)?;
        buffer.copy_from_slice(&pattern(round, len));
        let (frozen, signal) = (buffer.freeze(), Signal::set(&keys[1], 0, round));
        let request = origin.worker.peer(origin.id)?.put(&keys[0], 8, &frozen).start()?;
        origin.worker.peer(other)?.put_with_signal(&keys[1], 8, &frozen, signal).post()?;
        drop(frozen);
        poll_until(&mut origin.worker, |_| second.word(0) == round);
        assert_same(&second.bytes()[8..][..len], &pattern(round, len), "the second peer");
        origin.worker.wait(request)?;
        assert_same(&first.bytes()[8..][..len], &pattern(round, len), "the first peer");
        origin.worker.flush()?;
    }
    Ok(())
}

/// If it had been copied, it would be back in its pool as soon as it is dropped.
pub fn a_frozen_buffer_is_read_in_place(setting: &Setting) -> Outcome {
    let (mut stalled, mut origin) = Stalled::new(setting, 2000)?;
    let pool = origin.worker.engine().create_buffers(2, 1000)?;
    let (mut peer, key) = origin.peer()?;
    // The second put is not routine, since it follows a fence.
    for at in [0, 1000] {
        let mut buffer = pool.take().expect("a buffer");
        buffer.copy_from_slice(&pattern(1, 2000)[at..][..1000]);
        peer.put(key, at, &buffer.freeze()).post()?;
        peer.fence()?;
    }
    assert_eq!(pool.available(), 0);
    stalled.resume()?;
    poll_until(&mut origin.worker, |_| pool.available() == 2);
    let (posted, fences) = (wrs_posted(&origin.worker), 1);
    assert!(posted <= 2 + fences, "{posted} WRs: the buffers came back only with a flush");
    origin.worker.flush()?;
    assert_same(&stalled.target.bytes(), &pattern(1, 2000), "the target");
    Ok(())
}

pub fn too_many_to_queue_are_refused_with_the_limit(setting: &Setting) -> Outcome {
    let (_target, mut origin) = setting.pair(8)?;
    let (ours, indices) = (origin.worker.engine().allocate(8)?, vec![0; (1 << 20) + 1]);
    let (pages, (mut peer, key)) = (Pages::new(&indices, 8, 8), origin.peer()?);
    let error = refused(peer.put_pages(key, 0, pages, ours.span(..)?, pages).queue(), InvalidInput);
    assert!(error.to_string().contains("1048576 pieces"), "{error}");
    Ok(())
}

pub fn a_frozen_buffer_waits_in_a_backlog_uncopied(setting: &Setting) -> Outcome {
    const LEN: usize = (1 << 20) + 5000;
    let (mut stalled, mut origin) = Stalled::new(&setting.with(|it| it.peer.depth = 4), LEN)?;
    let pool = origin.worker.engine().create_buffers(1, LEN)?;
    let mut buffer = pool.take().expect("it is new");
    buffer.copy_from_slice(&pattern(1, LEN));
    let (frozen, (mut peer, key)) = (buffer.freeze(), origin.peer()?);
    (0..8).try_for_each(|_| peer.put(key, 0, 0u64).queue().map(drop))?;
    drop(peer.start_flush());
    // Copies of these would be more than a backlog takes.
    let mut puts = Vec::from_iter((0..20).map(|_| peer.put(key, 0, &frozen).queue().unwrap()));
    drop(frozen);
    for put in puts.split_off(1) {
        refused(origin.worker.cancel(put), Cancelled);
    }
    assert_eq!(pool.available(), 0);

    stalled.resume()?;
    origin.worker.wait(puts.remove(0))?;
    assert_same(&stalled.target.bytes(), &pattern(1, LEN), "the target");
    let (posted, puts, flushes) = (wrs_posted(&origin.worker), 8 + 2, 10);
    assert!(posted <= puts + flushes, "{posted} WRs: it went through bounce buffers");
    poll_until(&mut origin.worker, |_| pool.available() == 1);
    Ok(())
}
