//! The words of a stall report.
#![cfg(not(loom))]

mod common;

use common::{Cluster, Heap, bytes, exactly};
use sinew_core::engine::{Mode, Waiting};
use sinew_core::stall::{StallReport, TagLayout};
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};

const MPI: TagLayout = TagLayout { rank: 0xf0, communicator: 0xf, tag: 0xf00, internal: 0x1000 };

fn report(cluster: &Cluster<Heap>, waiting: Waiting, layout: Option<TagLayout>) -> String {
    let name = &|peer| format!("rank {peer}");
    StallReport { engine: &cluster.0[1], waiting, layout, name }.to_string()
}

#[test]
fn a_report_counts_all_near_misses_and_lists_five() {
    let mut cluster = Cluster::<Heap>::new(2, 4, 1 << 20);
    let waiting = Waiting::Message(exactly(0, 9));
    assert_eq!(
        report(&cluster, waiting, None),
        "a message from rank 0 with tag 9. No unexpected message nearly matches"
    );
    for tag in 0..6 {
        cluster.send(0, 1, tag, bytes(tag, 2), Mode::Standard);
    }
    cluster.settle();
    let listed =
        [0, 1, 2, 3, 4].map(|tag| format!("2 bytes from rank 0 with tag {tag}")).join("; ");
    assert!(report(&cluster, waiting, None).ends_with(&format!("nearly match (6): {listed}")));
}

#[test]
fn the_tags_of_an_mpi_are_taken_apart() {
    let cluster = Cluster::<Heap>::new(2, 4, 1 << 20);
    let any_rank = Waiting::Message(Pattern::new(Context::ENDPOINT, None, 0x703, !MPI.rank));
    let words = report(&cluster, any_rank, Some(MPI));
    assert!(words.starts_with("a message from any rank of communicator 3 with tag 7. No"));
    assert_eq!(
        report(&cluster, Waiting::Receive(Peer(0), 0x1012), Some(MPI)),
        "rank 0 to receive the message from rank 1 of communicator 2 inside a call of the MPI's"
    );
}
