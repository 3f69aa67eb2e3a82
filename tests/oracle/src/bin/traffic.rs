//! Sends every RC and UD operation over loopback, and writes what the kernel saw to a pcap file.
//! It prints the number of its UD queue pair.
//!
//! It needs a network namespace of its own, for port 4791 and a packet socket. There, `lo` must
//! have `gso_max_segs 1`, so that trains of packets are taken apart before they are seen.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellpull_providers::{
    Access, CqOptions, DeviceOptions, Mtu, QpOptions, Region, Remote, Request, Status,
};
use clap::Parser;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, socket,
};

/// Timestamps in microseconds, version 2.4, no time zone, whole packets, Ethernet.
const PCAP_HEADER: [u32; 6] = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 1 << 18, 1];
/// Loopback shows each packet twice, and this is the type of its arrival.
const PACKET_HOST: u8 = 0;
const QKEY: u32 = 0x0123_4567;

#[derive(Parser)]
struct Arguments {
    device: String,
    address: IpAddr,
    pcap: PathBuf,
    #[arg(long)]
    traffic_class: u8,
    #[arg(long)]
    udp_source_port: Option<u16>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let tap =
        socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_NONBLOCK, SockProtocol::EthAll)
            .context("cannot open a packet socket")?;
    let mut pcap = PCAP_HEADER.map(u32::to_le_bytes).concat();
    exchange(&arguments, || drain(&tap, &mut pcap))?;
    Ok(fs::write(&arguments.pcap, pcap)?)
}

fn drain(tap: &OwnedFd, pcap: &mut Vec<u8>) -> Result<()> {
    let mut frame = vec![0; 1 << 16];
    loop {
        match recvfrom::<LinkAddr>(tap.as_raw_fd(), &mut frame) {
            Ok((len, Some(link))) if link.pkttype() == PACKET_HOST => {
                pcap.extend([0, 0, len as u32, len as u32].map(u32::to_le_bytes).as_flattened());
                pcap.extend(&frame[..len]);
            }
            Ok(_) => {}
            Err(Errno::EAGAIN) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Calls `capture` often enough that the socket's buffer cannot fill.
fn exchange(arguments: &Arguments, mut capture: impl FnMut() -> Result<()>) -> Result<()> {
    let mut options = DeviceOptions::named(&arguments.device);
    options.address = Some(SocketAddr::new(arguments.address, 4791));
    options.path_settings.mtu = Mtu::new(256);
    options.path_settings.traffic_class = Some(arguments.traffic_class);
    options.path_settings.udp_source_port = arguments.udp_source_port;
    let device = bellpull_providers::open_device(&options, bellpull_models::catalogue())?;

    let (domain, access) = (device.create_pd()?, Access::READ | Access::WRITE | Access::ATOMIC);
    let memory = domain.register(&Region::new(4096)?, .., access)?;
    let mut cq = device.create_cq(&CqOptions::default())?;
    let mut options = QpOptions::default();
    options.access = access;
    let (a, b) = (cq.create_qp(&domain, &options)?, cq.create_qp(&domain, &options)?);
    let (end_a, end_b) = (cq.qp(a)?.endpoint().clone(), cq.qp(b)?.endpoint().clone());
    cq.qp(a)?.connect(&end_b)?;
    cq.qp(b)?.connect(&end_a)?;

    let mut finish = |cq: &mut bellpull_providers::CompletionQueue, count, status| {
        for _ in 0..count {
            let done = cq.wait(Duration::from_secs(20))?.context("a request never completes")?;
            ensure!(done.status == status, "{:?}: {}", done.operation, done.status);
        }
        capture()
    };
    let remote = memory.remote();
    // One packet with padding, and three.
    for len in [61, 701] {
        for _ in 0..3 {
            cq.qp(b)?.post_receive(0, memory.sink(..)?).map_err(|it| it.error)?;
        }
        let (mut qp, source) = (cq.qp(a)?, memory.source(..len)?);
        for request in [
            Request::send(source),
            Request::send_with_immediate(source, 1),
            Request::write(source, remote),
            Request::write_with_immediate(source, remote, 2),
        ] {
            qp.post(request).map_err(|it| it.error)?;
        }
        for request in [
            Request::read(memory.sink(..len)?, remote),
            Request::fetch_add(memory.sink(2048..2056)?, remote.at(1024), 3),
            Request::compare_swap(memory.sink(2048..2056)?, remote.at(1024), 3, 4),
        ] {
            qp.post(request).map_err(|it| it.error)?;
        }
        finish(&mut cq, 10, Status::Success)?;
    }

    let datagrams = cq.create_datagram_qp(&domain, &options, QKEY)?;
    let (mut qp, pool) = (cq.datagram_qp(datagrams)?, domain.create_datagram_buffers(2, 61)?);
    let (itself, source) = (qp.resolve(qp.endpoint(), QKEY)?, memory.source(..61)?);
    println!("{}", qp.endpoint().number);
    for request in [Request::send(source), Request::send_with_immediate(source, 5)] {
        qp.post_receive(0, pool.take().context("no buffer")?).map_err(|it| it.error)?;
        qp.post(request, &itself).map_err(|it| it.error)?;
    }
    finish(&mut cq, 4, Status::Success)?;

    let forged = Remote { key: !remote.key, ..remote };
    cq.qp(a)?.post(Request::write(memory.source(..8)?, forged)).map_err(|it| it.error)?;
    finish(&mut cq, 1, Status::RemoteAccess)
}
