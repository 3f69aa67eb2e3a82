//! Plays the same script to both drivers, a round at a time, and has the results judged.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bellpull_models::Machine;

use crate::buffer_script::BufferScript;
use crate::differences::{Difference, Tally};
use crate::judge::{self, Judge};
use crate::player::{Completion, Names, Player};
use crate::recorder::Recorder;
use crate::rings::{self, Places, Ring};
use crate::script::{Round, Script, Setup};
use crate::{PATIENCE, commands};

/// A driver on a model of its own. The model moves only when it is stepped, so that the rings stand
/// still while they are compared, and both sides see their completions at the same points.
pub struct Side<'a> {
    name: &'static str,
    player: &'a mut dyn Player,
    machine: Arc<dyn Machine>,
    recorder: Arc<Recorder>,
    places: Places,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub sends: u64,
    pub receives: u64,
    pub stores: usize,
    pub completions: usize,
    pub failures: u64,
}

pub struct Contest<'a> {
    pub is_mlx5: bool,
    /// rdma-core, then Bellpull.
    pub sides: [Side<'a>; 2],
    pub totals: Totals,
}

impl Contest<'_> {
    /// Opens both devices, posts at least so many sends and then a finale, and closes them.
    pub fn play(
        &mut self,
        script: &mut Script,
        sends: u64,
        one_way: bool,
        tally: &mut Tally,
    ) -> Result<()> {
        let (names, rings) = self.open(&script.setup)?;
        let mut judge = Judge::new(self.is_mlx5, names, tally);
        let (goal, mut last) = (self.totals.sends + sends, false);
        while !last {
            last = self.totals.sends >= goal;
            let round = if last { script.finale() } else { script.round(one_way) };
            judge.marker = script.random.u8(1..);
            let arming = (script.random.u8(..3) == 0).then(|| script.random.bool());
            let first = self.totals.sends;
            self.round(&round, arming, &rings, &mut judge)
                .with_context(|| format!("in the round that starts at send {first}"))?;
        }

        self.close(tally)
    }

    /// As [`play`](Self::play), with a shared receive queue or with datagrams.
    pub fn play_into_buffers(
        &mut self,
        script: &mut BufferScript,
        sends: u64,
        tally: &mut Tally,
    ) -> Result<()> {
        let (names, rings) = self.open(&script.setup)?;
        if script.setup.datagrams.is_some() && !self.is_mlx5 {
            tally.note(Difference::DatagramTable);
        }
        let (mut judge, goal) = (Judge::new(self.is_mlx5, names, tally), self.totals.sends + sends);
        while self.totals.sends <= goal {
            judge.marker = script.random.u8(1..);
            let first = self.totals.sends;
            self.round(&script.round(), None, &rings, &mut judge)
                .with_context(|| format!("in the round that starts at send {first}"))?;
        }
        self.close(tally)
    }

    fn open(&mut self, setup: &Setup) -> Result<([Names; 2], Vec<[Ring; 2]>)> {
        // Bellpull picks its own iovas, so rdma-core follows, and both post the same addresses.
        let (is_mlx5, [theirs, ours]) = (self.is_mlx5, &mut self.sides);
        let mut our_names = ours.open(is_mlx5, setup, &Names::default()).context("Bellpull")?;
        if setup.buffers > 0 {
            our_names.buffers_key =
                commands::latest_key(&ours.recorder.log().commands).context("no pool")?;
        }
        let their_names = theirs.open(is_mlx5, setup, &our_names).context("rdma-core")?;
        let [theirs, ours] = self.sides.each_ref().map(|side| side.places.rings.clone());
        ensure!(theirs.len() == ours.len(), "rdma-core has {theirs:x?}\nand Bellpull {ours:x?}");
        let rings = theirs.into_iter().zip(ours).map(<[Ring; 2]>::from).collect();
        Ok(([their_names, our_names], rings))
    }

    fn close(&mut self, tally: &mut Tally) -> Result<()> {
        self.both(|side| side.player.close())?;
        let [theirs, ours] = self.sides.each_ref().map(|side| side.recorder.log());
        commands::compare(self.is_mlx5, [&theirs.commands, &ours.commands], tally)
    }

    fn round(
        &mut self,
        round: &Round,
        arming: Option<bool>,
        rings: &[[Ring; 2]],
        judge: &mut Judge,
    ) -> Result<()> {
        if let Some(solicited_only) = arming {
            let [theirs, ours] = self.both(|side| side.arm(solicited_only))?;
            ensure!(theirs == ours, "an event came to rdma-core: {theirs}; to Bellpull: {ours}");
        }

        let marked = rings.iter().filter(|pair| pair[0].marked);
        for (side, ring) in marked.flat_map(|pair| self.sides.iter().zip(pair)) {
            side.recorder.fill(ring.address, ring.len, judge.marker)?;
        }
        self.both(|side| side.player.post(&round.posts))?;
        for pair in rings {
            let read =
                |side: usize| self.sides[side].recorder.read(pair[side].address, pair[side].len);
            judge.ring([&read(0)?, &read(1)?], pair[0].variable).context(pair[0].name)?;
        }
        self.doorbells(judge)?;

        let completions = self.both(|side| side.complete(round))?;
        self.totals.sends += round.sends;
        self.totals.receives += round.receives;
        self.totals.completions += completions[0].len();
        self.totals.failures += u64::from(round.culprit.is_some());
        judge.completions(round, completions)?;
        self.doorbells(judge)
    }

    /// Judges the stores since the last time, and the records as they stand.
    fn doorbells(&mut self, judge: &mut Judge) -> Result<()> {
        let stores = self.both(|side| Ok(std::mem::take(&mut side.recorder.log().stores)))?;
        self.totals.stores += stores[0].len();
        judge.stores(stores)?;
        let [theirs, ours] = self.both(|side| Ok(side.recorder.records()?))?;
        judge::records([&theirs, &ours])
    }

    fn both<T>(&mut self, mut act: impl FnMut(&mut Side) -> Result<T>) -> Result<[T; 2]> {
        let [theirs, ours] = &mut self.sides;
        Ok([act(theirs).context(theirs.name)?, act(ours).context(ours.name)?])
    }
}

