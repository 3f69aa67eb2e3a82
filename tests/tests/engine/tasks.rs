//! Many Tokio tasks on one `SharedWorker`.

use std::future::Future;
use std::net::TcpListener;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use bellpull::ErrorKind::{Closed, InvalidInput, NotFound};
use bellpull::tokio::{AsyncListener, AsyncWorker, SharedWorker};
use bellpull::{Event, MessageOptions, PeerId, WorkerOptions};
use bellpull_tests::{Outcome, PATIENCE, Task, assert_same, pattern};
use tokio::runtime::Builder;
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;

use crate::event_loops::block_on;
use crate::rig::{Setting, Stalled, refused, rounds};

const SHORT: usize = 256;

/// A worker that takes messages, has little room for them, and sleeps as soon as it has to wait.
pub fn with_messages() -> WorkerOptions {
    let (mut options, mut messages) = (WorkerOptions::default(), MessageOptions::default());
    (messages.short, messages.buffers) = (SHORT as u32, 16);
    (options.max_peers, options.backlog, options.spin) = (8, 2, Duration::ZERO);
    options.messages = Some(messages);
    options
}

/// Runs a case on one thread, where any task that blocked would hang the rest, and then on several.
fn on_each_runtime(case: impl AsyncFn() -> Outcome) -> Outcome {
    block_on(case())?;
    let runtime = Builder::new_multi_thread().worker_threads(3).enable_all().build()?;
    runtime.block_on(async { timeout(PATIENCE, case()).await? })
}

/// Connects a new handle to another, and gives both with their names for each other.
async fn pair(setting: &Setting) -> Outcome<[(SharedWorker, PeerId); 2]> {
    let engine = setting.open_target()?;
    let mut listener = AsyncListener::new(engine.listen("127.0.0.1:0")?)?;
    let server = SharedWorker::new(engine.worker_with(&with_messages())?)?;
    let client = SharedWorker::new(setting.open()?.worker_with(&with_messages())?)?;
    let (connector, address, options) =
        (client.clone(), listener.local_addr(), setting.peer.clone());
    let connect = tokio::spawn(async move { connector.connect(address, &options).await });
    let accepted = server.accept(listener.next().await?, &setting.peer)?;
    Ok([(client, connect.await??), (server, accepted)])
}

pub fn share_one_worker(setting: &Setting) -> Outcome {
    const TASKS: u64 = 16;
    let each = rounds(10) as u64;
    on_each_runtime(async || {
        let target = setting.target(8)?;
        let worker = SharedWorker::new(setting.open()?.worker()?)?;
        let shallow = setting.with(|setting| setting.peer.depth = 4).peer;
        let id = worker.connect(target.server.local_addr(), &shallow).await?;
        let mut tasks = JoinSet::new();
        for task in 0..TASKS {
            let (worker, packed) = (worker.clone(), target.grant.pack());
            tasks.spawn(async move {
                let key = match task % 2 {
                    0 => worker.look_up(id, "memory").await?,
                    _ => worker.unpack(id, &packed).await?,
                };
                let mut tickets = Vec::new();
                for _ in 0..each {
                    let take = || worker.with(|it| it.peer(id)?.fetch_add(&key, 0, 1).queue());
                    let requests = [take()?, take()?];
                    worker.wait_for_quorum(&requests, 1).await?;
                    for request in requests {
                        tickets.push(worker.wait(request).await?);
                    }
                }
                Outcome::Ok(tickets)
            });
        }
        let mut tickets = tasks.join_all().await.into_iter().collect::<Outcome<Vec<_>>>()?.concat();
        tickets.sort();
        assert_eq!(tickets, Vec::from_iter(0..2 * TASKS * each));

        refused(worker.receive(|_| ()).await, InvalidInput);
        worker.close(id).await?;
        refused(worker.close(id).await, NotFound);
        // Neither the ends of the tasks' requests, nor what has been closed or removed, give events.
        worker.with(|worker| worker.interrupter(6))?.interrupt();
        worker.with(|_| ());
        worker.with(|worker| worker.unwatch(6))?;
        worker.with(|worker| worker.interrupter(7))?.interrupt();
        assert_eq!(worker.next_event().await?, Event::Interrupted(7));
        Ok(())
    })
}

