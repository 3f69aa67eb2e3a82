//! Sessions against scripted frames, and against each other. None of these needs a device.

mod handshake;
mod open;
mod pipe;

use std::time::Duration;

use super::{Event, Nonce, Session};
use crate::wire::Frame;
use crate::{Error, ErrorKind, Secret};

const TIMEOUT: Duration = Duration::from_secs(8);
const CLIENT_NONCE: Nonce = [1; 16];
const SERVER_NONCE: Nonce = [2; 16];

fn client(secret: Option<&str>) -> Session {
    Session::client(secret.map(|secret| Secret::new(secret).unwrap()), CLIENT_NONCE)
}

fn server(secret: Option<&str>) -> Session {
    Session::server(secret.map(|secret| Secret::new(secret).unwrap()), SERVER_NONCE)
}

/// A client and a server that have finished the handshake.
fn open_pair() -> (Session, Session) {
    let (mut client, mut server) = (client(None), server(None));
    relay(&mut client, &mut server);
    relay(&mut server, &mut client);
    client.offer(Vec::new()).unwrap();
    relay(&mut client, &mut server);
    server.offer(Vec::new()).unwrap();
    relay(&mut server, &mut client);
    client.confirm().unwrap();
    assert_eq!(relay(&mut client, &mut server), [Event::Opened]);
    (client, server)
}

fn take_output(session: &mut Session) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let output @ [_, ..] = session.output() {
        bytes.extend(output);
        session.consume_output(output.len());
    }
    bytes
}

/// The frames that a session has sent since the last look.
fn sent(session: &mut Session) -> Vec<Frame> {
    let bytes = take_output(session);
    let (mut rest, mut frames) = (&bytes[..], Vec::new());
    while !rest.is_empty() {
        let (frame, len) = Frame::decode(rest).unwrap().expect("a whole frame");
        frames.push(frame);
        rest = &rest[len..];
    }
    frames
}

fn feed_bytes(session: &mut Session, bytes: &[u8]) -> Vec<Event> {
    session.handle_input(bytes);
    std::iter::from_fn(|| session.poll_event()).collect()
}

fn feed(session: &mut Session, frame: &Frame) -> Vec<Event> {
    feed_bytes(session, &frame.encode())
}

fn relay(from: &mut Session, to: &mut Session) -> Vec<Event> {
    feed_bytes(to, &take_output(from))
}

fn ending(session: &Session) -> Option<ErrorKind> {
    session.closed().map(Error::kind)
}

/// Whether all that the session has sent since the last look is one refusal.
fn has_refused(session: &mut Session) -> bool {
    matches!(sent(session)[..], [Frame::Refusal { .. }])
}

/// Ticks until the session closes, and counts the ticks. `None` if it outlasts many timeouts.
fn ticks_to_close(session: &mut Session) -> Option<u32> {
    (1..=100).find(|_| {
        session.handle_tick(TIMEOUT);
        session.closed().is_some()
    })
}

/// The bytes that a session holds for its peer.
fn heap_size(session: &Session) -> usize {
    let Session { input, output, messages, questions, .. } = session;
    input.heap_size() + output.heap_size() + messages.heap_size() + questions.heap_size()
}
