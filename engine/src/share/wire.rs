//! What crosses a lease's socket. `docs/formats.md` defines the bytes.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bellpull_providers::record::{Format, Reader, Writer};
use nix::libc::{SCM_RIGHTS, SOL_SOCKET, c_int};
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, recvmsg, sendmsg, socket,
};
use zerocopy::FromBytes;

use crate::{Error, Result};

const REQUEST: Format = Format { kind: 5, version: 1, name: "request to map memory" };
const REPLY: Format = Format { kind: 6, version: 1, name: "reply to a request to map memory" };
/// Whatever a packet has beyond this is discarded.
pub(super) const MAX_PACKET: usize = 1024;
/// The most descriptors that Linux passes at once. With room for them all, none is lost.
const SCM_MAX_FD: usize = 253;

/// An engine's socket. Such a name is seen only in its own network namespace.
pub(super) fn address(incarnation: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("bellpull-{incarnation:016x}").as_bytes())
}

pub(super) fn new_socket(flags: SockFlag) -> nix::Result<OwnedFd> {
    socket(AddressFamily::Unix, SockType::SeqPacket, flags | SockFlag::SOCK_CLOEXEC, None)
}

pub(crate) fn pack_request(owner: u64, grant: u64) -> Vec<u8> {
    let mut out = Writer::new(REQUEST, owner);
    out.put(grant.to_le_bytes());
    out.finish()
}

pub(crate) fn unpack_request(bytes: &[u8]) -> Result<u64> {
    Reader::new(REQUEST, bytes)?.take().map(u64::from_le_bytes)
}

/// A reply's descriptors are the memory's and then, if the key has one, its lock's.
pub(crate) struct Reply {
    /// Why the memory may not be mapped, or empty.
    pub refusal: String,
    /// Where the key's range starts in the memory's file.
    pub offset: usize,
    /// What to put in the lock in order to hold it.
    pub token: u32,
}

impl Reply {
    pub fn pack(&self, owner: u64) -> Vec<u8> {
        let mut out = Writer::new(REPLY, owner);
        out.put(self.offset.to_le_bytes()).put(self.token.to_le_bytes());
        out.put_bytes(self.refusal.as_bytes());
        out.finish()
    }

    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(REPLY, bytes)?;
        Ok(Self {
            offset: usize::from_le_bytes(from.take()?),
            token: u32::from_le_bytes(from.take()?),
            refusal: crate::escaped(&String::from_utf8_lossy(from.take_bytes()?)),
        })
    }
}

/// Never blocks. A message this short goes whole or not at all, on a stream too.
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
    let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], control, flags, None)
        .map(drop)
        .map_err(|cause| Error::os("write to a Unix socket", cause))
}

/// Up to `most` bytes, and their descriptors. At the end of the connection there are no bytes.
pub(crate) fn receive(socket: BorrowedFd<'_>, most: usize) -> nix::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (mut bytes, mut control) = (vec![0; most], nix::cmsg_space!([RawFd; SCM_MAX_FD]));
    let mut parts = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let (len, is_cut_short) = (message.bytes, message.flags.contains(MsgFlags::MSG_CTRUNC));
    // SAFETY: the kernel has just made these descriptors, and nothing else knows them.
    let fds = Vec::from_iter(rights(&control).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
    // That happens when the process runs out of descriptors. Those that it did get are closed.
    if is_cut_short {
        return Err(nix::Error::EMFILE);
    }
    bytes.truncate(len);
    Ok((bytes, fds))
}

/// The descriptors in control data that has zeroes after it. `nix` refuses to read data that was cut
/// short, which would leak them.
fn rights(mut control: &[u8]) -> impl Iterator<Item = RawFd> {
    /// `struct cmsghdr`, whose length counts itself.
    #[derive(FromBytes)]
    #[repr(C)]
    struct Header {
        len: usize,
        kind: [c_int; 2],
    }
    let messages = std::iter::from_fn(move || {
        let (Header { len, kind }, _) = Header::read_from_prefix(control).ok()?;
        let data = control.get(size_of::<Header>()..len)?;
        control = control.get(len.next_multiple_of(align_of::<Header>())..).unwrap_or_default();
        Some(if kind == [SOL_SOCKET, SCM_RIGHTS] { data } else { &[] })
    });
    messages.flat_map(|data| data.as_chunks().0).map(|&fd| RawFd::from_ne_bytes(fd))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Releases must go on understanding each other.
    #[test]
    fn version_1_is_frozen() {
        assert_eq!(address(0xAB).unwrap().as_abstract().unwrap(), b"bellpull-00000000000000ab");

        let request = b"BP\x05\x01\x1c\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\
            \xb1\x86\x83h";
        assert_eq!(pack_request(9, 7), request);
        assert_eq!(unpack_request(request).unwrap(), 7);

        let reply = b"BP\x06\x01\x26\0\0\0\x09\0\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\
            \x03\0\0\0\x02\0\0\0no\x56\x56s\x9c";
        let Reply { refusal, offset, token } = Reply::unpack(reply).unwrap();
        assert_eq!((refusal.as_str(), offset, token), ("no", 4096, 3));
        assert_eq!(Reply { refusal, offset, token }.pack(9), reply);
    }
}
