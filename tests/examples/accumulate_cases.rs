//! Runs the accumulates in a file, for `cargo xtask oracle` to compare with Open MPI's.
//!
//! Its arguments are the method and the file. `accumulate.c` in the oracle defines the lines.

use std::{env, fs};

use bellpull::Reduce::{self, *};
use bellpull::{
    Access, Accumulation, Engine, EngineOptions, Layout, MemoryOptions, Peer, RemoteKey, Scalar,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const OPERATIONS: [Reduce; 12] =
    [Sum, Product, Min, Max, Replace, NoOp, And, Or, Xor, LogicalAnd, LogicalOr, LogicalXor];

struct Case<'a, 'w> {
    peer: &'a mut Peer<'w>,
    key: &'a RemoteKey,
    op: Reduce,
    blocks: usize,
    block: usize,
    strides: [usize; 2],
    origin: Vec<u8>,
}

impl Case<'_, '_> {
    /// Gives the previous values.
    fn run<T: Scalar, const N: usize>(
        self,
        decode: fn([u8; N]) -> T,
        encode: fn(T) -> [u8; N],
    ) -> Result<Vec<u8>> {
        let Self { peer, key, op, blocks, block, strides, origin } = self;
        let data: Vec<_> = origin.as_chunks().0.iter().copied().map(decode).collect();
        let [remote, local] = strides.map(|stride| Layout::strided(blocks, block, stride));
        let mut previous = vec![T::default(); blocks * block];
        peer.accumulate_strided(key, 0, remote, op, &data, local, Some(&mut previous)).wait()?;
        Ok(previous.into_iter().flat_map(encode).collect())
    }
}

fn from_hex(text: &str) -> Result<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| Ok(u8::from_str_radix(&text[at..at + 2], 16)?)).collect()
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn main() -> Result<()> {
    let [_, method, file] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("the arguments are `atomics` or `locked`, and a file".into());
    };
    let mut options = MemoryOptions::default();
    if method == "locked" {
        options.accumulation = Accumulation::Locked;
    }
    let engine = Engine::open(&EngineOptions::default())?;
    let memory = engine.allocate_with(4096, &options)?;
    let grant = memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?;
    let mut worker = engine.worker()?;
    let id = worker.loopback()?;
    let peer = &mut worker.peer(id)?;
    let key = &peer.unpack(&grant.pack())?;

    for line in fs::read_to_string(file)?.lines() {
        let words: Vec<_> = line.split(' ').collect();
        let [kind, op, blocks, block, far, near, target, origin] = words[..] else {
            return Err(format!("not a case: {line}").into());
        };
        let op = OPERATIONS.into_iter().find(|known| format!("{known:?}") == op).ok_or(op)?;
        let (blocks, block, strides) =
            (blocks.parse()?, block.parse()?, [far.parse()?, near.parse()?]);
        let mut target = from_hex(target)?;
        memory.write(0, &target)?;
        let case = Case { peer, key, op, blocks, block, strides, origin: from_hex(origin)? };
        macro_rules! by_type {
            ($($type:ident)*) => {
                match kind {
                    $(stringify!($type) => case.run($type::from_le_bytes, $type::to_le_bytes)?,)*
                    _ => return Err(format!("not a type: {kind}").into()),
                }
            };
        }
        let previous = by_type!(u8 u16 u32 u64 i8 i16 i32 i64 f32 f64);
        memory.read(0, &mut target)?;
        println!("= {} {}", to_hex(&previous), to_hex(&target));
    }
    Ok(())
}
