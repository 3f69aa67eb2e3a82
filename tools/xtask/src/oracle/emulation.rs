//! What `bellpull emulate` promises to the program and to whoever runs it.

use std::fs;
use std::path::Path;
use std::thread;

use anyhow::{Result, bail, ensure};

use super::lab::{Lab, Library};
use super::process::{self, Process, expect};
use super::{Check, MODELS};
use crate::tool::{BUSYBOX, VALGRIND};

pub fn checks() -> Vec<Check> {
    let mut checks = vec![
        Check::new("emulate statuses", statuses),
        Check::new("emulate refusals", refusals),
        Check::new("emulate parallel jobs", parallel_jobs),
        Check::new("emulate asan", address_sanitizer),
        Check::new("emulate valgrind", valgrind),
        Check::new("emulate mlx5 srq", |lab| hazard(lab, "mlx5", "srq")),
    ];
    for model in MODELS {
        checks.push(Check::new(format!("emulate {model} hazards"), move |lab| {
            let hazards = ["bad-addresses", "unmapping", "threads", "handlers", "forking"];
            hazards.into_iter().try_for_each(|name| hazard(lab, model, name))
        }));
        checks.push(Check::new(format!("emulate {model} resize"), move |lab| {
            hazard(lab, model, "resize")
        }));
        checks.push(Check::new(format!("selftest {model}"), move |lab| selftest(lab, model)));
    }
    checks
}

fn hazard(lab: &Lab, model: &str, name: &str) -> Result<()> {
    let (status, printed) =
        Process::start(lab.emulate(model, lab.compile("hazards")?).arg(name))?.end()?;
    ensure!(status.success(), "{name} failed ({status})\n{printed}");
    expect(&printed, "survived")?;
    match name {
        "unmapping" => expect(&printed, "was unmapped or cut off while it was registered"),
        "bad-addresses" => expect(&printed, "refused with EFAULT"),
        "srq" => expect(&printed, "another object still uses this one"),
        "forking" => expect(&printed, "open it again after fork"),
        _ if printed == "survived\n" => Ok(()),
        _ => bail!("{name} drew a complaint:\n{printed}"),
    }
}

/// With GCC, ASan's runtime is a shared library, and both it and we handle `SIGSEGV`.
fn address_sanitizer(lab: &Lab) -> Result<()> {
    let program = lab.compile_with("hazards", Some("-fsanitize=address"))?;
    let run = |name| {
        let mut command = lab.emulate("mlx5", &program);
        Process::start(command.arg(name).env("ASAN_OPTIONS", "detect_leaks=0"))?.end()
    };
    let (status, printed) = run("threads")?;
    ensure!(status.success() && printed == "survived\n", "it gave {status}:\n{printed}");
    // By default it looks for leaks too, and this program never frees its list of devices.
    let (_, printed) = Process::start(lab.emulate("mlx5", &program).arg("threads"))?.end()?;
    expect(&printed, "detected memory leaks").and(expect(&printed, "ibv_get_device_list"))?;
    let (_, printed) = run("overflow")?;
    expect(&printed, "counted").and(expect(&printed, "heap-buffer-overflow"))
}

/// Memcheck cannot see what a kernel or a NIC writes, so it is told not to ask what is defined.
fn valgrind(lab: &Lab) -> Result<()> {
    let mut command = lab.emulate("mlx5", VALGRIND.path()?);
    command.arg("--undef-value-errors=no").arg(lab.compile("hazards")?).arg("overflow");
    let printed = process::run(&mut command)?;
    ["survived", "0 bytes after a block of size 8", "1 errors from 1 contexts"]
        .into_iter()
        .try_for_each(|text| expect(&printed, text))
}

/// Bellpull's own discovery, ioctls, mappings and register stores, as on a NIC.
fn selftest(lab: &Lab, model: &str) -> Result<()> {
    let device = if model == "mlx5" { "mlx5_0" } else { "bnxt_re0" };
    let mut command = lab.emulate(model, lab.built.join("bellpull"));
    expect(&process::run(command.args(["selftest", "--device", device]))?, device)
}

