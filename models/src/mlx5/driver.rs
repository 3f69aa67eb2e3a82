//! The commands of `mlx5_ib`, with its checks and its size formulas.

use std::fmt::Debug;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use bellpull_base::clock;
use bellpull_hw_specs::mlx5::{
    AV_GID_INDEX_SHIFT, AV_GRH, AllocPdResp, AllocUcontextReq, AllocUcontextResp, Av, CreateAhResp,
    CreateCq, CreateQp, CreateQpResp, CreateSrq, CreateSrqResp, DEFAULT_UIDX, ResizeCq, SEGMENT,
    SEND_WQE_BB, UAR_SIZE, attr, cq_flag, lib_cap, qp_flag,
};
use bellpull_hw_specs::uverbs::{
    self, QpCap, QpDest, QueryDeviceResp, QueryQpResp, access, atomic_cap, driver_id, mtu, qp_mask,
    qp_state,
};
use bellpull_providers::seam::Protection;
use bellpull_roce::Path;
use nix::errno::Errno::{EAGAIN, EFAULT, EINVAL, ENOENT, ENOMEM, EOPNOTSUPP};

use super::combiner::Combiner;
use super::cq::{self, Cq};
use super::qp::{self, Qp};
use super::srq::{self, Srq};
use super::uar::{self, BF_REG_SIZE, Uars};
use super::{
    MAX_CQ_SIZE, MAX_QP_SIZE, MAX_QPS, MAX_READS, MAX_RECV_WQE_SIZE, MAX_SEND_WQE_SIZE, Record, wqe,
};
use crate::ModelOptions;
use crate::nic::{Alarm, Dma, Nic, SharedQueue, mac_address, port_of_mac};
use crate::quota::{Allocation, Counted, ObjectQuotas, Quota};
use crate::user::{MALFORMED, Result, Span, decline, page_size, refuse, require};
use crate::uverbs::{
    Bundle, CqInit, Driver, Method, Port, QpInit, Router, Spec, SrqInit, Store, Udata, cleared,
};

/// The size of the card's P_Key table. A RoCE port shows only its first entry.
const MAX_PKEYS: u16 = 128;
const MAX_SRQS: u32 = 1 << 23;
/// How many UAR indices fit 16 bits, apart from the lowest, which the kernel keeps.
const UAR_INDICES: u32 = 0xff80;

/// A ConnectX-5 without DEVX, on-demand paging, a clock page or CQE compression.
#[derive(Debug)]
pub(crate) struct Mlx5 {
    is_roce: bool,
    pub(super) blueflame: bool,
    pub(super) broken_blueflame: bool,
    broken_inline: bool,
    cqe_version: u8,
    atomics: bool,
    wrapped_receive_counter: bool,
    seed: u64,
    /// When the clock that stamps completions read 0.
    powered_on: Instant,
    objects: ObjectQuotas,
    uars: Quota,
    first_uar_index: u32,
    uars_allocated: AtomicU32,
    shared_queues: AtomicU32,
}

#[derive(Debug)]
pub(crate) struct Context {
    cqe_version: u8,
    pub(super) uars: Uars,
    combiner: Combiner,
}

impl Mlx5 {
    pub(crate) fn new(options: &ModelOptions) -> Self {
        Self {
            is_roce: !options.infiniband,
            blueflame: options.write_combining,
            broken_blueflame: options.broken_blueflame,
            broken_inline: options.broken_inline,
            cqe_version: options.user_index.into(),
            atomics: options.atomics,
            wrapped_receive_counter: options.wrapped_receive_counter,
            seed: options.seed,
            powered_on: clock::now(),
            objects: ObjectQuotas::new([MAX_QPS, 1 << 24, 1 << 24], options.objects),
            uars: Quota::new(options.doorbell_pages.unwrap_or(UAR_INDICES)),
            first_uar_index: if options.high_uars { 0x1_0080 } else { 0x80 },
            uars_allocated: AtomicU32::new(0),
            shared_queues: AtomicU32::new(0),
        }
    }

