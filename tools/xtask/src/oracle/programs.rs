//! Unmodified verbs programs on the models.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::lab::{Lab, Library};
use super::process::{self, expect};
use super::{Check, MODELS};

const LOCALHOST: &str = "127.0.0.1";

const ITERATIONS: &str = "25";
pub const PERFTEST_OPTIONS: [&str; 3] = ["-F", "-n", ITERATIONS];

/// A test of `ucx_perftest`, and how it moves its data.
const UCX_TESTS: [&str; 6] = [
    "am_lat -D short",
    "am_bw -D bcopy -s 5000",
    "put_bw -D zcopy -s 20000",
    "get -D zcopy -s 20000",
    "fadd",
    "cswap",
];

/// The same for UCP, which finds its peer over UD and receives from shared queues.
const UCP_TESTS: [&str; 5] =
    ["tag_lat", "tag_bw -s 100000", "ucp_put_bw -s 20000", "ucp_get -s 20000", "ucp_fadd"];

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for model in MODELS {
        checks.push(Check::new(format!("devinfo {model}"), move |lab| devinfo(lab, model)));
        for (name, options) in [("polling", "-n 20"), ("events", "-n 100 -e")] {
            checks.push(Check::new(format!("pingpong {model} {name}"), move |lab| {
                pingpong(lab, Library::CondaForge, "ibv_rc_pingpong", model, options)
            }));
        }
        checks.push(Check::new(format!("pingpong {model} ud"), move |lab| {
            pingpong(lab, Library::CondaForge, "ibv_ud_pingpong", model, "-n 100 -r 20 -e")
        }));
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
    checks.extend(UCX_TESTS.map(|test| Check::new(format!("ucx {test}"), |lab| uct(lab, test))));
    checks.extend(UCP_TESTS.map(|test| Check::new(format!("ucp {test}"), |lab| ucp(lab, test))));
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
pub fn play([server, client]: &mut [Command; 2], host: &str) -> Result<()> {
    process::pair(server, client, host)?.iter().try_for_each(|printed| has_played(printed))
}

/// Judges what one end of such a game has printed.
pub fn has_played(printed: &str) -> Result<()> {
    ensure!(!printed.contains("invalid data"), "its data check failed:\n{printed}");
    expect(printed, " iters in ")
}

/// Several packets to a message, or the longest datagram.
pub fn size_for(program: &str) -> [&'static str; 2] {
    ["-s", if program == "ibv_ud_pingpong" { "1024" } else { "16384" }]
}

fn pingpong(lab: &Lab, library: Library, name: &str, nic: &str, options: &str) -> Result<()> {
    let mut ends = [(); 2].map(|()| {
        let mut command = lab.emulate(nic, lab.program(library, name));
        command.args(["-c", "-g", "1"]).args(size_for(name)).args(options.split_whitespace());
        command
    });
    play(&mut ends, LOCALHOST)
}

/// Bellpull's verbs layer against `ibv_rc_pingpong` and `ibv_ud_pingpong`, at both ends of each.
pub fn against_the_example(lab: &Lab, launch: impl Fn(&Path) -> Command) -> Result<()> {
    for (name, transport) in [("ibv_rc_pingpong", None), ("ibv_ud_pingpong", Some("-u"))] {
        for is_server in [true, false] {
            let mut ours = launch(&lab.built.join("examples/pingpong"));
            let mut theirs = launch(&lab.program(Library::CondaForge, name));
            ours.args(transport);
            theirs.args(["-c", "-e"]);
            let mut ends = if is_server { [ours, theirs] } else { [theirs, ours] };
            for end in &mut ends {
                end.args(["-n", "50", "-g", "1"]).args(size_for(name));
            }
            play(&mut ends, LOCALHOST)?;
        }
    }
    Ok(())
}

/// Debian's perftest, over conda-forge's libraries, which know all three chips.
fn perftest(lab: &Lab, model: &str, operation: &str, kind: &str) -> Result<()> {
    let [mut server, mut client] = [(); 2].map(|()| {
        let program = lab.program(Library::Debian, &format!("ib_{operation}_{kind}"));
        let mut command = lab.emulate(model, program);
        command.env("LD_LIBRARY_PATH", lab.conda.join("lib")).args(PERFTEST_OPTIONS);
        command
    });
    let [_, printed] = process::pair(&mut server, &mut client, LOCALHOST)?;
    has_a_result(&printed)
}

/// Judges what perftest's client has printed.
pub fn has_a_result(printed: &str) -> Result<()> {
    let mut results = printed.lines().skip_while(|line| !line.contains("#iterations")).skip(1);
    let reported = results.any(|line| line.split_whitespace().nth(1) == Some(ITERATIONS));
    ensure!(reported, "it reports no result:\n{printed}");
    Ok(())
}

fn uct(lab: &Lab, test: &str) -> Result<()> {
    ucx(lab, test, |command| command.args(["-x", "rc_mlx5", "-d", "mlx5_0:1"]))
}

fn ucp(lab: &Lab, test: &str) -> Result<()> {
    // A strong fence reads through a key that only DEVX could create.
    ucx(lab, test, |command| command.env("UCX_TLS", "rc_x").env("UCX_FENCE_MODE", "weak"))
}

/// UCX's own mlx5 driver, which writes its entries and rings its doorbells without libmlx5.
fn ucx(lab: &Lab, test: &str, choose: fn(&mut Command) -> &mut Command) -> Result<()> {
    let [mut server, mut client] = [(); 2].map(|()| {
        let mut command = lab.emulate("mlx5", lab.program(Library::CondaForge, "ucx_perftest"));
        choose(&mut command).env("UCX_IB_MLX5_DEVX", "n");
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
