//! Protection domains.

use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bellpull_base::log;
use bellpull_base::range::select;

use super::iova::Iovas;
use super::keepalive::DeferredFree;
use super::registration::Mr;
use super::{Access, BufferPool, Device, DeviceKind, DmaBuf, Region, Registration};
use crate::Result;
use crate::provider::{Handle, Memory, Transport};

/// A protection domain (PD): a set of queue pairs and MRs that may be used together. A peer can use
/// an rkey only through a queue pair of the MR's own domain. Clones are the same domain.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(pub(super) Arc<Domain>);

#[derive(Debug)]
pub(super) struct Domain {
    pub device: Device,
    pub handle: Handle,
    /// Unique in the process.
    pub id: u64,
    pub deferred_free: DeferredFree,
    pub iovas: Iovas,
    /// The device has turned out to register memory only with relaxed ordering.
    pub relaxed_only: AtomicBool,
}

impl ProtectionDomain {
    pub(super) fn new(device: &Device) -> Result<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(1);
        let iovas = Iovas::new(device.kind() == DeviceKind::Embedded)?;
        let handle = device.control().alloc_pd()?;
        let id = CREATED.fetch_add(1, Ordering::Relaxed);
        Ok(Self(Arc::new(Domain {
            device: device.clone(),
            handle,
            id,
            deferred_free: DeferredFree::default(),
            iovas,
            relaxed_only: AtomicBool::new(false),
        })))
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Registers a range of a region as an MR, whose pages a NIC pins. Local requests may then use
    /// the range, and peers may do what `access` allows. With [`Access::ATOMIC`] the range must be
    /// whole aligned words.
    ///
    /// Some NICs register memory only with [`Access::RELAXED_ORDERING`]. On those, the flag is
    /// added to an MR that peers cannot write, where it changes nothing that a program can see.
    /// With [`Access::WRITE`] the caller must pass it.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(
        &self,
        region: &Region,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Registration> {
        let range = select(range, region.len())?;
        let address = region.as_ptr().wrapping_add(range.start);
        let memory = Memory::Host { address, len: range.len() };
        // SAFETY: the range is within the region.
        unsafe { Mr::new(self, memory, Some(region.clone()), access) }.map(Registration::new)
    }

    /// Registers a range of a dma-buf. rxe and `soft` cannot.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dma_buf(
        &self,
        dma_buf: &DmaBuf,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Registration> {
        let range = select(range, dma_buf.len())?;
        let (offset, len) = (range.start as u64, range.len());
        let memory = Memory::DmaBuf { fd: dma_buf.as_fd(), offset, len };
        // SAFETY: this is not host memory, and the kernel keeps its own reference to it.
        unsafe { Mr::new(self, memory, None, access) }.map(Registration::new)
    }

    /// Allocates and registers `count` buffers of `size` bytes each, which no peer can reach.
    pub fn create_buffers(&self, count: usize, size: usize) -> Result<BufferPool> {
        BufferPool::new(self, count, size, Transport::Rc)
    }

    /// As [`create_buffers`](Self::create_buffers), for receiving datagrams of up to `size` bytes.
    /// Ahead of each buffer, and out of sight, lies room for the header that a device puts first.
    pub fn create_datagram_buffers(&self, count: usize, size: usize) -> Result<BufferPool> {
        BufferPool::new(self, count, size, Transport::Ud)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if !self.deferred_free.is_inherited()
            && let Err(error) = self.device.control().dealloc_pd(self.handle)
        {
            log!(WARN, %error, "leaking a protection domain until its device is closed");
        }
    }
}
