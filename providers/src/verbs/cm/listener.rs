//! Waiting for connection requests.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bellpull_base::{ErrorExt, error, log};

use super::{LOOK_FOR_REMOVAL, Link, Wait, address, refusal};
use crate::provider::cm::{CmEvent, CmId, Offer, Place};
use crate::verbs::Device;
use crate::{Error, ErrorKind, Result};

/// The most events that one poll takes, so that a stream of requests which it rejects cannot hold
/// it. It is the kernel's usual backlog: any that are left came during the call, and woke the
/// descriptor anew.
const MAX_EVENTS: usize = 1024;

/// Listens for rdma_cm's connection requests, on one device.
///
/// Dropping it rejects those that have not been taken. The links that it gave out live on.
#[derive(Debug)]
pub struct Listener {
    id: Box<dyn CmId>,
    local: SocketAddr,
    device: Device,
    /// Why no more requests will come, if the connection manager has told of that.
    failure: Option<Error>,
    has_warned: bool,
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
            let failed = |cause| refusal(device, format_args!("listen at {address}"), cause);
            let route = id.bind(address).and_then(|()| id.route()).map_err(|mut cause| {
                if address::is_not_ours(&cause) {
                    // The kernel says the same if the port is taken and either address is "any".
                    let mut any_port = address;
                    any_port.set_port(0);
                    if id.bind(any_port).is_err() {
                        return device.failure().unwrap_or_else(not_ours);
                    }
                    cause = io::Error::from_raw_os_error(libc::EADDRINUSE);
                }
                failed(cause)
            })?;
            // The kernel takes a loopback address for "any", which would open the port to the world.
            match route.place {
                Place::Port { .. } => {}
                Place::EveryDevice if address.ip().is_unspecified() => {}
                _ => return Err(not_ours()),
            }
            id.listen().map_err(failed)?;
            let (local, device) = (route.local, device.clone());
            Ok(Self { id, local, device, failure: None, has_warned: false })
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
    /// A request is not told if its client gives up: that shows when it is accepted. So answer it
    /// soon.
    ///
    /// After `Exhausted` the listener goes on, though a request may have been rejected. After any
    /// other error, drop it.
    #[doc(alias("rdma_get_cm_event", "RDMA_CM_EVENT_CONNECT_REQUEST"))]
    pub fn poll(&mut self) -> Result<Option<Link>> {
        for _ in 0..MAX_EVENTS {
            let Some(event) = self.id.next_event().map_err(|it| self.failed(it))? else { break };
            match event {
                CmEvent::Request(id, offer) => match self.take(id, offer) {
                    Ok(link) => return Ok(Some(link)),
                    Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                    Err(error) if self.has_warned => log!(DEBUG, %error, "rejecting a request"),
                    Err(error) => {
                        self.has_warned = true;
                        log!(WARN, %error, "rejecting a request; later ones are logged at DEBUG");
                    }
                },
                CmEvent::DeviceRemoved => {
                    self.failure = Some(error!(DeviceFailed, "{} was removed", self.device.name()));
                }
                CmEvent::AddressMoved => {
                    let moved = error!(
                        Unreachable,
                        "{} has moved, as its bond has failed over",
                        self.local.ip()
                    );
                    self.failure =
                        Some(moved.remedy("open the device that has it now, and bind again"));
                }
                _ => {}
            }
        }
        self.failure.clone().or_else(|| self.device.failure()).map_or(Ok(None), Err)
    }

    /// Makes a link of a request. An error rejects it.
    fn take(&self, id: io::Result<Box<dyn CmId>>, offer: Offer) -> Result<Link> {
        let id = id.map_err(|cause| self.failed(cause))?;
        let route = id.route().map_err(|cause| self.failed(cause))?;
        let Place::Port { .. } = route.place else {
            let (peer, local, device) = (route.peer, route.local, self.device.name());
            return Err(error!(Unreachable, "{peer} asks for {local}, which is not on {device}"));
        };
        Ok(Link::requested(&self.device, id, route, offer))
    }

    fn failed(&self, cause: io::Error) -> Error {
        refusal(&self.device, "take a connection request", cause)
    }

    /// Takes the next request, sleeping for up to `timeout` until there is one.
    #[doc(alias = "rdma_get_request")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Link>> {
        let wait = Wait::new(timeout);
        loop {
            let request = self.poll()?;
            if request.is_some() || !wait.sleep(&*self.id, LOOK_FOR_REMOVAL)? {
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
