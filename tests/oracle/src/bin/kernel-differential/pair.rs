//! The kernel's side and the model's, which are given the same.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bellpull_models::{Machine, ModelOptions, boot};
use nix::errno::Errno::{self, EFAULT};

use crate::cases::Case;
use crate::changes::{Change, Moment};
use crate::fields::Names;
use crate::message::Message;
use crate::side::{Reply, Side};
use crate::vendor::Vendor;
use crate::verdict::Verdict;
use crate::{commands, differences, fixture, memory, node};

pub struct Pair {
    pub vendor: Vendor,
    pub verdict: Verdict,
    device: String,
    machine: Arc<dyn Machine>,
    /// The names that outlast an open. Here and below, the kernel's comes first.
    lasting: [Names; 2],
    /// Each with the fixture.
    pub sides: [Side; 2],
    /// The command with which their contexts are opened.
    context: Message,
}

impl Pair {
    pub fn new(device: &str, vendor: Vendor) -> Result<Self> {
        let memory = memory::map()?;
        let side = |kernel| Side::new(kernel, vendor.driver_id(), memory.clone());
        let mut real = side(node::open(device).with_context(|| format!("opening {device}"))?);
        let mut options = ModelOptions::default();
        options.address = Some((fixture::find_address(&mut real)?, 0).into());
        let machine = boot(vendor.0, &options, true).context("starting the model")?;
        let mut model = side(machine.clone().open()?);
        fixture::find_address(&mut model)?;

        let lasting = [real.names.clone(), model.names.clone()];
        let (verdict, context) = (Verdict::new(vendor.0), commands::get_context(vendor));
        let (device, sides) = (device.into(), [real, model]);
        let mut pair = Self { vendor, verdict, device, machine, lasting, sides, context };
        pair.rebuild().map(|()| pair)
    }

    fn open(&self) -> Result<[Side; 2]> {
        let side =
            |kernel, names: &Names| Side::new(kernel, self.vendor.driver_id(), names.clone());
        let [real, model] = &self.lasting;
        Ok([side(node::open(&self.device)?, real), side(self.machine.clone().open()?, model)])
    }

    fn rebuild(&mut self) -> Result<()> {
        self.sides = self.open()?;
        for (side, owner) in
            self.sides.iter_mut().zip(["the kernel, which must be 6.12", "the model"])
        {
            fixture::build(side, self.vendor, &self.context).context(owner)?;
        }
        Ok(())
    }

    /// Builds the fixture anew, from now on in contexts that this command opens.
    pub fn reopen(&mut self, context: Message) -> Result<()> {
        self.context = context;
        self.rebuild()
    }

    /// Sends a command that is not under test, and must succeed.
    pub fn prepare(&mut self, message: &Message) -> Result<()> {
        let results = send(&mut self.sides, message).map(|reply| reply.map(drop));
        ensure!(results == [Ok(()); 2], "the kernel and the model prepared with {results:?}");
        Ok(())
    }

    pub fn try_out(&mut self, case: &Case, changes: Vec<Change>) -> Result<()> {
        let mut has_subject = false;
        for change in changes {
            if !differences::is_left_out(self.vendor.0, &case.name, &change.label) {
                let tried = self.try_one(case, &change, &mut has_subject);
                tried.with_context(|| format!("{}, {}", case.name, change.label))?;
            }
        }
        if has_subject {
            self.clear_up(case);
        }
        Ok(())
    }

    fn try_one(&mut self, case: &Case, change: &Change, has_subject: &mut bool) -> Result<()> {
        if case.opens || change.moment == Moment::BeforeContext {
            let mut sides = self.open()?;
            return judge(&mut self.verdict, &mut sides, case, change).map(drop);
        }
        if !*has_subject {
            case.before.iter().try_for_each(|step| self.prepare(step))?;
        }
        let results = judge(&mut self.verdict, &mut self.sides, case, change)?;
        // A refusal leaves the subject as it was, unless only the response could not be written.
        let is_again = change.moment == Moment::Again;
        *has_subject = !is_again && results.iter().all(|it| it.is_err_and(|errno| errno != EFAULT));
        if !*has_subject {
            self.clear_up(case);
        }
        // The first of two creations leaves an object behind.
        let leaves_one = is_again && case.before.is_empty() && !case.then.is_empty();
        if (change.may_spoil || leaves_one) && results.contains(&Ok(())) {
            self.rebuild()?;
        }
        Ok(())
    }

    fn clear_up(&mut self, case: &Case) {
        if let Some(after) = &case.after {
            let _ = send(&mut self.sides, after);
        }
    }
}

fn send(sides: &mut [Side; 2], message: &Message) -> [Reply; 2] {
    sides.each_mut().map(|side| side.send(message))
}

/// Compares a command and what follows it, and returns its results.
fn judge(
    verdict: &mut Verdict,
    sides: &mut [Side; 2],
    case: &Case,
    change: &Change,
) -> Result<[Result<(), Errno>; 2]> {
    if change.moment == Moment::Again {
        let _ = send(sides, &change.command);
    }
    let replies = send(sides, &change.command);
    if let (Err(errno), Change::NONE) = (&replies[0], &*change.label) {
        ensure!(!case.is_good, "the kernel refuses a good command with {errno}");
    }
    verdict.compare(&case.name, &change.label, &replies);
    for step in &case.then {
        let follow = |side: usize| replies[side].is_ok().then(|| sides[side].send(step));
        if let [Some(kernel), Some(model)] = [0, 1].map(follow) {
            verdict.compare(&format!("after {}", case.name), &change.label, &[kernel, model]);
        }
    }
    Ok(replies.map(|reply| reply.map(drop)))
}