    /// Takes one of the card's UARs, and returns its index. When none is left, the firmware's
    /// status "limits exceeded" becomes ENOMEM.
    pub(super) fn allocate_uar(&self) -> Result<(u32, Allocation)> {
        let allocation =
            self.uars.allocate().ok_or_else(|| refuse(ENOMEM, "the card has no UAR left"))?;
        let number = self.uars_allocated.fetch_add(1, Relaxed) % UAR_INDICES;
        Ok((self.first_uar_index + number, allocation))
    }
}

/// A ring may start anywhere in a page that the NIC can express, in 64ths of the page.
fn pin_ring(udata: Udata<'_>, address: u64, len: u64) -> Result<Dma> {
    let ring = udata.caller.pin(address, len, Protection::Read)?;
    require(address.is_multiple_of(64), EINVAL, "the ring is not aligned to 64 bytes")
        .map(|()| ring.into())
}

/// That of a completion queue must start with one of the NIC's pages.
fn pin_cq_ring(udata: Udata<'_>, address: u64, len: u64) -> Result<Dma> {
    let ring = udata.caller.pin(address, len, Protection::ReadWrite)?;
    require(address.is_multiple_of(4096), EINVAL, "the ring is not aligned to 4 KiB")
        .map(|()| ring.into())
}

impl wqe::Router for Router {
    fn path(&self, av: &Av) -> std::result::Result<Path, &'static str> {
        let udp_port = match self.is_roce() {
            true => port_of_mac(av.rmac).ok_or("its MAC address is none that the kernel gave")?,
            false => 0,
        };
        let route = av.grh_gid_fl.get();
        let vector = QpDest {
            dgid: av.rgid,
            flow_label: route & ((1 << AV_GID_INDEX_SHIFT) - 1),
            dlid: av.rlid.get(),
            sgid_index: (route >> AV_GID_INDEX_SHIFT) as u8,
            traffic_class: av.tclass,
            is_global: (route & AV_GRH != 0).into(),
            ..QpDest::default()
        };
        let path = self.path(&vector, udp_port, av.dqp_dct.get() & 0xff_ffff);
        path.map(Path::for_datagrams).map_err(|_| "its address vector leads nowhere")
    }
}

impl Driver for Mlx5 {
    const ID: u32 = driver_id::MLX5;
    const DATAGRAM_MTU: Option<bellpull_roce::Mtu> = Some(bellpull_roce::Mtu::MAX);
    const METHODS: &'static [Method<Self>] = uar::METHODS;
    const CQ_ATTRIBUTES: &'static [Spec] =
        &[Spec::input::<u32>(attr::CREATE_CQ_UAR_INDEX).optional()];

    const CLOCK_KHZ: u64 = 1_000_000;
    const EXTRA_QP_BITS: u32 = qp_mask::RATE_LIMIT;
    const BELIEVES_CUR_STATE: bool = true;

    type Rings = Qp;
    type Context = Context;

