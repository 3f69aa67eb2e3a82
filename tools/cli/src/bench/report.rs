//! Measurements as tables and plots, as CSV, and as JSON.

use std::fmt::Write;

use anyhow::Result;
use bellpull::{Engine, PathReport};
use serde_json::{Map, Value, json};

use super::measure::Measurement;
use super::{Arguments, Operation};
use crate::VERSION;
use crate::client::Client;
use crate::output::{self, figures};

/// The columns of latency, in thousandths.
const QUANTILES: [usize; 5] = [0, 500, 990, 999, 1000];
/// The columns of CSV, which are also the keys in JSON. New ones go at the end.
const FIELDS: [&str; 18] = [
    "operation",
    "size",
    "latency_iterations",
    "min_ns",
    "p50_ns",
    "p99_ns",
    "p99_9_ns",
    "max_ns",
    "bandwidth_iterations",
    "bytes_per_s",
    "operations_per_s",
    "device",
    "peer",
    "path",
    "mtu",
    "queue_pairs",
    "tx_depth",
    "version",
];
const BAR: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Csv,
    Json,
}

/// What was measured on.
pub struct Setup {
    devices: String,
    peer: Option<String>,
    path: PathReport,
    mtu: Option<u32>,
    depth: u32,
    queue_pairs: u32,
}

impl Setup {
    pub fn of(arguments: &Arguments, engine: &Engine, client: &mut Client) -> Result<Self> {
        let key = client.bytes.clone();
        let peer = client.peer()?;
        Ok(Self {
            devices: engine.devices().map(|device| device.name()).collect::<Vec<_>>().join("+"),
            peer: arguments.peer.as_ref().map(ToString::to_string),
            path: peer.path(&key),
            mtu: peer.connections().first().map(|connection| connection.mtu.bytes()),
            depth: arguments.tx_depth,
            queue_pairs: arguments.queue_pairs,
        })
    }
}

/// What is kept of a measurement once its samples are gone.
struct Point {
    size: usize,
    median: std::time::Duration,
    bytes_per_second: f64,
}

/// Prints each measurement as it comes, where the format allows.
pub struct Printer {
    format: Format,
    setup: Setup,
    /// Those of the present operation.
    points: Vec<Point>,
    records: Vec<Map<String, Value>>,
}

impl Printer {
    pub fn start(format: Format, setup: Setup) -> Result<Self> {
        let Setup { devices, peer, path, mtu, depth, queue_pairs } = &setup;
        match format {
            Format::Table => output::line(format_args!(
                "device  {devices}\npeer    {}\npath    {path}\n\
                 queues  {queue_pairs} on each device, {depth} deep, MTU {}",
                peer.as_deref().unwrap_or("a second process on this host"),
                mtu.unwrap_or_default(),
            ))?,
            Format::Csv => output::line(FIELDS.join(","))?,
            Format::Json => {}
        }
        Ok(Self { format, setup, points: Vec::new(), records: Vec::new() })
    }

