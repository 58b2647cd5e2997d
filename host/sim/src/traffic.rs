//! Numbered streams of messages between ranks, with every byte and the order checked.

use crate::node::Node;
use crate::options::{Options, Scenario};
use crate::report::Report;
use crate::world::{Outcome, Program};
use sinew_core::engine::{End, Fault, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::collections::VecDeque;

/// How many receives a rank keeps posted.
const RECEIVES: u64 = 256;
/// How many different messages there are of one length.
pub(crate) const VARIETY: usize = 1 << 16;

/// A message's tag is its number, and above that the life of the restarting rank that it belongs to.
pub(crate) struct Traffic<'a> {
    options: &'a Options,
    /// Every message is a slice of this.
    pool: &'a [u8],
    me: u32,
    /// 1 once this rank knows that rank 0 has restarted.
    life: u64,
    started: bool,
    sends: VecDeque<Handle>,
    receives: VecDeque<(Handle, Vec<u8>)>,
    /// The least tag that may come next from each rank.
    next: Vec<u64>,
    missing: u64,
    checked: u64,
}

/// Whether one rank has messages for another.
fn talks(options: &Options, from: u32, to: u32) -> bool {
    match options.scenario {
        _ if from == to => false,
        Scenario::Incast => to == 0,
        Scenario::Restart => from == 0 || to == 0,
        _ => true,
    }
}

impl<'a> Traffic<'a> {
    pub fn new(options: &'a Options, pool: &'a [u8], me: u32) -> Self {
        let sources = (0..options.ranks).filter(|&from| talks(options, from, me)).count();
        let missing = sources as u64 * u64::from(options.workload().0);
        let next = vec![0; options.ranks as usize];
        let (life, started, sends, receives, checked) = Default::default();
        Traffic { options, pool, me, life, started, sends, receives, next, missing, checked }
    }

    fn message(&self, from: u32, to: u32, tag: u64) -> &'a [u8] {
        let name = u64::from(from) << 44 ^ u64::from(to) << 20 ^ tag ^ tag >> 14;
        let start = (name.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % VARIETY;
        &self.pool[start..][..self.options.workload().1]
    }

    /// The life in which the streams must be complete.
    fn last_life(&self) -> u64 {
        (self.options.scenario == Scenario::Restart).into()
    }

    fn send_all(&mut self, node: &mut Node) -> Outcome<()> {
        let Traffic { options, me, life, .. } = *self;
        // Each rank starts with the one after it.
        let targets = (me..options.ranks).chain(0..me).filter(|&to| talks(options, me, to));
        let targets = Vec::from_iter(targets);
        for tag in (0..options.workload().0).map(|number| life << 32 | u64::from(number)) {
            for &to in &targets {
                let data = self.message(me, to, tag);
                // SAFETY: the pool never changes, and outlives the engine.
                let data = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
                let send = node.engine.send(Peer(to), Context(0), tag, data, Mode::Standard)?;
                self.sends.push_back(send);
                self.reap(node)?;
            }
        }
        Ok(())
    }

    fn reap(&mut self, node: &mut Node) -> Result<(), String> {
        while let Some(done) = self.sends.front().and_then(|&send| node.engine.take(send)) {
            self.sends.pop_front();
            self.excuse(done.end, done.peer, done.tag)?;
        }
        Ok(())
    }

    /// Only the restart may fail an operation, and only one of the life before it.
    fn excuse(&self, end: End, peer: Peer, tag: u64) -> Result<(), String> {
        match end {
            End::Done => Ok(()),
            End::Lost(Fault::Restarted) if tag >> 32 < self.last_life() => Ok(()),
            End::Lost(fault) => Err(format!("rank {peer} {fault}")),
            other => Err(format!("a message of rank {peer} ended as {other:?}")),
        }
    }

    fn check(&mut self, from: u32, tag: u64, bytes: &[u8]) -> Result<(), String> {
        let (life, next) = (tag >> 32, self.next[from as usize]);
        // What was on its way when rank 0 restarted may be missing, but must not come twice.
        let excused = life < self.life && tag > next || tag == life << 32 && life > next >> 32;
        if tag < next || tag as u32 >= self.options.workload().0 {
            return Err(format!("message {tag:#x} of rank {from} came twice"));
        }
        if tag != next && !excused {
            return Err(format!(
                "a message was lost: {tag:#x} of rank {from} came when {next:#x} was due"
            ));
        }
        if bytes != self.message(from, self.me, tag) {
            return Err(format!("message {tag:#x} of rank {from} has the wrong bytes"));
        }
        (self.next[from as usize], self.checked) = (tag + 1, self.checked + 1);
        self.missing -= u64::from(life == self.last_life());
        if life > self.life {
            (self.life, self.started) = (life, false);
        }
        Ok(())
    }
}

impl Program for Traffic<'_> {
    fn step(&mut self, node: &mut Node, _: u32, report: &mut Report) -> Outcome {
        loop {
            if !std::mem::replace(&mut self.started, true) {
                self.send_all(node)?;
            }
            while self.receives.len() < self.missing.clamp(1, RECEIVES) as usize {
                let mut room = vec![0; self.options.workload().1];
                // SAFETY: `room` is left alone until the receive has ended, and outlives the engine.
                let buffer = unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) };
                let receive = node.engine.receive(Pattern::new(Context(0), None, 0, 0), buffer);
                self.receives.push_back((receive?, room));
            }
            let Some(done) = node.engine.take(self.receives[0].0) else { break };
            let Some((_, room)) = self.receives.pop_front() else { break };
            self.excuse(done.end, done.peer, done.tag)?;
            if done.end == End::Done {
                self.check(done.peer.0, done.tag, &room[..done.length as usize])?;
                report.messages += 1;
            }
            // Rank 0 restarts once it has had a third of its messages.
            if self.me == 0 && self.life < self.last_life() && 3 * self.checked >= self.missing {
                report.add(node.transport().counters());
                *node = Node::new(self.options.transport(0, node.now()), node.now(), None);
                let next = self.next.clone();
                *self = Traffic { life: 1, next, ..Traffic::new(self.options, self.pool, 0) };
            }
        }
        self.reap(node)?;
        Ok(self.missing == 0 && self.sends.is_empty())
    }

    fn awaited(&self) -> Option<Peer> {
        let end = self.last_life() << 32 | u64::from(self.options.workload().0);
        let is_late = |from| talks(self.options, from, self.me) && self.next[from as usize] < end;
        (0..self.options.ranks).find(|&from| is_late(from)).map(Peer)
    }
}
