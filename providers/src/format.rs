//! The kinds of entry in NICs' rings. A provider names its own, and `decode` explains them.

use std::fmt;
use std::str::FromStr;

use bellpull_base::error;

use crate::{Error, Result};

/// A kind of ring entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// `mlx5-cqe`: a completion of 64 bytes.
    Mlx5Cqe,
    /// `mlx5-wqe`: a send entry of a reliable connection.
    Mlx5Wqe,
    /// `mlx5-receive`: a receive entry, which is a list of data segments.
    Mlx5Receive,
    /// `bnxt-cqe`: a completion of 32 bytes.
    BnxtCqe,
    /// `bnxt-wqe`: a send or receive entry.
    BnxtWqe,
    /// `mlx5-datagram`: a send entry of a UD queue pair.
    Mlx5Datagram,
}

impl Format {
    pub(crate) const ALL: [Self; 6] = [
        Self::Mlx5Cqe,
        Self::Mlx5Wqe,
        Self::Mlx5Datagram,
        Self::Mlx5Receive,
        Self::BnxtCqe,
        Self::BnxtWqe,
    ];
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mlx5Cqe => "mlx5-cqe",
            Self::Mlx5Wqe => "mlx5-wqe",
            Self::Mlx5Datagram => "mlx5-datagram",
            Self::Mlx5Receive => "mlx5-receive",
            Self::BnxtCqe => "bnxt-cqe",
            Self::BnxtWqe => "bnxt-wqe",
        })
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        Self::ALL.into_iter().find(|format| format.to_string() == name).ok_or_else(|| {
            let known = Self::ALL.map(|format| format.to_string()).join(", ");
            error!(InvalidInput, "{text:?} is not one of {known}")
        })
    }
}