    /// `is_last` tells that its operation has no more sizes.
    pub fn add(&mut self, result: Measurement, is_last: bool) -> Result<()> {
        let values = self.values(&result);
        match self.format {
            Format::Table => return self.add_row(&result, is_last),
            Format::Csv => output::line(values.map(cell).join(","))?,
            Format::Json => {
                self.records.push(FIELDS.map(String::from).into_iter().zip(values).collect());
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        match self.format {
            Format::Table => output::line("\nThe data check passed."),
            Format::Csv => Ok(()),
            Format::Json => output::line(json!({ "version": VERSION, "results": self.records })),
        }
    }

    fn values(&self, result: &Measurement) -> [Value; FIELDS.len()] {
        let Setup { devices, peer, path, mtu, depth, queue_pairs } = &self.setup;
        let path = if result.operation.is_atomic() { path.atomics } else { path.transfers };
        let [min, p50, p99, p999, max] =
            QUANTILES.map(|quantile| json!(result.latency.quantile(quantile).as_nanos() as u64));
        [
            json!(result.operation.name()),
            json!(result.size),
            json!(result.latency.count()),
            min,
            p50,
            p99,
            p999,
            max,
            json!(result.streamed.0),
            json!(result.bytes_per_second().round() as u64),
            json!((result.operations_per_second() * 1e3).round() / 1e3),
            json!(devices),
            json!(peer),
            json!(path.to_string()),
            json!(mtu),
            json!(queue_pairs),
            json!(depth),
            json!(VERSION),
        ]
    }

    fn add_row(&mut self, result: &Measurement, is_last: bool) -> Result<()> {
        if self.points.is_empty() {
            output::line(heading(result.operation))?;
        }
        let Measurement { size, latency, .. } = result;
        let bytes_per_second = result.bytes_per_second();
        let times = QUANTILES.map(|quantile| latency.quantile(quantile).as_secs_f64() * 1e6);
        let rates =
            [bytes_per_second / 1e6, bytes_per_second * 8e-9, result.operations_per_second() / 1e6];
        let mut row = format!("{size:>9}{:>10}", latency.count());
        row.extend(times.into_iter().chain(rates).map(|value| format!("{:>10}", figures(value))));
        output::line(row)?;

        self.points.push(Point { size: *size, median: latency.median(), bytes_per_second });
        if is_last && let points @ [_, _, ..] = &std::mem::take(&mut self.points)[..] {
            output::write(plot(points).as_bytes())?;
        }
        Ok(())
    }
}

/// A value as RFC 4180 has it.
fn cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) if text.contains([',', '"', '\n']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        Value::String(text) => text,
        number => number.to_string(),
    }
}

fn heading(operation: Operation) -> String {
    let names = ["#iters", "min[µs]", "p50[µs]", "p99[µs]", "p99.9[µs]", "max[µs]"];
    let names = names.into_iter().chain(["MB/s", "Gb/s", "Mops/s"]);
    let names: String = names.map(|name| format!("{name:>10}")).collect();
    format!("\n{}\n{:>9}{names}", operation.name(), "#bytes")
}

/// Two bars for each size. Latencies span decades, so theirs are logarithmic.
fn plot(points: &[Point]) -> String {
    let decades = |point: &Point| (point.median.as_nanos().max(1) as f64).log10();
    let floor = points.iter().map(decades).fold(f64::MAX, f64::min) - 0.25;
    let slowest = points.iter().map(decades).fold(0.0, f64::max) - floor;
    let fastest = points.iter().map(|point| point.bytes_per_second).fold(0.0, f64::max);

    let mut plot = format!("\n{:11}{:2$}bandwidth\n", "", "median latency (log)", BAR + 12);
    for point in points {
        let (size, time) = (output::size(point.size), output::time(point.median));
        let latency = bar((decades(point) - floor) / slowest);
        let (bandwidth, rate) =
            (bar(point.bytes_per_second / fastest), point.bytes_per_second / 1e6);
        let rate = figures(rate);
        writeln!(plot, "{size:>9}  {latency:BAR$} {time:>8}   {bandwidth:BAR$} {rate:>7} MB/s")
            .ok();
    }
    plot
}

/// A bar for a share from 0 to 1, in eighths of a character.
fn bar(share: f64) -> String {
    let eighths = ((share * (8 * BAR) as f64).round() as usize).clamp(1, 8 * BAR);
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_quoted_only_if_they_must_be() {
        let cells = [json!(null), json!(1.5), json!("[::1]:7"), json!("a,\"b\"")].map(cell);
        assert_eq!(cells.join(","), r#",1.5,[::1]:7,"a,""b""""#);
    }

    #[test]
    fn bars_are_in_proportion_and_never_vanish() {
        let lengths = [0.0, f64::NAN, 0.5, 1.0].map(|share| bar(share).chars().count());
        assert_eq!(lengths, [1, 1, BAR / 2, BAR]);
        assert_eq!(bar(1.5 / BAR as f64), "█▌");
    }
}
