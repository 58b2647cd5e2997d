//! What every multicast schedule must hold to.
#![cfg(not(loom))]

use sinew_core::mcast::{Burst, Limits, Nonsense, Schedule};
use std::collections::BTreeSet;

fn packets(bursts: impl Iterator<Item = Burst>) -> Vec<(u32, u32, u64)> {
    bursts
        .flat_map(|burst| burst.packets.map(move |index| (burst.group, burst.sender, index)))
        .collect()
}

fn prove(schedule: &Schedule, ranks: u32, length: usize, limits: Limits) {
    let (mut posted, mut sent, mut covered) =
        (BTreeSet::new(), BTreeSet::new(), vec![0u8; ranks as usize * length]);
    let mut before = Vec::new();
    for step in 0..schedule.steps() {
        let (posts, sends) = (packets(schedule.posts(step)), packets(schedule.sends(step)));
        assert_eq!(sends, before, "step {step} sends what the one before it posted, in that order");
        assert!(posts.len() + sends.len() <= limits.depth as usize, "two steps fit the queue");
        assert!(posts.iter().all(|&packet| posted.insert(packet)), "each is posted once");
        for (group, sender, index) in sends {
            let place = schedule.place(sender, index);
            assert!(
                sent.insert((sender, index))
                    && group < limits.groups(ranks)
                    && (1..=limits.packet).contains(&place.len())
            );
            covered[place].iter_mut().for_each(|times| *times += 1);
        }
        if !schedule.is_staged() {
            let bursts = Vec::from_iter(schedule.posts(step));
            assert_eq!(
                BTreeSet::from_iter(bursts.iter().map(|burst| burst.group)).len(),
                bursts.len(),
                "each sender has a group"
            );
            assert!(bursts.len() <= limits.concurrency as usize);
            assert!(bursts.iter().all(|burst| burst.packets.end - burst.packets.start
                <= limits.bucket.unwrap_or(u32::MAX).into()));
        }
        before = posts;
    }
    assert!(before.is_empty() && posted.len() == sent.len(), "no receive is left over");
    assert!(covered.iter().all(|&times| times == 1), "each byte is sent once");
}

#[test]
fn every_packet_is_posted_before_it_is_sent_once_and_within_the_depth() {
    let mut rng = fastrand::Rng::with_seed(1);
    for ranks in 1..=64 {
        for _ in 0..60 {
            let (long, deep) = (1 << rng.u32(..9), 1 << rng.u32(..10));
            let (length, depth) = (rng.usize(..long), 2 + rng.u32(..deep));
            let mut limits = Limits::new(rng.usize(1..40), rng.u32(1..=70), depth);
            limits.bucket = Some(rng.u32(1..40)).filter(|_| rng.u8(..5) > 0);
            for make in [Schedule::new, Schedule::staged] {
                prove(&make(ranks, length, limits).unwrap(), ranks, length, limits);
            }
        }
    }
}

#[test]
fn even_shapes_take_the_steps_of_the_formula() {
    let mut rng = fastrand::Rng::with_seed(2);
    for ranks in 1..=64u32 {
        for concurrency in (1..=ranks).filter(|concurrency| ranks % concurrency == 0) {
            let (bucket, size) = (rng.u32(1..20), rng.usize(1..5000));
            let packets = bucket * rng.u32(1..20);
            let mut limits =
                Limits::new(size, concurrency, 2 * concurrency * bucket + rng.u32(..100));
            limits.bucket = Some(bucket);
            let schedule = Schedule::new(ranks, packets as usize * size, limits).unwrap();
            assert_eq!(schedule.steps(), u64::from(packets * (ranks / concurrency) / bucket + 1));
            assert!(!schedule.to_string().contains("shrunk"), "{schedule}");
        }
    }
}

#[test]
fn a_bucket_is_cut_to_the_block_and_shrunk_to_the_queue() {
    let mut limits = Limits::new(100, 4, 64);
    limits.bucket = Some(16);
    let describe = |length| Schedule::new(8, length, limits).unwrap().to_string();
    assert_eq!(describe(250), "zero-copy, 3 steps, concurrency 4, bucket 3");
    assert_eq!(
        describe(3200),
        "zero-copy, 9 steps, concurrency 4, bucket 8 (shrunk from 16, so that two steps fit 64 receives)"
    );
}

#[test]
fn nonsense_is_named() {
    let make = |packet, concurrency, depth| {
        Schedule::new(4, 100, Limits::new(packet, concurrency, depth)).unwrap_err()
    };
    assert_eq!(
        [make(0, 1, 2), make(1, 0, 2), make(1, 1, 1)],
        [Nonsense::Zero("packet size"), Nonsense::Zero("concurrency"), Nonsense::Shallow]
    );
    assert_eq!(Schedule::new(4, usize::MAX / 4, Limits::new(1, 1, 2)), Err(Nonsense::Long));
}
