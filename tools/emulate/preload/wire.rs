//! What the preloaded library and the supervisor agree on. Both compile this file.
//!
//! An open node is a connection to the supervisor. The program asks one thing at a time, and each
//! question ends with [`Message::Done`].

use core::ffi::CStr;

/// The variable that names the directory which stands in for `/`.
pub const ROOT_VARIABLE: &CStr = c"BELLPULL_EMULATION";
/// The device node. Under that directory, it is the supervisor's socket.
pub const NODE: &str = "/dev/infiniband/uverbs0";
/// The connection manager's node, likewise.
pub const CM_NODE: &str = "/dev/infiniband/rdma_cm";
/// The node's major and minor number, which are Linux's for the first uverbs device.
pub const DEVICE_NUMBER: (u32, u32) = (231, 192);
/// Those of [`CM_NODE`], which is a miscellaneous device.
pub const CM_DEVICE_NUMBER: (u32, u32) = (10, 120);
/// The most that one instruction stores.
pub const WIDEST_STORE: usize = 64;

/// One datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The first. It carries the program's `/proc/self` and `/proc/self/mem`.
    Open,
    /// Asks for an ioctl.
    Command { address: u64 },
    /// Asks for a mapping. A good answer carries the file to map.
    Map { offset: u64, len: u64, writable: bool },
    /// Reports a store to a mapping.
    Store { offset: u64, len: u8, bytes: [u8; WIDEST_STORE] },
    /// From the supervisor, during a command. It carries a file for the program to keep.
    Install,
    /// Answers that with the file's descriptor, or a negative number if there was no room.
    Installed { fd: i32 },
    /// From the supervisor: 0, or why not.
    Done { errno: i32 },
    /// As `Open`, for [`CM_NODE`], which the program will know as `fd`. Each later question carries
    /// a socket for its answer.
    OpenChannel { fd: i32 },
    /// Asks for a command of rdma_cm. `taker` is the thread that last took an event, or 0 if that
    /// is the one which asks.
    Write { address: u64, len: u32, taker: u32 },
    /// Asks only for the channel's `Retract`s, after another channel has taken events from it.
    Settle,
    /// From the supervisor, before `Done`: a token in the channel stands for nothing, so take it out.
    Retract,
}

/// A kind, two numbers and the bytes of a store.
pub type Datagram = [[u8; 8]; 3 + WIDEST_STORE / 8];

impl Message {
    pub fn encode(self) -> Datagram {
        let mut datagram = Datagram::default();
        let words = match self {
            Self::Open => [1, 0, 0],
            Self::Command { address } => [2, address, 0],
            Self::Map { offset, len, writable } => [3 + u64::from(writable), offset, len],
            Self::Store { offset, len, bytes } => {
                datagram[3..].as_flattened_mut().copy_from_slice(&bytes);
                [5, offset, len.into()]
            }
            Self::Install => [6, 0, 0],
            Self::Installed { fd } => [7, fd as u64, 0],
            Self::Done { errno } => [8, errno as u64, 0],
            Self::OpenChannel { fd } => [9, fd as u64, 0],
            Self::Write { address, len, taker } => {
                [10, address, u64::from(taker) << 32 | u64::from(len)]
            }
            Self::Settle => [11, 0, 0],
            Self::Retract => [12, 0, 0],
        };
        datagram[..3].copy_from_slice(&words.map(u64::to_ne_bytes));
        datagram
    }

    pub fn decode(datagram: &Datagram) -> Option<Self> {
        let [kind, first, second] = [0, 1, 2].map(|index| u64::from_ne_bytes(datagram[index]));
        Some(match kind {
            1 => Self::Open,
            2 => Self::Command { address: first },
            3 | 4 => Self::Map { offset: first, len: second, writable: kind == 4 },
            5 if second <= WIDEST_STORE as u64 => {
                let bytes = *datagram.as_flattened().last_chunk()?;
                Self::Store { offset: first, len: second as u8, bytes }
            }
            6 => Self::Install,
            7 => Self::Installed { fd: first as i32 },
            8 => Self::Done { errno: first as i32 },
            9 => Self::OpenChannel { fd: first as i32 },
            10 => Self::Write { address: first, len: second as u32, taker: (second >> 32) as u32 },
            11 => Self::Settle,
            12 => Self::Retract,
            _ => return None,
        })
    }
}
