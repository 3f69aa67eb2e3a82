//! The two parts of the message protocol that need no worker and no device.
//!
//! | Part | What it guards |
//! |---|---|
//! | [`Window`] | how many messages one peer may send, out of receives that all peers share |
//! | [`RingWriter`], [`RingReader`] | a ring in memory, for two processes on one host |

mod credits;
mod ring;

pub(crate) use credits::{Spare, Window};
pub(crate) use ring::{RingReader, RingWriter, ring_len};

/// Every peer has a window of this many messages, whatever the others do. One message is less than half
/// of it, so a caller that waits for each answer never needs a credit of its own.
pub(crate) const RESERVE: u32 = 3;
/// The most that any peer may have.
pub(crate) const MAX_WINDOW: u32 = 64;

/// The receives that are kept for each peer: its reserve, and one for each thing that it may send
/// with no credit. Those are two wakes, a credit for each of the two ways, a bell, and the answer to
/// a long message.
pub(crate) const RECEIVES_PER_PEER: u32 = RESERVE + 6;
