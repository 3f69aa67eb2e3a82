//! A worker's table of links.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use bellpull_base::{ErrorExt, error};

use super::Link;
use crate::transport::LinkIx;
use crate::{Error, Path, PeerId, Result};

/// The links, by [`PeerId::index`]. A closed link leaves a vacant one in its place.
///
/// Each has an allocation of its own, which neither moves nor is freed while the table lives. So a
/// [`pointer`](Self::pointer) to one stays valid however the table changes.
pub(super) struct Links {
    all: Vec<NonNull<Link>>,
    vacant: Vec<LinkIx>,
    max_peers: usize,
    owns: PhantomData<Link>,
}

// SAFETY: the table owns its links, as a `Vec<Box<Link>>` would.
unsafe impl Send for Links where Link: Send {}
// SAFETY: as above.
unsafe impl Sync for Links where Link: Sync {}

impl Links {
    pub fn new(max_peers: usize) -> Self {
        Self { all: Vec::new(), vacant: Vec::new(), max_peers, owns: PhantomData }
    }

    /// How many are not vacant.
    pub fn len(&self) -> usize {
        self.all.len() - self.vacant.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= self.max_peers
    }

    /// Adds a link that has no lanes yet. So many of the others are `discarded`, and do not count.
    pub fn insert(&mut self, path: Path, discarded: usize) -> Result<LinkIx> {
        static CREATED: AtomicU32 = AtomicU32::new(1);
        if self.len() - discarded >= self.max_peers {
            return Err(error!(Exhausted, "the worker has its {} peers", self.max_peers)
                .remedy("close some, or raise its max_peers"));
        }
        let link = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(NonNull::from(Box::leak(Box::new(Link::vacant()))));
            LinkIx(self.all.len() as u32 - 1)
        });
        let id = PeerId::new(CREATED.fetch_add(1, Ordering::Relaxed), link.0 as usize);
        self[link] = Link::offered(id, path);
        Ok(link)
    }

    /// Frees the place of a link that has been stopped.
    pub fn remove(&mut self, link: LinkIx) {
        self[link] = Link::vacant();
        self.vacant.push(link);
    }

    #[inline(always)]
    pub fn get(&self, id: PeerId) -> Option<&Link> {
        // SAFETY: the table owns the link, and is borrowed for as long as the result.
        Some(unsafe { self.all.get(id.index())?.as_ref() }).filter(|link| link.id() == id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, link: LinkIx) -> Option<&mut Link> {
        // SAFETY: as in `get`, and the borrow is exclusive.
        Some(unsafe { self.all.get_mut(link.0 as usize)?.as_mut() })
    }

    #[inline(always)]
    pub fn find(&self, id: PeerId) -> Result<LinkIx> {
        #[cold]
        fn unknown(id: PeerId) -> Error {
            error!(NotFound, "{id:?} was closed, or belongs to another worker")
        }
        self.get(id).map(|_| LinkIx(id.index() as u32)).ok_or_else(|| unknown(id))
    }

    /// A link's address. References that are made from it must not overlap those from the table.
    #[inline(always)]
    pub fn pointer(&self, link: LinkIx) -> NonNull<Link> {
        self.all[link.0 as usize]
    }

    /// Every place, vacant or not.
    pub fn indices(&self) -> impl Iterator<Item = LinkIx> + use<> {
        (0..self.all.len() as u32).map(LinkIx)
    }

    /// The links that are not vacant.
    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.indices().map(|link| &self[link]).filter(|link| !link.is_vacant())
    }
}

impl Index<LinkIx> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, link: LinkIx) -> &Link {
        // SAFETY: the table owns the link, and is borrowed for as long as the result.
        unsafe { self.pointer(link).as_ref() }
    }
}

impl IndexMut<LinkIx> for Links {
    #[inline(always)]
    fn index_mut(&mut self, link: LinkIx) -> &mut Link {
        // SAFETY: as in `index`, and the borrow is exclusive.
        unsafe { self.pointer(link).as_mut() }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for link in self.all.drain(..) {
            // SAFETY: `insert` leaked this box, and nothing else frees it.
            drop(unsafe { Box::from_raw(link.as_ptr()) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_link_stays_put_and_its_id_dies_with_it() {
        let mut links = Links::new(100);
        let first = links.insert(Path::Auto, 0).unwrap();
        let (id, address) = (links[first].id(), links.pointer(first));
        assert_eq!(std::iter::from_fn(|| links.insert(Path::Auto, 0).ok()).count(), 99);
        assert_eq!(links.insert(Path::Auto, 0).unwrap_err().kind(), ErrorKind::Exhausted);
        assert_eq!(links.pointer(links.find(id).unwrap()), address);

        links.remove(first);
        assert_eq!((links.len(), links.iter().count()), (99, 99));
        assert_eq!(links.insert(Path::Auto, 0).unwrap(), first);
        assert_eq!(links.find(id).unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(std::iter::from_fn(|| links.insert(Path::Auto, 2).ok()).count(), 2);
    }
}
