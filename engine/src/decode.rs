//! Explains the WQEs and CQEs of mlx5 and bnxt NICs, whichever driver made them.
//!
//! [`Format::decode`] takes an entry's bytes, and [`find`] takes a log.
//!
//! ```
//! let log = "mlx5: alpha: got completion with error:
//!     00000000 00000000 00000000 00000000
//!     00000000 00000000 00000000 00000000
//!     00000002 00000000 00000000 00000000
//!     00000000 00008813 10012abe 0dd0c1d3";
//!
//! let entry = bellpull::decode::find(log.as_bytes(), None).next().unwrap()?.entry;
//! assert_eq!(entry.status, Some(bellpull::verbs::Status::RemoteAccess));
//! assert_eq!(entry.value("qpn"), Some(0x12abe));
//! println!("{entry:#}");
//! # Ok::<(), bellpull::Error>(())
//! ```

pub use bellpull_providers::decode::{Entry, Field, Format, Found, find};
