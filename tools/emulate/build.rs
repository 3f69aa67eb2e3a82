//! Compiles the preloaded library, so that the crate can carry it as bytes.
//!
//! `cargo install` installs no shared library, and stable cargo lets no crate depend on one. The
//! library therefore needs nothing but `core`, and one call of the compiler builds it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=preload");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let library = PathBuf::from(variable("OUT_DIR")).join("preload.so");
    if variable("CARGO_CFG_TARGET_ARCH") != "x86_64" || variable("CARGO_CFG_TARGET_ENV") != "gnu" {
        return std::fs::write(library, []).expect("OUT_DIR is writable");
    }

    // The user's flags stay out: a sanitizer or a static runtime would not suit other programs.
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["preload/lib.rs", "--crate-name=bellpull_preload", "--crate-type=cdylib"]);
    rustc.args(["--edition=2024", "-Cpanic=abort", "-Copt-level=2", "-Clto", "-Cstrip=debuginfo"]);
    // A thread that is cancelled in `write` or `open` unwinds through a hook.
    rustc.arg("-Cforce-unwind-tables");
    rustc.args(["--target", &variable("TARGET"), "-o"]).arg(library);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.status().expect("the compiler starts");
    assert!(status.success(), "the preloaded library did not compile");
}
