//! Stands between a driver and its model, and notes the commands and stores that pass.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use bellpull_hw_specs::uverbs::{Attr, IoctlHdr, attr_flag};
use bellpull_models::{Machine, Process, Session};
use bellpull_providers::seam::{Kernel, Observer, Protection};
use memmap2::MmapRaw;
use zerocopy::{FromBytes, IntoBytes};

/// A store at a multiple of this starts a doorbell, and does not continue a BlueFlame copy.
const REGISTER_ALIGN: u64 = 256;

/// An ioctl that succeeded.
#[derive(Debug)]
pub struct Command {
    pub object: u16,
    pub method: u16,
    /// By attribute. An object's handle is an input of no bytes.
    pub inputs: BTreeMap<u16, Vec<u8>>,
    pub outputs: BTreeMap<u16, Vec<u8>>,
}

/// A doorbell, or a whole BlueFlame copy.
#[derive(Debug)]
pub struct Store {
    /// Where it starts in the device node.
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// What the doorbell records held at that moment.
    pub records: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct Log {
    pub commands: Vec<Command>,
    pub stores: Vec<Store>,
    /// The address and length of each doorbell record.
    pub records: Vec<(u64, usize)>,
    /// The address of each mapping in this process, by its offset in the node.
    mappings: BTreeMap<u64, u64>,
}

/// One driver's log, and a way into its memory.
#[derive(Debug, Default)]
pub struct Recorder {
    memory: OnceLock<File>,
    log: Mutex<Log>,
}

impl Recorder {
    /// Says in which process the driver runs.
    pub fn attach(&self, pid: i32) -> io::Result<()> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        self.memory.set(memory).map_err(|_| io::Error::other("it is attached already"))
    }

    pub fn wrap(self: &Arc<Self>, machine: Arc<dyn Machine>) -> Arc<dyn Machine> {
        Arc::new(self.around(machine))
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("nothing panics with the log")
    }

    pub fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.memory()?.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    pub fn fill(&self, address: u64, len: usize, byte: u8) -> io::Result<()> {
        self.memory()?.write_all_at(&vec![byte; len], address)
    }

    /// The doorbell records, in a row.
    pub fn records(&self) -> io::Result<Vec<u8>> {
        let places = self.log().records.clone();
        let records: io::Result<Vec<_>> =
            places.iter().map(|&(at, len)| self.read(at, len)).collect();
        Ok(records?.concat())
    }

    fn memory(&self) -> io::Result<&File> {
        self.memory.get().ok_or_else(|| io::Error::other("the recorder is not attached"))
    }

    fn around<T>(self: &Arc<Self>, inner: T) -> Recorded<T> {
        Recorded { inner, recorder: self.clone() }
    }

    fn note_command(&self, message: &[u8]) -> io::Result<()> {
        let (header, attributes) = IoctlHdr::read_from_prefix(message).expect("it was accepted");
        let (mut inputs, mut outputs) = (BTreeMap::new(), BTreeMap::new());
        for attr in attributes.chunks(size_of::<Attr>()).flat_map(Attr::read_from_bytes) {
            match (attr.flags & attr_flag::VALID_OUTPUT != 0, usize::from(attr.len)) {
                (true, len) => outputs.insert(attr.attr_id, self.read(attr.data, len)?),
                (_, len @ ..=8) => inputs.insert(attr.attr_id, attr.data.as_bytes()[..len].into()),
                (_, len) => inputs.insert(attr.attr_id, self.read(attr.data, len)?),
            };
        }
        let (object, method) = (header.object_id, header.method_id);
        self.log().commands.push(Command { object, method, inputs, outputs });
        Ok(())
    }

    fn note_store(&self, offset: u64, bytes: &[u8]) {
        if let Some(last) = self.log().stores.last_mut()
            && last.offset + last.bytes.len() as u64 == offset
            && !offset.is_multiple_of(REGISTER_ALIGN)
        {
            return last.bytes.extend(bytes);
        }
        let records = self.records().expect("a queue's record lives as long as its doorbell");
        self.log().stores.push(Store { offset, bytes: bytes.into(), records });
    }
}

#[derive(Debug)]
struct Recorded<T> {
    inner: T,
    recorder: Arc<Recorder>,
}

impl Machine for Recorded<Arc<dyn Machine>> {
    fn serve_cm(
        self: Arc<Self>,
        process: Process,
        fd: i32,
        readiness: Arc<dyn bellpull_models::Readiness>,
    ) -> io::Result<Box<dyn bellpull_models::CmSession>> {
        self.inner.clone().serve_cm(process, fd, readiness)
    }

    fn hang_up(&self) {
        self.inner.hang_up();
    }

    fn open(self: Arc<Self>) -> io::Result<Arc<dyn Kernel>> {
        Ok(Arc::new(self.recorder.around(self.inner.clone().open()?)))
    }

    fn serve(self: Arc<Self>, process: Process) -> io::Result<Box<dyn Session>> {
        Ok(Box::new(self.recorder.around(self.inner.clone().serve(process)?)))
    }

    fn attribute(&self, path: &str) -> io::Result<String> {
        self.inner.attribute(path)
    }

    fn driver_id(&self) -> u32 {
        self.inner.driver_id()
    }

    fn step(&self) -> bool {
        self.inner.step()
    }
}

/// A driver in another process.
impl Session for Recorded<Box<dyn Session>> {
    fn ioctl(&self, address: u64) -> io::Result<()> {
        self.inner.ioctl(address)?;
        let length = self.recorder.read(address, 2)?;
        let length = u16::from_ne_bytes([length[0], length[1]]);
        self.recorder.note_command(&self.recorder.read(address, length.into())?)
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<BorrowedFd<'_>> {
        self.inner.map(offset, len, protection)
    }

    fn store(&self, offset: u64, bytes: &[u8]) {
        self.recorder.note_store(offset, bytes);
        self.inner.store(offset, bytes);
    }
}

// SAFETY: everything is passed on to a `Kernel`, and the recorder only reads.
unsafe impl Kernel for Recorded<Arc<dyn Kernel>> {
    fn attribute(&self, path: &str) -> io::Result<String> {
        self.inner.attribute(path)
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.ioctl(message) }?;
        self.recorder.note_command(message)
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        let mapping = self.inner.map(offset, len, protection)?;
        self.recorder.log().mappings.insert(offset, mapping.as_ptr().addr() as u64);
        Ok(mapping)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        Some(Arc::new(self.recorder.around(self.inner.observer()?)))
    }
}

impl Observer for Recorded<Arc<dyn Observer>> {
    /// Notes what lies in the register, and not what the driver says that it stored.
    fn stored(&self, offset: u64, first: [u8; 8], len: usize) {
        let address = {
            let log = self.recorder.log();
            let (start, address) = log.mappings.range(..=offset).next_back().expect("it is mapped");
            address + offset - start
        };
        self.recorder.note_store(offset, &self.recorder.read(address, len).expect("it is mapped"));
        self.inner.stored(offset, first, len);
    }
}
