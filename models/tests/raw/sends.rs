//! What the NIC makes of WQEs and doorbells.

use bellpull_hw_specs::mlx5::opcode::*;
use bellpull_hw_specs::mlx5::syndrome::*;
use bellpull_hw_specs::mlx5::{self, BF_OFFSET, cqe_opcode, ctrl};
use bellpull_hw_specs::uverbs::{access, event, link_layer, qp_state};
use zerocopy::transmute;

use crate::node::options;
use crate::queues::{BLOCKS, QP_NAME, Rig, UIDX};

const END: [u8; 16] = transmute!([0, mlx5::INVALID_LKEY.to_be(), 0, 0]);

fn inline(data: &[u8]) -> Vec<[u8; 16]> {
    let mut bytes = [&(mlx5::INLINE_SEG | data.len() as u32).to_be_bytes(), data].concat();
    bytes.resize(bytes.len().next_multiple_of(16), 0xee);
    bytes.as_chunks().0.to_vec()
}

#[test]
fn inline_data_wrap_at_every_block() {
    let mut rig = Rig::with(&options(|it| it.late_placement = false));
    for lap in 0..3 * BLOCKS as u8 {
        let data: [u8; 150] = std::array::from_fn(|index| index as u8 ^ lap);
        let counter = rig.posted;
        rig.post(RDMA_WRITE, &[vec![rig.remote(64)], inline(&data)].concat());
        let cqe = rig.poll();
        assert_eq!((cqe.op_own >> 4, cqe.wqe_counter.get()), (cqe_opcode::REQ, counter));
        assert_eq!(rig.data.get::<[u8; 150]>(64), data);
    }
}

#[test]
fn a_send_fills_the_receive_up_to_its_terminator() {
    let mut rig = Rig::new();
    rig.data.put(0, b"pull");
    rig.post_recv([rig.local(100, 3), rig.local(200, 8)]);
    rig.post(SEND_IMM, &[inline(b"bell")[0], rig.local(0, 4)]);
    let cqe = rig.poll();
    assert_eq!(cqe.op_own >> 4, cqe_opcode::RESP_SEND_IMM);
    assert_eq!((cqe.byte_cnt.get(), cqe.imm_inval_pkey.get()), (8, 0x0102_0304));
    assert_eq!(
        (cqe.srqn_uidx.get() & 0xff_ffff, cqe.sop_drop_qpn.get() & 0xff_ffff),
        (UIDX, rig.qp.qpn)
    );
    assert_eq!((&rig.data.get(100), &rig.data.get(200)), (b"bel", b"lpull"));
    assert_eq!(rig.outcome(), None);

    rig.post_recv([rig.local(100, 3), END]);
    rig.post(SEND, &[rig.local(0, 4)]);
    assert_eq!(rig.outcome(), Some(LOCAL_LENGTH_ERR));
}

#[test]
fn atomics_take_big_endian_operands_and_give_native_results() {
    let mut rig = Rig::new();
    rig.data.put(8, &40_u64);
    let operands = |swap_add: u64, compare: u64| transmute!([swap_add.to_be(), compare.to_be()]);
    rig.post(ATOMIC_FA, &[rig.remote(8), operands(2, 999), rig.local(16, 8)]);
    rig.post(ATOMIC_CS, &[rig.remote(8), operands(7, 42), rig.local(24, 8)]);
    assert_eq!([rig.outcome(), rig.outcome()], [None; 2]);
    assert_eq!(rig.data.get::<[u64; 3]>(8), [7, 40, 42]);
}

#[test]
fn no_responder_depth_turns_reads_off() {
    let mut rig = Rig::created(&options(|_| ()));
    rig.connect(|it| it.max_dest_rd_atomic = 0);
    rig.post(RDMA_READ, &[rig.remote(0), rig.local(8, 8)]);
    assert_eq!(rig.until(|| rig.event()), (QP_NAME, event::QP_REQ_ERR));
}

