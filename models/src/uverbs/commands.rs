//! The write-style commands of `core/uverbs_cmd.c`, as `INVOKE_WRITE` carries them.

use bellpull_hw_specs::uverbs::attr::{CORE_IN, CORE_OUT, WRITE_CMD};
use bellpull_hw_specs::uverbs::*;
use nix::errno::Errno::{EINVAL, ENOSPC, EOPNOTSUPP};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bundle::padded;
use super::events::Kind;
use super::file::{COMP_VECTORS, NewCq, NewQp, NewSrq};
use super::memory::Region;
use super::transition::STANDARD_BITS;
use super::{Bundle, Driver, File, cleared};
use crate::user::{MALFORMED, Result, decline, refuse, require};

pub(super) fn invoke<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>) -> Result<()> {
    let command: u32 = call.constant(WRITE_CMD)?;
    require(command & !(cmd::FLAG_EXTENDED | cmd::COMMAND_MASK) == 0, EINVAL, MALFORMED)?;
    if command & cmd::FLAG_EXTENDED == 0 {
        plain(file, call, command)
    } else {
        extended(file, call, command & cmd::COMMAND_MASK)
    }
}

fn plain<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>, command: u32) -> Result<()> {
    match command {
        cmd::GET_CONTEXT => whole(call, |_: GetContext, call| {
            file.get_context(call.udata())?;
            let async_fd = file.create_event_file(call.udata().caller, Kind::Async)?;
            Ok(GetContextResp { async_fd, num_comp_vectors: COMP_VECTORS })
        }),
        cmd::QUERY_DEVICE => {
            whole(call, |_: QueryDevice, call| file.query_device(call.udata().caller))
        }
        cmd::QUERY_PORT => whole(call, |it: QueryPort, _| file.query_port(it.port_num)),
        cmd::ALLOC_PD => whole(call, |_: AllocPd, call| file.alloc_pd(call.udata())),
        cmd::DEALLOC_PD => whole(call, |it: DeallocPd, _| file.dealloc_pd(it.pd_handle.into())),
        cmd::CREATE_AH => whole(call, |it: CreateAh, call| file.create_ah(&it, call.udata())),
        cmd::DESTROY_AH => whole(call, |it: DestroyAh, _| file.destroy_ah(it.ah_handle.into())),
        cmd::REG_MR => whole(call, |it: RegMr, call| {
            let RegMr { start, length, hca_va: iova, access_flags: access, .. } = it;
            let region = Region { pd: it.pd_handle.into(), start, length, iova, access };
            file.reg_mr(call.udata().caller, region, None)
        }),
        cmd::DEREG_MR => whole(call, |it: DeregMr, _| file.dereg_mr(it.mr_handle.into())),
        cmd::CREATE_COMP_CHANNEL => whole(call, |_: CreateCompChannel, call| {
            Ok(CreateCompChannelResp {
                fd: file.create_event_file(call.udata().caller, Kind::Completion)?,
            })
        }),
        cmd::CREATE_CQ => extensible::<_, CreateCqResp, _>(call, |it: CreateCq, call| {
            let CreateCq { user_handle, cqe, comp_vector, comp_channel, .. } = it;
            let it =
                ExCreateCq { user_handle, cqe, comp_vector, comp_channel, ..Default::default() };
            create_cq(file, it, call)
        }),
        cmd::RESIZE_CQ => whole(call, |it: ResizeCq, call| file.resize_cq(it, call.udata())),
        cmd::POLL_CQ if D::TAKES_POLL_CQ => whole(call, |it: PollCq, _| {
            file.cqn(it.cq_handle.into()).map(|_| PollCqResp::default())
        }),
        cmd::DESTROY_CQ => whole(call, |it: DestroyCq, _| file.destroy_cq(it.cq_handle.into())),
        cmd::CREATE_QP => extensible::<_, CreateQpResp, _>(call, |it: CreateQp, call| {
            // Past its `response`, the plain request is the start of the extended one.
            let (mut wide, common) = (ExCreateQp::default(), &it.as_bytes()[size_of::<u64>()..]);
            wide.as_mut_bytes()[..common.len()].copy_from_slice(common);
            create_qp(file, wide, call)
        }),
        cmd::QUERY_QP => whole(call, |it: QueryQp, _| file.query_qp(it.qp_handle.into())),
        cmd::MODIFY_QP => whole(call, |it: ModifyQp, call| {
            require(
                it.attr_mask & !STANDARD_BITS == 0,
                EOPNOTSUPP,
                "attr_mask has a bit that the model lacks",
            )?;
            file.modify_qp(&it, call.udata())
        }),
        cmd::DESTROY_QP => whole(call, |it: DestroyQp, _| file.destroy_qp(it.qp_handle.into())),
        cmd::CREATE_SRQ => whole(call, |it: CreateSrq, call| {
            let CreateSrq { user_handle, max_wr, max_sge, .. } = it;
            let new =
                NewSrq { user_handle, pd: it.pd_handle.into(), max_wr, max_sge, event_fd: None };
            let (srq_handle, QuerySrqResp { max_wr, max_sge, .. }) =
                file.create_srq(new, call.udata())?;
            // Only an XRC queue's number is reported here.
            Ok(CreateSrqResp { srq_handle, max_wr, max_sge, srqn: 0 })
        }),
        cmd::DESTROY_SRQ => whole(call, |it: DestroySrq, _| file.destroy_srq(it.srq_handle.into())),
        cmd::MODIFY_SRQ => whole(call, |it: ModifySrq, _| file.modify_srq(it)),
        cmd::QUERY_SRQ => whole(call, |it: QuerySrq, _| file.query_srq(it.srq_handle.into())),
        _ => Err(unmodelled(command)),
    }
}

