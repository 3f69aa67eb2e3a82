//! A map that does not keep its values alive.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

/// Dead entries are swept out as it grows, at a constant cost for each insertion.
pub(crate) struct WeakMap<K, V: ?Sized> {
    entries: HashMap<K, Weak<V>>,
    /// The size at which the next sweep is due.
    sweep_at: usize,
}

impl<K, V: ?Sized> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), sweep_at: 0 }
    }
}

impl<K: Eq + Hash, V: ?Sized> WeakMap<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.entries.get(key)?.upgrade()
    }

    /// Whether `key` has an entry, dead or alive.
    pub fn is_taken(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    /// Whether it has no entry, dead or alive.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Takes out every entry, and frees their room.
    pub fn drain(&mut self) -> impl Iterator<Item = (K, Weak<V>)> + use<K, V> {
        std::mem::take(self).entries.into_iter()
    }

    pub fn insert(&mut self, key: K, value: Weak<V>) {
        if self.entries.len() >= self.sweep_at {
            self.entries.retain(|_, value| value.strong_count() > 0);
            self.sweep_at = 2 * self.entries.len() + 16;
            // A sweep takes time in proportion to the capacity, however few entries are left.
            self.entries.shrink_to(self.sweep_at);
        }
        self.entries.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_living_and_sheds_the_dead() {
        let (mut map, kept) = (WeakMap::default(), Arc::new(0));
        map.insert(0, Arc::downgrade(&kept));
        (1..10_000).for_each(|key| map.insert(key, Arc::downgrade(&Arc::new(key))));
        assert_eq!((map.get(&0), map.get(&9_999)), (Some(kept), None));
        assert!(map.entries.len() <= 18, "{}", map.entries.len());
    }

    #[test]
    fn gives_back_the_room_of_a_crowd_that_has_gone() {
        let (mut map, crowd) = (WeakMap::default(), Vec::from_iter((0..10_000).map(Arc::new)));
        crowd.iter().for_each(|value| map.insert(**value, Arc::downgrade(value)));
        drop(crowd);
        (10_000..30_000).for_each(|key| map.insert(key, Weak::new()));
        assert!(map.entries.capacity() < 100, "{}", map.entries.capacity());
    }
}
