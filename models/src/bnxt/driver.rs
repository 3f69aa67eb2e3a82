//! The commands of `bnxt_re`, with its checks.

use std::fmt::Debug;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellpull_hw_specs::bnxt::{
    AVID_OFFSET, CQ_TOGGLE_PAGE_SUPPORT, CqBase, CqReq, CqResp, PdResp, QpReq, QpResp, ResizeCqReq,
    SLOT, SRQ_TOGGLE_PAGE_SUPPORT, SrqReq, SrqResp, UctxReq, UctxResp, uctx_mask, uctx_support,
    wqe_mode,
};
use bellpull_hw_specs::roce::DEFAULT_PKEY;
use bellpull_hw_specs::uverbs::{
    QpCap, QpDest, QueryDeviceResp, QueryPortResp, QueryQpResp, access, atomic_cap, driver_id, mtu,
    qp_mask, qp_state, srq_mask,
};
use bellpull_providers::seam::Protection;
use bellpull_roce::{Path, Route};
use nix::errno::Errno::{EFAULT, EINVAL, EIO, ENOENT, ENOMEM, EOPNOTSUPP};

use super::ah::Ahs;
use super::cq::{self, Cq};
use super::doorbell::{Doorbell, Toggle};
use super::pacing::Fifo;
use super::pages::{self, Grants, Page};
use super::qp::{self, Qp};
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use super::sizes::{Ring, Terms, entry_size};
use super::srq::{self, MAX_SRQS, Srq, Srqs};
use super::table::Table;
use super::{FIRMWARE_VERSION, Generation, MAX_MR_SIZE, MAX_QPS, MAX_READS, STATIC_SGES, VENDOR};
use crate::ModelOptions;
use crate::nic::{Alarm, Dma, Nic, SharedQueue};
use crate::quota::{Allocation, Counted, ObjectQuotas, Quota};
use crate::user::{MALFORMED, Result, page_size, refuse, require};
use crate::uverbs::{
    Bundle, CqInit, Driver, Method, PORT_NUMBER, Port, QpInit, Spec, SrqInit, Store, Udata,
};

const MAX_AHS: u32 = 1 << 16;

/// A Thor or Thor2 without push.
#[derive(Debug)]
pub(crate) struct Bnxt {
    generation: Generation,
    chip: u16,
    msn_table: bool,
    /// Whether it plays a kernel before Linux 6.11.
    hidden_msn_table: bool,
    pacing: bool,
    seed: u64,
    objects: ObjectQuotas,
    ahs: Ahs,
    max_ahs: u32,
    doorbell_pages: Quota,
    contexts: AtomicU32,
}

#[derive(Debug)]
pub(crate) struct Context {
    node: Arc<std::fs::File>,
    terms: Terms,
    /// Where the id of its latest address handle is left.
    shared_page: Page,
    /// The number of its doorbell page, among the device's.
    pub(super) dpi: u32,
    /// The page itself, which comes with the first protection domain and stays until the close.
    doorbell_page: Option<Allocation>,
    pub(super) grants: Grants,
    pub(super) fifo: Option<Fifo>,
    pub(super) srqs: Srqs,
}

impl Bnxt {
    pub(crate) fn new(generation: Generation, options: &ModelOptions) -> Self {
        Self {
            generation,
            chip: options.chip.unwrap_or(generation.chip),
            msn_table: generation.is_p7 || options.msn_table,
            hidden_msn_table: options.hidden_msn_table,
            pacing: options.pacing,
            seed: options.seed,
            objects: ObjectQuotas::new([MAX_QPS, 1 << 17, 1 << 18], options.objects),
            ahs: Ahs::default(),
            max_ahs: options.objects.unwrap_or(u32::MAX).min(MAX_AHS),
            doorbell_pages: Quota::new(options.doorbell_pages.unwrap_or(u32::MAX)),
            contexts: AtomicU32::new(1),
        }
    }
}

fn flag(bit: u64, set: bool) -> u64 {
    if set { bit } else { 0 }
}

