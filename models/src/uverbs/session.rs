//! The device node as another process uses it, through `bellpull emulate`.

use std::fmt::Debug;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bellpull_hw_specs::uverbs::IoctlHdr;
use bellpull_providers::seam::Protection;

use super::{Driver, Node, Store};
use crate::lock;
use crate::user::{Caller, Process};

/// Internal: one open of a model's node by another process. Dropping it is the last `close`.
pub trait Session: Debug + Send {
    /// Performs `RDMA_VERBS_IOCTL` on the message at this address in the process.
    fn ioctl(&self, address: u64) -> io::Result<()>;

    /// Decides on an `mmap` of the node, and returns the file to map at the same offset.
    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<BorrowedFd<'_>>;

    /// Takes what one instruction stored at this offset in the node, while its thread waits.
    fn store(&self, offset: u64, bytes: &[u8]);
}

#[derive(Debug)]
pub(super) struct Foreign<D: Driver> {
    // Declared before `process`, so that the objects that refer to it are destroyed first.
    pub(super) node: Node<D>,
    pub(super) process: std::sync::Arc<Process>,
}

impl<D: Driver> Session for Foreign<D> {
    fn ioctl(&self, address: u64) -> io::Result<()> {
        self.process.begin_command();
        // SAFETY: what the command makes of it belongs to the node, which the process outlives.
        let caller = unsafe { Caller::is(&self.process) };
        let read = |len| caller.buffer(address, len, Protection::Read);
        let header: IoctlHdr = read(size_of::<IoctlHdr>())?.get(0);
        let mut message = vec![0; usize::from(header.length).max(size_of::<IoctlHdr>())];
        read(message.len())?.read(0, &mut message);

        let before = message.clone();
        self.node.command(caller, &mut message)?;
        if message != before {
            caller.buffer(address, message.len(), Protection::ReadWrite)?.write(0, &message[..]);
        }
        Ok(())
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<BorrowedFd<'_>> {
        self.node.allow_mapping(offset, len, protection)?;
        Ok(self.node.bus.backing.as_fd())
    }

    fn store(&self, offset: u64, bytes: &[u8]) {
        if let Some(context) = &lock(&self.node.file).context {
            D::trapped(context, &self.node.card.nic, Store { offset, bytes });
        }
    }
}
