//! The core's ioctl methods, as `core/uverbs_std_types_*.c` declare them.

use bellpull_hw_specs::uverbs::attr::*;
use bellpull_hw_specs::uverbs::method::*;
use bellpull_hw_specs::uverbs::object::{AH, ASYNC_EVENT, CQ, DEVICE, MR, PD, QP, SRQ};
use bellpull_hw_specs::uverbs::{
    DRIVER_NS, DestroyCqResp, DestroyQpResp, DestroySrqResp, GidEntry, QpCap, QueryPortRespEx,
    access, cq_flag, qp_create, qp_type,
};
use nix::errno::Errno::{self, EINVAL, EOPNOTSUPP};
use zerocopy::IntoBytes;

use super::events::Kind;
use super::file::{COMP_VECTORS, NewCq, NewQp, NewSrq};
use super::{Bundle, Driver, File, Method, PORT_NUMBER, Spec, commands};
use crate::user::{MALFORMED, Result, decline, refuse, require};

macro_rules! methods {
    ($($object:ident, $method:ident => $run:path, [$($spec:expr),* $(,)?];)*) => {
        &[$(Method { object: $object, method: $method, specs: &[$($spec),*], run: $run }),*]
    };
}

impl<D: Driver> Method<D> {
    pub(super) const CORE: &'static [Self] = methods! {
        DEVICE, INVOKE_WRITE => commands::invoke, [
            Spec::input::<u64>(WRITE_CMD),
            Spec::input::<u32>(CORE_IN).or_longer().optional(),
            Spec::output::<()>(CORE_OUT).or_longer().optional(),
            Spec::UHW_IN,
            Spec::UHW_OUT,
        ];
        DEVICE, GET_CONTEXT => get_context, [
            Spec::output::<u32>(GET_CONTEXT_NUM_COMP_VECTORS).optional(),
            Spec::output::<u64>(GET_CONTEXT_CORE_SUPPORT).optional(),
            Spec::UHW_IN,
            Spec::UHW_OUT,
        ];
        DEVICE, QUERY_PORT => query_port, [
            Spec::input::<u64>(QUERY_PORT_PORT_NUM),
            Spec::output::<QueryPortRespEx>(QUERY_PORT_RESP).extensible(),
        ];
        DEVICE, QUERY_GID_TABLE => query_gid_table, [
            Spec::input::<u64>(QUERY_GID_TABLE_ENTRY_SIZE),
            Spec::flags(QUERY_GID_TABLE_FLAGS).optional(),
            Spec::output::<()>(QUERY_GID_TABLE_RESP_ENTRIES).or_longer(),
            Spec::output::<u64>(QUERY_GID_TABLE_RESP_NUM_ENTRIES),
        ];
        DEVICE, QUERY_GID_ENTRY => query_gid_entry, [
            Spec::input::<u64>(QUERY_GID_ENTRY_PORT),
            Spec::input::<u64>(QUERY_GID_ENTRY_GID_INDEX),
            Spec::flags(QUERY_GID_ENTRY_FLAGS),
            Spec::output::<GidEntry>(QUERY_GID_ENTRY_RESP_ENTRY).extensible(),
        ];
        ASYNC_EVENT, ASYNC_EVENT_ALLOC => alloc_async_event, [
            Spec::object(ASYNC_EVENT_ALLOC_FD_HANDLE),
        ];
        AH, AH_DESTROY => destroy_ah, [Spec::object(DESTROY_AH_HANDLE)];
        PD, PD_DESTROY => destroy_pd, [Spec::object(DESTROY_PD_HANDLE)];
        MR, MR_DESTROY => destroy_mr, [Spec::object(DESTROY_MR_HANDLE)];
        MR, REG_DMABUF_MR => reg_dmabuf_mr, [
            Spec::object(REG_DMABUF_MR_HANDLE),
            Spec::object(REG_DMABUF_MR_PD_HANDLE),
            Spec::input::<u64>(REG_DMABUF_MR_OFFSET),
            Spec::input::<u64>(REG_DMABUF_MR_LENGTH),
            Spec::input::<u64>(REG_DMABUF_MR_IOVA),
            Spec::input::<u32>(REG_DMABUF_MR_FD),
            Spec::flags(REG_DMABUF_MR_ACCESS_FLAGS).optional(),
            Spec::output::<u32>(REG_DMABUF_MR_RESP_LKEY),
            Spec::output::<u32>(REG_DMABUF_MR_RESP_RKEY),
        ];
        CQ, CQ_CREATE => create_cq, [
            Spec::object(CREATE_CQ_HANDLE),
            Spec::input::<u32>(CREATE_CQ_CQE),
            Spec::input::<u64>(CREATE_CQ_USER_HANDLE),
            Spec::object(CREATE_CQ_COMP_CHANNEL).optional(),
            Spec::input::<u32>(CREATE_CQ_COMP_VECTOR),
            Spec::flags(CREATE_CQ_FLAGS).optional(),
            Spec::output::<u32>(CREATE_CQ_RESP_CQE),
            Spec::object(CREATE_CQ_EVENT_FD).optional(),
            Spec::UHW_IN,
            Spec::UHW_OUT,
        ];
        CQ, CQ_DESTROY => destroy_cq, [
            Spec::object(DESTROY_CQ_HANDLE),
            Spec::output::<DestroyCqResp>(DESTROY_CQ_RESP),
        ];
        QP, QP_CREATE => create_qp, [
            Spec::object(CREATE_QP_HANDLE),
            Spec::object(CREATE_QP_PD_HANDLE).optional(),
            Spec::object(CREATE_QP_SRQ_HANDLE).optional(),
            Spec::object(CREATE_QP_SEND_CQ_HANDLE).optional(),
            Spec::object(CREATE_QP_RECV_CQ_HANDLE).optional(),
            Spec::input::<u64>(CREATE_QP_USER_HANDLE),
            Spec::input::<QpCap>(CREATE_QP_CAP).extensible(),
            Spec::input::<u64>(CREATE_QP_TYPE),
            Spec::flags(CREATE_QP_FLAGS).optional(),
            Spec::object(CREATE_QP_EVENT_FD).optional(),
            Spec::output::<QpCap>(CREATE_QP_RESP_CAP).extensible(),
            Spec::output::<u32>(CREATE_QP_RESP_QP_NUM),
            Spec::UHW_IN,
            Spec::UHW_OUT,
        ];
        QP, QP_DESTROY => destroy_qp, [
            Spec::object(DESTROY_QP_HANDLE),
            Spec::output::<DestroyQpResp>(DESTROY_QP_RESP),
        ];
        SRQ, SRQ_CREATE => create_srq, [
            Spec::object(CREATE_SRQ_HANDLE),
            Spec::object(CREATE_SRQ_PD_HANDLE),
            Spec::input::<u64>(CREATE_SRQ_TYPE),
            Spec::input::<u64>(CREATE_SRQ_USER_HANDLE),
            Spec::input::<u32>(CREATE_SRQ_MAX_WR),
            Spec::input::<u32>(CREATE_SRQ_MAX_SGE),
            Spec::input::<u32>(CREATE_SRQ_LIMIT),
            Spec::object(CREATE_SRQ_EVENT_FD).optional(),
            Spec::output::<u32>(CREATE_SRQ_RESP_MAX_WR),
            Spec::output::<u32>(CREATE_SRQ_RESP_MAX_SGE),
            Spec::UHW_IN,
            Spec::UHW_OUT,
        ];
        SRQ, SRQ_DESTROY => destroy_srq, [
            Spec::object(DESTROY_SRQ_HANDLE),
            Spec::output::<DestroySrqResp>(DESTROY_SRQ_RESP),
        ];
    };
}

