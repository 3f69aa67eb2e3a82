//! What an rdma_cm link needs of its queue pair.

use std::sync::{Arc, Mutex};

use bellpull_base::log;
use bellpull_base::os::lock;

use super::{AbortHandle, Blueprint, Qp};
use crate::Result;
use crate::verbs::site::Site;

/// The right to abort a queue pair, which one [`Link`](crate::verbs::cm::Link) has at a time. The
/// link and the queue pair share it, and either can end it. So a link that outlives a reset cannot
/// abort the next connection.
#[derive(Clone, Debug, Default)]
pub(in crate::verbs) struct Lease(Arc<Mutex<Option<AbortHandle>>>);

impl Lease {
    /// Whether neither has ended it, and both still exist.
    pub fn is_valid(&self) -> bool {
        Arc::strong_count(&self.0) > 1 && lock(&self.0).is_some()
    }

    /// Ends it, and leaves the queue pair as it is.
    pub fn end(&self) {
        *lock(&self.0) = None;
    }

    /// Ends it, and aborts the queue pair if it was still valid.
    pub fn abort(&self) {
        let mut held = lock(&self.0);
        if let Some(Err(error)) = held.take().map(|handle| handle.abort()) {
            log!(DEBUG, %error, "cannot abort the queue pair of a link that has ended");
        }
    }
}

impl Qp {
    /// Gives an [unused](Self::check_unused) queue pair to a link.
    pub fn lend(&mut self) -> Lease {
        self.lease = Lease(Arc::new(Mutex::new(Some(self.abort_handle.clone()))));
        self.lease.clone()
    }

    /// Attaches it to the port that rdma_cm has chosen, which it can be while it is in INIT.
    pub fn move_to(&mut self, number: u8) -> Result<()> {
        let (device, mut options) = (self.domain.device(), self.blueprint.options.clone());
        options.path_settings.device_port = Some(number);
        let rights = options.access.rights();
        let mut site = Site::survey(device, &Blueprint { options, ..self.blueprint })?;
        site.settings.device_port = self.site.settings.device_port;
        site.endpoint.number = self.site.endpoint.number;
        device.control().init_qp(self.handle, number, site.partitions.initial_index(), rights)?;
        self.max_message = self.max_message.min(site.port.max_message);
        self.site = site;
        Ok(())
    }

    /// Whether a message has been polled since `before` receives of its own queue had ended.
    pub fn has_received_since(&self, before: u64) -> bool {
        self.failure.is_none() && (self.has_received_shared || self.receive.retired() > before)
    }
}
