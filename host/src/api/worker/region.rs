//! Memory that peers may read and write. It is reached by copies and atomics, never by reference.

use super::Worker;
use super::promise::full;
use crate::memory::{self, Held, sealed::Sealed};
use crate::runtime::Home;
use crate::sys::mapping::{self, Mapping};
use crate::transport::shm::SharedRegion;
use crate::{Atomic, Denial, Error, Fits, Key, Local, Owned, Plain, Result, Rights, Shared, sys};
use sinew_core::access::{Grant, Update};
use sinew_core::direct;
use sinew_core::memory::{Foreign, ReceiveBuffer, Segment, SendBuffer};
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// The bytes in front of an allocated region. The first word is not zero once it is deregistered.
pub(crate) const PREAMBLE: usize = 4096;

/// A word that atomic operations work on: `u32` or `u64`.
pub trait Word: Plain + Sealed {
    #[doc(hidden)]
    fn update(atomic: Atomic<Self>) -> Update;
    #[doc(hidden)]
    fn narrow(value: u64) -> Self;
}

macro_rules! words {
    ($($word:ty)*) => {$(
        impl Word for $word {
            #[inline]
            fn update(atomic: Atomic<Self>) -> Update {
                atomic.into()
            }

            #[inline]
            fn narrow(value: u64) -> Self {
                value as Self
            }
        }
    )*};
}

words!(u32 u64);

/// A region's memory as this process has it mapped. The caller checks bounds, and has the driver.
#[derive(Clone, Copy)]
pub(crate) struct Window(pub *mut u8);

impl Window {
    /// # Safety
    /// For all three: the bytes from `offset` on must be within the region.
    #[inline(always)]
    pub unsafe fn read(self, offset: usize, mut room: ReceiveBuffer) {
        // SAFETY: the caller's contract.
        room.fill(unsafe { Foreign::new(self.0.add(offset), room.len()) });
        direct::after_get();
    }

    /// Returns `false` if a pack callback failed.
    #[inline(always)]
    pub unsafe fn write(self, offset: usize, data: SendBuffer) -> bool {
        direct::before_put();
        // SAFETY: the caller's contract.
        data.deliver(unsafe { ReceiveBuffer::new(self.0.add(offset), data.len()) })
    }

    #[inline(always)]
    pub unsafe fn update(self, offset: usize, update: Update) -> Result<u64> {
        // SAFETY: the caller's contract.
        unsafe { update.apply(self.0.add(offset)) }.map_err(Error::Denied)
    }
}

