//! Unix sockets that carry descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bellpull_base::{ErrorExt, error};
use nix::libc::{SCM_RIGHTS, SOL_SOCKET, c_int};
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, getsockopt, recvmsg,
    sendmsg, socket, sockopt,
};
use nix::unistd::geteuid;
use zerocopy::FromBytes;

use crate::{Error, Result};

/// The most descriptors that Linux passes at once. With room for them all, none is lost.
const SCM_MAX_FD: usize = 253;

/// What one read gave.
pub(crate) struct Packet {
    /// Empty at the end of the connection.
    pub bytes: Vec<u8>,
    /// EMFILE if this process had no room for all the descriptors. Any that it did get are closed.
    pub fds: nix::Result<Vec<OwnedFd>>,
}

/// The address of an engine's socket. An abstract address is seen only in its own network
/// namespace.
pub(super) fn address(incarnation: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("bellpull-{incarnation:016x}").as_bytes())
}

pub(super) fn create(flags: SockFlag) -> nix::Result<OwnedFd> {
    socket(AddressFamily::Unix, SockType::SeqPacket, flags | SockFlag::SOCK_CLOEXEC, None)
}

/// Checks that the other end of `socket` is this user's, or that of one of `other_users`, and gives
/// its process id. That is 0 for another PID namespace. The error points to the struct `options`.
pub(crate) fn check_user(
    socket: BorrowedFd<'_>,
    other_users: &[u32],
    options: &str,
) -> Result<i32> {
    let other = getsockopt(&socket, sockopt::PeerCredentials)
        .map_err(|cause| Error::os("identify the other process", cause))?;
    let (ours, theirs) = (geteuid().as_raw(), other.uid());
    if theirs != ours && !other_users.contains(&theirs) {
        return Err(error!(
            PermissionDenied,
            "user {ours} does not share memory with user {theirs}"
        )
        .remedy(format_args!("see {options}::share_with_users")));
    }
    Ok(other.pid())
}

/// Sends one of this protocol's messages, without blocking. A message that short goes whole or not
/// at all, on a stream too.
pub(crate) fn send(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
) -> nix::Result<()> {
    let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], control, flags, None).map(drop)
}

/// Reads up to `most` bytes, and the descriptors that came with them. It never blocks.
pub(crate) fn receive(socket: BorrowedFd<'_>, most: usize) -> nix::Result<Packet> {
    let (mut bytes, mut control) = (vec![0; most], nix::cmsg_space!([RawFd; SCM_MAX_FD]));
    let mut parts = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let (len, is_cut_short) = (message.bytes, message.flags.contains(MsgFlags::MSG_CTRUNC));
    // SAFETY: the kernel has just made these descriptors, and nothing else knows them.
    let fds = Vec::from_iter(rights(&control).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
    bytes.truncate(len);
    Ok(Packet { bytes, fds: if is_cut_short { Err(nix::Error::EMFILE) } else { Ok(fds) } })
}

/// The descriptors in control data that has zeroes after it. `nix` refuses to read data that was
/// cut short, which would leak them.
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
