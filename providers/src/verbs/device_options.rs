//! Options for opening devices and creating queues. Start from `default()` and set fields.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use super::{Access, Capabilities, PathSettings};
use crate::{Result, error, text, trace};

/// Which device to open, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// The device's name, or else `BELLPULL_DEVICE`. With neither, the first usable of a NIC, rxe
    /// and `soft` is taken. A named device never falls back to another.
    pub name: Option<String>,
    /// Refuses every device that is not a NIC. `BELLPULL_REQUIRE_HARDWARE=1` does so too.
    pub require_hardware: bool,
    /// The one address that a software device binds, or else `BELLPULL_ADDRESS`. With neither, it
    /// has all of the host's addresses and any free UDP port.
    pub address: Option<SocketAddr>,
    /// Who does the work of `soft`.
    pub progress: Progress,
    /// The fraction of its packets that a software device drops, or else `BELLPULL_LOSS`.
    pub loss: Option<f64>,
    /// The seed of that loss, or else `BELLPULL_SEED`.
    pub seed: Option<u64>,
    /// A pcap file in which a software device records its packets, or else `BELLPULL_PCAP`. If it
    /// exists, the device takes the first free name of `name-2.pcap`, `name-3.pcap` and so on.
    pub capture: Option<PathBuf>,
    /// Internal: the variant of a model, such as `no-atomics,pacing`, or else `BELLPULL_MODEL`.
    #[doc(hidden)]
    pub model: Option<String>,
    /// Settings for queue pairs that leave them unset. The environment fills the rest.
    pub path: PathSettings,
    /// Drives a NIC whose chip is unknown as if it were this one, or else `BELLPULL_BRING_UP`.
    /// With neither, such a NIC is refused.
    pub bring_up: Option<BringUp>,
    /// Whether an mlx5 may push requests through write-combining memory, or else
    /// `BELLPULL_BLUEFLAME`. It may by default; turn it off where such stores go astray.
    pub blueflame: Option<bool>,
}

/// A known chip that an unknown one is taken to be like, for trying new hardware on a test machine.
///
/// It is a guess, and logged as one. If it is wrong, the NIC may hang or corrupt memory. It has no
/// effect on a chip that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BringUp {
    /// Broadcom Thor: `bnxt-p5`.
    BnxtP5,
    /// Broadcom Thor2: `bnxt-p7`.
    BnxtP7,
}

impl BringUp {
    fn parse(text: &str) -> Result<Self> {
        let known = [Self::BnxtP5, Self::BnxtP7].into_iter().find(|chip| chip.to_string() == text);
        known.ok_or_else(|| error!(InvalidInput, "{text:?} is neither bnxt-p5 nor bnxt-p7"))
    }
}

impl fmt::Display for BringUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BnxtP5 => "bnxt-p5",
            Self::BnxtP7 => "bnxt-p7",
        })
    }
}

/// Who does the work of a device that lives in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// A thread that polls, or a background thread while none does.
    #[default]
    Automatic,
    /// Only calls that poll or wait, and [`Device::progress`](super::Device::progress). Peers
    /// stall between them.
    Manual,
}

impl DeviceOptions {
    /// The default options for the device called `name`.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// Internal: creates the file for [`capture`](Self::capture), and returns its name.
    #[doc(hidden)]
    pub fn claim_capture(&self) -> Result<Option<PathBuf>> {
        self.capture.as_deref().map(trace::claim_capture).transpose()
    }

