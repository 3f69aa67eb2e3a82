//! Unmodified programs, and ours, between two guests. Each guest is the server in turn.
//!
//! Both run this file, and keep in step over a TCP connection on the same wire.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{gid_index, vm_variable};
use crate::oracle::emulated_cm::{self, ROUNDS};
use crate::oracle::lab::{Lab, Library};
use crate::oracle::process::{self, Process, eventually, expect};
use crate::oracle::{nvmet, programs, rdma_cm};
use crate::tool::{self, BUSYBOX, MODPROBE};

const MEETING_PORT: u16 = 7000;
/// Where perftest and the ping-pongs listen by default.
const VERBS_PORT: u16 = 18515;
const RPING_PORT: u16 = 7174;
const DISK_LEN: usize = 4 << 20;

pub fn run(lab: &Lab) -> Result<()> {
    let mut guest = Guest::meet(lab)?;
    let ping = ["ping", "-c", "1", "-s", "8000", &guest.peer];
    process::run(BUSYBOX.command()?.args(ping))?;
    for _ in 0..2 {
        guest.rping().context("rping")?;
        guest.perftest().context("perftest")?;
        guest.pingpong().context("ping-pong")?;
        guest.nvme().context("NVMe-oF")?;
        guest.engine().context("the engine")?;
        guest.is_server ^= true;
    }
    Ok(())
}

struct Guest<'a> {
    lab: &'a Lab,
    link: TcpStream,
    is_server: bool,
    address: String,
    peer: String,
    device: String,
}

impl<'a> Guest<'a> {
    fn meet(lab: &'a Lab) -> Result<Self> {
        let (address, peer) = (vm_variable("ADDRESS")?, vm_variable("PEER")?);
        let is_server = vm_variable("GUEST")? == "0";
        let link = match is_server {
            true => TcpListener::bind((&*address, MEETING_PORT))?.accept()?.0,
            false => eventually(|| Ok(TcpStream::connect((&*peer, MEETING_PORT))?))?,
        };
        Ok(Self { lab, link, is_server, address, peer, device: vm_variable("DEVICE")? })
    }

    /// Returns when the other guest has come as far.
    fn barrier(&self) -> Result<()> {
        (&self.link).write_all(&[0])?;
        (&self.link).read_exact(&mut [0]).context("the other guest has given up")
    }

    fn server_address(&self) -> &str {
        if self.is_server { &self.address } else { &self.peer }
    }

    /// Starts this guest's end of a program: the client's only once `listens` has seen the server.
    fn start(
        &self,
        command: &mut Command,
        listens: impl FnOnce(&mut Process) -> Result<()>,
    ) -> Result<Process> {
        if !self.is_server {
            return self.barrier().and_then(|()| Process::start(command));
        }
        let mut server = Process::start(command)?;
        listens(&mut server).and_then(|()| self.barrier()).map(|()| server)
    }

    /// Runs one end of a program whose client takes the server's address last.
    fn play(&self, command: &mut Command) -> Result<String> {
        command.args((!self.is_server).then_some(&self.peer));
        self.start(command, |server| server.await_listener(VERBS_PORT))?.succeed()
    }

    /// One of Debian's programs, over conda-forge's libraries, which know all three chips.
    fn theirs(&self, name: &str) -> Command {
        let mut command = Command::new(self.lab.program(Library::Debian, name));
        command.env("LD_LIBRARY_PATH", self.lab.conda.join("lib"));
        command
    }

    fn example(&self, name: &str) -> Command {
        Command::new(self.lab.built.join("examples").join(name))
    }

