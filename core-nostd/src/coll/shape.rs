//! What a schedule may depend on, and where that puts each rank's data.

use super::{Area, Collective, Hierarchy, Nodes, Span};
use core::ops::Range;

/// One rank's view of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape<'a> {
    /// What is asked.
    pub collective: Collective,
    /// Whose schedule it is.
    pub rank: u32,
    /// How many ranks take part.
    pub size: u32,
    /// The root, where the collective has one.
    pub root: u32,
    /// Elements in the whole vector, or in this rank's block where there are blocks.
    pub count: usize,
    /// Bytes in an element.
    pub unit: usize,
    /// Whether the input is in the output buffer. Ranks may differ in this.
    pub in_place: bool,
    /// Whether a reduction may take its operands in any order.
    pub commutative: bool,
    /// How many ranks deal with each other in one step: 2 to [`MAX_RADIX`](super::MAX_RADIX).
    pub radix: u32,
    /// The most bytes in one piece of a pipeline, or in one slot of a team segment.
    pub segment: usize,
    /// Each rank's range of elements in the input, and in the output. With no list, the blocks have
    /// `count` elements each and lie end to end in rank order.
    pub(super) sends: &'a [Range<usize>],
    pub(super) receives: &'a [Range<usize>],
    /// The elements in the longest listed block.
    pub(super) longest_listed: usize,
    /// A digest of the listed blocks' lengths in bytes.
    pub(super) listed_digest: usize,
    /// Two-level algorithms need it.
    pub nodes: Option<Nodes<'a>>,
    /// That of this rank's node. Algorithms that work by levels need it, and the nodes.
    pub hierarchy: Option<Hierarchy<'a>>,
}

impl<'a> Shape<'a> {
    /// A call with root 0, even blocks and separate buffers.
    #[inline]
    pub fn new(collective: Collective, rank: u32, size: u32, count: usize, unit: usize) -> Self {
        Shape {
            collective,
            rank,
            size,
            root: 0,
            count,
            unit,
            in_place: false,
            commutative: true,
            radix: 2,
            segment: 64 << 10,
            sends: &[],
            receives: &[],
            longest_listed: 0,
            listed_digest: 0,
            nodes: None,
            hierarchy: None,
        }
    }

    /// Lists the blocks of the input and of the output, as a range of elements for each rank.
    #[inline]
    pub fn set_blocks(&mut self, sends: &'a [Range<usize>], receives: &'a [Range<usize>]) {
        (self.sends, self.receives) = (sends, receives);
        self.longest_listed = self.blocks().iter().map(Range::len).max().unwrap_or(0);
        let mix = |digest: usize, block: &Range<usize>| {
            (digest.wrapping_mul(0x0100_0193)).wrapping_add(block.len().wrapping_mul(self.unit))
        };
        self.listed_digest = self.blocks().iter().fold(0, mix);
    }

    /// The bytes of `count` elements.
    #[inline]
    pub const fn bytes(&self) -> usize {
        self.count * self.unit
    }

    /// The size that algorithms are chosen by. Every rank has the same, and it is UCC's.
    #[inline]
    pub fn message_size(&self) -> u64 {
        match self.collective {
            collective if collective.is_asymmetric() => 0,
            Collective::ReduceScatter => self.bytes() as u64,
            collective if collective.gathers() || collective.scatters() => self.total() as u64,
            _ => self.bytes() as u64,
        }
    }

    /// The bytes that this rank sends to `rank`, and those that it gets from it, in a collective
    /// whose blocks travel whole.
    pub fn traffic(&self, rank: u32) -> (usize, usize) {
        let length = |has_blocks: bool, block: Span| match has_blocks {
            _ if !self.collective.is_asymmetric() => 0,
            true if self.has_all() => block.length,
            false if rank == self.root => self.bytes(),
            _ => 0,
        };
        let sent = length(self.collective.scatters(), self.outgoing(rank));
        (sent, length(self.collective.gathers(), self.incoming(rank)))
    }

    #[inline]
    pub(crate) const fn is_root(&self) -> bool {
        self.rank == self.root
    }

    /// The rank that has this number among those of this rank's node.
    #[inline]
    pub fn neighbour(&self, place: u32) -> u32 {
        let Some(nodes) = self.nodes.filter(|nodes| nodes.fullest() < self.size) else {
            return place;
        };
        nodes.members(nodes.of(self.rank)).get(place as usize).map_or(place, |&rank| rank)
    }

    /// The buffer that holds the input.
    #[inline]
    const fn source(&self) -> Area {
        if self.in_place { Area::Output } else { Area::Input }
    }