/// Pins whole pages for a ring. Linux accepts any address, and gives the NIC only the pages.
fn pin_ring(udata: Udata<'_>, address: u64, len: usize) -> Result<Dma> {
    let len = (len as u64).next_multiple_of(page_size());
    let ring = udata.caller.pin(address, len, Protection::ReadWrite)?;
    if !address.is_multiple_of(page_size()) {
        crate::log!(ERROR, "the NIC would take the ring at {address:#x} to start with its page");
        return Err(EINVAL);
    }
    Ok(ring.into())
}

impl Driver for Bnxt {
    const ID: u32 = driver_id::BNXT_RE;
    const METHODS: &'static [Method<Self>] = pages::METHODS;
    const CQ_ATTRIBUTES: &'static [Spec] = &[];
    /// That is how the library says that it has left the ring from before a resize.
    const TAKES_POLL_CQ: bool = true;
    const BELIEVES_CUR_STATE: bool = false;

    type Rings = Qp;
    type Context = Context;

    fn attributes(&self) -> QueryDeviceResp {
        const CURR_QP_STATE_MOD: u32 = 1 << 7;
        const PORT_ACTIVE_EVENT: u32 = 1 << 10;
        const SYS_IMAGE_GUID: u32 = 1 << 11;
        const RC_RNR_NAK_GEN: u32 = 1 << 12;
        let Generation { chip, max_wqes, max_sges, max_cqes, .. } = self.generation;
        QueryDeviceResp {
            fw_ver: u32::from_le_bytes(FIRMWARE_VERSION).into(),
            max_mr_size: MAX_MR_SIZE,
            page_size_cap: 0x7fff_f000,
            vendor_id: VENDOR.into(),
            vendor_part_id: chip.into(),
            max_qp: self.objects.qps.total,
            max_qp_wr: max_wqes,
            device_cap_flags: CURR_QP_STATE_MOD
                | PORT_ACTIVE_EVENT
                | SYS_IMAGE_GUID
                | RC_RNR_NAK_GEN,
            max_sge: max_sges,
            max_sge_rd: max_sges,
            max_cq: self.objects.cqs.total,
            max_cqe: max_cqes,
            max_mr: self.objects.mrs.total,
            max_pd: 1 << 16,
            max_qp_rd_atom: MAX_READS.into(),
            max_qp_init_rd_atom: MAX_READS.into(),
            max_ah: self.max_ahs,
            max_srq: MAX_SRQS,
            max_srq_wr: max_wqes,
            max_srq_sge: STATIC_SGES,
            atomic_cap: atomic_cap::GLOB,
            max_pkeys: 1,
            local_ca_ack_delay: 16,
            ..QueryDeviceResp::default()
        }
    }

    fn query_port(response: &mut QueryPortResp) {
        const REINIT_SUP: u32 = 1 << 18;
        const DEVICE_MGMT_SUP: u32 = 1 << 19;
        const VENDOR_CLASS_SUP: u32 = 1 << 20;
        response.port_cap_flags |= REINIT_SUP | DEVICE_MGMT_SUP | VENDOR_CLASS_SUP;
        response.max_vl_num = 4;
    }

    fn sysfs(&self, path: &str) -> Result<String> {
        Ok(match path {
            "hca_type" | "node_desc" => self.generation.name.into(),
            "hw_rev" | "device/vendor" => format!("{VENDOR:#x}"),
            "device/device" => format!("{:#x}", self.generation.chip),
            "device/numa_node" => "-1".into(),
            _ => return Err(ENOENT),
        })
    }

    fn query_device(&self, _: Udata<'_>) -> Result<()> {
        Ok(())
    }

