//! The server, with a tiny function behind it and a client on its socket.

use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::errno::Errno::{self, EINVAL, EOPNOTSUPP};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::{FromZeros, IntoBytes};

use super::vfio_user::{DmaMap, DmaUnmap, Header, RegionAccess, RegionInfo, SetIrqs, command};
use super::*;
use crate::nic::{GuestMemory, Lists};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const BAR: u32 = 2;
const GREETING: [u8; 8] = *b"bellpull";

pub(super) fn identity() -> Identity {
    Identity {
        vendor: 0x1234,
        device: 0x5678,
        subsystem: 1,
        class: 0x02_00_00,
        revision: 1,
        bars: vec![Bar { index: BAR as u8, size: 1 << 16, prefetchable: true }],
        vectors: 4,
        msix_bar: BAR as u8,
        msix_table: 0x2000,
        msix_pba: 0x3000,
        requests_atomics: true,
    }
}

/// A store of an address is a command to write a greeting there, and then to interrupt. Frames are
/// sent back reversed, and it sends one when the link comes up. Its register counts the greetings that
/// it has written, and the changes of the link.
struct Greeter {
    slot: Slot<Lists>,
    register: [u8; 2],
}

impl Function for Greeter {
    type Rings = Lists;

    fn power_on(slot: Slot<Lists>) -> Self {
        Self { slot, register: [0, 0] }
    }

    fn identity(&self) -> Identity {
        identity()
    }

    fn read(&mut self, _: u8, _: u64, to: &mut [u8]) {
        to.iter_mut().zip(self.register).for_each(|(to, byte)| *to = byte);
    }

    fn write(&mut self, _: u8, _: u64, from: &[u8]) {
        if let Ok(address) = from.try_into().map(u64::from_le_bytes)
            && self.slot.spares_command()
            && self.slot.memory.write(address, &GREETING).is_ok()
        {
            self.register[0] += 1;
            self.slot.interrupts.raise(3);
        }
    }

    fn receive(&mut self, frame: &[u8]) {
        self.slot.nic.wire().send_frame(frame.iter().rev().copied().collect());
    }

    fn step(&mut self, _: Instant) -> Option<Instant> {
        None
    }

    fn link_changed(&mut self, is_up: bool) {
        self.register[1] += 1;
        if is_up {
            self.slot.nic.wire().send_frame(vec![0xff; 60]);
        }
    }
}

struct Qemu {
    stream: UnixStream,
    wire: UnixDatagram,
    ram: File,
    server: JoinHandle<io::Result<()>>,
}

impl Qemu {
    fn start(faults: &str) -> Self {
        let name = format!("bellpull-test-{}-{:?}", std::process::id(), thread::current().id());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let (near, wire) = UnixDatagram::pair().unwrap();
        let mut options = ModelOptions::default();
        options.plan(faults).unwrap();
        let server = thread::spawn(move || {
            let port = Port { mac: [2, 0, 0, 0, 0, 1], wire: Some(near) };
            serve_as::<Greeter>(Model::Mlx5, &options, port, listener)
        });
        let stream = UnixStream::connect_addr(&address).unwrap();
        stream.set_read_timeout(PATIENCE).and(wire.set_read_timeout(PATIENCE)).unwrap();
        Self { stream, wire, ram: GuestMemory::flat(0x4000).1, server }
    }

    fn send(&self, command: u16, flags: u32, body: &[u8], fds: &[RawFd]) {
        let header =
            Header { id: command ^ 0x5a5a, command, size: 16 + body.len() as u32, flags, errno: 0 };
        let (parts, fds) =
            ([header.as_bytes(), body].map(IoSlice::new), [ControlMessage::ScmRights(fds)]);
        sendmsg::<()>(self.stream.as_raw_fd(), &parts, &fds, MsgFlags::empty(), None).unwrap();
    }

