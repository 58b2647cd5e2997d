//! Tables that count their bytes.

use sinew_core::table::{Storage, Unbounded};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

thread_local!(static BYTES: Cell<usize> = const { Cell::new(0) });

/// The bytes in all of this thread's tables. A table never shrinks, so that is also their peak.
pub(crate) fn in_use() -> usize {
    BYTES.get()
}

/// The storage of simulated engines.
pub struct Metered;

impl Storage for Metered {
    type Peers<T> = Unbounded<Counted<T>>;
    type Requests<T> = Unbounded<Counted<T>>;
    type Chunks<T> = Unbounded<Counted<T>>;
}

pub struct Counted<T>(Vec<T>);

impl<T> Default for Counted<T> {
    fn default() -> Self {
        Counted(Vec::new())
    }
}

impl<T> Deref for Counted<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Counted<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Extend<T> for Counted<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, entries: I) {
        self.0.extend(entries.into_iter().inspect(|_| BYTES.set(BYTES.get() + size_of::<T>())));
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        BYTES.set(BYTES.get().saturating_sub(size_of_val(&self.0[..])));
    }
}
