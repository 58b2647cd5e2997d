//! The event loop: each node runs when a datagram or a timer is due, in order of virtual time.

use crate::network::{Datagram, Switch};
use crate::{Node, Options};
use sinew_core::mcast::Counts;
use sinew_core::ud::{self, Counters};
use sinew_core::{Nanos, Peer};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A node looks at its link this often at most, as a real one would take a batch at a time.
const POLL: Nanos = Nanos(500);

/// What a rank does.
pub(crate) trait Program {
    /// Does all that it can without waiting. Returns whether it has finished, or what went wrong.
    fn step(&mut self, node: &mut Node) -> Result<bool, String>;

    /// The program that runs after this rank has restarted.
    fn reborn(&self) -> Option<Box<dyn Program>> {
        None
    }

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

    /// The ranks whose messages it lacks, where it knows.
    fn awaited(&self) -> Vec<Peer>;
}

pub(crate) struct Rank {
    /// It comes before the program, whose buffers it may refer to.
    pub node: Node,
    pub program: Box<dyn Program>,
    finished: bool,
    due: Nanos,
}

pub(crate) struct World<'a> {
    options: &'a Options,
    pub ranks: Vec<Rank>,
    pub switch: Switch,
    agenda: BinaryHeap<Reverse<(Nanos, usize)>>,
    unfinished: usize,
    /// When a message was last received or a rank finished.
    pub progressed: Nanos,
    /// No run goes on past this.
    pub limit: Nanos,
    /// The counts of nodes that have since restarted.
    pub retired: Vec<Counters>,
}

fn node(options: &Options, rank: usize, now: Nanos) -> Node {
    // Sequence numbers start from the incarnation, so these wrap around almost at once.
    let incarnation = (1 << 32) - 1 - rank as u64 % 4 + (now.0 << 8);
    let mut settings =
        ud::Options::new(Peer(rank as u32), options.ranks, options.seed, incarnation);
    (settings.timeout, settings.window) = (options.timeout, options.window);
    Node::new(settings, now, options.sabotage.filter(|_| rank == 0))
}

impl<'a> World<'a> {
    pub fn new(options: &'a Options, program: impl Fn(u32) -> Box<dyn Program>) -> Self {
        let count = options.ranks as usize;
        let rank = |rank| Rank {
            node: node(options, rank, Nanos(0)),
            program: program(rank as u32),
            finished: false,
            due: Nanos(0),
        };
        World {
            options,
            ranks: (0..count).map(rank).collect(),
            switch: Switch::new(options.network.clone(), count, options.seed),
            agenda: (0..count).map(|rank| Reverse((Nanos(0), rank))).collect(),
            unfinished: count,
            progressed: Nanos(0),
            limit: Nanos::NEVER,
            retired: Vec::new(),
        }
    }

    /// Has every rank's program look for new work at one moment, which it returns.
    pub fn resume(&mut self) -> Nanos {
        let now = self.ranks.iter().map(|rank| rank.node.now()).max().unwrap_or_default() + POLL;
        (0..self.ranks.len()).for_each(|index| self.plan(index, now));
        self.progressed = now;
        now
    }

    /// Runs until every program has finished, and then a while longer to catch a late double.
    pub fn run(&mut self) -> Result<(), String> {
        let (options, mut finish) = (self.options, Nanos::NEVER);
        let patience = options.timeout
            + options.timeout
            + options.busy
            + options.network.partition.end.min(options.timeout);
        while let Some(&Reverse((now, index))) = self.agenda.peek() {
            if now > finish.min(self.limit) || now > self.progressed + patience {
                break;
            }
            self.agenda.pop();
            if self.ranks[index].due == now {
                self.visit(now, index).map_err(|problem| {
                    format!("rank {index}, at {} us: {problem}", now.0 / 1000)
                })?;
            }
            finish = if self.unfinished > 0 {
                Nanos::NEVER
            } else {
                finish.min(now + Nanos::millis(30).min(options.timeout))
            };
        }
        let Some(stuck) = self.ranks.iter().position(|rank| !rank.finished) else { return Ok(()) };
        let Rank { node, program, .. } = &self.ranks[stuck];
        Err(match program.awaited().first().map(|&peer| (peer, node.fault(peer))) {
            Some((peer, Some(fault))) => format!("rank {stuck}: rank {peer} {fault}"),
            Some((peer, None)) => {
                format!("a message was lost: rank {stuck} still waits for rank {peer}")
            }
            None => format!("a message was lost: rank {stuck} never finished"),
        })
    }

    fn visit(&mut self, now: Nanos, index: usize) -> Result<(), String> {
        let rank = &mut self.ranks[index];
        if let Some(program) = rank.program.reborn() {
            self.retired.push(*rank.node.transport().counters());
            rank.node = node(self.options, index, now);
            rank.program = program;
        }
        rank.node.advance(now);
        while let Some(datagram) = self.switch.take(index, now) {
            match datagram {
                Datagram::Unicast(bytes) => rank.node.arrive(bytes),
                Datagram::Multicast(group, bytes) => _ = rank.node.nic.arrive(group, &bytes),
            }
        }
        let busy = index == 0 && now < self.options.busy;
        if busy {
            rank.node.transport().serve();
        } else {
            let (checked, was_finished) = (rank.program.checked(), rank.finished);
            rank.node.engine.progress();
            loop {
                rank.finished = rank.program.step(&mut rank.node)?;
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
        let wake = if busy { self.options.busy } else { rank.program.deadline() };
        let timer = if rank.program.reborn().is_some() {
            now
        } else {
            rank.node.transport().deadline().min(wake)
        };
        rank.due = Nanos::NEVER;
        let (packets, datagrams) = (rank.node.nic.departures(), rank.node.departures());
        let (others, has_multicast) =
            ((0..self.ranks.len()).filter(|&to| to != index), !packets.is_empty());
        for (group, packet) in packets {
            self.ranks[index].node.nic.arrive(group, &packet);
            self.switch.send(now, index, others.clone(), &Datagram::Multicast(group, packet));
        }
        if has_multicast {
            others.for_each(|to| self.plan(to, self.switch.next(to).max(now + POLL)));
            self.plan(index, now + POLL);
        }
        for (to, datagram) in datagrams {
            self.switch.send(now, index, [to.index()].into_iter(), &Datagram::Unicast(datagram));
            self.plan(to.index(), self.switch.next(to.index()).max(now + POLL));
        }
        self.plan(index, timer.min(self.switch.next(index)).max(now + POLL));
        Ok(())
    }

    fn plan(&mut self, index: usize, time: Nanos) {
        let time = Nanos(time.0.checked_next_multiple_of(POLL.0).unwrap_or(u64::MAX));
        if time < self.ranks[index].due {
            self.ranks[index].due = time;
            self.agenda.push(Reverse((time, index)));
        }
    }
}
