//! The kernel's device node, behind the seam that a model has too.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellpull_hw_specs::uverbs::RDMA_VERBS_IOCTL;
use bellpull_providers::seam::{Kernel, Observer, Protection};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;

#[derive(Debug)]
struct Node {
    file: File,
    sysfs: PathBuf,
}

pub fn open(device: &str) -> io::Result<Arc<dyn Kernel>> {
    let sysfs = Path::new("/sys/class/infiniband").join(device);
    let node = fs::read_dir(sysfs.join("device/infiniband_verbs"))?.next();
    let path = Path::new("/dev/infiniband").join(node.ok_or(Errno::ENODEV)??.file_name());
    Ok(Arc::new(Node { file: File::options().read(true).write(true).open(path)?, sysfs }))
}

// SAFETY: this is the behaviour that the trait describes.
unsafe impl Kernel for Node {
    fn attribute(&self, path: &str) -> io::Result<String> {
        fs::read_to_string(self.sysfs.join(path))
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (fd, request) = (self.file.as_raw_fd(), RDMA_VERBS_IOCTL as _);
        // SAFETY: the caller vouches for the message and for all that it points to.
        Errno::result(unsafe { nix::libc::ioctl(fd, request, message.as_mut_ptr()) })?;
        Ok(())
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
}
