//! The DMA map: which bus addresses lead to which bytes of the guest's RAM.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, io};

use bellpull_base::racy::{self, Word};
use bellpull_roce::{Atomic, Denied};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno::{self, EINVAL, ENOSPC, EPERM};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::lock;
use crate::nic::memory::trip_over_pcie;
use crate::nic::{Cause, Refused};

/// Enough for an IOMMU to map 16 GiB page by page. The tests would take long to open so many.
const MOST_WINDOWS: usize = if cfg!(test) { 1 << 13 } else { 1 << 22 };
/// Far fewer than the mappings that a process can have, since its heap needs those too.
const MOST_FILES: usize = 256;

/// An access that the DMA map does not allow. The bytes before the fault may have been copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DmaFault;

impl From<DmaFault> for Denied {
    fn from(_: DmaFault) -> Self {
        Self
    }
}

impl From<DmaFault> for Refused {
    fn from(_: DmaFault) -> Self {
        Cause::BadParameter.because("it names memory that the device cannot reach")
    }
}

/// A range of bus addresses, and where it leads in a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) offset: u64,
    pub(crate) readable: bool,
    pub(crate) writable: bool,
}

impl Window {
    fn end(&self) -> u64 {
        self.address + self.len
    }
}

/// Clones are the same map.
#[derive(Clone, Default)]
pub(crate) struct GuestMemory(Arc<Mutex<Map>>);

#[derive(Default)]
struct Map {
    /// By address. They do not overlap, and each lies within its mapping, which is writable if it is.
    windows: BTreeMap<u64, (Window, Arc<MmapRaw>)>,
    /// Each file is mapped whole and once, since an IOMMU opens more windows on it than a process
    /// can have mappings. By device, inode, length, and whether the mapping is writable.
    files: HashMap<(u64, u64, u64, bool), Weak<MmapRaw>>,
    is_bus_master: bool,
    faults: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Read,
    Write,
    Both,
}

