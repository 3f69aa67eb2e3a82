//! Keeps what is rare out of the way of the inlined data path.

/// Marks the path that calls it as unlikely.
#[cold]
#[inline(always)]
pub(crate) fn cold() {}

/// Calls `work` out of line. A `move` closure has its own copy of what it captures. If a call could
/// see the original, the compiler would have to keep that in memory on every path.
#[inline(never)]
pub(crate) fn apart<T>(work: impl FnOnce() -> T) -> T {
    work()
}
