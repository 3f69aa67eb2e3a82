//! Flags and environment variables. What is understood, once written out, is understood the same.

use std::collections::HashMap;
use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::str::FromStr;

use bellpull::verbs::{Fault, Gid, PathSettings};
use bellpull::{ErrorKind, Path, Result, decode};
use bellpull_base::text;
use bellpull_models::ModelOptions;
use bellpull_providers::internal::PathSettingsExt;

use crate::address::Address;
use crate::support::Input;

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0x", "1024", "65535", "4294967296", "18446744073709551615", "000000000000", ".5", "KiB", "GB",
    "bytes", "ms", "us", "µs", "min", "%", "true", "é", "\u{2003}",
];
#[rustfmt::skip]
const ADDRESSES: &[&str] = &[
    "10.0.0.1", "127.0.0.1", "0.0.0.0", "::", "::ffff:", "fd00::1", "[", "]", ":7471", "%1", "node",
    "localhost", "tcp://", "tcp6://", "[07-09,12]", "65536", "é",
];
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "port-down", "bad-cqe", "remove", "fail-command=", "@", "1s", ",", "chip=", "0x1750", "pacing",
    "infiniband", "no-atomics", "p2p", "rdma", "mlx5-cqe", "bnxt_wqe", "é",
];
#[rustfmt::skip]
const VARIABLES: &[&str] = &[
    "BELLPULL_RANK", "BELLPULL_SIZE", "BELLPULL_RENDEZVOUS", "BELLPULL_JOB", "RANK", "WORLD_SIZE",
    "LOCAL_WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_MCA_orte_hnp_uri", "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NODELIST",
];
const LAUNCHES: [&str; 4] = [
    "",
    "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NODELIST=gpu[07-08]",
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_MCA_orte_hnp_uri=1.0;tcp://10.0.0.1:49",
    "RANK=1 WORLD_SIZE=16 MASTER_ADDR=head",
];

/// Text that is refused is the user's to correct.
#[track_caller]
fn understood<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}")).ok()
}

fn reads_back<T: FromStr + Display + PartialEq + Debug>(typed: &str) {
    if let Ok(value) = typed.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

pub fn numbers(input: &mut Input<'_>) {
    let typed = &input.text(NUMBERS);
    let (integer, size) = (understood(text::integer::<u64>(typed)), understood(text::size(typed)));
    assert_eq!(understood(text::integer::<u8>(typed)), integer.and_then(|it| it.try_into().ok()));
    if typed.bytes().all(|byte| byte.is_ascii_digit()) {
        assert_eq!((integer, size), (typed.parse().ok(), typed.parse().ok()));
        assert_eq!(text::size(&format!("{typed}k")).ok(), size.and_then(|it| it.checked_mul(1024)));
    }
    if let Some(time) = understood(text::duration(typed)) {
        assert_eq!(text::duration(&format!("{time:?}")).unwrap(), time);
    }
    assert!(understood(text::fraction(typed)).is_none_or(|share| (0.0..=1.0).contains(&share)));
    if let (Some(switch), Some(integer)) = (understood(text::switch(typed)), integer) {
        assert_eq!(u64::from(switch), integer);
    }
}

pub fn addresses(input: &mut Input<'_>) {
    let typed = &input.text(ADDRESSES);
    let socket = understood(text::socket_address(typed));
    if let Some(socket) = socket {
        assert_eq!(text::socket_address(&socket.to_string()).unwrap(), socket);
    }
    if let Some(ip) = understood(text::ip_address(typed)) {
        assert_eq!(socket, Some((ip, 0).into()));
        let gid = Gid::from(ip);
        assert_eq!(Gid::from(text::ip_address(&gid.to_string()).unwrap()), gid);
    }
    reads_back::<Address>(typed);
}

/// A setting changes its own field, and a bad one changes nothing.
pub fn path(input: &mut Input<'_>) {
    let names = Vec::from_iter(PathSettings::help().map(|(name, _)| name));
    let mut settings = PathSettings::default();
    while input.more() {
        let name = if input.one_in(8) { input.text(&names) } else { input.pick(&names).into() };
        let value = input.text(if name == "gid" { ADDRESSES } else { NUMBERS });
        let (before, mut alone) = (settings.clone(), PathSettings::default());
        let is_set = understood(settings.set(&name, &value)).is_some();
        assert_eq!(alone.set(&name, &value).is_ok(), is_set);
        assert_eq!(settings, alone.with_fallback(&before));
        assert_eq!(alone != PathSettings::default(), is_set);
    }
}

pub fn words(input: &mut Input<'_>) {
    let typed = &input.text(WORDS);
    reads_back::<Fault>(typed);
    reads_back::<Path>(typed);
    reads_back::<decode::Format>(typed);

    let (mut options, mut again) = (ModelOptions::default(), ModelOptions::default());
    understood(options.vary(typed));
    if understood(options.plan(typed)).is_some() {
        let list = options.faults.iter().map(|(time, fault)| format!("{fault}@{time:?},"));
        again.plan(&list.collect::<String>()).unwrap();
        assert_eq!(again.faults, options.faults);
    }
}

pub fn launcher(input: &mut Input<'_>) {
    let launch = input.pick(&LAUNCHES).split(' ').flat_map(|pair| pair.split_once('='));
    let mut variables: HashMap<_, _> = launch.map(|(name, value)| (name, value.into())).collect();
    while input.more() {
        variables.insert(input.pick(VARIABLES), input.text(ADDRESSES).trim().to_owned());
    }
    let variable = |name: &str| variables.get(name).filter(|value| !value.is_empty()).cloned();
    let Some((rank, size, hosts, port)) = understood(bellpull::fuzzing::place(&variable)) else {
        return;
    };
    assert!(rank < size && size <= 1 << 16 && !hosts.is_empty() && port != Some(0));
    let is_name = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    for host in hosts {
        assert!(host.parse::<IpAddr>().is_ok() || !host.is_empty() && is_name(&host), "{host:?}");
    }
}
