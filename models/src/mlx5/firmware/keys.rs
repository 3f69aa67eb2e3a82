//! The commands for memory keys. Most keys are made empty, and filled by a UMR entry.

use bellpull_hw_specs::mlx5::SEGMENT;
use bellpull_hw_specs::mlx5::ifc::{create_mkey_in, mkc, status};

use super::Card;
use super::command::{Command, Failure, Outcome, check, require};
use super::objects::Kind;
use crate::mlx5::umr::{self, LOG_PAGE, PAGES_PER_OCTWORD};
use crate::nic::{Key, PageList, Translation};

/// The access modes: bus addresses as they are, and a memory translation table.
const PHYSICAL: u32 = 0;
pub(super) const MTT: u32 = 1;

pub(super) fn create(card: &mut Card, command: Command<'_>, output: &mut [u8]) -> Outcome {
    let input = command.body(create_mkey_in::SIZE)?;
    let context = create_mkey_in::MEMORY_KEY_MKEY_ENTRY.of(input);
    card.objects.find(Kind::Pd, mkc::PD.get(context))?;
    check(!mkc::BSF_EN.is_set(context), "the card has no signature offload")?;
    let (mut key, mut octwords) = (Key::default(), 0);
    match mkc::ACCESS_MODE_4_2.get(context) << 2 | mkc::ACCESS_MODE_1_0.get(context) {
        PHYSICAL => {}
        MTT => {
            octwords = mkc::TRANSLATIONS_OCTWORD_SIZE.get(context) as usize;
            key.translation = Translation::Pages(given_pages(command, octwords)?);
        }
        mode => return Err(Failure::bad_parameter(format_args!("there is no access mode {mode}"))),
    }
    umr::apply(context, u64::MAX, &mut key).map_err(Failure::bad_parameter)?;
    if let (true, Translation::Pages(pages)) = (key.is_valid, &key.translation) {
        let is_whole = pages.holds(key.start % pages.page_size(), key.len);
        check(is_whole, "the page list is too short for the key's length")?;
    }

    let index = card.objects.create(Kind::Mkey, &[], octwords * SEGMENT, output)?;
    if let Translation::Pages(pages) = &mut key.translation {
        pages.addresses.resize(octwords * PAGES_PER_OCTWORD, 0);
        pages.addresses.iter_mut().for_each(|entry| *entry = umr::bus_address(*entry));
    }
    card.slot.nic.keys_mut().insert(index, key);
    Ok(())
}

/// The pages that come with the command, for a key that has `room` for so many octwords.
fn given_pages(command: Command<'_>, room: usize) -> Outcome<PageList> {
    let octwords = create_mkey_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE.get(command.input) as usize;
    check(octwords <= room, "the page list is longer than the key's")?;
    let list = create_mkey_in::KLM_PAS_MTT.of(command.input);
    let given = umr::pages(list).take(octwords * PAGES_PER_OCTWORD);
    Ok(PageList::new(LOG_PAGE, given.collect())?)
}

pub(super) fn destroy(card: &mut Card, index: u32) -> Outcome {
    card.objects.destroy(Kind::Mkey, index)?;
    card.slot.nic.keys_mut().remove(index);
    Ok(())
}

/// A UMR entry can move a key to another domain, so only the chip knows which domains have keys.
pub(super) fn destroy_domain(card: &mut Card, pdn: u32) -> Outcome {
    card.objects.find(Kind::Pd, pdn)?;
    let has_keys = card.slot.nic.keys().has_any_of(pdn);
    require(!has_keys, status::BAD_RES_STATE_ERR, format_args!("Pd {pdn:#x} still has a key"))?;
    card.objects.destroy(Kind::Pd, pdn)
}
