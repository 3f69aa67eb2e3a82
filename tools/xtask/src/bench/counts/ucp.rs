//! Checks that UCP was counted at its best.
//!
//! UCP chooses a transport and a protocol for each operation, and queues what finds no room. A
//! case that went by TCP, as a message or through a copy would flatter Bellpull.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

/// How the names of `rc_mlx5`'s posting functions start.
const POSTING: &str = "uct_rc_mlx5_base_ep_";

/// Fails unless `case` posted through exactly the intended functions of `rc_mlx5`, and queued nothing.
pub fn check_protocols(case: &str, functions: &BTreeSet<&str>) -> Result<()> {
    let intended: &[&str] = match case.trim_start_matches("stream_").trim_start_matches("idle_") {
        "put" | "signal" => &["put_short"],
        "get" | "life_get" => &["get_bcopy"],
        "add" | "life_add" => &["atomic64_fetch"],
        "put_span" | "piece" => &["put_zcopy"],
        "get_span" => &["get_zcopy"],
        "life_put" => &["put_short", "flush"],
        "flush_1" | "flush_64" => &["flush"],
        "message_send" => &["am_short_iov"],
        "message_receive" => &[],
        "mix" => &[
            "put_short",
            "put_bcopy",
            "put_zcopy",
            "get_bcopy",
            "get_zcopy",
            "atomic64_fetch",
            "atomic_cswap64",
            "flush",
        ],
        _ => bail!("no protocol is known for UCP's {case}"),
    };
    let used = BTreeSet::from_iter(functions.iter().filter_map(|name| name.strip_prefix(POSTING)));
    ensure!(
        used == BTreeSet::from_iter(intended.iter().copied()),
        "UCP's {case} posted by {used:?} of rc_mlx5, and not by {intended:?}"
    );
    let detours = ["tcp", "pending", "mpool_grow", "rcache"];
    match functions.iter().find(|name| detours.iter().any(|detour| name.contains(detour))) {
        Some(name) => bail!("UCP's {case} made a detour through {name}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_a_message_or_a_queued_request_is_refused() {
        let passes = |case, functions: &[&str]| {
            check_protocols(case, &functions.iter().copied().collect()).is_ok()
        };
        let zero_copy = "uct_rc_mlx5_base_ep_put_zcopy";
        assert!(passes("idle_put_span", &["ucp_put_nbx", zero_copy]));
        assert!(!passes("idle_put_span", &[zero_copy, "uct_rc_mlx5_base_ep_put_bcopy"]));
        assert!(!passes("idle_put_span", &[zero_copy, "uct_rc_ep_pending_add"]));
        assert!(!passes("stream_add", &["uct_rc_mlx5_base_ep_am_bcopy"]));
        assert!(!passes("stream_put", &["uct_tcp_ep_am_short"]));
    }
}
