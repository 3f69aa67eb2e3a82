//! The NIC's table of address handles, which a datagram's entry names by its index.

use std::sync::{Arc, Mutex};

use bellpull_roce::Route;
use slab::Slab;

use crate::lock;

/// Clones are the same table. Each entry has a protection domain and a route.
#[derive(Clone, Debug, Default)]
pub(super) struct Ahs(Arc<Mutex<Slab<(u32, Route)>>>);

/// An entry of the table. Dropping it frees its id, for the very next handle.
#[derive(Debug)]
pub(super) struct Ah {
    pub(super) id: u32,
    table: Ahs,
}

impl Ahs {
    /// `None` if there are already `most`.
    pub(super) fn add(&self, pdn: u32, route: Route, most: u32) -> Option<Ah> {
        let mut table = lock(&self.0);
        let has_room = table.len() < most as usize;
        has_room.then(|| Ah { id: table.insert((pdn, route)) as u32, table: self.clone() })
    }

    /// The route of a handle, if it belongs to this protection domain.
    pub(super) fn route(&self, pdn: u32, id: u32) -> Option<Route> {
        lock(&self.0).get(id as usize).filter(|entry| entry.0 == pdn).map(|entry| entry.1)
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        lock(&self.table.0).remove(self.id as usize);
    }
}