fn get_context<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    call.put(GET_CONTEXT_NUM_COMP_VECTORS, &COMP_VECTORS);
    call.put(GET_CONTEXT_CORE_SUPPORT, &OPTIONAL_MR_ACCESS);
    file.get_context(call.udata())
}

fn query_port<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    let legacy_resp = file.query_port(call.constant(QUERY_PORT_PORT_NUM)?)?;
    let active_speed_ex = legacy_resp.active_speed.into();
    let response = QueryPortRespEx { legacy_resp, active_speed_ex, ..Default::default() };
    call.put_struct(QUERY_PORT_RESP, &response);
    Ok(())
}

fn query_gid_table<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    call.flags(QUERY_GID_TABLE_FLAGS, 0)?;
    let stride: usize = call.constant(QUERY_GID_TABLE_ENTRY_SIZE)?;
    let room = call.output_len(QUERY_GID_TABLE_RESP_ENTRIES);
    require(room > 0 && room.is_multiple_of(stride), EINVAL, MALFORMED)?;
    let mut table = Vec::new();
    for entry in file.port()?.entries() {
        let reason = "the GID table has more entries than there is room for";
        require(table.len() < room, EINVAL, reason)?;
        table.extend(entry.as_bytes().iter().copied().chain(std::iter::repeat(0)).take(stride));
    }
    call.put(QUERY_GID_TABLE_RESP_ENTRIES, &table[..]);
    call.put(QUERY_GID_TABLE_RESP_NUM_ENTRIES, &((table.len() / stride) as u64));
    Ok(())
}

