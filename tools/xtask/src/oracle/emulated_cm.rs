//! librdmacm and its programs on the models, and the models' connection manager against Linux's.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::{fs, io};

use anyhow::{Result, ensure};

use super::kernel::{FAR, NEAR, in_the_peer};
use super::lab::{Lab, Library};
use super::process::{self, Process, expect};
use super::{Check, MODELS, rdma_cm};
use crate::tool::{self, IP, TSHARK, UNSHARE};

const LOCALHOST: &str = "127.0.0.1";
pub const ROUNDS: usize = 10;
/// What a client says of a server that is no sibling of its own.
const STRANGER: &str = "may be another job's";

pub fn checks() -> Vec<Check> {
    let mut checks = vec![
        Check::new("rdma_cm parallel jobs", parallel_jobs),
        Check::new("rdma_cm absent server", absent_server),
        Check::new("rdma_cm own address", own_address).slow_if(true),
        Check::new("rdma_cm soft and emulate", soft_and_emulate),
        Check::new("rdma_cm killed peer", killed_peer),
        Check::new("rdma_cm udaddy", udaddy),
        Check::new("tshark rdma_cm", dissect),
    ];
    for model in ["mlx5", "bnxt-p7"] {
        checks.push(
            Check::new(format!("rdma_cm {model} ucma"), move |lab| {
                as_on_linux(lab.emulate(model, lab.compile("ucma")?).arg(LOCALHOST))
            })
            .slow_if(model != "mlx5"),
        );
        checks.push(Check::new(format!("rdma_cm {model} rping"), move |lab| {
            rping(|nic| steady_rping(lab, nic), [model, model], "0.0.0.0", LOCALHOST)?;
            let lossy = [1, 2].map(|seed| format!("{model} --loss 20% --seed {seed}"));
            rping(|nic| steady_rping(lab, nic), lossy.each_ref().map(String::as_str), "::", "::1")
        }));
        checks
            .push(Check::new(format!("rdma_cm {model} perftest"), move |lab| perftest(lab, model)));
    }
    // Debian's library is older than the P7.
    checks.push(Check::new("rdma_cm debian", |lab| {
        let command = |nic: &str| lab.emulate(nic, lab.program(Library::Debian, "rping"));
        rping(command, [MODELS[0], MODELS[1]], LOCALHOST, LOCALHOST)
    }));
    // Emulation narrows this one's race, but a starved thread can still lose it. So CI leaves it out.
    let newest = Check::new("rdma_cm newest rping", |lab| {
        let command = |nic: &str| lab.emulate(nic, lab.program(Library::CondaForge, "rping"));
        (0..10).try_for_each(|_| rping(command, [MODELS[0], MODELS[2]], LOCALHOST, LOCALHOST))
    });
    checks.push(newest.slow_if(true));
    checks
}

pub fn guest_checks() -> Vec<Check> {
    vec![
        Check::new("guest: ucma rxe", |lab| {
            as_on_linux(Command::new(lab.compile("ucma")?).arg(NEAR))
        }),
        Check::new("guest: rping mlx5 against rxe", against_rxe),
        Check::new("guest: soft against soft", soft_on_two_hosts),
    ]
}

fn as_on_linux(command: &mut Command) -> Result<()> {
    expect(&process::run(command)?, "as on Linux")
}

fn free_port() -> Result<u16> {
    Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.local_addr()?.port())
}

/// Waits until an emulated server has bound a UDP address, in its own network namespace.
fn await_bound(server: &mut Process, ip: Ipv4Addr, port: u16) -> Result<()> {
    let (table, local) = (
        format!("/proc/{}/net/udp", server.id()),
        format!(": {:08X}:{port:04X} ", ip.to_bits().swap_bytes()),
    );
    server.await_listening(|| fs::read_to_string(&table).is_ok_and(|it| it.contains(&local)))
}

/// Starts an emulated server, and waits until it has bound its port on one more of the addresses
/// that stand for jobs, which are those from 127.128.0.0 on.
fn start_job(start: impl FnOnce() -> Result<Process>, port: u16) -> Result<Process> {
    let is_alias = |line: &&str| {
        let ip =
            line.split_whitespace().nth(1).and_then(|it| it.strip_suffix(&format!(":{port:04X}")));
        let octets = ip.and_then(|it| u32::from_str_radix(it, 16).ok()).map(u32::to_ne_bytes);
        matches!(octets, Some([127, 128..=255, ..]))
    };
    let count =
        || fs::read_to_string("/proc/net/udp").map_or(0, |it| it.lines().filter(is_alias).count());
    let (before, mut server) = (count(), start()?);
    server.await_listening(|| count() > before).map(|()| server)
}

