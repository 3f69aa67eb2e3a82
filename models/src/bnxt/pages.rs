//! The pages that a process may map, and the ioctl methods that hand them out.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bellpull_hw_specs::bnxt::{attr, method, object, page_type, toggle_mem};
use bellpull_providers::seam::Protection;
use nix::errno::Errno::{EFAULT, EINVAL, EOPNOTSUPP};
use nix::fcntl::{FallocateFlags, fallocate};
use zerocopy::{Immutable, IntoBytes};

use super::Bnxt;
use super::qp::Qp;
use crate::nic::Rings;
use crate::user::{Result, page_size, refuse, require};
use crate::uverbs::{Bundle, File, Method, Spec};

/// The pages of the node, by number. Linux fixes only the first, and hands out the others' offsets.
pub(super) const SHARED: u32 = 0;
pub(super) const DOORBELL: u32 = 3;
pub(super) const FIFO_REGISTERS: u32 = 4;
pub(super) const PACING_DATA: u32 = 5;
/// Completion queue `n` has its toggle `n` pages after this one.
pub(super) const TOGGLES: u32 = 6;
/// The same for shared receive queues, after those of all the completion queues.
pub(super) const SRQ_TOGGLES: u32 = TOGGLES + (1 << Qp::CQN_BITS);

pub(super) fn offset_of(page: u32) -> u64 {
    u64::from(page) * page_size()
}

/// The device's side of a page that the process reads.
#[derive(Debug)]
pub(super) struct Page {
    pub(super) node: Arc<std::fs::File>,
    pub(super) number: u32,
}

impl Page {
    pub(super) fn write(&self, at: usize, value: &(impl IntoBytes + Immutable)) {
        let offset = offset_of(self.number) + at as u64 % page_size();
        if let Err(error) = self.node.write_all_at(value.as_bytes(), offset) {
            crate::log!(ERROR, %error, "page {} of the node cannot be written", self.number);
        }
    }
}

/// Gives the memory back, and leaves zeroes for the next queue with the same number.
impl Drop for Page {
    fn drop(&mut self) {
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.node, hole, offset_of(self.number) as i64, page_size() as i64);
    }
}

/// How many objects of one context grant each page.
#[derive(Debug, Default)]
pub(super) struct Grants(HashMap<u32, u32>);

impl Grants {
    pub(super) fn add(&mut self, page: u32) {
        let count = self.0.entry(page).or_default();
        *count = count.saturating_add(1);
    }

    fn remove(&mut self, page: u32) {
        if let Some(count @ 2..) = self.0.remove(&page) {
            self.0.insert(page, count - 1);
        }
    }

    pub(super) fn mmap(&self, offset: u64, len: u64, protection: Protection) -> Result<()> {
        let page = u32::try_from(offset / page_size())
            .map_err(|_| refuse(EINVAL, "the offset is beyond every page"))?;
        let reason = "the mapping is not one of this context's pages";
        require(
            len == page_size() && (page == SHARED || self.0.contains_key(&page)),
            EINVAL,
            reason,
        )?;
        require(
            page < PACING_DATA || protection == Protection::Read,
            EFAULT,
            "the page is read-only",
        )
    }
}

