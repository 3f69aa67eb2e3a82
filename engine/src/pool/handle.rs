//! A pool's handle, and an allocation's bytes. `docs/formats.md` defines them.

use bellpull_base::record::{Format, Reader, Writer};
use bellpull_base::{ErrorExt, error};

use super::claims::{HOLDS, table_len};
use super::heap::GRAIN;
use crate::Result;

const HANDLE: Format = Format { kind: 7, version: 1, name: "pool handle" };
const TICKET: Format = Format { kind: 8, version: 1, name: "exported allocation" };

/// The kinds of memory. The rest of a handle is the kind's own.
const SEALED_MEMFD: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    pub pool: u64,
    /// The length and the inode of the memfd that goes with it.
    pub len: usize,
    pub inode: u64,
    /// Where the allocations end and the table of claims starts, if the memfd has one.
    pub table_at: Option<usize>,
}

/// All that names an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub pool: u64,
    pub serial: u64,
    pub offset: usize,
    pub len: usize,
}

impl Handle {
    pub fn to_bytes(self) -> Vec<u8> {
        let mut out = Writer::new(HANDLE, self.pool);
        out.put(SEALED_MEMFD.to_le_bytes());
        out.put(self.len.to_le_bytes()).put(self.inode.to_le_bytes());
        if let Some(at) = self.table_at {
            out.put(at.to_le_bytes());
        }
        out.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(HANDLE, bytes)?;
        let kind = u32::from_le_bytes(from.take()?);
        if kind != SEALED_MEMFD {
            return Err(error!(Unsupported, "the pool is of kind {kind}, which is unknown here")
                .remedy("upgrade Bellpull"));
        }
        let (len, inode) = (usize::from_le_bytes(from.take()?), u64::from_le_bytes(from.take()?));
        // The first release ends here. A later one that keeps its claims elsewhere can write 0.
        let table_at = from.take().ok().map(usize::from_le_bytes).filter(|&at| at != 0);
        let fits = |at: usize| at.is_multiple_of(GRAIN) && at <= len && table_len(at) <= len - at;
        if !table_at.is_none_or(fits) {
            return Err(from.bad("table"));
        }
        Ok(Self { pool: from.incarnation, len, inode, table_at })
    }
}

impl Ticket {
    pub fn to_bytes(self) -> Vec<u8> {
        let mut out = Writer::new(TICKET, self.pool);
        out.put(self.serial.to_le_bytes());
        out.put(self.offset.to_le_bytes()).put(self.len.to_le_bytes());
        out.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(TICKET, bytes)?;
        let serial = u64::from_le_bytes(from.take()?);
        let offset = usize::from_le_bytes(from.take()?);
        let len = usize::from_le_bytes(from.take()?);
        if serial >= HOLDS || len == 0 {
            return Err(from.bad("serial number or length"));
        }
        Ok(Self { pool: from.incarnation, serial, offset, len })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{ErrorKind, Pool};

    /// Users keep these bytes, so they must open in every release.
    #[test]
    fn version_1_is_frozen() {
        let handle = Handle { pool: 9, len: 1 << 20, inode: 0x1234, table_at: None };
        let stored = b"BP\x07\x01\x28\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0\0\0\x10\0\0\0\0\0\
            \x34\x12\0\0\0\0\0\0\x22\xc7\x71\xed";
        assert_eq!(handle.to_bytes(), stored);
        assert_eq!(Handle::from_bytes(stored).unwrap(), handle);

        let handle = Handle { table_at: Some(1 << 19), ..handle };
        let stored = b"BP\x07\x01\x30\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0\0\0\x10\0\0\0\0\0\
            \x34\x12\0\0\0\0\0\0\0\0\x08\0\0\0\0\0\x21\xc6\x36\xa5";
        assert_eq!(handle.to_bytes(), stored);
        assert_eq!(Handle::from_bytes(stored).unwrap(), handle);

        let ticket = Ticket { pool: 9, serial: 7, offset: 4096, len: 100 };
        let stored = b"BP\x08\x01\x2c\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\0\x10\0\0\
            \0\0\0\0\x64\0\0\0\0\0\0\0\x04\xfe\x81\xa1";
        assert_eq!(ticket.to_bytes(), stored);
        assert_eq!(Ticket::from_bytes(stored).unwrap(), ticket);
    }

    #[test]
    fn a_later_kind_of_memory_is_not_mistaken_for_damage() {
        let mut handle = Writer::new(HANDLE, 9);
        handle.put(2u32.to_le_bytes());
        let error = Handle::from_bytes(&handle.finish()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }

    fn edgy() -> impl Strategy<Value = u64> {
        prop_oneof![Just(0), 0..9000u64, HOLDS - 2..HOLDS + 2, u64::MAX - 9000..]
    }

    proptest! {
        #[test]
        fn no_ticket_reaches_outside_its_pool(serial in edgy(), offset in edgy(), len in edgy()) {
            let pool = Pool::new(4096).unwrap();
            let first = pool.allocate(1).unwrap();
            let honest = Ticket::from_bytes(&first.export().unwrap()).unwrap();
            let forged = Ticket { serial, offset: offset as usize, len: len as usize, ..honest };
            let fits = offset.checked_add(len).is_some_and(|end| end <= pool.capacity() as u64);
            let is_offered = serial == 0 && offset == 0;
            prop_assert_eq!(pool.open(&forged.to_bytes()).is_ok(), is_offered && len > 0 && fits);
        }

        #[test]
        fn no_handle_puts_the_table_outside_its_memfd(at in edgy(), scale in 0..8u32) {
            let pool = Pool::new(8192).unwrap();
            let (allocation, (handle, fd)) = (pool.allocate(1).unwrap(), pool.export().unwrap());
            let honest = Handle::from_bytes(&handle).unwrap();
            let forged = Handle { table_at: Some((at as usize) << scale), ..honest };
            match Pool::import(&forged.to_bytes(), fd) {
                Ok(imported) => {
                    prop_assert!(imported.capacity() <= honest.len);
                    let ticket = Ticket::from_bytes(&allocation.export().unwrap()).unwrap();
                    let last = Ticket { offset: imported.capacity() - 1, serial: 1, ..ticket };
                    prop_assert!(imported.open(&last.to_bytes()).is_err());
                }
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Malformed),
            }
        }
    }
}
