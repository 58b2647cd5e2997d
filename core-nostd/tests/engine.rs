//! Flow control, full tables, loss and nonsense, on engines that the test steps.
#![cfg(not(loom))]

mod common;

use common::{Cluster, Heap, bytes, exactly};
use sinew_core::engine::{End, Engine, Fault, Intake, Mode};
use sinew_core::proto::{Profile, ZeroCopy};
use sinew_core::table::Fixed;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Nanos, Peer};

#[test]
fn a_sender_out_of_credit_keeps_its_data_and_any_message_can_still_be_received() {
    let mut cluster = Cluster::<Heap>::new(2, 4, 10 * (256 + 100));
    let sends: Vec<_> =
        (0..50).map(|tag| cluster.send(0, 1, tag, bytes(tag, 100), Mode::Standard)).collect();
    cluster.settle();
    assert_eq!(sends.iter().filter(|&&send| !cluster.0[0].is_pending(send)).count(), 10);
    for tag in (0..50).rev() {
        let receipt = cluster.receive(1, exactly(0, tag), 100);
        cluster.settle();
        assert_eq!(cluster.take(&receipt).unwrap().1, bytes(tag, 100));
    }
    let again = cluster.send(0, 1, 0, bytes(0, 100), Mode::Standard);
    cluster.settle();
    assert!(!cluster.0[0].is_pending(again), "the credit has come back");
}

#[test]
fn a_sender_with_a_smaller_window_than_its_receiver_gets_its_credit_back() {
    let mut cluster = Cluster::<Heap>::new(2, 4, 1 << 20);
    let fabric = cluster.0[0].fabric().clone();
    cluster.0[0] = Engine::new(Peer(0), fabric, 10 * (256 + 100));
    for tag in 0..100 {
        let send = cluster.send(0, 1, tag, bytes(tag, 100), Mode::Standard);
        cluster.settle();
        assert!(!cluster.0[0].is_pending(send), "message {tag} waits for its receive");
        cluster.receive(1, exactly(0, tag), 100);
        cluster.settle();
    }
}

#[test]
fn a_message_is_taken_straight_from_its_lane_only_if_no_other_comes_first() {
    let mut cluster = Cluster::<Heap>::new(2, 8, 1 << 20);
    let direct = |cluster: &mut Cluster, tag, length| {
        let ended = cluster.0[1].try_receive(&exactly(0, tag), common::room(length));
        ended.map(|ended| (ended.end, ended.peer, ended.tag, ended.length))
    };
    // A peer's first message is left to a poll, unless the engine has talked to it before.
    cluster.send(1, 0, 0, bytes(0, 8), Mode::Standard);
    cluster.settle();
    for (tag, length) in [(1, 8), (2, 9), (2, 10), (3, 11)] {
        cluster.send(0, 1, tag, bytes(tag, length), Mode::Standard);
    }
    assert_eq!(direct(&mut cluster, 2, 64), None, "another tag is ahead");
    assert_eq!(direct(&mut cluster, 1, 7), None, "it would be truncated");
    assert_eq!(direct(&mut cluster, 1, 64), Some((End::Done, Peer(0), 1, 8)));
    let older = cluster.receive(1, exactly(0, 2), 64);
    assert_eq!(direct(&mut cluster, 2, 64), None, "an older receive waits");
    cluster.settle();
    assert_eq!(cluster.take(&older).unwrap().1, bytes(2, 9));
    cluster.send(0, 1, 2, bytes(2, 12), Mode::Standard);
    assert_eq!(direct(&mut cluster, 2, 64), None, "an older message waits");
    assert_eq!(cluster.0[1].traffic(Peer(0)).unwrap().received, 4);
}

#[test]
fn a_receiver_that_takes_messages_straight_from_their_lane_gives_credit_back() {
    let (mut cluster, mut direct) = (Cluster::<Heap>::new(2, 4, 40 * (256 + 8)), 0);
    for tag in 0..200 {
        let send = cluster.send(0, 1, tag, bytes(tag, 8), Mode::Standard);
        assert!(!cluster.0[0].is_pending(send), "message {tag} has no credit");
        if cluster.0[1].try_receive(&exactly(0, tag), common::room(8)).is_some() {
            direct += 1;
        } else {
            cluster.receive(1, exactly(0, tag), 8);
            cluster.0[1].progress();
        }
    }
    assert!(direct > 150);
}

#[test]
fn full_tables_hold_the_sender_back_and_drop_nothing() {
    let mut cluster = Cluster::<Fixed<2, 4, 2>>::new(2, 1, 1 << 20);
    let (mut sent, mut sending) = (0, None);
    for received in 0..100 {
        // The sender runs as far ahead as it is let.
        while sent < 100 && sending.is_none_or(|send| cluster.0[0].take(send).is_some()) {
            sending = Some(cluster.send(0, 1, 0, bytes(sent, 200), Mode::Standard));
            sent += 1;
            cluster.settle();
        }
        assert!(sent <= received + 4);
        let receipt = cluster.receive(1, exactly(0, 0), 200);
        cluster.settle();
        assert_eq!(cluster.take(&receipt).unwrap().1, bytes(received, 200));
    }
}

