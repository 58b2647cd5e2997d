//! Which ranks have joined a job at rank 0, and who may.
//!
//! Only requests that were sealed with the job's key come this far.

use crate::Peer;
use crate::wire::AddressHeader;

/// The process that holds a rank.
#[derive(Clone, Copy)]
pub struct Member {
    connection: u32,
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
}

/// Rank 0's table of the ranks. The caller numbers its connections.
pub struct Members<'a> {
    table: &'a mut [Option<Member>],
    missing: usize,
}

impl<'a> Members<'a> {
    /// `table` has an empty entry for each rank of the job.
    pub fn new(table: &'a mut [Option<Member>]) -> Members<'a> {
        Members { missing: table.len() - 1, table }
    }

    /// The connection over which `rank` has joined.
    pub fn connection(&self, rank: Peer) -> Option<u32> {
        Some(self.table.get(rank.index())?.as_ref()?.connection)
    }

    /// Gives a process the rank that its address claims. One that has not heard from us in time calls again,
    /// and then this returns its earlier connection.
    pub fn admit(
        &mut self,
        claim: &AddressHeader,
        connection: u32,
    ) -> Result<Option<u32>, Refusal> {
        let (rank, size, identity) = (Peer(claim.rank.get()), claim.ranks.get(), claim.id.get());
        if size as usize != self.table.len() {
            return Err(Refusal::Size(rank, size, self.table.len()));
        }
        match self.table.get_mut(rank.index()) {
            Some(entry) if rank.0 != 0 && entry.is_none_or(|old| old.identity == identity) => {
                self.missing -= usize::from(entry.is_none());
                Ok(entry.replace(Member { connection, identity }).map(|old| old.connection))
            }
            _ => Err(Refusal::Taken(rank)),
        }
    }

    /// A process that hangs up leaves its rank to a successor.
    pub fn hang_up(&mut self, rank: Peer, connection: u32) {
        if self.connection(rank) == Some(connection) {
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
