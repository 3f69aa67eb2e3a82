//! Path settings: how a connection's packets cross the fabric.

use std::ops::RangeInclusive;
use std::time::Duration;

use bellpull_base::{error, text};
use bellpull_hw_specs::roce::RnrTimer;

use super::{Gid, Mtu};
use crate::Result;

/// Settings for a connection. One that is `None` is taken from the next of: the queue pair, the
/// device's options, the environment, the default.
///
/// Each has a name for [`set`](Self::set), such as `traffic-class`, and an environment variable,
/// such as `BELLPULL_TRAFFIC_CLASS`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathSettings {
    /// The device's port. By default, an active one that meets the other settings: one with a
    /// routable GID if there is one, and then the fastest.
    #[doc(alias = "port_num")]
    pub device_port: Option<u8>,
    /// The local address. By default, the one that best matches the peer's.
    #[doc(alias("sgid_index", "gid_index"))]
    pub gid: Option<GidChoice>,
    /// A cap on the MTU. The smaller of the two ends' is used.
    #[doc(alias = "path_mtu")]
    pub mtu: Option<Mtu>,
    /// The IP traffic class: the DSCP times four, plus the ECN bits. 0 by default.
    pub traffic_class: Option<u8>,
    /// The service level, 0 to 15, which on Ethernet gives the VLAN priority. 0 by default.
    #[doc(alias = "sl")]
    pub service_level: Option<u8>,
    /// The partition key, which must be in the port's table. By default, the first that the peer
    /// has too and in which either end is a full member.
    #[doc(alias("pkey", "pkey_index"))]
    pub partition_key: Option<u16>,
    /// How long to wait for an acknowledgement before a retry, rounded up to 4.096 µs times a
    /// power of two. A NIC may wait up to four times as long. By default it is 268 ms, and in an
    /// engine an eighth of its timeout (on rxe a seventh), so that the retries outlast that.
    pub ack_timeout: Option<Duration>,
    /// Retries before the connection fails, 0 to 7. 6 by default, or 7 where an engine chooses
    /// `ack_timeout`. rxe takes at most 6.
    #[doc(alias = "retry_cnt")]
    pub retries: Option<u8>,
    /// Retries when the peer has no receive posted, 0 to 7. The default, 7, is for ever.
    #[doc(alias = "rnr_retry")]
    pub rnr_retries: Option<u8>,
    /// How long the peer should wait when no receive is posted here, up to 655 ms. 640 µs by
    /// default.
    #[doc(alias = "min_rnr_timer")]
    pub rnr_delay: Option<Duration>,
    /// A cap on the reads and atomics in flight in each direction, rounded down to a power of two.
    /// 16 by default.
    #[doc(alias = "max_rd_atomic")]
    pub read_depth: Option<u8>,
    /// The UDP source port, 49152 or above, which switches hash to choose among equal routes.
    pub udp_source_port: Option<u16>,
}

/// Which entries of a port's GID table to use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidChoice {
    /// The entry at this index.
    Index(u16),
    /// The entry with this address.
    Address(Gid),
    /// The entries of the network interface with this name, on RoCE.
    Interface(String),
}

