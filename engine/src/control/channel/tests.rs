//! A channel on a loopback socket, whose reactor does not run.

use std::net::TcpListener;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

use super::*;
use crate::import::Imports;

const PATIENCE_MS: u16 = 30_000;

/// A channel that found its socket full and still has output, and the far end of that socket. The
/// socket has room again.
fn blocked_channel() -> (Arc<Channel>, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let stream = TcpStream::connect(address).unwrap();
    let mut far = listener.accept().unwrap().0;
    let plane = Arc::new(ControlPlane {
        reactor: Arc::new(Reactor::new().unwrap()),
        timeout: Duration::from_secs(1),
        directory: Default::default(),
        imports: Arc::new(Imports::default()),
    });
    let session = Session::server(None, Nonce::default());
    let channel = Channel::new(&plane, stream, address, session, Owner::None).unwrap();
    // The reactor and the channel hold each other.
    plane.reactor.forget(channel.as_fd());

    let mut bytes = vec![0; 1 << 16];
    while !has_output(&channel) {
        while (&channel.stream).write(&bytes).is_ok() {}
        channel.say_goodbye();
    }
    loop {
        let room = PollFd::new(channel.as_fd(), PollFlags::POLLOUT);
        let mut fds = [room, PollFd::new(far.as_fd(), PollFlags::POLLIN)];
        assert_ne!(poll(&mut fds, PATIENCE_MS).unwrap(), 0, "the socket stays full");
        if fds[0].any() == Some(true) {
            return (channel, far);
        }
        assert_ne!(far.read(&mut bytes).unwrap(), 0);
    }
}

fn has_output(channel: &Channel) -> bool {
    !lock(&channel.state).session.output().is_empty()
}

#[test]
fn only_the_reactor_writes_to_a_socket_that_was_full() {
    let (channel, _far) = blocked_channel();
    channel.with_session(Session::take_message);
    assert!(has_output(&channel));
    assert!(channel.clone().ready(&channel.plane.reactor));
    assert!(!has_output(&channel));
    channel.say_goodbye();
    assert!(!has_output(&channel));
}

#[test]
fn a_blocked_channel_still_says_why_it_closes() {
    let (channel, mut far) = blocked_channel();
    channel.refuse(error!(PeerFailed, "last words"));
    far.set_read_timeout(Some(Duration::from_millis(PATIENCE_MS.into()))).unwrap();
    let mut bytes = Vec::new();
    far.read_to_end(&mut bytes).unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains("last words"));
}
