//! Finds the kernel's devices in sysfs.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellpull_base::{ErrorExt, error};
use bellpull_hw_specs::uverbs::ABI_VERSION;

use super::drivers::Driver;
use crate::listing::{self, Listing};
use crate::seam::Kernel;
use crate::uverbs::bounce;
use crate::uverbs::node::Node;
use crate::verbs::{Device, DeviceKind, DeviceOptions};
use crate::{Error, ErrorKind, Result};

/// A device as sysfs describes it. Whatever could not be read is left for `open` to report.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub name: String,
    /// Its directory under `class/infiniband`.
    directory: PathBuf,
    /// Its directory under `class/infiniband_verbs`, whose name is that of the device node.
    verbs: Option<PathBuf>,
    driver: String,
}

/// The devices under `root`, in the natural order of their names.
pub(crate) fn scan(root: &Path) -> Vec<Entry> {
    let children = |class: &str| {
        fs::read_dir(root.join(class)).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    // A node's number has nothing to do with its device's name.
    let nodes: Vec<_> = children("class/infiniband_verbs")
        .filter_map(|verbs| Some((read(&verbs, "ibdev")?, verbs)))
        .collect();
    let mut entries: Vec<_> = children("class/infiniband")
        .filter_map(|directory| {
            let name = directory.file_name()?.to_str()?.to_owned();
            let verbs =
                nodes.iter().find(|(ibdev, _)| *ibdev == name).map(|(_, path)| path.clone());
            Some(Entry { driver: driver_of(&directory), name, directory, verbs })
        })
        .collect();
    entries.sort_by_key(|entry| {
        let stem = entry.name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), entry.name.len(), entry.name.clone())
    });
    entries
}

/// Devices can be renamed, so this asks who drives the hardware. A wrong answer does no harm: each
/// ioctl names its driver, and the kernel refuses another's.
fn driver_of(directory: &Path) -> String {
    let is_channel_adapter = read(directory, "node_type").is_none_or(|t| t.starts_with("1:"));
    if directory.join("parent").exists() {
        return if is_channel_adapter { "rxe" } else { "siw" }.to_owned();
    }
    let link = fs::read_link(directory.join("device/driver")).ok();
    let module = link.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
    match (module, read(directory, "device/vendor").as_deref()) {
        (Some(module), _) if module.starts_with("mlx5") => "mlx5",
        (Some(module), _) if module.starts_with("bnxt") => "bnxt_re",
        (Some(module), _) => module,
        (None, Some("0x15b3")) => "mlx5",
        (None, Some("0x14e4")) => "bnxt_re",
        (None, _) => "unknown",
    }
    .to_owned()
}

fn read(directory: &Path, file: &str) -> Option<String> {
    fs::read_to_string(directory.join(file)).ok().map(|text| text.trim().to_owned())
}

impl Entry {
    pub fn kind(&self) -> DeviceKind {
        match self.driver.as_str() {
            "rxe" | "siw" => DeviceKind::Kernel,
            _ => DeviceKind::Hardware,
        }
    }

    /// The rate in Mb/s of its fastest port.
    pub fn top_rate(&self) -> u32 {
        listing::top_rate(&self.directory)
    }

    pub fn open(&self, options: &DeviceOptions) -> Result<Device> {
        self.open_through(options, |verbs| {
            Ok(Arc::new(Node { file: open_node(verbs)?, sysfs: self.directory.clone() }))
        })
    }

    /// As [`open`](Self::open), on whatever `node` makes of the directory of the device's node.
    pub fn open_through(
        &self,
        options: &DeviceOptions,
        node: impl FnOnce(&Path) -> Result<Arc<dyn Kernel>>,
    ) -> Result<Device> {
        let verbs = self.verbs.as_deref().ok_or_else(|| self.why_no_node())?;
        let version = |directory: &Path| {
            read(directory, "abi_version").and_then(|text| text.parse::<u32>().ok()).ok_or_else(
                || error!(Unsupported, "cannot read the ABI version in {}", directory.display()),
            )
        };
        let core = version(verbs.parent().unwrap_or(verbs))?;
        if core != ABI_VERSION {
            return Err(error!(
                Unsupported,
                "the kernel's uverbs ABI is {core}, not {ABI_VERSION}"
            ));
        }
        let driver = Driver::find(&self.driver, version(verbs)?)?;
        let listing = Listing::new(&self.directory, verbs);
        let kernel = node(verbs)?;
        let opened = driver.open(kernel.clone(), options)?;
        if self.kind() == DeviceKind::Hardware {
            bounce::rule_out(&*kernel, driver.vendor.driver_id)?;
        }
        Device::listed(&self.name, self.kind(), opened, options, Some(listing))
    }

