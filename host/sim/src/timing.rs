//! Times each algorithm of a collective. The data is not checked here, so all ranks share one set
//! of buffers, and a thousand ranks can move long vectors.

use crate::world::{Program, World};
use crate::{Network, Node, Options, Scenario};
use sinew_core::coll::select::{Choice, Layout, Query, Tuning};
use sinew_core::coll::{
    Actions, Algorithm, Buffers, Call, Collective, Kernel, MAX_RADIX, Provider, Run, Shape, Span,
};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::{Context, Nanos, Peer};
use std::cell::Cell;
use std::rc::Rc;

/// A collective's default choice, and the fastest one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The message size that the default was chosen by.
    pub bytes: u64,
    /// The default first, and then each other that was not clearly slower than one before it, with
    /// the virtual time from a common start until the last rank is done.
    pub times: Vec<(Choice, Nanos)>,
}

struct Timed {
    call: Call<'static>,
    run: Run,
    rounds: Rc<Cell<u32>>,
}

impl Program for Timed {
    fn step(&mut self, node: &mut Node) -> Result<bool, String> {
        if self.call.sequence < self.rounds.get() {
            let Some(outcome) = self.run.advance(&mut node.engine, &self.call) else {
                return Ok(false);
            };
            outcome.map_err(|failure| failure.to_string())?;
            self.call.sequence += 1;
            self.run.reset();
        }
        Ok(true)
    }

    fn checked(&self) -> u64 {
        self.call.sequence.into()
    }

    fn awaited(&self) -> Vec<Peer> {
        Vec::new()
    }
}

/// The bytes that one rank sends, and those that it receives.
#[derive(Default)]
struct Load([usize; 2]);

impl Actions for Load {
    fn send(&mut self, _: u32, data: Span) {
        self.0[0] += data.length;
    }
    fn receive(&mut self, _: u32, room: Span) {
        self.0[1] += room.length;
    }
    fn publish(&mut self) {}
    fn copy(&mut self, _: Span, _: Span) {}
    fn trade(&mut self, _: Span, _: Span, _: Span) {}
    fn reduce(&mut self, _: Span, _: Span, _: Span) {}
}

/// No run can take less than the time that one rank's link needs for its bytes.
fn floor(algorithm: &Algorithm, shape: &Shape<'_>, network: &Network) -> Nanos {
    let mut load = Load::default();
    (0..algorithm.steps(shape)).for_each(|step| _ = algorithm.step(shape, step, &mut load));
    Nanos(load.0[0].max(load.0[1]) as u64 * 1000 / network.bandwidth.max(1))
}

/// The times of a first call, which makes the connections, and of a second. `None` past a limit.
fn time(
    options: &Options,
    mut shape: Shape<'static>,
    choice: Choice,
    limits: [Nanos; 2],
) -> Option<[Nanos; 2]> {
    choice.apply(&mut shape);
    let of_rank = |rank| {
        let mut shape = shape;
        shape.rank = rank;
        shape
    };
    if [0, shape.size / 2]
        .iter()
        .any(|&rank| floor(choice.algorithm, &of_rank(rank), &options.network) > limits[1])
    {
        return None;
    }
    let blocks = if shape.collective.gathers() || shape.collective.scatters() {
        shape.size as usize
    } else {
        1
    };
    let length = (0..shape.size)
        .map(|rank| choice.algorithm.room(&of_rank(rank)))
        .fold(shape.bytes() * blocks, usize::max);
    let (input, mut written) = (vec![0u8; length], vec![0u8; length]);
    // SAFETY: both outlive the world. It has one thread, and holds no reference to either between
    // actions, so ranks that share them only garble data that nobody looks at.
    let (buffers, kernel) = unsafe {
        let room = ReceiveBuffer::new(written.as_mut_ptr(), length);
        let buffers =
            Buffers { input: SendBuffer::new(input.as_ptr(), length), output: room, scratch: room };
        (buffers, Kernel::custom(|_, _, _, _, _| true, std::ptr::null()))
    };
    let rounds = Rc::new(Cell::new(0));
    let mut world = World::new(options, |rank| {
        let call = Call::new(choice.algorithm, of_rank(rank), buffers, Context(1), 0)
            .reducing(Some(kernel));
        Box::new(Timed { call, run: Run::default(), rounds: rounds.clone() })
    });
    let mut round = |limit| {
        rounds.update(|rounds| rounds + 1);
        let start = world.resume();
        world.limit = start + limit;
        world.run().ok().map(|()| world.progressed - start)
    };
    Some([round(limits[0])?, round(limits[1])?])
}

/// Runs `collective` on `ranks` nodes, with `bytes` in each rank's vector or block, by its default
/// algorithm and then by every other at each radix that is a power of two. `None` if the default fails.
pub fn compare(
    collective: Collective,
    ranks: u32,
    bytes: usize,
    network: &Network,
) -> Option<Comparison> {
    let options = Options { network: network.clone(), ..Options::new(Scenario::Allreduce, ranks) };
    let shape = Shape::new(collective, 0, ranks, bytes, 1);
    let (mut tuning, mut layout, query) =
        (Tuning::default(), Layout::new(ranks, ranks), Query::of(&shape));
    layout.breadth = network
        .latency
        .0
        .checked_div(network.gap.0)
        .map_or(MAX_RADIX, |sends| sends.min(MAX_RADIX.into()) as u32);
    let default = tuning.choose(&layout, &query)?;
    let mut best = time(&options, shape, default, [Nanos::NEVER; 2])?;
    let mut times = vec![(default, best[1])];
    let flat = collective
        .algorithms()
        .iter()
        .filter(|known| known.provider() == Provider::P2p && !known.is_two_level());
    for algorithm in flat {
        for bits in 1..=if algorithm.has_radix() { MAX_RADIX.ilog2() } else { 1 } {
            tuning.radix = Some(1 << bits);
            let choice = tuning.parameters(algorithm, &layout, &query);
            if std::ptr::eq(algorithm, default.algorithm)
                && (choice.radix == default.radix || !algorithm.has_radix())
            {
                continue;
            }
            // A first call spends round trips on each new connection, so it is given much longer.
            let limits = [Nanos(best[0].0.max(8 * best[1].0)), Nanos(best[1].0 * 5 / 4)];
            if let Some(taken) = time(&options, shape, choice, limits) {
                times.push((choice, taken[1]));
                best = if taken[1] < best[1] { taken } else { best };
            }
        }
    }
    Some(Comparison { bytes: query.bytes, times })
}
