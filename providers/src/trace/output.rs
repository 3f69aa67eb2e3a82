//! Where the trace goes.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use bellpull_base::{ErrorExt, log, os, text};

use crate::{Error, Result};

/// It is written directly, since the program may have no logger, or not be Rust at all.
#[derive(Debug)]
pub(crate) struct Output {
    file: File,
    broken: AtomicBool,
}

impl Output {
    /// What `BELLPULL_TRACE` said when it was first read: 1 for standard error, or a file to add to.
    pub fn get() -> Result<Option<&'static Self>> {
        static OUTPUT: OnceLock<Result<Option<Output>>> = OnceLock::new();
        let output = OUTPUT.get_or_init(|| {
            os::sensitive_variable("BELLPULL_TRACE", Self::open).map(Option::flatten)
        });
        output.as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    fn open(setting: &str) -> Result<Option<Self>> {
        let file = match text::switch(setting) {
            Ok(false) => return Ok(None),
            Ok(true) => io::stderr().as_fd().try_clone_to_owned().map(File::from),
            Err(_) => File::options().append(true).create(true).open(setting),
        };
        let file = file.map_err(|cause| Error::os(format_args!("open {setting}"), cause))?;
        Ok(Some(Self { file, broken: false.into() }))
    }

    /// Each line is one write, so that those of several threads and processes stay whole.
    pub(super) fn log(&self, subject: &str, events: impl IntoIterator<Item = String>) {
        for event in events.into_iter().filter(|_| !self.broken.load(Ordering::Relaxed)) {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let (seconds, micros, pid) = (now.as_secs(), now.subsec_micros(), std::process::id());
            let line = format!("{seconds}.{micros:06} bellpull[{pid}] {subject} {event}\n");
            if let Err(error) = (&self.file).write_all(line.as_bytes()) {
                log!(ERROR, %error, "the trace ends here, as it cannot be written");
                self.broken.store(true, Ordering::Relaxed);
            }
        }
    }
}
