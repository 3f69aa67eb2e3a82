//! Removes a path when this process is done with it, even if the process is killed.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// A shell that waits for the end of a pipe, which only this process holds open.
pub(crate) struct Sweeper(Child);

impl Sweeper {
    pub fn of(path: &Path) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r _; command -p rm -rf -- "$0""#]).arg(path);
        // In a group of its own, Ctrl-C does not reach it.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(Self).context("cannot start /bin/sh")
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // This closes the pipe first.
        self.0.wait().ok();
    }
}
