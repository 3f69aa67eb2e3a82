//! The real kernel, behind the seam.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use bellpull_hw_specs::uverbs::RDMA_VERBS_IOCTL;
use memmap2::{MmapOptions, MmapRaw};

use crate::seam::{Kernel, Observer, Protection, Ucma};

/// An open `/dev/infiniband/uverbsN`.
#[derive(Debug)]
pub(crate) struct Node {
    pub file: File,
    /// The device's directory under `class/infiniband`.
    pub sysfs: PathBuf,
}

// SAFETY: this is the behaviour that the trait describes.
unsafe impl Kernel for Node {
    fn attribute(&self, path: &str) -> io::Result<String> {
        std::fs::read_to_string(self.sysfs.join(path))
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (fd, request) = (self.file.as_raw_fd(), RDMA_VERBS_IOCTL as _);
        // SAFETY: the caller vouches for the message and for all that it points to.
        match unsafe { libc::ioctl(fd, request, message.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    unsafe fn write(&self, message: &[u8]) -> io::Result<()> {
        io::Write::write(&mut &self.file, message).map(drop)
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        match protection {
            Protection::Read => options.map_raw_read_only(&self.file),
            Protection::ReadWrite => options.map_raw(&self.file),
        }
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        None
    }

    fn open_ucma(&self) -> io::Result<Box<dyn Ucma>> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        Ok(Box::new(options.open("/dev/infiniband/rdma_cm")?))
    }
}

impl Ucma for File {
    unsafe fn write(&self, message: &[u8]) -> io::Result<()> {
        io::Write::write(&mut &*self, message).map(drop)
    }
}
