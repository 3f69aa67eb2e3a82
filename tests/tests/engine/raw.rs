//! Connection records read and written by hand, to put something other than a worker at one end.

use bellpull::verbs::Endpoint;
use bellpull_base::record::{Format, Reader, Writer};
use bellpull_tests::Outcome;

const FORMAT: Format = Format { kind: 3, version: 1, name: "connection record" };

/// Gives the same record with other endpoints, and those that it had.
pub fn exchange_endpoints(record: &[u8], ours: &[Endpoint]) -> Outcome<(Vec<u8>, Vec<Endpoint>)> {
    let mut from = Reader::new(FORMAT, record)?;
    let mut out = Writer::new(FORMAT, from.incarnation);
    let (token, [lanes]): ([u8; 4], _) = (from.take()?, from.take()?);
    assert_eq!(usize::from(lanes), ours.len());
    out.put(token).put([lanes]);
    let mut theirs = Vec::new();
    for endpoint in ours {
        let device_flags_and_mailbox: [u8; 14] = from.take()?;
        out.put(device_flags_and_mailbox).put_bytes(&endpoint.to_bytes());
        theirs.push(Endpoint::from_bytes(from.take_bytes()?)?);
    }
    while let Ok(byte) = from.take::<1>() {
        out.put(byte);
    }
    Ok((out.finish(), theirs))
}
