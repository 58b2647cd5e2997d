//! The ends of a queue go on in any order. Until something is written over it, each writer's packets come out as they
//! went in. After that, no end may hang or touch what lies beyond.
#![no_main]

use sinew_core::memory::SendBuffer;
use sinew_core::ring::queue::{Dimensions, Item, Queue, QueueReader, QueueWriter};
use std::collections::VecDeque;

const WRITERS: u32 = 3;
const DIMENSIONS: Dimensions = Dimensions::new(3, 1, WRITERS, 1024).unwrap();
/// The bytes in front of the blocks that are not padding, and a few more.
const WORDS: usize = 1280;
const GUARD: u8 = 0xff;

#[repr(C, align(128))]
struct Memory([u8; DIMENSIONS.size() + 1024]);

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, u16, u64)>| {
    let mut memory = Memory([GUARD; _]);
    memory.0[..DIMENSIONS.size()].fill(0);
    let base = memory.0.as_mut_ptr();
    // SAFETY: it is aligned, long enough and zeroed. The scribbles are those of another process.
    let queue = unsafe { Queue::from_raw(base, DIMENSIONS) };
    let mut writers = [0, 1, 2].map(|number| QueueWriter::new(queue, number).unwrap());
    // A notice is `None`.
    let mut expected = <[VecDeque<Option<Vec<u8>>>; WRITERS as usize]>::default();
    let (mut reader, mut is_intact) = (QueueReader::new(queue), true);
    for (kind, place, word) in steps {
        let number = usize::from(kind / 8) % writers.len();
        let (writer, sent) = (&mut writers[number], &mut expected[number]);
        match kind % 8 {
            0 | 1 => {
                let payload = vec![word as u8 & 0x7f; usize::from(place) % 1025];
                // SAFETY: it outlives the push.
                let data = unsafe { SendBuffer::new(payload.as_ptr(), payload.len()) };
                if writer.push(&word.to_le_bytes(), data, kind % 8 == 0) {
                    sent.push_back(Some([&word.to_le_bytes(), &payload[..]].concat()));
                } else {
                    assert!(!is_intact || !sent.is_empty(), "it waits only behind its own");
                }
            }
            2 => sent.extend(writer.borrow_ring().map(|_| None)),
            3 => sent.extend(writer.return_ring().then_some(None)),
            4 | 5 => {
                assert!(reader.fetch().is_ok() || !is_intact);
                for turn in 0..place % 16 {
                    let Some(entry) = reader.entry() else { break };
                    let found = match entry.item {
                        Item::Packet(front, back) => {
                            let mut bytes = vec![0; back.len()];
                            assert!(back.read(&mut bytes) == back.len() && !bytes.contains(&GUARD));
                            Some([&front, &bytes[..]].concat())
                        }
                        Item::BorrowsRing(ring) => (reader.free_ring(ring), None).1,
                        Item::ReturnsRing | Item::Corrupt => None,
                    };
                    if word >> turn & 1 == 1 {
                        reader.skip();
                    } else {
                        let wanted = expected[entry.writer as usize].pop_front();
                        assert!(!is_intact || wanted == Some(found));
                        let _ = reader.take();
                    }
                }
            }
            6 => {
                let has_any = reader.has_from(number as u32);
                assert!(!is_intact || has_any != sent.is_empty());
                if !has_any {
                    reader.reclaim(number as u32);
                }
                // SAFETY: the bytes are the queue's, or else the guard shows it.
                reader.empty_reserve(number as u32, |bytes| unsafe {
                    base.add(bytes.start).write_bytes(0, bytes.len())
                });
            }
            _ => {
                is_intact = false;
                // SAFETY: it is within the words and the cells.
                unsafe { base.add(usize::from(place) % WORDS / 8 * 8).cast::<u64>().write(word) };
            }
        }
    }
    assert!(memory.0[DIMENSIONS.size()..].iter().all(|&byte| byte == GUARD));
});
