//! Waiting for connection requests.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bellpull_base::{ErrorExt, error, log};

use super::{Link, Wait, address, refusal};
use crate::Result;
use crate::provider::cm::{CmEvent, CmId, Place};
use crate::verbs::Device;

/// Listens for rdma_cm's connection requests, on one device.
///
/// Dropping it rejects those that have not been taken. The links that it gave out live on.
#[derive(Debug)]
pub struct Listener {
    id: Box<dyn CmId>,
    local: SocketAddr,
    device: Device,
    /// Whether the connection manager has told of the device's removal.
    removed: bool,
}

impl Listener {
    /// Listens at one of the device's IP addresses, or with `0.0.0.0` or `[::]` at all of them.
    /// Port 0 takes a free one. The ports are rdma_cm's own, apart from TCP's.
    ///
    /// On a kernel device the unspecified address takes the port on the host's other devices too,
    /// and their requests are rejected. To serve several devices, bind each one's own address.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn bind(device: &Device, address: impl ToSocketAddrs) -> Result<Self> {
        address::first_that_works(address, |address| {
            let not_ours = || {
                error!(NotFound, "{} is not an address of {}", address.ip(), device.name())
                    .remedy("open the device that has it, as `cm::open_for` does")
            };
            if address.ip().is_multicast() {
                return Err(not_ours());
            }
            let mut id = device.create_cm_id()?;
            let listening = id.bind(address).and_then(|()| id.listen()).and_then(|()| id.route());
            let route = listening.map_err(|mut cause| {
                if address::is_not_ours(&cause) {
                    // The kernel says the same if the port is taken and either address is "any".
                    let mut any_port = address;
                    any_port.set_port(0);
                    if id.bind(any_port).is_err() {
                        return device.failure().unwrap_or_else(not_ours);
                    }
                    cause = io::Error::from_raw_os_error(libc::EADDRINUSE);
                }
                refusal(device, format_args!("listen at {address}"), cause)
            })?;
            // The kernel takes a loopback address for "any", which would open the port to the world.
            match route.place {
                Place::Port { .. } => {}
                Place::EveryDevice if address.ip().is_unspecified() => {}
                _ => return Err(not_ours()),
            }
            Ok(Self { id, local: route.local, device: device.clone(), removed: false })
        })
    }

    /// The address that it listens at.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Takes the next request, without waiting. It is a link that has yet to be
    /// [accepted](Link::accept) or [rejected](Link::reject).
    ///
    /// After any error but `DeviceFailed`, one request was rejected and the listener goes on.
    #[doc(alias("rdma_get_cm_event", "RDMA_CM_EVENT_CONNECT_REQUEST"))]
    pub fn poll(&mut self) -> Result<Option<Link>> {
        let failed = |cause| refusal(&self.device, "take a connection request", cause);
        while let Some(event) = self.id.next_event().map_err(failed)? {
            let CmEvent::Request(id, offer) = event else {
                self.removed |= matches!(event, CmEvent::DeviceRemoved);
                continue;
            };
            let route = id.route().map_err(failed)?;
            if let Place::Port { .. } = route.place {
                return Ok(Some(Link::requested(&self.device, id, route, offer)));
            }
            let (peer, local, device) = (route.peer, route.local, self.device.name());
            log!(WARN, %peer, %local, device, "rejecting a request that came to another device");
        }
        match self.removed {
            true => Err(error!(DeviceFailed, "{} was removed", self.device.name())),
            false => self.device.failure().map_or(Ok(None), Err),
        }
    }

    /// Takes the next request, sleeping for up to `timeout` until there is one.
    #[doc(alias = "rdma_get_request")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Link>> {
        let wait = Wait::new(timeout);
        loop {
            let request = self.poll()?;
            if request.is_some() || !wait.sleep(&*self.id)? {
                return Ok(request);
            }
        }
    }
}

impl AsFd for Listener {
    /// The descriptor that is readable when [`poll`](Self::poll) is worth calling. Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}