/// Runs a command line, which must end with this status and say this.
fn ends(lab: &Lab, nic: &str, line: &[&str], status: i32, says: &str) -> Result<()> {
    let (ended, printed) = Process::start(lab.emulate(nic, line[0]).args(&line[1..]))?.end()?;
    ensure!(ended.code() == Some(status), "{line:?} gave {ended}, not {status}:\n{printed}");
    expect(&printed, says)
}

fn statuses(lab: &Lab) -> Result<()> {
    let shell = |script, status, says| ends(lab, "mlx5", &["sh", "-c", script], status, says);
    shell("cat /sys/class/infiniband/mlx5_0/hca_type; exit 42", 42, "MT4119")?;
    shell("kill -KILL $$", 128 + 9, "")?;
    // A signal to the supervisor is the program's to handle.
    shell("trap 'echo asked; exit 7' TERM; kill $PPID; while :; do :; done", 7, "asked")?;
    ends(lab, "mlx5", &["no-such-program"], 127, "cannot run no-such-program")?;
    ends(lab, "mlx5", &["/dev/null"], 126, "cannot run /dev/null")?;

    let root = process::run(lab.emulate("mlx5", "printenv").arg("SYSFS_PATH"))?;
    ensure!(root.starts_with('/') && !Path::new(root.trim()).exists(), "{root} was left behind");
    Ok(())
}

fn refusals(lab: &Lab) -> Result<()> {
    let path = |name| lab.program(Library::CondaForge, name).display().to_string();
    ends(lab, "mlx5", &[&path("ibv_uc_pingpong")], 1, "RC and UD queue pairs, not UC")?;
    let busybox = BUSYBOX.path()?.display().to_string();
    ends(lab, "mlx5", &[&busybox, "true"], 125, "is statically linked")?;
    ends(lab, "mlx5 --address 0.0.0.0", &["true"], 2, "give one address of this host")?;
    ends(lab, "mlx5 --loss 2", &["true"], 2, "--loss")?;
    ends(lab, "mlx5 --variant fast", &["true"], 125, "no variant \"fast\"")?;
    ends(lab, "mlx5 --pcap /dev/null/a", &["true"], 125, "cannot write /dev/null/a")
}

/// Each model against the next, all at once and under loss, which the captures must show.
fn parallel_jobs(lab: &Lab) -> Result<()> {
    let (exchange, scratch) = (lab.compile("exchange")?, tempfile::tempdir()?);
    let job = |index: usize| {
        let capture = |end| scratch.path().join(format!("{index}-{end}.pcap"));
        let [mut server, mut client] = [0, 1].map(|end| {
            let (model, file) = (MODELS[(index + end) % MODELS.len()], capture(end));
            let nic = format!("{model} --loss 3% --seed {index}{end} --pcap {}", file.display());
            lab.emulate(&nic, &exchange)
        });
        for printed in process::pair(&mut server, &mut client, "127.0.0.1")? {
            expect(&printed, "requests checked")?;
        }
        ensure!(has_sequence_nak(&fs::read(capture(0))?), "job {index} lost no packet");
        Ok(())
    };
    thread::scope(|scope| {
        let jobs = [0, 1, 2].map(|index| scope.spawn(move || job(index)));
        jobs.into_iter().try_for_each(|job| job.join().expect("a job does not panic"))
    })
}

/// Whether a capture of IPv4 packets holds a responder's report of a gap.
fn has_sequence_nak(capture: &[u8]) -> bool {
    const BTH: usize = 14 + 20 + 8;
    let mut rest = capture.get(24..).unwrap_or_default();
    let mut frames = std::iter::from_fn(|| {
        let (record, after) = rest.split_first_chunk::<16>()?;
        let frame;
        (frame, rest) =
            after.split_at_checked(u32::from_le_bytes(*record.last_chunk()?) as usize)?;
        Some(frame)
    });
    frames.any(|frame| (frame.get(BTH), frame.get(BTH + 12)) == (Some(&0x11), Some(&0x60)))
}
