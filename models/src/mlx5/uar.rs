//! User access regions: the pages of registers through which a process rings doorbells.

use std::collections::BTreeMap;

use bellpull_hw_specs::mlx5::{
    BF_OFFSET, CQ_DOORBELL, NON_FP_BFREGS_PER_UAR, attr, method, object, uar_type,
};
use nix::errno::Errno::{EINVAL, ENOMEM, EOPNOTSUPP};

use super::Mlx5;
use super::qp::Qp;
use super::wqe::Control;
use crate::nic::Nic;
use crate::quota::Allocation;
use crate::user::{Result, decline, page_size, refuse, require};
use crate::uverbs::{Bundle, File, Method, Spec, Store};

/// Both halves of a BlueFlame register, in bytes.
pub(super) const BF_REG_SIZE: usize = 512;

const BF_END: usize = BF_OFFSET + NON_FP_BFREGS_PER_UAR * BF_REG_SIZE;

/// How many UARs one context may hold.
const MOST_UARS: u64 = 1 << 12;

pub(super) const METHODS: &[Method<Mlx5>] = &[
    Method {
        object: object::UAR,
        method: method::UAR_OBJ_ALLOC,
        specs: &[
            Spec::object(attr::UAR_OBJ_ALLOC_HANDLE),
            Spec::input::<u64>(attr::UAR_OBJ_ALLOC_TYPE),
            Spec::output::<u32>(attr::UAR_OBJ_ALLOC_PAGE_ID),
            Spec::output::<u32>(attr::UAR_OBJ_ALLOC_MMAP_LENGTH),
            Spec::output::<u64>(attr::UAR_OBJ_ALLOC_MMAP_OFFSET),
        ],
        run: alloc,
    },
    Method {
        object: object::UAR,
        method: method::UAR_OBJ_DESTROY,
        specs: &[Spec::object(attr::UAR_OBJ_DESTROY_HANDLE)],
        run: destroy,
    },
];

#[derive(Debug)]
struct Uar {
    page_id: u32,
    write_combining: bool,
    _allocation: Allocation,
}

/// One context's UARs, by their offset in the node.
#[derive(Debug, Default)]
pub(super) struct Uars(BTreeMap<u64, Uar>);

impl Uars {
    pub(super) fn owns(&self, page_id: u32) -> bool {
        self.0.values().any(|uar| uar.page_id == page_id)
    }

    pub(super) fn mmap(&self, offset: u64, len: u64) -> Result<()> {
        let reason = "the mapping is not one of this context's UAR pages";
        require(self.0.contains_key(&offset) && len == page_size(), EINVAL, reason)
    }

    /// Decodes a store by the register that it hit.
    pub(super) fn stored(&self, nic: &Nic<Qp>, Store { offset, bytes }: Store<'_>) {
        const HALF: usize = BF_REG_SIZE / 2;
        let Some((start, uar)) = self.0.range(..=offset).next_back() else {
            return crate::log!(ERROR, "a store at {offset:#x} is in no UAR");
        };
        match ((offset - start) as usize, bytes.first_chunk::<8>()) {
            (CQ_DOORBELL, Some(&doorbell)) if bytes.len() == 8 => {
                let doorbell = u64::from_be_bytes(doorbell);
                nic.ring_cq(doorbell as u32, |cq| cq.arm(uar.page_id, (doorbell >> 32) as u32));
            }
            (register @ BF_OFFSET..BF_END, Some(doorbell)) => {
                let control = Control::of_doorbell(doorbell);
                // A process that mixes up its own UARs harms only itself, and is told so.
                let owns = |page| self.owns(page);
                nic.ring_sq(control.qpn(), owns, |qp| {
                    qp.ring(control, bytes)?;
                    if qp.context.uar != uar.page_id {
                        Err("it came through another UAR than the queue pair's")
                    } else if !register.is_multiple_of(HALF) || bytes.len() > HALF {
                        Err("it does not lie at the start of half a BlueFlame register, and in it")
                    } else if bytes.len() > 8 && !uar.write_combining {
                        Err("BlueFlame needs a write-combining UAR")
                    } else {
                        Ok(())
                    }
                });
            }
            (at, _) => crate::log!(
                ERROR,
                "a store of {} bytes at {at:#x} of a UAR is no doorbell",
                bytes.len()
            ),
        }
    }
}

/// Whether an offset in the node is among the send registers of a UAR.
pub(super) fn is_send_register(offset: u64) -> bool {
    (BF_OFFSET..BF_END).contains(&((offset % page_size()) as usize))
}

/// As `mlx5_entry_to_mmap_offset`: the index goes around a command byte, which starts at 9.
fn mmap_offset(index: u64) -> u64 {
    ((index >> 8) << 16 | 9 << 8 | index & 0xff) * page_size()
}

fn alloc(file: &mut File<Mlx5>, call: &mut Bundle<'_>) -> Result<()> {
    let (driver, context) = file.driver()?;
    let write_combining = match call.constant::<u32>(attr::UAR_OBJ_ALLOC_TYPE)?.into() {
        uar_type::BF if driver.blueflame => !driver.broken_blueflame,
        uar_type::NC => false,
        uar_type::BF => return Err(decline(EOPNOTSUPP, "the host has no write combining")),
        _ => return Err(refuse(EOPNOTSUPP, "the type of UAR is unknown")),
    };
    let uars = &mut context.uars.0;
    let index = (0..MOST_UARS).find(|&it| !uars.contains_key(&mmap_offset(it)));
    let index = index.ok_or_else(|| refuse(ENOMEM, "the context has too many UARs"))?;
    let (page_id, allocation) = driver.allocate_uar()?;
    uars.insert(mmap_offset(index), Uar { page_id, write_combining, _allocation: allocation });
    call.created(attr::UAR_OBJ_ALLOC_HANDLE, file.insert_vendor(object::UAR, index as u32));
    call.put(attr::UAR_OBJ_ALLOC_MMAP_OFFSET, &mmap_offset(index));
    call.put(attr::UAR_OBJ_ALLOC_PAGE_ID, &page_id);
    call.put(attr::UAR_OBJ_ALLOC_MMAP_LENGTH, &(page_size() as u32));
    Ok(())
}

fn destroy(file: &mut File<Mlx5>, call: &mut Bundle<'_>) -> Result<()> {
    let index = file.remove_vendor(call.object(attr::UAR_OBJ_DESTROY_HANDLE)?, object::UAR)?;
    file.driver()?.1.uars.0.remove(&mmap_offset(index.into()));
    Ok(())
}
