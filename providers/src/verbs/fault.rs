//! Faults that a model can be made to have.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use bellpull_base::{ErrorExt, error, text};

use crate::{Error, Result};

/// Something that goes wrong with NICs, for [`Device::inject`](super::Device::inject). Each is
/// written and parsed as the word that its description starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// `port-down`: no packet comes or goes. Connections last until they run out of retries.
    PortDown,
    /// `port-up`: the port works again.
    PortUp,
    /// `cq-overrun`: every completion queue that there is now loses all later completions.
    CompletionQueueOverrun,
    /// `bad-cqe`: every completion queue gets one entry of a type that does not exist.
    MalformedCompletion,
    /// `qp-fatal`: every queue pair that there is now fails.
    QueuePairFatal,
    /// `remove`: the device is gone for good, with all of its objects.
    Removal,
    /// `fail-command=N`: the Nth command from now fails with `ENOMEM`, and does nothing.
    FailCommand(NonZeroU32),
}

const FAIL_COMMAND: &str = "fail-command=";
const WORDS: [(Fault, &str); 6] = [
    (Fault::PortDown, "port-down"),
    (Fault::PortUp, "port-up"),
    (Fault::CompletionQueueOverrun, "cq-overrun"),
    (Fault::MalformedCompletion, "bad-cqe"),
    (Fault::QueuePairFatal, "qp-fatal"),
    (Fault::Removal, "remove"),
];

impl FromStr for Fault {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let word = word.trim();
        if let Some(number) = word.strip_prefix(FAIL_COMMAND) {
            let number = NonZeroU32::new(text::integer(number).map_err(|error| error.about(word))?);
            let number = number.ok_or_else(|| error!(InvalidInput, "{word}: the first is 1"))?;
            return Ok(Self::FailCommand(number));
        }
        WORDS.iter().find(|(_, name)| *name == word).map(|&(fault, _)| fault).ok_or_else(|| {
            let known = WORDS.map(|(_, name)| name).join(", ");
            error!(InvalidInput, "{word:?} is not a fault; use {known} or {FAIL_COMMAND}N")
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::FailCommand(number) = self {
            return write!(f, "{FAIL_COMMAND}{number}");
        }
        WORDS.iter().filter(|(fault, _)| fault == self).try_for_each(|(_, name)| f.pad(name))
    }
}
