//! The queue and the node segment's directory, on one thread. `loom.rs` has the orderings.
#![cfg(not(loom))]

use sinew_core::Nanos;
use sinew_core::memory::SendBuffer;
use sinew_core::ring::node::{CHECK_EVERY, Directory};
use sinew_core::ring::queue::{Dimensions, Item, Queue, QueueReader, QueueWriter, RINGS};
use sinew_core::ring::{Corrupt, Traffic};
use std::collections::VecDeque;

#[derive(Clone)]
#[repr(C, align(128))]
struct Lines([u8; 128]);

/// Runs `body` on a new queue, and gives it the address of that.
fn with_queue(dimensions: Dimensions, body: impl FnOnce(QueueReader, Vec<QueueWriter>, *mut u8)) {
    let mut memory = vec![Lines([0; 128]); dimensions.size().div_ceil(128)];
    let base = memory.as_mut_ptr().cast();
    // SAFETY: it is aligned, long enough and zeroed.
    let queue = unsafe { Queue::from_raw(base, dimensions) };
    let writers = (0..dimensions.writers()).map(|number| QueueWriter::new(queue, number).unwrap());
    body(QueueReader::new(queue), writers.collect(), base);
}

fn push(writer: &mut QueueWriter<'_>, packet: &[u8]) -> bool {
    let (header, payload) = packet.split_at(8);
    // SAFETY: it outlives the push.
    writer.push(header, unsafe { SendBuffer::new(payload.as_ptr(), payload.len()) }, true)
}

fn whole(item: Item<'_>) -> Vec<u8> {
    let Item::Packet(front, back) = item else { panic!("it is no packet") };
    let mut packet = [&front, &vec![0; back.len()][..]].concat();
    back.read(&mut packet[front.len()..]);
    packet
}

#[test]
fn each_writers_packets_come_out_as_they_went_in_whichever_are_skipped() {
    with_queue(Dimensions::new(6, 3, 5, 1024).unwrap(), |mut reader, mut writers, _| {
        let (mut rng, mut expected) = (fastrand::Rng::with_seed(1), vec![VecDeque::new(); 5]);
        let (mut taken, mut refused) = (0, 0);
        while taken < 50_000 {
            for _ in 0..rng.usize(..12) {
                let length = 8 + (rng.usize(..=1024) >> rng.u8(..6));
                let (writer, mut packet) = (rng.usize(..5), vec![0; length]);
                rng.fill(&mut packet);
                if push(&mut writers[writer], &packet) {
                    expected[writer].push_back(packet);
                } else {
                    assert!(!expected[writer].is_empty(), "a writer waits only behind its own");
                    refused += 1;
                }
            }
            let writer = rng.u32(..5);
            assert_eq!(reader.has_from(writer), !expected[writer as usize].is_empty());
            reader.fetch().unwrap();
            while let Some(entry) = reader.entry().filter(|_| rng.u8(..16) > 0) {
                if rng.u8(..4) == 0 {
                    reader.skip();
                    continue;
                }
                assert_eq!(Some(whole(entry.item)), expected[entry.writer as usize].pop_front());
                let _ = reader.take();
                taken += 1;
            }
        }
        assert!(refused > 1000);
    });
}

#[test]
fn the_cell_of_a_writer_that_died_before_it_published_is_taken_back() {
    with_queue(Dimensions::new(1, 0, 2, 512).unwrap(), |mut reader, mut writers, base| {
        assert!(push(&mut writers[0], &[1; 100]));
        // SAFETY: it is the head's first word, which links the cells.
        unsafe { base.cast::<u32>().write(0) };
        assert!(!reader.is_ready());
        let mut fits = |reader: &mut QueueReader<'_>| {
            let count = (0..3).filter(|_| push(&mut writers[1], &[2; 100])).count();
            reader.fetch().unwrap();
            while let Some(entry) = reader.entry() {
                let _ = (assert_eq!(whole(entry.item), [2; 100]), reader.take());
            }
            count
        };
        assert_eq!(fits(&mut reader), 1);
        reader.reclaim(0);
        assert_eq!(fits(&mut reader), 2);
    });
}