    fn attributes(&self) -> QueryDeviceResp {
        const PORT_ACTIVE_EVENT: u32 = 1 << 10;
        const SYS_IMAGE_GUID: u32 = 1 << 11;
        const RC_RNR_NAK_GEN: u32 = 1 << 12;
        // The kernel counts what is left of 512 bytes after the control segment and remote address.
        let max_sge = (MAX_SEND_WQE_SIZE.min(512) / SEGMENT - 2) as u32;
        // `mlx5_ib_calc_max_qp_wr` allows 256 bytes for each request, which is four blocks.
        let max_qp_wr = MAX_QP_SIZE / 4;
        QueryDeviceResp {
            fw_ver: 16 << 32 | 35 << 16 | 4030,
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: 0x02c9,
            vendor_part_id: 0x1017,
            max_qp: self.objects.qps.total,
            max_qp_wr,
            device_cap_flags: PORT_ACTIVE_EVENT | SYS_IMAGE_GUID | RC_RNR_NAK_GEN,
            max_sge,
            max_sge_rd: max_sge,
            max_cq: self.objects.cqs.total,
            max_cqe: MAX_CQ_SIZE - 1,
            max_mr: self.objects.mrs.total,
            max_pd: 1 << 23,
            max_qp_rd_atom: MAX_READS.into(),
            max_res_rd_atom: MAX_QPS * u32::from(MAX_READS),
            max_qp_init_rd_atom: MAX_READS.into(),
            max_ah: i32::MAX as u32,
            max_srq: MAX_SRQS,
            max_srq_wr: MAX_QP_SIZE - 1,
            max_srq_sge: (MAX_RECV_WQE_SIZE / SEGMENT - 1) as u32,
            atomic_cap: atomic_cap::HCA,
            max_pkeys: MAX_PKEYS,
            local_ca_ack_delay: 16,
            ..QueryDeviceResp::default()
        }
    }

    fn sysfs(&self, path: &str) -> Result<String> {
        let text = match path {
            "hca_type" => "MT4119",
            "hw_rev" => "0x0",
            "board_id" => "BELLPULL_MODEL",
            "node_desc" => "mlx5-model",
            "device/vendor" => "0x15b3",
            "device/device" => "0x1017",
            "device/numa_node" => "-1",
            _ => return Err(ENOENT),
        };
        Ok(text.into())
    }

    /// The response is `comp_mask`, `response_length`, and then offloads that the model lacks.
    fn query_device(&self, udata: Udata<'_>) -> Result<()> {
        let response = [0, 8_u32];
        require(
            udata.output.len() == 0 || udata.output.len() >= size_of_val(&response),
            EINVAL,
            MALFORMED,
        )?;
        require(cleared(udata.input, 0), EINVAL, MALFORMED)?;
        udata.output.write(0, &response);
        Ok(())
    }

    fn alloc_context(&self, _: &Arc<std::fs::File>, udata: Udata<'_>) -> Result<Context> {
        let len = udata.input.len();
        require(
            len == 8 || len >= offset_of!(AllocUcontextReq, max_cqe_version),
            EINVAL,
            MALFORMED,
        )?;
        let request: AllocUcontextReq = udata.request();
        // libmlx5 asks for it on every open, and then asks again without.
        if request.flags != 0 || request.comp_mask != 0 {
            return Err(decline(EOPNOTSUPP, "the model has no DEVX"));
        }
        require(
            (request.reserved0, request.reserved1, request.reserved2) == (0, 0, 0),
            EOPNOTSUPP,
            MALFORMED,
        )?;
        let bfregs = request.total_num_bfregs.wrapping_add(1) & !1;
        let reason = "every BlueFlame register is to be low-latency";
        require(request.num_low_latency_bfregs <= bfregs.wrapping_sub(1), EINVAL, reason)?;
        let reason = "the model has dynamic UARs only, which this library does not ask for";
        require(request.lib_caps & lib_cap::DYN_UAR != 0, EOPNOTSUPP, reason)?;

        let cqe_version = self.cqe_version.min(request.max_cqe_version);
        let response = AllocUcontextResp {
            qp_tab_size: MAX_QPS,
            bf_reg_size: if self.blueflame { BF_REG_SIZE as u32 } else { 0 },
            cache_line_size: 64,
            max_sq_desc_sz: MAX_SEND_WQE_SIZE as u16,
            max_rq_desc_sz: MAX_RECV_WQE_SIZE as u16,
            max_send_wqebb: MAX_QP_SIZE,
            max_recv_wr: MAX_QP_SIZE,
            max_srq_recv_wr: MAX_QP_SIZE,
            num_ports: 1,
            response_length: udata.output.len().min(size_of::<AllocUcontextResp>()) as u32,
            cqe_version,
            // Driver data may go with `QUERY_DEVICE` and `CREATE_AH`.
            cmds_supp_uhw: 0b11,
            log_uar_size: UAR_SIZE.ilog2(),
            num_uars_per_page: (page_size() / UAR_SIZE as u64) as u32,
            ..AllocUcontextResp::default()
        };
        udata.output.write(0, &response);
        Ok(Context { cqe_version, uars: Uars::default(), combiner: Combiner::default() })
    }

