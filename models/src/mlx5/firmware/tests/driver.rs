//! A driver's lowest layer: memory, registers and the command queue.

use std::os::unix::net::UnixDatagram;

use bellpull_base::clock;
use bellpull_hw_specs::mlx5::ifc::*;

use super::super::Firmware;
use super::super::command::fill;
use super::super::hca::PAGES_PER_STAGE;
use super::super::mailbox::{BLOCK_ALIGNMENT, BLOCK_DATA, HEAD, OVER_PCIE};
use crate::mlx5::qp::Qp;
use crate::nic::{GuestMemory, Window};
use crate::pci::{Function, Port, Slot};
use crate::{Model, ModelOptions};

pub(super) const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub(super) const PAGE: u64 = 4096;
pub(super) const RAM: u64 = 64 * PAGE;
pub(super) const COMMAND_QUEUE: u64 = PAGE;
pub(super) const FIRST_BLOCK: u64 = 2 * PAGE;
const OUTPUT_BLOCK: u64 = 3 * PAGE;

/// A command's output, or its status.
pub(super) type Reply<T> = Result<T, u8>;

pub(super) struct Driver {
    firmware: Firmware,
    pub(super) slot: Slot<Qp>,
    pub(super) cable: UnixDatagram,
    last_page: u64,
    /// Damages some of what it writes.
    pub(super) gremlin: Option<fastrand::Rng>,
}

impl Driver {
    pub(super) fn new(variants: &str) -> Self {
        let (mut options, (near, cable)) = (ModelOptions::default(), UnixDatagram::pair().unwrap());
        options.vary(variants).unwrap();
        cable.set_nonblocking(true).unwrap();
        let slot = Slot::new(Model::Mlx5, &options, Port { mac: MAC, wire: Some(near) }).unwrap();
        let window = Window { address: 0, len: RAM, offset: 0, readable: true, writable: true };
        slot.memory.map(window, &GuestMemory::flat(RAM).1).unwrap();
        slot.memory.set_bus_master(true);
        let firmware = Firmware::power_on(slot.clone());
        Self { firmware, slot, cable, last_page: OUTPUT_BLOCK, gremlin: None }
    }

    /// Takes the firmware through `INIT_HCA`, whatever state it is in.
    pub(super) fn boot(&mut self) -> Reply<()> {
        self.store(init_seg::CMDQ_ADDR.bytes().start as u64, &COMMAND_QUEUE.to_be_bytes());
        self.order(op::ENABLE_HCA, 0)?;
        let mut pages = vec![0; manage_pages_in::SIZE + 2 * PAGES_PER_STAGE * 8];
        let count = 2 * PAGES_PER_STAGE as u32;
        fill(&mut pages, &[(mbox_in::OP_MOD, 1), (manage_pages_in::INPUT_NUM_ENTRIES, count)]);
        self.command(op::MANAGE_PAGES, &pages)?;
        self.order(op::INIT_HCA, 0).map(drop)
    }

    /// A page that nothing has used.
    pub(super) fn page(&mut self) -> u64 {
        self.last_page += PAGE;
        self.slot.memory.write(self.last_page, &[0_u8; PAGE as usize]).unwrap();
        self.last_page
    }

