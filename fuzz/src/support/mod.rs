//! What the targets share.

pub mod book;
pub mod envelope;
pub mod host;
mod input;
pub mod medley;
pub mod traffic;
pub mod world;

use bellpull::verbs::Region;
pub use input::Input;

/// Fills memory that nothing may write, or read.
pub const GUARD: u8 = 0xa5;

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_guarded(bytes: &[u8]) {
    assert!(bytes == vec![GUARD; bytes.len()], "guard bytes were overwritten: {bytes:x?}");
}

/// What came from outside must not be able to steer a terminal.
#[track_caller]
pub fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?} has control characters");
}
