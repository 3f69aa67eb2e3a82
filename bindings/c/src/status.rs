//! Errors, and the boundary at which they and panics become numbers.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bellpull::ErrorKind;

/// BELLPULL_OK, or one of the negative errors. Later versions may add more.
pub type bellpull_status = i32;

/// The call succeeded.
pub const BELLPULL_OK: bellpull_status = 0;
/// An argument or setting is wrong.
pub const BELLPULL_ERR_INVALID_INPUT: bellpull_status = -1;
/// An offset and length reach outside the memory that they address.
pub const BELLPULL_ERR_OUT_OF_BOUNDS: bellpull_status = -2;
/// An atomic value is not aligned to its size.
pub const BELLPULL_ERR_MISALIGNED: bellpull_status = -3;
/// A key lacks the right, or the process lacks the permission.
pub const BELLPULL_ERR_PERMISSION_DENIED: bellpull_status = -4;
/// No device or key has that name.
pub const BELLPULL_ERR_NOT_FOUND: bellpull_status = -5;
/// The device, the kernel, the peer or this version of the library cannot do this.
pub const BELLPULL_ERR_UNSUPPORTED: bellpull_status = -6;
/// Memory, locked memory, file descriptors or the device's objects ran out.
pub const BELLPULL_ERR_EXHAUSTED: bellpull_status = -7;
/// The queue is full for now.
pub const BELLPULL_ERR_QUEUE_FULL: bellpull_status = -8;
/// A packed key is empty, truncated or altered.
pub const BELLPULL_ERR_MALFORMED: bellpull_status = -9;
/// A key belongs to another peer, or to an earlier run of this one.
pub const BELLPULL_ERR_FOREIGN_KEY: bellpull_status = -10;
/// A key was revoked, or its owner has gone.
pub const BELLPULL_ERR_REVOKED: bellpull_status = -11;
/// No path to the peer was found.
pub const BELLPULL_ERR_UNREACHABLE: bellpull_status = -12;
/// The connection has failed for good.
pub const BELLPULL_ERR_PEER_FAILED: bellpull_status = -13;
/// The peer closed the connection in good order.
pub const BELLPULL_ERR_PEER_CLOSED: bellpull_status = -14;
/// The deadline passed.
pub const BELLPULL_ERR_TIMED_OUT: bellpull_status = -15;
/// The device was removed, or broke its protocol.
pub const BELLPULL_ERR_DEVICE_FAILED: bellpull_status = -16;
/// Another failure of the operating system.
pub const BELLPULL_ERR_IO: bellpull_status = -17;
/// A handle is zeroed or closed, or belongs to a worker that is.
pub const BELLPULL_ERR_BAD_HANDLE: bellpull_status = -18;
/// A bug in Bellpull. Close the worker that was in use, and please report the message.
pub const BELLPULL_ERR_INTERNAL: bellpull_status = -19;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug, Default)]
pub(crate) struct Failure {
    status: bellpull_status,
    message: CString,
    may_have_applied: bool,
}

impl Failure {
    pub(crate) fn new(status: bellpull_status, message: impl AsRef<str>) -> Self {
        let message = CString::new(message.as_ref().replace('\0', "\\0")).unwrap_or_default();
        Self { status, message, may_have_applied: false }
    }

    pub(crate) fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(BELLPULL_ERR_INVALID_INPUT, message)
    }
}

impl From<bellpull::Error> for Failure {
    fn from(error: bellpull::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => BELLPULL_ERR_INVALID_INPUT,
            ErrorKind::OutOfBounds => BELLPULL_ERR_OUT_OF_BOUNDS,
            ErrorKind::Misaligned => BELLPULL_ERR_MISALIGNED,
            ErrorKind::PermissionDenied => BELLPULL_ERR_PERMISSION_DENIED,
            ErrorKind::NotFound => BELLPULL_ERR_NOT_FOUND,
            ErrorKind::Unsupported => BELLPULL_ERR_UNSUPPORTED,
            ErrorKind::Exhausted => BELLPULL_ERR_EXHAUSTED,
            ErrorKind::QueueFull => BELLPULL_ERR_QUEUE_FULL,
            ErrorKind::Malformed => BELLPULL_ERR_MALFORMED,
            ErrorKind::ForeignKey => BELLPULL_ERR_FOREIGN_KEY,
            ErrorKind::Revoked => BELLPULL_ERR_REVOKED,
            ErrorKind::Unreachable => BELLPULL_ERR_UNREACHABLE,
            ErrorKind::PeerFailed => BELLPULL_ERR_PEER_FAILED,
            ErrorKind::Closed => BELLPULL_ERR_PEER_CLOSED,
            ErrorKind::TimedOut => BELLPULL_ERR_TIMED_OUT,
            ErrorKind::DeviceFailed => BELLPULL_ERR_DEVICE_FAILED,
            _ => BELLPULL_ERR_IO,
        };
        Self { may_have_applied: error.may_have_applied(), ..Self::new(status, error.to_string()) }
    }
}

thread_local! {
    static LAST: RefCell<Failure> = RefCell::default();
}

/// Runs the body of a C function.
pub(crate) fn boundary(body: impl FnOnce() -> Result) -> bellpull_status {
    // A worker that a panic has interrupted is behind a poisoned lock, and refuses further calls.
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return BELLPULL_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            let failure = Failure::new(BELLPULL_ERR_INTERNAL, format!("Bellpull panicked: {text}"));
            Failure { may_have_applied: true, ..failure }
        }
    };
    let status = failure.status;
    // It is gone only in a handler that runs as the thread exits.
    LAST.try_with(|last| last.replace(failure)).ok();
    status
}

/// Why this thread's last failed call failed. The text is never NULL, and lasts until the thread's
/// next failure.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_error_message() -> *const c_char {
    static EMPTY: c_char = 0;
    LAST.try_with(|last| last.borrow().message.as_ptr()).unwrap_or(&EMPTY)
}

/// Whether this thread's last failed call may have changed the target all the same, or may yet. If
/// not, it is safe to repeat.
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_error_may_have_applied() -> bool {
    LAST.try_with(|last| last.borrow().may_have_applied).unwrap_or(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(boundary(|| panic!("odd\0byte")), BELLPULL_ERR_INTERNAL);
        let message = LAST.with_borrow(|last| last.message.clone());
        assert_eq!(message.to_str(), Ok("Bellpull panicked: odd\\0byte"));
        assert!(bellpull_error_may_have_applied());
    }
}
