//! Messages and files over the connection to the supervisor.

use core::ffi::c_int;

use crate::files::Path;
use crate::sys::{Call, EINTR, EIO, Fd, O_CLOEXEC, Result, address, call};
use crate::wire::{CM_NODE, Datagram, Message, NODE};

const AF_UNIX: u16 = 1;
/// `SOCK_SEQPACKET`, closed on `exec`.
const KIND: usize = 5 | O_CLOEXEC as usize;

/// `struct sockaddr_un`.
#[derive(PartialEq, Eq)]
#[repr(C)]
struct Name {
    family: u16,
    path: [u8; 108],
}

impl Name {
    const EMPTY: Self = Self { family: AF_UNIX, path: [0; 108] };

    fn of(node: &str) -> Option<Self> {
        let (mut name, path) = (Self::EMPTY, Path::emulated(node.as_bytes())?);
        name.path.get_mut(..path.bytes().len())?.copy_from_slice(path.bytes());
        Some(name)
    }
}

pub fn connect(node: &str) -> Result<Fd> {
    let name = Name::of(node).ok_or(EIO)?;
    // SAFETY: the only memory involved is the name, with its size.
    unsafe {
        let socket = call(Call::Socket, [AF_UNIX.into(), KIND])?;
        let owned = Fd(socket as c_int);
        call(Call::Connect, [socket, address(&name), size_of::<Name>()]).map(|_| owned)
    }
}

pub fn pair() -> Result<[Fd; 2]> {
    let mut fds = [-1; 2];
    // SAFETY: the kernel writes two descriptors.
    unsafe { call(Call::SocketPair, [AF_UNIX.into(), KIND, 0, address(&raw mut fds)]) }?;
    Ok(fds.map(Fd))
}

/// Drops the next datagram, if one waits.
pub fn discard_one(fd: c_int) {
    const MSG_DONTWAIT: usize = 0x40;
    // SAFETY: the kernel is given no room to write to.
    let _ = unsafe { call(Call::RecvFrom, [fd as usize, 0, 0, MSG_DONTWAIT]) };
}

/// Whether a descriptor is the device's node, however it was duplicated.
pub fn is_connection(fd: c_int) -> bool {
    node_of(fd) == Some(NODE)
}

/// The node that a descriptor is connected to, if any.
pub fn node_of(fd: c_int) -> Option<&'static str> {
    let (mut name, mut len) = (Name::EMPTY, size_of::<Name>() as u32);
    // SAFETY: the kernel writes the length, and at most that much of the name.
    unsafe {
        call(Call::GetPeerName, [fd as usize, address(&raw mut name), address(&raw mut len)])
    }
    .ok()
    .filter(|_| name.family == AF_UNIX)?;
    [NODE, CM_NODE].into_iter().find(|node| Name::of(node).as_ref() == Some(&name))
}

/// A control message with room for two descriptors.
#[repr(C)]
struct Rights {
    len: usize,
    level_and_type: [c_int; 2],
    fds: [c_int; 2],
}

/// `SOL_SOCKET` and `SCM_RIGHTS`.
const RIGHTS: [c_int; 2] = [1, 1];
const RIGHTS_HEADER: usize = core::mem::offset_of!(Rights, fds);

/// Sends or receives one whole datagram.
fn transfer(fd: c_int, way: Call, datagram: &mut Datagram, rights: &mut Rights) -> Result<()> {
    const MSG_NOSIGNAL: usize = 0x4000;
    const MSG_CMSG_CLOEXEC: usize = 0x4000_0000;
    let flags = if let Call::SendMsg = way { MSG_NOSIGNAL } else { MSG_CMSG_CLOEXEC };
    let vector = [address(&raw mut *datagram), size_of::<Datagram>()];
    let room = if rights.len > RIGHTS_HEADER { size_of::<Rights>() } else { 0 };
    // A `struct msghdr`: no name, one vector, the control message, no flags.
    let mut header = [0, 0, address(&vector), 1, address(&raw mut *rights), room, 0];
    loop {
        // SAFETY: the header points to `datagram` and `rights`, with their sizes.
        match unsafe { call(way, [fd as usize, address(&raw mut header), flags]) } {
            Ok(len) if len == size_of::<Datagram>() => return Ok(()),
            Err(EINTR) => {}
            // As when a device is removed.
            _ => return Err(EIO),
        }
    }
}

/// Sends a message, with at most two files.
pub fn send(fd: c_int, message: Message, files: &[&Fd]) -> Result<()> {
    let len = RIGHTS_HEADER + files.len().min(2) * size_of::<c_int>();
    let fds = [0, 1].map(|index| files.get(index).map_or(-1, |file| file.0));
    let mut rights = Rights { len, level_and_type: RIGHTS, fds };
    transfer(fd, Call::SendMsg, &mut message.encode(), &mut rights)
}

/// The next message, and the file that it carries.
pub fn receive(fd: c_int) -> Result<(Message, Option<Fd>)> {
    let mut rights = Rights { len: size_of::<Rights>(), level_and_type: [0; 2], fds: [-1; 2] };
    let mut datagram = Datagram::default();
    transfer(fd, Call::RecvMsg, &mut datagram, &mut rights)?;
    let file = (rights.level_and_type == RIGHTS && rights.fds[0] >= 0).then(|| Fd(rights.fds[0]));
    Ok((Message::decode(&datagram).ok_or(EIO)?, file))
}
