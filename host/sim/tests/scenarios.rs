//! Every scenario on networks that misbehave, and proof that the checks can fail.

use clap::ValueEnum;
use sinew_core::Nanos;
use sinew_sim::{Options, Sabotage, Scenario, explore, run};

fn hostile(scenario: Scenario, ranks: u32, seed: u64) -> Options {
    let mut options = Options::new(scenario, ranks);
    let network = &mut options.network;
    (network.loss, network.duplicate, network.reorder, network.corrupt) = (0.05, 0.02, 0.1, 0.01);
    options.seed = seed;
    options
}

fn passes(options: &Options) -> sinew_sim::Report {
    let report = run(options);
    assert_eq!(report.failure, None, "{options:?}");
    report
}

#[test]
fn every_scenario_survives_a_hostile_network() {
    for (&scenario, seed) in Scenario::value_variants()
        .iter()
        .flat_map(|scenario| (0..24).map(move |seed| (scenario, seed)))
    {
        let mut options = hostile(scenario, 2 + seed as u32 % 11, seed);
        options.window = [1, 3, 256][seed as usize % 3];
        options.network.loss = [0.05, 0.3][seed as usize % 2];
        options.size = (seed % 4 == 3).then_some(50_000);
        assert!(passes(&options).messages > 0);
    }
}

#[test]
#[ignore = "takes a minute or two"]
fn wireup_of_192_ranks_passes_for_many_seeds() {
    for seed in 0..100 {
        assert_eq!(passes(&hostile(Scenario::Wireup, 192, seed)).messages, 192 * 191);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let [first, again, other] = [5, 5, 6].map(|seed| passes(&hostile(Scenario::Restart, 9, seed)));
    assert!(first == again && first != other && first.retransmissions > 0 && first.discarded > 0);
}

#[test]
fn a_faultless_network_needs_no_retransmission() {
    assert_eq!(passes(&Options::new(Scenario::Allreduce, 8)).retransmissions, 0);
}

#[test]
fn incast_keeps_the_receivers_link_busy() {
    for queue in [32 << 10, 256 << 10] {
        let mut options = Options::new(Scenario::Incast, 65);
        (options.network.queue, options.messages) = (queue, Some(64));
        let report = passes(&options);
        let ideal =
            report.messages * options.workload().1 as u64 * 1000 / options.network.bandwidth;
        assert!(report.overflows > 0 && report.time.0 < 2 * ideal, "{report:?} against {ideal} ns");
    }
}

#[test]
fn a_lost_doubled_or_garbled_packet_is_caught() {
    for (sabotage, complaint) in [
        (Sabotage::Lose, "lost"),
        (Sabotage::Double, "came twice"),
        (Sabotage::Garble, "wrong bytes"),
    ] {
        for scenario in [Scenario::Wireup, Scenario::Alltoall] {
            let mut options = Options::new(scenario, 8);
            options.sabotage = Some(sabotage);
            let failure = run(&options).failure.expect("it must fail");
            assert!(failure.contains(complaint), "{failure}");
        }
    }
}

#[test]
fn a_peer_that_is_busy_for_three_timeouts_survives() {
    let mut options = hostile(Scenario::Incast, 5, 1);
    (options.busy, options.window) = (Some(Nanos(3 * options.timeout.0)), 16);
    assert!(Some(passes(&options).time) >= options.busy);
}

#[test]
fn a_short_partition_heals_and_a_long_one_is_reported_within_the_timeout() {
    let mut options = Options::new(Scenario::Allreduce, 4);
    (options.timeout, options.messages) = (Nanos::millis(2000), Some(20));
    options.network.partition = Some(Nanos::micros(200)..Nanos::millis(1500));
    assert!(passes(&options).time > Nanos::millis(1500));
    options.network.partition = Some(Nanos::micros(200)..Nanos::NEVER);
    let failure = run(&options).failure.unwrap();
    assert!(failure.contains("stopped answering") && failure.contains("at 2000"), "{failure}");
}

#[test]
fn every_ordering_of_a_handshake_is_safe_and_can_finish() {
    for bounds in ["1,1,0,0", "1,0,1,0", "0,0,0,1", "1,0,0,1"] {
        assert!(explore(bounds.parse().unwrap()).unwrap().states > 100);
    }
}
