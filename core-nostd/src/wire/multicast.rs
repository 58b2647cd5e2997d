//! What comes before the payload of a multicast packet.

use super::VERSION;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Says whose packet it is, and where its payload belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Label {
    /// The team's random key, with the wire version in its lowest byte.
    key: U64,
    call: U32,
    /// Whose block it is from.
    pub sender: U32,
    /// Its number in that block.
    pub index: U64,
}

static_assertions::assert_eq_size!(Label, [u8; 24]);

impl Label {
    /// Its bytes.
    pub const SIZE: usize = size_of::<Label>();

    /// For the first packet of a team's call.
    pub fn new(key: u64, call: u32) -> Label {
        let key = (key << 8 | u64::from(VERSION)).into();
        Label { key, call: call.into(), sender: 0.into(), index: 0.into() }
    }

    /// For another packet of the same call.
    #[must_use]
    pub fn of(self, sender: u32, index: u64) -> Label {
        Label { sender: sender.into(), index: index.into(), ..self }
    }

    /// The label that `packet` starts with, if it is of the same team and call as this one.
    pub fn find(self, packet: &[u8]) -> Option<Label> {
        let (label, _) = Label::read_from_prefix(packet).ok()?;
        ((label.key, label.call) == (self.key, self.call)).then_some(label)
    }
}
