//! Plays against rdma-core's `ibv_rc_pingpong`, at either end, through the verbs layer. With `-u`
//! it plays against `ibv_ud_pingpong`.
//!
//! ```text
//! ibv_rc_pingpong -g 1 &
//! cargo run -p bellpull-examples --example pingpong -- -g 1 localhost
//! ```
//!
//! With no `SERVER` it is the server, and listens on loopback unless `-a` gives an address.
//!
//! A peer that is not Bellpull needs four numbers, which that program trades as one line over TCP.
//! Its server sends from the buffer that it receives into, so the client here checks each echo.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use bellpull::verbs::{self, Buffer, BufferPool, CompletionQueue, CqOptions, DeviceOptions};
use bellpull::verbs::{AddressHandle, Endpoint, GidChoice, Mtu, QpId, QpOptions, Request};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str =
    "usage: pingpong [-u] [-a ADDRESS] [-p PORT] [-g GID_INDEX] [-n ROUNDS] [-s BYTES] [SERVER]";
const PATIENCE: Duration = Duration::from_secs(30);
const SENT: u64 = 0;
const RECEIVED: u64 = 1;
/// That of `ibv_ud_pingpong`.
const QKEY: u32 = 0x1111_1111;

struct Options {
    datagrams: bool,
    address: IpAddr,
    port: u16,
    gid: u16,
    rounds: usize,
    size: usize,
    server: Option<String>,
}

fn options() -> Result<Options> {
    let mut options = Options {
        datagrams: false,
        address: Ipv4Addr::LOCALHOST.into(),
        port: 18515,
        gid: 1,
        rounds: 1000,
        size: 4096,
        server: None,
    };
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        let mut value = || words.next().ok_or(USAGE);
        match word.as_str() {
            "-u" => (options.datagrams, options.size) = (true, options.size.min(1024)),
            "-p" => options.port = value()?.parse()?,
            "-a" => options.address = value()?.parse()?,
            "-g" => options.gid = value()?.parse()?,
            "-n" => options.rounds = value()?.parse()?,
            "-s" => options.size = value()?.parse()?,
            _ if word.starts_with('-') => return Err(USAGE.into()),
            _ => options.server = Some(word),
        }
    }
    Ok(options)
}

fn tell(stream: &mut TcpStream, ours: &Endpoint) -> Result<()> {
    let Endpoint { lid, number, psn, .. } = ours;
    let gid = u128::from_be_bytes(ours.addresses[0].gid.octets());
    Ok(stream.write_all(format!("{lid:04x}:{number:06x}:{psn:06x}:{gid:032x}\0").as_bytes())?)
}

fn hear(stream: &mut TcpStream, ours: &Endpoint) -> Result<Endpoint> {
    let mut line = [0; 52];
    stream.read_exact(&mut line)?;
    let fields = str::from_utf8(&line[..51])?.split(':').map(|it| u128::from_str_radix(it, 16));
    let [lid, number, psn, gid] = fields.collect::<std::result::Result<Vec<_>, _>>()?[..] else {
        return Err("the peer plays another game".into());
    };
    let (gid, mtu) = (Ipv6Addr::from_bits(gid).octets().into(), Mtu::new(1024).ok_or("no MTU")?);
    let mut theirs = Endpoint::new(number.try_into()?, psn.try_into()?, gid, mtu);
    (theirs.lid, theirs.link_layer) = (lid.try_into()?, ours.link_layer);
    Ok(theirs)
}

struct Table {
    cq: CompletionQueue,
    qp: QpId,
    datagrams: bool,
    /// Where datagrams go.
    peer: Option<AddressHandle>,
    buffers: BufferPool,
    unacknowledged: usize,
}

impl Table {
    fn endpoint(&mut self) -> Result<Endpoint> {
        Ok(match self.datagrams {
            true => self.cq.datagram_qp(self.qp)?.endpoint().clone(),
            false => self.cq.qp(self.qp)?.endpoint().clone(),
        })
    }

