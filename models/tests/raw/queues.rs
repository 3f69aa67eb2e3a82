//! The least of a driver: one queue pair, connected to itself, and one completion queue.

use std::fs::File;
use std::os::fd::AsRawFd;

use bellpull_hw_specs::mlx5::{self, Cqe64, CtrlSeg, DataSeg, ErrCqe, RaddrSeg, cqe_opcode, ctrl};
use bellpull_hw_specs::uverbs::{self, ModifyQp, cmd, qp_state, qp_type};
use bellpull_models::ModelOptions;
use bellpull_providers::seam::Protection;
use zerocopy::{IntoBytes, transmute};

use crate::node::{Node, Pages, RIGHTS, Result, context_request, event_file, next, options};

pub const CQES: u32 = 16;
pub const BLOCKS: u16 = 8;
pub const RECEIVES: u16 = 4;
pub const UIDX: u32 = 0x1234;
pub const CQ_NAME: u64 = 0xc0;
pub const QP_NAME: u64 = 0x90;
/// Where things lie in `Rig::rings`. Receive entries have two segments.
pub const SEND_RING: usize = RECEIVES as usize * 32;
const CQ_RING: usize = 4096;
pub const QP_RECORD: usize = 8192;
pub const CQ_RECORD: usize = 8192 + 64;

pub struct Rig {
    pub node: Node,
    pub events: File,
    pub channel: File,
    pub context: mlx5::AllocUcontextResp,
    pub rings: Pages,
    pub data: Pages,
    pub uar: Pages,
    pub uar_id: u32,
    pub uar_offset: u64,
    pub pd: u32,
    pub mr: uverbs::RegMrResp,
    pub cq: u32,
    pub cqn: u32,
    pub qp: uverbs::CreateQpResp,
    pub posted: u16,
    pub receives: u16,
    pub polled: u32,
}

impl Rig {
    /// With its queue pair in RESET.
    pub fn created(options: &ModelOptions) -> Self {
        let node = Node::open(options);
        let (events, context) = node.get_context(&context_request()).unwrap();
        let kind = if context.bf_reg_size == 0 { mlx5::uar_type::NC } else { mlx5::uar_type::BF };
        let (uar_id, uar_offset) = node.alloc_uar(kind).unwrap();
        let mut rig = Self {
            events,
            channel: event_file(node.command(cmd::CREATE_COMP_CHANNEL, &0_u64).unwrap()),
            context,
            rings: Pages::new(3 * 4096),
            data: Pages::new(8192),
            uar: Pages(node.kernel.map(uar_offset, 4096, Protection::ReadWrite).unwrap()),
            uar_id,
            uar_offset,
            pd: node.alloc_pd(),
            mr: Default::default(),
            cq: 0,
            cqn: 0,
            qp: Default::default(),
            posted: 0,
            receives: 0,
            polled: 0,
            node,
        };
        rig.rings.put(CQ_RING, &[cqe_opcode::INVALID << 4; 64 * CQES as usize]);
        rig.mr = rig.reg_mr(|_| ()).unwrap();
        let (cq, vendor) = rig.create_cq(|_, _| ()).unwrap();
        (rig.cq, rig.cqn) = (cq.cq_handle, vendor.cqn);
        rig.qp = rig.create_qp(|_, _| ()).unwrap();
        rig
    }

    pub fn with(options: &ModelOptions) -> Self {
        let rig = Self::created(options);
        rig.connect(|_| ());
        rig
    }

    pub fn new() -> Self {
        Self::with(&options(|_| ()))
    }

    pub fn connect(&self, change: impl Fn(&mut ModifyQp)) {
        for state in [qp_state::INIT, qp_state::RTR, qp_state::RTS] {
            self.modify(state, &change).unwrap();
        }
    }

    pub fn reg_mr(&self, change: impl FnOnce(&mut uverbs::RegMr)) -> Result<uverbs::RegMrResp> {
        let (start, pd_handle) = (self.data.address(0), self.pd);
        let mut request = uverbs::RegMr {
            response: 0,
            start,
            length: 8192,
            hca_va: 0,
            pd_handle,
            access_flags: RIGHTS,
        };
        change(&mut request);
        self.node.command(cmd::REG_MR, &request)
    }

    pub fn cq_data(&self) -> mlx5::CreateCq {
        mlx5::CreateCq {
            buf_addr: self.rings.address(CQ_RING),
            db_addr: self.rings.address(CQ_RECORD),
            cqe_size: 64,
            flags: mlx5::cq_flag::UAR_PAGE_INDEX,
            uar_page_index: self.uar_id as u16,
            ..Default::default()
        }
    }

    pub fn create_cq(
        &self,
        change: impl FnOnce(&mut uverbs::CreateCq, &mut mlx5::CreateCq),
    ) -> Result<(uverbs::CreateCqResp, mlx5::CreateCqResp)> {
        let (cqe, comp_channel) = (CQES - 1, self.channel.as_raw_fd());
        let mut core =
            uverbs::CreateCq { user_handle: CQ_NAME, cqe, comp_channel, ..Default::default() };
        let mut vendor = self.cq_data();
        change(&mut core, &mut vendor);
        self.node.vendor(cmd::CREATE_CQ, &core, &vendor)
    }

    pub fn qp_data(&self) -> mlx5::CreateQp {
        mlx5::CreateQp {
            buf_addr: self.rings.address(0),
            db_addr: self.rings.address(QP_RECORD),
            sq_wqe_count: BLOCKS.into(),
            rq_wqe_count: RECEIVES.into(),
            rq_wqe_shift: 5,
            flags: mlx5::qp_flag::UAR_PAGE_INDEX,
            uidx: if self.context.cqe_version == 1 { UIDX } else { mlx5::DEFAULT_UIDX },
            bfreg_index: self.uar_id,
            ..Default::default()
        }
    }

