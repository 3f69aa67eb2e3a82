//! A driver's queues: one of each kind.

use bellpull_hw_specs::mlx5::ifc::*;
use bellpull_hw_specs::mlx5::{BF_OFFSET, Cqe64, CtrlSeg, DataSeg, SEGMENT, SEND_WQE_BB, ctrl};
use zerocopy::{IntoBytes, transmute};

use super::super::command::fill;
use super::super::doorbells::EQ_ARM;
use super::super::keys::MTT;
use super::driver::{Driver, MAC, PAGE, Reply, input, with_context};

const GID: [u8; 16] = std::net::Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();

/// A ring in the first half of a page, with its doorbell record in the second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ring {
    pub(super) number: u32,
    pub(super) page: u64,
    /// How many entries, or blocks, have been posted or polled.
    count: u16,
}

impl Ring {
    const LOG_ENTRIES: u32 = 4;

    fn record(self) -> u64 {
        self.page + PAGE / 2
    }
}

pub(super) struct Queues {
    pub(super) driver: Driver,
    pub(super) uar: u32,
    pub(super) pd: u32,
    /// Opens all memory, locally.
    pub(super) lkey: u32,
    pub(super) eq: Ring,
    pub(super) cq: Ring,
}

impl Queues {
    pub(super) fn new(variants: &str) -> Self {
        let mut queues = Self::before_boot(Driver::new(variants));
        queues.open().unwrap();
        queues
    }

    pub(super) fn before_boot(driver: Driver) -> Self {
        Self { driver, uar: 0, pd: 0, lkey: 0, eq: Ring::default(), cq: Ring::default() }
    }

    pub(super) fn open(&mut self) -> Reply<()> {
        self.driver.boot()?;
        self.uar = self.driver.order(op::ALLOC_UAR, 0)?;
        self.pd = self.driver.order(op::ALLOC_PD, 0)?;
        let fields = [(mkc::PD, self.pd), (mkc::LW, 1), (mkc::LENGTH64, 1)];
        let key = with_context(create_mkey_in::MEMORY_KEY_MKEY_ENTRY, &fields, &[]);
        self.lkey = self.driver.create(op::CREATE_MKEY, &key)? << 8;

        let page = self.driver.page();
        let fields = [(eqc::LOG_EQ_SIZE, Ring::LOG_ENTRIES), (eqc::UAR_PAGE, self.uar)];
        let mut eq = with_context(create_eq_in::EQ_CONTEXT_ENTRY, &fields, &[page]);
        create_eq_in::EVENT_BITMASK.put(&mut eq, &(!(1_u64 << event::CMD)).to_be_bytes());
        self.eq = Ring { number: self.driver.create(op::CREATE_EQ, &eq)?, page, count: 0 };
        self.ring(EQ_ARM, &(self.eq.number << 24).to_be_bytes());

        let page = self.driver.page();
        self.driver.poke(page, &[0xff; PAGE as usize / 2]);
        let cq = self.cq_input(page, &[]);
        self.cq = Ring { number: self.driver.create(op::CREATE_CQ, &cq)?, page, count: 0 };

        let mut gid = input(set_roce_address_in::SIZE, &[]);
        let entry = set_roce_address_in::ROCE_ADDRESS.of_mut(&mut gid);
        roce_addr_layout::SOURCE_L3_ADDRESS.put(entry, &GID);
        roce_addr_layout::SOURCE_MAC_47_32.put(entry, &MAC);
        roce_addr_layout::ROCE_VERSION.set(entry, 2_u8);
        self.driver.command(op::SET_ROCE_ADDRESS, &gid).map(drop)
    }

    pub(super) fn ring(&mut self, register: usize, bytes: &[u8]) {
        self.driver.store(u64::from(self.uar) * PAGE + register as u64, bytes);
    }

