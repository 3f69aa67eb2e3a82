//! Device memory, for a host that has no GPU.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bellpull::verbs::{DeviceKind, DmaBuf};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::{Outcome, Stop};

/// A dma-buf of `len` bytes for this kind of device, and a file that has the same bytes.
pub fn dma_buf(kind: DeviceKind, len: usize) -> Outcome<(DmaBuf, File)> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let memory = File::from(memfd_create(c"dma-buf", flags)?);
    memory.set_len(len as u64)?;
    // Only a NIC's driver can tell that a memfd is no dma-buf.
    let fd = match kind {
        DeviceKind::Hardware => export(&memory, len as u64)?,
        _ => memory.try_clone()?.into(),
    };
    Ok((DmaBuf::new(fd)?, memory))
}

/// A dma-buf over ordinary memory, from the kernel's udmabuf driver.
fn export(memory: &File, size: u64) -> Outcome<OwnedFd> {
    #[repr(C)]
    struct Create {
        memfd: i32,
        flags: u32,
        offset: u64,
        size: u64,
    }
    nix::ioctl_write_ptr!(create, b'u', 0x42, Create);
    const CLOEXEC: u32 = 1;

    let driver = File::options().read(true).write(true).open("/dev/udmabuf");
    let driver = driver.map_err(|error| Stop::HostLacks(format!("/dev/udmabuf: {error}")))?;
    fcntl(memory, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    let request = Create { memfd: memory.as_raw_fd(), flags: CLOEXEC, offset: 0, size };
    // SAFETY: the request is a `struct udmabuf_create`, and the result a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(create(driver.as_raw_fd(), &request)?) })
}
