//! Where the blocks of a node-aggregated alltoall lie.
//!
//! Each rank of a node has a *row* of blocks, with a column for each rank of the team, in the order of
//! their nodes. Rows are taken in *bands*, and a band's columns in *tiles*. What goes to a node is each
//! band's tiles for it, transposed, so that there a rank's blocks from one band lie together.

use super::{Actions, Area, Nodes, Span};
use core::ops::Range;

/// The longest block that an mlx5 card transposes.
pub const LONGEST_BLOCK: usize = 128;
/// The most rows in a band.
pub const BAND: usize = 8;
/// The card's transposer holds this many bytes, with each block taking a power of two, and 8 at least.
pub const LARGEST_TILE: usize = 8192;
const WIDEST: usize = 64;

/// One node's view, for blocks of one length. Offsets are into one buffer, of [`Tiles::room`] bytes.
#[derive(Clone, Copy, Debug)]
pub struct Tiles<'a> {
    nodes: Nodes<'a>,
    /// Whose view it is.
    pub node: u32,
    /// The bytes of a block.
    pub block: usize,
    /// The columns of a tile.
    pub width: usize,
    /// The columns from one node's first to the next's, if there are unused ones between.
    pitch: Option<usize>,
}

/// One band's columns for some ranks of one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Which band.
    pub band: usize,
    /// How many rows that has.
    pub height: usize,
    /// Its bytes, when the band is read tile by tile and each tile row by row.
    pub gathered: Range<usize>,
    /// Where it goes, transposed, in what is sent to that node.
    pub offset: usize,
}

impl<'a> Tiles<'a> {
    /// With no unused column.
    pub fn dense(nodes: Nodes<'a>, node: u32, block: usize) -> Self {
        Tiles { nodes, node, block, width: 1, pitch: None }
    }

    /// With tiles of one width, as a card's keys need. Each node's last may have unused columns.
    pub fn padded(nodes: Nodes<'a>, node: u32, block: usize) -> Self {
        let most = (0..nodes.count()).map(|node| nodes.members(node).len()).max().unwrap_or(1);
        let widest =
            (LARGEST_TILE / BAND / block.clamp(8, LONGEST_BLOCK).next_power_of_two()).min(WIDEST);
        let width = most.div_ceil(most.div_ceil(widest));
        Tiles { nodes, node, block, width, pitch: Some(most.next_multiple_of(width)) }
    }

    fn rows(&self) -> usize {
        self.nodes.members(self.node).len()
    }

    fn first_column(&self, node: u32) -> usize {
        self.pitch.map_or_else(|| self.nodes.start(node), |pitch| pitch * node as usize)
    }

    fn columns(&self, node: u32) -> usize {
        self.nodes.members(node).len().next_multiple_of(self.width)
    }

    /// The bytes of a row.
    pub fn row_length(&self) -> usize {
        self.first_column(self.nodes.count()) * self.block
    }

    /// What comes from all nodes is first, then the rows, then what the processor has transposed.
    pub fn room(&self) -> usize {
        self.row(0).saturating_add(self.row_length().saturating_mul(2 * self.rows()))
    }

    /// Where the row of the node's rank at `place` starts.
    pub fn row(&self, place: usize) -> usize {
        self.landing(self.nodes.count(), self.node).saturating_add(place * self.row_length())
    }

    /// The places of the ranks of each of a node's bands.
    pub fn bands(&self, node: u32) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
        let rows = self.nodes.members(node).len();
        (0..rows).step_by(BAND).map(move |first| first..rows.min(first + BAND))
    }

    /// Where, in the buffer of node `to`, what comes from node `from` starts.
    pub fn landing(&self, from: u32, to: u32) -> usize {
        (self.nodes.start(from) * self.columns(to)).saturating_mul(self.block)
    }

    /// Where the processor puts what goes to a node.
    pub fn outgoing(&self, to: u32) -> Range<usize> {
        let start = self.row(self.rows()) + self.first_column(to) * self.rows() * self.block;
        start..start + self.columns(to) * self.rows() * self.block
    }

    /// The tiles for a node, in the order that they are sent.
    pub fn tiles(&self, to: u32) -> impl Iterator<Item = Tile> + use<> {
        let (first, columns, width, block) =
            (self.first_column(to), self.columns(to), self.width, self.block);
        self.bands(self.node).enumerate().flat_map(move |(band, rows)| {
            let (height, top) = (rows.len(), rows.start);
            (0..columns).step_by(width).map(move |column| Tile {
                band,
                height,
                gathered: (first + column) * height * block
                    ..(first + column + width) * height * block,
                offset: (top * columns + column * height) * block,
            })
        })
    }

    /// Transposes what goes to a node: gives the offset in the rows of each block, and its offset in
    /// [`Tiles::outgoing`].
    pub fn transpose(&self, to: u32, mut copy: impl FnMut(usize, usize)) {
        let (first, start) =
            (self.row(0) + self.first_column(to) * self.block, self.outgoing(to).start);
        let (columns, length) = (self.columns(to), self.row_length());
        for rows in self.bands(self.node) {
            for column in 0..self.nodes.members(to).len() {
                let at = start + (rows.start * columns + column * rows.len()) * self.block;
                for (row, down) in rows.clone().zip(0..) {
                    copy(first + row * length + column * self.block, at + down * self.block);
                }
            }
        }
    }

    /// Copies the blocks that start at `all`, in rank order, to the row that starts at `row` in scratch.
    pub(crate) fn pack(&self, step: &mut dyn Actions, all: Span, row: usize) {
        for node in 0..self.nodes.count() {
            let offset = row + self.first_column(node) * self.block;
            self.runs(self.nodes.members(node), all, offset, |run, packed| step.copy(run, packed));
        }
    }

    /// Copies the blocks that have come for the rank at `place` to `all`, in rank order.
    pub(crate) fn unpack(&self, step: &mut dyn Actions, place: usize, all: Span) {
        for node in 0..self.nodes.count() {
            let ranks = self.nodes.members(node);
            for rows in self.bands(node) {
                let within = rows.start * self.columns(self.node) + place * rows.len();
                let offset = self.landing(node, self.node) + within * self.block;
                self.runs(&ranks[rows], all, offset, |run, packed| step.copy(packed, run));
            }
        }
    }

    /// The blocks of each run of neighbours among `ranks`: in `all`, and end to end in scratch from `at` on.
    fn runs(&self, ranks: &[u32], all: Span, mut at: usize, mut each: impl FnMut(Span, Span)) {
        for run in ranks.chunk_by(|before, after| before + 1 == *after) {
            let length = run.len() * self.block;
            each(all.part(run[0] as usize * self.block, length), Area::Scratch.span(at, length));
            at += length;
        }
    }

    /// What comes from a node.
    pub(crate) fn incoming(&self, from: u32) -> Span {
        let start = self.landing(from, self.node);
        Area::Scratch.span(start, self.landing(from + 1, self.node) - start)
    }
}
