//! Which packets go in which step.
//!
//! The senders take turns in rounds of `concurrency`, and a round has a turn for each bucket of a block.
//! Step `s` posts the receives of turn `s`, and sends turn `s - 1`.

use core::fmt;
use core::ops::Range;

/// What a schedule must keep within.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most payload in a packet.
    pub packet: usize,
    /// How many send in one step.
    pub concurrency: u32,
    /// How many packets each of them sends. `None` is as many as fit.
    pub bucket: Option<u32>,
    /// How many receives may be posted at once, on all groups together.
    pub depth: u32,
}

impl Limits {
    /// With the deepest bucket that fits.
    pub const fn new(packet: usize, concurrency: u32, depth: u32) -> Limits {
        Limits { packet, concurrency, bucket: None, depth }
    }

    /// How many groups a team of `ranks` uses at most.
    pub fn groups(&self, ranks: u32) -> u32 {
        self.concurrency.min(ranks).min(self.depth / 2).max(1)
    }
}

/// What no schedule can be made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Nonsense {
    #[error("the {0} is 0, and must be 1 at least")]
    Zero(&'static str),
    #[error("the depth must be 2 at least, to hold the receives of two steps")]
    Shallow,
    #[error("the blocks together are longer than any buffer")]
    Long,
}

/// What one sender multicasts in one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Burst {
    /// Whose block it is from.
    pub sender: u32,
    /// Where it goes.
    pub group: u32,
    /// The numbers of its packets in that block.
    pub packets: Range<u64>,
}

/// The steps in which some senders each multicast a block of one length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub(super) senders: u32,
    length: usize,
    packets: u64,
    concurrency: u32,
    bucket: u32,
    is_staged: bool,
    pub(super) limits: Limits,
}

impl Schedule {
    /// The zero-copy form. Each sender of a step has a group to itself, so its packets come in order.
    pub fn new(senders: u32, length: usize, limits: Limits) -> Result<Schedule, Nonsense> {
        let zeros = [
            ("number of senders", senders == 0),
            ("packet size", limits.packet == 0),
            ("concurrency", limits.concurrency == 0),
            ("bucket", limits.bucket == Some(0)),
        ];
        match zeros.into_iter().find(|zero| zero.1) {
            Some((name, _)) => return Err(Nonsense::Zero(name)),
            None if limits.depth < 2 => return Err(Nonsense::Shallow),
            None if length > isize::MAX as usize / senders as usize => return Err(Nonsense::Long),
            None => {}
        }
        let (packets, concurrency) =
            (length.div_ceil(limits.packet) as u64, limits.groups(senders));
        let fits = limits.bucket.unwrap_or(u32::MAX).min(limits.depth / 2 / concurrency);
        let bucket = packets.clamp(1, fits.into()) as u32;
        Ok(Schedule { senders, length, packets, concurrency, bucket, is_staged: false, limits })
    }

    /// The form for small blocks. Packets are copied to their places and may come in any order, so
    /// as many senders as fit the queue share one group.
    pub fn staged(senders: u32, length: usize, limits: Limits) -> Result<Schedule, Nonsense> {
        let (plain, half) = (Schedule::new(senders, length, limits)?, limits.depth / 2);
        let bucket = plain.packets.clamp(1, half.into()) as u32;
        Ok(Schedule { concurrency: (half / bucket).min(senders), bucket, is_staged: true, ..plain })
    }

    /// Whether it is the form of [`Schedule::staged`].
    pub fn is_staged(&self) -> bool {
        self.is_staged
    }

    /// How many packets a block has. The last may be short.
    pub fn packets(&self) -> u64 {
        self.packets
    }

    /// How many groups it uses.
    pub fn groups(&self) -> u32 {
        if self.is_staged { 1 } else { self.concurrency }
    }

    /// How many steps it has.
    pub fn steps(&self) -> u64 {
        self.turns() + 1
    }

    /// What everyone posts receives for in a step.
    pub fn posts(&self, step: u64) -> impl Iterator<Item = Burst> + use<> {
        let (senders, packets) = self.turn(step);
        let groups = self.groups();
        let burst =
            move |sender| Burst { sender, group: sender % groups, packets: packets.clone() };
        senders.map(burst)
    }

    /// What is multicast in a step.
    pub fn sends(&self, step: u64) -> impl Iterator<Item = Burst> + use<> {
        self.posts(step.wrapping_sub(1))
    }

    /// Where a packet's payload is in a buffer of all blocks.
    pub fn place(&self, sender: u32, index: u64) -> Range<usize> {
        let edge =
            |index: u64| self.length.min((index as usize).saturating_mul(self.limits.packet));
        let block = sender as usize * self.length;
        block + edge(index)..block + edge(index.saturating_add(1))
    }

    /// The bytes of all blocks.
    pub fn total(&self) -> usize {
        self.senders as usize * self.length
    }

    fn buckets(&self) -> u64 {
        self.packets.div_ceil(self.bucket.into())
    }

    pub(super) fn turns(&self) -> u64 {
        self.buckets() * u64::from(self.senders.div_ceil(self.concurrency))
    }

    /// Who sends in a turn, and which packets. Past the last turn nobody does.
    fn turn(&self, turn: u64) -> (Range<u32>, Range<u64>) {
        if turn >= self.turns() {
            return (self.senders..self.senders, 0..0);
        }
        let first = (turn / self.buckets()) as u32 * self.concurrency;
        let packet = turn % self.buckets() * u64::from(self.bucket);
        let senders = first..first.saturating_add(self.concurrency).min(self.senders);
        (senders, packet..self.packets.min(packet + u64::from(self.bucket)))
    }

    /// How many packets a group carries in the first `turns`.
    pub(super) fn carried(&self, group: u32, turns: u64) -> u64 {
        let (senders, packets) = self.turn(turns);
        let on_group = |end: u32| u64::from(end.saturating_sub(group).div_ceil(self.groups()));
        on_group(senders.start) * self.packets
            + (on_group(senders.end) - on_group(senders.start)) * packets.start
    }

    /// How many packets come before this one on its group, in the zero-copy form.
    pub(super) fn position(&self, sender: u32, index: u64) -> u64 {
        u64::from(sender / self.concurrency) * self.packets + index
    }

    /// The reverse.
    pub(super) fn at(&self, group: u32, position: u64) -> (u32, u64) {
        ((position / self.packets) as u32 * self.concurrency + group, position % self.packets)
    }
}

/// Such as `zero-copy, 9 steps, concurrency 2, bucket 16`, with what was shrunk.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Limits { concurrency, bucket, depth, .. } = self.limits;
        let form = if self.is_staged { "staged" } else { "zero-copy" };
        write!(f, "{form}, {} steps", self.steps())?;
        for (name, used, asked, most) in [
            ("concurrency", self.concurrency, Some(concurrency), self.senders.into()),
            ("bucket", self.bucket, bucket, self.packets),
        ] {
            write!(f, ", {name} {used}")?;
            if let Some(asked) =
                asked.filter(|&asked| !self.is_staged && most.min(asked.into()) > used.into())
            {
                write!(f, " (shrunk from {asked}, so that two steps fit {depth} receives)")?;
            }
        }
        Ok(())
    }
}
