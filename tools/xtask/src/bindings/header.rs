//! Generates the C header from the C library's source.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::oracle::packages;
use crate::tool::{self, CBINDGEN};
use crate::workspace::Workspace;

pub const PATH: &str = "bindings/c/include/bellpull.h";

/// The modules that C sees, in the order of the header.
const MODULES: &[&str] =
    &["version", "status", "engine", "memory", "peer", "operations", "reductions"];

fn generate(root: &Path) -> Result<String> {
    packages::install_debian(&["cbindgen"])?;
    let mut source = tempfile::Builder::new().suffix(".rs").tempfile()?;
    for module in MODULES {
        let text = fs::read_to_string(root.join(format!("bindings/c/src/{module}.rs")))?;
        for line in text.lines().filter(|line| !line.starts_with("//!")) {
            // Debian's cbindgen is older than this spelling.
            writeln!(source, "{}", line.replace("#[unsafe(no_mangle)]", "#[no_mangle]"))?;
        }
    }
    let config = root.join("bindings/c/cbindgen.toml");
    tool::text(CBINDGEN.command()?.arg("--config").arg(config).arg(source.path()))
}

pub fn run() -> Result<u8> {
    let root = Workspace::find()?.root;
    fs::write(root.join(PATH), generate(&root)?)?;
    Ok(0)
}

/// Fails if the committed header has drifted, in more than the spacing of cbindgen's versions.
pub fn check(root: &Path) -> Result<()> {
    let (fresh, committed) = (generate(root)?, fs::read_to_string(root.join(PATH))?);
    let words = |text: &str| text.split_whitespace().collect::<String>();
    ensure!(words(&fresh) == words(&committed), "{PATH} is out of date; run `cargo xtask header`");
    Ok(())
}