    fn alloc_context(&self, node: &Arc<std::fs::File>, udata: Udata<'_>) -> Result<Context> {
        let Self { generation, msn_table, hidden_msn_table, pacing, .. } = *self;
        let whole = udata.input.len() >= size_of::<UctxReq>();
        let asks = |bit| whole && udata.request::<UctxReq>().comp_mask & bit != 0;
        let terms = Terms {
            generation,
            exact_depths: asks(uctx_support::POW2_SUPPORT),
            variable: asks(uctx_support::VAR_WQE_SUPPORT) && generation.is_p7 && !hidden_msn_table,
            msn_table,
            in_kernel: false,
        };
        const REVISION_AND_METAL: u32 = 0x0101 << 16;
        let response = UctxResp {
            max_qp: MAX_QPS,
            pg_size: page_size() as u32,
            cqe_sz: size_of::<CqBase>() as u32,
            max_cqd: generation.max_cqes,
            comp_mask: uctx_mask::HAVE_CCTX
                | flag(uctx_mask::HAVE_MODE, asks(uctx_support::VAR_WQE_SUPPORT))
                | flag(uctx_mask::DBR_PACING_ENABLED, pacing)
                | flag(uctx_mask::POW2_DISABLED, terms.exact_depths)
                | flag(uctx_mask::MSN_TABLE_ENABLED, msn_table && !hidden_msn_table),
            chip_id0: REVISION_AND_METAL | u32::from(self.chip),
            mode: if terms.variable { wqe_mode::VARIABLE } else { wqe_mode::STATIC },
            ..UctxResp::default()
        };
        udata.output.write(0, &response);

        let page = |number| Page { node: node.clone(), number };
        let fifo = pacing.then(|| {
            Fifo::new(page(pages::PACING_DATA), page(pages::FIFO_REGISTERS), generation.fifo_depth)
        });
        let dpi = self.contexts.fetch_add(1, Relaxed);
        let grants = Grants::default();
        Ok(Context {
            node: node.clone(),
            terms,
            shared_page: page(pages::SHARED),
            dpi,
            doorbell_page: None,
            grants,
            fifo,
            srqs: Srqs::default(),
        })
    }

    /// `__bnxt_qplib_rcfw_send_message` makes EIO of every refusal by the firmware.
    fn allocate(&self, kind: Counted) -> Result<Allocation> {
        self.objects.allocate(kind, EIO)
    }

    fn alloc_pd(&self, context: &mut Context, pdid: u32, udata: Udata<'_>) -> Result<()> {
        if context.doorbell_page.is_none() {
            let none_left = || refuse(ENOMEM, "the card has no doorbell page left");
            context.doorbell_page = Some(self.doorbell_pages.allocate().ok_or_else(none_left)?);
        }
        context.grants.add(pages::DOORBELL);
        let dbr = pages::offset_of(pages::DOORBELL).into();
        udata.output.write(0, &PdResp { pdid, dpi: context.dpi, dbr });
        Ok(())
    }

    fn create_cq(
        &self,
        context: &mut Context,
        init: CqInit,
        call: &Bundle<'_>,
    ) -> Result<(Cq, u32)> {
        let (CqInit { cqn, cqe, flags, channel, .. }, udata) = (init, call.udata());
        require(flags == 0, EOPNOTSUPP, "bnxt_re has no CQ flags")?;
        let entries = context.terms.completion_entries(cqe)?;
        require(udata.input.len() >= offset_of!(CqReq, comp_mask), EFAULT, MALFORMED)?;
        let len = entries as usize * size_of::<CqBase>();
        let ring = pin_ring(udata, udata.request::<CqReq>().cq_va, len)?.part(0, len);

        let page = || Page { node: context.node.clone(), number: pages::TOGGLES + cqn };
        let toggle = if self.generation.is_p7 { Toggle::OnPage(page()) } else { Toggle::Absent };
        let response = CqResp {
            cqid: cqn,
            phase: Cq::FIRST_PHASE.into(),
            comp_mask: flag(CQ_TOGGLE_PAGE_SUPPORT, self.generation.is_p7),
            ..CqResp::default()
        };
        udata.output.write(0, &response);
        let cq = cq::Context { cqn, ring, dpi: context.dpi, toggle };
        Ok((Cq::new(cq, Alarm::new(channel), self.seed), entries))
    }

    fn resize_cq(context: &Context, cq: &mut Cq, cqe: u32, udata: Udata<'_>) -> Result<u32> {
        let entries = context.terms.completion_entries(cqe)?;
        require(udata.input.len() >= size_of::<ResizeCqReq>(), EFAULT, MALFORMED)?;
        let len = entries as usize * size_of::<CqBase>();
        cq.resize(pin_ring(udata, udata.request::<ResizeCqReq>().cq_va, len)?.part(0, len))?;
        Ok(entries)
    }

