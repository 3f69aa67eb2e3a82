//! rdma_cm: connecting queue pairs by IP address and port, as other RDMA programs do.

mod address;
mod link;
mod listener;
mod rejection;
mod terms;

use std::io;
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, clock};

pub(crate) use self::address::{Way, look_up, way};
pub use self::link::Link;
pub use self::listener::Listener;
pub use self::terms::Terms;
use super::Device;
use crate::provider::cm::CmId;
use crate::{Error, ErrorKind, Result};

/// How often a wait looks for a removal of rxe, which wakes no id.
const LOOK_FOR_REMOVAL: Duration = Duration::from_secs(1);
/// How often an accepted link looks for a message ahead of the RTU, which wakes none either.
const LOOK_FOR_MESSAGE: Duration = Duration::from_millis(20);

/// A wait for an id's events.
struct Wait {
    start: Instant,
    timeout: Duration,
}

impl Wait {
    fn new(timeout: Duration) -> Self {
        Self { start: clock::now(), timeout }
    }

    /// Sleeps until there may be news, and for `at_most`. Returns false if the time is up.
    fn sleep(&self, id: &dyn CmId, at_most: Duration) -> Result<bool> {
        let left = self.timeout.saturating_sub(clock::since(self.start));
        if !left.is_zero() {
            id.sleep(left.min(at_most)).map_err(|cause| Error::os("wait for rdma_cm", cause))?;
        }
        Ok(!left.is_zero())
    }
}

/// The error for a call to the connection manager that failed in the attempt to `action`.
fn refusal(device: &Device, action: impl std::fmt::Display, cause: io::Error) -> Error {
    if let Some(failure) = device.failure() {
        return failure;
    }
    let error = Error::os(action, cause).about(device.name());
    match error.raw_os_error() {
        // The kernel takes an id apart when its device goes, and says this of what is left.
        Some(libc::ENXIO) => error.with_kind(ErrorKind::DeviceFailed),
        Some(libc::EACCES) => error.remedy(
            "ports below 1024 need CAP_NET_BIND_SERVICE, and the kernel refuses a listener or link \
             that was made before the process changed its user, or that has moved between threads \
             which were started before that",
        ),
        _ => error,
    }
}
