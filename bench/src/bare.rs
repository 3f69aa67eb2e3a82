//! The kernel's UDP path with nothing on top: the least that `soft` could cost on this host.
//!
//! The sockets are connected, and there are no headers, checksums, copies or acknowledgements.

use std::net::UdpSocket;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::clock::{self, latency, throughput};
use crate::target::SIZE;

const PACKET: usize = 4096;
/// The most packets that one call takes.
const TRAIN: usize = 15 * PACKET;
/// So many bytes in flight fit any host's socket buffer, and more are no faster.
const WINDOW: u64 = 3 * TRAIN as u64;
/// A datagram of this length is sent back.
const PING: usize = 8;

fn open() -> Result<UdpSocket> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.set_nonblocking(true)?;
    setsockopt(&socket, sockopt::RcvBuf, &(4 * WINDOW as usize))?;
    setsockopt(&socket, sockopt::UdpGsoSegment, &(PACKET as i32))?;
    setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
    Ok(socket)
}

pub fn run() -> Result<()> {
    let (near, far) = (open()?, open()?);
    near.connect(far.local_addr()?)?;
    far.connect(near.local_addr()?)?;
    let (arrived, done) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let target = scope.spawn(|| serve(&far, &arrived, &done));
        let measured = clock::pin(0).and_then(|()| measure(&near, &arrived));
        done.store(true, Relaxed);
        target.join().expect("the target does not panic").and(measured)
    })
}

fn serve(socket: &UdpSocket, arrived: &AtomicU64, done: &AtomicBool) -> Result<()> {
    clock::pin(1)?;
    let mut inbox = vec![0; 1 << 16];
    while !done.load(Relaxed) {
        match socket.recv(&mut inbox) {
            Ok(PING) => drop(socket.send(&inbox[..PING])?),
            Ok(len) => drop(arrived.fetch_add(len as u64, Relaxed)),
            Err(_) => {}
        }
    }
    Ok(())
}

fn measure(socket: &UdpSocket, arrived: &AtomicU64) -> Result<()> {
    latency("round_trip", 10_000, |count| {
        for ping in (0..count).map(u64::to_ne_bytes) {
            let mut echo = [0xFF; PING];
            socket.send(&ping)?;
            while socket.recv(&mut echo).is_err() {}
            ensure!(echo == ping, "the echo differs");
        }
        Ok(())
    })?;
    let (source, mut sent) = (vec![1; SIZE], 0);
    throughput("long", 400, |count| {
        for train in (0..count).flat_map(|_| source.chunks(TRAIN)) {
            while sent + train.len() as u64 > arrived.load(Relaxed) + WINDOW {}
            sent += socket.send(train)? as u64;
        }
        while arrived.load(Relaxed) < sent {}
        Ok(())
    })
}
