//! The loop that runs a device, and its answers to QEMU.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use bellpull_base::clock;
use bellpull_providers::Fault;
use nix::errno::Errno::{self, EINTR, EINVAL, EOPNOTSUPP};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::config::ConfigSpace;
use super::faults::Schedule;
use super::vfio_user::{
    CAPABILITIES, Client, Command, DeviceInfo, DmaMap, DmaUnmap, IrqInfo, LONGEST_ACCESS,
    RegionAccess, RegionInfo, SetIrqs, Version, command,
};
use super::{Function, Identity, Slot};
use crate::nic::{Sabotage, Window};

/// The body of a reply.
type Answer = Result<Vec<u8>, Errno>;

pub(super) struct Server<F: Function> {
    slot: Slot<F::Rings>,
    function: F,
    identity: Identity,
    config: ConfigSpace,
    faults: Schedule,
}

impl<F: Function> Server<F> {
    pub(super) fn new(slot: Slot<F::Rings>) -> Self {
        let function = F::power_on(slot.clone());
        let identity = function.identity();
        let (config, faults) = (ConfigSpace::new(&identity), Schedule::new(&slot.options.faults));
        Self { slot, function, identity, config, faults }
    }

    /// Returns when the client hangs up, or sends what cannot be told apart into messages.
    pub(super) fn run(mut self, mut client: Client) -> io::Result<()> {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        loop {
            match self.turn(&mut client) {
                Err(it) if matches!(it.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
                    return Ok(());
                }
                outcome => outcome?,
            }
        }
    }

    /// Steps the device, sleeps until there is more to do, and takes one command if that is it.
    fn turn(&mut self, client: &mut Client) -> io::Result<()> {
        let deadline = self.step();
        if self.sleep(client, deadline)? {
            let Command { header, body, fds } = client.receive()?;
            let answer = self.obey(header.command, &body, fds).inspect_err(|errno| {
                crate::log!(WARN, "vfio-user command {} is refused with {errno:?}", header.command);
            });
            client.reply(header, answer)?;
        }
        Ok(())
    }

    /// Returns when the next step is due.
    fn step(&mut self) -> Option<Instant> {
        let now = clock::now();
        while let Some(fault) = self.faults.next_due(now) {
            self.inject(fault);
        }
        self.slot.nic.step();
        while let Some(frame) = self.next_frame() {
            self.function.receive(&frame);
        }
        let function = self.function.step(now);
        // Again, for what the function has just sent or rung. More frames may come in with that.
        let chip = self.slot.nic.step();
        let frames = self.slot.nic.wire().has_frame().then_some(now);
        [function, chip, frames, self.faults.deadline()].into_iter().flatten().min()
    }

    fn next_frame(&self) -> Option<Vec<u8>> {
        self.slot.nic.wire().next_frame()
    }

    /// Returns whether the client has something to say.
    fn sleep(&self, client: &Client, deadline: Option<Instant>) -> io::Result<bool> {
        let wire = self.slot.nic.wire();
        let mut fds = vec![PollFd::new(client.as_fd(), PollFlags::POLLIN)];
        fds.extend(wire.interest());
        match clock::sleep_on(&mut fds, deadline.map(clock::until)) {
            Ok(()) | Err(EINTR) => Ok(fds[0].any() == Some(true)),
            Err(errno) => Err(errno.into()),
        }
    }

    fn inject(&mut self, fault: Fault) {
        crate::log!(WARN, %fault, "injecting a fault");
        let nic = &self.slot.nic;
        match fault {
            Fault::PortDown | Fault::PortUp => {
                let is_down = fault == Fault::PortDown;
                let was_down = std::mem::replace(&mut nic.wire().unplugged, is_down);
                if is_down != was_down {
                    self.function.link_changed(!is_down);
                }
            }
            Fault::CompletionQueueOverrun => nic.sabotage_cqs(Sabotage::overrun),
            Fault::MalformedCompletion => nic.sabotage_cqs(Sabotage::garble),
            Fault::QueuePairFatal => nic.fail_qps(),
            Fault::FailCommand(number) => self.slot.countdowns.add(number),
            _ => crate::log!(ERROR, %fault, "a PCI device does not have this fault"),
        }
    }

