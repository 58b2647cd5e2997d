//! Every byte that crosses between engines. No other module indexes a packet.
//!
//! Fields are little-endian and headers need no alignment. `docs/protocol.md` has the layouts.

mod active;
mod address;
mod card;
mod datagram;
mod frame;
mod greeting;
mod handshake;
mod join;
mod message;
mod multicast;
mod seal;

pub use active::*;
pub use address::*;
pub use card::*;
pub use datagram::*;
pub use frame::*;
pub use greeting::*;
pub use handshake::*;
pub use join::*;
pub use message::*;
pub use multicast::*;
pub use seal::*;

use zerocopy::{Immutable, IntoBytes};

/// Changes whenever a layout or its meaning does. Lanes compare it when they connect.
pub const VERSION: u8 = 3;

/// The fixed part of a packet: a multiple of 8 bytes, and at most [`MAX_HEADER`].
pub trait Header: IntoBytes + Immutable {}

/// The size of the longest [`Header`].
pub const MAX_HEADER: usize = 56;

/// Bytes that are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bytes are not a packet of this wire version")]
pub struct Malformed;
