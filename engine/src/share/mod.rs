//! The same-host path: a peer maps the memory behind a key.
//!
//! The peer connects to the owner's Unix socket, names the grant, and gets the descriptor. That
//! connection is its *lease*. The owner recalls it by shutting its side; the peer then covers its
//! mapping with blank pages and shuts its own. A peer that dies has acknowledged too.

mod attach;
mod lease;
mod segment;
mod view;
mod wire;

pub(crate) use attach::Attachment;
pub(crate) use lease::{Lease, Lender, Loan};
pub(crate) use segment::{Backing, Mapping, Segment};
pub use view::View;
