//! What the ranks of a team work out from each other's addresses and calls.

use sinew_core::coll::{Collective, Misfit, Nodes, Revocation, Shape};
use sinew_core::config::Lanes;
use sinew_core::engine::Fault;
mod common;

use common::{Cluster, Heap};
use sinew_core::coll::{Call, Failure, Run, Scheduler};
use sinew_core::select::Layout;
use sinew_core::wire::AddressHeader;
use sinew_core::{Context, Nanos, Peer};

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
        assert_eq!(Layout::of(&members, &mut [0; Nodes::table_length(4)]).oversubscribed, expected);
    }
}

#[test]
fn an_empty_block_hides_no_overlap() {
    let mut shape = Shape::new(Collective::Allgatherv, 0, 3, 0, 1);
    shape.set_blocks(&[], &[2..4, 1..1, 0..3]);
    assert_eq!(shape.fit(None, 4, &mut [0; 3]), Err(Misfit::Overlap("buffer", 2, 0..3, 0, 2..4)));
    shape.set_blocks(&[], &[2..4, 1..1, 0..2]);
    assert_eq!((shape.fit(None, 4, &mut [0; 3]), shape.count), (Ok(()), 2));
}

#[test]
fn a_revocation_covers_teams_with_the_lost_rank_and_those_that_a_member_lacks() {
    let id = sinew_core::coll::agreement::AgreementId { team: Context(0), number: 0 };
    let revocation = Revocation::new(id, Some((Peer(3), Fault::Died)), Some((Context(2), 5)));
    let covers = |team, call, members: [u32; 2]| {
        revocation.covers(Some((Context(team), call)), &members.map(Peer))
    };
    assert!(covers(0, 0, [0, 3]) && covers(2, 5, [0, 1]) && covers(2, 6, [0, 1]));
    assert!(!covers(2, 4, [0, 1]) && !covers(0, 5, [0, 1]));
    assert!(!Revocation::new(id, None, None).covers(None, &[Peer(0), Peer(u32::MAX)]));
}

/// A rank's part in a fanout from rank 0, which talks to each other rank itself.
fn fanout(rank: u32, members: &[Peer], sequence: u32) -> Call<'_> {
    let mut shape = Shape::new(Collective::Fanout, rank, members.len() as u32, 0, 1);
    shape.radix = 4;
    let algorithm = &Collective::Fanout.algorithms()[0];
    Call { algorithm, shape, members, context: Context(1), sequence, ..Call::default() }
}

#[test]
fn each_rank_names_a_culprit_in_its_own_numbering() {
    let (roots, readers) = ([2, 1, 0].map(Peer), [2, 77, 0].map(Peer));
    // A member, and then a peer outside the team.
    for (told, heard) in [(1, 77), (9, 9)] {
        let (mut cluster, mut root, mut reader) =
            (Cluster::<Heap>::new(3, 8, 4096), Run::default(), Run::default());
        root.fail(Failure::Lost(Peer(told), Fault::Died));
        assert!(root.advance(&mut cluster.0[2], &fanout(0, &roots, 0)).is_some());
        cluster.settle();
        let outcome = reader.advance(&mut cluster.0[0], &fanout(2, &readers, 0));
        assert_eq!(outcome, Some(Err(Failure::Lost(Peer(heard), Fault::Died))));
    }
}

#[test]
fn a_message_wakes_only_its_own_task_and_is_not_reported_to_the_engines_owner() {
    let (mut cluster, members) = (Cluster::<Heap>::new(2, 8, 4096), [0, 1].map(Peer));
    let mut scheduler = Scheduler::<Heap>::default();
    let mut tasks = Vec::from_iter((0..20).map(|_| (scheduler.add().unwrap(), Run::default())));
    for (id, _) in &tasks {
        scheduler.start(*id, None);
    }
    for ((id, run), sequence) in tasks.iter_mut().zip(0..) {
        assert!(run.advance(&mut cluster.0[1], &fanout(1, &members, sequence)).is_none());
        scheduler.wait(*id, run, &mut cluster.0[1]);
    }
    assert_eq!(scheduler.first(), None);

    assert!(Run::default().advance(&mut cluster.0[0], &fanout(0, &members, 7)).is_some());
    cluster.settle();
    assert!(!cluster.0[1].has_reported());
    scheduler.wake(&mut cluster.0[1]);
    let (id, run) = &mut tasks[7];
    assert_eq!(scheduler.first(), Some(*id));
    assert_eq!(run.advance(&mut cluster.0[1], &fanout(1, &members, 7)), Some(Ok(())));
    assert_eq!(scheduler.end(*id), None);
}

#[test]
fn queued_tasks_take_turns_and_one_stall_is_reported_for_them_all() {
    let mut scheduler = Scheduler::<Heap>::default();
    let [second, first] = [(); 2].map(|()| scheduler.add().unwrap());
    scheduler.start(first, None);
    scheduler.start(second, Some(first));
    assert_eq!((scheduler.first(), scheduler.after(first)), (Some(first), None));
    let reviews = [5, 14, 15, 99].map(|now| scheduler.review(Nanos(now), Nanos(10)));
    assert_eq!(reviews, [None, None, Some(first), None]);
    assert_eq!((scheduler.end(first), scheduler.end(second)), (Some(second), None));
    assert!(scheduler.is_idle());
}

#[test]
fn a_split_numbers_a_colour_by_key_and_then_by_rank() {
    use sinew_core::coll::split::{Wish, members};
    let wishes =
        [(1, 9), (0, 0), (1, 2), (1, 9)].map(|(colour, key)| Wish { colour, key, unused: 2 });
    assert_eq!(members(&wishes, 1, &mut [0; 4]), [2, 0, 3]);
    assert_eq!(members(&wishes, 0, &mut [0; 4]), [1]);
}
