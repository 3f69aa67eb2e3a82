//! What the firmware refuses, and with which status.

use bellpull_hw_specs::mlx5::ifc::status::*;
use bellpull_hw_specs::mlx5::ifc::*;
use bellpull_hw_specs::mlx5::opcode::UMR;

use super::super::keys::MTT;
use super::super::objects::BUDGET;
use super::driver::{COMMAND_QUEUE, Driver, FIRST_BLOCK, RAM, Reply, input, with_context};
use super::queues::Queues;
use crate::pci::heap;

#[test]
fn the_function_starts_in_order() {
    let mut driver = Driver::new("");
    driver.store(0x10, &COMMAND_QUEUE.to_be_bytes());
    assert_eq!([0x4, 0x14].map(|at| driver.load(at)), [5 << 16 | 4030, 0x1056]);
    assert_eq!(driver.order(op::QUERY_ISSI, 0), Err(BAD_SYS_STATE_ERR));
    driver.order(op::ENABLE_HCA, 0).unwrap();
    assert_eq!(driver.order(op::ALLOC_PD, 0), Err(BAD_SYS_STATE_ERR));
    assert_eq!(driver.order(op::INIT_HCA, 0), Err(BAD_SYS_STATE_ERR), "it has no pages");
    let greedy = [(cmd_hca_cap::LOG_MAX_QP, 18)];
    let greedy = with_context(query_hca_cap_out::CAPABILITY, &greedy, &[]);
    assert_eq!(driver.command(op::SET_HCA_CAP, &greedy), Err(BAD_PARAM_ERR));

    driver.boot().unwrap();
    let pd = driver.order(op::ALLOC_PD, 0).unwrap();
    assert_eq!(driver.order(0xfff, 0), Err(BAD_OP_ERR));
    driver.boot().unwrap();
    assert_eq!(driver.order(op::DEALLOC_PD, pd), Err(BAD_RES_ERR), "it outlived its driver");
}

#[test]
fn a_broken_mailbox_is_not_delivered() {
    let mut driver = Queues::new("").driver;
    for (address, field, value, expected) in [
        (COMMAND_QUEUE, cmd_layout::TYPE, 6, delivery::CMD_DESCR_ERR),
        (COMMAND_QUEUE, cmd_layout::INLEN, u32::MAX.into(), delivery::IN_LENGTH_ERR),
        (COMMAND_QUEUE, cmd_layout::OUTLEN, 4, delivery::OUT_LENGTH_ERR),
        (COMMAND_QUEUE, cmd_layout::OUT_PTR, 8, delivery::OUT_PTR_ALIGN_ERR),
        (COMMAND_QUEUE, cmd_layout::TOKEN, 1, delivery::TOK_ERR),
        (FIRST_BLOCK, cmd_prot_block::NEXT, FIRST_BLOCK, delivery::BAD_BLK_NUM_ERR),
        (FIRST_BLOCK, cmd_prot_block::NEXT, RAM, delivery::FW_ERR),
    ] {
        driver.prepare(&input(1024, &[(mbox_in::OPCODE, op::NOP)]));
        let mut bytes = driver.peek::<{ cmd_prot_block::SIZE }>(address);
        field.set(&mut bytes, value);
        driver.poke(address, &bytes);
        assert_eq!(driver.announce()[63], expected << 1, "{field:?}");
    }
}

#[test]
fn an_object_needs_those_that_it_uses_and_they_outlive_it() {
    let mut queues = Queues::new("");
    assert_eq!(queues.qp(0x999, &[]).unwrap_err(), BAD_RES_ERR);
    let rmp = queues.rmp(0).unwrap();
    for field in [qpc::PD, qpc::CQN_RCV, qpc::UAR_PAGE] {
        assert_eq!(queues.qp(rmp, &[(field, 0x999)]).unwrap_err(), BAD_RES_ERR, "{field:?}");
    }
    let qp = queues.qp(rmp, &[]).unwrap();
    queues.driver.order(op::DESTROY_MKEY, queues.lkey >> 8).unwrap();
    let in_order = [
        (op::DESTROY_QP, qp.number),
        (op::DESTROY_CQ, queues.cq.number),
        (op::DESTROY_EQ, queues.eq.number),
        (op::DESTROY_RMP, rmp),
        (op::DEALLOC_PD, queues.pd),
    ];
    let mut destroy = |(opcode, number)| queues.driver.order(opcode, number).map(drop);
    in_order[1..].iter().for_each(|&it| assert_eq!(destroy(it), Err(BAD_RES_STATE_ERR), "{it:x?}"));
    assert_eq!(in_order.map(&mut destroy), [Ok(()); 5]);
    assert_eq!(in_order.map(&mut destroy), [Err(BAD_RES_ERR); 5]);
}

