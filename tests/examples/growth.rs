//! Makes COUNT peers, pending receives, unexpected messages or teams, and prints the heap that they take.
//! Then it does as many operations among them, in `counted`, for callgrind to count.
//!
//! usage: growth peers|receives|unexpected|teams COUNT

use sinew::{Job, Op, Result};
use sinew_core::ud::Options;
use sinew_core::{Nanos, Peer};
use sinew_sim::Node;
use sinew_tests::heap::{self, Counting};

#[global_allocator]
static HEAP: Counting = Counting;

#[inline(never)]
#[unsafe(no_mangle)]
fn counted(operation: &mut dyn FnMut(usize) -> Result<()>, count: usize) -> Result<()> {
    (0..count).try_for_each(|turn| operation(turn * 7919 % count))
}

fn measure(
    before: usize,
    count: usize,
    mut operation: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    // The first rounds may build an index.
    (0..count).rev().try_for_each(&mut operation)?;
    println!("{}", heap::bytes() - before);
    counted(&mut operation, count)
}

fn main() -> Result<()> {
    let (kind, count) = (
        std::env::args().nth(1).unwrap(),
        std::env::args().nth(2).unwrap().parse::<usize>().unwrap(),
    );
    let (world, mut room) = (Job::builder().alone().join()?.world(), [0u8; 8]);
    world.send(0, 0, &room).and_then(|()| world.recv(0, 0, &mut room))?;
    let before = heap::bytes();
    match &kind[..] {
        "receives" => {
            let mut pending =
                Vec::from_iter((0..count as u64).map(|tag| world.start_recv(0, tag, vec![0u8; 8])));
            measure(before, count, |tag| {
                world.send(0, tag as u64, &room)?;
                std::mem::replace(&mut pending[tag], world.start_recv(0, tag as u64, vec![0u8; 8]))
                    .wait()
                    .0
                    .map(drop)
            })
        }
        "unexpected" => {
            (0..count as u64).try_for_each(|tag| world.send(0, tag, &room))?;
            measure(before, count, |tag| {
                world.recv(0, tag as u64, &mut room).and_then(|_| world.send(0, tag as u64, &room))
            })
        }
        "teams" => {
            let teams = (0..count).map(|_| world.duplicate()).collect::<Result<Vec<_>>>()?;
            measure(before, count, |team| {
                teams[team].send(0, 0, &room).and_then(|()| teams[team].recv(0, 0, &mut room))?;
                teams[team].allreduce(&[1], &mut [0], Op::Sum)
            })
        }
        // One rank of the datagram lanes talks to each of the others.
        _ => {
            let mut nodes = Vec::from_iter((0..=count as u32).map(|rank| {
                Node::new(Options::new(Peer(rank), count as u32 + 1, 7, 1), Nanos(0), None)
            }));
            measure(before, count, |peer| {
                nodes[0].send(Peer(peer as u32 + 1), 0, vec![0; 8]);
                for rank in [0, peer + 1].repeat(4) {
                    nodes[rank].settle();
                    Vec::from_iter(nodes[rank].departures())
                        .into_iter()
                        .for_each(|(to, datagram)| nodes[to.index()].arrive(datagram));
                }
                assert!(nodes[peer + 1].receive().is_some());
                Ok(())
            })
        }
    }
}
