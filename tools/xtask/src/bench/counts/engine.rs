//! The engine's rows: what each counts, what it is set against, and its target.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};

use super::setup::Setup;
use crate::bench::row::Target::{AtMost, Plus, Share};
use crate::bench::row::{Row, Target, Unit};
use crate::bench::runner::Bench;

/// Each operation by `post`: the programs' name for it, the table's, and its target beside UCP.
const POSTS: [(&str, &str, Target); 7] = [
    ("put", "8-byte put", AtMost(127.0)),
    ("get", "get_value", Target::None),
    ("add", "fetch-add", Share(0.4)),
    ("put_span", "16 KiB put from a Span", Share(0.4)),
    ("get_span", "16 KiB get into a Span", Share(0.4)),
    ("signal", "8-byte put with a signal", AtMost(300.0)),
    ("piece", "piece of a vectored put", AtMost(80.0)),
];

/// The first of those are also run by `start` and by `count`.
const TRACKED: usize = 3;
const TRACKING: Target = Plus(60.0);
const FIRST_USE: Target = AtMost(500.0);

/// The pages of one paged transfer, and the case in which UCP moves 16 KiB by one call of its own.
const PAGES: [(&str, &str, &str); 3] = [
    ("page", "page of a paged put, 16 KiB", "put_span"),
    ("page_huge", "page of a paged put, 64 KiB", "put_span"),
    ("page_get", "page of a paged get, 16 KiB", "get_span"),
];
const PAGE_TARGET: Target = AtMost(60.0);

/// The cases that include completions.
const WHOLE: [(&str, &str); 6] = [
    ("life_put", "whole life of a put"),
    ("life_get", "whole life of a get_value"),
    ("life_add", "whole life of a fetch-add"),
    ("flush_1", "flush after 1 put"),
    ("flush_64", "flush after 64 puts"),
    ("mix", "random mix, with completions"),
];
const WHOLE_TARGET: Target = Share(0.5);

const MESSAGES: [(&str, &str); 2] = [
    ("message_send", "sending 32 bytes"),
    ("message_receive", "receiving 32 bytes, with the credit"),
];
const MESSAGE_TARGET: Target = Share(0.5);

/// Each of bnxt's rows is set against the same row of mlx5's.
const BNXT_TARGET: Target = Share(1.25);

/// A case of one of the counted programs.
type Figure = (Setup, String);

/// A row that has yet to be counted.
struct Plan {
    name: String,
    ours: Figure,
    peer: Figure,
    against: &'static str,
    target: Target,
}

fn plans(setup: Setup) -> Vec<Plan> {
    let mut plans = Vec::new();
    let mut plan = |name: String, case: String, peer, against, target| {
        let (peer, against, target) = match setup {
            Setup::Bnxt => ((Setup::Mlx5, case.clone()), "our mlx5", BNXT_TARGET),
            _ => (peer, against, target),
        };
        let name = format!("{} engine: {name}", setup.name());
        plans.push(Plan { name, ours: (setup, case), peer, against, target });
    };
    for (link, when) in [("stream", ""), ("idle", ", idle link")] {
        for (case, name, target) in POSTS {
            let case = format!("{link}_{case}");
            plan(format!("{name}{when}"), case.clone(), (Setup::Ucp, case), "UCP", target);
        }
        for (case, name, _) in &POSTS[..TRACKED] {
            for way in ["start", "count"] {
                let (name, post) = (format!("{name} by {way}{when}"), format!("{link}_{case}"));
                plan(name, format!("{post}_{way}"), (setup, post), "by post", TRACKING);
            }
        }
    }
    for (case, name, _) in &POSTS[..TRACKED] {
        for (suffix, way) in [("", "post"), ("_start", "start"), ("_count", "count")] {
            let (name, case) = (format!("{name} by {way}"), format!("{case}{suffix}"));
            for (link, when) in [("first", "first call"), ("new", "first 96")] {
                let (name, warm) = (format!("{name}, {when}"), (setup, format!("stream_{case}")));
                plan(name, format!("{link}_{case}"), warm, "warm", FIRST_USE);
            }
        }
    }
    for (case, name, peer) in PAGES {
        let peer = (Setup::Ucp, format!("stream_{peer}"));
        plan(name.into(), format!("stream_{case}"), peer, "UCP", PAGE_TARGET);
    }
    for (case, name) in WHOLE {
        plan(name.into(), case.into(), (Setup::Ucp, case.into()), "UCP", WHOLE_TARGET);
    }
    for (case, name) in MESSAGES {
        plan(name.into(), case.into(), (Setup::Ucp, case.into()), "UCP", MESSAGE_TARGET);
    }
    plans
}

pub fn rows(bench: &Bench, only: &[String], profiles: Option<&Path>) -> Result<Vec<Row>> {
    let plans = [Setup::Mlx5, Setup::TwoMlx5, Setup::Bnxt].into_iter().flat_map(plans);
    let is_wanted = |plan: &Plan| only.is_empty() || only.iter().any(|it| plan.name.contains(it));
    let plans = Vec::from_iter(plans.filter(is_wanted));
    ensure!(!plans.is_empty(), "no row of the engine's has such a name");

    let mut cases = BTreeMap::<Setup, BTreeSet<&str>>::new();
    for (setup, case) in plans.iter().flat_map(|plan| [&plan.ours, &plan.peer]) {
        cases.entry(*setup).or_default().insert(case);
    }
    let mut figures = BTreeMap::new();
    for (setup, cases) in cases {
        figures.insert(setup, setup.count(bench, &Vec::from_iter(cases), profiles)?);
    }

    let figure = |(setup, case): Figure| figures[&setup].get(&case);
    let row = |Plan { name, ours, peer, against, target }| {
        let (ours, peer) = (figure(ours)?, figure(peer)?);
        Ok(Row { case: name, unit: Unit::Instructions, ours, peer, against, target })
    };
    plans.into_iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::row::CASE_WIDTH;

    #[test]
    fn each_name_is_unique_and_fits_the_snapshots_column() {
        let names = Vec::from_iter(plans(Setup::Bnxt).into_iter().map(|plan| plan.name));
        assert!(names.iter().all(|name| name.len() < CASE_WIDTH));
        assert_eq!(BTreeSet::from_iter(&names).len(), names.len());
    }
}
