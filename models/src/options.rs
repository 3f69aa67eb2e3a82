//! Which model to build, and how.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bellpull_base::{ErrorExt, text};
use bellpull_providers::internal::DeviceOptionsExt;
use bellpull_providers::{DeviceOptions, Error, ErrorKind, Fault, Result};

/// A kind of virtual NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// A ConnectX-5, called `mlx5-model`.
    Mlx5,
    /// A Broadcom Thor, called `bnxt-p5-model`.
    BnxtP5,
    /// A Broadcom Thor2, called `bnxt-p7-model`.
    BnxtP7,
}

impl Model {
    /// Every model.
    pub const ALL: &[Self] = &[Self::Mlx5, Self::BnxtP5, Self::BnxtP7];

    /// The version of each vendor's part of the uverbs ABI.
    pub const ABI_VERSION: u32 = 1;

    /// The name of the kernel driver that it plays.
    pub fn driver(self) -> &'static str {
        match self {
            Self::Mlx5 => "mlx5",
            Self::BnxtP5 | Self::BnxtP7 => "bnxt_re",
        }
    }

    /// The device name by which it is opened.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mlx5 => "mlx5-model",
            Self::BnxtP5 => "bnxt-p5-model",
            Self::BnxtP7 => "bnxt-p7-model",
        }
    }

    /// The model with this device name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|model| model.name() == name)
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a model behaves. Start from `default()` and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Seeds the packet loss and the junk in reserved bytes.
    pub seed: u64,
    /// The fraction of its packets that the model drops, from 0 (the default) to 1.
    pub loss: f64,
    /// The one address that it binds. By default it has all of the host's addresses, or loopback
    /// if it is on InfiniBand, and any free UDP port.
    pub address: Option<SocketAddr>,
    /// Makes an mlx5's port InfiniBand. Its LID is its UDP port, and its subnet is the
    /// models that bind the same IP address.
    pub infiniband: bool,
    /// Whether an InfiniBand port requires a global route header, as an SR-IOV VF does.
    pub requires_grh: bool,
    /// Whether an mlx5, as a PCI device, is an SR-IOV virtual function.
    pub virtual_function: bool,
    /// The start of an InfiniBand port's P_Key table. By default, 0xffff alone.
    pub partition_keys: Vec<u16>,
    /// Whether a RoCE port's GID table lists the addresses of other network namespaces.
    pub other_namespaces: bool,
    /// Whether it lists those of this namespace. On by default.
    pub own_gids: bool,
    /// How many look-ups of a RoCE peer's MAC address time out before one succeeds.
    pub arp_timeouts: u32,
    /// Whether a RoCE port's MTU can be above 1024, where its interface allows.
    pub jumbo_frames: bool,
    /// Acknowledges a write before its data are in memory, as a NIC may. On by default.
    pub late_placement: bool,
    /// Places writes out of order, as a NIC does under adaptive routing. It needs `late_placement`.
    pub adaptive_routing: bool,
    /// Refuses to register memory without relaxed ordering.
    pub relaxed_only: bool,
    /// Whether the device has atomics. On by default.
    pub atomics: bool,
    /// Whether the host has write combining, which BlueFlame needs. On by default.
    pub write_combining: bool,
    /// Whether an mlx5 offers BlueFlame, and then fails each queue pair that uses it.
    pub broken_blueflame: bool,
    /// Whether an mlx5 sends inline data with their bits inverted.
    pub broken_inline: bool,
    /// Whether an mlx5 names a completion's queue pair by user index (CQE version 1), or only by
    /// number (version 0). On by default.
    pub user_index: bool,
    /// Whether a bnxt asks for its doorbells to be paced.
    pub pacing: bool,
    /// Whether a P5 has the MSN table, as with later firmware. A P7 always has it.
    pub msn_table: bool,
    /// Whether a bnxt's kernel is one before Linux 6.11, which never reports the MSN table and has
    /// no variable send entries.
    pub hidden_msn_table: bool,
    /// Whether an mlx5's UAR indices are beyond 16 bits.
    pub high_uars: bool,
    /// Whether an mlx5 reports a receive by its index in the ring, and not by a 16-bit count.
    pub wrapped_receive_counter: bool,
    /// How many doorbell pages (on mlx5, UARs) the card has for all processes. By default, plenty.
    pub doorbell_pages: Option<u32>,
    /// How many QPs, how many CQs and how many MRs the card holds. By default, plenty.
    pub objects: Option<u32>,
    /// The chip number that a bnxt reports, in place of its own.
    pub chip: Option<u16>,
    /// A file to which its packets are written, in the pcap format.
    pub capture: Option<PathBuf>,
    /// Whether it serves programs that know nothing of Bellpull. Without an `address` it then
    /// takes one on loopback that spells its UDP port, and on port 4791 it ignores LIDs.
    pub emulated: bool,
    /// On such an address, the further ones under which it stands for its host in rdma_cm.
    pub aliases: Vec<std::net::Ipv4Addr>,
    /// What goes wrong, and how long after it starts.
    pub faults: Vec<(Duration, Fault)>,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            seed: 0,
            loss: 0.0,
            address: None,
            infiniband: false,
            requires_grh: false,
            virtual_function: false,
            partition_keys: vec![0xFFFF],
            other_namespaces: false,
            own_gids: true,
            arp_timeouts: 0,
            jumbo_frames: true,
            late_placement: true,
            adaptive_routing: false,
            relaxed_only: false,
            atomics: true,
            write_combining: true,
            broken_blueflame: false,
            broken_inline: false,
            user_index: true,
            pacing: false,
            msn_table: false,
            hidden_msn_table: false,
            high_uars: false,
            wrapped_receive_counter: false,
            doorbell_pages: None,
            objects: None,
            chip: None,
            capture: None,
            emulated: false,
            aliases: Vec::new(),
            faults: Vec::new(),
        }
    }
}

