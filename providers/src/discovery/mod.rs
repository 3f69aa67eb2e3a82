//! Listing devices, and choosing one.

mod drivers;
pub(crate) mod sysfs;

use std::cmp::Reverse;
use std::fmt;
use std::net::ToSocketAddrs;
use std::rc::Rc;
use std::sync::Arc;

use bellpull_base::{ErrorExt, error, log, os};

use self::drivers::Driver;
use self::sysfs::Entry;
use crate::seam::Kernel;
use crate::verbs::port_choice::{self, Merit};
use crate::verbs::{Device, DeviceKind, DeviceOptions, PathSettings, cm};
use crate::{Error, Result, soft, trace};

/// A device that this host has, or that needs nothing from it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that opens it.
    pub name: String,
    /// What does its work.
    pub kind: DeviceKind,
    /// Why it cannot carry traffic now, with the path settings that were given, if it cannot.
    pub unusable: Option<Error>,
    /// Why another device of its kind is preferred, though this one is usable.
    pub(crate) outranked: Option<String>,
    /// Whether the device is unusable only with these path settings.
    pub(crate) by_settings: bool,
}

/// A device that might be opened. The models add theirs from above.
pub struct Candidate {
    name: String,
    kind: DeviceKind,
    open: Opener,
    /// Only the kernel's devices have one.
    entry: Option<Rc<Entry>>,
}

type Opener = Box<dyn Fn(&DeviceOptions) -> Result<Device>>;

/// Why a device cannot be the default.
struct Refusal {
    error: Error,
    /// Whether it would do, but for the path settings.
    by_settings: bool,
}

impl Candidate {
    /// `open` gets options in which the environment has been filled in.
    pub fn new(
        name: impl Into<String>,
        kind: DeviceKind,
        open: impl Fn(&DeviceOptions) -> Result<Device> + 'static,
    ) -> Self {
        Self { name: name.into(), kind, open: Box::new(open), entry: None }
    }

    /// The device that sysfs lists as `name`, with `node` opening a model in place of its node.
    pub fn over_model(
        name: &str,
        node: impl Fn(&DeviceOptions) -> Result<Arc<dyn Kernel>> + 'static,
    ) -> Option<Self> {
        let entry = sysfs::scan(&os::sysfs_root()).into_iter().find(|entry| entry.name == name)?;
        Some(Self::listed(entry, move |entry, options| {
            entry.open_through(options, |_| node(options))
        }))
    }

    fn listed(
        entry: Entry,
        open: impl Fn(&Entry, &DeviceOptions) -> Result<Device> + 'static,
    ) -> Self {
        let (name, kind, entry) = (entry.name.clone(), entry.kind(), Rc::new(entry));
        let opened = entry.clone();
        Self { entry: Some(entry), ..Self::new(name, kind, move |options| open(&opened, options)) }
    }

    fn qualify(&self, options: &DeviceOptions) -> Result<()> {
        if options.require_hardware && self.kind != DeviceKind::Hardware {
            return Err(error!(Unsupported, "it is not a NIC, and hardware is required"));
        }
        Ok(())
    }

    /// Whether it may be chosen without being named.
    fn is_eligible(&self, options: &DeviceOptions) -> bool {
        self.kind != DeviceKind::Model && self.qualify(options).is_ok()
    }

    /// Opens it, and rates the port that its queue pairs would use.
    fn assess(&self, options: &DeviceOptions) -> Result<(Device, Merit), Refusal> {
        let opened = self.qualify(options).and_then(|()| (self.open)(options));
        let device = opened.map_err(|error| Refusal { error, by_settings: false })?;
        let rate = |settings: &PathSettings| {
            if settings.udp_source_port.is_some() && !device.capabilities().udp_source_port {
                return Err(error!(
                    Unsupported,
                    "its kernel driver cannot set the UDP source port"
                ));
            }
            port_choice::best(&device, settings).map(|(_, merit)| merit)
        };
        match rate(&options.path_settings) {
            Ok(merit) => Ok((device, merit)),
            Err(error) => {
                Err(Refusal { error, by_settings: rate(&PathSettings::default()).is_ok() })
            }
        }
    }

