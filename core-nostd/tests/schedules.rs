//! Proves every algorithm at every team size, by tracking whose data lands where.
//!
//! Every send is taken to be synchronous: it ends only once its receive has been posted.
#![cfg(not(loom))]

use sinew_core::coll::{
    ALGORITHMS, Actions, Algorithm, Area, Collective, MAX_TRANSFERS, Shape, Span,
};
use std::collections::{HashMap, VecDeque};

/// What one element holds: the inputs at `index` of a run of ranks, combined in rank order.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Holding {
    first: u32,
    last: u32,
    index: usize,
}

#[derive(Clone, Copy)]
enum Action {
    Send(u32, Span),
    Receive(u32, Span),
    Copy(Span, Span),
    Reduce(Span, Span, Span),
}

#[derive(Default)]
struct Step(Vec<Action>);

impl Actions for Step {
    fn send(&mut self, to: u32, data: Span) {
        self.0.push(Action::Send(to, data));
    }
    fn receive(&mut self, from: u32, room: Span) {
        self.0.push(Action::Receive(from, room));
    }
    fn copy(&mut self, from: Span, to: Span) {
        self.0.push(Action::Copy(from, to));
    }
    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        self.0.push(Action::Reduce(left, right, to));
    }
}

struct Rank {
    steps: VecDeque<Step>,
    areas: [Vec<Option<Holding>>; 3],
    /// The step's transfers that have not been matched.
    open: usize,
    /// Which ranks are known to have entered, as far as this one can tell.
    heard: Vec<bool>,
}

fn overlap(first: Span, second: Span) -> bool {
    first.area == second.area
        && first.offset.max(second.offset)
            < (first.offset + first.length).min(second.offset + second.length)
}

impl Rank {
    fn read(&self, span: Span) -> Result<Vec<Holding>, String> {
        let held = self.areas[span.area as usize]
            .get(span.offset..span.offset + span.length)
            .ok_or("a read out of bounds")?;
        Ok(held.iter().copied().collect::<Option<_>>().ok_or("a read of what was never written")?)
    }

    fn write(&mut self, span: Span, values: Vec<Holding>) -> Result<(), String> {
        let room = self.areas[span.area as usize].get_mut(span.offset..span.offset + span.length);
        let room = room
            .filter(|room| span.area != Area::Input && room.len() == values.len())
            .ok_or("a write that does not fit")?;
        room.iter_mut().zip(values).for_each(|(slot, value)| *slot = Some(value));
        Ok(())
    }

    /// Does a step's local work, and returns its transfers.
    fn begin(&mut self, step: Step) -> Result<Vec<Action>, String> {
        let (mut transfers, mut sending, mut receiving) = (Vec::new(), Vec::new(), Vec::new());
        for action in step.0 {
            let (reads, written) = match action {
                Action::Send(_, data) => (vec![data], None),
                Action::Receive(_, room) => (vec![], Some(room)),
                Action::Copy(from, to) => (vec![from], Some(to)),
                Action::Reduce(left, right, to) => (vec![left, right], Some(to)),
            };
            let hits = |spans: &[Span], span: &Span| spans.iter().any(|&busy| overlap(busy, *span));
            if reads.iter().chain(&written).any(|span| hits(&receiving, span))
                || written.iter().any(|span| hits(&sending, span))
            {
                return Err("a buffer is touched while a transfer uses it".into());
            }
            match action {
                Action::Send(_, data) => (sending.push(data), transfers.push(action)).1,
                Action::Receive(_, room) => (receiving.push(room), transfers.push(action)).1,
                Action::Copy(from, to) => self.write(to, self.read(from)?)?,
                Action::Reduce(left, right, to) => {
                    let join = |(left, right): (Holding, Holding)| {
                        (left.last + 1 == right.first && left.index == right.index)
                            .then_some(Holding { last: right.last, ..left })
                    };
                    let joined = self
                        .read(left)?
                        .into_iter()
                        .zip(self.read(right)?)
                        .map(join)
                        .collect::<Option<_>>();
                    self.write(
                        to,
                        joined.ok_or("a contribution is doubled, skipped or out of order")?,
                    )?;
                }
            }
        }
        if transfers.len() > MAX_TRANSFERS {
            Err("too many transfers in one step".into())
        } else {
            Ok(transfers)
        }
    }
}

fn expected(collective: Collective, shape: &Shape) -> Vec<Option<Holding>> {
    let block = |first, last, from: usize| {
        (from..from + shape.count).map(move |index| Some(Holding { first, last, index }))
    };
    match collective {
        Collective::Barrier => Vec::new(),
        Collective::Bcast => block(shape.root, shape.root, 0).collect(),
        Collective::Allreduce => block(0, shape.size - 1, 0).collect(),
        Collective::Allgather => (0..shape.size).flat_map(|rank| block(rank, rank, 0)).collect(),
        Collective::Alltoall => (0..shape.size)
            .flat_map(|rank| block(rank, rank, shape.rank as usize * shape.count))
            .collect(),
        other => panic!("the checker does not know {other:?}"),
    }
}

