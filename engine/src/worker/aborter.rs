//! Cutting a peer off from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::control::{Inbox, Notice};
use crate::holders::Holder;
use crate::{PeerId, Result};

/// Lets the engine's thread fail the queue pairs of a peer that sits on an accumulate lock, while
/// their worker is busy elsewhere.
pub(super) struct QpAborter {
    abort: Box<dyn Fn() -> Result<()> + Send + Sync>,
    has_aborted: AtomicBool,
    inbox: Arc<Inbox>,
    peer: PeerId,
}

impl QpAborter {
    /// `inbox` is told about `peer` after `abort` has been called.
    pub fn new(
        abort: impl Fn() -> Result<()> + Send + Sync + 'static,
        inbox: &Arc<Inbox>,
        peer: PeerId,
    ) -> Self {
        Self { abort: Box::new(abort), has_aborted: false.into(), inbox: inbox.clone(), peer }
    }

    pub fn has_aborted(&self) -> bool {
        self.has_aborted.load(Ordering::Acquire)
    }
}

impl Holder for QpAborter {
    fn cut_off(&self) -> bool {
        self.has_aborted.store(true, Ordering::Release);
        let aborted = (self.abort)();
        self.inbox.tell(Notice::Channel(self.peer));
        aborted.inspect_err(|error| crate::log!(ERROR, %error, "cannot cut a peer off")).is_ok()
    }
}
