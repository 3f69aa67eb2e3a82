//! Turns cases into trials with the command line and the output of `cargo test`.

use std::panic::Location;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::{devices, in_guest};

/// How a case, or a step of one, ends. An assertion may also panic.
pub type Outcome<T = ()> = Result<T, Stop>;

/// A name, and a function to run on a `T`. [`cases!`](crate::cases) makes a list of them.
pub type Case<T> = (&'static str, fn(&T) -> Outcome);

/// Why a case ended early.
#[derive(Debug)]
pub enum Stop {
    /// It failed. `?` makes this from any error, and notes the line.
    Failed(String),
    /// The host lacks something. The trial shows as ignored, with this reason; in the guest it fails.
    HostLacks(String),
}

impl<E: std::fmt::Display> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Failed(format!("{}: {error}", Location::caller()))
    }
}

/// A list of [`Case`]s, each named after its function.
#[macro_export]
macro_rules! cases {
    ($($case:path),* $(,)?) => { &[$((stringify!($case), $case)),*] };
}

/// Runs each case on each of [`devices`], as the trial `device::case`.
pub fn run_on_devices(cases: &[Case<str>]) -> ExitCode {
    let mut trials = Vec::new();
    for device in devices() {
        for &(name, case) in cases {
            let device = device.clone();
            trials.push(trial(format!("{device}::{name}"), move || case(&device)));
        }
    }
    run(trials)
}

/// One trial, for a suite that makes its own list.
pub fn trial(name: String, case: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || match case() {
        Ok(()) => Ok(Completion::Completed),
        Err(Stop::HostLacks(what)) if !in_guest() => Ok(Completion::ignored_with(what)),
        Err(Stop::HostLacks(why) | Stop::Failed(why)) => Err(why.into()),
    })
}

/// Runs the trials that the command line selects.
pub fn run(trials: Vec<Trial>) -> ExitCode {
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
