//! Finds out, before it runs, whether a program will take a preloaded library.
//!
//! One that does not would run on and find no device, or worse, the host's.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::unistd::{AccessFlags, access};

/// Whatever cannot be found or read is left for `exec` to report.
pub(crate) fn check(program: &OsStr) -> io::Result<()> {
    let flaw = locate(program).and_then(|path| flaw(&File::open(path).ok()?));
    flaw.map_or(Ok(()), |flaw| {
        let problem = format!("{} {flaw}, so no library can be preloaded", program.display());
        Err(io::Error::new(io::ErrorKind::Unsupported, problem))
    })
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let runs = |path: &Path| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    env::split_paths(&env::var_os("PATH")?).map(|it| it.join(program)).find(|path| runs(path))
}

fn flaw(file: &File) -> Option<&'static str> {
    let number = |offset: u64, len: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..len], offset).ok().map(|()| u64::from_le_bytes(bytes))
    };
    // A script is left to its interpreter.
    number(0, 4).filter(|&magic| magic == u32::from_le_bytes(*b"\x7fELF").into())?;
    if (number(4, 1)?, number(18, 2)?) != (libc::ELFCLASS64.into(), libc::EM_X86_64.into()) {
        return Some("is not an x86-64 program");
    }
    let (table, stride, count) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let mut segments = (0..count).map(|index| table.saturating_add(index * stride));
    let Some(interpreter) = segments.find(|&at| number(at, 4) == Some(libc::PT_INTERP.into()))
    else {
        return Some("is statically linked");
    };
    let mut name = vec![0; number(interpreter + 32, 8)?.min(4096) as usize];
    file.read_exact_at(&mut name, number(interpreter + 8, 8)?).ok()?;
    if String::from_utf8_lossy(&name).contains("ld-musl") {
        return Some("is linked against musl, not glibc");
    }

    let status = file.metadata().ok()?;
    // SAFETY: neither call has a precondition.
    let (user, group) = unsafe { (libc::getuid(), libc::getgid()) };
    let changes = |bit, from, to| status.mode() & bit != 0 && from != to;
    (changes(libc::S_ISUID, user, status.uid()) || changes(libc::S_ISGID, group, status.gid()))
        .then_some("changes its user or group")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    proptest::proptest! {
        #[test]
        fn a_damaged_header_is_judged_without_a_panic(changes: Vec<(u16, u8)>, len in 0..1024_usize) {
            let mut start = vec![0; 1024];
            File::open("/proc/self/exe").unwrap().read_exact_at(&mut start, 0).unwrap();
            for (at, byte) in changes {
                start[4 + usize::from(at) % 200] = byte;
            }
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&start[..len]).unwrap();
            assert!(flaw(&file).is_none() || len >= 20);
        }
    }
}
