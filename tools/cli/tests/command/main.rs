//! The `bellpull` command, run as separate processes.

mod decode;
mod input;
mod rig;
mod selftest;
mod server;
mod transfers;

use std::process::ExitCode;

use bellpull_tests::{Case, cases, devices, in_guest, trial};

/// Each is given the flags that choose a device.
const ON_EACH_DEVICE: &[Case<str>] = cases![
    decode::a_trace_shows_request_doorbell_and_completion,
    transfers::a_large_file_by_rdma,
    transfers::four_adders_by_rdma,
    selftest::passes
];

/// The same flags, on the devices whose mapped atomics differ.
const MAPPED: &[Case<str>] = cases![transfers::a_large_file_by_p2p, transfers::four_adders_by_p2p];

/// What no device changes. The guest spends its time on the rest.
const ONCE: &[Case<()>] = cases![
    decode::explains_a_log,
    decode::says_what_is_missing,
    decode::traces_and_captures_overwrite_nothing,
    input::an_odd_region_keeps_exact_bounds,
    input::what_does_not_fit_changes_nothing,
    input::pipes_and_files_that_lie_about_their_size,
    input::atomics_print_the_previous_value,
    input::wrong_command_lines,
    input::failures_take_one_line,
    input::a_closed_pipe_ends_quietly,
    server::stops_cleanly,
    server::outlives_any_client,
    server::its_death_fails_a_client,
    server::keeps_a_secret,
    server::works_without_atomics,
    server::uses_several_devices,
];

fn main() -> ExitCode {
    let mut trials = Vec::new();
    let mut add = |label: &str, flags: &str, cases: &[Case<str>]| {
        for &(name, case) in cases {
            let flags = flags.to_owned();
            trials.push(trial(format!("{label}::{name}"), move || case(&flags)));
        }
    };
    for device in devices() {
        let flags = format!("--device {device} --timeout 30s");
        add(&device, &flags, ON_EACH_DEVICE);
        if device.starts_with("bnxt-p") {
            add(&format!("{device}/loss"), &format!("{flags} --loss 5% --seed 7"), ON_EACH_DEVICE);
        } else {
            add(&device, &flags, MAPPED);
        }
    }
    if !in_guest() {
        trials.extend(ONCE.iter().map(|&(name, case)| trial(name.into(), move || case(&()))));
    }
    bellpull_tests::run(trials)
}
