//! The same-host path: a peer maps the memory behind a key.
//!
//! The peer connects to the owner's Unix socket, names the grant, and gets the descriptor. That
//! connection is its *lease*. The owner recalls it by shutting its side; the peer then covers its
//! mapping with blank pages and shuts its own. A peer that dies has acknowledged too.

mod attach;
mod huge;
mod lease;
mod mapping;
mod segment;
mod view;
pub(crate) mod wire;

pub(crate) use attach::Attachment;
pub(crate) use lease::{Lease, Lender, Loan, Stragglers, vet};
pub(crate) use mapping::Mapping;
pub(crate) use segment::{Backing, Segment};
pub use view::View;
