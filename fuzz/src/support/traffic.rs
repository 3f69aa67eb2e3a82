//! Requests of every kind, through the verbs API.

use std::time::Duration;

use bellpull::verbs::{
    Buffer, IncomingPayload, OutgoingPayload, QpOptions, QueuePair, Registration, Remote, Request,
};

use super::Input;
use super::book::{Book, Posted};

/// Shallow queues wrap soon.
pub fn qp_options(input: &mut Input<'_>) -> QpOptions {
    let mut options = QpOptions::default();
    let limits = &mut options.limits;
    (limits.send_depth, limits.receive_depth) = input.pick(&[(4, 4), (1, 1), (7, 2), (16, 0)]);
    (limits.send_segments, limits.receive_segments) = input.pick(&[(3, 2), (1, 1)]);
    options.first_psn = Some(input.pick(&[0, 0xff_fffd]));
    options.path_settings.ack_timeout = Some(Duration::from_millis(1));
    options.path_settings.rnr_retries = Some(input.pick(&[1, 7]));
    options.path_settings.read_depth = Some(input.pick(&[4, 1]));
    options.path_settings.set("mtu", "256").unwrap();
    options
}

/// Posts something that uses `local` or `buffer`, and enters it in the book unless it is refused.
pub fn post(
    input: &mut Input<'_>,
    (mut qp, book): (QueuePair<'_>, &mut Book),
    (local, buffer): (&Registration, Option<Buffer>),
    remote: Remote,
) {
    let (id, signaled, room) = (book.new_id(), !input.one_in(3), qp.send_room());
    let mut posted = Posted { id, receive: false, signaled, len: 0, buffer: None };
    let ranges =
        Vec::from_iter((0..input.pick(&[1, 1, 0, 2, 3])).map(|_| input.range(local.len())));
    let sources = Vec::from_iter(ranges.iter().map(|range| local.source(range.clone()).unwrap()));
    let sinks = Vec::from_iter(ranges.iter().map(|range| local.sink(range.clone()).unwrap()));
    posted.len = ranges.iter().map(|range| range.len()).sum();

    let (shape, mut buffer) = (input.below(4), buffer.filter(|_| input.any()));
    if let Some(buffer) = &mut buffer {
        buffer.set_len(input.range(buffer.capacity()).len()).unwrap();
        (posted.len, posted.buffer, posted.signaled) = (buffer.len(), Some(buffer.as_ptr()), true);
    }
    if shape == 1 {
        (posted.receive, posted.signaled) = (true, true);
    }
    let result = match (shape, buffer) {
        (0 | 3, Some(buffer)) => qp.post(outgoing(input, buffer, remote, posted)),
        (0, None) => qp.post(outgoing(input, &sources[..], remote, posted)),
        (1, Some(buffer)) => qp.post_receive(id, buffer),
        (1, None) => qp.post_receive(id, &sinks[..]),
        (2, Some(buffer)) => qp.post(incoming(input, buffer, remote, posted)),
        (2, None) => qp.post(incoming(input, &sinks[..], remote, posted)),
        _ => {
            posted.len = input.below(70);
            let mut batch = qp.batch();
            let result = batch.post(outgoing(input, &[1; 70][..posted.len], remote, posted));
            if input.one_in(4) {
                std::mem::forget(batch)
            } else {
                batch.ring()
            }
            result
        }
    };
    match result {
        Ok(()) => book.enter(qp.id(), posted),
        Err(refused) => {
            assert_eq!(refused.buffer.map(|buffer| buffer.as_ptr()), posted.buffer);
            assert_eq!(qp.send_room(), room, "a refused post took room");
        }
    }
}

fn outgoing<P: OutgoingPayload>(
    input: &mut Input<'_>,
    data: P,
    to: Remote,
    posted: Posted,
) -> Request<P> {
    let request = match input.below(4) {
        0 => Request::write(data, to),
        1 => Request::send(data),
        2 => Request::write_with_immediate(data, to, 7),
        _ => Request::send_with_immediate(data, 7).solicited().fenced(),
    };
    request.id(posted.id).signaled(posted.signaled)
}

fn incoming<P: IncomingPayload>(
    input: &mut Input<'_>,
    into: P,
    at: Remote,
    posted: Posted,
) -> Request<P> {
    let request = match input.below(4) {
        0 => Request::read(into, at),
        1 => Request::read(into, at).fenced(),
        2 => Request::fetch_add(into, at, 1),
        _ => Request::compare_swap(into, at, 0, 1),
    };
    request.id(posted.id).signaled(posted.signaled)
}
