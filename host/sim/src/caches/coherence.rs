//! Which cores hold each cache line of some shared memory, and what it takes to give one to another.
//!
//! Caches never run out of room, and nothing is prefetched. A line comes from the nearest core that has it.

use sinew_core::topology::Topology;
use std::ops::Range;

pub(super) const LINE: usize = 64;

/// What has crossed each boundary: between the cores of a cache, between the caches of a socket, and between sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Crossings {
    /// Lines whose data has been fetched.
    pub fetched: [f64; 3],
    /// Lines whose other copies a writer has had to take away, by the farthest of those.
    pub invalidated: [f64; 3],
}

pub(super) struct Coherence {
    /// For each line, so many words with a bit for each rank that holds it.
    holders: Vec<u64>,
    words: usize,
    /// For each rank, the same bits of the ranks in its cache, in its socket, and in the node.
    near: Vec<[Vec<u64>; 3]>,
    pub crossings: Crossings,
}

impl Coherence {
    /// Each rank has a core of its own.
    pub fn new(topology: Topology, ranks: u32, bytes: usize) -> Coherence {
        let words = (ranks as usize).div_ceil(64);
        let near = |rank: u32| {
            let mut masks = [(); 3].map(|()| vec![0; words]);
            for other in (0..ranks).filter(|&other| other != rank) {
                let (ours, theirs) = (topology.locality(rank), topology.locality(other));
                let shares = [ours.cache == theirs.cache, ours.socket == theirs.socket, true];
                for (mask, is_shared) in masks.iter_mut().zip(shares) {
                    mask[other as usize / 64] |= u64::from(is_shared) << (other % 64);
                }
            }
            masks
        };
        let (holders, near) =
            (vec![0; bytes.div_ceil(LINE) * words], (0..ranks).map(near).collect());
        Coherence { holders, words, near, crossings: Crossings::default() }
    }

    /// A rank reads these bytes, or writes them.
    pub fn touch(&mut self, rank: u32, bytes: Range<usize>, is_write: bool) {
        let (near, word, bit) = (&self.near[rank as usize], rank as usize / 64, 1 << (rank % 64));
        let lines =
            if bytes.is_empty() { 0..0 } else { bytes.start / LINE..bytes.end.div_ceil(LINE) };
        for holders in
            self.holders[lines.start * self.words..lines.end * self.words].chunks_mut(self.words)
        {
            let within = |boundary: usize| -> u32 {
                holders
                    .iter()
                    .zip(&near[boundary])
                    .map(|(held, mask)| (held & mask).count_ones())
                    .sum()
            };
            let (is_held, others) = (holders[word] & bit != 0, within(2));
            if !is_held && let Some(nearest) = (0..3).find(|&boundary| within(boundary) > 0) {
                self.crossings.fetched[nearest] += 1.0;
            }
            if is_write && others > 0 {
                let farthest = (0..3).find(|&boundary| within(boundary) == others).unwrap_or(2);
                self.crossings.invalidated[farthest] += 1.0;
                holders.fill(0);
            }
            holders[word] |= bit;
        }
    }
}

#[test]
fn a_line_comes_from_the_nearest_holder_and_is_taken_from_the_farthest() {
    let mut lines = Coherence::new("2x2x2".parse().unwrap(), 8, 4096);
    lines.touch(0, 60..70, true);
    assert_eq!(lines.crossings, Crossings::default());
    for reader in [4, 5, 6, 6, 1] {
        lines.touch(reader, 64..128, false);
    }
    assert_eq!(lines.crossings.fetched, [2.0, 1.0, 1.0]);
    lines.touch(1, 0..128, true);
    assert_eq!(
        lines.crossings,
        Crossings { fetched: [3.0, 1.0, 1.0], invalidated: [1.0, 0.0, 1.0] }
    );
}
