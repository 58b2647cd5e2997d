//! Rounds of one collective.

use crate::multicast_endpoint::MulticastEndpoint;
use crate::node::Node;
use crate::options::Options;
use crate::report::Report;
use crate::world::{Outcome, Program};
use sinew_core::coll::{Algorithm, Buffers, Call, Collective, Datatype, Op, Run, Shape};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::tag::Pattern;
use sinew_core::{Context, Nanos};

pub(crate) struct Rounds<'a> {
    options: &'a Options,
    /// Its sequence number counts the rounds that have ended.
    call: Call<'a>,
    run: Option<Run>,
    multicast: MulticastEndpoint,
    /// The input, output and scratch, if they are this rank's own and so can be checked.
    memory: Option<[Vec<u8>; 3]>,
}

/// Byte `at` of a rank's input. It is linear in the rank, so that a sum has a closed form.
fn value(round: u32, rank: u64, at: usize) -> u64 {
    let mixed = (at as u64 + 1 + (u64::from(round) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed >> 56) + rank * (mixed >> 48 & 0xff | 1)
}

/// Byte `at` of a rank's output.
fn expected(round: u32, shape: &Shape<'_>, at: usize) -> u8 {
    let (size, block, at) = (u64::from(shape.size), (at / shape.count) as u64, at % shape.count);
    (match shape.collective {
        Collective::Alltoall => value(round, block, shape.rank as usize * shape.count + at),
        Collective::Allgather | Collective::Bcast => value(round, block, at),
        _ => (size - 1) * value(round, 0, at) + value(round, size * (size - 1) / 2, at),
    }) as u8
}

impl<'a> Rounds<'a> {
    pub fn unchecked(options: &'a Options, mut call: Call<'a>) -> Self {
        call.context = Context(1);
        Rounds { options, call, run: None, multicast: MulticastEndpoint::default(), memory: None }
    }

    pub fn checked(options: &'a Options, algorithm: &'static Algorithm, shape: Shape<'a>) -> Self {
        let room = |has_blocks| shape.count * if has_blocks { shape.size as usize } else { 1 };
        let (sent, received) = (shape.collective.scatters(), shape.collective.gathers());
        let mut memory = [room(sent), room(received), algorithm.room(&shape)].map(|n| vec![0; n]);
        let [input, output, scratch] = &mut memory;
        // SAFETY: the three are left alone while a run is in progress, and outlive the engine.
        let buffers = unsafe {
            Buffers {
                input: SendBuffer::new(input.as_ptr(), input.len()),
                output: ReceiveBuffer::new(output.as_mut_ptr(), output.len()),
                scratch: ReceiveBuffer::new(scratch.as_mut_ptr(), scratch.len()),
            }
        };
        let kernel = Datatype::Uint8.kernel(Op::Sum);
        let call = Call { algorithm, shape, buffers, kernel, ..Call::default() };
        Rounds { memory: Some(memory), ..Rounds::unchecked(options, call) }
    }
}

impl Program for Rounds<'_> {
    fn step(&mut self, node: &mut Node, rounds: u32, report: &mut Report) -> Outcome {
        while self.call.sequence < rounds {
            let (round, shape) = (self.call.sequence, &self.call.shape);
            if let (None, Some([input, output, scratch])) = (&self.run, &mut self.memory) {
                let source = if shape.in_place { output } else { input };
                for (at, byte) in source.iter_mut().enumerate() {
                    *byte = value(round, shape.rank.into(), at) as u8;
                }
                scratch.fill(0);
            }
            let run = self.run.get_or_insert_default();
            let Some(outcome) = run.advance(&mut node.engine, &self.call) else {
                let (options, call, counts) = (self.options, &self.call, &mut report.multicast);
                if run.has_handed_over()
                    && self.multicast.advance(options, node, run, call, counts)?
                {
                    continue;
                }
                return Ok(false);
            };
            outcome?;
            let output = self.memory.as_ref().map_or(&[][..], |[_, output, _]| output);
            if let Some(at) = (0..output.len()).find(|&at| output[at] != expected(round, shape, at))
            {
                return Err(format!("round {round} has the wrong bytes, from byte {at}").into());
            }
            let is_alltoall = shape.collective == Collective::Alltoall;
            report.messages += if is_alltoall { u64::from(shape.size - 1) } else { 1 };
            (self.run, self.call.sequence) = (None, round + 1);
        }
        match node.engine.probe(&Pattern::new(Context(1), None, 0, 0)) {
            Some(extra) => Err(format!("a message of rank {} came twice", extra.source).into()),
            None => Ok(true),
        }
    }

    fn deadline(&self) -> Nanos {
        self.multicast.deadline()
    }
}
