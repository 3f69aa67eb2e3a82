//! The socket on which QEMU finds a card, and the arguments that plug the card in.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::{self, Path};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use serde_json::json;

use crate::nic::{Card, Port, Station};
use crate::sweeper::Sweeper;

/// Internal: serves a card at `path` to a QEMU of the user's, whose arguments it prints first.
pub fn serve(card: Card, path: &Path) -> Result<()> {
    let full_path = path::absolute(path)?;
    let arguments = qemu_arguments(full_path.to_str().context("the socket's path is not UTF-8")?);
    let listener = listen(path)?;
    let _sweeper = Sweeper::of_socket(path)?;
    let line = shlex::try_join(arguments.iter().map(String::as_str))?;
    writeln!(io::stdout(), "{line}").context("cannot write to standard output")?;
    (card.serve)(Port { mac: Station::ALONE.mac(), wire: None }, listener).context("the NIC failed")
}

/// A listener that has no name, and the file through which `/proc/self/fd` still reaches it.
pub(crate) fn unnamed() -> Result<(UnixListener, File)> {
    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    let path = directory.path().join("nic");
    let listener = listen(&path)?;
    Ok((listener, File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(path)?))
}

fn listen(path: &Path) -> Result<UnixListener> {
    UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

/// A machine with 2 GiB that the card can map, and the card in a PCIe slot.
pub(crate) fn qemu_arguments(socket: &str) -> Vec<String> {
    let card = json!({
        "driver": "vfio-user-pci",
        "bus": "bellpull-slot",
        "rombar": 0,
        // In milliseconds. After its usual five seconds, QEMU would give up a card on a busy host.
        "x-msg-timeout": 60_000,
        "socket": { "type": "unix", "path": socket },
    });
    [
        ["-machine", "q35,memory-backend=bellpull-ram"],
        ["-object", "memory-backend-memfd,id=bellpull-ram,size=2G,share=on"],
        ["-device", "pcie-root-port,id=bellpull-slot,chassis=1"],
        ["-device", &card.to_string()],
    ]
    .as_flattened()
    .iter()
    .map(|&word| word.into())
    .collect()
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn an_unnamed_socket_leaves_no_file_and_can_be_reached() {
        let (listener, file) = unnamed().unwrap();
        assert_eq!(file.metadata().unwrap().nlink(), 0);
        let _client = UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
        listener.accept().unwrap();
    }
}
