#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bellpull_fuzz::commands::run(bytes));
