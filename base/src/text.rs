//! Numbers, sizes, times and addresses as people type them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::{ErrorExt, Result, error};

/// Parses an environment variable. One that is unset or blank is `None`.
pub fn variable<T>(name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    let value = value.to_str().ok_or_else(|| error!(InvalidInput, "{name} is not UTF-8"))?.trim();
    if value.is_empty() {
        return Ok(None);
    }
    parse(value).map(Some).map_err(|error| error.about(name))
}

/// A whole number that fits `T`: `4096`, `1_000` or `0x1000`.
pub fn integer<T: TryFrom<u64>>(text: &str) -> Result<T> {
    let digits = text.trim().to_ascii_lowercase().replace('_', "");
    let parsed = match digits.strip_prefix("0x") {
        Some(hex) if !hex.starts_with('+') => u64::from_str_radix(hex, 16),
        _ => digits.parse(),
    };
    let too_large = || error!(InvalidInput, "{text:?} is too large");
    match parsed {
        Ok(value) => T::try_from(value).map_err(|_| too_large()),
        Err(cause) if *cause.kind() == std::num::IntErrorKind::PosOverflow => Err(too_large()),
        Err(_) => Err(error!(InvalidInput, "{text:?} is not a whole number such as 12 or 0x1f")),
    }
}

/// A count of bytes: `4096`, `0x1000`, `4k`, `4 KiB` or `1.5GiB`. A bare `k`, `M`, `G` or `T` is
/// binary like `KiB`; `kB`, `MB`, `GB` and `TB` are decimal.
pub fn size(text: &str) -> Result<u64> {
    if text.trim().to_ascii_lowercase().starts_with("0x") {
        return integer(text);
    }
    let unit = |unit: &str| {
        let power = |letter: &str| ["k", "m", "g", "t"].iter().position(|name| *name == letter);
        match unit.split_at_checked(1) {
            None if unit.is_empty() => Some(1),
            Some(("b", "" | "yte" | "ytes")) => Some(1),
            Some((letter, "" | "i" | "ib")) => Some(1024u64.pow(power(letter)? as u32 + 1)),
            Some((letter, "b")) => Some(1000u64.pow(power(letter)? as u32 + 1)),
            _ => None,
        }
    };
    scaled(text, unit).ok_or_else(|| {
        error!(InvalidInput, "{text:?} is not a whole number of bytes such as 4096, 64MiB or 0x100")
    })
}

/// A time with its unit: `5s`, `250 ms`, `0.5s`, `10us` or `2min`.
pub fn duration(text: &str) -> Result<Duration> {
    let unit = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60_000_000_000),
        "h" | "hour" | "hours" => Some(3_600_000_000_000),
        _ => None,
    };
    scaled(text, unit)
        .map(Duration::from_nanos)
        .ok_or_else(|| error!(InvalidInput, "{text:?} is not a time such as 5s, 250ms or 10us"))
}

/// A decimal number times its unit, if that is whole and fits.
fn scaled(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, name) = text.split_at(digits);
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    let mantissa: u128 = format!("{whole}{decimals}").parse().ok()?;
    let divisor = 10u128.checked_pow(decimals.len().try_into().ok()?)?;
    // With nothing to scale it, the point in 1.000 may be someone's way to write a thousand.
    let unit = unit(name.trim()).filter(|&unit| unit > 1 || decimals.len() != 3)?;
    let product = mantissa.checked_mul(unit.into())?;
    product.is_multiple_of(divisor).then(|| (product / divisor).try_into().ok())?
}

/// A share of a whole: `0.05` or `5%`.
pub fn fraction(text: &str) -> Result<f64> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |n| (n, 100.0));
    let value = number.trim().parse::<f64>().map(|number| number / whole);
    value.ok().filter(|value| (0.0..=1.0).contains(value)).ok_or_else(|| {
        error!(InvalidInput, "{text:?} is not a fraction from 0 to 1 such as 0.05 or 5%")
    })
}

/// Yes or no.
pub fn switch(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "yes" | "true" | "on" => Ok(true),
        "0" | "no" | "false" | "off" => Ok(false),
        _ => Err(error!(InvalidInput, "{text:?} is neither 1 nor 0")),
    }
}

/// An IP address, with or without brackets.
pub fn ip_address(text: &str) -> Result<IpAddr> {
    let bare = text.trim();
    let bare = bare.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(bare);
    bare.parse().map_err(|_| error!(InvalidInput, "{text:?} is not an IP address"))
}

/// An IP address and a port, which is 0 if left out.
pub fn socket_address(text: &str) -> Result<SocketAddr> {
    text.trim().parse().or_else(|_| ip_address(text).map(|ip| SocketAddr::new(ip, 0))).map_err(
        |_| error!(InvalidInput, "{text:?} is not an address such as 10.0.0.1 or [::1]:4791"),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes() {
        for text in ["4096", " 4_096 ", "0x1000", "0X1000", "4k", "4K", "4 KiB", "4Ki", "4096 B"] {
            assert_eq!(size(text).unwrap(), 4096, "{text}");
        }
        assert_eq!(size("50MB").unwrap(), 50_000_000);
        assert_eq!(size("1.5GiB").unwrap(), 3 << 29);
        assert_eq!(size("0x1b").unwrap(), 27);
        for text in [
            "",
            "k",
            ".",
            "-1",
            "1.5",
            "1..5k",
            "4 kk",
            "1,000",
            "1.000",
            "4é",
            "16777216TiB",
            "0x",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_fractions_and_addresses() {
        assert_eq!(duration("0.25 s").unwrap(), Duration::from_millis(250));
        assert_eq!(duration("10µs").unwrap(), Duration::from_micros(10));
        assert_eq!(duration("1.5h").unwrap(), duration("90 minutes").unwrap());
        assert!(duration("14").is_err(), "a bare number could be seconds or a verbs exponent");
        assert_eq!((fraction("5%").unwrap(), fraction("0.05").unwrap()), (0.05, 0.05));
        assert!(fraction("5").is_err() && fraction("NaN").is_err());
        assert_eq!(socket_address("[::1]").unwrap().to_string(), "[::1]:0");
        assert_eq!(socket_address("10.0.0.1:4791").unwrap().port(), 4791);
        assert!(integer::<u8>("256").unwrap_err().to_string().contains("too large"));
    }

    proptest! {
        #[test]
        fn any_number_reads_back_and_no_text_panics(n: u64, text in "[0-9._ ]{0,45}\\PC{0,3}") {
            prop_assert_eq!(size(&n.to_string()).unwrap(), n);
            prop_assert_eq!(integer::<u64>(&format!("{n:#x}")).unwrap(), n);
            prop_assert!(size(&text).is_err() || duration(&text).is_err() || text.contains(['m', 'M']));
        }
    }
}
