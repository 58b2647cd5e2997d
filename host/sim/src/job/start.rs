//! The ranks' meeting, from a common start. How claims are batched depends on time, so this alone has a clock.

use super::{ADDRESS, Cost, Job, Tally};
use sinew_core::Nanos;
use sinew_core::join::{self, Batch, Children};
use sinew_core::wire::{Claim, Greeting, JoinHeader, Nonce, SEALED};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A message takes this long to arrive, and then this much of its receiver's time.
const LATENCY: Nanos = Nanos::micros(50);
const HANDLING: Nanos = Nanos::micros(20);
const CLAIM: usize = Claim::HEAD + ADDRESS;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Message {
    Call,
    Challenge,
    Join,
    Welcome,
    Redirect(u32),
    Claims(u32),
    Table,
    /// Not a message, but the end of a rank's pause.
    Timer,
}

/// When it arrives, at whom, from whom, and in which round.
type Event = (Nanos, u32, u32, Message, u32);

#[derive(Default)]
struct Rank {
    /// Its parent, and the round in which that has welcomed it. Until then its own callers wait.
    parent: Option<(u32, u32)>,
    callers: Vec<(u32, u32)>,
    children: Vec<u32>,
    /// On its node, and beyond.
    relays: [Children; 2],
    batch: Batch,
    /// Those that it has yet to pass up, and the latest round of any.
    claims: (u32, u32),
    busy_until: Nanos,
}

struct Meeting<'a> {
    job: &'a Job,
    has_host_list: bool,
    ranks: Vec<Rank>,
    events: BinaryHeap<Reverse<Event>>,
    tally: Tally,
    now: Nanos,
    /// How many have the table.
    served: u32,
}

impl Job {
    /// From the ranks' first calls until all have the address table. With a host list, as Slurm gives one, each node's
    /// leader knows its parent. Without one it asks rank 0.
    pub fn start(&self, has_host_list: bool) -> Result<Cost, String> {
        let (ranks, tally) =
            ((0..self.ranks).map(|_| Rank::default()).collect(), Tally::new(self.ranks));
        let (events, now) = Default::default();
        let mut meeting =
            Meeting { job: self, has_host_list, ranks, events, tally, now, served: 0 };
        meeting.ranks[0].parent = Some((0, 0));
        for rank in 1..self.ranks {
            let node = match rank / self.ranks_per_node {
                node if rank % self.ranks_per_node != 0 => Some(node),
                node => join::ancestors(node).next().filter(|_| has_host_list),
            };
            meeting.send(rank, node.unwrap_or(0) * self.ranks_per_node, Message::Call, 0);
        }
        while let Some(Reverse(event)) = meeting.events.pop() {
            meeting.handle(event);
        }
        if meeting.served == self.ranks {
            Ok(meeting.tally.cost())
        } else {
            Err("a rank gets no table".into())
        }
    }
}

impl Meeting<'_> {
    fn is_remote(&self, one: u32, other: u32) -> bool {
        one / self.job.ranks_per_node != other / self.job.ranks_per_node
    }

    /// It follows one of round `after`.
    fn send(&mut self, from: u32, to: u32, message: Message, after: u32) {
        let sealed = |body| Greeting::SIZE + SEALED + body;
        let bytes = match message {
            Message::Call | Message::Timer => 0,
            Message::Challenge => Greeting::SIZE + size_of::<Nonce>(),
            Message::Join => sealed(size_of::<JoinHeader>() + CLAIM),
            Message::Redirect(_) => sealed("10.10.10.10:10000".len()),
            Message::Claims(count) => sealed(count as usize * CLAIM),
            Message::Table if self.is_remote(from, to) => sealed(self.job.ranks as usize * ADDRESS),
            Message::Welcome | Message::Table => sealed(0),
        };
        self.tally.count(from, to, bytes, after + 1);
        self.events.push(Reverse((self.now + LATENCY, to, from, message, after + 1)));
    }

    fn handle(&mut self, (time, me, from, message, round): Event) {
        let (is_remote, rank) = (self.is_remote(me, from), &mut self.ranks[me as usize]);
        if message == Message::Timer {
            self.now = time;
            if let (true, Some((parent, _))) = (rank.batch.take(time), rank.parent) {
                let (count, after) = std::mem::take(&mut rank.claims);
                self.send(me, parent, Message::Claims(count), after);
            }
            return;
        }
        rank.busy_until = rank.busy_until.max(time) + HANDLING;
        self.now = rank.busy_until;
        match (message, rank.parent) {
            (Message::Call, None) => rank.callers.push((from, round)),
            (Message::Call, Some((_, since))) => {
                self.send(me, from, Message::Challenge, round.max(since))
            }
            (Message::Challenge, _) => self.send(me, from, Message::Join, round),
            (Message::Join, _) => {
                let relays = &mut rank.relays[usize::from(is_remote)];
                if let Some(child) = relays.redirect() {
                    return self.send(me, from, Message::Redirect(child), round);
                }
                if join::needs_relays(self.job.ranks) && !(is_remote && self.has_host_list) {
                    relays.keep(from);
                }
                rank.children.push(from);
                self.send(me, from, Message::Welcome, round);
                self.collect(me, 1, round);
            }
            (Message::Redirect(to), _) => self.send(me, to, Message::Call, round),
            (Message::Welcome, _) => {
                rank.parent = Some((from, round));
                for (caller, called) in std::mem::take(&mut rank.callers) {
                    self.send(me, caller, Message::Challenge, called.max(round));
                }
            }
            (Message::Claims(count), _) => self.collect(me, count, round),
            _ => self.pass_table(me, round),
        }
    }

    fn collect(&mut self, me: u32, count: u32, round: u32) {
        let rank = &mut self.ranks[me as usize];
        rank.claims = (rank.claims.0 + count, rank.claims.1.max(round));
        if me != 0 {
            rank.batch.add(self.now);
            self.events.push(Reverse((rank.batch.deadline(), me, me, Message::Timer, 0)));
        } else if rank.claims.0 + 1 == self.job.ranks {
            let after = rank.claims.1;
            self.pass_table(0, after);
        }
    }

    fn pass_table(&mut self, me: u32, after: u32) {
        self.served += 1;
        for child in std::mem::take(&mut self.ranks[me as usize].children) {
            self.send(me, child, Message::Table, after);
        }
    }
}
