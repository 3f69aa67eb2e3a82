//! The part of Linux's RDMA subsystem that is the same for every vendor.
//!
//! [`bundle`] opens the ioctl's envelope. [`methods`] and [`commands`] are the two dialects that
//! come in it, and both act on a [`File`], which asks the vendor's [`Driver`] where Linux would.

mod bundle;
mod commands;
mod driver;
mod events;
mod faults;
mod file;
mod memory;
mod methods;
mod path;
mod port;
mod session;
mod silicon;
mod transition;

use std::io;
use std::sync::{Arc, Mutex, Weak};

use bellpull_hw_specs::uverbs::{attr, method, object};
use bellpull_providers::Fault;
use bellpull_providers::seam::{Kernel, Observer, Protection, Ucma};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno::{EINVAL, EIO, ENOENT};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub(crate) use self::bundle::{Bundle, Spec, Udata, cleared};
pub(crate) use self::driver::{CqInit, Driver, Method, QpInit, SrqInit, Store};
use self::faults::Health;
pub(crate) use self::file::File;
pub(crate) use self::path::Router;
pub(crate) use self::port::{PORT_NUMBER, Port};
use self::session::Foreign;
pub use self::session::Session;
use crate::lock;
use crate::nic::Nic;
use crate::user::{Caller, Process, Result, page_size, refuse, require};

/// One virtual NIC with its driver loaded. It can be opened any number of times.
#[derive(Debug)]
pub(crate) struct Card<D: Driver> {
    pub(crate) driver: D,
    pub(crate) guid: u64,
    pub(crate) port: Arc<Port>,
    pub(crate) nic: Nic<D::Rings>,
    pub(crate) health: Health<D>,
    pub(crate) ucma: Mutex<crate::ucma::Tables>,
}

impl<D: Driver> Card<D> {
    /// Opens the device node.
    pub(crate) fn open(self: &Arc<Self>) -> io::Result<Arc<dyn Kernel>> {
        Ok(Arc::new(self.node()?))
    }

    /// Opens the device node for another process.
    pub(crate) fn serve(self: &Arc<Self>, process: Process) -> io::Result<Box<dyn Session>> {
        Ok(Box::new(Foreign { node: self.node()?, process: Arc::new(process) }))
    }

    fn node(self: &Arc<Self>) -> io::Result<Node<D>> {
        // The kernel would refuse the size by SIGXFSZ. The caller names the limit from the errno.
        bellpull_base::limits::check_file_size("open a model", NODE_SIZE)
            .map_err(|_| nix::Error::EFBIG)?;
        let backing = memfd_create(c"bellpull-model", MFdFlags::MFD_CLOEXEC)?;
        nix::unistd::ftruncate(&backing, NODE_SIZE as i64)?;
        let backing = Arc::new(std::fs::File::from(backing));
        let file = Arc::new(Mutex::new(File::new(self.clone(), backing.clone())));
        self.health.enrol(&file);
        let bus = Arc::new(Bus { file: Arc::downgrade(&file), backing, windows: Mutex::default() });
        Ok(Node { card: self.clone(), file, bus })
    }

    pub(crate) fn sysfs(&self, path: &str) -> Result<String> {
        match path {
            "node_type" => Ok("1: CA".into()),
            "node_guid" | "sys_image_guid" => Ok([48, 32, 16, 0]
                .map(|shift| format!("{:04x}", (self.guid >> shift) as u16))
                .join(":")),
            "fw_ver" => {
                let version = self.driver.attributes().fw_ver;
                let (major, minor, build) = (version >> 32, (version >> 16) as u16, version as u16);
                Ok(format!("{major}.{minor}.{build:04}"))
            }
            _ => match path.strip_prefix("ports/") {
                Some(path) => self.port.sysfs(path.strip_prefix("1/").ok_or(ENOENT)?),
                None => self.driver.sysfs(path),
            },
        }
    }
}

/// The node's offsets end here. Only the pages that are touched take memory.
const NODE_SIZE: u64 = 1 << 40;

/// An open device node.
#[derive(Debug)]
struct Node<D: Driver> {
    card: Arc<Card<D>>,
    file: Arc<Mutex<File<D>>>,
    bus: Arc<Bus<D>>,
}

