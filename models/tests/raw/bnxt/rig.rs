//! The least of a bnxt driver: one queue pair, connected to itself, and one completion queue.

use std::fs::File;
use std::os::fd::AsRawFd;

use bellpull_hw_specs::bnxt::{
    self, CqBase, CqReqEntry, MsnSearch, PsnSearchExt, RdmaHdr, RecvHdr, Sge, cqe_type, db_type,
    uctx_mask, uctx_support, wqe_flag, wqe_mode, wqe_type,
};
use bellpull_hw_specs::uverbs::{self, cmd, qp_state, qp_type};
use bellpull_models::{Model, ModelOptions};
use bellpull_providers::seam::Protection;
use zerocopy::{IntoBytes, transmute};

use crate::node::{Node, Pages, RIGHTS, Result, event_file, next, options};

pub const CHIPS: [Model; 2] = [Model::BnxtP5, Model::BnxtP7];
pub const HANDLE: u64 = 0x1122_3344_5566_7788;
pub const CQ_NAME: u64 = 0xc0;
pub const QP_NAME: u64 = 0x90;
/// What is asked for. The rings are deeper, and none by a power of two.
pub const CQES: u32 = 16;
pub const SENDS: u32 = 8;
const RECEIVES: u32 = 4;
const SQ_SLOTS: u32 = 768;
/// Two packets before the wrap.
pub const FIRST_PSN: u32 = 0xff_fffe;

/// A row of the retransmission table: where an entry starts, its first PSN and the next entry's.
pub type Row = (u32, u32, u32);

pub struct Rig {
    pub node: Node,
    events: File,
    channel: File,
    pub context: bnxt::UctxResp,
    pub send_ring: Pages,
    pub receive_ring: Pages,
    cq_ring: Pages,
    pub data: Pages,
    pub pd: u32,
    doorbell: (Pages, u64),
    pub key: u32,
    pub cq: (uverbs::CreateCqResp, bnxt::CqResp),
    pub qp: uverbs::CreateQpResp,
    /// None of these wraps. `tail` is in the doorbell's unit.
    pub tail: u32,
    entries: u32,
    psn: u32,
    receives: u32,
    pub polled: u32,
}

impl Rig {
    pub fn new(model: Model) -> Self {
        Self::with(model, &options(|_| ()))
    }

    pub fn with(model: Model, options: &ModelOptions) -> Self {
        let node = Node::of(model, options);
        let comp_mask = uctx_support::POW2_SUPPORT | uctx_support::VAR_WQE_SUPPORT;
        let (core, context): (uverbs::GetContextResp, _) =
            node.vendor(cmd::GET_CONTEXT, &0_u64, &bnxt::UctxReq { comp_mask }).unwrap();
        let (pd, vendor): (_, bnxt::PdResp) = node.vendor(cmd::ALLOC_PD, &0_u64, &()).unwrap();
        let page = node.kernel.map(vendor.dbr.get(), 8, Protection::ReadWrite).unwrap();
        let [send_ring, receive_ring, cq_ring, data] = [(); 4].map(|()| Pages::new(1 << 16));
        let start = data.address(0);
        let region = uverbs::RegMr {
            start,
            length: 1 << 16,
            pd_handle: pd,
            access_flags: RIGHTS,
            ..Default::default()
        };
        let mut rig = Self {
            events: event_file(core.async_fd),
            channel: event_file(node.command(cmd::CREATE_COMP_CHANNEL, &0_u64).unwrap()),
            context,
            send_ring,
            receive_ring,
            cq_ring,
            data,
            pd,
            doorbell: (Pages(page), vendor.dbr.get()),
            key: node.command::<uverbs::RegMrResp>(cmd::REG_MR, &region).unwrap().lkey,
            cq: Default::default(),
            qp: Default::default(),
            tail: 0,
            entries: 0,
            psn: FIRST_PSN,
            receives: 0,
            polled: 0,
            node,
        };
        let comp_channel = rig.channel.as_raw_fd();
        let core = uverbs::CreateCq {
            user_handle: CQ_NAME,
            cqe: CQES,
            comp_channel,
            ..Default::default()
        };
        let vendor = bnxt::CqReq { cq_va: rig.cq_ring.address(0), ..Default::default() };
        rig.cq = rig.node.vendor(cmd::CREATE_CQ, &core, &vendor).unwrap();
        rig.qp = rig.create_qp(|_, _| ()).unwrap();
        rig.connect();
        rig
    }

