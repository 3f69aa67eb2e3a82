//! Makes up one of the engine's operations, says what it means, and runs it in one of four ways.

use bellpull::{
    Access, Buffer, Counter, Error, Layout, Memory, Op, OpKind, Peer, Reduce, RemoteKey, Result,
    Signal, Worker,
};

use crate::support::Input;

pub struct Scene<'a> {
    pub peer: Peer<'a>,
    pub key: &'a RemoteKey,
    /// Dropped as soon as the call returns, whatever is in flight.
    pub local: Memory,
    pub buffer: Option<Buffer>,
    pub counter: &'a Counter,
    pub id: u64,
}

#[derive(Debug)]
pub struct Meaning {
    /// Whether all of it lies within the key.
    pub is_within: bool,
    /// Rights without which it must be refused, and with which it must not be.
    pub needs: Access,
    pub suffices: Access,
    /// What it leaves in the key's memory, and where.
    pub stores: Vec<(usize, Vec<u8>)>,
    pub fetches: Vec<u8>,
}

/// Waits for a request.
pub type Collect = Box<dyn FnOnce(&mut Worker) -> Result<()>>;

/// Where an operation stands when the call that ran it returns.
pub enum Stage {
    /// With the bytes that it fetched.
    Complete(Vec<u8>),
    Failed(Error),
    Posted,
    Started(Collect),
}

/// `memory` is what the key's range holds now.
pub fn invent(input: &mut Input<'_>, scene: Scene<'_>, memory: &[u8]) -> (Meaning, Stage) {
    let Scene { mut peer, key, local, mut buffer, counter, id } = scene;
    let way = Way { number: input.below(6), counter, id };
    let len = input.range(local.len()).len().max(1);
    let at = input.start(memory.len(), len as u64) as usize;
    let mut data = Vec::from_iter((0..len).map(|index| (index as u64 * 3 + id) as u8));
    local.write(0, &data).unwrap();
    let span = local.span(..len).unwrap();
    if let Some(buffer) = &mut buffer {
        buffer.set_len(len).unwrap();
        buffer.copy_from_slice(&data);
    }

    let old = |len| memory.get(at..)?.get(..len);
    let meaning = |needs, len, stores, fetches: bool| Meaning {
        is_within: old(len).is_some(),
        needs,
        suffices: needs,
        stores,
        fetches: old(len).filter(|_| fetches).unwrap_or_default().to_vec(),
    };
    let put = meaning(Access::WRITE, len, vec![(at, data.clone())], false);
    let get = meaning(Access::READ, len, Vec::new(), true);
    let word = old(8).map_or(0, |bytes| u64::from_ne_bytes(bytes.try_into().unwrap()));
    let atomic = |new: u64| {
        let it = meaning(Access::ATOMIC, 8, vec![(at, new.to_ne_bytes().into())], true);
        Meaning { is_within: it.is_within && at.is_multiple_of(8), ..it }
    };
    let (nothing, all) = (|()| Vec::new(), Access::READ | Access::WRITE | Access::ATOMIC);

    match (input.below(10), buffer) {
        (0, Some(buffer)) => (put, way.run(peer.put(key, at, buffer), |_| Vec::new())),
        (1, _) => (put, way.run(peer.put(key, at, span), nothing)),
        (2, Some(buffer)) => (get, way.run(peer.get(key, at, buffer), |buffer| buffer.to_vec())),
        (3, _) => {
            let stage = way.run(peer.get(key, at, span), nothing);
            local.read(0, &mut data).unwrap();
            (get, stage.having_fetched(data))
        }
        (4, _) => (get, way.run(peer.get(key, at, &mut data[..]), nothing).having_fetched(data)),
        (5, _) => {
            let stage = way.run(peer.fetch_add(key, at, id), |old| old.to_ne_bytes().into());
            (atomic(word.wrapping_add(id)), stage)
        }
        (6, _) => {
            data.truncate(40);
            let sums = old(data.len()).into_iter().flatten().zip(&data);
            let stores = vec![(at, sums.map(|(old, add)| old.wrapping_add(*add)).collect())];
            let it =
                Meaning { suffices: all, ..meaning(Access::ATOMIC, data.len(), stores, false) };
            (it, way.run(peer.accumulate(key, at, Reduce::Sum, &data), nothing))
        }
        (7, _) => {
            let block = len.div_ceil(1 + input.below(8));
            let (blocks, stride) = (len / block, block + input.below(64));
            let starts = (0..blocks).map(|index| at.wrapping_add(index * stride));
            let stores = starts.zip(data.chunks(block).map(<[u8]>::to_vec)).collect();
            let it = meaning(Access::WRITE, (blocks - 1) * stride + block, stores, false);
            let (there, here) =
                (Layout::strided(blocks, block, stride), Layout::contiguous(blocks * block));
            (it, way.run(peer.put_strided(key, at, there, &data[..], here), nothing))
        }
        (8, _) => {
            let mut it = Meaning { suffices: all, ..put };
            it.is_within &= memory.len() >= 8;
            it.stores.push((0, id.to_ne_bytes().into()));
            let signal = Signal::set(key, 0, id);
            (it, way.run(peer.put_with_signal(key, at, &data[..], signal), nothing))
        }
        _ => (put, way.run(peer.put(key, at, &data[..]), nothing)),
    }
}

struct Way<'a> {
    number: usize,
    counter: &'a Counter,
    id: u64,
}

impl Way<'_> {
    fn run<K: OpKind>(self, op: Op<'_, K>, fetched: fn(K::Output) -> Vec<u8>) -> Stage {
        let stage = match self.number {
            0..3 => op.wait().map(|output| Stage::Complete(fetched(output))),
            3 => op.post().map(|()| Stage::Posted),
            4 => op.count(self.counter).map(|()| Stage::Posted),
            _ => op.start_as(self.id).map(|request| {
                Stage::Started(Box::new(|worker| {
                    worker.wait(request).map(drop).map_err(Into::into)
                }))
            }),
        };
        stage.unwrap_or_else(|error| Stage::Failed(error.into()))
    }
}

impl Stage {
    fn having_fetched(self, bytes: Vec<u8>) -> Self {
        if matches!(self, Self::Complete(_)) { Self::Complete(bytes) } else { self }
    }
}
