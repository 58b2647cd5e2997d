//! One collective of the world, by its default algorithm: every rank's schedule, as far as what it waits for has come.

use super::{Cost, Job, Tally};
use sinew_core::coll::segment::Geometry;
use sinew_core::coll::{
    Actions, Algorithm, Area, Collective, Hierarchy, Nodes, Provider, Shape, Span,
};
use sinew_core::config::Lanes;
use sinew_core::select::{Layout, Query, Tuning};
use sinew_core::wire::AddressHeader;
use std::collections::{HashMap, VecDeque};

/// More than this would take minutes.
const MOST_ACTIONS: usize = 30_000_000;

#[derive(Clone, Copy)]
enum Action {
    Send(u32, usize),
    Receive(u32),
    /// Its slot of this round, into which it has written so many bytes.
    Publish(u32, usize),
    /// Another's slot of this round.
    Read(u32, u32, usize),
}

/// Lists one rank's actions.
struct Script<'a> {
    shape: Shape<'a>,
    actions: VecDeque<Action>,
    /// Those of the present step. They wait for no other transfer of it.
    receives: Vec<u32>,
    round: u32,
    written: usize,
    /// How far a leader is to take its node's rounds.
    until: u32,
}

impl Script<'_> {
    fn step(&mut self, algorithm: &Algorithm, step: usize) {
        algorithm.step(&{ self.shape }, step, self);
        self.actions.extend(self.receives.drain(..).map(Action::Receive));
    }

    fn take_rounds(&mut self, algorithm: &Algorithm, until: u32) {
        for round in self.round..until.min(algorithm.steps(&self.shape) as u32) {
            self.step(algorithm, round as usize);
            self.round += 1;
        }
    }

    fn work(&mut self, reads: &[Span], to: Span) {
        for span in reads {
            let Area::Slot(place) = span.area else { continue };
            match (self.shape.neighbour(place), self.actions.back_mut()) {
                (owner, _) if owner == self.shape.rank => {}
                (owner, Some(Action::Read(last, round, bytes)))
                    if (*last, *round) == (owner, self.round) =>
                {
                    *bytes += span.length
                }
                (owner, _) => self.actions.push_back(Action::Read(owner, self.round, span.length)),
            }
        }
        if let Area::Slot(_) = to.area {
            self.written = self.written.max(to.length);
        }
    }
}

impl Actions for Script<'_> {
    fn send(&mut self, to: u32, data: Span) {
        self.actions.push_back(Action::Send(to, data.length));
    }
    fn receive(&mut self, from: u32, _: Span) {
        self.receives.push(from);
    }
    fn publish(&mut self) {
        self.actions.push_back(Action::Publish(self.round, std::mem::take(&mut self.written)));
    }
    fn rounds(&mut self, until: u32) {
        self.until = until;
    }
    fn copy(&mut self, from: Span, to: Span) {
        self.work(&[from], to);
    }
    fn trade(&mut self, slot: Span, to: Span, _: Span) {
        self.work(&[slot], to);
    }
    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        self.work(&[left, right], to);
    }
}

fn script(algorithm: &Algorithm, shape: Shape<'_>) -> VecDeque<Action> {
    let (actions, receives, round, written, until) = Default::default();
    let mut script = Script { shape, actions, receives, round, written, until };
    let is_shared = algorithm.provider() == Provider::Shm;
    if let Some(messages) =
        if is_shared { algorithm.among_leaders(&shape) } else { Some(algorithm) }
    {
        for step in 0..messages.steps(&shape) {
            script.step(messages, step);
            script.take_rounds(algorithm, script.until);
        }
    }
    script.take_rounds(algorithm, if is_shared { u32::MAX } else { 0 });
    script.actions
}

