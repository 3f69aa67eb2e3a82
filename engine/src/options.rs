//! Options for engines, workers and peers. Start from `default()` and set fields.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bellpull_base::{ErrorExt, error};

use crate::verbs::{DeviceOptions, PathSettings};
use crate::{Error, Result};

/// How to open an [`Engine`](crate::Engine).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The devices, at most 8. With none, it is the one that default [`DeviceOptions`] choose.
    pub devices: Vec<DeviceOptions>,
    /// How long a peer may leave work unanswered before it has failed, or else
    /// `BELLPULL_TIMEOUT`. 5 s by default. The retries of its queue pairs are made to outlast it,
    /// unless [`ack_timeout`](crate::verbs::PathSettings::ack_timeout) is set.
    pub timeout: Option<Duration>,
    /// How peers on this host are reached, or else `BELLPULL_PATH`.
    pub path: Option<Path>,
    /// The ids of other users with whose processes memory may be shared. A process that maps
    /// memory can write all of it, whatever its key says.
    pub share_with_users: Vec<u32>,
}

impl EngineOptions {
    /// The default options with the one device called `name`.
    pub fn device(name: impl Into<String>) -> Self {
        Self { devices: vec![DeviceOptions::named(name)], ..Self::default() }
    }
}

/// How to create a [`Worker`](crate::Worker).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// The most peers at once: 1024 by default.
    pub max_peers: u32,
    /// The most requests in flight on each device, over all peers: 4096 by default.
    pub max_outstanding: u32,
    /// How long a wait polls before it sleeps: 200 µs by default.
    pub spin: Duration,
    /// The most [queued](crate::Op::queue) operations that have not ended, for each peer: 1024 by
    /// default.
    pub backlog: u32,
    /// Lets it [send](crate::Peer::send) and [receive](crate::Worker::receive) messages on the data
    /// path. By default it does neither, and keeps no memory for them.
    pub messages: Option<MessageOptions>,
    /// Lets a connection outlive the loss of a NIC, if it has several and the peer's worker has this
    /// option too. Every operation then goes through the backlog, which costs an allocation and several
    /// times the instructions. By default the loss of any NIC ends the connection.
    pub failover: bool,
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self {
            max_peers: 1024,
            max_outstanding: 4096,
            spin: Duration::from_micros(200),
            backlog: 1024,
            messages: None,
            failover: false,
        }
    }
}

/// How a worker receives messages.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageOptions {
    /// The size of its receive buffers, from 256 bytes to 64 KiB: 4 KiB by default. A longer message
    /// goes by rendezvous.
    #[doc(alias("eager", "UCX_RNDV_THRESH"))]
    pub short: u32,
    /// How many buffers its peers share, beyond the nine that it keeps for each: 512 by default.
    pub buffers: u32,
    /// The longest message, which is also the most memory that those of over 1 MiB take in all until
    /// they are dropped: 1 GiB by default, and at most that.
    pub longest: u32,
}

const LONGEST_MESSAGE: u32 = 1 << 30;

impl Default for MessageOptions {
    fn default() -> Self {
        Self { short: 4 << 10, buffers: 512, longest: LONGEST_MESSAGE }
    }
}

impl MessageOptions {
    /// The sizes that a worker's receives may have.
    pub(crate) const SHORT: RangeInclusive<u32> = 256..=64 << 10;

    pub(crate) fn check(&self) -> Result<()> {
        let Self { short, longest, .. } = self;
        if !Self::SHORT.contains(short) {
            return Err(error!(InvalidInput, "short messages of {short} bytes; use 256 to 65536"));
        }
        if !(*short..=LONGEST_MESSAGE).contains(longest) {
            return Err(error!(
                InvalidInput,
                "messages of up to {longest} bytes; use {short} to 1 GiB"
            ));
        }
        Ok(())
    }
}