impl GuestMemory {
    /// Opens a window, in place of whatever its addresses led to.
    pub(crate) fn map(&self, window: Window, file: &File) -> io::Result<()> {
        // To touch a mapping beyond the end of its file is SIGBUS.
        let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_retain);
        if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK)) {
            crate::log!(ERROR, "the guest's RAM could shrink: use QEMU's memory-backend-memfd");
            return Err(EPERM.into());
        }
        let (Window { address, len, offset, writable, .. }, metadata) = (window, file.metadata()?);
        let end = offset.checked_add(len).filter(|&end| end <= metadata.len());
        let (Some(_), Some(_), 1..) = (end, address.checked_add(len), len) else {
            return Err(EINVAL.into());
        };
        let mut map = lock(&self.0);
        let name = (metadata.dev(), metadata.ino(), metadata.len(), writable);
        let mapping = match map.files.get(&name).and_then(Weak::upgrade) {
            Some(mapping) => mapping,
            None => {
                map.files.retain(|_, mapping| mapping.strong_count() > 0);
                if map.files.len() >= MOST_FILES {
                    return Err(ENOSPC.into());
                }
                let mut whole = MmapOptions::new();
                whole.len(metadata.len() as usize);
                let mapping =
                    if writable { whole.map_raw(file) } else { whole.map_raw_read_only(file) };
                let mapping = Arc::new(mapping?);
                map.files.insert(name, Arc::downgrade(&mapping));
                mapping
            }
        };
        map.close(address..window.end(), 1)?;
        map.windows.insert(address, (window, mapping));
        Ok(())
    }

    /// Closes these addresses, whichever windows they are part of. That fails only if it would cut
    /// one in two, and there is no room for another.
    pub(crate) fn unmap(&self, addresses: Range<u64>) -> Result<(), Errno> {
        lock(&self.0).close(addresses, 0)
    }

    /// A function that is no bus master reaches no memory.
    pub(crate) fn set_bus_master(&self, enabled: bool) {
        lock(&self.0).is_bus_master = enabled;
    }

    pub(crate) fn read(&self, address: u64, to: &mut [u8]) -> Result<(), DmaFault> {
        lock(&self.0).each_run(address, to.len(), Direction::Read, |from, part| {
            // SAFETY: the run is mapped for as long as the lock is held.
            unsafe { racy::read(from, &mut to[part]) }
        })
    }

    pub(crate) fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T, DmaFault> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes()).map(|()| value)
    }

    /// The guest sees these bytes after all that were written before.
    pub(crate) fn write(
        &self,
        address: u64,
        from: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(), DmaFault> {
        let from = from.as_bytes();
        fence(Ordering::Release);
        lock(&self.0).each_run(address, from.len(), Direction::Write, |to, part| {
            // SAFETY: the run is mapped for writing while the lock is held, and no reference to a
            // guest's memory is ever made.
            unsafe { racy::write(to, &from[part]) }
        })
    }

    /// Loads an aligned word whole, and before any later read.
    pub(crate) fn load(&self, address: u64) -> Result<u32, DmaFault> {
        let mut map = lock(&self.0);
        let word = map.word(address, Direction::Read)?;
        // SAFETY: the word is aligned, and mapped while the lock is held.
        Ok(unsafe { u32::load(word) })
    }

    /// Applies `atomic` to an aligned word, and returns what it held. If `coherent` that takes one
    /// locked instruction, and so is atomic against the guest's CPUs.
    pub(crate) fn atomic(
        &self,
        address: u64,
        atomic: Atomic,
        coherent: bool,
    ) -> Result<u64, DmaFault> {
        let mut map = lock(&self.0);
        let word = map.word(address, Direction::Both)?;
        // SAFETY: the word is aligned, and mapped for writing while the lock is held.
        Ok(unsafe {
            match atomic {
                _ if !coherent => {
                    let original = u64::load(word);
                    trip_over_pcie();
                    u64::store(word, atomic.apply(original));
                    original
                }
                Atomic::FetchAdd(addend) => racy::fetch_add(word, addend),
                Atomic::CompareSwap { compare, swap } => racy::compare_swap(word, compare, swap),
            }
        })
    }
}

impl Map {
    /// Closes some addresses, unless that would leave no room for `spare` more windows.
    fn close(&mut self, Range { start, end }: Range<u64>, spare: usize) -> Result<(), Errno> {
        let below = self.windows.range(..end).rev().map(|(_, (window, _))| window);
        let touched = below.take_while(|window| start < end && window.end() > start);
        let count = touched.fold(self.windows.len(), |count, window| {
            count - 1 + usize::from(window.address < start) + usize::from(window.end() > end)
        });
        if count + spare > MOST_WINDOWS {
            return Err(ENOSPC);
        }
        while start < end
            && let Some((_, (window, mapping))) = self.windows.range(..end).next_back()
            && window.end() > start
        {
            let (window, mapping) = (*window, mapping.clone());
            self.windows.remove(&window.address);
            for kept in [window.address..start, end..window.end()] {
                if !kept.is_empty() {
                    let (address, len) = (kept.start, kept.end - kept.start);
                    let offset = window.offset + (address - window.address);
                    let part = Window { address, len, offset, ..window };
                    self.windows.insert(address, (part, mapping.clone()));
                }
            }
        }
        Ok(())
    }

    /// Where `address` leads, and how many bytes of its window follow from there.
    fn resolve(&self, address: u64, direction: Direction) -> Option<(*mut u8, u64)> {
        let (_, (window, mapping)) = self.windows.range(..=address).next_back()?;
        let is_allowed = self.is_bus_master
            && (window.readable || direction == Direction::Write)
            && (window.writable || direction == Direction::Read);
        (is_allowed && address < window.end()).then(|| {
            let offset = window.offset + (address - window.address);
            (mapping.as_mut_ptr().wrapping_add(offset as usize), window.end() - address)
        })
    }

