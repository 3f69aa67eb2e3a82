//! What a vendor's kernel driver adds to the core, as `struct ib_device_ops`.

use std::fmt::Debug;
use std::sync::Arc;

use bellpull_hw_specs::uverbs::{QpCap, QpDest, QueryDeviceResp, QueryPortResp, QueryQpResp};
use bellpull_providers::seam::Protection;
use bellpull_roce::Path;

use super::{Bundle, File, Port, Router, Spec, Udata};
use crate::nic::{EventSink, Nic, Rings, SharedQueue};
use crate::quota::{Allocation, Counted};
use crate::user::Result;

/// A vendor's kernel driver. The core has made its own checks before it calls.
///
/// A method that creates an object only describes it. The core gives it to the chip, and later
/// takes it away again.
pub(crate) trait Driver: Debug + Send + Sync + Sized + 'static {
    /// The number that each ioctl must carry.
    const ID: u32;
    /// The vendor's own ioctl methods.
    const METHODS: &'static [Method<Self>];
    /// Attributes that the vendor adds to the method `CQ_CREATE`.
    const CQ_ATTRIBUTES: &'static [Spec];
    /// The frequency of the clock that stamps completions, or 0 if they have no timestamps.
    const CLOCK_KHZ: u64 = 0;

    /// Whether it takes the command `POLL_CQ`, which finds nothing.
    const TAKES_POLL_CQ: bool = false;

    /// The bits that it knows in the mask of the extended `MODIFY_QP`, besides the standard ones.
    const EXTRA_QP_BITS: u32 = 0;

    /// Whether it takes a queue pair's current state from a command that states one.
    const BELIEVES_CUR_STATE: bool;

    /// The MTU of a UD queue pair, where that is not its port's.
    const DATAGRAM_MTU: Option<bellpull_roce::Mtu> = None;

    /// The vendor's part of the silicon.
    type Rings: Rings;
    /// What the driver keeps for each open node.
    type Context: Debug + Send;

    /// The device's limits and identity. The core fills in its GUIDs.
    fn attributes(&self) -> QueryDeviceResp;

    /// Adds what the vendor says of its port.
    fn query_port(_response: &mut QueryPortResp) {}

    /// Reads a vendor's file in the device's sysfs directory, less its final newline.
    fn sysfs(&self, path: &str) -> Result<String>;

    /// Answers the vendor's part of the extended `QUERY_DEVICE`.
    fn query_device(&self, udata: Udata<'_>) -> Result<()>;

    /// `node` is the memory behind the node's mappings, for the pages that the device fills.
    fn alloc_context(&self, node: &Arc<std::fs::File>, udata: Udata<'_>) -> Result<Self::Context>;

    /// Takes room on the card for one more object, or fails as the driver does on a full card.
    fn allocate(&self, kind: Counted) -> Result<Allocation>;

    fn alloc_pd(&self, context: &mut Self::Context, pdn: u32, udata: Udata<'_>) -> Result<()>;

    /// Returns the queue, and how many entries the caller is told that it has.
    fn create_cq(
        &self,
        context: &mut Self::Context,
        init: CqInit,
        call: &Bundle<'_>,
    ) -> Result<(<Self::Rings as Rings>::Cq, u32)>;

    /// Gives a queue the ring that `udata` names. Returns how many entries the caller is told of.
    fn resize_cq(
        context: &Self::Context,
        cq: &mut <Self::Rings as Rings>::Cq,
        cqe: u32,
        udata: Udata<'_>,
    ) -> Result<u32>;

    /// Checks an address vector that the core has found good.
    fn check_path(_av: &QpDest) -> Result<()> {
        Ok(())
    }

    /// Tells the caller how its WQEs can name `path`. The result is dropped with the handle.
    fn create_ah(
        &self,
        context: &Self::Context,
        pdn: u32,
        path: &Path,
        udata: Udata<'_>,
    ) -> Result<Box<dyn Debug + Send>>;

    /// Returns the queue, and the `max_wr` that the caller is told.
    fn create_srq(
        &self,
        context: &mut Self::Context,
        init: SrqInit,
        udata: Udata<'_>,
    ) -> Result<(Arc<dyn SharedQueue>, u32)>;

    /// Checks the mask of a `MODIFY_SRQ` that does not ask for another size.
    fn check_srq_mask(_mask: u32) -> Result<()> {
        Ok(())
    }

    /// Returns the rings, and changes `cap` to what the caller is told.
    fn create_qp(
        &self,
        context: &mut Self::Context,
        cap: &mut QpCap,
        init: QpInit,
        udata: Udata<'_>,
    ) -> Result<Self::Rings>;

    /// Tells the caller what only the chip could: the number of the queue pair that it created.
    fn created_qp(_qpn: u32, _udata: Udata<'_>) {}

    /// Checks the attributes that a queue pair is about to have, and rounds them as the chip will.
    fn modify_qp(
        &self,
        port: &Port,
        mask: u32,
        next: &mut QueryQpResp,
        udata: Udata<'_>,
    ) -> Result<()>;

    /// Turns a queue pair's attributes into what `QUERY_QP` reports, which is often something else.
    fn query_qp(qp: &Self::Rings, port: &Port, response: &mut QueryQpResp);

    /// Decides whether the node may be mapped so.
    fn mmap(context: &Self::Context, offset: u64, len: u64, protection: Protection) -> Result<()>;

    /// Passes on a store to a mapped register.
    fn stored(context: &Self::Context, nic: &Nic<Self::Rings>, store: Store<'_>);

    /// Passes on what one instruction has stored, which may be only a piece of a longer copy.
    fn trapped(context: &Self::Context, nic: &Nic<Self::Rings>, store: Store<'_>) {
        Self::stored(context, nic, store);
    }
}

/// A store to the node's mapping, while the storing thread waits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Store<'a> {
    pub(crate) offset: u64,
    pub(crate) bytes: &'a [u8],
}

/// An ioctl method.
#[derive(Debug)]
pub(crate) struct Method<D: Driver> {
    pub(crate) object: u16,
    pub(crate) method: u16,
    pub(crate) specs: &'static [Spec],
    pub(crate) run: fn(&mut File<D>, &mut Bundle<'_>) -> Result<()>,
}

/// The core's part of a new queue pair.
#[derive(Debug)]
pub(crate) struct QpInit {
    pub(crate) pdn: u32,
    /// Whether the receives come from a shared queue.
    pub(crate) has_srq: bool,
    /// Whether each send is to count as signaled.
    pub(crate) signals_all: bool,
    /// Present for a UD queue pair, each of whose WQEs has a destination.
    pub(crate) router: Option<Router>,
}

/// The core's part of a new shared receive queue.
#[derive(Debug)]
pub(crate) struct SrqInit {
    pub(crate) pdn: u32,
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
    pub(crate) events: Arc<dyn EventSink>,
}

/// The core's part of a new completion queue.
#[derive(Debug)]
pub(crate) struct CqInit {
    pub(crate) cqn: u32,
    pub(crate) cqe: u32,
    pub(crate) flags: u32,
    pub(crate) channel: Arc<dyn EventSink>,
    pub(crate) events: Arc<dyn EventSink>,
}