pub(super) fn retired(memory: &Mapping) -> &AtomicU32 {
    // SAFETY: a mapping is aligned, and has at least the preamble.
    unsafe { AtomicU32::from_ptr(memory.base().cast()) }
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
pub struct Region<B = (), M = Local> {
    home: Home<M>,
    key: Key,
    window: Window,
    length: usize,
    /// Freed only once the engine has let go of it.
    memory: ManuallyDrop<Option<Memory<B>>>,
}

enum Memory<B> {
    Allocated(Mapping),
    Given(Held<B>),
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
        let size = length.saturating_add(PREAMBLE);
        let made = mapping::afford(size).and_then(|()| {
            if rights == Rights::READ {
                return mapping::publish("sinew-region", size);
            }
            let file = mapping::create("sinew-region", size as u64)?;
            // Whoever has the file can do anything with it.
            let shared = rights.contains(Rights::READ | Rights::WRITE);
            Ok((Mapping::new(&file, 0, size)?, shared.then_some(file)))
        });
        let (memory, file) = made.map_err(|error| {
            Error::system(format!("allocate a region of {length} bytes"), error)
        })?;
        let whole = Segment { base: memory.base(), length: size };
        let movable = rights.contains(Rights::WRITE).then_some(whole);
        // SAFETY: the region keeps the mapping.
        let region = unsafe {
            self.expose(memory.base().add(PREAMBLE), length, rights, Memory::Allocated(memory))?
        };
        let shared = file.map(|file| (region.key, SharedRegion { file, movable }));
        self.home.enter().engine.fabric_mut().shm.regions.extend(shared);
        Ok(region)
    }

    /// Makes a region of `buffer`, until [`Region::deregister`] gives it back. Unless a card does, this
    /// worker carries out every access to it, so peers are served only while it makes progress.
    pub fn register<B: Owned + Fits<M>>(&self, buffer: B, rights: Rights) -> Result<Region<B, M>> {
        let (held, room) = Held::sink(buffer);
        let memory = room?.piece(usize::MAX);
        // SAFETY: the region keeps the buffer.
        unsafe { self.expose(memory.base, memory.length, rights, Memory::Given(held)) }
    }

    /// # Safety
    /// `base` must be valid for `length` bytes for as long as `memory` lives.
    unsafe fn expose<B>(
        &self,
        base: *mut u8,
        length: usize,
        rights: Rights,
        memory: Memory<B>,
    ) -> Result<Region<B, M>> {
        let secret = sys::random().map_err(|error| Error::system("draw a random key", error))?;
        // SAFETY: the caller's contract, and the region deregisters before it lets go of the memory.
        let key = unsafe {
            self.home.enter().engine.register(base, Grant { length: length as u64, rights }, secret)
        }
        .map_err(full)?;
        Ok(Region {
            home: self.home.clone(),
            key,
            window: Window(base),
            length,
            memory: ManuallyDrop::new(Some(memory)),
        })
    }
}

impl<B, M> Region<B, M> {
    /// What a peer needs for [`Endpoint::attach`](crate::Endpoint::attach).
    pub fn key(&self) -> Key {
        self.key
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline]
    fn check(&self, offset: usize, length: usize) -> Result<()> {
        if offset <= self.length && length <= self.length - offset {
            Ok(())
        } else {
            Err(Error::Denied(Denial::Bounds))
        }
    }

    /// Copies out from the byte at `offset`. A peer's put may be seen in part.
    #[inline]
    pub fn read<T: Plain>(&self, offset: usize, room: &mut [T]) -> Result<()> {
        let _alone = self.home.enter();
        // SAFETY: the bounds are checked first, and `room` is borrowed.
        self.check(offset, size_of_val(room))
            .map(|()| unsafe { self.window.read(offset, memory::sink(room)) })
    }

    /// Copies in at the byte at `offset`, whatever the region's rights.
    #[inline]
    pub fn write<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        let _alone = self.home.enter();
        self.check(offset, size_of_val(data))?;
        // SAFETY: the bounds are checked, and `data` is borrowed.
        _ = unsafe { self.window.write(offset, memory::source(data)) };
        Ok(())
    }

    /// Changes the word at `offset`, atomically with all peers' operations, and returns its earlier value.
    #[inline]
    pub fn fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        let _alone = self.home.enter();
        self.check(offset, size_of::<W>())?;
        // SAFETY: the bounds have been checked.
        unsafe { self.window.update(offset, W::update(atomic)) }.map(W::narrow)
    }

    /// `None` if there is no memory to hand back, or it must be leaked.
    fn withdraw(&mut self) -> Option<Memory<B>> {
        self.home.try_enter()?.withdraw(self.key);
        self.memory.take().inspect(|memory| {
            if let Memory::Allocated(memory) = memory {
                retired(memory).store(1, Relaxed);
            }
        })
    }
}

impl<B: Owned, M> Region<B, M> {
    /// Makes its key stale, and gives the buffer back.
    pub fn deregister(mut self) -> B {
        drop(self.home.enter());
        let Some(Memory::Given(held)) = self.withdraw() else {
            unreachable!("a region of a buffer holds it")
        };
        held.release(Ok(())).1
    }
}

impl<B, M> Drop for Region<B, M> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl<B, M> std::fmt::Debug for Region<B, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Region").field("len", &self.length).finish_non_exhaustive()
    }
}
