//! Another device's memory.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellpull_base::ErrorExt;

use crate::{Error, Result};

/// Memory that the CPU may be unable to reach, such as a GPU's, exported as a dma-buf. It can be
/// registered and nothing else, so no copying path can be taken by mistake.
#[derive(Debug)]
pub struct DmaBuf {
    file: File,
    len: usize,
}

impl DmaBuf {
    /// Takes the descriptor that the memory's driver exported.
    ///
    /// A NIC registers only a true dma-buf. A model also takes a memfd, and no other file.
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let mut file = File::from(fd);
        let len = file.seek(SeekFrom::End(0)).map_err(|e| Error::os("size the dma-buf", e))?;
        Ok(Self { file, len: len as usize })
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl AsFd for DmaBuf {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