    fn obey(&mut self, command: u16, body: &[u8], fds: Vec<OwnedFd>) -> Answer {
        match command {
            command::VERSION => match parse(body)? {
                Version { major: 0, minor } => {
                    let version = Version { major: 0, minor: minor.min(1) };
                    Ok([version.as_bytes(), CAPABILITIES.to_bytes_with_nul()].concat())
                }
                _ => Err(EOPNOTSUPP),
            },
            command::DMA_MAP => self.map(parse(body)?, fds).map(|()| Vec::new()),
            command::DMA_UNMAP => self.unmap(parse(body)?),
            command::DEVICE_GET_INFO => answer(DeviceInfo::PCI),
            command::DEVICE_GET_REGION_INFO => {
                let RegionInfo { index, .. } = parse(body)?;
                let (argsz, size) = (size_of::<RegionInfo>() as u32, self.region_size(index));
                let flags = if size > 0 { RegionInfo::READ_WRITE } else { 0 };
                answer(RegionInfo { argsz, flags, index, size, ..RegionInfo::default() })
            }
            command::DEVICE_GET_IRQ_INFO => {
                let IrqInfo { index, .. } = parse(body)?;
                let (argsz, count) = (size_of::<IrqInfo>() as u32, self.vectors(index));
                answer(IrqInfo { argsz, flags: IrqInfo::EVENTFD, index, count })
            }
            command::DEVICE_SET_IRQS => self.set_irqs(parse(body)?, fds).map(|()| Vec::new()),
            command::REGION_READ => self.read(parse(body)?),
            command::REGION_WRITE => self.write(parse(body)?, &body[size_of::<RegionAccess>()..]),
            command::DEVICE_RESET => {
                self.reset();
                Ok(Vec::new())
            }
            _ => Err(EOPNOTSUPP),
        }
    }

    fn reset(&mut self) {
        self.config = ConfigSpace::new(&self.identity);
        self.slot.memory.set_bus_master(false);
        self.slot.reset();
        self.function = F::power_on(self.slot.clone());
    }

    fn map(&self, request: DmaMap, mut fds: Vec<OwnedFd>) -> Result<(), Errno> {
        let DmaMap { flags, offset, address, size: len, .. } = request;
        let Some(fd) = fds.pop() else {
            // A ROM, or another device's BAR. No driver aims a NIC at those.
            return self.slot.memory.unmap(address..address.saturating_add(len));
        };
        let (readable, writable) = (flags & DmaMap::READ != 0, flags & DmaMap::WRITE != 0);
        let window = Window { address, len, offset, readable, writable };
        let mapped = self.slot.memory.map(window, &fd.into());
        mapped.map_err(|error| Errno::try_from(error).unwrap_or(EINVAL))
    }

    fn unmap(&self, request: DmaUnmap) -> Answer {
        self.slot.memory.unmap(match request.flags {
            0 => request.address..request.address.saturating_add(request.size),
            DmaUnmap::ALL => 0..u64::MAX,
            _ => return Err(EOPNOTSUPP),
        })?;
        answer(request)
    }

    /// How many interrupts of a kind there are.
    fn vectors(&self, index: u32) -> u32 {
        if index == IrqInfo::MSIX { self.identity.vectors.into() } else { 0 }
    }

    fn set_irqs(&self, request: SetIrqs, fds: Vec<OwnedFd>) -> Result<(), Errno> {
        let (SetIrqs { flags, index, start, count, .. }, interrupts) =
            (request, &self.slot.interrupts);
        let all = self.vectors(index);
        let named = start..start.checked_add(count).filter(|&end| end <= all).ok_or(EINVAL)?;
        match flags {
            SetIrqs::TRIGGER_NONE if count == 0 => (0..all).for_each(|it| interrupts.set(it, None)),
            SetIrqs::TRIGGER_NONE => named.for_each(|vector| interrupts.raise(vector)),
            SetIrqs::TRIGGER_EVENTFD if fds.is_empty() || fds.len() == named.len() => {
                for fd in &fds {
                    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
                }
                let mut fds = fds.into_iter();
                named.for_each(|vector| interrupts.set(vector, fds.next()));
            }
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    fn region_size(&self, index: u32) -> u64 {
        if index == RegionInfo::CONFIG {
            return ConfigSpace::SIZE as u64;
        }
        self.identity
            .bars
            .iter()
            .find(|bar| u32::from(bar.index) == index)
            .map_or(0, |bar| bar.size)
    }

    fn check(&self, RegionAccess { offset, region, count }: RegionAccess) -> Result<(), Errno> {
        let fits =
            offset.checked_add(count.into()).is_some_and(|end| end <= self.region_size(region));
        if fits && (1..=LONGEST_ACCESS).contains(&count) { Ok(()) } else { Err(EINVAL) }
    }

    fn read(&mut self, access: RegionAccess) -> Answer {
        self.check(access)?;
        let mut data = vec![0; access.count as usize];
        match access.region {
            RegionInfo::CONFIG => self.config.read(access.offset as usize, &mut data),
            bar => self.function.read(bar as u8, access.offset, &mut data),
        }
        Ok([access.as_bytes(), &data].concat())
    }

    fn write(&mut self, access: RegionAccess, data: &[u8]) -> Answer {
        self.check(access)?;
        let data = data.get(..access.count as usize).ok_or(EINVAL)?;
        if access.region != RegionInfo::CONFIG {
            self.function.write(access.region as u8, access.offset, data);
            return answer(access);
        }
        self.config.write(access.offset as usize, data);
        self.slot.memory.set_bus_master(self.config.is_bus_master());
        if self.config.is_bus_master() {
            self.faults.start(clock::now());
        }
        answer(access)
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<T, Errno> {
    T::read_from_prefix(body).map(|(message, _)| message).map_err(|_| EINVAL)
}

fn answer(message: impl IntoBytes + Immutable) -> Answer {
    Ok(message.as_bytes().to_vec())
}
