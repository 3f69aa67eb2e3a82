//! Registered memory, which is the model's own process's or another's.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Weak};

use bellpull_base::racy::Word;
use bellpull_roce::{Access, Atomic, Denied, DmaTarget, Mr, MrTable};
use memmap2::MmapRaw;

use super::{Cause, Permissions, Refused};
use crate::user::{Process, Span};

/// What a memory key stands for.
#[derive(Debug)]
pub(crate) enum Memory {
    Pinned(Span),
    /// The device's own mapping of a dma-buf.
    Mapped(MmapRaw),
    /// Part of a memfd that stands for a dma-buf. Its "addresses" are offsets in the file.
    Memfd {
        file: Arc<File>,
        range: Range<u64>,
    },
}

/// Memory that is reached by system calls, and never by pointer.
enum Indirect<'a> {
    Process(&'a Process),
    Memfd(&'a File),
}

/// The keys to processes' memory, which the chip chooses. Its methods are those of [`MrTable`].
///
/// Nothing truly pins another process's pages. If it unmaps them, writes go unseen as they would
/// on a NIC, but what a NIC would still read is gone, and so reads are denied.
#[derive(Debug, Default)]
pub(super) struct Regions {
    mrs: MrTable,
    memory: HashMap<u32, Memory>,
    /// The keys that were registered with relaxed ordering.
    pub(super) relaxed: HashSet<u32>,
    /// The next registration gets the key that was freed last, as from `mlx5_ib`'s cache of keys.
    freed: Vec<u32>,
    /// By inode and whether it is writable, so that all keys to a memfd share one descriptor.
    memfds: HashMap<(u64, bool), Weak<File>>,
}

impl Regions {
    pub(super) fn insert(
        &mut self,
        pdn: u32,
        mut memory: Memory,
        iova: u64,
        Permissions { local_write, remote, relaxed }: Permissions,
    ) -> Result<u32, Refused> {
        let (base, len) = match &memory {
            Memory::Pinned(span) => (span.as_ptr(), span.len() as u64),
            Memory::Mapped(mapping) => (mapping.as_mut_ptr(), mapping.len() as u64),
            Memory::Memfd { range, .. } => {
                (std::ptr::without_provenance_mut(range.start as usize), range.end - range.start)
            }
        };
        let (write, atomic) = (local_write && remote.write, local_write && remote.atomic);
        let remote = bellpull_roce::Rights { write, atomic, ..remote };
        if let Memory::Memfd { file, .. } = &mut memory {
            self.memfds.retain(|_, file| file.strong_count() > 0);
            let name = (
                file.metadata().map_err(|error| Cause::Exhausted.because(error))?.ino(),
                local_write,
            );
            let known = self.memfds.entry(name).or_insert_with(|| Arc::downgrade(file));
            *file = known.upgrade().unwrap_or_else(|| file.clone());
        }
        let registration = Mr { domain: pdn, base, iova, len, local_write, remote };
        // SAFETY: the core pins or maps for writing whatever is registered with `local_write`. A
        // mapping is kept below for as long as its key, and for a pinned range the caller of
        // `Kernel::ioctl` answers until it deregisters. Indirect addresses are only
        // translated by the table, which is never asked to follow them.
        let key = unsafe {
            match self.freed.pop() {
                Some(key) => {
                    self.mrs.reissue(key, registration);
                    key
                }
                None => self
                    .mrs
                    .insert(registration)
                    .map_err(|error| Cause::Exhausted.because(error))?,
            }
        };
        self.memory.insert(key, memory);
        self.relaxed.extend(relaxed.then_some(key));
        Ok(key)
    }

    pub(super) fn remove(&mut self, key: u32) {
        self.freed.extend(self.mrs.remove(key).map(|_| key));
        self.memory.remove(&key);
        self.relaxed.remove(&key);
    }

    pub(super) fn check(&self, pdn: u32, target: DmaTarget, len: u32) -> Result<(), Denied> {
        self.mrs.check(pdn, target, len)
    }

    pub(super) fn read(&self, pdn: u32, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        let Some(memory) = self.indirect(target) else { return self.mrs.read(pdn, target, to) };
        let address = self.address(pdn, target, to.len())?;
        let is_read = match memory {
            Indirect::Process(process) => process.read(address, to).is_ok(),
            Indirect::Memfd(file) => file.read_exact_at(to, address).is_ok(),
        };
        if is_read { Ok(()) } else { Err(vanished(address)) }
    }

    pub(super) fn write(&self, pdn: u32, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        let Some(memory) = self.indirect(target) else { return self.mrs.write(pdn, target, from) };
        let address = self.address(pdn, target, from.len())?;
        match memory {
            Indirect::Process(process) => _ = process.write(address, from),
            Indirect::Memfd(file) => {
                // A write past the end would make the file longer.
                let fits = file.metadata().is_ok_and(|it| address + from.len() as u64 <= it.len());
                if !fits || file.write_all_at(from, address).is_err() {
                    return Err(vanished(address));
                }
            }
        }
        Ok(())
    }

    /// If `coherent`, it is atomic against the CPU too, unless the word is [`Indirect`].
    pub(super) fn atomic(
        &self,
        pdn: u32,
        target: DmaTarget,
        atomic: Atomic,
        coherent: bool,
    ) -> Result<u64, Denied> {
        if self.indirect(target).is_some() {
            let (target, mut word) = (DmaTarget { access: Access::RemoteAtomic, ..target }, [0; 8]);
            self.read(pdn, target, &mut word)?;
            let original = u64::from_ne_bytes(word);
            return self
                .write(pdn, target, &atomic.apply(original).to_ne_bytes())
                .map(|()| original);
        }
        if coherent {
            return self.mrs.atomic(pdn, target, atomic);
        }
        split_atomic(&self.mrs, pdn, target, atomic, trip_over_pcie)
    }

    fn indirect(&self, target: DmaTarget) -> Option<Indirect<'_>> {
        match self.memory.get(&target.key)? {
            Memory::Pinned(span) => span.process().map(Indirect::Process),
            Memory::Memfd { file, .. } => Some(Indirect::Memfd(file)),
            Memory::Mapped(_) => None,
        }
    }

    fn address(&self, pdn: u32, target: DmaTarget, len: usize) -> Result<u64, Denied> {
        self.mrs.translate(pdn, target, len as u64).map(|at| at.addr() as u64)
    }
}

