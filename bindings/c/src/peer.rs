//! Workers, their connections, and peers' keys.

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::time::Duration;

use bellpull::{Peer, PeerId, PeerOptions, RemoteKey, Worker};

use crate::arguments::{self, elements, out, text};
use crate::engine::{Listening, bellpull_engine, bellpull_listener, secret};
use crate::handles::{Exclusive, Handle, handle};
use crate::status::{BELLPULL_TIMED_OUT, Failure, Result, bellpull_status, boundary};

/// Queues, and connections to any number of peers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bellpull_worker {
    id: u64,
}
handle!(bellpull_worker => Exclusive<Worker>, "worker");

/// One of a worker's connections.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bellpull_peer {
    id: u64,
}
handle!(bellpull_peer => Connection, "peer");

/// The right to use a range of a peer's memory, which is addressed by offset from 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bellpull_key {
    id: u64,
}
handle!(bellpull_key => RemoteKey, "key");

/// How to connect.
#[repr(C)]
pub struct bellpull_connect_options {
    /// The sizeof this struct.
    size: usize,
    /// The secret that the listener requires.
    secret: *const c_void,
    /// Its length, or 0 for none.
    secret_len: u32,
    /// How many queue pairs large transfers are striped over: 1 by default, and at most 16.
    queue_pairs: u32,
}

pub(crate) struct Connection {
    pub(crate) worker: Arc<Exclusive<Worker>>,
    id: PeerId,
}

impl Connection {
    pub(crate) fn with<R>(
        &self,
        call: impl FnOnce(&mut Peer<'_>) -> bellpull::Result<R>,
    ) -> Result<R> {
        self.worker.with(|worker| call(&mut worker.peer(self.id)?))
    }

    fn make(
        worker: Arc<Exclusive<Worker>>,
        connect: impl FnOnce(&mut Worker) -> bellpull::Result<PeerId>,
    ) -> Result<bellpull_peer> {
        worker.with(connect).map(|id| Handle::new(Self { worker, id }))
    }
}

/// Creates a worker.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_worker_create(
    engine: bellpull_engine,
    worker: Option<&mut bellpull_worker>,
) -> bellpull_status {
    boundary(|| {
        let worker = out(worker)?;
        *worker = Handle::new(Exclusive::new(engine.get()?.worker()?, bellpull_worker::NAME));
        Ok(())
    })
}

/// Does what can be done without waiting. Every call that waits does so too.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_worker_progress(worker: bellpull_worker) -> bellpull_status {
    boundary(|| worker.get()?.with(|worker| Ok(worker.progress())).map(drop))
}

/// Waits until every operation so far, to every peer, is complete.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_worker_flush(worker: bellpull_worker) -> bellpull_status {
    boundary(|| worker.get()?.with(Worker::flush))
}

/// Closes a worker, and cuts its peers off with whatever is in flight. To end in good order, close
/// them first. Afterwards, closing is all that its peers and requests are good for.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_worker_close(worker: bellpull_worker) -> bellpull_status {
    boundary(|| worker.close()?.take().map(drop))
}

/// Connects to a listener, at an address such as "server:7471".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_connect(
    worker: bellpull_worker,
    address: *const c_char,
    options: *const bellpull_connect_options,
    peer: Option<&mut bellpull_peer>,
) -> bellpull_status {
    boundary(|| {
        let (peer, mut settings) = (out(peer)?, PeerOptions::default());
        // SAFETY: the header's rules for options, strings and lengths.
        let address = unsafe {
            let given = arguments::options(options)?;
            settings.secret = secret(given.secret, given.secret_len)?;
            settings.queue_pairs = given.queue_pairs.max(1);
            text(address)?
        };
        *peer = Connection::make(worker.get()?, |worker| worker.connect_with(address, &settings))?;
        Ok(())
    })
}

/// Accepts a listener's next client. If none comes in `timeout_ms`, that is BELLPULL_TIMED_OUT.
/// Other threads can use the worker while this waits.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_accept(
    worker: bellpull_worker,
    listener: bellpull_listener,
    timeout_ms: u32,
    peer: Option<&mut bellpull_peer>,
) -> bellpull_status {
    boundary(|| {
        let (peer, worker) = (out(peer)?, worker.get()?);
        let incoming = match &*listener.get()? {
            Listening::Manual(listener) => listener.next(Duration::from_millis(timeout_ms.into())),
            Listening::Serving(_) => {
                return Err(Failure::invalid("this listener serves its clients by itself"));
            }
        };
        let incoming = incoming.ok_or_else(|| {
            Failure::new(BELLPULL_TIMED_OUT, format!("no client came in {timeout_ms} ms"))
        })?;
        *peer = Connection::make(worker, |worker| worker.accept(incoming))?;
        Ok(())
    })
}

/// Connects a worker to its own engine. The owner of some memory does its atomics through this
/// peer, so that they are atomic against other peers' on any device. A worker has only one, and
/// closing any handle to it ends it.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_loopback(
    worker: bellpull_worker,
    peer: Option<&mut bellpull_peer>,
) -> bellpull_status {
    boundary(|| {
        let peer = out(peer)?;
        *peer = Connection::make(worker.get()?, Worker::loopback)?;
        Ok(())
    })
}

/// Waits until every operation so far to a peer is complete: visible in its memory.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_peer_flush(peer: bellpull_peer) -> bellpull_status {
    boundary(|| peer.get()?.with(|peer| peer.flush()))
}

/// Makes every operation so far to a peer take effect before any later one.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_peer_fence(peer: bellpull_peer) -> bellpull_status {
    boundary(|| peer.get()?.with(|peer| peer.fence()))
}

/// Flushes a peer, and closes it whatever the result.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_peer_close(peer: bellpull_peer) -> bellpull_status {
    boundary(|| {
        let peer = peer.close()?;
        // A worker that is closed has nothing left to flush.
        Ok(peer.worker.with(|worker| Ok(worker.close(peer.id))).unwrap_or(Ok(()))?)
    })
}

/// Opens a key that a peer has packed. It takes a TCP round trip, so keep the key. It works with
/// any of the engine's workers that is connected to its owner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_key_unpack(
    peer: bellpull_peer,
    packed: *const c_void,
    len: usize,
    key: Option<&mut bellpull_key>,
) -> bellpull_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (key, packed) = (out(key)?, unsafe { elements(packed, len) }?);
        *key = Handle::new(peer.get()?.with(|peer| peer.unpack(packed))?);
        Ok(())
    })
}

/// Fetches and opens the key that a peer has published as `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_key_look_up(
    peer: bellpull_peer,
    name: *const c_char,
    key: Option<&mut bellpull_key>,
) -> bellpull_status {
    boundary(|| {
        // SAFETY: the header's rule for strings.
        let (key, name) = (out(key)?, unsafe { text(name) }?);
        *key = Handle::new(peer.get()?.with(|peer| peer.look_up(name))?);
        Ok(())
    })
}

/// Gives the size of a key's range in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_key_len(key: bellpull_key, len: Option<&mut usize>) -> bellpull_status {
    boundary(|| {
        *out(len)? = key.get()?.len();
        Ok(())
    })
}

/// Closes a key. Operations that are in flight with it go on.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_key_close(key: bellpull_key) -> bellpull_status {
    boundary(|| key.close().map(drop))
}