    /// The input of a collective that has no blocks.
    #[inline]
    pub(crate) const fn input(&self) -> Span {
        self.source().span(0, self.bytes())
    }

    /// The output of such a collective.
    #[inline]
    pub(crate) const fn output(&self) -> Span {
        Area::Output.span(0, self.bytes())
    }

    #[inline]
    fn block(&self, blocks: &[Range<usize>], area: Area, rank: u32) -> Span {
        match blocks.get(rank as usize) {
            // An empty range may start anywhere.
            Some(range) => area.span(range.start.wrapping_mul(self.unit), range.len() * self.unit),
            None => area.span(rank as usize * self.bytes(), self.bytes()),
        }
    }

    /// The block of the input that is for `rank`.
    #[inline]
    pub(crate) fn outgoing(&self, rank: u32) -> Span {
        self.block(self.sends, self.source(), rank)
    }

    /// The block of the output that is from `rank`.
    #[inline]
    pub(crate) fn incoming(&self, rank: u32) -> Span {
        self.block(self.receives, Area::Output, rank)
    }

    /// Whether this rank's buffer has everyone's blocks, and so reads the lists.
    #[inline]
    pub const fn has_all(&self) -> bool {
        self.is_root() || !self.collective.has_root()
    }

    /// What this rank gives to a gather of any kind.
    #[inline]
    pub(crate) fn contribution(&self) -> Span {
        if self.in_place && self.has_all() { self.incoming(self.rank) } else { self.input() }
    }

    /// Where this rank's block of a scatter of any kind goes.
    #[inline]
    pub(crate) fn portion(&self) -> Span {
        if self.in_place && self.has_all() { self.outgoing(self.rank) } else { self.output() }
    }

    /// Where this rank's result of a reduction is, and how many ranks went into it.
    pub(crate) fn reduced(&self) -> Option<(Span, u32)> {
        match self.collective {
            Collective::Reduce => self.is_root().then(|| (self.output(), self.size)),
            Collective::Scan => Some((self.output(), self.rank + 1)),
            Collective::Exscan => (self.rank > 0).then(|| (self.output(), self.rank)),
            Collective::Allreduce => Some((self.output(), self.size)),
            _ => Some((self.portion(), self.size)),
        }
    }

    #[inline]
    fn blocks(&self) -> &[Range<usize>] {
        if self.collective.gathers() { self.receives } else { self.sends }
    }

    /// The bytes of the blocks of the ranks before `rank`.
    #[inline]
    pub(crate) fn before(&self, rank: u32) -> usize {
        match self.blocks() {
            [] => rank as usize * self.bytes(),
            ranges => ranges.iter().take(rank as usize).map(Range::len).sum::<usize>() * self.unit,
        }
    }

    /// The bytes of all blocks.
    #[inline]
    pub(crate) fn total(&self) -> usize {
        self.before(self.size)
    }

    /// The bytes of the longest block.
    #[inline]
    pub(crate) fn longest(&self) -> usize {
        self.longest_listed.max(self.count) * self.unit
    }

    /// The rank `distance` places on, around the ring of ranks. `distance` is at most the size.
    #[inline]
    pub(crate) const fn ahead(&self, distance: u32) -> u32 {
        let rest = self.size - self.rank;
        if distance < rest { self.rank + distance } else { distance - rest }
    }

    #[inline]
    pub(crate) const fn behind(&self, distance: u32) -> u32 {
        self.ahead(self.size - distance)
    }

    /// The other ranks, starting with the next.
    #[inline]
    pub(crate) fn others(&self) -> impl Iterator<Item = u32> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    /// This rank's distance from the root.
    #[inline]
    pub(crate) const fn place(&self) -> u32 {
        self.behind(self.root)
    }

    /// The rank at distance `place` from the root.
    #[inline]
    pub(crate) const fn at(&self, place: u32) -> u32 {
        let rest = self.size - self.root;
        if place < rest { self.root + place } else { place - rest }
    }

    /// How many digits of the radix the highest rank has.
    #[inline]
    pub(crate) fn digits(&self) -> u32 {
        (self.size - 1).checked_ilog(self.radix).map_or(0, |log| log + 1)
    }

    /// Each multiple of the weight of digit `digit`, below the next weight and the size.
    #[inline]
    pub(crate) fn strides(&self, digit: u32) -> impl Iterator<Item = u32> + Clone + use<> {
        let weight = self.radix.pow(digit);
        (weight..self.size).step_by(weight as usize).take(self.radix as usize - 1)
    }
}
