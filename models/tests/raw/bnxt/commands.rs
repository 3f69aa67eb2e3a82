//! What the kernel driver negotiates, pins and refuses.

use bellpull_hw_specs::bnxt::uctx_mask::*;
use bellpull_hw_specs::bnxt::{self, AtomicHdr, req_status, wqe_type};
use bellpull_hw_specs::uverbs::{self, access, atomic_cap, cmd, mtu, qp_mask, qp_state, srq_mask};
use bellpull_models::Model::{BnxtP5, BnxtP7};
use memmap2::MmapOptions;
use nix::errno::Errno::{EFAULT, EINVAL, EIO};
use zerocopy::transmute;

use super::rig::{CHIPS, CQES, Rig};
use crate::node::{Node, Pages, event_file, options};

#[test]
fn a_library_gets_only_the_modes_that_it_asks_for() {
    let cases = [
        (BnxtP5, "", 0, (0x1750, 0, 0)),
        (BnxtP5, "", 3, (0x1750, HAVE_MODE | POW2_DISABLED, 0)),
        (BnxtP5, "msn-table,pacing", 0, (0x1750, MSN_TABLE_ENABLED | DBR_PACING_ENABLED, 0)),
        (BnxtP7, "", 1, (0x1760, MSN_TABLE_ENABLED | POW2_DISABLED, 0)),
        (BnxtP7, "chip=0x1770", 2, (0x1770, MSN_TABLE_ENABLED | HAVE_MODE, 1)),
    ];
    for (model, variant, comp_mask, expected) in cases {
        let node = Node::of(model, &options(|it| it.vary(variant).unwrap()));
        let (core, it): (uverbs::GetContextResp, bnxt::UctxResp) =
            node.vendor(cmd::GET_CONTEXT, &0_u64, &bnxt::UctxReq { comp_mask }).unwrap();
        drop(event_file(core.async_fd));
        assert_eq!((it.chip_id0 & 0xffff, it.comp_mask ^ HAVE_CCTX, it.mode), expected);
    }
}

#[test]
fn the_table_after_the_ring_is_pinned_too() {
    for model in CHIPS {
        let rig = Rig::new(model);
        assert_eq!(rig.cq.0.cqe, CQES + 1);
        // A ring of 64 KiB, with as much to spare before it, and after it what cannot be written.
        let memory = MmapOptions::new().len(3 << 16).map_anon().unwrap();
        let spare = memory.as_ptr().expose_provenance() as u64;
        let start = spare + (1 << 16);
        // SAFETY: the last third of the mapping is never accessed.
        let guarded = unsafe { libc::mprotect((start + (1 << 16)) as _, 1 << 16, libc::PROT_READ) };
        assert_eq!(guarded, 0);
        let create = |qpsva, entries: u32| {
            let created = rig.create_qp(|core, vendor| {
                (core.max_send_wr, vendor.sq_slots) = (entries - 129, entries * 8);
                vendor.qpsva = qpsva;
            });
            created.map(drop)
        };
        assert_eq!(create(start, 512), Err(EFAULT));
        assert_eq!(create(spare + 64, 160), Err(EINVAL));
        assert_eq!(create(start, 256), Ok(()));
    }
}

#[test]
fn a_ring_of_slots_must_be_pinned_as_far_as_it_is_rounded() {
    let rig = Rig::new(BnxtP7);
    let create = |slots| rig.create_qp(|_, vendor| vendor.sq_slots = slots).err();
    // Linux pins whole pages, and a large one holds all of the smallest ring.
    let refusal = (bellpull_base::os::page_size() == 4096).then_some(EIO);
    assert_eq!([1, 256].map(create), [refusal, None]);
}

#[test]
fn the_driver_overrides_rights_and_depths_and_forgets_the_flow_label() {
    let rig = Rig::with(BnxtP5, &options(|it| it.jumbo_frames = false));
    let qp = rig.create_qp(|core, _| core.max_inline_data = 1).unwrap();
    assert_eq!(qp.max_inline_data, 96);
    rig.node.modify(&qp, qp_state::INIT, |it| it.qp_access_flags = 0).unwrap();
    let too_long = rig.node.port().active_mtu + 1;
    assert_eq!(rig.node.modify(&qp, qp_state::RTR, |it| it.path_mtu = too_long), Err(EINVAL));
    assert_eq!(rig.node.modify(&qp, qp_state::RTR, |it| it.max_dest_rd_atomic = 127), Err(EINVAL));
    let none = |it: &mut uverbs::ModifyQp| (it.max_dest_rd_atomic, it.dest.flow_label) = (0, 7);
    rig.node.modify(&qp, qp_state::RTR, none).unwrap();
    rig.node.modify(&qp, qp_state::RTS, |it| it.max_rd_atomic = 200).unwrap();

    let query = uverbs::QueryQp { qp_handle: qp.qp_handle, ..Default::default() };
    let it: uverbs::QueryQpResp = rig.node.command(cmd::QUERY_QP, &query).unwrap();
    assert_eq!(
        it.qp_access_flags,
        access::LOCAL_WRITE | access::REMOTE_READ | access::REMOTE_WRITE
    );
    assert_eq!((it.max_dest_rd_atomic, it.max_rd_atomic, it.dest.flow_label), (1, 126, 0));
    assert_eq!((it.max_send_wr, it.max_recv_wr), (137, 5));
}

