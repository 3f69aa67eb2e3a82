//! A driver that does what Linux's do, with the least that the firmware takes, and can be made to
//! slip.

use bellpull_base::clock;
use bellpull_hw_specs::bnxt::hwrm::{self, AllocOutput, Input, Output, RingAllocInput, ring_type};
use bellpull_hw_specs::bnxt::rcfw::{
    self, CmdqBase, CmdqInit, CreateCq, CreateQp, ModifyGid, ModifyQp, RegisterMr, Response,
    modify, opcode, pte, qp_flag, qp_type, state,
};
use bellpull_hw_specs::bnxt::{
    CQE_PHASE, CqBase, DB_EPOCH, MsnSearch, PsnSearchExt, RdmaHdr, SLOT, Sge, db_type, doorbell,
    wqe_flag, wqe_type,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::super::{DOORBELL_BAR, FIRST_DOORBELL, Firmware, PAGE, REGISTER_BAR, parse};
use crate::bnxt::MAX_READS;
use crate::bnxt::qp::Qp;
use crate::nic::{GuestMemory, Window};
use crate::pci::{Function, Port, Slot};
use crate::{Model, ModelOptions};

pub(super) const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub(super) const PD: u32 = 5;
const GID: u128 = 0xffff_c000_0201;
const RAM: u64 = 1 << 18;
/// Where the first pages of RAM are used for HWRM, and for the CMDQ.
const REQUEST: u64 = PAGE;
pub(super) const RESPONSE: u64 = 2 * PAGE;
const CMDQ: u64 = 3 * PAGE;
const CMDQ_SLOTS: u16 = 256;
/// That of every ring, in its own unit.
pub(super) const DEPTH: u32 = 256;
/// So near the end of the PSNs that they wrap.
const FIRST_PSN: u32 = 0xff_fffe;

/// A byte to spoil: in which of the things that the driver writes, where in that, and with what.
pub(super) type Slip = (usize, usize, u8);

#[derive(Clone, Copy, Default)]
pub(super) struct Queue {
    pub(super) id: u32,
    pub(super) address: u64,
}

/// A connected queue pair's send side.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub(super) qp: Queue,
    dpi: u32,
    position: u32,
    rows: u32,
    pub(super) psn: u32,
}

pub(super) struct Guest {
    pub(super) slot: Slot<Qp>,
    firmware: Firmware,
    is_p7: bool,
    /// The next address to allocate.
    pub(super) free: u64,
    produced: u16,
    pub(super) creq: Queue,
    /// How many entries of the CREQ have been read.
    answers: u64,
    pub(super) nq: Queue,
    gid: u32,
    pub(super) slips: Vec<Slip>,
    pub(super) written: usize,
    /// The status of each command that has been refused. Its id is then 0.
    pub(super) refusals: Vec<u16>,
}

impl Guest {
    pub(super) fn new(model: Model) -> Self {
        Self::with_variants(model, "")
    }

    pub(super) fn with_variants(model: Model, variants: &str) -> Self {
        let mut options = ModelOptions { late_placement: false, ..ModelOptions::default() };
        options.vary(variants).unwrap();
        let slot = Slot::new(model, &options, Port { mac: MAC, wire: None }).unwrap();
        let window = Window { address: 0, len: RAM, offset: 0, readable: true, writable: true };
        slot.memory.map(window, &GuestMemory::flat(RAM).1).unwrap();
        slot.memory.set_bus_master(true);
        let (creq, nq, slips, refusals) = Default::default();
        let (firmware, is_p7) = (Firmware::power_on(slot.clone()), model == Model::BnxtP7);
        let (free, produced, answers, gid, written) = Default::default();
        Self {
            slot,
            firmware,
            is_p7,
            free,
            produced,
            creq,
            answers,
            nq,
            gid,
            slips,
            written,
            refusals,
        }
    }

    /// Resets the function, and brings RoCE up in fresh memory.
    pub(super) fn boot(&mut self) {
        self.request(hwrm::command::FUNC_RESET, Input::default());
        self.slot.memory.write(0, &vec![0_u8; RAM as usize][..]).unwrap();
        (self.free, self.produced, self.answers) = (CMDQ + PAGE, 0, 0);
        [self.creq, self.nq] = [(); 2].map(|()| self.ring(ring_type::NQ, |_| ()));
        self.command(opcode::INITIALIZE_FW, CmdqBase::default());
        let [a, b, c, d, e, f] = MAC;
        let gid =
            ModifyGid { gid: GID.to_le_bytes(), src_mac: [b, a, d, c, f, e], ..Default::default() };
        self.gid = self.command(opcode::ADD_GID, gid);
    }