    /// The firmware has two statuses for a full table. `cmd_status_to_err` makes ENOMEM of "limits
    /// exceeded" and EAGAIN of "no resources". The model gives both, so that a library meets both.
    fn allocate(&self, kind: Counted) -> Result<Allocation> {
        self.objects.allocate(kind, if kind == Counted::Mr { EAGAIN } else { ENOMEM })
    }

    fn alloc_pd(&self, _: &mut Context, pdn: u32, udata: Udata<'_>) -> Result<()> {
        udata.respond(&AllocPdResp { pdn })
    }

    fn create_cq(
        &self,
        context: &mut Context,
        init: CqInit,
        call: &Bundle<'_>,
    ) -> Result<(Cq, u32)> {
        use uverbs::cq_flag::{IGNORE_OVERRUN, TIMESTAMP_COMPLETION};
        let CqInit { cqn, cqe, flags, channel, events } = init;
        require(cqe < MAX_CQ_SIZE, EINVAL, "cqe is above max_cqe")?;
        require(
            flags & !(IGNORE_OVERRUN | TIMESTAMP_COMPLETION) == 0,
            EOPNOTSUPP,
            "the CQ has a flag that the model lacks",
        )?;
        let entries = (cqe + 1).next_power_of_two();

        let udata = call.udata();
        require(udata.input.len() >= offset_of!(CreateCq, flags), EINVAL, MALFORMED)?;
        let request: CreateCq = udata.request();
        let known = cq_flag::CQE_128B_PAD | cq_flag::UAR_PAGE_INDEX | cq_flag::REAL_TIME_TS;
        let reason = "a CQ flag is unknown, or CQEs are neither 64 nor 128 bytes";
        require(
            request.flags & !known == 0 && matches!(request.cqe_size, 64 | 128),
            EINVAL,
            reason,
        )?;
        require(request.reserved0 == 0 && request.reserved1 == 0, EINVAL, MALFORMED)?;
        let len = u64::from(entries * request.cqe_size);
        let ring = pin_cq_ring(udata, request.buf_addr, len)?;
        let record = Record::pin(udata.caller, request.db_addr)?;
        let uar = call.get(attr::CREATE_CQ_UAR_INDEX).or_else(|_| {
            let named = request.flags & cq_flag::UAR_PAGE_INDEX != 0;
            require(named, EINVAL, "the CQ names no UAR").map(|()| request.uar_page_index.into())
        })?;
        require(
            request.cqe_comp_en != 1 && request.flags & cq_flag::CQE_128B_PAD == 0,
            EOPNOTSUPP,
            "the model neither compresses nor pads CQEs",
        )?;
        require(context.uars.owns(uar), EINVAL, "the UAR is not this context's")?;
        udata.respond(&cqn)?;

        let (stride, ignore_overrun) = (request.cqe_size as usize, flags & IGNORE_OVERRUN != 0);
        let Self { powered_on, is_roce, .. } = *self;
        let cq = cq::Context {
            cqn,
            ring,
            stride,
            record,
            uar,
            ignore_overrun,
            posted_doorbells: false,
            is_kernels: false,
            powered_on,
            is_roce,
            events,
        };
        Ok((Cq::new(cq, Alarm::new(channel), self.seed), entries - 1))
    }

