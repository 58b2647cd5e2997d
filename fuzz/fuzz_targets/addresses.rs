//! Greetings, address tables and addresses. Whatever is read must be written back the same.
#![no_main]

use sinew_core::wire::{Address, Greeting};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(greeting) = Greeting::parse(bytes) {
        assert_eq!(Greeting::parse(&greeting.to_bytes()), Ok(greeting));
    }
    for entry in Address::split(bytes) {
        if let Ok(address) = Address::parse(entry) {
            let mut written = Vec::new();
            address.write(&mut written);
            assert!(written == entry && entry.len() <= Address::MAX);
        }
    }
});
