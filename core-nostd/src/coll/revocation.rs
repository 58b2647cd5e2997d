//! What the first rank to shrink a team tells the others, so that their waits fail and they join in.

use crate::engine::Fault;
use crate::{Context, Peer};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The payload of an active message with the tag [`REVOKE`](crate::active::REVOKE). Peers are
/// ranks of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Revocation {
    team: U32,
    lost: U32,
    fault: U32,
    /// A rank that failed to make a team, and so lacks all from a context on. All ones for none.
    unmade: [U32; 2],
}

impl Revocation {
    /// For the team of this context. `unmade` is a rank, and the first context that it failed to make.
    pub fn new(team: Context, loss: (Peer, Fault), unmade: Option<(Peer, Context)>) -> Self {
        let [team, lost, fault] = [team.0, loss.0.0, loss.1 as u32].map(U32::new);
        let unmade = unmade.map_or([u32::MAX; 2], |(rank, first)| [rank.0, first.0]);
        Revocation { team, lost, fault, unmade: unmade.map(U32::new) }
    }

    /// The context of the team that is being shrunk.
    pub fn team(&self) -> Context {
        Context(self.team.get())
    }

    /// The rank that it has lost, and how.
    pub fn loss(&self) -> (Peer, Fault) {
        let fault = Fault::ALL.get(self.fault.get() as usize);
        (Peer(self.lost.get()), *fault.unwrap_or(&Fault::Malformed))
    }

    /// Whether it fails the waits in a team: any with the lost rank, and any that a member lacks.
    pub fn covers(&self, team: Context, members: &[Peer]) -> bool {
        let [rank, first] = self.unmade.map(U32::get);
        members.contains(&self.loss().0) || (team.0 >= first && members.contains(&Peer(rank)))
    }
}
