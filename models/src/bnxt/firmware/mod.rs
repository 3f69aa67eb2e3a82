//! The firmware of a Thor or a Thor2, as Linux's own `bnxt_en` and `bnxt_re` know it.
//!
//! ```text
//!   BAR 0   HWRM window ───► hwrm ─► ethernet ◄─► frames ◄─┐
//!           RCFW mailbox ──► cmdq ─► roce ──┐              ├─► the wire
//!   BAR 2   doorbell pages ─────────────────┴─► silicon ◄──┘
//!   BAR 4   MSI-X ◄── nq ◄── answers and events of all three
//! ```
//!
//! Broadcom does not publish its firmware. This one gives the answers on which those drivers rely,
//! and refuses what they never ask.

mod cmdq;
mod ethernet;
mod fifo;
mod hwrm;
mod nq;
mod objects;
mod ring;
mod roce;
#[cfg(test)]
mod tests;

use std::time::Instant;

use bellpull_hw_specs::bnxt::{self as specs, DB_PATH_L2, DB_VALID, db_type, rcfw};
use zerocopy::{FromBytes, IntoBytes};

use self::cmdq::CommandQueue;
use self::ethernet::Ethernet;
use self::fifo::Fifo;
use self::hwrm::Hwrm;
use self::roce::Roce;
use super::doorbell::Doorbell;
use super::qp::Qp;
use super::{Generation, KERNEL_DPI, VENDOR, pacing};
use crate::Model;
use crate::nic::Refused;
use crate::pci::{Bar, Function, Identity, Slot};

const REGISTER_BAR: u8 = 0;
const DOORBELL_BAR: u8 = 2;
const MSIX_BAR: u8 = 4;
const VECTORS: u16 = 16;

/// How much of BAR 0 holds what is written to it: both mailboxes, and the windows' bases.
const MAILBOXES: usize = 0x800;
/// The register that shows the firmware's health, and what it reads while all is well.
const STATUS: u64 = 0x520;
const HEALTHY: u32 = 0x8000;
/// The register that chooses which page of the chip's own shows in the second window of BAR 0.
const SECOND_WINDOW_BASE: usize = 0x404;

const PAGE: u64 = 4096;
/// Where in BAR 2 the doorbell pages start, and where they end.
const FIRST_DOORBELL: u64 = 0x1_0000;
const DOORBELL_BAR_SIZE: u64 = 4 << 20;

/// How many RoCE commands one step takes, so that a full queue holds nothing else up.
const COMMANDS_PER_STEP: usize = 16;

type Result<T, E = Refused> = std::result::Result<T, E>;

/// What the card is, and what it is plugged into.
#[derive(Clone, Debug)]
struct Card {
    slot: Slot<Qp>,
    generation: Generation,
}

impl Card {
    fn has_msn_table(&self) -> bool {
        self.generation.is_p7 || self.slot.options.msn_table
    }

    /// Has the chip forget every RoCE queue and key.
    fn clear_chip(&self) {
        self.slot.nic.reset(&self.slot.memory, &self.slot.options);
    }
}

/// Reads a command's struct. An older driver's is shorter, and counts as ending in zeroes.
fn parse<T: FromBytes + IntoBytes>(command: &[u8]) -> T {
    let mut parsed = T::new_zeroed();
    parsed.as_mut_bytes().iter_mut().zip(command).for_each(|(to, byte)| *to = *byte);
    parsed
}

#[derive(Debug)]
pub(crate) struct Firmware {
    card: Card,
    mailboxes: Vec<u8>,
    hwrm: Hwrm,
    ethernet: Ethernet,
    commands: CommandQueue,
    roce: Roce,
    fifo: Fifo,
}

impl Function for Firmware {
    type Rings = Qp;

    fn power_on(slot: Slot<Qp>) -> Self {
        let generation = if slot.model == Model::BnxtP7 { Generation::P7 } else { Generation::P5 };
        let card = Card { slot, generation };
        Self {
            mailboxes: vec![0; MAILBOXES],
            hwrm: Hwrm::new(&card),
            ethernet: Ethernet::new(&card),
            commands: CommandQueue::default(),
            roce: Roce::new(&card),
            fifo: Fifo::new(generation.fifo_depth),
            card,
        }
    }

