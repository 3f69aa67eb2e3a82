//! The engine's accumulates against Open MPI's, on the same input.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::lab::Lab;
use super::{Check, process};

const TYPES: [&str; 10] = ["u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f32", "f64"];
/// The first six apply to floats too.
const OPERATIONS: &str =
    "Sum Product Min Max Replace NoOp And Or Xor LogicalAnd LogicalOr LogicalXor";
/// Blocks, their length, and their strides at the target and at the origin.
const LAYOUTS: [[usize; 4]; 5] =
    [[1, 1, 1, 1], [1, 70, 70, 70], [9, 3, 5, 3], [9, 3, 3, 4], [33, 1, 2, 3]];

pub fn checks() -> Vec<Check> {
    vec![Check::new("accumulate open-mpi", matches_open_mpi)]
}

fn matches_open_mpi(lab: &Lab) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [source, program, file] = ["judge.c", "judge", "cases"].map(|it| directory.path().join(it));
    let cases = cases();
    fs::write(&source, include_str!("accumulate.c"))?;
    fs::write(&file, cases.join("\n"))?;
    process::run(Command::new("mpicc.openmpi").arg(&source).arg("-o").arg(&program))?;

    let mut mpirun = Command::new("mpirun.openmpi");
    mpirun.args("--allow-run-as-root --oversubscribe -n 2".split(' '));
    mpirun.args("--mca pml ob1 --mca btl self,vader --mca osc sm".split(' '));
    // Open MPI 4.1's vector code saturates sums of narrow integers, where its plain code wraps.
    mpirun.args(["--mca", "op", "^avx"]);
    let theirs = answers(mpirun.arg(&program).arg(&file), cases.len())?;

    for device in ["soft", "mlx5-model"] {
        for method in ["atomics", "locked"] {
            let mut ours = Command::new(lab.built.join("examples/accumulate_cases"));
            let ours =
                answers(ours.env("BELLPULL_DEVICE", device).arg(method).arg(&file), cases.len())?;
            for ((case, ours), theirs) in cases.iter().zip(&ours).zip(&theirs) {
                ensure!(ours == theirs, "{device}, {method}: {case}\nours {ours}\nMPI  {theirs}");
            }
        }
    }
    Ok(())
}

fn answers(command: &mut Command, count: usize) -> Result<Vec<String>> {
    let printed = process::run(command)?;
    let lines: Vec<_> =
        printed.lines().filter(|it| it.starts_with('=')).map(String::from).collect();
    ensure!(lines.len() == count, "{} answers to {count} cases:\n{printed}", lines.len());
    Ok(lines)
}

/// Every operation on every type in each layout, as `accumulate.c` reads them.
fn cases() -> Vec<String> {
    let (mut rng, mut cases) = (Rng::with_seed(1), Vec::new());
    for kind in TYPES {
        for op in OPERATIONS.split(' ').take(if kind.starts_with('f') { 6 } else { 12 }) {
            for [blocks, block, far, near] in LAYOUTS {
                let [target, origin] =
                    [far, near].map(|stride| values(&mut rng, kind, blocks * stride));
                cases.push(format!("{kind} {op} {blocks} {block} {far} {near} {target} {origin}"));
            }
        }
    }
    cases
}

/// In hexadecimal. Floats are finite, as MPI leaves the rest to the implementation.
fn values(rng: &mut Rng, kind: &str, count: usize) -> String {
    let width = kind[1..].parse::<usize>().expect("a count of bits") / 8;
    let mut draw = || match (kind, (rng.f64() - 0.5) * 1e6) {
        _ if rng.u8(..4) == 0 => 0,
        ("f32", value) => (value as f32).to_bits().into(),
        ("f64", value) => value.to_bits(),
        _ => rng.u64(..),
    };
    let bytes = (0..count).flat_map(|_| draw().to_le_bytes().into_iter().take(width));
    bytes.map(|byte| format!("{byte:02x}")).collect()
}
