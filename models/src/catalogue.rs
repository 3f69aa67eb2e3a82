//! The models as devices that can be opened by name.

use bellpull_base::ErrorExt;
use bellpull_providers::{Candidate, Device, DeviceKind, DeviceOptions, Error, Result, open_model};

use crate::{Model, ModelOptions, boot, made_up};

/// Internal: every model. Each open starts a new one, which lives as long as its device.
pub fn catalogue() -> Vec<Candidate> {
    let candidate = |&model: &Model| {
        Candidate::new(model.name(), DeviceKind::Model, move |options| open(model, options))
    };
    Model::ALL.iter().map(candidate).chain(made_up::candidates()).collect()
}

fn open(model: Model, options: &DeviceOptions) -> Result<Device> {
    let node = boot(model, &ModelOptions::of(options)?, false)
        .and_then(|machine| machine.open())
        .map_err(|cause| Error::os("starting the model", cause))?;
    open_model(model.name(), model.driver(), Model::ABI_VERSION, node, options)
}
