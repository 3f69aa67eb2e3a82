//! Internal: the one place where a model can stand in for a kernel driver and its NIC.
//!
//! Everything that a provider says to its device passes through here, except what the device
//! reads from memory by itself.

use std::fmt::Debug;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::verbs::Fault;

/// An open uverbs device node, and the sysfs directory that describes it.
///
/// Dropping it is the last `close`: every object that is left is destroyed, and the device
/// touches none of the process's memory afterwards.
///
/// # Safety
///
/// An implementation must touch the process's memory only as the Linux driver and its NIC would
/// for the same commands, and must stop when the command that destroys an object succeeds. File
/// descriptors that it writes to a response must be open and become the caller's to close.
pub unsafe trait Kernel: Debug + Send + Sync {
    /// Reads a file under `/sys/class/infiniband/<device>/`, such as `ports/1/pkeys/0`.
    fn attribute(&self, path: &str) -> io::Result<String>;

    /// Performs `RDMA_VERBS_IOCTL`. `message` is the header followed by its attributes, and the
    /// error carries the errno that Linux would give.
    ///
    /// # Safety
    ///
    /// Each pointer in the message must be valid for its length. Memory that the command gives to
    /// the device must stay mapped, and be accessed only through [`bellpull_base::racy`] while the device
    /// may write it, until the object that the command creates is destroyed.
    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()>;

    /// Gives a command and its header to `write`. The ioctl can do the same, at more cost.
    ///
    /// # Safety
    ///
    /// As for [`ioctl`](Self::ioctl).
    unsafe fn write(&self, _message: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Maps `len` bytes of the node at `offset`, shared.
    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw>;

    /// Who must be told of stores to mapped registers. Silicon sees them by itself.
    fn observer(&self) -> Option<Arc<dyn Observer>>;

    /// Opens `/dev/infiniband/rdma_cm`, non-blocking. Each call makes a new channel.
    fn open_ucma(&self) -> io::Result<Box<dyn Ucma>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes a model misbehave.
    fn inject(&self, _fault: Fault) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A channel to the kernel's connection manager, which serves all of that kernel's devices.
///
/// Its descriptor is readable while an event waits, and its number names the channel in
/// `MIGRATE_ID`. Dropping it is the last `close`, which destroys its ids.
pub trait Ucma: AsFd + Debug + Send + Sync {
    /// Gives a command of [`bellpull_hw_specs::ucma`] and its header to `write`. The error carries
    /// the errno that Linux would give: with no event, `GET_EVENT` fails with `EAGAIN`.
    ///
    /// # Safety
    ///
    /// Each pointer in the message must be valid for its length.
    unsafe fn write(&self, message: &[u8]) -> io::Result<()>;
}

/// How a mapping may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// Loads only.
    Read,
    /// Loads and stores.
    ReadWrite,
}

/// Sees each store to a doorbell register, on the storing thread, right after it is made.
pub trait Observer: Debug + Send + Sync {
    /// `len` bytes were stored at `offset` in the node: the offset given to [`Kernel::map`] plus
    /// the register's place in that mapping. `first` holds the first eight of them as they lie in
    /// memory. Those of a longer store can be read from the mapping until this call returns.
    fn stored(&self, offset: u64, first: [u8; 8], len: usize);
}