/// Debian's `rping` over the newer library. That of rdma-core 65 can hang at its exit, if an event
/// comes just as it destroys its ID.
fn steady_rping(lab: &Lab, nic: &str) -> Command {
    let mut command = lab.emulate(nic, lab.program(Library::Debian, "rping"));
    command.env("LD_LIBRARY_PATH", lab.conda.join("lib"));
    command
}

/// The options of either end of `rping`, which then checks and prints each ping.
pub fn rping_options(role: &str, address: &str, port: u16) -> Vec<String> {
    let line = format!("{role} -V -v -S 5000 -C {ROUNDS} -a {address} -p {port}");
    line.split(' ').map(Into::into).collect()
}

/// Waits for the end of an `rping`, and returns what it printed.
///
/// It can exit with 0 after a failure. Debian's can also fail after its last ping, on Linux too, as
/// it closes its channel under the thread that reads it.
pub fn count_pings(rping: Process) -> Result<String> {
    let (status, printed) = rping.end()?;
    let pings = printed.matches("ping data: ").count();
    ensure!(pings == ROUNDS, "rping printed {pings} pings of {ROUNDS}:\n{printed:.2000}");
    let has_ended_well = status.success() || printed.contains("rdma_get_cm_event: ");
    ensure!(has_ended_well && !printed.contains("ERROR bellpull"), "{status}:\n{printed}");
    Ok(printed)
}

fn rping(on: impl Fn(&str) -> Command, nics: [&str; 2], bound: &str, asked: &str) -> Result<()> {
    let port = free_port()?;
    let [mut server, mut client] =
        [(nics[0], "-s", bound), (nics[1], "-c", asked)].map(|(nic, role, address)| {
            let mut command = on(nic);
            command.args(rping_options(role, address, port));
            command
        });
    let mut server = Process::start(&mut server)?;
    await_bound(&mut server, Ipv4Addr::LOCALHOST, port)?;
    let printed = count_pings(Process::start(&mut client)?)?;
    ensure!(!printed.contains(STRANGER), "its server is its sibling:\n{printed}");
    count_pings(server).map(drop)
}

/// With `-R`, even its parameters go over a connection of rdma_cm.
fn perftest(lab: &Lab, model: &str) -> Result<()> {
    let port = free_port()?;
    let [mut server, mut client] = [(); 2].map(|()| {
        let mut command = lab.emulate(model, lab.program(Library::Debian, "ib_write_bw"));
        command.env("LD_LIBRARY_PATH", lab.conda.join("lib"));
        command.args(["-R", "-F", "-n", "25", "-s", "4096", "-p", &port.to_string()]);
        command
    });
    let mut server = Process::start(&mut server)?;
    await_bound(&mut server, Ipv4Addr::LOCALHOST, port)?;
    let printed = process::run(client.arg(LOCALHOST))?;
    let is_result = |line: &str| line.split_whitespace().take(2).eq(["4096", "25"]);
    ensure!(printed.lines().any(is_result), "it reports no result:\n{printed}");
    expect(&server.succeed()?, "rdma_cm QPs\t : ON")
}

/// It looks a UD service up, and exchanges datagrams with it. Its port cannot be chosen.
fn udaddy(lab: &Lab) -> Result<()> {
    let program = lab.program(Library::CondaForge, "udaddy");
    let server = start_job(|| Process::start(&mut lab.emulate("mlx5", &program)), 7174)?;
    let client = process::run(lab.emulate("bnxt-p7", &program).args(["-s", LOCALHOST]))?;
    [client, server.succeed()?].iter().try_for_each(|it| expect(it, "data transfers complete"))
}

/// Two scripts each start a server on one port, and then a client. The later job's client goes
/// first, while the earlier job's server is still there for the taking.
fn parallel_jobs(lab: &Lab) -> Result<()> {
    let port = free_port()?;
    let mut jobs = Vec::new();
    for _ in 0..2 {
        let [server, client] =
            ["-s", "-c"].map(|role| rping_options(role, LOCALHOST, port).join(" "));
        let script = format!(r#""$@" {server} & read go; "$@" {client} >/dev/null; wait $!"#);
        let (input, go) = io::pipe()?;
        let mut job =
            start_job(|| Process::start_with_input(&mut in_shell(lab, &script), input), port)?;
        // The first job binds this last, and must have finished before the second's are counted.
        await_bound(&mut job, Ipv4Addr::LOCALHOST, port)?;
        jobs.push((job, go));
    }
    jobs.into_iter().rev().try_for_each(|(job, go)| {
        drop(go);
        count_pings(job).map(drop)
    })
}

/// A script in which `"$@"` is `rping` on a model.
fn in_shell(lab: &Lab, script: &str) -> Command {
    let emulated = lab.emulate("mlx5", lab.program(Library::Debian, "rping"));
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "job"]).arg(emulated.get_program()).args(emulated.get_args());
    shell
}

