//! Collectives, one after another, with every result checked.

use crate::multicast_endpoint::MulticastEndpoint;
use crate::world::Program;
use crate::{Node, Options};
use sinew_core::coll::select::{Choice, Layout, Query, Tuning};
use sinew_core::coll::{Buffers, Call, Collective, Datatype, Nodes, Op, Run, Shape};
use sinew_core::mcast::Counts;
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::{Context, Nanos, Peer};
use std::cell::Cell;
use std::rc::Rc;

/// What all ranks have in common.
pub(crate) struct Series {
    shape: Shape<'static>,
    choice: Choice,
    nodes: Vec<u32>,
    /// How many rounds the ranks may have begun.
    pub rounds: Cell<u32>,
}

pub(crate) struct Rounds {
    series: Rc<Series>,
    shape: Shape<'static>,
    round: u32,
    run: Option<Run>,
    multicast_endpoint: MulticastEndpoint,
    input: Vec<u8>,
    output: Vec<u8>,
    scratch: Vec<u8>,
}

impl Series {
    pub fn new(collective: Collective, options: &Options) -> Series {
        let (size, tuning) = (options.ranks, Tuning::default());
        let mut shape = Shape::new(collective, 0, size, options.length, 1);
        let (layout, query) = (Layout::new(size, size), Query::of(&shape));
        let choice = match options.algorithm {
            Some(algorithm) => tuning.parameters(algorithm, &layout, &query),
            None => tuning.choose(&layout, &query).expect("untuned, p2p takes any call"),
        };
        choice.apply(&mut shape);
        shape.in_place = collective == Collective::Bcast;
        let mut nodes = Vec::from_iter(0..size);
        nodes.resize(Nodes::table_length(size), 0);
        Nodes::arrange(&mut nodes);
        Series { shape, choice, nodes, rounds: Cell::new(0) }
    }
}

impl Rounds {
    pub fn new(series: &Rc<Series>, rank: u32, options: &Options) -> Rounds {
        let mut shape = series.shape;
        shape.rank = rank;
        let room =
            |has_blocks| vec![0; shape.count * if has_blocks { shape.size as usize } else { 1 }];
        Rounds {
            series: series.clone(),
            shape,
            round: 0,
            run: None,
            multicast_endpoint: MulticastEndpoint::new(options),
            input: room(shape.collective.scatters()),
            output: room(shape.collective.gathers()),
            scratch: Vec::new(),
        }
    }

    /// Byte `at` of a rank's input. It is linear in the rank, so that a sum has a closed form.
    fn value(&self, rank: u64, at: usize) -> u64 {
        let mixed =
            (at as u64 + 1 + (u64::from(self.round) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 56) + rank * (mixed >> 48 & 0xff | 1)
    }

    /// Byte `at` of a block of the output.
    fn expected(&self, block: u64, at: usize) -> u8 {
        let size = u64::from(self.shape.size);
        match self.shape.collective {
            Collective::Alltoall => {
                self.value(block, self.shape.rank as usize * self.shape.count + at) as u8
            }
            Collective::Allgather | Collective::Bcast => self.value(block, at) as u8,
            _ => ((size - 1) * self.value(0, at) + self.value(size * (size - 1) / 2, at)) as u8,
        }
    }

    fn first_wrong(&self) -> Option<usize> {
        self.output.chunks(self.shape.count.max(1)).enumerate().find_map(|(block, bytes)| {
            let wrong = bytes
                .iter()
                .enumerate()
                .position(|(at, &byte)| byte != self.expected(block as u64, at));
            Some(block * self.shape.count + wrong?)
        })
    }
}

impl Program for Rounds {
    fn step(&mut self, node: &mut Node) -> Result<bool, String> {
        while self.round < self.series.rounds.get() {
            let (algorithm, mut shape) = (self.series.choice.algorithm, self.shape);
            shape.nodes = Some(Nodes::new(&self.series.nodes));
            if self.run.is_none() {
                self.input = (0..self.input.len())
                    .map(|at| self.value(self.shape.rank.into(), at) as u8)
                    .collect();
                shape.in_place.then(|| self.output.copy_from_slice(&self.input));
                self.scratch = vec![0; algorithm.room(&shape)];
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
                Call::new(algorithm, shape, buffers, Context(1), self.round).reducing(kernel);
            let run = self.run.get_or_insert_default();
            let Some(outcome) = run.advance(&mut node.engine, &call) else {
                match run.has_handed_over() && self.multicast_endpoint.advance(node, run, &call)? {
                    true => continue,
                    false => return Ok(false),
                }
            };
            outcome.map_err(|failure| failure.to_string())?;
            if let Some(at) = self.first_wrong() {
                return Err(format!("round {} has the wrong bytes, from byte {at}", self.round));
            }
            (self.run, self.round) = (None, self.round + 1);
        }
        match node.engine.probe(&sinew_core::tag::Pattern::new(Context(1), None, 0, 0)) {
            Some(extra) => Err(format!("a message of rank {} came twice", extra.source)),
            None => Ok(true),
        }
    }

    fn deadline(&self) -> Nanos {
        self.multicast_endpoint.deadline()
    }

    fn counts(&self) -> Counts {
        self.multicast_endpoint.counts
    }

    fn checked(&self) -> u64 {
        let is_alltoall = self.shape.collective == Collective::Alltoall;
        u64::from(self.round) * if is_alltoall { u64::from(self.shape.size) - 1 } else { 1 }
    }

    fn awaited(&self) -> Vec<Peer> {
        Vec::new()
    }
}