    pub fn create_qp(
        &self,
        change: impl FnOnce(&mut uverbs::CreateQp, &mut mlx5::CreateQp),
    ) -> Result<uverbs::CreateQpResp> {
        let mut core = uverbs::CreateQp {
            user_handle: QP_NAME,
            pd_handle: self.pd,
            send_cq_handle: self.cq,
            recv_cq_handle: self.cq,
            max_recv_wr: RECEIVES.into(),
            qp_type: qp_type::RC,
            ..Default::default()
        };
        let mut vendor = self.qp_data();
        change(&mut core, &mut vendor);
        self.node.vendor(cmd::CREATE_QP, &core, &vendor).map(|(core, ())| core)
    }

    pub fn modify(&self, qp_state: u8, change: impl FnOnce(&mut ModifyQp)) -> Result<()> {
        self.node.modify(&self.qp, qp_state, change)
    }

    pub fn query(&self) -> uverbs::QueryQpResp {
        let request = uverbs::QueryQp { qp_handle: self.qp.qp_handle, ..Default::default() };
        self.node.command(cmd::QUERY_QP, &request).unwrap()
    }

    /// A data segment. The region's iova is 0, so addresses are offsets into `data`.
    pub fn local(&self, offset: u64, len: u32) -> [u8; 16] {
        transmute!(DataSeg {
            byte_count: len.into(),
            lkey: self.mr.lkey.into(),
            addr: offset.into()
        })
    }

    pub fn remote(&self, offset: u64) -> [u8; 16] {
        transmute!(RaddrSeg { raddr: offset.into(), rkey: self.mr.rkey.into(), reserved: 0.into() })
    }

    /// The next send entry, signalled.
    pub fn entry(&self, opcode: u8, segments: &[[u8; 16]]) -> Vec<u8> {
        let control = CtrlSeg {
            opmod_idx_opcode: (u32::from(self.posted) << 8 | u32::from(opcode)).into(),
            qpn_ds: (self.qp.qpn << 8 | (1 + segments.len() as u32)).into(),
            fm_ce_se: ctrl::CQ_UPDATE,
            imm: 0x0102_0304.into(),
            ..Default::default()
        };
        [control.as_bytes(), segments.as_bytes()].concat()
    }

    /// Puts an entry in the ring and counts it in the record.
    pub fn write(&mut self, entry: &[u8]) {
        for block in entry.chunks(64) {
            self.rings.put(SEND_RING + usize::from(self.posted % BLOCKS) * 64, block);
            self.posted = self.posted.wrapping_add(1);
        }
        self.rings.put(QP_RECORD + 4, &u32::from(self.posted).to_be());
    }

    pub fn store(&self, register: usize, bytes: &[u8]) {
        self.uar.put(register, bytes);
        let observer = self.node.kernel.observer().unwrap();
        observer.stored(self.uar_offset + register as u64, self.uar.get(register), bytes.len());
    }

    pub fn post_raw(&mut self, entry: &[u8]) {
        self.write(entry);
        self.store(mlx5::BF_OFFSET, &entry[..8]);
    }

    pub fn post(&mut self, opcode: u8, segments: &[[u8; 16]]) {
        self.post_raw(&self.entry(opcode, segments));
    }

    pub fn post_recv(&mut self, segments: [[u8; 16]; 2]) {
        self.rings.put(usize::from(self.receives % RECEIVES) * 32, &segments);
        self.receives += 1;
        self.rings.put(QP_RECORD, &u32::from(self.receives).to_be());
    }

    pub fn arm(&self, events: u32, solicited_only: bool) {
        let request = mlx5::cq_arm(events, solicited_only, self.polled).to_be();
        self.rings.put(CQ_RECORD + 4, &request);
        self.store(mlx5::CQ_DOORBELL, [request, self.cqn.to_be()].as_bytes());
    }

    pub fn until<T>(&self, ready: impl FnMut() -> Option<T>) -> T {
        self.node.until(ready)
    }

    /// The entry at this count, if it has been written.
    pub fn peek(&self, index: u32) -> Option<Cqe64> {
        let cqe: Cqe64 = self.rings.get(CQ_RING + (index % CQES) as usize * 64);
        let ours = u32::from(cqe.op_own & mlx5::CQE_OWNER_MASK) == index / CQES % 2;
        (ours && cqe.op_own >> 4 != cqe_opcode::INVALID).then_some(cqe)
    }

    pub fn poll(&mut self) -> Cqe64 {
        let cqe = self.until(|| self.peek(self.polled));
        self.polled += 1;
        self.rings.put(CQ_RECORD, &self.polled.to_be());
        cqe
    }

    /// Takes an entry, and returns its syndrome if it has one.
    pub fn outcome(&mut self) -> Option<u8> {
        let cqe: ErrCqe = transmute!(self.poll());
        matches!(cqe.op_own >> 4, cqe_opcode::REQ_ERR | cqe_opcode::RESP_ERR)
            .then_some(cqe.syndrome)
    }

    pub fn event(&self) -> Option<(u64, u32)> {
        next::<uverbs::AsyncEventDesc>(&self.events).map(|event| (event.element, event.event_type))
    }

    pub fn notification(&self) -> Option<u64> {
        next(&self.channel)
    }
}
