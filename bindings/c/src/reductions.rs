//! Accumulates, and atomics on any type.

use std::ffi::c_void;

use bellpull::{Reduce, Scalar};

use crate::arguments::{elements, elements_mut};
use crate::handles::Handle;
use crate::operations::{bellpull_request, issue, transfer};
use crate::peer::{bellpull_key, bellpull_peer};
use crate::status::{Failure, Result, bellpull_status, boundary};

/// The type of an element: one of BELLPULL_TYPE_.
pub type bellpull_type = u32;

/// `int8_t`
pub const BELLPULL_TYPE_INT8: bellpull_type = 1;
/// `int16_t`
pub const BELLPULL_TYPE_INT16: bellpull_type = 2;
/// `int32_t`
pub const BELLPULL_TYPE_INT32: bellpull_type = 3;
/// `int64_t`
pub const BELLPULL_TYPE_INT64: bellpull_type = 4;
/// `uint8_t`
pub const BELLPULL_TYPE_UINT8: bellpull_type = 5;
/// `uint16_t`
pub const BELLPULL_TYPE_UINT16: bellpull_type = 6;
/// `uint32_t`
pub const BELLPULL_TYPE_UINT32: bellpull_type = 7;
/// `uint64_t`
pub const BELLPULL_TYPE_UINT64: bellpull_type = 8;
/// `float`
pub const BELLPULL_TYPE_FLOAT: bellpull_type = 9;
/// `double`
pub const BELLPULL_TYPE_DOUBLE: bellpull_type = 10;

/// How the target's value is combined with the origin's: one of BELLPULL_REDUCE_.
pub type bellpull_reduce = u32;

/// Their sum. Integers wrap.
pub const BELLPULL_REDUCE_SUM: bellpull_reduce = 32;
/// Their product. Integers wrap.
pub const BELLPULL_REDUCE_PRODUCT: bellpull_reduce = 33;
/// The lesser. A NaN yields to a number.
pub const BELLPULL_REDUCE_MIN: bellpull_reduce = 34;
/// The greater. A NaN yields to a number.
pub const BELLPULL_REDUCE_MAX: bellpull_reduce = 35;
/// Bitwise and, of integers.
pub const BELLPULL_REDUCE_AND: bellpull_reduce = 36;
/// Bitwise or, of integers.
pub const BELLPULL_REDUCE_OR: bellpull_reduce = 37;
/// Bitwise exclusive or, of integers.
pub const BELLPULL_REDUCE_XOR: bellpull_reduce = 38;
/// 1 if both integers are not 0, and otherwise 0.
pub const BELLPULL_REDUCE_LOGICAL_AND: bellpull_reduce = 39;
/// 1 if either integer is not 0, and otherwise 0.
pub const BELLPULL_REDUCE_LOGICAL_OR: bellpull_reduce = 40;
/// 1 if just one integer is not 0, and otherwise 0.
pub const BELLPULL_REDUCE_LOGICAL_XOR: bellpull_reduce = 41;
/// The origin's value: a swap.
pub const BELLPULL_REDUCE_REPLACE: bellpull_reduce = 42;
/// The target's value: an atomic read.
pub const BELLPULL_REDUCE_NO_OP: bellpull_reduce = 43;

fn reduction(op: bellpull_reduce) -> Result<Reduce> {
    Ok(match op {
        BELLPULL_REDUCE_SUM => Reduce::Sum,
        BELLPULL_REDUCE_PRODUCT => Reduce::Product,
        BELLPULL_REDUCE_MIN => Reduce::Min,
        BELLPULL_REDUCE_MAX => Reduce::Max,
        BELLPULL_REDUCE_AND => Reduce::And,
        BELLPULL_REDUCE_OR => Reduce::Or,
        BELLPULL_REDUCE_XOR => Reduce::Xor,
        BELLPULL_REDUCE_LOGICAL_AND => Reduce::LogicalAnd,
        BELLPULL_REDUCE_LOGICAL_OR => Reduce::LogicalOr,
        BELLPULL_REDUCE_LOGICAL_XOR => Reduce::LogicalXor,
        BELLPULL_REDUCE_REPLACE => Reduce::Replace,
        BELLPULL_REDUCE_NO_OP => Reduce::NoOp,
        _ => return Err(Failure::invalid(format!("{op} is not a bellpull_reduce"))),
    })
}

