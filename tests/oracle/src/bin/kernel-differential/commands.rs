//! A good instance of each command and method that all vendors share.
//!
//! Each refers to the objects of the fixture. What it creates is [`New`].

use bellpull_hw_specs::uverbs::attr::*;
use bellpull_hw_specs::uverbs::{access, cmd, method, object, qp_type, srq_mask};

use crate::fields::Name::*;
use crate::fields::{Fields, Name};
use crate::message::{Kind, Message};
use crate::vendor::Vendor;

pub const RIGHTS: u32 =
    access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC;

/// The write-style command whose request is `struct ib_uverbs_NAME`.
pub fn written(number: u32, name: &str) -> Message {
    let (request, response) = (format!("ib_uverbs_{name}"), format!("ib_uverbs_{name}_resp"));
    let responds = bellpull_hw_specs::layouts().any(|it| it.name == response);
    let extended = if name.starts_with("ex_") { cmd::FLAG_EXTENDED } else { 0 };
    let response = if responds { Fields::of(&response) } else { Fields::default() };
    Message::command(number | extended, Fields::of(&request), response)
}

pub fn get_context(vendor: Vendor) -> Message {
    written(cmd::GET_CONTEXT, "get_context").set("async_fd", NewFile).udata(vendor.context())
}

pub fn get_context_method(vendor: Vendor) -> Message {
    Message::method(object::DEVICE, method::GET_CONTEXT)
        .output(GET_CONTEXT_NUM_COMP_VECTORS, "num_comp_vectors", 4)
        .output(GET_CONTEXT_CORE_SUPPORT, "core_support", 8)
        .udata(vendor.context())
}

pub fn alloc_async_event() -> Message {
    Message::method(object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC)
        .creating(ASYNC_EVENT_ALLOC_FD_HANDLE, NewFile)
}

/// `name` is that of the plain command or of the extended one, here and below.
pub fn query_device(name: &str) -> Message {
    written(cmd::QUERY_DEVICE, name).set("node_guid", Other).set("sys_image_guid", Other)
}

pub fn query_port() -> Message {
    written(cmd::QUERY_PORT, "query_port").set("port_num", 1)
}

pub fn query_port_method() -> Message {
    Message::method(object::DEVICE, method::QUERY_PORT)
        .constant(QUERY_PORT_PORT_NUM, "port_num", 1)
        .with(QUERY_PORT_RESP, "response", Kind::Output, Fields::of("ib_uverbs_query_port_resp_ex"))
}

pub fn query_gid_table() -> Message {
    Message::method(object::DEVICE, method::QUERY_GID_TABLE)
        .constant(QUERY_GID_TABLE_ENTRY_SIZE, "entry_size", 32)
        .input(QUERY_GID_TABLE_FLAGS, "flags", 0)
        .naming(QUERY_GID_TABLE_RESP_ENTRIES, "entries", 1024, Other)
        .naming(QUERY_GID_TABLE_RESP_NUM_ENTRIES, "num_entries", 8, Other)
}

pub fn query_gid_entry() -> Message {
    let entry = Fields::of("ib_uverbs_gid_entry").set("gid_index", Other);
    Message::method(object::DEVICE, method::QUERY_GID_ENTRY)
        .constant(QUERY_GID_ENTRY_PORT, "port", 1)
        .constant(QUERY_GID_ENTRY_GID_INDEX, "index", Gid)
        .input(QUERY_GID_ENTRY_FLAGS, "flags", 0)
        .with(QUERY_GID_ENTRY_RESP_ENTRY, "entry", Kind::Output, entry)
}

pub fn alloc_pd(vendor: Vendor) -> Message {
    written(cmd::ALLOC_PD, "alloc_pd").set("pd_handle", New).udata(vendor.pd())
}

pub fn reg_mr() -> Message {
    written(cmd::REG_MR, "reg_mr")
        .set("start", Rings)
        .set("length", 8192)
        .set("pd_handle", Pd)
        .set("access_flags", RIGHTS)
        .set("mr_handle", New)
        .set("lkey", Number)
        .set("rkey", Number)
}