#[test]
fn a_receive_takes_over_a_message_that_has_only_partly_arrived() {
    let mut cluster = Cluster::<Heap>::new(2, 1, 1 << 20);
    cluster.send(0, 1, 5, bytes(5, 250), Mode::Standard);
    cluster.0[1].progress();
    let receipt = cluster.receive(1, exactly(0, 5), 250);
    assert!(cluster.0[1].is_pending(receipt.handle));
    cluster.settle();
    assert_eq!(cluster.take(&receipt).unwrap().1, bytes(5, 250));
}

/// Otherwise the peer's next message is taken before its receive is posted, and is copied twice.
#[test]
fn a_lane_may_stop_at_the_packet_that_fills_the_last_receive() {
    // Whole, in fragments, and after a rendezvous, whose announcement also leaves none posted.
    for (length, stops) in [(10, 1), (250, 1), (1000, 2)] {
        let mut cluster = Cluster::<Heap>::new(2, 64, 1 << 20);
        cluster.receive(1, exactly(0, 5), length);
        cluster.send(0, 1, 5, bytes(5, length), Mode::Standard);
        cluster.settle();
        let intakes = &cluster.0[1].fabric_mut().intakes;
        assert_eq!(intakes.last(), Some(&Intake::Enough), "{length} bytes");
        assert_eq!(intakes.iter().filter(|&&intake| intake == Intake::Enough).count(), stops);
    }
}

#[test]
fn whoever_leads_copies_the_first_half_whatever_the_two_are_numbered() {
    let mut profile = Profile::packets(64, 100, 1000);
    profile.zero_copy = Some(ZeroCopy { setup: 10, bandwidth: 10_000, parallel: true });
    for (at, leads) in [(0, true), (0, false), (1, true), (1, false)] {
        let mut cluster = Cluster::<Heap>::with(profile, 2, 64, 1 << 20);
        cluster.0[at].fabric_mut().leads = Some(leads);
        let (from, data) = (1 - at, bytes(1, 64 << 10));
        let receipt = cluster.receive(at, exactly(from as u32, 5), data.len());
        cluster.send(from, at as u32, 5, data.clone(), Mode::Standard);
        cluster.settle();
        assert_eq!(cluster.take(&receipt).unwrap().1, data);
        assert_eq!(cluster.0[at].fabric().reads, if leads { [0, 32 << 10] } else { [32 << 10, 0] });
    }
}

#[test]
fn a_pipeline_ends_whole_wherever_its_sender_goes_away() {
    let mut profile = Profile::packets(64, 100, 1000);
    profile.zero_copy = Some(ZeroCopy { setup: 1000, bandwidth: 10, parallel: true });
    let mut unread = 0;
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cluster = Cluster::<Heap>::with(profile, 2, rng.usize(3..8), 1 << 20);
        let messages = [0, 1, 2].map(|tag| {
            let (data, room) = (bytes(tag, rng.usize(300..900)), rng.usize(..1200));
            let send = cluster.send(0, 1, tag, data.clone(), Mode::Standard);
            (send, cluster.receive(1, exactly(0, tag), room), data[..room.min(data.len())].to_vec())
        });
        for _ in 0..rng.usize(..60) {
            cluster.0[rng.usize(..2)].progress();
        }
        cluster.0[0].progress();
        while cluster.0[1].progress() {}
        assert!(
            messages.iter().all(|message| !cluster.0[1].is_pending(message.1.handle)),
            "{seed}"
        );
        cluster.settle();
        for (send, receipt, data) in messages {
            assert_eq!(cluster.0[0].take(send).unwrap().end, End::Done, "{seed}");
            assert_eq!(cluster.take(&receipt).unwrap().1, data, "{seed}");
        }
        assert!(cluster.0.iter().all(|engine| engine.any_pending(None).is_none()), "{seed}");
        assert_eq!(cluster.0[1].fault(Peer(0)), None, "{seed}");
        unread += usize::from(cluster.0[1].fabric().reads.is_empty());
    }
    assert!((30..270).contains(&unread), "{unread} runs needed no read");
}

#[test]
fn a_stale_handle_does_not_reach_its_slots_next_owner() {
    let mut cluster = Cluster::<Heap>::new(1, 4, 1 << 20);
    let first = cluster.receive(0, exactly(0, 1), 0);
    cluster.0[0].cancel(first.handle);
    assert!(cluster.0[0].take(first.handle).is_some());
    let second = cluster.receive(0, exactly(0, 2), 0);
    cluster.0[0].cancel(first.handle);
    assert!(cluster.0[0].is_pending(second.handle) && !cluster.0[0].holds(first.handle));
}

