//! Who gets a rank at rank 0.

use sinew_core::Peer;
use sinew_core::join::{Members, Refusal};
use sinew_core::wire::AddressHeader;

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
    assert_eq!(members.admit(&join(1, 3, "a"), 11), Ok(None));
    for rank in [0, 1, 3] {
        assert_eq!(members.admit(&join(rank, 3, "b"), 12), Err(Refusal::Taken(Peer(rank))));
    }
    assert!(members.missing().eq([2]) && !members.is_complete());
}

#[test]
fn a_process_that_calls_again_keeps_its_rank_until_it_hangs_up() {
    let mut table = [None; 2];
    let mut members = Members::new(&mut table);
    assert_eq!(members.admit(&join(1, 2, "a"), 10), Ok(None));
    assert_eq!(members.admit(&join(1, 2, "a"), 11), Ok(Some(10)));
    members.hang_up(Peer(1), 10);
    assert!(members.is_complete());
    members.hang_up(Peer(1), 11);
    assert!(!members.is_complete());
    assert_eq!(members.admit(&join(1, 2, "b"), 12), Ok(None));
}