impl PathSettings {
    /// The name of each setting, with a line of help for it.
    pub(crate) fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
        [
            ("device-port", "The device's port, from 1 [default: the best active one]"),
            ("gid", "The local GID: an IP address, interface or index [default: the best match]"),
            ("mtu", "A cap on the MTU: 256, 512, 1024, 2048 or 4096"),
            ("traffic-class", "The IP traffic class: DSCP times 4, plus ECN [default: 0]"),
            ("service-level", "The service level, 0 to 15 [default: 0]"),
            ("partition-key", "The partition key [default: the first that reaches the peer]"),
            (
                "ack-timeout",
                "The wait for an ACK before a retry [default: an eighth of the timeout]",
            ),
            (
                "retries",
                "Retries before a connection fails, 0 to 7 [default: 7, or 6 with ack-timeout]",
            ),
            ("rnr-retries", "Retries while the peer has no receive; 7 is for ever [default: 7]"),
            ("rnr-delay", "The wait asked of a peer that finds no receive [default: 640us]"),
            ("read-depth", "A cap on reads and atomics in flight [default: 16]"),
            ("udp-source-port", "The UDP source port, 49152 to 65535"),
        ]
        .into_iter()
    }

    /// Sets one setting from text, as a flag or a configuration file gives it. On an error nothing
    /// changes.
    ///
    /// ```
    /// # use bellpull_providers::PathSettings;
    /// let mut path = PathSettings::default();
    /// path.set("traffic-class", "106")?;
    /// path.set("ack-timeout", "50ms")?;
    /// assert!(path.set("mtu", "1500").is_err());
    /// # Ok::<(), bellpull_providers::Error>(())
    /// ```
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let mut new = self.clone();
        match name.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "device-port" => new.device_port = Some(text::integer(value)?),
            "gid" => new.gid = Some(parse_gid(value)?),
            "mtu" => new.mtu = Some(parse_mtu(value)?),
            "traffic-class" => new.traffic_class = Some(text::integer(value)?),
            "service-level" => new.service_level = Some(text::integer(value)?),
            "partition-key" => new.partition_key = Some(text::integer(value)?),
            "ack-timeout" => new.ack_timeout = Some(text::duration(value)?),
            "retries" => new.retries = Some(text::integer(value)?),
            "rnr-retries" => new.rnr_retries = Some(text::integer(value)?),
            "rnr-delay" => new.rnr_delay = Some(text::duration(value)?),
            "read-depth" => new.read_depth = Some(text::integer(value)?),
            "udp-source-port" => new.udp_source_port = Some(text::integer(value)?),
            _ => {
                let known: Vec<_> = Self::names().map(|(name, _)| name).collect();
                let known = known.join(", ");
                return Err(error!(InvalidInput, "{name:?} is not a path setting; use {known}"));
            }
        }
        new.check()?;
        *self = new;
        Ok(())
    }

    /// These settings, with those of `fallback` where they are `None`.
    pub(crate) fn or(&self, fallback: &Self) -> Self {
        Self {
            device_port: self.device_port.or(fallback.device_port),
            gid: self.gid.clone().or_else(|| fallback.gid.clone()),
            mtu: self.mtu.or(fallback.mtu),
            traffic_class: self.traffic_class.or(fallback.traffic_class),
            service_level: self.service_level.or(fallback.service_level),
            partition_key: self.partition_key.or(fallback.partition_key),
            ack_timeout: self.ack_timeout.or(fallback.ack_timeout),
            retries: self.retries.or(fallback.retries),
            rnr_retries: self.rnr_retries.or(fallback.rnr_retries),
            rnr_delay: self.rnr_delay.or(fallback.rnr_delay),
            read_depth: self.read_depth.or(fallback.read_depth),
            udp_source_port: self.udp_source_port.or(fallback.udp_source_port),
        }
    }

    /// The settings that the environment gives.
    pub(crate) fn from_environment() -> Result<Self> {
        let mut settings = Self::default();
        for (name, _) in Self::names() {
            let variable = format!("BELLPULL_{}", name.to_ascii_uppercase().replace('-', "_"));
            text::variable(&variable, |value| settings.set(name, value))?;
        }
        Ok(settings)
    }

    pub(crate) fn check(&self) -> Result<()> {
        fn within<T>(name: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<()>
        where
            T: PartialOrd + std::fmt::Debug,
        {
            let Some(value) = value.filter(|value| !range.contains(value)) else { return Ok(()) };
            let (least, most) = range.into_inner();
            Err(error!(InvalidInput, "{name} is {value:?}; use {least:?} to {most:?}"))
        }
        let micros = Duration::from_micros;
        within("device-port", self.device_port, 1..=u8::MAX)?;
        within("service-level", self.service_level, 0..=15)?;
        within("ack-timeout", self.ack_timeout, micros(1)..=Duration::from_secs(3600))?;
        within("retries", self.retries, 0..=7)?;
        within("rnr-retries", self.rnr_retries, 0..=7)?;
        within("rnr-delay", self.rnr_delay, micros(0)..=RnrTimer::new(0).delay())?;
        within("read-depth", self.read_depth, 1..=u8::MAX)?;
        within("udp-source-port", self.udp_source_port, 0xC000..=0xFFFF)
    }

    /// The exponent of the timeout. Never 0, which would turn the timer off.
    pub(crate) fn timeout_code(&self) -> u8 {
        let Some(timeout) = self.ack_timeout else { return 16 };
        (1..31).find(|code| 4096 << code >= timeout.as_nanos()).unwrap_or(31)
    }

    /// The code of the shortest delay that is long enough. Code 0 is the longest of all.
    pub(crate) fn rnr_timer_code(&self) -> u8 {
        let wanted = self.rnr_delay.map_or(640, |delay| delay.as_micros());
        (1..32).find(|&code| RnrTimer::new(code).delay().as_micros() >= wanted).unwrap_or(0)
    }

    /// The flow label from which the kernel derives the chosen source port, by folding its 20 bits
    /// to 14 (`rdma_flow_label_to_udp_sport`). A label of 0 means no choice, so port 0xC000 takes
    /// another that folds to 0.
    pub(crate) fn flow_label(&self) -> u32 {
        match self.udp_source_port {
            None => 0,
            Some(0xC000) => 0x4001,
            Some(port) => u32::from(port & 0x3FFF),
        }
    }
}

