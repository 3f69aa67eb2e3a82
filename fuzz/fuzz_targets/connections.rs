#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bellpull_fuzz::connections::run(bytes));
