//! Plays against librdmacm's `rping`, at either end, through `verbs::cm`.
//!
//! ```text
//! rping -s -a 192.0.2.1 &
//! cargo run -p bellpull-examples --example rping -- -c -a 192.0.2.1 -C 10
//! ```
//!
//! In each round the client names a source, which the server reads. Then it names a sink, to which
//! the server writes the same bytes. The server answers each of the two with a message.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use bellpull::verbs::cm::{self, Link, Listener};
use bellpull::verbs::{Access, Completion, CompletionQueue, CqOptions, DeviceOptions};
use bellpull::verbs::{Operation, QpId, QpOptions, Region, Registration, Remote, Request, Status};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: rping (-s | -c) [-a ADDRESS] [-p PORT] [-C ROUNDS] [-S BYTES] [-V]";
const PATIENCE: Duration = Duration::from_secs(30);
/// Every message is an address, an rkey and a length, in network order.
const MESSAGE_LEN: usize = 16;

struct Options {
    is_server: bool,
    address: SocketAddr,
    rounds: usize,
    size: usize,
}

fn options() -> Result<Options> {
    let (mut is_server, mut ip) = (None, IpAddr::from(Ipv4Addr::UNSPECIFIED));
    let (mut port, mut rounds, mut size) = (7174, 100, 64);
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        let mut value = || words.next().ok_or(USAGE);
        match word.as_str() {
            "-s" | "-c" => is_server = Some(word == "-s"),
            "-a" => ip = value()?.parse()?,
            "-p" => port = value()?.parse()?,
            "-C" => rounds = value()?.parse()?,
            "-S" => size = value()?.parse()?,
            "-V" => {} // The client always checks the echo.
            _ => return Err(USAGE.into()),
        }
    }
    Ok(Options { is_server: is_server.ok_or(USAGE)?, address: (ip, port).into(), rounds, size })
}

struct End {
    cq: CompletionQueue,
    qp: QpId,
    link: Link,
}

impl End {
    /// Waits until an `operation` has ended. `None` says that the peer has disconnected.
    fn next(&mut self, operation: Operation) -> Result<Option<Completion>> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let Some(done) = self.cq.wait(Duration::from_millis(50))? else {
                // After a disconnection this flushes the receives, so the next wait ends.
                self.link.poll_closed()?;
                continue;
            };
            match done.status {
                Status::Success if done.operation == operation => return Ok(Some(done)),
                Status::Success => {}
                Status::Flushed if self.link.poll_closed()? => return Ok(None),
                status => return Err(format!("{:?} failed: {status}", done.operation).into()),
            }
        }
        Err("the peer has gone silent".into())
    }

    fn tell(&mut self, Remote { address, key }: Remote, len: usize) -> Result<()> {
        let message = u128::from(address) << 64 | u128::from(key) << 32 | len as u128;
        Ok(self.cq.qp(self.qp)?.post(Request::send(&message.to_be_bytes()))?)
    }

    fn hear(&mut self) -> Result<Option<(Remote, usize)>> {
        let Some(done) = self.next(Operation::Receive)? else { return Ok(None) };
        let buffer = done.buffer.ok_or("a receive has no buffer")?;
        let message = u128::from_be_bytes(buffer[..].try_into()?);
        self.cq.qp(self.qp)?.post_receive(0, buffer)?;
        let remote = Remote { address: (message >> 64) as u64, key: (message >> 32) as u32 };
        Ok(Some((remote, message as u32 as usize)))
    }
}

/// Echoes until the client disconnects, and counts the rounds.
fn serve(end: &mut End, memory: &Registration) -> Result<usize> {
    const GONE: &str = "the client left in mid-round";
    let mut rounds = 0;
    while let Some((source, len)) = end.hear()? {
        end.cq.qp(end.qp)?.post(Request::read(memory.sink(..len)?, source))?;
        end.next(Operation::Read)?.ok_or(GONE)?;
        end.tell(Remote { address: 0, key: 0 }, 0)?;

        let (sink, _) = end.hear()?.ok_or(GONE)?;
        end.cq.qp(end.qp)?.post(Request::write(memory.source(..len)?, sink).signaled(false))?;
        // A message cannot overtake the write before it.
        end.tell(Remote { address: 0, key: 0 }, 0)?;
        rounds += 1;
    }
    Ok(rounds)
}

/// The first half of `region` is the source, and the second the sink.
fn ping(end: &mut End, region: &Region, memory: &Registration, rounds: usize) -> Result<usize> {
    let size = region.len() / 2;
    for round in 0..rounds {
        // The C server echoes a string, up to its terminating zero.
        let mut text: Vec<_> = (b'A'..=b'z').cycle().skip(round % 58).take(size - 1).collect();
        text.push(0);
        region.write(0, &text)?;
        for offset in [0, size] {
            end.tell(memory.remote().at(offset as u64), size)?;
            end.hear()?.ok_or("the server has disconnected")?;
        }
        let mut echo = vec![0; size];
        region.read(size, &mut echo)?;
        if echo != text {
            return Err(format!("the echo of round {round} differs").into());
        }
    }
    end.link.disconnect()?;
    if end.link.wait_closed(PATIENCE)? { Ok(rounds) } else { Err("the server hangs on".into()) }
}

fn main() -> Result<()> {
    let Options { is_server, address, rounds, size } = options()?;
    let device = cm::open_for(address, &DeviceOptions::default())?;
    let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
    let qp = cq.create_qp(&domain, &QpOptions::default())?;
    let inbox = domain.create_buffers(2, MESSAGE_LEN)?;
    while let Some(buffer) = inbox.take() {
        cq.qp(qp)?.post_receive(0, buffer)?;
    }
    let region = Region::new(size.saturating_mul(2))?;
    let access = if is_server { Access::NONE } else { Access::READ | Access::WRITE };
    let memory = domain.register(&region, .., access)?;

    let mut link = if is_server {
        let mut listener = Listener::bind(&device, address)?;
        println!("{}: listening at {}", device.name(), listener.local_addr());
        let mut link = listener.wait(Duration::MAX)?.ok_or("no client came")?;
        link.accept(&mut cq, qp, &[])?;
        link
    } else {
        Link::connect(&mut cq, qp, address, &[])?
    };
    link.wait_established(&mut cq, PATIENCE)?;

    let mut end = End { cq, qp, link };
    let rounds = if is_server {
        serve(&mut end, &memory)
    } else {
        ping(&mut end, &region, &memory, rounds)
    }?;
    println!("{}: {rounds} pings with {}", device.name(), end.link.peer_addr());
    Ok(())
}
