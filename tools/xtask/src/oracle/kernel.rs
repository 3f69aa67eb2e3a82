//! The checks that need Linux's rxe. They share one boot of the guest, and run this task again there.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::lab::{Lab, Library};
use super::process::{self, expect};
use super::{Check, MODELS, emulated_cm, programs, pyverbs, rdma_cm};
use crate::tool::{self, IP, TC};

/// rxe0's address, and the one in the namespace at the other end of its wire.
pub const NEAR: &str = "192.0.2.1";
pub const FAR: &str = "192.0.2.2";

pub fn is_guest() -> bool {
    env::var_os("BELLPULL_TEST_GUEST").is_some()
}

pub fn checks() -> Vec<Check> {
    if !is_guest() {
        return vec![Check::new("guest", boot)];
    }
    let mut checks = vec![
        Check::new("guest: example rxe", |lab| {
            programs::against_the_example(lab, |program| Command::new(program))
        }),
        Check::new("guest: example soft ud", datagrams_from_soft),
        Check::new("guest: emulate beside rxe", beside_rxe),
        Check::new("guest: pyverbs rxe", |lab| pyverbs::run(lab, "rxe")),
    ];
    checks.extend(rdma_cm::guest_checks());
    checks.extend(emulated_cm::guest_checks());
    for model in MODELS {
        checks
            .push(Check::new(format!("guest: {model} against rxe"), |lab| against_rxe(lab, model)));
    }
    checks
}

fn boot(lab: &Lab) -> Result<()> {
    // The compiler is slow in there.
    lab.compile("exchange")?;
    lab.compile("ucma")?;
    let (xtask, mut guest) = (env::current_exe()?, Command::new(env::current_exe()?));
    guest.args(["guest", "--"]).arg(xtask).args(["oracle", "guest:", "--built"]).arg(&lab.built);
    let status = guest.status()?;
    ensure!(status.success(), "the checks in the guest failed ({status})");
    Ok(())
}

fn exchange(server: &mut Command, client: &mut Command, host: &str) -> Result<[String; 2]> {
    let printed = process::pair(server, client, host)?;
    printed.iter().try_for_each(|printed| expect(printed, "requests checked"))?;
    Ok(printed)
}

/// `soft`, at the far end of the wire, against `ibv_ud_pingpong` on rxe.
fn datagrams_from_soft(lab: &Lab) -> Result<()> {
    let mut theirs = Command::new(lab.program(Library::CondaForge, "ibv_ud_pingpong"));
    theirs.args(["-c", "-e", "-g", "1", "-n", "50", "-s", "1024"]);
    let mut ours = in_the_peer(lab.built.join("examples/pingpong"))?;
    ours.env("BELLPULL_DEVICE", "soft").env("BELLPULL_ADDRESS", format!("{FAR}:4791"));
    ours.args(["-u", "-g", "0", "-n", "50", "-s", "1024"]);
    programs::play(&mut [theirs, ours], NEAR)
}

/// Where rxe holds port 4791, and RDMA netlink and /dev/infiniband are real.
fn beside_rxe(lab: &Lab) -> Result<()> {
    let program = lab.compile("exchange")?;
    let [mut server, mut client] = ["mlx5", "bnxt-p7"].map(|model| lab.emulate(model, &program));
    let [server, client] = exchange(&mut server, &mut client, "127.0.0.1")?;
    expect(&server, "mlx5_0").and(expect(&client, "bnxt_re0"))
}

/// The vendor's library on a model, in a network namespace of its own, with loss both ways.
fn against_rxe(lab: &Lab, model: &str) -> Result<()> {
    let program = lab.compile("exchange")?;
    // Address resolution would wait a second after a loss, and so it is taken off the wire.
    let far_mac = tool::text(in_the_peer("cat")?.arg("/sys/class/net/far/address"))?;
    let neighbour = ["neighbour", "replace", FAR, "dev", "near", "lladdr", far_mac.trim()];
    tool::output(IP.command()?.args(neighbour))?;
    let near_mac = fs::read_to_string("/sys/class/net/near/address")?;
    let neighbour = ["neighbour", "replace", NEAR, "dev", "far", "lladdr", near_mac.trim()];
    tool::output(IP.command()?.args(["-netns", "peer"]).args(neighbour))?;
    let netem = ["qdisc", "replace", "dev", "near", "root", "netem", "loss", "3%"];
    tool::output(TC.command()?.args(netem))?;

    let emulated = lab.emulate(&format!("{model} --address {FAR} --loss 3% --seed 1"), &program);
    let mut client = in_the_peer(emulated.get_program())?;
    let before = losses_seen()?;
    let outcome = exchange(&mut Command::new(&program), client.args(emulated.get_args()), NEAR);
    tool::output(TC.command()?.args(["qdisc", "delete", "dev", "near", "root"]))?;
    expect(&outcome?[0], "rxe0")?;
    let after = losses_seen()?;
    ensure!(
        after[0] > before[0] && after[1] > before[1],
        "no loss was seen: {before:?}, {after:?}"
    );
    Ok(())
}

pub fn in_the_peer(program: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = IP.command()?;
    command.args(["netns", "exec", "peer"]).arg(program);
    Ok(command)
}

/// How many gaps rxe has found in its peer's requests, and how often it has had to resend its own.
fn losses_seen() -> Result<[u64; 2]> {
    let counters = Path::new("/sys/class/infiniband/rxe0/ports/1/hw_counters");
    // Linux otherwise repeats its last answer for a while.
    fs::write(counters.join("lifespan"), "0")?;
    let read =
        |name| Ok::<u64, anyhow::Error>(fs::read_to_string(counters.join(name))?.trim().parse()?);
    Ok([read("out_of_seq_request")?, read("completer_retry_err")?])
}