pub(super) const METHODS: &[Method<Bnxt>] = &[
    Method {
        object: object::ALLOC_PAGE,
        method: method::ALLOC_PAGE,
        specs: &[
            Spec::object(attr::ALLOC_PAGE_HANDLE),
            Spec::input::<u64>(attr::ALLOC_PAGE_TYPE),
            Spec::output::<u64>(attr::ALLOC_PAGE_MMAP_OFFSET),
            Spec::output::<u32>(attr::ALLOC_PAGE_MMAP_LENGTH),
            Spec::output::<u32>(attr::ALLOC_PAGE_DPI),
        ],
        run: alloc_page,
    },
    Method {
        object: object::ALLOC_PAGE,
        method: method::DESTROY_PAGE,
        specs: &[Spec::object(attr::DESTROY_PAGE_HANDLE)],
        run: |file, call| {
            release(file, call.object(attr::DESTROY_PAGE_HANDLE)?, object::ALLOC_PAGE)
        },
    },
    Method { object: object::NOTIFY_DRV, method: method::NOTIFY_DRV, specs: &[], run: alert },
    Method {
        object: object::GET_TOGGLE_MEM,
        method: method::GET_TOGGLE_MEM,
        specs: &[
            Spec::object(attr::TOGGLE_MEM_HANDLE),
            Spec::input::<u64>(attr::TOGGLE_MEM_TYPE),
            Spec::input::<u32>(attr::TOGGLE_MEM_RES_ID),
            Spec::output::<u64>(attr::TOGGLE_MEM_MMAP_PAGE),
            Spec::output::<u32>(attr::TOGGLE_MEM_MMAP_OFFSET),
            Spec::output::<u32>(attr::TOGGLE_MEM_MMAP_LENGTH),
        ],
        run: get_toggle,
    },
    Method {
        object: object::GET_TOGGLE_MEM,
        method: method::RELEASE_TOGGLE_MEM,
        specs: &[Spec::object(attr::RELEASE_TOGGLE_MEM_HANDLE)],
        run: |file, call| {
            release(file, call.object(attr::RELEASE_TOGGLE_MEM_HANDLE)?, object::GET_TOGGLE_MEM)
        },
    },
];

/// Lets the process map a page, and returns the handle of the object that says so.
fn grant(file: &mut File<Bnxt>, page: u32, kind: u16) -> Result<u32> {
    file.driver()?.1.grants.add(page);
    Ok(file.insert_vendor(kind, page))
}

fn release(file: &mut File<Bnxt>, handle: i64, kind: u16) -> Result<()> {
    let page = file.remove_vendor(handle, kind)?;
    file.driver().map(|(_, context)| context.grants.remove(page))
}

fn alloc_page(file: &mut File<Bnxt>, call: &mut Bundle<'_>) -> Result<()> {
    let paced = file.driver()?.1.fifo.is_some();
    let page = match call.constant::<u32>(attr::ALLOC_PAGE_TYPE)?.into() {
        page_type::WC_PAGE => return Err(refuse(EINVAL, "the chip does not offer push")),
        page_type::DBR_BAR_PAGE if paced => FIFO_REGISTERS,
        page_type::DBR_PAGE if paced => PACING_DATA,
        _ => return Err(refuse(EOPNOTSUPP, "the type of page is unknown, or needs pacing")),
    };
    call.created(attr::ALLOC_PAGE_HANDLE, grant(file, page, object::ALLOC_PAGE)?);
    call.put(attr::ALLOC_PAGE_MMAP_OFFSET, &offset_of(page));
    call.put(attr::ALLOC_PAGE_MMAP_LENGTH, &(page_size() as u32));
    call.put(attr::ALLOC_PAGE_DPI, &0_u32);
    Ok(())
}

fn alert(file: &mut File<Bnxt>, _: &mut Bundle<'_>) -> Result<()> {
    file.driver().map(|(_, context)| context.fifo.iter().for_each(|fifo| fifo.drain()))
}

fn get_toggle(file: &mut File<Bnxt>, call: &mut Bundle<'_>) -> Result<()> {
    let dpi = file.driver()?.1.dpi;
    let (kind, id) =
        (call.constant::<u32>(attr::TOGGLE_MEM_TYPE)?, call.get(attr::TOGGLE_MEM_RES_ID)?);
    let page = match kind.into() {
        toggle_mem::CQ_TOGGLE_MEM => file
            .card
            .nic
            .query_cq(id, |cq| cq.context.toggle.page().filter(|_| cq.context.dpi == dpi)),
        toggle_mem::SRQ_TOGGLE_MEM => file.driver()?.1.srqs.get(id).map(|srq| srq.toggle_page()),
        _ => return Err(refuse(EOPNOTSUPP, "only CQs and SRQs have toggle pages")),
    };
    let page = page.flatten().ok_or_else(|| refuse(EINVAL, "no such queue has a toggle page"))?;
    call.created(attr::TOGGLE_MEM_HANDLE, grant(file, page, object::GET_TOGGLE_MEM)?);
    call.put(attr::TOGGLE_MEM_MMAP_PAGE, &offset_of(page));
    call.put(attr::TOGGLE_MEM_MMAP_LENGTH, &(page_size() as u32));
    call.put(attr::TOGGLE_MEM_MMAP_OFFSET, &0_u32);
    Ok(())
}
