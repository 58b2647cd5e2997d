//! Runs schedules on symbols in place of data.
//!
//! Every send is synchronous: it ends only once its receive has been posted.

use sinew_core::coll::{Actions, Area, MAX_TRANSFERS, Nodes, Span};
use std::collections::{HashMap, VecDeque};

pub type Verdict<T = ()> = Result<T, String>;

/// A set of up to 192 ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ranks([u64; 3]);

impl Ranks {
    pub fn of(ranks: impl IntoIterator<Item = u32>) -> Ranks {
        let mut set = Ranks::default();
        ranks.into_iter().for_each(|rank| set.0[rank as usize / 64] |= 1 << (rank % 64));
        set
    }

    pub fn or(self, other: Ranks) -> Ranks {
        Ranks([0, 1, 2].map(|word| self.0[word] | other.0[word]))
    }

    fn count(self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }
}

/// What one byte holds: that byte of the inputs of some ranks, combined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holding {
    pub ranks: Ranks,
    /// Which block, and which byte of it.
    pub origin: (u32, usize),
    /// The first and the last rank, if they were combined in order.
    pub run: Option<(u32, u32)>,
    /// A digest of the tree of operations, which decides the bits of a floating-point result.
    pub tree: u64,
}

impl Holding {
    pub fn input(rank: u32, origin: (u32, usize)) -> Holding {
        Holding { ranks: Ranks::of([rank]), origin, run: Some((rank, rank)), tree: rank.into() }
    }

    fn join(self, right: Holding) -> Verdict<Holding> {
        let ranks = self.ranks.or(right.ranks);
        if self.origin != right.origin || ranks.count() != self.ranks.count() + right.ranks.count()
        {
            return Err("a contribution is doubled or misplaced".into());
        }
        let run = self
            .run
            .zip(right.run)
            .filter(|(left, right)| left.1 + 1 == right.0)
            .map(|(left, right)| (left.0, right.1));
        let tree = (self.tree.rotate_left(17) ^ !right.tree).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Ok(Holding { ranks, origin: self.origin, run, tree })
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    Send(u32, Span),
    Receive(u32, Span),
    /// To all, or to these ranks of the node.
    Publish(Option<Ranks>),
    Rounds(u32),
    Copy(Span, Span),
    /// The second half of a trade: the slot that is taken over, and what goes in it.
    Refill(Span, Span),
    Reduce(Span, Span, Span),
}

#[derive(Default)]
pub struct Step(pub Vec<Action>);

impl Actions for Step {
    fn send(&mut self, to: u32, data: Span) {
        self.0.push(Action::Send(to, data));
    }
    fn receive(&mut self, from: u32, room: Span) {
        self.0.push(Action::Receive(from, room));
    }
    fn publish(&mut self) {
        self.0.push(Action::Publish(None));
    }
    fn publish_to(&mut self, readers: &mut dyn Iterator<Item = u32>) {
        self.0.push(Action::Publish(Some(Ranks::of(readers))));
    }
    fn rounds(&mut self, until: u32) {
        self.0.push(Action::Rounds(until));
    }
    fn copy(&mut self, from: Span, to: Span) {
        self.0.push(Action::Copy(from, to));
    }
    fn trade(&mut self, slot: Span, to: Span, next: Span) {
        self.0.extend([Action::Copy(slot, to), Action::Refill(slot, next)]);
    }
    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        self.0.push(Action::Reduce(left, right, to));
    }
}

pub type Bytes = Vec<Option<Holding>>;

pub struct Rank {
    /// Its steps of messages, and its rounds on the team segment.
    pub steps: VecDeque<Step>,
    pub rounds: VecDeque<Step>,
    pub rounds_done: u32,
    pub slot_room: usize,
    pub input: Bytes,
    pub output: Bytes,
    pub scratch: Bytes,
    pub unit: usize,
    /// Which ranks are known to have entered, as far as this one can tell.
    pub heard: Ranks,
}

fn overlap(first: Span, second: Span) -> bool {
    first.area == second.area
        && first.offset.max(second.offset)
            < (first.offset + first.length).min(second.offset + second.length)
}

fn range(span: Span) -> std::ops::Range<usize> {
    if span.length == 0 { 0..0 } else { span.offset..span.offset + span.length }
}

