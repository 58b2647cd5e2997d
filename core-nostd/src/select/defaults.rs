//! What is expected to be fastest.

use super::{ACROSS, BETTER, Layout, PLAIN, Query, WORSE};
use crate::coll::Collective::{self, *};
use crate::coll::{Algorithm, MAX_RADIX, Provider};
use crate::config::Layers;

const K: u64 = 1 << 10;
const M: u64 = 1 << 20;
const ANY: u64 = u64::MAX;
const ALL: u32 = u32::MAX;
/// Stands for the radix that takes the fewest rounds.
const WIDE: u32 = 0;

/// Up to this many ranks, and this many bytes in the vector or in a block: an algorithm and its radix.
struct Row(u32, u64, &'static str, u32);

/// For ranks that each have a processor. `sinew sim algorithms` compares these with the alternatives.
fn apart(collective: Collective) -> &'static [Row] {
    match collective {
        Barrier => &[Row(ALL, ANY, "dissemination", WIDE)],
        Fanin | Fanout => &[Row(ALL, ANY, "knomial", WIDE)],
        Bcast => &[
            Row(ALL, 2 * K, "knomial", WIDE),
            Row(ALL, 8 * K, "knomial", 4),
            Row(3, ANY, "knomial", 2),
            Row(256, 256 * K, "sag_knomial", WIDE),
            Row(ALL, 512 * K, "sag_knomial", 16),
            Row(256, 2 * M, "pipelined", 2),
            Row(ALL, ANY, "sag_knomial", 2),
        ],
        Reduce => &[
            Row(ALL, 4 * K, "knomial", WIDE),
            Row(3, ANY, "knomial", 2),
            Row(256, 512 * K, "srg", WIDE),
            Row(ALL, 128 * K, "srg", WIDE),
            Row(ALL, 512 * K, "srg", 8),
            Row(ALL, M, "srg", 4),
            Row(ALL, ANY, "srg", 2),
        ],
        Allreduce => &[
            Row(ALL, 4 * K, "knomial", WIDE),
            Row(2, 16 * K, "knomial", 2),
            Row(ALL, ANY, "sra_knomial", WIDE),
        ],
        // Many senders at once would overflow the queue in front of the root.
        Gather => &[
            Row(8, 32 * K, "linear", 16),
            Row(64, 512, "knomial", WIDE),
            Row(64, 2 * K, "linear", 16),
            Row(64, 8 * K, "knomial", WIDE),
            Row(64, 16 * K, "knomial", 4),
            Row(ALL, 512, "knomial", WIDE),
            Row(ALL, 128 * K, "knomial", 2),
            Row(ALL, ANY, "linear", 2),
        ],
        Gatherv => &[Row(ALL, ANY, "linear", 4)],
        Scatter => &[Row(ALL, 512, "knomial", WIDE), Row(ALL, ANY, "linear", 16)],
        Allgather | Allgatherv => &[
            Row(2, ANY, "linear", 2),
            Row(256, K, "bruck", WIDE),
            Row(ALL, 256, "bruck", WIDE),
            Row(ALL, 512, "bruck", 8),
            Row(ALL, K, "bruck", 2),
            Row(ALL, ANY, "linear", 16),
        ],
        Alltoall => &[
            Row(8, ANY, "pairwise", 16),
            Row(ALL, 512, "bruck", WIDE),
            Row(ALL, ANY, "pairwise", 16),
        ],
        ReduceScatter | ReduceScatterv => &[
            Row(2, ANY, "ring", 2),
            Row(2, ANY, "pairwise", 2),
            Row(ALL, 4 * K, "knomial", WIDE),
            Row(ALL, ANY, "pairwise", 16),
        ],
        Scan | Exscan => &[
            Row(ALL, 2 * K, "knomial", WIDE),
            Row(ALL, 32 * K, "knomial", 4),
            // A chain takes a step for each rank before it is full.
            Row(64, 256 * K, "knomial", 2),
            Row(64, ANY, "pipelined", 2),
            Row(256, 2 * M, "knomial", 2),
            Row(256, ANY, "pipelined", 2),
            Row(ALL, 16 * M, "knomial", 2),
            Row(ALL, ANY, "pipelined", 2),
        ],
        Scatterv | Alltoallv => &[],
    }
}