/// A client whose own server is not there. If its job has a name it finds nobody, and otherwise it
/// says that the server which it has found may be a stranger's.
fn absent_server(lab: &Lab) -> Result<()> {
    let port = free_port()?;
    let start = |nic, role| {
        Process::start(steady_rping(lab, nic).args(rping_options(role, LOCALHOST, port)))
    };
    let mut unnamed = start("mlx5", "-s")?;
    await_bound(&mut unnamed, Ipv4Addr::LOCALHOST, port)?;
    let named = start_job(|| start("mlx5 --job one", "-s"), port)?;
    expect(&start("mlx5 --job two", "-c")?.end()?.1, "RDMA_CM_EVENT_REJECTED, error 8")?;
    count_pings(start("mlx5 --job one", "-c")?).and(count_pings(named))?;

    // The `exit` keeps the shell as the client's parent.
    let script = format!(r#""$@" {}; exit $?"#, rping_options("-c", LOCALHOST, port).join(" "));
    expect(&count_pings(Process::start(&mut in_shell(lab, &script))?)?, STRANGER)?;
    count_pings(unnamed).map(drop)
}

/// Our example on `soft`, which takes the options of `rping` but for `-v`.
fn on_soft(mut command: Command, role: &str, address: &str, port: u16) -> Command {
    let options = rping_options(role, address, port).into_iter().filter(|it| it != "-v");
    command.env("BELLPULL_DEVICE", "soft").args(options);
    command
}

fn expect_pings_on_soft(printed: &str) -> Result<()> {
    expect(printed, &format!("soft: {ROUNDS} pings"))
}

/// Each is the other's server in turn.
fn soft_and_emulate(lab: &Lab) -> Result<()> {
    let ours =
        |role, port| on_soft(Command::new(lab.built.join("examples/rping")), role, LOCALHOST, port);
    let theirs = |role, port| {
        let mut command = lab.emulate("mlx5", lab.program(Library::Debian, "rping"));
        command.args(rping_options(role, LOCALHOST, port));
        command
    };
    let port = free_port()?;
    let mut server = Process::start(&mut ours("-s", port))?;
    server.await_text("listening")?;
    count_pings(Process::start(&mut theirs("-c", port))?)?;
    expect_pings_on_soft(&server.succeed()?)?;

    let mut server = Process::start(&mut theirs("-s", port))?;
    await_bound(&mut server, Ipv4Addr::LOCALHOST, port)?;
    expect_pings_on_soft(&process::run(&mut ours("-c", port))?)?;
    count_pings(server).map(drop)
}

/// A client that pings without end is killed. Its supervisor must disconnect, as a kernel would.
fn killed_peer(lab: &Lab) -> Result<()> {
    let port = free_port()?;
    let start = |role| {
        let mut command = lab.emulate("mlx5", lab.program(Library::Debian, "rping"));
        Process::start(command.args([
            role,
            "-v",
            "-S",
            "5000",
            "-a",
            LOCALHOST,
            "-p",
            &port.to_string(),
        ]))
    };
    let mut server = start("-s")?;
    await_bound(&mut server, Ipv4Addr::LOCALHOST, port)?;
    let mut client = start("-c")?;
    client.await_text("ping data: ")?;
    client.terminate()?;
    // A read or write that meets the client's vanished memory fails first, and the server then exits.
    let ended = server.await_text("DISCONNECT EVENT").map(drop);
    ended.or_else(|error| expect(&error.to_string(), "cq completion failed status"))
}

/// Both ends name the host by an address that is not loopback, in a network namespace of their own.
fn own_address(lab: &Lab) -> Result<()> {
    const OWN: &str = "198.51.100.1";
    let mut holder = UNSHARE.command()?;
    let script = format!(r#""$0" link set lo up && "$0" address add {OWN} dev lo && exec "$@""#);
    holder.args(["--net", "--map-root-user", "sh", "-c", &script]).arg(IP.path()?);
    let inner = lab.emulate("mlx5", lab.compile("ucma")?);
    as_on_linux(holder.arg(inner.get_program()).args(inner.get_args()).arg(OWN))
}

/// Wireshark must read in our MADs the numbers that `ucma.c` has given.
fn dissect(lab: &Lab) -> Result<()> {
    const KINDS: [&str; 9] = [
        "ConnectRequest",
        "MsgRcptAck",
        "ConnectReject",
        "ConnectReply",
        "ReadyToUse",
        "DisconnectRequest",
        "DisconnectReply",
        "ServiceIDResReq",
        "ServiceIDResReqResp",
    ];
    const MESSAGES: [&str; 6] = [
        "req.responderres == 4 && req.initdepth == 2 && req.retrcount == 5 && req.rnrretrcount == 6 \
         && req.e2eflowctrl == 1 && req.srq == 0 && req.transpsvctype == 0 && req.pppmtu == 5 \
         && req.pkey == 0xffff && req.maxcmretr == 15 && req.remoteresptout == 17 \
         && req.localresptout == 17 && req.prim_localacktout == 17 && req.prim_hoplim == 64",
        "req.localqpn == 0x1000 && req.serviceid.protocol == 6 && req.ip_cm.ipv == 4 \
         && req.serviceid.dport == udp.dstport && req.ip_cm.dip4 == 127.0.0.1 \
         && req.prim_localgid_ipv4 == ip.src && req.ip_cm.private contains \"may I\"",
        "rep.respres == 1 && rep.initdepth == 4 && rep.rnrretrcount == 3 && rep.private contains \"you may\"",
        "rep.localqpn == 0x2000",
        "rej.reason == 28 && rej.msgrej == 0 && rej.private contains \"not now\"",
        "rej.reason == 28 && rej.msgrej == 1",
    ];
    let pcap = tempfile::NamedTempFile::new()?;
    let nic = format!("mlx5 --pcap {}", pcap.path().display());
    as_on_linux(lab.emulate(&nic, lab.compile("ucma")?).arg(LOCALHOST))?;

    // One pass, in which each filter colours the frames that match it.
    let mut tshark = TSHARK.command()?;
    tshark.args(["-n", "-d", "udp.port==1-65535,infiniband", "-r"]).arg(pcap.path());
    let qualify = |filter: &str| {
        ["req.", "rep.", "rej."].iter().fold(format!(" {filter}"), |it, kind| {
            it.replace(&format!(" {kind}"), &format!(" infiniband.cm.{kind}"))
        })
    };
    let filters = MESSAGES.map(qualify);
    tshark.arg("-z").arg(format!("io,stat,0,_ws.expert || _ws.malformed,{}", filters.join(",")));
    let printed = tool::text(&mut tshark)?;

    let kinds: BTreeSet<_> =
        printed.lines().filter_map(|line| Some(line.split_once(" CM: ")?.1.trim())).collect();
    ensure!(kinds == KINDS.into(), "the capture has the messages {kinds:?}");
    // The table's one row has its interval, and then frames and bytes for each filter.
    let row = printed.lines().find(|line| line.contains("<>")).unwrap_or_default();
    let frames: Vec<_> =
        row.split('|').skip(2).step_by(2).filter_map(|it| it.trim().parse::<u32>().ok()).collect();
    let is_right =
        frames.len() == 1 + MESSAGES.len() && frames[0] == 0 && !frames[1..].contains(&0);
    ensure!(is_right, "tshark complains, or finds a message missing:\n{printed}");
    Ok(())
}

/// The emulated NIC has port 4791, in a network namespace of its own. Each end is the server in turn.
fn against_rxe(lab: &Lab) -> Result<()> {
    const PORT: u16 = 7174;
    let program = lab.program(Library::Debian, "rping");
    let emulated = |role, address| -> Result<Command> {
        let inner = lab.emulate(&format!("mlx5 --address {FAR}"), &program);
        let mut command = in_the_peer(inner.get_program())?;
        command.args(inner.get_args()).args(rping_options(role, address, PORT));
        Ok(command)
    };
    let mut server = Process::start(&mut emulated("-s", FAR)?)?;
    await_bound(&mut server, FAR.parse()?, PORT)?;
    count_pings(Process::start(Command::new(&program).args(rping_options("-c", FAR, PORT)))?)?;
    count_pings(server)?;

    let mut server = Process::start(Command::new(&program).args(rping_options("-s", NEAR, PORT)))?;
    server.await_listening(|| rdma_cm::is_listening().unwrap_or(false))?;
    count_pings(Process::start(&mut emulated("-c", NEAR)?)?)?;
    count_pings(server).map(drop)
}

/// Neither needs port 4791, which rxe holds at one end.
fn soft_on_two_hosts(lab: &Lab) -> Result<()> {
    const PORT: u16 = 7175;
    let program = lab.built.join("examples/rping");
    let mut server = Process::start(&mut on_soft(Command::new(&program), "-s", NEAR, PORT))?;
    server.await_text("listening")?;
    expect_pings_on_soft(&process::run(&mut on_soft(in_the_peer(&program)?, "-c", NEAR, PORT))?)?;
    expect_pings_on_soft(&server.succeed()?)
}
