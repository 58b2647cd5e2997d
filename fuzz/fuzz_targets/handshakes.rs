//! What anyone may say to a listener, what a listener may answer, a request to join, and a packed key.
#![no_main]

use sinew_core::access::Key;
use sinew_core::connection::{Handshake, Heard};
use sinew_core::wire::{Address, Greeting, MAX_HANDSHAKE, Offer, Purpose, SEALED, seal, unseal};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(key) = Key::from_bytes(bytes) {
        assert_eq!(key.to_bytes(), bytes);
    }
    if let Ok(address) = Address::parse(bytes) {
        let mut again = Vec::new();
        address.write(&mut again);
        assert_eq!(again, bytes);
    }
    assert!(unseal(b"secret", Purpose::Join, [1; 16], &mut bytes.to_vec()).is_none());
    let mut sealed = [&[0; SEALED], bytes].concat();
    seal(b"secret", Purpose::Join, [1; 16], [2; 16], &mut sealed);
    assert_eq!(unseal(b"secret", Purpose::Join, [1; 16], &mut sealed), Some(([2; 16], bytes)));
    if let Ok(missing) = Greeting::missing(bytes) {
        assert!(
            bytes.len() + missing <= MAX_HANDSHAKE,
            "a listener would keep more than one message"
        );
    }
    if let Ok(offer) = Offer::parse(bytes) {
        let mut again = Vec::new();
        offer.write(&mut again);
        assert_eq!(again, bytes);
    }
    for mut state in
        [Handshake::Calling, Handshake::Challenging([1; 16]), Handshake::Requested([1; 16])]
    {
        let mut message = bytes.to_vec();
        assert!(!matches!(state.hear(&mut message, |_| b"secret"), Ok(Heard::Offer(..))));
    }
});