    /// librdmacm's against itself, and then against ours at either end.
    fn rping(&self) -> Result<()> {
        let role = if self.is_server { "-s" } else { "-c" };
        let options = emulated_cm::rping_options(role, self.server_address(), RPING_PORT);
        for is_ours in [false, self.is_server, !self.is_server] {
            let mut command = if is_ours { self.example("rping") } else { self.theirs("rping") };
            // Ours has no flag that prints each ping.
            command.args(options.iter().filter(|option| !is_ours || *option != "-v"));
            let rping = self.start(&mut command, |server| {
                server.await_listening(|| rdma_cm::is_listening().unwrap_or(false))
            })?;
            match is_ours {
                true => expect(&rping.succeed()?, &format!("{}: {ROUNDS} pings", self.device))?,
                false => emulated_cm::count_pings(rping).map(drop)?,
            }
        }
        Ok(())
    }

    fn perftest(&self) -> Result<()> {
        for test in ["write_bw", "write_lat", "read_bw", "read_lat", "atomic_bw", "atomic_lat"] {
            let mut command = self.theirs(&format!("ib_{test}"));
            command.args(programs::PERFTEST_OPTIONS).args(["-x", &gid_index()?]);
            // perftest would give its card the other card's limit on reads, which may be too high.
            command.args((!test.starts_with("write")).then_some("--outs=4"));
            let printed = self.play(&mut command)?;
            if !self.is_server {
                programs::has_a_result(&printed)?;
            }
        }
        Ok(())
    }

    /// Our verbs layer at either end, against rdma-core at the other.
    fn pingpong(&self) -> Result<()> {
        for (name, transport) in [("ibv_rc_pingpong", None), ("ibv_ud_pingpong", Some("-u"))] {
            for is_ours in [self.is_server, !self.is_server] {
                let mut ours = self.example("pingpong");
                ours.args(transport).args(["-a", &self.address]);
                let mut theirs = Command::new(self.lab.program(Library::CondaForge, name));
                theirs.args(["-c", "-e"]);
                let end = if is_ours { &mut ours } else { &mut theirs };
                end.args(["-n", "50", "-g", &gid_index()?]).args(programs::size_for(name));
                programs::has_played(&self.play(end)?)?;
            }
        }
        Ok(())
    }

    /// Linux's host writes a file to Linux's target, and reads it back.
    fn nvme(&self) -> Result<()> {
        let mut contents = vec![0; DISK_LEN];
        fastrand::Rng::with_seed(1).fill(&mut contents);
        let module = if self.is_server { "nvmet_rdma" } else { "nvme_rdma" };
        tool::output(MODPROBE.command()?.arg(module))?;
        if self.is_server {
            let disk = nvmet::export(&self.address, DISK_LEN)?;
            self.barrier().and_then(|()| self.barrier())?;
            ensure!(fs::read(disk)? == contents, "the disk does not hold what was written");
            return Ok(());
        }

        self.barrier()?;
        let (address, port, name) = (&self.peer, nvmet::PORT, nvmet::SUBSYSTEM);
        let target = format!("transport=rdma,traddr={address},trsvcid={port},nqn={name}");
        fs::write("/dev/nvme-fabrics", target).context("cannot connect")?;
        let mut disk = eventually(|| Ok(File::options().write(true).open("/dev/nvme0n1")?))?;
        disk.write_all(&contents).and_then(|()| disk.sync_all())?;
        // Closing it drops its pages from the cache.
        drop(disk);
        ensure!(fs::read("/dev/nvme0n1")? == contents, "the disk reads back otherwise");
        fs::write("/sys/class/nvme/nvme0/delete_controller", "1")?;
        self.barrier()
    }

    /// `selftest` runs and verifies every operation against `serve`.
    fn engine(&self) -> Result<()> {
        let mut bellpull = Command::new(self.lab.built.join("bellpull"));
        let words: &[_] = if self.is_server {
            &["serve", "--size=4M", "--listen"]
        } else {
            &["selftest", "--peer"]
        };
        bellpull.args(words).args([self.server_address(), "-d", &self.device, "--timeout=30s"]);
        let end = self.start(&mut bellpull, |server| server.await_text("listening").map(drop))?;
        if self.is_server {
            self.barrier().and_then(|()| end.terminate())?;
            return end.succeed().map(drop);
        }
        expect(&end.succeed()?, &format!("ok against {}", self.peer))?;
        self.barrier()
    }
}
