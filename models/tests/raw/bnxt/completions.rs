//! Which completions the NIC writes, and what they say.

use bellpull_hw_specs::bnxt::cqe_type::{REQ, RES_RC, TERMINAL};
use bellpull_hw_specs::bnxt::req_status::{LOCAL_QP_OPERATION_ERR, OK};
use bellpull_hw_specs::bnxt::wqe_type::{BIND, RDMA_READ, RDMA_WRITE, RDMA_WRITE_IMM, SEND};
use bellpull_hw_specs::bnxt::{
    CqResRc, CqTerminal, NO_CONS_IDX, RdmaHdr, WR_ID_MASK, res_flag, res_status, wqe_flag,
};
use bellpull_hw_specs::uverbs::{self, cmd, event, qp_state};
use bellpull_models::Model::{BnxtP5, BnxtP7};
use zerocopy::transmute;

use super::rig::{CHIPS, CQES, HANDLE, QP_NAME, Rig};

fn inline(header: RdmaHdr) -> RdmaHdr {
    RdmaHdr { flags: header.flags | wqe_flag::INLINE, ..header }
}

fn unsignaled(header: RdmaHdr) -> RdmaHdr {
    RdmaHdr { flags: 0, ..header }
}

/// Takes the terminal entry, checks that it is the last, and returns its send index.
#[track_caller]
fn terminal(rig: &mut Rig) -> u16 {
    let cqe: CqTerminal = transmute!(rig.poll(TERMINAL));
    assert_eq!(cqe.qp_handle.get(), HANDLE);
    assert_ne!(cqe.rq_cons_idx.get(), NO_CONS_IDX);
    rig.post_empty();
    rig.settle();
    assert!(rig.peek(rig.polled).is_none(), "flushing is left to software");
    cqe.sq_cons_idx.get()
}

#[test]
fn a_queue_pair_that_signals_all_completes_an_unsignaled_request() {
    let mut rig = Rig::new(BnxtP5);
    rig.qp = rig.create_qp(|core, _| core.sq_sig_all = 1).unwrap();
    rig.connect();
    rig.post(unsignaled(rig.header(RDMA_WRITE, 0, 0)), &[]);
    assert_eq!(rig.sent(), (OK, 1));
}

#[test]
fn every_ring_goes_round_many_times() {
    for model in CHIPS {
        let mut rig = Rig::new(model);
        for count in 0..1600_u32 {
            let bytes: Vec<u8> = (0..count % 97).map(|it| (it + count) as u8).collect();
            rig.post_recv(&[rig.sge(0, 96)]);
            rig.post(inline(rig.header(SEND, 0, bytes.len() as u32)), &bytes);
            let cqe: CqResRc = transmute!(rig.poll(RES_RC));
            assert_eq!((cqe.status, cqe.flags.get()), (res_status::OK, 0));
            assert_eq!(cqe.srq_or_rq_wr_id.get() & WR_ID_MASK, count);
            assert_eq!(rig.data.get::<[u8; 96]>(0)[..cqe.length.get() as usize], bytes);
            assert_eq!(rig.sent(), (OK, (count % rig.send_size().0 + 1) as u16));
        }
    }
}

#[test]
fn an_immediate_comes_with_its_flags() {
    let mut rig = Rig::new(BnxtP7);
    rig.post_recv(&[[0; 16]]);
    rig.post(inline(rig.header(RDMA_WRITE_IMM, 64, 3)), b"abc");
    let cqe: CqResRc = transmute!(rig.poll(RES_RC));
    assert_eq!((cqe.flags.get(), cqe.length.get()), (res_flag::IMM | res_flag::RDMA, 3));
    assert_eq!((cqe.imm_data_or_inv_r_key.get(), rig.data.get(64)), (0x0102_0304, *b"abc"));
}

#[test]
fn one_entry_completes_a_batch_up_to_its_last_signalled_request() {
    for model in CHIPS {
        let mut rig = Rig::new(model);
        let write = rig.header(RDMA_WRITE, 0, 0);
        (0..5).for_each(|_| rig.write(write, &[]));
        rig.post(unsignaled(write), &[]);
        assert_eq!(rig.sent(), (OK, 5));
        rig.settle();
        assert!(rig.peek(rig.polled).is_none());

        // The terminal entry vouches for the sixth.
        rig.post_recv(&[rig.sge(0, 8)]);
        rig.node.modify(&rig.qp, qp_state::ERR, |_| ()).unwrap();
        assert_eq!(terminal(&mut rig), 6);
    }
}

#[test]
fn an_error_stands_for_earlier_successes_and_names_a_variable_entry_by_its_slot() {
    for (model, index) in [(BnxtP5, 3), (BnxtP7, 6)] {
        let mut rig = Rig::new(model);
        for kind in [RDMA_WRITE, RDMA_WRITE, BIND, RDMA_WRITE] {
            rig.write(rig.header(kind, 0, 8), &rig.sge(0, 8));
        }
        rig.ring();
        assert_eq!(rig.sent(), (LOCAL_QP_OPERATION_ERR, index));
        assert_eq!(terminal(&mut rig), NO_CONS_IDX);
        assert_eq!(rig.event(), Some((QP_NAME, event::QP_REQ_ERR)));
    }
}

#[test]
fn malformed_entries_fail() {
    for model in CHIPS {
        for case in 0..5 {
            let mut rig = Rig::new(model);
            match case {
                0 => rig.post(rig.header(RDMA_WRITE, 0, 9), &rig.sge(0, 8)),
                1 => rig.post(inline(rig.header(RDMA_WRITE, 0, 17)), &[0; 16]),
                2 => rig.post(inline(rig.header(RDMA_READ, 0, 8)), &[0; 8]),
                3 => rig.post(RdmaHdr { flags: 0x81, ..rig.header(RDMA_WRITE, 0, 0) }, &[]),
                _ => {
                    let len = if rig.is_variable() { 13 * 16 + 1 } else { 6 * 16 + 1 };
                    rig.post(inline(rig.header(RDMA_WRITE, 0, len)), &vec![0; len as usize]);
                }
            }
            assert_eq!(rig.sent().0, LOCAL_QP_OPERATION_ERR, "{model}, case {case}");
        }
        let mut rig = Rig::new(model);
        rig.post_recv(&[]);
        rig.post(rig.header(SEND, 0, 0), &[]);
        assert_eq!(rig.poll(RES_RC).status, res_status::LOCAL_QP_OPERATION_ERR);
    }
}

#[test]
fn destroying_a_busy_queue_pair_leaves_a_terminal_entry() {
    for busy in [false, true] {
        let mut rig = Rig::new(BnxtP5);
        if busy {
            rig.post_recv(&[rig.sge(0, 8)]);
        }
        let request = uverbs::DestroyQp { qp_handle: rig.qp.qp_handle, ..Default::default() };
        rig.node.command::<uverbs::DestroyQpResp>(cmd::DESTROY_QP, &request).unwrap();
        assert_eq!(rig.peek(0).is_some(), busy);
        if busy {
            assert_eq!(terminal(&mut rig), NO_CONS_IDX);
        }
    }
}

#[test]
fn a_queue_that_hears_no_doorbell_overruns() {
    let mut rig = Rig::new(BnxtP5);
    for _ in 0..CQES {
        rig.post_empty();
        rig.take(REQ);
    }
    assert_eq!(rig.event(), None);
    rig.post_empty();
    // bnxt_re passes on no CQ_ERR.
    assert_eq!(rig.node.until(|| rig.event()), (QP_NAME, event::QP_FATAL));
    assert_eq!(rig.event(), None);
    assert!(rig.peek(CQES).is_none());
}
