//! One run through the steps, as far as the first that fails.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use bellpull::{Path, PathReport, PeerOptions};

use super::climb::{self, Pair};
use super::operations::{CHECKS, EXTENT, Far};
use crate::address::Address;
use crate::client::Client;
use crate::flags::DeviceFlags;
use crate::target::Target;

/// What a row of the table tests.
pub struct Subject<'a> {
    pub device: String,
    pub path: Path,
    /// A server to use in place of a second process.
    pub peer: Option<&'a Address>,
}

/// The driver's short cuts, which are the first suspects on new hardware.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Without {
    Nothing,
    BlueFlame,
    BlueFlameOrInline,
}

impl fmt::Display for Without {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nothing => "as it is",
            Self::BlueFlame => "without BlueFlame",
            Self::BlueFlameOrInline => "without BlueFlame or inline data",
        })
    }
}

#[derive(Default)]
pub struct Attempt {
    pub passed: Vec<&'static str>,
    pub failure: Option<Failure>,
    pub path: Option<PathReport>,
    /// The median time of each check that passed.
    pub times: Vec<(&'static str, Duration)>,
    /// Why the checks with atomics were left out.
    pub no_atomics: Option<String>,
}

pub struct Failure {
    pub step: &'static str,
    pub error: String,
    /// The queues, if the step got as far as using any.
    pub dump: Option<String>,
}

impl Attempt {
    pub fn make(flags: &DeviceFlags, subject: &Subject<'_>, without: Without) -> Self {
        let (mut attempt, mut flags) = (Self::default(), flags.only(&subject.device));
        flags.no_blueflame = without != Without::Nothing;
        attempt.climb(&flags, subject, without != Without::BlueFlameOrInline);
        attempt
    }

    fn climb(&mut self, flags: &DeviceFlags, subject: &Subject<'_>, inline: bool) -> Option<()> {
        let engine = self.step("open", flags.open(Some(subject.path)))?;

        if subject.path == Path::Rdma && subject.peer.is_none() {
            let pair = Pair::connect(engine.devices().next()?, inline, engine.timeout());
            let mut pair = self.step("create-queues", pair)?;
            for (name, step) in climb::STEPS {
                self.step(name, step(&mut pair)).or_else(|| self.attach(pair.dump()))?;
            }
        }

        let target;
        let (address, secret) = match subject.peer {
            Some(address) => (address, flags.secret()),
            None => {
                let started = Target::start(flags, EXTENT, engine.timeout());
                target = self.step("second-process", started)?;
                (&target.address, Ok(Some(target.secret.clone())))
            }
        };
        let connected = secret.and_then(|secret| {
            let mut options = PeerOptions::default();
            (options.secret, options.inline) = (secret, if inline { options.inline } else { 0 });
            let client = Client::connect_with(&engine, address, &options)?;
            client.check_fit(0, EXTENT).context("start the server with --size 2MiB or more")?;
            Ok(client)
        });
        let mut client = self.step("connect", connected)?;
        let used = client.preserving(EXTENT, |client| Ok(self.check_each(client)));
        if self.failure.is_some() {
            return None;
        }
        let dump = dump(&mut client);
        self.step("restore", used).or_else(|| self.attach(dump))?;
        self.step("close", client.close())
    }

    fn check_each(&mut self, client: &mut Client) -> Option<()> {
        let words = self.step("keys", client.words())?;
        self.no_atomics = words.as_ref().err().cloned();
        let bytes = client.bytes.clone();
        self.path = client.peer().ok().map(|peer| peer.path(&bytes));
        for check in &CHECKS {
            let key = match &words {
                _ if !check.needs_atomics => &bytes,
                Ok(words) => words,
                Err(_) => continue,
            };
            let timed = client.peer().and_then(|peer| (check.run)(&mut Far { peer, key }));
            let time = self.step(check.name, timed).or_else(|| self.attach(dump(client)))?;
            self.times.push((check.name, time));
        }
        Some(())
    }

    fn step<T>(&mut self, step: &'static str, result: Result<T>) -> Option<T> {
        match &result {
            Ok(_) => self.passed.push(step),
            Err(error) => {
                self.failure = Some(Failure { step, error: format!("{error:#}"), dump: None });
            }
        }
        result.ok()
    }

    /// Adds a dump to the failure. It is always `None`, since the attempt is over.
    fn attach<T>(&mut self, dump: String) -> Option<T> {
        self.failure.as_mut()?.dump = Some(dump);
        None
    }
}

fn dump(client: &mut Client) -> String {
    client.peer().map(|peer| peer.dump()).unwrap_or_default()
}
