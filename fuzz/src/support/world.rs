//! Devices with no thread, on a virtual clock and a network in memory.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use bellpull::verbs::{self, Device, DeviceOptions, Progress};
pub use bellpull_base::simulation::Simulation;
use bellpull_models::{Machine, Model, ModelOptions, boot};
use bellpull_providers::seam::Kernel;

pub const HOME: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// Far more than the timeouts of all of an input's steps, one after the other.
const FOR_EVER: Duration = Duration::from_secs(10_000);

/// A model, and the words that vary it.
pub type Variant = (Model, &'static str);

pub const MODELS: [Variant; 6] = [
    (Model::Mlx5, ""),
    (Model::BnxtP5, ""),
    (Model::BnxtP7, ""),
    (Model::Mlx5, "cqe-v0,no-blueflame"),
    (Model::BnxtP5, "msn-table,prompt-placement"),
    (Model::BnxtP7, "pacing"),
];

/// `soft`, or one of the models.
pub fn any_device(input: &mut super::Input<'_>) -> Option<Variant> {
    input.any::<bool>().then(|| input.pick(&MODELS))
}

/// Runs a story in a new world. It must close every descriptor that it opens.
pub fn run(seed: u64, story: impl FnOnce(&Simulation)) {
    let before = descriptors();
    Simulation::run(seed, |world| {
        story(world);
        world.meanwhile(|| ());
    });
    assert_eq!(descriptors(), before, "a descriptor was left open");
}

pub fn descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let mut open: Vec<RawFd> =
        entries.flat_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: asking for a descriptor's flags changes nothing. It weeds out the directory's own.
    open.retain(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0);
    open
}

/// Devices share an address, and differ by their ports.
pub fn address(ip: IpAddr, number: u16) -> SocketAddr {
    SocketAddr::new(ip, 5000 + number)
}

pub fn model_options((_, words): Variant, address: SocketAddr) -> ModelOptions {
    let mut options = ModelOptions::default();
    options.address = Some(address);
    options.vary(words).unwrap();
    options
}

pub fn start_model(variant: Variant, address: SocketAddr) -> Arc<dyn Machine> {
    boot(variant.0, &model_options(variant, address), true).unwrap()
}

/// Runs a model's provider over its node.
pub fn provide(model: Model, node: Arc<dyn Kernel>) -> Device {
    let options = DeviceOptions::default();
    bellpull_providers::open_model(model.name(), model.driver(), Model::ABI_VERSION, node, &options)
        .unwrap()
}

#[derive(Clone)]
pub struct Nic {
    pub device: Device,
    machine: Option<Arc<dyn Machine>>,
}

impl Nic {
    /// Opens a model, or else `soft`.
    pub fn open(variant: Option<Variant>, address: SocketAddr) -> Self {
        let Some(variant) = variant else {
            let mut options = DeviceOptions::named("soft");
            (options.address, options.progress) = (Some(address), Progress::Manual);
            return Self { device: verbs::open(&options).unwrap(), machine: None };
        };
        let machine = start_model(variant, address);
        Self { device: provide(variant.0, machine.clone().open().unwrap()), machine: Some(machine) }
    }

    fn step(&self) {
        match &self.machine {
            Some(machine) => _ = machine.step(),
            None => self.device.progress(),
        }
    }
}

/// Has these devices work whenever the world is idle, as their own threads would.
pub fn drive(world: &Simulation, nics: &[&Nic]) {
    let (clock, nics) = (world.clone(), Vec::from_iter(nics.iter().copied().cloned()));
    world.meanwhile(move || {
        assert!(clock.age() < FOR_EVER, "a wait never ends");
        nics.iter().for_each(Nic::step);
    });
}

/// Lets a moment pass, or a round trip, or a timeout.
pub fn wait(world: &Simulation, input: &mut super::Input<'_>) {
    (0..input.pick(&[4, 1, 2, 12, 40])).for_each(|_| world.idle());
}
