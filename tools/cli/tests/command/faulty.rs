//! A server whose memory is wrong, for the checks to catch.

use std::num::NonZeroUsize;

use bellpull::verbs::Region;
use bellpull::{Access, Engine, EngineOptions, Grant, Server};
use bellpull_tests::Outcome;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

const LEN: usize = 2 << 20;
/// The bytes at this offset are also those at twice the offset, as with a stuck address line.
pub const FAULT: usize = 64 << 10;

pub fn serve() -> Outcome<(Server, Grant)> {
    let file = tempfile::tempfile()?;
    file.set_len(LEN as u64)?;
    let (rights, shared) = (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED);
    let [len, fault] = [LEN, FAULT].map(|len| NonZeroUsize::new(len).unwrap());
    // SAFETY: the second mapping replaces part of the first, which is new, is reached only through
    // the region, and is never unmapped.
    let region = unsafe {
        let start = mmap(None, len, rights, shared, &file, 0)?;
        let alias = start.addr().checked_add(2 * FAULT);
        mmap(alias, fault, rights, shared | MapFlags::MAP_FIXED, &file, FAULT as i64)?;
        Region::from_raw_parts(start.as_ptr().cast(), LEN, ())
    };
    let engine = Engine::open(&EngineOptions::device("soft"))?;
    let grant = engine.register(region)?.grant(.., Access::READ | Access::WRITE)?;
    grant.publish("bytes")?;
    Ok((engine.listen("127.0.0.1:0")?.serve()?, grant))
}
