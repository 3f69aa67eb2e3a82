//! A row of the retransmission table matters when its entry is resent, and not before.

use bellpull_base::simulation::Simulation;
use bellpull_hw_specs::bnxt::cqe_type::RES_RC;
use bellpull_hw_specs::bnxt::req_status::{LOCAL_QP_OPERATION_ERR, OK};
use bellpull_hw_specs::bnxt::wqe_type::{RDMA_WRITE, SEND};
use bellpull_models::Model::{self, BnxtP5, BnxtP7};

use super::rig::{Rig, Row};
use crate::node::options;

type Spoil = fn(&mut Row);

const WRONG: [Spoil; 4] = [
    |(index, ..)| *index += 1,
    |(_, first, _)| *first -= 1,
    |(_, first, _)| *first += 1,
    |(_, first, next)| *next = *first,
];

/// Each form of table: the model, and whether it has the MSN table.
const TABLES: [(Model, bool); 3] = [(BnxtP5, false), (BnxtP5, true), (BnxtP7, true)];

/// One for each form of table, after so many entries.
fn rigs(entries: u32) -> [Rig; 3] {
    TABLES.map(|(model, msn_table)| {
        let mut rig = Rig::with(model, &options(|it| it.msn_table = msn_table));
        for _ in 0..entries {
            rig.post(rig.header(RDMA_WRITE, 8192, 1025), &rig.sge(0, 1025));
            assert_eq!(rig.sent().0, OK);
        }
        rig
    })
}

/// Sends three packets, which are refused for want of a receive until one is posted.
fn send_too_early(rig: &mut Rig, spoil: Spoil) {
    rig.write_with(rig.header(SEND, 0, 3000), &rig.sge(0, 3000), spoil);
    rig.ring();
}

#[test]
fn a_right_row_is_replayed_in_every_lap() {
    // Around the ends of the rings and of the tables, which differ.
    for entries in [0, 136, 137, 255, 256, 300, 511, 512, 600] {
        for mut rig in rigs(entries) {
            rig.data.put(2999, &7_u8);
            send_too_early(&mut rig, |_| ());
            rig.node.machine.step();
            rig.post_recv(&[rig.sge(4096, 3000)]);
            assert_eq!(rig.poll(RES_RC).status, OK);
            assert_eq!((rig.sent().0, rig.data.get(4096 + 2999)), (OK, 7_u8));
        }
    }
}

#[test]
fn a_wrong_row_fails_the_replay() {
    for (case, spoil) in WRONG.into_iter().enumerate() {
        for mut rig in rigs(2) {
            send_too_early(&mut rig, spoil);
            assert_eq!(rig.sent().0, LOCAL_QP_OPERATION_ERR, "case {case}");
        }
    }
}

#[test]
fn a_wrong_row_goes_unnoticed_without_a_replay() {
    // By the real clock, a thread that is held up would have the model resend before it saw the
    // answer. The simulation's clock does not move while the thread is away.
    for (case, spoil) in WRONG.into_iter().enumerate() {
        for (model, msn_table) in TABLES {
            let options = options(|it| {
                it.msn_table = msn_table;
                it.address = Some(([127, 0, 0, 1], 4791).into());
            });
            Simulation::run(1, |_| {
                let mut rig = Rig::with(model, &options);
                rig.write_with(rig.header(RDMA_WRITE, 64, 8), &rig.sge(0, 8), spoil);
                rig.ring();
                assert_eq!(rig.sent().0, OK, "case {case}");
            });
        }
    }
}
