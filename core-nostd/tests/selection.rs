//! Settings' values, and the protocol tables that they lead to.

use sinew_core::Nanos;
use sinew_core::config::{self, parse_size};
use sinew_core::proto::{Profile, Protocol, Reason, Table, Thresholds, ZeroCopy};

fn profile(rng: &mut fastrand::Rng) -> Profile {
    let mut profile = Profile::packets(rng.usize(64..9000), rng.u32(10..3000), rng.u32(100..9000));
    profile.packet_overhead = rng.u32(..300);
    profile.stream_bandwidth += rng.u32(..9000);
    profile.zero_copy = rng.bool().then(|| ZeroCopy {
        setup: rng.u32(..3000),
        bandwidth: rng.u32(100..20_000),
        parallel: rng.bool(),
    });
    profile
}

#[test]
fn a_table_is_the_lower_envelope_of_the_costs() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..500 {
        let profile = profile(&mut rng);
        let table = Table::new(profile, Thresholds::default());
        let edges = table.ranges().iter().flat_map(|range| [range.first, range.last.min(1 << 50)]);
        for size in edges.chain((0..50).map(|_| rng.u64(..1 << 30) >> rng.u8(..30))) {
            let time = |protocol| {
                profile
                    .cost(protocol)
                    .ok()
                    .filter(|cost| size <= cost.longest)
                    .map(|cost| cost.picoseconds(size))
            };
            assert_eq!(
                time(table.protocol(size as usize)),
                Protocol::ALL.iter().filter_map(|&protocol| time(protocol)).min()
            );
        }
    }
}

#[test]
fn each_threshold_takes_effect_at_exactly_its_size() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..500 {
        let (profile, at) = (profile(&mut rng), rng.usize(..1 << 24) >> rng.u8(..24));
        let table = |set: fn(&mut Thresholds) -> &mut Option<u64>| {
            let mut thresholds = Thresholds::default();
            *set(&mut thresholds) = Some(at as u64);
            Table::new(profile, thresholds)
        };
        let (rendezvous, zero_copy, copy) = (
            table(|all| &mut all.rendezvous),
            table(|all| &mut all.zero_copy),
            table(|all| &mut all.copy),
        );
        for size in [0, at / 2, at.saturating_sub(1), at, at + 1, 1 << 40] {
            assert_eq!(rendezvous.protocol(size).is_rendezvous(), size >= at);
            assert_eq!(
                zero_copy.protocol(size).is_zero_copy(),
                size >= at && profile.zero_copy.is_some()
            );
            assert_eq!(
                copy.protocol(size) == Protocol::EagerShort,
                size < at && size <= profile.max_short
            );
        }
    }
}

#[test]
fn a_rendezvous_threshold_of_inf_means_never_and_is_given_as_the_reason() {
    let mut thresholds = Thresholds::default();
    (thresholds.rendezvous, thresholds.zero_copy) = (Some(u64::MAX), Some(0));
    let table = Table::new(Profile::packets(64, 100, 1000), thresholds);
    let last = table.ranges().last().unwrap();
    assert_eq!(
        (last.last, last.protocol, last.reason),
        (u64::MAX, Protocol::EagerMulti, Reason::RendezvousThreshold)
    );
}

#[test]
fn values_are_read_as_people_type_them() {
    for text in ["8k", "8K", "8KB", "8KiB", " 8 kib ", "8192", "8192b", "0.0078125M"] {
        assert_eq!(parse_size(text), Some(8192), "{text}");
    }
    for text in ["", "K", ".", "-1", "8 apples", "1.2.3", "99999999999T", "1e3", "８"] {
        assert_eq!(parse_size(text), None, "{text}");
    }
    for text in ["y", "YES", " On", "1", "True\r"] {
        assert_eq!(config::switch(text), Some(true));
    }
    assert_eq!(config::thresholds("Intra:INF, inter: 1k"), Some([Some(u64::MAX), Some(1024)]));
    assert_eq!(config::thresholds("Auto"), Some([None, None]));
    assert_eq!(config::duration("1.5"), Some(Nanos::millis(1500)));
    assert_eq!(config::level("DIAG"), config::level("warn"));
    assert_eq!(
        ["y", "n", "try", "auto"].map(config::wish),
        [Some(true), Some(false), Some(true), None].map(Some)
    );
    let tracing = |text| [0, 1].iter().filter(|&&rank| config::traces(text, rank).unwrap()).count();
    assert_eq!(["n", "warn", "y", "diag", "info", "debug"].map(tracing), [0, 0, 1, 1, 1, 2]);
    assert!(
        config::STATS.kind.check("maybe").is_err()
            && config::TIMEOUT.kind.check("0").is_err()
            && config::RNDV_THRESH.kind.check("1k,2k").is_err()
    );
}

#[test]
fn every_default_is_a_valid_value() {
    assert!(config::ALL.iter().all(|setting| setting.kind.check(setting.default).is_ok()));
}