    pub(super) fn cq_input(&self, page: u64, changes: &[(Field, u32)]) -> Vec<u8> {
        let fields = [
            (cqc::LOG_CQ_SIZE, Ring::LOG_ENTRIES),
            (cqc::UAR_PAGE, self.uar),
            (cqc::C_EQN_OR_APU_ELEMENT, self.eq.number),
            (cqc::DBR_ADDR, (page + PAGE / 2) as u32),
        ];
        with_context(create_cq_in::CQ_CONTEXT, &[&fields, changes].concat(), &[page])
    }

    /// A key that is free, with room for eight pages.
    pub(super) fn fast_key(&mut self) -> Reply<u32> {
        let fields = [
            (mkc::PD, self.pd),
            (mkc::FREE, 1),
            (mkc::ACCESS_MODE_1_0, MTT),
            (mkc::LOG_PAGE_SIZE, 12),
            (mkc::TRANSLATIONS_OCTWORD_SIZE, 4),
        ];
        let key = with_context(create_mkey_in::MEMORY_KEY_MKEY_ENTRY, &fields, &[]);
        self.driver.create(op::CREATE_MKEY, &key).map(|index| index << 8)
    }

    /// An RMP, with one receive for 64 bytes at `buffer`.
    pub(super) fn rmp(&mut self, buffer: u64) -> Reply<u32> {
        let mut rmp = self.work_queue(op::CREATE_RMP, &[(wq::LOG_WQ_STRIDE, 5)], &[])?;
        self.driver.poke(rmp.page + SEGMENT as u64, &self.data(buffer, 64));
        rmp.count = 1;
        self.driver.poke(rmp.record(), &u32::from(rmp.count).to_be_bytes());
        Ok(rmp.number)
    }

    /// An RC queue pair of the kernel's, which receives from an RMP.
    pub(super) fn qp(&mut self, rmpn: u32, changes: &[(Field, u32)]) -> Reply<Ring> {
        let ring = Ring { page: self.driver.page(), ..Ring::default() };
        let fields = [
            (qpc::PD, self.pd),
            (qpc::UAR_PAGE, self.uar),
            (qpc::CQN_SND, self.cq.number),
            (qpc::CQN_RCV, self.cq.number),
            (qpc::LOG_SQ_SIZE, Ring::LOG_ENTRIES),
            (qpc::RQ_TYPE, rq_type::SRQ_RQ),
            (qpc::SRQN_RMPN_XRQN, rmpn),
            (qpc::FRE, 1),
            (qpc::DBR_ADDR, ring.record() as u32),
        ];
        let qp = with_context(create_qp_in::QPC, &[&fields, changes].concat(), &[ring.page]);
        Ok(Ring { number: self.driver.create(op::CREATE_QP, &qp)?, ..ring })
    }

    /// One step in connecting a queue pair to itself.
    pub(super) fn transition(
        &mut self,
        opcode: u32,
        qpn: u32,
        changes: &[(Field, u32)],
    ) -> Reply<()> {
        let fields = [(qpc::PD, self.pd), (qpc::RWE, 1), (qpc::MTU, 3), (qpc::REMOTE_QPN, qpn)];
        let mut command = with_context(create_qp_in::QPC, &fields, &[]);
        mbox_in::NUMBER.set(&mut command, qpn);
        let context = create_qp_in::QPC.of_mut(&mut command);
        let path = qpc::PRIMARY_ADDRESS_PATH.of_mut(context);
        ads::VHCA_PORT_NUM.set(path, 1_u8);
        ads::RGID_RIP.put(path, &GID);
        ads::RMAC_47_32.put(path, &MAC);
        fill(context, changes);
        self.driver.command(opcode, &command).map(drop)
    }

    /// A queue pair that is connected to itself, with one receive at `buffer`.
    pub(super) fn connection(&mut self, buffer: u64, changes: &[(Field, u32)]) -> Reply<Ring> {
        let rmpn = self.rmp(buffer)?;
        let qp = self.qp(rmpn, changes)?;
        for opcode in [op::RST2INIT_QP, op::INIT2RTR_QP, op::RTR2RTS_QP] {
            self.transition(opcode, qp.number, &[])?;
        }
        Ok(qp)
    }

