//! The buffers between frames and a stream of bytes.
//!
//! Each frees its memory when it runs empty, so an idle session has none on the heap for them.

use std::collections::VecDeque;

use bellpull_base::error;

use crate::Result;
use crate::wire::Frame;

/// The most bytes that wait to be sent. Only a peer that asks and never reads gets near this.
pub(super) const MAX_OUTPUT: usize = 2 << 20;

/// Bytes that have arrived. Once its frames are taken, it holds less than one frame.
#[derive(Default)]
pub(super) struct Input {
    bytes: Vec<u8>,
    /// Where the next frame starts.
    start: usize,
}

impl Input {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Takes the next frame, if all of it has arrived.
    pub fn next_frame(&mut self) -> Result<Option<Frame>> {
        if let Some((frame, len)) = Frame::decode(&self.bytes[self.start..])? {
            self.start += len;
            return Ok(Some(frame));
        }
        if self.start > 0 {
            *self = Self { bytes: self.bytes[self.start..].to_vec(), start: 0 };
        }
        Ok(None)
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        self.bytes.capacity()
    }
}

/// Bytes that the stream has yet to take.
#[derive(Default)]
pub(super) struct Output(VecDeque<u8>);

impl Output {
    /// Appends a frame. If that makes too many bytes, they are all dropped.
    pub fn push(&mut self, frame: &Frame) -> Result<()> {
        let bytes = frame.encode();
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            *self = Self::default();
            return Err(error!(PeerFailed, "it has stopped reading its control connection"));
        }
        self.0.extend(bytes);
        Ok(())
    }

    /// As many of the first bytes as lie in one piece.
    pub fn front(&self) -> &[u8] {
        self.0.as_slices().0
    }

    pub fn consume(&mut self, len: usize) {
        if len < self.0.len() {
            self.0.drain(..len);
        } else {
            *self = Self::default();
        }
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        self.0.capacity()
    }
}
