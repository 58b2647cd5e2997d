//! The protocols of one side's messages to a neighbour.
//!
//! A sample runs from one *turn* to a later one. A turn is a send that follows an answer, with no earlier message
//! left waiting: in a round trip each send, and in a stream the first of each window.
//!
//! Some protocols gain only if both directions use them. So the side that leads tells the other which it uses, and
//! the other does the same for as long as the leader keeps sending in that class.

use super::{Protocol, Table};
use crate::Nanos;
use crate::measure::{Advice, CLASSES, Learner, PAIR_CLASSES, Sample, class_of};
use crate::memory::Kind;
use crate::sync::AtomicU32;
use crate::sync::Ordering::Relaxed;

/// A sample is to last about this long, so that the clock costs little.
const SAMPLE: Nanos = Nanos::micros(20);
/// Without any answer a sample ends after so many bytes, which outlast a ring, or after so many messages.
const MOST_BYTES: u64 = 8 << 20;
const MOST_MESSAGES: u32 = 4096;

/// How the traffic with a peer stands as a message begins.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// How many messages have come from it.
    pub received: u64,
    /// Whether it is done with every earlier message that had to wait for its receive.
    pub is_drained: bool,
}

/// A message's place in a pair.
#[derive(Clone, Copy)]
pub struct Pair<'a> {
    /// The protocols of the message's kind of memory.
    pub table: &'a Table,
    /// That kind.
    pub kind: Kind,
    /// The words that the leader writes, if they are mapped yet.
    pub advice: Option<&'a Advice>,
    /// Whether this side writes them.
    pub leads: bool,
}

#[derive(Clone, Copy, Default)]
struct Class {
    learner: Learner,
    /// A bit for each protocol that can carry it. It is 0 before the first message.
    allowed: u8,
    /// The sample under way: its start, its messages and its bytes.
    start: Nanos,
    messages: u32,
    bytes: u64,
    /// How many messages it needs at least.
    length: u32,
    /// [`Pace::received`] at the last message.
    received: u64,
    /// The last word of advice that was written or read, and for how many more messages that holds.
    advice: u32,
    following: u32,
}

/// What one side has learnt about its messages to a neighbour.
#[derive(Clone, Default)]
pub struct PairChoices([Class; PAIR_CLASSES]);

impl PairChoices {
    /// The protocol of the next message, which has `bytes`. It reads the time only at the end of a sample.
    #[inline]
    pub fn choose(
        &mut self,
        pair: Pair<'_>,
        bytes: usize,
        pace: Pace,
        now: impl FnOnce() -> Nanos,
    ) -> Protocol {
        let place = place(pair.kind, bytes);
        let (class, word) = (&mut self.0[place], pair.advice.map(|advice| &advice.0[place]));
        if class.allowed == 0 {
            class.allowed = pair.table.rivals(class_of(bytes as u64));
            class.learner = Learner::new(pair.table.protocol(bytes) as u8);
            class.allowed |= 1 << class.learner.way();
        }
        if let Some(way) = word.filter(|_| !pair.leads).and_then(|word| class.follow(word)) {
            return Protocol::ALL[way as usize];
        }
        let is_answered = core::mem::replace(&mut class.received, pace.received) != pace.received;
        let is_turn = pace.is_drained && (is_answered || class.bytes >= MOST_BYTES);
        let is_over = is_turn && class.messages >= class.length || class.messages >= MOST_MESSAGES;
        if is_over || class.messages == 0 {
            class.end_sample(now(), word.filter(|_| pair.leads));
        }
        class.messages += 1;
        class.bytes = class.bytes.saturating_add(bytes as u64);
        Protocol::ALL[class.learner.way() as usize]
    }

    /// The protocol that is kept for messages of `bytes`, if any of their class has been sent.
    pub fn protocol(&self, kind: Kind, bytes: usize) -> Option<Protocol> {
        self.0[place(kind, bytes)].protocol()
    }

    /// The learner that [`PairChoices::choose`] feeds for messages of `bytes`. Its ways are those of [`Protocol::ALL`].
    pub fn learner(&self, kind: Kind, bytes: usize) -> &Learner {
        &self.0[place(kind, bytes)].learner
    }

    /// Whether the leader has the say on messages of `bytes`, for now.
    pub fn is_following(&self, kind: Kind, bytes: usize) -> bool {
        self.0[place(kind, bytes)].following > 0
    }
}

#[inline]
fn place(kind: Kind, bytes: usize) -> usize {
    kind as usize * CLASSES + class_of(bytes as u64)
}

impl Class {
    fn protocol(&self) -> Option<Protocol> {
        let way = self.advised().unwrap_or(self.learner.best());
        (self.allowed != 0).then(|| Protocol::ALL[way as usize])
    }

    /// The other side may write anything, so only a protocol that is allowed counts.
    #[inline]
    fn advised(&self) -> Option<u8> {
        let way = self.advice as u8 % 8;
        (self.following > 0 && self.allowed >> way & 1 == 1).then_some(way)
    }

    #[inline]
    fn follow(&mut self, word: &AtomicU32) -> Option<u8> {
        let advice = word.load(Relaxed);
        self.following = match core::mem::replace(&mut self.advice, advice) == advice {
            true => self.following.saturating_sub(1),
            // The leader's next sample may be twice as long as its last.
            false => 2 * (advice >> 16) + 3,
        };
        self.advised().inspect(|_| (self.messages, self.bytes) = (0, 0))
    }

    #[inline(never)]
    fn end_sample(&mut self, now: Nanos, advice: Option<&AtomicU32>) {
        let (time, messages) = (now - self.start, self.messages);
        if messages > 0 {
            let sample = Sample { way: self.learner.way(), time, bytes: self.bytes };
            self.learner.record(sample, self.allowed);
            let fitting = u64::from(messages) * SAMPLE.0 / time.0.max(1);
            self.length = fitting.min(2 * u64::from(messages)) as u32;
        }
        (self.start, self.messages, self.bytes) = (now, 0, 0);
        if let Some(word) = advice {
            let samples = self.advice.wrapping_add(1 << 8) & 0xff00;
            self.advice = messages << 16 | samples | u32::from(self.learner.way());
            word.store(self.advice, Relaxed);
        }
    }
}
