//! Any shape is refused, or gives a multicast schedule whose steps stay within it.
#![no_main]

use sinew_core::mcast::{Limits, Schedule};

libfuzzer_sys::fuzz_target!(|input: (u32, usize, usize, u32, Option<u32>, u32, bool, u64, u8)| {
    let (senders, length, packet, concurrency, bucket, depth, is_staged, step, shift) = input;
    let (senders, length, packet) =
        (senders >> (shift % 32), length >> (shift % 61), packet >> (shift % 59));
    let mut limits = Limits::new(packet, concurrency, depth >> (shift % 29));
    limits.bucket = bucket;
    let Ok(schedule) =
        [Schedule::new, Schedule::staged][usize::from(is_staged)](senders, length, limits)
    else {
        return;
    };
    let (steps, _) = (schedule.steps(), schedule.to_string());
    assert!(schedule.sends(0).next().is_none() && schedule.posts(steps - 1).next().is_none());
    for step in
        [0, step % steps, steps.saturating_sub(2)].into_iter().filter(|step| step + 1 < steps)
    {
        assert!(
            schedule.posts(step).next().is_some()
                && schedule.posts(step).take(99).eq(schedule.sends(step + 1).take(99))
        );
        let posted = schedule.posts(step).take(99).map(|it| it.packets.end - it.packets.start);
        assert!(2 * posted.sum::<u64>() <= limits.depth.into());
        for burst in schedule.posts(step).take(99) {
            let last = schedule.place(burst.sender, burst.packets.end - 1);
            assert!(
                burst.sender < senders
                    && burst.group < schedule.groups()
                    && !burst.packets.is_empty()
            );
            assert!((1..=packet).contains(&last.len()) && last.end <= schedule.total());
        }
    }
});