fn parse_gid(value: &str) -> Result<GidChoice> {
    if let Ok(ip) = text::ip_address(value) {
        return Ok(GidChoice::Address(ip.into()));
    }
    if let Ok(index) = text::integer(value) {
        return Ok(GidChoice::Index(index));
    }
    // A mistyped address or index, such as 10.0.0.256 or 0x10000, must not pass for a name.
    let name = value.trim();
    let is_name = name.len() < libc::IFNAMSIZ
        && name.contains(char::is_alphabetic)
        && !name.to_ascii_lowercase().starts_with("0x")
        && !name.contains(|c: char| c.is_whitespace() || c.is_control() || "/:%,".contains(c));
    if !is_name {
        return Err(error!(
            InvalidInput,
            "{value:?} is not an IP address, the name of an interface or a GID index"
        ));
    }
    Ok(GidChoice::Interface(name.to_owned()))
}

fn parse_mtu(value: &str) -> Result<Mtu> {
    text::size(value).ok().and_then(|bytes| Mtu::new(bytes.try_into().ok()?)).ok_or_else(|| {
        error!(InvalidInput, "{value:?} is not an RDMA MTU; use 256, 512, 1024, 2048 or 4096")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> PathSettings {
        let mut settings = PathSettings::default();
        settings.set(name, value).unwrap();
        settings
    }

    #[test]
    fn every_name_sets_its_own_field_and_survives_a_merge() {
        let values = ["1", "::1", "1k", "106", "3", "0x8001", "1s", "7", "0", "1ms", "4", "50000"];
        let mut merged = PathSettings::default();
        for ((name, _), value) in PathSettings::names().zip(values) {
            let before = merged.clone();
            merged = merged.or(&with(name, value));
            assert_ne!(merged, before, "{name}");
        }
        assert!(!format!("{merged:?}").contains("None"));
    }

    #[test]
    fn a_bad_value_changes_nothing() {
        let mut settings = with("retries", "3");
        for (name, value) in [("retries", "8"), ("udp_source_port", "4791"), ("speed", "1")] {
            assert!(settings.set(name, value).is_err());
        }
        assert_eq!(settings, with("retries", "3"));
    }

    #[test]
    fn a_gid_is_an_address_an_index_or_an_interface() {
        let gid = |text| with("gid", text).gid.unwrap();
        let address = GidChoice::Address(std::net::IpAddr::from([10, 0, 0, 1]).into());
        for text in ["10.0.0.1", " 10.0.0.1\r\n", "::FFFF:10.0.0.1", "[::ffff:a00:1]"] {
            assert_eq!(gid(text), address, "{text:?}");
        }
        assert_eq!(["3", "03", "0x3"].map(gid), [3; 3].map(GidChoice::Index));
        for text in ["eth0", " bond0.100\r\n", "enP2p1s0f0np0", "br-1a2b", "100g0", "\u{a0}net1"] {
            assert_eq!(gid(text), GidChoice::Interface(text.trim().into()));
        }
        let numbers = ["", "-1", "3.0", "65536", "0x10000", "10.0.0.256", "10.0.0.1/24", "fe80::g"];
        let names = ["eth0,eth1", "eth 0", "eth0:1", "fe80::1%eth0", "sixteen-letters0", "a\0"];
        for text in numbers.into_iter().chain(names) {
            let error = PathSettings::default().set("gid", text).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{text:?} is not")), "{error}");
        }
    }

    #[test]
    fn times_round_up_to_the_next_code() {
        let timeouts = ["1us", "67ms", "68ms", "268ms"].map(|t| with("ack-timeout", t));
        assert_eq!(timeouts.map(|settings| settings.timeout_code()), [1, 14, 15, 16]);
        let delays = ["0us", "640us", "641us", "655ms"].map(|t| with("rnr-delay", t));
        assert_eq!(delays.map(|settings| settings.rnr_timer_code()), [1, 12, 13, 0]);
    }

    #[test]
    fn every_source_port_has_a_label_that_the_kernel_folds_back_to_it() {
        for port in 0xC000..=0xFFFF {
            let label =
                PathSettings { udp_source_port: Some(port), ..Default::default() }.flow_label();
            assert_ne!(label, 0);
            assert_eq!(0xC000 | ((label & 0x3FFF) ^ (label >> 14)), u32::from(port));
        }
    }
}
