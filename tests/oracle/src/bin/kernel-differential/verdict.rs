//! Compares replies, and holds what differs against the list of explained differences.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bellpull_models::Model;

use crate::differences::{Difference, EXPLAINED, Explanation};
use crate::side::Reply;

/// Fewer than these would mean that part of the test has stopped running.
const LEAST_COMMANDS: usize = 3000;
const LEAST_REFUSED: usize = 1000;

pub struct Verdict {
    model: Model,
    commands: usize,
    /// How many of those the kernel refused.
    refused: usize,
    /// How many of them differed, and only as the list says.
    explained: usize,
    /// The entries of the list for this model, and whether each was needed.
    entries: Vec<(&'static Explanation, bool)>,
    /// The changes that led to each other difference, by command and by what differed.
    unexplained: BTreeMap<(String, String), Vec<String>>,
}

impl Verdict {
    pub fn new(model: Model) -> Self {
        let entries = EXPLAINED.iter().filter(|it| it.models.contains(&model));
        let entries = entries.map(|entry| (entry, false)).collect();
        Self { model, commands: 0, refused: 0, explained: 0, entries, unexplained: BTreeMap::new() }
    }

    pub fn compare(&mut self, command: &str, change: &str, replies: &[Reply; 2]) {
        let outcomes = outcomes(replies);
        let mut is_explained = !outcomes.is_empty();
        for outcome in outcomes {
            let difference = Difference { command, change, outcome: &outcome };
            if let Some((_, needed)) = self.entries.iter_mut().find(|it| it.0.covers(difference)) {
                *needed = true;
            } else {
                is_explained = false;
                self.unexplained.entry((command.into(), outcome)).or_default().push(change.into());
            }
        }
        self.commands += 1;
        self.refused += usize::from(replies[0].is_err());
        self.explained += usize::from(is_explained);
    }

    /// Prints all that is wrong, and then the counts.
    pub fn pronounce(&self) -> Result<()> {
        let Self { model, commands, refused, explained, .. } = self;
        for ((command, outcome), changes) in &self.unexplained {
            let (count, first) = (changes.len(), changes[..changes.len().min(8)].join("; "));
            println!("{command}: {outcome} ({count}: {first})");
        }
        let idle = Vec::from_iter(self.entries.iter().filter(|(_, needed)| !needed));
        idle.iter().for_each(|(entry, _)| println!("no longer needed: {entry:?}"));
        let unexplained: usize = self.unexplained.values().map(Vec::len).sum();
        println!(
            "{model}: {commands} commands compared, {refused} of them refused, {explained} with \
             explained differences; {unexplained} differences unexplained"
        );
        ensure!(unexplained == 0, "the model differs from the kernel; the kernel's value is first");
        ensure!(idle.is_empty(), "the list explains differences that are gone");
        ensure!(
            *commands >= LEAST_COMMANDS && *refused >= LEAST_REFUSED,
            "too little was compared"
        );
        Ok(())
    }
}

/// Each way in which the replies differ, as `FIELD: KERNEL'S vs MODEL'S`.
fn outcomes(replies: &[Reply; 2]) -> Vec<String> {
    if let [Ok(kernel), Ok(model)] = replies {
        let unequal = kernel.iter().zip(model).filter(|(kernel, model)| kernel != model);
        return unequal
            .map(|((field, kernel), (_, model))| format!("{field}: {kernel} vs {model}"))
            .collect();
    }
    let [kernel, model] = replies
        .each_ref()
        .map(|it| it.as_ref().map_or_else(|errno| format!("{errno:?}"), |_| "ok".into()));
    Vec::from_iter((kernel != model).then(|| format!("result: {kernel} vs {model}")))
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno::{EINVAL, EOPNOTSUPP, EPERM};

    use super::*;

    /// One that has compared enough, and has needed each entry.
    fn passing() -> Verdict {
        let mut verdict = Verdict::new(Model::Mlx5);
        (0..LEAST_COMMANDS).for_each(|_| verdict.compare("any", "any", &[Err(EPERM), Err(EPERM)]));
        verdict.entries.iter_mut().for_each(|(_, needed)| *needed = true);
        verdict
    }

    #[test]
    fn only_a_listed_difference_passes() {
        let passes = |replies: [Reply; 2]| {
            let mut verdict = passing();
            verdict.compare("create_qp", "qp_type = 0x8", &replies);
            verdict.pronounce().is_ok()
        };
        let reply = |value: &str| Ok(vec![("max_send_wr".into(), value.into())]);
        assert!(passes([Err(EPERM), Err(EOPNOTSUPP)]) && passes([reply("1"), reply("1")]));
        assert!(!passes([Err(EPERM), Err(EINVAL)]) && !passes([reply("1"), reply("2")]));
    }

    #[test]
    fn a_listed_number_covers_no_longer_one() {
        let mut verdict = passing();
        verdict.compare("create_qp", "qp_type = 0x80", &[Err(EPERM), Err(EOPNOTSUPP)]);
        assert!(verdict.pronounce().is_err());
    }

    #[test]
    fn an_idle_entry_or_too_few_commands_fail() {
        let spoilers: [fn(&mut Verdict); 3] =
            [|it| it.entries[0].1 = false, |it| it.commands -= 1, |it| it.refused = 0];
        for spoil in spoilers {
            let mut verdict = passing();
            spoil(&mut verdict);
            assert!(verdict.pronounce().is_err());
        }
    }
}
