//! Pools: shared memory with an allocator, which processes on one host pass to each other.

mod allocator;
mod claims;
pub(crate) mod handle;
mod heap;
mod transfer;

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error, record};

use self::allocator::Allocator;
use self::claims::Claims;
use self::handle::{Handle, Ticket};
use crate::share::{Backing, Mapping, Segment, Stragglers};
use crate::verbs::Region;
use crate::{Engine, Memory, MemoryOptions, Result, lock};

/// How to create a [`Pool`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolOptions {
    /// Keeps it to this process: it cannot be exported, and no peer can map its allocations.
    pub private: bool,
    /// Fills it at once with transparent huge pages. That needs Linux 6.1, and no reservation.
    pub huge_pages: bool,
    /// The ids of other users to whose processes it may be [sent](Pool::send).
    pub share_with_users: Vec<u32>,
}

/// Host memory with an allocator, which other processes on this host can map.
///
/// Pass the pool once, and then any [`Allocation`] as a few plain bytes. A process that has the
/// pool can write all of it. Clones share it, and it belongs to no device.
///
/// ```
/// use std::os::unix::net::UnixStream;
/// use std::time::Duration;
/// use bellpull::Pool;
///
/// let (here, there) = UnixStream::pair().unwrap();
/// let pool = Pool::new(1 << 20)?;
/// pool.send(&here)?;
/// let frame = pool.allocate(4096)?;
/// frame.region().write(0, b"pixels")?;
/// let bytes = frame.export()?;
///
/// // Usually in another process.
/// let imported = Pool::receive(&there, Duration::from_secs(5))?.open(&bytes)?;
/// drop(frame);
/// let mut seen = [0; 6];
/// imported.region().read(0, &mut seen)?;
/// assert_eq!(&seen, b"pixels");
/// # Ok::<(), bellpull::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "memfd")]
pub struct Pool(Arc<Inner>);

struct Inner {
    /// Unpredictable, and the same in every process that has the pool.
    id: u64,
    process: Process,
    /// The bytes for allocations, with which the segment starts.
    capacity: usize,
    segment: Arc<Segment>,
    mapping: Mapping,
    /// `None` for a private pool. Dropped after the mapping, so that no claim ends before it.
    claims: Option<Claims>,
    /// `None` for an imported pool.
    allocator: Option<Mutex<Allocator>>,
    other_users: Vec<u32>,
}

/// A range of a [`Pool`].
///
/// Clones share it. The pool hands the range out again only when it is unused in every process:
/// when all clones, regions, registrations and peers' mappings of it are gone.
#[derive(Clone)]
pub struct Allocation {
    region: Region,
    chunk: Arc<Chunk>,
}

/// One allocated or opened range of a pool. Dropping it gives the range back.
struct Chunk {
    pool: Pool,
    ticket: Ticket,
    /// `None` if it was opened, and not allocated.
    stragglers: Option<Arc<Stragglers>>,
}

impl Pool {
    /// Creates a pool of at least `len` bytes. It takes memory only as that is touched.
    pub fn new(len: usize) -> Result<Self> {
        Self::with_options(len, &PoolOptions::default())
    }

    /// As [`new`](Self::new), with options.
    pub fn with_options(len: usize, options: &PoolOptions) -> Result<Self> {
        if len == 0 {
            return Err(error!(InvalidInput, "a pool cannot have 0 bytes"));
        }
        let capacity = Segment::round_up(len, options.huge_pages)?;
        // A pool whose table would pass the limit on a file's size keeps its claims as file locks.
        let table = claims::table_len(capacity);
        let has_table = !options.private && Segment::check_size(capacity, table).is_ok();
        let spare = if has_table { table } else { 0 };
        let segment = Arc::new(Segment::create_with_spare(capacity, options.huge_pages, spare)?);
        let claims = (!options.private)
            .then(|| Claims::create(&segment, has_table.then_some(capacity)))
            .transpose()?;
        Ok(Self(Arc::new(Inner {
            id: record::random()?,
            process: Process::current(),
            capacity,
            mapping: segment.map(0, capacity)?,
            segment,
            claims,
            allocator: Some(Mutex::new(Allocator::new(capacity))),
            other_users: options.share_with_users.clone(),
        })))
    }

    /// Maps a pool that another process [exported](Self::export). Such a pool can
    /// [open](Self::open) allocations, and cannot make them.
    pub fn import(handle: &[u8], fd: OwnedFd) -> Result<Self> {
        let (handle, exported) = (Handle::from_bytes(handle)?, Segment::adopt(fd)?);
        if (handle.inode, handle.len) != (exported.inode, exported.len) {
            return Err(error!(ForeignKey, "the descriptor is not of the pool in the handle"));
        }
        let capacity = handle.table_at.unwrap_or(handle.len);
        let (claims, segment) = Claims::import(exported, handle.table_at)?;
        Ok(Self(Arc::new(Inner {
            id: handle.pool,
            process: Process::current(),
            capacity,
            mapping: segment.map(0, capacity)?,
            segment,
            claims: Some(claims),
            allocator: None,
            other_users: Vec::new(),
        })))
    }

    /// Its handle and its descriptor, which [`import`](Self::import) takes. [`send`](Self::send)
    /// carries both over a Unix socket.
    ///
    /// Close your copy of the descriptor once it is passed on. While any copy is open, exporting,
    /// opening and freeing an allocation take time in proportion to the number that are exported.
    pub fn export(&self) -> Result<(Vec<u8>, OwnedFd)> {
        let claims = self.claims()?;
        self.allocator("pass it on")?;
        let Inner { id, segment, capacity, .. } = &*self.0;
        let table_at = claims.has_table().then_some(*capacity);
        let handle = Handle { pool: *id, len: segment.len, inode: segment.inode, table_at };
        // A forked child's list of offers is stale, and its mutex may be held for ever.
        let file = match self.check_process() {
            Ok(()) => claims.export(),
            Err(_) => claims.export_from_child(),
        };
        Ok((handle.to_bytes(), file?.into()))
    }

