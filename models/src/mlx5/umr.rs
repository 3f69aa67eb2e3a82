//! User-mode memory registration (UMR): the send entry that changes a key. Linux registers nearly
//! all memory by it, and invalidates keys by it too.

use bellpull_hw_specs::mlx5::ifc::{Field, mkc, mkey_mask, umr_ctrl_seg};
use bellpull_hw_specs::mlx5::{DataSeg, SEGMENT};
use bellpull_roce::{Access, DmaTarget, Status};
use zerocopy::big_endian::U32;

use super::wqe::{self, Flaw, require, take};
use crate::nic::{GuestKeys, Holder, Key, Translation};

/// The smallest page has 4 KiB.
pub(super) const LOG_PAGE: u32 = 12;
/// Page lists are measured in octwords, of 16 bytes.
pub(super) const PAGES_PER_OCTWORD: usize = 2;
/// Stands for an entry of zeroes, by which Linux takes a page away. No memory is there.
const NOWHERE: u64 = u64::MAX;

/// Where an entry of a key's page list leads. An empty one must not lead to the guest's first page.
pub(super) fn bus_address(entry: u64) -> u64 {
    if entry == 0 { NOWHERE } else { entry }
}

/// The addresses in a page list, without the flags in their low bits.
pub(super) fn pages(list: &[u8]) -> impl ExactSizeIterator<Item = u64> {
    list.as_chunks().0.iter().map(|&entry| u64::from_be_bytes(entry) >> LOG_PAGE << LOG_PAGE)
}

/// Gives a key those fields of an [`mkc`] that `mask` names, or none if one is wrong.
pub(super) fn apply(context: &[u8], mask: u64, key: &mut Key) -> Result<(), &'static str> {
    let names = |bit| mask & bit != 0;
    if let (true, Translation::Pages(pages)) = (names(mkey_mask::PAGE_SIZE), &mut key.translation) {
        let log = mkc::LOG_PAGE_SIZE.get(context);
        if log < LOG_PAGE || pages.set_log_page_size(log).is_err() {
            return Err("its pages are smaller than 4 KiB");
        }
    }
    let flags: [(_, Field, _); 6] = [
        (mkey_mask::EN_RINVAL, mkc::EN_RINVAL, &mut key.is_fast),
        (mkey_mask::LW, mkc::LW, &mut key.permissions.local_write),
        (mkey_mask::RR, mkc::RR, &mut key.permissions.remote.read),
        (mkey_mask::RW, mkc::RW, &mut key.permissions.remote.write),
        (mkey_mask::A, mkc::A, &mut key.permissions.remote.atomic),
        (
            mkey_mask::RELAXED_ORDERING_WRITE,
            mkc::RELAXED_ORDERING_WRITE,
            &mut key.permissions.relaxed,
        ),
    ];
    for (_, field, flag) in flags.into_iter().filter(|&(bit, ..)| names(bit)) {
        *flag = field.is_set(context);
    }
    if names(mkey_mask::START_ADDR) {
        key.start = mkc::START_ADDR.get64(context);
    }
    if names(mkey_mask::LEN) {
        key.len = if mkc::LENGTH64.is_set(context) { u64::MAX } else { mkc::LEN.get64(context) };
    }
    if names(mkey_mask::PD) {
        key.pdn = mkc::PD.get(context);
    }
    if names(mkey_mask::KEY) {
        key.variant = mkc::MKEY_7_0.get(context) as u8;
    }
    if names(mkey_mask::FREE) {
        key.is_valid = !mkc::FREE.is_set(context);
    }
    Ok(())
}

/// Carries out an entry, given as its key and all that follows its control segment.
pub(super) fn execute(mut entry: &[u8], keys: &mut GuestKeys, by: Holder) -> Result<(), Flaw> {
    let rest = &mut entry;
    let name = take::<U32>(rest)?.get();
    let control = &take::<[u8; umr_ctrl_seg::SIZE]>(rest)?;
    let context = take::<[u8; mkc::SIZE]>(rest)?;
    let list = page_list(control, rest, keys, by)?;
    let octwords_in = match umr_ctrl_seg::TRANSLATION_OFFSET_EN.is_set(control) {
        true => {
            umr_ctrl_seg::XLT_OFFSET_47_16.get64(control) << 16
                | umr_ctrl_seg::XLT_OFFSET.get64(control)
        }
        false => 0,
    };
    let first = octwords_in as usize * PAGES_PER_OCTWORD;

    let refused = |reason| (Status::LocalQpOperation, reason);
    let key = keys.get_mut(name).ok_or(refused("its key does not exist"))?;
    let Translation::Pages(held) = &key.translation else {
        return Err(refused("its key has no page list"));
    };
    let (forbidden, reason) = match key.is_valid {
        true => (umr_ctrl_seg::FAIL_UNLESS_FREE, "its key has not been invalidated"),
        false => (umr_ctrl_seg::FAIL_IF_FREE, "its key is free"),
    };
    require(!forbidden.is_set(control), reason)?;
    // A list is padded to 64 bytes, which the key need have no room for.
    let room = held.addresses.len().next_multiple_of(8);
    require(first + pages(&list).len() <= room, "its page list is longer than the key's")?;

    apply(&context, umr_ctrl_seg::MKEY_MASK.get64(control), key).map_err(refused)?;
    if let Translation::Pages(held) = &mut key.translation {
        for (held, page) in held.addresses.iter_mut().skip(first).zip(pages(&list)) {
            *held = bus_address(page);
        }
    }
    Ok(())
}

/// Reads an entry's page list, from the `rest` of it or from where that leads.
fn page_list(
    control: &[u8],
    rest: &mut &[u8],
    keys: &GuestKeys,
    by: Holder,
) -> Result<Vec<u8>, Flaw> {
    let mut list = vec![0; umr_ctrl_seg::XLT_OCTOWORDS.get(control) as usize * SEGMENT];
    if umr_ctrl_seg::INLINE.is_set(control) {
        // Linux leaves the padding out.
        list.iter_mut().zip(*rest).for_each(|(to, byte)| *to = *byte);
    } else if !list.is_empty() {
        let source = wqe::sge(take::<DataSeg>(rest)?);
        require(list.len() <= source.len as usize, "its data segment is shorter than its list")?;
        let target =
            DmaTarget { address: source.address, key: source.key, access: Access::LocalRead };
        let denied = (Status::LocalProtection, "its page list cannot be read");
        keys.read(by, target, &mut list).map_err(|_| denied)?;
    }
    Ok(list)
}
