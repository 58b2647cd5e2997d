//! Keeps what is costly to make for a range of memory, such as its registration with a card.
//!
//! A stale entry is silent corruption. So its owner must [invalidate](Cache::invalidate) every range whose pages have
//! been unmapped or discarded before it next looks anything up, and must cache nothing where it would not see that.
//!
//! Ranges are never merged. An entry covers only memory that was in use as a whole when it was made, so none can be made
//! for pages that another thread is about to discard.

use core::ops::Range;

/// At most `N` values, for ranges of a bounded number of bytes. The one that was used longest ago makes way.
pub struct Cache<T, const N: usize> {
    /// In the order of their last use. Programs keep to a few buffers, so a search from the end is short.
    entries: heapless::Vec<(Range<usize>, T), N>,
    most_bytes: usize,
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl<T, const N: usize> Cache<T, N> {
    /// An empty one, whose ranges will add up to `most_bytes` at most.
    pub const fn new(most_bytes: usize) -> Self {
        Cache { entries: heapless::Vec::new(), most_bytes }
    }

    /// What its ranges add up to.
    pub fn bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.0.len()).sum()
    }

    /// A value that `fits`, and whose range covers `range`.
    pub fn find(&mut self, range: &Range<usize>, fits: impl Fn(&T) -> bool) -> Option<&T> {
        let place = self.entries.iter().rposition(|it| covers(&it.0, range) && fits(&it.1))?;
        self.entries[place..].rotate_left(1);
        self.entries.last().map(|entry| &entry.1)
    }

    /// Adds the value that `make` gives, in place of those for ranges within `range`. Room is made first, as values may
    /// hold something scarce. `make` is not called for a range that could never fit.
    pub fn insert(&mut self, range: Range<usize>, make: impl FnOnce() -> Option<T>) -> Option<&T> {
        self.insert_beside(range, |_| false, make)
    }

    /// The same, but it does not take the place of a value that `differs` in kind.
    pub fn insert_beside(
        &mut self,
        range: Range<usize>,
        differs: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Option<T>,
    ) -> Option<&T> {
        let room = self.most_bytes.checked_sub(range.len()).filter(|_| N > 0)?;
        self.entries.retain(|entry| !covers(&range, &entry.0) || differs(&entry.1));
        let mut bytes = self.bytes();
        while self.entries.is_full() || bytes > room {
            bytes -= self.entries.remove(0).0.len();
        }
        self.entries.push((range, make()?)).ok()?;
        self.entries.last().map(|entry| &entry.1)
    }

    /// Drops every value whose range has a byte of `gone`.
    pub fn invalidate(&mut self, gone: &Range<usize>) {
        self.entries.retain(|(known, _)| known.start.max(gone.start) >= known.end.min(gone.end));
    }

    /// Drops every value.
    pub fn clear(&mut self) {
        self.entries.clear();
    }
}
