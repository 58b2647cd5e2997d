//! A whole job, of up to a million ranks: the core's real start-up tree, schedules and agreement, with messages that are
//! counted and not carried. There are no engines, links or losses, so it gives no times.

mod collective;
mod shrink;
mod start;

use sinew_core::Peer;
use sinew_core::coll::Nodes;
use sinew_core::topology::Topology;
use sinew_core::wire::{AddressHeader, Interface};

/// That of a host with loopback, one other interface, and a name of eight letters.
const ADDRESS: usize = size_of::<AddressHeader>() + 2 * size_of::<Interface>() + 8;
/// The size of the host's entry for a peer in its `shm` transport. A test of the host's heap checks the sum.
const NEIGHBOUR: usize = 24;

/// A job whose ranks fill one node after another.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// At least 2.
    pub ranks: u32,
    /// At least 1.
    pub ranks_per_node: u32,
    /// That of each node.
    pub topology: Topology,
}

/// What one operation of a job takes. Each figure but the first is that of the rank which has the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// The longest chain of messages in which each waits for the one before.
    pub rounds: u32,
    /// Those that a rank sends and receives. Publishing a slot in shared memory counts as one, and so does reading one.
    pub messages: u64,
    /// The bytes that those carry.
    pub bytes: u64,
    /// How many other ranks they are with.
    pub peers: usize,
}

impl Job {
    /// How many nodes it has.
    pub fn nodes(&self) -> u32 {
        self.ranks.div_ceil(self.ranks_per_node)
    }

    /// The bytes of the address table, which each node holds once. This is calculated.
    pub fn table_bytes(&self) -> usize {
        self.ranks as usize * (ADDRESS + size_of::<usize>())
    }

    /// The bytes of a rank's own tables that have an entry for each rank of the job: the world's members and their
    /// nodes, each one's lane, its entry in the `shm` transport, and the indexes of the engine's and the connections' peers.
    /// This is calculated.
    pub fn bytes_per_rank(&self) -> usize {
        let each = size_of::<Peer>() + 1 + NEIGHBOUR + 2 * size_of::<u32>();
        self.ranks as usize * each + Nodes::table_length(self.ranks) * size_of::<u32>()
    }
}

#[derive(Clone, Default)]
struct Load {
    messages: u64,
    bytes: u64,
    peers: Vec<u32>,
}

/// Each rank's load, and the latest round so far.
struct Tally(Vec<Load>, u32);

impl Tally {
    fn new(ranks: u32) -> Tally {
        Tally(vec![Load::default(); ranks as usize], 0)
    }

    /// One end of a message.
    fn touch(&mut self, rank: u32, peer: Option<u32>, bytes: usize) {
        let load = &mut self.0[rank as usize];
        (load.messages, load.bytes) = (load.messages + 1, load.bytes + bytes as u64);
        if let Some(peer) = peer
            && let Err(place) = load.peers.binary_search(&peer)
        {
            load.peers.insert(place, peer);
        }
    }

    /// A message that arrives in this round.
    fn count(&mut self, from: u32, to: u32, bytes: usize, round: u32) {
        self.touch(from, Some(to), bytes);
        self.touch(to, Some(from), bytes);
        self.1 = self.1.max(round);
    }

    fn cost(&self) -> Cost {
        let most = |of: fn(&Load) -> u64| self.0.iter().map(of).max().unwrap_or(0);
        let peers = most(|load| load.peers.len() as u64) as usize;
        Cost { rounds: self.1, messages: most(|it| it.messages), bytes: most(|it| it.bytes), peers }
    }
}
