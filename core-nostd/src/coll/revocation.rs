//! What the ranks that shrink a team tell the others, so that their waits fail and they join in.
//!
//! It spreads over a binomial graph: each rank passes it to those 1, 2, 4 and so on above it, round the end of the team.
//! In place of one that is lost it takes the next, so it reaches every living rank, and finds every dead one.

use super::agreement::AgreementId;
use crate::engine::Fault;
use crate::table::NONE;
use crate::{Context, Peer};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The call that has made a team: the context of the team that it was made from, and how many such calls that has
/// had before. It is the same on all ranks, so the revocations of those on which the call fails are one.
pub type Making = (Context, u32);

/// The payload of an active message with the tag [`REVOKE`](crate::active::REVOKE). Peers are
/// ranks of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Revocation {
    team: U32,
    number: U32,
    /// All ones while no loss is known. It then fails no wait, and only has the ranks look for one.
    lost: U32,
    fault: U32,
    /// A [`Making`] that has failed on some rank, which so lacks its team and the later ones. All ones for none.
    unmade: [U32; 2],
}

impl Revocation {
    /// For the team that is to have this agreement.
    pub fn new(id: AgreementId, loss: Option<(Peer, Fault)>, unmade: Option<Making>) -> Self {
        let (lost, fault) = loss.map_or((NONE, 0), |(peer, fault)| (peer.0, fault as u32));
        let [team, number, lost, fault] = [id.team.0, id.number, lost, fault].map(U32::new);
        let unmade = unmade.map_or([NONE; 2], |(parent, call)| [parent.0, call]);
        Revocation { team, number, lost, fault, unmade: unmade.map(U32::new) }
    }

    /// The agreement that it calls the ranks to.
    pub fn id(&self) -> AgreementId {
        AgreementId { team: Context(self.team.get()), number: self.number.get() }
    }

    /// The rank that the team has lost, and how.
    pub fn loss(&self) -> Option<(Peer, Fault)> {
        let fault = Fault::ALL.get(self.fault.get() as usize).unwrap_or(&Fault::Malformed);
        (self.lost != NONE).then_some((Peer(self.lost.get()), *fault))
    }

    /// Whether it says nothing that `known` has not.
    pub fn is_implied_by(&self, known: &Revocation) -> bool {
        self.id() == known.id()
            && (self.lost == NONE || self.lost == known.lost)
            && (self.unmade[0] == NONE || self.unmade == known.unmade)
    }

    /// Whether it fails the waits in a team: any with the lost rank, and any that a member may lack.
    pub fn covers(&self, making: Option<Making>, members: &[Peer]) -> bool {
        let [parent, first] = self.unmade.map(U32::get);
        let may_be_lacking = making.is_some_and(|it| it.0.0 == parent && it.1 >= first);
        self.loss().is_some_and(|loss| may_be_lacking || members.contains(&loss.0))
    }

    /// Those that `rank` of `size` passes it to, the farthest first. Where ranks are lost, some come more than once.
    pub fn targets(
        rank: u32,
        size: u32,
        is_lost: impl Fn(u32) -> bool,
    ) -> impl Iterator<Item = u32> {
        let distances = (0..u32::BITS).rev().map(|bit| 1 << bit).filter(move |&it| it < size);
        let above =
            move |distance| ((u64::from(rank) + u64::from(distance)) % u64::from(size)) as u32;
        distances.filter_map(move |distance| (distance..size).map(above).find(|&it| !is_lost(it)))
    }
}