/// This one is bad, since its file is no dma-buf.
pub fn reg_dmabuf_mr() -> Message {
    Message::method(object::MR, method::REG_DMABUF_MR)
        .creating(REG_DMABUF_MR_HANDLE, New)
        .object(REG_DMABUF_MR_PD_HANDLE, "pd_handle", Pd)
        .constant(REG_DMABUF_MR_OFFSET, "offset", 0)
        .constant(REG_DMABUF_MR_LENGTH, "length", 4096)
        .constant(REG_DMABUF_MR_IOVA, "iova", 0)
        .input(REG_DMABUF_MR_FD, "fd", Channel)
        .input(REG_DMABUF_MR_ACCESS_FLAGS, "access_flags", RIGHTS)
        .naming(REG_DMABUF_MR_RESP_LKEY, "lkey", 4, Number)
        .naming(REG_DMABUF_MR_RESP_RKEY, "rkey", 4, Number)
}

pub fn create_comp_channel() -> Message {
    written(cmd::CREATE_COMP_CHANNEL, "create_comp_channel").set("fd", NewFile)
}

pub fn create_cq(vendor: Vendor, name: &str) -> Message {
    let core = written(cmd::CREATE_CQ, name).set("cqe", 15).set("comp_channel", Channel);
    core.set("cq_handle", New).udata(vendor.cq())
}

pub fn create_cq_method(vendor: Vendor) -> Message {
    let message = Message::method(object::CQ, method::CQ_CREATE)
        .creating(CREATE_CQ_HANDLE, New)
        .input(CREATE_CQ_CQE, "cqe", 15)
        .constant(CREATE_CQ_USER_HANDLE, "user_handle", 0)
        .object(CREATE_CQ_COMP_CHANNEL, "comp_channel", Channel)
        .input(CREATE_CQ_COMP_VECTOR, "comp_vector", 0)
        .input(CREATE_CQ_FLAGS, "flags", 0)
        .object(CREATE_CQ_EVENT_FD, "event_fd", Events)
        .output(CREATE_CQ_RESP_CQE, "resp_cqe", 4)
        .udata(vendor.cq());
    match vendor.is_mlx5() {
        true => message.input(bellpull_hw_specs::mlx5::attr::CREATE_CQ_UAR_INDEX, "uar_index", Uar),
        false => message,
    }
}

pub fn resize_cq(vendor: Vendor) -> Message {
    let core = written(cmd::RESIZE_CQ, "resize_cq").set("cq_handle", Subject).set("cqe", 100);
    core.udata(vendor.resize_cq())
}

pub fn create_srq(vendor: Vendor) -> Message {
    let core = written(cmd::CREATE_SRQ, "create_srq").set("pd_handle", Pd).set("srq_handle", New);
    core.set("max_wr", 10).set("max_sge", 2).udata(vendor.srq())
}

pub fn create_srq_method(vendor: Vendor) -> Message {
    Message::method(object::SRQ, method::SRQ_CREATE)
        .creating(CREATE_SRQ_HANDLE, New)
        .object(CREATE_SRQ_PD_HANDLE, "pd_handle", Pd)
        .constant(CREATE_SRQ_TYPE, "srq_type", 0)
        .constant(CREATE_SRQ_USER_HANDLE, "user_handle", 0)
        .input(CREATE_SRQ_MAX_WR, "max_wr", 10)
        .input(CREATE_SRQ_MAX_SGE, "max_sge", 2)
        .input(CREATE_SRQ_LIMIT, "srq_limit", 0)
        .object(CREATE_SRQ_EVENT_FD, "event_fd", Events)
        .output(CREATE_SRQ_RESP_MAX_WR, "resp_max_wr", 4)
        .output(CREATE_SRQ_RESP_MAX_SGE, "resp_max_sge", 4)
        .udata(vendor.srq())
}

pub fn modify_srq() -> Message {
    let message = written(cmd::MODIFY_SRQ, "modify_srq").set("srq_handle", Subject);
    message.set("attr_mask", srq_mask::LIMIT).set("srq_limit", 3)
}

pub fn query_srq(handle: Name) -> Message {
    written(cmd::QUERY_SRQ, "query_srq").set("srq_handle", handle)
}

fn with_capacities(message: Message) -> Message {
    let message = message.set("max_send_wr", 8).set("max_send_sge", 2).set("max_inline_data", 16);
    message.set("max_recv_wr", 8).set("max_recv_sge", 2)
}

