//! The grammar of scores, and the choices that follow from it.
#![cfg(not(loom))]

use sinew_core::coll::segment::Geometry;
use sinew_core::coll::{Collective, Provider};
use sinew_core::config::{Mistake, Tune};
use sinew_core::select::{Layout, Query, Tuning};

fn chosen(text: &str, collective: Collective, ranks: u32, bytes: u64) -> String {
    let (mut tuning, mut layout) = (Tuning::default(), Layout::new(ranks, 1));
    (tuning.all, layout.segment) =
        (Tune::parse(text, Provider::ALL).unwrap(), Geometry::new(ranks));
    let choice = tuning.choose(&layout, &Query::new(collective, bytes));
    choice.map_or("none".into(), |choice| {
        format!("{} {}", choice.algorithm.provider().name(), choice.algorithm.name())
    })
}

#[test]
fn entries_apply_to_their_collectives_sizes_and_teams() {
    use Collective::*;
    let text =
        " Allreduce , allgather : 0-4k,1M-inf : [2-4, 8] : @ring # alltoall:0 ## bcast:cuda:0#";
    for (collective, ranks, bytes, wanted) in [
        (Allreduce, 2, 4096, "p2p ring"),
        (Allgather, 8, 1 << 20, "p2p ring"),
        (Allgather, 8, 4097, "shm direct"),
        (Allgather, 5, 0, "shm direct"),
        (Alltoall, 2, 8, "none"),
        (Bcast, 2, 8, "shm direct"),
    ] {
        assert_eq!(
            chosen(text, collective, ranks, bytes),
            wanted,
            "{collective:?} {ranks} {bytes}"
        );
    }
}

#[test]
fn a_later_entry_wins_except_where_it_starts_at_the_end_of_another() {
    let allreduce = |text, bytes| chosen(text, Collective::Allreduce, 4, bytes);
    assert_eq!(allreduce("@ring#allreduce:@tree", 8), "p2p tree");
    assert_eq!(allreduce("0-4k:@ring#4k-inf:@tree", 4096), "p2p ring");
    assert_eq!(allreduce("0-4k:@ring#4k-inf:@tree", 4097), "p2p tree");
    assert_eq!(allreduce("4k-inf:@tree", 4096), "p2p tree");
    assert_eq!(allreduce("0-4k:@ring#@tree", 4096), "p2p tree");
    assert_eq!(allreduce("allreduce:0#allreduce:0-4k:@ring", 8), "p2p ring");
    assert_eq!(allreduce("p2p:5:@ring", 8), "shm direct");
}

#[test]
fn the_names_and_numbers_of_ucc_lead_to_the_nearest_algorithm() {
    assert_eq!(chosen("allreduce:@1", Collective::Allreduce, 4, 8), "p2p sra_knomial");
    assert_eq!(chosen("bcast:@dbt", Collective::Bcast, 4, 8), "p2p pipelined");
    assert_eq!(chosen("ucp:allgather:@knomial", Collective::Allgather, 4, 8), "p2p bruck");
}

#[test]
fn the_ways_of_a_reduction_all_combine_in_one_order() {
    let tuning = Tuning { measures: true, ..Tuning::default() };
    for (ranks, &collective) in (2..9).flat_map(|it| Collective::ALL.iter().map(move |c| (it, c))) {
        let layout = Layout { segment: Geometry::new(ranks), ..Layout::new(ranks, 1) };
        let Some(ways) = tuning.ways(&layout, &Query::new(collective, 1 << 20)) else {
            assert!(
                collective.is_asymmetric() || !collective.has_data(),
                "{collective:?} on {ranks}"
            );
            continue;
        };
        assert_eq!(
            ways[0].is_none(),
            collective.reduces() && ranks > 2,
            "{collective:?} on {ranks}"
        );
        assert!(
            ways.iter()
                .flatten()
                .all(|it| it.algorithm.keeps_order_of_two() || !collective.reduces())
        );
    }
}

#[test]
fn a_setting_a_profile_or_a_shared_processor_leaves_nothing_to_measure() {
    let layout = Layout { segment: Geometry::new(2), ..Layout::new(2, 1) };
    let (free, query) =
        (Tuning { measures: true, ..Tuning::default() }, Query::new(Collective::Bcast, 1 << 16));
    let all = sinew_core::config::Tune::parse("bcast:shm:@direct", Provider::ALL).unwrap();
    assert!(free.ways(&layout, &query).is_some());
    assert!(Tuning { all, ..free }.ways(&layout, &query).is_none());
    assert!(
        Tuning { measured: "bcast:0-inf:p2p:inf:@knomial", ..free }.ways(&layout, &query).is_none()
    );
    assert!(Tuning { measures: false, ..free }.ways(&layout, &query).is_none());
    assert!(free.ways(&Layout { oversubscribed: true, ..layout }, &query).is_none());
}

