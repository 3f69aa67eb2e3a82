//! The ioctl's header and attributes, and the methods that only the ioctl has.

use std::os::fd::AsRawFd;

use bellpull_hw_specs::mlx5;
use bellpull_hw_specs::uverbs::attr::*;
use bellpull_hw_specs::uverbs::*;
use bellpull_providers::seam::Protection;
use nix::errno::Errno::*;
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::{FromZeros, IntoBytes};

use crate::node::{
    Node, Pages, RIGHTS, context_request, event_file, handle, header, input, options, output,
};
use crate::queues::{QP_NAME, Rig};

#[test]
fn header_is_checked() {
    let rig = Rig::new();
    let send = |change: fn(&mut IoctlHdr)| {
        let mut header = header(object::PD, method::PD_DESTROY, 1);
        change(&mut header);
        rig.node.send(header, &mut [handle(DESTROY_PD_HANDLE, 999)])
    };
    assert_eq!(send(|_| ()), Err(ENOENT));
    assert_eq!(send(|it| it.length += 16), Err(EINVAL));
    assert_eq!(send(|it| it.driver_id = driver_id::RXE), Err(EINVAL));
    assert_eq!(send(|it| it.reserved1 = 1), Err(EPROTONOSUPPORT));
    assert_eq!(send(|it| it.method_id = 9), Err(EPROTONOSUPPORT));
    assert_eq!(send(|it| (it.length, it.num_attrs) = (56, 2)), Err(EFAULT));
}

#[test]
fn attributes_are_checked() {
    let rig = Rig::new();
    let query = |change: fn(&mut Vec<Attr>)| {
        let mut response = QueryPortRespEx::default();
        let mut attrs =
            vec![input(QUERY_PORT_PORT_NUM, &1_u64), output(QUERY_PORT_RESP, &mut response)];
        change(&mut attrs);
        rig.node.ioctl(object::DEVICE, method::QUERY_PORT, &mut attrs)?;
        Ok((attrs[1].flags & attr_flag::VALID_OUTPUT != 0, response.legacy_resp.state))
    };
    assert_eq!(query(|_| ()), Ok((true, port_state::ACTIVE)));
    assert_eq!(query(|it| it.push(Attr { flags: 0, ..handle(77, 0) })), query(|_| ()));
    assert_eq!(query(|it| it.push(handle(77, 0))), Err(EPROTONOSUPPORT));
    assert_eq!(query(|it| it.push(it[0])), Err(EINVAL));
    assert_eq!(query(|it| it.truncate(1)), Err(EINVAL));
    assert_eq!(query(|it| it[0].len = 4), Err(EINVAL));
    assert_eq!(query(|it| it[0].attr_data = 1), Err(EINVAL));
    assert_eq!(query(|it| it[0].data = 2), Err(EINVAL));
    assert_eq!(query(|it| it[0].data = 0x101), Err(EINVAL));
    assert_eq!(query(|it| it[1].len -= 1), Err(EINVAL));
    assert_eq!(query(|it| it[1].data = 8), Err(EFAULT));
}

#[test]
fn write_commands_are_sized() {
    let node = Rig::new().node;
    assert_eq!(node.command::<[u8; 175]>(cmd::QUERY_DEVICE, &0_u64).err(), Some(ENOSPC));
    assert_eq!(node.command::<[u8; 176]>(cmd::QUERY_DEVICE, &0_u32).err(), Some(ENOSPC));
    assert_eq!(node.command::<[u8; 176]>(cmd::QUERY_DEVICE, &[0, 1_u64]).err(), Some(EOPNOTSUPP));
    assert_eq!(node.command::<()>(cmd::POST_SEND, &0_u64), Err(EOPNOTSUPP));
    assert_eq!(node.command::<()>(cmd::REQ_NOTIFY_CQ, &0_u64), Err(EOPNOTSUPP));
    assert_eq!(node.command::<()>(0x100, &0_u64), Err(EINVAL));

    let plain: QueryDeviceResp = node.command(cmd::QUERY_DEVICE, &[0, 0_u64]).unwrap();
    let wide: ExQueryDeviceResp =
        node.command(cmd::QUERY_DEVICE | cmd::FLAG_EXTENDED, &0_u64).unwrap();
    assert_eq!((wide.base, wide.response_length), (plain, 304));
    // An extended command has no least sizes.
    assert_eq!(node.command(cmd::QUERY_DEVICE | cmd::FLAG_EXTENDED, &0_u32), Ok(plain.fw_ver));
    assert_eq!(plain.atomic_cap, atomic_cap::HCA);
}

