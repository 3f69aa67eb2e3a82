//! User access regions, the NIC's pages of doorbell registers, and the records that go with them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use bellpull_base::os::page_size;
use bellpull_base::{ErrorExt, error, log};
use bellpull_hw_specs::mlx5::{BF_OFFSET, CQ_DOORBELL, SEND_WQE_BB, attr, method, object};
use zerocopy::IntoBytes;

use crate::dump::Dump;
use crate::mmio::{Doorbells, barrier};
use crate::provider::Handle;
use crate::seam::Protection;
use crate::uverbs::{self, Call};
use crate::{Error, Result};

/// The size of a doorbell record, padded to a cache line.
pub(super) const RECORD: usize = 64;

/// Stores one big-endian word of a doorbell record, after every earlier access of this thread.
///
/// # Safety
///
/// `record` must point to a live record, and `word` be 0 or 1.
#[inline(always)]
pub(super) unsafe fn set_record(record: *mut u32, word: usize, value: u32) {
    // SAFETY: the caller's promise. The NIC only reads a record, so an atomic will do.
    unsafe { AtomicU32::from_ptr(record.add(word)) }.store(value.to_be(), Release);
}

/// The two words of a doorbell record.
///
/// # Safety
///
/// `record` must point to a live record.
pub(super) unsafe fn get_record(record: *mut u32) -> [u32; 2] {
    // SAFETY: the caller's promise.
    [0, 1].map(|word| u32::from_be(unsafe { AtomicU32::from_ptr(record.add(word)) }.load(Relaxed)))
}

#[derive(Debug)]
pub(super) struct Uar {
    /// The half of the send register that is next. Only the thread that owns a BlueFlame UAR uses
    /// it, and on a shared UAR it never changes.
    next: AtomicPtr<u64>,
    /// The size of a half, which is also the address bit that tells them apart. 0 without BlueFlame.
    half: usize,
    arm: AtomicPtr<u64>,
    // Declared before `object`, so that the page is unmapped before it is freed.
    doorbells: Doorbells,
    /// What queues call it.
    pub page_id: u32,
    _object: UarObject,
}

#[derive(Debug)]
struct UarObject {
    uverbs: Arc<uverbs::Context>,
    handle: Handle,
}

impl Uar {
    pub fn allocate(uverbs: &Arc<uverbs::Context>, kind: u64, half: usize) -> Result<Arc<Self>> {
        let (mut offset, mut len, mut page_id) = (0u64, 0u32, 0u32);
        let call = Call::new(object::UAR, method::UAR_OBJ_ALLOC)
            .object(attr::UAR_OBJ_ALLOC_HANDLE, 0)
            .input_value(attr::UAR_OBJ_ALLOC_TYPE, kind.as_bytes())
            .output(attr::UAR_OBJ_ALLOC_MMAP_OFFSET, offset.as_mut_bytes())
            .output(attr::UAR_OBJ_ALLOC_MMAP_LENGTH, len.as_mut_bytes())
            .output(attr::UAR_OBJ_ALLOC_PAGE_ID, page_id.as_mut_bytes());
        // SAFETY: the command gives the device no memory.
        let handle = unsafe { uverbs.call(call) }.map_err(|e| Error::os("allocate a UAR", e))?;
        let object = UarObject { uverbs: uverbs.clone(), handle };

        let page = uverbs.map(offset, (len as usize).max(page_size()), Protection::ReadWrite)?;
        let doorbells = Doorbells::new(page, offset, uverbs.observer());
        let alternates = half == 0 || (half.is_power_of_two() && half < BF_OFFSET);
        let send = doorbells.register(BF_OFFSET, (2 * half).max(8)).filter(|_| alternates);
        let (Some(send), Some(arm)) = (send, doorbells.register(CQ_DOORBELL, 8)) else {
            return Err(error!(
                DeviceFailed,
                "a BlueFlame register of 2 x {half} bytes is invalid"
            ));
        };
        let (next, arm) = (send.into(), arm.into());
        Ok(Arc::new(Self { next, half, arm, doorbells, page_id, _object: object }))
    }

    /// The most blocks that BlueFlame can carry.
    #[inline(always)]
    pub fn blueflame_blocks(&self) -> usize {
        self.half / SEND_WQE_BB
    }

    /// Rings with the first eight bytes of the last WQE. The NIC then fetches the WQEs.
    #[inline(always)]
    pub fn ring(&self, first: u64) {
        // SAFETY: either half of the register was checked at allocation.
        unsafe { self.doorbells.ring(self.begin(), first) };
        barrier::after_doorbell();
    }

    /// Rings with a whole WQE, which saves the NIC a read over PCIe.
    ///
    /// # Safety
    ///
    /// `blocks` must be from 1 to [`blueflame_blocks`](Self::blueflame_blocks), and `block` must
    /// give the address of each.
    #[inline(always)]
    pub unsafe fn blueflame(&self, blocks: usize, block: impl Fn(usize) -> *const u8) {
        // SAFETY: the WQE fits a half, which is aligned to its size.
        unsafe { self.doorbells.push(self.begin(), blocks, block) };
        barrier::after_doorbell();
    }

    /// The register for the next doorbell, once earlier stores are visible. The NIC may still be
    /// reading one half while the next doorbell comes, so they alternate.
    #[inline(always)]
    fn begin(&self) -> *mut u64 {
        let register = self.next.load(Relaxed);
        self.next.store(register.map_addr(|address| address ^ self.half), Relaxed);
        barrier::before_doorbell();
        register
    }

    /// Arms completion queue `number`, whose record must already hold `request`.
    pub fn arm(&self, request: u32, number: u32) {
        let value = u64::from(request) << 32 | u64::from(number);
        barrier::before_doorbell();
        // SAFETY: the register was checked at allocation.
        unsafe { self.doorbells.ring(self.arm.load(Relaxed), value.to_be()) };
        barrier::after_doorbell();
    }

    pub fn dump(&self, to: &mut Dump) {
        to.line(format_args!("UAR {}, BlueFlame for {} bytes", self.page_id, self.half));
    }
}

impl Drop for UarObject {
    fn drop(&mut self) {
        if self.uverbs.is_inherited() {
            return;
        }
        let call = Call::new(object::UAR, method::UAR_OBJ_DESTROY)
            .object(attr::UAR_OBJ_DESTROY_HANDLE, self.handle);
        // SAFETY: the command gives the device no memory.
        if let Err(cause) = unsafe { self.uverbs.call(call) } {
            log!(DEBUG, %cause, "a UAR stays allocated until the device is closed");
        }
    }
}
