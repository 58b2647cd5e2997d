//! The real schedules of the `shm` provider, on a model of one node's caches.
//!
//! Stamps, slots and control blocks lie where a real team segment has them, and the real [`Readers`] say when a slot is
//! free. Ranks take turns in a random order, and one that has to wait reads the line that it waits for, as it would.

mod coherence;

pub use coherence::Crossings;

use coherence::Coherence;
use sinew_core::coll::segment::{Geometry, Needs, Position, Readers};
use sinew_core::coll::{Actions, Area, Collective, Hierarchy, Nodes, Provider, Shape, Span};
use sinew_core::config::Layers;
use sinew_core::select::{Choice, Layout, Query, Tuning};
use sinew_core::topology::Topology;
use std::collections::{HashMap, VecDeque};

/// So many calls go round a team segment's cells twice, or its banks.
const SHORT_CALLS: u64 = 32;
const LONG_CALLS: u64 = 4;

/// One collective on one node.
#[derive(Clone, Copy, Debug)]
pub struct NodeCall {
    /// The node. Ranks fill its cores in order.
    pub topology: Topology,
    /// How many ranks there are: from 2 to its cores.
    pub ranks: u32,
    /// What they call.
    pub collective: Collective,
    /// Its root, if it has one.
    pub root: u32,
    /// The bytes of the vector, or of each block.
    pub bytes: usize,
    /// As `SINEW_COLL_LAYERS`.
    pub layers: Layers,
}

enum Access {
    Read(u32, Span),
    Write(Span),
    /// To all, or to these.
    Publish(Option<Vec<u32>>),
}

#[derive(Default)]
struct Round(VecDeque<Access>);

impl Round {
    fn work(&mut self, reads: &[Span], to: Span) {
        for &span in reads {
            if let Area::Slot(owner) = span.area {
                self.0.push_back(Access::Read(owner, span));
            }
        }
        self.0.extend(matches!(to.area, Area::Slot(_)).then_some(Access::Write(to)));
    }
}

impl Actions for Round {
    fn send(&mut self, _: u32, _: Span) {}
    fn receive(&mut self, _: u32, _: Span) {}
    fn publish(&mut self) {
        self.0.push_back(Access::Publish(None));
    }
    fn publish_to(&mut self, readers: &mut dyn Iterator<Item = u32>) {
        self.0.push_back(Access::Publish(Some(readers.collect())));
    }
    fn copy(&mut self, from: Span, to: Span) {
        self.work(&[from], to);
    }
    fn trade(&mut self, slot: Span, _: Span, next: Span) {
        self.work(&[slot], Span { length: next.length, ..slot });
    }
    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        self.work(&[left, right], to);
    }
}

#[derive(Default)]
struct Rank {
    at: Position,
    /// What is left of that round, once it has begun.
    round: Option<Round>,
    readers: Readers,
}

struct Team<'a> {
    choice: Choice,
    shape: Shape<'a>,
    geometry: Geometry,
    ranks: Vec<Rank>,
    /// The round in which each stamp, by its offset, was last set.
    stamps: HashMap<usize, Position>,
    lines: Coherence,
}

impl NodeCall {
    /// The algorithm of `shm` that the call gets, and the lines that each of a run of such calls moves. An error says why
    /// there is none.
    pub fn count(&self) -> Result<(Choice, Crossings), String> {
        let NodeCall { topology, ranks, collective, .. } = *self;
        let geometry =
            Geometry::new(ranks).ok_or("a team segment has no room for so many ranks")?;
        let (nodes, levels) = (
            &mut vec![0; Nodes::table_length(ranks)],
            &mut vec![0; Hierarchy::table_length(ranks)],
        );
        let hierarchy = Hierarchy::arrange(levels, ranks, |rank| topology.locality(rank));
        let mut shape =
            Shape::new(collective, 0, ranks, if collective.has_data() { self.bytes } else { 0 }, 1);
        (shape.nodes, shape.hierarchy) = (Some(Nodes::arrange(nodes, |_| ())), Some(hierarchy));
        shape.root = if collective.has_root() { self.root } else { 0 };
        let layout = Layout {
            segment: Some(geometry),
            is_nested: hierarchy.depth() > 1,
            ..Layout::new(ranks, 1)
        };
        let choice =
            Tuning { layers: self.layers, ..Tuning::default() }.choose(&layout, &Query::of(&shape));
        let choice = choice
            .filter(|it| it.algorithm.provider() == Provider::Shm)
            .ok_or("it goes in messages")?;
        choice.apply(&mut shape);
        let lines = Coherence::new(topology, ranks, geometry.size());
        let all = (0..ranks).map(|_| Rank::default()).collect();
        let mut team = Team { choice, shape, geometry, ranks: all, stamps: HashMap::new(), lines };
        let calls = if choice.algorithm.steps(&shape) > 2 { LONG_CALLS } else { SHORT_CALLS };
        team.run_until(calls)?;
        team.lines.crossings = Crossings::default();
        team.run_until(2 * calls)?;
        let [fetched, invalidated] =
            [team.lines.crossings.fetched, team.lines.crossings.invalidated]
                .map(|counts| counts.map(|count| count / calls as f64));
        Ok((choice, Crossings { fetched, invalidated }))
    }
}

