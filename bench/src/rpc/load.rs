//! The loops that keep calls in flight, and their timing.

use std::time::{Duration, Instant};

use anyhow::Result;

/// The calls in flight when a rate is measured.
pub const WINDOW: u64 = 64;
/// The calls between two readings of the clock.
pub const BATCH: u64 = 256;
/// How long a case is timed. It is short, so that its peer's turn finds the host at the same speed.
pub const SPAN: Duration = Duration::from_millis(60);

/// The calling end of some stack. Calls are numbered from 0.
pub trait Client {
    fn call(&mut self, number: u64) -> Result<()>;

    /// Waits for an answer, and checks it.
    fn take_answer(&mut self) -> Result<()>;
}

/// A client, and the count of its calls.
pub struct Load<C> {
    pub client: C,
    called: u64,
    answered: u64,
}

impl<C: Client> Load<C> {
    pub fn new(client: C) -> Self {
        Self { client, called: 0, answered: 0 }
    }

    /// Takes `count` answers, and fills the window with calls before each.
    #[inline(never)]
    pub fn run(&mut self, window: u64, count: u64) -> Result<()> {
        for _ in 0..count {
            while self.called < self.answered + window {
                self.client.call(self.called)?;
                self.called += 1;
            }
            self.client.take_answer()?;
            self.answered += 1;
        }
        Ok(())
    }

    /// Prints the time of a call that is alone in flight, and that of one in a full window.
    pub fn measure(&mut self, span: Duration) -> Result<()> {
        mean("alone", span, || self.run(1, BATCH))?;
        mean("window", span, || self.run(WINDOW, BATCH))?;
        self.run(0, self.called - self.answered)
    }
}

/// Prints the mean time of a call over `span`, after a quarter as long to warm up. `batch` makes
/// [`BATCH`] of them.
pub fn mean(case: &str, span: Duration, mut batch: impl FnMut() -> Result<()>) -> Result<()> {
    let mut run_for = |span| {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < span {
            batch()?;
            calls += BATCH;
        }
        anyhow::Ok(start.elapsed().as_nanos() as f64 / calls as f64)
    };
    run_for(span / 4)?;
    println!("{case} {}", run_for(span)?);
    Ok(())
}
