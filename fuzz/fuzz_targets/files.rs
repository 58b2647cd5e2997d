//! The file of settings and the tuning profile.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sinew::fuzzing::files(bytes));