    fn create_ah(
        &self,
        context: &Context,
        pdn: u32,
        path: &Path,
        _: Udata<'_>,
    ) -> Result<Box<dyn Debug + Send>> {
        // The firmware does not keep the flow label.
        let route = Route::from(&Path { source_port: None, ..*path });
        let ah = self.ahs.add(pdn, route, self.max_ahs);
        let ah =
            ah.ok_or_else(|| refuse(EIO, "the card has no room for another address handle"))?;
        context.shared_page.write(AVID_OFFSET, &ah.id);
        Ok(Box::new(ah))
    }

    fn create_srq(
        &self,
        context: &mut Context,
        init: SrqInit,
        udata: Udata<'_>,
    ) -> Result<(Arc<dyn SharedQueue>, u32)> {
        let SrqInit { pdn, max_wr, max_sge, events } = init;
        let size = context.terms.shared_ring(max_wr, max_sge)?;
        require(udata.input.len() >= size_of::<SrqReq>(), EFAULT, MALFORMED)?;
        let ring = pin_ring(udata, udata.request::<SrqReq>().srqva, size.pinned)?;
        // Older libraries have room for the id alone, and the kernel writes beyond it.
        require(udata.output.len() > 0, EFAULT, MALFORMED)?;
        let srqid =
            context.srqs.free_id().ok_or_else(|| refuse(EIO, "the card has no SRQ left"))?;

        let page = || Page { node: context.node.clone(), number: pages::SRQ_TOGGLES + srqid };
        let toggle = if self.generation.is_p7 { Toggle::OnPage(page()) } else { Toggle::Absent };
        let comp_mask = flag(SRQ_TOGGLE_PAGE_SUPPORT, self.generation.is_p7);
        udata.output.write(0, &SrqResp { srqid, rsvd: 0, comp_mask });
        // A query reports the ring's depth, and this command what was asked for.
        let dpi = context.dpi;
        let srq = srq::Context { srqid, dpi, pdn, max_wr: size.depth, max_sge, toggle, events };
        Ok((context.srqs.add(Srq::new(srq, ReceiveQueue::new(size, ring))), max_wr))
    }

    fn check_srq_mask(mask: u32) -> Result<()> {
        require(mask == srq_mask::LIMIT, EINVAL, "attr_mask must be IBV_SRQ_LIMIT alone")
    }

    fn create_qp(
        &self,
        context: &mut Context,
        cap: &mut QpCap,
        QpInit { pdn, has_srq, signals_all, router }: QpInit,
        udata: Udata<'_>,
    ) -> Result<Qp> {
        let (request, terms): (QpReq, _) = (udata.request(), context.terms);
        let [send, receive] = terms.rings(cap, request.sq_slots)?;
        let receive = if has_srq { Ring::exact(1, entry_size(0)) } else { receive };
        // Datagrams are never sent again, so the kernel pins no table for them.
        let send = if router.is_some() { send.without_table() } else { send };
        let send_ring = pin_ring(udata, request.qpsva, send.pinned)?;
        // The NIC is told a rounded count of slots, and its firmware misses the pages for them.
        let used = send.len() + if router.is_some() { 0 } else { Table::len(terms, send) };
        require(used <= send_ring.len(), EIO, "sq_slots is rounded up beyond the pinned pages")?;
        // With a shared queue, the kernel does not look at the receive ring's address.
        let receive_ring = match has_srq {
            true => send_ring.part(0, 0),
            false => pin_ring(udata, request.qprva, receive.pinned)?,
        };
        let (sends, receives) =
            (SendQueue::new(terms, send, send_ring), ReceiveQueue::new(receive, receive_ring));
        require(udata.output.len() >= size_of::<QpResp>(), EFAULT, MALFORMED)?;

        if !terms.variable && cap.max_inline_data > 0 {
            cap.max_inline_data = STATIC_SGES * SLOT as u32;
        }
        let cap = qp::Capacities {
            max_send_wr: if terms.variable { request.sq_slots } else { send.depth },
            max_send_sge: if terms.variable { cap.max_send_sge } else { STATIC_SGES },
            max_recv_wr: if has_srq { 0 } else { receive.depth },
            max_recv_sge: if has_srq { 0 } else { cap.max_recv_sge },
            max_inline_data: cap.max_inline_data,
        };
        let qp = qp::Context {
            handle: request.qp_handle,
            dpi: context.dpi,
            cap,
            pdn,
            ahs: router.map(|_| self.ahs.clone()),
            signals_all,
            ..qp::Context::default()
        };
        Ok(Qp::new(qp, sends, receives))
    }