#[test]
fn any_partition_index_mtu_code_or_stated_state_will_do_and_a_query_gives_none_back() {
    let rig = Rig::new(BnxtP5);
    let qp = rig.create_qp(|core, _| core.sq_sig_all = 1).unwrap();
    rig.node.modify(&qp, qp_state::INIT, |it| it.pkey_index = 7).unwrap();
    rig.node.modify(&qp, qp_state::RTR, |it| (it.path_mtu, it.dest.sl) = (0, 3)).unwrap();
    let stating = |state| {
        rig.node.modify(&qp, qp_state::RTS, |it| {
            (it.attr_mask, it.cur_qp_state) = (it.attr_mask | qp_mask::CUR_STATE, state);
        })
    };
    assert_eq!([qp_state::ERR + 1, qp_state::INIT].map(stating), [Err(EINVAL), Ok(())]);

    let query = uverbs::QueryQp { qp_handle: qp.qp_handle, ..Default::default() };
    let it: uverbs::QueryQpResp = rig.node.command(cmd::QUERY_QP, &query).unwrap();
    assert_eq!((it.qp_state, it.cur_qp_state), (qp_state::RTS, qp_state::RESET));
    assert_eq!(
        (it.pkey_index, it.path_mtu, it.dest.sl, it.sq_sig_all),
        (0xffff, mtu::MTU_256, 0, 0)
    );
}

#[test]
fn a_shared_queue_reports_its_ring_and_spares_no_check() {
    let (rig, ring) = (Rig::new(BnxtP5), Pages::new(4096));
    let core =
        uverbs::CreateSrq { pd_handle: rig.pd, max_wr: 10, max_sge: 1, ..Default::default() };
    let vendor = bnxt::SrqReq { srqva: ring.address(0), srq_handle: 0 };
    let (srq, _): (uverbs::CreateSrqResp, bnxt::SrqResp) =
        rig.node.vendor(cmd::CREATE_SRQ, &core, &vendor).unwrap();
    let srq_handle = srq.srq_handle;
    let query = uverbs::QuerySrq { srq_handle, ..Default::default() };
    let found: uverbs::QuerySrqResp = rig.node.command(cmd::QUERY_SRQ, &query).unwrap();
    assert_eq!((srq.max_wr, found.max_wr), (10, 11));

    let modify = |attr_mask| {
        let request = uverbs::ModifySrq { srq_handle, attr_mask, max_wr: 0, srq_limit: 1 };
        rig.node.command::<()>(cmd::MODIFY_SRQ, &request)
    };
    let masks = [0, srq_mask::LIMIT | 4, srq_mask::LIMIT];
    assert_eq!(masks.map(modify), [Err(EINVAL), Err(EINVAL), Ok(())]);

    let sharing = |depth| {
        let qp = rig
            .create_qp(|it, _| (it.is_srq, it.srq_handle, it.max_recv_wr) = (1, srq_handle, depth));
        qp.map(|it| it.max_recv_wr)
    };
    assert_eq!([4, u32::MAX].map(sharing), [Ok(4), Err(EINVAL)]);
}

#[test]
fn atomics_work_only_where_they_are_advertised() {
    let cases = [
        (true, (atomic_cap::GLOB, req_status::OK, [45, 40])),
        (false, (atomic_cap::NONE, req_status::LOCAL_QP_OPERATION_ERR, [40_u64, 0])),
    ];
    for (atomics, expected) in cases {
        let mut rig = Rig::with(BnxtP7, &options(|it| it.atomics = atomics));
        let device: uverbs::QueryDeviceResp = rig.node.command(cmd::QUERY_DEVICE, &0_u64).unwrap();
        rig.data.put(0, &40_u64);
        let like = rig.header(wqe_type::ATOMIC_FA, 0, 0);
        let (remote_key, swap_data, cmp_data) = (like.remote_key, 5.into(), 9.into());
        let add = AtomicHdr { remote_key, swap_data, cmp_data, ..transmute!(like) };
        rig.post(transmute!(add), &rig.sge(8, 8));
        assert_eq!((device.atomic_cap, rig.sent().0, rig.data.get(0)), expected);
    }
}
