//! The primitives of the structures that threads share: std's, or under `cargo xtask loom`, ones
//! whose every interleaving loom can try.

#[cfg(all(test, loom))]
pub(crate) use self::modelled::*;
#[cfg(not(all(test, loom)))]
pub(crate) use self::real::*;

#[cfg(not(all(test, loom)))]
mod real {
    pub(crate) use std::sync::Mutex;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};

    pub(crate) use crossbeam_queue::ArrayQueue;
    use zerocopy::FromZeros;

    pub(crate) use bellpull_base::os::lock;

    /// They cost no memory until they are used.
    pub(crate) fn zeroed_words(count: usize) -> Option<Box<[AtomicU64]>> {
        <[AtomicU64]>::new_box_zeroed_with_elems(count).ok()
    }
}

#[cfg(all(test, loom))]
mod modelled {
    use std::collections::VecDeque;
    use std::sync::atomic::Ordering::{Acquire, Release};

    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub(crate) fn zeroed_words(count: usize) -> Option<Box<[AtomicU64]>> {
        Some((0..count).map(|_| AtomicU64::new(0)).collect())
    }

    /// It promises only that a pop acquires what came before the push. crossbeam's gives more, and
    /// nothing may rely on that.
    #[derive(Debug)]
    pub(crate) struct ArrayQueue<T> {
        items: std::sync::Mutex<VecDeque<T>>,
        len: AtomicU64,
        capacity: usize,
    }

    impl<T> ArrayQueue<T> {
        pub fn new(capacity: usize) -> Self {
            Self { items: Default::default(), len: 0.into(), capacity }
        }

        pub fn capacity(&self) -> usize {
            self.capacity
        }

        pub fn len(&self) -> usize {
            self.items.lock().unwrap().len()
        }

        pub fn push(&self, item: T) -> Result<(), T> {
            let mut items = self.items.lock().unwrap();
            if items.len() == self.capacity {
                return Err(item);
            }
            items.push_back(item);
            drop(items);
            self.len.fetch_add(1, Release);
            Ok(())
        }

        /// For one consumer.
        pub fn pop(&self) -> Option<T> {
            (!self.is_empty()).then(|| self.len.fetch_sub(1, Acquire))?;
            self.items.lock().unwrap().pop_front()
        }

        pub fn is_empty(&self) -> bool {
            self.len.load(Acquire) == 0
        }
    }
}
