//! What a launcher, its store, rank 0 or a caller of rank 0 may say at start-up.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sinew::fuzzing::launchers(bytes));