/// Turns a model into a variant of itself.
type Change = fn(&mut ModelOptions);

const VARIANTS: &[(&str, Change)] = &[
    ("infiniband", |options| options.infiniband = true),
    ("grh", |options| options.requires_grh = true),
    ("vf", |options| (options.virtual_function, options.requires_grh) = (true, true)),
    ("other-namespaces", |options| options.other_namespaces = true),
    ("no-own-gid", |options| (options.other_namespaces, options.own_gids) = (true, false)),
    ("no-jumbo-frames", |options| options.jumbo_frames = false),
    ("prompt-placement", |options| options.late_placement = false),
    ("adaptive-routing", |options| options.adaptive_routing = true),
    ("relaxed-only", |options| options.relaxed_only = true),
    ("no-atomics", |options| options.atomics = false),
    ("no-blueflame", |options| options.write_combining = false),
    ("broken-blueflame", |options| options.broken_blueflame = true),
    ("broken-inline", |options| options.broken_inline = true),
    ("cqe-v0", |options| options.user_index = false),
    ("pacing", |options| options.pacing = true),
    ("msn-table", |options| options.msn_table = true),
    ("hidden-msn-table", |options| options.hidden_msn_table = true),
    ("high-uars", |options| options.high_uars = true),
    ("wrapped-receive-counter", |options| options.wrapped_receive_counter = true),
];

impl ModelOptions {
    /// What a device's options and `BELLPULL_FAULTS` ask of a model.
    pub fn of(device: &DeviceOptions) -> Result<Self> {
        let mut options = Self {
            seed: device.seed.unwrap_or_default(),
            loss: device.loss.unwrap_or_default(),
            address: device.address,
            capture: device.claim_capture()?,
            ..Self::default()
        };
        text::variable("BELLPULL_FAULTS", |list| options.plan(list))?;
        options.vary(device.model.as_deref().unwrap_or_default()).map(|()| options)
    }

    /// Adds a list of faults, such as `port-down@1s,port-up@3s`. One with no time comes at once.
    pub fn plan(&mut self, list: &str) -> Result<()> {
        for item in list.split(',').filter(|item| !item.trim().is_empty()) {
            let (fault, time) = item.split_once('@').unwrap_or((item, "0s"));
            self.faults.push((text::duration(time)?, fault.parse()?));
        }
        Ok(())
    }

    /// Applies a list of words, such as `no-atomics,pacing`. A model ignores another vendor's.
    pub fn vary(&mut self, words: &str) -> Result<()> {
        for word in words.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            if let Some(number) = word.strip_prefix("chip=") {
                self.chip = Some(text::integer(number).map_err(|error| error.about(word))?);
            } else if let Some(count) = word.strip_prefix("doorbell-pages=") {
                self.doorbell_pages = Some(text::integer(count).map_err(|e| e.about(word))?);
            } else if let Some(count) = word.strip_prefix("objects=") {
                self.objects = Some(text::integer(count).map_err(|error| error.about(word))?);
            } else if let Some(count) = word.strip_prefix("arp-timeouts=") {
                self.arp_timeouts = text::integer(count).map_err(|error| error.about(word))?;
            } else if let Some(keys) = word.strip_prefix("pkeys=") {
                let keys = keys.split('+').map(text::integer).collect::<Result<_>>();
                self.partition_keys = keys.map_err(|error| error.about(word))?;
            } else if let Some((_, change)) = VARIANTS.iter().find(|(name, _)| *name == word) {
                change(self);
            } else {
                let known: Vec<_> = VARIANTS.iter().map(|&(name, _)| name).collect();
                let problem = format!("models have no variant {word:?}");
                return Err(Error::new(ErrorKind::InvalidInput, problem).remedy(format_args!(
                    "use {}, doorbell-pages=N, objects=N, arp-timeouts=N, pkeys=KEY+KEY or \
                     chip=NUMBER",
                    known.join(", ")
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_read_back_and_a_wrong_one_is_named() {
        let mut options = ModelOptions::default();
        options.plan("fail-command=0x10, port-down@1s,remove @ 2min,").unwrap();
        let read = options.faults.iter().map(|(at, fault)| format!("{fault}@{}", at.as_secs()));
        assert_eq!(Vec::from_iter(read), ["fail-command=16@0", "port-down@1", "remove@120"]);
        for (wrong, named) in [("flood", "flood"), ("fail-command=0", "=0"), ("remove@3", "\"3\"")]
        {
            let error = options.plan(wrong).unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
    }

    #[test]
    fn words_add_up_and_a_wrong_one_is_named() {
        let mut options = ModelOptions::default();
        options.vary("no-atomics, chip=0x1770,").unwrap();
        assert_eq!((options.atomics, options.chip, options.pacing), (false, Some(0x1770), false));
        for wrong in ["no-atomic", "chip=0x10000", "chip="] {
            let error = options.vary(wrong).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(wrong), "{error}");
        }
    }
}