    fn work_queue(
        &mut self,
        opcode: u32,
        layout: &[(Field, u32)],
        context: &[(Field, u32)],
    ) -> Reply<Ring> {
        let ring = Ring { page: self.driver.page(), ..Ring::default() };
        let mut command = with_context(modify_sq_in::CTX, context, &[ring.page]);
        let fields = [
            (wq::PD, self.pd),
            (wq::UAR_PAGE, self.uar),
            (wq::LOG_WQ_SZ, Ring::LOG_ENTRIES),
            (wq::DBR_ADDR, ring.record() as u32),
        ];
        fill(sqc::WQ.of_mut(modify_sq_in::CTX.of_mut(&mut command)), &[&fields, layout].concat());
        Ok(Ring { number: self.driver.create(opcode, &command)?, ..ring })
    }

    /// An SQ or an RQ that is ready.
    fn ethernet_queue(&mut self, create: u32, modify: u32, log_stride: u32) -> Reply<Ring> {
        let layout = [(wq::WQ_TYPE, 1), (wq::LOG_WQ_STRIDE, log_stride)];
        let ring = self.work_queue(create, &layout, &[(sqc::CQN, self.cq.number)])?;
        let mut ready = with_context(modify_sq_in::CTX, &[(sqc::STATE, wq_state::RDY)], &[]);
        mbox_in::NUMBER.set(&mut ready, ring.number);
        self.driver.command(modify, &ready).map(|_| ring)
    }

    pub(super) fn sq(&mut self) -> Reply<Ring> {
        self.ethernet_queue(op::CREATE_SQ, op::MODIFY_SQ, 6)
    }

    /// Steers the frames for our MAC address to an RQ, which has two receives at `buffer`. Returns
    /// the TIR, and the root table, whose row 0 leads to it.
    pub(super) fn listen(&mut self, buffer: u64) -> Reply<(u32, u32)> {
        let rq = self.ethernet_queue(op::CREATE_RQ, op::MODIFY_RQ, 4)?;
        self.driver.poke(rq.page, &self.data(buffer, 2048).repeat(2));
        self.driver.poke(rq.record(), &2_u32.to_be_bytes());
        let driver = &mut self.driver;
        let mut rqt = with_context(modify_sq_in::CTX, &[(rqtc::RQT_ACTUAL_SIZE, 1)], &[]);
        rqt.extend(rq.number.to_be_bytes());
        let fields = [
            (tirc::DISP_TYPE, 1),
            (tirc::INDIRECT_TABLE, driver.create(op::CREATE_RQT, &rqt)?),
            (tirc::TRANSPORT_DOMAIN, driver.order(op::ALLOC_TRANSPORT_DOMAIN, 0)?),
        ];
        let tir = driver.create(op::CREATE_TIR, &with_context(modify_sq_in::CTX, &fields, &[]))?;
        let table = driver.create(op::CREATE_FLOW_TABLE, &[0; create_flow_table_in::SIZE])?;
        let on_table = |size| input(size, &[(destroy_flow_group_in::TABLE_ID, table)]);
        driver.command(op::SET_FLOW_TABLE_ROOT, &on_table(64))?;

        let mut group = on_table(create_flow_group_in::SIZE);
        lyr_2_4::DMAC_47_16
            .put(create_flow_group_in::MATCH_CRITERIA.of_mut(&mut group), &[0xff; 6]);
        let fields = [
            (flow_context::GROUP_ID, driver.create(op::CREATE_FLOW_GROUP, &group)?),
            (flow_context::ACTION, 4),
            (flow_context::DESTINATION_LIST_SIZE, 1),
            (dest_format::DESTINATION_TYPE.within(flow_context::DESTINATION), 2),
            (dest_format::DESTINATION_ID.within(flow_context::DESTINATION), tir),
        ];
        let mut entry = on_table(set_fte_in::SIZE + dest_format::SIZE);
        let context = set_fte_in::FLOW_CONTEXT.of_mut(&mut entry);
        fill(context, &fields);
        lyr_2_4::DMAC_47_16.put(flow_context::MATCH_VALUE.of_mut(context), &MAC);
        driver.command(op::SET_FLOW_TABLE_ENTRY, &entry).map(|_| (tir, table))
    }