    fn call(&self, command: u16, body: &[u8], fds: &[RawFd]) -> Result<Vec<u8>, Errno> {
        self.send(command, 0, body, fds);
        let mut header = Header::new_zeroed();
        (&self.stream).read_exact(header.as_mut_bytes()).unwrap();
        assert_eq!((header.id, header.command, header.flags & 0xf), (command ^ 0x5a5a, command, 1));
        let mut body = vec![0; header.size as usize - 16];
        (&self.stream).read_exact(&mut body).unwrap();
        if header.flags & Header::ERROR == 0 {
            Ok(body)
        } else {
            Err(Errno::from_raw(header.errno as i32))
        }
    }

    fn read(&self, region: u32, offset: u64, count: u32) -> Result<Vec<u8>, Errno> {
        let access = RegionAccess { offset, region, count };
        self.call(command::REGION_READ, access.as_bytes(), &[]).map(|mut it| it.split_off(16))
    }

    fn post(&self, region: u32, offset: u64, data: &[u8]) {
        let access = RegionAccess { offset, region, count: data.len() as u32 };
        self.send(
            command::REGION_WRITE,
            Header::NO_REPLY,
            &[access.as_bytes(), data].concat(),
            &[],
        );
    }

    /// Maps the second page of RAM at 1 MiB, and makes the device a bus master.
    fn enable(&self) {
        let map = DmaMap { argsz: 32, flags: 3, offset: 0x1000, address: 1 << 20, size: 0x1000 };
        self.call(command::DMA_MAP, map.as_bytes(), &[self.ram.as_raw_fd()]).unwrap();
        self.post(RegionInfo::CONFIG, 4, &[6]);
    }

    /// Returns how many greetings the device has written since its reset.
    fn greet(&self, address: u64) -> u8 {
        self.post(BAR, 0, &address.to_le_bytes());
        self.read(BAR, 0, 1).unwrap()[0]
    }

    fn hang_up(self) -> io::Result<()> {
        drop(self.stream);
        self.server.join().unwrap()
    }
}

#[test]
fn the_device_describes_itself() {
    let qemu = Qemu::start("");
    let words = |command, request: &[u32]| qemu.call(command, request.as_bytes(), &[]).unwrap();
    assert!(words(command::VERSION, &[0]).starts_with(b"\0\0\0\0{\"capabilities\""));
    assert_eq!(words(command::DEVICE_GET_INFO, &[16, 0, 0, 0]), [16_u32, 3, 9, 5].as_bytes());
    for (index, flags, size) in [(0, 0, 0), (BAR, 3, 1 << 16), (7, 3, 4096)] {
        let info = words(command::DEVICE_GET_REGION_INFO, &[32, 0, index, 0, 0, 0, 0, 0]);
        assert_eq!(info, [32, flags, index, 0, size, 0, 0, 0].as_bytes());
    }
    assert_eq!(words(command::DEVICE_GET_IRQ_INFO, &[16, 0, 2, 0]), [16_u32, 1, 2, 4].as_bytes());
    assert_eq!(qemu.read(7, 0, 4), Ok(vec![0x34, 0x12, 0x78, 0x56]));
    qemu.hang_up().unwrap();
}

