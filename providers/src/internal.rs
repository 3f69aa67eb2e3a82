//! What the command, the models and the tests need beyond the verbs API.
//!
//! The `bellpull` crate re-exports none of this, and its engine uses none of it. So these methods
//! are out of a user's reach, and may change in any release.

use std::path::PathBuf;

pub use crate::listing::gigabits;
pub use crate::uverbs::tables::gid_in_sysfs;
pub use crate::verbs::device_options::BringUp;
use crate::{DeviceInfo, DeviceOptions, Gid, PathSettings, Result, trace};

/// More of [`DeviceInfo`].
pub trait DeviceInfoExt {
    /// Why another device of its kind is preferred, though this one is usable.
    fn outranked(&self) -> Option<&str>;

    /// Whether the device is unusable only because of the path settings.
    fn is_ruled_out_by_settings(&self) -> bool;
}

impl DeviceInfoExt for DeviceInfo {
    fn outranked(&self) -> Option<&str> {
        self.outranked.as_deref()
    }

    fn is_ruled_out_by_settings(&self) -> bool {
        self.by_settings
    }
}

/// More of [`DeviceOptions`].
pub trait DeviceOptionsExt {
    /// Does what `BELLPULL_BRING_UP` does.
    fn set_bring_up(&mut self, chip: BringUp);

    /// Creates the file for [`capture`](DeviceOptions::capture), and returns its name.
    fn claim_capture(&self) -> Result<Option<PathBuf>>;
}

impl DeviceOptionsExt for DeviceOptions {
    fn set_bring_up(&mut self, chip: BringUp) {
        self.bring_up = Some(chip);
    }

    fn claim_capture(&self) -> Result<Option<PathBuf>> {
        self.capture.as_deref().map(trace::claim_capture).transpose()
    }
}

/// More of [`Gid`].
pub trait GidExt {
    /// Whether it is an IP address that a router may forward.
    fn is_routable(&self) -> bool;
}

impl GidExt for Gid {
    fn is_routable(&self) -> bool {
        !self.is_link_local()
    }
}

/// More of [`PathSettings`].
pub trait PathSettingsExt {
    /// The name of each setting, with a line of help for it.
    fn help() -> impl Iterator<Item = (&'static str, &'static str)>;

    /// These settings, with those of `fallback` where they are `None`.
    fn with_fallback(&self, fallback: &PathSettings) -> PathSettings;

    /// These settings, with the environment's where they are `None`.
    fn or_environment(&self) -> Result<PathSettings>;
}

impl PathSettingsExt for PathSettings {
    fn help() -> impl Iterator<Item = (&'static str, &'static str)> {
        Self::names()
    }

    fn with_fallback(&self, fallback: &Self) -> Self {
        self.or(fallback)
    }

    fn or_environment(&self) -> Result<Self> {
        Ok(self.or(&Self::from_environment()?))
    }
}
