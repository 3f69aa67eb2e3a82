//! Which devices to test.

use std::env;

use bellpull::verbs::{self, DeviceKind};

/// The names in `BELLPULL_TEST_DEVICES`, whether or not they exist, so that a missing one fails.
/// Without it: `soft`, every model, and those of the kernel's devices that are usable.
pub fn devices() -> Vec<String> {
    if let Ok(list) = env::var("BELLPULL_TEST_DEVICES") {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names: Vec<_> = names.map(String::from).collect();
        assert!(!names.is_empty(), "BELLPULL_TEST_DEVICES names no device");
        return names;
    }
    let mut names = Vec::new();
    for device in verbs::devices(&verbs::DeviceOptions::default()).expect("the settings are valid")
    {
        match (device.kind, device.unusable) {
            (DeviceKind::Hardware | DeviceKind::Kernel, Some(why)) => {
                eprintln!("NOT TESTING {}: {why}", device.name);
            }
            _ => names.push(device.name),
        }
    }
    names
}

/// Whether this is the guest of `cargo xtask guest`, which has all that any case needs.
pub fn in_guest() -> bool {
    env::var_os("BELLPULL_TEST_GUEST").is_some()
}

/// Whether the CPU is emulated, there or by `cargo xtask aarch64`. Cases then do less, and allow
/// more time.
pub fn is_emulated() -> bool {
    in_guest() || env::var_os("BELLPULL_TEST_EMULATED").is_some()
}
