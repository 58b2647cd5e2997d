//! Memory that peers may read and write. It is reached by copies and atomics, never by reference.

use super::Worker;
use crate::memory::{self, Held, Memory, Owned, Plain, Sealed};
use crate::runtime::{DriverRef, Fits, Local, Shared};
use crate::{Error, Result};
use sinew_core::access::{Access, Atomic, Grant, Key, Rights};
use std::mem::ManuallyDrop;

/// A word that atomic operations work on: `u32` or `u64`.
pub trait Word: Plain + Sealed + From<u32> + Into<u64> + TryFrom<u64> {}

impl Word for u32 {}
impl Word for u64 {}

/// The word in the low bits of `value`.
#[inline]
pub(super) fn narrow<W: Word>(value: u64) -> W {
    W::try_from(value).unwrap_or(W::from(value as u32))
}

/// Registered memory. Peers that have its [`key`](Region::key) may use it until it is dropped.
///
/// As they may write at any time, it gives out no slice:
///
/// ```compile_fail,E0608
/// let region = sinew::Worker::new()?.allocate(8, sinew::Rights::all())?;
/// let bytes: &[u8] = &region[..];
/// # Ok::<(), sinew::Error>(())
/// ```
///
/// And a buffer cannot be touched or freed while it is registered:
///
/// ```compile_fail,E0382
/// let table = vec![0u64; 8];
/// let region = sinew::Worker::new()?.register(table, sinew::Rights::WRITE)?;
/// drop(table);
/// # Ok::<(), sinew::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Region {{ len: {}, .. }}", self.len())]
pub struct Region<B = (), M = Local> {
    driver: DriverRef<M>,
    key: Key,
    /// With the buffer that it is in, if it was given one. Freed only once the engine has let go of it.
    memory: ManuallyDrop<(Memory, Option<Held<B>>)>,
}

// SAFETY: its memory is touched only while the driver's lock is held.
unsafe impl<B: Send> Send for Region<B, Shared> {}
// SAFETY: as above.
unsafe impl<B: Send> Sync for Region<B, Shared> {}

impl<M: 'static> Worker<M> {
    /// A region of `length` zero bytes, aligned to a page. Peers on shared memory use it by direct
    /// loads and stores, even while this worker computes, if `rights` is `READ` alone or has both `READ`
    /// and `WRITE`. Then it takes one descriptor.
    pub fn allocate(&self, length: usize, rights: Rights) -> Result<Region<(), M>> {
        self.expose(Memory::allocate(length, rights)?, None)
    }

    /// Makes a region of `buffer`, until [`Region::deregister`] gives it back. Unless a card does, this
    /// worker carries out every access to it, so peers are served only while it makes progress.
    pub fn register<B: Owned + Fits<M>>(&self, buffer: B, rights: Rights) -> Result<Region<B, M>> {
        let (held, room) = Held::new(buffer);
        let whole = room?.piece(usize::MAX);
        self.expose(Memory::given(whole.base, whole.length, rights)?, Some(held))
    }

    fn expose<B>(&self, memory: Memory, buffer: Option<Held<B>>) -> Result<Region<B, M>> {
        // SAFETY: the region keeps the memory, and withdraws its key before it lets go of that.
        let key = unsafe { self.driver.enter().expose(&memory) }?;
        Ok(Region { driver: self.driver.clone(), key, memory: ManuallyDrop::new((memory, buffer)) })
    }
}

impl<B, M> Region<B, M> {
    /// What a peer needs for [`Endpoint::attach`](crate::Endpoint::attach).
    pub fn key(&self) -> Key {
        self.key
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.memory.0.grant.length as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    fn access(&self, offset: usize, access: Access) -> Result<u64> {
        let (_alone, Memory { base, grant, .. }) = (self.driver.enter(), &self.memory.0);
        let grant = Grant { rights: Rights::all(), ..*grant };
        access.check(grant, base.addr() as u64, offset as u64).map_err(Error::Denied)?;
        // SAFETY: it has been checked.
        Ok(unsafe { access.apply(base.add(offset)) })
    }

    /// Copies out from the byte at `offset`. A peer's put may be seen in part.
    #[inline]
    pub fn read<T: Plain>(&self, offset: usize, room: &mut [T]) -> Result<()> {
        // SAFETY: `room` is borrowed.
        self.access(offset, Access::Get(unsafe { memory::sink(room) })).map(drop)
    }

    /// Copies in at the byte at `offset`, whatever the region's rights.
    #[inline]
    pub fn write<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        // SAFETY: `data` is borrowed.
        self.access(offset, Access::Put(unsafe { memory::source(data) })).map(drop)
    }

    /// Changes the word at `offset`, atomically with all peers' operations, and returns its earlier value.
    #[inline]
    pub fn fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        self.access(offset, Access::Fetch(atomic.into())).map(narrow)
    }
}

impl<B: Owned, M> Region<B, M> {
    /// Makes its key stale, and gives the buffer back.
    pub fn deregister(mut self) -> B {
        self.driver.enter().withdraw(self.key);
        self.memory.1.take().expect("a region of a buffer holds it").release(Ok(())).1
    }
}

impl<B, M> Drop for Region<B, M> {
    fn drop(&mut self) {
        // Inside a callback that may not call Sinew, the memory is leaked.
        if self.driver.try_enter().map(|mut driver| driver.withdraw(self.key)).is_some() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
