//! What happens when peers, processes and devices fail, and when input is bad.
//!
//! With `--role`, this program is instead one of the other processes that the cases need.

mod access;
mod child;
mod completions;
mod dma_bufs;
mod forks;
mod injected;
mod keys;
mod lifetimes;
mod limits;
mod logs;
mod neighbours;
mod overlap;
mod panics;
mod pauses;
mod processes;
mod queues;
mod rig;
mod soak;
mod strangers;
mod threads;
mod unix;
mod usage;
mod wire;

use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use bellpull::Path;
use bellpull_models::Model;
use bellpull_tests::{Case, Outcome, PATIENCE, devices, in_guest, trial};
use libtest_mimic::{Arguments, Trial};

use crate::child::Child;
use crate::rig::Setting;

type Cases = &'static [Case<Setting>];

/// Most cases wait out a deadline, and use little CPU meanwhile.
const THREADS: usize = 6;

#[derive(Clone, Copy, PartialEq)]
enum Company {
    Any,
    /// It measures or changes the whole process, and so gets one of its own.
    None,
}

struct Planned {
    name: String,
    case: fn(&Setting) -> Outcome,
    setting: Setting,
    company: Company,
}

fn plan() -> Vec<Planned> {
    let mut plan = Vec::new();
    let mut add = |device: &str, path, groups: &[Cases], company| {
        for &(name, case) in groups.iter().copied().flatten() {
            let (name, setting) = (format!("{device}/{path}::{name}"), Setting::new(device, path));
            plan.push(Planned { name, case, setting, company });
        }
    };
    let devices = devices();
    for device in &devices {
        for path in [Path::Rdma, Path::P2p] {
            add(device, path, &[processes::CASES, keys::CASES, overlap::CASES], Company::Any);
            add(device, path, &[processes::ALONE], Company::None);
        }
        add(device, Path::Rdma, &[neighbours::CASES, access::CASES], Company::Any);
        add(device, Path::Rdma, &[lifetimes::CASES], Company::Any);
        add(device, Path::Rdma, &[panics::ALONE, forks::ALONE], Company::None);
        add(device, Path::Auto, &[threads::ALONE], Company::None);
        let is_model = Model::named(device).is_some();
        if is_model {
            add(device, Path::Rdma, &[injected::CASES, panics::MODELS], Company::None);
            add(device, Path::Rdma, &[overlap::MODELS, dma_bufs::MODELS], Company::Any);
        }
        if Model::named(device) == Some(Model::Mlx5) {
            add(device, Path::Rdma, &[completions::MLX5], Company::Any);
        }
        if is_model || device == "soft" {
            add(device, Path::Rdma, &[access::SOFTWARE], Company::Any);
        }
        // These do not depend on the device, so one is enough.
        if device == "soft" {
            add(
                device,
                Path::Rdma,
                &[strangers::CASES, limits::CASES, pauses::CASES],
                Company::Any,
            );
            add(device, Path::Rdma, &[limits::ALONE, logs::ALONE, soak::CASES], Company::None);
            add(device, Path::Auto, &[unix::ALONE], Company::None);
        }
    }
    if in_guest() {
        add("rxe0", Path::Rdma, &[limits::GUEST], Company::None);
    }
    plan
}

fn into_trial(Planned { name, case, setting, company }: Planned) -> Trial {
    trial(name.clone(), move || match company {
        Company::Any => case(&setting),
        Company::None => Child::start(&["alone", &name])?.finish(),
    })
}

fn play(role: &[&str]) -> Outcome {
    match *role {
        ["alone", name] => {
            let planned = plan().into_iter().find(|planned| planned.name == name).expect("a case");
            (planned.case)(&planned.setting)
        }
        ["target", device, path, timeout] => child::target(&Setting::parse(device, path, timeout)?),
        ["origin", device, path, timeout, ref servers @ ..] => {
            child::origin(&Setting::parse(device, path, timeout)?, servers)
        }
        ["soak", time] => soak::run(bellpull_base::text::duration(time)?),
        _ => panic!("there is no role {role:?}"),
    }
}

/// What these cases look for is often a hang.
fn start_watchdog(limit: Duration) {
    thread::spawn(move || {
        thread::sleep(limit);
        eprintln!("a case has hung: the suite is still running after {limit:?}");
        std::process::abort();
    });
}

fn main() -> ExitCode {
    let words: Vec<String> = env::args().skip(1).collect();
    if let ["--role", role @ ..] = &Vec::from_iter(words.iter().map(String::as_str))[..] {
        let played = play(role).inspect_err(|stop| eprintln!("{role:?}: {stop:?}"));
        return ExitCode::from(u8::from(played.is_err()));
    }
    start_watchdog(20 * PATIENCE);
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    libtest_mimic::run(&arguments, plan().into_iter().map(into_trial).collect()).exit_code()
}
