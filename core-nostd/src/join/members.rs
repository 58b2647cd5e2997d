//! Which ranks have joined a job, and who may.

use crate::wire::AddressHeader;
use crate::{Nanos, Peer};

/// The process that holds a rank.
#[derive(Clone, Copy)]
pub struct Member {
    ticket: u64,
    /// The id in its address, which is random and so tells processes apart.
    identity: u64,
}

/// Why a process gets no rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Refusal {
    #[error("rank {0} says that the job has {1} ranks, and rank 0 says {2}")]
    Size(Peer, u32, usize),
    #[error("two processes claim rank {0}; give each its own SINEW_RANK")]
    Taken(Peer),
    /// It has called again. Its earlier claim may yet be withdrawn, so this one is kept in reserve.
    #[error("rank {0} has joined already")]
    Repeated(Peer),
}

impl Refusal {
    /// How long it is held back. The rank's holder may have hung up, with the news still on its way up the tree.
    pub fn delay(self) -> Nanos {
        match self {
            Refusal::Size(..) => Nanos(0),
            Refusal::Taken(_) => Nanos::millis(250),
            Refusal::Repeated(_) => Nanos::NEVER,
        }
    }
}

/// Rank 0's table of the ranks. Each claim to one has a ticket, which its process draws anew for each call.
pub struct Members<'a> {
    table: &'a mut [Option<Member>],
    missing: usize,
}

impl<'a> Members<'a> {
    /// `table` has an empty entry for each rank of the job.
    pub fn new(table: &'a mut [Option<Member>]) -> Members<'a> {
        Members { missing: table.len() - 1, table }
    }

    /// That of the claim which holds `rank`.
    pub fn ticket(&self, rank: Peer) -> Option<u64> {
        Some(self.table.get(rank.index())?.as_ref()?.ticket)
    }

    /// Gives a process the rank that its address claims.
    pub fn admit(&mut self, claim: &AddressHeader, ticket: u64) -> Result<(), Refusal> {
        let (rank, size, identity) = (Peer(claim.rank.get()), claim.ranks.get(), claim.id.get());
        if size as usize != self.table.len() {
            return Err(Refusal::Size(rank, size, self.table.len()));
        }
        match self.table.get_mut(rank.index()) {
            Some(entry @ None) if rank.0 != 0 => {
                (*entry, self.missing) = (Some(Member { ticket, identity }), self.missing - 1);
                Ok(())
            }
            Some(Some(holder)) if holder.identity == identity => Err(Refusal::Repeated(rank)),
            _ => Err(Refusal::Taken(rank)),
        }
    }

    /// A process that hangs up leaves its rank to a successor.
    pub fn withdraw(&mut self, rank: Peer, ticket: u64) {
        if self.ticket(rank) == Some(ticket) {
            self.table[rank.index()] = None;
            self.missing += 1;
        }
    }

    /// Whether every rank has joined.
    pub fn is_complete(&self) -> bool {
        self.missing == 0
    }

    /// The ranks that have not.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (1..self.table.len()).filter(|&rank| self.table[rank].is_none())
    }
}
