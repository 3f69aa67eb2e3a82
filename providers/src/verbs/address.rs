//! Address handles, which say where a datagram goes, and senders, which say where one came from.

use std::fmt;
use std::sync::Arc;

use bellpull_base::{ErrorExt, error, log};
use bellpull_hw_specs::roce::{CONTROLLED_QKEY, Grh};

use super::keepalive::UsedBy;
use super::post::{Addressee, refuse_if};
use super::queue_pair::Qp;
use super::wr_table::WrTable;
use super::{Data, Gid, Mtu, Operation, PostError, ProtectionDomain};
use crate::Result;
use crate::dispatch::AnyWorkQueues;
use crate::provider::{AddressVector, Destination, Handle, Origin, WorkQueues, Wqe};

/// The sender of a datagram, from [`Completion::sender`](super::Completion::sender). It can be the
/// key of a table of [reply handles](super::DatagramQueuePair::reply_to).
///
/// Nothing vouches for it: a peer can claim any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sender {
    /// The number of its queue pair.
    #[doc(alias = "src_qp")]
    pub number: u32,
    /// Its address. Within an InfiniBand subnet a datagram may have none.
    #[doc(alias = "sgid")]
    pub gid: Option<Gid>,
    /// As [`Port::lid`](super::Port::lid).
    #[doc(alias = "slid")]
    pub lid: u16,
    /// The address to which it sent the datagram.
    pub(super) addressed: Option<Gid>,
    /// It means something only on InfiniBand.
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
}

impl Sender {
    #[inline(always)]
    pub(super) fn new(origin: Origin, grh: &Grh) -> Self {
        let grh = origin.has_grh().then_some(grh);
        let gids = grh.and_then(Grh::addresses);
        let gid = |end: usize| gids.map(|gids| gids[end].octets().into());
        Self {
            number: origin.number(),
            gid: gid(0),
            lid: origin.lid,
            addressed: gid(1),
            service_level: origin.service_level(),
            traffic_class: grh.and_then(Grh::traffic_class).unwrap_or(0),
        }
    }
}

/// Where datagrams go: the way to a peer's port, and a queue pair there with its Q_Key.
///
/// It serves every UD queue pair of the protection domain and the port for which it was made. A
/// post only borrows it. The device's handle lives until all clones are dropped and the requests
/// that used them have ended.
#[derive(Clone)]
pub struct AddressHandle {
    destination: Destination,
    domain_id: u64,
    port: u8,
    max_message: u32,
    shared: Arc<Shared>,
}

struct Shared {
    used_by: UsedBy,
    /// Present until the drop, if the device has any object for the handle.
    ah: Option<Ah>,
}

/// An address handle, as the device knows it.
struct Ah {
    domain: ProtectionDomain,
    handle: Handle,
}

impl AddressHandle {
    pub(super) fn create(
        qp: &Qp,
        (mtu, vector): (Mtu, AddressVector),
        number: u32,
        qkey: u32,
    ) -> Result<Self> {
        check_destination(number, qkey)?;
        let (domain, device, link) = (&qp.domain, qp.domain.device(), qp.site.port.link_layer);
        domain.0.deferred_free.sweep();
        let (handle, destination) = (device.provider().create_ah(domain.0.handle, link, &vector))
            .map_err(|error| error.about(device.name()))?;
        let ah = handle.map(|handle| Ah { domain: domain.clone(), handle });
        Ok(Self {
            destination: destination.aimed(number, qkey),
            domain_id: qp.domain_id,
            port: vector.port,
            max_message: mtu.bytes(),
            shared: Arc::new(Shared { used_by: UsedBy::new(qp.domain_id), ah }),
        })
    }

    /// A handle for another queue pair on the same port of the same peer. The two share the
    /// device's handle, so this takes no system call.
    pub fn with_queue_pair(&self, number: u32, qkey: u32) -> Result<Self> {
        check_destination(number, qkey)?;
        Ok(Self { destination: self.destination.aimed(number, qkey), ..self.clone() })
    }

    /// The most bytes in a datagram that is sent with it, which is the path's MTU.
    pub fn max_message(&self) -> u32 {
        self.max_message
    }
}

impl Addressee for &AddressHandle {
    #[inline(always)]
    fn admit(self, qp: &Qp, wqe: &Wqe) -> Result<(), PostError> {
        let is_send = matches!(wqe.operation, Operation::Send | Operation::SendWithImmediate);
        refuse_if(!is_send, PostError::NotASend)?;
        refuse_if(self.domain_id != qp.domain_id, PostError::WrongAddressHandle)?;
        refuse_if(self.port != qp.site.port.number, PostError::WrongAddressHandle)?;
        refuse_if(wqe.len > self.max_message, PostError::TooLong)
    }

    #[inline(always)]
    fn note_borrow(self, table: &WrTable, number: u64) {
        table.note_borrow(number, &self.shared.used_by);
    }

    #[inline(always)]
    unsafe fn write<const RING: bool>(
        self,
        queues: &mut AnyWorkQueues,
        wqe: Wqe,
        data: Data<'_>,
    ) -> u32 {
        let to = &self.destination;
        // SAFETY: the caller's promise. The noted borrow keeps the handle alive.
        unsafe {
            if RING {
                queues.post_datagram(wqe, to, data)
            } else {
                queues.write_datagram(wqe, to, data)
            }
        }
    }
}

fn check_destination(number: u32, qkey: u32) -> Result<()> {
    // 0 and 1 are for management, and the last number is for multicast.
    if !(2..0xFF_FFFF).contains(&number) {
        return Err(error!(
            InvalidInput,
            "{number:#x} is not the number of an ordinary queue pair"
        ));
    }
    check_qkey(qkey)
}

/// Linux keeps the keys with the top bit for privileged processes. In a request, a NIC takes that
/// bit to mean the sender's own key, and rxe does not.
pub(super) fn check_qkey(qkey: u32) -> Result<()> {
    if qkey & CONTROLLED_QKEY != 0 {
        return Err(error!(InvalidInput, "the Q_Key {qkey:#x} is reserved; clear its top bit"));
    }
    Ok(())
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(ah) = self.ah.take() {
            ah.domain.clone().0.deferred_free.release(&self.used_by, Box::new(ah));
        }
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        if !self.domain.0.deferred_free.is_inherited()
            && let Err(error) = self.domain.device().control().destroy_ah(self.handle)
        {
            log!(WARN, %error, "leaking an address handle until its device is closed");
        }
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressHandle")
            .field("number", &self.destination.number)
            .field("max_message", &self.max_message)
            .finish_non_exhaustive()
    }
}