    fn resize_cq(_: &Context, cq: &mut Cq, cqe: u32, udata: Udata<'_>) -> Result<u32> {
        require((1..MAX_CQ_SIZE).contains(&cqe), EINVAL, "cqe is 0, or above max_cqe")?;
        let entries = (cqe + 1).next_power_of_two();
        if u64::from(entries) != cq.entries() {
            require(!udata.input.is_empty(), EFAULT, MALFORMED)?;
            let ResizeCq { buf_addr, cqe_size, reserved0, reserved1 } = udata.request();
            let is_valid = (reserved0, reserved1) == (0, 0) && matches!(cqe_size, 64 | 128);
            require(is_valid, EINVAL, MALFORMED)?;
            let len = u64::from(entries) * u64::from(cqe_size);
            cq.resize(pin_cq_ring(udata, buf_addr, len)?, cqe_size.into())?;
        }
        Ok(entries - 1)
    }

    /// As `mlx5r_ib_rate`. The card limits no rate, so each valid one stands for the port's.
    fn check_path(av: &QpDest) -> Result<()> {
        require(matches!(av.static_rate, 0 | 2..=23), EINVAL, "there is no such static rate")
    }

    /// The NIC keeps nothing. The library puts the MAC address in each WQE.
    fn create_ah(
        &self,
        _: &Context,
        _: u32,
        path: &Path,
        udata: Udata<'_>,
    ) -> Result<Box<dyn Debug + Send>> {
        if self.is_roce {
            let len = offset_of!(CreateAhResp, reserved);
            require(udata.output.len() >= len, EINVAL, MALFORMED)?;
            let (response_length, dmac) = (len as u32, mac_address(path.dlid));
            udata
                .output
                .part(0, len)
                .write(0, &CreateAhResp { response_length, dmac, reserved: [0; 6] });
        }
        Ok(Box::new(()))
    }

    fn create_srq(
        &self,
        _: &mut Context,
        init: SrqInit,
        udata: Udata<'_>,
    ) -> Result<(Arc<dyn SharedQueue>, u32)> {
        let SrqInit { pdn, max_wr, max_sge, events } = init;
        let reason = "max_wr or max_sge is above the device's limit";
        require(
            max_wr < MAX_QP_SIZE && (max_sge as usize) < MAX_RECV_WQE_SIZE / SEGMENT,
            EINVAL,
            reason,
        )?;
        let request: CreateSrq = udata.request();
        require(request.reserved0 == 0 && request.reserved1 == 0, EINVAL, MALFORMED)?;
        require(cleared(udata.input, size_of::<CreateSrq>()), EINVAL, MALFORMED)?;
        // The lowest flag asks for signatures, and the kernel looks at no other.
        require(request.flags & 1 == 0, EOPNOTSUPP, "the model has no WQE signatures")?;
        let stride = ((1 + max_sge as usize) * SEGMENT).next_power_of_two().max(2 * SEGMENT);
        let entries = (max_wr + 1).next_power_of_two();
        let len = u64::from(entries) * stride as u64;
        let list = pin_ring(udata, request.buf_addr, len)?;
        let record = Record::pin(udata.caller, request.db_addr)?;

        let srqn = 1 + self.shared_queues.fetch_add(1, Relaxed) % MAX_SRQS;
        udata.output.write(0, &CreateSrqResp { srqn, reserved: 0 });
        let srq = Srq::new(srq::Context { srqn, pdn, list, stride, max_sge, record, events });
        Ok((Arc::new(srq), entries - 1))
    }

