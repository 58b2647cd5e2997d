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

pub use crate::format::{Malformed, VERSION};
pub use active::*;
pub use address::*;
pub use card::*;
pub use datagram::*;
pub use frame::*;
pub use greeting::*;
pub use handshake::*;
pub use join::{Claim, JoinHeader, next_challenge};
pub use message::*;
pub use multicast::*;
pub use seal::*;

use zerocopy::{Immutable, IntoBytes};

/// The fixed part of a packet: a multiple of 8 bytes, and at most [`MAX_HEADER`].
pub trait Header: IntoBytes + Immutable {}

/// The size of the longest [`Header`].
pub const MAX_HEADER: usize = 56;