fn query_gid_entry<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    call.flags(QUERY_GID_ENTRY_FLAGS, 0)?;
    require(
        call.constant(QUERY_GID_ENTRY_PORT) == Ok(PORT_NUMBER),
        EINVAL,
        "there is no such port",
    )?;
    let entry = file.port()?.entry(call.constant(QUERY_GID_ENTRY_GID_INDEX)?);
    let entry = entry.map_err(|errno| match errno {
        Errno::ENODATA => decline(errno, "that entry of the GID table is empty"),
        _ => refuse(errno, "the index is beyond the GID table"),
    })?;
    call.put_struct(QUERY_GID_ENTRY_RESP_ENTRY, &entry);
    Ok(())
}

fn alloc_async_event<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    let fd = file.create_event_file(call.udata().caller, Kind::Async)?;
    call.created(ASYNC_EVENT_ALLOC_FD_HANDLE, fd);
    Ok(())
}

fn destroy_ah<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    file.destroy_ah(call.object(DESTROY_AH_HANDLE)?)
}

fn destroy_pd<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    file.dealloc_pd(call.object(DESTROY_PD_HANDLE)?)
}

fn destroy_mr<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    file.dereg_mr(call.object(DESTROY_MR_HANDLE)?)
}

fn reg_dmabuf_mr<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    use access::{LOCAL_WRITE, RELAXED_ORDERING, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
    let allowed = LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC | RELAXED_ORDERING;
    let region = super::memory::Region {
        pd: call.object(REG_DMABUF_MR_PD_HANDLE)?,
        start: call.get(REG_DMABUF_MR_OFFSET)?,
        length: call.get(REG_DMABUF_MR_LENGTH)?,
        iova: call.get(REG_DMABUF_MR_IOVA)?,
        access: call.flags(REG_DMABUF_MR_ACCESS_FLAGS, allowed)?,
    };
    let mr = file.reg_mr(call.udata().caller, region, Some(call.get(REG_DMABUF_MR_FD)?))?;
    call.created(REG_DMABUF_MR_HANDLE, mr.mr_handle);
    call.put(REG_DMABUF_MR_RESP_LKEY, &mr.lkey);
    call.put(REG_DMABUF_MR_RESP_RKEY, &mr.rkey);
    Ok(())
}

fn create_cq<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    let allowed = cq_flag::TIMESTAMP_COMPLETION | cq_flag::IGNORE_OVERRUN;
    let request = NewCq {
        user_handle: call.get(CREATE_CQ_USER_HANDLE)?,
        cqe: call.get(CREATE_CQ_CQE)?,
        comp_vector: call.get(CREATE_CQ_COMP_VECTOR)?,
        flags: call.flags(CREATE_CQ_FLAGS, allowed)?,
        channel: call.object(CREATE_CQ_COMP_CHANNEL).ok(),
        event_fd: call.object(CREATE_CQ_EVENT_FD).ok(),
    };
    let cq = file.create_cq(request, call)?;
    call.created(CREATE_CQ_HANDLE, cq.cq_handle);
    call.put(CREATE_CQ_RESP_CQE, &cq.cqe);
    Ok(())
}