    pub(super) fn allocate(&mut self, pages: u64) -> u64 {
        self.free += pages * PAGE;
        self.free - pages * PAGE
    }

    /// Allocates pages, and returns their address and that of a table which lists them.
    pub(super) fn listed(&mut self, pages: u64) -> (u64, u64) {
        let (address, table) = (self.allocate(pages), self.allocate(1));
        let entries = Vec::from_iter((0..pages).map(|page| (address + page * PAGE) | pte::VALID));
        self.put(table, &entries[..]);
        (address, table)
    }

    fn spoil(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Vec<u8> {
        let (mut bytes, len) = (value.as_bytes().to_vec(), size_of_val(value));
        let due = self.slips.iter().filter(|slip| slip.0 == self.written);
        due.for_each(|&(_, at, byte)| bytes[at % len] = byte);
        self.written += 1;
        bytes
    }

    pub(super) fn put(&mut self, address: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let bytes = self.spoil(value);
        self.slot.memory.write(address, &bytes[..]).unwrap();
    }

    pub(super) fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        self.slot.memory.get(address).unwrap()
    }

    /// Stores to a BAR, and lets the device settle as the server would.
    pub(super) fn store(&mut self, bar: u8, offset: u64, bytes: &[u8]) {
        self.firmware.write(bar, offset, bytes);
        for _ in 0..4 {
            self.firmware.step(clock::now());
            self.slot.nic.step();
            let frames = Vec::from_iter(std::iter::from_fn(|| self.slot.nic.wire().next_frame()));
            frames.iter().for_each(|frame| self.firmware.receive(frame));
        }
    }

    pub(super) fn load(&mut self, bar: u8, offset: u64) -> u32 {
        let mut word = 0;
        self.firmware.read(bar, offset, u32::as_mut_bytes(&mut word));
        word
    }

    pub(super) fn doorbell(&mut self, dpi: u32, word: u64) {
        let bytes = self.spoil(&word);
        self.store(DOORBELL_BAR, FIRST_DOORBELL + u64::from(dpi) * PAGE, &bytes);
    }

    /// Makes an HWRM request, and returns the id in its response.
    pub(super) fn request(
        &mut self,
        kind: u16,
        mut request: impl FromBytes + IntoBytes + Immutable,
    ) -> u32 {
        let (req_type, size) = (kind.into(), (size_of_val(&request) as u16).into());
        let (cmpl_ring, resp_addr) = (hwrm::NO_RING.into(), RESPONSE.into());
        let header = Input { req_type, cmpl_ring, resp_addr, ..Input::default() };
        header.write_to_prefix(request.as_mut_bytes()).unwrap();
        self.put(REQUEST, &request);
        self.slot.memory.write(RESPONSE, &[0xff_u8; 16]).unwrap();
        let (signature, req_addr) = (hwrm::SHORT_SIGNATURE.into(), REQUEST.into());
        let short = self.spoil(&hwrm::ShortInput {
            req_type,
            signature,
            size,
            req_addr,
            target_id: 0.into(),
        });
        self.firmware.write(REGISTER_BAR, hwrm::WINDOW, &short);
        self.store(REGISTER_BAR, hwrm::TRIGGER, &[1, 0, 0, 0]);
        self.outcome(
            self.get::<Output>(RESPONSE).error_code.get(),
            self.get::<AllocOutput>(RESPONSE).id.get(),
        )
    }