    /// Whether it might be better than `merit`. Opening a NIC is slow, and sysfs can rule it out.
    fn may_beat(&self, merit: Merit) -> bool {
        !merit.routable || self.entry.as_ref().is_none_or(|entry| entry.top_rate() > merit.rate)
    }
}

impl fmt::Debug for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Candidate({})", self.name)
    }
}

/// NICs, rxe devices, `soft` and then `extra`. The kernel's are in the order of their names.
fn candidates(extra: Vec<Candidate>) -> Vec<Candidate> {
    let mut entries = sysfs::scan(&os::sysfs_root());
    entries.sort_by_key(|entry| entry.kind() != DeviceKind::Hardware);
    let mut all: Vec<_> =
        entries.into_iter().map(|it| Candidate::listed(it, Entry::open)).collect();
    all.push(Candidate::new(soft::NAME, DeviceKind::Embedded, soft::open));
    for added in extra {
        match all.iter_mut().find(|it| added.entry.is_some() && it.entry == added.entry) {
            Some(listed) => *listed = added,
            None => all.push(added),
        }
    }
    all
}

/// `bellpull::verbs::devices`, given the models.
pub fn list_devices(options: &DeviceOptions, extra: Vec<Candidate>) -> Result<Vec<DeviceInfo>> {
    let options = DeviceOptions { capture: None, ..options.or_environment()? };
    let mut list = Vec::new();
    for of_a_kind in candidates(extra).chunk_by(|a, b| a.kind == b.kind) {
        let assess = |it: &Candidate| it.assess(&options).map(|(_, merit)| merit);
        let mut assessed: Vec<_> = of_a_kind.iter().map(|it| (it, assess(it))).collect();
        let competes = of_a_kind[0].kind != DeviceKind::Model;
        if competes {
            assessed.sort_by_key(|(_, merit)| Reverse(merit.as_ref().ok().copied()));
        }
        let best = assessed[0].1.as_ref().ok().copied().filter(|_| competes);
        for (place, (candidate, merit)) in assessed.into_iter().enumerate() {
            let compared = merit.as_ref().ok().zip(best).filter(|_| place > 0);
            list.push(DeviceInfo {
                name: candidate.name.clone(),
                kind: candidate.kind,
                outranked: compared.map(|(&merit, best)| shortcoming(merit, best)),
                by_settings: merit.as_ref().is_err_and(|refusal| refusal.by_settings),
                unusable: merit.err().map(|refusal| refusal.error),
            });
        }
    }
    Ok(list)
}

/// Why a device of `merit` comes after one of `best`.
fn shortcoming(merit: Merit, best: Merit) -> String {
    let [own, other] = [merit, best].map(|merit| f64::from(merit.rate) / 1000.0);
    if merit.routable != best.routable {
        "no routable GID".into()
    } else if merit.rate != best.rate {
        format!("{own} Gb/s against {other}")
    } else {
        "as good, but later by name".into()
    }
}

/// `bellpull::verbs::open`, given the models.
pub fn open_device(options: &DeviceOptions, extra: Vec<Candidate>) -> Result<Device> {
    let options = options.or_environment()?;
    trace::Output::get()?;
    let candidates = candidates(extra);
    match &options.name {
        Some(name) => open_named(name, &candidates, &options),
        None => open_best(&candidates, &options),
    }
}

/// `bellpull::verbs::cm::open_for`, given the models.
pub fn open_device_for(
    address: impl ToSocketAddrs,
    options: &DeviceOptions,
    extra: Vec<Candidate>,
) -> Result<Device> {
    let (addresses, options) = (cm::look_up(address)?, options.or_environment()?);
    trace::Output::get()?;
    let candidates = candidates(extra);
    if let Some(name) = &options.name {
        return open_named(name, &candidates, &options);
    }
    if addresses.iter().any(|address| address.ip().is_unspecified()) {
        return open_best(&candidates, &options);
    }
    let (mut named, mut refused) = (None, Vec::new());
    for candidate in candidates.iter().filter(|it| it.is_eligible(&options)) {
        if candidate.kind == DeviceKind::Embedded && (named.is_some() || bars_soft(&refused)) {
            continue;
        }
        match candidate.assess(&options) {
            Ok((device, _)) => match cm::way(&device, &options.path_settings, &addresses)? {
                cm::Way::Routed => return Ok(chosen(device, &refused)),
                // A GID's index can fit several devices, and then the route decides.
                cm::Way::Named => _ = named.get_or_insert(device),
                cm::Way::Elsewhere(error) => {
                    refused.push((candidate, Refusal { error, by_settings: false }));
                }
            },
            Err(refusal) => refused.push((candidate, refusal)),
        }
    }
    named.map(|device| chosen(device, &refused)).ok_or_else(|| none_usable(&refused, &options))
}

