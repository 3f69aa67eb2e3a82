//! What the command shows when its standard error is a terminal.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::thread;

use bellpull_tests::{Outcome, assert_same, pattern};
use nix::errno::Errno;
use nix::libc;

use crate::rig::{Server, run};

/// A screen, and the terminal that writes to it. Unlike `openpty`'s, no other child inherits them.
fn open() -> io::Result<(File, OwnedFd)> {
    let screen =
        File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    let (fd, flags) = (screen.as_raw_fd(), libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
    // SAFETY: each request has the argument that it takes, and the last gives a new descriptor.
    unsafe {
        Errno::result(libc::unlockpt(fd))?;
        Errno::result(libc::ioctl(fd, libc::TIOCSWINSZ, &size))?;
        let terminal = Errno::result(libc::ioctl(fd, libc::TIOCGPTPEER, flags))?;
        Ok((screen, OwnedFd::from_raw_fd(terminal)))
    }
}

/// The output of a command that succeeds, and what it drew meanwhile.
fn watch(mut command: Command) -> Outcome<(Vec<u8>, String)> {
    let (mut screen, terminal) = open()?;
    let reader = thread::spawn(move || {
        let mut drawn = Vec::new();
        // A terminal's end is an error.
        screen.read_to_end(&mut drawn).ok();
        drawn
    });
    let output = run(command.stderr(terminal).env("TERM", "xterm"))?.bytes();
    drop(command);
    Ok((output, String::from_utf8(reader.join().unwrap())?))
}

pub fn long_jobs_show_progress(_: &()) -> Outcome {
    const ERASE_LINE: &str = "\r\x1b[2K";
    let (data, file) = (pattern(8, 5 << 20), tempfile::NamedTempFile::new()?);
    std::fs::write(&file, &data)?;
    let server = Server::start(data.len(), "--device soft --timeout 30")?;

    let mut put = server.client("put ADDR");
    put.arg(file.path());
    let (_, putting) = watch(put)?;
    let (copy, getting) = watch(server.client("get ADDR --len 5M"))?;
    assert_same(&copy, &data, "the file");
    let (csv, measuring) = watch(server.client("bench get -s 8 -s 4k -n 5 --csv --peer ADDR"))?;
    assert_eq!(String::from_utf8(csv)?.lines().count(), 3);
    for (drawn, progress) in [
        (putting, "1.00 MiB/5.00 MiB"),
        (getting, "2.00 MiB/5.00 MiB"),
        (measuring, "get of 4 KiB"),
    ] {
        assert!(drawn.contains(progress) && drawn.ends_with(ERASE_LINE), "{drawn:?}");
    }
    for short in ["get ADDR --len 8", "put ADDR /proc/version"] {
        assert_eq!(watch(server.client(short))?.1, "", "{short}");
    }
    Ok(())
}
