//! Packet sequence numbers.

/// A packet sequence number: 24 bits that wrap, so it has distances but no order (9.7.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// The low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & 0x00FF_FFFF)
    }

    /// The number, below 2²⁴.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The PSN `packets` later.
    #[inline]
    pub const fn after(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    /// How far this lies after `origin`. The 2²³ numbers before `origin` give a negative distance.
    #[inline]
    pub const fn since(self, origin: Self) -> i32 {
        (self.0.wrapping_sub(origin.0) << 8) as i32 >> 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn distance_survives_the_wrap(origin: u32, distance in -(1i32 << 23)..1 << 23) {
            let origin = Psn::new(origin);
            assert_eq!(origin.after(distance as u32).since(origin), distance);
        }
    }

    #[test]
    fn half_of_the_space_is_the_past() {
        assert_eq!(Psn::new(0xFF_FFFF).after(1), Psn::new(0));
        assert_eq!(Psn::new(0x7F_FFFF).since(Psn::new(0)), 0x7F_FFFF);
        assert_eq!(Psn::new(0x80_0000).since(Psn::new(0)), -0x80_0000);
    }
}
