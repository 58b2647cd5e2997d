//! What packets and packed keys share: their version, and the error of reading one.

/// Changes whenever a layout or its meaning does. Lanes compare it when they connect.
pub const VERSION: u8 = 3;

/// Bytes that are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bytes are not a packet of this wire version")]
pub struct Malformed;
