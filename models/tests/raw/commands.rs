//! Each rule of the commands, by the errno that breaking it gives.

use bellpull_hw_specs::mlx5;
use bellpull_hw_specs::uverbs::qp_state::*;
use bellpull_hw_specs::uverbs::*;
use memmap2::MmapOptions;
use nix::errno::Errno::*;

use crate::node::{Node, RIGHTS, context_request, options};
use crate::queues::Rig;

#[test]
fn context_is_negotiated_once() {
    let node = Node::open(&options(|_| ()));
    let get = |change: fn(&mut mlx5::AllocUcontextReq)| {
        let mut request = context_request();
        change(&mut request);
        node.get_context(&request).map(|(_, response)| response.cqe_version)
    };
    assert_eq!(node.command::<QueryDeviceResp>(cmd::QUERY_DEVICE, &0_u64), Err(EINVAL));
    assert_eq!(node.command::<GetContextResp>(cmd::GET_CONTEXT, &0_u64), Err(EINVAL));
    let qp = CreateQp { qp_type: qp_type::RC, ..Default::default() };
    assert_eq!(node.command::<CreateQpResp>(cmd::CREATE_QP, &qp), Err(EINVAL));
    assert_eq!(get(|it| it.comp_mask = 1), Err(EOPNOTSUPP));
    assert_eq!(get(|it| it.flags = 1), Err(EOPNOTSUPP));
    assert_eq!(get(|it| it.num_low_latency_bfregs = 16), Err(EINVAL));
    assert_eq!(get(|it| it.max_cqe_version = 0), Ok(0));
    assert_eq!(get(|_| ()), Err(EINVAL));
    // The driver writes its response whether or not there is room.
    assert_eq!(node.command::<u32>(cmd::ALLOC_PD, &0_u64), Err(EFAULT));
}

#[test]
fn registration() {
    let rig = Rig::new();
    let refusal = |change: &dyn Fn(&mut RegMr)| rig.reg_mr(change).err();
    assert_eq!(refusal(&|it| it.access_flags = access::REMOTE_WRITE), Some(EINVAL));
    assert_eq!(refusal(&|it| it.access_flags = access::REMOTE_ATOMIC), Some(EINVAL));
    assert_eq!(refusal(&|it| it.access_flags = 1 << 12), Some(EINVAL));
    assert_eq!(refusal(&|it| it.access_flags = access::ON_DEMAND), Some(EOPNOTSUPP));
    assert_eq!(refusal(&|it| it.access_flags = access::RELAXED_ORDERING), None);
    assert_eq!(refusal(&|it| it.hca_va = 8), Some(EINVAL));
    assert_eq!(refusal(&|it| it.length = 0), Some(EINVAL));
    assert_eq!(refusal(&|it| it.length = u64::MAX), Some(EINVAL));
    assert_eq!(refusal(&|it| it.length = 1 << 50), Some(EINVAL));
    assert_eq!(refusal(&|it| it.start = 0), Some(EFAULT));
    assert_eq!(refusal(&|it| it.pd_handle = 999), Some(ENOENT));
    assert_eq!(refusal(&|it| it.pd_handle = rig.cq), Some(EINVAL));

    let read_only = MmapOptions::new().len(8192).map_anon().unwrap().make_read_only().unwrap();
    let start = read_only.as_ptr() as u64;
    assert_eq!(refusal(&|it| it.start = start), Some(EFAULT));
    assert_eq!(refusal(&|it| (it.start, it.access_flags) = (start, access::REMOTE_READ)), None);
}

