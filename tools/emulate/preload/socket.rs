//! Messages and files over the connection to the supervisor.

use core::ffi::c_int;

use crate::files::Path;
use crate::sys::{Call, EINTR, EIO, Fd, O_CLOEXEC, Result, address, call};
use crate::wire::{Datagram, Message, NODE};

const AF_UNIX: u16 = 1;

/// `struct sockaddr_un`.
#[derive(PartialEq, Eq)]
#[repr(C)]
struct Name {
    family: u16,
    path: [u8; 108],
}

impl Name {
    const EMPTY: Self = Self { family: AF_UNIX, path: [0; 108] };

    fn of_supervisor() -> Option<Self> {
        let (mut name, path) = (Self::EMPTY, Path::emulated(NODE.as_bytes())?);
        name.path.get_mut(..path.bytes().len())?.copy_from_slice(path.bytes());
        Some(name)
    }
}

pub fn connect() -> Result<Fd> {
    const SOCK_SEQPACKET: c_int = 5;
    let name = Name::of_supervisor().ok_or(EIO)?;
    // SAFETY: the only memory involved is the name, with its size.
    unsafe {
        let socket = call(Call::Socket, [AF_UNIX.into(), (SOCK_SEQPACKET | O_CLOEXEC) as usize])?;
        let owned = Fd(socket as c_int);
        call(Call::Connect, [socket, address(&name), size_of::<Name>()]).map(|_| owned)
    }
}

/// Whether a descriptor is a connection to the supervisor, however it was duplicated.
pub fn is_connection(fd: c_int) -> bool {
    let (mut name, mut len) = (Name::EMPTY, size_of::<Name>() as u32);
    // SAFETY: the kernel writes the length, and at most that much of the name.
    unsafe { call(Call::GetPeerName, [fd as usize, address(&raw mut name), address(&raw mut len)]) }
        .is_ok_and(|_| name.family == AF_UNIX && Some(name) == Name::of_supervisor())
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

pub fn send(fd: c_int, message: Message, files: Option<[&Fd; 2]>) -> Result<()> {
    let len = if files.is_some() { size_of::<Rights>() } else { 0 };
    let fds = files.map_or([-1; 2], |files| files.map(|file| file.0));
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
