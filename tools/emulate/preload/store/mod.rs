//! Works out what a faulting x86-64 instruction was about to store, and steps over it.
//!
//! The fault gives the address, so only the source and the length of the instruction are decoded.
//! The moves that compilers emit for a register write or a copy are known, up to AVX-512.

#[cfg(test)]
mod tests;

use core::arch::x86_64::__cpuid_count;

use crate::wire::WIDEST_STORE;

/// A thread's registers, as Linux saves them for a signal handler.
pub struct Cpu<'a> {
    pub registers: &'a mut [u64; 23],
    /// The XSAVE area.
    pub vectors: *const u8,
}

/// Where Linux keeps each general register, by its number in an instruction.
const SAVED_AT: [usize; 16] = [13, 14, 12, 11, 15, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7];
const RIP: usize = 16;

/// What an instruction stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    General(usize),
    /// A general register with its bytes reversed.
    Swapped(usize),
    /// A vector register, from this byte of it on.
    Vector(usize, usize),
    Immediate(i64),
}

#[derive(Debug, PartialEq, Eq)]
struct Store {
    source: Source,
    width: usize,
}

/// Returns the length and the bytes of the store, unless it is no instruction that is known.
///
/// # Safety
///
/// The registers must be those of a thread that has faulted on the data of an instruction.
pub unsafe fn skip(cpu: &mut Cpu<'_>) -> Option<(u8, [u8; WIDEST_STORE])> {
    let mut rip = cpu.registers[RIP] as usize;
    let Store { source, width } = decode(|| {
        rip += 1;
        // SAFETY: the decoder reads no further than the instruction, which the CPU has fetched.
        unsafe { core::ptr::with_exposed_provenance::<u8>(rip - 1).read() }
    })?;
    let mut bytes = [0; WIDEST_STORE];
    let general = |number: usize| cpu.registers[SAVED_AT[number]];
    let mut word = |word: u64| bytes[..8].copy_from_slice(&word.to_le_bytes());
    match source {
        Source::General(number) => word(general(number)),
        Source::Swapped(number) => word(general(number).swap_bytes() >> (64 - 8 * width)),
        Source::Immediate(value) => word(value as u64),
        Source::Vector(number, start) => {
            for (lane, to) in (start / 8..).zip(bytes[..width].chunks_mut(8)) {
                // SAFETY: the thread has used this much of the register, so its CPU saves it.
                to.copy_from_slice(&unsafe { vector_lane(cpu.vectors, number, lane) }[..to.len()]);
            }
        }
    }
    cpu.registers[RIP] = rip as u64;
    Some((width as u8, bytes))
}

/// Eight bytes of a vector register, whose parts lie in up to three components of the XSAVE area.
///
/// # Safety
///
/// The area must hold the component that has the lane.
unsafe fn vector_lane(area: *const u8, number: usize, lane: usize) -> [u8; 8] {
    const XMM: usize = 160;
    const IN_USE: usize = 512;
    let (component, offset) = match (number, lane) {
        (..16, ..2) => {
            // SAFETY: every area begins with the legacy part.
            return unsafe { area.add(XMM + number * 16 + lane * 8).cast::<[u8; 8]>().read() };
        }
        (..16, ..4) => (2, number * 16 + (lane - 2) * 8),
        (..16, _) => (6, number * 32 + (lane - 4) * 8),
        _ => (7, (number - 16) * 64 + lane * 8),
    };
    // SAFETY: the caller's promise. A component that is not in use is all zeroes, and not saved.
    unsafe {
        let start = __cpuid_count(0xd, component).ebx as usize;
        let in_use = area.add(IN_USE).read() >> component & 1 == 1;
        if in_use { area.add(start + offset).cast::<[u8; 8]>().read() } else { [0; 8] }
    }
}

/// What the bytes up to an opcode say, in the terms that VEX gives them.
#[derive(Default)]
struct Prefixes {
    /// 0x66, 0xF2, 0xF3 or 0.
    mandatory: u8,
    /// 0 for one-byte opcodes, and then those after 0F, 0F 38 and 0F 3A.
    map: u8,
    rex: bool,
    wide: bool,
    /// The high bits of the source register's number.
    register: usize,
    /// The vector length, as a shift of 16 bytes.
    length: u8,
}