/// More tasks send than there are credits or places in the backlog, to an `AsyncWorker` that echoes.
pub fn exchange_messages_under_pressure(setting: &Setting) -> Outcome {
    const TASKS: u8 = 8;
    let each = rounds(20) as u8;
    let message = |task: u8, number: u8| {
        let len = if number % 8 == 1 { 10 * SHORT } else { 30 };
        [&[task, number][..], &pattern(number.into(), len)].concat()
    };
    on_each_runtime(async || {
        let engine = setting.open_target()?;
        let mut listener = AsyncListener::new(engine.listen("127.0.0.1:0")?)?;
        let address = listener.local_addr();
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let mut server = AsyncWorker::new(engine.worker_with(&with_messages())?)?;
            let client = server.get_mut().accept(listener.next().await?)?;
            for _ in 0..usize::from(TASKS) * usize::from(each) {
                let message = server.receive().await?.to_vec();
                server.send(client, &message).await?;
            }
            server.flush().await?;
            assert_eq!(server.next_event().await?, Event::Disconnected(client));
            Outcome::Ok(())
        });
        let worker = SharedWorker::new(setting.open()?.worker_with(&with_messages())?)?;
        let id = worker.connect(address, &setting.peer).await?;
        for task in 0..TASKS {
            let worker = worker.clone();
            tasks.spawn(async move {
                for number in 0..each {
                    worker.send(id, &message(task, number)).await?;
                }
                Ok(())
            });
        }
        let mut due = [0; TASKS as usize];
        while due != [each; TASKS as usize] {
            let (sender, echo) = worker.receive(|it| (it.sender(), it.to_vec())).await?;
            let number = &mut due[usize::from(echo[0])];
            assert_same(&echo, &message(echo[0], *number), "a task's next message");
            assert_eq!(sender, id);
            *number += 1;
        }
        for _ in 0..TASKS {
            tasks.join_next().await.expect("a sender")??;
        }
        worker.close(id).await?;
        tasks.join_all().await.into_iter().collect()
    })
}

/// A future that is polled by hand, and counts its wake-ups.
struct Probe<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    wakes: Arc<Wakes>,
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl<'a, T> Probe<'a, T> {
    /// Starts a future that must then wait.
    async fn start(future: impl Future<Output = T> + 'a) -> Self {
        // With its budget spent, the task would wake the probe for that.
        yield_now().await;
        let mut probe = Self { future: Box::pin(future), wakes: Arc::default() };
        assert!(probe.poll().is_pending());
        probe
    }

    fn poll(&mut self) -> Poll<T> {
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.wakes.clone())))
    }

    fn wakes(&self) -> usize {
        self.wakes.0.load(Ordering::SeqCst)
    }

    async fn woken(&self) {
        while self.wakes() == 0 {
            yield_now().await;
        }
    }
}

/// The future is dropped before the handshake, in the middle of it, and after its end.
pub fn that_cancel_a_connect_free_its_peer(setting: &Setting) -> Outcome {
    block_on(async {
        let (engine, mut options) = (setting.open()?, WorkerOptions::default());
        let mut listener = AsyncListener::new(engine.listen("127.0.0.1:0")?)?;
        let server = SharedWorker::new(engine.worker()?)?;
        // A peer that kept its place would shut the next one out.
        options.max_peers = 1;
        let worker = SharedWorker::new(engine.worker_with(&options)?)?;
        let address = listener.local_addr();

        let mute = TcpListener::bind("127.0.0.1:0")?;
        drop(Probe::start(worker.connect(mute.local_addr()?, &setting.peer)).await);
        for has_ended in [false, true] {
            let connect = Probe::start(worker.connect(address, &setting.peer)).await;
            let client = server.accept(listener.next().await?, &setting.peer)?;
            if has_ended {
                connect.woken().await;
            }
            drop(connect);
            // Nothing but the drop has the worker look at it again.
            assert_eq!(server.next_event().await?, Event::Disconnected(client));
            assert_eq!(worker.with(|it| it.peers().count()), 0);
        }

        let target = setting.target(8)?;
        let id = worker.connect(target.server.local_addr(), &setting.peer).await?;
        assert_eq!(worker.look_up(id, "memory").await?.len(), 8);
        worker.with(|it| it.interrupter(7))?.interrupt();
        assert_eq!(worker.next_event().await?, Event::Interrupted(7), "they have left no event");
        Ok(())
    })
}