    /// Connects its queue pair to itself.
    pub fn connect(&self) {
        for state in [qp_state::INIT, qp_state::RTR, qp_state::RTS] {
            let psns = |it: &mut uverbs::ModifyQp| {
                (it.sq_psn, it.rq_psn, it.rnr_retry) = (FIRST_PSN, FIRST_PSN, 7);
            };
            self.node.modify(&self.qp, state, psns).unwrap();
        }
    }

    pub fn create_qp(
        &self,
        change: impl FnOnce(&mut uverbs::CreateQp, &mut bnxt::QpReq),
    ) -> Result<uverbs::CreateQpResp> {
        let mut core = uverbs::CreateQp {
            user_handle: QP_NAME,
            pd_handle: self.pd,
            send_cq_handle: self.cq.0.cq_handle,
            recv_cq_handle: self.cq.0.cq_handle,
            max_send_wr: SENDS,
            max_recv_wr: RECEIVES,
            max_recv_sge: 1,
            qp_type: qp_type::RC,
            ..Default::default()
        };
        let mut vendor = bnxt::QpReq {
            qpsva: self.send_ring.address(0),
            qprva: self.receive_ring.address(0),
            qp_handle: HANDLE,
            sq_slots: SQ_SLOTS,
            ..Default::default()
        };
        change(&mut core, &mut vendor);
        let (core, vendor): (uverbs::CreateQpResp, bnxt::QpResp) =
            self.node.vendor(cmd::CREATE_QP, &core, &vendor)?;
        assert_eq!(core.qpn, vendor.qpid);
        Ok(core)
    }

    pub fn is_variable(&self) -> bool {
        self.context.mode == wqe_mode::VARIABLE
    }

    /// The send ring's depth in the doorbell's unit, and that unit in slots.
    pub fn send_size(&self) -> (u32, u32) {
        if self.is_variable() { (SQ_SLOTS, 1) } else { (SENDS + 129, 8) }
    }

    /// The region's iova is 0, so addresses are offsets into `data`.
    pub fn sge(&self, offset: u64, len: u32) -> [u8; 16] {
        transmute!(Sge { va_or_pa: offset.into(), l_key: self.key.into(), size: len.into() })
    }

    /// A signalled entry's header, less its size.
    pub fn header(&self, wqe_type: u8, remote: u64, len: u32) -> RdmaHdr {
        RdmaHdr {
            wqe_type,
            flags: wqe_flag::SIGNAL_COMP,
            imm_data: 0x0102_0304.into(),
            length: len.into(),
            remote_va: remote.into(),
            remote_key: self.key.into(),
            ..Default::default()
        }
    }

    /// Puts an entry in the ring, and in the table the row that `spoil` leaves.
    pub fn write_with(&mut self, header: RdmaHdr, body: &[u8], spoil: impl FnOnce(&mut Row)) {
        let (depth, unit) = self.send_size();
        let slots = 2 + body.len().div_ceil(16) as u32;
        let entry = [RdmaHdr { wqe_size: slots as u8, ..header }.as_bytes(), body].concat();
        for (slot, bytes) in (self.tail * unit..).zip(entry.chunks(16)) {
            self.send_ring.put((slot % (depth * unit)) as usize * 16, bytes);
        }

        let atomic = matches!(header.wqe_type, wqe_type::ATOMIC_FA | wqe_type::ATOMIC_CS);
        let packets = if atomic { 1 } else { header.length.get().div_ceil(1024).max(1) };
        let mut row = (self.tail % depth, self.psn, self.psn + packets);
        spoil(&mut row);
        let ((index, first, next), table) = (row, (depth * unit) as usize * 16);
        if self.context.comp_mask & uctx_mask::MSN_TABLE_ENABLED != 0 {
            let rows = depth.next_power_of_two() / if self.is_variable() { 2 } else { 1 };
            let at = table + (self.entries % rows) as usize * 8;
            self.send_ring.put(at, &MsnSearch::new(index as u16, first, next));
        } else {
            let (opcode_start_psn, flags_next_psn) = (first.into(), next.into());
            let row = PsnSearchExt { opcode_start_psn, flags_next_psn, ..Default::default() };
            self.send_ring.put(table + index as usize * 16, &row);
        }
        self.tail += slots.div_ceil(unit);
        self.entries += 1;
        self.psn += packets;
    }

