//! Engines, `soft` and its transport on a virtual clock and a hostile network.
//!
//! A seed decides a whole [`story`]: the hosts, their settings, what they ask of each other, and
//! what befalls them. A [`reference`] memory judges it. `BELLPULL_SEEDS=0..100000` chooses seeds.

mod handshake;
mod host;
mod operation;
mod reference;
mod services;
mod slow_path;
mod story;

use std::ops::Range;
use std::{env, panic};

use story::Tally;

const QUICK: Range<u64> = 0..300;

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("BELLPULL_SEEDS") else { return QUICK };
    let number = |text: &str| text.parse::<u64>().expect("BELLPULL_SEEDS is like 7 or 0..1000");
    match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// Returns a digest of its packets.
fn tell(seed: u64, tally: &mut Tally) -> u64 {
    naming(seed, || story::tell(seed, tally))
}

fn naming<T>(seed: u64, story: impl FnOnce() -> T) -> T {
    panic::catch_unwind(panic::AssertUnwindSafe(story)).unwrap_or_else(|_| {
        panic!("seed {seed} fails: BELLPULL_SEEDS={seed} cargo test --workspace --test simulation")
    })
}

#[test]
fn every_operation_ends_once_and_means_what_it_says() {
    let (seeds, mut tally) = (seeds(), Tally::default());
    for seed in seeds.clone() {
        tell(seed, &mut tally);
    }
    println!("seeds {seeds:?}: {tally:#?}");
    if seeds.end - seeds.start >= QUICK.end {
        let all = [
            tally.complete,
            tally.refused,
            tally.unknown,
            tally.partitions,
            tally.restarts,
            tally.retransmissions,
            tally.handshakes,
            tally.failed_handshakes,
        ];
        assert!(!all.contains(&0), "the stories have gone tame");
    }
}

#[test]
fn messages_cancellations_and_failovers_match_a_shadow_copy() {
    let (seeds, mut tally) = (seeds(), services::Tally::default());
    for seed in seeds.clone() {
        naming(seed, || services::tell(seed, &mut tally));
    }
    println!("seeds {seeds:?}: {tally:#?}");
    if seeds.end - seeds.start >= QUICK.end {
        let all = [
            tally.messages,
            tally.transfers,
            tally.paged,
            tally.striped_through_a_loss,
            tally.signals,
            tally.unknown_signals,
            tally.fair_losses_in_bad_weather,
            tally.longest_busy_pause.as_micros() as u64,
            tally.cancelled_midway,
            tally.unknown_atomics,
            tally.reported_losses,
            tally.silent_losses,
            tally.returns,
            tally.restarts,
            tally.longest_pause.as_micros() as u64,
        ];
        assert!(!all.contains(&0), "the stories have gone tame");
    }
}

#[test]
fn a_seed_tells_the_same_story_twice() {
    let histories = || Vec::from_iter((0..30).map(|seed| tell(seed, &mut Tally::default())));
    let first = histories();
    assert_eq!(first, histories());
    assert_ne!(first[0], first[1]);
}