/// Calls a function that is generic over the type which `kind` names.
macro_rules! by_type {
    ($kind:expr, $value:ident.$method:ident $arguments:tt) => {
        match $kind {
            BELLPULL_TYPE_INT8 => $value.$method::<i8> $arguments,
            BELLPULL_TYPE_INT16 => $value.$method::<i16> $arguments,
            BELLPULL_TYPE_INT32 => $value.$method::<i32> $arguments,
            BELLPULL_TYPE_INT64 => $value.$method::<i64> $arguments,
            BELLPULL_TYPE_UINT8 => $value.$method::<u8> $arguments,
            BELLPULL_TYPE_UINT16 => $value.$method::<u16> $arguments,
            BELLPULL_TYPE_UINT32 => $value.$method::<u32> $arguments,
            BELLPULL_TYPE_UINT64 => $value.$method::<u64> $arguments,
            BELLPULL_TYPE_FLOAT => $value.$method::<f32> $arguments,
            BELLPULL_TYPE_DOUBLE => $value.$method::<f64> $arguments,
            other => Err(Failure::invalid(format!("{other} is not a bellpull_type"))),
        }
    };
}

/// The arguments of a call, before their type is known.
struct Untyped {
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    op: Reduce,
    data: *const c_void,
    previous: *mut c_void,
    count: usize,
}

impl Untyped {
    /// # Safety
    ///
    /// `previous` must be NULL or have `count` elements, which nothing else uses.
    unsafe fn previous<'a, T>(&self) -> Result<Option<&'a mut [T]>> {
        if self.previous.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        unsafe { elements_mut(self.previous, self.count) }.map(Some)
    }

    /// # Safety
    ///
    /// Each pointer must be NULL or have `count` elements.
    unsafe fn atomic<T: Scalar>(&self) -> Result {
        // SAFETY: the caller's promise. The operand is copied first, as the two may be one.
        let (value, previous) = unsafe { (elements::<T>(self.data, 1)?[0], self.previous()?) };
        let (&Self { offset, op, .. }, key) = (self, self.key.get()?);
        let held = self.peer.get()?.with(|peer| peer.atomic(&key, offset, op, value).wait())?;
        previous.unwrap_or_default().fill(held);
        Ok(())
    }

    /// # Safety
    ///
    /// Each pointer must be NULL or have `count` elements.
    unsafe fn accumulate<T: Scalar>(&self, request: Option<&mut bellpull_request>) -> Result {
        let Self { offset, op, count, .. } = *self;
        if !self.previous.is_null()
            && self.data.addr().abs_diff(self.previous.addr()) / size_of::<T>() < count
        {
            return Err(Failure::invalid("`data` and `previous` overlap"));
        }
        // SAFETY: the caller's promise, and they do not overlap.
        let (data, previous) = unsafe { (elements::<T>(self.data, count)?, self.previous()?) };
        issue(self.peer, self.key, request, |peer, key, start| match previous {
            Some(previous) => transfer(peer.get_accumulate(key, offset, op, data, previous), start),
            None => transfer(peer.accumulate(key, offset, op, data), start),
        })
    }
}

/// Combines the aligned element at `offset` with `*value`, and waits. Unless it is NULL, `previous`
/// gets what the element was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_atomic(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    element: bellpull_type,
    op: bellpull_reduce,
    value: *const c_void,
    previous: *mut c_void,
) -> bellpull_status {
    boundary(|| {
        let call =
            Untyped { peer, key, offset, op: reduction(op)?, data: value, previous, count: 1 };
        // SAFETY: the header's rule for pointers.
        unsafe { by_type!(element, call.atomic()) }
    })
}

/// Combines `count` elements from the aligned `offset` on with those of `data`. Each is updated
/// atomically, though the whole is not. Unless it is NULL, `previous` gets what they were.
///
/// `request` may be NULL. Even with one, the call makes the round trips that `data` and `previous`
/// need, and is finished with both when it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bellpull_accumulate(
    peer: bellpull_peer,
    key: bellpull_key,
    offset: usize,
    element: bellpull_type,
    op: bellpull_reduce,
    data: *const c_void,
    count: usize,
    previous: *mut c_void,
    request: Option<&mut bellpull_request>,
) -> bellpull_status {
    boundary(|| {
        let call = Untyped { peer, key, offset, op: reduction(op)?, data, previous, count };
        // SAFETY: the header's rule for pointers.
        unsafe { by_type!(element, call.accumulate(request)) }
    })
}