fn destroy_cq<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    call.put(DESTROY_CQ_RESP, &file.destroy_cq(call.object(DESTROY_CQ_HANDLE)?)?);
    Ok(())
}

fn create_qp<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    const BLOCK_MULTICAST_LOOPBACK: u32 = 1 << 1;
    const PCI_WRITE_END_PADDING: u32 = 1 << 11;
    let qp_type = call.constant(CREATE_QP_TYPE)?;
    // As `check_creation_flags`. The other flags are for raw Ethernet.
    let allowed = match qp_type {
        qp_type::RC => 0,
        qp_type::UD => BLOCK_MULTICAST_LOOPBACK | PCI_WRITE_END_PADDING,
        _ => !0,
    };
    let flags = call.flags(CREATE_QP_FLAGS, allowed | qp_create::SQ_SIG_ALL)?;
    let request = NewQp {
        user_handle: call.get(CREATE_QP_USER_HANDLE)?,
        qp_type,
        pd: call.object(CREATE_QP_PD_HANDLE)?,
        send_cq: call.object(CREATE_QP_SEND_CQ_HANDLE)?,
        recv_cq: call.object(CREATE_QP_RECV_CQ_HANDLE)?,
        srq: call.object(CREATE_QP_SRQ_HANDLE).ok(),
        cap: call.get(CREATE_QP_CAP)?,
        signals_all: flags & qp_create::SQ_SIG_ALL != 0,
        has_flags: flags & !qp_create::SQ_SIG_ALL != 0,
        event_fd: call.object(CREATE_QP_EVENT_FD).ok(),
    };
    let qp = file.create_qp(request, call.udata())?;
    call.created(CREATE_QP_HANDLE, qp.handle);
    call.put_struct(CREATE_QP_RESP_CAP, &qp.cap);
    call.put(CREATE_QP_RESP_QP_NUM, &qp.qpn);
    Ok(())
}

fn destroy_qp<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    call.put(DESTROY_QP_RESP, &file.destroy_qp(call.object(DESTROY_QP_HANDLE)?)?);
    Ok(())
}

fn create_srq<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    match call.constant::<u32>(CREATE_SRQ_TYPE)? {
        0 => {}
        1 | 2 => return Err(refuse(EOPNOTSUPP, "the model has no SRQs for XRC or tag matching")),
        _ => return Err(refuse(EINVAL, "the type of SRQ is unknown")),
    }
    let request = NewSrq {
        user_handle: call.get(CREATE_SRQ_USER_HANDLE)?,
        pd: call.object(CREATE_SRQ_PD_HANDLE)?,
        max_wr: call.get(CREATE_SRQ_MAX_WR)?,
        max_sge: call.get(CREATE_SRQ_MAX_SGE)?,
        event_fd: call.object(CREATE_SRQ_EVENT_FD).ok(),
    };
    let (handle, capacities) = file.create_srq(request, call.udata())?;
    call.created(CREATE_SRQ_HANDLE, handle);
    call.put(CREATE_SRQ_RESP_MAX_WR, &capacities.max_wr);
    call.put(CREATE_SRQ_RESP_MAX_SGE, &capacities.max_sge);
    Ok(())
}

fn destroy_srq<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    call.put(DESTROY_SRQ_RESP, &file.destroy_srq(call.object(DESTROY_SRQ_HANDLE)?)?);
    Ok(())
}

/// Refuses a method that the model lacks.
pub(super) fn unmodelled((object, method): (u16, u16)) -> Errno {
    // Queries that libraries try unasked: a port's speed, which is newer than Linux 6.12, mlx5's
    // description of its switch port, and its capabilities by DEVX.
    const PROBES: [(u16, u16); 3] = [(DEVICE, 7), (DEVICE, DRIVER_NS + 1), (DRIVER_NS, DRIVER_NS)];
    let tell = if PROBES.contains(&(object, method)) { decline } else { refuse };
    let reason = format!("the model has no method {method:#x} of uverbs object {object:#x}");
    tell(Errno::EPROTONOSUPPORT, reason)
}