impl Rank {
    fn read(&self, span: Span, slots: &[Bytes]) -> Verdict<Vec<Holding>> {
        let area = match span.area {
            Area::Input => &self.input,
            Area::Output => &self.output,
            Area::Slot(rank) => slots.get(rank as usize).ok_or("no such slot")?,
            _ => &self.scratch,
        };
        let held = area.get(range(span)).ok_or("a read out of bounds")?;
        Ok(held.iter().copied().collect::<Option<_>>().ok_or("a read of what was never written")?)
    }

    fn write(&mut self, span: Span, values: Vec<Holding>, slots: &mut [Bytes]) -> Verdict {
        let area = match span.area {
            Area::Input if span.length > 0 => return Err("a write to the input".into()),
            Area::Output => &mut self.output,
            Area::Slot(rank) => slots.get_mut(rank as usize).ok_or("no such slot")?,
            _ => &mut self.scratch,
        };
        let room = area
            .get_mut(range(span))
            .filter(|room| room.len() == values.len())
            .ok_or("a write that does not fit")?;
        room.iter_mut().zip(values).for_each(|(byte, value)| *byte = Some(value));
        Ok(())
    }

    fn work(&mut self, action: Action, slots: &mut [Bytes]) -> Verdict {
        let (reads, Some(to)) = action.spans() else { return Ok(()) };
        if reads.iter().any(|&read| read.length != to.length || (read != to && overlap(read, to))) {
            return Err("operands differ in length, or overlap in part".into());
        }
        let values = match action {
            Action::Reduce(..) if !to.length.is_multiple_of(self.unit) => {
                return Err("an element is split".into());
            }
            Action::Reduce(left, right, _) => {
                let pairs = self.read(left, slots)?.into_iter().zip(self.read(right, slots)?);
                pairs.map(|(left, right)| left.join(right)).collect::<Verdict<_>>()?
            }
            _ => self.read(reads[0], slots)?,
        };
        self.write(to, values, slots)
    }

    /// Does a step's local work, and returns its transfers.
    fn begin(&mut self, step: Step) -> Verdict<Vec<Action>> {
        let mut transfers: Vec<Action> = Vec::new();
        for action in step.0 {
            let (reads, written) = action.spans();
            let clashes = |transfer: &Action| match *transfer {
                Action::Receive(_, room) => {
                    reads.iter().chain(&written).any(|&span| overlap(room, span))
                }
                Action::Send(_, data) => written.is_some_and(|span| overlap(data, span)),
                _ => false,
            };
            match action {
                _ if transfers.iter().any(clashes) => {
                    return Err("a buffer is touched while a transfer uses it".into());
                }
                Action::Send(..) | Action::Receive(..) => transfers.push(action),
                Action::Publish(_) | Action::Rounds(_) | Action::Refill(..) => {
                    return Err("there is no team segment".into());
                }
                _ => self.work(action, &mut [])?,
            }
        }
        if transfers.len() > MAX_TRANSFERS {
            Err("too many transfers in one step".into())
        } else {
            Ok(transfers)
        }
    }
}

impl Action {
    /// What it reads, and what it writes.
    fn spans(self) -> (Vec<Span>, Option<Span>) {
        match self {
            Action::Send(_, data) => (vec![data], None),
            Action::Receive(_, room) => (vec![], Some(room)),
            Action::Publish(_) | Action::Rounds(_) => (vec![], None),
            Action::Refill(slot, next) => (vec![slot, next], None),
            Action::Copy(from, to) => (vec![from], Some(to)),
            Action::Reduce(left, right, to) => (vec![left, right], Some(to)),
        }
    }
}