#[test]
fn completion_queue_creation() {
    use std::os::fd::AsRawFd;
    let rig = Rig::new();
    let size = |change: &dyn Fn(&mut CreateCq, &mut mlx5::CreateCq)| {
        rig.create_cq(change).map(|it| it.0.cqe)
    };
    assert_eq!(size(&|_, _| ()), Ok(15));
    assert_eq!(size(&|core, _| core.cqe = 16), Ok(31));
    assert_eq!(size(&|core, _| core.cqe = 1 << 22), Err(EINVAL));
    assert_eq!(size(&|core, _| core.comp_vector = 4), Err(EINVAL));
    assert_eq!(size(&|core, _| core.comp_channel = rig.events.as_raw_fd()), Err(EBADF));
    assert_eq!(size(&|_, it| it.cqe_size = 32), Err(EINVAL));
    assert_eq!(size(&|_, it| it.flags = 0), Err(EINVAL));
    assert_eq!(size(&|_, it| it.flags |= 8), Err(EINVAL));
    assert_eq!(size(&|_, it| it.reserved1 = 1), Err(EINVAL));
    assert_eq!(size(&|_, it| it.uar_page_index += 1), Err(EINVAL));
    assert_eq!(size(&|_, it| it.cqe_comp_en = 1), Err(EOPNOTSUPP));
    assert_eq!(size(&|_, it| it.buf_addr += 64), Err(EINVAL));
    assert_eq!(size(&|_, it| it.buf_addr = 0), Err(EFAULT));
    assert_eq!(size(&|_, it| it.db_addr = 0), Err(EFAULT));
}

#[test]
fn queue_pair_creation() {
    let rig = Rig::new();
    let refusal = |change: fn(&mut CreateQp, &mut mlx5::CreateQp)| rig.create_qp(change).err();
    assert_eq!(refusal(|core, _| core.qp_type = 1), Some(EINVAL));
    const UC: u8 = 3;
    assert_eq!(refusal(|core, _| core.qp_type = UC), Some(EOPNOTSUPP));
    assert_eq!(refusal(|core, _| core.recv_cq_handle = 999), Some(ENOENT));
    assert_eq!(refusal(|core, _| core.max_recv_wr = 1 << 16), Some(EINVAL));
    assert_eq!(refusal(|core, _| core.max_recv_wr = 0), Some(EINVAL));
    assert_eq!(
        refusal(|core, it| (core.max_recv_wr, it.rq_wqe_count, it.rq_wqe_shift) = (0, 0, 0)),
        None
    );
    assert_eq!(refusal(|_, it| it.rq_wqe_count = 3), None);
    assert_eq!(refusal(|_, it| it.rq_wqe_shift = 3), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.sq_wqe_count = 6), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.sq_wqe_count = 1 << 16), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.flags = 0), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.flags |= 1 << 20), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.flags |= mlx5::qp_flag::SCATTER_CQE), None);
    assert_eq!(refusal(|_, it| it.uidx = mlx5::DEFAULT_UIDX), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.bfreg_index += 1), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.reserved = 1), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.buf_addr = 64), Some(EFAULT));
    assert_eq!(refusal(|_, it| it.buf_addr = 0), Some(EINVAL));
    assert_eq!(refusal(|_, it| it.ece_options = 1), None);

    let version_0 = Rig::with(&options(|it| it.user_index = false));
    assert_eq!(version_0.create_qp(|_, it| it.uidx = 0), Err(EINVAL));
}

#[test]
fn each_transition_needs_exactly_its_attributes() {
    let rig = Rig::created(&options(|_| ()));
    assert_eq!([RTR, RTS, ERR].map(|state| rig.modify(state, |_| ())), [Err(EINVAL); 3]);
    for state in [INIT, RTR, RTS] {
        let mut required = 0;
        let with_qkey = rig.modify(state, |it| {
            required = it.attr_mask & !qp_mask::STATE;
            it.attr_mask |= qp_mask::QKEY;
        });
        assert_eq!(with_qkey, Err(EINVAL));
        for bit in (0..21).map(|bit| 1 << bit).filter(|bit| required & bit != 0) {
            assert_eq!(rig.modify(state, |it| it.attr_mask &= !bit), Err(EINVAL), "{bit:#x}");
        }
        assert_eq!(rig.modify(state, |it| it.attr_mask |= 1 << 22), Err(EOPNOTSUPP));
        rig.modify(state, |_| ()).unwrap();
        assert_eq!(rig.query().qp_state, state);
    }
}

