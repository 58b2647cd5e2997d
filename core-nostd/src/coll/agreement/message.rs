//! What neighbours in the tree tell each other.

use crate::Context;
use crate::wire::Malformed;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// Names an agreement: a team, and how many it has had before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AgreementId {
    /// The team's context.
    pub team: Context,
    /// Its number there.
    pub number: u32,
}

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Kind {
    /// To an adopted child, which may not know of the loss yet.
    Query = 1,
    /// To the parent: the view of a subtree, and the ballot that all of it has accepted, if there is one.
    Report = 2,
    /// To a child: the root's view.
    Propose = 3,
    /// Every living rank has accepted the same view.
    Commit = 4,
    /// The receiver has been given up for lost.
    Exclude = 5,
    /// The sender has been, and takes no further part.
    Withdraw = 6,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub kind: Kind,
    pub is_unready: bool,
    team: U32,
    number: U32,
    /// The rank that has proposed, or all ones.
    pub ballot: U32,
    pub highest: U32,
    /// How many of the ranks that follow are the view's. The others are those that the sender knows to be lost.
    pub absent: U32,
}

impl Header {
    pub fn new(id: AgreementId, kind: Kind) -> Header {
        let [team, number, ballot, highest, absent] =
            [id.team.0, id.number, u32::MAX, 0, 0].map(U32::new);
        Header { kind, is_unready: false, team, number, ballot, highest, absent }
    }
}

/// The payload of an active message with the tag [`AGREE`](crate::active::AGREE).
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub(super) header: Header,
    pub(super) absent: &'a [U32],
    pub(super) lost: &'a [U32],
}

impl<'a> Message<'a> {
    /// Reads one, which must be all of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (header, rest) = Header::try_read_from_prefix(bytes).map_err(|_| Malformed)?;
        let ranks = <[U32]>::ref_from_bytes(rest).map_err(|_| Malformed)?;
        let (absent, lost) =
            ranks.split_at_checked(header.absent.get() as usize).ok_or(Malformed)?;
        Ok(Message { header, absent, lost })
    }

    /// The agreement that it is part of.
    pub fn id(&self) -> AgreementId {
        AgreementId { team: Context(self.header.team.get()), number: self.header.number.get() }
    }

    /// The answer of a rank whose part is over, if its sender waits for one. That takes no state, because a rank
    /// decides only once every living one has the view.
    pub fn late_answer(&self, has_decided: bool) -> Option<[u8; size_of::<Header>()]> {
        let kind = if has_decided { Kind::Commit } else { Kind::Withdraw };
        let waits = matches!(self.header.kind, Kind::Query | Kind::Report | Kind::Propose);
        waits.then(|| zerocopy::transmute!(Header::new(self.id(), kind)))
    }
}
