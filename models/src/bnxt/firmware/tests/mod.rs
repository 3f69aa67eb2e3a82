//! The firmware as a PCI function, with no QEMU.

mod guest;

use bellpull_hw_specs::bnxt::hwrm::{
    CfaL2FilterAllocInput, FreeInput, FuncDbrPacingQcfgOutput, FuncResourceQcapsOutput, Input,
    RingFreeInput, VnicCfgInput, command, error, ring_type,
};
use bellpull_hw_specs::bnxt::l2::{Bd, Cmp, NqCn, entry_type, nq_type, tx_flag};
use bellpull_hw_specs::bnxt::rcfw::{
    AllocateMrw, CmdqBase, CreateSrq, DeallocateKey, Named, ResizeCq, mrw_access, mrw_type, opcode,
    pte, qp_flag, state, status,
};
use bellpull_hw_specs::bnxt::req_status::{LOCAL_PROTECTION_ERR, LOCAL_QP_OPERATION_ERR, OK};
use bellpull_hw_specs::bnxt::{
    DB_PATH_L2, FrPmrHdr, LocalInvalidateHdr, RESERVED_LKEY, db_type, doorbell, wqe_type,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use zerocopy::IntoBytes;

use self::guest::{Guest, MAC, PD, Queue, Sender};
use super::objects::Budget;
use super::{FIRST_DOORBELL, PAGE, REGISTER_BAR};
use crate::Model;
use crate::bnxt::KERNEL_DPI;
use crate::nic::Sabotage;
use crate::pci::heap;

const CHIPS: [Model; 2] = [Model::BnxtP5, Model::BnxtP7];
const PROCESS_DPI: u32 = 1;
const DATA: [u8; 300] = [0x5a; 300];

fn booted(model: Model) -> Guest {
    let mut guest = Guest::new(model);
    guest.boot();
    guest
}

fn named(object: Queue) -> Named {
    Named { id: object.id.into(), ..Named::default() }
}

fn free(guest: &mut Guest, ring: Queue, ring_type: u8) {
    let request =
        RingFreeInput { ring_type, ring_id: (ring.id as u16).into(), ..Default::default() };
    guest.request(command::RING_FREE, request);
}

fn srq(guest: &mut Guest) -> Queue {
    let (address, eventq_id) = (guest.allocate(1), (guest.nq.id as u16).into());
    let command =
        CreateSrq { eventq_id, srq_size: 16.into(), pbl: address.into(), ..Default::default() };
    Queue { id: guest.command(opcode::CREATE_SRQ, command), address }
}

/// Has a WQE register a page under a new key, and with a new variant.
fn register_fast(guest: &mut Guest, on: &mut Sender) -> Queue {
    let (mrw_flags, access) = (mrw_type::PMR, mrw_access::CONSUMER_OWNED_KEY);
    let allocate = AllocateMrw { mrw_flags, access, pd_id: PD.into(), ..Default::default() };
    let (key, (address, table)) =
        (guest.command(opcode::ALLOCATE_MRW, allocate) | 7, guest.listed(1));
    let entry = FrPmrHdr {
        wqe_type: wqe_type::FR_PMR,
        access_cntl: 0xf,
        l_key: key.into(),
        length: [0, 0x10, 0, 0, 0],
        numlevels_pbl_page_size_log: 1 << 6,
        pblptr: table.into(),
        va: address.into(),
        ..FrPmrHdr::default()
    };
    guest.post(on, entry.as_bytes(), 0);
    Queue { id: key, address }
}

/// Uses each kind of RoCE object, and returns whether all that should have happened has.
fn use_roce(guest: &mut Guest) -> bool {
    let (cq, shared, source) = (guest.cq(KERNEL_DPI, |_| ()), srq(guest), guest.region(2, |_| ()));
    let mut sender = guest.sender(KERNEL_DPI, cq);
    guest.put(source.address, &DATA);
    guest.doorbell(KERNEL_DPI, doorbell(db_type::CQ_ARMALL, cq.id));
    guest.doorbell(KERNEL_DPI, doorbell(db_type::SRQ, shared.id) | 3);
    let target = register_fast(guest, &mut sender);
    guest.write(&mut sender, source, target);
    guest.write(&mut sender, Queue { id: RESERVED_LKEY, ..source }, target);
    let (wqe_type, inv_l_key) = (wqe_type::LOC_INVAL, target.id.into());
    guest.post(
        &mut sender,
        LocalInvalidateHdr { wqe_type, inv_l_key, ..Default::default() }.as_bytes(),
        0,
    );
    guest.write(&mut sender, target, source);

    let event: NqCn = guest.get(guest.nq.address);
    let has_worked = guest.statuses(cq) == [OK, OK, LOCAL_PROTECTION_ERR]
        && guest.get::<[u8; 300]>(target.address) == DATA
        && (event.kind.get() & 0x3f, event.cq_handle_low.get())
            == (nq_type::CQ_NOTIFICATION, 0xabcd);

    let (cq_cid, new_pbl) = (cq.id.into(), guest.allocate(1).into());
    let new_cq_size_pg_size_lvl = (64 << 5).into();
    guest.command(
        opcode::RESIZE_CQ,
        ResizeCq { cq_cid, new_cq_size_pg_size_lvl, new_pbl, ..Default::default() },
    );
    guest.advance(sender.qp, state::RESET);
    guest.command(opcode::DESTROY_QP, named(sender.qp));
    guest.command(opcode::DESTROY_SRQ, named(shared));
    guest.command(opcode::DESTROY_CQ, named(cq));
    for key in [source.id, target.id] {
        guest.command(
            opcode::DEALLOCATE_KEY,
            DeallocateKey { key: key.into(), ..Default::default() },
        );
    }
    has_worked
}

/// Sends itself a frame that needs two buffers, and returns whether that arrives whole.
fn use_ethernet(guest: &mut Guest) -> bool {
    let (nq, short) = (guest.nq, |ring: Queue| (ring.id as u16).into());
    let completions = guest.ring(ring_type::L2_CMPL, |it| it.nq_ring_id = short(nq));
    let transmit = guest.ring(ring_type::TX, |it| it.cmpl_ring_id = short(completions));
    let receive = guest.ring(ring_type::RX, |_| ());
    let further = guest.ring(ring_type::RX_AGG, |it| it.rx_ring_id = short(receive));
    let vnic = guest.request(command::VNIC_ALLOC, Input::default());
    let (vnic_id, default_rx_ring_id, default_cmpl_ring_id) =
        ((vnic as u16).into(), short(receive), short(completions));
    let config = VnicCfgInput {
        vnic_id,
        default_rx_ring_id,
        default_cmpl_ring_id,
        mru: 1500.into(),
        ..Default::default()
    };
    guest.request(command::VNIC_CFG, config);
    let filter = CfaL2FilterAllocInput { l2_addr: MAC, dst_id: vnic_id, ..Default::default() };
    let filter = guest.request(command::CFA_L2_FILTER_ALLOC, filter);

    let (frame, sent, arrived) =
        ([&MAC[..], &DATA[6..]].concat(), guest.allocate(1), guest.allocate(1));
    guest.put(sent, &frame[..]);
    for (ring, kind, flags, address, len) in [
        (receive, db_type::SRQ, 0, arrived, 256),
        (further, db_type::SRQ, 0, arrived + 256, 1000),
        (transmit, db_type::SQ, 1 << 8 | tx_flag::FLAGS_PACKET_END, sent, 300),
    ] {
        let (flags_type, opaque) = (flags.into(), ring.id.into());
        guest.put(
            ring.address,
            &Bd { flags_type, len: len.into(), opaque, address: address.into() },
        );
        guest.doorbell(KERNEL_DPI, doorbell(kind, ring.id) | DB_PATH_L2 | 1);
    }
    let entries = guest.get::<[Cmp; 4]>(completions.address);
    let has_worked = guest.get::<[u8; 300]>(arrived)[..] == frame
        && entries.map(|it| (it.flags_type.get(), it.len.get(), it.opaque.get(), it.misc_v1.get()))
            == [
                (entry_type::TX_L2_CMP, 0, transmit.id, 1),
                (entry_type::RX_L2_CMP, 256, receive.id, 3),
                (0, 0, 0, 1),
                (entry_type::RX_AGG_CMP, 44, further.id, 1),
            ];

    for (kind, id) in [(command::CFA_L2_FILTER_FREE, filter), (command::VNIC_FREE, vnic)] {
        guest.request(kind, FreeInput { id: id.into(), ..FreeInput::default() });
    }
    use ring_type::{L2_CMPL, RX, RX_AGG, TX};
    for (ring, kind) in [(transmit, TX), (receive, RX), (further, RX_AGG), (completions, L2_CMPL)] {
        free(guest, ring, kind);
    }
    has_worked
}

/// A driver's whole life. Returns whether RoCE worked, and whether Ethernet did.
fn live(guest: &mut Guest) -> [bool; 2] {
    guest.boot();
    let worked = [use_roce(guest), use_ethernet(guest)];
    free(guest, guest.nq, ring_type::NQ);
    guest.command(opcode::DEINITIALIZE_FW, CmdqBase::default());
    free(guest, guest.creq, ring_type::NQ);
    worked
}

fn assert_sound(guest: &mut Guest) {
    (guest.slips, guest.refusals) = Default::default();
    assert_eq!((live(guest), &guest.refusals[..]), ([true; 2], &[][..]));
}

/// The fuzzer spoils only the first so many things that a driver writes.
const THINGS: usize = 110;

#[test]
fn a_driver_gets_all_that_it_asks_for() {
    for mut guest in CHIPS.map(Guest::new) {
        assert_sound(&mut guest);
        assert!((THINGS - 20..=THINGS).contains(&guest.written), "it writes {}", guest.written);
    }
}

#[test]
fn a_wrong_row_fails_its_entry_though_nothing_is_lost() {
    for mut guest in CHIPS.map(booted) {
        let (cq, region) = (guest.cq(PROCESS_DPI, |_| ()), guest.region(1, |_| ()));
        let mut sender = guest.sender(PROCESS_DPI, cq);
        guest.write(&mut sender, region, region);
        sender.psn += 1;
        guest.write(&mut sender, region, region);
        assert_eq!(guest.statuses(cq), [OK, LOCAL_QP_OPERATION_ERR]);
    }
}

#[test]
fn linux_is_excused_the_psn_rows_of_its_first_lap() {
    let outcomes = CHIPS.map(booted).map(|mut guest| {
        let (cq, region) = (guest.cq(KERNEL_DPI, |_| ()), guest.region(1, |_| ()));
        let mut sender = guest.sender(KERNEL_DPI, cq);
        sender.psn += 1;
        guest.write(&mut sender, region, region);
        guest.statuses(cq)
    });
    assert_eq!(outcomes, [[OK], [LOCAL_QP_OPERATION_ERR]]);
}

#[test]
fn a_process_cannot_name_bus_addresses() {
    for mut guest in CHIPS.map(booted) {
        let (cqs, region) =
            ([(); 2].map(|()| guest.cq(PROCESS_DPI, |_| ())), guest.region(1, |_| ()));
        let [mut first, mut second] = cqs.map(|cq| guest.sender(PROCESS_DPI, cq));
        guest.write(&mut first, Queue { id: RESERVED_LKEY, ..region }, region);
        register_fast(&mut guest, &mut second);
        assert_eq!(
            cqs.map(|cq| guest.statuses(cq)),
            [[LOCAL_PROTECTION_ERR], [LOCAL_QP_OPERATION_ERR]]
        );
    }
}

#[test]
fn a_doorbell_in_another_page_does_nothing_to_the_queue_pair_that_it_names() {
    for mut guest in CHIPS.map(booted) {
        let (cq, region) = (guest.cq(PROCESS_DPI, |_| ()), guest.region(1, |_| ()));
        let (mut sender, idle) = (guest.sender(PROCESS_DPI, cq), guest.qp(PROCESS_DPI, cq, |_| ()));
        for qp in [sender.qp, idle] {
            for kind in [db_type::SQ, db_type::RQ] {
                guest.doorbell(PROCESS_DPI + 1, doorbell(kind, qp.id) | 1);
            }
        }
        guest.advance(idle, state::INIT);
        guest.write(&mut sender, region, region);
        assert_eq!((guest.statuses(cq), &guest.refusals[..]), (vec![OK], &[][..]));
    }
}

#[test]
fn what_a_card_would_not_take_is_refused() {
    use status::{FAIL, INVALID_PARAMETER, NOT_IMPLEMENTED, RESOURCES};
    type Misdeed = fn(&mut Guest, Queue, Queue);
    let cases: &[(&str, u16, Misdeed)] = &[
        ("an unknown QP", INVALID_PARAMETER.into(), |it, _, _| {
            it.command(opcode::DESTROY_QP, named(Queue { id: 0x999, address: 0 }));
        }),
        ("an unknown CQ", INVALID_PARAMETER.into(), |it, _, _| {
            _ = it.qp(0, Queue::default(), |_| ())
        }),
        ("RESET to RTR", FAIL.into(), |it, _, qp| it.advance(qp, state::RTR)),
        ("a CQ in use", FAIL.into(), |it, cq, _| _ = it.command(opcode::DESTROY_CQ, named(cq))),
        ("an SRQ in use", FAIL.into(), |it, cq, _| {
            let shared = srq(it);
            it.qp(0, cq, |qp| {
                (qp.qp_flags, qp.srq_cid) = (qp.qp_flags | qp_flag::SRQ_USED, shared.id.into())
            });
            it.command(opcode::DESTROY_SRQ, named(shared));
        }),
        ("an NQ in use", error::FAIL, |it, _, _| free(it, it.nq, ring_type::NQ)),
        ("too many SGEs", INVALID_PARAMETER.into(), |it, cq, _| {
            _ = it.qp(0, cq, |qp| qp.rq_fwo_rq_sge.set(14))
        }),
        ("no such doorbell page", INVALID_PARAMETER.into(), |it, _, _| _ = it.cq(1 << 20, |_| ())),
        ("a list that runs out", INVALID_PARAMETER.into(), |it, _, _| {
            _ = it.cq(0, |cq| cq.cq_size += 1)
        }),
        ("a list that ends early", INVALID_PARAMETER.into(), |it, _, _| {
            let (address, table) = it.listed(2);
            it.put(table, &(address | pte::VALID | pte::LAST));
            it.cq(0, |cq| cq.pbl.set(table));
        }),
        ("no room for the table", INVALID_PARAMETER.into(), |it, cq, _| {
            let page = it.allocate(1);
            it.qp(0, cq, |qp| (qp.sq_pbl, qp.sq_pg_size_sq_lvl) = (page.into(), 0));
        }),
        ("a region past its pages", INVALID_PARAMETER.into(), |it, _, _| {
            _ = it.region(1, |mr| mr.va += 1)
        }),
        ("more pages than it can list", RESOURCES.into(), |it, _, _| {
            _ = it.region(1, |mr| mr.mr_size.set(1 << 39))
        }),
        ("an unknown command", NOT_IMPLEMENTED.into(), |it, _, _| {
            _ = it.command(0x7f, CmdqBase::default())
        }),
        ("an unknown request", error::CMD_NOT_SUPPORTED, |it, _, _| {
            _ = it.request(0x7f7f, Input::default())
        }),
        ("no such vector", error::INVALID_PARAMS, |it, _, _| {
            _ = it.ring(ring_type::NQ, |nq| nq.logical_id.set(16))
        }),
    ];
    for model in CHIPS {
        for (name, expected, misdeed) in cases {
            let mut guest = booted(model);
            let cq = guest.cq(KERNEL_DPI, |_| ());
            let qp = guest.qp(KERNEL_DPI, cq, |_| ());
            misdeed(&mut guest, cq, qp);
            assert_eq!(guest.refusals, [*expected], "{name}, on {model}");
        }
    }
}

#[test]
fn a_full_card_has_room_again_once_an_object_goes() {
    let mut guest = Guest::with_variants(Model::BnxtP7, "objects=2,doorbell-pages=1");
    guest.boot();
    let [first, ..] = [(); 3].map(|()| guest.cq(PROCESS_DPI, |_| ()));
    guest.command(opcode::DESTROY_CQ, named(first));
    guest.cq(3, |_| ());
    assert_ne!(guest.cq(2, |_| ()).id, 0);
    assert_eq!(guest.refusals, [status::RESOURCES, status::INVALID_PARAMETER].map(u16::from));
}

#[test]
fn queue_pairs_run_out_before_they_outgrow_the_budget() {
    let mut guest = booted(Model::BnxtP7);
    let (cq, rings, mut last) = (guest.cq(PROCESS_DPI, |_| ()), guest.free, Queue::default());
    let create = |guest: &mut Guest| {
        guest.free = rings;
        Some(guest.qp(PROCESS_DPI, cq, |_| ())).filter(|qp| qp.id != 0)
    };
    let kept = heap::kept_by(|| {
        while let Some(qp) = create(&mut guest) {
            [state::INIT, state::RTR, state::RTS].into_iter().for_each(|to| guest.advance(qp, to));
            last = qp;
        }
    });
    let range = Budget::BYTES / 2..=Budget::BYTES;
    assert!(range.contains(&(kept as u64)), "they keep {kept} bytes");
    guest.command(opcode::DESTROY_QP, named(last));
    create(&mut guest);
    assert_eq!(guest.refusals, [status::RESOURCES.into()]);
}

#[test]
fn the_function_has_as_many_rings_of_each_kind_as_it_reports() {
    use ring_type::{L2_CMPL, NQ, RX, RX_AGG, TX};
    let mut guest = booted(Model::BnxtP5);
    guest.request(command::FUNC_RESOURCE_QCAPS, Input::default());
    let most: FuncResourceQcapsOutput = guest.get(guest::RESPONSE);
    let (nq, short) = (guest.nq, |ring: Queue| (ring.id as u16).into());
    let completions = guest.ring(L2_CMPL, |it| it.nq_ring_id = short(nq));
    let receives = [(); 2].map(|()| guest.ring(RX, |_| ()));
    guest.ring(RX_AGG, |it| it.rx_ring_id = short(receives[0]));
    let create = |guest: &mut Guest, kind| {
        guest.ring(kind, |it| {
            (it.nq_ring_id, it.cmpl_ring_id) = (short(nq), short(completions));
            it.rx_ring_id = short(receives[1]);
        })
    };
    for (kind, most, made) in [
        (NQ, most.max_msix, 2),
        (L2_CMPL, most.max_cmpl_rings, 1),
        (TX, most.max_tx_rings, 0),
        (RX, most.max_rx_rings, 3),
    ] {
        let rings = Vec::from_iter((made..most.get()).map(|_| create(&mut guest, kind)));
        assert_eq!(guest.refusals, [], "type {kind}");
        create(&mut guest, kind);
        free(&mut guest, rings[0], kind);
        assert_ne!(create(&mut guest, kind).id, 0);
        assert_eq!(std::mem::take(&mut guest.refusals), [error::RESOURCE_ALLOC_ERROR]);
    }
    create(&mut guest, RX_AGG);
    assert_eq!(guest.refusals, [error::RESOURCE_ALLOC_ERROR]);
}

#[test]
fn the_fifo_fills_with_doorbells_and_drains_while_it_is_watched() {
    let mut guest = Guest::with_variants(Model::BnxtP5, "pacing");
    guest.boot();
    guest.request(command::FUNC_DBR_PACING_QCFG, Input::default());
    let fifo: FuncDbrPacingQcfgOutput = guest.get(guest::RESPONSE);
    // As `bnxt_re_initialize_dbr_pacing` finds the register.
    let address = fifo.dbr_stat_db_fifo_reg.get();
    guest.store(REGISTER_BAR, 0x404, &(address & !0xfff).to_le_bytes());
    (0..50).for_each(|_| guest.doorbell(PROCESS_DPI, doorbell(db_type::NULL, 0)));
    let levels = [(); 3].map(|()| {
        let word = guest.load(REGISTER_BAR, 0x2000 + u64::from(address & 0xffc));
        let room = word & fifo.dbr_stat_db_fifo_reg_fifo_room_mask.get();
        fifo.dbr_stat_db_max_fifo_depth.get() - (room >> fifo.dbr_stat_db_fifo_reg_fifo_room_shift)
    });
    assert_eq!(levels, [800, 288, 0]);
}

#[test]
fn injected_faults_spare_the_kernels_queues() {
    let faults: [fn(&Guest); 2] =
        [|it| it.slot.nic.fail_qps(), |it| it.slot.nic.sabotage_cqs(Sabotage::overrun)];
    for inject in faults {
        let mut guest = booted(Model::BnxtP7);
        let region = guest.region(1, |_| ());
        let completed = [KERNEL_DPI, PROCESS_DPI].map(|dpi| {
            let cq = guest.cq(dpi, |_| ());
            let mut sender = guest.sender(dpi, cq);
            inject(&guest);
            guest.write(&mut sender, region, region);
            guest.statuses(cq)
        });
        assert_eq!(completed, [vec![OK], vec![]]);
    }
}

fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![3 => 0..8_u8, 1 => Just(0xff), 1 => Just(0x80), 2 => any::<u8>()]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn a_reset_mends_whatever_a_driver_has_got_wrong(
        model in select(&CHIPS[..]),
        // Slips while booting would leave nothing to get wrong later.
        slips in vec((prop_oneof![1 => 0..THINGS, 9 => 12..THINGS], 0..144_usize, byte()), 1..12),
    ) {
        let mut guest = Guest::new(model);
        guest.slips = slips;
        live(&mut guest);
        assert_sound(&mut guest);
    }

    #[test]
    fn a_reset_mends_rubbish_in_registers_and_commands(
        model in select(&CHIPS[..]),
        accesses in vec((select(&[0_u8, 2, 4][..]), select(&[0, 8, 0x100, 0x404, 0x600, 0x608, 0x700, 0x7fc, 0x21a8, FIRST_DOORBELL, FIRST_DOORBELL + PAGE][..]), vec(byte(), 1..=8)), 0..20),
        commands in vec((prop_oneof![0..0x18_u8, 0x80..0x90_u8], 0..0xc0_u16, prop::array::uniform32(byte())), 0..10),
    ) {
        let mut guest = booted(model);
        let cq = guest.cq(KERNEL_DPI, |_| ());
        guest.sender(KERNEL_DPI, cq);
        for (opcode, kind, body) in commands {
            guest.command(opcode, [[0; 32], body].as_bytes()[16..].first_chunk::<48>().copied().unwrap());
            guest.request(kind, [body; 3]);
        }
        for (bar, offset, bytes) in accesses {
            guest.store(bar, offset, &bytes);
            guest.load(bar, offset);
        }
        assert_sound(&mut guest);
    }
}
