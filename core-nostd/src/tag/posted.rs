//! Receives that wait for their messages.

use super::{Class, Envelope, Pattern, SHALLOW, widen};
use crate::table::{Full, Links, List, NONE, Storage, Table};
use smart_default::SmartDefault;

/// How many classes are hashed at once. Receives of any further class are scanned.
const CLASSES: usize = 8;
const SCANNED: u8 = CLASSES as u8;
const UNFILED: u8 = u8::MAX;

#[derive(Clone, Copy, Default)]
struct Entry {
    pattern: Pattern,
    by_age: Links,
    in_bucket: Links,
    /// Set when the entry is filed, which happens in order of age.
    order: u64,
    class: u8,
    bucket: u32,
}

/// The queue of posted receives.
#[derive(SmartDefault)]
pub struct Posted<S: Storage> {
    entries: S::Requests<Entry>,
    by_age: List,
    buckets: S::Requests<List>,
    width: usize,
    /// Each class, and how many filed entries have it.
    classes: [(Class, u32); CLASSES],
    /// One more than the last class in use.
    classes_used: usize,
    scanned: List,
    /// The oldest entry that is not filed. No younger one is.
    #[default(NONE)]
    unfiled: u32,
    next_order: u64,
}

impl<S: Storage> Posted<S> {
    /// Whether no receive is waiting.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_age.is_empty()
    }

    /// Adds the youngest receive, under an `index` that is not in the queue.
    #[inline(always)]
    pub fn insert(&mut self, index: u32, pattern: Pattern) -> Result<(), Full> {
        if index as usize >= self.entries.len() {
            self.grow(index)?;
        }
        let entry = &mut self.entries[index as usize];
        (entry.pattern, entry.class) = (pattern, UNFILED);
        self.by_age.push(&mut self.entries, index, |entry| &mut entry.by_age);
        if self.unfiled == NONE {
            self.unfiled = index;
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self, index: u32) -> Result<(), Full> {
        let width = widen(&mut self.buckets, index as usize + 1)?;
        if width != self.width {
            self.width = width;
            self.buckets.fill(List::default());
            self.entries.iter_mut().for_each(|entry| entry.class = UNFILED);
            (self.classes, self.classes_used, self.scanned) = Default::default();
            self.unfiled = self.by_age.head;
        }
        self.entries.reach(index as usize + 1, Entry::default)
    }

    /// The pattern of the receive at `index`.
    pub fn pattern(&self, index: u32) -> &Pattern {
        &self.entries[index as usize].pattern
    }

    /// Removes the receive at `index`, which must be in the queue.
    #[inline(always)]
    pub fn remove(&mut self, index: u32) {
        let Entry { class, by_age, .. } = self.entries[index as usize];
        if class != UNFILED {
            self.unfile(index);
        } else if self.unfiled == index {
            self.unfiled = by_age.next;
        }
        self.by_age.remove(&mut self.entries, index, |entry| &mut entry.by_age);
    }

    /// The oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn find(&mut self, envelope: &Envelope) -> Option<u32> {
        let oldest = self.entries.get(self.by_age.head as usize)?;
        if oldest.pattern.accepts(envelope) {
            return Some(self.by_age.head);
        }
        self.search(envelope)
    }

    fn search(&mut self, envelope: &Envelope) -> Option<u32> {
        if self.unfiled == self.by_age.head {
            let mut index = self.by_age.head;
            for _ in 0..SHALLOW {
                let entry = self.entries.get(index as usize)?;
                if entry.pattern.accepts(envelope) {
                    return Some(index);
                }
                index = entry.by_age.next;
            }
        }
        while self.unfiled != NONE {
            self.file_next();
        }
        if self.classes_used == 1 && self.scanned.is_empty() {
            let bucket = self.buckets[self.classes[0].0.pattern_for(envelope).bucket(self.width)];
            return Some(self.first_in(bucket, envelope).1).filter(|&index| index != NONE);
        }
        let mut best = self.first_in(self.scanned, envelope);
        for (class, _) in self.classes[..self.classes_used].iter().filter(|class| class.1 > 0) {
            let bucket = self.buckets[class.pattern_for(envelope).bucket(self.width)];
            best = best.min(self.first_in(bucket, envelope));
        }
        (best.1 != NONE).then_some(best.1)
    }

    /// The order and index of the first entry of `list` that accepts `envelope`.
    #[inline]
    fn first_in(&self, list: List, envelope: &Envelope) -> (u64, u32) {
        let mut index = list.head;
        while let Some(entry) = self.entries.get(index as usize) {
            if entry.pattern.accepts(envelope) {
                return (entry.order, index);
            }
            index = entry.in_bucket.next;
        }
        (u64::MAX, NONE)
    }

    #[inline]
    fn file_next(&mut self) {
        let index = self.unfiled;
        let entry = &mut self.entries[index as usize];
        let class = entry.pattern.class();
        let known = self.classes[..self.classes_used].iter().position(|known| known.0 == class);
        let place = known.or_else(|| self.classes.iter().position(|known| known.1 == 0));
        entry.order = self.next_order;
        entry.class = place.map_or(SCANNED, |place| place as u8);
        self.next_order += 1;
        self.unfiled = entry.by_age.next;
        let list = match place {
            Some(place) => {
                self.classes[place] = (class, self.classes[place].1 + 1);
                self.classes_used = self.classes_used.max(place + 1);
                entry.bucket = entry.pattern.bucket(self.width) as u32;
                &mut self.buckets[entry.bucket as usize]
            }
            None => &mut self.scanned,
        };
        list.push(&mut self.entries, index, |entry| &mut entry.in_bucket);
    }

    fn unfile(&mut self, index: u32) {
        let entry = &self.entries[index as usize];
        let list = match self.classes.get_mut(entry.class as usize) {
            Some((_, count)) => {
                *count -= 1;
                &mut self.buckets[entry.bucket as usize]
            }
            None => &mut self.scanned,
        };
        list.remove(&mut self.entries, index, |entry| &mut entry.in_bucket);
    }
}
