//! Waiting for some of several requests, while the peers of the others fail or stall.

use std::time::Duration;

use bellpull::ErrorKind::{Closed, InvalidInput, TimedOut};
use bellpull::tokio::AsyncWorker;
use bellpull::{Buffer, BufferPool, ErrorKind, Event, PeerId, RemoteKey, Request, Worker};
use bellpull_tests::{Outcome, PATIENCE, allocations_in, assert_same, pattern};
use tokio::time::timeout;

use crate::event_loops::block_on;
use crate::rig::{Origin, READ_WRITE, Setting, Stalled, Target, refused, rounds, uncertain};

const LEN: usize = 1000;
const BRIEF: Duration = Duration::from_millis(1);

/// One of a worker's peers, and the key to its memory.
type Replica = (PeerId, RemoteKey);

fn replica(setting: &Setting, worker: &mut Worker) -> Outcome<(Target, Replica)> {
    let target = setting.target(LEN)?;
    let id = worker.connect_with(target.server.local_addr(), &setting.peer)?;
    Ok((target, (id, worker.peer(id)?.look_up("memory")?)))
}

/// A peer that never answers, since its end of the connection is never joined.
fn silent(setting: &Setting, worker: &mut Worker, target: &Target) -> Outcome<(Worker, Replica)> {
    let options = setting.with(|s| s.peer.path_settings.ack_timeout = Some(PATIENCE / 7)).peer;
    let mut passive = target.engine.worker()?;
    let ((_, theirs), (id, _)) = (passive.offer(&options)?, worker.offer(&options)?);
    worker.join(id, &theirs)?;
    Ok((passive, (id, worker.peer(id)?.unpack(&target.grant.pack())?)))
}

fn put(worker: &mut Worker, (id, key): &Replica, pool: &BufferPool) -> Outcome<Request<Buffer>> {
    let mut buffer = pool.take().expect("a buffer");
    buffer.copy_from_slice(&pattern(1, LEN));
    Ok(worker.peer(*id)?.put(key, 0, buffer).start()?)
}

fn statuses<const N: usize>(
    worker: &Worker,
    requests: &[Request<Buffer>; N],
) -> [Option<Result<(), ErrorKind>>; N] {
    requests.each_ref().map(|it| Some(worker.status(it)?.map_err(|error| error.kind())))
}

pub fn two_of_three_pass_a_stalled_peer(setting: &Setting) -> Outcome {
    let (mut stalled, Origin { mut worker, id, key, .. }) = Stalled::new(setting, LEN)?;
    let ((first, a), (second, b)) =
        (replica(setting, &mut worker)?, replica(setting, &mut worker)?);
    let pool = worker.engine().create_buffers(3, LEN)?;
    let late = put(&mut worker, &(id, key), &pool)?;
    let puts = [late, put(&mut worker, &a, &pool)?, put(&mut worker, &b, &pool)?];
    worker.wait_for_quorum(&puts, 2)?;
    assert_eq!(statuses(&worker, &puts), [None, Some(Ok(())), Some(Ok(()))]);
    assert_same(&first.bytes(), &pattern(1, LEN), "the first replica");
    assert_same(&second.bytes(), &pattern(1, LEN), "the second replica");

    let error =
        uncertain(worker.within(BRIEF, |worker| worker.wait_for_quorum(&puts, 3)), TimedOut);
    assert!(error.to_string().contains("2 of 3"), "{error}");
    assert_eq!(pool.available(), 0);

    stalled.resume()?;
    worker.wait_for_quorum(&puts, 3)?;
    assert_same(&stalled.target.bytes(), &pattern(1, LEN), "the late replica");
    for request in puts {
        assert_same(&worker.wait(request)?, &pattern(1, LEN), "a buffer that was handed back");
    }
    Ok(())
}

pub fn two_of_three_pass_a_failed_peer(setting: &Setting) -> Outcome {
    let mut worker = setting.open()?.worker()?;
    let ((first, a), (_second, b)) =
        (replica(setting, &mut worker)?, replica(setting, &mut worker)?);
    let (_passive, lost) = silent(setting, &mut worker, &first)?;
    let pool = worker.engine().create_buffers(3, LEN)?;
    let failed = put(&mut worker, &lost, &pool)?;
    worker.abort(lost.0)?;
    let puts = [put(&mut worker, &a, &pool)?, failed, put(&mut worker, &b, &pool)?];
    worker.wait_for_quorum(&puts, 2)?;
    assert_eq!(statuses(&worker, &puts), [Some(Ok(())), Some(Err(Closed)), Some(Ok(()))]);
    assert_eq!(allocations_in(|| Ok(worker.wait_for_quorum(&puts, 2)?))?, 0);

    let [_, failed, _] = puts;
    let failure = worker.wait(failed).unwrap_err();
    assert_eq!((failure.error.kind(), failure.buffer.is_some()), (Closed, true));
    Ok(())
}

