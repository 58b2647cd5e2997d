//! Doubly linked lists threaded through a table by index, so that the table may move.

use smart_default::SmartDefault;

/// The index of no entry.
pub(crate) const NONE: u32 = u32::MAX;

/// An entry's place in one list.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Links {
    pub previous: u32,
    pub next: u32,
}

type LinksOf<T> = fn(&mut T) -> &mut Links;

/// The two ends of a list. `link` picks which of an entry's links this list uses.
#[derive(Clone, Copy, Debug, Hash, SmartDefault)]
pub(crate) struct List {
    #[default(NONE)]
    pub head: u32,
    #[default(NONE)]
    pub tail: u32,
}

impl List {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NONE
    }

    #[inline]
    pub fn first(&self) -> Option<u32> {
        (self.head != NONE).then_some(self.head)
    }

    #[inline]
    pub fn push<T>(&mut self, table: &mut [T], index: u32, link: impl Fn(&mut T) -> &mut Links) {
        *link(&mut table[index as usize]) = Links { previous: self.tail, next: NONE };
        match table.get_mut(self.tail as usize) {
            Some(last) => link(last).next = index,
            None => self.head = index,
        }
        self.tail = index;
    }

    /// Puts `index` after `previous`, or at the front if that is `NONE`.
    pub fn insert<T>(&mut self, table: &mut [T], previous: u32, index: u32, link: LinksOf<T>) {
        let before = table.get_mut(previous as usize).map(|entry| &mut link(entry).next);
        let next = core::mem::replace(before.unwrap_or(&mut self.head), index);
        let after = table.get_mut(next as usize).map(|entry| &mut link(entry).previous);
        *after.unwrap_or(&mut self.tail) = index;
        *link(&mut table[index as usize]) = Links { previous, next };
    }

    #[inline]
    pub fn remove<T>(&mut self, table: &mut [T], index: u32, link: impl Fn(&mut T) -> &mut Links) {
        let Links { previous, next } = *link(&mut table[index as usize]);
        match table.get_mut(previous as usize) {
            Some(entry) => link(entry).next = next,
            None => self.head = next,
        }
        match table.get_mut(next as usize) {
            Some(entry) => link(entry).previous = previous,
            None => self.tail = previous,
        }
    }
}

/// The indices from `first` on, each found from the one before by `step`.
#[inline]
pub(crate) fn walk(first: u32, step: impl Fn(u32) -> u32) -> impl Iterator<Item = u32> {
    let valid = |index| (index != NONE).then_some(index);
    core::iter::successors(valid(first), move |&index| valid(step(index)))
}