impl Team<'_> {
    fn run_until(&mut self, calls: u64) -> Result<(), String> {
        let (mut order, mut rng) =
            (Vec::from_iter(0..self.shape.size), fastrand::Rng::with_seed(calls));
        while !order.is_empty() {
            rng.shuffle(&mut order);
            if order.iter().filter(|&&rank| self.take_turn(rank)).count() == 0 {
                return Err("its ranks all wait for each other".into());
            }
            order.retain(|&rank| self.ranks[rank as usize].at.call < calls);
        }
        Ok(())
    }

    /// Goes on until the rank has to wait, or its round ends. Returns whether it got anywhere.
    fn take_turn(&mut self, me: u32) -> bool {
        let (algorithm, shape) = (self.choice.algorithm, &mut self.shape.clone());
        shape.rank = me;
        let (at, needs) = (self.ranks[me as usize].at, Needs::of(algorithm, shape));
        let mut round = self.ranks[me as usize].round.take().unwrap_or_else(|| {
            let mut round = Round::default();
            algorithm.step(shape, at.round as usize, &mut round);
            round
        });
        let before = round.0.len();
        while let Some(access) = round.0.front() {
            if !self.access(me, access, needs) {
                let has_moved = round.0.len() < before;
                self.ranks[me as usize].round = Some(round);
                return has_moved;
            }
            round.0.pop_front();
        }
        let (rank, next) = (&mut self.ranks[me as usize], at.next(algorithm.steps(shape)));
        rank.readers.finish_round(at, needs, next);
        rank.at = next;
        self.touch_word(me, Geometry::control_block(me), true);
        true
    }

    /// Returns `false` if it has to wait.
    fn access(&mut self, me: u32, access: &Access, needs: Needs) -> bool {
        let (geometry, at) = (self.geometry, self.ranks[me as usize].at);
        let bytes = |owner, span: &Span| {
            let start = geometry.slot_of(owner, at, needs) + span.offset;
            start..start + span.length
        };
        match access {
            &Access::Read(owner, ref span) => {
                if owner != me {
                    self.touch_word(me, geometry.stamp(owner, at), false);
                    if self.stamps.get(&geometry.stamp(owner, at)) != Some(&at) {
                        return false;
                    }
                    if geometry.ranks() == 2 {
                        self.ranks[me as usize].readers.all_reached(at);
                    }
                }
                self.lines.touch(me, bytes(owner, span), false);
            }
            _ if !self.has_room(me, needs) => return false,
            Access::Write(span) => {
                let Area::Slot(owner) = span.area else { return true };
                self.lines.touch(me, bytes(owner, span), true);
            }
            Access::Publish(named) => {
                self.touch_word(me, geometry.stamp(me, at), true);
                self.stamps.insert(geometry.stamp(me, at), at);
                let readers = &mut self.ranks[me as usize].readers;
                match named {
                    Some(named) => named.iter().for_each(|&reader| readers.add(reader)),
                    None => readers.add_all(at),
                }
            }
        }
        true
    }

    fn has_room(&mut self, me: u32, needs: Needs) -> bool {
        let Rank { at, readers, .. } = &self.ranks[me as usize];
        if readers.is_free(*at, needs) {
            return true;
        }
        let mut survey = readers.survey(*at, needs, me, self.shape.size);
        while let Some(reader) = survey.next(&self.ranks[me as usize].readers) {
            self.touch_word(me, Geometry::control_block(reader), false);
            let progress = self.ranks[reader as usize].at;
            if !survey.has_passed(&mut self.ranks[me as usize].readers, progress) {
                return false;
            }
        }
        survey.finish(&mut self.ranks[me as usize].readers);
        true
    }

    fn touch_word(&mut self, rank: u32, offset: usize, is_write: bool) {
        self.lines.touch(rank, offset..offset + 8, is_write);
    }
}