#[test]
fn written_data_land_late_and_a_read_pushes_them() {
    let mut rig = Rig::new();
    // If this thread is held up, the timer may place a write before it looks.
    let seen_late = (1..100_u64).any(|value| {
        rig.data.put(0, &value);
        rig.post(RDMA_WRITE, &[rig.remote(64), rig.local(0, 8)]);
        assert_eq!(rig.outcome(), None);
        let late = rig.data.get::<u64>(64) != value;
        rig.post(RDMA_READ, &[rig.remote(512), rig.local(128, 1)]);
        assert_eq!((rig.poll().byte_cnt.get(), rig.data.get(64)), (1, value));
        late
    });
    assert!(seen_late);
    rig.post(RDMA_WRITE, &[rig.remote(256), inline(&[9])[0]]);
    rig.until(|| (rig.data.get::<u8>(256) == 9).then_some(()));
}

#[test]
fn only_relaxed_ordering_lets_a_flag_pass_its_data() {
    for relaxed in [false, true] {
        let mut rig = Rig::new();
        let ordering = if relaxed { access::RELAXED_ORDERING } else { 0 };
        rig.mr = rig.reg_mr(|it| it.access_flags |= ordering).unwrap();
        let passed = (1..=200_u8).any(|value| {
            rig.write(&rig.entry(RDMA_WRITE, &[rig.remote(64), inline(&[value])[0]]));
            rig.post(RDMA_WRITE, &[rig.remote(128), inline(&[value])[0]]);
            let landed = |rig: &Rig, at| (rig.data.get::<u8>(at) == value).then_some(());
            rig.until(|| landed(&rig, 128));
            let passed = landed(&rig, 64).is_none();
            assert_eq!([rig.outcome(), rig.outcome()], [None; 2]);
            rig.until(|| landed(&rig, 64));
            passed
        });
        assert_eq!(passed, relaxed);
    }
}

#[test]
fn a_fenced_write_sends_what_the_read_before_it_fetched() {
    let mut rig = Rig::with(&options(|it| it.late_placement = false));
    rig.data.put(0, &5_u8);
    rig.write(&rig.entry(RDMA_READ, &[rig.remote(0), rig.local(1, 1)]));
    let mut write = rig.entry(RDMA_WRITE, &[rig.remote(2), rig.local(1, 1)]);
    write[11] |= ctrl::FENCE;
    rig.post_raw(&write);
    assert_eq!([rig.outcome(), rig.outcome()], [None; 2]);
    assert_eq!(rig.data.get::<[u8; 3]>(0), [5; 3]);
}

#[test]
fn nothing_is_sent_without_a_doorbell() {
    let mut rig = Rig::new();
    rig.post(NOP, &[]);
    rig.write(&rig.entry(NOP, &[]));
    assert_eq!(rig.outcome(), None);
    while rig.node.machine.step() {}
    assert_eq!(rig.peek(1), None);
}

#[test]
fn a_malformed_entry_fails_in_its_turn() {
    type Change = fn(&mut Vec<u8>);
    let cases: [(u8, Change); 10] = [
        (LOCAL_QP_OP_ERR, |it| it[0] = 1),
        (LOCAL_QP_OP_ERR, |it| it[2] ^= 1),
        (LOCAL_QP_OP_ERR, |it| it[3] = 0x7e),
        (LOCAL_QP_OP_ERR, |it| it[6] ^= 1),
        (LOCAL_QP_OP_ERR, |it| it[7] = 1),
        (LOCAL_QP_OP_ERR, |it| it[9] = 1),
        (LOCAL_QP_OP_ERR, |it| it[32..36].copy_from_slice(&[0x80, 0, 0, 13])),
        (LOCAL_QP_OP_ERR, |it| (it[3], it[32]) = (RDMA_READ, 0x80)),
        (LOCAL_LENGTH_ERR, |it| it[35] = 0),
        (LOCAL_PROT_ERR, |it| it[39] ^= 1),
    ];
    for (case, (syndrome, change)) in cases.into_iter().enumerate() {
        let mut rig = Rig::new();
        let segments = [rig.remote(64), rig.local(0, 8)];
        rig.write(&rig.entry(RDMA_WRITE, &segments));
        let mut entry = rig.entry(RDMA_WRITE, &segments);
        entry[11] = 0;
        change(&mut entry);
        rig.write(&entry);
        rig.post(NOP, &[]);
        let outcomes = [(); 3].map(|()| rig.outcome());
        assert_eq!(outcomes, [None, Some(syndrome), Some(WR_FLUSH_ERR)], "case {case}");
    }
}