/// `ibv_close_device` frees the UARs of the queues that a program has left open.
#[test]
fn a_queue_needs_a_uar_and_may_outlive_it() {
    type Create = fn(&mut Queues) -> Reply<u32>;
    let kinds: [(u32, Create); 4] = [
        (op::DESTROY_QP, |it| {
            it.qp(0, &[(qpc::RQ_TYPE, rq_type::ZERO_LEN_RQ)]).map(|qp| qp.number)
        }),
        (op::DESTROY_SQ, |it| it.sq().map(|sq| sq.number)),
        (op::DESTROY_CQ, |it| it.driver.create(op::CREATE_CQ, &it.cq_input(0, &[]))),
        (op::DESTROY_EQ, |it| {
            let eq = with_context(create_eq_in::EQ_CONTEXT_ENTRY, &[(eqc::UAR_PAGE, it.uar)], &[0]);
            it.driver.create(op::CREATE_EQ, &eq)
        }),
    ];
    let queues = &mut Queues::new("");
    for (destroy, create) in kinds {
        queues.uar = queues.driver.order(op::ALLOC_UAR, 0).unwrap();
        let queue = create(queues).unwrap();
        queues.driver.order(op::DEALLOC_UAR, queues.uar).unwrap();
        queues.driver.order(destroy, queue).unwrap();
        assert_eq!(create(queues), Err(BAD_RES_ERR), "{destroy:#x}");
    }
}

#[test]
fn an_ethernet_queue_holds_its_domain_unless_it_names_none() {
    let mut queues = Queues::new("");
    queues.pd = queues.driver.order(op::ALLOC_PD, 0).unwrap();
    let sq = queues.sq().unwrap().number;
    assert_eq!(queues.driver.order(op::DEALLOC_PD, queues.pd), Err(BAD_RES_STATE_ERR));
    queues.driver.order(op::DESTROY_SQ, sq).unwrap();
    queues.driver.order(op::DEALLOC_PD, queues.pd).unwrap();
    for (pd, outcome) in [(queues.pd, Err(BAD_RES_ERR)), (0, Ok(()))] {
        queues.pd = pd;
        assert_eq!([queues.sq().map(drop), queues.listen(0).map(drop)], [outcome; 2]);
    }
}

#[test]
fn a_queue_pair_holds_the_domain_that_it_names_on_the_way_to_init() {
    for kind in [service::RC, service::REG_UMR] {
        let mut queues = Queues::new("");
        let pds = [(); 2].map(|()| queues.driver.order(op::ALLOC_PD, 0).unwrap());
        queues.pd = pds[0];
        let qp = queues.qp(0, &[(qpc::ST, kind), (qpc::RQ_TYPE, rq_type::ZERO_LEN_RQ)]).unwrap();
        let mut init = |pd| queues.transition(op::RST2INIT_QP, qp.number, &[(qpc::PD, pd)]);
        assert_eq!([init(0x999), init(pds[1])], [Err(BAD_RES_ERR), Ok(())]);
        let freed = pds.map(|pd| queues.driver.order(op::DEALLOC_PD, pd).map(drop));
        assert_eq!(freed, [Ok(()), Err(BAD_RES_STATE_ERR)]);
    }
}

#[test]
fn a_key_holds_the_domain_that_it_is_in_now() {
    let mut queues = Queues::new("");
    let qp = &mut queues.connection(0, &[]).unwrap();
    let pds = [(); 2].map(|()| queues.driver.order(op::ALLOC_PD, 0).unwrap());
    queues.pd = pds[0];
    let key = queues.fast_key().unwrap();
    assert_eq!(queues.driver.order(op::DEALLOC_PD, pds[0]), Err(BAD_RES_STATE_ERR));
    let control = input(umr_ctrl_seg::SIZE, &[(umr_ctrl_seg::MKEY_MASK, mkey_mask::PD as u32)]);
    queues.post(qp, UMR, key, &[control, input(mkc::SIZE, &[(mkc::PD, pds[1])])].concat());
    let freed = pds.map(|pd| queues.driver.order(op::DEALLOC_PD, pd).map(drop));
    assert_eq!(freed, [Ok(()), Err(BAD_RES_STATE_ERR)]);
}