/// For ranks that share processors, where the fewest messages and copies win.
fn oversubscribed(collective: Collective) -> &'static [Row] {
    match collective {
        Barrier | Fanin | Fanout => &[Row(ALL, ANY, "knomial", 16)],
        Bcast => &[Row(ALL, ANY, "knomial", 4)],
        Reduce => &[Row(ALL, 16 * K, "knomial", 16), Row(ALL, ANY, "knomial", 2)],
        Allreduce => &[Row(ALL, 16 * K, "tree", 16), Row(ALL, ANY, "sra_knomial", 2)],
        Gather | Scatter => &[Row(ALL, ANY, "linear", 16)],
        Allgather => &[Row(ALL, 2 * K, "tree", 16)],
        _ => &[],
    }
}

/// What a row's bytes are multiplied by to make a message size.
pub(super) fn blocks(collective: Collective, layout: &Layout) -> u64 {
    let whole = collective != ReduceScatter && (collective.gathers() || collective.scatters());
    if whole { layout.ranks.into() } else { 1 }
}

/// The rows that fit a call, the best first.
fn rows(layout: &Layout, query: &Query) -> impl Iterator<Item = &'static Row> + use<> {
    let (ranks, bytes) = (layout.ranks, query.bytes.div_ceil(blocks(query.collective, layout)));
    let first = match (query.collective, ranks) {
        (collective, 3..) if layout.oversubscribed => oversubscribed(collective),
        // On shared memory a piece costs little, and needs no rendezvous.
        (Scan | Exscan, 2) if layout.nodes == 1 => &[Row(2, 128 * K, "pipelined", 2)],
        _ => &[],
    };
    first.iter().chain(apart(query.collective)).filter(move |row| ranks <= row.0 && bytes <= row.1)
}

/// A block that has one reader gains nothing from being shared. As a message it is copied just once if it
/// is long, and otherwise goes through a ring, whose writer can get further ahead than a team segment's.
fn is_better_sent(collective: Collective, layout: &Layout, block: u64) -> bool {
    match (collective, layout.ranks) {
        (Alltoall, 8..) if layout.oversubscribed => block > 32 * K,
        (Alltoall, 3..) => block > 64 * K,
        (Gather | Scatter, 3..) => block > 128 * K,
        (Bcast, 2) if layout.oversubscribed => block > 128 * K,
        _ => false,
    }
}

pub(super) fn score(provider: Provider, layout: &Layout, query: &Query) -> u32 {
    let block = query.bytes.div_ceil(blocks(query.collective, layout));
    match provider {
        Provider::Shm if layout.has_levels() => ACROSS,
        Provider::Shm if is_better_sent(query.collective, layout, block) => WORSE,
        Provider::Shm => BETTER,
        Provider::P2p => PLAIN,
        // Joining a multicast group takes a team tens of milliseconds or more, whether or not it is ever used.
        Provider::Mcast | Provider::Mlx5 => WORSE,
    }
}

/// The algorithm of `shm` that works by levels, if it is expected to be faster than one without.
fn by_levels(layers: Layers, layout: &Layout, query: &Query) -> Option<&'static Algorithm> {
    let Query { collective, bytes, .. } = *query;
    let block = bytes.div_ceil(blocks(collective, layout));
    // Each level is one more wait for the scheduler, and a few ranks read each other's slots sooner than they relay them.
    let is_nested = layout.is_nested && !layout.oversubscribed && layout.ranks > 4;
    let pays = match (layers, collective) {
        (Layers::Basic, _) => false,
        (Layers::Hier, _) => layout.is_nested || layout.has_levels(),
        _ if !is_nested && !layout.has_levels() => false,
        // A long block that has one reader is better sent straight there.
        (_, Gather | Scatter) => block <= if is_nested { 256 } else { 2 * K },
        (_, Allgather) => !is_nested || block <= 256,
        // Each rank walks the list of blocks for each piece.
        (_, Allgatherv) => !is_nested && (layout.ranks <= 2048 || bytes <= M),
        // The whole vector goes up and comes down.
        (_, ReduceScatter) => block <= 256 || !is_nested && layout.fullest >= 4,
        _ => true,
    };
    let vector = if collective == ReduceScatter {
        bytes.saturating_mul(layout.ranks.next_power_of_two().into())
    } else {
        bytes
    };
    let is_shared_out = vector > 16 * K && layout.fullest > 2 && !layout.oversubscribed;
    let split = collective.algorithm(Provider::Shm, "levels_split").filter(|_| is_shared_out);
    split.or(collective.algorithm(Provider::Shm, "levels")).filter(|_| pays)
}

