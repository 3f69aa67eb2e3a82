//! A ConnectX-5's firmware, as Linux's `mlx5_core` and `mlx5_ib` expect it.
//!
//! ```text
//!   BAR 0 ─┬─ init segment ── mailbox ──► Hca: start-up, capabilities
//!          │                               └─► Running: a part for each kind of object
//!          └─ UARs ── doorbells ─┬─► the chip: queue pairs, completion queues ─► events ─► MSI-X
//!                                └─► ethernet ◄── steering ◄── the wire
//! ```
//!
//! A command is carried out during the store that announces it.

mod capabilities;
mod command;
mod cq;
mod doorbells;
mod ethernet;
mod events;
mod hca;
mod keys;
mod mailbox;
mod objects;
mod paths;
mod port;
mod qp;
mod rmp;
mod running;
mod steering;
#[cfg(test)]
mod tests;

use std::time::Instant;

use bellpull_base::clock;
use bellpull_hw_specs::mlx5::UAR_SIZE;
use bellpull_hw_specs::mlx5::ifc::{cmd_layout, eqe, event, init_seg};

use self::command::{Command, Failure};
use self::events::Events;
use self::hca::Hca;
use self::objects::Objects;
use super::qp::Qp;
use crate::pci::{Bar, Function, Identity, Slot};

const VENDOR: u16 = 0x15b3;
const VECTORS: u16 = 16;
const COMMAND_SLOTS: u32 = 32;

/// What every part of a running firmware works with.
#[derive(Debug)]
struct Card {
    slot: Slot<Qp>,
    objects: Objects,
    events: Events,
    /// When the clock, which counts nanoseconds, read 0.
    powered_on: Instant,
}

#[derive(Debug)]
pub(crate) struct Firmware {
    slot: Slot<Qp>,
    hca: Hca,
    /// The init segment, as software last saw or wrote it.
    registers: Vec<u8>,
    powered_on: Instant,
}

impl Firmware {
    fn run_command(&mut self, index: u32) {
        let queue = init_seg::CMDQ_ADDR.get64(&self.registers) << 12;
        let address = queue + u64::from(index) * cmd_layout::SIZE as u64;
        // The command that creates the queue for these events is not itself reported there.
        let events = self.hca.running().map(|it| it.card.events.clone());
        let listener = events.filter(|events| events.wants(event::CMD));
        let is_done = mailbox::serve(&self.slot.memory, address, |input, output| {
            Command::new(input).answer(output, |command, output| {
                match self.slot.spares_command() {
                    true => self.hca.execute(command, output),
                    false => Err(Failure::injected()),
                }
            });
        });
        if let (true, Some(events)) = (is_done, listener) {
            events.broadcast(event::CMD, &[(eqe::CMD_VECTOR, 1 << index)]);
        }
    }
}

impl Function for Firmware {
    type Rings = Qp;

    fn power_on(slot: Slot<Qp>) -> Self {
        let (mut registers, powered_on) = (vec![0; init_seg::SIZE], clock::now());
        for (field, value) in [
            (init_seg::FW_REV_MAJOR, 16_u16),
            (init_seg::FW_REV_MINOR, 35),
            (init_seg::FW_REV_SUBMINOR, 4030),
            (init_seg::CMDIF_REV, 5),
        ] {
            field.set(&mut registers, value);
        }
        Self { hca: Hca::new(slot.clone(), powered_on), slot, registers, powered_on }
    }

    fn identity(&self) -> Identity {
        let options = &self.slot.options;
        let size = (u64::from(objects::uars(options).end) * UAR_SIZE as u64).next_power_of_two();
        Identity {
            vendor: VENDOR,
            device: if options.virtual_function { 0x1018 } else { 0x1017 },
            subsystem: 1,
            class: if options.infiniband { 0x02_07_00 } else { 0x02_00_00 },
            revision: 0,
            bars: vec![Bar { index: 0, size, prefetchable: true }],
            vectors: VECTORS,
            msix_bar: 0,
            msix_table: 0x2000,
            msix_pba: 0x3000,
            requests_atomics: false,
        }
    }

    fn read(&mut self, _: u8, offset: u64, to: &mut [u8]) {
        let (registers, uptime) = (&mut self.registers, clock::since(self.powered_on));
        init_seg::LOG_CMDQ_SIZE.set(registers, COMMAND_SLOTS.ilog2());
        init_seg::LOG_CMDQ_STRIDE.set(registers, cmd_layout::SIZE.ilog2());
        init_seg::INTERNAL_TIMER.set(registers, uptime.as_nanos() as u64);
        init_seg::HEALTH_COUNTER.set(registers, uptime.as_millis() as u64);
        let from = registers.get(offset as usize..).unwrap_or_default();
        to.iter_mut().zip(from).for_each(|(to, byte)| *to = *byte);
    }

    fn write(&mut self, _: u8, offset: u64, from: &[u8]) {
        let place = offset as usize..offset as usize + from.len();
        let queue_address = init_seg::CMDQ_ADDR.bytes().start..init_seg::CMD_DBELL.bytes().start;
        if queue_address.contains(&place.start) && place.end <= queue_address.end {
            self.registers[place].copy_from_slice(from);
        } else if let (true, Some(&ready)) =
            (place == init_seg::CMD_DBELL.bytes(), from.first_chunk())
        {
            let ready = (0..COMMAND_SLOTS).filter(|it| u32::from_be_bytes(ready) >> it & 1 != 0);
            ready.for_each(|index| self.run_command(index));
        } else if let Some(running) = self.hca.running() {
            doorbells::store(running, offset, from);
        } else {
            crate::log!(ERROR, "a store at {offset:#x} comes before INIT_HCA");
        }
    }

    fn receive(&mut self, frame: &[u8]) {
        if let Some(running) = self.hca.running()
            && running.port.admits(frame)
            && let Some(rqn) = running.steering.route(frame)
        {
            running.ethernet.receive(&running.card, rqn, frame);
        }
    }

    fn step(&mut self, now: Instant) -> Option<Instant> {
        let running = self.hca.running()?;
        running.ethernet.transmit(&running.card, now)
    }

    fn link_changed(&mut self, is_up: bool) {
        const DOWN: u32 = 1;
        const ACTIVE: u32 = 4;
        if let Some(running) = self.hca.running() {
            let change = [(eqe::SUB_TYPE, if is_up { ACTIVE } else { DOWN }), (eqe::PORT, 1)];
            running.card.events.broadcast(event::PORT_CHANGE, &change);
        }
    }
}