    fn created_qp(qpid: u32, udata: Udata<'_>) {
        udata.output.write(0, &QpResp { qpid, rsvd: 0 });
    }

    fn modify_qp(
        &self,
        port: &Port,
        mask: u32,
        next: &mut QueryQpResp,
        _: Udata<'_>,
    ) -> Result<()> {
        let sets = |bit| mask & bit != 0;
        require(next.qp_state != qp_state::SQD, EOPNOTSUPP, "the model has no SQD state")?;
        // Whatever the index, the kernel gives the firmware the default key.
        next.pkey_index = 0;
        if sets(qp_mask::PATH_MTU) {
            match next.path_mtu {
                code @ mtu::MTU_256..=mtu::MTU_4096 => {
                    require(code <= port.active_mtu, EINVAL, "the MTU is above the port's")?;
                }
                // `__from_ib_mtu` has this for a code that is no MTU.
                _ => next.path_mtu = mtu::MTU_2048,
            }
        }
        require(
            next.max_dest_rd_atomic <= MAX_READS,
            EINVAL,
            "the read depth is above max_qp_rd_atom",
        )?;
        if sets(qp_mask::MAX_DEST_RD_ATOMIC) {
            next.max_dest_rd_atomic = next.max_dest_rd_atomic.max(1);
        }
        if sets(qp_mask::MAX_QP_RD_ATOMIC) {
            next.max_rd_atomic = next.max_rd_atomic.clamp(1, MAX_READS);
        }
        if sets(qp_mask::ACCESS_FLAGS) {
            next.qp_access_flags |=
                access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ;
        }
        // On this chip the label chooses no UDP source port, so the model drops it.
        next.dest.flow_label = 0;
        Ok(())
    }

    /// As `bnxt_re_query_qp`, which leaves some fields out and gets two wrong: it gives the key for
    /// its index, and shifts the MTU's code so far that each reads as 256.
    fn query_qp(qp: &Qp, _: &Port, response: &mut QueryQpResp) {
        let QpDest { dgid, sgid_index, hop_limit, traffic_class, .. } = response.dest;
        *response = QueryQpResp {
            dest: QpDest {
                dgid,
                sgid_index,
                hop_limit,
                traffic_class,
                is_global: 1,
                ..QpDest::default()
            },
            qp_access_flags: response.qp_access_flags & (access::HUGETLB - 1),
            pkey_index: if response.qp_state == qp_state::RESET { 0 } else { DEFAULT_PKEY },
            path_mtu: mtu::MTU_256,
            port_num: PORT_NUMBER,
            cur_qp_state: qp_state::RESET,
            path_mig_state: 0,
            sq_sig_all: 0,
            ..*response
        };
        qp::Capacities {
            max_send_wr: response.max_send_wr,
            max_recv_wr: response.max_recv_wr,
            max_send_sge: response.max_send_sge,
            max_recv_sge: response.max_recv_sge,
            max_inline_data: response.max_inline_data,
        } = qp.context.cap;
    }

    fn mmap(context: &Context, offset: u64, len: u64, protection: Protection) -> Result<()> {
        context.grants.mmap(offset, len, protection)
    }

    fn stored(context: &Context, nic: &Nic<Qp>, Store { offset, bytes }: Store<'_>) {
        let word = bytes.try_into().ok().filter(|_| offset == pages::offset_of(pages::DOORBELL));
        let Some(word) = word.map(u64::from_le_bytes) else {
            return crate::log!(
                ERROR,
                "a store of {} bytes at {offset:#x} is no doorbell",
                bytes.len()
            );
        };
        if context.fifo.as_ref().is_some_and(|fifo| !fifo.admit()) {
            return crate::log!(
                ERROR,
                "doorbell {word:#x} is lost: the FIFO is full, and it was not paced"
            );
        }
        Doorbell { word, dpi: context.dpi }.deliver(
            nic,
            &context.srqs,
            context.terms.generation.is_p7,
        );
    }
}