#[test]
fn what_a_frame_can_be_sent_on_to_is_in_use_but_the_root_is_not() {
    let mut queues = Queues::new("");
    let ((tir, root), driver) = (queues.listen(0).unwrap(), &mut queues.driver);
    let plain = [0; create_flow_table_in::SIZE];
    let [next, last] = [(); 2].map(|()| driver.create(op::CREATE_FLOW_TABLE, &plain).unwrap());
    let on = |table, fields: &[_]| {
        let size = set_fte_in::SIZE + dest_format::SIZE;
        input(size, &[&[(destroy_flow_group_in::TABLE_ID, table)], fields].concat())
    };
    let miss =
        [(flow_table_context::TABLE_MISS_ACTION, 1), (flow_table_context::TABLE_MISS_ID, last)];
    let miss = miss.map(|(it, value)| (it.within(create_flow_table_in::FLOW_TABLE_CONTEXT), value));
    // It is the first of its kind, as the TIR is.
    let group = tir;
    let forward = [
        (flow_context::GROUP_ID, group),
        (flow_context::ACTION, 4),
        (flow_context::DESTINATION_LIST_SIZE, 1),
        (dest_format::DESTINATION_TYPE.within(flow_context::DESTINATION), 1),
        (dest_format::DESTINATION_ID.within(flow_context::DESTINATION), next),
    ];
    let mut forward =
        on(root, &forward.map(|(it, value)| (it.within(set_fte_in::FLOW_CONTEXT), value)));
    mbox_in::OP_MOD.set(&mut forward, 1_u8);
    let (tir, group) = (
        input(16, &[(mbox_in::NUMBER, tir)]),
        on(root, &[(destroy_flow_group_in::GROUP_ID, group)]),
    );

    const IN_USE: Reply<()> = Err(BAD_RES_STATE_ERR);
    let script = [
        (op::DESTROY_TIR, &tir, IN_USE),
        (op::SET_FLOW_TABLE_ENTRY, &forward, Ok(())),
        (op::DESTROY_TIR, &tir, Ok(())),
        (op::MODIFY_FLOW_TABLE, &on(next, &miss), Ok(())),
        (op::DESTROY_FLOW_TABLE, &on(next, &[]), IN_USE),
        (op::DESTROY_FLOW_TABLE, &on(last, &[]), IN_USE),
        (op::DESTROY_FLOW_GROUP, &group, IN_USE),
        (op::DELETE_FLOW_TABLE_ENTRY, &on(root, &[]), Ok(())),
        (op::DESTROY_FLOW_TABLE, &on(next, &[]), Ok(())),
        (op::DESTROY_FLOW_TABLE, &on(last, &[]), Ok(())),
        (op::CREATE_FLOW_TABLE, &on(0, &miss), Err(BAD_RES_ERR)),
        (op::DESTROY_FLOW_GROUP, &group, Ok(())),
        (op::DESTROY_FLOW_TABLE, &on(root, &[]), Ok(())),
    ];
    for (line, (opcode, input, outcome)) in script.into_iter().enumerate() {
        assert_eq!(driver.command(opcode, input).map(drop), outcome, "line {line}");
    }
}

