//! The kernel drivers that Bellpull has a provider for.

use std::sync::Arc;

use bellpull_base::error;

use crate::provider::Opened;
use crate::seam::Kernel;
use crate::uverbs::Vendor;
use crate::verbs::DeviceOptions;
use crate::{Result, bnxt, mlx5, rxe};

/// A kernel driver that Bellpull has a provider for.
pub(super) struct Driver {
    pub vendor: &'static Vendor,
    open: fn(Arc<dyn Kernel>, &DeviceOptions) -> Result<Opened>,
}

const DRIVERS: &[Driver] = &[
    Driver { vendor: &mlx5::VENDOR, open: mlx5::open },
    Driver { vendor: &bnxt::VENDOR, open: bnxt::open },
    Driver { vendor: &rxe::VENDOR, open: |kernel, _| rxe::open(kernel) },
];

impl Driver {
    /// The provider for the kernel driver called `name`, whose ABI has the version `abi`.
    pub fn find(name: &str, abi: u32) -> Result<&'static Self> {
        let Some(driver) = DRIVERS.iter().find(|driver| driver.vendor.name == name) else {
            let known: Vec<_> = DRIVERS.iter().map(|driver| driver.vendor.name).collect();
            let known = known.join(", ");
            return Err(error!(Unsupported, "its driver is {name}, and Bellpull drives {known}"));
        };
        let supported = driver.vendor.abi_versions;
        if !supported.contains(&abi) {
            return Err(error!(
                Unsupported,
                "its {name} kernel module has ABI {abi}, and Bellpull supports {supported:?}; use \
                 the module that comes with Linux"
            ));
        }
        Ok(driver)
    }

    pub fn open(&self, kernel: Arc<dyn Kernel>, options: &DeviceOptions) -> Result<Opened> {
        (self.open)(kernel, options)
    }
}
