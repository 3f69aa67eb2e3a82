#![no_main]

use bellpull_fuzz::session::{self, Side};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| session::run(Side::Server, bytes));