#[test]
fn sizes_and_page_lists_are_checked() {
    let mut queues = Queues::new("objects=2");
    let page = queues.driver.page();
    let mut cq = |changes: &[_]| {
        let command = queues.cq_input(page, changes);
        queues.driver.create(op::CREATE_CQ, &command).map(drop)
    };
    for change in [(cqc::LOG_CQ_SIZE, 7), (cqc::PAGE_OFFSET, 49), (cqc::DBR_ADDR, 4)] {
        assert_eq!(cq(&[change]), Err(BAD_PARAM_ERR), "{change:?}");
    }
    assert_eq!(cq(&[(cqc::LOG_CQ_SIZE, 23), (cqc::LOG_PAGE_SIZE, 20)]), Err(BAD_PARAM_ERR));
    assert_eq!([cq(&[(cqc::LOG_CQ_SIZE, 6)]), cq(&[])], [Ok(()), Err(LIM_ERR)]);
    assert_eq!(queues.driver.order(op::CREATE_CQ, 0), Err(BAD_INP_LEN_ERR));

    let mut key = |change| {
        let fields =
            [(mkc::PD, queues.pd), (mkc::ACCESS_MODE_1_0, MTT), (mkc::LOG_PAGE_SIZE, 12), change];
        let command = with_context(create_mkey_in::MEMORY_KEY_MKEY_ENTRY, &fields, &[]);
        queues.driver.create(op::CREATE_MKEY, &command).map(drop)
    };
    assert_eq!(key((mkc::LEN, 1)), Err(BAD_PARAM_ERR), "it has no page for its byte");
    assert_eq!(key((mkc::TRANSLATIONS_OCTWORD_SIZE, u32::MAX)), Err(LIM_ERR));
    assert_eq!([key((mkc::FREE, 1)), key((mkc::FREE, 1))], [Ok(()), Err(NO_RES_ERR)]);
}

#[test]
fn queue_pairs_run_out_before_they_outgrow_the_budget() {
    let mut queues = Queues::new("");
    let fields = [
        (qpc::PD, queues.pd),
        (qpc::UAR_PAGE, queues.uar),
        (qpc::CQN_SND, queues.cq.number),
        (qpc::CQN_RCV, queues.cq.number),
        (qpc::LOG_SQ_SIZE, 10),
        (qpc::LOG_PAGE_SIZE, 5),
    ];
    let (create, mut last) = (with_context(create_qp_in::QPC, &fields, &[0]), 0);
    let kept = heap::kept_by(|| {
        while let Ok(qpn) = queues.driver.create(op::CREATE_QP, &create) {
            for opcode in [op::RST2INIT_QP, op::INIT2RTR_QP, op::RTR2RTS_QP] {
                let reads = [(qpc::LOG_RRA_MAX, 4), (qpc::LOG_SRA_MAX, 4)];
                queues.transition(opcode, qpn, &reads).unwrap();
            }
            last = qpn;
        }
    });
    assert!((BUDGET / 2..=BUDGET).contains(&kept), "they keep {kept} bytes");
    assert_eq!(queues.driver.create(op::CREATE_QP, &create), Err(LIM_ERR));
    queues.driver.order(op::DESTROY_QP, last).unwrap();
    queues.driver.create(op::CREATE_QP, &create).unwrap();
}

#[test]
fn a_queue_pair_takes_only_legal_transitions() {
    let mut queues = Queues::new("no-atomics");
    let rmp = queues.rmp(0).unwrap();
    let qpn = queues.qp(rmp, &[]).unwrap().number;
    let no_gid = ads::SRC_ADDR_INDEX.within(qpc::PRIMARY_ADDRESS_PATH);
    for (opcode, change, outcome, state) in [
        (op::INIT2RTR_QP, None, Err(BAD_QP_STATE_ERR), 0),
        (op::RST2INIT_QP, Some((qpc::RAE, 1)), Err(BAD_PARAM_ERR), 0),
        (op::RST2INIT_QP, None, Ok(()), 1),
        (op::RTR2RTS_QP, None, Err(BAD_QP_STATE_ERR), 1),
        (op::INIT2RTR_QP, Some((qpc::MTU, 6)), Err(BAD_PARAM_ERR), 1),
        (op::INIT2RTR_QP, Some((qpc::LOG_RRA_MAX, 5)), Err(BAD_PARAM_ERR), 1),
        (op::INIT2RTR_QP, Some((no_gid, 1)), Err(BAD_PARAM_ERR), 1),
        // A right that the mask does not name is not looked at.
        (op::INIT2RTR_QP, Some((qpc::RAE, 1)), Ok(()), 2),
        (op::TO_ERR_QP, None, Ok(()), 6),
        (op::RTR2RTS_QP, None, Err(BAD_QP_STATE_ERR), 6),
        (op::TO_RST_QP, None, Ok(()), 0),
    ] {
        assert_eq!(queues.transition(opcode, qpn, change.as_slice()), outcome, "{opcode:#x}");
        let shown = queues.driver.command(op::QUERY_QP, &input(16, &[(mbox_in::NUMBER, qpn)]));
        assert_eq!(qpc::STATE.get(create_qp_in::QPC.of(&shown.unwrap())), state, "{opcode:#x}");
    }
}
