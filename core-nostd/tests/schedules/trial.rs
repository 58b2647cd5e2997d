//! One call on a whole team: what each rank starts with, and what it must end with.

use crate::machine::{self, Bytes, Holding, Rank, Ranks, Step, Verdict};
use sinew_core::coll::Collective::{self, *};
use sinew_core::coll::{Algorithm, Hierarchy, Nodes, Provider, Shape};
use sinew_core::wire::Locality;
use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub collective: Collective,
    pub algorithm: &'static Algorithm,
    pub size: u32,
    pub root: u32,
    pub radix: u32,
    pub count: usize,
    pub unit: usize,
    pub segment: usize,
    pub commutative: bool,
    /// Decides which ranks work in place, their nodes, and their lists.
    pub seed: u64,
}

/// What a byte must end as: these ranks' bytes of one origin. `None` means as it began.
type Wanted = Vec<Option<(Range<u32>, (u32, usize))>>;

impl Trial {
    fn chance(&self, parts: [u32; 3], below: usize) -> usize {
        let seed = parts
            .iter()
            .fold(self.seed, |seed, &part| seed.wrapping_mul(1021).wrapping_add(part.into()));
        fastrand::Rng::with_seed(seed).usize(..below)
    }

    /// All ranks, none, or a mixture.
    fn in_place(&self, rank: u32) -> bool {
        self.collective == Bcast
            || [false, true, self.chance([0, rank, 0], 2) == 1][self.seed as usize % 3]
    }

    fn length(&self, from: u32, to: u32) -> usize {
        let pair = match self.collective {
            Alltoallv if self.in_place(from) || self.in_place(to) => [from.min(to), from.max(to)],
            Alltoallv => [from, to],
            Gatherv | Allgatherv => [from, 0],
            Scatterv | ReduceScatterv => [0, to],
            _ => return self.count,
        };
        self.chance([1, pair[0], pair[1]], self.count + 1)
    }

    /// Listed blocks are in a rotated order, with gaps.
    fn lay_out(&self, rank: u32, length: impl Fn(u32) -> usize) -> (Vec<Range<usize>>, usize) {
        let listed = self.collective.has_lists();
        let (mut ranges, mut end) = (vec![0..0; self.size as usize], 0);
        for block in (0..self.size)
            .map(|place| if listed { (self.size - place + rank) % self.size } else { place })
        {
            ranges[block as usize] = end..end + length(block);
            end += length(block) + usize::from(listed && block % 3 == 0);
        }
        (ranges, end)
    }

    fn nodes(&self) -> Vec<u32> {
        let most = match self.algorithm.provider() {
            // Few nodes have many ranks each, and so more levels.
            Provider::Shm if self.algorithm.has_levels() => {
                [1, 3, 8, self.size][self.chance([2, 1, 0], 4)]
            }
            Provider::Shm => 1,
            _ => self.size,
        };
        let nodes = 1 + self.chance([2, 0, 0], most.min(self.size) as usize) as u32;
        let node = |rank| match self.seed % 2 {
            0 => rank * nodes / self.size,
            _ if rank < nodes => rank,
            _ => self.chance([3, rank, 0], nodes as usize) as u32,
        };
        let mut table = vec![0; Nodes::table_length(self.size)];
        Nodes::arrange(&mut table, node);
        table
    }

    /// Ranks lie anywhere in up to three sockets of up to four caches, and some may be unbound.
    fn locality(&self, node: u32, place: u32) -> Locality {
        let [sockets, caches] = [3, 4].map(|most| 1 + self.chance([4, node, most as u32], most));
        let (socket, cache) =
            (self.chance([5, node, place], sockets), self.chance([6, node, place], caches));
        let bound = Locality {
            socket: 1 + socket as u8,
            domain: 0,
            cache: (1 + socket * caches + cache) as u8,
        };
        if self.chance([7, node, place], 10) == 0 { Locality::default() } else { bound }
    }