pub fn create_qp(vendor: Vendor, name: &str, kind: u8, has_srq: bool) -> Message {
    with_capacities(written(cmd::CREATE_QP, name))
        .set("pd_handle", Pd)
        .set("send_cq_handle", Cq)
        .set("recv_cq_handle", Cq)
        .set("srq_handle", Srq)
        .set("is_srq", u8::from(has_srq))
        .set("qp_type", kind)
        .set("qp_handle", New)
        .set("qpn", Number)
        .udata(vendor.qp(has_srq))
}

pub fn create_qp_method(vendor: Vendor, has_srq: bool) -> Message {
    let cap = Fields::of("ib_uverbs_qp_cap");
    let message = Message::method(object::QP, method::QP_CREATE)
        .creating(CREATE_QP_HANDLE, New)
        .object(CREATE_QP_PD_HANDLE, "pd_handle", Pd)
        .object(CREATE_QP_SEND_CQ_HANDLE, "send_cq_handle", Cq)
        .object(CREATE_QP_RECV_CQ_HANDLE, "recv_cq_handle", Cq)
        .constant(CREATE_QP_USER_HANDLE, "user_handle", 0)
        .with(CREATE_QP_CAP, "cap", Kind::Input, cap.clone())
        .constant(CREATE_QP_TYPE, "qp_type", qp_type::RC)
        .input(CREATE_QP_FLAGS, "create_flags", 0)
        .object(CREATE_QP_EVENT_FD, "event_fd", Events)
        .with(CREATE_QP_RESP_CAP, "resp_cap", Kind::Output, cap)
        .naming(CREATE_QP_RESP_QP_NUM, "qpn", 4, Number)
        .udata(vendor.qp(has_srq));
    let message = with_capacities(message);
    if has_srq { message.object(CREATE_QP_SRQ_HANDLE, "srq_handle", Srq) } else { message }
}

pub fn query_qp(handle: Name) -> Message {
    written(cmd::QUERY_QP, "query_qp").set("qp_handle", handle).set("dest.sgid_index", Gid)
}

pub fn create_ah(vendor: Vendor) -> Message {
    written(cmd::CREATE_AH, "create_ah")
        .set("pd_handle", Pd)
        .set("attr.grh.dgid", Address)
        .set("attr.grh.sgid_index", Gid)
        .set("attr.grh.hop_limit", 255)
        .set("attr.is_global", 1)
        .set("attr.port_num", 1)
        .set("ah_handle", New)
        .udata(vendor.ah())
}

/// Destroys an object of the same kind as the fixture's object `kind`.
pub fn destroy(kind: Name, handle: Name) -> Message {
    let (number, name, field) = match kind {
        Pd => (cmd::DEALLOC_PD, "dealloc_pd", "pd_handle"),
        Mr => (cmd::DEREG_MR, "dereg_mr", "mr_handle"),
        Cq => (cmd::DESTROY_CQ, "destroy_cq", "cq_handle"),
        Srq => (cmd::DESTROY_SRQ, "destroy_srq", "srq_handle"),
        Qp => (cmd::DESTROY_QP, "destroy_qp", "qp_handle"),
        _ => (cmd::DESTROY_AH, "destroy_ah", "ah_handle"),
    };
    written(number, name).set(field, handle)
}

pub fn destroy_method(kind: Name, handle: Name) -> Message {
    // All of these methods number their attributes alike.
    let (object, method, response) = match kind {
        Pd => (object::PD, method::PD_DESTROY, None),
        Mr => (object::MR, method::MR_DESTROY, None),
        Cq => (object::CQ, method::CQ_DESTROY, Some("ib_uverbs_destroy_cq_resp")),
        Srq => (object::SRQ, method::SRQ_DESTROY, Some("ib_uverbs_destroy_srq_resp")),
        Qp => (object::QP, method::QP_DESTROY, Some("ib_uverbs_destroy_qp_resp")),
        _ => (object::AH, method::AH_DESTROY, None),
    };
    let response = response.map(Fields::of).unwrap_or_default();
    let message = Message::method(object, method).object(DESTROY_CQ_HANDLE, "handle", handle);
    message.with(DESTROY_CQ_RESP, "response", Kind::Output, response)
}