#[test]
fn blueflame_is_accepted_in_either_half_of_either_register() {
    let mut rig = Rig::new();
    for register in (BF_OFFSET..).step_by(256).take(4) {
        let mut entry = rig.entry(RDMA_WRITE, &[vec![rig.remote(0)], inline(&[1; 100])].concat());
        rig.write(&entry);
        entry.resize(192, 0xdd);
        rig.store(register, &entry);
        assert_eq!(rig.outcome(), None);
    }
}

#[test]
fn a_wrong_doorbell_is_fatal() {
    type Ring = fn(&mut Rig, Vec<u8>);
    let cases: [(&str, Ring); 7] = [
        ("before the record", |rig, entry| rig.store(BF_OFFSET, &entry[..8])),
        ("for an earlier entry", |rig, entry| {
            rig.write(&entry);
            rig.write(&rig.entry(NOP, &[]));
            rig.store(BF_OFFSET, &entry[..8]);
        }),
        ("not the ring's bytes", |rig, mut entry| {
            rig.write(&entry);
            entry[47] ^= 1;
            entry.resize(64, 0);
            rig.store(BF_OFFSET, &entry);
        }),
        ("part of a block", |rig, entry| {
            rig.write(&entry);
            rig.store(BF_OFFSET, &entry);
        }),
        ("inside a register", |rig, entry| {
            rig.write(&entry);
            rig.store(BF_OFFSET + 64, &entry[..8]);
        }),
        ("another UAR", |rig, entry| {
            rig.uar_offset = rig.node.alloc_uar(mlx5::uar_type::NC).unwrap().1;
            let protection = bellpull_providers::seam::Protection::ReadWrite;
            rig.uar.0 = rig.node.kernel.map(rig.uar_offset, 4096, protection).unwrap();
            rig.post_raw(&entry);
        }),
        ("more than the ring holds", |rig, _| {
            (0..BLOCKS).for_each(|_| rig.write(&rig.entry(NOP, &[])));
            rig.post(NOP, &[]);
        }),
    ];
    for (case, ring) in cases {
        let mut rig = Rig::new();
        let entry = rig.entry(RDMA_WRITE, &[rig.remote(64), rig.local(0, 8)]);
        ring(&mut rig, entry);
        assert_eq!(rig.event(), Some((QP_NAME, event::QP_FATAL)), "{case}");
        assert_eq!(rig.query().qp_state, qp_state::ERR, "{case}");
    }
}

#[test]
fn a_failed_queue_pair_flushes_until_it_is_reset() {
    let mut rig = Rig::new();
    rig.post_recv([END; 2]);
    rig.modify(qp_state::ERR, |_| ()).unwrap();
    rig.post(NOP, &[]);
    rig.post_recv([END; 2]);
    assert_eq!([(); 3].map(|()| rig.outcome()), [Some(WR_FLUSH_ERR); 3]);

    rig.modify(qp_state::RESET, |_| ()).unwrap();
    (rig.posted, rig.receives) = (0, 0);
    rig.connect(|_| ());
    rig.post_recv([END; 2]);
    rig.post(SEND, &[]);
    assert_eq!([rig.outcome(), rig.outcome()], [None; 2]);
}

#[test]
fn infiniband_needs_only_a_lid() {
    let mut rig = Rig::with(&options(|it| it.infiniband = true));
    let port = rig.node.port();
    assert!(port.link_layer == link_layer::INFINIBAND && (1..0xc000).contains(&port.lid));
    rig.data.put(0, &3_u8);
    rig.post(RDMA_READ, &[rig.remote(0), rig.local(1, 1)]);
    assert_eq!((rig.outcome(), rig.data.get(1)), (None, 3_u8));
}

#[test]
fn the_flow_label_picks_the_source_port() {
    let peer = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    peer.set_nonblocking(true).unwrap();
    let dlid = peer.local_addr().unwrap().port();
    let mut rig = Rig::created(&options(|_| ()));
    // Above the range from which Linux hands out ports, so that it is free.
    rig.connect(|it| (it.dest.dlid, it.dest.flow_label) = (dlid, 0x1_3e50));
    rig.post(SEND, &[]);
    let (_, from) = rig.until(|| peer.recv_from(&mut [0; 64]).ok());
    assert_eq!(from.port(), 0xfe54);
}
