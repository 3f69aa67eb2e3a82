//! A chip on the host's UDP sockets, with a thread and a connection manager of its own. It reaches
//! the memory of processes, and chooses its own keys and queue pair numbers.

use std::io;
use std::net::Ipv6Addr;
use std::ops::{Deref, DerefMut};

use bellpull_roce::cm::Cm;
use bellpull_roce::{Control, Device, LocalGid, Options, Path, Transport};

use super::{
    Carrier, Cause, Chip, Locked, Memory, Nic, Parts, Permissions, Refused, Rings, address,
};
use crate::ModelOptions;

impl<R: Rings> Nic<R> {
    pub(crate) fn start(link: &Options, options: &ModelOptions) -> io::Result<Self> {
        let device = Device::open(Chip::new(options), link)?;
        device.lock().host_mut().udp_port = Some(device.local_addr().port());
        let ignores_lids = options.emulated && device.lid() == 0;
        Ok(Self::new(device, ignores_lids))
    }

    pub(crate) fn udp_port(&self) -> u16 {
        self.carrier.local_addr().port()
    }

    /// The UDP port, or 0 for the well-known one.
    pub(crate) fn lid(&self) -> u16 {
        self.carrier.lid()
    }

    /// The UDP port on which the peer with this GID and LID listens, or 0 for the well-known one.
    pub(crate) fn peer_udp_port(&self, gid: Ipv6Addr, lid: u16) -> u16 {
        address::spelt(gid).unwrap_or(if self.ignores_lids { 0 } else { lid })
    }

    pub(crate) fn gids(&self) -> &[LocalGid] {
        self.carrier.gids()
    }

    /// Whether this is a forked child, which has the chip's state but not its thread.
    pub(crate) fn is_inherited(&self) -> bool {
        self.carrier.is_inherited()
    }

    /// Runs a chip that has no thread for one step, and returns whether any packet moved.
    pub(crate) fn step(&self) -> bool {
        self.carrier.poll()
    }

    /// Calls the connection manager, under the chip's lock.
    pub(crate) fn with_cm<T>(&self, call: impl FnOnce(&mut Cm<'_>) -> T) -> T {
        call(&mut self.carrier.lock().cm())
    }

    pub(crate) fn register(
        &self,
        pdn: u32,
        memory: Memory,
        iova: u64,
        permissions: Permissions,
    ) -> Result<u32, Refused> {
        let mut nic = self.carrier.lock();
        nic.host().approve(permissions)?;
        nic.host_mut().keys.regions.insert(pdn, memory, iova, permissions)
    }

    pub(crate) fn deregister(&self, key: u32) {
        self.carrier.lock().host_mut().settled_keys().regions.remove(key);
    }

    /// Makes ready to send datagrams on an address handle's path, until it is released.
    pub(crate) fn hold_path(&self, path: &Path) -> Result<(), Refused> {
        self.carrier.lock().hold_path(path).map_err(|error| Cause::Unreachable.because(error))
    }

    pub(crate) fn release_path(&self, path: &Path) {
        self.carrier.lock().release_path(path);
    }

    pub(crate) fn create_qp(&self, parts: Parts<R>) -> Result<u32, Refused> {
        let mut nic = self.carrier.lock();
        let slot = nic.host().pairs.vacant_key();
        let qpn = nic.create_qp(slot, parts.depths(), R::QPN_BITS);
        let qpn = qpn.map_err(|error| Cause::Exhausted.because(error))?;
        nic.host_mut().add(qpn, parts);
        Ok(qpn)
    }
}

impl<R: Rings> Carrier<R> for Device<Chip<R>> {
    fn enter(&self) -> impl Locked<R> {
        Guard(self.lock())
    }
}

struct Guard<'a, R: Rings>(Control<'a, Chip<R>>);

impl<R: Rings> Locked<R> for Guard<'_, R> {
    fn open_path(&mut self, path: &mut Path) -> io::Result<()> {
        // Where LIDs are ignored, the connection manager may still know the peer's port.
        if path.dlid == 0 {
            path.dlid = self.0.cm().peer_udp_port(path.destination, path.dest_qp).unwrap_or(0);
        }
        self.0.hold_path(path)
    }

    fn close_path(&mut self, path: &Path) {
        self.0.release_path(path);
    }

    fn set_unplugged(&mut self, unplugged: bool) {
        self.0.set_unplugged(unplugged);
    }
}

impl<R: Rings> Deref for Guard<'_, R> {
    type Target = Transport<Chip<R>>;

    fn deref(&self) -> &Self::Target {
        self.0.transport()
    }
}

impl<R: Rings> DerefMut for Guard<'_, R> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0.transport_mut()
    }
}
