//! Reusable slots, named by handles that go stale when the slot is freed.

use super::{Full, Links, List, NONE, Storage, Table, walk};
use smart_default::SmartDefault;

/// Names an operation: a slot's index and its generation. Once the operation's outcome has been
/// taken the handle is stale, and never reaches the slot's next owner. Its number is never 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

impl Handle {
    /// No operation has it.
    pub(crate) const NONE: Handle = Handle(0);

    /// A small number that no other living handle of its table has.
    #[inline]
    pub fn index(self) -> u32 {
        self.0 as u32
    }
}

struct Slot<T> {
    /// Odd while the slot is in use.
    generation: u32,
    /// Its place in a list, or among the free slots.
    link: Links,
    value: T,
}

/// Each slot can be in one [`List`] at a time.
#[derive(SmartDefault)]
pub(crate) struct Slab<T, S: Storage> {
    slots: S::Requests<Slot<T>>,
    #[default(NONE)]
    free: u32,
}

impl<T: Default, S: Storage> Slab<T, S> {
    pub const LIMIT: usize = <S::Requests<Slot<T>>>::LIMIT;

    /// Takes a slot. It keeps the contents that its last owner left.
    #[inline]
    pub fn take(&mut self) -> Result<(Handle, &mut T), Full> {
        if self.free == NONE {
            self.grow()?;
        }
        let index = self.free;
        let slot = &mut self.slots[index as usize];
        (self.free, slot.generation) = (slot.link.next, slot.generation.wrapping_add(1));
        Ok((Handle(u64::from(slot.generation) << 32 | u64::from(index)), &mut slot.value))
    }

    /// Makes sure that the next `count` slots can be taken.
    pub fn reserve(&mut self, count: usize) -> Result<(), Full> {
        let mut next = self.free;
        for _ in 0..count {
            match self.slots.get(next as usize) {
                Some(slot) => next = slot.link.next,
                None => self.grow()?,
            }
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self) -> Result<(), Full> {
        let link = Links { previous: NONE, next: self.free };
        self.slots.append(Slot { generation: 0, link, value: T::default() })?;
        self.free = self.slots.len() as u32 - 1;
        Ok(())
    }

    /// Returns what the slot was left with.
    #[inline]
    pub fn free(&mut self, index: u32) -> &T {
        let slot = &mut self.slots[index as usize];
        (slot.generation, slot.link.next) = (slot.generation.wrapping_add(1), self.free);
        self.free = index;
        &slot.value
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        let generation = (handle.0 >> 32) as u32;
        let slot = self.slots.get(handle.index() as usize)?;
        (slot.generation == generation && generation & 1 == 1).then_some(&slot.value)
    }

    /// The slot at `index`, in use or not. There is none at `NONE`.
    #[inline]
    pub fn at(&self, index: u32) -> Option<&T> {
        self.slots.get(index as usize).map(|slot| &slot.value)
    }

    /// The handle of the slot at `index`, which [`Slab::get`] refuses if the slot is free.
    #[inline]
    pub fn handle(&self, index: u32) -> Handle {
        Handle(u64::from(self.slots[index as usize].generation) << 32 | u64::from(index))
    }

    /// Those of every slot, in use or not.
    #[inline]
    pub fn indices(&self) -> core::ops::Range<u32> {
        0..self.slots.len() as u32
    }

    #[inline]
    pub fn link(&self, index: u32) -> Links {
        self.slots[index as usize].link
    }

    /// The indices of a list from `first` on.
    pub fn walk(&self, first: u32) -> impl Iterator<Item = u32> {
        walk(first, |index| self.link(index).next)
    }

    #[inline]
    pub fn push(&mut self, list: &mut List, index: u32) {
        list.push(&mut self.slots, index, |slot| &mut slot.link);
    }

    pub fn insert(&mut self, list: &mut List, previous: u32, index: u32) {
        list.insert(&mut self.slots, previous, index, |slot| &mut slot.link);
    }

    #[inline]
    pub fn remove(&mut self, list: &mut List, index: u32) {
        list.remove(&mut self.slots, index, |slot| &mut slot.link);
    }

    /// Takes the first slot off a list.
    #[inline]
    pub fn pop(&mut self, list: &mut List) -> Option<u32> {
        let first = list.first()?;
        list.head = self.link(first).next;
        match self.slots.get_mut(list.head as usize) {
            Some(second) => second.link.previous = NONE,
            None => list.tail = NONE,
        }
        Some(first)
    }
}

impl<T, S: Storage> core::ops::Index<u32> for Slab<T, S> {
    type Output = T;
    #[inline]
    fn index(&self, index: u32) -> &T {
        &self.slots[index as usize].value
    }
}

impl<T, S: Storage> core::ops::IndexMut<u32> for Slab<T, S> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.slots[index as usize].value
    }
}

#[test]
fn generations_wrap_around() {
    let (mut slab, mut stale) = (Slab::<(), super::Fixed<0, 1, 0>>::default(), [Handle::NONE; 9]);
    slab.reserve(1).unwrap();
    slab.slots[0].generation = u32::MAX - 7;
    for turn in 1..9 {
        let handle = slab.take().unwrap().0;
        assert!(slab.get(handle).is_some() && stale.iter().all(|&old| slab.get(old).is_none()));
        slab.free(handle.index());
        stale[turn] = handle;
        assert!(stale.iter().all(|&old| slab.get(old).is_none()));
    }
    assert_eq!(slab.slots[0].generation, 8);
}
