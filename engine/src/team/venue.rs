//! Where a team meets: rank 0's host, and a port there.
//!
//! No launcher reserves a port, so the job's name picks a few. Rank 0 takes the first that is free.
//! The others try each, and the name, as the listener's secret, keeps them out of another job.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::ops::Range;

use bellpull_base::{ErrorExt, error, text};
use nix::errno::Errno;
use sha2::{Digest, Sha256};

use crate::{Engine, ListenOptions, Listener, Result};

/// Below Linux's ephemeral ports, Kubernetes' node ports, and PyTorch's 29400 and 29500.
const PORTS: Range<u16> = 20000..29000;
const PORTS_PER_JOB: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Venue {
    /// Names and addresses of one host. There is at least one.
    pub hosts: Vec<String>,
    pub port: Option<u16>,
    /// The launcher did not promise that rank 0 is there.
    pub is_guess: bool,
}

impl Venue {
    pub fn this_host() -> Self {
        Self { hosts: vec![Ipv4Addr::LOCALHOST.to_string()], port: None, is_guess: false }
    }

    pub fn guess(hosts: Vec<String>) -> Option<Self> {
        (!hosts.is_empty()).then_some(Self { hosts, port: None, is_guess: true })
    }

    /// Reads `HOST` or `HOST:PORT`, with or without PyTorch's `tcp://`.
    pub fn parse(given: &str) -> Result<Self> {
        let bad = || error!(InvalidInput, "{given:?} is not a host such as node1 or 10.0.0.1:7471");
        let text = given.trim().to_ascii_lowercase();
        let text = text.strip_prefix("tcp://").unwrap_or(&text);
        let (host, port) = match text.rsplit_once(':').filter(|_| text::ip_address(text).is_err()) {
            Some((host, port)) => {
                (host, Some(port.parse().ok().filter(|&p| p != 0).ok_or_else(bad)?))
            }
            None => (text, None),
        };
        let host = match text::ip_address(host) {
            Ok(ip) if ip.is_unspecified() => return Err(bad().remedy("name rank 0's host")),
            Ok(ip) => ip.to_string(),
            Err(_) if host == "localhost" => Ipv4Addr::LOCALHOST.to_string(),
            Err(_) if Self::is_name(host) => host.to_owned(),
            Err(_) => return Err(bad()),
        };
        Ok(Self { hosts: vec![host], port, is_guess: false })
    }

    /// A bare number is not one, although the resolver would make an address of it.
    pub fn is_name(host: &str) -> bool {
        host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
            && host.bytes().any(|byte| byte.is_ascii_alphabetic())
    }

    pub fn ports(&self, job: &str) -> Vec<u16> {
        let digest = Sha256::digest(job);
        let picks = digest.chunks(4).take(PORTS_PER_JOB).map(|bytes| {
            PORTS.start + u16::from_le_bytes([bytes[0], bytes[1]]) % (PORTS.end - PORTS.start)
        });
        self.port.map_or_else(|| picks.collect(), |port| vec![port])
    }

    /// The host's addresses. A team uses IPv4 if there is any.
    pub fn resolve(&self) -> Result<Vec<IpAddr>> {
        let found = self.hosts.iter().flat_map(|host| (host.as_str(), 0).to_socket_addrs());
        let mut ips: Vec<_> = found.flatten().map(|address| address.ip()).collect();
        if ips.iter().any(IpAddr::is_ipv4) {
            ips.retain(IpAddr::is_ipv4);
        }
        if ips.is_empty() {
            return Err(error!(Unreachable, "cannot resolve the name of rank 0's host, {self}"));
        }
        Ok(ips)
    }

    /// The host's address, if it was given as just that.
    fn literal(&self) -> Option<IpAddr> {
        let [host] = &self.hosts[..] else { return None };
        host.parse().ok()
    }

    /// Where a rank listens for its peers, if it found rank 0 at `hub`. A name that resolves to
    /// loopback does not keep it there, since many hosts resolve their own name so.
    pub fn bind_for_peers(&self, hub: IpAddr) -> IpAddr {
        self.literal().filter(IpAddr::is_loopback).unwrap_or(every_address(hub))
    }

    /// Rank 0's listener.
    pub fn listen(&self, engine: &Engine, job: &str, options: &ListenOptions) -> Result<Listener> {
        let ips = self.resolve().unwrap_or_default();
        if self.is_guess && !ips.iter().any(|&ip| UdpSocket::bind((ip, 0)).is_ok()) {
            return Err(error!(
                InvalidInput,
                "the ranks look for rank 0 at {self}, and it is not there"
            )
            .remedy("set BELLPULL_RENDEZVOUS to its host, for every rank"));
        }
        // A name may be that of a proxy, or resolve here to an address that others cannot reach.
        let any = every_address(ips.first().copied().unwrap_or(Ipv4Addr::UNSPECIFIED.into()));
        let (ip, ports) = (self.literal().unwrap_or(any), self.ports(job));
        let mut attempts =
            ports.iter().map(|&port| engine.listen_with(SocketAddr::new(ip, port), options));
        let is_taken =
            |error: &crate::Error| error.raw_os_error() == Some(Errno::EADDRINUSE as i32);
        let listener = attempts.find(|result| !result.as_ref().is_err_and(is_taken));
        let listener = listener.unwrap_or_else(|| {
            Err(error!(Exhausted, "each of the TCP ports {ports:?} is in use")
                .remedy("name a free one in BELLPULL_RENDEZVOUS"))
        });
        listener.map_err(|error| error.about(format_args!("rank 0 at {self}")))
    }
}

fn every_address(family: IpAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

impl fmt::Display for Venue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = self.hosts.join(" or ");
        match self.port {
            Some(port) if hosts.contains(':') => write!(f, "[{hosts}]:{port}"),
            Some(port) => write!(f, "{hosts}:{port}"),
            None => f.write_str(&hosts),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_rendezvous_as_people_type_it() {
        for (text, venue) in [
            (" Node-1.example ", "node-1.example"),
            ("tcp://10.0.0.1:7471", "10.0.0.1:7471"),
            ("localhost:80", "127.0.0.1:80"),
            ("[fd00::1]:7471", "[fd00::1]:7471"),
            ("[fd00::1]", "fd00::1"),
            ("::1", "::1"),
        ] {
            assert_eq!(Venue::parse(text).unwrap().to_string(), venue);
        }
        for text in ["", "7471", ":7471", "a:", "a:0", "a:65536", "a b", "a,b", "0.0.0.0", "10.1"] {
            assert!(Venue::parse(text).is_err(), "{text}");
        }
    }

    /// Ranks of different releases must find each other.
    #[test]
    fn the_ports_of_a_job_are_frozen() {
        assert_eq!(
            Venue::this_host().ports("77/2"),
            [21262, 26141, 26893, 24983, 27326, 23862, 27344, 26742]
        );
    }

    #[test]
    fn only_a_team_that_meets_on_loopback_stays_there() {
        let bind = |text| Venue::parse(text).unwrap().bind_for_peers([127, 0, 1, 1].into());
        assert!(bind("localhost").is_loopback());
        assert!(bind("node1").is_unspecified());
    }

    proptest! {
        #[test]
        fn what_is_accepted_reads_back(text in "(tcp://)?[a-b0-2é\\[\\]:. -]{0,12}") {
            if let Ok(venue) = Venue::parse(&text) {
                prop_assert_eq!(Venue::parse(&venue.to_string()).unwrap(), venue);
            }
        }
    }
}
