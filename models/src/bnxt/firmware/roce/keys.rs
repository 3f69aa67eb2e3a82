//! Memory keys. One is allocated and then registered, by a command or by a WQE, or has both done at
//! once.

use bellpull_hw_specs::bnxt::RESERVED_LKEY;
use bellpull_hw_specs::bnxt::rcfw::{
    AllocateMrw, DeallocateKey, RegisterMr, mr_access, mrw_access, mrw_type, register_flag,
};

use crate::bnxt::firmware::objects::{Budget, Charge, Objects};
use crate::bnxt::firmware::{Card, Result};
use crate::bnxt::pbl::{LOG_TABLE_SIZE, Pbl};
use crate::bnxt::{MAX_MR_SIZE, fast_keys};
use crate::nic::{Cause, Key, Permissions, Translation};

/// A key's index lies above its variant.
const INDEX_SHIFT: u32 = 8;

#[derive(Debug)]
enum Use {
    /// A region that waits for its command.
    Unregistered,
    /// Its pages are paid for, whether a command has listed them or WQEs will.
    Region { _charge: Charge },
    /// It can never be bound. Linux 6.1 makes one for each of its domains, and never uses it.
    Window,
}

#[derive(Debug)]
pub(super) struct Keys {
    card: Card,
    by_index: Objects<Use>,
}

impl Keys {
    pub(super) fn new(card: &Card) -> Self {
        let indices = 1..=(RESERVED_LKEY >> INDEX_SHIFT) - 1;
        Self { card: card.clone(), by_index: Objects::new("key", indices, card.limits().keys) }
    }

    pub(super) fn allocate(&mut self, command: AllocateMrw, budget: &Budget) -> Result<u32> {
        let kind = command.mrw_flags;
        let is_fast = kind == mrw_type::PMR && command.access & mrw_access::CONSUMER_OWNED_KEY != 0;
        let purpose = match kind {
            _ if is_fast => Use::Region { _charge: budget.charge_pages(fast_keys::MAX_PAGES)? },
            mrw_type::MR | mrw_type::PMR => Use::Unregistered,
            ..=mrw_type::MW_TYPE2B => Use::Window,
            _ => return Err(Cause::BadParameter.because(format_args!("{kind} is no kind of key"))),
        };
        let index = self.by_index.add(purpose)?;
        let key = Key { is_fast, pdn: command.pd_id.get(), ..Key::default() };
        self.card.slot.nic.keys_mut().insert(index, key);
        Ok(index << INDEX_SHIFT)
    }

    pub(super) fn register(&mut self, command: RegisterMr, budget: &Budget) -> Result<u32> {
        let (nic, named, flags) = (&self.card.slot.nic, command.key.get(), command.flags.get());
        let (index, pdn) = if flags & register_flag::ALLOC_MR != 0 {
            Cause::Unsupported.unless(self.card.generation.is_p7, "a Thor allocates keys first")?;
            (self.by_index.free_id()?, named)
        } else {
            let waits = matches!(self.by_index.get(named >> INDEX_SHIFT)?, Use::Unregistered);
            let pdn = nic.keys().get(named).filter(|_| waits).map(|key| key.pdn);
            let taken = || Cause::WrongState.because(format_args!("{named:#x} awaits no pages"));
            (named >> INDEX_SHIFT, pdn.ok_or_else(taken)?)
        };

        let is_zero_based = command.access & mr_access::ZERO_BASED != 0;
        Cause::Unsupported.unless(!is_zero_based, "zero-based regions are not modelled")?;
        let relaxed = flags & register_flag::ENABLE_RO != 0;
        let permissions = Permissions { relaxed, ..fast_keys::permissions(command.access) };
        nic.approve(permissions)?;
        let (translation, _charge) = translation(command, budget)?;
        let (start, len) = (command.va.get(), command.mr_size.get());
        let key =
            Key { is_valid: true, pdn, permissions, start, len, translation, ..Key::default() };
        nic.keys_mut().insert(index, key);
        self.by_index.insert(index, Use::Region { _charge });
        Ok(index << INDEX_SHIFT)
    }

    /// The driver names a fast key as it was allocated, so the variant does not count.
    pub(super) fn deallocate(&mut self, command: DeallocateKey) -> Result<()> {
        let index = command.key.get() >> INDEX_SHIFT;
        self.by_index.remove(index)?;
        self.card.slot.nic.keys_mut().remove(index);
        Ok(())
    }
}

fn translation(command: RegisterMr, budget: &Budget) -> Result<(Translation, Charge)> {
    let (root, start, len) = (command.pbl.get(), command.va.get(), command.mr_size.get());
    let (levels, log_page_size) = (command.log2_pg_size_lvl & 3, command.log2_pg_size_lvl >> 2);
    // This is how `bnxt_re_get_dma_mr` asks for all bus addresses.
    if (root, levels, start, len) == (0, 0, 0, u64::MAX) {
        return Ok((Translation::Physical, budget.charge(0)?));
    }
    let fits = (1..=MAX_MR_SIZE).contains(&len) && start.checked_add(len - 1).is_some();
    Cause::BadParameter.unless(fits, format_args!("no region has {len} bytes at {start:#x}"))?;
    let has_small_tables = u32::from(command.log2_pbl_pg_size.get()) == LOG_TABLE_SIZE;
    Cause::Unsupported.unless(has_small_tables, "its tables are not of 4 KiB")?;
    let pbl = Pbl { root, levels, log_page_size: log_page_size.into(), is_flagged: true };
    budget.list(pbl, start, len).map(|(list, charge)| (Translation::Pages(list), charge))
}
