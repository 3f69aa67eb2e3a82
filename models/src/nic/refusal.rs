//! How the silicon refuses a command. Each front end has its own code for a cause.

use std::fmt::Display;

use bellpull_roce::QpError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    BadParameter,
    NoSuchObject,
    WrongState,
    /// No more objects of the kind can be had.
    Exhausted,
    Unsupported,
    /// No packet could take the path.
    Unreachable,
    /// The object is in use, or its last change is not finished.
    Busy,
    /// A completion queue has no room for the entry that the command writes.
    QueueFull,
}

/// A command that has changed nothing. The front end logs the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refused {
    pub(crate) cause: Cause,
    pub(crate) reason: String,
}

impl Cause {
    pub(crate) fn because(self, reason: impl Display) -> Refused {
        Refused { cause: self, reason: reason.to_string() }
    }

    pub(crate) fn unless(self, condition: bool, reason: impl Display) -> Result<(), Refused> {
        if condition { Ok(()) } else { Err(self.because(reason)) }
    }
}

impl From<QpError> for Refused {
    fn from(error: QpError) -> Self {
        let cause = match error {
            QpError::Unknown(_) => Cause::NoSuchObject,
            QpError::Unavailable(_) => Cause::Busy,
            QpError::WrongState(_) => Cause::WrongState,
        };
        cause.because(error)
    }
}
