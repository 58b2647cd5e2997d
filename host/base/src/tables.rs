//! The tables that the host lends the core. They grow until memory runs out, and never abort.

use sinew_core::table::{Full, Storage, Table};

pub struct Growing;

impl Storage for Growing {
    type Peers<T> = Fallible<T>;
    type Requests<T> = Fallible<T>;
    type Chunks<T> = Fallible<T>;
}

#[derive(derive_more::Deref, derive_more::DerefMut, smart_default::SmartDefault)]
#[deref(forward)]
#[deref_mut(forward)]
pub struct Fallible<T>(Vec<T>);

// SAFETY: it is a `Vec`.
unsafe impl<T> Table<T> for Fallible<T> {
    const LIMIT: usize = u32::MAX as usize;

    fn append(&mut self, entry: T) -> Result<(), Full> {
        if self.0.len() >= Self::LIMIT || self.0.try_reserve(1).is_err() {
            return Err(Full);
        }
        self.0.push(entry);
        Ok(())
    }

    /// A long step takes just the room that it needs.
    #[inline]
    fn reach(&mut self, length: usize, fill: impl Fn() -> T) -> Result<(), Full> {
        if let Some(more @ 1..) = length.checked_sub(self.0.len()) {
            if length > Self::LIMIT || self.0.try_reserve(more).is_err() {
                return Err(Full);
            }
            self.0.resize_with(length, fill);
        }
        Ok(())
    }
}
