//! The flags that shape a virtual NIC, which `emulate` and `vm` share.

use std::path::PathBuf;

use bellpull::Result;
use bellpull_base::text;
use bellpull_models::ModelOptions;

#[derive(clap::Args, Default, PartialEq)]
pub struct ModelFlags {
    /// Drop this share of the packets that the NIC sends, such as 0.01 or 1%
    #[arg(long, value_name = "P", value_parser = text::fraction)]
    loss: Option<f64>,

    /// Seed the loss, and the junk in reserved bytes
    #[arg(long, value_name = "N", value_parser = text::integer::<u64>)]
    seed: Option<u64>,

    /// Write the packets that the NIC sends and receives to this file
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Variants of the model, such as no-atomics,pacing [env: BELLPULL_MODEL]
    #[arg(long, value_name = "WORDS")]
    variant: Option<String>,

    /// Faults to inject and when, such as port-down@1s,port-up@2s. The others are cq-overrun,
    /// bad-cqe, qp-fatal, remove and fail-command=N [env: BELLPULL_FAULTS]
    #[arg(long, value_name = "LIST")]
    faults: Option<String>,
}

impl ModelFlags {
    pub fn options(&self) -> Result<ModelOptions> {
        let words = |given: &str| Ok(given.to_owned());
        let mut options = ModelOptions::default();
        options.loss = setting(self.loss, "BELLPULL_LOSS", text::fraction)?;
        options.seed = setting(self.seed, "BELLPULL_SEED", text::integer)?;
        options.capture.clone_from(&self.pcap);
        options.vary(&setting(self.variant.clone(), "BELLPULL_MODEL", words)?)?;
        options.plan(&setting(self.faults.clone(), "BELLPULL_FAULTS", words)?)?;
        Ok(options)
    }
}

/// A flag's value, or else that of the variable which does the same for a model in a program.
fn setting<T: Default>(flag: Option<T>, variable: &str, parse: fn(&str) -> Result<T>) -> Result<T> {
    flag.map_or_else(|| text::variable(variable, parse).map(Option::unwrap_or_default), Ok)
}
