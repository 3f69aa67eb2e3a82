//! QEMU's arguments, and the descriptors that they name.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::kernel::Kernel;
use crate::qemu::Qemu;
use crate::{Options, socket, tool};

const KERNEL_ARGUMENTS: &[&str] = &[
    // Any oops ends the run at once, since a kernel that has had one is no judge.
    "console=ttyS0 oops=panic panic=-1",
    // On a busy host, an emulated timer is too late for the check at boot.
    "no_timer_check",
    // It boots on one CPU, and session.sh starts the other just before the job. Linux patches its
    // own code while it boots and loads modules, by way of a temporary `int3`. With a thread for
    // each CPU, QEMU 7.2 can go on running its translation of that `int3` on the other CPU, and the
    // kernel then dies of an "int3" oops.
    "maxcpus=1 noreplace-smp",
    // These only save time.
    "mitigations=off nokaslr cryptomgr.notests i8042.nokbd i8042.noaux",
    "initcall_blacklist=jent_mod_init,trace_eval_init",
];

pub(crate) struct CommandLine {
    qemu: Command,
    inherited: Vec<OwnedFd>,
}

impl CommandLine {
    /// A machine with no disk and no NIC, which sees the host's files.
    pub fn new(qemu: &Qemu, kernel: &Kernel, options: &Options, initramfs: File) -> Self {
        let mut line = Self { qemu: qemu.command(), inherited: Vec::new() };
        let initramfs = line.path_of(initramfs);
        let qemu = &mut line.qemu;
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        qemu.args(["-machine", "q35,sata=off,smbus=off", "-cpu", "max", "-smp", "2", "-m", "2G"]);
        qemu.args(["-accel", if kvm_is_usable() { "kvm" } else { "tcg" }, "-nic", "none"]);

        let mut arguments = KERNEL_ARGUMENTS.to_vec();
        // Level 5 shows warnings and worse.
        arguments.push(if options.verbose { "loglevel=8" } else { "loglevel=5" });
        if options.iommu {
            // It must precede every other device. In caching mode Linux reports each new mapping,
            // which is how a card outside QEMU learns of it.
            qemu.args(["-device", "intel-iommu,caching-mode=on"]);
            arguments.push("intel_iommu=on");
        }
        qemu.arg("-kernel").arg(&kernel.image);
        qemu.args(["-initrd", &initramfs, "-append", &arguments.join(" "), "-virtfs"]);
        qemu.arg("local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap");
        qemu.args(["-device", "virtio-serial-pci,max_ports=4"]);
        line
    }

    /// The kernel's console, on which QEMU's own messages come too.
    pub fn console(&mut self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let copy = || theirs.try_clone().map(OwnedFd::from);
        self.qemu.stdout(copy()?).stderr(copy()?).args(["-serial", "chardev:console"]);
        self.chardev("console", theirs);
        Ok(ours)
    }

    /// A virtio port, which the guest finds by its name.
    pub fn port(&mut self, name: &str) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let device = format!("virtserialport,chardev={name},name={name}");
        self.chardev(name, theirs).args(["-device", &device]);
        Ok(ours)
    }

    /// A PCI card, for which QEMU will connect to the listener.
    pub fn card(&mut self) -> Result<UnixListener> {
        let (listener, file) = socket::unnamed()?;
        let path = self.path_of(file);
        self.qemu.args(socket::qemu_arguments(&path));
        Ok(listener)
    }

    /// A plain Ethernet NIC on the wire, for rxe.
    pub fn virtio_net(&mut self, mac: [u8; 6], wire: UnixDatagram) {
        let (mac, fd) = (mac.map(|byte| format!("{byte:02x}")).join(":"), self.inherit(wire));
        // On such a socket this is `-netdev dgram`, by a name that QEMU knew before 7.2.
        self.qemu.args(["-netdev", &format!("socket,id=wire,fd={fd}")]);
        self.qemu.args(["-device", &format!("virtio-net-pci,netdev=wire,mac={mac},romfile=")]);
    }

    /// Only QEMU then holds its ends of the sockets, so each hangs up when QEMU ends.
    pub fn spawn(self) -> Result<Child> {
        let Self { mut qemu, inherited } = self;
        let keep_open = move || {
            inherited.iter().try_for_each(|fd| {
                fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop).map_err(Into::into)
            })
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { qemu.pre_exec(keep_open) };
        tool::tether(&mut qemu).stdin(Stdio::null()).spawn().context("cannot start QEMU")
    }

    fn chardev(&mut self, id: &str, socket: UnixStream) -> &mut Command {
        let fd = self.inherit(socket);
        self.qemu.args(["-chardev", &format!("socket,id={id},fd={fd}")])
    }

    fn path_of(&mut self, file: File) -> String {
        format!("/proc/self/fd/{}", self.inherit(file))
    }

    fn inherit(&mut self, fd: impl Into<OwnedFd>) -> RawFd {
        let fd = fd.into();
        let number = fd.as_raw_fd();
        self.inherited.push(fd);
        number
    }
}

/// Some virtual machines have a paravirtual `/dev/kvm`, with no VMX or SVM beneath it. QEMU
/// accepts it, and a stock kernel hangs on it before its first message.
fn kvm_is_usable() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