impl<'a> Side<'a> {
    pub fn new(
        name: &'static str,
        player: &'a mut dyn Player,
        machine: Arc<dyn Machine>,
        recorder: Arc<Recorder>,
    ) -> Self {
        Self { name, player, machine, recorder, places: Places::default() }
    }

    fn open(&mut self, is_mlx5: bool, setup: &Setup, other: &Names) -> Result<Names> {
        *self.recorder.log() = Default::default();
        let names = self.player.open(setup, other)?;
        let mut log = self.recorder.log();
        self.places = rings::find(is_mlx5, setup, &log.commands)?;
        log.records = self.places.records.clone();
        Ok(names)
    }

    /// How many requests a bnxt reports with one CQE depends on timing. So the index in its
    /// doorbell is judged relative to what this side's own NIC has written.
    fn arm(&mut self, solicited_only: bool) -> Result<bool> {
        let had_event = self.player.arm(solicited_only)?;
        if let Some(ring) = self.places.completions {
            let next = rings::next_cqe(&self.recorder.read(ring.address, ring.len)?);
            for store in &mut self.recorder.log().stores {
                store.bytes.iter_mut().zip(next.to_le_bytes()).for_each(|(byte, it)| *byte ^= it);
            }
        }
        Ok(had_event)
    }

    /// Runs the NIC until the round's work has ended, and returns the completions.
    fn complete(&mut self, round: &Round) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        self.await_all(&round.awaited, &mut completions)?;
        if !round.stranded.is_empty() {
            self.player.abort()?;
            self.await_all(&round.stranded, &mut completions)?;
        }
        Ok(completions)
    }

    fn await_all(&mut self, ids: &[u64], completions: &mut Vec<Completion>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            while self.machine.step() || self.machine.step() {}
            completions.extend(self.player.poll()?);
            let missing = ids.iter().find(|&&id| completions.iter().all(|it| it.id != id));
            let Some(id) = missing else { return Ok(()) };
            ensure!(Instant::now() < deadline, "{id} never completes, after {completions:?}");
        }
    }
}
