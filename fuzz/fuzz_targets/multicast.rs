//! Whatever comes on the groups, in any order, each byte of the buffer ends up right or reported
//! missing, and nothing else is touched.
#![no_main]

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use sinew_core::mcast::{Limits, Receiver, Schedule};
use sinew_core::wire::Label;
use sinew_sim::SimulatedNic;
use zerocopy::IntoBytes;

const GUARD: usize = 64;

#[derive(Arbitrary, Debug)]
enum Event {
    /// A true packet, by its sender and index.
    Packet(u8, u8),
    /// The next true packet of a group.
    Next(u8),
    /// One of this call with any numbers, on any group, and too short or too long.
    Malformed(u8, u32, u64, u8),
    Foreign(u8, Vec<u8>),
    Poll,
    Open,
    Skip,
}

fn truth(at: usize) -> u8 {
    (at % 251) as u8
}

libfuzzer_sys::fuzz_target!(|input: ([u8; 7], bool, Vec<Event>)| {
    let ([senders, length, packet, concurrency, bucket, depth, own], is_staged, events) = input;
    let (senders, length) = (1 + u32::from(senders % 9), 1 + usize::from(length));
    let mut limits = Limits::new(
        1 + usize::from(packet % 32),
        1 + u32::from(concurrency % 4),
        2 + u32::from(depth % 40),
    );
    limits.bucket = Some(1 + u32::from(bucket % 8));
    let schedule =
        [Schedule::new, Schedule::staged][usize::from(is_staged)](senders, length, limits).unwrap();
    let (is_own, label) = (|sender: u32| own >> (sender % 8) & 1 == 1, Label::new(7, 9));
    let before = |at: usize| {
        at.checked_sub(GUARD)
            .filter(|&at| at < schedule.total() && is_own((at / length) as u32))
            .map_or(255, truth)
    };
    let mut buffer = Vec::from_iter((0..schedule.total() + 2 * GUARD).map(before));
    let (nic, room) =
        (&mut SimulatedNic::new(limits), &mut vec![u64::MAX; Receiver::room(&schedule)]);
    // SAFETY: the buffer is left alone until the receiver has ended.
    let mut receiver = unsafe {
        Receiver::begin(schedule, label, buffer.as_mut_ptr().add(GUARD), nic, room, is_own)
    };
    let (groups, mut turns, mut next) = (schedule.groups(), 0u64, [0; 4]);
    let arrive = |nic: &mut SimulatedNic, sender: u32, index: u64| {
        let payload = Vec::from_iter(schedule.place(sender, index).map(truth));
        nic.arrive(sender % groups, &[label.of(sender, index).as_bytes(), &payload].concat());
    };
    for event in events {
        match event {
            Event::Packet(sender, index) => {
                arrive(nic, u32::from(sender) % senders, u64::from(index) % schedule.packets())
            }
            Event::Next(group) => {
                let (group, packets) = (u32::from(group) % groups, schedule.packets());
                let position = &mut next[group as usize];
                arrive(
                    nic,
                    ((*position / packets) as u32 * groups + group) % senders,
                    *position % packets,
                );
                *position += 1;
            }
            Event::Malformed(group, sender, index, size) => {
                let is_true = sender < senders
                    && schedule.place(sender, index).len() == limits.packet.min(size.into());
                let bytes = [label.of(sender, index).as_bytes(), &vec![254; size.into()]].concat();
                (!is_true).then(|| nic.arrive(u32::from(group) % groups, &bytes));
            }
            Event::Foreign(group, bytes) => {
                _ = label
                    .find(&bytes)
                    .is_none()
                    .then(|| nic.arrive(u32::from(group) % groups, &bytes))
            }
            Event::Poll => _ = receiver.poll(nic),
            Event::Open => {
                turns += 1;
                receiver.open = turns;
            }
            Event::Skip => receiver.skip(turns.saturating_sub(1)),
        }
    }
    receiver.end(nic);
    let (mut cursor, mut missing) = (0, 0);
    while let Some((sender, gap)) = receiver.next_gap(&mut cursor) {
        assert!(
            !is_own(sender) && [gap.start / length, (gap.end - 1) / length] == [sender as usize; 2]
        );
        missing += gap.len() as u64;
        gap.for_each(|at| buffer[GUARD + at] = truth(at));
    }
    let (counts, others) =
        (receiver.counts, (0..senders).filter(|&sender| !is_own(sender)).count());
    assert_eq!(counts.bytes_in_place + counts.bytes_copied + missing, (others * length) as u64);
    assert_eq!(
        buffer,
        [vec![255; GUARD], (0..schedule.total()).map(truth).collect(), vec![255; GUARD]].concat()
    );
});
