//! Whom a rank on a team segment wakes, with every rank in this one thread.
#![cfg(not(loom))]

use sinew_core::Peer;
use sinew_core::coll::segment::{Geometry, Run, TeamSegment};
use sinew_core::coll::{Call, Collective, Hierarchy, Nodes, Provider, Shape};
use sinew_core::engine::{Carry, Engine, Fabric, Inbox};
use sinew_core::memory::SendBuffer;
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::Fixed;
use sinew_core::topology::Topology;
use sinew_core::wire::Header;

const RANKS: u32 = 8;

/// It carries nothing, and lists the peers that it is asked to wake.
struct Alarm(Table, Vec<u32>);

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Alarm {
    fn send<H: Header>(&mut self, _: Peer, _: &H, _: SendBuffer, _: Carry) -> bool {
        false
    }

    fn poll(&mut self, _: &mut impl Inbox) {}

    fn table(&mut self, _: Peer, _: &SendBuffer) -> &Table {
        &self.0
    }

    fn wake(&mut self, peer: Peer) {
        self.1.push(peer.0);
    }
}

/// Rank `late` enters a barrier once the others have gone to sleep in it. Gives each rank that then runs, and whom it wakes.
fn wakes_after(late: u32) -> Vec<(u32, Vec<u32>)> {
    let (topology, geometry) =
        ("2x2x2".parse::<Topology>().unwrap(), Geometry::new(RANKS).unwrap());
    let mut memory = vec![0u8; geometry.size() + 4096];
    let base = memory.as_mut_ptr().map_addr(|at| at.next_multiple_of(4096));
    let mut tables = ([0; Nodes::table_length(RANKS)], [0; Hierarchy::table_length(RANKS)]);
    let nodes = Some(Nodes::arrange(&mut tables.0, |_| ()));
    let hierarchy = Some(Hierarchy::arrange(&mut tables.1, RANKS, |rank| topology.locality(rank)));
    let mut ranks = Vec::from_iter((0..RANKS).map(|rank| {
        let fabric =
            Alarm(Table::new(Profile::packets(64, 100, 1000), Thresholds::default()), Vec::new());
        // SAFETY: the memory is aligned, zeroed and long enough, and outlives each rank's view of it.
        let segment = unsafe { TeamSegment::new(base, geometry, rank, true) };
        (segment, Run::default(), Engine::<_, Fixed<8, 4, 4>>::new(Peer(rank), fabric, 4096))
    }));
    let (algorithm, mut ended) =
        (Collective::Barrier.algorithm(Provider::Shm, "levels").unwrap(), 0);
    let mut run_until_asleep = |rank: u32| {
        let (segment, run, engine) = &mut ranks[rank as usize];
        let mut shape = Shape::new(Collective::Barrier, rank, RANKS, 0, 1);
        (shape.nodes, shape.hierarchy) = (nodes, hierarchy);
        let call = &Call { algorithm, shape, ..Call::default() };
        segment.disarm();
        segment.arm();
        if let Some(outcome) = run.advance(segment, engine, call) {
            outcome.unwrap();
            segment.disarm();
            ended += 1;
        }
        std::mem::take(&mut engine.fabric_mut().1)
    };
    let mut ready = Vec::from_iter((0..RANKS).filter(|&rank| rank != late));
    while let Some(rank) = ready.pop() {
        ready.extend(run_until_asleep(rank));
    }
    let (mut ready, mut wakes) = (vec![late], Vec::new());
    while let Some(rank) = ready.pop() {
        wakes.push((rank, run_until_asleep(rank)));
        ready.extend(&wakes[wakes.len() - 1].1);
    }
    assert_eq!(ended, RANKS, "after rank {late}: {wakes:?}");
    wakes
}

#[test]
fn every_sleeper_is_woken_whichever_rank_is_late() {
    (0..RANKS).map(wakes_after).for_each(drop);
}

#[test]
fn a_rank_wakes_only_those_that_wait_for_it() {
    let mut wakes = wakes_after(7);
    wakes.retain(|wake| !wake.1.is_empty());
    let up = [(7, vec![6]), (6, vec![4]), (4, vec![0])];
    let down = [(0, vec![1, 2, 4]), (4, vec![5, 6]), (6, vec![7]), (2, vec![3])];
    assert_eq!(wakes, [&up[..], &down].concat());
}