#[test]
fn paths_and_depths() {
    let rig = Rig::created(&options(|_| ()));
    assert_eq!(rig.modify(INIT, |it| it.port_num = 2), Err(EINVAL));
    assert_eq!(rig.modify(INIT, |it| it.pkey_index = 128), Err(EINVAL));
    rig.modify(INIT, |_| ()).unwrap();
    assert_eq!(rig.modify(RTR, |it| it.dest.is_global = 0), Err(EINVAL));
    assert_eq!(rig.modify(RTR, |it| it.dest.port_num = 0), Err(EINVAL));
    assert_eq!(rig.modify(RTR, |it| it.dest.sgid_index = 0), Err(ENODATA));
    assert_eq!(rig.modify(RTR, |it| it.dest.sgid_index = 2), Err(EOPNOTSUPP));
    assert_eq!(rig.modify(RTR, |it| it.dest.sgid_index = 255), Err(EINVAL));
    assert_eq!(rig.modify(RTR, |it| it.dest.dgid = 1_u128.to_be_bytes()), Err(EINVAL));
    assert_eq!(rig.modify(RTR, |it| it.dest.static_rate = 1), Err(EINVAL));
    assert_eq!(rig.modify(RTR, |it| it.path_mtu = 6), Err(EINVAL));
    assert_eq!(rig.modify(RTR, |it| it.max_dest_rd_atomic = 17), Err(EINVAL));
    rig.modify(RTR, |it| (it.max_dest_rd_atomic, it.rq_psn) = (3, 0x100_0007)).unwrap();
    let now = rig.query();
    assert_eq!((now.max_dest_rd_atomic, now.rq_psn, now.dest.hop_limit), (4, 7, 64));
}

#[test]
fn a_query_reports_what_the_card_keeps() {
    let mut rig = Rig::created(&options(|_| ()));
    rig.qp = rig.create_qp(|core, _| core.sq_sig_all = 1).unwrap();
    rig.modify(INIT, |_| ()).unwrap();
    let it = rig.query();
    assert_eq!(it.qp_access_flags, access::REMOTE_WRITE);
    assert_eq!((it.max_rd_atomic, it.max_dest_rd_atomic, it.dest.is_global), (1, 1, 1));

    rig.modify(RTR, |it| (it.dest.sl, it.dest.static_rate) = (3, 16)).unwrap();
    rig.modify(RTS, |_| ()).unwrap();
    let it = rig.query();
    assert_eq!(it.qp_access_flags, RIGHTS & !access::LOCAL_WRITE);
    assert_eq!((it.dest.sl, it.dest.static_rate, it.dest.dlid), (0, 0, 0));
    assert_eq!(rig.modify(SQD, |_| ()), Err(EINVAL));
    rig.modify(RESET, |_| ()).unwrap();
    assert_eq!(rig.query().sq_sig_all, 1);
}

#[test]
fn a_creation_flag_is_unsupported_or_else_unknown() {
    let rig = Rig::new();
    let create = |create_flags| {
        let (pd_handle, send_cq_handle, recv_cq_handle) = (rig.pd, rig.cq, rig.cq);
        let core = ExCreateQp { pd_handle, send_cq_handle, recv_cq_handle, ..Default::default() };
        let core = ExCreateQp { qp_type: qp_type::RC, max_recv_wr: 4, create_flags, ..core };
        let command = cmd::CREATE_QP | cmd::FLAG_EXTENDED;
        rig.node.vendor::<ExCreateQpResp, ()>(command, &core, &rig.qp_data()).err()
    };
    assert_eq!([0, 1, 2].map(create), [None, Some(EINVAL), Some(EOPNOTSUPP)]);
}

#[test]
fn objects_in_use_are_busy() {
    let rig = Rig::new();
    let dealloc_pd = || rig.node.command::<()>(cmd::DEALLOC_PD, &rig.pd);
    let destroy_cq = || rig.node.command::<u64>(cmd::DESTROY_CQ, &[0, 0, rig.cq, 0]);
    assert_eq!((dealloc_pd(), destroy_cq()), (Err(EBUSY), Err(EBUSY)));
    rig.node.command::<u32>(cmd::DESTROY_QP, &[0, 0, rig.qp.qp_handle, 0]).unwrap();
    assert_eq!((dealloc_pd(), destroy_cq()), (Err(EBUSY), Ok(0)));
    rig.node.command::<()>(cmd::DEREG_MR, &rig.mr.mr_handle).unwrap();
    assert_eq!([dealloc_pd(), dealloc_pd()], [Ok(()), Err(ENOENT)]);
}
