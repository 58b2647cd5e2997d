//! Where the core keeps its state, without allocating.
//!
//! The embedder picks a [`Storage`]. [`Fixed`] holds everything inline; a host with an allocator
//! lends tables that grow. When a table refuses an entry, the operation that needed it is refused
//! or held back. Nothing is dropped. Tables that could never hold one packet or one eager message
//! are refused from the start, as [`TooSmall`].

mod list;
mod peer_map;
mod slab;
mod stash;

pub(crate) use list::{Links, List, NONE, walk};
pub use peer_map::PeerMap;
pub use slab::Handle;
pub(crate) use slab::Slab;
pub(crate) use stash::{CHUNK, Stash, Stashed};

use core::ops::DerefMut;

/// A table had no room for another entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a table is full; finish some operations first, or lend the engine larger tables")]
pub struct Full;

/// A table is too small for a size that was chosen with it, so some operation would wait for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[error(
    "the table of {table} has {has} entries, which is too few for {size} {unit}; lend it at least {needs}, or choose a smaller size"
)]
pub struct TooSmall {
    /// Which: `peers`, `requests` or `chunks`, in the order of [`Fixed`]'s parameters.
    pub table: &'static str,
    /// How many entries it can hold.
    pub has: usize,
    /// How many it must.
    pub needs: usize,
    size: usize,
    unit: &'static str,
}

impl TooSmall {
    /// Passes if the `table` has what `size` of that `unit` need.
    pub(crate) fn check(
        table: &'static str,
        (has, needs): (usize, usize),
        (size, unit): (usize, &'static str),
    ) -> Result<(), TooSmall> {
        if has >= needs { Ok(()) } else { Err(TooSmall { table, has, needs, size, unit }) }
    }
}

/// A slice that may be able to grow. Entries may move when it does.
///
/// # Safety
/// It must keep its entries as a `Vec` does: they hold the addresses of buffers.
pub unsafe trait Table<T>: DerefMut<Target = [T]> + Default {
    /// The most entries that it can ever hold.
    const LIMIT: usize;

    /// Adds an entry at the end.
    fn append(&mut self, entry: T) -> Result<(), Full>;

    /// Grows to at least `length` entries.
    #[inline]
    fn reach(&mut self, length: usize, fill: impl Fn() -> T) -> Result<(), Full> {
        while self.len() < length {
            self.append(fill())?;
        }
        Ok(())
    }
}

// SAFETY: it is such a vector.
unsafe impl<T, const N: usize> Table<T> for heapless::Vec<T, N> {
    const LIMIT: usize = N;

    fn append(&mut self, entry: T) -> Result<(), Full> {
        self.push(entry).map_err(|_| Full)
    }
}

/// The kinds of table that an engine needs.
pub trait Storage {
    /// One entry per peer.
    type Peers<T>: Table<T>;
    /// One entry per operation in flight and per message that waits for its receive.
    type Requests<T>: Table<T>;
    /// One entry per 256 bytes that wait for their receive, or for their acknowledgement.
    type Chunks<T>: Table<T>;
}

/// Const-sized tables, held inside the engine.
#[derive(Debug)]
pub struct Fixed<const PEERS: usize, const REQUESTS: usize, const CHUNKS: usize>;

impl<const PEERS: usize, const REQUESTS: usize, const CHUNKS: usize> Storage
    for Fixed<PEERS, REQUESTS, CHUNKS>
{
    type Peers<T> = heapless::Vec<T, PEERS>;
    type Requests<T> = heapless::Vec<T, REQUESTS>;
    type Chunks<T> = heapless::Vec<T, CHUNKS>;
}