#[test]
fn nonsense_fails_its_sender_and_nobody_else() {
    let mut cluster = Cluster::<Heap>::new(3, 4, 1 << 20);
    cluster.send(1, 0, 1, bytes(1, 8), Mode::Standard);
    let (doomed, safe) =
        (cluster.receive(0, exactly(1, 2), 8), cluster.receive(0, exactly(2, 2), 8));
    cluster.0[0].fabric().wires.borrow_mut().entry((0, 1)).or_default().push_back(vec![0xee; 24]);
    cluster.send(2, 0, 2, bytes(2, 8), Mode::Standard);
    cluster.settle();
    assert_eq!(cluster.0[0].take(doomed.handle).unwrap().end, End::Lost(Fault::Malformed));
    assert_eq!(cluster.take(&safe).unwrap().1, bytes(2, 8));
    let earlier = cluster.receive(0, exactly(1, 1), 8);
    assert_eq!(
        cluster.take(&earlier).unwrap().1,
        bytes(1, 8),
        "what came before is still delivered"
    );
    assert_eq!(cluster.0[0].fault(Peer(1)), Some(Fault::Malformed));
}

#[test]
fn corrupted_packets_never_panic_and_every_operation_still_ends() {
    let mut failed = 0;
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cluster = Cluster::<Heap>::new(2, 8, 2048);
        for tag in 0..6 {
            cluster.send(
                tag as usize % 2,
                1 - tag as u32 % 2,
                tag,
                bytes(tag, rng.usize(..700)),
                Mode::Standard,
            );
            cluster.receive(rng.usize(..2), Pattern::new(Context(0), None, 0, 0), rng.usize(..700));
        }
        for round in 0..40 {
            for packet in cluster.0[0]
                .fabric()
                .wires
                .borrow_mut()
                .values_mut()
                .flatten()
                .filter(|packet| !packet.is_empty())
            {
                let at = rng.usize(..packet.len().min(40));
                match rng.u8(..60) {
                    0 => packet[0] = rng.u8(..12),
                    1 | 2 => packet[at] ^= 1 << rng.u8(..8),
                    3 => packet.truncate(at),
                    _ => {}
                }
            }
            cluster.0[round % 2].progress();
        }
        failed += usize::from(cluster.0[0].fault(Peer(1)).is_some());
        for (at, from) in [(0, 1), (1, 0)] {
            cluster.0[0].fabric().wires.borrow_mut().insert((at, from), [vec![]].into());
            cluster.0[at as usize].close();
            cluster.0[at as usize].progress();
            assert_eq!(cluster.0[at as usize].any_pending(None), None, "seed {seed}");
        }
    }
    assert!(failed > 300, "only {failed} runs met a packet that was refused");
}

#[test]
fn a_waiting_receiver_lends_in_proportion_to_its_wait_and_one_with_a_limit_does_not() {
    const WINDOW: u32 = 64 * (256 + 100);
    let ended_after = |waited: Nanos, is_limited: bool| {
        let mut cluster = Cluster::<Heap>::new(2, 4, WINDOW);
        if is_limited {
            cluster.0[1].limit(Peer(0), u64::MAX).unwrap();
        }
        let mut ended = 0;
        loop {
            let send = cluster.send(0, 1, ended, bytes(ended, 100), Mode::Standard);
            cluster.settle();
            cluster.0[1].restart_wait();
            for now in [Nanos(0), waited] {
                cluster.0[1].lend(now, true);
            }
            cluster.settle();
            if cluster.0[0].is_pending(send) {
                break;
            }
            ended += 1;
        }
        for tag in 0..=ended {
            let receipt = cluster.receive(1, Pattern::new(Context(0), None, 0, 0), 100);
            cluster.settle();
            assert_eq!(cluster.take(&receipt).unwrap().1, bytes(tag, 100));
        }
        ended
    };
    assert_eq!(ended_after(Nanos::micros(500), false), 64);
    assert_eq!(ended_after(Nanos::millis(1), false), 64 << 4);
    assert_eq!(ended_after(Nanos::millis(8), false), 64 << 7);
    assert_eq!(ended_after(Nanos::millis(8), true), 64);
}

#[test]
fn a_synchronous_send_waits_for_its_receive_however_long_the_receiver_waits() {
    let mut cluster = Cluster::<Heap>::new(2, 4, 1 << 20);
    let send = cluster.send(0, 1, 0, bytes(0, 100), Mode::Synchronous);
    cluster.settle();
    for now in [Nanos(0), Nanos::millis(60_000)] {
        assert_eq!(cluster.0[1].lend(now, true), Nanos::NEVER);
    }
    cluster.settle();
    assert!(cluster.0[0].is_pending(send));
}

#[test]
fn a_sender_that_ignores_flow_control_is_failed_at_its_limit() {
    let mut cluster = Cluster::<Heap>::new(2, 4, 1024);
    cluster.0[1].limit(Peer(0), 10 * (256 + 100)).unwrap();
    for count in 0..=10 {
        assert_eq!(cluster.0[1].fault(Peer(0)), None, "after {count}");
        cluster.send(0, 1, 0, bytes(0, 100), Mode::Buffered);
        cluster.settle();
    }
    assert_eq!(cluster.0[1].fault(Peer(0)), Some(Fault::Overrun));
}
