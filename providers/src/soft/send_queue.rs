//! Send WQEs: five words, then the inline bytes or the gather list.

use std::sync::atomic::Ordering::Relaxed;

use bellpull_roce::{self as roce, Atomic, Remote, Route, SendWqe};
use slab::Slab;

use super::ring::{self, Ring, SEGMENT_WORDS, join, split};
use crate::Result;
use crate::provider::{Destination, Wqe};
use crate::sync::AtomicU64;
use crate::verbs::{Data, Operation, QueueLimits};

/// Flags and count, remote address, remote key and immediate, operand, value to compare.
/// A datagram has its queue pair and Q_Key for the address, and its address handle for the key.
const HEADER_WORDS: usize = 5;

const WRITE: u32 = 1 << 0;
const READ: u32 = 1 << 1;
const FETCH_ADD: u32 = 1 << 2;
const COMPARE_SWAP: u32 = 1 << 3;
const DATAGRAM: u32 = 1 << 4;
/// With none of these flags, it is a send.
const OPERATION: u32 = WRITE | READ | FETCH_ADD | COMPARE_SWAP | DATAGRAM;
const IMMEDIATE: u32 = 1 << 5;
const SIGNALED: u32 = 1 << 6;
const FENCED: u32 = 1 << 7;
const SOLICITED: u32 = 1 << 8;
/// The count is of bytes, not of segments.
const INLINE: u32 = 1 << 9;

#[derive(Debug)]
pub(super) struct SendQueue(pub Ring);

impl SendQueue {
    pub fn new(limits: &QueueLimits) -> Result<Self> {
        let list = limits.send_segments as usize * SEGMENT_WORDS;
        let data = list.max(limits.inline.div_ceil(8) as usize);
        Ring::new(limits.send_depth, HEADER_WORDS + data).map(Self)
    }

    /// As the owner, writes a request.
    #[inline]
    pub fn write(&self, position: u32, wqe: Wqe, data: Data<'_>) {
        self.write_as(position, opcode(wqe.operation), wqe, data);
    }

    /// As the owner, writes a datagram.
    #[inline]
    pub fn write_datagram(&self, position: u32, mut wqe: Wqe, to: &Destination, data: Data<'_>) {
        (wqe.remote.address, wqe.remote.key) = (join(to.number, to.qkey), to.ah_number);
        self.write_as(position, opcode(wqe.operation) | DATAGRAM, wqe, data);
    }

    #[inline(always)]
    fn write_as(&self, position: u32, opcode: u32, wqe: Wqe, data: Data<'_>) {
        let (header, body) = self.0.entry(position).split_at(HEADER_WORDS);
        let (kind, count) = match data {
            Data::Inline(bytes) => {
                ring::write_bytes(body, bytes);
                (INLINE, bytes.len())
            }
            _ => {
                ring::write_segments(body, data.segments());
                (0, data.segments().len())
            }
        };
        let flag = |set: bool, bit: u32| if set { bit } else { 0 };
        let flags = opcode
            | kind
            | flag(wqe.signaled, SIGNALED)
            | flag(wqe.fenced, FENCED)
            | flag(wqe.solicited, SOLICITED);
        let words: [_; HEADER_WORDS] = [
            join(flags, count as u32),
            wqe.remote.address,
            join(wqe.rkey(), wqe.immediate),
            wqe.operand,
            wqe.compare,
        ];
        header.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }

    /// As the device, describes a request in `wqe`. Returns false if none is published there.
    #[inline]
    pub fn read(&self, position: u32, ahs: &Slab<roce::Path>, wqe: &mut SendWqe) -> bool {
        let Some((header, body)) = self.0.published(position).and_then(<[_]>::split_first_chunk)
        else {
            return false;
        };
        let [control, address, keyed, operand, compare]: [_; HEADER_WORDS] =
            header.each_ref().map(|word: &AtomicU64| word.load(Relaxed));
        let ((flags, count), (key, immediate)) = (split(control), split(keyed));
        let has = |flag: u32| flags & flag != 0;
        let (remote, immediate) = (Remote { address, key }, has(IMMEDIATE).then_some(immediate));
        wqe.operation = match flags & OPERATION {
            WRITE => roce::Operation::Write(remote, immediate),
            READ => roce::Operation::Read(remote),
            FETCH_ADD => roce::Operation::Atomic(remote, Atomic::FetchAdd(operand)),
            COMPARE_SWAP => {
                roce::Operation::Atomic(remote, Atomic::CompareSwap { compare, swap: operand })
            }
            DATAGRAM => {
                let ((qp, qkey), route) = (split(address), ahs.get(key as usize).map(Route::from));
                wqe.destination = route.map(|route| roce::Destination { route, qp, qkey });
                roce::Operation::Send(immediate)
            }
            _ => roce::Operation::Send(immediate),
        };
        (wqe.signaled, wqe.fence, wqe.solicited) = (has(SIGNALED), has(FENCED), has(SOLICITED));
        wqe.next = position.wrapping_add(1);
        match has(INLINE) {
            true => ring::read_bytes(body, count as usize, &mut wqe.inline),
            false => ring::read_segments(body, count as usize, &mut wqe.sges),
        }
        true
    }
}

#[inline]
fn opcode(operation: Operation) -> u32 {
    match operation {
        Operation::Write => WRITE,
        Operation::WriteWithImmediate => WRITE | IMMEDIATE,
        Operation::Read => READ,
        Operation::FetchAdd => FETCH_ADD,
        Operation::CompareSwap => COMPARE_SWAP,
        Operation::SendWithImmediate => IMMEDIATE,
        Operation::Send
        | Operation::Receive
        | Operation::ReceiveWrite
        | Operation::ReceiveDatagram => 0,
    }
}
