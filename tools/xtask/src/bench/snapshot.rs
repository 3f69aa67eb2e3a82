//! Holds Bellpull's instruction counts to those in `bench/counts.txt`.
//!
//! The targets in that table are shares of a peer's count, and leave room. The snapshot leaves none.
//! It also marks the rows that miss their targets, each of which `docs/performance.md` explains.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::row::{CASE_WIDTH, Row};

const FILE: &str = "bench/counts.txt";
const MANUAL: &str = "docs/performance.md";

/// The cases that the README quotes, and the label of each there.
const HEADLINES: [(&str, &str); 11] = [
    ("mlx5: 8-byte inline write, with doorbell", "inline, of constant length"),
    ("mlx5: the same, length known at run time", "length known at run time"),
    ("mlx5: registered write", "from registered memory"),
    ("bnxt-p7: registered write", "The same on bnxt"),
    ("mlx5: poll one completion", "one completion"),
    ("mlx5 engine: 8-byte put", "8-byte put"),
    ("mlx5 engine: 16 KiB put from a Span", "16 KiB put"),
    ("mlx5 engine: fetch-add", "fetch-add"),
    ("mlx5 engine: whole life of a get_value", "8-byte get, from post to result"),
    ("mlx5 engine: whole life of a put", "8-byte put, from post to result"),
    ("mlx5 engine: random mix, with completions", "random mix of operations, from post to result"),
];

/// Prints how `rows` differ from the snapshot, and tells whether they pass. With `record`, falls
/// and new cases pass, and are written to the snapshot. A rise never passes.
pub fn check(root: &Path, rows: &[Row], record: bool) -> Result<bool> {
    let snapshot = fs::read_to_string(root.join(FILE)).context(FILE)?;
    let objections = objections(&snapshot, rows, record)?;
    objections.iter().for_each(|objection| println!("{FILE}: {objection}"));
    if !objections.is_empty() {
        return Ok(false);
    }
    if record {
        let table: String = rows.iter().map(|row| format!("{row}\n")).collect();
        fs::write(root.join(FILE), format!("{}\n{table}", Row::heading()))?;
    }

    let readme = fs::read_to_string(root.join("README.md"))?;
    for (case, label) in HEADLINES {
        let row = rows.iter().find(|row| row.case == case).context(case)?;
        let quote = format!("{label} | {:.0} |", row.ours);
        ensure!(readme.contains(&quote), "README.md must say {quote:?}, as {FILE} does");
    }
    let manual = fs::read_to_string(root.join(MANUAL))?;
    for row in rows.iter().filter(|row| row.misses()) {
        let case = row.case.split_once(": ").map_or(&*row.case, |(_, case)| case);
        let case = case.split_once(", ").map_or(case, |(case, _)| case);
        ensure!(manual.contains(&format!("| {case}")), "{MANUAL} must explain why {case:?} misses");
    }
    Ok(true)
}

fn objections(snapshot: &str, rows: &[Row], record: bool) -> Result<Vec<String>> {
    let recorded: Vec<_> = snapshot.lines().skip(1).map(parse).collect::<Result<_>>()?;
    let mut objections = Vec::new();
    for row in rows {
        // To the table's precision. Counts that are not whole come from work done once per batch.
        let (case, now) = (&row.case, format!("{:.1}", row.ours).parse::<f64>()?);
        let advice = "run `cargo xtask bench counts --record`";
        objections.extend(match recorded.iter().find(|(name, _)| name == case) {
            Some(&(_, before)) if now > before => {
                Some(format!("{case} has RISEN from {before} to {now} instructions"))
            }
            Some(&(_, before)) if now < before && !record => {
                Some(format!("{case} has fallen from {before} to {now} instructions; {advice}"))
            }
            None if !record => Some(format!("{case} is new; {advice}")),
            _ => None,
        });
        let was_met =
            |line: &str| parse(line).is_ok_and(|it| it.0 == case) && !line.ends_with("MISSED");
        if row.misses() && snapshot.lines().any(was_met) {
            objections.push(format!("{case} has met its target, and now MISSES it"));
        }
    }
    let dropped = recorded.iter().filter(|(case, _)| rows.iter().all(|row| row.case != *case));
    objections.extend(dropped.map(|(case, _)| format!("{case} is no longer counted")));
    Ok(objections)
}

/// The case and Bellpull's count, from a line of the table.
fn parse(line: &str) -> Result<(&str, f64)> {
    let fields = line.split_at_checked(CASE_WIDTH).and_then(|(case, figures)| {
        Some((case.trim_end(), figures.split_whitespace().next()?.parse().ok()?))
    });
    fields.with_context(|| format!("{FILE} has a damaged line: {line}"))
}

#[cfg(test)]
mod tests {
    use super::super::row::{Target, Unit};
    use super::*;

    #[test]
    fn a_rise_never_passes_and_a_fall_must_be_recorded() {
        let row = |case: &str, ours| {
            let (case, unit) = (case.to_owned(), Unit::Instructions);
            Row { case, unit, ours, peer: 268.0, against: "rdma-core", target: Target::Share(0.33) }
        };
        let snapshot = format!("{}\n{}\n", Row::heading(), row("8-byte post", 68.0));
        let passes = |rows: &[Row]| {
            [false, true].map(|record| objections(&snapshot, rows, record).unwrap().is_empty())
        };
        assert_eq!(passes(&[row("8-byte post", 68.01)]), [true, true]);
        assert_eq!(passes(&[row("8-byte post", 68.1)]), [false, false]);
        assert_eq!(passes(&[row("8-byte post", 67.0)]), [false, true]);
        assert_eq!(passes(&[row("8-byte post", 68.0), row("poll", 9.0)]), [false, true]);
        assert_eq!(passes(&[]), [false, false]);

        let outrun = Row { peer: 100.0, ..row("8-byte post", 68.0) };
        let admitted = format!("{}\n{outrun}\n", Row::heading());
        let outrun = [outrun];
        assert_eq!(passes(&outrun), [false, false]);
        assert!(objections(&admitted, &outrun, false).unwrap().is_empty());
    }
}
