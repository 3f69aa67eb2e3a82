//! Heat spreads over a torus, of which each rank has a strip.
//!
//! ```sh
//! cargo build --release --package bellpull-examples --example halo
//! mpirun -np 4 target/release/examples/halo [STEPS]
//! ```
//!
//! At each step a rank puts its two outer rows in its neighbours' memory, each with a signal, and
//! waits for theirs. A neighbour on this host is reached through a mapping and any other by RDMA,
//! by the same code. At the end each rank checks its strip against a serial run.

use std::error::Error;
use std::process::ExitCode;

use bellpull::{Engine, EngineOptions, Signal, Symmetric, Team, TeamOptions};

const WIDTH: usize = 256;
const ROWS_PER_RANK: usize = 16;

type Row = [f64; WIDTH];

/// The side from which a row arrives.
#[derive(Clone, Copy)]
enum Side {
    Above,
    Below,
}

/// A slot holds a row, and then the number of its step.
const ROW: usize = size_of::<Row>();
const SLOT: usize = ROW + 8;

/// A neighbour can be one step ahead and no more, so odd and even steps have a slot each.
fn slot(side: Side, step: u64) -> usize {
    SLOT * (2 * side as usize + step as usize % 2)
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // In one write, since the ranks share a terminal.
    let line = format!("halo: {error}\n");
    eprint!("{line}");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    let steps = std::env::args_os().nth(1).map_or(Ok(100), |text| {
        let steps = text.to_str().and_then(|text| text.trim().parse::<u64>().ok());
        steps.ok_or_else(|| format!("{text:?} is not a number of steps, such as 100"))
    })?;
    let mut team = Team::join(&Engine::open(&EngineOptions::default())?, &TeamOptions::default())?;
    let (rank, size) = (team.rank(), team.size());
    let (above, below) = ((rank + size - 1) % size, (rank + 1) % size);
    let halo = team.allocate(4 * SLOT)?;
    for neighbour in [above, below] {
        let (peer, key) = team.reach(neighbour, &halo)?;
        println!("rank {rank} reaches rank {neighbour} by {}", peer.path(key));
    }

    let ours = rank * ROWS_PER_RANK..(rank + 1) * ROWS_PER_RANK;
    let mut strip: Vec<Row> = ours.clone().map(initial).collect();
    for step in 1..=steps {
        send(&mut team, &halo, above, slot(Side::Below, step), &strip[0], step)?;
        send(&mut team, &halo, below, slot(Side::Above, step), &strip[ROWS_PER_RANK - 1], step)?;
        let top = receive(&mut team, &halo, slot(Side::Above, step), step)?;
        let bottom = receive(&mut team, &halo, slot(Side::Below, step), step)?;
        strip = diffuse(&top, &strip, &bottom);
    }

    let (mut p2p, mut rdma) = (0, 0);
    for id in team.worker().peers().collect::<Vec<_>>() {
        let statistics = team.worker().peer(id)?.statistics();
        (p2p, rdma) = (p2p + statistics.p2p_bytes, rdma + statistics.rdma_bytes);
    }
    team.leave()?;
    if strip != serial(size * ROWS_PER_RANK, steps)[ours] {
        return Err(format!("rank {rank} differs from the serial result").into());
    }
    println!("rank {rank} matches the serial result: {p2p} bytes by p2p, {rdma} by rdma");
    Ok(())
}

fn send(
    team: &mut Team,
    halo: &Symmetric,
    rank: usize,
    slot: usize,
    row: &Row,
    step: u64,
) -> bellpull::Result<()> {
    let (mut peer, key) = team.reach(rank, halo)?;
    peer.put_with_signal(key, slot, row, Signal::set(key, slot + ROW, step)).post()
}

fn receive(team: &mut Team, halo: &Symmetric, slot: usize, step: u64) -> bellpull::Result<Row> {
    team.wait_until(halo, slot + ROW, |arrived| arrived == step)?;
    let mut bytes = [[0; 8]; WIDTH];
    halo.local().read(slot, bytes.as_flattened_mut())?;
    Ok(bytes.map(f64::from_ne_bytes))
}

fn initial(y: usize) -> Row {
    std::array::from_fn(|x| ((x * x + 7 * y * y + x * y) % 101) as f64)
}

/// One step of the five-point stencil, on the rows between `top` and `bottom`.
fn diffuse(top: &Row, rows: &[Row], bottom: &Row) -> Vec<Row> {
    let padded: Vec<&Row> = [top].into_iter().chain(rows).chain([bottom]).collect();
    let step = |near: &[&Row]| {
        std::array::from_fn(|x| {
            let (left, right) = (near[1][(x + WIDTH - 1) % WIDTH], near[1][(x + 1) % WIDTH]);
            (near[0][x] + left + near[1][x] + right + near[2][x]) / 5.0
        })
    };
    padded.windows(3).map(step).collect()
}

fn serial(height: usize, steps: u64) -> Vec<Row> {
    let grid: Vec<Row> = (0..height).map(initial).collect();
    (0..steps).fold(grid, |grid, _| diffuse(&grid[height - 1], &grid, &grid[0]))
}