    fn damaged(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        // Most bytes are reserved, so it goes for the neighbours of those that are in use.
        let used = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at] != 0));
        while let Some(random) = &mut self.gremlin
            && random.u8(..40) == 0
            && let Some(&near) = random.choice(&used)
        {
            let at = near.saturating_sub(random.usize(..4));
            bytes[at] =
                [0, 0xff, bytes[at] ^ 1 << random.u8(..8), random.u8(..)][random.usize(..4)];
        }
        bytes
    }

    pub(super) fn poke(&mut self, address: u64, bytes: &[u8]) {
        let bytes = self.damaged(bytes);
        self.slot.memory.write(address, &bytes[..]).unwrap();
    }

    pub(super) fn peek<const N: usize>(&self, address: u64) -> [u8; N] {
        self.slot.memory.get(address).unwrap()
    }

    /// Stores to the BAR, in pieces as QEMU does.
    pub(super) fn store(&mut self, offset: u64, bytes: &[u8]) {
        for (at, piece) in (offset..).step_by(8).zip(self.damaged(bytes).chunks(8)) {
            self.firmware.write(0, at, piece);
        }
    }

    pub(super) fn load(&mut self, offset: u64) -> u32 {
        let mut word = [0; 4];
        self.firmware.read(0, offset, &mut word);
        u32::from_be_bytes(word)
    }

    /// Steps the device as the server does, often enough for a request and its answer.
    pub(super) fn settle(&mut self) {
        (0..6).for_each(|_| self.step());
    }

    pub(super) fn step(&mut self) {
        self.slot.nic.step();
        while let Some(frame) = { self.slot.nic.wire().next_frame() } {
            self.firmware.receive(&frame);
        }
        self.firmware.step(clock::now());
    }

    /// Puts a command in slot 0 and its blocks.
    pub(super) fn prepare(&mut self, input: &[u8]) {
        let input = self.damaged(input);
        let blocks = (FIRST_BLOCK..).step_by(BLOCK_ALIGNMENT as usize);
        for ((address, data), number) in blocks.zip(input[HEAD..].chunks(BLOCK_DATA)).zip(0_u32..) {
            let mut block = [0; cmd_prot_block::SIZE];
            cmd_prot_block::DATA.put(&mut block, data);
            cmd_prot_block::NEXT.set(&mut block, address + BLOCK_ALIGNMENT);
            cmd_prot_block::BLOCK_NUM.set(&mut block, number);
            self.slot.memory.write(address, &block).unwrap();
        }
        self.slot.memory.write(OUTPUT_BLOCK, &[0_u8; cmd_prot_block::SIZE]).unwrap();
        let mut slot = [0; cmd_layout::SIZE];
        cmd_layout::IN.put(&mut slot, &input[..HEAD]);
        cmd_layout::IN_PTR.set(&mut slot, FIRST_BLOCK);
        cmd_layout::OUT_PTR.set(&mut slot, OUTPUT_BLOCK);
        cmd_layout::INLEN.set(&mut slot, input.len() as u32);
        cmd_layout::OUTLEN.set(&mut slot, (HEAD + BLOCK_DATA) as u32);
        fill(&mut slot, &[(cmd_layout::TYPE, OVER_PCIE), (cmd_layout::OWN, 1)]);
        self.poke(COMMAND_QUEUE, &slot);
    }

    /// Announces slot 0, and returns what it then holds.
    pub(super) fn announce(&mut self) -> [u8; cmd_layout::SIZE] {
        self.store(init_seg::CMD_DBELL.bytes().start as u64, &1_u32.to_be_bytes());
        self.peek(COMMAND_QUEUE)
    }

    pub(super) fn command(&mut self, opcode: u32, input: &[u8]) -> Reply<Vec<u8>> {
        let mut input = input.to_vec();
        mbox_in::OPCODE.set(&mut input, opcode);
        self.prepare(&input);
        let slot = self.announce();
        let is_delivered = !cmd_layout::OWN.is_set(&slot) && !cmd_layout::STATUS.is_set(&slot);
        assert!(is_delivered || self.gremlin.is_some());
        let head = cmd_layout::OUT.array::<HEAD>(&slot);
        match mbox_out::STATUS.get(&head) as u8 {
            status::OK => Ok([&head[..], &self.peek::<BLOCK_DATA>(OUTPUT_BLOCK)].concat()),
            status => Err(status),
        }
    }

    /// Runs a command that makes an object, and returns its number.
    pub(super) fn create(&mut self, opcode: u32, input: &[u8]) -> Reply<u32> {
        self.command(opcode, input).map(|output| mbox_out::NUMBER.get(&output))
    }

    /// Runs a command that has at most a number to say, and to answer.
    pub(super) fn order(&mut self, opcode: u32, number: u32) -> Reply<u32> {
        self.create(opcode, &input(HEAD, &[(mbox_in::NUMBER, number)]))
    }
}

/// A struct with these fields set.
pub(super) fn input(size: usize, fields: &[(Field, u32)]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fill(&mut bytes, fields);
    bytes
}

/// A command with these fields set in its `context`, and a page list behind it.
pub(super) fn with_context(context: Field, fields: &[(Field, u32)], pages: &[u64]) -> Vec<u8> {
    let mut bytes = vec![0; create_qp_in::SIZE];
    fill(context.of_mut(&mut bytes), fields);
    bytes.extend(pages.iter().flat_map(|page| page.to_be_bytes()));
    bytes
}