    /// Its size in bytes.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Allocates `len` zeroed bytes. They are aligned to 64 bytes, and to a page if they fill one.
    pub fn allocate(&self, len: usize) -> Result<Allocation> {
        self.check_process()?;
        let allocator = self.allocator("allocate from it")?;
        if len == 0 {
            return Err(error!(InvalidInput, "cannot allocate 0 bytes"));
        }
        let taken = lock(allocator).take(len, self.0.claims.as_ref())?;
        let ticket = Ticket { pool: self.0.id, serial: taken.serial, offset: taken.offset, len };
        let allocation = self.wrap(ticket, Some(Arc::default()));

        static ZEROES: [u8; 16 << 10] = [0; 16 << 10];
        for at in (0..taken.dirty).step_by(ZEROES.len()) {
            allocation.region.write(at, &ZEROES[..ZEROES.len().min(taken.dirty - at)])?;
        }
        Ok(allocation)
    }

    /// Opens an allocation from the bytes that it was [exported](Allocation::export) as. From then
    /// on it stays valid, though its exporter frees it or dies.
    pub fn open(&self, allocation: &[u8]) -> Result<Allocation> {
        self.check_process()?;
        let ticket = Ticket::from_bytes(allocation)?;
        let (Ticket { offset, len, .. }, capacity) = (ticket, self.capacity());
        if ticket.pool != self.0.id {
            return Err(error!(ForeignKey, "the allocation is from another pool"));
        }
        if offset > capacity || len > capacity - offset {
            return Err(error!(
                OutOfBounds,
                "{len} bytes at {offset} are outside the pool's {capacity}"
            ));
        }
        self.claims()?.hold(ticket)?;
        Ok(self.wrap(ticket, None))
    }

    /// The ticket's range must be within the pool.
    fn wrap(&self, ticket: Ticket, stragglers: Option<Arc<Stragglers>>) -> Allocation {
        let chunk = Arc::new(Chunk { pool: self.clone(), ticket, stragglers });
        let start = self.0.mapping.start().wrapping_add(ticket.offset);
        // SAFETY: the chunk keeps the pool mapped, and a pool lends no references.
        let region = unsafe { Region::from_raw_parts(start, ticket.len, chunk.clone()) };
        Allocation { region, chunk }
    }

    fn claims(&self) -> Result<&Claims> {
        self.0.claims.as_ref().ok_or_else(|| {
            error!(Unsupported, "the pool is private").remedy("see PoolOptions::private")
        })
    }

    fn allocator(&self, action: &str) -> Result<&Mutex<Allocator>> {
        let refusal = || error!(PermissionDenied, "only the pool's creator may {action}");
        self.0.allocator.as_ref().ok_or_else(refusal)
    }

    /// A forked child lacks the mapping, and shares its parent's claims.
    fn check_process(&self) -> Result<()> {
        if !self.0.process.is_current() {
            return Err(error!(Unsupported, "a forked child cannot use its parent's pool")
                .remedy("export it before the fork, and import it after"));
        }
        Ok(())
    }
}

impl Allocation {
    /// The bytes themselves, which any device can [register](crate::verbs::ProtectionDomain).
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// A few bytes, to send by any means to [`Pool::open`]. They open for as long as the pool's
    /// creator keeps the allocation.
    pub fn export(&self) -> Result<Vec<u8>> {
        let Chunk { pool, ticket, stragglers } = &*self.chunk;
        pool.check_process()?;
        let claims = pool.claims()?;
        if stragglers.is_some() {
            claims.offer(*ticket)?;
        }
        Ok(ticket.to_bytes())
    }
}

impl Engine {
    /// Takes an allocation from a pool, whether it was made or opened here.
    ///
    /// With [`MemoryOptions::shared`], a peer on this host that has a key to it gets the whole
    /// pool, so only the pool's creator may choose that.
    pub fn register_allocation(
        &self,
        allocation: &Allocation,
        options: &MemoryOptions,
    ) -> Result<Memory> {
        let Chunk { pool, ticket, stragglers } = &*allocation.chunk;
        pool.check_process()?;
        options.refuse_huge_pages()?;
        let mut backing = None;
        if options.shared {
            pool.claims()?;
            if stragglers.is_none() {
                return Err(error!(PermissionDenied, "only its allocator may let peers map it")
                    .remedy("register it without `shared`, and they will use RDMA"));
            }
            let (segment, pooled) = (pool.0.segment.clone(), stragglers.clone());
            backing = Some(Backing { segment, offset: ticket.offset, pooled });
        }
        Memory::new(self, allocation.region.clone(), backing, options)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let Inner { claims, allocator, process, .. } = &*self.pool.0;
        if !process.is_current() {
            return;
        }
        match allocator.as_ref().zip(self.stragglers.take()) {
            Some((allocator, stragglers)) => {
                lock(allocator).give_back(self.ticket, stragglers, claims.as_ref());
            }
            None => claims.iter().for_each(|claims| claims.release(self.ticket)),
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = if self.0.allocator.is_some() { "" } else { ", imported" };
        write!(f, "Pool({} bytes{origin})", self.capacity())
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ticket { len, offset, .. } = self.chunk.ticket;
        write!(f, "Allocation({len} bytes at offset {offset})")
    }
}