pub fn are_woken_only_when_their_waits_are_over(setting: &Setting) -> Outcome {
    let ((mut stalled, origin), target) = (Stalled::new(setting, 8)?, setting.target(8)?);
    block_on(async {
        let worker = SharedWorker::new(origin.worker)?;
        let get = worker.with(|it| it.peer(origin.id)?.get_value::<u64>(&origin.key, 0).queue())?;
        let mut ended =
            [Probe::start(worker.ended(&get)).await, Probe::start(worker.ended(&get)).await];
        let event = Probe::start(worker.next_event()).await;

        let id = worker.connect(target.server.local_addr(), &setting.peer).await?;
        let key = worker.look_up(id, "memory").await?;
        for ticket in 0..20 {
            let request = worker.with(|it| it.peer(id)?.fetch_add(&key, 0, 1).queue())?;
            assert_eq!(worker.wait(request).await?, ticket);
        }
        assert_eq!([ended[0].wakes(), ended[1].wakes(), event.wakes()], [0; 3]);

        stalled.resume()?;
        for probe in &mut ended {
            probe.woken().await;
            assert!(matches!(probe.poll(), Poll::Ready(Ok(()))));
        }
        assert_eq!(event.wakes(), 0);
        Ok(())
    })
}

pub fn that_are_cancelled_pass_their_turns_on(setting: &Setting) -> Outcome {
    block_on(async {
        let [(client, id), (server, accepted)] = pair(setting).await?;
        let receive = || Probe::start(server.receive(|message| message.to_vec()));
        let (first, mut second, third) = (receive().await, receive().await, receive().await);
        client.send(id, b"once").await?;
        first.woken().await;
        assert_eq!(second.wakes(), 0);
        drop(first);
        second.woken().await;
        assert!(matches!(second.poll(), Poll::Ready(Ok(message)) if message == b"once"));
        assert_eq!(third.wakes(), 0);

        let first = Probe::start(server.next_event()).await;
        let mut second = Probe::start(server.next_event()).await;
        client.close(id).await?;
        first.woken().await;
        drop(first);
        second.woken().await;
        assert!(
            matches!(second.poll(), Poll::Ready(Ok(it)) if it == Event::Disconnected(accepted))
        );
        Ok(())
    })
}

pub fn end_with_their_runtime_and_the_worker_with_them(setting: &Setting) -> Outcome {
    refused(SharedWorker::new(setting.open()?.worker()?), InvalidInput);
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let [(client, _), (server, accepted)] = runtime.block_on(pair(setting))?;
    drop(client);
    block_on(async {
        assert_eq!(server.next_event().await?, Event::Disconnected(accepted));
        let mut event = Probe::start(server.next_event()).await;
        runtime.shutdown_background();
        event.woken().await;
        refused(std::future::poll_fn(|_| event.poll()).await, Closed);
        refused(server.receive(|_| ()).await, Closed);
        Ok(())
    })
}

pub fn leave_an_idle_thread_asleep(setting: &Setting) -> Outcome {
    let (tell, told) = mpsc::channel();
    thread::scope(|scope| {
        let runtime = scope.spawn(move || {
            block_on(async {
                let [(client, id), (server, _)] = pair(setting).await?;
                client.send(id, b"hello").await?;
                server.receive(|_| ()).await?;
                tell.send((Task::current()?, server.with(|it| it.interrupter(0))?))?;
                assert_eq!(server.next_event().await?, Event::Interrupted(0));
                Ok(())
            })
        });
        let (thread, interrupter) = told.recv_timeout(PATIENCE)?;
        // The last timers of the exchange may still wake it.
        let stays_asleep = (0..50).any(|_| {
            let before = thread.wait_until_asleep().unwrap();
            thread::sleep(Duration::from_millis(150));
            thread.wait_until_asleep().unwrap() == before
        });
        interrupter.interrupt();
        assert!(stays_asleep, "it keeps waking");
        runtime.join().expect("the runtime's thread")
    })
}