fn rank(algorithm: &Algorithm, shape: &Shape) -> Rank {
    let collective = algorithm.collective();
    let length =
        shape.count * if collective == Collective::Alltoall { shape.size as usize } else { 1 };
    let input: Vec<_> = (0..length)
        .map(|index| Some(Holding { first: shape.rank, last: shape.rank, index }))
        .collect();
    let is_source = collective == Collective::Bcast && shape.rank == shape.root;
    let output =
        if is_source { input.clone() } else { vec![None; expected(collective, shape).len()] };
    let step = |number| {
        let mut step = Step::default();
        algorithm.step(shape, number, &mut step);
        step
    };
    let steps = (0..algorithm.step(shape, 0, &mut Step::default())).map(step).collect();
    let heard = (0..shape.size).map(|other| other == shape.rank).collect();
    Rank { steps, areas: [input, output, vec![None; algorithm.scratch(shape)]], open: 0, heard }
}

fn prove(
    algorithm: &Algorithm,
    size: u32,
    root: u32,
    count: usize,
    tamper: impl Fn(&mut [Rank]),
) -> Result<(), String> {
    let shape = |rank| {
        let mut shape = Shape::new(rank, size, count, 1);
        shape.root = root;
        shape
    };
    let mut ranks: Vec<_> = (0..size).map(|me| rank(algorithm, &shape(me))).collect();
    tamper(&mut ranks);
    // The unmatched sends, each with what its sender had heard, and the unmatched receives.
    let mut channels = HashMap::<(usize, usize), (VecDeque<_>, VecDeque<_>)>::new();
    while let Some(me) = ranks.iter().position(|rank| rank.open == 0 && !rank.steps.is_empty()) {
        let step = ranks[me].steps.pop_front().unwrap_or_default();
        let (transfers, heard) = (ranks[me].begin(step)?, ranks[me].heard.clone());
        ranks[me].open = transfers.len();
        for transfer in transfers {
            let (from, to) = match transfer {
                Action::Send(to, _) => (me, to as usize),
                Action::Receive(from, _) => (from as usize, me),
                _ => continue,
            };
            let (sends, receives) = channels.entry((from, to)).or_default();
            match transfer {
                Action::Send(_, data) => sends.push_back((ranks[me].read(data)?, heard.clone())),
                Action::Receive(_, room) => receives.push_back(room),
                _ => {}
            }
            if !sends.is_empty() && !receives.is_empty() {
                let ((data, news), room) =
                    sends.pop_front().zip(receives.pop_front()).ok_or("no pair")?;
                ranks[to].write(room, data)?;
                ranks[to].heard.iter_mut().zip(news).for_each(|(known, told)| *known |= told);
                ranks[from].open -= 1;
                ranks[to].open -= 1;
            }
        }
    }
    let collective = algorithm.collective();
    ranks.iter().zip(0..).try_for_each(|(rank, me)| match () {
        () if ranks.iter().any(|rank| rank.open > 0) => Err("deadlock".into()),
        () if rank.areas[Area::Output as usize] != expected(collective, &shape(me)) => {
            Err(format!("rank {me} has the wrong data"))
        }
        () if collective == Collective::Barrier && rank.heard.contains(&false) => {
            Err(format!("rank {me} may leave early"))
        }
        () => Ok(()),
    })
}

#[test]
fn every_algorithm_is_right_for_1_to_130_ranks() {
    for (algorithm, size) in
        ALGORITHMS.iter().flat_map(|algorithm| (1..=130).map(move |size| (algorithm, size)))
    {
        let long =
            if algorithm.collective() == Collective::Allreduce { 2 * size as usize + 1 } else { 2 };
        for (root, count) in [(0, 0), (size / 2, 1), (size - 1, long)] {
            assert_eq!(
                prove(algorithm, size, root, count, |_| {}),
                Ok(()),
                "{} of {count} on {size} ranks",
                algorithm.name()
            );
        }
    }
}

#[test]
fn a_broken_schedule_is_rejected() {
    let named = |name| ALGORITHMS.iter().find(|algorithm| algorithm.name() == name).unwrap();
    let verdict = |name, tamper: fn(&mut [Rank])| prove(named(name), 8, 0, 16, tamper).unwrap_err();
    assert_eq!(verdict("bruck", |ranks| _ = ranks[3].steps.pop_back()), "deadlock");
    assert!(
        verdict("dissemination", |ranks| ranks
            .iter_mut()
            .for_each(|rank| _ = rank.steps.pop_back()))
        .contains("leave early")
    );
    assert!(
        verdict("recursive_doubling", |ranks| _ = ranks[2].steps.pop_back()).contains("wrong data")
    );
    assert!(verdict("sra", |ranks| _ = ranks[0].steps.remove(3)).contains("skipped"));
}
