//! Which UAR a queue gets.
//!
//! A card has a fixed number of UARs for all processes, and a virtual function can have few. So a
//! context takes one that all of its threads share, and a bounded number more for BlueFlame.

use std::sync::{Arc, Mutex, Weak};

use bellpull_base::os::lock;
use bellpull_base::{ErrorExt, log};
use bellpull_hw_specs::mlx5::{SEND_WQE_BB, uar_type};

use super::doorbell::Uar;
use crate::{ErrorKind, Result, uverbs};

/// The most BlueFlame UARs that one context holds. It is what rdma-core's default comes to.
const MAX_BLUEFLAME_UARS: usize = 8;

#[derive(Debug)]
pub(super) struct UarPool {
    uverbs: Arc<uverbs::Context>,
    /// The size of half a BlueFlame register, or 0 if BlueFlame is off.
    half: usize,
    shared: Mutex<Option<Arc<Uar>>>,
    /// A BlueFlame UAR goes back to the card with the completion queue that has it.
    blueflame: Mutex<Vec<Weak<Uar>>>,
}

impl UarPool {
    /// `blueflame_size` is that of a whole register. No UAR is taken until a queue needs one.
    pub fn new(uverbs: Arc<uverbs::Context>, blueflame_size: usize) -> Self {
        let (shared, blueflame) = Default::default();
        Self { uverbs, half: blueflame_size / 2, shared, blueflame }
    }

    /// The non-cached UAR. It takes only single stores, so any thread may use it without a lock.
    pub fn shared(&self) -> Result<Arc<Uar>> {
        let mut shared = lock(&self.shared);
        if let Some(uar) = &*shared {
            return Ok(uar.clone());
        }
        let uar = Uar::allocate(&self.uverbs, uar_type::NC, 0).map_err(|error| {
            if !matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN)) {
                return error;
            }
            error.with_kind(ErrorKind::Exhausted).remedy(format_args!(
                "the device has no doorbell page (UAR) left. Each process that uses it needs one, \
                 and takes up to {MAX_BLUEFLAME_UARS} more for BlueFlame: end some of those \
                 processes, or start them with BELLPULL_BLUEFLAME=0"
            ))
        })?;
        Ok(shared.insert(uar).clone())
    }

    /// A write-combining UAR for the queue pairs of one completion queue. They share a thread, so
    /// they can use BlueFlame on it without a lock. `None` if the host has no write combining, if
    /// this context has its fill of UARs, or if the card has none left.
    pub fn dedicated(&self) -> Option<Arc<Uar>> {
        let mut held = lock(&self.blueflame);
        held.retain(|uar| uar.strong_count() > 0);
        if self.half < SEND_WQE_BB || held.len() == MAX_BLUEFLAME_UARS {
            return None;
        }
        let uar = Uar::allocate(&self.uverbs, uar_type::BF, self.half)
            .inspect_err(|error| {
                log!(INFO, %error, "a completion queue goes without BlueFlame");
            })
            .ok()?;
        held.push(Arc::downgrade(&uar));
        Some(uar)
    }
}