#[test]
fn an_oversubscribed_team_sends_the_blocks_of_an_alltoall_sooner() {
    for (oversubscribed, provider) in [(false, Provider::Shm), (true, Provider::P2p)] {
        let mut layout = Layout::new(8, 1);
        (layout.segment, layout.oversubscribed) = (Geometry::new(8), oversubscribed);
        let query = Query::new(Collective::Alltoall, 8 * (48 << 10));
        let choice = Tuning::default().choose(&layout, &query).unwrap();
        assert_eq!(choice.algorithm.provider(), provider);
    }
}

#[test]
fn a_default_changes_only_at_a_boundary() {
    let tuning = Tuning::default();
    for (ranks, nodes, oversubscribed) in
        [(2, 1, false), (2, 1, true), (3, 1, true), (6, 2, false), (23, 2, false), (24, 1, false)]
    {
        let mut layout = Layout::new(ranks, nodes);
        (layout.segment, layout.is_nested) = (Geometry::new(layout.fullest), ranks == 24);
        layout.oversubscribed = oversubscribed;
        for &collective in Collective::ALL {
            let mut starts = std::collections::BTreeSet::from([0]);
            tuning.boundaries(&layout, collective, |first| _ = starts.insert(first));
            let chosen = |bytes| {
                let choice = tuning.choose(&layout, &Query::new(collective, bytes)).unwrap();
                (choice.algorithm.provider(), choice.algorithm.name(), choice.radix, choice.segment)
            };
            for (&first, &next) in starts.iter().zip(starts.iter().skip(1)) {
                let case = (collective, ranks, first);
                assert_eq!(chosen(first), chosen(next - 1), "{case:?}");
            }
        }
    }
}

#[test]
fn mistakes_are_found() {
    for (text, mistake) in [
        ("allreduce:4k-1k:5", Mistake::Unknown("4k-1k")),
        ("[8-2]:5", Mistake::Unknown("[8-2]")),
        ("[2:5", Mistake::Unknown("[2")),
        ("-1", Mistake::Unknown("-1")),
        ("bcast:0,alltoall:0", Mistake::Unknown("0,alltoall")),
        ("bcast:5:alltoall", Mistake::Repeated("alltoall")),
        ("inf#bcast", Mistake::NoEffect("bcast")),
        ("@fastest", Mistake::NoAlgorithm(None, "fastest")),
        ("allreduce,bcast:@ring", Mistake::NoAlgorithm(Some(Collective::Bcast), "ring")),
        ("allreduce:@99", Mistake::NoAlgorithm(Some(Collective::Allreduce), "99")),
    ] {
        assert_eq!(Tune::parse(text, Provider::ALL), Err(mistake));
    }
    assert_eq!(Tune::parse("shm:0", &[Provider::P2p]), Err(Mistake::OtherProvider("shm:0")));
    assert!(Tune::parse("allreduce:@split", Provider::ALL).is_ok());
    assert!(Tune::parse("allreduce:@split", &[Provider::P2p]).is_err());
}

#[test]
fn untuned_every_call_has_an_algorithm_that_can_take_it() {
    for &collective in Collective::ALL {
        for (ranks, nodes, oversubscribed) in [
            (1, 1, false),
            (2, 1, false),
            (8, 1, true),
            (7, 3, true),
            (64, 64, false),
            (4096, 128, false),
        ] {
            for bytes in (0..63).map(|bits| (1 << bits) - 1) {
                let (mut layout, mut query) =
                    (Layout::new(ranks, nodes), Query::new(collective, bytes));
                (layout.oversubscribed, query.commutative) = (oversubscribed, false);
                let choice = Tuning::default().choose(&layout, &query).unwrap();
                assert!(choice.algorithm.keeps_order() && choice.segment > 0);
            }
        }
    }
}

#[test]
fn a_digest_goes_by_what_the_entries_mean() {
    use sinew_core::config::{Tune, digest};
    let of = |text| Tune::parse(text, sinew_core::coll::Provider::ALL).unwrap().digest();
    let usual = of("allreduce,bcast:p2p:0-8k:[4]:@knomial");
    assert_eq!(usual, of(" [4-4] : @0 : 0-8192 : UCP : Bcast,allreduce : host # cuda:0"));
    for other in [
        "",
        "allreduce:p2p:0-8k:[4]:@knomial",
        "allreduce,bcast:p2p:0-8193:[4]:@knomial",
        "allreduce,bcast:p2p:0-8k:[5]:@knomial",
        "allreduce,bcast:p2p:0-8k:[4]:@pipelined",
        "allreduce,bcast:p2p:0-8k:[4]:@knomial:7",
    ] {
        assert_ne!(usual, of(other), "{other}");
    }
    // A profile's entry counts only if it starts with its collective.
    let measured = Tune::measured_digest;
    assert_eq!(measured("bcast:0-8k:@knomial"), measured("bcast:@knomial:0-8192"));
    assert_ne!(measured("bcast:0-8k:@knomial"), measured("0-8k:bcast:@knomial"));
    assert_ne!(digest([1, 2]), digest([2, 1]));
}
