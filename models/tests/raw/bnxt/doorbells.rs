//! Epochs, toggles and pacing.

use bellpull_hw_specs::bnxt::cqe_type::{REQ, TERMINAL};
use bellpull_hw_specs::bnxt::db_type::{CQ, CQ_ARMALL, CQ_ARMSE};
use bellpull_hw_specs::bnxt::{
    DB_EPOCH, DB_INDEX_MASK, DB_TOGGLE_SHIFT, DB_VALID, PacingData, attr, method, object,
    page_type, req_status, toggle_mem, wqe_type,
};
use bellpull_hw_specs::uverbs::{event, qp_state};
use bellpull_models::Model::{BnxtP5, BnxtP7};
use bellpull_providers::seam::Protection;
use nix::errno::Errno::{EFAULT, EINVAL};
use proptest::collection::vec;
use proptest::prelude::*;

use super::rig::{CHIPS, CQ_NAME, QP_NAME, Rig, SENDS};
use crate::node::{Pages, Result, handle, input, options, output};

#[test]
fn a_doorbell_out_of_order_is_fatal() {
    type Doorbell = fn(&mut Rig) -> u64;
    let cases: [(&str, Doorbell); 5] = [
        ("the send epoch", |rig| rig.send_doorbell() ^ DB_EPOCH),
        ("the receive epoch", |rig| rig.receive_doorbell() ^ DB_EPOCH),
        ("backwards", |rig| rig.send_doorbell() - 1),
        ("a deeper ring", |rig| rig.send_doorbell() & !DB_INDEX_MASK | rig.send_size().0 as u64),
        ("a full receive ring", |rig| {
            (0..4).for_each(|_| rig.post_recv(&[[0; 16]]));
            (rig.receive_doorbell() - 4) ^ DB_EPOCH
        }),
    ];
    for (model, (case, doorbell)) in CHIPS.into_iter().flat_map(|it| cases.map(|case| (it, case))) {
        let mut rig = Rig::new(model);
        rig.post_empty();
        assert_eq!(rig.sent().0, req_status::OK);
        let doorbell = doorbell(&mut rig);
        if model != BnxtP5 {
            rig.store(doorbell & !DB_VALID);
            assert_eq!(rig.event(), None, "{case}");
        }
        rig.store(doorbell);
        assert_eq!(rig.event(), Some((QP_NAME, event::QP_FATAL)), "{case}");
        rig.poll(TERMINAL);
    }
}

#[test]
fn a_static_ring_keeps_its_reserve() {
    let mut rig = Rig::new(BnxtP5);
    (0..=SENDS).for_each(|_| rig.post_empty());
    assert_eq!(rig.event(), None);
    rig.post_empty();
    assert_eq!(rig.event(), Some((QP_NAME, event::QP_FATAL)));
}

#[test]
fn a_consumer_cannot_skip_a_lap_or_pass_the_producer() {
    for wrong in [DB_EPOCH, 1] {
        let mut rig = Rig::new(BnxtP5);
        // The NIC ignores the whole doorbell, so the queue is not armed.
        rig.store(rig.cq_doorbell(CQ_ARMALL) ^ wrong);
        rig.post_empty();
        rig.poll(REQ);
        assert_eq!((rig.notification(), rig.event()), (None, None));
        assert!(wakes(&mut rig, CQ_ARMALL, 0));
    }
}

fn toggle_page(rig: &Rig) -> Result<Pages> {
    let (mut page, mut offset, mut len) = (0_u64, 1_u32, 0_u32);
    let mut attrs = [
        handle(attr::TOGGLE_MEM_HANDLE, 0),
        input(attr::TOGGLE_MEM_TYPE, &toggle_mem::CQ_TOGGLE_MEM),
        input(attr::TOGGLE_MEM_RES_ID, &rig.cq.1.cqid),
        output(attr::TOGGLE_MEM_MMAP_PAGE, &mut page),
        output(attr::TOGGLE_MEM_MMAP_OFFSET, &mut offset),
        output(attr::TOGGLE_MEM_MMAP_LENGTH, &mut len),
    ];
    rig.node.ioctl(object::GET_TOGGLE_MEM, method::GET_TOGGLE_MEM, &mut attrs)?;
    let map = |protection| {
        rig.node.kernel.map(page, len as usize, protection).map_err(|it| it.raw_os_error())
    };
    assert_eq!((offset, map(Protection::ReadWrite).err()), (0, Some(Some(EFAULT as i32))));
    let mapping = map(Protection::Read).unwrap();

    let mut release = [handle(attr::RELEASE_TOGGLE_MEM_HANDLE, attrs[0].data)];
    rig.node.ioctl(object::GET_TOGGLE_MEM, method::RELEASE_TOGGLE_MEM, &mut release)?;
    assert_eq!(map(Protection::Read).err(), Some(Some(EINVAL as i32)));
    Ok(Pages(mapping))
}

