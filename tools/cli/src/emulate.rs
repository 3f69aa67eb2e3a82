//! `bellpull emulate`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use bellpull_base::text;
use bellpull_emulate::{Failure, Model};

use crate::model_flags::ModelFlags;

const ROCE_PORT: u16 = 4791;

const NOTES: &str = "\
The program sees one device, mlx5_0 or bnxt_re0, with its address as GIDs 0 to 3.

The exit status is the program's, or 128 plus the signal that killed it. It is 125 if emulation
failed, 126 if the program cannot be run and 127 if it is not found.

Example:
  bellpull emulate mlx5 -- ibv_rc_pingpong -g 3 &
  bellpull emulate bnxt-p7 --loss 1% -- ibv_rc_pingpong -g 3 localhost";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Arguments {
    /// The NIC to emulate
    nic: Nic,

    #[command(flatten)]
    model: ModelFlags,

    /// Listen on port 4791 of this IP address, to reach other hosts and network namespaces
    /// [default: a loopback address of its own]
    #[arg(long, value_name = "A", value_parser = address)]
    address: Option<IpAddr>,

    /// In rdma_cm, meet only this user's emulations of the same name [default: the nearest
    /// relative among the processes]
    #[arg(long, value_name = "NAME", env = "BELLPULL_JOB", hide_env_values = true)]
    job: Option<String>,

    /// A dynamically linked program, and its arguments
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Nic {
    /// ConnectX-5
    Mlx5,
    /// Broadcom Thor
    BnxtP5,
    /// Broadcom Thor2
    BnxtP7,
}

fn address(given: &str) -> Result<IpAddr, String> {
    match text::ip_address(given).map_err(|error| error.to_string())? {
        ip if ip.is_unspecified() || ip.is_multicast() => {
            Err("it becomes the NIC's GID, so give one address of this host".into())
        }
        ip => Ok(ip),
    }
}

pub fn run(arguments: Arguments) -> ExitCode {
    // A model's complaints are all that tells a user why a command or a doorbell was refused.
    let log = tracing_subscriber::fmt().with_writer(io::stderr).without_time();
    let _ = log.with_max_level(tracing_subscriber::filter::LevelFilter::WARN).try_init();

    let (error, status) = match emulate(arguments) {
        Ok(status) => return ExitCode::from(status),
        Err(Failure::Emulation(error)) => (error, 125),
        Err(Failure::Program(error)) if error.kind() == io::ErrorKind::NotFound => (error, 127),
        Err(Failure::Program(error)) => (error, 126),
    };
    let _ = writeln!(io::stderr(), "bellpull emulate: {error}");
    ExitCode::from(status)
}

fn emulate(arguments: Arguments) -> Result<u8, Failure> {
    let Arguments { nic, model: flags, address, job, command } = arguments;
    let model = match nic {
        Nic::Mlx5 => Model::Mlx5,
        Nic::BnxtP5 => Model::BnxtP5,
        Nic::BnxtP7 => Model::BnxtP7,
    };
    let mut options = flags.options().map_err(io::Error::other)?;
    options.address = address.map(|ip| SocketAddr::new(ip, ROCE_PORT));

    let job = job.as_deref().filter(|name| !name.is_empty());
    let status = bellpull_emulate::run(model, &options, job, &command[0], &command[1..])?;
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}
