//! The numbers that transfers and atomics carry, and the ways to combine two of them.

use bellpull_providers::error;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Result;

/// How an atomic or an accumulate combines the target's value with the origin's. These are MPI's
/// operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product. Integers wrap.
    Product,
    /// The lesser. A NaN yields to a number.
    Min,
    /// The greater. A NaN yields to a number.
    Max,
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// 1 if both integers are not 0, and otherwise 0.
    LogicalAnd,
    /// 1 if either integer is not 0, and otherwise 0.
    LogicalOr,
    /// 1 if just one integer is not 0, and otherwise 0.
    LogicalXor,
    /// The origin's: a swap.
    Replace,
    /// The target's: an atomic read.
    NoOp,
}

/// An integer of 8 to 64 bits, an `f32` or an `f64`. It is little-endian in a peer's memory.
pub trait Scalar: Sealed + Copy + Default + Send + Sync + 'static {}

pub trait Sealed: Copy + FromBytes + IntoBytes + Immutable {
    const IS_INTEGER: bool;

    /// The value in the low bytes of `bits`.
    fn from_word(bits: u64) -> Self;
    /// Its bytes, with zeroes above.
    fn to_word(self) -> u64;
    fn reduce(op: Reduce, target: Self, origin: Self) -> Self;
}

impl Reduce {
    pub(crate) fn check<T: Scalar>(self) -> Result<()> {
        use Reduce::{Max, Min, NoOp, Product, Replace, Sum};
        if !T::IS_INTEGER && !matches!(self, Sum | Product | Min | Max | Replace | NoOp) {
            let name = std::any::type_name::<T>();
            return Err(error!(InvalidInput, "{self:?} is defined for integers, not for {name}"));
        }
        Ok(())
    }

    /// Combines each element. The operation is chosen outside the loop, so that it vectorises.
    pub(crate) fn apply<T: Scalar>(self, target: &mut [T], origin: &[T]) {
        macro_rules! each {
            ($($op:ident)*) => {
                match self {
                    $(Self::$op => for (target, &origin) in target.iter_mut().zip(origin) {
                        *target = T::reduce(Self::$op, *target, origin);
                    })*
                }
            };
        }
        each!(Sum Product Min Max And Or Xor LogicalAnd LogicalOr LogicalXor Replace NoOp)
    }
}

macro_rules! integers {
    ($($type:ty: $unsigned:ty),*) => {$(
        impl Scalar for $type {}
        impl Sealed for $type {
            const IS_INTEGER: bool = true;

            #[inline(always)]
            fn from_word(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn to_word(self) -> u64 {
                (self as $unsigned).into()
            }

            #[inline(always)]
            fn reduce(op: Reduce, target: Self, origin: Self) -> Self {
                match op {
                    Reduce::Sum => target.wrapping_add(origin),
                    Reduce::Product => target.wrapping_mul(origin),
                    Reduce::Min => target.min(origin),
                    Reduce::Max => target.max(origin),
                    Reduce::And => target & origin,
                    Reduce::Or => target | origin,
                    Reduce::Xor => target ^ origin,
                    Reduce::LogicalAnd => (target != 0 && origin != 0).into(),
                    Reduce::LogicalOr => (target != 0 || origin != 0).into(),
                    Reduce::LogicalXor => ((target != 0) != (origin != 0)).into(),
                    Reduce::Replace => origin,
                    Reduce::NoOp => target,
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $unsigned:ty),*) => {$(
        impl Scalar for $type {}
        impl Sealed for $type {
            const IS_INTEGER: bool = false;

            #[inline(always)]
            fn from_word(bits: u64) -> Self {
                Self::from_bits(bits as $unsigned)
            }

            #[inline(always)]
            fn to_word(self) -> u64 {
                self.to_bits().into()
            }

            #[inline(always)]
            fn reduce(op: Reduce, target: Self, origin: Self) -> Self {
                match op {
                    Reduce::Sum => target + origin,
                    Reduce::Product => target * origin,
                    Reduce::Min => target.min(origin),
                    Reduce::Max => target.max(origin),
                    Reduce::Replace => origin,
                    _ => target,
                }
            }
        }
    )*};
}

integers!(u8: u8, u16: u16, u32: u32, u64: u64, i8: u8, i16: u16, i32: u32, i64: u64);
floats!(f32: u32, f64: u64);
