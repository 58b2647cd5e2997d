//! Buffers that an operation holds across calls, and bytes that another process may change at any time.
//!
//! A buffer has a [`Kind`], which says whose memory it is, and a layout, which its [`Cursor`] walks:
//! contiguous, a list of [`Segment`]s, or made by a [`Packer`]. A protocol only passes cursors on, a
//! piece at a time. The processor's loads and stores, which suit both of today's kinds, are in `copy`.

mod copy;
mod cursor;

pub use copy::{CAN_STREAM, Foreign};
pub(crate) use copy::{MOST_WATCHED, copy, prefetch, prefetch_lines, stream, trade};
pub use cursor::{Cursor, PACKED_PIECE, Packer, ReceiveBuffer, Segment, SendBuffer};

/// Whose memory a buffer is in. Each transport has a protocol table for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The application allocated it.
    Ordinary,
    /// Sinew allocated it, so neighbours can map it, and a card registers it only once.
    Shared,
}

impl Kind {
    /// Every kind, in order.
    pub const ALL: [Kind; 2] = [Kind::Ordinary, Kind::Shared];
}