    /// Likewise a RoCE command.
    pub(super) fn command(
        &mut self,
        opcode: u8,
        mut command: impl FromBytes + IntoBytes + Immutable,
    ) -> u32 {
        let cmd_size = size_of_val(&command).div_ceil(SLOT) as u8;
        let base = CmdqBase {
            opcode,
            cmd_size,
            cookie: self.produced.into(),
            ..parse(command.as_bytes())
        };
        base.write_to_prefix(command.as_mut_bytes()).unwrap();
        for slot in self.spoil(&command).chunks(SLOT) {
            let address = CMDQ + u64::from(self.produced % CMDQ_SLOTS) * SLOT as u64;
            self.slot.memory.write(address, slot).unwrap();
            self.produced = self.produced.wrapping_add(1);
        }
        let mailbox = self.spoil(&CmdqInit {
            cmdq_pbl: CMDQ.into(),
            cmdq_size_cmdq_lvl: (CMDQ_SLOTS << 2).into(),
            creq_ring_id: (self.creq.id as u16).into(),
            prod_idx: u32::from(self.produced).into(),
        });
        self.firmware.write(REGISTER_BAR, rcfw::MAILBOX, &mailbox);
        self.store(REGISTER_BAR, rcfw::TRIGGER, &[1, 0, 0, 0]);

        let mut outcome = (u16::MAX, 0);
        let place = |count: u64| (count % u64::from(DEPTH), count / u64::from(DEPTH) % 2);
        while let (index, lap) = place(self.answers)
            && let entry = self.get::<Response>(self.creq.address + index * SLOT as u64)
            && u64::from(entry.v) == 1 - lap
        {
            self.answers += 1;
            if self.answers.is_multiple_of(u64::from(DEPTH) / 2) {
                let (index, lap) = place(self.answers);
                self.doorbell(0, doorbell(db_type::NQ, self.creq.id) | index | (lap * DB_EPOCH));
            }
            if (entry.event, entry.cookie) == (opcode, base.cookie) {
                outcome = (entry.status.into(), entry.xid.get());
            }
        }
        self.outcome(outcome.0, outcome.1)
    }

    fn outcome(&mut self, status: u16, id: u32) -> u32 {
        self.refusals.extend((status != 0).then_some(status));
        if status == 0 { id } else { 0 }
    }

    pub(super) fn ring(
        &mut self,
        ring_type: u8,
        change: impl FnOnce(&mut RingAllocInput),
    ) -> Queue {
        let address = self.allocate(1);
        let (page_tbl_addr, length) = (address.into(), DEPTH.into());
        let mut request = RingAllocInput { ring_type, page_tbl_addr, length, ..Default::default() };
        change(&mut request);
        Queue { id: self.request(hwrm::command::RING_ALLOC, request), address }
    }

    pub(super) fn cq(&mut self, dpi: u32, change: impl FnOnce(&mut CreateCq)) -> Queue {
        let (address, table) = self.listed(2);
        let mut command = CreateCq {
            cq_handle: 0xabcd.into(),
            pg_size_lvl: 1.into(),
            cq_fco_cnq_id: self.nq.id.into(),
            dpi: dpi.into(),
            cq_size: DEPTH.into(),
            pbl: table.into(),
            ..CreateCq::default()
        };
        change(&mut command);
        Queue { id: self.command(opcode::CREATE_CQ, command), address }
    }

    /// The statuses in a CQ, up to its first terminal entry.
    pub(super) fn statuses(&self, cq: Queue) -> Vec<u8> {
        let entries = (0..u64::from(DEPTH)).map(|at| self.get::<CqBase>(cq.address + 32 * at));
        let is_request = |entry: &CqBase| entry.cqe_type_toggle & 0x1f == CQE_PHASE;
        entries.take_while(is_request).map(|entry| entry.status).collect()
    }

    /// Registers pages for everything, at their bus address. Returns that, with the key as its id.
    pub(super) fn region(&mut self, pages: u64, change: impl FnOnce(&mut RegisterMr)) -> Queue {
        let (address, table) = self.listed(pages);
        let allocate = rcfw::AllocateMrw { pd_id: PD.into(), ..Default::default() };
        let key = if self.is_p7 { PD } else { self.command(opcode::ALLOCATE_MRW, allocate) };
        let mut command = RegisterMr {
            flags: u16::from(self.is_p7).into(),
            log2_pg_size_lvl: 12 << 2 | 1,
            access: 0xf,
            log2_pbl_pg_size: 12.into(),
            key: key.into(),
            pbl: table.into(),
            va: address.into(),
            mr_size: (pages * PAGE).into(),
            ..RegisterMr::default()
        };
        change(&mut command);
        Queue { id: self.command(opcode::REGISTER_MR, command), address }
    }

    /// The bytes between two places of a send ring.
    fn stride(&self) -> u64 {
        if self.is_p7 { 16 } else { 128 }
    }

