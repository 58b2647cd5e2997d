//! What there is to decide on a card's reliable transports, RC and DC. The card itself delivers.
//!
//! All peers send into one queue of receive buffers, which [`Credits`] shares out. On DC all are sent to
//! through a few initiators, which a [`Pool`] shares out. A long read is cut by [`stripes`].

mod credits;
mod pool;
mod queue;

pub use credits::Credits;
pub use pool::{INITIATORS, Pool};

use core::ops::Range;

/// The most ports that one message is striped over.
pub const RAILS: usize = 4;

/// The most ranks for which RC is the default. Each peer costs queue pairs there, in memory and in the
/// card's cache, and on DC and UD none does.
pub const MOST_ON_RC: usize = 64;

/// A shorter message goes over one port.
const STRIPED: usize = 64 << 10;

/// The part of `length` bytes for each port, in proportion to its bandwidth, which is 0 for one that
/// cannot be used. At least one must have some.
pub fn stripes(length: usize, mut bandwidths: [u32; RAILS]) -> [Range<usize>; RAILS] {
    if length < STRIPED {
        bandwidths
            .iter_mut()
            .filter(|bandwidth| **bandwidth > 0)
            .skip(1)
            .for_each(|bandwidth| *bandwidth = 0);
    }
    let total: u128 = bandwidths.into_iter().map(u128::from).sum();
    let (mut start, mut covered) = (0, 0);
    bandwidths.map(|bandwidth| {
        covered += u128::from(bandwidth);
        let end = if covered == total {
            length
        } else {
            (length as u128 * covered / total) as usize & !4095
        };
        core::mem::replace(&mut start, end)..end
    })
}
