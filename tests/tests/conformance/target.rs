//! The devices of the suite, and their variants.

use std::net::IpAddr;
use std::path::Path;

use bellpull::verbs::{self, Device, DeviceOptions, Progress, QpOptions};
use bellpull_tests::Outcome;

use crate::rig::End;
use crate::wire;

/// A way to open a device.
#[derive(Clone)]
pub struct Target {
    pub label: String,
    options: DeviceOptions,
    /// It lives at the far end of the guest's wire.
    across_the_wire: bool,
}

impl Target {
    pub fn named(name: &str) -> Self {
        Self { label: name.into(), options: DeviceOptions::named(name), across_the_wire: false }
    }

    /// The variants of this model in which its provider takes another path.
    pub fn variants(&self) -> impl Iterator<Item = Self> {
        let words: &[&str] = match self.label.as_str() {
            "mlx5-model" => &[
                "no-blueflame",
                "cqe-v0",
                "infiniband",
                "no-atomics",
                "high-uars,wrapped-receive-counter",
            ],
            "bnxt-p5-model" => &["msn-table", "pacing", "no-atomics"],
            "bnxt-p7-model" => &["pacing", "no-atomics"],
            _ => &[],
        };
        words.iter().map(|&word| {
            let mut variant = Self { label: format!("{}/{word}", self.label), ..self.clone() };
            variant.options.model = Some(word.into());
            variant
        })
    }

    /// This software device, dropping one packet in twenty.
    pub fn lossy(mut self) -> Self {
        self.label += "/loss";
        (self.options.loss, self.options.seed) = (Some(0.05), Some(1));
        self
    }

    /// This software device, recording its packets.
    pub fn capturing(mut self, path: &Path) -> Self {
        self.options.capture = Some(path.into());
        self
    }

    /// This `soft`, doing nothing unless it is polled.
    pub fn stalling(mut self) -> Self {
        self.options.progress = Progress::Manual;
        self
    }

    /// This software device, where the guest's rxe can reach it.
    pub fn across_the_wire(mut self, address: IpAddr) -> Self {
        self.options.address = Some((address, wire::ROCE_PORT).into());
        Self { across_the_wire: true, ..self }
    }

    pub fn open(&self) -> Outcome<Device> {
        Ok(verbs::open(&self.options)?)
    }

    /// Opens the device and creates a queue pair, with the options that `adjust` leaves.
    pub fn end(&self, adjust: impl Fn(&mut QpOptions)) -> Outcome<End> {
        let mut options = QpOptions::default();
        adjust(&mut options);
        self.within(|| End::new(self.open()?, &options))
    }

    /// Runs `work` in the device's network namespace, where its addresses can be looked up.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> Outcome<T> + Send) -> Outcome<T> {
        if self.across_the_wire { wire::at_the_far_end(work) } else { work() }
    }
}