impl<D: Driver> Node<D> {
    fn command(&self, caller: Caller, message: &mut [u8]) -> Result<()> {
        let (header, attributes) = bundle::split(message, D::ID)?;
        let wanted = (header.object_id, header.method_id);
        let mut methods = Method::<D>::CORE.iter().chain(D::METHODS);
        let method = methods
            .find(|it| (it.object, it.method) == wanted)
            .ok_or_else(|| methods::unmodelled(wanted))?;
        let added = if wanted == (object::CQ, method::CQ_CREATE) { D::CQ_ATTRIBUTES } else { &[] };

        let mut call = Bundle::parse(caller, attributes, method.specs.iter().chain(added))?;
        let mut file = lock(&self.file);
        self.card.health.admit()?;
        (method.run)(&mut file, &mut call)?;
        if method.specs.contains(&Spec::UHW_OUT) {
            call.mark_valid(attr::UHW_OUT);
        }
        Ok(())
    }

    /// Returns the length of the mapping in whole pages, if the driver allows it.
    fn allow_mapping(&self, offset: u64, len: usize, protection: Protection) -> Result<u64> {
        let pages = (len as u64)
            .checked_next_multiple_of(page_size())
            .ok_or_else(|| refuse(EINVAL, "the mapping is too long"))?;
        require(offset.is_multiple_of(page_size()), EINVAL, "the offset is not that of a page")?;
        D::mmap(lock(&self.file).context()?, offset, pages, protection)?;
        Ok(pages)
    }
}

// SAFETY: the process's memory is reached only through `Span`s and the key table, which are made
// from a command's addresses and leave the NIC, under its lock, when their object is destroyed or
// the node is dropped. Each descriptor in a response is the read end of a new pipe.
unsafe impl<D: Driver> Kernel for Node<D> {
    fn attribute(&self, path: &str) -> io::Result<String> {
        Ok(self.card.sysfs(path)? + "\n")
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        // A forked child logs nothing, since another thread may have held the logger's lock.
        if self.card.nic.is_inherited() {
            return Err(EIO.into());
        }
        // SAFETY: it serves this message alone, for whose addresses our caller answers.
        Ok(self.command(unsafe { Caller::vouches() }, message)?)
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        let pages = self.allow_mapping(offset, len, protection)?;
        let mut options = MmapOptions::new();
        options.offset(offset).len(pages as usize);
        if protection == Protection::Read {
            return options.len(len).map_raw_read_only(&*self.bus.backing);
        }
        let window = Arc::new(options.map_raw_read_only(&*self.bus.backing)?);
        lock(&self.bus.windows).insert(offset, window);
        options.len(len).map_raw(&*self.bus.backing)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        Some(self.bus.clone())
    }

    fn open_ucma(&self) -> io::Result<Box<dyn Ucma>> {
        self.card.open_ucma()
    }

    fn inject(&self, fault: Fault) -> io::Result<()> {
        Ok(self.card.inject(fault)?)
    }
}

impl<D: Driver> Drop for Node<D> {
    fn drop(&mut self) {
        if self.card.nic.is_inherited() {
            // A forked child leaks them: their drops take locks, and clear pages that the parent uses.
            return std::mem::forget((self.card.clone(), self.file.clone()));
        }
        // Here and not in the file's own drop, which a doorbell on another thread could delay.
        lock(&self.file).release();
    }
}

/// Carries stores from the node's mappings to the driver. It may outlive the node.
#[derive(Debug)]
struct Bus<D: Driver> {
    file: Weak<Mutex<File<D>>>,
    backing: Arc<std::fs::File>,
    /// The device's own view of each writable mapping, by offset.
    windows: Mutex<std::collections::BTreeMap<u64, Arc<MmapRaw>>>,
}

/// More than any register takes at once.
pub(crate) const LONGEST_STORE: usize = 1024;

impl<D: Driver> Observer for Bus<D> {
    fn stored(&self, offset: u64, first: [u8; 8], len: usize) {
        let Some(file) = self.file.upgrade() else { return };
        let window =
            lock(&self.windows).range(..=offset).next_back().map(|(&at, it)| (at, it.clone()));
        let Some((start, window)) = window else { return };
        let place = (offset - start) as usize;
        if place.checked_add(len).is_none_or(|end| end > window.len()) {
            return crate::log!(
                ERROR,
                "a store of {len} bytes at {offset:#x} is outside the mappings"
            );
        }
        // On the stack, so that a test can show that a post allocates nothing.
        let mut bytes = [0; LONGEST_STORE];
        let Some(bytes) = bytes.get_mut(..len) else {
            return crate::log!(ERROR, "a store of {len} bytes is longer than any register");
        };
        match first.get(..len) {
            // A short store is taken from `first`, since another thread may have overwritten it.
            Some(short) => bytes.copy_from_slice(short),
            // SAFETY: the bytes were found to lie inside the window, which we hold.
            None => unsafe { bellpull_base::racy::read(window.as_ptr().add(place), bytes) },
        }
        let file = lock(&file);
        if let Some(context) = &file.context {
            D::stored(context, &file.card.nic, Store { offset, bytes });
        }
    }
}
