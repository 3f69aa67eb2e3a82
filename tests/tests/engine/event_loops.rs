//! The worker's descriptor, bare and under Tokio.

use std::future::Future;
use std::os::fd::AsFd;
use std::time::Duration;

use bellpull::ErrorKind::{Closed, NotFound};
use bellpull::tokio::{AsyncListener, AsyncWorker};
use bellpull::{Event, Signal, Worker};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::time::timeout;

use crate::rig::{ALL, Setting, Stalled, contents, refused, rounds};

/// One thread serves both ends, and runs only those whose descriptors are readable.
pub fn descriptor(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(16)?;
    let mut watcher = target.engine.worker()?;
    for round in 1..=rounds(30) as u64 {
        let (mut peer, key) = origin.peer()?;
        let request = peer.fetch_add(key, 8, 1).start_as(round)?;
        origin.worker.arm();
        while origin.worker.next_event(Duration::ZERO) != Some(Event::Ended(round)) {
            assert!(is_readable(&origin.worker, PATIENCE)?, "the completion made no event");
            origin.worker.arm();
        }
        assert_eq!(origin.worker.wait(request)?, round - 1);

        watcher.arm();
        let (mut peer, key) = origin.peer()?;
        peer.signal(Signal::set(key, 0, round)).post()?;
        loop {
            assert!(is_readable(&watcher, PATIENCE)?, "the signal made no event");
            watcher.arm();
            if target.word(0) == round {
                break;
            }
        }
    }
    origin.worker.flush()?;
    let mut quiet = || {
        origin.worker.arm();
        is_readable(&origin.worker, Duration::from_millis(20)).is_ok_and(|readable| !readable)
    };
    // A wake-up may find nothing, so the last operations can leave a few to drain.
    assert!((0..100).any(|_| quiet()), "it stays readable with nothing to do");
    Ok(())
}

pub fn is_readable(worker: &Worker, timeout: Duration) -> Outcome<bool> {
    let fds = &mut [PollFd::new(worker.as_fd(), PollFlags::POLLIN)];
    Ok(poll(fds, PollTimeout::try_from(timeout)?)? == 1)
}

pub fn block_on(case: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { timeout(PATIENCE, case).await? })
}

/// Two tasks share one thread, so either would hang the other if it blocked.
pub fn tokio_tasks(setting: &Setting) -> Outcome {
    let (engine, count) = (setting.open()?, rounds(30) as u64);
    let memory = engine.allocate_with(4096, &setting.memory)?;
    let grant = memory.grant(.., ALL)?;
    grant.publish("inbox")?;
    block_on(async {
        let mut listener = AsyncListener::new(engine.listen("127.0.0.1:0")?)?;
        let address = listener.local_addr();
        let service = tokio::spawn(async move {
            let mut worker = AsyncWorker::new(engine.worker()?)?;
            let client = worker.get_mut().accept(listener.next().await?)?;
            worker.send_message(client, &grant.pack()).await?;
            for round in 1..=count {
                worker.wait_until(Some(client), &memory, 0, |word| word == round).await?;
                worker.send_message(client, &contents(&memory)[8..]).await?;
            }
            refused(worker.wait_until(Some(client), &memory, 0, |_| false).await, Closed);
            Outcome::Ok(())
        });
        let (mut worker, id) =
            AsyncWorker::connect(&setting.open()?, address, &setting.peer).await?;
        let packed = worker.receive_message(id).await?;
        assert_eq!(worker.unpack(id, &packed).await?.len(), 4096);
        // The answer to a question that was cancelled is not taken for that of the next.
        timeout(Duration::ZERO, worker.look_up(id, "inbox")).await.ok();
        refused(worker.look_up(id, "outbox").await, NotFound);
        let (key, counter) = (worker.look_up(id, "inbox").await?, worker.get_mut().counter());
        for round in 1..=count {
            let (data, signal) = (pattern(round, 4088), Signal::set(&key, 0, round));
            worker.peer(id)?.put_with_signal(&key, 8, &data, signal).count(&counter)?;
            assert_same(&worker.receive_message(id).await?, &data, "the echo");
        }
        worker.wait_for_count(&counter, count).await?;
        worker.close(id).await?;
        service.await?
    })
}

pub fn cancelled_futures(setting: &Setting) -> Outcome {
    const BRIEF: Duration = Duration::from_millis(1);
    let (mut stalled, origin) = Stalled::new(setting, 4096)?;
    stalled.target.memory.write(0, &pattern(1, 4096))?;
    let (id, key) = (origin.id, origin.key);
    block_on(async {
        let mut worker = AsyncWorker::new(origin.worker)?;
        let (engine, counter) = (worker.get_ref().engine().clone(), worker.get_mut().counter());
        let (pool, local) = (engine.create_buffers(2, 1000)?, engine.allocate(1000)?);
        let mut peer = worker.peer(id)?;
        let dropped = peer.get(&key, 0, pool.take().unwrap()).start()?;
        let kept = peer.get(&key, 1000, pool.take().unwrap()).start_as(1)?;
        peer.get(&key, 0, local.span(..)?).count(&counter)?;

        timeout(BRIEF, worker.wait(dropped)).await.unwrap_err();
        timeout(BRIEF, worker.ended(&kept)).await.unwrap_err();
        timeout(BRIEF, worker.flush()).await.unwrap_err();
        timeout(BRIEF, worker.next_event()).await.unwrap_err();
        timeout(BRIEF, worker.wait_for_count(&counter, 1)).await.unwrap_err();
        timeout(BRIEF, worker.wait_until(None, &local, 0, |word| word != 0)).await.unwrap_err();
        drop(local);
        assert_eq!(pool.available(), 0, "the device may yet write both buffers");

        stalled.resume()?;
        assert_eq!(worker.next_event().await?, Event::Ended(1));
        assert_same(&worker.wait(kept).await?, &pattern(1, 4096)[1000..2000], "the kept get");
        worker.flush().await?;
        assert_eq!((pool.available(), worker.get_mut().count(&counter)?), (2, 1));
        Ok(())
    })
}
