//! Internal: for the crates that do not yet import `bellpull_base`.

pub use bellpull_base::contain_panic;
pub use bellpull_base::os::*;
