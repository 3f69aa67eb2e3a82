//! Entries, doorbells, completions and frames.

use bellpull_hw_specs::mlx5::ifc::*;
use bellpull_hw_specs::mlx5::{BF_OFFSET, CQ_DOORBELL, Cqe64, cq_arm, cqe_opcode, opcode};
use cqe_opcode::{REQ, REQ_ERR, RESP_SEND, RESP_SEND_INV};

use super::super::ethernet::ENTRIES_PER_STEP;
use super::driver::{MAC, PAGE, input};
use super::queues::{Queues, registration};
use crate::nic::Sabotage;

fn kinds(entries: &[Cqe64]) -> Vec<u8> {
    entries.iter().map(|entry| entry.op_own >> 4).collect()
}

/// The body of a write of eight bytes from `source`, across the first boundary of a key's pages.
pub(super) fn straddling_write(queues: &Queues, source: u64, rkey: u32) -> Vec<u8> {
    [&(PAGE - 4).to_be_bytes()[..], &rkey.to_be_bytes(), &[0; 4], &queues.data(source, 8)].concat()
}

/// A TCP packet over IPv4 with 250 bytes, FIN and PSH, and neither lengths nor checksums.
pub(super) fn packet(to: [u8; 6]) -> Vec<u8> {
    let ip = [0x45, 0, 0, 0, 0xff, 0xff, 0x40, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
    let tcp = [0, 1, 0, 2, 0xff, 0xff, 0xff, 0xf0, 0, 0, 0, 0, 0x50, 0x19, 1, 0, 0, 0, 0, 0];
    [&to[..], &MAC, &[8, 0], &ip, &tcp, &Vec::from_iter(0..250)].concat()
}

/// The body of an entry that has that packet, at `buffer`, cut into segments of 99 bytes.
pub(super) fn large_send(queues: &mut Queues, buffer: u64, packet: &[u8]) -> Vec<u8> {
    use eth_seg::{INLINE_HDR_START, INLINE_HDR_SZ, L3_CSUM, L4_CSUM, MSS};
    let (header, payload) = packet.split_at(54);
    queues.driver.poke(buffer, payload);
    let mut body = input(80, &[(L3_CSUM, 1), (L4_CSUM, 1), (MSS, 99), (INLINE_HDR_SZ, 54)]);
    INLINE_HDR_START.put(&mut body, header);
    [&body[..], &queues.data(buffer, payload.len() as u32)].concat()
}

fn ones_complement_sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, word| {
        let (sum, carry) =
            sum.overflowing_add(u16::from_be_bytes([word[0], *word.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

#[test]
fn a_key_is_registered_by_an_entry_and_invalidated_by_a_send() {
    let mut queues = Queues::new("");
    let [buffer, low, high] = [(); 3].map(|()| queues.driver.page());
    let (qp, key) = (&mut queues.connection(buffer, &[]).unwrap(), queues.fast_key().unwrap());
    queues.driver.poke(buffer, b"bellpull");
    let (write, register) = (straddling_write(&queues, buffer, key), registration(&[high, low]));
    assert_eq!(kinds(&queues.post(qp, opcode::UMR, key, &register)), [REQ]);
    assert_eq!(kinds(&queues.post(qp, opcode::RDMA_WRITE, 0, &write)), [REQ]);
    let done = queues.post(qp, opcode::SEND_INVAL, key, &[]);
    assert_eq!((kinds(&done), done[0].imm_inval_pkey.get()), (vec![RESP_SEND_INV, REQ], key));
    assert_eq!([high + PAGE - 4, low].map(|at| queues.driver.peek(at)), [*b"bell", *b"pull"]);

    assert_eq!(kinds(&queues.post(qp, opcode::RDMA_WRITE, 0, &write)), [REQ_ERR]);
    let event: [u8; 64] = queues.driver.peek(queues.eq.page);
    assert_eq!([eqe::TYPE, eqe::QUEUE].map(|it| it.get(&event)), [0x11, qp.number]);
}

#[test]
fn a_packet_leaves_as_its_path_says() {
    let mut queues = Queues::new("");
    let rmp = queues.rmp(0).unwrap();
    let qp = &mut queues.qp(rmp, &[]).unwrap();
    let path = [(ads::RMAC_47_32, 0x0404), (ads::DSCP, 26), (ads::UDP_SPORT, 0xfffe)];
    let path = path.map(|(field, value)| (field.within(qpc::PRIMARY_ADDRESS_PATH), value));
    for opcode in [op::RST2INIT_QP, op::INIT2RTR_QP, op::RTR2RTS_QP] {
        queues.transition(opcode, qp.number, &path).unwrap();
    }
    assert_eq!(queues.post(qp, opcode::SEND, 0, &[]), []);
    let mut frame = [0; 38];
    queues.driver.cable.recv(&mut frame).unwrap();
    assert_eq!(frame[..16], [&[4, 4], &MAC[2..], &MAC, &[8, 0, 0x45, 26 << 2]].concat());
    assert_eq!(frame[34..], *[0xfffe, 4791].map(u16::to_be_bytes).as_flattened());
}

#[test]
fn a_registration_needs_the_privilege_a_free_key_and_room() {
    let mut queues = Queues::new("");
    let key = queues.fast_key().unwrap();
    for (fre, pages, expected) in [(0, 1, REQ_ERR), (1, 9, REQ_ERR), (1, 8, REQ), (1, 1, REQ_ERR)] {
        let qp = &mut queues.connection(0, &[(qpc::FRE, fre)]).unwrap();
        let done = queues.post(qp, opcode::UMR, key, &registration(&vec![0; pages]));
        assert_eq!(kinds(&done), [expected], "fre {fre}, {pages} pages");
    }
}

#[test]
fn a_doorbell_may_trail_its_record_but_a_copy_must_equal_its_entry() {
    let mut queues = Queues::new("");
    let qp = &mut queues.connection(0, &[]).unwrap();
    let entries = [(); 3].map(|()| queues.write(qp, opcode::RDMA_WRITE, 0, &[0; 16]));
    queues.ring(BF_OFFSET, &entries[0][..8]);
    assert_eq!(kinds(&queues.poll()), [REQ]);
    // The entry has completed, and its place is used again, before the rest of its copy is in.
    queues.driver.poke(qp.page, &[0xff; 64]);
    queues.ring(BF_OFFSET + 8, &entries[0][8..]);
    queues.ring(BF_OFFSET, &entries[1]);
    assert_eq!(kinds(&queues.poll()), [REQ]);
    queues.ring(BF_OFFSET, &[&entries[2][..16], &[1; 48]].concat());
    assert_eq!(kinds(&queues.poll()), [REQ_ERR]);
}

#[test]
fn a_doorbell_in_another_uar_does_nothing_to_the_queue_that_it_names() {
    let mut queues = Queues::new("");
    let stranger = u64::from(queues.driver.order(op::ALLOC_UAR, 0).unwrap()) * PAGE;
    let ring = |queues: &mut Queues, register: usize, bytes: &[u8]| {
        queues.driver.store(stranger + register as u64, bytes);
        assert_eq!(queues.poll(), []);
    };
    let arm = [cq_arm(0, false, 0), queues.cq.number].map(u32::to_be_bytes);
    ring(&mut queues, CQ_DOORBELL, arm.as_flattened());

    let rmp = queues.rmp(0).unwrap();
    let qp = queues.qp(rmp, &[]).unwrap();
    for opcode in [op::RST2INIT_QP, op::INIT2RTR_QP, op::RTR2RTS_QP] {
        ring(&mut queues, BF_OFFSET, [0, qp.number << 8 | 1].map(u32::to_be_bytes).as_flattened());
        queues.transition(opcode, qp.number, &[]).unwrap();
    }
    for queue in &mut [qp, queues.sq().unwrap()] {
        let entry = queues.write(queue, opcode::NOP, 0, &[]);
        ring(&mut queues, BF_OFFSET, &entry[..8]);
        // Now only a copy asks for a completion, as in Linux's test for write combining.
        queues.driver.poke(queue.page + 11, &[0]);
        queues.ring(BF_OFFSET, &entry[..8]);
        ring(&mut queues, BF_OFFSET, &entry);
        assert_eq!(kinds(&queues.post(queue, opcode::NOP, 0, &[])), [REQ]);
    }
    assert_eq!(queues.driver.peek(queues.eq.page), [0; 64], "there was an event");
}

#[test]
fn injected_faults_spare_the_kernels_queues() {
    let mut queues = Queues::new("");
    let (uar, page) = (queues.driver.order(op::ALLOC_UAR, 0).unwrap(), queues.driver.page());
    let cq = queues.cq_input(page, &[(cqc::UAR_PAGE, uar)]);
    let users_cq = queues.driver.create(op::CREATE_CQ, &cq).unwrap();
    let [users, kernels] = &mut [0, 1].map(|it| queues.connection(0, &[(qpc::FRE, it)]).unwrap());
    queues.driver.slot.nic.sabotage_cqs(Sabotage::overrun);
    queues.driver.slot.nic.fail_qps();
    let event: [u8; 64] = queues.driver.peek(queues.eq.page);
    assert_eq!([eqe::TYPE, eqe::CQ_ERR_CQN].map(|it| it.get(&event)), [0x04, users_cq]);
    assert_eq!(kinds(&queues.post(kernels, opcode::NOP, 0, &[])), [REQ]);
    assert_eq!(kinds(&queues.post(users, opcode::NOP, 0, &[])), [REQ_ERR]);
}

#[test]
fn linuxs_test_tells_whether_writes_are_combined() {
    for (variant, completions) in [("", 1), ("no-blueflame", 0)] {
        let mut queues = Queues::new(variant);
        let sq = &mut queues.sq().unwrap();
        let copy = queues.write(sq, opcode::NOP, 0, &[]);
        queues.driver.poke(sq.page + 11, &[0]);
        queues.ring(BF_OFFSET, &copy);
        assert_eq!(queues.poll().len(), completions, "{variant}");
    }
}

#[test]
fn a_step_takes_only_so_many_entries_of_all_sqs_and_each_has_its_turn() {
    const SQS: usize = 8;
    const POSTED: usize = 16;
    let mut queues = Queues::new("");
    let page = queues.driver.page();
    // The CQ's one large page goes on into the next.
    queues.driver.page();
    let changes = [(cqc::LOG_CQ_SIZE, 7), (cqc::LOG_PAGE_SIZE, 1), (cqc::DBR_ADDR, 0)];
    let cq = queues.cq_input(page, &changes);
    queues.cq.number = queues.driver.create(op::CREATE_CQ, &cq).unwrap();
    let sqns = [(); SQS].map(|()| {
        let sq = &mut queues.sq().unwrap();
        let [.., last] = [(); POSTED].map(|()| queues.write(sq, opcode::NOP, 0, &[]));
        queues.ring(BF_OFFSET, &last[..8]);
        sq.number
    });
    let completed = |queues: &Queues| {
        let entries = queues.driver.slot.memory.get::<[Cqe64; SQS * POSTED]>(page).unwrap();
        sqns.map(|sqn| entries.iter().filter(|it| it.sop_drop_qpn.get() == sqn).count())
    };
    queues.driver.step();
    assert_eq!(completed(&queues), [ENTRIES_PER_STEP / SQS; SQS]);
    queues.driver.settle();
    assert_eq!(completed(&queues), [POSTED; SQS]);
}

#[test]
fn an_armed_queue_raises_one_event() {
    let mut queues = Queues::new("");
    let (sq, cqn) = (&mut queues.sq().unwrap(), queues.cq.number);
    queues.ring(CQ_DOORBELL, [cq_arm(0, false, 0), cqn].map(u32::to_be_bytes).as_flattened());
    (0..2).for_each(|_| assert_eq!(kinds(&queues.post(sq, opcode::NOP, 0, &[])), [REQ]));
    let events = [0, 64].map(|at| queues.driver.peek::<64>(queues.eq.page + at));
    assert_eq!(events.map(|event| eqe::QUEUE.get(&event)), [cqn, 0]);
}

#[test]
fn a_large_send_leaves_as_whole_tcp_segments() {
    let mut queues = Queues::new("");
    let (sq, buffer, packet) = (&mut queues.sq().unwrap(), queues.driver.page(), packet([4; 6]));
    let body = large_send(&mut queues, buffer, &packet);
    assert_eq!(kinds(&queues.post(sq, opcode::TSO, 0, &body)), [REQ]);

    let expected = [(0xffff_u16, 0xffff_fff0_u32, 0x10), (0, 83, 0x10), (1, 182, 0x19)];
    for ((id, sequence, flags), payload) in expected.into_iter().zip(packet[54..].chunks(99)) {
        let mut frame = vec![0; 2048];
        let len = queues.driver.cable.recv(&mut frame).unwrap();
        let (ip, tcp) = frame[14..len].split_at(20);
        assert_eq!(ip[2..6], *[len as u16 - 14, id].map(u16::to_be_bytes).as_flattened());
        assert_eq!(
            (&tcp[4..8], tcp[13], &tcp[20..]),
            (&sequence.to_be_bytes()[..], flags, payload)
        );
        let summed = [&ip[12..], &[0, 6, 0, tcp.len() as u8], tcp].concat();
        assert_eq!([ip, &summed].map(ones_complement_sum), [0xffff; 2]);
    }
}

#[test]
fn a_frame_arrives_if_a_rule_wants_it_with_its_sum_and_without_its_tag() {
    let mut queues = Queues::new("");
    let (buffer, ours) = (queues.driver.page(), packet(MAC));
    queues.listen(buffer).unwrap();
    let tagged = [&ours[..12], &[0x81, 0, 0x20, 5], &ours[12..]].concat();
    for frame in [&packet([4; 6]), &ours.repeat(6), &tagged] {
        queues.driver.cable.send(frame).unwrap();
    }
    let done = queues.poll();
    assert_eq!(kinds(&done), [RESP_SEND]);
    assert_eq!((done[0].byte_cnt.get(), done[0].vlan_info.get()), (304, 0x2005));
    assert_eq!(done[0].rsvd20[2..], ones_complement_sum(&ours[14..]).to_be_bytes());
    assert_eq!(queues.driver.peek::<304>(buffer)[..], ours);
}
