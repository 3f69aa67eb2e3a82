//! What atomics and accumulates must do, one element at a time and sharing no code with the engine.

use bellpull::Reduce::{self, *};
use bellpull::{Layout, Peer, RemoteKey, Result, Scalar};
use fastrand::Rng;

/// A [`Layout`] that can list its elements.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub blocks: usize,
    pub block: usize,
    pub gap: usize,
}

impl Shape {
    pub fn layout(self) -> Layout {
        Layout::strided(self.blocks, self.block, self.block + self.gap)
    }

    pub fn elements(self) -> impl Iterator<Item = usize> {
        let starts = (0..self.blocks).map(move |index| index * (self.block + self.gap));
        starts.flat_map(move |start| start..start + self.block)
    }

    pub fn extent(self) -> usize {
        self.blocks * (self.block + self.gap)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Unsigned,
    Signed,
    Float,
}

/// Where an operation applies.
pub struct Place<'a, 'w> {
    pub peer: &'a mut Peer<'w>,
    pub key: &'a RemoteKey,
    pub offset: usize,
}

/// With the layouts, the data, and room for the previous values if they are wanted.
type Accumulate = fn(Place, Reduce, [Layout; 2], &[u64], Option<&mut [u64]>) -> Result<()>;

/// A [`Scalar`], with its values as bits so that the tests need not be generic.
pub struct Type {
    pub name: &'static str,
    pub width: usize,
    class: Class,
    pub accumulate: Accumulate,
    /// A reduction, or else a compare-and-swap from the first value to the second.
    pub atomic: fn(Place, Option<Reduce>, [u64; 2]) -> Result<u64>,
}

trait Bits: Scalar {
    fn of(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! types {
    ($($type:ident $class:ident),*) => {
        $(impl Bits for $type {
            fn of(bits: u64) -> Self {
                Self::from_le_bytes(*bits.to_le_bytes().first_chunk().unwrap())
            }

            fn bits(self) -> u64 {
                load(&self.to_le_bytes())
            }
        })*

        pub const TYPES: &[Type] = &[$(Type {
            name: stringify!($type),
            width: size_of::<$type>(),
            class: Class::$class,
            accumulate: accumulate::<$type>,
            atomic: atomic::<$type>,
        }),*];
    };
}

types! {
    u8 Unsigned, u16 Unsigned, u32 Unsigned, u64 Unsigned,
    i8 Signed, i16 Signed, i32 Signed, i64 Signed, f32 Float, f64 Float
}

fn accumulate<T: Bits>(
    Place { peer, key, offset }: Place,
    op: Reduce,
    [remote, local]: [Layout; 2],
    data: &[u64],
    previous: Option<&mut [u64]>,
) -> Result<()> {
    let data: Vec<_> = data.iter().map(|&bits| T::of(bits)).collect();
    let mut found = previous.as_ref().map(|previous| vec![T::default(); previous.len()]);
    peer.accumulate_strided(key, offset, remote, op, &data, local, found.as_deref_mut()).wait()?;
    for (previous, found) in previous.into_iter().flatten().zip(found.into_iter().flatten()) {
        *previous = found.bits();
    }
    Ok(())
}

fn atomic<T: Bits>(place: Place, op: Option<Reduce>, [first, second]: [u64; 2]) -> Result<u64> {
    let Place { peer, key, offset } = place;
    match op {
        Some(op) => peer.atomic(key, offset, op, T::of(first)).wait(),
        None => peer.atomic_compare_swap(key, offset, T::of(first), T::of(second)).wait(),
    }
    .map(T::bits)
}

pub fn load(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

impl Type {
    pub fn operations(&self) -> &'static [Reduce] {
        let all = &[
            Sum, Product, Min, Max, Replace, NoOp, And, Or, Xor, LogicalAnd, LogicalOr, LogicalXor,
        ];
        if self.class == Class::Float { &all[..6] } else { all }
    }

    /// A value, which is often one at an edge.
    pub fn draw(&self, rng: &mut Rng) -> u64 {
        let top = 1u64 << (8 * self.width - 1);
        match (self.class, rng.usize(..8)) {
            (Class::Float, 0) => self.narrow(0.0),
            (Class::Float, _) => self.narrow((rng.f64() - 0.5) * 1e6),
            (_, edge @ ..4) => [0, top, top - 1, top | (top - 1)][edge],
            _ => rng.u64(..) & (top | (top - 1)),
        }
    }

    pub fn store(&self, bytes: &mut [u8], at: usize, bits: u64) {
        bytes[at..][..self.width].copy_from_slice(&bits.to_le_bytes()[..self.width]);
    }

    /// Applies `op` to the element at `at`, and gives what that was.
    pub fn apply(&self, bytes: &mut [u8], at: usize, op: Reduce, origin: u64) -> u64 {
        let target = load(&bytes[at..][..self.width]);
        let (a, b) = (self.integer(target), self.integer(origin));
        let (x, y) = (self.float(target), self.float(origin));
        let is_float = self.class == Class::Float;
        let is_less = if is_float { y < x } else { b < a };
        let result = match op {
            // A double holds enough bits that rounding twice is the same as rounding once.
            Sum if is_float => self.narrow(x + y),
            Product if is_float => self.narrow(x * y),
            Sum => (a + b) as u64,
            Product => a.wrapping_mul(b) as u64,
            Min => [target, origin][usize::from(is_less)],
            Max => [origin, target][usize::from(is_less)],
            And => target & origin,
            Or => target | origin,
            Xor => target ^ origin,
            LogicalAnd => (a != 0 && b != 0).into(),
            LogicalOr => (a != 0 || b != 0).into(),
            LogicalXor => ((a == 0) ^ (b == 0)).into(),
            Replace => origin,
            NoOp => target,
            _ => panic!("the reference lacks {op:?}"),
        };
        self.store(bytes, at, result);
        target
    }

    fn integer(&self, bits: u64) -> i128 {
        let is_negative = self.class == Class::Signed && bits >> (8 * self.width - 1) == 1;
        i128::from(bits) - (i128::from(is_negative) << (8 * self.width))
    }

    fn float(&self, bits: u64) -> f64 {
        if self.width == 4 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) }
    }

    fn narrow(&self, value: f64) -> u64 {
        if self.width == 4 { (value as f32).to_bits().into() } else { value.to_bits() }
    }
}
