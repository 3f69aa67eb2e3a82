//! The library's version.

use std::ffi::c_char;

/// The version of this header, as MAJOR * 1000000 + MINOR * 1000 + PATCH.
pub const BELLPULL_VERSION_NUMBER: u32 = 1000;

const _: () = {
    const fn number(digits: &str) -> u32 {
        let Ok(number) = u32::from_str_radix(digits, 10) else { panic!("cargo gives numbers") };
        number
    }
    let version = number(env!("CARGO_PKG_VERSION_MAJOR")) * 1_000_000
        + number(env!("CARGO_PKG_VERSION_MINOR")) * 1_000
        + number(env!("CARGO_PKG_VERSION_PATCH"));
    assert!(BELLPULL_VERSION_NUMBER == version, "update it, and run `cargo xtask header`");
};

/// The version of the library that is loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn bellpull_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
