//! The kernel's console, and QEMU's own complaints: kept back while all goes well.

use std::collections::VecDeque;
use std::io::{BufRead, Read};
use std::iter;

/// How many lines are kept.
const TAIL: usize = 80;

/// One of these is in the first line of a warning, an oops or a panic.
const ALARMS: [&str; 5] = ["[ cut here ]", "WARNING: CPU", "BUG: ", "Oops", "Kernel panic"];

/// What the kernel says when a program merely makes a mistake, or loses its peer.
const ROUTINE: [&str; 4] = [
    "speed is unknown",
    "non-flush error status",
    "rxe_cq_post: queue full",
    "callbacks suppressed",
];

/// The lines of a stream until it ends or fails. A line of over 1 KiB comes in pieces.
pub(crate) fn lines(mut from: impl BufRead) -> impl Iterator<Item = String> {
    iter::from_fn(move || {
        let mut line = Vec::new();
        from.by_ref().take(1024).read_until(b'\n', &mut line).ok().filter(|&len| len > 0)?;
        Some(String::from_utf8_lossy(&line).trim_end().to_owned())
    })
}

/// Shows every line if `verbose`, and otherwise from the kernel's first alarm on, with those that
/// led up to it. Returns the last lines that were not shown.
pub(crate) fn follow(
    lines: impl Iterator<Item = String>,
    verbose: bool,
    mut show: impl FnMut(String),
) -> VecDeque<String> {
    let (mut tail, mut is_alarmed) = (VecDeque::new(), false);
    for line in lines.filter(|line| verbose || !ROUTINE.iter().any(|text| line.contains(text))) {
        is_alarmed |= ALARMS.iter().any(|text| line.contains(text));
        tail.push_back(line);
        if verbose || is_alarmed {
            tail.drain(..).for_each(&mut show);
        } else if tail.len() > TAIL {
            tail.pop_front();
        }
    }
    tail
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown_and_kept(console: &str, verbose: bool) -> [Vec<String>; 2] {
        let mut shown = Vec::new();
        let kept = follow(lines(console.as_bytes()), verbose, |line| shown.push(line));
        [shown, kept.into()]
    }

    #[test]
    fn a_quiet_console_keeps_only_its_tail() {
        let console: String = (0..1000).map(|n| format!("{n}\r\nspeed is unknown\r\n")).collect();
        let [shown, kept] = shown_and_kept(&console, false);
        assert_eq!((shown.len(), kept.len(), &*kept[TAIL - 1]), (0, TAIL, "999"));
        assert_eq!(shown_and_kept(&console, true).map(|lines| lines.len()), [2000, 0]);
    }

    #[test]
    fn no_flood_pushes_a_warning_out() {
        let console = "cause\n------------[ cut here ]------------\n".to_owned();
        let [shown, kept] = shown_and_kept(&(console + &"more\n".repeat(1000)), false);
        assert_eq!((&*shown[0], shown.len(), kept.len()), ("cause", 1002, 0));
    }
}
