//! The send entries that change a key: fast registration, and local invalidation.

use bellpull_hw_specs::bnxt::rcfw::mr_access;
use bellpull_hw_specs::bnxt::{FrPmrHdr, LocalInvalidateHdr, wqe_type};
use bellpull_roce::Rights;
use zerocopy::{FromBytes, transmute};

use super::KERNEL_DPI;
use super::pbl::{LOG_TABLE_SIZE, Pbl, TABLE_ENTRIES};
use super::qp::Context;
use crate::nic::{Cause, GuestKeys, Holder, Key, Permissions, Refused, Translation};

/// The most pages that one entry registers, as in Linux.
pub(super) const MAX_PAGES: u64 = TABLE_ENTRIES;

/// What the bits of [`mr_access`] allow.
pub(super) fn permissions(access: u8) -> Permissions {
    let allows = |bit| access & bit != 0;
    let remote = Rights {
        read: allows(mr_access::REMOTE_READ),
        write: allows(mr_access::REMOTE_WRITE),
        atomic: allows(mr_access::REMOTE_ATOMIC),
    };
    Permissions { local_write: allows(mr_access::LOCAL_WRITE), remote, relaxed: false }
}

/// Carries out an entry of either kind.
pub(super) fn change(
    qp: &Context,
    entry: &[u8],
    keys: &mut GuestKeys,
    by: Holder,
) -> Result<(), Refused> {
    Cause::Unsupported.unless(qp.fast_keys, "the queue pair was not made for that")?;
    let entry = FrPmrHdr::read_from_bytes(entry).expect("the parser keeps the whole header");
    if entry.wqe_type == wqe_type::FR_PMR {
        Cause::Unsupported.unless(qp.dpi == KERNEL_DPI, "only the kernel may name pages")?;
        return register(entry, keys, by);
    }
    let LocalInvalidateHdr { inv_l_key, .. } = transmute!(entry);
    keys.invalidate(by, inv_l_key.get()).map_err(|_| no_such_key(inv_l_key.get()))
}

fn no_such_key(key: u32) -> Refused {
    Cause::NoSuchObject.because(format_args!("{key:#x} is no fast key of its protection domain"))
}

fn register(entry: FrPmrHdr, keys: &mut GuestKeys, by: Holder) -> Result<(), Refused> {
    let (name, start, [a, b, c, d, e]) = (entry.l_key.get(), entry.va.get(), entry.length);
    let len = u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]);
    let (page_size, table) = (entry.zero_based_page_size_log, entry.numlevels_pbl_page_size_log);
    let is_plain = page_size >> 5 == 0 && table & 0x1f == 0;
    Cause::Unsupported.unless(is_plain, "it is zero-based, or has tables of over 4 KiB")?;
    let pbl = Pbl {
        root: entry.pblptr.get(),
        levels: table >> 6,
        log_page_size: LOG_TABLE_SIZE + u32::from(page_size),
        is_flagged: true,
    };
    let count = pbl.pages(start, len)?;
    Cause::BadParameter.unless(count <= MAX_PAGES, format_args!("{count} pages are too many"))?;
    let translation = Translation::Pages(pbl.read(keys.memory(), count)?);

    let key = keys.get_mut(name).filter(|key| key.is_fast && key.pdn == by.pdn);
    let key = key.ok_or_else(|| no_such_key(name))?;
    Cause::WrongState.unless(!key.is_valid, format_args!("{name:#x} has not been invalidated"))?;
    let (variant, permissions) = (name as u8, permissions(entry.access_cntl));
    *key = Key { variant, is_valid: true, permissions, start, len, translation, ..*key };
    Ok(())
}
