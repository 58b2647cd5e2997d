//! What a choice depends on in a team. Every rank works out the same from its members' addresses.

use crate::coll::segment::Geometry;
use crate::coll::{MAX_RADIX, Nodes, sort_ranks};
use crate::config::Lanes;
use crate::wire::AddressHeader;

/// What a team is like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// How many ranks it has.
    pub ranks: u32,
    /// How many nodes they are on.
    pub nodes: u32,
    /// How many of them the fullest node has.
    pub fullest: u32,
    /// Whether it is on one node, whose [`Hierarchy`](crate::coll::Hierarchy) has several levels.
    pub is_nested: bool,
    /// Whether ranks share processors, so that the number of messages matters more than their depth.
    pub oversubscribed: bool,
    /// The highest radix that pays: about how many messages a rank can send in the time that one
    /// takes to arrive.
    pub breadth: u32,
    /// The team segment of its fullest node, if every rank has mapped one.
    pub segment: Option<Geometry>,
    /// Whether cards join its nodes.
    pub has_cards: bool,
    /// Whether the `mcast` provider has been set up for it.
    pub has_mcast: bool,
    /// Whether the `mlx5` provider has.
    pub has_mlx5: bool,
}

impl Layout {
    /// Ranks that are spread evenly, with processors of their own and cheap sends, and no team segment.
    pub fn new(ranks: u32, nodes: u32) -> Layout {
        Layout {
            ranks,
            nodes,
            fullest: ranks.div_ceil(nodes.max(1)),
            breadth: MAX_RADIX,
            ..Layout::default()
        }
    }

    /// That of a team with these members, before any provider is set up. It fills the table of [`Nodes`].
    pub fn of(members: &[AddressHeader], nodes: &mut [u32]) -> Layout {
        let member = |rank: u32| &members[rank as usize];
        let processors = |rank| (member(rank).machine.get(), member(rank).first_cpu.get());
        let oversubscribed = sort_ranks(&mut nodes[..members.len()], processors)
            .chunk_by(|&a, &b| processors(a) == processors(b))
            .any(|ranks| ranks.iter().any(|&it| ranks.len() > member(it).cpus.get().into()));
        // A node is the ranks that the `shm` lane joins.
        let nodes = Nodes::arrange(nodes, |rank| {
            let AddressHeader { lanes, machine, node, user, .. } = *member(rank);
            let shares = Lanes::from_bits_truncate(lanes.into()).intersects(Lanes::SHM);
            if shares { Ok((machine.get(), node.get(), user.get())) } else { Err(rank) }
        });
        Layout {
            oversubscribed,
            fullest: nodes.fullest(),
            has_cards: members.iter().all(|member| member.card.lanes != 0),
            // On rings and sockets alike, a send takes a good part of a message's whole time.
            breadth: 4,
            ..Layout::new(members.len() as u32, nodes.count())
        }
    }

    /// Whether it has several nodes, and any has several ranks.
    pub(super) const fn has_levels(&self) -> bool {
        1 < self.nodes && self.nodes < self.ranks
    }
}