fn extended<D: Driver>(file: &mut File<D>, call: &mut Bundle<'_>, command: u32) -> Result<()> {
    match command {
        cmd::QUERY_DEVICE => any_size(call, |it: ExQueryDevice, call| {
            require(it.comp_mask == 0 && it.reserved == 0, EINVAL, MALFORMED)?;
            let base = file.query_device(call.udata().caller)?;
            file.card.driver.query_device(call.udata())?;
            Ok(ExQueryDeviceResp {
                base,
                response_length: length::<ExQueryDeviceResp>(call),
                timestamp_mask: if D::CLOCK_KHZ == 0 { 0 } else { u64::MAX >> 1 },
                hca_core_clock: D::CLOCK_KHZ,
                device_cap_flags_ex: base.device_cap_flags.into(),
                ..Default::default()
            })
        }),
        cmd::CREATE_CQ => any_size(call, |it: ExCreateCq, call| {
            require(it.comp_mask == 0 && it.reserved == 0, EINVAL, MALFORMED)?;
            create_cq(file, it, call)
        }),
        cmd::CREATE_QP => {
            any_size(call, |it: ExCreateQp, call| {
                /// The flags of `enum ib_qp_create_flags` that a process may ask for.
                const KNOWN_FLAGS: u32 = 0b1111_0001_1110;
                let reason = "the model has no indirection tables";
                require(it.comp_mask == 0 && it.reserved == 0, EINVAL, reason)?;
                require(it.create_flags & !KNOWN_FLAGS == 0, EINVAL, "a flag is unknown")?;
                create_qp(file, it, call)
            })
        }
        cmd::MODIFY_QP => any_size(call, |it: ExModifyQp, call| {
            require(
                it.base.attr_mask & !(STANDARD_BITS | D::EXTRA_QP_BITS) == 0,
                EOPNOTSUPP,
                "attr_mask has a bit that the model lacks",
            )?;
            file.modify_qp(&it.base, call.udata())?;
            let response_length = length::<ExModifyQpResp>(call);
            Ok(ExModifyQpResp { comp_mask: 0, response_length })
        }),
        _ => Err(unmodelled(command | cmd::FLAG_EXTENDED)),
    }
}

/// Also the kernel's answer to data path commands, which it offers for software devices only.
fn unmodelled(command: u32) -> nix::errno::Errno {
    let feature = match command {
        11 => "re-registration",
        14..=16 => "memory windows",
        30 | 31 => "multicast",
        37..=40 => "XRC",
        _ => "such command",
    };
    crate::log!(WARN, "the model has no {feature} (uverbs command {command:#x})");
    EOPNOTSUPP
}