#[test]
fn dma_reaches_what_is_mapped_while_the_device_is_a_bus_master() {
    let (qemu, (mut irq, eventfd)) = (Qemu::start(""), UnixStream::pair().unwrap());
    let vector =
        SetIrqs { argsz: 20, flags: SetIrqs::TRIGGER_EVENTFD, index: 2, start: 3, count: 1 };
    qemu.call(command::DEVICE_SET_IRQS, vector.as_bytes(), &[eventfd.as_raw_fd()]).unwrap();
    let rom = DmaMap { argsz: 32, flags: 1, offset: 0, address: 0, size: 0x1000 };
    qemu.call(command::DMA_MAP, rom.as_bytes(), &[]).unwrap();
    qemu.enable();
    assert_eq!([0, (1 << 20) + 0xffc, (1 << 20) + 8].map(|at| qemu.greet(at)), [0, 0, 1]);
    let (mut greeting, mut count) = ([0; 8], [0; 8]);
    qemu.ram.read_exact_at(&mut greeting, 0x1008).and(irq.read_exact(&mut count)).unwrap();
    assert_eq!((greeting, u64::from_ne_bytes(count)), (GREETING, 1));

    qemu.call(command::DEVICE_RESET, &[], &[]).unwrap();
    assert_eq!(qemu.greet(1 << 20), 0);
    qemu.enable();
    assert_eq!(qemu.greet(1 << 20), 1);
    let unmap = DmaUnmap { argsz: 24, flags: 0, address: 1 << 20, size: 0x1000 };
    qemu.call(command::DMA_UNMAP, unmap.as_bytes(), &[]).unwrap();
    assert_eq!(qemu.greet(1 << 20), 1);
    qemu.hang_up().unwrap();
}

#[test]
fn jumbo_frames_come_and_go_while_qemu_is_silent() {
    let (qemu, mut frame) = (Qemu::start(""), Vec::from_iter((0..9014).map(|at| at as u8)));
    qemu.wire.send(&frame).unwrap();
    let mut echo = [0; 10_000];
    let len = qemu.wire.recv(&mut echo).unwrap();
    frame.reverse();
    assert_eq!(echo[..len], frame);
    qemu.hang_up().unwrap();
}

#[test]
fn faults_wait_for_a_driver() {
    let qemu = Qemu::start("port-down,fail-command=2,port-up@1ms");
    assert_eq!(qemu.read(BAR, 0, 2), Ok(vec![0, 0]));
    qemu.enable();
    qemu.wire.recv(&mut [0; 60]).unwrap();
    assert_eq!(qemu.read(BAR, 0, 2), Ok(vec![0, 2]));
    assert_eq!([1 << 20; 3].map(|at| qemu.greet(at)), [1, 1, 2]);
    qemu.hang_up().unwrap();
}

#[test]
fn a_bad_command_is_refused_and_a_bad_header_ends_the_service() {
    for size in [15, u32::MAX] {
        let qemu = Qemu::start("");
        for (region, offset, count) in
            [(0, 0, 4), (BAR, 0xfffe, 4), (BAR, u64::MAX, 4), (7, 0, u32::MAX)]
        {
            assert_eq!(qemu.read(region, offset, count), Err(EINVAL));
        }
        let beyond = DmaMap { argsz: 32, flags: 3, offset: 0x3000, address: 0, size: 0x2000 };
        assert_eq!(
            qemu.call(command::DMA_MAP, beyond.as_bytes(), &[qemu.ram.as_raw_fd()]),
            Err(EINVAL)
        );
        let no_data = RegionAccess { offset: 0, region: BAR, count: 8 };
        assert_eq!(qemu.call(command::REGION_WRITE, no_data.as_bytes(), &[]), Err(EINVAL));
        assert_eq!(qemu.call(99, &[], &[]), Err(EOPNOTSUPP));
        (&qemu.stream).write_all(Header { size, ..Header::default() }.as_bytes()).unwrap();
        assert_eq!(qemu.hang_up().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn every_command_gets_its_reply(
        commands in vec((0..15u16, vec(prop_oneof![4 => 0..8u32, 1 => Just(0x24), 1 => Just(u32::MAX), 1 => any::<u32>()], 0..10), 0..3usize), 40),
    ) {
        let qemu = Qemu::start("");
        for (command, words, fds) in commands {
            let _ = qemu.call(command, words.as_bytes(), &vec![qemu.ram.as_raw_fd(); fds]);
        }
        assert_eq!(qemu.read(7, 0, 2), Ok(vec![0x34, 0x12]));
        qemu.hang_up().unwrap();
    }
}