#[test]
fn a_list_that_leads_out_of_the_queue_or_round_in_a_circle_is_corrupt() {
    with_queue(Dimensions::new(1, 0, 1, 512).unwrap(), |mut reader, mut writers, base| {
        // SAFETY: as above.
        let set_youngest = |cell| unsafe { base.cast::<u32>().write(cell) };
        set_youngest(3);
        assert!(reader.has_from(0) && reader.is_ready());
        assert_eq!(reader.fetch(), Err(Corrupt));
        set_youngest(1);
        assert!(push(&mut writers[0], &[0; 8]));
        assert_eq!(reader.fetch(), Err(Corrupt));
    });
}

#[test]
fn only_so_many_writers_have_a_ring_and_none_has_two() {
    with_queue(Dimensions::among(20, 8192).unwrap(), |reader, mut writers, _| {
        let rings = Vec::from_iter(writers.iter_mut().filter_map(QueueWriter::borrow_ring));
        assert_eq!(rings, Vec::from_iter(0..RINGS));
        reader.free_ring(reader.ring_of(3).unwrap());
        assert_eq!((writers[0].borrow_ring(), writers[19].borrow_ring()), (None, Some(3)));
        writers[0].words().set_used();
        assert!(QueueWriter::new(*reader.queue(), 0).is_none());
    });
}

#[test]
fn a_burst_or_a_long_message_earns_a_ring_and_a_trickle_neither_earns_nor_keeps_one() {
    let mut traffic = Traffic::default();
    assert!((0..1000).all(|packet| !traffic.count_packet(packet / 5)));
    assert!((0..100).any(|_| traffic.count_packet(500)));
    assert!(!traffic.is_idle(500, 0) && !traffic.is_idle(501, 100) && traffic.is_idle(502, 5));
    traffic.count_direct(503, 1 << 20);
    assert!(traffic.count_packet(503));
}

#[test]
fn the_first_member_settles_the_layout_and_no_two_parts_overlap() {
    let directory = Box::<Directory>::default();
    let layout = directory.layout(16, 32 << 10).unwrap();
    assert_eq!(directory.layout(64, 8 << 10), Some(layout));
    let places = Vec::from_iter((1..=100).map_while(|id| directory.enter(layout, id)));
    assert_eq!(places, Vec::from_iter(0..layout.0.writers()));
    assert_eq!((directory.enter(layout, 5), directory.find(layout, 5)), (Some(4), Some(4)));
    let mut end = Directory::SIZE;
    for place in places {
        let queue = layout.area(place).start..layout.area(place).start + layout.0.size();
        for part in [queue].into_iter().chain((0..RINGS).map(|ring| layout.ring(place, ring))) {
            assert!(part.start >= end && part.start % 128 == 0);
            end = part.end;
        }
    }
    assert_eq!(end, layout.size());
}

#[test]
fn all_members_are_checked_once_a_period_however_many_share_the_work() {
    for callers in [1, 7, 256, 10_000] {
        let directory = Box::<Directory>::default();
        let layout = directory.layout(256, 8 << 10).unwrap();
        (1..=256).for_each(|id| _ = directory.enter(layout, id));
        let mut checks = [0; 256];
        for call in 0..10 * callers {
            let now = Nanos(CHECK_EVERY.0 + CHECK_EVERY.0 * call / callers);
            directory.due(now, Nanos(0)).for_each(|member| checks[member.id() as usize - 1] += 1);
        }
        assert!(checks.iter().all(|count| (9..=11).contains(count)), "{callers}: {checks:?}");
        assert_eq!(directory.due(Nanos(12 * CHECK_EVERY.0), Nanos::millis(1000)).count(), 0);
    }
}
