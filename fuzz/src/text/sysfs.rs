//! sysfs. The input gives what files hold, and never their names.

use std::io;
use std::sync::Arc;
use std::{env, fs, process};

use bellpull::verbs::{CqOptions, QpOptions};
use bellpull_hw_specs::uverbs::{IoctlHdr, method, object};
use bellpull_providers::fuzzing::discover;
use bellpull_providers::seam::{Kernel, Observer, Protection};
use memmap2::MmapRaw;
use zerocopy::FromBytes;

use crate::support::Input;
use crate::support::world::{self, HOME, MODELS};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "card", "1: CA", "4: RNIC", "0x15b3", "0x14e4", "231:192", "4294967296", "\n", "é", "0xffff",
    "0x8001", "RoCE v2", "IB/RoCE v1", "fe80:0000:0000:0000:", "0000:0000:0000:0000", ":ffff:",
];

/// With what each holds on a real host. No host has a node of this name.
const FILES: [(&str, &str); 7] = [
    ("infiniband_verbs/abi_version", "6"),
    ("infiniband_verbs/no-node/abi_version", "1"),
    ("infiniband_verbs/no-node/ibdev", "card"),
    ("infiniband_verbs/no-node/dev", "231:192"),
    ("infiniband/card/node_type", "1: CA"),
    ("infiniband/card/device/vendor", "0x15b3"),
    ("infiniband/card/parent", "eth0"),
];

/// A device is listed however broken its files are, and says why it cannot be opened.
pub fn devices(input: &mut Input<'_>) {
    let root = env::temp_dir().join(format!("bellpull-fuzz-{}", process::id()));
    for (name, honest) in FILES {
        let path = root.join("class").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match input.below(4) {
            0 => fs::write(path, honest).unwrap(),
            1 => fs::write(path, input.text(WORDS)).unwrap(),
            2 => fs::write(path, input.bytes(16)).unwrap(),
            _ => {}
        }
    }
    let found = discover(&root);
    fs::remove_dir_all(root).unwrap();
    assert!(matches!(&found[..], [(name, Some(_))] if name == "card"), "{found:?}");
}

/// A kernel from before Linux 5.10, whose tables can be read only from sysfs.
#[derive(Debug)]
struct Old {
    node: Arc<dyn Kernel>,
    /// Files, by the ends of their paths.
    overrides: Vec<(&'static str, String)>,
}

// SAFETY: it passes each command on as it is, or refuses it.
unsafe impl Kernel for Old {
    fn attribute(&self, path: &str) -> io::Result<String> {
        let found = self.overrides.iter().find(|(end, _)| path.ends_with(end));
        found.map_or_else(|| self.node.attribute(path), |(_, text)| Ok(text.clone()))
    }

    unsafe fn ioctl(&self, message: &mut [u8]) -> io::Result<()> {
        let (header, _) = IoctlHdr::read_from_prefix(message).unwrap();
        if (header.object_id, header.method_id) == (object::DEVICE, method::QUERY_GID_TABLE) {
            return Err(io::Error::from_raw_os_error(libc::EPROTONOSUPPORT));
        }
        // SAFETY: the caller's promise.
        unsafe { self.node.ioctl(message) }
    }

    fn map(&self, offset: u64, len: usize, protection: Protection) -> io::Result<MmapRaw> {
        self.node.map(offset, len, protection)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.node.observer()
    }
}

/// A bad entry of a table is left out or reported, and hides no other.
pub fn tables(input: &mut Input<'_>) {
    let mut overrides = Vec::new();
    while input.more() {
        let file = input.pick(&["gids/0", "gids/2", "types/0", "types/2", "pkeys/0", "fw_ver"]);
        overrides.push((file, input.text(WORDS)));
    }
    let has_keys = overrides.iter().all(|(file, _)| *file != "pkeys/0");
    world::run(0, |_| {
        let node = world::start_model(MODELS[0], world::address(HOME, 0)).open().unwrap();
        let device = world::provide(MODELS[0].0, Arc::new(Old { node, overrides }));
        let gids = device.gids(1).unwrap();
        assert!(gids.iter().all(|entry| entry.gid.octets() != [0; 16]));
        assert!(gids.iter().any(|entry| (entry.index, entry.gid.ip()) == (3, HOME)));

        let mut options = QpOptions::default();
        options.path_settings.partition_key = Some(0xffff);
        let mut cq = device.create_cq(&CqOptions::with_depth(256)).unwrap();
        let created = cq.create_qp(&device.create_pd().unwrap(), &options);
        assert!(created.is_ok() || !has_keys, "{created:?}");
    });
}
