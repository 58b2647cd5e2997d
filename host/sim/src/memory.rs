//! Tables that count their bytes.

use derive_more::{Deref, DerefMut};
use sinew_core::table::{Full, Storage, Table};
use std::cell::Cell;

thread_local!(static BYTES: Cell<usize> = const { Cell::new(0) });

/// The bytes in all of this thread's tables. A table never shrinks, so that is also their peak.
pub(crate) fn in_use() -> usize {
    BYTES.get()
}

/// The storage of simulated engines.
pub struct Metered;

impl Storage for Metered {
    type Peers<T> = Counted<T>;
    type Requests<T> = Counted<T>;
    type Chunks<T> = Counted<T>;
}

#[derive(Deref, DerefMut, smart_default::SmartDefault)]
#[deref(forward)]
#[deref_mut(forward)]
pub struct Counted<T>(Vec<T>);

// SAFETY: it is a `Vec`.
unsafe impl<T> Table<T> for Counted<T> {
    const LIMIT: usize = u32::MAX as usize;

    fn append(&mut self, entry: T) -> Result<(), Full> {
        if self.0.len() >= Self::LIMIT {
            return Err(Full);
        }
        self.0.push(entry);
        BYTES.set(BYTES.get() + size_of::<T>());
        Ok(())
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        BYTES.set(BYTES.get().saturating_sub(size_of_val(&self.0[..])));
    }
}
