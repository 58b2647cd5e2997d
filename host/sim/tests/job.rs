//! Whole jobs: rounds grow as the logarithm, and no rank deals with more than a few others.

use sinew_core::coll::Collective::{Allreduce, Barrier};
use sinew_sim::{Cost, Job};

fn costs(ranks: u32, ranks_per_node: u32) -> [Cost; 5] {
    let job = Job { ranks, ranks_per_node, topology: "2x8x8".parse().unwrap() };
    let [barrier, allreduce] = [Barrier, Allreduce].map(|it| job.collective(it, 8).map(|it| it.1));
    [job.start(true), job.start(false), barrier, allreduce, job.shrink()].map(Result::unwrap)
}

#[test]
fn squaring_the_ranks_at_most_doubles_the_rounds_but_for_a_level() {
    for (ranks_per_node, few) in [(1, 128), (4, 128)] {
        let [small, large] = [few, few * few].map(|ranks| costs(ranks, ranks_per_node));
        for (what, (small, large)) in small.into_iter().zip(large).enumerate() {
            let story = format!("{what} with {ranks_per_node} on a node: {small:?} {large:?}");
            assert!(small.rounds < large.rounds && large.rounds <= 2 * small.rounds + 8, "{story}");
            // Without a host list, each node's leader calls rank 0 once.
            let first_contacts = if what == 1 { few * few / ranks_per_node } else { 0 };
            assert!(large.peers <= 80 + first_contacts as usize, "{story}");
        }
    }
}

#[test]
fn two_ranks_take_what_can_be_counted_by_hand() {
    let [start, _, barrier, allreduce, _] = costs(2, 1);
    // A call, a challenge, a join, and then the welcome and the table.
    assert_eq!((start.rounds, start.messages, start.peers), (4, 5, 1));
    assert_eq!(barrier, Cost { rounds: 1, messages: 2, bytes: 0, peers: 1 });
    assert_eq!(allreduce, Cost { bytes: 16, ..barrier });
}

#[test]
fn every_job_of_uneven_nodes_comes_to_an_end() {
    for ranks in 2..40 {
        for ranks_per_node in [1, 3, 16, 64] {
            assert!(costs(ranks, ranks_per_node).iter().all(|cost| cost.peers < ranks as usize));
        }
    }
}
