//! Calling the application's code from places that a panic must not unwind through.
//!
//! The library logs in the middle of its work: after a doorbell and before the request is recorded,
//! or before it leaks memory that a device still uses. Unwinding from there would free memory under
//! the device, or end a thread that peers depend on. A `tracing` subscriber is the application's
//! code, and one that uses `eprintln!` panics as soon as standard error is a closed pipe.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs the application's code, and stops any panic in it here. The panic hook has reported it.
#[inline(never)]
pub fn contain_panic(call: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
        // The payload is the application's too, and its drop may panic in turn.
        catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
    }
}

/// As `tracing::event!`, but a panic in the subscriber does not unwind into the caller. The first
/// argument is the name of a `tracing::Level`. The library logs in no other way.
#[macro_export]
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::contain_panic(|| {
            $crate::tracing::event!($crate::tracing::Level::$level, $($event)+)
        })
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_contained_even_if_dropping_its_payload_panics() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                std::panic::panic_any(Self);
            }
        }
        assert!(catch_unwind(|| contain_panic(|| drop(Bomb))).is_ok());
    }
}
