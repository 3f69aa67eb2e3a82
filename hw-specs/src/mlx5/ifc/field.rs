//! Bit fields of big-endian structs.

use core::ops::Range;

/// A member of a struct. Bit 0 is the highest bit of the struct's first byte.
///
/// No access panics: bytes that a slice lacks read as zero, and are not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    at: usize,
    width: usize,
}

impl Field {
    pub(super) const fn new(at: usize, width: usize) -> Self {
        Self { at, width }
    }

    /// This field of a struct that is itself the field `outer` of another.
    pub const fn within(self, outer: Self) -> Self {
        Self::new(outer.at + self.at, self.width)
    }

    /// The bytes that it touches.
    pub const fn bytes(self) -> Range<usize> {
        self.at / 8..(self.at + self.width).div_ceil(8)
    }

    /// How many bits of its last byte follow it.
    const fn shift(self) -> usize {
        8 * self.bytes().end - self.at - self.width
    }

    const fn mask(self) -> u128 {
        (1 << self.width) - 1
    }

    fn load(self, from: &[u8]) -> u128 {
        self.bytes().fold(0, |word, at| word << 8 | u128::from(*from.get(at).unwrap_or(&0)))
    }

    /// The value of a field of up to 64 bits.
    pub fn get64(self, from: &[u8]) -> u64 {
        (self.load(from) >> self.shift() & self.mask()) as u64
    }

    /// The value of a field of up to 32 bits.
    pub fn get(self, from: &[u8]) -> u32 {
        self.get64(from) as u32
    }

    /// Whether it is not zero.
    pub fn is_set(self, from: &[u8]) -> bool {
        self.get64(from) != 0
    }

    /// Stores as many of the value's low bits as fit a field of up to 64 bits.
    pub fn set(self, to: &mut [u8], value: impl Into<u64>) {
        let value = u128::from(value.into()) & self.mask();
        let word = self.load(to) & !(self.mask() << self.shift()) | value << self.shift();
        self.put(to, &word.to_be_bytes()[size_of::<u128>() - self.bytes().len()..]);
    }

    /// The bytes from its first on: a nested struct or a list, and all that follows.
    pub fn of(self, from: &[u8]) -> &[u8] {
        from.get(self.bytes().start..).unwrap_or_default()
    }

    /// As [`of`](Self::of).
    pub fn of_mut(self, from: &mut [u8]) -> &mut [u8] {
        from.get_mut(self.bytes().start..).unwrap_or_default()
    }

    /// The `N` bytes from its first on.
    pub fn array<const N: usize>(self, from: &[u8]) -> [u8; N] {
        core::array::from_fn(|at| *self.of(from).get(at).unwrap_or(&0))
    }

    /// Stores `bytes` from its first byte on.
    pub fn put(self, to: &mut [u8], bytes: &[u8]) {
        self.of_mut(to).iter_mut().zip(bytes).for_each(|(to, byte)| *to = *byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_holds_its_own_bits_and_no_others() {
        for (at, width) in (0..16).flat_map(|at| (1..=64).map(move |width| (at, width))) {
            let (field, mut bytes) = (Field::new(at, width), [0; 16]);
            field.set(&mut bytes, u64::MAX);
            assert_eq!(u128::from_be_bytes(bytes), u128::MAX << (128 - width) >> at);
            bytes = [0xff; 16];
            field.set(&mut bytes, 1_u8);
            assert_eq!(field.get64(&bytes), 1);
            assert_eq!(u128::from_be_bytes(bytes).count_zeros() as usize, width - 1);
        }
    }

    #[test]
    fn what_lies_beyond_a_slice_is_zero() {
        let (field, mut short) = (Field::new(8, 16), [0; 2]);
        field.set(&mut short, 0x1234_u16);
        assert_eq!((short, field.get(&short), field.array(&short)), ([0, 0x12], 0x1200, [0x12, 0]));
    }
}
