//! Stores to a UAR, which is a page of BAR 0.

use bellpull_hw_specs::mlx5::{BF_OFFSET, CQ_DOORBELL, UAR_SIZE, opcode};

use super::Card;
use super::ethernet::Ethernet;
use super::objects::Kind;
use super::qp::QueuePairs;
use super::running::Running;
use crate::mlx5::uar::BF_REG_SIZE;
use crate::mlx5::wqe::Control;
use crate::uverbs::Store;

/// Where an event queue's doorbell arms it, and where it only says how far it has been read.
pub(super) const EQ_ARM: usize = 0x40;
const EQ_UPDATE: usize = 0x48;
const HALF_REGISTER: usize = BF_REG_SIZE / 2;

pub(super) fn store(running: &mut Running, offset: u64, bytes: &[u8]) {
    let Running { card, qps, ethernet, combiner, .. } = running;
    let Ok(uar) = card.objects.find(Kind::Uar, (offset / UAR_SIZE as u64) as u32) else {
        return crate::log!(ERROR, "a store at {offset:#x} is in no UAR that has been allocated");
    };
    combiner.take(Store { offset, bytes }, |Store { offset, bytes }| {
        match (offset as usize % UAR_SIZE, bytes.as_chunks().0) {
            (CQ_DOORBELL, &[request, cqn]) => {
                let [request, cqn] = [request, cqn].map(u32::from_be_bytes);
                card.slot.nic.ring_cq(cqn, |cq| cq.arm(uar, request));
            }
            (at @ (EQ_ARM | EQ_UPDATE), &[doorbell]) => {
                card.events.ring(uar, u32::from_be_bytes(doorbell), at == EQ_ARM);
            }
            (at @ BF_OFFSET.., _) if at.is_multiple_of(HALF_REGISTER) => {
                send(card, qps, ethernet, uar, bytes);
            }
            (at, _) => crate::log!(ERROR, "a store at {at:#x} of a UAR is no doorbell"),
        }
    });
}

/// Takes the first eight bytes of a send entry, or a BlueFlame copy of the whole.
fn send(card: &Card, qps: &QueuePairs, ethernet: &mut Ethernet, uar: u32, bytes: &[u8]) {
    let Some((doorbell, more)) = bytes.split_first_chunk() else {
        return crate::log!(ERROR, "a send doorbell has only {} bytes", bytes.len());
    };
    let (control, is_copy) = (Control::of_doorbell(doorbell), !more.is_empty());
    let (number, nic, options) = (control.qpn(), &card.slot.nic, &card.slot.options);
    if is_copy && !options.write_combining {
        // It came in pieces, so the card reads the ring.
    } else if is_copy && control.opcode() == opcode::NOP {
        // Linux tests for write combining with NOPs that are signaled only in their copies.
        let signal = match qps.send_cqn(number) {
            Some(cqn) => {
                nic.change_qp(number, |qp| qp.signal_in_copy(uar, bytes)).flatten().zip(Some(cqn))
            }
            None => ethernet.signal_in_copy(uar, number, bytes),
        };
        if let Some((completion, cqn)) = signal {
            nic.ring_cq(cqn, |cq| _ = cq.push(completion));
        }
    } else if !ethernet.ring(uar, control, bytes) {
        nic.ring_sq(
            number,
            |page| page == uar,
            |qp| {
                qp.ring(control, bytes)?;
                if is_copy && options.broken_blueflame {
                    Err("BlueFlame is broken")
                } else {
                    Ok(())
                }
            },
        );
    }
}
