//! Multicast collectives on the simulated network.

use sinew_core::coll::{Collective, Provider};
use sinew_sim::{Options, Scenario, run};

const BOTH: [Scenario; 2] = [Scenario::McastAllgather, Scenario::McastBcast];

fn shaped(scenario: Scenario, ranks: u32, length: usize) -> Options {
    let mut options = Options::new(scenario, ranks);
    options.size = Some(length);
    options
}

/// The bytes that all ranks must get from others, in all rounds.
fn needed(options: &Options) -> u64 {
    let senders = if options.scenario == Scenario::McastBcast { 1 } else { options.ranks };
    let (rounds, length) = options.workload();
    u64::from(senders * (options.ranks - 1) * rounds) * length as u64
}

#[test]
fn the_bytes_are_right_at_every_loss_and_only_what_is_missing_is_read() {
    for scenario in BOTH {
        for (loss, length) in
            [0.0, 0.01, 0.2, 1.0].into_iter().flat_map(|loss| [(loss, 900), (loss, 300_001)])
        {
            let mut options = shaped(scenario, 7, length);
            (options.network.multicast_loss, options.messages) =
                (Some(loss), Some(if length < 1000 { 200 } else { 3 }));
            options.multicast.depth = 128;
            let report = run(&options);
            let (counts, needed) = (report.multicast, needed(&options));
            assert_eq!(report.failure, None, "{options:?}");
            assert_eq!(counts.bytes_in_place + counts.bytes_copied + counts.bytes_repaired, needed);
            let share = counts.bytes_repaired as f64 / needed as f64;
            assert!(
                (loss * 0.5..=loss * 1.5).contains(&share),
                "{share} was repaired at a loss of {loss}"
            );
        }
    }
}

#[test]
fn any_shape_survives_loss_duplicates_and_disorder() {
    let mut rng = fastrand::Rng::with_seed(3);
    for seed in 0..300 {
        let longest = 1 << rng.u32(1..17);
        let mut options = shaped(BOTH[seed % 2], rng.u32(2..12), rng.usize(..longest));
        let (network, cast) = (&mut options.network, &mut options.multicast);
        let [loss, duplicate, reorder, corrupt] =
            [0.3, 0.3, 0.3, 0.02].map(|most| rng.f64() * most * f64::from(rng.bool()));
        (
            network.multicast_loss,
            network.loss,
            network.duplicate,
            network.reorder,
            network.corrupt,
        ) = (Some(loss), loss / 10.0, duplicate, reorder, corrupt);
        (cast.concurrency, cast.bucket, cast.depth) =
            (rng.u32(1..14), Some(rng.u32(1..20)), rng.u32(2..100));
        (cast.zero_copy_from, options.seed) =
            (if rng.u8(..4) == 0 { u64::MAX } else { 0 }, seed as u64);
        assert_eq!(run(&options).failure, None, "{options:?}");
    }
}

#[test]
fn without_loss_each_block_is_sent_once_and_nothing_is_copied() {
    let mut options = shaped(Scenario::McastAllgather, 24, 50_000);
    let cast = run(&options);
    options.algorithm = Collective::Allgather.algorithm(Provider::P2p, "ring");
    let (ring, blocks) = (run(&options), 24 * 50_000);
    assert_eq!((&cast.failure, &ring.failure), (&None, &None));
    assert_eq!(
        (cast.multicast.bytes_sent, cast.multicast.bytes_in_place),
        (2 * blocks, needed(&options))
    );
    assert_eq!((cast.multicast.bytes_copied, cast.multicast.repairs), (0, 0));
    assert!(
        cast.bytes_out < 2 * blocks && ring.bytes_out > 23 * blocks,
        "{} and {}",
        cast.bytes_out,
        ring.bytes_out
    );
}

#[test]
fn multicast_wins_where_it_is_the_default() {
    for (ranks, length) in
        [3, 8, 64].into_iter().flat_map(|ranks| [(ranks, (256 << 10) + 1), (ranks, 2 << 20)])
    {
        let mut options = shaped(Scenario::McastBcast, ranks, length);
        let cast = run(&options).time;
        options.algorithm = None;
        assert!(cast < run(&options).time, "{length} bytes on {ranks} ranks");
    }
}

#[test]
fn a_partition_fails_the_call_and_names_a_rank() {
    let mut options = shaped(Scenario::McastAllgather, 6, 200_000);
    options.network.partition = Some(sinew_core::Nanos::micros(40)..sinew_core::Nanos::NEVER);
    options.timeout = sinew_core::Nanos::millis(50);
    assert!(run(&options).failure.is_some_and(|failure| failure.contains("peer")));
}
