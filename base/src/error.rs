//! The error type of every call but a verbs post, which has a smaller one.

use std::{fmt, io};

/// A result whose error is, unless another is named, an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Match on [`kind`](Self::kind); show the text to a person, as it names the
/// object, the numbers and the remedy.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    errno: Option<i32>,
    uncertain: bool,
}

/// The kinds of [`Error`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is wrong. Nothing was changed.
    InvalidInput,
    /// An offset and length reach outside the memory that they address.
    OutOfBounds,
    /// An atomic word is not aligned to its size.
    Misaligned,
    /// A key lacks the right, or the process lacks the permission.
    PermissionDenied,
    /// No device, port, queue pair or peer has that name.
    NotFound,
    /// The device, the kernel or the peer cannot do this.
    Unsupported,
    /// Memory, locked memory, file descriptors or the device's objects ran out.
    Exhausted,
    /// The queue is full for now. Poll, then try again.
    QueueFull,
    /// A record or key is truncated, altered, or not of the kind expected.
    Malformed,
    /// A key belongs to another peer, or to an earlier run of this one.
    ForeignKey,
    /// A key was revoked, or its owner has gone.
    Revoked,
    /// No path to the peer was found.
    Unreachable,
    /// The connection has failed for good.
    PeerFailed,
    /// The peer closed the connection in good order.
    Closed,
    /// The deadline passed.
    TimedOut,
    /// The device was removed, or broke its protocol.
    DeviceFailed,
    /// Another failure of the operating system.
    Io,
    /// The operation was cancelled before it was complete.
    Cancelled,
}

impl Error {
    /// Whether the operation may have been applied at the target, wholly or in part, or may yet
    /// be. If not, it was refused before anything was posted, and is safe to repeat.
    pub fn may_have_applied(&self) -> bool {
        self.0.uncertain
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The errno of the system call that failed, if one did.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }
}

/// How Bellpull's crates make errors. `bellpull` does not re-export it, so that users only read them.
#[doc(hidden)]
pub trait ErrorExt {
    /// An error of `kind`. [`error!`](crate::error!) is usually shorter.
    fn new(kind: ErrorKind, message: impl Into<String>) -> Self;

    /// A system call failed in the attempt to `action`. The errno gives the kind.
    fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self;

    /// Adds what the reader can do about the error.
    fn remedy(self, remedy: impl fmt::Display) -> Self;

    /// Starts the text with what the error concerns, such as a device's name.
    fn about(self, subject: impl fmt::Display) -> Self;

    /// Replaces the kind that the errno suggested.
    fn with_kind(self, kind: ErrorKind) -> Self;

    /// Marks the failed operation as one that [may have applied](Error::may_have_applied).
    fn uncertain(self) -> Self;
}

impl ErrorExt for Error {
    #[cold]
    fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), errno: None, uncertain: false }))
    }

    #[cold]
    fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let errno = cause.raw_os_error();
        let limit = errno.and_then(crate::limits::name);
        let kind = match errno {
            _ if limit.is_some() => ErrorKind::Exhausted,
            Some(libc::EINVAL | libc::EFAULT) => ErrorKind::InvalidInput,
            Some(libc::EACCES | libc::EPERM) => ErrorKind::PermissionDenied,
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => ErrorKind::NotFound,
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOTTY) => ErrorKind::Unsupported,
            Some(libc::ENOMEM) => ErrorKind::Exhausted,
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ECONNREFUSED) => {
                ErrorKind::Unreachable
            }
            Some(libc::EIO) => ErrorKind::DeviceFailed,
            _ if cause.kind() == io::ErrorKind::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Io,
        };
        let mut error = Self::new(kind, format!("cannot {action}: {cause}"));
        error.0.errno = errno;
        match limit {
            Some(limit) => error.remedy(limit),
            None => error,
        }
    }

    fn remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {remedy}", self.0.message);
        self
    }

    fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    fn uncertain(mut self) -> Self {
        if !std::mem::replace(&mut self.0.uncertain, true) {
            self.0.message.push_str(" (outcome unknown)");
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    /// Wraps it under the nearest kind. [`io::Error::downcast`] gives it back.
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::OutOfBounds | ErrorKind::Misaligned => {
                Io::InvalidInput
            }
            ErrorKind::PermissionDenied | ErrorKind::ForeignKey | ErrorKind::Revoked => {
                Io::PermissionDenied
            }
            ErrorKind::NotFound => Io::NotFound,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::QueueFull => Io::WouldBlock,
            ErrorKind::Malformed => Io::InvalidData,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::PeerFailed => Io::ConnectionReset,
            ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Exhausted
            | ErrorKind::DeviceFailed
            | ErrorKind::Io
            | ErrorKind::Cancelled => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        <$crate::Error as $crate::ErrorExt>::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}
