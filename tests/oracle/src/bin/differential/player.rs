//! What is asked of both drivers, and what they answer.

use anyhow::Result;

use crate::script::{FORGED_KEY, Post, Segment, Setup};

pub trait Player {
    /// Opens the device, registers its memory, and connects the queue pairs. The memory gets the
    /// iovas of `other`, if the driver lets its caller choose.
    fn open(&mut self, setup: &Setup, other: &Names) -> Result<Names>;

    fn post(&mut self, posts: &[Post]) -> Result<()>;

    /// Arms the completion queue, and tells whether an event had come since the last time.
    fn arm(&mut self, solicited_only: bool) -> Result<bool>;

    /// Takes every completion that there is.
    fn poll(&mut self) -> Result<Vec<Completion>>;

    /// Moves both queue pairs to the error state.
    fn abort(&mut self) -> Result<()>;

    fn close(&mut self) -> Result<()>;
}

/// What a side's objects are called. Its NIC draws the numbers and the key at random.
#[derive(Clone, Copy, Debug, Default)]
pub struct Names {
    pub qps: [u32; 2],
    pub key: u32,
    pub address: u64,
    /// The same for the buffers, and how far apart they are.
    pub buffers_key: u32,
    pub buffers_address: u64,
    pub buffers_stride: u64,
    /// The last two bytes of the NIC's GID, which are those of its MAC address too.
    pub host: u16,
}

impl Names {
    pub fn buffer(&self, index: u32) -> u64 {
        self.buffers_address + u64::from(index) * self.buffers_stride
    }

    /// A segment's address and key.
    pub fn locate(&self, segment: &Segment) -> (u64, u32) {
        (self.address + segment.offset, if segment.forged { FORGED_KEY } else { self.key })
    }
}

/// A completion in the numbers of libibverbs, less what that leaves undefined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub qp: usize,
    pub status: u32,
    pub opcode: Option<u32>,
    pub len: Option<u32>,
    pub immediate: Option<u32>,
    /// The number of the queue pair that sent a datagram.
    pub sender: Option<u32>,
}

impl Completion {
    pub fn defined(self) -> Self {
        use bellpull_hw_specs::uverbs::wc_opcode::{RDMA_WRITE, SEND};
        match (self.status, self.opcode) {
            (0, Some(SEND | RDMA_WRITE)) => Self { len: None, immediate: None, ..self },
            (0, _) => self,
            _ => Self { opcode: None, len: None, immediate: None, ..self },
        }
    }
}