/// How to connect to one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerOptions {
    /// Queue pairs on each device, over which large transfers are striped: 1 by default. A
    /// connection has at most 16 in all. A side that accepts makes as many as the other asks for.
    pub queue_pairs: u32,
    /// The UDP source port of each queue pair in turn, to spread them over a fabric's routes. It
    /// overrides the path setting, and there are at least as many queue pairs as ports.
    pub udp_source_ports: Vec<u16>,
    /// The depth of each send queue, from 4 to 4096: 128 by default.
    pub depth: u32,
    /// Settings for its queue pairs. Each device's fill the rest.
    pub path_settings: PathSettings,
    /// The most bytes in one request, if less than the device's own limit. Longer transfers are
    /// split, which lets a fabric interleave other traffic.
    pub max_request: Option<u32>,
    /// The most bytes that travel inside a request, which saves the device a read: 64 by default,
    /// and at most the device's limit. With 0, all data are read from memory.
    pub inline: u32,
    /// The secret that the listener requires, for a side that connects. A side that accepts takes
    /// its listener's, from [`ListenOptions::secret`], and refuses to be given another.
    pub secret: Option<Secret>,
    /// Up to 4 KiB for the other end, which has them as [`Incoming::greeting`](crate::Incoming::greeting)
    /// and [`Peer::greeting`](crate::Peer::greeting). A secret vouches for them, and does not hide them.
    #[doc(alias = "private_data")]
    pub greeting: Vec<u8>,
}

impl PeerOptions {
    pub(crate) const MAX_GREETING: usize = 4 << 10;

    pub(crate) fn check_greeting(&self) -> Result<()> {
        let (len, most) = (self.greeting.len(), Self::MAX_GREETING);
        if len > most {
            return Err(error!(InvalidInput, "a greeting of {len} bytes; the most is {most}"));
        }
        Ok(())
    }

    /// Refuses a secret that would not be the one `in_force`, and so would protect nothing.
    pub(crate) fn check_secret(&self, in_force: Option<&Secret>) -> Result<()> {
        match &self.secret {
            Some(secret) if in_force.is_none_or(|other| other.0 != secret.0) => {
                Err(error!(InvalidInput, "nothing would check the secret in these `PeerOptions`")
                    .remedy("give it to the listener in `ListenOptions`, and connect by address"))
            }
            _ => Ok(()),
        }
    }
}

impl Default for PeerOptions {
    fn default() -> Self {
        Self {
            queue_pairs: 1,
            udp_source_ports: Vec::new(),
            depth: 128,
            path_settings: PathSettings::default(),
            max_request: None,
            inline: 64,
            secret: None,
            greeting: Vec::new(),
        }
    }
}

/// How to [listen](crate::Engine::listen_with).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ListenOptions {
    /// A secret that clients must prove they know. It never crosses the wire.
    pub secret: Option<Secret>,
}

/// A shared secret. Make it long and random, since an eavesdropper can test guesses at leisure.
#[derive(Clone)]
pub struct Secret(pub(crate) Vec<u8>);

impl Secret {
    /// Takes any bytes but none.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        if bytes.is_empty() {
            return Err(error!(InvalidInput, "the secret is empty"));
        }
        Ok(Self(bytes))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// A way to a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// A mapping where there can be one, and RDMA elsewhere.
    #[default]
    Auto,
    /// A mapping of the peer's memory. A key that cannot be mapped is refused. Spans of a dma-buf
    /// still go by RDMA, and so do atomics that the CPU's would not be atomic against.
    P2p,
    /// The RDMA device.
    Rdma,
}

impl FromStr for Path {
    type Err = Error;

    /// Reads `auto`, `p2p` or `rdma`, in either case.
    fn from_str(text: &str) -> Result<Self> {
        [Self::Auto, Self::P2p, Self::Rdma]
            .into_iter()
            .find(|path| text.trim().eq_ignore_ascii_case(&path.to_string()))
            .ok_or_else(|| error!(InvalidInput, "{text:?} is not a path; use auto, p2p or rdma"))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::P2p => "p2p",
            Self::Rdma => "rdma",
        })
    }
}
