//! The cost of an operation among 100,000 keys, names or pool allocations, against that among 1,000.

use anyhow::Result;

use super::row::Target;
use super::runner::Bench;
use super::timed::Timed;

/// A cost that grew with the number would be 100 times as much. A flat one still grows somewhat,
/// since the tables of 100,000 no longer fit in the CPU's caches.
const FLAT: Target = Target::Share(3.0);

/// Each case as the program reports it, and its row's name.
const CASES: [(&str, &str); 17] = [
    ("key_grant", "keys: grant"),
    ("key_revoke", "keys: revoke"),
    ("key_unpack", "keys: unpack"),
    ("key_drop", "keys: drop"),
    ("mapped_grant", "shared keys: grant"),
    ("mapped_revoke", "shared keys: revoke a mapped one"),
    ("mapped_unpack", "shared keys: unpack and map"),
    ("mapped_drop", "shared keys: drop a mapped one"),
    ("name_publish", "names: publish"),
    ("name_move", "names: move"),
    ("name_look_up", "names: look up"),
    ("pool_allocate", "allocations: allocate"),
    ("pool_export", "allocations: export"),
    ("pool_open", "allocations: open"),
    ("pool_register", "allocations: register"),
    ("pool_drop", "allocations: drop an opened one"),
    ("pool_free", "allocations: free"),
];

pub fn rows(bench: &Bench) -> Result<Vec<Timed>> {
    let commands = ["100000", "1000"].map(|live| bench.command(&bench.ours(), &["limits", live]));
    let [many, few] = bench.interleave(commands)?;
    let row = |&(case, name): &(&str, &str)| {
        Ok(Timed::new(
            format!("100,000 {name}"),
            (&many.get(case)?, &few.get(case)?),
            "1,000",
            FLAT,
        ))
    };
    CASES.iter().map(row).collect()
}
