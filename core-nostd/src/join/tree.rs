//! The shape of the tree, and when news goes up it.

use crate::Nanos;

/// How many children a parent keeps within its node, and how many beyond it.
pub const FANOUT: usize = 8;

/// Those above `place` in a tree whose listeners are known in advance, from its parent up to 0.
pub fn ancestors(place: u32) -> impl Iterator<Item = u32> {
    let parent = |place: &u32| Some(place.checked_sub(1)? / FANOUT as u32);
    core::iter::successors(parent(&place), parent)
}

/// Whether any of `count` has `place` for its parent there.
pub fn has_children(place: u32, count: u32) -> bool {
    u64::from(place) * FANOUT as u64 + 1 < count.into()
}

/// How many of its ancestors a caller tries by now. It goes past one that has not come, or else rank 0 would report
/// the whole subtree as missing.
pub fn ancestors_due(waited: Nanos, timeout: Nanos) -> usize {
    1 + (waited.0 / (timeout.0 / 16).clamp(1, Nanos::millis(1000).0)) as usize
}

/// Whether a job is too large for rank 0 to be the parent of all.
pub fn needs_relays(ranks: u32) -> bool {
    ranks as usize > FANOUT + 1
}

/// Those of a parent's children that take callers themselves. Further callers are sent to each in turn.
#[derive(Default)]
pub struct Children {
    kept: heapless::Vec<u32, FANOUT>,
    turn: usize,
}

impl Children {
    /// The child that a caller is sent to, unless there is room for it here.
    pub fn redirect(&mut self) -> Option<u32> {
        self.turn = (self.turn + usize::from(self.kept.is_full())) % FANOUT;
        self.kept.is_full().then(|| self.kept[self.turn])
    }

    /// Adds one, by its parent's number for it. One that is kept only because it could not reach another does not count.
    pub fn keep(&mut self, child: u32) {
        let _ = self.kept.push(child);
    }

    /// It has hung up.
    pub fn remove(&mut self, child: u32) {
        self.kept.retain(|&kept| kept != child);
    }
}

/// When the claims that a parent has collected go up. It cannot know how many more will come, so it waits for a pause.
#[derive(Clone, Copy, Default)]
pub struct Batch(Option<[Nanos; 2]>);

impl Batch {
    const PAUSE: Nanos = Nanos::millis(2);
    const LONGEST: Nanos = Nanos::millis(20);

    /// There is one more.
    pub fn add(&mut self, now: Nanos) {
        self.0 = Some([self.0.map_or(now, |[first, _]| first), now]);
    }

    /// When it is due.
    pub fn deadline(&self) -> Nanos {
        self.0.map_or(Nanos::NEVER, |[first, last]| (last + Self::PAUSE).min(first + Self::LONGEST))
    }

    /// Whether it is, in which case the next begins.
    pub fn take(&mut self, now: Nanos) -> bool {
        let is_due = self.deadline() <= now;
        self.0.take_if(|_| is_due).is_some()
    }
}