/// A provider's choices, the best first. The last takes any call that the provider does.
pub(super) fn algorithms(
    provider: Provider,
    layers: Layers,
    layout: &Layout,
    query: &Query,
) -> [Option<&'static Algorithm>; 3] {
    let named = |name| query.collective.algorithm(provider, name);
    let general = query.collective.algorithms().iter().find(|known| known.provider == provider);
    if provider == Provider::Shm {
        // With `direct` every rank reads every vector whole.
        let split =
            named("split").filter(|_| layout.ranks > 2 && layout.nodes == 1 && query.bytes > 4 * K);
        return [by_levels(layers, layout, query), split, general];
    }
    if provider.offloads() {
        return [None, None, general];
    }
    let two_level = match layers {
        // The leader copies every block of its node three times.
        Layers::Auto if query.collective == Alltoall => query.bytes <= K * u64::from(layout.ranks),
        // Long vectors are better split among all ranks, which then all reduce at once.
        Layers::Auto => query.bytes <= M || !query.collective.reduces(),
        Layers::Basic => false,
        Layers::Hier => true,
    };
    let mut flat = rows(layout, query).filter_map(|row| named(row.2));
    let best = flat.next();
    let ordered = flat.find(|known| known.keeps_order()).or(general);
    let ordered = ordered.filter(|_| !best.is_some_and(Algorithm::keeps_order));
    [named("two_level").filter(|_| two_level && layout.has_levels()), best, ordered]
}

/// The lowest radix that takes the fewest rounds. On a cube, ranks that are left over cost two more.
fn widest(layout: &Layout, on_cube: bool) -> u32 {
    let (ranks, most) = (layout.ranks.max(2), layout.breadth.clamp(2, MAX_RADIX));
    let rounds = |&radix: &u32| match ranks.is_multiple_of(radix.pow(ranks.ilog(radix))) {
        false if on_cube => {
            ranks.ilog(radix) + 2 + u32::from(ranks / radix.pow(ranks.ilog(radix)) > 1)
        }
        _ => (ranks - 1).ilog(radix) + 1,
    };
    (2..=most).min_by_key(rounds).unwrap_or(2)
}

/// The radix and the segment.
pub(super) fn parameters(algorithm: &Algorithm, layout: &Layout, query: &Query) -> (u32, usize) {
    let Query { collective, bytes, .. } = *query;
    let block = bytes.div_ceil(blocks(collective, layout));
    if algorithm.has_levels() {
        let leaders = Layout { breadth: layout.breadth, ..Layout::new(layout.nodes, layout.nodes) };
        let radix = if bytes <= 4 * K {
            widest(&leaders, matches!(collective, Allreduce | ReduceScatter))
        } else {
            2
        };
        // A level can start only once a piece is whole, but each piece costs the network a message.
        let least = if layout.nodes > 1 { 128 * K } else { 16 * K };
        let is_cut = !layout.oversubscribed && !collective.gathers() && !collective.scatters();
        return (
            radix,
            if is_cut { (bytes.min(M).next_power_of_two() / 8).max(least) } else { M } as usize,
        );
    }
    if algorithm.provider == Provider::Shm {
        // Where data flows one way, readers can start only once a piece is whole.
        let streams = !layout.oversubscribed && (collective.has_root() || collective.is_scan());
        let segment = match collective {
            _ if streams => (bytes.min(M).next_power_of_two() / 4).clamp(8 * K, 64 * K),
            Allgather | Alltoall if layout.ranks == 2 => 128 * K,
            // The slots would crowd the buffers out of the cache.
            _ if layout.ranks == 2 && !layout.oversubscribed && block > 512 * K => 64 * K,
            _ => M,
        };
        return (2, segment as usize);
    }
    let usual = match algorithm.name {
        "linear" | "pairwise" => MAX_RADIX,
        _ if block <= 4 * K => WIDE,
        _ => 2,
    };
    let radix = rows(layout, query).find(|row| row.2 == algorithm.name).map_or(usual, |row| row.3);
    let on_cube =
        algorithm.name == "srg" || matches!(collective, Allreduce | ReduceScatter | ReduceScatterv);
    // A piece that needs no rendezvous never stalls its pipeline, and a long one hardly does.
    let segment = if bytes <= 64 * M { 16 << 10 } else { 256 << 10 };
    (if radix == WIDE { widest(layout, on_cube) } else { radix }, segment)
}
