//! The flags of every subcommand that uses a device, and the parsers of values.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellpull::verbs::{DeviceOptions, PathSettings};
use bellpull::{Engine, EngineOptions, Path, Secret};
use bellpull_base::text;
use bellpull_providers::internal::PathSettingsExt;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Args, FromArgMatches};

use crate::secret;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// A device, such as mlx5_0, rxe0, soft or mlx5-model; repeat it for several
    #[arg(short, long = "device", value_name = "NAME", env = "BELLPULL_DEVICE")]
    #[arg(value_delimiter = ',', hide_env_values = true)]
    devices: Vec<String>,

    /// How long a peer may leave work unanswered [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,

    /// Make soft or a model drop this share of its packets, such as 0.05 or 5%
    #[arg(long, value_name = "P", value_parser = text::fraction)]
    loss: Option<f64>,

    /// Seed that loss
    #[arg(long, value_name = "N", value_parser = text::integer::<u64>)]
    seed: Option<u64>,

    /// A file with the secret that server and clients share [env: BELLPULL_SECRET, the secret itself]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,

    #[command(flatten)]
    path: PathFlags,

    /// For `selftest`'s retries. Users have `BELLPULL_BLUEFLAME`.
    #[arg(skip)]
    pub no_blueflame: bool,
}

impl DeviceFlags {
    /// The devices that were named, if any.
    pub fn names(&self) -> Vec<&str> {
        self.devices.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect()
    }

    /// These flags, for one device only.
    pub fn only(&self, name: &str) -> Self {
        Self { devices: vec![name.to_owned()], ..self.clone() }
    }

    pub fn device_options(&self, name: Option<&str>) -> DeviceOptions {
        let mut options = DeviceOptions::default();
        options.name = name.map(String::from);
        (options.loss, options.seed, options.path_settings) =
            (self.loss, self.seed, self.path.settings.clone());
        options.blueflame = self.no_blueflame.then_some(false);
        options
    }

    /// The path settings of the flags, and of the environment where they have none.
    pub fn path_settings(&self) -> Result<PathSettings> {
        Ok(self.path.settings.or_environment()?)
    }

    pub fn engine_options(&self, path: Option<Path>) -> EngineOptions {
        let mut options = EngineOptions::default();
        options.devices = match &self.names()[..] {
            [] => vec![self.device_options(None)],
            names => names.iter().map(|name| self.device_options(Some(name))).collect(),
        };
        (options.timeout, options.path) = (self.timeout, path);
        options
    }

    pub fn open(&self, path: Option<Path>) -> Result<Engine> {
        Ok(Engine::open(&self.engine_options(path))?)
    }

    pub fn secret(&self) -> Result<Option<Secret>> {
        secret::find(self.secret_file.as_deref())
    }

    /// The words that give a second process the same flags, but for the secret.
    pub fn to_words(&self) -> Vec<String> {
        let mut words: Vec<_> =
            self.names().iter().map(|name| format!("--device={name}")).collect();
        words.extend(self.timeout.map(|timeout| format!("--timeout={timeout:?}")));
        words.extend(self.loss.map(|loss| format!("--loss={loss}")));
        words.extend(self.seed.map(|seed| format!("--seed={seed}")));
        words.extend(self.path.words.iter().cloned());
        words
    }
}

const NOT_THE_TCP_PORT: &str = "this is the device's port, and the TCP port goes in ADDR";

/// One flag for each of the library's path settings.
#[derive(Clone, Debug, Default)]
struct PathFlags {
    settings: PathSettings,
    words: Vec<String>,
}

impl Args for PathFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(PathSettings::help().map(|(name, help)| {
            let check = move |value: &str| match PathSettings::default().set(name, value) {
                Ok(()) => Ok(value.to_owned()),
                Err(why) if name == "device-port" => Err(format!("{why}; {NOT_THE_TCP_PORT}")),
                Err(why) => Err(why.to_string()),
            };
            let flag = Arg::new(name).long(name).value_name("VALUE").value_parser(check);
            flag.help(help).help_heading("Path settings").hide_short_help(true)
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for PathFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for (name, _) in PathSettings::help() {
            if let Some(value) = matches.get_one::<String>(name) {
                let invalid = |why| clap::Error::raw(clap::error::ErrorKind::InvalidValue, why);
                self.settings.set(name, value).map_err(invalid)?;
                self.words.push(format!("--{name}={value}"));
            }
        }
        Ok(())
    }
}

/// A command line that is wrong in a way that no single flag shows.
#[derive(Debug)]
pub struct Misuse(pub String);

impl fmt::Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Misuse {}

pub fn path() -> impl TypedValueParser<Value = Path> {
    PossibleValuesParser::new(["auto", "p2p", "rdma"]).try_map(|name| name.parse::<Path>())
}

pub fn size(typed: &str) -> Result<usize> {
    Ok(text::size(typed)?.try_into()?)
}

pub fn positive_size(typed: &str) -> Result<usize> {
    let size = size(typed)?;
    ensure!(size > 0, "it must be at least 1 byte");
    Ok(size)
}

pub fn count(typed: &str) -> Result<u64> {
    let count = text::integer(typed)?;
    ensure!(count > 0, "it must be at least 1");
    Ok(count)
}

/// As with timeout(1), a bare number is seconds.
pub fn time(typed: &str) -> Result<Duration> {
    let time = text::duration(typed).or_else(|error| match typed.trim().parse::<f64>() {
        Ok(_) => text::duration(&format!("{typed}s")).map_err(|_| error),
        Err(_) => Err(error),
    })?;
    ensure!(!time.is_zero(), "it must be more than 0");
    Ok(time)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        flags: DeviceFlags,
    }

    #[test]
    fn a_second_process_gets_the_same_options() {
        let typed =
            "x -d soft,rxe0 -d mlx5_0 --timeout 1.5 --loss 5% --seed 0x10 --mtu 1k --gid ::1";
        let first = Line::parse_from(typed.split(' ')).flags;
        let second = Line::parse_from(["x".into()].into_iter().chain(first.to_words())).flags;
        let [first, second] = [first, second].map(|flags| flags.engine_options(None));
        assert_eq!(format!("{first:?}"), format!("{second:?}"));
        assert_eq!((second.devices.len(), second.timeout), (3, Some(Duration::from_millis(1500))));
        let last = &second.devices[2];
        assert_eq!((last.loss, last.seed), (Some(0.05), Some(16)));
        assert_eq!(last.path_settings.mtu.map(|mtu| mtu.bytes()), Some(1024));
    }
}
