//! Unmodified verbs programs on the models.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::lab::{Lab, Library};
use super::process::{self, expect};
use super::{Check, MODELS};

const LOCALHOST: &str = "127.0.0.1";

/// A test of `ucx_perftest`, and how it moves its data.
const UCX_TESTS: [&str; 6] = [
    "am_lat -D short",
    "am_bw -D bcopy -s 5000",
    "put_bw -D zcopy -s 20000",
    "get -D zcopy -s 20000",
    "fadd",
    "cswap",
];

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for model in MODELS {
        checks.push(Check::new(format!("devinfo {model}"), move |lab| devinfo(lab, model)));
        for (name, options) in [("polling", "-n 20"), ("events", "-n 100 -e")] {
            checks.push(Check::new(format!("pingpong {model} {name}"), move |lab| {
                pingpong(lab, Library::CondaForge, "ibv_rc_pingpong", model, options)
            }));
        }
        checks.push(Check::new(format!("example {model}"), move |lab| {
            against_the_example(lab, |program| lab.emulate(model, program))
        }));
        for operation in ["write", "read", "send", "atomic"] {
            checks.push(Check::new(format!("perftest {model} {operation}"), move |lab| {
                ["lat", "bw"].into_iter().try_for_each(|kind| perftest(lab, model, operation, kind))
            }));
        }
    }
    // Debian's library is older than the P7. More rounds than any ring is deep.
    for model in ["mlx5", "bnxt-p5"] {
        checks.push(Check::new(format!("pingpong {model} debian"), move |lab| {
            pingpong(lab, Library::Debian, "ibv_rc_pingpong", model, "-n 300 -r 20 -e")
        }));
    }
    for nic in ["mlx5", "mlx5 --variant cqe-v0,no-blueflame", "bnxt-p5", "bnxt-p7"] {
        checks.push(Check::new(format!("srq {nic}"), move |lab| {
            pingpong(lab, Library::CondaForge, "ibv_srq_pingpong", nic, "-n 100 -q 4 -r 16 -e")
        }));
    }
    checks.extend(UCX_TESTS.map(|test| Check::new(format!("ucx {test}"), |lab| ucx(lab, test))));
    checks
}

fn devinfo(lab: &Lab, model: &str) -> Result<()> {
    let program = lab.program(Library::CondaForge, "ibv_devinfo");
    let printed = process::run(lab.emulate(model, program).arg("-v"))?;
    ensure!(!printed.contains("WARN"), "a model warns of what is routine:\n{printed}");
    let (name, part) = match model {
        "mlx5" => ("mlx5_0", 0x1017),
        "bnxt-p5" => ("bnxt_re0", 0x1750),
        _ => ("bnxt_re0", 0x1760),
    };
    [name, &part.to_string(), "PORT_ACTIVE", "GID[  3]:\t\t::ffff:127.66.", "RoCE v2"]
        .into_iter()
        .try_for_each(|text| expect(&printed, text))
}

/// Runs two ends of a game of ping-pong.
fn play(mut ends: [Command; 2]) -> Result<()> {
    let [server, client] = ends.each_mut().map(|end| end.args(["-g", "1", "-s", "16384"]));
    for printed in process::pair(server, client, LOCALHOST)? {
        expect(&printed, " iters in ")?;
        ensure!(!printed.contains("invalid data"), "its data check failed:\n{printed}");
    }
    Ok(())
}

fn pingpong(lab: &Lab, library: Library, name: &str, nic: &str, options: &str) -> Result<()> {
    play([(); 2].map(|()| {
        let mut command = lab.emulate(nic, lab.program(library, name));
        command.arg("-c").args(options.split_whitespace());
        command
    }))
}

/// Bellpull's verbs layer against `ibv_rc_pingpong`, as its client and as its server.
pub fn against_the_example(lab: &Lab, launch: impl Fn(&Path) -> Command) -> Result<()> {
    for ours in 0..2 {
        play(std::array::from_fn(|end| {
            let (program, options) = match end == ours {
                true => (lab.built.join("examples/pingpong"), "-n 50"),
                false => (lab.program(Library::CondaForge, "ibv_rc_pingpong"), "-n 50 -c -e"),
            };
            let mut command = launch(&program);
            command.args(options.split_whitespace());
            command
        }))?;
    }
    Ok(())
}

/// Debian's perftest, over conda-forge's libraries, which know all three chips.
fn perftest(lab: &Lab, model: &str, operation: &str, kind: &str) -> Result<()> {
    const ITERATIONS: &str = "25";
    let [mut server, mut client] = [(); 2].map(|()| {
        let program = lab.program(Library::Debian, &format!("ib_{operation}_{kind}"));
        let mut command = lab.emulate(model, program);
        command.env("LD_LIBRARY_PATH", lab.conda.join("lib")).args(["-F", "-n", ITERATIONS]);
        command
    });
    let [_, printed] = process::pair(&mut server, &mut client, LOCALHOST)?;
    let mut results = printed.lines().skip_while(|line| !line.contains("#iterations")).skip(1);
    let reported = results.any(|line| line.split_whitespace().nth(1) == Some(ITERATIONS));
    ensure!(reported, "it reports no result:\n{printed}");
    Ok(())
}

/// UCX's own mlx5 driver, which writes its entries and rings its doorbells without libmlx5.
fn ucx(lab: &Lab, test: &str) -> Result<()> {
    let [mut server, mut client] = [(); 2].map(|()| {
        let mut command = lab.emulate("mlx5", lab.program(Library::CondaForge, "ucx_perftest"));
        command.env("UCX_IB_MLX5_DEVX", "n").args(["-x", "rc_mlx5", "-d", "mlx5_0:1"]);
        // Otherwise it aims its atomics at an alias of the region, which only DEVX could create.
        command.env("UCX_IB_INDIRECT_ATOMIC", "n");
        // Queues that are short enough to wrap.
        command.envs(["TX", "RX"].map(|side| (format!("UCX_RC_MLX5_{side}_QUEUE_LEN"), "64")));
        command.args(["-n", "100", "-w", "5", "-t"]).args(test.split_whitespace());
        command
    });
    let [_, printed] = process::pair(&mut server, &mut client, LOCALHOST)?;
    let finished = |line: &str| line.split_whitespace().take(2).eq(["Final:", "100"]);
    ensure!(printed.lines().any(finished), "it reports no result:\n{printed}");
    Ok(())
}
