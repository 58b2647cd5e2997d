//! Messages that wait for their receives.

use super::{Class, Envelope, Pattern, SHALLOW, widen};
use crate::table::{Full, Links, List, NONE, Storage, Table, walk};
use smart_default::SmartDefault;

/// How many classes have an index at once. A further class takes over the least recently used.
const VIEWS: usize = 4;

#[derive(Clone, Copy, Default)]
struct Entry {
    envelope: Envelope,
    by_age: Links,
    in_bucket: [Links; VIEWS],
    /// One bit for each view that the entry is filed in.
    filed: u8,
}

/// The messages, hashed as receives of one class see them.
#[derive(Clone, Copy, SmartDefault)]
struct View {
    class: Class,
    /// The youngest entry that is filed. Every older one is too.
    #[default(NONE)]
    youngest: u32,
    last_used: u64,
}

/// The queue of unexpected messages.
#[derive(SmartDefault)]
pub struct Unexpected<S: Storage> {
    entries: S::Requests<Entry>,
    by_age: List,
    length: usize,
    buckets: S::Requests<[List; VIEWS]>,
    width: usize,
    views: [View; VIEWS],
    searches: u64,
}

impl<S: Storage> Unexpected<S> {
    /// How many messages are waiting.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether none is.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Adds the youngest message, under an `index` that is not in the queue.
    pub fn insert(&mut self, index: u32, envelope: Envelope) -> Result<(), Full> {
        if self.width == 0 {
            self.width = widen(&mut self.buckets, 1)?;
        }
        self.entries.reach(index as usize + 1, Entry::default)?;
        let entry = &mut self.entries[index as usize];
        (entry.envelope, entry.filed) = (envelope, 0);
        self.by_age.push(&mut self.entries, index, |entry| &mut entry.by_age);
        self.length += 1;
        Ok(())
    }

    /// Makes the message at `index` just older than that at `next`. It takes linear time.
    pub fn move_before(&mut self, index: u32, next: u32) {
        (0..VIEWS).for_each(|view| self.clear(view));
        self.by_age.remove(&mut self.entries, index, |entry| &mut entry.by_age);
        let previous = self.entries[next as usize].by_age.previous;
        self.by_age.insert(&mut self.entries, previous, index, |entry| &mut entry.by_age);
    }

    /// Removes the message at `index`, which must be in the queue.
    pub fn remove(&mut self, index: u32) {
        let filed = self.entries[index as usize].filed;
        for view in (0..VIEWS).filter(|view| filed >> view & 1 == 1) {
            self.unfile(view, index);
        }
        self.by_age.remove(&mut self.entries, index, |entry| &mut entry.by_age);
        self.length -= 1;
    }

    /// What a waiting message is matched by.
    pub(crate) fn envelope(&self, index: u32) -> Envelope {
        self.entries[index as usize].envelope
    }

    /// The indices of the waiting messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        walk(self.by_age.head, |index| self.entries[index as usize].by_age.next)
    }

    /// The indices of the waiting messages, youngest first.
    pub fn iter_back(&self) -> impl Iterator<Item = u32> {
        walk(self.by_age.tail, |index| self.entries[index as usize].by_age.previous)
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.is_empty() { None } else { self.search(pattern) }
    }

    fn search(&mut self, pattern: &Pattern) -> Option<u32> {
        let accepted = |&index: &u32| pattern.accepts(&self.entries[index as usize].envelope);
        let found = self.iter().take(SHALLOW).find(accepted);
        if found.is_some() || self.length <= SHALLOW {
            return found;
        }
        let view = self.view_for(pattern.class());
        let mut index = self.buckets[pattern.bucket(self.width)][view].head;
        loop {
            let entry = self.entries.get(index as usize)?;
            if pattern.accepts(&entry.envelope) {
                return Some(index);
            }
            index = entry.in_bucket[view].next;
        }
    }

    /// Brings the view of `class` up to date, and returns its number.
    fn view_for(&mut self, class: Class) -> usize {
        if self.length > self.width {
            let width = widen(&mut self.buckets, self.length);
            if let Some(width) = width.ok().filter(|&width| width != self.width) {
                (0..VIEWS).for_each(|view| self.clear(view));
                self.width = width;
            }
        }
        let view = self.views.iter().position(|view| view.class == class).unwrap_or_else(|| {
            let stalest = (0..VIEWS).min_by_key(|&view| self.views[view].last_used).unwrap_or(0);
            self.clear(stalest);
            stalest
        });
        let youngest = self.entries.get(self.views[view].youngest as usize);
        let mut index = youngest.map_or(self.by_age.head, |entry| entry.by_age.next);
        while let Some(entry) = self.entries.get_mut(index as usize) {
            entry.filed |= 1 << view;
            let (bucket, next) =
                (class.pattern_for(&entry.envelope).bucket(self.width), entry.by_age.next);
            self.buckets[bucket][view]
                .push(&mut self.entries, index, |entry| &mut entry.in_bucket[view]);
            index = next;
        }
        self.searches += 1;
        self.views[view] = View { class, youngest: self.by_age.tail, last_used: self.searches };
        view
    }

    fn clear(&mut self, view: usize) {
        while self.views[view].youngest != NONE {
            self.unfile(view, self.views[view].youngest);
        }
    }

    fn unfile(&mut self, view: usize, index: u32) {
        let entry = &mut self.entries[index as usize];
        entry.filed &= !(1 << view);
        if self.views[view].youngest == index {
            self.views[view].youngest = entry.by_age.previous;
        }
        let bucket = self.views[view].class.pattern_for(&entry.envelope).bucket(self.width);
        self.buckets[bucket][view]
            .remove(&mut self.entries, index, |entry| &mut entry.in_bucket[view]);
    }
}
