//! The objects that C holds.
//!
//! C has a number and not a pointer, and no number is used twice. So a stale handle is an error,
//! and a close that races with a call frees the object only when that call has returned.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use crate::status::{BELLPULL_ERR_BAD_HANDLE, BELLPULL_ERR_INTERNAL, Failure, Result};

type Objects = BTreeMap<u64, Arc<dyn Any + Send + Sync>>;

/// Threads with handles of their own seldom share one of these, or its cache line.
#[repr(align(128))]
struct Shard(Mutex<Objects>);

static SHARDS: [Shard; 64] = [const { Shard(Mutex::new(BTreeMap::new())) }; 64];

fn shard(id: u64) -> MutexGuard<'static, Objects> {
    SHARDS[id as usize % SHARDS.len()].0.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has each fork wait for the shards' locks, so that the child never copies one that is held.
fn guard_against_forks() {
    thread_local! {
        static HELD: RefCell<Vec<MutexGuard<'static, Objects>>> = RefCell::default();
    }
    extern "C" fn before() {
        HELD.try_with(|held| held.borrow_mut().extend((0..SHARDS.len() as u64).map(shard))).ok();
    }
    extern "C" fn after() {
        HELD.try_with(RefCell::take).ok();
    }
    unsafe extern "C" {
        safe fn pthread_atfork(prepare: Hook, parent: Hook, child: Hook) -> std::ffi::c_int;
    }
    type Hook = extern "C" fn();
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| assert_eq!(pthread_atfork(before, after, after), 0, "no memory for hooks"));
}

pub(crate) trait Handle: Copy {
    type Object: Any + Send + Sync;
    const NAME: &'static str;

    fn from_id(id: u64) -> Self;
    fn id(self) -> u64;

    fn new(object: Self::Object) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        guard_against_forks();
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

use bellpull_base::os::Process;
pub(crate) use handle;

/// An object that one call uses at a time, and that closing takes away from those which wait.
pub(crate) struct Exclusive<T> {
    object: Mutex<Option<T>>,
    name: &'static str,
    process: Process,
}

impl<T> Exclusive<T> {
    pub(crate) fn new(object: T, name: &'static str) -> Self {
        Self { object: Mutex::new(Some(object)), name, process: Process::current() }
    }

    /// Whether this is a forked child's copy. Closing it must then only drop it: the work is the
    /// parent's, and a thread that the child lacks may have held the lock.
    fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut T) -> bellpull::Result<R>) -> Result<R> {
        Ok(call(self.lock()?.as_mut().ok_or_else(|| self.closed())?)?)
    }

    /// As [`with`](Self::with), for tidying up: an object that is closed or inherited needs none.
    pub(crate) fn with_unless_gone(
        &self,
        call: impl FnOnce(&mut T) -> bellpull::Result<()>,
    ) -> Result {
        if self.is_inherited() {
            return Ok(());
        }
        Ok(self.lock()?.as_mut().map_or(Ok(()), call)?)
    }

    fn lock(&self) -> Result<MutexGuard<'_, Option<T>>> {
        let broken = || format!("the {} was interrupted by a panic; close it", self.name);
        self.object.lock().map_err(|_| Failure::new(BELLPULL_ERR_INTERNAL, broken()))
    }

    /// Takes the object away in order to close it. `None` in a forked child.
    pub(crate) fn take_unless_inherited(&self) -> Result<Option<T>> {
        if self.is_inherited() { Ok(None) } else { self.take().map(Some) }
    }

    pub(crate) fn take(&self) -> Result<T> {
        let mut object = self.object.lock().unwrap_or_else(PoisonError::into_inner);
        // What a panic had interrupted is gone, so later calls find it closed like any other.
        self.object.clear_poison();
        object.take().ok_or_else(|| self.closed())
    }

    fn closed(&self) -> Failure {
        Failure::new(BELLPULL_ERR_BAD_HANDLE, format!("the {} is closed", self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::{BELLPULL_OK, boundary};

    #[test]
    fn tidying_reports_a_panic_until_the_object_is_closed() {
        let worker = Exclusive::new((), "worker");
        let tidy = || boundary(|| worker.with_unless_gone(|()| Ok(())));
        assert_eq!(tidy(), BELLPULL_OK);
        assert_eq!(boundary(|| worker.with(|()| panic!("a bug"))), BELLPULL_ERR_INTERNAL);
        assert_eq!(tidy(), BELLPULL_ERR_INTERNAL);
        assert_eq!(boundary(|| worker.take()), BELLPULL_OK);
        assert_eq!(tidy(), BELLPULL_OK);
    }
}
