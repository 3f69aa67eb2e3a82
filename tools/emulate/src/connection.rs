//! Serves one open of the device node, from the first message to the last close.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use bellpull_models::{Machine, Process};
use bellpull_providers::seam::Protection;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use crate::wire::{Datagram, Message};

/// Returns when the node has been closed, and every object that was left is destroyed.
pub(crate) fn serve(machine: Arc<dyn Machine>, socket: OwnedFd) -> io::Result<()> {
    let connection = Arc::new(Connection(socket));
    let Some((Message::Open, files)) = connection.receive()? else { return Ok(()) };
    let [directory, memory] = files.try_into().map_err(|_| Errno::EMFILE)?;
    let installer = connection.clone();
    let process = Process::new(directory, memory, move |file| installer.install(file.as_fd()));
    let session = match machine.serve(process) {
        Ok(session) => session,
        Err(error) => return connection.answer(Err(error)),
    };
    connection.answer(Ok(None))?;

    while let Some((question, _)) = connection.receive()? {
        connection.answer(match question {
            Message::Command { address } => session.ioctl(address).map(|()| None),
            Message::Map { offset, len, writable } => {
                let protection = if writable { Protection::ReadWrite } else { Protection::Read };
                session.map(offset, len as usize, protection).map(Some)
            }
            Message::Store { offset, len, bytes } => {
                session.store(offset, &bytes[..len.into()]);
                Ok(None)
            }
            _ => return Err(garbled()),
        })?;
    }
    Ok(())
}

pub(crate) fn garbled() -> io::Error {
    io::Error::other("the program wrote to its node, and only the ioctl interface is modelled")
}

#[derive(Debug)]
pub(crate) struct Connection(pub(crate) OwnedFd);

impl Connection {
    pub(crate) fn answer(&self, result: io::Result<Option<BorrowedFd<'_>>>) -> io::Result<()> {
        let errno = result.as_ref().map_or_else(|it| it.raw_os_error().unwrap_or(libc::EIO), |_| 0);
        self.send(Message::Done { errno }, result.unwrap_or_default())
    }

    /// Gives a file to the program, which is waiting for the end of a command.
    fn install(&self, file: BorrowedFd<'_>) -> io::Result<u32> {
        self.send(Message::Install, Some(file))?;
        match self.receive()? {
            Some((Message::Installed { fd }, _)) => Ok(fd.try_into().map_err(|_| Errno::EMFILE)?),
            _ => Err(Errno::EIO.into()),
        }
    }

    pub(crate) fn send(&self, message: Message, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let (datagram, fds) = (message.encode(), file.map(|file| [file.as_raw_fd()]));
        let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
        let bytes = [IoSlice::new(datagram.as_flattened())];
        let flags = MsgFlags::MSG_NOSIGNAL;
        match sendmsg::<()>(self.0.as_raw_fd(), &bytes, rights.as_slice(), flags, None) {
            // If the program has died meanwhile, the next receive says so.
            Ok(_) | Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// The next message and the files that it carries, until the last close.
    pub(crate) fn receive(&self) -> io::Result<Option<(Message, Vec<OwnedFd>)>> {
        let (mut datagram, mut room) = (Datagram::default(), nix::cmsg_space!([RawFd; 2]));
        let mut bytes = [IoSliceMut::new(datagram.as_flattened_mut())];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let received = match recvmsg::<()>(self.0.as_raw_fd(), &mut bytes, Some(&mut room), flags) {
            Ok(received) if received.bytes > 0 => received,
            Ok(_) | Err(Errno::ECONNRESET) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        let mut files = Vec::new();
        for control in received.cmsgs()? {
            if let ControlMessageOwned::ScmRights(fds) = control {
                // SAFETY: the kernel has just opened these for us.
                files.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        let whole = received.bytes == size_of::<Datagram>();
        let message = Message::decode(&datagram).filter(|_| whole).ok_or_else(garbled)?;
        Ok(Some((message, files)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::WIDEST_STORE;

    proptest::proptest! {
        #[test]
        fn whatever_decodes_is_in_bounds_and_survives_the_wire(
            kind in 0..14_u64,
            second in proptest::prop_oneof![0..80_u64, proptest::num::u64::ANY],
            mut datagram: Datagram,
        ) {
            (datagram[0], datagram[2]) = (kind.to_ne_bytes(), second.to_ne_bytes());
            let message = Message::decode(&datagram);
            let too_wide = kind == 5 && second > WIDEST_STORE as u64;
            assert_eq!(message.is_some(), (1..=12).contains(&kind) && !too_wide);
            assert_eq!(message.and_then(|it| Message::decode(&it.encode())), message);
        }
    }
}
