//! What a connection needs of tables that cannot grow, so that it never waits for room that cannot come.
//!
//! A packet is queued whole, and a datagram is taken only if it could be kept. So queued packets leave
//! room for a datagram, and datagrams that must wait leave room for both.

use super::endpoint::Segment;
use super::local::LocalEnd;
use crate::proto::Profile;
use crate::table::{CHUNK, Full, NONE, Slab, Stash, Storage, TooSmall};
use crate::wire::{Datagram, Frame, MAX_HEADER};

/// An amount of the store.
#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    segments: usize,
    chunks: usize,
}

/// The payload of a datagram on a link of this MTU.
#[inline]
pub(super) fn payload_of(mtu: usize) -> usize {
    mtu.max(128) - Datagram::HEADER
}

impl Room {
    /// For one datagram with this payload.
    #[inline]
    pub fn datagram(payload: usize) -> Room {
        Room { segments: 1, chunks: payload.div_ceil(CHUNK) }
    }

    /// For `bytes` of the stream, in datagrams with this payload.
    #[inline]
    pub fn stream(bytes: usize, payload: usize) -> Room {
        // Each segment, and the part of the last one that is topped up, may end in a part of a chunk.
        let segments = bytes.div_ceil(payload);
        Room { segments, chunks: bytes.div_ceil(CHUNK) + segments }
    }

    #[inline]
    pub fn and(self, other: Room) -> Room {
        Room { segments: self.segments + other.segments, chunks: self.chunks + other.chunks }
    }
}

impl<S: Storage> LocalEnd<S> {
    const SEGMENTS: usize = Slab::<Segment, S>::LIMIT;

    /// Whether the store's tables stop short of what memory allows.
    pub const IS_BOUNDED: bool = Self::SEGMENTS < NONE as usize || Stash::<S>::IS_BOUNDED;

    #[inline]
    pub fn reserve(&mut self, room: Room) -> Result<(), Full> {
        self.segments.reserve(room.segments)?;
        self.stash.reserve(room.chunks * CHUNK)
    }

    /// Whether the store would have `room`, for packets with `payload` bytes, if it were empty.
    pub fn check(room: Room, payload: usize) -> Result<(), TooSmall> {
        let size = (payload, "bytes in a packet");
        TooSmall::check("chunks", (Stash::<S>::LIMIT, room.chunks), size)?;
        TooSmall::check("requests", (Self::SEGMENTS, room.segments), size)
    }

    /// Makes sure that the tables can serve a peer behind this MTU.
    pub fn fit(&mut self, profile: &Profile, mtu: usize) -> Result<(), TooSmall> {
        let longest = profile.max_packet.max(profile.max_whole).max(profile.max_short);
        let framed = longest.saturating_add(size_of::<Frame>() + MAX_HEADER);
        let room = Room::stream(framed, payload_of(mtu)).and(Room::datagram(payload_of(mtu)));
        Self::check(room, longest)?;
        self.headroom.segments = self.headroom.segments.max(room.segments);
        self.headroom.chunks = self.headroom.chunks.max(room.chunks);
        Ok(())
    }
}
