//! The directory that stands in for `/`: the device's sysfs, its node, and the preloaded library.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use bellpull_hw_specs::ucma;
use bellpull_hw_specs::uverbs::ABI_VERSION;
use bellpull_models::{Machine, Model};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::statvfs::{FsFlags, statvfs};
use tempfile::TempDir;

use crate::wire::{CM_DEVICE_NUMBER, DEVICE_NUMBER, NODE, ROOT_VARIABLE};

/// Empty where there is no such library.
pub(crate) const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// The card's place in `/sys`, in a PCI domain that no host has.
const FUNCTION: &str = "devices/pcibe11:00/be11:00:01.0";

const DEVICE_FILES: &[&str] = &[
    "board_id",
    "fw_ver",
    "hca_type",
    "hw_rev",
    "node_desc",
    "node_guid",
    "node_type",
    "sys_image_guid",
    "device/device",
    "device/numa_node",
    "device/vendor",
    "ports/1/lid",
    "ports/1/lid_mask_count",
    "ports/1/link_layer",
    "ports/1/phys_state",
    "ports/1/rate",
    "ports/1/state",
];

/// It is private to the user, and goes when this is dropped.
#[derive(Debug)]
pub(crate) struct Root(TempDir);

impl Root {
    pub(crate) fn create(model: Model, machine: &dyn Machine) -> io::Result<Self> {
        let parent = env::temp_dir().canonicalize()?;
        let unfit = |why| io::Error::other(format!("{why}; set TMPDIR to another directory"));
        if statvfs(&parent)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(unfit("it is mounted noexec"));
        }
        if parent.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
            return Err(unfit("LD_PRELOAD cannot hold its space or colon"));
        }
        let private = fs::Permissions::from_mode(0o700);
        let mut builder = tempfile::Builder::new();
        let root = Self(builder.prefix("bellpull-").permissions(private).tempdir_in(parent)?);
        UnixAddr::new(&root.path(NODE)).map_err(|_| unfit("its name is too long for a socket"))?;
        fs::write(root.path("preload.so"), PRELOAD)?;
        root.describe(model, machine)?;
        Ok(root)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    /// Creates a device node.
    pub(crate) fn listen(&self, node: &str) -> io::Result<OwnedFd> {
        let (node, flags) = (self.path(node), SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK);
        make_room(&node)?;
        let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        socket::bind(listener.as_raw_fd(), &UnixAddr::new(&node)?)?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        Ok(listener)
    }

    /// The variables that lead a program here.
    pub(crate) fn environment(&self) -> [(&OsStr, OsString); 5] {
        // A sanitizer's runtime insists on being first, so what the user preloads stays in front.
        let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
        preload.push(if preload.is_empty() { "" } else { ":" });
        preload.push(self.path("preload.so"));
        [
            (OsStr::from_bytes(ROOT_VARIABLE.to_bytes()), self.0.path().into()),
            ("SYSFS_PATH".as_ref(), self.path("sys").into()),
            ("LD_PRELOAD".as_ref(), preload),
            // ASan wants no library before it, lest that hide `malloc`. Ours has no allocator, and
            // passes each call on to ASan's hook.
            with_default("ASAN_OPTIONS", "verify_asan_link_order=0"),
            // A doorbell's trap reads the registers, which Valgrind otherwise leaves out of date.
            with_default(
                "VALGRIND_OPTS",
                "--px-default=allregs-at-mem-access --px-file-backed=allregs-at-mem-access",
            ),
        ]
    }

    /// Writes sysfs in its real shape: the class entries link into the card's PCI directory.
    fn describe(&self, model: Model, machine: &dyn Machine) -> io::Result<()> {
        let (name, module) = match model {
            Model::Mlx5 => ("mlx5_0", "mlx5_core"),
            _ => ("bnxt_re0", "bnxt_en"),
        };
        let sys = self.path("sys");
        let function = sys.join(FUNCTION);
        let device = function.join("infiniband").join(name);
        let verbs = function.join("infiniband_verbs/uverbs0");
        let driver = sys.join("bus/pci/drivers").join(module);
        for directory in [&device, &verbs, &driver] {
            fs::create_dir_all(directory)?;
        }
        link(&function, &device.join("device"))?;
        link(&function, &verbs.join("device"))?;
        link(&driver, &function.join("driver"))?;
        link(&device, &sys.join("class/infiniband").join(name))?;
        link(&verbs, &sys.join("class/infiniband_verbs/uverbs0"))?;
        put(&sys.join("class/infiniband_verbs/abi_version"), ABI_VERSION)?;
        put(&verbs.join("abi_version"), Model::ABI_VERSION)?;
        put(&verbs.join("ibdev"), name)?;
        put(&verbs.join("dev"), format_args!("{}:{}", DEVICE_NUMBER.0, DEVICE_NUMBER.1))?;
        let cm = sys.join("class/misc/rdma_cm");
        put(&cm.join("abi_version"), ucma::ABI_VERSION)?;
        put(&cm.join("dev"), format_args!("{}:{}", CM_DEVICE_NUMBER.0, CM_DEVICE_NUMBER.1))?;

        // Copies one of the model's files, and returns whether it has it.
        let copy = |path: &str| match machine.attribute(path) {
            Ok(text) => put(&device.join(path), text).map(|()| true),
            Err(_) => Ok(false),
        };
        DEVICE_FILES.iter().try_for_each(|path| copy(path).map(drop))?;
        for index in 0.. {
            let tables = ["gids", "gid_attrs/types", "gid_attrs/ndevs", "pkeys"];
            let copied = tables.map(|table| copy(&format!("ports/1/{table}/{index}")));
            if !copied.into_iter().collect::<io::Result<Vec<_>>>()?.contains(&true) {
                break;
            }
        }

        // Without netlink, libibverbs picks a provider by this. libbnxt_re lists no Thor2 there,
        // and learns which chip it has from the kernel.
        let (vendor, part) = if model == Model::Mlx5 { (0x15b3, 0x1017) } else { (0x14e4, 0x1750) };
        let alias = format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000000bc02sc00i00");
        put(&function.join("modalias"), alias)?;
        put(&function.join("current_link_speed"), "16.0 GT/s PCIe")?;
        put(&function.join("current_link_width"), 16)
    }
}

/// A tool's variable with `options` in front, where those that the user has set override them.
fn with_default(variable: &'static str, options: &str) -> (&'static OsStr, OsString) {
    let mut value = OsString::from(format!("{options} "));
    value.push(env::var_os(variable).unwrap_or_default());
    (variable.as_ref(), value)
}

fn make_room(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn put(path: &Path, value: impl std::fmt::Display) -> io::Result<()> {
    make_room(path).and_then(|()| fs::write(path, format!("{value}\n")))
}

fn link(target: &Path, name: &Path) -> io::Result<()> {
    make_room(name).and_then(|()| symlink(target, name))
}
