//! Times each algorithm of a collective. The data is not checked here, so all ranks share one set
//! of buffers, and a thousand ranks can move long vectors.

use crate::collective::Rounds;
use crate::options::{Network, Options};
use crate::world::World;
use sinew_core::Nanos;
use sinew_core::coll::{Actions, Algorithm, Buffers, Call, Collective, Kernel, Shape, Span};
use sinew_core::coll::{MAX_RADIX, Provider};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::select::{Choice, Layout, Query, Tuning};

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
    fn copy(&mut self, _: Span, _: Span) {}
    fn reduce(&mut self, _: Span, _: Span, _: Span) {}
}

/// No run can take less than the time that one rank's link needs for its bytes.
fn floor(algorithm: &Algorithm, shape: &Shape<'_>, network: &Network) -> Nanos {
    let mut load = Load::default();
    for step in 0..algorithm.steps(shape) {
        algorithm.step(shape, step, &mut load);
    }
    Nanos(load.0[0].max(load.0[1]) as u64 * 1000 / network.bandwidth.max(1))
}

/// The times of a first call, which makes the connections, and of a second. `None` past a limit.
fn time(options: &Options, shape: Shape, choice: Choice, limits: [Nanos; 2]) -> Option<[Nanos; 2]> {
    let of_rank = |rank| {
        let mut shape = shape;
        choice.apply(&mut shape);
        shape.rank = rank;
        shape
    };
    let floor = |rank| floor(choice.algorithm, &of_rank(rank), &options.network);
    if floor(0).max(floor(shape.size / 2)) > limits[1] {
        return None;
    }
    let has_blocks = shape.collective.gathers() || shape.collective.scatters();
    let length = shape.bytes() * if has_blocks { shape.size as usize } else { 1 };
    let rooms = (0..shape.size).map(|rank| choice.algorithm.room(&of_rank(rank)));
    let length = rooms.fold(length, usize::max);
    let (input, mut written) = (vec![0u8; length], vec![0u8; length]);
    // SAFETY: both outlive the world. It has one thread, and holds no reference to either between
    // actions, so ranks that share them only garble data that nobody looks at.
    let (buffers, kernel) = unsafe {
        let room = ReceiveBuffer::new(written.as_mut_ptr(), length);
        let buffers =
            Buffers { input: SendBuffer::new(input.as_ptr(), length), output: room, scratch: room };
        (buffers, Kernel::custom(|_, _, _, _, _| true, std::ptr::null()))
    };
    let mut world = World::new(options, &|rank| {
        let (algorithm, shape, kernel) = (choice.algorithm, of_rank(rank), Some(kernel));
        let call = Call { algorithm, shape, buffers, kernel, ..Call::default() };
        Box::new(Rounds::unchecked(options, call))
    });
    Some([world.round(limits[0]).ok()?, world.round(limits[1]).ok()?])
}

/// Runs `collective`, with `bytes` in each rank's vector or block, by its default algorithm and then
/// by every other at each radix that is a power of two. `None` if the default fails.
///
/// It lists the default, and each other that was not clearly slower than one before it, with the
/// virtual time from a common start until the last rank is done.
pub fn compare(
    options: &Options,
    collective: Collective,
    bytes: usize,
) -> Option<Vec<(Choice, Nanos)>> {
    let (ranks, network) = (options.ranks, &options.network);
    let shape = Shape::new(collective, 0, ranks, bytes, 1);
    let (mut tuning, mut layout, query) =
        (Tuning::default(), Layout::new(ranks, ranks), Query::of(&shape));
    let sends = network.latency.0.checked_div(network.gap.unwrap_or_default().0);
    layout.breadth = sends.unwrap_or(u64::MAX).min(MAX_RADIX.into()) as u32;
    let default = tuning.choose(&layout, &query)?;
    let mut best = time(options, shape, default, [Nanos::NEVER; 2])?;
    let mut times = vec![(default, best[1])];
    let is_flat = |one: &&Algorithm| one.provider() == Provider::P2p && !one.is_two_level();
    for algorithm in collective.algorithms().iter().filter(is_flat) {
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
            if let Some(taken) = time(options, shape, choice, limits) {
                times.push((choice, taken[1]));
                best = if taken[1] < best[1] { taken } else { best };
            }
        }
    }
    Some(times)
}
