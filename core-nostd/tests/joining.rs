//! Who calls whom as a job starts, and who gets a rank.

use sinew_core::join::{self, Batch, Children, FANOUT, Members, Refusal};
use sinew_core::wire::AddressHeader;
use sinew_core::{Nanos, Peer};

fn join(rank: u32, size: u32, process: &str) -> AddressHeader {
    let mut header = AddressHeader::default();
    (header.rank, header.ranks) = (rank.into(), size.into());
    header.id = u64::from(process.as_bytes()[0]).into();
    header
}

#[test]
fn only_a_free_rank_of_a_job_of_this_size_is_given() {
    let mut table = [None; 3];
    let mut members = Members::new(&mut table);
    assert_eq!(members.admit(&join(1, 4, "a"), 10), Err(Refusal::Size(Peer(1), 4, 3)));
    assert_eq!(members.admit(&join(1, 3, "a"), 11), Ok(()));
    for rank in [0, 1, 3] {
        assert_eq!(members.admit(&join(rank, 3, "b"), 12), Err(Refusal::Taken(Peer(rank))));
    }
    assert!(members.missing().eq([2]) && !members.is_complete());
}

#[test]
fn a_process_that_calls_again_is_never_refused_and_one_that_hangs_up_leaves_its_rank() {
    let mut table = [None; 2];
    let mut members = Members::new(&mut table);
    assert_eq!(members.admit(&join(1, 2, "a"), 10), Ok(()));
    assert_eq!(members.admit(&join(1, 2, "a"), 11).map_err(Refusal::delay), Err(Nanos::NEVER));
    members.withdraw(Peer(1), 11);
    assert!(members.is_complete());
    members.withdraw(Peer(1), 10);
    assert!(!members.is_complete());
    assert_eq!(members.admit(&join(1, 2, "b"), 12), Ok(()));
}

#[test]
fn just_the_parents_of_a_known_tree_listen() {
    for count in 1..200 {
        for place in 0..count {
            let is_child = |&other: &u32| join::ancestors(other).next() == Some(place);
            let children = (0..count).filter(is_child).count();
            assert!(children <= FANOUT && join::has_children(place, count) == (children > 0));
        }
    }
    assert!(join::ancestors(100).eq([12, 1, 0]));
}

#[test]
fn further_callers_go_to_each_child_in_turn_until_one_hangs_up() {
    let mut children = Children::default();
    for child in 0..FANOUT as u32 {
        assert_eq!(children.redirect(), None);
        children.keep(child);
    }
    let mut turns = [(); FANOUT].map(|()| children.redirect().unwrap());
    turns.sort_unstable();
    assert!(turns.into_iter().eq(0..FANOUT as u32));
    children.remove(3);
    assert_eq!(children.redirect(), None);
}

#[test]
fn a_batch_goes_after_a_pause_and_a_steady_stream_does_not_hold_it_back() {
    let mut batch = Batch::default();
    let mut step = |millis| (batch.take(Nanos::millis(millis)), batch.add(Nanos::millis(millis))).0;
    assert!((0..=41).chain([44]).filter(|&millis| step(millis)).eq([20, 40, 44]));
}