    fn identity(&self) -> Identity {
        let bar = |index, size| Bar { index, size, prefetchable: true };
        Identity {
            vendor: VENDOR,
            device: self.card.generation.chip,
            subsystem: self.card.generation.chip,
            class: 0x02_00_00,
            revision: 0x11,
            bars: vec![
                bar(REGISTER_BAR, 0x1_0000),
                bar(DOORBELL_BAR, DOORBELL_BAR_SIZE),
                bar(MSIX_BAR, 0x1_0000),
            ],
            vectors: VECTORS,
            msix_bar: MSIX_BAR,
            msix_table: 0,
            msix_pba: 0x8000,
            requests_atomics: self.card.slot.options.atomics,
        }
    }

    fn read(&mut self, bar: u8, offset: u64, to: &mut [u8]) {
        let shows_fifo = offset == pacing::REGISTER.into()
            && parse::<u32>(&self.mailboxes[SECOND_WINDOW_BASE..]) == Fifo::PAGE;
        let word = match (bar, offset) {
            (REGISTER_BAR, STATUS) => HEALTHY,
            (REGISTER_BAR, _) if shows_fifo => self.fifo.read(),
            (REGISTER_BAR, _) => parse(self.mailboxes.get(offset as usize..).unwrap_or_default()),
            _ => 0,
        };
        to.iter_mut().zip(word.to_le_bytes()).for_each(|(to, byte)| *to = byte);
    }

    fn write(&mut self, bar: u8, offset: u64, from: &[u8]) {
        match (bar, offset) {
            (REGISTER_BAR, specs::hwrm::TRIGGER) => self.take_request(),
            (REGISTER_BAR, rcfw::TRIGGER) => {
                self.commands.announce(parse(&self.mailboxes[rcfw::MAILBOX as usize..]));
            }
            (REGISTER_BAR, _) => {
                let register = self.mailboxes.iter_mut().skip(offset as usize);
                register.zip(from).for_each(|(to, byte)| *to = *byte);
            }
            (DOORBELL_BAR, _) => self.ring(offset, from),
            _ => {}
        }
    }

    fn receive(&mut self, frame: &[u8]) {
        self.ethernet.receive(frame);
    }

    fn step(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..COMMANDS_PER_STEP {
            let Some(command) = self.commands.next(&self.card.slot.memory) else { break };
            self.roce.serve(&command, &self.ethernet.rings);
        }
        let transmitter = self.ethernet.rings.transmit(now);
        if self.commands.is_empty() { transmitter } else { Some(now) }
    }

    /// The driver then asks for the link's state.
    fn link_changed(&mut self, _is_up: bool) {
        self.hwrm.report_link_change(&self.ethernet.rings);
    }
}

impl Firmware {
    /// Serves the request in the HWRM window.
    fn take_request(&mut self) {
        let window = &self.mailboxes[specs::hwrm::WINDOW as usize..][..specs::hwrm::WINDOW_LEN];
        let Some(request) = hwrm::Request::fetch(window, &self.card.slot.memory) else { return };
        let answer = self.hwrm.obey(&request, &mut self.ethernet);
        if answer.is_ok() && request.is_reset() {
            self.card.clear_chip();
            *self = Self::power_on(self.card.slot.clone());
        }
        let addresses = self.ethernet.vnics.addresses().chain([self.card.slot.mac]);
        self.card.slot.nic.wire().macs = addresses.collect();
        request.respond(answer, &self.card.slot.memory, &self.ethernet.rings);
    }

    /// Takes a store to BAR 2, in which each page starts with a doorbell.
    fn ring(&mut self, offset: u64, bytes: &[u8]) {
        let page = offset.checked_sub(FIRST_DOORBELL).filter(|it| it.is_multiple_of(PAGE));
        let (Some(page), Ok(word)) = (page, bytes.try_into().map(u64::from_le_bytes)) else {
            let len = bytes.len();
            return crate::log!(ERROR, "a store of {len} bytes at {offset:#x} is no doorbell");
        };
        self.fifo.add();
        let doorbell = Doorbell { word, dpi: (page / PAGE) as u32 };
        // An NQ is a ring of HWRM's, even if it serves RoCE.
        let is_nq = matches!(doorbell.kind(), db_type::NQ | db_type::NQ_ARM | db_type::NQ_MASK);
        if word & DB_PATH_L2 == 0 && !is_nq {
            return self.roce.ring(doorbell);
        }
        let verdict = match doorbell.dpi {
            _ if self.card.generation.is_p7 && word & DB_VALID == 0 => {
                Err("it lacks the valid bit")
            }
            KERNEL_DPI => self.ethernet.rings.ring(doorbell),
            _ => Err("it came through a process's page"),
        };
        if let Err(reason) = verdict {
            crate::log!(ERROR, "doorbell {word:#x} is ignored: {reason}");
        }
    }
}
