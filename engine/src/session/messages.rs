//! The application's messages, under credit-based flow control.
//!
//! A sender starts with a window of credits and spends one on each message. The receiver returns
//! them as its application takes the messages, so it never has to hold more than a window.

use std::collections::VecDeque;

use bellpull_base::error;

use crate::Result;

/// The longest message, in bytes.
pub(super) const MAX_MESSAGE: usize = 16 << 10;
/// The most messages that are sent and not yet taken.
pub(super) const WINDOW: u32 = 64;
/// Credits are returned this many at a time.
pub(super) const CREDIT_BATCH: u32 = WINDOW / 4;

pub(super) struct Messages {
    received: VecDeque<Vec<u8>>,
    /// How many more messages this end may send.
    credits: u32,
    /// How many messages were taken since credits were last returned.
    credits_due: u32,
}

impl Default for Messages {
    fn default() -> Self {
        Self { received: VecDeque::new(), credits: WINDOW, credits_due: 0 }
    }
}

impl Messages {
    /// Tells whether there was a credit to spend.
    pub fn spend_credit(&mut self) -> bool {
        self.credits.checked_sub(1).map(|left| self.credits = left).is_some()
    }

    /// A peer cannot widen the window by returning credits that were never spent.
    pub fn on_credits(&mut self, count: u32) {
        self.credits = self.credits.saturating_add(count).min(WINDOW);
    }

    pub fn on_message(&mut self, message: Vec<u8>) -> Result<()> {
        if message.len() > MAX_MESSAGE || self.received.len() >= WINDOW as usize {
            return Err(error!(Malformed, "it sent more messages than it may"));
        }
        self.received.push_back(message);
        Ok(())
    }

    pub fn has_message(&self) -> bool {
        !self.received.is_empty()
    }

    pub fn take(&mut self) -> Option<Vec<u8>> {
        self.received.pop_front().inspect(|_| self.credits_due += 1)
    }

    /// The credits to return to the peer, once they make a batch.
    pub fn take_credits_due(&mut self) -> Option<u32> {
        (self.credits_due >= CREDIT_BATCH).then(|| std::mem::take(&mut self.credits_due))
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        self.received.iter().map(Vec::capacity).sum()
    }
}