    pub fn write(&mut self, header: RdmaHdr, body: &[u8]) {
        self.write_with(header, body, |_| ());
    }

    pub fn store(&self, doorbell: u64) {
        let (page, offset) = &self.doorbell;
        page.put(0, &doorbell.to_le());
        self.node.kernel.observer().unwrap().stored(*offset, page.get(0), 8);
    }

    fn doorbell(kind: u8, xid: u32, count: u32, depth: u32) -> u64 {
        let epoch = u64::from(count / depth % 2) * bnxt::DB_EPOCH;
        bnxt::doorbell(kind, xid) | epoch | u64::from(count % depth)
    }

    pub fn send_doorbell(&self) -> u64 {
        Self::doorbell(db_type::SQ, self.qp.qpn, self.tail, self.send_size().0)
    }

    pub fn receive_doorbell(&self) -> u64 {
        Self::doorbell(db_type::RQ, self.qp.qpn, self.receives, RECEIVES + 1)
    }

    pub fn cq_doorbell(&self, kind: u8) -> u64 {
        Self::doorbell(kind, self.cq.1.cqid, self.polled, CQES + 1)
    }

    pub fn ring(&self) {
        self.store(self.send_doorbell());
    }

    pub fn post(&mut self, header: RdmaHdr, body: &[u8]) {
        self.write(header, body);
        self.ring();
    }

    /// Writes no bytes, which always succeeds.
    pub fn post_empty(&mut self) {
        self.post(self.header(wqe_type::RDMA_WRITE, 0, 0), &[]);
    }

    /// Its id is its ordinal number.
    pub fn post_recv(&mut self, sges: &[[u8; 16]]) {
        let header = RecvHdr {
            wqe_type: wqe_type::RECV,
            wqe_size: 2 + sges.len() as u8,
            wr_id: [self.receives.into(), 0.into()],
            ..Default::default()
        };
        let stride = if self.is_variable() { 48 } else { 128 };
        let at = (self.receives % (RECEIVES + 1)) as usize * stride;
        self.receive_ring.put(at, &[header.as_bytes(), sges.as_bytes()].concat()[..]);
        self.receives += 1;
        self.store(self.receive_doorbell());
    }

    /// The entry at this count, if it has been written.
    pub fn peek(&self, count: u32) -> Option<CqBase> {
        let cqe: CqBase = self.cq_ring.get((count % (CQES + 1)) as usize * 32);
        let phase = self.cq.1.phase ^ (count / (CQES + 1) % 2);
        (u32::from(cqe.cqe_type_toggle & bnxt::CQE_PHASE) == phase).then_some(cqe)
    }

    /// Takes the next entry, which must be of this kind, and does not ring for it.
    #[track_caller]
    pub fn take(&mut self, kind: u8) -> CqBase {
        let cqe = self.node.until(|| self.peek(self.polled));
        assert_eq!(cqe.cqe_type_toggle & bnxt::CQE_TYPE_MASK, kind, "{cqe:?}");
        self.polled += 1;
        cqe
    }

    #[track_caller]
    pub fn poll(&mut self, kind: u8) -> CqBase {
        let cqe = self.take(kind);
        self.store(self.cq_doorbell(db_type::CQ));
        cqe
    }

    /// The status and `sq_cons_idx` of the next entry, which must be a send's.
    #[track_caller]
    pub fn sent(&mut self) -> (u8, u16) {
        let cqe: CqReqEntry = transmute!(self.poll(cqe_type::REQ));
        assert_eq!((cqe.qp_handle.get(), cqe.reserved16_1.get()), (HANDLE, 0));
        (cqe.status, cqe.sq_cons_idx.get())
    }

    /// Steps the model until nothing moves.
    pub fn settle(&self) {
        self.node.until(|| (!self.node.machine.step()).then_some(()));
    }

    pub fn event(&self) -> Option<(u64, u32)> {
        next::<uverbs::AsyncEventDesc>(&self.events).map(|event| (event.element, event.event_type))
    }

    pub fn notification(&self) -> Option<u64> {
        next(&self.channel)
    }
}
