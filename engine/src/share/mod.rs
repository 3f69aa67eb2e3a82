//! The same-host path: a peer maps the memory behind a key.
//!
//! The importer connects to the owner's Unix socket, names a grant, and gets the memory's
//! descriptor. Its mapping of that one key is a *lease*. To revoke the key, the owner *recalls* the
//! lease. The importer then covers the mapping with blank pages, and *releases* the lease.
//!
//! One connection carries all the leases that one engine has from another. The end of the owner's
//! side recalls them all, and the end of the importer's side releases them all, so an importer
//! that dies has acknowledged too. The first release knows only those two signals, so with it each
//! lease has a connection of its own.
//!
//! | | The owner's side | The importer's side |
//! |---|---|---|
//! | an engine | [`LeaseServer`] | [`LeaseClient`] |
//! | a connection | `ImporterConnection` | `OwnerConnection` |
//! | a lease | [`Lease`] | [`Attachment`] |

mod attach;
mod budget;
mod huge;
mod importer_connection;
mod lease;
mod mapping;
mod outbox;
mod owner_connection;
mod segment;
mod server;
pub(crate) mod socket;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

pub(crate) use attach::{Attaching, Attachment, MappedKey};
pub(crate) use lease::{Lease, Loan, Stragglers};
pub(crate) use mapping::Mapping;
pub(crate) use owner_connection::LeaseClient;
pub(crate) use segment::{Backing, Segment};
pub(crate) use server::LeaseServer;

/// A child process has a copy of every descriptor until it execs, and keeps their file locks alive.
/// So a test that starts one writes this lock, and a test that relies on a close reads it.
#[cfg(test)]
pub(crate) static CHILD_PROCESSES: std::sync::RwLock<()> = std::sync::RwLock::new(());
