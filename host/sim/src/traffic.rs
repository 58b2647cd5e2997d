//! Numbered streams of messages between ranks, with every byte and the order checked.

use crate::Node;
use crate::world::Program;
use sinew_core::engine::{End, Fault, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

/// How many receives a rank keeps posted.
const RECEIVES: u64 = 256;
/// How many different messages there are of one length.
pub(crate) const VARIETY: usize = 1 << 16;

/// Who sends what. A message's tag is its number, and above that the life of the restarting rank
/// that it belongs to.
pub(crate) struct Plan {
    pub ranks: u32,
    pub messages: u32,
    pub length: usize,
    /// The ranks that each rank sends to, and those that it hears from; itself is left out.
    pub targets: fn(u32, u32) -> Range<u32>,
    pub sources: fn(u32, u32) -> Range<u32>,
    /// Whether rank 0 restarts once it has had a third of its messages.
    pub restart: bool,
    /// Every message is a slice of this.
    pub pool: Vec<u8>,
}

impl Plan {
    fn message(&self, from: u32, to: u32, tag: u64) -> &[u8] {
        let mixed = (u64::from(from) << 44 ^ u64::from(to) << 20 ^ tag ^ tag >> 14)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.pool[(mixed >> 40) as usize % VARIETY..][..self.length]
    }
}

pub(crate) struct Traffic {
    plan: Rc<Plan>,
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

impl Traffic {
    pub fn new(plan: Rc<Plan>, me: u32) -> Traffic {
        let next = vec![0; plan.ranks as usize];
        let mut traffic = Traffic {
            plan,
            me,
            life: 0,
            started: false,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            next,
            missing: 0,
            checked: 0,
        };
        traffic.missing = traffic.sources().count() as u64 * u64::from(traffic.plan.messages);
        traffic
    }

    fn sources(&self) -> impl Iterator<Item = u32> {
        (self.plan.sources)(self.me, self.plan.ranks).filter(|&rank| rank != self.me)
    }

    /// The life in which the streams must be complete.
    fn last_life(&self) -> u64 {
        self.plan.restart.into()
    }

    fn send_all(&mut self, node: &mut Node) -> Result<(), String> {
        let (targets, me, life) =
            ((self.plan.targets)(self.me, self.plan.ranks), self.me, self.life);
        for tag in (0..self.plan.messages).map(|number| life << 32 | u64::from(number)) {
            // Each rank starts with the one after it.
            for to in
                targets.clone().filter(|&to| to > me).chain(targets.clone().filter(|&to| to < me))
            {
                let data = self.plan.message(self.me, to, tag);
                // SAFETY: the pool never changes, and outlives the engine.
                let data = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
                let handle = node
                    .engine
                    .send(Peer(to), Context(0), tag, data, Mode::Standard)
                    .map_err(|full| full.to_string())?;
                self.sends.push_back(handle);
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
        if tag < next || tag as u32 >= self.plan.messages {
            return Err(format!("message {tag:#x} of rank {from} came twice"));
        }
        if tag != next && !excused {
            return Err(format!(
                "a message was lost: {tag:#x} of rank {from} came when {next:#x} was due"
            ));
        }
        if bytes != self.plan.message(from, self.me, tag) {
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

impl Program for Traffic {
    fn step(&mut self, node: &mut Node) -> Result<bool, String> {
        loop {
            if !std::mem::replace(&mut self.started, true) {
                self.send_all(node)?;
            }
            while self.receives.len() < self.missing.clamp(1, RECEIVES) as usize {
                let mut room = vec![0; self.plan.length];
                // SAFETY: `room` is left alone until the receive has ended, and outlives the engine.
                let buffer = unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) };
                let receive = node.engine.receive(Pattern::new(Context(0), None, 0, 0), buffer);
                self.receives.push_back((receive.map_err(|full| full.to_string())?, room));
            }
            let Some(done) = node.engine.take(self.receives[0].0) else { break };
            let Some((_, room)) = self.receives.pop_front() else { break };
            self.excuse(done.end, done.peer, done.tag)?;
            if done.end == End::Done {
                self.check(done.peer.0, done.tag, &room[..done.length as usize])?;
            }
        }
        self.reap(node)?;
        Ok(self.missing == 0 && self.sends.is_empty())
    }

    fn reborn(&self) -> Option<Box<dyn Program>> {
        let due =
            self.plan.restart && self.me == 0 && self.life == 0 && 3 * self.checked >= self.missing;
        due.then(|| {
            Box::new(Traffic {
                life: 1,
                next: self.next.clone(),
                checked: self.checked,
                ..Traffic::new(self.plan.clone(), 0)
            }) as _
        })
    }

    fn checked(&self) -> u64 {
        self.checked
    }

    fn awaited(&self) -> Vec<Peer> {
        let end = self.last_life() << 32 | u64::from(self.plan.messages);
        self.sources().filter(|&from| self.next[from as usize] < end).map(Peer).collect()
    }
}
