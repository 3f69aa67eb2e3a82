//! Sequence numbers that do not wrap.
//!
//! Inside the transport a packet's number is a `u64` whose low 24 bits are its PSN, so that
//! numbers compare and subtract like any others. Only these functions know of the wrap.

use crate::Psn;

/// The number of a connection's first packet. It leaves room for PSNs from before the start.
pub fn first(psn: Psn) -> u64 {
    1 << 24 | u64::from(psn.get())
}

#[inline]
pub fn psn(number: u64) -> Psn {
    Psn::new(number as u32)
}

/// The number nearest to `near` that has this PSN.
#[inline]
pub fn nearest(received: Psn, near: u64) -> u64 {
    near.wrapping_add_signed(received.since(psn(near)).into())
}

/// Watches the packets that arrive beyond a missing one, to react once to each loss.
///
/// They come in rising order. One that does not was sent after the other side went back, so the
/// missing packet has been lost again.
#[derive(Debug, Default)]
pub struct Gap {
    latest: Option<u64>,
    losses: u8,
}

impl Gap {
    /// After so many losses of one packet, it is left to the timers and their back-off. This also
    /// keeps our NAKs from using up the retries of a NIC that counts them.
    const PATIENCE: u8 = 3;

    /// Notes a packet beyond the gap, and says whether it tells of a new loss.
    pub fn is_news(&mut self, number: u64) -> bool {
        let went_back = self.latest.replace(number).is_none_or(|latest| number <= latest);
        let news = went_back && self.losses < Self::PATIENCE;
        self.losses += u8::from(news);
        news
    }

    /// The missing packet has come.
    #[inline]
    pub fn close(&mut self) {
        *self = Self::default();
    }
}