/// One put is refused by its target during the wait, and the other is still in flight.
pub fn end_once_they_are_out_of_reach(setting: &Setting) -> Outcome {
    let (mut refusing, Origin { mut worker, id, .. }) = Stalled::new(setting, LEN)?;
    let grant = refusing.target.memory.grant(.., READ_WRITE)?;
    let key = worker.peer(id)?.unpack(&grant.pack())?;
    let (_passive, slow) = silent(setting, &mut worker, &refusing.target)?;
    let pool = worker.engine().create_buffers(2, LEN)?;
    // The target connects first, since a refusal would fail its queue pair half-way to RTS.
    refusing.resume()?;
    // With no TCP connection, the key does not hear of this.
    grant.revoke()?;
    let puts = [put(&mut worker, &slow, &pool)?, put(&mut worker, &(id, key), &pool)?];

    let error = worker.wait_for_quorum(&puts, 2).unwrap_err();
    assert!(error.to_string().contains("1 of 2") && error.may_have_applied(), "{error}");
    assert_eq!(statuses(&worker, &puts), [None, Some(Err(error.kind()))]);
    assert_eq!(worker.next_event(Duration::ZERO), Some(Event::Disconnected(id)));
    uncertain(worker.within(BRIEF, |worker| worker.wait_for_quorum(&puts, 1)), TimedOut);

    worker.abort(slow.0)?;
    uncertain(worker.wait_for_quorum(&puts, 1), Closed);
    for request in puts {
        assert!(worker.wait(request).unwrap_err().buffer.is_some());
    }
    Ok(())
}

pub fn bad_input_loses_nothing(setting: &Setting) -> Outcome {
    let (target, Origin { mut worker, id, key, .. }) = setting.pair(LEN)?;
    let mut other = worker.engine().worker()?;
    let theirs = other.connect_with(target.server.local_addr(), &setting.peer)?;
    let pool = worker.engine().create_buffers(2, LEN)?;
    let foreign = put(&mut other, &(theirs, key.clone()), &pool)?;
    let puts = [put(&mut worker, &(id, key), &pool)?, foreign];

    worker.wait_for_quorum(&puts[..0], 0)?;
    refused(worker.wait_for_quorum(&puts[..0], 1), InvalidInput);
    uncertain(worker.wait_for_quorum(&puts[..1], usize::MAX), InvalidInput);
    worker.wait_for_quorum(&puts[..1], 1)?;
    let error = uncertain(worker.wait_for_quorum(&puts, 1), InvalidInput);
    assert!(error.to_string().contains("request 1"), "{error}");
    assert_eq!(statuses(&worker, &puts), [Some(Ok(())), Some(Err(InvalidInput))]);

    let [own, foreign] = puts;
    assert_same(&worker.wait(own)?, &pattern(1, LEN), "its own buffer");
    assert_same(&other.wait(foreign)?, &pattern(1, LEN), "the other worker's buffer");
    Ok(())
}

/// The straggler of each round is dropped, as a replicated log would do.
pub fn need_no_allocation(setting: &Setting) -> Outcome {
    let mut worker = setting.open()?.worker()?;
    let replicas = [
        replica(setting, &mut worker)?,
        replica(setting, &mut worker)?,
        replica(setting, &mut worker)?,
    ];
    let mut round = |entry: usize| -> Outcome {
        let [a, b, c] = replicas
            .each_ref()
            .map(|(_, (id, key))| worker.peer(*id)?.put(key, 0, entry as u64).start());
        worker.wait_for_quorum(&[a?, b?, c?], 2)?;
        assert!(replicas.iter().filter(|(it, _)| it.word(0) == entry as u64).count() >= 2);
        Ok(worker.flush()?)
    };
    let count = rounds(50);
    (1..count).try_for_each(&mut round)?;
    assert_eq!(allocations_in(|| (count..2 * count).try_for_each(round))?, 0);
    Ok(())
}

pub fn survive_a_cancelled_future(setting: &Setting) -> Outcome {
    let (mut stalled, Origin { mut worker, id, key, .. }) = Stalled::new(setting, LEN)?;
    let (_target, prompt) = replica(setting, &mut worker)?;
    let pool = worker.engine().create_buffers(2, LEN)?;
    let puts = [put(&mut worker, &(id, key), &pool)?, put(&mut worker, &prompt, &pool)?];
    // Only a future that is `Send` can be spawned.
    let task = async move {
        let mut worker = AsyncWorker::new(worker)?;
        worker.wait_for_quorum(&puts, 1).await?;
        timeout(BRIEF, worker.wait_for_quorum(&puts, 2)).await.unwrap_err();
        uncertain(worker.wait_for_quorum(&puts, 3).await, InvalidInput);
        assert_eq!(statuses(worker.get_ref(), &puts), [None, Some(Ok(()))]);

        stalled.resume()?;
        worker.wait_for_quorum(&puts, 2).await?;
        for request in puts {
            assert_same(&worker.wait(request).await?, &pattern(1, LEN), "a buffer");
        }
        Ok(())
    };
    block_on(async { tokio::spawn(task).await? })
}