/// Reads the prefixes and the opcode.
fn opcode(next: &mut impl FnMut() -> u8) -> Option<(Prefixes, u8)> {
    let mut it = Prefixes::default();
    let bit = |byte: u8, bit: u8| byte >> bit & 1 == 1;
    let implied = |byte: u8| [0, 0x66, 0xf3, 0xf2][usize::from(byte & 3)];
    loop {
        match next() {
            // Segments and the address size change only the address. Assemblers pad with them.
            0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0x67 => {}
            prefix @ (0x66 | 0xf2 | 0xf3) => it.mandatory = prefix,
            rex @ 0x40..=0x4f => {
                (it.rex, it.wide, it.register) = (true, bit(rex, 3), usize::from(bit(rex, 2)) << 3);
            }
            0x0f => {
                let (map, opcode) = match next() {
                    0x38 => (2, next()),
                    0x3a => (3, next()),
                    opcode => (1, opcode),
                };
                return Some((Prefixes { map, ..it }, opcode));
            }
            vex @ (0xc4 | 0xc5) => {
                let first = next();
                let (map, last) = if vex == 0xc4 { (first & 0x1f, next()) } else { (1, first) };
                (it.map, it.mandatory, it.length) = (map, implied(last), last >> 2 & 1);
                it.wide = vex == 0xc4 && bit(last, 7);
                it.register = usize::from(!bit(first, 7)) << 3;
                return Some((it, next()));
            }
            0x62 => {
                let (first, second, third) = (next(), next(), next());
                (it.map, it.mandatory, it.length) = (first & 7, implied(second), third >> 5 & 3);
                it.wide = bit(second, 7);
                it.register = usize::from(!bit(first, 7)) << 3 | usize::from(!bit(first, 4)) << 4;
                let masked = third & 7 != 0;
                return (!masked && it.map <= 3 && it.length < 3).then(|| (it, next()));
            }
            opcode => return Some((it, opcode)),
        }
    }
}

/// Reads an operand that is in memory, and returns the number of the register beside it.
fn operands(next: &mut impl FnMut() -> u8) -> usize {
    let modrm = next();
    let base = if modrm & 7 == 4 { next() & 7 } else { modrm & 7 };
    let displacement = match (modrm >> 6, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    (0..displacement).for_each(|_| _ = next());
    usize::from(modrm >> 3 & 7)
}

fn decode(mut next: impl FnMut() -> u8) -> Option<Store> {
    type Read<'a> = &'a mut dyn FnMut() -> u8;
    type Kind = fn(usize, usize, Read<'_>) -> Source;
    let general: Kind = |number, _, _| Source::General(number);
    let swapped: Kind = |number, _, _| Source::Swapped(number);
    let low: Kind = |number, _, _| Source::Vector(number, 0);
    let high: Kind = |number, _, _| Source::Vector(number, 8);
    let second_half: Kind = |number, _, next| Source::Vector(number, usize::from(next() & 1) * 16);
    let element: Kind = |number, _, next| Source::Vector(number, usize::from(next() & 1) * 8);
    let immediate: Kind = |_, width, next| {
        let bytes = core::array::from_fn(|index| if index < width { next() } else { 0 });
        Source::Immediate(i32::from_le_bytes(bytes).into())
    };

    let (it, opcode) = opcode(&mut next)?;
    let long = if it.wide { 8 } else { 4 };
    let word = if it.mandatory == 0x66 && !it.wide { 2 } else { long };
    let (kind, width) = match (it.map, opcode, it.mandatory) {
        (0, 0x88, _) => (general, 1),
        (0, 0x89, _) | (1, 0xc3, 0) => (general, word), // mov, movnti
        (0, 0xc6, _) => (immediate, 1),
        (0, 0xc7, _) => (immediate, word),
        (2, 0xf1, 0 | 0x66) => (swapped, word), // movbe
        (1, 0x11, 0xf3) => (low, 4),            // movss
        (1, 0x11, 0xf2) | (1, 0x13, 0 | 0x66) | (1, 0xd6, 0x66) => (low, 8), // movsd, movlps, movq
        (1, 0x7e, 0x66) => (low, long),         // movd
        (1, 0x17, 0 | 0x66) => (high, 8),       // movhps
        // movups, movaps, movntps, movdqa, movdqu, movntdq
        (1, 0x11 | 0x29 | 0x2b, 0 | 0x66) | (1, 0x7f, 0x66 | 0xf2 | 0xf3) | (1, 0xe7, 0x66) => {
            (low, 16 << it.length)
        }
        (3, 0x16, 0x66) if it.wide => (element, 8), // pextrq
        (3, 0x19 | 0x39, 0x66) if it.length == 1 => (second_half, 16), // vextracti128
        _ => return None,
    };
    let number = it.register | operands(&mut next);
    match kind(number, width, &mut next) {
        // Without REX, those numbers mean AH to BH.
        Source::General(4..) if width == 1 && !it.rex => None,
        Source::General(16..) | Source::Swapped(16..) => None,
        source => Some(Store { source, width }),
    }
}