/// Runs the provider for the kernel driver `driver`, such as `mlx5`, over a model. `abi_version`
/// is what the device's file of that name would hold.
pub fn open_model(
    name: &str,
    driver: &str,
    abi_version: u32,
    kernel: Arc<dyn Kernel>,
    options: &DeviceOptions,
) -> Result<Device> {
    let opened = Driver::find(driver, abi_version)?.open(kernel, options)?;
    Device::new(name, DeviceKind::Model, opened, options)
}

fn open_named(name: &str, candidates: &[Candidate], options: &DeviceOptions) -> Result<Device> {
    let Some(candidate) = candidates.iter().find(|candidate| candidate.name == name) else {
        let names: Vec<_> = candidates.iter().map(|candidate| candidate.name.as_str()).collect();
        let error =
            error!(NotFound, "no device is called {name:?}; there are {}", names.join(", "));
        let has_models = candidates.iter().any(|candidate| candidate.kind == DeviceKind::Model);
        return Err(match name.ends_with("-model") && !has_models {
            true => error.remedy("models need the `models` feature of the bellpull crate"),
            false => error,
        });
    };
    let opened = candidate.qualify(options).and_then(|()| (candidate.open)(options));
    opened.map_err(|error| error.about(name))
}

/// Opens the best device of the first kind that has a usable one.
fn open_best(candidates: &[Candidate], options: &DeviceOptions) -> Result<Device> {
    let mut best: Option<(Device, Merit)> = None;
    let mut refused: Vec<(&Candidate, Refusal)> = Vec::new();
    for candidate in candidates.iter().filter(|it| it.is_eligible(options)) {
        let is_worth_opening = match &best {
            Some((device, merit)) => candidate.kind == device.kind() && candidate.may_beat(*merit),
            None if candidate.kind == DeviceKind::Embedded => !bars_soft(&refused),
            None => true,
        };
        match is_worth_opening.then(|| candidate.assess(options)) {
            Some(Ok(found)) if best.as_ref().is_none_or(|best| found.1 > best.1) => {
                best = Some(found);
            }
            Some(Err(refusal)) => refused.push((candidate, refusal)),
            _ => {}
        }
    }
    let Some((device, _)) = best else { return Err(none_usable(&refused, options)) };
    Ok(chosen(device, &refused))
}

/// `soft` has every address of the host, so it would quietly accept a wrong setting that was meant
/// for a NIC.
fn bars_soft(refused: &[(&Candidate, Refusal)]) -> bool {
    refused.iter().any(|(_, refusal)| refusal.by_settings)
}

/// Logs why `device` was preferred to those that were `refused`.
fn chosen(device: Device, refused: &[(&Candidate, Refusal)]) -> Device {
    for (candidate, Refusal { error, .. }) in refused {
        // A spare port is normal. Falling back to a slower kind of device is not.
        if candidate.kind == device.kind() {
            log!(INFO, device = candidate.name, %error, "passing over a device");
        } else {
            log!(WARN, device = candidate.name, %error, "passing over a device");
        }
    }
    device
}

fn none_usable(refused: &[(&Candidate, Refusal)], options: &DeviceOptions) -> Error {
    let wanted = if options.require_hardware { "RDMA NIC" } else { "device" };
    if refused.is_empty() {
        return error!(NotFound, "there is no usable {wanted}: the kernel lists none")
            .remedy("check that its driver and ib_uverbs are loaded");
    }
    let reasons = refused.iter().map(|(it, refusal)| format!("{}: {}", it.name, refusal.error));
    let reasons = reasons.collect::<Vec<_>>().join("; ");
    if refused.iter().any(|(_, refusal)| refusal.by_settings) {
        return error!(NotFound, "no usable {wanted} meets the path settings: {reasons}")
            .remedy("change the settings, or name a device");
    }
    error!(NotFound, "there is no usable {wanted}: {reasons}")
}