/// Runs a command whose request and response must both be there in full.
fn whole<In: FromBytes + IntoBytes, Out: IntoBytes + Immutable>(
    call: &mut Bundle<'_>,
    run: impl FnOnce(In, &Bundle<'_>) -> Result<Out>,
) -> Result<()> {
    exchange(call, (size_of::<In>(), size_of::<Out>()), run)
}

/// Runs a plain command that shares its handler with an extended one. It needs room for the `Plain`
/// response, and gives as much of the extended one as fits.
fn extensible<In: FromBytes + IntoBytes, Plain, Out: IntoBytes + Immutable>(
    call: &mut Bundle<'_>,
    run: impl FnOnce(In, &Bundle<'_>) -> Result<Out>,
) -> Result<()> {
    exchange(call, (size_of::<In>(), size_of::<Plain>()), run)
}

/// Runs an extended command. `uapi_create_write` records no least sizes for these.
fn any_size<In: FromBytes + IntoBytes, Out: IntoBytes + Immutable>(
    call: &mut Bundle<'_>,
    run: impl FnOnce(In, &Bundle<'_>) -> Result<Out>,
) -> Result<()> {
    exchange(call, (0, 0), run)
}

/// How much of a response the caller has room for.
fn length<Out>(call: &Bundle<'_>) -> u32 {
    size_of::<Out>().min(call.output_len(CORE_OUT)) as u32
}

/// Runs a command, given the least sizes of its request and its response.
fn exchange<In: FromBytes + IntoBytes, Out: IntoBytes + Immutable>(
    call: &mut Bundle<'_>,
    (least_in, least_out): (usize, usize),
    run: impl FnOnce(In, &Bundle<'_>) -> Result<Out>,
) -> Result<()> {
    let input = call.input(CORE_IN);
    if input.len() < least_in || call.output_len(CORE_OUT) < least_out {
        // With an empty request, libibverbs asks whether the ioctl carries these commands.
        let tell = if input.is_empty() { decline } else { refuse };
        return Err(tell(ENOSPC, "the request or the room for its response is too short"));
    }
    let reason = "the request has fields that the model lacks";
    require(cleared(input, size_of::<In>()), EOPNOTSUPP, reason)?;
    let response = run(padded(input), call)?;
    if size_of::<Out>() > 0 {
        call.put_struct(CORE_OUT, &response);
    }
    Ok(())
}

fn create_cq<D: Driver>(
    file: &mut File<D>,
    request: ExCreateCq,
    call: &Bundle<'_>,
) -> Result<ExCreateCqResp> {
    let ExCreateCq { user_handle, cqe, comp_vector, comp_channel, flags, .. } = request;
    let channel = (comp_channel >= 0).then_some(comp_channel.into());
    let request = NewCq { user_handle, cqe, comp_vector, flags, channel, event_fd: None };
    let base = file.create_cq(request, call)?;
    Ok(ExCreateCqResp { base, comp_mask: 0, response_length: length::<ExCreateCqResp>(call) })
}

fn create_qp<D: Driver>(
    file: &mut File<D>,
    request: ExCreateQp,
    call: &Bundle<'_>,
) -> Result<ExCreateQpResp> {
    macro_rules! with_capacities {
        ($type:ident of $from:expr, { $($rest:tt)* }) => {
            $type {
                max_send_wr: $from.max_send_wr,
                max_recv_wr: $from.max_recv_wr,
                max_send_sge: $from.max_send_sge,
                max_recv_sge: $from.max_recv_sge,
                max_inline_data: $from.max_inline_data,
                $($rest)*
            }
        };
    }
    let request = NewQp {
        user_handle: request.user_handle,
        qp_type: request.qp_type,
        pd: request.pd_handle.into(),
        send_cq: request.send_cq_handle.into(),
        recv_cq: request.recv_cq_handle.into(),
        srq: (request.is_srq != 0).then_some(request.srq_handle.into()),
        cap: with_capacities!(QpCap of request, {}),
        signals_all: request.sq_sig_all != 0,
        has_flags: request.create_flags != 0,
        event_fd: None,
    };
    let qp = file.create_qp(request, call.udata())?;
    let base = with_capacities!(CreateQpResp of qp.cap, { qp_handle: qp.handle, qpn: qp.qpn, reserved: 0 });
    Ok(ExCreateQpResp { base, comp_mask: 0, response_length: length::<ExCreateQpResp>(call) })
}