/// Applies `atomic` as most NICs do, with a load and a store, and calls `between` in between. What
/// the CPU does to the word meanwhile is lost.
fn split_atomic(
    mrs: &MrTable,
    pdn: u32,
    target: DmaTarget,
    atomic: Atomic,
    between: impl FnOnce(),
) -> Result<u64, Denied> {
    let word = mrs.atomic_word(pdn, target)?;
    // SAFETY: the word is aligned, and lies within an MR that is mapped for writing.
    let original = unsafe { u64::load(word) };
    between();
    // SAFETY: as for the load. The MR cannot be removed while `mrs` is borrowed.
    unsafe { u64::store(word, atomic.apply(original)) };
    Ok(original)
}

/// What parts the two halves of an atomic. The CPU may do anything meanwhile.
pub(super) fn trip_over_pcie() {
    (0..16).for_each(|_| std::hint::spin_loop());
}

fn vanished(address: u64) -> Denied {
    crate::log!(
        ERROR,
        "the memory at {address:#x} was unmapped or cut off while it was registered"
    );
    Denied
}

#[cfg(test)]
mod tests {
    use bellpull_roce::Rights;

    use super::*;

    #[test]
    fn a_split_atomic_loses_the_cpus_update() {
        let mut word = 0u64;
        let base = (&raw mut word).cast();
        let mr = Mr { domain: 7, base, iova: 0, len: 8, local_write: true, remote: Rights::ALL };
        let mut mrs = MrTable::default();
        // SAFETY: `word` outlives the table, and is not borrowed until the last access is over.
        let key = unsafe { mrs.insert(mr) }.unwrap();
        let target = DmaTarget { address: 0, key, access: Access::RemoteAtomic };
        let cpu = || assert_eq!(mrs.atomic(7, target, Atomic::FetchAdd(100)), Ok(0));
        assert_eq!(split_atomic(&mrs, 7, target, Atomic::FetchAdd(1), cpu), Ok(0));
        assert_eq!(word, 1);
    }
}
