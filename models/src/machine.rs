//! Builds a model: a chip on the network, its port, and its kernel driver.

use std::fmt::Debug;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bellpull_providers::seam::Kernel;
use bellpull_roce::{Options, Progress};

use crate::bnxt::{Bnxt, Generation};
use crate::mlx5::Mlx5;
use crate::nic::{Nic, Rings, guid, spelling};
use crate::user::Process;
use crate::uverbs::{Card, Driver, Port, Session};
use crate::{CmSession, Model, ModelOptions, Readiness};

/// Higher LIDs are for multicast.
const LAST_UNICAST_LID: u16 = 0xbfff;

/// Internal: a running model of any vendor, with no provider on it yet.
pub trait Machine: Debug + Send + Sync {
    /// Opens its device node, once more.
    fn open(self: Arc<Self>) -> io::Result<Arc<dyn Kernel>>;

    /// Opens its device node for another process.
    fn serve(self: Arc<Self>, process: Process) -> io::Result<Box<dyn Session>>;

    /// Opens `rdma_cm` for another process, which knows the channel as `fd`.
    fn serve_cm(
        self: Arc<Self>,
        process: Process,
        fd: i32,
        readiness: Arc<dyn Readiness>,
    ) -> io::Result<Box<dyn CmSession>>;

    /// Ends the connections of rdma_cm, and gives their peers a moment to hear of it.
    fn hang_up(&self);

    /// Reads a file under `/sys/class/infiniband/<device>/`, less its final newline.
    fn attribute(&self, path: &str) -> io::Result<String>;

    /// The `RDMA_DRIVER_*` number of its kernel driver.
    fn driver_id(&self) -> u32;

    /// Runs a model that has no thread for one step, and returns whether any packet moved.
    fn step(&self) -> bool;
}

impl<D: Driver> Machine for Card<D> {
    fn open(self: Arc<Self>) -> io::Result<Arc<dyn Kernel>> {
        Card::open(&self)
    }

    fn serve(self: Arc<Self>, process: Process) -> io::Result<Box<dyn Session>> {
        Card::serve(&self, process)
    }

    fn serve_cm(
        self: Arc<Self>,
        process: Process,
        fd: i32,
        readiness: Arc<dyn Readiness>,
    ) -> io::Result<Box<dyn CmSession>> {
        self.serve_ucma(process, fd, readiness)
    }

    fn hang_up(&self) {
        Card::hang_up(self);
    }

    fn attribute(&self, path: &str) -> io::Result<String> {
        Ok(self.sysfs(path)?)
    }

    fn driver_id(&self) -> u32 {
        D::ID
    }

    fn step(&self) -> bool {
        self.nic.step()
    }
}

/// Internal: starts a model, on a thread of its own unless it is to be `stepped`.
pub fn boot(model: Model, options: &ModelOptions, stepped: bool) -> io::Result<Arc<dyn Machine>> {
    let mut link = Options::default();
    link.address = options.address;
    link.capture = options.capture.clone();
    link.progress = if stepped { Progress::Manual } else { Progress::Thread };
    (link.faults.seed, link.faults.loss) = (options.seed, options.loss);
    let ethernet = &ModelOptions { infiniband: false, ..options.clone() };
    match model {
        Model::Mlx5 => assemble(Mlx5::new(options), link, options),
        Model::BnxtP5 => assemble(Bnxt::new(Generation::P5, options), link, ethernet),
        Model::BnxtP7 => assemble(Bnxt::new(Generation::P7, options), link, ethernet),
    }
}

fn assemble<D: Driver>(
    driver: D,
    link: Options,
    options: &ModelOptions,
) -> io::Result<Arc<dyn Machine>> {
    let nic = match options.infiniband {
        true => start_on_infiniband(link, options)?,
        false if options.emulated && link.address.is_none() => start_on_loopback(link, options)?,
        false => Nic::start(&link, options)?,
    };
    let host = nic.gids().first().map_or(Ipv6Addr::UNSPECIFIED, |local| local.gid);
    let guid = guid(host, nic.udp_port());
    let port = Arc::new(match options.infiniband {
        true => Port::infiniband(guid, nic.udp_port(), options),
        false => Port::roce(nic.gids(), nic.lid(), options),
    });
    nic.with_cm(|cm| cm.set_guid(guid));
    let (health, ucma) = Default::default();
    let card = Arc::new(Card { driver, guid, port, nic, health, ucma });
    card.schedule(&options.faults)?;
    Ok(card)
}

/// Binds a free port among those that Linux hands out, on the address that spells it.
fn start_on_loopback<R: Rings>(mut link: Options, options: &ModelOptions) -> io::Result<Nic<R>> {
    link.aliases = options.aliases.clone();
    let mut attempts = 0..256;
    // Seeded by the process ID too, as runs that start together must not try the same ports.
    let mut random = fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()));
    loop {
        link.address = Some(spelling(random.u16(0x8000..=LAST_UNICAST_LID)));
        match Nic::start(&link, options) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && attempts.next().is_some() => {
            }
            started => return started,
        }
    }
}

/// Binds a UDP port whose number can serve as a LID.
fn start_on_infiniband<R: Rings>(mut link: Options, options: &ModelOptions) -> io::Result<Nic<R>> {
    let mut address = link.address.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)));
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    link.address = Some(address);
    let attempts = if address.port() == 0 { 64 } else { 1 };
    for _ in 0..attempts {
        let nic = Nic::start(&link, options)?;
        if nic.udp_port() <= LAST_UNICAST_LID {
            return Ok(nic);
        }
    }
    let problem =
        format!("on InfiniBand the UDP port is the LID; give one up to {LAST_UNICAST_LID}");
    Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
}
