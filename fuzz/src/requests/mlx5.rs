//! An mlx5 driver gone wrong.

use std::mem::offset_of;

use bellpull_hw_specs::mlx5::{
    BF_OFFSET, CQ_DOORBELL, CtrlSeg, INLINE_SEG, cqe_opcode, ctrl, opcode,
};
use bellpull_hw_specs::uverbs::CreateQpResp;
use bellpull_models::ModelOptions;

use super::{Driver, MARK, WINDOW, extent, impatient, narrow, place};
use crate::mlx5_driver::{CQ_RECORD, QP_RECORD, Rig, SEND_RING};
use crate::node::{Node, Pages};
use crate::support::Input;

pub fn open(options: &ModelOptions) -> Rig {
    let mut rig = Rig::created(options);
    let key = narrow(&rig.node, rig.pd, &rig.data);
    (rig.mr.lkey, rig.mr.rkey) = (key, key);
    rig.connect(impatient);
    rig
}

fn inline(data: [u8; 8]) -> [u8; 16] {
    [&(INLINE_SEG | 8).to_be_bytes()[..], &data, &[0; 4]].concat().try_into().unwrap()
}

fn segment(rig: &Rig, input: &mut Input<'_>) -> [u8; 16] {
    let (address, len) = extent(input);
    rig.local(address, len)
}

fn entry(rig: &Rig, input: &mut Input<'_>) -> Vec<u8> {
    use opcode::*;
    let opcodes =
        [RDMA_WRITE, RDMA_READ, SEND, SEND_IMM, RDMA_WRITE_IMM, ATOMIC_FA, ATOMIC_CS, NOP];
    let (opcode, remote) = (input.pick(&opcodes), rig.remote(place(input, 8)));
    let mut segments = match opcode {
        SEND | SEND_IMM | NOP => vec![],
        ATOMIC_FA | ATOMIC_CS => vec![remote, [1; 16]],
        _ => vec![remote],
    };
    for _ in 0..input.pick(&[1, 1, 0, 2, 5]) {
        let data = segment(rig, input);
        segments.push(if input.one_in(4) { inline([1; 8]) } else { data });
    }
    let mut entry = rig.entry(opcode, &segments);
    input.patch(&mut entry);
    entry
}

impl Driver for Rig {
    fn parts(&self) -> (&Node, &CreateQpResp, &Pages) {
        (&self.node, &self.qp, &self.data)
    }

    fn post(&mut self, input: &mut Input<'_>) {
        if input.one_in(3) {
            let mut segments = [(); 2].map(|()| segment(self, input));
            input.patch(segments.as_flattened_mut());
            return self.post_recv(segments);
        }
        let mut entry = entry(self, input);
        self.write(&entry);
        // A doorbell, or the whole entry by BlueFlame.
        entry.resize(if input.one_in(4) { entry.len().next_multiple_of(64) } else { 8 }, 0);
        self.store(BF_OFFSET, &entry);
    }

    fn meddle(&mut self, input: &mut Input<'_>) {
        match input.below(4) {
            0 => self.write(&entry(self, input)),
            1 => self.arm(input.below(4) as u32, input.any()),
            2 => {
                let mut bytes = entry(self, input);
                bytes.resize(input.pick(&[8, 64, 1, 128, 256, 512]), 0);
                let register = input.pick(&[BF_OFFSET, CQ_DOORBELL, 0, 0x900, 0xb00, 0xd00]);
                self.store(register + input.pick(&[0, 0, 8, 64]), &bytes);
            }
            _ => {
                let slot = SEND_RING + 8 * input.below(64);
                let at = input.pick(&[QP_RECORD, CQ_RECORD, slot]);
                let mut word: [u8; 8] = self.rings.get(at);
                input.patch(&mut word);
                self.rings.put(at, &word);
            }
        }
    }

    fn poll(&mut self) {
        while self.peek(self.polled).is_some() {
            let cqe = Rig::poll(self);
            use cqe_opcode::*;
            assert!(matches!(cqe.op_own >> 4, REQ..=RESP_SEND_IMM | REQ_ERR | RESP_ERR), "{cqe:?}");
            assert_eq!(cqe.sop_drop_qpn.get() & 0xff_ffff, self.qp.qpn);
        }
    }

    fn mark(&mut self) {
        let segments = [self.remote(WINDOW.start as u64), inline(MARK)];
        let mut entry = self.entry(opcode::RDMA_WRITE, &segments);
        entry[offset_of!(CtrlSeg, fm_ce_se)] |= ctrl::FENCE;
        self.post_raw(&entry);
    }
}