    fn meet(&mut self, peer: &Endpoint) -> Result<()> {
        match self.datagrams {
            true => self.peer = Some(self.cq.datagram_qp(self.qp)?.resolve(peer, QKEY)?),
            false => _ = self.cq.qp(self.qp)?.connect(peer)?,
        }
        Ok(())
    }

    fn buffer(&self) -> Result<Buffer> {
        Ok(self.buffers.take().ok_or("the peer acknowledges nothing")?)
    }

    fn expect(&mut self) -> Result<()> {
        let buffer = self.buffer()?;
        Ok(match self.datagrams {
            true => self.cq.datagram_qp(self.qp)?.post_receive(RECEIVED, buffer),
            false => self.cq.qp(self.qp)?.post_receive(RECEIVED, buffer),
        }?)
    }

    fn send(&mut self, ball: Buffer) -> Result<()> {
        self.unacknowledged += 1;
        let request = Request::send(ball).id(SENT);
        Ok(match &self.peer {
            Some(peer) => self.cq.datagram_qp(self.qp)?.post(request, peer),
            None => self.cq.qp(self.qp)?.post(request),
        }?)
    }

    /// Waits for one completion, and returns the buffer if it is a receive's.
    fn step(&mut self) -> Result<Option<Buffer>> {
        let done = self.cq.wait(PATIENCE)?.ok_or("the peer has gone quiet")?;
        if !done.status.is_success() {
            return Err(format!("{:?} failed: {:?}", done.operation, done.status).into());
        }
        self.unacknowledged -= usize::from(done.id == SENT);
        Ok(done.buffer.filter(|_| done.id == RECEIVED))
    }

    /// Returns once the peer's message is in, and our last one is acknowledged.
    fn receive(&mut self) -> Result<Buffer> {
        let mut ball = None;
        while ball.is_none() || self.unacknowledged > 0 {
            ball = self.step()?.or(ball);
        }
        self.expect()?;
        Ok(ball.ok_or("no message came")?)
    }
}

fn main() -> Result<()> {
    let Options { datagrams, address, port, gid, rounds, size, server } = options()?;
    let device = verbs::open(&DeviceOptions::default())?;
    let domain = device.create_pd()?;
    let mut cq = device.create_cq(&CqOptions::default())?;
    let mut qp = QpOptions::default();
    qp.path_settings.gid = Some(GidChoice::Index(gid));
    let (qp, buffers) = match datagrams {
        true => {
            (cq.create_datagram_qp(&domain, &qp, QKEY)?, domain.create_datagram_buffers(4, size)?)
        }
        false => (cq.create_qp(&domain, &qp)?, domain.create_buffers(4, size)?),
    };
    let mut table = Table { cq, qp, datagrams, peer: None, buffers, unacknowledged: 0 };
    let ours = table.endpoint()?;
    table.expect()?;

    // The client speaks first. The server answers only once it is ready for the first message.
    let mut stream = match &server {
        Some(server) => TcpStream::connect((server.as_str(), port))?,
        None => TcpListener::bind((address, port))?.accept()?.0,
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    if server.is_some() {
        tell(&mut stream, &ours)?;
    }
    table.meet(&hear(&mut stream, &ours)?)?;
    if server.is_some() {
        stream.write_all(b"done\0")?;
    } else {
        tell(&mut stream, &ours)?;
        stream.read_exact(&mut [0; 5])?;
    }

    let start = Instant::now();
    for round in 0..rounds {
        if server.is_none() {
            let ball = table.receive()?;
            table.send(ball)?;
            continue;
        }
        // With `-c`, the C server wants each page to start with a zero.
        let pattern = |at: usize| (at % 4096 * (round + 1) % 251) as u8;
        let mut ball = table.buffer()?;
        ball.iter_mut().enumerate().for_each(|(at, byte)| *byte = pattern(at));
        table.send(ball)?;
        if !table.receive()?.iter().copied().eq((0..size).map(pattern)) {
            return Err(format!("the echo of round {round} differs").into());
        }
    }
    while table.unacknowledged > 0 {
        table.step()?;
    }
    println!("{}: {rounds} iters in {:.2?}", device.name(), start.elapsed());
    Ok(())
}
