//! Which ranks of a team share a node.

/// Fills `ranks` with the ranks from 0 up, sorted by `key` and then by rank.
pub(crate) fn sort_ranks<K: Ord>(ranks: &mut [u32], key: impl Fn(u32) -> K) -> &[u32] {
    for (entry, rank) in ranks.iter_mut().zip(0..) {
        *entry = rank;
    }
    ranks.sort_unstable_by_key(|&rank| (key(rank), rank));
    ranks
}

/// A table of each rank's node, then the ranks sorted by node, then where each node starts among those, and last
/// how many ranks the fullest node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nodes<'a>(&'a [u32]);

impl<'a> Nodes<'a> {
    /// The entries in the table of a team of `ranks`.
    pub const fn table_length(ranks: u32) -> usize {
        3 * ranks as usize + 2
    }

    /// Fills a table in which ranks of equal `key` share a node. Nodes are numbered from 0, in the
    /// order of their lowest ranks.
    pub fn arrange<K: Ord>(table: &'a mut [u32], key: impl Fn(u32) -> K) -> Self {
        let (of, rest) = table.split_at_mut(table.len() / 3);
        let (ranks, starts) = rest.split_at_mut(of.len());
        for node in sort_ranks(ranks, &key).chunk_by(|&a, &b| key(a) == key(b)) {
            for &rank in node {
                of[rank as usize] = node[0];
            }
        }
        sort_ranks(ranks, |rank| of[rank as usize]);
        starts.fill(of.len() as u32);
        let mut nodes = 0;
        for (&rank, place) in ranks.iter().zip(0..) {
            let is_leader = of[rank as usize] == rank;
            if is_leader {
                starts[nodes] = place;
                nodes += 1;
            }
            of[rank as usize] = nodes as u32 - 1;
        }
        let fullest = starts.windows(2).map(|node| node[1] - node[0]).max();
        starts[of.len() + 1] = fullest.unwrap_or(0);
        Nodes(table)
    }

    /// A table that has been arranged.
    #[inline]
    pub const fn new(table: &'a [u32]) -> Self {
        Nodes(table)
    }

    /// The node of a rank.
    #[inline]
    pub fn of(self, rank: u32) -> u32 {
        self.0[rank as usize]
    }

    #[inline]
    pub(crate) fn ranks(self) -> &'a [u32] {
        &self.0[self.0.len() / 3..][..self.0.len() / 3]
    }

    #[inline]
    pub(crate) fn start(self, node: u32) -> usize {
        self.0[self.0.len() / 3 * 2 + node as usize] as usize
    }

    /// The ranks of a node, from the lowest up.
    #[inline]
    pub fn members(self, node: u32) -> &'a [u32] {
        &self.ranks()[self.start(node)..self.start(node + 1)]
    }

    /// A rank's number among those of its node.
    pub fn place(self, rank: u32) -> u32 {
        let members = self.members(self.of(rank));
        // A node's ranks mostly follow each other.
        match rank - members[0] {
            place if members.get(place as usize) == Some(&rank) => place,
            _ => members.partition_point(|&other| other < rank) as u32,
        }
    }

    /// The rank that speaks for a node in a call: the root for its own, and the lowest for each other.
    #[inline]
    pub fn leader(self, node: u32, root: u32) -> u32 {
        if node == self.of(root) { root } else { self.members(node)[0] }
    }

    /// How many ranks the fullest has.
    #[inline]
    pub fn fullest(self) -> u32 {
        self.0.last().copied().unwrap_or(0)
    }

    /// How many there are.
    #[inline]
    pub fn count(self) -> u32 {
        self.ranks().last().map_or(0, |&rank| self.of(rank) + 1)
    }
}
