//! The numbers that transfers and atomics carry, and the ways to combine two of them.

use bellpull_base::{error, racy};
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
///
/// This trait is sealed.
pub trait Scalar: Sealed + Copy + Default + Send + Sync + 'static {}

pub trait Sealed: Copy + FromBytes + IntoBytes + Immutable {
    const IS_INTEGER: bool;

    /// The value in the low bytes of `bits`.
    fn from_word(bits: u64) -> Self;
    /// Its bytes, with zeroes above.
    fn to_word(self) -> u64;
    fn reduce(op: Reduce, target: Self, origin: Self) -> Self;
}

/// Compiles `$body` once for each operation, in which `$op` is a constant.
macro_rules! with_constant {
    ($which:expr, $op:ident => $body:expr) => {
        with_constant!($which, $op => $body;
            Sum Product Min Max And Or Xor LogicalAnd LogicalOr LogicalXor Replace NoOp)
    };
    ($which:expr, $op:ident => $body:expr; $($name:ident)*) => {
        match $which {
            $(Reduce::$name => { const $op: Reduce = Reduce::$name; $body })*
        }
    };
}

impl Reduce {
    #[inline(always)]
    pub(crate) fn is_defined_for<T: Scalar>(self) -> bool {
        use Reduce::{Max, Min, NoOp, Product, Replace, Sum};
        T::IS_INTEGER || matches!(self, Sum | Product | Min | Max | Replace | NoOp)
    }

    pub(crate) fn check<T: Scalar>(self) -> Result<()> {
        if !self.is_defined_for::<T>() {
            let name = std::any::type_name::<T>();
            return Err(error!(InvalidInput, "{self:?} is defined for integers, not for {name}"));
        }
        Ok(())
    }

    /// Combines each element. The operation is chosen outside the loop, so that it vectorises.
    pub(crate) fn apply<T: Scalar>(self, target: &mut [T], origin: &[T]) {
        with_constant!(self, OP => for (target, &origin) in target.iter_mut().zip(origin) {
            *target = T::reduce(OP, *target, origin);
        })
    }

    /// As [`apply`](Self::apply), to elements that other processes can reach. It is not atomic,
    /// and `NoOp` writes nothing, so that it cannot undo a put.
    ///
    /// # Safety
    ///
    /// As many elements as `origin` has must be mapped for writing at `target`, with no reference
    /// to them alive.
    pub(crate) unsafe fn apply_in_place<T: Scalar>(self, mut target: *mut u8, origin: &[T]) {
        let each = 64 / size_of::<T>();
        let (blocks, rest) = origin.split_at(origin.len() / each * each);
        with_constant!(self, OP => if OP != Self::NoOp {
            // SAFETY: the caller's promise.
            unsafe {
                racy::update_blocks(target, blocks.len() / each, #[inline(always)] |index, block| {
                    OP.apply_to_block(block, &blocks[index * (64 / size_of::<T>())..])
                });
            }
            target = target.wrapping_add(size_of_val(blocks));
            for &origin in rest {
                let mut value = T::default();
                // SAFETY: as above.
                unsafe { racy::read(target, value.as_mut_bytes()) };
                // SAFETY: as above.
                unsafe { racy::write(target, T::reduce(OP, value, origin).as_bytes()) };
                target = target.wrapping_add(size_of::<T>());
            }
        })
    }

    #[inline(always)]
    fn apply_to_block<T: Scalar>(self, mut block: [u8; 64], origin: &[T]) -> [u8; 64] {
        let origin = &origin[..64 / size_of::<T>()];
        for (bytes, &origin) in block.chunks_exact_mut(size_of::<T>()).zip(origin) {
            let target = T::read_from_bytes(bytes).unwrap_or_default();
            bytes.copy_from_slice(T::reduce(self, target, origin).as_bytes());
        }
        block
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
