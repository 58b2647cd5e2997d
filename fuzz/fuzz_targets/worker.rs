//! Any messages in the contexts that a worker reads by itself: active messages, their payloads, revocations and streams.
#![no_main]

libfuzzer_sys::fuzz_target!(|messages: Vec<(u8, u64, Vec<u8>)>| sinew::fuzzing::worker(messages));
