//! How the ranks of one node nest in caches and sockets.

use super::nodes::sort_ranks;
use crate::wire::Locality;
use core::ops::Range;

/// The most groups that one leader serves at a level. More than that get a level in between.
const WIDEST: u32 = 16;
/// A node of [`MAX_RANKS`](super::segment::MAX_RANKS) takes at most three levels for a cache, and two for each tier above.
const DEEPEST: usize = 7;
/// The number of ranks, the number of levels, and then each level's tier.
const HEADER: usize = 2 + DEEPEST;

crate::text::named! {
    /// A part of a machine that ranks share.
    Tier:
    Cache "cache" "A last-level cache.";
    Socket "socket" "A processor's package.";
    Node "node" "All of a machine.";
}

/// The groups of a node's ranks at each level, from the smallest up to the whole node.
///
/// Ranks are numbered within the node. Sorted by socket and cache they have *positions*, and each group is a range of
/// those. The table has the rank at each position, the position of each rank, and for each level the start and the end of
/// each position's group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hierarchy<'a>(&'a [u32]);

impl<'a> Hierarchy<'a> {
    /// The most entries in the table of a node of `ranks`.
    pub const fn table_length(ranks: u32) -> usize {
        HEADER + (2 + 2 * DEEPEST) * ranks as usize
    }

    /// Fills a table of that length. A level at which no group would grow is left out.
    pub fn arrange(table: &'a mut [u32], ranks: u32, locality: impl Fn(u32) -> Locality) -> Self {
        let key = |rank, tier| match (locality(rank), tier) {
            (Locality { socket, cache, .. }, Tier::Cache) => (socket, cache),
            (Locality { socket, .. }, Tier::Socket) => (socket, 0),
            (_, Tier::Node) => (0, 0),
        };
        let (count, (header, rest)) = (ranks as usize, table.split_at_mut(HEADER));
        let (order, rest) = rest.split_at_mut(count);
        let (positions, bounds) = rest.split_at_mut(count);
        let order = sort_ranks(order, |rank| key(rank, Tier::Cache));
        order.iter().zip(0..).for_each(|(&rank, position)| positions[rank as usize] = position);
        let mut depth = 0;
        for &tier in Tier::ALL {
            let groups = || order.chunk_by(|&a, &b| key(a, tier) == key(b, tier)).map(<[u32]>::len);
            while depth < DEEPEST {
                let (below, level) = bounds.split_at_mut(2 * count * depth);
                let ends_below = below.rchunks(count.max(1)).next();
                if !join(groups(), ends_below, &mut level[..2 * count]) {
                    break;
                }
                header[2 + depth] = tier as u32;
                depth += 1;
            }
        }
        (header[0], header[1]) = (ranks, depth as u32);
        Hierarchy(&table[..HEADER + (2 + 2 * depth) * count])
    }

    /// A table that has been arranged.
    #[inline]
    pub const fn new(table: &'a [u32]) -> Self {
        Hierarchy(table)
    }

    /// The part of the table that is in use.
    pub fn table(self) -> &'a [u32] {
        self.0
    }

    /// How many levels it has. A node of one rank has none.
    pub fn depth(self) -> u32 {
        self.0[1]
    }

    /// What the groups of each level lie within. The last is the node.
    pub fn tiers(self) -> impl Iterator<Item = Tier> + use<'a> {
        let tier = move |level| Tier::ALL[self.0[2 + level as usize] as usize];
        (0..self.depth()).map(move |it| if it + 1 == self.depth() { Tier::Node } else { tier(it) })
    }

    fn column(self, number: u32, at: u32) -> u32 {
        self.0[HEADER + (number * self.0[0] + at) as usize]
    }

    pub(crate) fn rank_at(self, position: u32) -> u32 {
        self.column(0, position)
    }

    pub(crate) fn position_of(self, rank: u32) -> u32 {
        self.column(1, rank)
    }

    /// The group that has `position`, so many levels up. At 0 that is its rank alone.
    pub(crate) fn group(self, level: u32, position: u32) -> Range<u32> {
        match level {
            0 => position..position + 1,
            _ => self.column(2 * level, position)..self.column(2 * level + 1, position),
        }
    }

    /// The groups, one level down, that make up that one.
    pub(crate) fn parts(self, level: u32, position: u32) -> impl Iterator<Item = Range<u32>> {
        let Range { start, end } = self.group(level, position);
        let part = move |at: u32| (at < end).then(|| self.group(level - 1, at));
        core::iter::successors(part(start), move |last| part(last.end))
    }
}

/// Fills in a level that joins the groups of the one below within runs of these `lengths`, at most [`WIDEST`] at a time.
/// Returns whether it joins any.
fn join(
    lengths: impl Iterator<Item = usize>,
    ends_below: Option<&[u32]>,
    level: &mut [u32],
) -> bool {
    let after = |at: usize| ends_below.map_or(at + 1, |ends| ends[at] as usize);
    let (starts, ends) = level.split_at_mut(level.len() / 2);
    let (mut at, mut joins) = (0, false);
    for length in lengths {
        let limit = at + length;
        let parts =
            core::iter::successors(Some(at), |&at| Some(after(at)).filter(|&it| it < limit));
        let mut parts = parts.count();
        joins |= parts > 1;
        for groups in (1..=parts.div_ceil(WIDEST as usize)).rev() {
            let taken = parts.div_ceil(groups);
            let end = (0..taken).fold(at, |at, _| after(at));
            starts[at..end].fill(at as u32);
            ends[at..end].fill(end as u32);
            (at, parts) = (end, parts - taken);
        }
    }
    joins
}
