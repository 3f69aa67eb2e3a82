//! Whatever a driver sends, the model answers and goes on working.

use bellpull_hw_specs::mlx5::{self, opcode};
use bellpull_hw_specs::uverbs::{Attr, cmd, method, object, qp_state};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::node::{Pages, options};
use crate::queues::Rig;

/// Mostly small, so that handles, flags and counts are often valid, and never a mapped address.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![4 => Just(0), 4 => 0..8_u64, 1 => 0..4096_u64, 1 => 1 << 62..=u64::MAX]
}

/// The node still executes work, on a queue pair made after the abuse.
fn assert_alive(mut rig: Rig) {
    let mut fresh = Rig::created(&options(|_| ()));
    std::mem::swap(&mut fresh.node, &mut rig.node);
    fresh.pd = fresh.node.alloc_pd();
    (fresh.uar_id, fresh.uar_offset) = fresh.node.alloc_uar(mlx5::uar_type::NC).unwrap();
    let protection = bellpull_providers::seam::Protection::ReadWrite;
    fresh.uar.0 = fresh.node.kernel.map(fresh.uar_offset, 4096, protection).unwrap();
    fresh.cq = fresh.create_cq(|core, _| core.comp_channel = -1).unwrap().0.cq_handle;
    fresh.qp = fresh.create_qp(|_, _| ()).unwrap();
    fresh.connect(|_| ());
    fresh.post(opcode::NOP, &[]);
    assert_eq!(fresh.outcome(), None);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn methods(calls in vec(
        (
            select(&[object::DEVICE, object::PD, object::CQ, object::QP, object::MR, mlx5::object::UAR][..]),
            select(&[0, 1, 2, 3, 4, 5, 6, mlx5::method::UAR_OBJ_ALLOC, mlx5::method::UAR_OBJ_DESTROY][..]),
            vec((any::<bool>(), select(&[0, 0, 4, 8, 8, 20, 32, 48, u16::MAX][..]), word()), 0..10),
        ),
        1..64,
    )) {
        let (rig, scratch) = (Rig::new(), Pages::new(1 << 16));
        for (object, method, arguments) in calls {
            let attrs = (method & 0x1000..).zip(arguments).map(|(attr_id, (pointer, len, data))| {
                let data = if pointer { scratch.address(0) } else { data };
                Attr { attr_id, len, data, ..Attr::default() }
            });
            let _ = rig.node.ioctl(object, method, &mut attrs.collect::<Vec<_>>());
        }
        assert_alive(rig);
    }

    #[test]
    fn commands(calls in vec(
        (0..=cmd::POST_SEND, any::<bool>(), vec(word(), 1..16), vec(word(), 0..8)),
        1..64,
    )) {
        let rig = Rig::new();
        for (command, extended, core, vendor) in calls {
            // Its descriptor would be left open.
            if command != cmd::CREATE_COMP_CHANNEL {
                let command = if extended { command | cmd::FLAG_EXTENDED } else { command };
                let _ = rig.node.vendor::<[u64; 40], [u64; 16]>(command, &core[..], &vendor[..]);
            }
        }
        prop_assert!(rig.node.ioctl(object::DEVICE, method::INVOKE_WRITE, &mut []).is_err());
        assert_alive(rig);
    }

    #[test]
    fn every_announced_entry_ends(
        opcode in select(&[0, 8, 9, 10, 11, 0x10, 0x11, 0x12][..]),
        segments in 0..8_usize,
        damage in vec((0..144_usize, any::<u8>()), 0..4),
    ) {
        let mut rig = Rig::new();
        let mut entry = rig.entry(opcode, &vec![rig.local(0, 8); segments]);
        for (offset, byte) in damage {
            let len = entry.len();
            entry[offset % len] = byte;
        }
        rig.write(&entry);
        let last = rig.posted;
        rig.post(opcode::NOP, &[]);
        // An entry that claims too much swallows the one after it, but then the queue pair fails.
        while rig.poll().wqe_counter != last && rig.query().qp_state != qp_state::ERR {}
        assert_alive(rig);
    }

    #[test]
    fn stores(
        records in any::<[u32; 2]>(),
        stores in vec((
            select(&[0, 0x20, 0x800, 0x808, 0xb00, 0xf00][..]),
            select(&[1, 8, 8, 64, 256][..]),
            any::<[u8; 8]>(),
            any::<bool>(),
        ), 1..8),
    ) {
        let rig = Rig::new();
        rig.rings.put(8192, &records);
        for (register, len, first, ours) in stores {
            let mut bytes = first.repeat(32);
            if ours {
                let number = if register == 0x20 { rig.cqn } else { rig.qp.qpn << 8 | 1 };
                bytes[4..8].copy_from_slice(&number.to_be_bytes());
            }
            rig.store(register, &bytes[..len]);
            rig.node.machine.step();
        }
        rig.modify(qp_state::RESET, |_| ()).unwrap();
        assert_alive(rig);
    }
}
