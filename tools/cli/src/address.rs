//! TCP addresses as people type them.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

const DEFAULT_HOST: &str = "127.0.0.1";
const DEFAULT_PORT: u16 = 7471;

/// A host and a port, either of which may have been left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        Ok(found.with_context(|| format!("cannot resolve {:?}", self.host))?.collect())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str = "write it as HOST, HOST:PORT, [IPV6]:PORT or PORT";
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || ".-_".contains(c));
        let is_ipv6 = |host: &str| {
            let (ip, interface) = host.split_once('%').unwrap_or((host, ""));
            ip.parse::<Ipv6Addr>().is_ok() && is_name(interface)
        };
        let text = text.trim();
        let (host, port) = if let Some(rest) = text.strip_prefix('[') {
            match rest.split_once(']').filter(|(host, _)| is_ipv6(host)) {
                Some((host, "")) => (host, None),
                Some((host, port)) if port.starts_with(':') => (host, Some(&port[1..])),
                _ => bail!(FORMS),
            }
        } else if is_ipv6(text) {
            (text, None)
        } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
            ensure!(!text.is_empty(), FORMS);
            ("", Some(text))
        } else {
            let (host, port) = text.split_once(':').map_or((text, None), |(h, p)| (h, Some(p)));
            ensure!(is_name(host) && !text.contains('/'), FORMS);
            (host, port)
        };
        let number = |port: &str| {
            port.parse().ok().with_context(|| format!("{port:?} is not a port from 0 to 65535"))
        };
        let host = if host.is_empty() { DEFAULT_HOST } else { host }.to_owned();
        Ok(Self { host, port: port.map_or(Ok(DEFAULT_PORT), number)? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_is_left_out_is_filled_in() {
        for (typed, meant) in [
            ("10.0.0.1:80", "10.0.0.1:80"),
            (" node-7.lab ", "node-7.lab:7471"),
            ("localhost:0", "localhost:0"),
            ("9000", "127.0.0.1:9000"),
            (":9000", "127.0.0.1:9000"),
            ("::1", "[::1]:7471"),
            ("[::1]", "[::1]:7471"),
            ("[::]:1", "[::]:1"),
            ("fe80::1%eth0", "[fe80::1%eth0]:7471"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), meant);
        }
        for typed in
            ["", ":", "a:", "a:65536", "a:b:c", "[::1", "[::1]7", "[a]:1", "tcp://a", "a b"]
                .into_iter()
                .chain(["::%a]", "fe80::1%eth0:7471", "[::1%a\x1b]"])
        {
            assert!(typed.parse::<Address>().is_err(), "{typed}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_reads_back(text in "[\\[\\]:%.0-9af é]{0,12}") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_eq!(address.to_string().parse::<Address>().ok(), Some(address));
            }
        }
    }
}
