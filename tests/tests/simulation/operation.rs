//! Makes up an operation, and runs it in one of the ways that the engine has.

use bellpull::{
    Buffer, BufferPool, Error, Op, OpKind, Peer, Reduce, RemoteKey, Result, Signal, Worker,
};
use fastrand::Rng;

use crate::reference::{CELL, COUNTER, Effect, End, Reference};

/// Where an operation stands when the call that ran it returns.
pub enum Stage {
    Ended(End),
    /// An event will announce its end, which this then collects.
    Started(Box<dyn FnOnce(&mut Worker) -> End>),
    /// Only a flush tells.
    Posted,
}

trait Fetched {
    fn bytes(self) -> Option<Vec<u8>>;
}

macro_rules! fetched {
    ($($type:ty: $bytes:expr,)*) => {
        $(impl Fetched for $type {
            fn bytes(self) -> Option<Vec<u8>> {
                $bytes(self)
            }
        })*
    };
}

fetched! {
    (): |()| None,
    u32: |word: u32| Some(word.to_le_bytes().into()),
    u64: |word: u64| Some(word.to_le_bytes().into()),
    Buffer: |buffer: Buffer| Some(buffer.to_vec()),
}

fn end(result: Result<impl Fetched, impl Into<Error>>) -> End {
    match result.map_err(Into::into) {
        Ok(output) => End::Complete(output.bytes()),
        Err(error) if error.may_have_applied() => End::Unknown,
        Err(_) => End::NotApplied,
    }
}

fn run<K: OpKind<Output: Fetched>>(op: Op<'_, K>, way: u8, id: u64) -> Stage {
    let staged = match way {
        0 => return Stage::Ended(end(op.wait())),
        1 => op.post().map(|()| Stage::Posted),
        _ => op.start_as(id).map(|it| Stage::Started(Box::new(|worker| end(worker.wait(it))))),
    };
    staged.unwrap_or_else(|error| Stage::Ended(end(Err::<(), _>(error))))
}

/// Returns `None` if the memory has no room for one more.
pub fn invent(
    random: &mut Rng,
    (mut peer, key): (Peer<'_>, &RemoteKey),
    buffers: &BufferPool,
    reference: &mut Reference,
    id: u64,
) -> Option<(Effect, Stage)> {
    let way = random.u8(..6);
    if random.u8(..3) == 0 {
        let (unit, effect) = reference.take_digit()?;
        return Some(match u32::try_from(unit) {
            // No device has this one, so it is a loop of compare-and-swaps.
            Ok(unit) if random.u8(..4) == 0 => {
                (effect, run(peer.atomic(key, COUNTER, Reduce::Sum, unit), way, id))
            }
            _ => (effect, run(peer.fetch_add(key, COUNTER, unit), way, id)),
        });
    }

    let (cell, old) = reference.take_cell()?;
    let (at, mut new) = (cell * CELL, old.clone());
    let lengths = [1, 8, 64, 65, 256, 257, 1025, random.usize(1..=CELL - 8)];
    let mut data = vec![0; random.choice(lengths).unwrap()];
    random.fill(&mut data);
    let len = data.len();
    let buffer = buffers.take().map(|mut buffer| {
        buffer.set_len(len).unwrap();
        buffer.copy_from_slice(&data);
        buffer
    });
    let (mut states, mut fetches) = (Vec::new(), 0);
    let stage = match (random.u8(..9), buffer) {
        (0 | 1, Some(buffer)) => {
            fetches = len;
            run(peer.get(key, at, buffer), way, id)
        }
        (2, _) => {
            fetches = len;
            Stage::Ended(match end(peer.get(key, at, &mut data[..]).wait()) {
                End::Complete(_) => End::Complete(Some(data)),
                failed => failed,
            })
        }
        (3, _) => {
            let (word, swap) = (u64::from_le_bytes(*old.first_chunk()?), random.u64(..));
            let expected = word ^ random.u64(..2);
            new[..8].copy_from_slice(&if expected == word { swap } else { word }.to_le_bytes());
            fetches = 8;
            run(peer.compare_swap(key, at, expected, swap), way, id)
        }
        (4, _) => {
            data.truncate(40);
            new.iter_mut().zip(&data).for_each(|(byte, add)| *byte = byte.wrapping_add(*add));
            run(peer.accumulate(key, at, Reduce::Sum, &data), way, id)
        }
        (5, _) => {
            new[..len].copy_from_slice(&data);
            new[CELL - 8..].copy_from_slice(&id.to_le_bytes());
            let signal = Signal::set(key, at + CELL - 8, id);
            run(peer.put_with_signal(key, at, &data[..], signal), way, id)
        }
        (6, _) => {
            // Two puts to one place, of which the second must win.
            let first: Vec<_> = data.iter().map(|byte| !byte).collect();
            new[..len].copy_from_slice(&first);
            states.push(new.clone());
            new[..len].copy_from_slice(&data);
            let fenced = peer.put(key, at, &first[..]).post().and_then(|()| peer.fence());
            match fenced.map(|()| run(peer.put(key, at, &data[..]), way, id)) {
                Err(_) | Ok(Stage::Ended(End::NotApplied)) => Stage::Ended(End::Unknown),
                Ok(stage) => stage,
            }
        }
        (kind, buffer) => {
            new[..len].copy_from_slice(&data);
            match buffer.filter(|_| kind == 7) {
                Some(buffer) => run(peer.put(key, at, buffer), way, id),
                None => run(peer.put(key, at, &data[..]), way, id),
            }
        }
    };
    states.push(new);
    Some((Effect::Cell { cell, states, fetches }, stage))
}