#[test]
fn gid_table_has_holes_and_both_versions() {
    let node = Rig::new().node;
    let table = |room: usize| {
        let (mut entries, mut count) = (vec![GidEntry::default(); room], 0_u64);
        let mut attrs = [
            input(QUERY_GID_TABLE_ENTRY_SIZE, &32_u64),
            output(QUERY_GID_TABLE_RESP_ENTRIES, &mut entries[..]),
            output(QUERY_GID_TABLE_RESP_NUM_ENTRIES, &mut count),
        ];
        node.ioctl(object::DEVICE, method::QUERY_GID_TABLE, &mut attrs)?;
        Ok(entries[..count as usize].iter().map(|it| (it.gid_index, it.gid_type)).collect())
    };
    assert_eq!(table(8), Ok(vec![(2, gid_type::ROCE_V1), (3, gid_type::ROCE_V2)]));
    assert_eq!(table(1), Err(EINVAL));

    let entry = |index: u64| {
        let mut entry = GidEntry::default();
        let mut attrs = [
            input(QUERY_GID_ENTRY_PORT, &1_u64),
            input(QUERY_GID_ENTRY_GID_INDEX, &index),
            input(QUERY_GID_ENTRY_FLAGS, &0_u32),
            output(QUERY_GID_ENTRY_RESP_ENTRY, &mut entry),
        ];
        node.ioctl(object::DEVICE, method::QUERY_GID_ENTRY, &mut attrs).map(|()| entry.gid[12])
    };
    assert_eq!([0, 3, 255].map(entry), [Err(ENODATA), Ok(127), Err(EINVAL)]);

    let sysfs = |path| node.kernel.attribute(path).map_err(|error| error.raw_os_error().unwrap());
    assert_eq!(sysfs("ports/1/gids/3").unwrap(), "0000:0000:0000:0000:0000:ffff:7f00:0001\n");
    assert_eq!(sysfs("ports/1/gids/0").unwrap(), "0000:0000:0000:0000:0000:0000:0000:0000\n");
    assert_eq!(sysfs("ports/1/gid_attrs/types/2").unwrap(), "IB/RoCE v1\n");
    assert_eq!(sysfs("ports/1/gid_attrs/types/3").unwrap(), "RoCE v2\n");
    assert_eq!(sysfs("ports/1/gid_attrs/types/0"), Err(EINVAL as i32));
    assert_eq!(sysfs("ports/1/gid_attrs/ndevs/3").unwrap(), "lo\n");
    assert_eq!(sysfs("ports/1/pkeys/0").unwrap(), "0xffff\n");
    assert_eq!(sysfs("ports/1/pkeys/1"), Err(ENOENT as i32));
    assert_eq!(sysfs("ports/2/state"), Err(ENOENT as i32));
}

#[test]
fn a_file_is_registered_as_a_dma_buf() {
    let mut rig = Rig::new();
    let file = std::fs::File::from(memfd_create(c"dma-buf", MFdFlags::MFD_CLOEXEC).unwrap());
    file.set_len(8192).unwrap();
    let register = |fd: i32, offset: u64, length: u64, iova: u64| {
        let (mut lkey, mut rkey) = (0_u32, 0_u32);
        let mut attrs = [
            handle(REG_DMABUF_MR_HANDLE, 0),
            handle(REG_DMABUF_MR_PD_HANDLE, rig.pd.into()),
            input(REG_DMABUF_MR_OFFSET, &offset),
            input(REG_DMABUF_MR_LENGTH, &length),
            input(REG_DMABUF_MR_IOVA, &iova),
            input(REG_DMABUF_MR_FD, &fd),
            input(REG_DMABUF_MR_ACCESS_FLAGS, &RIGHTS),
            output(REG_DMABUF_MR_RESP_LKEY, &mut lkey),
            output(REG_DMABUF_MR_RESP_RKEY, &mut rkey),
        ];
        rig.node.ioctl(object::MR, method::REG_DMABUF_MR, &mut attrs).map(|()| lkey)
    };
    assert_eq!(register(-1, 0, 8, 0), Err(EBADF));
    assert_eq!(register(file.as_raw_fd(), 8, 8, 0), Err(EINVAL));
    assert_eq!(register(file.as_raw_fd(), 0, 8193, 0), Err(EINVAL));
    assert_eq!(register(file.as_raw_fd(), 0, 0, 0), Err(EINVAL));

    rig.mr.lkey = register(file.as_raw_fd(), 16, 64, 0x10_0010).unwrap();
    rig.data.put(0, b"device");
    rig.post(mlx5::opcode::RDMA_READ, &[rig.remote(0), rig.local(0x10_0012, 6)]);
    assert_eq!(rig.outcome(), None);
    assert_eq!(&Pages(memmap2::MmapRaw::map_raw(&file).unwrap()).get::<[u8; 6]>(18), b"device");
}

