//! Programs that a task needs from the host.

pub use bellpull_vm::tool::{APT_GET, BUSYBOX, MODPROBE, RDMA, Tool, output, search_path, text};

pub const AARCH64_ADDR2LINE: Tool =
    Tool { program: "aarch64-linux-gnu-addr2line", package: "binutils-aarch64-linux-gnu" };
pub const AARCH64_CC: Tool =
    Tool { program: "aarch64-linux-gnu-gcc", package: "gcc-aarch64-linux-gnu" };
pub const AARCH64_OBJDUMP: Tool =
    Tool { program: "aarch64-linux-gnu-objdump", package: "binutils-aarch64-linux-gnu" };
pub const ADDR2LINE: Tool = Tool { program: "addr2line", package: "binutils" };
pub const CC: Tool = Tool { program: "cc", package: "gcc" };
pub const CBINDGEN: Tool = Tool { program: "cbindgen", package: "cbindgen" };
pub const DPKG_QUERY: Tool = Tool { program: "dpkg-query", package: "dpkg" };
pub const IP: Tool = Tool { program: "ip", package: "iproute2" };
pub const MPICC: Tool = Tool { program: "mpicc", package: "libopenmpi-dev" };
pub const MPIRUN: Tool = Tool { program: "mpirun", package: "openmpi-bin" };
pub const OBJDUMP: Tool = Tool { program: "objdump", package: "binutils" };
pub const QEMU_AARCH64: Tool = Tool { program: "qemu-aarch64", package: "qemu-user" };
pub const TC: Tool = Tool { program: "tc", package: "iproute2" };
pub const TSHARK: Tool = Tool { program: "tshark", package: "tshark" };
pub const UNSHARE: Tool = Tool { program: "unshare", package: "util-linux" };
pub const VALGRIND: Tool = Tool { program: "valgrind", package: "valgrind" };
