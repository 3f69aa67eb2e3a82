//! The differential test: the same random work goes to rdma-core and to Bellpull, each on a model
//! of its own, and everything that the two tell their NICs must be the same.
//!
//! ```text
//!            ┌─ vendor ── player.c ── libibverbs, libmlx5 or libbnxt_re ── recorder ── model
//!   script ──┤                                                              judge
//!            └─ ours ──── the verbs API ── our provider ────────────────── recorder ── model
//! ```
//!
//! `differences` lists what may differ, and why.

mod buffer_script;
mod commands;
mod contest;
mod differences;
mod judge;
mod ours;
mod player;
mod recorder;
mod rings;
mod script;
mod vendor;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bellpull_models::{Machine, Model, ModelOptions};
use clap::Parser;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use buffer_script::BufferScript;
use contest::{Contest, Side, Totals};
use differences::Tally;
use ours::Ours;
use recorder::Recorder;
use script::{Script, Setup};
use vendor::Vendor;

/// Reached only by a driver that hangs.
const PATIENCE: Duration = Duration::from_secs(20);

/// Enough sends on one queue pair to wrap every 16-bit counter.
const MARATHON: u64 = 66_000;

/// Compares Bellpull's driver for a NIC with rdma-core's.
#[derive(Clone, Parser)]
struct Arguments {
    /// A model, such as mlx5-model
    #[arg(value_parser = |name: &str| Model::named(name).ok_or("no such model"))]
    model: Model,

    /// player.c, compiled
    player: PathBuf,

    /// Variants of the model, such as no-blueflame
    #[arg(long, default_value = "")]
    variant: String,

    /// Post at least this many send WQEs. If they suffice, the first 66,000 go to one queue pair
    #[arg(long, default_value_t = 10_000)]
    sends: u64,

    /// Receive from a shared queue
    #[arg(long)]
    shared: bool,

    /// Use UD queue pairs
    #[arg(long)]
    datagrams: bool,

    /// Seeds the sequences
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).without_time();
    log.with_max_level(tracing_subscriber::filter::LevelFilter::ERROR).init();

    let mut options = ModelOptions::default();
    options.vary(&arguments.variant)?;
    (options.emulated, options.seed) = (true, arguments.seed);
    let (model, recorders) = (arguments.model, [(); 2].map(|()| Arc::new(Recorder::default())));

    let (near, far) = UnixStream::pair()?;
    let mut player = Command::new(&arguments.player);
    player.stdin(OwnedFd::from(far.try_clone()?)).stdout(OwnedFd::from(far));
    let mut conductor = None;
    let ended = bellpull_emulate::supervise(model, player, || {
        let boot = |side: usize| {
            bellpull_models::boot(model, &options, true).map(|it| recorders[side].wrap(it))
        };
        let machines = [boot(0)?, boot(1)?];
        let (theirs, recorders) = (machines[0].clone(), recorders.clone());
        conductor = Some(thread::spawn(move || conduct(&arguments, near, machines, recorders)));
        Ok(theirs)
    });
    ended.map_err(|failure| anyhow!("cannot emulate: {failure:?}"))?;
    conductor
        .context("nothing was conducted")?
        .join()
        .map_err(|_| anyhow!("the conductor panicked"))?
}

fn conduct(
    arguments: &Arguments,
    socket: UnixStream,
    [their_machine, our_machine]: [Arc<dyn Machine>; 2],
    [their_recorder, our_recorder]: [Arc<Recorder>; 2],
) -> Result<()> {
    let mut vendor = Vendor::new(socket)?;
    let mut ours = Ours::new(arguments.model, our_machine.clone())?;
    let pid = vendor.pid()?;
    their_recorder.attach(pid)?;
    our_recorder.attach(process::id() as i32)?;

    let device = ours.device()?.capabilities().clone();
    let sides = [
        Side::new("rdma-core", &mut vendor, their_machine, their_recorder),
        Side::new("Bellpull", &mut ours, our_machine, our_recorder),
    ];
    let is_mlx5 = arguments.model == Model::Mlx5;
    let mut contest = Contest { is_mlx5, sides, totals: Totals::default() };

    let (mut random, mut tally, mut scripts) =
        (fastrand::Rng::with_seed(arguments.seed), Tally::default(), 0);
    let Arguments { shared, datagrams, .. } = *arguments;
    while contest.totals.sends < arguments.sends {
        let is_marathon = scripts == 0 && arguments.sends > MARATHON;
        let (seed, least_depth) = (random.fork(), if is_marathon { 100 } else { 1 });
        let mut sends = |setup: &Setup| {
            // A few laps of the deeper ring, which on a bnxt has 129 spare entries.
            let [a, b] = setup.limits.map(|it| u64::from(it.send_depth));
            if is_marathon { MARATHON } else { random.u64(..500 + 20 * a.max(b)) }
        };
        let (played, setup) = if shared || datagrams {
            let mut script = BufferScript::new(seed, &device, least_depth, shared, datagrams);
            let sends = sends(&script.setup);
            (contest.play_into_buffers(&mut script, sends, &mut tally), script.setup)
        } else {
            let mut script = Script::new(seed, &device, least_depth);
            let sends = sends(&script.setup);
            (contest.play(&mut script, sends, is_marathon, &mut tally), script.setup)
        };
        played
            .with_context(|| format!("script {scripts} of seed {}: {setup:?}", arguments.seed))
            // A player that hangs would not notice that its orders have ended.
            .inspect_err(|_| _ = kill(Pid::from_raw(pid), Signal::SIGKILL))?;
        scripts += 1;
    }

    let Totals { sends, receives, stores, completions, failures } = contest.totals;
    println!(
        "alike in {scripts} scripts: {sends} sends, {receives} receives, {stores} doorbells, \
         {completions} completions, {failures} failed requests\ndeliberate:{tally}"
    );
    Ok(())
}