    fn rank(&self, me: u32, nodes: Nodes<'_>) -> (Rank, Wanted) {
        let Trial { collective, size, root, unit, .. } = *self;
        let (to_root, has_all) =
            (matches!(collective, Reduce | Gather | Gatherv), me == root || !collective.has_root());
        let (scatters, gathers, in_place) =
            (collective.scatters() && has_all, collective.gathers() && has_all, self.in_place(me));
        let count = if collective.gathers() {
            self.length(me, if to_root { root } else { me })
        } else {
            self.length(root, me)
        };
        let single = (vec![0..count; 1], count);
        let (sends, sent) =
            if scatters { self.lay_out(me, |to| self.length(me, to)) } else { single.clone() };
        let (receives, received) =
            if gathers { self.lay_out(me, |from| self.length(from, me)) } else { single };
        // In place, the smaller buffer is a block of the larger.
        let own = |blocks: &[Range<usize>]| vec![blocks[me as usize].clone()];
        let given = if in_place && gathers && !scatters { own(&receives) } else { sends.clone() };
        let taken = if in_place && scatters && !gathers { own(&sends) } else { receives.clone() };
        let bytes = |block: &Range<usize>| (block.start * unit..block.end * unit).zip(0..);

        let mut input: Bytes = vec![None; unit * if in_place { sent.max(received) } else { sent }];
        for (block, to) in
            given.iter().zip(0..).filter(|_| me == root || to_root || !collective.has_root())
        {
            bytes(block).for_each(|(at, byte)| input[at] = Some(Holding::input(me, (to, byte))));
        }
        let output =
            if in_place { std::mem::take(&mut input) } else { vec![None; unit * received] };
        let mut wanted: Wanted = vec![None; output.len()];
        for (block, from) in taken.iter().zip(0..) {
            let sources = match collective {
                _ if to_root && me != root => 0..0,
                _ if gathers => from..from + 1,
                Bcast | Scatter | Scatterv => root..root + 1,
                Scan => 0..me + 1,
                Exscan => 0..me,
                _ => 0..size,
            };
            let to = if collective.scatters() { me } else { 0 };
            bytes(block)
                .filter(|_| !sources.is_empty())
                .for_each(|(at, byte)| wanted[at] = Some((sources.clone(), (to, byte))));
        }

        let mut shape = Shape::new(collective, me, size, count, unit);
        (shape.root, shape.radix, shape.segment, shape.nodes) =
            (root, self.radix, self.segment, Some(nodes));
        (shape.in_place, shape.commutative) = (in_place, self.commutative);
        let listed = |has_blocks, blocks| {
            if has_blocks && collective.has_lists() { blocks } else { &[][..] }
        };
        shape.set_blocks(listed(scatters, &sends[..]), listed(gathers, &receives[..]));
        let neighbours = nodes.members(nodes.of(me)).len() as u32;
        let table = &mut vec![0; Hierarchy::table_length(neighbours)];
        if self.algorithm.has_levels() {
            let locality = |place| self.locality(nodes.of(me), place);
            shape.hierarchy = Some(Hierarchy::arrange(table, neighbours, locality));
        }
        let all = |algorithm: &Algorithm| {
            let step = |number| {
                let mut step = Step::default();
                algorithm.step(&shape, number, &mut step);
                step
            };
            (0..algorithm.steps(&shape)).map(step).collect()
        };
        let (steps, rounds) = match self.algorithm.provider() {
            Provider::Shm => (self.algorithm.among_leaders(&shape), Some(self.algorithm)),
            _ => (Some(self.algorithm), None),
        };
        let [steps, rounds] = [steps, rounds].map(|it| it.map(all).unwrap_or_default());
        let (scratch, slot_room) =
            (vec![None; self.algorithm.room(&shape)], self.algorithm.slot_room(&shape));
        let heard = Ranks::of([me]);
        (
            Rank { steps, rounds, rounds_done: 0, slot_room, input, output, scratch, unit, heard },
            wanted,
        )
    }

    /// `tamper` may change the schedules first.
    pub fn prove(&self, tamper: impl Fn(&mut [Rank])) -> Verdict {
        let table = self.nodes();
        let nodes = Nodes::new(&table);
        let (mut ranks, wanted): (Vec<_>, Vec<_>) =
            (0..self.size).map(|me| self.rank(me, nodes)).unzip();
        let before: Vec<_> = ranks.iter().map(|rank| rank.output.clone()).collect();
        tamper(&mut ranks);
        match self.algorithm.provider() {
            Provider::Shm if ranks[0].slot_room > self.segment => {
                return Err("the slots are too long".into());
            }
            Provider::Shm if nodes.count() == 1 => {
                machine::run_segment(&mut ranks, nodes.members(0), u32::MAX)?
            }
            Provider::Mlx5 => {
                // Shared memory starts with something in it, and unused columns travel.
                let junk = Some(Holding::input(191, (0, 0)));
                ranks.iter_mut().for_each(|rank| rank.scratch.fill(junk));
                machine::run_messages(&mut ranks, nodes, |rank| {
                    nodes.members(nodes.of(rank as u32))[0] as usize
                })?
            }
            _ => machine::run_messages(&mut ranks, nodes, |rank| rank)?,
        }
        if ranks.iter().any(|rank| !rank.rounds.is_empty()) {
            return Err("a leader ends before its node's rounds have".into());
        }
        let everyone = Ranks::of(0..self.size);
        for (((rank, wanted), before), me) in ranks.iter().zip(wanted).zip(before).zip(0..) {
            for ((held, wanted), before) in rank.output.iter().zip(wanted).zip(before) {
                let set = |sources: &Range<u32>| {
                    if sources.len() == self.size as usize {
                        everyone
                    } else {
                        Ranks::of(sources.clone())
                    }
                };
                match (held, wanted) {
                    (held, None) if *held == before => {}
                    (Some(held), Some((sources, origin)))
                        if held.origin == origin && held.ranks == set(&sources) =>
                    {
                        if !self.commutative && held.run.is_none() {
                            return Err(format!("rank {me} has operands out of order"));
                        }
                    }
                    _ => return Err(format!("rank {me} has the wrong data")),
                }
            }
            let needed = match self.collective {
                Fanin if me != self.root => Ranks::default(),
                Barrier | Fanin => everyone,
                Fanout => Ranks::of([self.root]),
                _ => Ranks::default(),
            };
            if rank.heard.or(needed) != rank.heard {
                return Err(format!("rank {me} may leave early"));
            }
            if self.collective == Allreduce && rank.output != ranks[0].output {
                return Err(format!("rank {me} may have other bits than rank 0"));
            }
        }
        Ok(())
    }
}
