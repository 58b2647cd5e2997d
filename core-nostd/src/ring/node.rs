//! The node segment: one file with the [queue](super::queue) and the rings of every rank of a node, so that one
//! mapping reaches them all.
//!
//! It starts with a [`Directory`] of its members. Each has an area after that: its queue, and then its rings.

use super::queue::{Dimensions, MAX_WRITERS, RINGS};
use super::{Apart, Changes, CloseWord, Geometry};
use crate::Nanos;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU32, AtomicU64};
use core::ops::Range;

/// Each member is checked for having ended this often, by whichever of them is polling or waiting.
pub const CHECK_EVERY: Nanos = Nanos::millis(100);
/// The dimensions of the rings that a member lends.
pub const RING: Geometry = Geometry::new(1024, 256 << 10).unwrap();
/// The parts of the file start at multiples of the largest page.
const PAGE: usize = 64 << 10;
const RING_BYTES: usize = RING.size().next_multiple_of(4096);

/// Whether a node of so many ranks has a segment. On a smaller one each pair has rings of its own.
pub fn is_needed(ranks: usize) -> bool {
    ranks > RINGS + 1
}

/// One worker. Whoever first needs its queue enters it.
#[derive(Default)]
#[repr(C)]
pub struct Member {
    id: AtomicU64,
    /// Its PID namespace in the high half, and its process id there.
    process: AtomicU64,
    wake_name: AtomicU64,
    /// What it said to the ranks that it had not talked to, when it left.
    pub left: CloseWord,
    ended: CloseWord,
}

impl Member {
    /// The id in its address, or 0 if nobody has this place.
    pub fn id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    /// Records its process id, as that is in a PID `namespace`, unless that has been done.
    pub fn set_process(&self, namespace: u32, process: i32) {
        let word = u64::from(namespace) << 32 | u64::from(process as u32);
        let _ = self.process.compare_exchange(0, word, Relaxed, Relaxed);
    }

    /// Its process id in a PID `namespace`, if that is known. Namespace 0 is an unknown one.
    pub fn process(&self, namespace: u32) -> Option<i32> {
        let word = self.process.load(Relaxed);
        (namespace != 0 && word >> 32 == namespace.into() && word as i32 > 0).then_some(word as i32)
    }

    /// It reads its queue from now on, and is woken under this name, which is not 0.
    pub fn join(&self, wake_name: u64) {
        self.wake_name.store(wake_name, Relaxed);
    }

    /// The name under which it is woken, once it has joined.
    pub fn wake_name(&self) -> Option<u64> {
        Some(self.wake_name.load(Relaxed)).filter(|&name| name != 0)
    }

    /// Whether it is known to have ended. All its packets can then be seen.
    pub fn has_ended(&self) -> bool {
        self.ended.received().is_some()
    }
}

/// The start of a node segment. All zeros is the starting state.
#[derive(smart_default::SmartDefault)]
#[repr(C)]
pub struct Directory {
    /// The writers of each queue in the high half, and its longest payload.
    dimensions: AtomicU64,
    /// How many places have been taken, at least.
    used: AtomicU32,
    /// Counts the members that have ended.
    pub ends: Changes,
    /// When the next member is to be checked.
    next_check: Apart<AtomicU64>,
    /// How many checks there have been.
    checks: Apart<AtomicU32>,
    #[default(core::array::from_fn(|_| Member::default()))]
    members: [Member; MAX_WRITERS as usize],
}

impl Directory {
    /// The bytes of the file that it takes.
    pub const SIZE: usize = size_of::<Directory>().next_multiple_of(PAGE);

    /// The segment's layout. The first to ask settles it, for so many `ranks` and payloads of that length.
    pub fn layout(&self, ranks: usize, max_payload: usize) -> Option<Layout> {
        // A few workers of other jobs may be given the addresses too.
        let writers = (ranks.saturating_add(8) as u64).min(MAX_WRITERS.into());
        let ours = writers << 32 | max_payload as u64;
        let word = self.dimensions.compare_exchange(0, ours, Relaxed, Relaxed).err();
        let word = word.unwrap_or(ours);
        Dimensions::among((word >> 32) as u32, word as u32).map(Layout)
    }

    /// The place of the worker with this `id`, which is given one if it has none. `None` if all are taken.
    pub fn enter(&self, layout: Layout, id: u64) -> Option<u32> {
        (0..layout.0.writers()).filter(|_| id != 0).find(|&place| {
            let word = &self.members[place as usize].id;
            if word.load(Relaxed) == 0 && word.compare_exchange(0, id, Relaxed, Relaxed).is_ok() {
                self.used.fetch_add(1, Relaxed);
            }
            // A failed exchange has seen the id that won, and so does this.
            word.load(Relaxed) == id
        })
    }

    /// The place of the worker with this `id`, if it has been entered.
    pub fn find(&self, layout: Layout, id: u64) -> Option<u32> {
        let ids = self.members[..layout.0.writers() as usize].iter().map(Member::id);
        ids.take_while(|&found| found != 0).position(|found| found == id).map(|at| at as u32)
    }

    /// The member in a place.
    pub fn member(&self, place: u32) -> &Member {
        &self.members[place as usize % self.members.len()]
    }

    /// Tells the others that a member has ended.
    pub fn mark_ended(&self, member: &Member) {
        member.ended.send(Default::default());
        self.ends.announce();
    }

    /// The members that the caller is to check now. The callers share the work, so with all of them polling each
    /// checks about one in every [`CHECK_EVERY`], and one alone checks all. A caller gets none unless the checks are
    /// late by its `patience`.
    pub fn due(&self, now: Nanos, patience: Nanos) -> impl Iterator<Item = &Member> {
        let (next, turn) = (&self.next_check, &self.checks);
        // It lags by one for each member that was killed while it entered another.
        let mut used = self.used.load(Relaxed).min(MAX_WRITERS);
        while used < MAX_WRITERS && self.member(used).id() != 0 {
            used += 1;
        }
        let (due, step) = (next.load(Relaxed), CHECK_EVERY.0 / u64::from(used.max(1)));
        let count = match now.0.checked_sub(due) {
            Some(late) if late < patience.0 => 0,
            Some(late) => (late / step + 1).min(used.into()) as u32,
            // A clock of another time namespace has set it.
            None if due - now.0 > CHECK_EVERY.0 => used,
            None => 0,
        };
        let is_ours =
            count > 0 && next.compare_exchange(due, now.0 + step, Relaxed, Relaxed).is_ok();
        let (first, count) = if is_ours { (turn.fetch_add(count, Relaxed), count) } else { (0, 0) };
        let members = (0..count).map(move |at| self.member(first.wrapping_add(at) % used));
        members.filter(|member| member.id() != 0 && !member.has_ended())
    }
}

/// Where the parts of a node segment are in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout(pub Dimensions);

impl Layout {
    /// The bytes of the file. Only what is used takes memory.
    pub fn size(self) -> usize {
        self.area(self.0.writers()).start
    }

    /// A member's area, which starts with its queue.
    pub fn area(self, place: u32) -> Range<usize> {
        let length = (self.0.size() + RINGS * RING_BYTES).next_multiple_of(PAGE);
        let start = Directory::SIZE + place as usize * length;
        start..start + length
    }

    /// One of a member's rings.
    pub fn ring(self, place: u32, ring: usize) -> Range<usize> {
        let start = self.area(place).end - (RINGS - ring % RINGS) * RING_BYTES;
        start..start + RING_BYTES
    }
}