/// Arms the queue, and returns whether the next completion raises an event.
fn wakes(rig: &mut Rig, kind: u8, toggle: u32) -> bool {
    rig.store(rig.cq_doorbell(kind) | u64::from(toggle) << DB_TOGGLE_SHIFT);
    assert_eq!(rig.notification(), None);
    rig.post_empty();
    rig.poll(REQ);
    rig.notification() == Some(CQ_NAME)
}

#[test]
fn a_p7_is_armed_only_with_the_toggle_on_its_page() {
    let mut rig = Rig::new(BnxtP7);
    let page = toggle_page(&rig).unwrap();
    for events in 0..9 {
        assert_eq!(page.get::<u32>(0), events % 4);
        assert!(wakes(&mut rig, CQ_ARMALL, events % 4));
        assert!(!wakes(&mut rig, CQ_ARMALL, events % 4));
    }
    assert!(!wakes(&mut rig, CQ_ARMALL, 2));
    assert_eq!(rig.event(), None);
}

#[test]
fn a_p5_needs_no_toggle_and_a_failure_solicits() {
    let mut rig = Rig::new(BnxtP5);
    assert_eq!((rig.cq.1.comp_mask, toggle_page(&rig).err()), (0, Some(EINVAL)));
    assert!(wakes(&mut rig, CQ_ARMALL, 0) && wakes(&mut rig, CQ_ARMALL, 0));
    assert!(!wakes(&mut rig, CQ_ARMSE, 0));
    rig.node.modify(&rig.qp, qp_state::ERR, |_| ()).unwrap();
    assert_eq!(rig.node.until(|| rig.notification()), CQ_NAME);
    // The terminal entry is still unread.
    rig.store(rig.cq_doorbell(CQ_ARMALL));
    assert_eq!(rig.notification(), Some(CQ_NAME));
}

fn pacing_page(rig: &Rig, kind: u64) -> Pages {
    let (mut offset, mut len, mut dpi) = (0_u64, 0_u32, 0_u32);
    let mut attrs = [
        handle(attr::ALLOC_PAGE_HANDLE, 0),
        input(attr::ALLOC_PAGE_TYPE, &kind),
        output(attr::ALLOC_PAGE_MMAP_OFFSET, &mut offset),
        output(attr::ALLOC_PAGE_MMAP_LENGTH, &mut len),
        output(attr::ALLOC_PAGE_DPI, &mut dpi),
    ];
    rig.node.ioctl(object::ALLOC_PAGE, method::ALLOC_PAGE, &mut attrs).unwrap();
    Pages(rig.node.kernel.map(offset, len as usize, Protection::Read).unwrap())
}

#[test]
fn a_congested_fifo_loses_doorbells_until_the_kernel_is_told() {
    for model in CHIPS {
        let mut rig = Rig::with(model, &options(|it| it.pacing = true));
        let pages = [page_type::DBR_PAGE, page_type::DBR_BAR_PAGE].map(|it| pacing_page(&rig, it));
        let alarmed = || {
            let it: PacingData = pages[0].get(0);
            let register: u32 = pages[1].get(it.grc_reg_offset as usize % pages[1].0.len());
            let room = (register & it.fifo_room_mask) >> it.fifo_room_shift;
            (it.fifo_max_depth - room > it.alarm_th, it.do_pacing)
        };
        assert_eq!(alarmed(), (false, 0x7f));
        (0..200).for_each(|_| rig.ring());
        assert_eq!(alarmed(), (true, 0xffff));
        rig.post_empty();
        rig.settle();
        assert!(rig.peek(0).is_none());

        rig.node.ioctl(object::NOTIFY_DRV, method::NOTIFY_DRV, &mut []).unwrap();
        assert_eq!(alarmed(), (false, 0x7f));
        rig.ring();
        assert_eq!(rig.sent(), (req_status::OK, 1));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rubbish_in_the_ring_or_the_register_ends_in_a_terminal_entry(
        model in proptest::sample::select(&CHIPS[..]),
        ring in vec(prop_oneof![0u8..8, any::<u8>()], 1024),
        stores in vec((0u64..16, 0u64..8, 0u64..12), 0..6),
    ) {
        let mut rig = Rig::new(model);
        rig.post(rig.header(wqe_type::SEND, 0, 0), &[]);
        rig.node.machine.step();
        rig.send_ring.put(0, &ring[..]);
        for (kind, flags, index) in stores {
            let queue = if kind < 2 { rig.send_doorbell() } else { rig.cq_doorbell(CQ) };
            rig.store(kind << 60 | queue & 0x0fff_ffff << 32 | flags << 24 | index);
            rig.node.machine.step();
        }
        rig.node.modify(&rig.qp, qp_state::ERR, |_| ()).unwrap();
        rig.settle();
        let last = (0..).map_while(|count| rig.peek(count)).last().unwrap();
        assert_eq!(last.cqe_type_toggle & 0x1e, TERMINAL);
    }
}
