//! The messages of vfio-user, as QEMU's `docs/interop/vfio-user.rst` defines them, and their socket.

use std::io::{self, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most bytes in one access to a region.
pub(super) const LONGEST_ACCESS: u32 = 1 << 20;
/// What follows the version in its reply. The client's own limits concern only messages that this
/// server never sends, so they are not read.
pub(super) const CAPABILITIES: &std::ffi::CStr = cr#"{"capabilities":{"max_msg_fds":16,"max_data_xfer_size":1048576,"max_dma_maps":65535,"pgsizes":4096}}"#;

/// How long a client may take over the rest of a message, or over reading a reply.
const PATIENCE: Duration = Duration::from_secs(60);
/// The most descriptors that Linux passes at once. With room for all, none is lost.
const SCM_MAX_FD: usize = 253;

pub(super) mod command {
    pub(in crate::pci) const VERSION: u16 = 1;
    pub(in crate::pci) const DMA_MAP: u16 = 2;
    pub(in crate::pci) const DMA_UNMAP: u16 = 3;
    pub(in crate::pci) const DEVICE_GET_INFO: u16 = 4;
    pub(in crate::pci) const DEVICE_GET_REGION_INFO: u16 = 5;
    pub(in crate::pci) const DEVICE_GET_IRQ_INFO: u16 = 7;
    pub(in crate::pci) const DEVICE_SET_IRQS: u16 = 8;
    pub(in crate::pci) const REGION_READ: u16 = 9;
    pub(in crate::pci) const REGION_WRITE: u16 = 10;
    pub(in crate::pci) const DEVICE_RESET: u16 = 13;
}

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name {
            $(pub(super) $field: $type),*
        }
    )*};
}

messages! {
    Header { id: u16, command: u16, size: u32, flags: u32, errno: u32 }
    Version { major: u16, minor: u16 }
    DmaMap { argsz: u32, flags: u32, offset: u64, address: u64, size: u64 }
    DmaUnmap { argsz: u32, flags: u32, address: u64, size: u64 }
    DeviceInfo { argsz: u32, flags: u32, regions: u32, irqs: u32 }
    RegionInfo { argsz: u32, flags: u32, index: u32, cap_offset: u32, size: u64, offset: u64 }
    IrqInfo { argsz: u32, flags: u32, index: u32, count: u32 }
    SetIrqs { argsz: u32, flags: u32, index: u32, start: u32, count: u32 }
    RegionAccess { offset: u64, region: u32, count: u32 }
}

impl Header {
    const TYPE_MASK: u32 = 0xf;
    pub(super) const REPLY: u32 = 1;
    /// The command is posted.
    pub(super) const NO_REPLY: u32 = 1 << 4;
    pub(super) const ERROR: u32 = 1 << 5;
}

impl DmaMap {
    pub(super) const READ: u32 = 1;
    pub(super) const WRITE: u32 = 2;
}

impl DmaUnmap {
    pub(super) const ALL: u32 = 2;
}

impl DeviceInfo {
    /// A PCI device that can be reset, with the regions and kinds of interrupt that all of them list.
    pub(super) const PCI: Self =
        Self { argsz: size_of::<Self>() as u32, flags: 3, regions: 9, irqs: 5 };
}

impl RegionInfo {
    /// The index of configuration space. A BAR's is its own.
    pub(super) const CONFIG: u32 = 7;
    /// With no flag for mapping, every access comes as a message.
    pub(super) const READ_WRITE: u32 = 3;
}

impl IrqInfo {
    pub(super) const MSIX: u32 = 2;
    pub(super) const EVENTFD: u32 = 1;
}

impl SetIrqs {
    pub(super) const TRIGGER_NONE: u32 = 1 << 5 | 1;
    pub(super) const TRIGGER_EVENTFD: u32 = 1 << 5 | 1 << 2;
}

#[derive(Debug)]
pub(super) struct Command {
    pub(super) header: Header,
    pub(super) body: Vec<u8>,
    pub(super) fds: Vec<OwnedFd>,
}

/// The connection to QEMU.
#[derive(Debug)]
pub(super) struct Client(UnixStream);

impl Client {
    pub(super) fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(stream))
    }

    /// Reads the command that has begun to arrive. After an error, the next cannot be found.
    pub(super) fn receive(&mut self) -> io::Result<Command> {
        let mut header = Header::new_zeroed();
        let (len, fds) = self.receive_start(header.as_mut_bytes())?;
        self.0.read_exact(&mut header.as_mut_bytes()[len..])?;
        let longest = size_of::<RegionAccess>() + LONGEST_ACCESS as usize;
        let len = (header.size as usize).checked_sub(size_of::<Header>());
        let Some(len) = len.filter(|&len| len <= longest && header.flags & Header::TYPE_MASK == 0)
        else {
            let problem = format!("the client has sent no vfio-user command, but {header:?}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        };
        let mut body = vec![0; len];
        self.0.read_exact(&mut body)?;
        Ok(Command { header, body, fds })
    }

    /// Descriptors come with the first byte of their message.
    fn receive_start(&self, to: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let (mut control, to) = (nix::cmsg_space!([RawFd; SCM_MAX_FD]), &mut [IoSliceMut::new(to)]);
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(self.0.as_raw_fd(), to, Some(&mut control), flags)?;
        let mut fds = Vec::new();
        for control in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(passed) = control {
                // SAFETY: the kernel has just opened these for us, and nothing else knows of them.
                fds.extend(passed.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        Ok((message.bytes, fds))
    }

    /// Answers a command, unless it was posted.
    pub(super) fn reply(&mut self, to: Header, outcome: Result<Vec<u8>, Errno>) -> io::Result<()> {
        if to.flags & Header::NO_REPLY != 0 {
            return Ok(());
        }
        let (flags, errno, body) = match outcome {
            Ok(body) => (Header::REPLY, 0, body),
            Err(errno) => (Header::REPLY | Header::ERROR, errno as u32, Vec::new()),
        };
        let header = Header { size: (size_of::<Header>() + body.len()) as u32, flags, errno, ..to };
        io::Write::write_all(&mut self.0, &[header.as_bytes(), &body].concat())
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