    fn why_no_node(&self) -> Error {
        let class = self.directory.ancestors().nth(2).unwrap_or(&self.directory);
        if !class.join("infiniband_verbs/abi_version").exists() {
            return error!(NotFound, "it has no uverbs node; load that with `modprobe ib_uverbs`");
        }
        error!(
            Unsupported,
            "the kernel gives it no uverbs node, so it is not for programs: a device for subnet \
             management (SMI) has none, and nor has one that is being removed"
        )
    }
}

fn open_node(verbs: &Path) -> Result<File> {
    let path = Path::new("/dev/infiniband").join(verbs.file_name().unwrap_or_default());
    let shown = path.display();
    let file = File::options().read(true).write(true).open(&path).map_err(|cause| {
        let error = Error::os(format_args!("open {shown}"), cause);
        match error.kind() {
            ErrorKind::NotFound => error.remedy("in a container, pass /dev/infiniband in"),
            ErrorKind::PermissionDenied => error.remedy(
                "check its mode, the container's device rules, and that the device is in this \
                 network namespace",
            ),
            _ => error,
        }
    })?;
    // A container can have a stale node, or another device's under this name.
    let found = file.metadata().map_err(|cause| Error::os(format_args!("stat {shown}"), cause))?;
    let number = format!("{}:{}", libc::major(found.rdev()), libc::minor(found.rdev()));
    let expected = read(verbs, "dev").unwrap_or_default();
    if !found.file_type().is_char_device() || number != expected {
        return Err(error!(NotFound, "{shown} is not character device {expected}, as sysfs says"));
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(root: &Path, path: &str, text: &str) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn add(root: &Path, name: &str, node: &str, module: &str, abi: &str) {
        put(root, "class/infiniband_verbs/abi_version", "6");
        put(root, &format!("class/infiniband_verbs/{node}/ibdev"), name);
        put(root, &format!("class/infiniband_verbs/{node}/abi_version"), abi);
        put(root, &format!("class/infiniband/{name}/device/vendor"), "0x15b3");
        let link = root.join(format!("class/infiniband/{name}/device/driver"));
        std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{module}"), link).unwrap();
    }

    #[test]
    fn tells_devices_by_their_drivers_and_says_why_they_are_unusable() {
        let tree = tempfile::tempdir().unwrap();
        let root = tree.path();
        add(root, "bnxt_re0", "uverbs9003", "bnxt_en", "8");
        add(root, "mlx5_10", "uverbs9000", "mlx4_core", "4");
        add(root, "mlx5_2", "uverbs9001", "mlx5_core", "7");
        add(root, "renamed", "uverbs9002", "mlx5_core.sf", "1");
        put(root, "class/infiniband/zeta/parent", "eth0");

        let found: Vec<_> = scan(root)
            .iter()
            .map(|entry| {
                let error = entry.open(&DeviceOptions::default()).unwrap_err();
                format!("{} {} {:?}: {error}", entry.name, entry.driver, entry.kind())
            })
            .collect();
        let expected = [
            "bnxt_re0 bnxt_re Hardware: its bnxt_re kernel module has ABI 8, and Bellpull supports",
            "mlx5_2 mlx5 Hardware: its mlx5 kernel module has ABI 7, and Bellpull supports [1]",
            "mlx5_10 mlx4_core Hardware: its driver is mlx4_core",
            "renamed mlx5 Hardware: cannot open /dev/infiniband/uverbs9002",
            "zeta rxe Kernel: the kernel gives it no uverbs node",
        ];
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            assert!(found.starts_with(expected), "{found}");
        }
    }
}
