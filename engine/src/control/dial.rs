//! Opening a client's TCP connection.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use bellpull_base::clock::{self, Stopwatch};
use bellpull_base::{ErrorExt, error};

use crate::{Error, Result};

/// Connects to the first of a name's addresses that answers. Each gets an equal share of the time
/// that is left.
pub(crate) fn dial(
    address: impl ToSocketAddrs,
    deadline: Instant,
) -> Result<(TcpStream, SocketAddr)> {
    let (timeout, stopwatch) = (clock::until(deadline), Stopwatch::start());
    let addresses: Vec<_> = address
        .to_socket_addrs()
        .map_err(|cause| {
            error!(InvalidInput, "cannot resolve the address: {cause}")
                .remedy("write it as HOST:PORT")
        })?
        .collect();
    let mut failure = error!(Unreachable, "the name has no address");
    for (tried, &address) in addresses.iter().enumerate() {
        let share = stopwatch.left_of(timeout) / (addresses.len() - tried) as u32;
        match TcpStream::connect_timeout(&address, share.max(Duration::from_millis(1))) {
            Ok(stream) => return Ok((stream, address)),
            Err(cause) => {
                failure = Error::os(format_args!("connect to {address}"), cause)
                    .remedy("check that the server is running, and listens on that address");
            }
        }
    }
    Err(failure)
}
