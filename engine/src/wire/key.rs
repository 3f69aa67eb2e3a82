//! A packed key. `docs/formats.md` defines the bytes.

use bellpull_base::record::{Format, Reader, Writer};

use super::MAX_DEVICES;
use crate::Result;
use crate::verbs::{Access, Remote};

const FORMAT: Format = Format { kind: 2, version: 1, name: "key" };

const DEVICE_MEMORY: u32 = 1 << 0;
const SHARED: u32 = 1 << 1;
const CPU_ATOMICS: u32 = 1 << 2;
const LOCKED: u32 = 1 << 3;
const MULTIPLEXED: u32 = 1 << 4;
/// Where [`Key::avoided`] starts among the flags.
const AVOIDED: u32 = 8;

/// All that a peer learns of a grant: an rkey and an address for each device, and how to use them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    /// The incarnation of the engine that granted the key.
    pub owner: u64,
    /// The grant's name. It is random, so only a peer that was given the key can ask about it.
    pub grant: u64,
    pub len: usize,
    pub access: Access,
    /// The memory is a dma-buf.
    pub device_memory: bool,
    /// The owner lets processes on its host map the memory.
    pub shared: bool,
    /// The owner serves any number of mappings over one Unix connection.
    pub multiplexed: bool,
    /// The owner's device is atomic against CPUs, so a peer that maps the memory may use its CPU's
    /// atomics.
    pub cpu_atomics: bool,
    /// Accumulates take a lock.
    pub locked: bool,
    /// A bit for each of the owner's devices that transfers should leave to the others.
    pub avoided: u8,
    /// The lock's address and rkey on the first device, if the key has the rights to accumulate.
    pub lock: Option<Remote>,
    /// The address of the first byte, and the rkey, on each of the owner's devices. There is at
    /// least one.
    pub entries: Vec<Remote>,
}

impl Key {
    /// A key to host memory on one device, with no flag and no lock.
    pub fn plain(owner: u64, grant: u64, len: usize, access: Access, first: Remote) -> Self {
        Self {
            owner,
            grant,
            len,
            access,
            device_memory: false,
            shared: false,
            multiplexed: false,
            cpu_atomics: false,
            locked: false,
            avoided: 0,
            lock: None,
            entries: vec![first],
        }
    }

    /// Whether writes through the key may be placed out of order with others on one queue pair.
    pub fn is_relaxed(&self) -> bool {
        self.device_memory || self.access.contains(Access::RELAXED_ORDERING)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let flags = [
            (self.device_memory, DEVICE_MEMORY),
            (self.shared, SHARED),
            (self.cpu_atomics, CPU_ATOMICS),
            (self.locked, LOCKED),
            (self.multiplexed, MULTIPLEXED),
        ];
        let flags: u32 = flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum();
        let flags = flags | u32::from(self.avoided) << AVOIDED;
        let mut out = Writer::new(FORMAT, self.owner);
        out.put(self.grant.to_le_bytes()).put(self.len.to_le_bytes());
        out.put(self.access.bits().to_le_bytes()).put(flags.to_le_bytes());
        out.put([self.entries.len() as u8, self.lock.is_some().into()]);
        for remote in self.entries.iter().chain(&self.lock) {
            out.put(remote.address.to_le_bytes()).put(remote.key.to_le_bytes());
        }
        out.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(FORMAT, bytes)?;
        let grant = u64::from_le_bytes(from.take()?);
        let len = usize::from_le_bytes(from.take()?);
        let access = Access::from_bits(u32::from_le_bytes(from.take()?));
        let flags = u32::from_le_bytes(from.take()?);
        let [devices, has_lock] = from.take()?;
        if !(1..=MAX_DEVICES).contains(&devices.into()) {
            return Err(from.bad("count of devices"));
        }
        let mut remote = || {
            let address = u64::from_le_bytes(from.take()?);
            Result::Ok(Remote { address, key: u32::from_le_bytes(from.take()?) })
        };
        let entries = (0..devices).map(|_| remote()).collect::<Result<Vec<_>>>()?;
        let lock = (has_lock != 0).then(remote).transpose()?;
        let fits = |entry: &Remote| entry.address.checked_add(len as u64).is_some();
        if !(1..=isize::MAX as usize).contains(&len) || !entries.iter().all(fits) {
            return Err(from.bad("length"));
        }
        let words = entries[0].address | len as u64 | lock.map_or(0, |lock| lock.address);
        if access.contains(Access::ATOMIC) && !words.is_multiple_of(8) {
            return Err(from.bad("alignment"));
        }
        Ok(Self {
            owner: from.incarnation,
            grant,
            len,
            access,
            device_memory: flags & DEVICE_MEMORY != 0,
            shared: flags & SHARED != 0,
            multiplexed: flags & MULTIPLEXED != 0,
            cpu_atomics: flags & CPU_ATOMICS != 0,
            locked: flags & LOCKED != 0,
            avoided: (flags >> AVOIDED) as u8,
            lock,
            entries,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Key {
        Key {
            owner: 9,
            grant: 7,
            len: 4096,
            access: Access::READ | Access::WRITE | Access::ATOMIC,
            device_memory: false,
            shared: true,
            multiplexed: false,
            cpu_atomics: false,
            locked: true,
            avoided: 0,
            lock: Some(Remote { address: 0x2000, key: 0x22 }),
            entries: vec![Remote { address: 0x1000, key: 0x11 }],
        }
    }

    /// Users keep these bytes, so they must open in every release.
    #[test]
    fn version_1_is_frozen() {
        let stored = b"BP\x02\x01\x46\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\
            \x0e\0\0\0\x0a\0\0\0\x01\x01\0\x10\0\0\0\0\0\0\x11\0\0\0\0\x20\0\0\0\0\0\0\
            \x22\0\0\0\x19\x2f\x9e\x85";
        assert_eq!(sample().to_bytes(), stored);
        assert_eq!(Key::from_bytes(stored).unwrap(), sample());

        let key = Key { avoided: 0x82, ..sample() };
        assert_eq!(key.to_bytes()[36..40], [0x0a, 0x82, 0, 0]);
        assert_eq!(Key::from_bytes(&key.to_bytes()).unwrap(), key);
    }

    #[test]
    fn a_sealed_key_that_makes_no_sense_is_refused() {
        let at = |address| vec![Remote { address, key: 1 }];
        for key in [
            Key { len: 0, ..sample() },
            Key { len: usize::MAX - 7, entries: at(0), ..sample() },
            Key { len: 12, ..sample() },
            Key { entries: at(4), ..sample() },
            Key { entries: at(u64::MAX - 7), ..sample() },
            Key { entries: Vec::new(), ..sample() },
        ] {
            let error = Key::from_bytes(&key.to_bytes()).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::Malformed, "{key:?}");
        }
    }
}
