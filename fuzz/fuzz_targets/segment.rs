//! A rank runs collectives on a team segment that its peers fill with anything.
#![no_main]

use sinew_core::coll::segment::{Geometry, Position, Run, TeamSegment};
use sinew_core::coll::{
    Buffers, Call, Collective, Datatype, Hierarchy, Nodes, Op, Provider, Shape,
};
use sinew_core::engine::{Carry, Engine, Fabric, Inbox};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::Fixed;
use sinew_core::wire::{Header, Locality};
use sinew_core::{Context, Peer};

struct Nowhere(Table);

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Nowhere {
    fn send<H: Header>(&mut self, _: Peer, _: &H, _: SendBuffer, _: Carry) -> bool {
        false
    }

    fn poll(&mut self, _: &mut impl Inbox) {}

    fn table(&mut self, _: Peer, _: &SendBuffer) -> &Table {
        &self.0
    }
}

/// A collective, its root and its count; then words to write, each at a place near a control block or a stamp.
type Act = (u8, u8, u16, Vec<(u8, u8, u64)>);

libfuzzer_sys::fuzz_target!(|acts: Vec<Act>| {
    const RANKS: u32 = 3;
    let geometry = Geometry::new(RANKS).unwrap();
    // So long a vector is mapped anew, and only the pages that are touched cost anything.
    let mut memory = vec![0u8; geometry.size().max(40 << 20) + 4096];
    let base = memory.as_mut_ptr().map_addr(|at| at.next_multiple_of(4096));
    // SAFETY: the memory is aligned, zeroed and long enough, and outlives the team segment.
    let mut segment = unsafe { TeamSegment::new(base, geometry, 1, true) };
    let fabric = Nowhere(Table::new(Profile::packets(64, 100, 1000), Thresholds::default()));
    let mut engine = Engine::<_, Fixed<3, 4, 4>>::new(Peer(1), fabric, 4096);
    let mut tables = ([0; Nodes::table_length(RANKS)], [0; Hierarchy::table_length(RANKS)]);
    let nodes = Nodes::arrange(&mut tables.0, |_| ());
    // This rank leads a cache of two.
    let cache = |rank: u32| Locality { cache: 1 + u8::from(rank > 0), ..Locality::default() };
    let hierarchy = Hierarchy::arrange(&mut tables.1, RANKS, cache);
    for (collective, root, count, words) in acts.into_iter().take(40) {
        for (line, word, value) in words {
            // The header, the three control blocks, and each rank's stamps.
            let offset = match u32::from(line) % 100 {
                line @ ..4 => line as usize * 128,
                line => geometry.stamp(line % RANKS, Position { call: 0, round: line / RANKS }),
            };
            // SAFETY: it is an aligned word of the team segment, which a peer could write.
            unsafe {
                base.add(offset).cast::<u64>().add(usize::from(word) % 4).write_volatile(value)
            };
        }
        let collective = Collective::ALL[usize::from(collective) % Collective::ALL.len()];
        let shared = collective.algorithms().iter().filter(|it| it.provider() == Provider::Shm);
        let Some(algorithm) = shared.cycle().nth(usize::from(root / 4) % 8) else { continue };
        let mut shape = Shape::new(collective, 1, RANKS, count.into(), 4);
        (shape.root, shape.segment) = (u32::from(root) % RANKS, 8192);
        (shape.nodes, shape.hierarchy) = (Some(nodes), Some(hierarchy));
        let mut scratch = vec![0u8; algorithm.room(&shape)];
        let length = shape.bytes() * RANKS as usize;
        let (input, mut output) = (vec![1u8; length], vec![0u8; length + 1]);
        // SAFETY: all three outlive the run.
        let buffers = unsafe {
            let (input, output) = (
                SendBuffer::new(input.as_ptr(), length),
                ReceiveBuffer::new(output.as_mut_ptr(), length),
            );
            Buffers {
                input,
                output,
                scratch: ReceiveBuffer::new(scratch.as_mut_ptr(), scratch.len()),
            }
        };
        let kernel = Datatype::Uint32.kernel(Op::Sum);
        let call =
            Call { algorithm, shape, buffers, kernel, context: Context(1), ..Call::default() };
        let mut run = Run::default();
        segment.arm();
        if (0..3).all(|_| run.advance(&mut segment, &mut engine, &call).is_none()) {
            run.fail(sinew_core::coll::Failure::Abandoned(Peer(1)));
            assert!(run.advance(&mut segment, &mut engine, &call).is_some());
        }
        segment.disarm();
        assert_eq!(output[length], 0);
    }
});
