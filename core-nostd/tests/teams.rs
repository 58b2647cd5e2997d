//! What the ranks of a team work out from each other's addresses and calls.

use sinew_core::coll::select::Layout;
use sinew_core::coll::{Blocks, Collective, Misfit, Nodes, Revocation, Shape};
use sinew_core::config::Lanes;
use sinew_core::engine::Fault;
use sinew_core::wire::AddressHeader;
use sinew_core::{Context, Peer};

fn member(machine: u64, cpus: u16, lanes: Lanes) -> AddressHeader {
    let mut header = AddressHeader::default();
    (header.machine, header.cpus, header.lanes) = (machine.into(), cpus.into(), lanes.bits() as u8);
    header
}

#[test]
fn nodes_are_numbered_by_their_lowest_ranks_and_need_shared_memory() {
    let shm = |machine| member(machine, 8, Lanes::SHM);
    let members = [shm(9), shm(2), member(9, 8, Lanes::TCP), shm(9), shm(2)];
    let mut table = [0; Nodes::table_length(5)];
    let layout = Layout::of(&members, &mut table);
    assert_eq!((layout.ranks, layout.nodes, layout.oversubscribed), (5, 3, false));
    let nodes = Nodes::new(&table);
    assert_eq!([0, 1, 2].map(|node| nodes.members(node)), [&[0, 3][..], &[1, 4], &[2]]);
    assert_eq!([0, 1, 2, 3, 4].map(|rank| nodes.of(rank)), [0, 1, 2, 0, 1]);
}

#[test]
fn a_team_is_oversubscribed_if_any_processors_have_too_many_members() {
    for (machines, expected) in [([1, 2, 1, 2], false), ([1, 2, 1, 1], true)] {
        let members = machines.map(|machine| member(machine, 2, Lanes::SHM));
        assert_eq!(Layout::of(&members, &mut [0; 13]).oversubscribed, expected);
    }
}

#[test]
fn an_empty_block_hides_no_overlap() {
    let mut shape = Shape::new(Collective::Allgatherv, 0, 3, 0, 1);
    shape.receives = Blocks::listed(&[2..4, 1..1, 0..3]);
    assert_eq!(shape.fit(None, 4, &mut [0; 3]), Err(Misfit::Overlap("buffer", 2, 0..3, 0, 2..4)));
    shape.receives = Blocks::listed(&[2..4, 1..1, 0..2]);
    assert_eq!((shape.fit(None, 4, &mut [0; 3]), shape.count), (Ok(()), 2));
}

#[test]
fn a_revocation_covers_teams_with_the_lost_rank_and_those_that_a_member_lacks() {
    let revocation =
        Revocation::new(Context(0), (Peer(3), Fault::Died), Some((Peer(1), Context(6))));
    let covers = |team, members: [u32; 2]| revocation.covers(Context(team), &members.map(Peer));
    assert!(covers(2, [0, 3]) && covers(6, [0, 1]));
    assert!(!covers(4, [0, 1]) && !covers(6, [0, 2]));
}
