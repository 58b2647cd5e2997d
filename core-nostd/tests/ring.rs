//! The ring, on one thread. `loom.rs` has the orderings.
#![cfg(not(loom))]

use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::ring::{Geometry, Inline, Reader, Ring};
use sinew_core::wire::Header;
use std::collections::VecDeque;
use zerocopy::{Immutable, IntoBytes};

#[derive(IntoBytes, Immutable)]
#[repr(transparent)]
struct Number(u64);

impl Header for Number {}

fn whole(front: &[u8], back: Foreign<'_>) -> Vec<u8> {
    let mut packet = front.to_vec();
    packet.resize(front.len() + back.len(), 0);
    back.read(&mut packet[front.len()..]);
    packet
}

#[test]
fn packets_of_every_length_come_out_as_they_went_in() {
    let (mut memory, mut rng) = (Inline::<8, 1024>::default(), fastrand::Rng::with_seed(1));
    let ((mut writer, mut reader), mut expected) = (memory.split(), VecDeque::new());
    for number in 0..200_000u64 {
        let mut payload = vec![0; rng.usize(..=256) >> rng.u8(..4)];
        rng.fill(&mut payload);
        // SAFETY: it outlives the push.
        let cursor = unsafe { SendBuffer::new(payload.as_ptr(), payload.len()) };
        let is_pushed = match number % 3 {
            0 => writer.push_streamed(&Number(number), cursor),
            _ => writer.push(&Number(number), &payload, rng.bool()),
        };
        if is_pushed {
            expected.push_back([number.as_bytes(), &payload].concat());
        } else {
            assert!(!expected.is_empty(), "a drained ring takes any packet");
        }
        while rng.bool() {
            let due = expected.pop_front();
            assert_eq!(
                reader.pop(|front, back| Some(whole(front, back)) == due),
                Ok(due.is_some())
            );
            let _ = reader.release();
        }
    }
}

#[test]
fn a_scribbled_ring_is_never_read_outside_its_memory() {
    #[repr(C, align(128))]
    struct Memory([u64; 1024]);
    let (geometry, mut rng, mut refused) =
        (Geometry::new(8, 1024).unwrap(), fastrand::Rng::with_seed(2), 0);
    let cells = (geometry.size() - 1024 - 8 * 64) / 8;
    for _ in 0..2000 {
        // Everything past the ring is 0xff, and nothing inside its data area is.
        let mut memory = Memory([u64::MAX; 1024]);
        memory.0[..geometry.size() / 8].fill(0);
        for cell in 0..8 {
            memory.0[cells + 8 * cell] =
                (cell as u64 + 1) | rng.u64(..60) << 32 | rng.u64(..280) << 40;
        }
        // SAFETY: it is aligned and long enough, and only the reader touches it.
        let mut reader =
            Reader::new(unsafe { Ring::from_raw(memory.0.as_mut_ptr().cast(), geometry) });
        for _ in 0..8 {
            let popped = reader.pop(|front, back| !whole(front, back).contains(&0xff));
            assert_ne!(popped, Ok(false));
            refused += usize::from(popped.is_err());
        }
    }
    assert!(refused > 0);
}
