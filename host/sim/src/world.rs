//! The event loop: each node runs when a datagram or a timer is due, in order of virtual time.

use crate::network::{Datagram, Switch};
use crate::node::Node;
use crate::options::Options;
use crate::report::Report;
use sinew_core::{Nanos, Peer};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

/// A node polls its link this often at most, as a real one would take a batch at a time.
const POLL: Nanos = Nanos(500);

pub(crate) type Outcome<T = bool> = Result<T, Box<dyn std::error::Error>>;

/// What a rank does.
pub(crate) trait Program {
    /// Does all that it can without waiting, up to so many rounds, and counts that in `report`.
    /// Returns whether it has finished.
    fn step(&mut self, node: &mut Node, rounds: u32, report: &mut Report) -> Outcome;

    /// When it wants its next step, if nothing comes.
    fn deadline(&self) -> Nanos {
        Nanos::NEVER
    }

    /// A rank whose messages it lacks, where it knows.
    fn awaited(&self) -> Option<Peer> {
        None
    }
}

pub(crate) struct Rank<'a> {
    /// It comes before the program, whose buffers it may refer to.
    pub node: Node,
    program: Box<dyn Program + 'a>,
    finished: bool,
    due: Nanos,
}

pub(crate) struct World<'a> {
    options: &'a Options,
    pub ranks: Vec<Rank<'a>>,
    pub switch: Switch,
    agenda: BinaryHeap<Reverse<(Nanos, usize)>>,
    unfinished: usize,
    /// How many rounds of a collective the ranks may begin.
    rounds: u32,
    /// When a message was last received or a rank finished.
    progressed: Nanos,
    pub report: Report,
}

impl<'a> World<'a> {
    pub fn new(options: &'a Options, program: &dyn Fn(u32) -> Box<dyn Program + 'a>) -> Self {
        let (count, now) = (options.ranks as usize, Nanos(0));
        let injection = options.sabotage.map(|sabotage| (sabotage, Rc::default()));
        let rank = |rank| {
            let node = Node::new(options.transport(rank, now), now, injection.clone());
            Rank { node, program: program(rank), finished: false, due: now }
        };
        World {
            options,
            ranks: (0..options.ranks).map(rank).collect(),
            switch: Switch::new(options.network.clone(), count, options.seed),
            agenda: (0..count).map(|rank| Reverse((now, rank))).collect(),
            unfinished: count,
            rounds: 0,
            progressed: now,
            report: Report::default(),
        }
    }

    /// Has all ranks begin one more round at one moment, and reports the time and traffic of that alone.
    pub fn round(&mut self, limit: Nanos) -> Result<Nanos, String> {
        let now = self.ranks.iter().map(|rank| rank.node.now()).max().unwrap_or_default() + POLL;
        for index in 0..self.ranks.len() {
            self.plan(index, now);
        }
        (self.progressed, self.report.time, self.switch.traffic) = (now, Nanos(0), [0; 2]);
        self.run(self.rounds + 1, now + limit).map(|()| self.report.time)
    }

    /// Runs until every program has finished, and then a while longer to catch a late double, but
    /// never past `limit`.
    pub fn run(&mut self, rounds: u32, limit: Nanos) -> Result<(), String> {
        self.rounds = rounds;
        let (Options { timeout, busy, network, .. }, mut finish) = (self.options, Nanos::NEVER);
        let cut = network.partition.as_ref().map_or(Nanos(0), |time| time.end.min(*timeout));
        let patience = *timeout + *timeout + busy.unwrap_or_default() + cut;
        while let Some(&Reverse((now, index))) = self.agenda.peek() {
            if now > finish.min(limit) || now > self.progressed + patience {
                break;
            }
            self.agenda.pop();
            if self.ranks[index].due == now {
                let place = |problem| format!("rank {index}, at {} us: {problem}", now.0 / 1000);
                self.visit(now, index).map_err(place)?;
            }
            let linger = now + Nanos::millis(30).min(*timeout);
            finish = if self.unfinished > 0 { Nanos::NEVER } else { finish.min(linger) };
        }
        let Some(stuck) = self.ranks.iter().position(|rank| !rank.finished) else { return Ok(()) };
        let Rank { node, program, .. } = &self.ranks[stuck];
        Err(match program.awaited().map(|peer| (peer, node.fault(peer))) {
            Some((peer, Some(fault))) => format!("rank {stuck}: rank {peer} {fault}"),
            Some((peer, None)) => {
                format!("a message was lost: rank {stuck} still waits for rank {peer}")
            }
            None => format!("a message was lost: rank {stuck} never finished"),
        })
    }

    fn visit(&mut self, now: Nanos, index: usize) -> Outcome<()> {
        let rank = &mut self.ranks[index];
        rank.node.advance(now);
        while let Some(datagram) = self.switch.take(index, now) {
            match datagram {
                Datagram::Unicast(bytes) => rank.node.arrive(bytes),
                Datagram::Multicast(group, bytes) => _ = rank.node.nic.arrive(group, &bytes),
            }
        }
        let busy = self.options.busy.filter(|&until| index == 0 && now < until);
        if busy.is_some() {
            rank.node.transport().serve();
        } else {
            let (checked, was_finished) = (self.report.messages, rank.finished);
            rank.node.engine.progress();
            loop {
                rank.finished = rank.program.step(&mut rank.node, self.rounds, &mut self.report)?;
                if !rank.node.engine.progress() {
                    break;
                }
            }
            self.unfinished =
                self.unfinished + usize::from(was_finished) - usize::from(rank.finished);
            if self.report.messages != checked || rank.finished != was_finished {
                self.report.time = self.report.time + (now - self.progressed);
                self.progressed = now;
            }
        }
        let timer = rank.node.transport().deadline().min(busy.unwrap_or(rank.program.deadline()));
        rank.due = Nanos::NEVER;
        let (packets, datagrams) = (rank.node.nic.departures(), rank.node.departures());
        for (group, packet) in packets {
            self.ranks[index].node.nic.arrive(group, &packet);
            let others = Vec::from_iter((0..self.ranks.len()).filter(|&to| to != index));
            self.send(now, index, &others, &Datagram::Multicast(group, packet));
            self.plan(index, now + POLL);
        }
        for (to, datagram) in datagrams {
            self.send(now, index, &[to.index()], &Datagram::Unicast(datagram));
        }
        self.plan(index, timer.min(self.switch.next(index)).max(now + POLL));
        Ok(())
    }

    fn send(&mut self, now: Nanos, from: usize, targets: &[usize], datagram: &Datagram) {
        self.switch.send(now, from, targets, datagram);
        for &to in targets {
            self.plan(to, self.switch.next(to).max(now + POLL));
        }
    }

    fn plan(&mut self, index: usize, time: Nanos) {
        let time = Nanos(time.0.checked_next_multiple_of(POLL.0).unwrap_or(u64::MAX));
        if time < self.ranks[index].due {
            self.ranks[index].due = time;
            self.agenda.push(Reverse((time, index)));
        }
    }
}