/// Each rank works in the scratch of its `keeper`. A leader's node does its rounds only while the leader asks for them.
pub fn run_messages(
    ranks: &mut [Rank],
    nodes: Nodes<'_>,
    keeper: impl Fn(usize) -> usize,
) -> Verdict {
    // The unmatched sends, each with what its sender had heard, and the unmatched receives.
    let mut channels = HashMap::<(usize, usize), (VecDeque<_>, VecDeque<_>)>::new();
    let (mut open, mut ready) = (vec![0; ranks.len()], Vec::from_iter(0..ranks.len()));
    while let Some(me) = ready.pop() {
        let Some(step) = ranks[me].steps.pop_front() else { continue };
        if let [Action::Rounds(until)] = step.0[..] {
            run_segment(ranks, nodes.members(nodes.of(me as u32)), until)?;
            ready.push(me);
            continue;
        }
        ranks[me].scratch = std::mem::take(&mut ranks[keeper(me)].scratch);
        let (transfers, heard) = (ranks[me].begin(step)?, ranks[me].heard);
        ranks[keeper(me)].scratch = std::mem::take(&mut ranks[me].scratch);
        open[me] = transfers.len();
        ready.extend(transfers.is_empty().then_some(me));
        for transfer in transfers {
            let (from, to) = match transfer {
                Action::Send(to, _) => (me, to as usize),
                Action::Receive(from, _) => (from as usize, me),
                _ => continue,
            };
            let (sends, receives) = channels.entry((from, to)).or_default();
            match transfer {
                _ if from == to => return Err("a rank sends to itself".into()),
                Action::Send(_, data) => sends.push_back((ranks[me].read(data, &[])?, heard)),
                Action::Receive(_, room) => receives.push_back(room),
                _ => {}
            }
            if !sends.is_empty() && !receives.is_empty() {
                let ((data, news), room) =
                    sends.pop_front().zip(receives.pop_front()).ok_or("no pair")?;
                ranks[to].write(room, data, &mut [])?;
                ranks[to].heard = ranks[to].heard.or(news);
                for side in [from, to] {
                    open[side] -= 1;
                    ready.extend((open[side] == 0).then_some(side));
                }
            }
        }
    }
    if open.iter().any(|&open| open > 0) { Err("deadlock".into()) } else { Ok(()) }
}

/// A round's slots start empty, unless they were traded for, and last only for that round.
pub fn run_segment(team: &mut [Rank], members: &[u32], until: u32) -> Verdict {
    let all = team.iter_mut().zip(0..).filter(|(_, rank)| members.contains(rank));
    let mut ranks = Vec::from_iter(all.map(|(state, _)| state));
    let outline = |rank: &Rank| (rank.rounds.len(), rank.slot_room);
    if ranks.iter().any(|rank| outline(rank) != outline(ranks[0])) {
        return Err("ranks differ in their numbers of rounds, or in their slots".into());
    }
    let empty = vec![vec![None; ranks[0].slot_room]; ranks.len()];
    let mut traded = empty.clone();
    while !ranks[0].rounds.is_empty() && ranks[0].rounds_done < until {
        ranks[0].rounds_done += 1;
        let mut slots = std::mem::replace(&mut traded, empty.clone());
        let mut published: Vec<Option<Ranks>> = vec![None; ranks.len()];
        let mut readers: Vec<Option<Ranks>> = vec![None; ranks.len()];
        let mut left: Vec<VecDeque<_>> =
            ranks.iter_mut().filter_map(|rank| Some(rank.rounds.pop_front()?.0.into())).collect();
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (me, rank) in ranks.iter_mut().enumerate() {
                while let Some(&action) = left[me].front() {
                    let (reads, written) = action.spans();
                    let owner = |span: &Span| {
                        if let Area::Slot(owner) = span.area { Some(owner as usize) } else { None }
                    };
                    let mut news = reads
                        .iter()
                        .filter_map(owner)
                        .filter(|&owner| owner != me)
                        .map(|owner| published[owner]);
                    let Some(heard) =
                        news.try_fold(rank.heard, |heard, news| Some(heard.or(news?)))
                    else {
                        break;
                    };
                    let is_stranger = |owner: usize| {
                        readers[owner].is_some_and(|named| {
                            owner != me && named.or(Ranks::of([me as u32])) != named
                        })
                    };
                    match action {
                        _ if reads.iter().filter_map(owner).any(is_stranger) => {
                            return Err(
                                "a slot is read by a rank that it was not published to".into()
                            );
                        }
                        Action::Send(..) | Action::Receive(..) | Action::Rounds(_) => {
                            return Err("there are no messages".into());
                        }
                        Action::Refill(..) if slots.len() > 2 => {
                            return Err("others may read a traded slot".into());
                        }
                        Action::Refill(slot, next) => {
                            let own =
                                Span { area: Area::Slot(me as u32), length: next.length, ..slot };
                            rank.write(own, rank.read(next, &[])?, &mut traded)?;
                            owner(&slot).inspect(|&owner| slots[owner].clear());
                        }
                        Action::Publish(named) => {
                            (published[me], readers[me]) = (Some(heard), named)
                        }
                        _ if written
                            .as_ref()
                            .and_then(owner)
                            .is_some_and(|owner| owner != me || published[me].is_some()) =>
                        {
                            return Err("a slot is written while others may read it".into());
                        }
                        _ => rank.work(action, &mut slots)?,
                    }
                    (rank.heard, moved, _) = (heard, true, left[me].pop_front());
                }
            }
        }
        if left.iter().any(|actions| !actions.is_empty()) {
            return Err("deadlock".into());
        }
    }
    Ok(())
}
