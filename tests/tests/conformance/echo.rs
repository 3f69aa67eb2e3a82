//! The echo server of `docs/datagrams.md`, against a client that sends what it should not.

use std::collections::hash_map::{Entry, HashMap};

use bellpull::verbs::{
    AddressHandle, Completion, DatagramQueuePair, Mtu, Operation, Refused, Request, Sender, Status,
};
use bellpull_tests::Outcome;

use crate::datagrams::{QKEY, Station};
use crate::rig::Rig;

/// Sends a datagram back. Any other buffer, or one that cannot go back, is posted as a receive.
fn echo(
    qp: &mut DatagramQueuePair<'_>,
    handles: &mut HashMap<Sender, AddressHandle>,
    done: Completion,
) -> bellpull::Result<()> {
    const MAX_HANDLES: usize = 1024;
    if handles.len() == MAX_HANDLES {
        handles.clear();
    }
    let back = done.sender().and_then(|sender| match handles.entry(sender) {
        Entry::Occupied(known) => Some(known.into_mut()),
        Entry::Vacant(new) => Some(new.insert(qp.reply_to(&sender, QKEY).ok()?)),
    });
    let Some(mut buffer) = done.buffer else { return Ok(()) };
    if let Some(back) = back {
        buffer.set_len(done.len as usize)?;
        match qp.post(Request::send(buffer), back) {
            Err(Refused { buffer: Some(unsent), .. }) => buffer = unsent,
            _ => return Ok(()),
        }
    }
    buffer.set_len(buffer.capacity())?;
    Ok(qp.post_receive(0, buffer)?)
}

/// The first datagram's source misses one ARP look-up, and the second is above the server's MTU.
pub fn the_documented_server_outlasts_a_bad_client(rig: &Rig) -> Outcome {
    let (_, rest) = include_str!("echo.rs").split_once("\n/// Sends a datagram back").unwrap();
    let (function, _) = rest.split_once("\n}\n").unwrap();
    assert!(include_str!("../../../docs/datagrams.md").contains(function), "the page differs");

    let mut server = Station::varied(rig, "no-jumbo-frames,arp-timeouts=1")?;
    let mut client = Station::varied(rig, "")?;
    (0..3).try_for_each(|id| server.listen(id))?;
    let mut endpoint = server.qp().endpoint().clone();
    for address in &mut endpoint.addresses {
        assert_eq!(address.mtu.bytes(), 1024);
        address.mtu = Mtu::MAX;
    }
    let to = client.qp().resolve(&endpoint, QKEY)?;
    let long = client.pool.take().unwrap();
    client.listen(1)?;
    client.say(b"unreachable", &to)?;
    client.qp().post(Request::send(long), &to)?;
    assert_eq!(client.end.next().status, Status::Success);
    client.say(b"fine", &to)?;

    let (mut handles, mut seen) = (HashMap::new(), Vec::new());
    while seen.last().is_none_or(|&(operation, _)| operation != Operation::Send) {
        let done = server.end.next();
        assert_eq!(done.status, Status::Success);
        seen.push((done.operation, done.len));
        echo(&mut server.qp(), &mut handles, done)?;
    }
    client.hear(1, b"fine");
    // Only a bnxt holds a UD queue pair to its port's MTU.
    let heard_long = seen.contains(&(Operation::ReceiveDatagram, 4096));
    assert_eq!(heard_long, !rig.near.label.starts_with("bnxt"), "{seen:?}");
    assert_eq!(server.pool.available(), Station::BUFFERS - 3, "each buffer is a receive again");
    Ok(())
}
