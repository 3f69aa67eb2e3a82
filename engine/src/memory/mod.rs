//! Memory that takes part in transfers, and the keys to it.

mod grant;
mod lock;
mod remote;
mod span;
mod view;

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::{Arc, OnceLock, Weak};

use bellpull_base::range::select;
use bellpull_base::{ErrorExt, error};

pub use grant::Grant;
pub use remote::RemoteKey;
pub(crate) use span::OwnedSpan;
pub use span::Span;
pub use view::View;

use self::lock::Lock;
use crate::location::Location;
use crate::share::{Backing, Segment};
use crate::verbs::{Access, DmaBuf, Region, Registration};
use crate::{Engine, Result};

/// How to allocate or register [`Memory`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[doc(alias = "ucp_mem_map_params_t")]
pub struct MemoryOptions {
    /// Lets peers on this host map it, which is far faster than RDMA. Linux cannot narrow or take
    /// back a mapping: such a peer can write all of the memory, and nothing but its own checks
    /// keeps it within its key.
    pub shared: bool,
    /// Allocates it on huge pages. For private memory the system must have reserved them. Shared
    /// memory takes transparent ones, which needs Linux 6.1.
    pub huge_pages: bool,
    /// How peers accumulate into it.
    pub accumulation: Accumulation,
    /// The NICs that its transfers keep to, by their places in [`Engine::devices`]: those nearest to a
    /// GPU, say. By default they take any. Peers learn this from its keys.
    ///
    /// Atomics, signals and gets of up to 8 bytes still take the first NIC. So that work can go on, a
    /// connection that has none of these NICs takes the others.
    pub devices: Vec<usize>,
}

impl MemoryOptions {
    /// A bit for each of the engine's devices that is not among those named.
    fn avoided(&self, engine: &Engine) -> Result<u8> {
        let count = engine.devices().len();
        if let Some(device) = self.devices.iter().find(|&&device| device >= count) {
            return Err(error!(
                InvalidInput,
                "there is no device {device} among the engine's {count}"
            ));
        }
        let is_avoided =
            |device: &usize| !self.devices.is_empty() && !self.devices.contains(device);
        Ok((0..count).filter(is_avoided).map(|device| 1 << device).sum())
    }

    /// Fails if huge pages are asked of memory that is already allocated.
    pub(crate) fn refuse_huge_pages(&self) -> Result<()> {
        if self.huge_pages {
            return Err(error!(InvalidInput, "registering cannot move memory to huge pages")
                .remedy("ask for them where the memory is allocated"));
        }
        Ok(())
    }
}

/// The method of all accumulates into one [`Memory`]. The two methods would not be atomic against
/// each other, so the memory's owner chooses one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulation {
    /// Pipelined atomics on each word. It suits short accumulates, and is atomic against plain
    /// atomics too. Its keys need [`Access::ATOMIC`].
    #[default]
    Atomics,
    /// Lock, get, combine, put and unlock, 64 KiB at a time. It suits long accumulates, and is not
    /// atomic against plain atomics. Its keys need all three rights.
    ///
    /// The owner cuts off a peer that holds the lock for two thirds of the engine's timeout.
    Locked,
}

/// A [`Region`] that an engine can transfer from and to, and grant to peers.
///
/// Clones share it. No peer can reach it until it is [granted](Self::grant).
#[derive(Clone, Debug)]
#[doc(alias("ucp_mem_h", "memh"))]
pub struct Memory {
    pub(crate) store: Arc<Store>,
    region: Region,
}

/// A [`DmaBuf`], such as a GPU's memory, that an engine can transfer from and to, and grant to
/// peers. The CPU never touches it, so it always travels by RDMA.
#[derive(Clone, Debug)]
#[doc(alias("GPUDirect", "dmabuf"))]
pub struct DmaBufMemory(Arc<Store>);

