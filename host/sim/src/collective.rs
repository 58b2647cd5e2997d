//! Collectives, one after another, with every result checked.

use crate::Node;
use crate::world::Program;
use sinew_core::coll::select::{Layout, Query, Tuning};
use sinew_core::coll::{Algorithm, Buffers, Call, Collective, Datatype, Op, Run, Shape};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::{Context, Peer};

pub(crate) struct Rounds {
    collective: Collective,
    shape: Shape<'static>,
    algorithm: &'static Algorithm,
    rounds: u32,
    round: u32,
    run: Option<Run>,
    input: Vec<u8>,
    output: Vec<u8>,
    scratch: Vec<u8>,
}

impl Rounds {
    pub fn new(collective: Collective, rank: u32, size: u32, length: usize, rounds: u32) -> Rounds {
        let room = if collective == Collective::Alltoall { length * size as usize } else { length };
        let mut shape = Shape::new(collective, rank, size, length, 1);
        let choice = Tuning::default().choose(&Layout::new(size, size), &Query::of(&shape));
        let choice = choice.expect("untuned, p2p takes any call");
        choice.apply(&mut shape);
        Rounds {
            collective,
            shape,
            algorithm: choice.algorithm,
            rounds,
            round: 0,
            run: None,
            input: vec![0; room],
            output: vec![0; room],
            scratch: Vec::new(),
        }
    }

    /// Byte `at` of a rank's input. It is linear in the rank, so that a sum has a closed form.
    fn value(&self, rank: u64, at: usize) -> u64 {
        let mixed =
            (at as u64 + 1 + (u64::from(self.round) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 56) + rank * (mixed >> 48 & 0xff | 1)
    }

    fn expected(&self, at: usize) -> u8 {
        let (size, count) = (u64::from(self.shape.size), self.shape.count);
        match self.collective {
            Collective::Alltoall => {
                self.value((at / count) as u64, self.shape.rank as usize * count + at % count) as u8
            }
            _ => ((size - 1) * self.value(0, at) + self.value(size * (size - 1) / 2, at)) as u8,
        }
    }
}

impl Program for Rounds {
    fn step(&mut self, node: &mut Node) -> Result<bool, String> {
        while self.round < self.rounds {
            let algorithm = self.algorithm;
            if self.run.is_none() {
                self.input = (0..self.input.len())
                    .map(|at| self.value(self.shape.rank.into(), at) as u8)
                    .collect();
                self.scratch.resize(algorithm.room(&self.shape), 0);
            }
            // SAFETY: the three are left alone until the run has ended, and outlive the engine.
            let buffers = unsafe {
                Buffers {
                    input: SendBuffer::new(self.input.as_ptr(), self.input.len()),
                    output: ReceiveBuffer::new(self.output.as_mut_ptr(), self.output.len()),
                    scratch: ReceiveBuffer::new(self.scratch.as_mut_ptr(), self.scratch.len()),
                }
            };
            let kernel = Datatype::Uint8.kernel(Op::Sum);
            let call =
                Call::new(algorithm, self.shape, buffers, Context(1), self.round).reducing(kernel);
            let Some(outcome) = self.run.get_or_insert_default().advance(&mut node.engine, &call)
            else {
                return Ok(false);
            };
            outcome.map_err(|failure| failure.to_string())?;
            if let Some(at) =
                (0..self.output.len()).find(|&at| self.output[at] != self.expected(at))
            {
                return Err(format!("round {} has the wrong bytes, from byte {at}", self.round));
            }
            (self.run, self.round) = (None, self.round + 1);
        }
        match node.engine.probe(&sinew_core::tag::Pattern::new(Context(1), None, 0, 0)) {
            Some(extra) => Err(format!("a message of rank {} came twice", extra.source)),
            None => Ok(true),
        }
    }

    fn checked(&self) -> u64 {
        u64::from(self.round)
            * if self.collective == Collective::Alltoall {
                u64::from(self.shape.size) - 1
            } else {
                1
            }
    }

    fn awaited(&self) -> Vec<Peer> {
        Vec::new()
    }
}
