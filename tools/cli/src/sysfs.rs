//! What sysfs says of a card. It can be read even of one that cannot be opened.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A directory of sysfs. Whatever is missing from it or unreadable is `None`.
#[derive(Clone, Debug)]
pub struct Directory(PathBuf);

impl Directory {
    /// Where the library looks too.
    pub fn root() -> Self {
        Self(bellpull_base::os::sysfs_root())
    }

    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn text(&self, file: &str) -> Option<String> {
        let text = fs::read_to_string(self.0.join(file)).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn value<T: FromStr>(&self, file: &str) -> Option<T> {
        self.text(file)?.parse().ok()
    }

    /// The name of what a symbolic link points to.
    pub fn link(&self, file: &str) -> Option<String> {
        fs::read_link(self.0.join(file)).ok().map(|target| Self(target).name())
    }

    /// In the order of their names, with 2 before 10.
    pub fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut children: Vec<_> = entries.map(|entry| Self(entry.path())).collect();
        children.sort_by_cached_key(|child| (child.name().len(), child.name()));
        children
    }
}

/// A card's place on the PCI bus.
#[derive(Debug)]
pub struct Pci {
    pub address: String,
    pub link: Option<PciLink>,
    /// The best that the card can do.
    pub best_link: Option<PciLink>,
    pub numa_node: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct PciLink {
    pub gigatransfers: f64,
    pub lanes: u8,
}

impl Pci {
    /// `card` is a directory of `class/infiniband`.
    pub fn of(card: &Directory) -> Option<Self> {
        let device = card.join("device");
        device.text("vendor")?;
        let link = |which: &str| {
            let speed = device.text(&format!("{which}_link_speed"))?;
            // A virtual function has a speed of "Unknown", and a width of 0 or 255.
            let lanes =
                device.value(&format!("{which}_link_width")).filter(|n| (1..=32).contains(n));
            Some(PciLink { gigatransfers: speed.split(' ').next()?.parse().ok()?, lanes: lanes? })
        };
        Some(Self {
            address: card.link("device").unwrap_or_else(|| "unknown".into()),
            link: link("current"),
            best_link: link("max"),
            // It is -1 on a host with one node.
            numa_node: device.value("numa_node"),
        })
    }
}

impl fmt::Display for PciLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gigatransfers, self.lanes)
    }
}