/// What a [`Memory`] or [`DmaBufMemory`] shares with its clones and its grants.
pub(crate) struct Store {
    bytes: Bytes,
    len: usize,
    location: Location,
    /// Where the memory lies in a memfd, if peers may map it.
    pub backing: Option<Backing>,
    lock: Option<Arc<Lock>>,
    /// The MRs for local use, one for each device. They are made when first needed, since each MR
    /// counts against the locked-memory limit.
    ///
    /// The second list starts at the first device that is `avoided`. A routine WR looks only in the
    /// first list, and so needs no other check.
    local: [OnceLock<Vec<Registration>>; 2],
    avoided: u8,
    pub engine: Engine,
    this: Weak<Self>,
}

enum Bytes {
    Host(Region),
    Device(DmaBuf),
}

impl Engine {
    /// Allocates `len` zeroed bytes.
    #[doc(alias("ucp_mem_map", "UCP_MEM_MAP_ALLOCATE"))]
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        self.allocate_with(len, &MemoryOptions::default())
    }

    /// As [`allocate`](Self::allocate), with options.
    pub fn allocate_with(&self, len: usize, options: &MemoryOptions) -> Result<Memory> {
        if len == 0 {
            return Err(error!(InvalidInput, "cannot allocate 0 bytes"));
        }
        if options.shared {
            let (region, backing) = Segment::allocate(len, options.huge_pages)?;
            return Memory::new(self, region, Some(backing), options);
        }
        let region =
            if options.huge_pages { Region::with_huge_pages(len) } else { Region::new(len) };
        Memory::new(self, region?, None, options)
    }

    /// Takes memory that the application has: a `Vec<u8>`, a `Box<[u8]>` or a [`Region`].
    #[doc(alias("ucp_mem_map", "ibv_reg_mr"))]
    pub fn register(&self, region: impl Into<Region>) -> Result<Memory> {
        self.register_with(region, &MemoryOptions::default())
    }

    /// As [`register`](Self::register), with options. Such memory cannot be shared.
    pub fn register_with(
        &self,
        region: impl Into<Region>,
        options: &MemoryOptions,
    ) -> Result<Memory> {
        if options.shared {
            return Err(error!(InvalidInput, "private memory cannot be mapped by another process")
                .remedy("allocate it through the engine, or from a pool"));
        }
        options.refuse_huge_pages()?;
        Memory::new(self, region.into(), None, options)
    }

    /// Takes a dma-buf. It fails on devices that cannot register one, such as rxe and `soft`.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dma_buf(&self, dma_buf: DmaBuf) -> Result<DmaBufMemory> {
        self.register_dma_buf_with(dma_buf, &MemoryOptions::default())
    }

    /// As [`register_dma_buf`](Self::register_dma_buf), with options. Only
    /// [`devices`](MemoryOptions::devices) may be set.
    pub fn register_dma_buf_with(
        &self,
        dma_buf: DmaBuf,
        options: &MemoryOptions,
    ) -> Result<DmaBufMemory> {
        if options.shared || options.huge_pages || options.accumulation != Accumulation::Atomics {
            return Err(error!(InvalidInput, "a dma-buf takes no option but its devices"));
        }
        let store = Store::new(self, Bytes::Device(dma_buf), None, None, options.avoided(self)?);
        store.span(.., None)?;
        Ok(DmaBufMemory(store))
    }
}

impl Memory {
    pub(crate) fn new(
        engine: &Engine,
        region: Region,
        backing: Option<Backing>,
        options: &MemoryOptions,
    ) -> Result<Self> {
        if region.is_empty() {
            return Err(error!(InvalidInput, "cannot register 0 bytes"));
        }
        let lock = match options.accumulation {
            Accumulation::Atomics => None,
            Accumulation::Locked => Some(Lock::new(engine, backing.is_some())?),
        };
        let store = Store::new(
            engine,
            Bytes::Host(region.clone()),
            backing,
            lock,
            options.avoided(engine)?,
        );
        Ok(Self { store, region })
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Always false.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// Fills `to` with the bytes at `offset`. A peer's put at the same moment can show in part.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.region.read(offset, to)
    }

