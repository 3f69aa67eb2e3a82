//! How a completion queue names the queue pairs and the shared receive queues that it owns.

use std::sync::atomic::{AtomicU32, Ordering};

/// Queues of one kind, at the indices that their CQEs carry.
pub(super) struct QueueTable<T>(Vec<Option<Box<T>>>);

/// The index that is in the low half of an id.
#[inline(always)]
pub(super) fn index_of(id: u64) -> u32 {
    id as u32
}

impl<T> QueueTable<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// The id for a new queue: a vacant index, and above it a serial number that tells the queue
    /// from any other that has had the same index, in this table or in another.
    pub fn new_id(&self) -> u64 {
        static CREATED: AtomicU32 = AtomicU32::new(1);
        let index = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        u64::from(CREATED.fetch_add(1, Ordering::Relaxed)) << 32 | index as u64
    }

    pub fn insert(&mut self, index: usize, queue: Box<T>) {
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(queue);
    }

    pub fn remove(&mut self, index: usize) -> Option<Box<T>> {
        self.0.get_mut(index)?.take()
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.0.get_mut(index)?.as_deref_mut()
    }

    /// # Safety
    ///
    /// There must be a queue at `index`.
    #[inline(always)]
    pub unsafe fn get_unchecked_mut(&mut self, index: usize) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { self.0.get_unchecked_mut(index).as_mut().unwrap_unchecked() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(Option::as_deref)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Box<T>> {
        self.0.drain(..).flatten()
    }
}
