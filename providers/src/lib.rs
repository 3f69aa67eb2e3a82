//! The verbs API and the drivers behind it.

#[doc(hidden)]
pub mod racy;
#[doc(hidden)]
pub mod seam;
mod soft;

#[doc(hidden)]
pub use soft::keys;