    pub(super) fn qp(&mut self, dpi: u32, cq: Queue, change: impl FnOnce(&mut CreateQp)) -> Queue {
        let (address, table) = self.listed(u64::from(DEPTH) * self.stride() / PAGE + 1);
        let variable = if self.is_p7 { qp_flag::VARIABLE_SIZED_WQE_ENABLED } else { 0 };
        let mut command = CreateQp {
            qp_flags: (qp_flag::RESERVED_LKEY_ENABLE | qp_flag::FR_PMR_ENABLED | variable).into(),
            kind: qp_type::RC,
            sq_pg_size_sq_lvl: 1,
            dpi: dpi.into(),
            sq_size: DEPTH.into(),
            rq_size: 16.into(),
            rq_fwo_rq_sge: 6.into(),
            scq_cid: cq.id.into(),
            rcq_cid: cq.id.into(),
            pd_id: PD.into(),
            sq_pbl: table.into(),
            rq_pbl: self.allocate(1).into(),
            ..CreateQp::default()
        };
        change(&mut command);
        Queue { id: self.command(opcode::CREATE_QP, command), address }
    }

    /// Moves a queue pair towards itself as its peer, with an MTU of 256.
    pub(super) fn advance(&mut self, qp: Queue, to: u8) {
        use modify::*;
        let address =
            DGID | FLOW_LABEL | SGID_INDEX | HOP_LIMIT | TRAFFIC_CLASS | DEST_MAC | VLAN_ID;
        let fields = match to {
            state::INIT => PKEY | ACCESS,
            state::RTR => {
                address | PATH_MTU | DEST_QP_ID | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER
            }
            state::RTS => SQ_PSN | TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_RD_ATOMIC,
            _ => 0,
        };
        let command = ModifyQp {
            modify_mask: (STATE | fields).into(),
            qp_cid: qp.id.into(),
            network_type_en_sqd_async_notify_new_state: rcfw::network::V2IPV4 << 6 | to,
            access: 0xf,
            pkey: 0xffff.into(),
            dgid: GID.to_be_bytes(),
            sgid_index: (self.gid as u16).into(),
            dest_mac: MAC,
            dest_qp_id: qp.id.into(),
            rq_psn: FIRST_PSN.into(),
            sq_psn: FIRST_PSN.into(),
            max_rd_atomic: MAX_READS + 1,
            max_dest_rd_atomic: 2 * (MAX_READS + 1),
            ..ModifyQp::default()
        };
        self.command(opcode::MODIFY_QP, command);
    }

    pub(super) fn sender(&mut self, dpi: u32, cq: Queue) -> Sender {
        let qp = self.qp(dpi, cq, |_| ());
        [state::INIT, state::RTR, state::RTS].into_iter().for_each(|to| self.advance(qp, to));
        Sender { qp, dpi, position: 0, rows: 0, psn: FIRST_PSN }
    }

    /// Posts an entry that takes so many PSNs. The ring never wraps.
    pub(super) fn post(&mut self, on: &mut Sender, entry: &[u8], packets: u32) {
        self.put(on.qp.address + u64::from(on.position) * self.stride(), entry);
        let (table, next) = (on.qp.address + u64::from(DEPTH) * self.stride(), on.psn + packets);
        if !self.is_p7 {
            let (opcode_start_psn, flags_next_psn) = (on.psn.into(), next.into());
            let row = PsnSearchExt { opcode_start_psn, flags_next_psn, ..Default::default() };
            self.put(table + 16 * u64::from(on.position), &row);
        } else if packets > 0 {
            self.put(
                table + 8 * u64::from(on.rows),
                &MsnSearch::new(on.position as u16, on.psn, next),
            );
            on.rows += 1;
        }
        on.psn = next;
        on.position += if self.is_p7 { (entry.len() / SLOT) as u32 } else { 1 };
        self.doorbell(on.dpi, doorbell(db_type::SQ, on.qp.id) | u64::from(on.position));
    }

    /// Writes 300 bytes, which are two packets. Both places have a key as their id.
    pub(super) fn write(&mut self, on: &mut Sender, from: Queue, to: Queue) {
        let header = RdmaHdr {
            wqe_type: wqe_type::RDMA_WRITE,
            flags: wqe_flag::SIGNAL_COMP,
            wqe_size: 3,
            length: 300.into(),
            remote_va: to.address.into(),
            remote_key: to.id.into(),
            ..RdmaHdr::default()
        };
        let sge = Sge { va_or_pa: from.address.into(), l_key: from.id.into(), size: 300.into() };
        self.post(on, &[header.as_bytes(), sge.as_bytes()].concat(), 2);
    }
}