    /// Visits `len` bytes window by window: where each run is mapped, and its range among them.
    fn each_run(
        &mut self,
        mut address: u64,
        len: usize,
        direction: Direction,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) -> Result<(), DmaFault> {
        let mut done = 0;
        while done < len {
            let (run, room) =
                self.resolve(address, direction).ok_or_else(|| self.fault(address, direction))?;
            let step = room.min((len - done) as u64);
            visit(run, done..done + step as usize);
            (address, done) = (address + step, done + step as usize);
        }
        Ok(())
    }

    fn word<T>(&mut self, address: u64, direction: Direction) -> Result<*mut T, DmaFault> {
        let whole =
            self.resolve(address, direction).filter(|&(_, room)| room >= size_of::<T>() as u64);
        let word = whole.map(|(at, _)| at.cast::<T>()).filter(|word| word.is_aligned());
        word.ok_or_else(|| self.fault(address, direction))
    }

    /// Logs ever fewer faults, since a guest can make any number.
    fn fault(&mut self, address: u64, direction: Direction) -> DmaFault {
        self.faults += 1;
        if self.faults <= 8 || self.faults.is_power_of_two() {
            let why = match self.is_bus_master {
                true => "it is not mapped for that, or is not in RAM that QEMU shares",
                false => "the device is not a bus master",
            };
            crate::log!(
                ERROR,
                ?direction,
                faults = self.faults,
                "DMA at {address:#x} fails: {why}"
            );
        }
        DmaFault
    }
}

impl fmt::Debug for GuestMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GuestMemory").finish_non_exhaustive()
    }
}

#[cfg(test)]
impl GuestMemory {
    /// `len` bytes of zeroes from address 0 on, and the file that holds them.
    pub(crate) fn flat(len: u64) -> (Self, File) {
        let file = Self::unsealed(len);
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
        let memory = Self::default();
        let window = Window { address: 0, len, offset: 0, readable: true, writable: true };
        memory.map(window, &file).unwrap();
        memory.set_bus_master(true);
        (memory, file)
    }

