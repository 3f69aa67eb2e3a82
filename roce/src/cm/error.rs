//! Why a call of the connection manager was refused.

use std::net::{IpAddr, SocketAddr};
use std::{error, fmt, io};

/// A refused call has changed nothing.
#[derive(Debug)]
pub enum Error {
    /// No such ID or channel exists.
    Unknown,
    /// The call does not apply to the ID as it is now, which the text describes.
    WrongState(&'static str),
    /// Another ID or process has the port. `by_wildcard` is whether one of the two binds every address.
    /// `by_udp` is whether it is the host's UDP port of that number that is taken.
    #[allow(missing_docs)]
    InUse { address: SocketAddr, by_wildcard: bool, by_udp: bool },
    /// The device does not have this address.
    NotLocal(IpAddr),
    /// None of the device's addresses leads to this one.
    NoRoute(IpAddr),
    /// An address is not usable, for this reason.
    BadAddress(&'static str),
    /// The message has room for only this many bytes of private data.
    TooLong(usize),
    /// There is no room for one more of these.
    Exhausted(&'static str),
    /// A socket could not be opened on this address.
    Socket(SocketAddr, io::Error),
}

impl Error {
    /// The nearest kind of I/O error.
    pub fn kind(&self) -> io::ErrorKind {
        match self {
            Self::Unknown | Self::WrongState(_) | Self::BadAddress(_) | Self::TooLong(_) => {
                io::ErrorKind::InvalidInput
            }
            Self::InUse { .. } => io::ErrorKind::AddrInUse,
            Self::NotLocal(_) => io::ErrorKind::AddrNotAvailable,
            Self::NoRoute(_) => io::ErrorKind::NetworkUnreachable,
            Self::Exhausted(_) => io::ErrorKind::OutOfMemory,
            Self::Socket(_, cause) => cause.kind(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => write!(f, "there is no such ID or channel"),
            Self::WrongState(state) => write!(f, "the ID {state}"),
            Self::InUse { address, by_udp: true, .. } => {
                write!(f, "the address {address} is in use, as a UDP port of this host")
            }
            Self::InUse { address, .. } => write!(f, "the address {address} is in use"),
            Self::NotLocal(ip) => write!(f, "{ip} is not an address of the device"),
            Self::NoRoute(ip) => write!(f, "no address of the device has a route to {ip}"),
            Self::BadAddress(why) => write!(f, "{why}"),
            Self::TooLong(room) => {
                write!(f, "the message has room for {room} bytes of private data")
            }
            Self::Exhausted(what) => write!(f, "the device has no room for more {what}"),
            Self::Socket(address, cause) => write!(f, "cannot bind UDP {address}: {cause}"),
        }
    }
}

impl error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}
