//! The order in which a card may see what ringing a doorbell writes.
#![cfg(loom)]

use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, Ordering::*, fence};
use sinew_hw::mlx5::{Doorbell, Record, Register};

#[derive(Default)]
struct Memory {
    entries: [AtomicU64; 2],
    record: Record,
    register: [Register; 16],
}

/// Posts two entries, the second of two blocks, while a card looks at the register or the record.
fn post_beside(half: usize, card: fn(&Memory)) {
    loom::model(move || {
        let (memory, turn) = (Arc::new(Memory::default()), Default::default());
        let theirs = memory.clone();
        let card = loom::thread::spawn(move || card(&theirs));
        // SAFETY: all three outlive the doorbell, and the register has two halves.
        let mut doorbell =
            unsafe { Doorbell::new(&memory.record, memory.register.as_ptr(), half, &turn) };
        for number in [1, 2] {
            memory.entries[number - 1].store(number as u64, Relaxed);
            // SAFETY: the card only looks.
            unsafe { doorbell.ring(number as u16, number, |_| [number as u64; 8]) };
        }
        card.join().unwrap();
        assert_eq!(
            [0, half].map(|word| memory.register[word].0.load(Relaxed)),
            if half == 0 { [2, 2] } else { [1, 2] }
        );
    });
}

#[test]
fn a_card_that_sees_the_record_sees_the_entries() {
    for half in [0, 8] {
        post_beside(half, |memory| {
            let head = u32::from_be(memory.record.0.load(Relaxed));
            fence(Acquire);
            (1..=head as usize).for_each(|number| {
                assert_eq!(memory.entries[number - 1].load(Relaxed), number as u64)
            });
        });
    }
}

#[test]
fn a_card_that_hears_any_word_of_a_ring_sees_the_record() {
    for half in [0, 8] {
        post_beside(half, |memory| {
            let heard = [0, 7, 8].map(|word| memory.register[word].0.load(Relaxed));
            fence(Acquire);
            assert!(
                heard
                    .into_iter()
                    .all(|number| u64::from(u32::from_be(memory.record.0.load(Relaxed))) >= number)
            );
        });
    }
}

#[test]
fn weakening_either_ordering_fails_a_model() {
    let verdicts = sinew_hw::weakening::weaken_each("weakening_either_ordering");
    // The third barrier empties a write-combining buffer, which loom has no notion of.
    assert_eq!(Vec::from_iter(verdicts.values().map(Option::is_some)), [true, true, false]);
}