    fn create_qp(
        &self,
        context: &mut Context,
        cap: &mut QpCap,
        init: QpInit,
        udata: Udata<'_>,
    ) -> Result<Qp> {
        require(udata.input.len() >= offset_of!(CreateQp, ece_options), EINVAL, MALFORMED)?;
        require(cleared(udata.input, offset_of!(CreateQp, reserved)), EINVAL, MALFORMED)?;
        let request: CreateQp = udata.request();
        // A chip that cannot scatter to CQEs ignores the wish. With dynamic UARs, a queue pair
        // must name its page.
        let flags = request.flags & !(qp_flag::SCATTER_CQE | qp_flag::ALLOW_SCATTER_CQE);
        let reason = "the QP names no UAR, or has an mlx5 flag that the model lacks";
        require(flags & !qp_flag::SIGNATURE == qp_flag::UAR_PAGE_INDEX, EINVAL, reason)?;
        require(flags & qp_flag::SIGNATURE == 0, EOPNOTSUPP, "the model has no WQE signatures")?;
        let uidx = match (context.cqe_version, request.uidx) {
            (0, DEFAULT_UIDX) => None,
            (1, uidx @ ..DEFAULT_UIDX) => Some(uidx),
            _ => return Err(refuse(EINVAL, "the user index does not suit the CQE version")),
        };

        let CreateQp { sq_wqe_count, rq_wqe_count, rq_wqe_shift, .. } = request;
        require(cap.max_recv_wr <= MAX_QP_SIZE, EINVAL, "max_recv_wr is above max_qp_wr")?;
        if cap.max_recv_wr == 0 || init.has_srq {
            require(rq_wqe_count == 0 && rq_wqe_shift == 0, EINVAL, MALFORMED)?;
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        } else {
            // The firmware's limits; the kernel checks only for overflow.
            let shifts = SEGMENT.ilog2()..=MAX_RECV_WQE_SIZE.ilog2();
            require(
                shifts.contains(&rq_wqe_shift) && rq_wqe_count < 2 * MAX_QP_SIZE,
                EINVAL,
                "the receive ring or its WQEs are too large",
            )?;
        }
        let reason = "the send ring is too large, or no power of two";
        require(sq_wqe_count.count_ones() <= 1 && sq_wqe_count <= MAX_QP_SIZE, EINVAL, reason)?;
        let send_len = sq_wqe_count as usize * SEND_WQE_BB;
        let buffer = match (rq_wqe_count << rq_wqe_shift) as usize + send_len {
            0 => Span::EMPTY.into(),
            // The kernel then pins nothing, and the firmware misses the pages.
            _ if request.buf_addr == 0 => return Err(refuse(EINVAL, "the rings have no address")),
            len => pin_ring(udata, request.buf_addr, len as u64)?,
        };
        let record = Record::pin(udata.caller, request.db_addr)?;
        require(context.uars.owns(request.bfreg_index), EINVAL, "the UAR is not this context's")?;
        const INVALID_BFREG: u32 = 1 << 31;
        udata.output.write(0, &CreateQpResp { bfreg_index: INVALID_BFREG, ..Default::default() });

        // The NIC is told the count's logarithm, and finds the send ring by that.
        let receive_len = rq_wqe_count.checked_ilog2().map_or(0, |log| 1 << (log + rq_wqe_shift));
        Ok(Qp::new(qp::Context {
            uidx,
            srqn: 0,
            uar: request.bfreg_index,
            record,
            send_ring: buffer.part(receive_len, send_len),
            receive_ring: buffer.part(0, receive_len),
            receive_stride: 1 << rq_wqe_shift,
            posted_doorbells: false,
            is_kernels: false,
            broken_inline: self.broken_inline,
            wrapped_receive_counter: self.wrapped_receive_counter,
            router: init.router.map(|router| Arc::new(router) as _),
        }))
    }

