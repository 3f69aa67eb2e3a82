//! The objects that C holds.
//!
//! C has a number and not a pointer, and no number is used twice. So a stale handle is an error,
//! and a close that races with a call frees the object only when that call has returned.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::status::{BELLPULL_ERR_BAD_HANDLE, BELLPULL_ERR_INTERNAL, Failure, Result};

type Objects = BTreeMap<u64, Arc<dyn Any + Send + Sync>>;

/// Threads with handles of their own seldom share one of these, or its cache line.
#[repr(align(128))]
struct Shard(Mutex<Objects>);

static SHARDS: [Shard; 64] = [const { Shard(Mutex::new(BTreeMap::new())) }; 64];

fn shard(id: u64) -> MutexGuard<'static, Objects> {
    SHARDS[id as usize % SHARDS.len()].0.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) trait Handle: Copy {
    type Object: Any + Send + Sync;
    const NAME: &'static str;

    fn from_id(id: u64) -> Self;
    fn id(self) -> u64;

    fn new(object: Self::Object) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        shard(id).insert(id, Arc::new(object));
        Self::from_id(id)
    }

    fn get(self) -> Result<Arc<Self::Object>> {
        let object = shard(self.id()).get(&self.id()).cloned();
        object.and_then(|object| object.downcast().ok()).ok_or_else(|| self.stale())
    }

    /// Of several threads that try, one succeeds.
    fn close(self) -> Result<Arc<Self::Object>> {
        let object = self.get()?;
        let removed = shard(self.id()).remove(&self.id());
        removed.map(|_| object).ok_or_else(|| self.stale())
    }

    fn stale(self) -> Failure {
        let state = if self.id() == 0 { "empty" } else { "closed" };
        Failure::new(BELLPULL_ERR_BAD_HANDLE, format!("the {} is {state}", Self::NAME))
    }
}

/// Says what a C struct with an `id` stands for.
macro_rules! handle {
    ($handle:ty => $object:ty, $name:literal) => {
        impl Handle for $handle {
            type Object = $object;
            const NAME: &'static str = $name;

            fn from_id(id: u64) -> Self {
                Self { id }
            }

            fn id(self) -> u64 {
                self.id
            }
        }
    };
}

pub(crate) use handle;

/// An object that one call uses at a time, and that closing takes away from those which wait.
pub(crate) struct Exclusive<T> {
    object: Mutex<Option<T>>,
    name: &'static str,
}

impl<T> Exclusive<T> {
    pub(crate) fn new(object: T, name: &'static str) -> Self {
        Self { object: Mutex::new(Some(object)), name }
    }

    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut T) -> bellpull::Result<R>) -> Result<R> {
        let broken = || format!("the {} was interrupted by a panic; close it", self.name);
        let mut object =
            self.object.lock().map_err(|_| Failure::new(BELLPULL_ERR_INTERNAL, broken()))?;
        Ok(call(object.as_mut().ok_or_else(|| self.closed())?)?)
    }

    pub(crate) fn take(&self) -> Result<T> {
        let object = self.object.lock().unwrap_or_else(PoisonError::into_inner).take();
        object.ok_or_else(|| self.closed())
    }

    fn closed(&self) -> Failure {
        Failure::new(BELLPULL_ERR_BAD_HANDLE, format!("the {} is closed", self.name))
    }
}
