//! The engine's suite. Every case runs on every device, by RDMA.

mod rig;
mod transfers;

use std::process::ExitCode;

use bellpull::Path;
use bellpull_tests::{devices, run, trial};

use crate::rig::Setting;

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for device in devices() {
        for path in [Path::Rdma, Path::P2p] {
            let setting = Setting::new(&device, path);
            for &(name, case) in transfers::CASES {
                let setting = setting.clone();
                trials.push(trial(format!("{device}/{path}::{name}"), move || case(&setting)));
            }
        }
    }
    run(trials)
}
