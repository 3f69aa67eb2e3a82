//! The engine is written on the public verbs API, as any other program could be.

use std::fs;
use std::path::{Path, PathBuf};

/// The Rust files under a folder of the workspace that contain `text`, relative to that folder.
fn files_with(folder: &str, text: &str) -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
    let (mut paths, mut found) = (vec![root.clone()], Vec::new());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if fs::read_to_string(&path).unwrap().contains(text) {
            found.push(path.strip_prefix(&root).unwrap().to_owned());
        }
    }
    found.sort();
    found
}

#[test]
fn only_the_modules_that_re_export_the_providers_name_them() {
    assert_eq!(
        files_with("engine/src", "bellpull_providers"),
        ["decode.rs", "verbs.rs"].map(Path::new)
    );
}

/// A hidden method on an exported type would be a way round the test above.
#[test]
fn the_providers_hide_items_only_at_their_root() {
    assert_eq!(files_with("providers/src", "doc(hidden)"), [Path::new("lib.rs")]);
}

/// Any user can call a hidden method. The engine's root hides whole modules, each behind a `cfg`,
/// and the members of `Outcome` seal that trait.
#[test]
fn the_engine_hides_no_method() {
    let hiding = files_with("engine/src", "doc(hidden)");
    assert_eq!(hiding, ["lib.rs", "worker/outcome.rs"].map(Path::new));
}
