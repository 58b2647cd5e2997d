//! Memory that neighbours can copy to and from without the kernel.

use super::{Heap, Plain};
use crate::sys::mapping::Mapping;
use crate::{Error, Result};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

/// A slice that Sinew allocated, from [`Job::buffer`](crate::Job::buffer). The ranks of this node map it,
/// and are trusted to touch it only for its operations.
///
/// Use it like any slice. Ranks on the same node copy large messages from and to it with a plain
/// `memcpy`, which is the fastest way there is and works where cross-memory attach is refused.
/// An RDMA card registers it once, and not for each message.
#[derive(derive_more::Debug)]
#[debug(bound(T: Plain + std::fmt::Debug))]
#[debug("{:?}", &self[..])]
pub struct Buffer<T> {
    memory: Mapping,
    length: usize,
    heap: Rc<Heap>,
    element: PhantomData<T>,
}

impl<T: Plain> Buffer<T> {
    pub(crate) fn new(heap: Rc<Heap>, length: usize) -> Result<Buffer<T>> {
        const { assert!(align_of::<T>() <= 4096, "a Buffer is aligned to a page") };
        let failed =
            |error| Error::system(format!("allocate a buffer of {length} elements"), error);
        let extent = heap.arena.take(length.saturating_mul(size_of::<T>())).map_err(failed)?;
        let memory = Mapping::new(&extent.file, extent.offset, extent.length).map_err(failed)?;
        heap.blocks.borrow_mut().insert(memory.base().addr(), (Default::default(), extent));
        Ok(Buffer { memory, length, heap, element: PhantomData })
    }
}

impl<T: Plain> Deref for Buffer<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned and long enough, and any bytes are valid plain data. A
        // peer writes to it only during a receive, which holds the exclusive borrow.
        unsafe { std::slice::from_raw_parts(self.memory.base().cast(), self.length) }
    }
}

impl<T: Plain> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`. A peer reads it only during a send, which holds a shared borrow.
        unsafe { std::slice::from_raw_parts_mut(self.memory.base().cast(), self.length) }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.heap.blocks.borrow_mut().remove(&self.memory.base().addr());
    }
}
