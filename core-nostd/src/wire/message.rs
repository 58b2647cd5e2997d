//! The packets of messages and of one-sided access. They travel on lanes that are reliable and ordered.

use super::{Header, MAX_HEADER, Malformed};
use crate::access::{Key, Update};
use crate::memory::Foreign;
use crate::table::Handle;
use static_assertions::const_assert_eq;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The word that every packet starts with: the kind in byte 0, flags in byte 1, and an argument in bytes 4 to 7.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub(crate) struct Lead(U64);

impl Lead {
    #[inline]
    fn kind(self) -> u8 {
        self.0.get() as u8
    }

    /// The key whose index is the argument.
    pub fn key(self, secret: U64) -> Key {
        Key::new(self.argument(), secret.get())
    }

    pub fn flags(self) -> Flags {
        Flags::from_bits_retain((self.0.get() >> 8) as u8)
    }

    #[inline]
    pub fn argument(self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u8 {
        /// `Announce`: the receiver may read the region.
        const READABLE = 1;
        /// `Announce`: the sender would copy half if asked.
        const SHARE = 2;
        /// `Done`: the message was taken back at the sender's wish.
        const REVOKED = 4;
        /// `Done`: the receiver is closing, and never received the message.
        const DISCARDED = 8;
        /// `Announce`: packets are faster than reading. `Pull`: the receiver may yet read, and will say `Done`.
        const WATCHED = 16;
        /// `Announce`: the receiver may take the message before its receive. `Pull`, `Done`: it does.
        const EARLY = 32;
        /// `Done`: the receiver did not take all of it, for the reason in the argument.
        const REFUSED = 64;
    }
}

/// Memory that a peer may copy to or from. Only the lane that made it gives the fields a meaning.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Region {
    /// Where it is.
    pub address: U64,
    /// What gives access to it.
    pub key: U64,
    /// If not zero, `address` is that of a list of this many segments.
    pub segments: U64,
}

macro_rules! packets {
    ($($(#[$doc:meta])* $name:ident = $kind:literal, $size:literal { $($field:ident: $type:ty),* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
            #[repr(C)]
            pub(crate) struct $name { pub lead: Lead, $(pub $field: $type),* }
            impl $name {
                #[inline]
                pub fn new(argument: u32, $($field: impl Into<$type>),*) -> Self {
                    let lead = Lead(($kind | u64::from(argument) << 32).into());
                    $name { lead, $($field: $field.into()),* }
                }

                #[allow(dead_code, reason = "not every kind has flags")]
                pub fn with(mut self, flags: Flags) -> Self {
                    self.lead = Lead(self.lead.0 | u64::from(flags.bits()) << 8);
                    self
                }
            }
            impl Header for $name {}
            const_assert_eq!(size_of::<$name>(), $size);
            static_assertions::const_assert!($size <= MAX_HEADER);
        )*

        #[derive(Clone, Copy, Debug)]
        #[allow(dead_code, reason = "a `Next` header has nothing to read")]
        pub(crate) enum Packet<'a> { $($name(&'a $name)),* }

        impl<'a> Packet<'a> {
            /// Splits a packet into its header and its payload. The header is in `front`; the
            /// payload is all in `front` or all in `back`.
            #[inline(always)]
            pub fn parse(front: &'a [u8], back: Foreign<'a>) -> Result<(Self, Foreign<'a>), Malformed> {
                let (lead, _) = Lead::read_from_prefix(front).map_err(|_| Malformed)?;
                let (packet, rest) = match lead.kind() {
                    $($kind => {
                        let (header, rest) = $name::ref_from_prefix(front).map_err(|_| Malformed)?;
                        (Packet::$name(header), rest)
                    })*
                    _ => return Err(Malformed),
                };
                Ok((packet, payload(rest, back)?))
            }
        }
    };
}

packets! {
    /// A whole message. The argument is its context.
    Whole = 1, 16 { tag: U64 }
    /// The start of a message that goes on in `Next` packets. The argument is its context.
    First = 2, 24 { tag: U64, length: U64 }
    /// More of the message that the last `First` began.
    Next = 3, 8 {}
    /// A message whose data stays with its sender until it is matched. The argument is its context.
    Announce = 4, 56 { tag: U64, length: U64, send: U64, region: Region }
    /// Asks for the first `length` bytes of an announced message, in `Data` packets.
    Pull = 5, 32 { send: U64, receive: U64, length: U64 }
    /// The next bytes of a pulled message.
    Data = 6, 16 { receive: U64 }
    /// Offers the sender a part to write into `region` itself. The argument is the offer's ticket.
    Share = 7, 56 { send: U64, offset: U64, length: U64, region: Region }
    /// The receiver needs nothing more of an announced message.
    Done = 8, 16 { send: U64 }
    /// Asks for an announced message back, unless it has been matched.
    Revoke = 9, 16 { send: U64 }
    /// Lets the peer send this many more bytes unannounced. The argument is the window of its own sender.
    Credit = 10, 16 { bytes: U64 }
    /// The start of a write, which goes on in `Next` packets. The argument is the key's index, as
    /// in the three below.
    Put = 11, 32 { secret: U64, offset: U64, length: U64 }
    /// Asks for bytes of a region, in `Data` packets.
    Get = 12, 40 { secret: U64, offset: U64, length: U64, request: U64 }
    /// An atomic operation, whose code is in place of the flags. It is answered unless `request` is 0.
    Modify = 13, 48 { secret: U64, offset: U64, operand: U64, expected: U64, request: U64 }
    /// Asks for a region's length and rights, and for its memory if that can be shared.
    Describe = 14, 24 { secret: U64, request: U64 }
    /// Asks whether any put or unanswered atomic has been refused since the last.
    Flush = 15, 16 { request: U64 }
    /// Ends a request of the receiver's, or with `request` 0 the sender's put. The argument is 0,
    /// the code of a denial, or any other to say that the data could not be had.
    /// To a `Describe` of a region that the lane's card can reach, it gives the address and the key for that.
    Answer = 16, 40 { request: U64, value: U64, address: U64, key: U64 }
    /// A `First` that also returns this many bytes of credit, which saves a `Credit`.
    FirstWithCredit = 17, 32 { tag: U64, length: U64, credit: U64 }
}

const_assert_eq!(memoffset::offset_of!(Announce, region), 32);
const_assert_eq!(memoffset::offset_of!(Share, region), 32);

/// The header bytes that go with a message that fits in one packet.
pub const WHOLE_HEADER: usize = size_of::<Whole>();

impl Whole {
    /// As [`Packet::parse`], for a caller that wants only this kind.
    #[inline(always)]
    pub fn parse<'a>(front: &'a [u8], back: Foreign<'a>) -> Option<(&'a Whole, Foreign<'a>)> {
        let (header, rest) = Whole::ref_from_prefix(front).ok()?;
        let is_whole = header.lead.kind() == Whole::new(0, 0).lead.kind();
        Some((header, payload(rest, back).ok()?)).filter(|_| is_whole)
    }
}

#[inline(always)]
fn payload<'a>(after_header: &'a [u8], back: Foreign<'a>) -> Result<Foreign<'a>, Malformed> {
    match (after_header.is_empty(), back.is_empty()) {
        (_, true) => Ok(after_header.into()),
        (true, false) => Ok(back),
        (false, false) => Err(Malformed),
    }
}

impl Modify {
    pub fn update(&self) -> Result<Update, Malformed> {
        Update::parse(self.lead.flags().bits(), self.operand.get(), self.expected.get())
    }
}

impl From<Handle> for U64 {
    fn from(handle: Handle) -> U64 {
        handle.0.into()
    }
}
