//! Reusable slots, named by handles that go stale when the slot is freed.

use super::{Full, NONE, Table};
use core::marker::PhantomData;

/// Names an operation: a slot's index and its generation. Once the operation's outcome has been
/// taken the handle is stale, and never reaches the slot's next owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub(crate) u64);

impl Handle {
    /// No operation has it.
    pub(crate) const NONE: Handle = Handle(0);

    /// A small number that no other living handle of its table has.
    #[inline]
    pub fn index(self) -> u32 {
        self.0 as u32
    }

    /// As a number that is not 0, for a C caller to hold.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// Back from that. Any other number is a stale handle.
    pub fn from_bits(bits: u64) -> Handle {
        Handle(bits)
    }
}

/// What a slab needs inside each entry. An odd generation marks a slot in use.
pub(crate) trait Slot {
    const VACANT: Self;
    fn generation(&self) -> u32;
    fn generation_mut(&mut self) -> &mut u32;
    fn next_free(&mut self) -> &mut u32;
}

pub(crate) struct Slab<T, Entries> {
    pub entries: Entries,
    free: u32,
    entry: PhantomData<T>,
}

impl<T: Slot, Entries: Table<T>> Slab<T, Entries> {
    pub fn new() -> Self {
        Slab { entries: Entries::default(), free: NONE, entry: PhantomData }
    }

    /// Takes a slot. It keeps the contents that its last owner left.
    #[inline]
    pub fn take(&mut self) -> Result<(Handle, &mut T), Full> {
        if self.free == NONE {
            self.grow()?;
        }
        let index = self.free;
        let entry = &mut self.entries[index as usize];
        self.free = *entry.next_free();
        *entry.generation_mut() = entry.generation().wrapping_add(1);
        Ok((Handle(u64::from(entry.generation()) << 32 | u64::from(index)), entry))
    }

    /// Makes sure that the next `count` slots can be taken.
    pub fn reserve(&mut self, count: usize) -> Result<(), Full> {
        let mut next = self.free;
        for _ in 0..count {
            match self.entries.get_mut(next as usize) {
                Some(entry) => next = *entry.next_free(),
                None => self.grow()?,
            }
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self) -> Result<(), Full> {
        let mut entry = T::VACANT;
        *entry.next_free() = self.free;
        self.entries.append(entry)?;
        self.free = self.entries.len() as u32 - 1;
        Ok(())
    }

    #[inline]
    pub fn free(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        *entry.generation_mut() = entry.generation().wrapping_add(1);
        *entry.next_free() = self.free;
        self.free = index;
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        let generation = (handle.0 >> 32) as u32;
        let entry = self.entries.get(handle.index() as usize)?;
        (entry.generation() == generation && generation & 1 == 1).then_some(entry)
    }

    /// The handle of the slot at `index`, which [`Slab::get`] refuses if the slot is free.
    #[inline]
    pub fn handle(&self, index: u32) -> Handle {
        Handle(u64::from(self[index].generation()) << 32 | u64::from(index))
    }
}

impl<T, Entries: Table<T>> core::ops::Index<u32> for Slab<T, Entries> {
    type Output = T;
    #[inline]
    fn index(&self, index: u32) -> &T {
        &self.entries[index as usize]
    }
}

impl<T, Entries: Table<T>> core::ops::IndexMut<u32> for Slab<T, Entries> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.entries[index as usize]
    }
}

#[test]
#[allow(non_local_definitions, reason = "only this test has such slots")]
fn generations_wrap_around() {
    impl Slot for [u32; 2] {
        const VACANT: Self = [u32::MAX - 7, 0];
        fn generation(&self) -> u32 {
            self[0]
        }
        fn generation_mut(&mut self) -> &mut u32 {
            &mut self[0]
        }
        fn next_free(&mut self) -> &mut u32 {
            &mut self[1]
        }
    }
    let (mut slab, mut stale) = (Slab::<_, heapless::Vec<[u32; 2], 1>>::new(), [Handle::NONE; 9]);
    for turn in 1..9 {
        let handle = slab.take().unwrap().0;
        assert!(slab.get(handle).is_some() && stale.iter().all(|&old| slab.get(old).is_none()));
        slab.free(handle.index());
        stale[turn] = handle;
        assert!(stale.iter().all(|&old| slab.get(old).is_none()));
    }
    assert_eq!(slab[0][0], 8);
}
