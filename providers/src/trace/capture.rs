//! Names the file in which a software device records its packets.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use bellpull_base::ErrorExt;

use crate::{Error, Result};

/// Creates the first of `name.pcap`, `name-2.pcap` and so on that does not exist. Every device of
/// every process that inherits the setting thus has its own file, and none is overwritten.
pub(crate) fn claim_capture(wanted: &Path) -> Result<PathBuf> {
    let kind = wanted.metadata().map(|metadata| metadata.file_type());
    if kind.is_ok_and(|kind| kind.is_fifo() || kind.is_char_device() || kind.is_dir()) {
        return Ok(wanted.into());
    }
    let (mut path, mut number) = (wanted.to_owned(), 1);
    loop {
        match File::create_new(&path) {
            Ok(_) => return Ok(path),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(cause) => {
                return Err(Error::os(
                    format_args!("create the capture {}", path.display()),
                    cause,
                ));
            }
        }
        let mut name = wanted.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{number}"));
        name.extend(wanted.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
        path.set_file_name(name);
    }
}
