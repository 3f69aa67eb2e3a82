//! The way to a peer, step by step. It only reads.

use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use anyhow::{Result, anyhow};
use bellpull::{Engine, Path};

use super::{Finding, Level};
use crate::address::Address;
use crate::client::Client;
use crate::flags::DeviceFlags;
use crate::output;

/// Many packets of the largest size.
const LARGE: usize = 256 << 10;

/// The steps that pass, and then the first that fails.
pub fn examine(flags: &DeviceFlags, address: &Address) -> Vec<Finding> {
    let mut passed = Vec::new();
    let failure = walk(flags, address, &mut passed).err();
    passed.into_iter().chain(failure).collect()
}

fn walk(flags: &DeviceFlags, address: &Address, passed: &mut Vec<Finding>) -> Result<(), Finding> {
    let mut pass = |step, text: String| passed.push(Finding::ok(step, text));

    let resolved = address.resolve().map_err(failed("name", "check its spelling, and DNS"))?;
    let shown: Vec<_> = resolved.iter().map(SocketAddr::to_string).collect();
    pass("name", shown.join(", "));

    let remedy = "mend the findings above, or name another --device";
    let engine = flags.open(Some(Path::Rdma)).map_err(failed("device", remedy))?;

    let remedy = "start `bellpull serve --listen 0.0.0.0` there, and let its TCP port through";
    let reached = knock(&engine, &resolved).map_err(failed("tcp", remedy))?;
    pass("tcp", format!("{reached} answers"));

    let remedy = "run `bellpull info` at both ends; they need a GID of the same family, on a \
                  network between them";
    let mut client =
        flags.secret().and_then(|secret| Client::connect(&engine, address, secret)).map_err(
            |error| match error.downcast_ref::<bellpull::Error>().map(|error| error.kind()) {
                Some(bellpull::ErrorKind::Unreachable) => failed("handshake", remedy)(error),
                _ => Finding::new(Level::Failure, "handshake", format_args!("{error:#}")),
            },
        )?;
    for connection in client.peer().iter().flat_map(|peer| peer.connections()) {
        pass("handshake", format!("{connection} ({})", connection.reason()));
    }

    let remedy = "TCP passes and RDMA does not: let UDP through (port 4791 for a NIC or rxe, any \
                  for soft), ping between the two GIDs, and try --gid and --traffic-class";
    pass("small-read", read(&mut client, 8).map_err(failed("small-read", remedy))?);

    let remedy = "small packets pass and large ones do not: raise the MTU of every hop, or lower \
                  --mtu";
    pass("large-read", read(&mut client, LARGE).map_err(failed("large-read", remedy))?);

    if let Some(resent @ 1..) = client.peer().ok().and_then(|p| p.statistics().retransmissions) {
        let text = format!("{resent} packets had to be sent again");
        let remedy = "look for drops on the way, or a busy host at either end";
        passed.push(Finding::new(Level::Warning, "loss", text).remedy(remedy));
    }
    client.close().map_err(failed("close", "see the server's log"))
}

fn failed(step: &'static str, remedy: &str) -> impl FnOnce(anyhow::Error) -> Finding {
    move |error| Finding::new(Level::Failure, step, format_args!("{error:#}")).remedy(remedy)
}

/// The first of the addresses that takes a connection.
fn knock(engine: &Engine, addresses: &[SocketAddr]) -> Result<SocketAddr> {
    let mut failure = anyhow!("the name has no address");
    for &address in addresses {
        match TcpStream::connect_timeout(&address, engine.timeout()) {
            Ok(_) => return Ok(address),
            Err(cause) => failure = anyhow!("cannot connect to {address}: {cause}"),
        }
    }
    Err(failure)
}

fn read(client: &mut Client, most: usize) -> Result<String> {
    let key = client.bytes.clone();
    let (mut bytes, start) = (vec![0u8; most.min(key.len())], Instant::now());
    client.peer()?.get(&key, 0, &mut bytes[..]).wait()?;
    Ok(format!("{} in {}", output::size(bytes.len()), output::time(start.elapsed())))
}
