//! The peers that can hold an engine's accumulate locks, and the tokens that name them in a lock.

use std::sync::{Arc, Mutex, Weak};

use crate::lock;
use crate::weak_map::WeakMap;

/// A connection or a mapping through which a peer can hold locks.
pub(crate) trait Holder: Send + Sync {
    /// Stops the peer from writing, if that can be done, and tells whether it has stopped.
    fn cut_off(&self) -> bool;
}

/// An engine's holders, by token.
#[derive(Default)]
pub(crate) struct LockHolders(Mutex<Table>);

#[derive(Default)]
struct Table {
    holders: WeakMap<u32, dyn Holder>,
    last_token: u32,
}

impl LockHolders {
    /// Gives a holder its token, which is never 0.
    pub fn enrol(&self, holder: Weak<dyn Holder>) -> u32 {
        let mut table = lock(&self.0);
        loop {
            table.last_token = table.last_token.wrapping_add(1);
            let token = table.last_token;
            if token != 0 && !table.holders.is_taken(&token) {
                table.holders.insert(token, holder);
                return token;
            }
        }
    }

    /// The holder with this token, unless it has gone.
    pub fn find(&self, token: u32) -> Option<Arc<dyn Holder>> {
        lock(&self.0).holders.get(&token)
    }
}
