//! Options for opening devices. Start from `default()` and set fields.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use bellpull_base::{error, os, text};

use super::PathSettings;
use crate::Result;

/// Which device to open, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// The device's name, or else `BELLPULL_DEVICE`. With neither, the first usable of a NIC, rxe
    /// and `soft` is taken. Of several NICs that meet the [`path_settings`](Self::path_settings),
    /// one with a routable GID is preferred, and then the fastest. A named device never falls back
    /// to another.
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
    /// The variant of a model, such as `no-atomics,pacing`, or else `BELLPULL_MODEL`. Other devices
    /// ignore it.
    pub model: Option<String>,
    /// Settings for queue pairs that leave them unset. The environment fills the rest.
    pub path_settings: PathSettings,
    /// What `BELLPULL_BRING_UP` sets.
    pub(crate) bring_up: Option<BringUp>,
    /// Whether an mlx5 may push requests through write-combining memory, or else
    /// `BELLPULL_BLUEFLAME`. It may by default; turn it off where such stores go astray.
    pub blueflame: Option<bool>,
}

/// A known chip that an unknown one is taken to be like, for trying new hardware.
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
    /// stall between them, and a thread that sleeps on a completion queue's descriptor is not
    /// woken by packets. An engine's workers sleep so, and need `Automatic`.
    Manual,
}

impl DeviceOptions {
    /// The default options for the device called `name`.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// These options, with the environment's values where they have none.
    pub(crate) fn or_environment(&self) -> Result<Self> {
        fn or<T>(set: Option<T>, name: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
            if set.is_some() { Ok(set) } else { text::variable(name, parse) }
        }
        if let Some(loss) = self.loss.filter(|loss| !(0.0..=1.0).contains(loss)) {
            return Err(error!(InvalidInput, "a loss of {loss} is not between 0 and 1"));
        }
        self.path_settings.check()?;
        let capture = os::sensitive_variable("BELLPULL_PCAP", |path| Ok(path.into()));
        let bring_up = os::sensitive_variable("BELLPULL_BRING_UP", BringUp::parse);
        let demanded = text::variable("BELLPULL_REQUIRE_HARDWARE", text::switch)?;
        Ok(Self {
            name: or(self.name.clone(), "BELLPULL_DEVICE", |name| Ok(name.to_owned()))?,
            require_hardware: self.require_hardware || demanded == Some(true),
            address: or(self.address, "BELLPULL_ADDRESS", text::socket_address)?,
            progress: self.progress,
            loss: or(self.loss, "BELLPULL_LOSS", text::fraction)?,
            seed: or(self.seed, "BELLPULL_SEED", text::integer)?,
            capture: self.capture.clone().or(capture?),
            model: or(self.model.clone(), "BELLPULL_MODEL", |words| Ok(words.to_owned()))?,
            path_settings: self.path_settings.or(&PathSettings::from_environment()?),
            bring_up: self.bring_up.or(bring_up?),
            blueflame: or(self.blueflame, "BELLPULL_BLUEFLAME", text::switch)?,
        })
    }
}
