//! Waiting in a [Tokio](https://tokio.rs) task. It needs the `tokio` feature, and a runtime with
//! I/O enabled.
//!
//! | Type | Suits | Who drives the worker |
//! |---|---|---|
//! | [`AsyncWorker`] | one task | that task, while it waits |
//! | [`SharedWorker`] | any number of tasks, on any threads | a task of its own |
//!
//! Start operations as usual, and await their ends. Every future here is safe to cancel: memory
//! that the device may touch belongs to the worker, and no message or event is taken until it is
//! returned. So `tokio::time::timeout` gives any of them a deadline.
//!
//! On an `AsyncWorker`, starting an operation blocks the thread when its queue is full, or when it
//! takes several round trips (see [`Op`](crate::Op)). [`queue`](crate::Op::queue) never does.
//!
//! ```
//! # use bellpull::{Access, Engine, EngineOptions};
//! use bellpull::tokio::AsyncWorker;
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
//! # let engine = Engine::open(&EngineOptions::default())?;
//! # let grant = engine.allocate(8)?.grant(.., Access::ATOMIC)?;
//! # let mut worker = engine.worker()?;
//! # let id = worker.loopback()?;
//! # let key = worker.peer(id)?.unpack(&grant.pack())?;
//! let mut worker = AsyncWorker::new(worker)?;
//! let request = worker.peer(id)?.fetch_add(&key, 0, 1).start()?;
//! assert_eq!(worker.wait(request).await?, 0);
//! # Ok::<(), bellpull::Error>(()) }).unwrap();
//! ```

mod driver;
mod listener;
mod readiness;
mod shared;
mod worker;

pub use listener::AsyncListener;
pub use shared::SharedWorker;
pub use worker::AsyncWorker;