    /// Copies `from` to `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.region.write(offset, from)
    }

    /// Reads the aligned 64-bit word at `offset` whole.
    pub fn load(&self, offset: usize) -> Result<u64> {
        self.region.word(offset).map(|word| word.load())
    }

    /// Writes the aligned 64-bit word at `offset` whole, after all earlier writes of this thread.
    ///
    /// To update a word that peers update too, go through [`Worker::loopback`](crate::Worker).
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.region.word(offset).map(|word| word.store(value))
    }

    /// The bytes themselves. The region's atomics are the CPU's, which a NIC's can undo.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// A range of it, to put from or get into.
    #[inline(always)]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_>> {
        self.store.span(range, Some(&self.region))
    }

    /// Makes a key to a range of it, which gives `access` to any peer of this engine that has it.
    /// With [`Access::ATOMIC`], the range must be whole aligned words.
    #[doc(alias("ibv_reg_mr", "rkey"))]
    pub fn grant(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Grant> {
        Grant::new(&self.store, select(range, self.len())?, access)
    }
}

impl DmaBufMemory {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Always false.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A range of it, to put from or get into.
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_>> {
        self.0.span(range, None)
    }

    /// As [`Memory::grant`]. The right to write needs the right to read, since only a read of the
    /// same memory proves that a write has reached it.
    pub fn grant(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Grant> {
        if access.contains(Access::WRITE) && !access.contains(Access::READ) {
            return Err(error!(InvalidInput, "puts to device memory are confirmed by reading it")
                .remedy("grant READ with WRITE"));
        }
        Grant::new(&self.0, select(range, self.len())?, access)
    }
}

impl Store {
    fn new(
        engine: &Engine,
        bytes: Bytes,
        backing: Option<Backing>,
        lock: Option<Arc<Lock>>,
        avoided: u8,
    ) -> Arc<Self> {
        let (len, location) = match &bytes {
            Bytes::Host(region) => (region.len(), Location::of_address(region.as_ptr().addr())),
            Bytes::Device(dma_buf) => (dma_buf.len(), Location::of_dma_buf(dma_buf)),
        };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            bytes,
            len,
            location,
            backing,
            lock,
            local: Default::default(),
            avoided,
            engine: engine.clone(),
        })
    }

    fn len(&self) -> usize {
        self.len
    }

    pub fn region(&self) -> Option<&Region> {
        match &self.bytes {
            Bytes::Host(region) => Some(region),
            Bytes::Device(_) => None,
        }
    }

    /// `region` is that of the memory, if the CPU can reach it.
    #[inline(always)]
    fn span<'a>(
        &'a self,
        range: impl RangeBounds<usize>,
        region: Option<&'a Region>,
    ) -> Result<Span<'a>> {
        let range = select(range, self.len)?;
        let registrations = match self.local[0].get() {
            Some(registrations) => registrations,
            None => self.register_locally()?,
        };
        Ok(Span {
            registrations,
            region,
            store: self,
            start: range.start,
            len: range.end - range.start,
        })
    }

    #[cold]
    fn register_locally(&self) -> Result<&Vec<Registration>> {
        let register = |device| self.register(device, 0..self.len(), Access::NONE);
        let mut made: Vec<_> =
            (0..self.engine.shared.domains.len()).map(register).collect::<Result<_>>()?;
        let rest = made.split_off(made.len().min(self.avoided.trailing_zeros() as usize));
        self.local[1].get_or_init(|| rest);
        Ok(self.local[0].get_or_init(|| made))
    }

    fn register(&self, device: usize, range: Range<usize>, access: Access) -> Result<Registration> {
        self.engine.shared.register_on(device, |domain| match &self.bytes {
            Bytes::Host(region) => domain.register(region, range.clone(), access),
            Bytes::Device(dma_buf) => domain.register_dma_buf(dma_buf, range.clone(), access),
        })
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes{}", self.len(), if self.backing.is_some() { ", shared" } else { "" })
    }
}
