//! What the firmware refuses, and with which status.

use bellpull_hw_specs::mlx5::ifc::status::*;
use bellpull_hw_specs::mlx5::ifc::*;

use super::super::keys::MTT;
use super::driver::{COMMAND_QUEUE, Driver, FIRST_BLOCK, RAM, input, with_context};
use super::queues::Queues;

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
