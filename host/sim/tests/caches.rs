//! What collectives by levels move between a node's caches and sockets.

use sinew_core::coll::Collective::{self, *};
use sinew_core::config::Layers;
use sinew_sim::{Crossings, NodeCall};

fn count(
    shape: &str,
    ranks: u32,
    collective: Collective,
    root: u32,
    bytes: usize,
    layers: Layers,
) -> Crossings {
    NodeCall { topology: shape.parse().unwrap(), ranks, collective, root, bytes, layers }
        .count()
        .unwrap()
        .1
}

fn all(lines: Crossings) -> f64 {
    lines.fetched.iter().chain(&lines.invalidated).sum()
}

#[test]
fn a_barrier_of_256_ranks_moves_under_four_lines_for_each() {
    for shape in ["2x16x8", "2x1x128", "1x1x256", "4x8x8", "2x22x6"] {
        let each = all(count(shape, 256, Barrier, 0, 0, Layers::Auto)) / 256.0;
        assert!((2.0..4.0).contains(&each), "{shape}: {each}");
    }
    assert!(all(count("2x16x8", 256, Barrier, 0, 0, Layers::Basic)) / 256.0 > 255.0);
}

#[test]
fn a_long_bcast_enters_each_socket_and_each_cache_once() {
    const BYTES: usize = 1 << 20;
    for (shape, ranks, root, caches, sockets) in
        [("2x4x4", 32, 0, 8, 2), ("2x4x4", 27, 22, 7, 2), ("4x2x3", 24, 7, 8, 4)]
    {
        let times = count(shape, ranks, Bcast, root, BYTES, Layers::Auto)
            .fetched
            .map(|lines| lines * 64.0 / BYTES as f64);
        let wanted = [ranks - caches, caches - sockets, sockets - 1].map(f64::from);
        // Stamps and control blocks make up the rest.
        assert!(
            times.iter().zip(wanted).all(|(&it, wanted)| (wanted..wanted * 1.02).contains(&it)),
            "{shape}: {times:?}"
        );
    }
}

#[test]
fn a_long_allreduce_crosses_between_sockets_less_often_by_levels() {
    let times = |layers| count("2x4x4", 32, Allreduce, 0, 1 << 20, layers).fetched[2] / 16384.0;
    assert!(times(Layers::Auto) < 3.0 && times(Layers::Basic) > 16.0);
}
