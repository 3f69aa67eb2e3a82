//! Keeps what is rare out of the way of the inlined data path.

/// Marks the path that calls it as unlikely.
#[cold]
#[inline(always)]
pub(crate) fn cold() {}

/// Calls `work` out of line. Pass a `move` closure, which has its own copy of what it captures: if
/// the call could see the caller's variables, the compiler would keep those in memory on every
/// path.
#[inline(never)]
pub(crate) fn out_of_line<T>(work: impl FnOnce() -> T) -> T {
    work()
}