impl Job {
    /// The default algorithm for `bytes` in each rank's vector or block, and what it takes.
    pub fn collective(
        &self,
        collective: Collective,
        bytes: usize,
    ) -> Result<(String, Cost), String> {
        let (Job { ranks, ranks_per_node, topology }, mut nodes) =
            (*self, vec![0; Nodes::table_length(self.ranks)]);
        let mut layout =
            Layout::of(&Vec::from_iter((0..ranks).map(|rank| self.header(rank))), &mut nodes);
        // That of a full node, and that of the last.
        let hierarchies = [layout.fullest, (ranks - 1) % ranks_per_node + 1].map(|count| {
            let table = &mut vec![0; Hierarchy::table_length(count)];
            Hierarchy::arrange(table, count, |place| topology.locality(place)).table().to_vec()
        });
        layout.segment = Geometry::new(layout.fullest);
        layout.is_nested = layout.nodes == 1 && Hierarchy::new(&hierarchies[0]).depth() > 1;
        let mut shape =
            Shape::new(collective, 0, ranks, if collective.has_data() { bytes } else { 0 }, 1);
        shape.nodes = Some(Nodes::new(&nodes));
        let choice =
            Tuning::default().choose(&layout, &Query::of(&shape)).ok_or("no provider takes it")?;
        choice.apply(&mut shape);
        let (mut scripts, mut actions) = (Vec::new(), 0);
        for rank in 0..ranks {
            let hierarchy = &hierarchies[usize::from(rank / ranks_per_node + 1 == layout.nodes)];
            (shape.rank, shape.hierarchy) = (rank, Some(Hierarchy::new(hierarchy)));
            scripts.push(script(choice.algorithm, shape));
            actions += scripts[rank as usize].len();
            if actions > MOST_ACTIONS {
                return Err("it has too many messages to count".into());
            }
        }
        let among = choice.algorithm.network_name(&shape).filter(|_| layout.nodes > 1);
        let among = among.map_or(String::new(), |name| format!(", p2p {name}"));
        let (provider, name) = (choice.algorithm.provider().name(), choice.algorithm.name());
        Ok((format!("{provider} {name}{among}"), play(scripts)?))
    }

    fn header(&self, rank: u32) -> AddressHeader {
        let mut header = AddressHeader::default();
        (header.machine, header.lanes) =
            (u64::from(rank / self.ranks_per_node).into(), Lanes::SHM.bits() as u8);
        (header.first_cpu, header.cpus) = (((rank % self.ranks_per_node) as u16).into(), 1.into());
        header
    }
}

fn play(mut scripts: Vec<VecDeque<Action>>) -> Result<Cost, String> {
    let (ranks, mut tally) = (scripts.len(), Tally::new(scripts.len() as u32));
    // The rounds in which messages arrive, by sender and receiver, and those in which slots can be read.
    let (mut sent, mut published) = (HashMap::<_, VecDeque<u32>>::new(), HashMap::new());
    let (mut reached, mut waiting) = (vec![0; ranks], vec![Vec::new(); ranks]);
    let mut ready = VecDeque::from_iter(0..ranks as u32);
    while let Some(me) = ready.pop_front() {
        let (script, round) = (&mut scripts[me as usize], &mut reached[me as usize]);
        while let Some(&action) = script.front() {
            let (awaited, arrival) = match action {
                Action::Send(to, bytes) => {
                    tally.count(me, to, bytes, *round + 1);
                    sent.entry((me, to)).or_default().push_back(*round + 1);
                    (me, Some(0))
                }
                Action::Publish(number, bytes) => {
                    tally.touch(me, None, bytes);
                    published.insert((me, number), *round + 1);
                    (me, Some(0))
                }
                Action::Receive(from) => {
                    (from, sent.get_mut(&(from, me)).and_then(VecDeque::pop_front))
                }
                Action::Read(owner, number, bytes) => {
                    let arrival = published.get(&(owner, number)).copied();
                    (owner, arrival.inspect(|_| tally.touch(me, Some(owner), bytes)))
                }
            };
            let Some(arrival) = arrival else {
                waiting[awaited as usize].push(me);
                break;
            };
            (*round, tally.1) = (arrival.max(*round), arrival.max(tally.1));
            script.pop_front();
            if awaited == me {
                ready.append(&mut std::mem::take(&mut waiting[me as usize]).into());
            }
        }
    }
    if scripts.iter().all(VecDeque::is_empty) {
        Ok(tally.cost())
    } else {
        Err("its ranks wait for each other".into())
    }
}