    pub(super) fn data(&self, address: u64, len: u32) -> [u8; SEGMENT] {
        transmute!(DataSeg { byte_count: len.into(), lkey: self.lkey.into(), addr: address.into() })
    }

    /// Writes a signaled send entry and counts it in the record. Returns its blocks.
    pub(super) fn write(&mut self, ring: &mut Ring, opcode: u8, imm: u32, body: &[u8]) -> Vec<u8> {
        let control = CtrlSeg {
            opmod_idx_opcode: (u32::from(ring.count) << 8 | u32::from(opcode)).into(),
            qpn_ds: (ring.number << 8 | (1 + body.len().div_ceil(SEGMENT) as u32)).into(),
            fm_ce_se: ctrl::CQ_UPDATE,
            imm: imm.into(),
            ..CtrlSeg::default()
        };
        let mut entry = [control.as_bytes(), body].concat();
        entry.resize(entry.len().next_multiple_of(SEND_WQE_BB), 0);
        for block in entry.chunks(SEND_WQE_BB) {
            let index = u64::from(ring.count % (1 << Ring::LOG_ENTRIES));
            self.driver.poke(ring.page + index * SEND_WQE_BB as u64, block);
            ring.count += 1;
        }
        self.driver.poke(ring.record() + 4, &u32::from(ring.count).to_be_bytes());
        entry
    }

    /// Posts an entry, and returns the completions that follow.
    pub(super) fn post(
        &mut self,
        ring: &mut Ring,
        opcode: u8,
        imm: u32,
        body: &[u8],
    ) -> Vec<Cqe64> {
        let entry = self.write(ring, opcode, imm, body);
        self.ring(BF_OFFSET, &entry[..8]);
        self.poll()
    }

    /// The completions that have come. It reads only the ring's first lap.
    pub(super) fn poll(&mut self) -> Vec<Cqe64> {
        self.driver.settle();
        let unread = (self.cq.count..1 << Ring::LOG_ENTRIES)
            .map(|index| transmute!(self.driver.peek::<64>(self.cq.page + 64 * u64::from(index))));
        let entries = Vec::from_iter(unread.take_while(|it: &Cqe64| it.op_own & 1 == 0));
        self.cq.count += entries.len() as u16;
        entries
    }
}

/// The body of a UMR entry that opens a free key to remote writes, from address 0 on.
pub(super) fn registration(pages: &[u64]) -> Vec<u8> {
    use mkey_mask::{EN_RINVAL, FREE, LEN, RW};
    let control = [
        (umr_ctrl_seg::INLINE, 1),
        (umr_ctrl_seg::FAIL_UNLESS_FREE, 1),
        (umr_ctrl_seg::XLT_OCTOWORDS, pages.len().next_multiple_of(8) as u32 / 2),
        (umr_ctrl_seg::MKEY_MASK, (EN_RINVAL | FREE | LEN | RW) as u32),
    ];
    let key = [(mkc::EN_RINVAL, 1), (mkc::RW, 1), (mkc::LEN, pages.len() as u32 * PAGE as u32)];
    // Each page is marked as readable and writable.
    let list = pages.iter().flat_map(|page| (page | 3).to_be_bytes()).collect();
    [input(umr_ctrl_seg::SIZE, &control), input(mkc::SIZE, &key), list].concat()
}
