//! Removes a path when this process is done with it, even if the process is killed.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// A shell that waits for the end of a pipe, which only this process holds open.
pub(crate) struct Sweeper(Child);

impl Sweeper {
    pub fn of_directory(path: &Path) -> Result<Self> {
        Self::start(r#"command -p rm -rf -- "$0""#, path)
    }

    /// Spares whatever else the user has put at that path meanwhile.
    pub fn of_socket(path: &Path) -> Result<Self> {
        Self::start(r#"[ -S "$0" ] && command -p rm -f -- "$0""#, path)
    }

    fn start(removal: &str, path: &Path) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read -r _; {removal}")]).arg(path);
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_socket_is_removed_and_a_file_in_its_place_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("nic");
        UnixListener::bind(&path).unwrap();
        drop(Sweeper::of_socket(&path).unwrap());
        assert!(!path.exists());

        fs::write(&path, "the user's").unwrap();
        drop(Sweeper::of_socket(&path).unwrap());
        assert!(path.exists());
    }
}
