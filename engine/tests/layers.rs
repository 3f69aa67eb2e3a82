//! The engine's modules import in one direction only.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The top-level modules, from the bottom up. A module may import only from the rows before its
/// own, so there can be no cycle. Unit tests may import anything.
const LAYERS: &[&[&str]] = &[
    // Plain types, and the layer beneath the engine.
    &["decode", "peer_id", "scalar", "verbs", "weak_map"],
    &["holders", "options"],
    // The formats, and the rules of messages.
    &["messages", "wire"],
    // Queue pairs with no TCP, and the control protocol with no socket.
    &["location", "session", "transport"],
    // The engine's thread and its sockets.
    &["control"],
    &["share"],
    &["import"],
    // The engine, and what is made from it.
    &["engine"],
    &["listener", "memory"],
    &["pool", "worker"],
    // The operations, and what is built on them.
    &["peer"],
    &["server", "tokio"],
    &["team"],
    &["fuzzing", "internal"],
];

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

/// A file's code, without its comments and the test module at its end.
fn code(source: &str) -> String {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    Vec::from_iter(source.lines().map(|line| line.split("//").next().unwrap())).join("\n")
}

fn first_name(path: &str) -> &str {
    let path = path.trim_start();
    &path[..path.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(path.len())]
}

/// The first name of a path, or of each path in a group such as `{a, b::{c, d}}`.
fn heads(tree: &str) -> Vec<&str> {
    if !tree.starts_with('{') {
        return vec![first_name(tree)];
    }
    let (mut depth, mut heads) = (0, Vec::new());
    for (at, c) in tree.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => heads.push(first_name(&tree[at + 1..])),
            _ => {}
        }
    }
    heads
}

/// The items of the crate's root that `code` names, in `use` lines or anywhere else. The code is in
/// a module `depth` levels below the root.
fn root_items(code: &str, depth: usize) -> Vec<&str> {
    let after = |prefix: &str| Vec::from_iter(code.split(prefix).skip(1).flat_map(heads));
    [after("crate::"), after(&"super::".repeat(depth))].concat()
}

/// The module of each item that the root re-exports, such as `worker` for `Worker`.
fn homes(root: &str) -> BTreeMap<&str, &str> {
    let paths = root.split("use ").skip(1).filter_map(|path| path.split_once("::"));
    paths.flat_map(|(module, items)| heads(items).into_iter().map(move |it| (it, module))).collect()
}

/// What is wrong with the imports of the file at `path`, which is relative to `src`.
fn faults(path: &Path, source: &str, homes: &BTreeMap<&str, &str>) -> Vec<String> {
    let stem = path.with_extension("");
    let modules =
        Vec::from_iter(stem.iter().filter_map(|it| it.to_str()).filter(|&it| it != "mod"));
    let (module, path, code) = (modules[0], path.display(), code(source));
    if module == "lib" || modules.iter().any(|it| ["tests", "interleavings"].contains(it)) {
        return Vec::new();
    }
    let Some(own) = layer(module) else { return vec![format!("{module} is not in LAYERS")] };
    let imports = root_items(&code, modules.len()).into_iter();
    (imports.map(|item| (item, *homes.get(item).unwrap_or(&item))))
        .filter(|&(_, home)| home != module && layer(home).is_some_and(|theirs| theirs >= own))
        .map(|(item, home)| format!("{path} imports {item}, and {home} is not below {module}"))
        .collect()
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn imports_run_downwards() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = code(&fs::read_to_string(src.join("lib.rs")).unwrap());
    let homes = homes(&root);
    assert_eq!(homes.get("Worker"), Some(&"worker"));
    let faults = Vec::from_iter(files(&src).iter().flat_map(|file| {
        faults(file.strip_prefix(&src).unwrap(), &fs::read_to_string(file).unwrap(), &homes)
    }));
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn each_way_to_import_upwards_is_found() {
    let homes = homes("pub use worker::{Event, Worker};\npub use bellpull_base::Error;");
    let count = |path: &str, source: &str| faults(Path::new(path), source, &homes).len();
    for source in [
        "use crate::worker::Link;",
        "use crate::{\n    Error,\n    Worker,\n};",
        "use crate::{wire::{Frame, Key}, control::Channel};",
        "use super::super::Event;",
        "use crate::transport::Lane;",
        "fn f() { crate::engine::g() }",
    ] {
        assert_eq!(count("session/auth.rs", source), 1, "{source}");
    }
    assert_eq!(count("session/mod.rs", "use super::Event;"), 1);
    assert_eq!(count("unlisted.rs", ""), 1);
    let allowed = "use super::Event;\nuse crate::{Error, wire::Key};\n/// [`crate::Worker`]";
    assert_eq!(count("session/auth.rs", allowed), 0);
}