    fn modify_qp(
        &self,
        _: &Port,
        mask: u32,
        next: &mut QueryQpResp,
        udata: Udata<'_>,
    ) -> Result<()> {
        // The sizes of bursts count only for raw Ethernet, and ECE options only on a card with ECE.
        require(udata.input.is_empty() || udata.input.len() >= 16, EINVAL, MALFORMED)?;
        let [mask_low, mask_high, _, _, _, reserved, _, _] = udata.request::<[u16; 8]>();
        let is_known = (mask_low, mask_high, reserved) == (0, 0, 0) && cleared(udata.input, 16);
        require(is_known, EOPNOTSUPP, MALFORMED)?;
        require(next.qp_state != qp_state::SQD, EINVAL, "mlx5_ib has no way into SQD")?;
        require(next.pkey_index < MAX_PKEYS, EINVAL, "pkey_index is beyond the card's table")?;
        let valid_mtu = (mtu::MTU_256..=mtu::MTU_4096).contains(&next.path_mtu);
        require(mask & qp_mask::PATH_MTU == 0 || valid_mtu, EINVAL, "there is no such MTU")?;
        require(
            next.max_rd_atomic.max(next.max_dest_rd_atomic) <= MAX_READS,
            EINVAL,
            "the read depth is above max_qp_rd_atom",
        )?;

        // As `set_qpc_atomic_flags`. The right counts only once the responder has a read depth,
        // so it is usually the move to RTR that fails.
        let sets_rights = mask & (qp_mask::ACCESS_FLAGS | qp_mask::MAX_DEST_RD_ATOMIC) != 0;
        let serves_atomics =
            next.max_dest_rd_atomic > 0 && next.qp_access_flags & access::REMOTE_ATOMIC != 0;
        require(
            self.atomics || !(sets_rights && serves_atomics),
            EOPNOTSUPP,
            "this card serves no atomics",
        )?;

        // Depths are kept as logarithms. No depth at the responder turns reads and atomics off.
        if mask & qp_mask::MAX_QP_RD_ATOMIC != 0 {
            next.max_rd_atomic = next.max_rd_atomic.next_power_of_two();
        }
        if next.max_dest_rd_atomic > 0 {
            next.max_dest_rd_atomic = next.max_dest_rd_atomic.next_power_of_two();
        }
        // The response is its own length, and then nothing that concerns RC or UD.
        let response = [16_u32, 0, 0, 0];
        if udata.output.len() >= size_of_val(&response) {
            udata.output.write(0, &response);
        }
        Ok(())
    }

    /// As `query_qp_attr`, which reads the card's context. The kernel knows nothing of the sizes of
    /// a user's send queue.
    fn query_qp(qp: &Qp, port: &Port, response: &mut QueryQpResp) {
        const ARMED: u8 = 2;
        let QueryQpResp { dest, max_dest_rd_atomic, port_num, .. } = *response;
        response.qp_access_flags &= match max_dest_rd_atomic {
            0 => access::REMOTE_WRITE,
            _ => access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC,
        };
        response.max_rd_atomic = response.max_rd_atomic.max(1);
        response.max_dest_rd_atomic = max_dest_rd_atomic.max(1);
        response.path_mig_state = response.path_mig_state.min(ARMED);
        let dest = QpDest { port_num, static_rate: 0, reserved: 0, ..dest };
        let dest = QpDest { flow_label: dest.flow_label & 0xf_ffff, ..dest };
        response.dest = if qp.context.router.is_some() || port_num == 0 {
            QpDest::default()
        } else if port.is_roce() {
            QpDest { is_global: 1, dlid: 0, sl: 0, src_path_bits: 0, ..dest }
        } else {
            QpDest { is_global: dest.is_global.min(1), ..dest }
        };
        response.max_recv_wr = qp.receive_entries() as u32;
        response.max_recv_sge = (qp.context.receive_stride / SEGMENT) as u32;
    }

    fn mmap(context: &Context, offset: u64, len: u64, _: Protection) -> Result<()> {
        context.uars.mmap(offset, len)
    }

    fn stored(context: &Context, nic: &Nic<Qp>, store: Store<'_>) {
        context.uars.stored(nic, store);
    }

    fn trapped(context: &Context, nic: &Nic<Qp>, store: Store<'_>) {
        context.combiner.take(store, |whole| context.uars.stored(nic, whole));
    }
}
