//! The event loop: each node runs when a datagram or a timer is due, in order of virtual time.

use crate::network::{Datagram, Switch};
use crate::node::Node;
use crate::options::Options;
use sinew_core::mcast::Counts;
use sinew_core::ud::{self, Counters};
use sinew_core::{Nanos, Peer};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

/// A node polls its link this often at most, as a real one would take a batch at a time.
const POLL: Nanos = Nanos(500);

pub(crate) type Outcome<T = bool> = Result<T, Box<dyn std::error::Error>>;

/// What a rank does.
pub(crate) trait Program {
    /// Does all that it can without waiting, up to so many rounds. Returns whether it has finished.
    fn step(&mut self, node: &mut Node, rounds: u32) -> Outcome;

    fn must_restart(&self) -> bool {
        false
    }

    /// Its node has been replaced by a new one.
    fn restart(&mut self) {}

    /// When it wants its next step, if nothing comes.
    fn deadline(&self) -> Nanos {
        Nanos::NEVER
    }

    /// What became of its multicast packets.
    fn counts(&self) -> Counts {
        Counts::default()
    }

    /// How many messages it has received and checked.
    fn checked(&self) -> u64;

    /// A rank whose messages it lacks, where it knows.
    fn awaited(&self) -> Option<Peer> {
        None
    }
}

pub(crate) struct Rank<'a> {
    /// It comes before the program, whose buffers it may refer to.
    pub node: Node,
    pub program: Box<dyn Program + 'a>,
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
    pub rounds: u32,
    /// When a message was last received or a rank finished.
    pub progressed: Nanos,
    /// No run goes on past this.
    pub limit: Nanos,
    /// The counts of nodes that have since restarted.
    pub retired: Vec<Counters>,
}

fn settings(options: &Options, rank: usize, now: Nanos) -> ud::Options {
    // Sequence numbers start from the incarnation, so these wrap around almost at once.
    let (me, incarnation) = (Peer(rank as u32), (1 << 32) - 1 - rank as u64 % 4 + (now.0 << 8));
    let mut settings = ud::Options::new(me, options.ranks, options.seed, incarnation);
    (settings.timeout, settings.window) = (options.timeout, options.window);
    settings
}

impl<'a> World<'a> {
    pub fn new(options: &'a Options, program: &dyn Fn(u32) -> Box<dyn Program + 'a>) -> Self {
        let (count, now) = (options.ranks as usize, Nanos(0));
        let injection = options.sabotage.map(|sabotage| (sabotage, Rc::default()));
        let rank = |rank| {
            let node = Node::new(settings(options, rank, now), now, injection.clone());
            Rank { node, program: program(rank as u32), finished: false, due: now }
        };
        World {
            options,
            ranks: (0..count).map(rank).collect(),
            switch: Switch::new(options.network.clone(), count, options.seed),
            agenda: (0..count).map(|rank| Reverse((now, rank))).collect(),
            unfinished: count,
            rounds: 0,
            progressed: now,
            limit: Nanos::NEVER,
            retired: Vec::new(),
        }
    }

    /// Has every rank's program take a step at one moment, which it returns.
    pub fn resume(&mut self) -> Nanos {
        let now = self.ranks.iter().map(|rank| rank.node.now()).max().unwrap_or_default() + POLL;
        for index in 0..self.ranks.len() {
            self.plan(index, now);
        }
        self.progressed = now;
        now
    }

    /// Runs until every program has finished, and then a while longer to catch a late double.
    pub fn run(&mut self) -> Result<(), String> {
        let (Options { timeout, busy, network, .. }, mut finish) = (self.options, Nanos::NEVER);
        let cut = network.partition.as_ref().map_or(Nanos(0), |time| time.end.min(*timeout));
        let patience = *timeout + *timeout + busy.unwrap_or_default() + cut;
        while let Some(&Reverse((now, index))) = self.agenda.peek() {
            if now > finish.min(self.limit) || now > self.progressed + patience {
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
        if rank.program.must_restart() {
            self.retired.push(*rank.node.transport().counters());
            rank.node = Node::new(settings(self.options, index, now), now, None);
            rank.program.restart();
        }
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
            let (checked, was_finished) = (rank.program.checked(), rank.finished);
            rank.node.engine.progress();
            loop {
                rank.finished = rank.program.step(&mut rank.node, self.rounds)?;
                if !rank.node.engine.progress() {
                    break;
                }
            }
            self.unfinished =
                self.unfinished + usize::from(was_finished) - usize::from(rank.finished);
            if rank.program.checked() != checked || rank.finished != was_finished {
                self.progressed = now;
            }
        }
        let timer = match (rank.program.must_restart(), busy) {
            (true, _) => now,
            (false, Some(until)) => rank.node.transport().deadline().min(until),
            (false, None) => rank.node.transport().deadline().min(rank.program.deadline()),
        };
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