#[test]
fn uars_are_mapped_only_where_allocated() {
    let rig = Rig::with(&options(|it| it.write_combining = false));
    assert_eq!(rig.context.bf_reg_size, 0);
    assert_eq!(rig.node.alloc_uar(mlx5::uar_type::BF), Err(EOPNOTSUPP));
    for (offset, len) in [(0, 4096), (rig.uar_offset, 1 << 20), (rig.uar_offset + 8, 4096)] {
        let refusal = rig.node.kernel.map(offset, len, Protection::ReadWrite).unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(EINVAL as i32));
    }
}

/// As libibverbs opens a device.
#[test]
fn native_methods_make_a_context() {
    let node = Node::open(&options(|_| ()));
    let mut event_fd = [handle(ASYNC_EVENT_ALLOC_FD_HANDLE, 0)];
    assert_eq!(
        node.ioctl(object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC, &mut event_fd),
        Err(EINVAL)
    );

    let (request, mut response) = (context_request(), mlx5::AllocUcontextResp::new_zeroed());
    let mut attrs = [input(UHW_IN, &request), output(UHW_OUT, response.as_mut_bytes())];
    node.ioctl(object::DEVICE, method::GET_CONTEXT, &mut attrs).unwrap();
    assert_eq!((response.cqe_version, response.tot_bfregs, response.response_length), (1, 0, 72));
    node.ioctl(object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC, &mut event_fd).unwrap();
    drop(event_file(event_fd[0].data as u32));
}

/// As libibverbs creates and destroys queues.
#[test]
fn native_methods_make_queues() {
    let mut rig = Rig::created(&options(|_| ()));
    let (cq_data, qp_data) = (mlx5::CreateCq { flags: 0, ..rig.cq_data() }, rig.qp_data());
    let (mut cqe, mut cqn) = (0_u32, 0_u32);
    let mut cq = [
        handle(CREATE_CQ_HANDLE, 0),
        input(CREATE_CQ_CQE, &15_u32),
        input(CREATE_CQ_USER_HANDLE, &0_u64),
        input(CREATE_CQ_COMP_VECTOR, &0_u32),
        output(CREATE_CQ_RESP_CQE, &mut cqe),
        input(mlx5::attr::CREATE_CQ_UAR_INDEX, &rig.uar_id),
        input(UHW_IN, &cq_data),
        output(UHW_OUT, &mut cqn),
    ];
    rig.node.ioctl(object::CQ, method::CQ_CREATE, &mut cq).unwrap();

    let (asked, mut cap) = (QpCap { max_recv_wr: 4, ..Default::default() }, QpCap::default());
    let mut qp = [
        handle(CREATE_QP_HANDLE, 0),
        handle(CREATE_QP_PD_HANDLE, rig.pd.into()),
        handle(CREATE_QP_SEND_CQ_HANDLE, cq[0].data),
        handle(CREATE_QP_RECV_CQ_HANDLE, cq[0].data),
        input(CREATE_QP_USER_HANDLE, &QP_NAME),
        input(CREATE_QP_CAP, &asked),
        input(CREATE_QP_TYPE, &u64::from(qp_type::RC)),
        output(CREATE_QP_RESP_CAP, &mut cap),
        output(CREATE_QP_RESP_QP_NUM, &mut rig.qp.qpn),
        input(UHW_IN, &qp_data),
    ];
    rig.node.ioctl(object::QP, method::QP_CREATE, &mut qp).unwrap();
    assert_eq!((cqe, cap), (15, asked));
    rig.qp.qp_handle = qp[0].data as u32;
    rig.connect(|_| ());
    rig.post(mlx5::opcode::NOP, &[]);
    assert_eq!(rig.outcome(), None);

    let (mut of_cq, mut of_qp) = (DestroyCqResp::default(), DestroyQpResp::default());
    let mut destroy_cq =
        [handle(DESTROY_CQ_HANDLE, cq[0].data), output(DESTROY_CQ_RESP, &mut of_cq)];
    let mut destroy_qp =
        [handle(DESTROY_QP_HANDLE, qp[0].data), output(DESTROY_QP_RESP, &mut of_qp)];
    assert_eq!(rig.node.ioctl(object::CQ, method::CQ_DESTROY, &mut destroy_cq), Err(EBUSY));
    assert_eq!(rig.node.ioctl(object::QP, method::QP_DESTROY, &mut destroy_qp), Ok(()));
    assert_eq!(rig.node.ioctl(object::CQ, method::CQ_DESTROY, &mut destroy_cq), Ok(()));
}
