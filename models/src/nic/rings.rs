//! What a vendor adds to the silicon: the format of its rings.

use std::fmt::Debug;

use bellpull_roce::{QpConfig, RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start};

/// A completion was lost, because its queue was full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Overrun;

/// A queue pair's rings. The methods that share a name with [`bellpull_roce::Host`]'s do the same.
pub(crate) trait Rings: Debug + Send + 'static {
    /// How wide a queue pair number is.
    const QPN_BITS: u32;

    /// The vendor's completion queue.
    type Cq: Debug + Send;

    fn depths(&self) -> QpConfig;

    /// Tells the rings their queue pair's number, before anything else.
    fn assign(&mut self, qpn: u32);

    fn fetch_send(&mut self, start: Start, wqe: &mut SendWqe) -> bool;

    fn complete_send(
        &mut self,
        cq: &mut Self::Cq,
        completion: SendCompletion,
    ) -> Result<(), Overrun>;

    /// Whether a receive is posted and not yet taken.
    fn has_recv(&self) -> bool;

    fn take_recv(&mut self, wqe: &mut RecvWqe) -> bool;

    fn complete_recv(
        &mut self,
        cq: &mut Self::Cq,
        completion: RecvCompletion,
    ) -> Result<(), Overrun>;

    /// Forgets all work, and starts again from the first entry of each ring.
    fn reset(&mut self);
}
