//! Instructions for each operation, as Callgrind counts them on an emulated NIC.

mod callgrind;
mod driver;
mod engine;
mod mix;
mod network;
mod setup;
mod ucp;

use std::path::Path;

use anyhow::Result;

use super::row::Row;
use super::runner::Bench;

/// With any texts in `only`, it counts only the engine's rows whose names contain one. The text
/// `drivers`, by itself, selects the drivers' rows instead.
pub fn rows(bench: &Bench, only: &[String], profiles: Option<&Path>) -> Result<Vec<Row>> {
    if only == ["drivers"] {
        return driver::rows(bench);
    }
    let mut rows = if only.is_empty() { driver::rows(bench)? } else { Vec::new() };
    rows.extend(engine::rows(bench, only, profiles)?);
    Ok(rows)
}
