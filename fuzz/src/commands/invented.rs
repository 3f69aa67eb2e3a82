//! Commands that are on no tape, since only the vendors' own libraries send them.

use std::os::fd::RawFd;

use bellpull_hw_specs::uverbs::{Attr, attr, cmd, method, object};
use zerocopy::IntoBytes;

use super::arena::pointer;
use super::tape::{Argument, Call};
use crate::support::Input;

/// An attribute that no method has, and so each ignores.
const UNKNOWN: u16 = 0xfff;

/// A write-style command of any number, most of whose fields are 0.
pub fn command(input: &mut Input<'_>, like: &Call) -> Call {
    let number = input.below(48) as u32 | input.pick(&[0, cmd::FLAG_EXTENDED]);
    let mut call = Call::new(like, object::DEVICE, method::INVOKE_WRITE);
    call.arguments.push(Argument::new(attr::WRITE_CMD, u64::from(number).as_bytes()));
    for id in [attr::CORE_IN, attr::CORE_OUT, attr::UHW_IN, attr::UHW_OUT] {
        let mut bytes = vec![0; input.pick(&[128, 16, 24, 32, 48, 64, 512, 4, 8])];
        if id == attr::CORE_IN && bytes.len() > 8 {
            // Where most requests have their first handle.
            bytes[8] = input.below(8) as u8;
        }
        input.patch(&mut bytes);
        call.arguments.push(Argument::new(id, &bytes));
    }
    call
}

/// A method that no provider calls, with the right arguments. `file` can stand for a dma-buf.
pub fn method(input: &mut Input<'_>, like: &Call, file: RawFd) -> Call {
    use attr::*;
    let [a, b] = [(); 2].map(|()| input.below(8) as u64);
    #[rustfmt::skip]
    let (object, method, arguments) = match input.below(11) {
        0 => (object::SRQ, method::SRQ_CREATE, vec![
            handle(CREATE_SRQ_HANDLE, 0), handle(CREATE_SRQ_PD_HANDLE, a), long(CREATE_SRQ_TYPE, 0),
            long(CREATE_SRQ_USER_HANDLE, 1), word(CREATE_SRQ_MAX_WR, 4),
            word(CREATE_SRQ_MAX_SGE, 1), word(CREATE_SRQ_LIMIT, 0),
            output(CREATE_SRQ_RESP_MAX_WR, 4), output(CREATE_SRQ_RESP_MAX_SGE, 4),
            rings(32), block(UHW_OUT, 16),
        ]),
        1 => (object::SRQ, method::SRQ_DESTROY, vec![
            handle(DESTROY_SRQ_HANDLE, a), output(DESTROY_SRQ_RESP, 4),
        ]),
        2 => (object::CQ, method::CQ_CREATE, vec![
            handle(CREATE_CQ_HANDLE, 0), word(CREATE_CQ_CQE, 7), long(CREATE_CQ_USER_HANDLE, 1),
            word(CREATE_CQ_COMP_VECTOR, 0), output(CREATE_CQ_RESP_CQE, 4), rings(32),
            block(UHW_OUT, 32),
        ]),
        3 => (object::QP, method::QP_CREATE, vec![
            handle(CREATE_QP_HANDLE, 0), handle(CREATE_QP_PD_HANDLE, a),
            handle(CREATE_QP_SEND_CQ_HANDLE, b), handle(CREATE_QP_RECV_CQ_HANDLE, b),
            long(CREATE_QP_USER_HANDLE, 1), block(CREATE_QP_CAP, 20), long(CREATE_QP_TYPE, 2),
            block(CREATE_QP_RESP_CAP, 20), output(CREATE_QP_RESP_QP_NUM, 4), rings(56),
            block(UHW_OUT, 48), handle(input.pick(&[CREATE_QP_SRQ_HANDLE, UNKNOWN]), b + 1),
        ]),
        4 => (object::DEVICE, method::QUERY_GID_ENTRY, vec![
            long(QUERY_GID_ENTRY_PORT, 1), long(QUERY_GID_ENTRY_GID_INDEX, a),
            word(QUERY_GID_ENTRY_FLAGS, 0), block(QUERY_GID_ENTRY_RESP_ENTRY, 32),
        ]),
        5 => (object::DEVICE, method::QUERY_PORT, vec![
            long(QUERY_PORT_PORT_NUM, a), block(QUERY_PORT_RESP, 48),
        ]),
        6 => (object::MR, method::REG_DMABUF_MR, vec![
            handle(REG_DMABUF_MR_HANDLE, 0), handle(REG_DMABUF_MR_PD_HANDLE, a),
            long(REG_DMABUF_MR_OFFSET, b), long(REG_DMABUF_MR_LENGTH, 64),
            long(REG_DMABUF_MR_IOVA, b), word(REG_DMABUF_MR_FD, file as u32),
            word(REG_DMABUF_MR_ACCESS_FLAGS, 1), output(REG_DMABUF_MR_RESP_LKEY, 4),
            output(REG_DMABUF_MR_RESP_RKEY, 4),
        ]),
        7 => (object::DEVICE, method::GET_CONTEXT, vec![block(UHW_IN, 32), block(UHW_OUT, 128)]),
        8 => (object::CQ, method::CQ_DESTROY, vec![
            handle(DESTROY_CQ_HANDLE, a), output(DESTROY_CQ_RESP, 8),
        ]),
        9 => (object::QP, method::QP_DESTROY, vec![
            handle(DESTROY_QP_HANDLE, a), output(DESTROY_QP_RESP, 4),
        ]),
        _ => (input.below(20) as u16, input.below(8) as u16, vec![
            handle(0, a), output(1, b as u16),
        ]),
    };
    Call { arguments, ..Call::new(like, object, method) }
}

fn word(id: u16, value: u32) -> Argument {
    Argument::new(id, value.as_bytes())
}

fn long(id: u16, value: u64) -> Argument {
    Argument::new(id, value.as_bytes())
}

fn block(id: u16, len: usize) -> Argument {
    Argument::new(id, &vec![0; len])
}

fn handle(attr_id: u16, data: u64) -> Argument {
    Argument { attr: Attr { attr_id, data, ..Attr::default() }, bytes: Vec::new() }
}

/// Room for up to eight bytes.
fn output(id: u16, len: u16) -> Argument {
    let mut argument = handle(id, pointer(0));
    argument.attr.len = len;
    argument
}

/// Each vendor's part of a request for a queue starts with addresses.
fn rings(len: usize) -> Argument {
    Argument::new(attr::UHW_IN, &[pointer(0), pointer(1 << 16), 0, 0, 0, 0, 0].as_bytes()[..len])
}
