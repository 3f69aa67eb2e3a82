//! Puts, gets and 64-bit atomics, and the requests that stand for them.

use std::ffi::c_void;
use std::sync::Arc;

use bellpull::{Op, OpKind, Peer, RemoteKey, Request, Worker};

use crate::arguments::{elements, elements_mut, out};
use crate::handles::{Exclusive, Handle, handle};
use crate::memory::{bellpull_memory, range};
use crate::peer::{bellpull_key, bellpull_peer};
use crate::status::{Result, bellpull_status, boundary};

/// An operation in flight.
///
/// A call that is given a place for one returns when its operation is on its way. Given NULL, it
/// returns when the operation is complete: visible in the target's memory, and its result here.
/// Operations in flight together are in no order, except that atomics apply as they were issued.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct bellpull_request {
    id: u64,
}
handle!(bellpull_request => Started, "request");

pub(crate) struct Started {
    worker: Arc<Exclusive<Worker>>,
    request: Exclusive<Pending>,
}

pub(crate) enum Pending {
    Transfer(Request<()>),
    Atomic(Request<u64>),
}

/// Runs a transfer as the caller asked: to its end, or only until it is on its way.
pub(crate) fn transfer(
    op: Op<'_, impl OpKind<Output = ()>>,
    start: bool,
) -> bellpull::Result<Option<Pending>> {
    if start { op.start().map(Pending::Transfer).map(Some) } else { op.wait().map(|()| None) }
}

/// As [`transfer`], for an atomic.
fn atomic(
    op: Op<'_, impl OpKind<Output = u64>>,
    previous: Option<&mut u64>,
    start: bool,
) -> bellpull::Result<Option<Pending>> {
    if start {
        return op.start().map(Pending::Atomic).map(Some);
    }
    *previous.unwrap_or(&mut 0) = op.wait()?;
    Ok(None)
}

pub(crate) fn issue(
    peer: bellpull_peer,
    key: bellpull_key,
    request: Option<&mut bellpull_request>,
    run: impl FnOnce(&mut Peer<'_>, &RemoteKey, bool) -> bellpull::Result<Option<Pending>>,
) -> Result {
    let (peer, key) = (peer.get()?, key.get()?);
    let pending = peer.with(|peer| run(peer, &key, request.is_some()))?;
    hand_out(&peer.worker, pending, request);
    Ok(())
}

fn hand_out(
    worker: &Arc<Exclusive<Worker>>,
    pending: Option<Pending>,
    place: Option<&mut bellpull_request>,
) {
    if let Some((place, pending)) = place.zip(pending) {
        let request = Exclusive::new(pending, bellpull_request::NAME);
        *place = Handle::new(Started { worker: worker.clone(), request });
    }
}

/// Waits until every operation so far to a peer is complete: visible in its memory. `request` may
/// be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_peer_flush(
    peer: bellpull_peer,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        let peer = peer.get()?;
        let pending = peer.with(|peer| match request {
            Some(_) => Ok(Some(Pending::Transfer(peer.start_flush()))),
            None => peer.flush().map(|()| None),
        })?;
        hand_out(&peer.worker, pending, request);
        Ok(())
    })
}

/// Writes `len` bytes at `offset` in a key's range. `data` may be reused as soon as this returns.
/// `request` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_put(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    data: *const c_void,
    len: usize,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let data: &[u8] = unsafe { elements(data, len) }?;
        issue(peer, key, request, |peer, key, start| transfer(peer.put(key, offset, data), start))
    })
}

/// Reads `len` bytes at `offset` in a key's range, and waits for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_get(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    to: *mut c_void,
    len: usize,
) -> bellpull_status {
    boundary(|| {
        // SAFETY: the header's rule for pointers.
        let (to, key) = (unsafe { elements_mut::<u8>(to, len) }?, key.get()?);
        peer.get()?.with(|peer| peer.get(&key, offset, to).wait())
    })
}

/// As bellpull_put(), with no copy: the device reads `len` bytes at `local_offset` in `local`
/// until the operation is complete. `request` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_put_from(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    local: bellpull_memory,
    local_offset: usize,
    len: usize,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        let local = local.get()?;
        let span = local.span(range(local_offset, len)?)?;
        issue(peer, key, request, |peer, key, start| transfer(peer.put(key, offset, span), start))
    })
}

/// As bellpull_get(), with no copy: the device writes `len` bytes at `local_offset` in `local`.
/// `request` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_get_into(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    local: bellpull_memory,
    local_offset: usize,
    len: usize,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        let local = local.get()?;
        let span = local.span(range(local_offset, len)?)?;
        issue(peer, key, request, |peer, key, start| transfer(peer.get(key, offset, span), start))
    })
}

/// Adds to the aligned 64-bit word at `offset`, wrapping. What it held goes to `previous` or, if
/// there is a `request`, to bellpull_request_wait(). Either may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_fetch_add(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    value: u64,
    previous: Option<&mut u64>,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        issue(peer, key, request, |peer, key, start| {
            atomic(peer.fetch_add(key, offset, value), previous, start)
        })
    })
}

/// Stores `desired` in the aligned 64-bit word at `offset` if it holds `expected`. Either way, what
/// it held comes back as from bellpull_fetch_add().
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_compare_swap(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    expected: u64,
    desired: u64,
    previous: Option<&mut u64>,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        issue(peer, key, request, |peer, key, start| {
            atomic(peer.compare_swap(key, offset, expected, desired), previous, start)
        })
    })
}

/// Makes progress, and tells whether bellpull_request_wait() would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_request_test(
    request: bellpull_request,
    done: Option<&mut bool>,
) -> bellpull_status {
    boundary(|| {
        let (done, started) = (out(done)?, request.get()?);
        let test = |worker: &mut Worker| {
            Ok(started.request.with(|pending| match pending {
                Pending::Transfer(request) => Ok(worker.test(request)),
                Pending::Atomic(request) => Ok(worker.test(request)),
            }))
        };
        *done = started.worker.with(test)??;
        Ok(())
    })
}

/// Waits for a request, returns its operation's status, and closes it whatever that is. Unless it
/// is NULL, `previous` gets what an atomic fetched, or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_request_wait(
    request: bellpull_request,
    previous: Option<&mut u64>,
) -> bellpull_status {
    boundary(|| {
        let started = request.close()?;
        let pending = started.request.take()?;
        *previous.unwrap_or(&mut 0) = started.worker.with(|worker| match pending {
            Pending::Transfer(request) => worker.wait(request).map(|()| 0),
            Pending::Atomic(request) => worker.wait(request),
        })?;
        Ok(())
    })
}

/// Closes a request without waiting. Its operation goes on, and a flush waits for it.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_request_close(request: bellpull_request) -> bellpull_status {
    boundary(|| request.close().map(drop))
}
