//! The vendor-neutral interface of `/dev/infiniband/uverbsN`, in host byte order.

pub(crate) mod commands;
pub(crate) mod extended;
pub(crate) mod ioctl;
pub(crate) mod records;
pub(crate) mod values;

pub use commands::*;
pub use extended::*;
pub use ioctl::*;
pub use records::*;
pub use values::*;
