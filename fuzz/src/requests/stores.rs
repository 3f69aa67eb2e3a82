//! The instructions with which a foreign program rings a doorbell, under `bellpull emulate`.

use crate::store::{Cpu, skip};
use crate::support::Input;

const RIP: usize = 16;
const LONGEST: usize = 15;

/// An instruction is stepped over, or else nothing changes. What follows it makes no difference.
pub fn decode(input: &mut Input<'_>) {
    let instruction = input.bytes(LONGEST);
    let (len, stored) = step(instruction, 0x00);
    assert_eq!(len > 0, stored.is_some());
    assert!(stored.is_none_or(|(width, _)| width.is_power_of_two() && width <= 64));
    if (1..=instruction.len()).contains(&len) {
        assert_eq!(step(&instruction[..len], 0x90), (len, stored));
    }
}

fn step(instruction: &[u8], padding: u8) -> (usize, Option<(u8, [u8; 64])>) {
    static VECTORS: [u8; 1 << 14] = [0xff; 1 << 14];
    let code = [instruction, &[padding; LONGEST]].concat();
    let mut registers = std::array::from_fn(|index| index as u64);
    let start = code.as_ptr().expose_provenance();
    registers[RIP] = start as u64;
    // SAFETY: the padding is no prefix, so any instruction ends within `code`. No XSAVE area is
    // larger than `VECTORS`.
    let stored = unsafe { skip(&mut Cpu { registers: &mut registers, vectors: VECTORS.as_ptr() }) };
    (registers[RIP] as usize - start, stored)
}
