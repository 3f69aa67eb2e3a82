//! A bnxt driver gone wrong.

use bellpull_hw_specs::bnxt::{AtomicHdr, CQE_TYPE_MASK, cqe_type, db_type, wqe_flag, wqe_type};
use bellpull_hw_specs::uverbs::{CreateQpResp, ModifyQp, qp_state};
use bellpull_models::{Model, ModelOptions};
use zerocopy::{IntoBytes, transmute};

use super::{Driver, MARK, WINDOW, extent, impatient, narrow, place};
use crate::bnxt_driver::{FIRST_PSN, HANDLE, Rig};
use crate::node::{Node, Pages};
use crate::support::Input;

pub fn open(model: Model, options: &ModelOptions) -> Rig {
    let mut rig = Rig::with(model, options);
    rig.key = narrow(&rig.node, rig.pd, &rig.data);
    for state in [qp_state::RESET, qp_state::INIT, qp_state::RTR, qp_state::RTS] {
        let change = |request: &mut ModifyQp| {
            (request.sq_psn, request.rq_psn) = (FIRST_PSN, FIRST_PSN);
            impatient(request);
        };
        rig.node.modify(&rig.qp, state, change).unwrap();
    }
    rig
}

/// Writes an entry and its row of the retransmission table, and does not ring.
fn write(rig: &mut Rig, input: &mut Input<'_>) {
    use wqe_type::*;
    let kinds = [RDMA_WRITE, RDMA_READ, SEND, SEND_IMM, RDMA_WRITE_IMM, ATOMIC_FA, ATOMIC_CS];
    let kind = input.pick(&kinds);
    let extents = Vec::from_iter((0..input.pick(&[1, 1, 0, 2, 6])).map(|_| extent(input)));
    let mut body = Vec::from_iter(extents.iter().flat_map(|&(at, len)| rig.sge(at, len)));
    let len = extents.iter().fold(0, |sum: u32, &(_, len)| sum.wrapping_add(len));
    let mut header = rig.header(kind, place(input, len), len);
    if matches!(kind, ATOMIC_FA | ATOMIC_CS) {
        let (flags, remote_key, remote_va) = (header.flags, header.remote_key, header.remote_va);
        let atomic =
            AtomicHdr { wqe_type: kind, flags, remote_key, remote_va, ..Default::default() };
        header = transmute!(atomic);
    } else if input.one_in(4) {
        header.flags |= wqe_flag::INLINE;
        header.length = (body.len() as u32).into();
    }
    input.patch(header.as_mut_bytes());
    input.patch(&mut body);
    rig.write_with(header, &body, |row| match input.below(16) {
        13 => row.0 = input.below(9) as u32,
        14 => row.1 = row.1.wrapping_add(input.number(4) as u32),
        15 => row.2 = row.2.wrapping_add(input.number(4) as u32),
        _ => {}
    });
}

impl Driver for Rig {
    fn parts(&self) -> (&Node, &CreateQpResp, &Pages) {
        (&self.node, &self.qp, &self.data)
    }

    fn post(&mut self, input: &mut Input<'_>) {
        if input.one_in(3) {
            let (address, len) = extent(input);
            let mut sge = self.sge(address, len);
            input.patch(&mut sge);
            return self.post_recv(&[sge]);
        }
        write(self, input);
        self.ring();
    }

    fn meddle(&mut self, input: &mut Input<'_>) {
        match input.below(3) {
            0 => write(self, input),
            1 => {
                let arm = self.cq_doorbell(input.pick(&[db_type::CQ_ARMALL, db_type::CQ_ARMSE]));
                let mut doorbell =
                    input.pick(&[arm, self.send_doorbell(), self.receive_doorbell()]);
                input.patch(doorbell.as_mut_bytes());
                self.store(doorbell);
            }
            _ => {
                let ring = input.pick(&[&self.send_ring, &self.receive_ring]);
                let at = 16 * input.below(32);
                let mut slot: [u8; 16] = ring.get(at);
                input.patch(&mut slot);
                ring.put(at, &slot);
            }
        }
    }

    fn poll(&mut self) {
        while let Some(cqe) = self.peek(self.polled) {
            let kind = cqe.cqe_type_toggle & CQE_TYPE_MASK;
            let handle = match kind {
                cqe_type::REQ | cqe_type::TERMINAL => cqe.reserved64_1,
                cqe_type::RES_RC => cqe.reserved64_2,
                _ => panic!("{cqe:?} is of no known type"),
            };
            assert_eq!(handle.get(), HANDLE);
            Rig::poll(self, kind);
        }
    }

    fn mark(&mut self) {
        let mut header = self.header(wqe_type::RDMA_WRITE, WINDOW.start as u64, 8);
        header.flags |= wqe_flag::INLINE | wqe_flag::RD_OR_ATOMIC_FENCE;
        Rig::post(self, header, &MARK);
    }
}