    /// These options, with the environment's values where they have none.
    pub(crate) fn or_environment(&self) -> Result<Self> {
        fn or<T>(set: Option<T>, name: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
            if set.is_some() { Ok(set) } else { text::variable(name, parse) }
        }
        if let Some(loss) = self.loss.filter(|loss| !(0.0..=1.0).contains(loss)) {
            return Err(error!(InvalidInput, "a loss of {loss} is not between 0 and 1"));
        }
        let demanded = text::variable("BELLPULL_REQUIRE_HARDWARE", text::switch)?;
        Ok(Self {
            name: or(self.name.clone(), "BELLPULL_DEVICE", |name| Ok(name.to_owned()))?,
            require_hardware: self.require_hardware || demanded == Some(true),
            address: or(self.address, "BELLPULL_ADDRESS", text::socket_address)?,
            progress: self.progress,
            loss: or(self.loss, "BELLPULL_LOSS", text::fraction)?,
            seed: or(self.seed, "BELLPULL_SEED", text::integer)?,
            capture: or(self.capture.clone(), "BELLPULL_PCAP", |path| Ok(path.into()))?,
            model: or(self.model.clone(), "BELLPULL_MODEL", |words| Ok(words.to_owned()))?,
            path: self.path.or(&PathSettings::from_environment()?),
            bring_up: or(self.bring_up, "BELLPULL_BRING_UP", BringUp::parse)?,
            blueflame: or(self.blueflame, "BELLPULL_BLUEFLAME", text::switch)?,
        })
    }
}

/// How to create a completion queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CqOptions {
    /// How many completions it holds: 1024 by default. Each queue pair reserves its send and
    /// receive depths from this, so that the queue cannot overrun.
    pub depth: u32,
    /// Reserves nothing, for many queue pairs that are seldom all busy. The caller must then keep
    /// at most `depth` requests outstanding over all of them, or completions are lost.
    pub oversubscribe: bool,
}

impl CqOptions {
    /// The default options with another depth.
    pub fn with_depth(depth: u32) -> Self {
        Self { depth, oversubscribe: false }
    }
}

impl Default for CqOptions {
    fn default() -> Self {
        Self::with_depth(1024)
    }
}

/// How to create a reliable-connection queue pair.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpOptions {
    /// The sizes of its queues and requests.
    pub limits: QueueLimits,
    /// The remote operations that it serves: by default all, so that each registration's rights
    /// decide. Some NICs serve reads and writes whatever this says.
    pub access: Access,
    /// Settings for its connection. The device's fill the rest.
    pub path: PathSettings,
    /// The 24-bit sequence number of its first packet. By default it is unpredictable.
    pub first_psn: Option<u32>,
}

impl Default for QpOptions {
    fn default() -> Self {
        Self {
            limits: QueueLimits::default(),
            access: Access::RIGHTS,
            path: PathSettings::default(),
            first_psn: None,
        }
    }
}

/// The sizes of a queue pair. Every device enforces exactly these, whatever it rounds them to, so
/// a program that fits on one fits on all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueLimits {
    /// The most outstanding sends, writes, reads and atomics: 128 by default.
    pub send_depth: u32,
    /// The most outstanding receives: 128 by default, and may be 0.
    pub receive_depth: u32,
    /// The most segments in a send-queue request: 1 by default.
    pub send_segments: u32,
    /// The most segments in a receive: 1 by default.
    pub receive_segments: u32,
    /// The most bytes in a request whose data is a plain slice: 64 by default.
    pub inline: u32,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self {
            send_depth: 128,
            receive_depth: 128,
            send_segments: 1,
            receive_segments: 1,
            inline: 64,
        }
    }
}

impl QueueLimits {
    pub(crate) fn check(&self, device: &Capabilities) -> Result<()> {
        let bounds = [
            ("send_depth", self.send_depth, 1, device.max_queue_depth),
            ("receive_depth", self.receive_depth, 0, device.max_queue_depth),
            ("send_segments", self.send_segments, 1, device.max_segments),
            ("receive_segments", self.receive_segments, 1, device.max_segments),
            ("inline", self.inline, 0, device.max_inline),
        ];
        for (name, value, least, most) in bounds {
            if !(least..=most).contains(&value) {
                return Err(error!(InvalidInput, "{name} is {value}; use {least} to {most}"));
            }
        }
        Ok(())
    }
}