    fn unsealed(len: u64) -> File {
        use nix::sys::memfd::{MFdFlags, memfd_create};
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"ram", flags).unwrap());
        file.set_len(len).unwrap();
        file
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const PAGE: Window =
        Window { address: 0, len: 4096, offset: 0, readable: true, writable: true };

    proptest! {
        /// The reference is a table with a row for each address. Each byte of RAM holds its offset.
        #[test]
        fn an_access_follows_the_map_as_it_now_is(
            changes in vec((any::<[bool; 2]>(), 0..100u64, 1..40u64, 0..200u64), 0..20),
            accesses in vec((0..150usize, 1..20usize), 20),
        ) {
            let (memory, file) = GuestMemory::flat(256);
            file.write_all_at(&Vec::from_iter(0..=255), 0).unwrap();
            memory.unmap(0..u64::MAX).unwrap();
            let mut table = [None; 200];
            for ([maps, writable], address, len, offset) in changes {
                match maps {
                    true => memory.map(Window { address, len, offset, writable, ..PAGE }, &file).unwrap(),
                    false => memory.unmap(address..address + len).unwrap(),
                }
                for at in 0..len {
                    table[(address + at) as usize] = maps.then_some(((offset + at) as u8, writable));
                }
            }
            for (address, len) in accesses {
                let (rows, mut bytes) = (&table[address..address + len], vec![0; len]);
                let expected: Option<Vec<_>> = rows.iter().map(|row| Some((*row)?.0)).collect();
                let read = memory.read(address as u64, &mut bytes);
                assert_eq!(read.ok().map(|()| &bytes), expected.as_ref());
                let writable = rows.iter().all(|row| row.is_some_and(|row| row.1));
                assert_eq!(memory.write(address as u64, &bytes[..]).is_ok(), writable);
            }
        }
    }

    #[test]
    fn a_window_lies_within_its_file_and_the_bus() {
        let (memory, file) = GuestMemory::flat(4096);
        for window in [
            Window { len: 0, ..PAGE },
            Window { offset: 1, ..PAGE },
            Window { offset: u64::MAX, ..PAGE },
            Window { address: u64::MAX - 4000, ..PAGE },
        ] {
            assert!(memory.map(window, &file).is_err(), "{window:?}");
        }
        assert_eq!(memory.get::<u64>(4088), Ok(0));
        assert_eq!([4089, u64::MAX].map(|at| memory.get::<u64>(at)), [Err(DmaFault); 2]);
        memory.set_bus_master(false);
        assert_eq!(memory.get::<u64>(0), Err(DmaFault));
    }

    fn errno(outcome: io::Result<()>) -> Result<(), Errno> {
        outcome.map_err(|error| error.try_into().unwrap())
    }

    #[test]
    fn a_file_that_could_shrink_is_not_mapped() {
        let memory = GuestMemory::default();
        let on_disk = File::open(std::env::current_exe().unwrap()).unwrap();
        for file in [GuestMemory::unsealed(4096), on_disk] {
            assert_eq!(errno(memory.map(Window { writable: false, ..PAGE }, &file)), Err(EPERM));
        }
    }

    #[test]
    fn cutting_windows_in_two_makes_only_so_many() {
        const HOLES: u64 = MOST_WINDOWS as u64 - 1;
        let ((memory, file), rest) = (GuestMemory::flat(4 * HOLES), 2 * HOLES);
        (0..HOLES).for_each(|hole| memory.unmap(2 * hole + 1..2 * hole + 2).unwrap());
        let map = |address| errno(memory.map(Window { address, len: 1, ..PAGE }, &file));
        assert_eq!([memory.unmap(rest + 1..rest + 2), map(rest + 1), map(1)], [Err(ENOSPC); 3]);
        assert_eq!(memory.get::<[u8; 3]>(rest), Ok([0; 3]), "a refusal closed something");
        // None of these leaves more windows than there are now.
        assert_eq!([memory.unmap(rest..rest + 1), map(0), memory.unmap(0..1), map(1)], [Ok(()); 4]);
        assert_eq!(lock(&memory.0).windows.len(), MOST_WINDOWS);
    }

    #[test]
    fn a_file_that_keeps_growing_takes_only_so_many_mappings() {
        let (memory, file) = GuestMemory::flat(4096);
        let grow = |page: u64| {
            file.set_len(4096 + page).unwrap();
            errno(memory.map(Window { address: page << 12, ..PAGE }, &file))
        };
        (1..MOST_FILES as u64).for_each(|page| grow(page).unwrap());
        assert_eq!(grow(MOST_FILES as u64), Err(ENOSPC));
        memory.unmap(0..4096).unwrap();
        assert_eq!(grow(MOST_FILES as u64), Ok(()));
    }

    #[test]
    fn thousands_of_windows_share_one_mapping() {
        let (memory, file) = GuestMemory::flat(4096);
        (1..5000)
            .for_each(|page| memory.map(Window { address: page << 12, ..PAGE }, &file).unwrap());
        let mappings = Vec::from_iter(lock(&memory.0).files.values().map(Weak::strong_count));
        assert_eq!(mappings, [5000]);
    }

    #[test]
    fn a_coherent_atomic_loses_no_update_of_another_mapping() {
        const ADDS: u64 = 20_000;
        let ((device, file), cpu) = (GuestMemory::flat(4096), GuestMemory::default());
        cpu.map(PAGE, &file).unwrap();
        cpu.set_bus_master(true);
        std::thread::scope(|scope| {
            for side in [&device, &cpu] {
                let add = move |_| _ = side.atomic(8, Atomic::FetchAdd(1), true);
                scope.spawn(move || (0..ADDS).for_each(add));
            }
        });
        assert_eq!(device.get(8), Ok(2 * ADDS));
        assert_eq!(device.atomic(4, Atomic::FetchAdd(1), true), Err(DmaFault));
    }
}
