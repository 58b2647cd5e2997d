//! Holds runs of bytes in chains of chunks: early messages, and datagrams that may be needed again.

use crate::memory::Foreign;
use crate::table::{Full, List, NONE, Storage, Table};
use smart_default::SmartDefault;

pub(crate) const CHUNK: usize = 256;

struct Chunk {
    bytes: [u8; CHUNK],
    next: u32,
}

/// One chain of chunks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stashed {
    chunks: List,
    length: usize,
}

impl Stashed {
    pub fn len(&self) -> usize {
        self.length
    }
}

#[derive(SmartDefault)]
pub(crate) struct Stash<S: Storage> {
    chunks: S::Chunks<Chunk>,
    #[default(NONE)]
    free: u32,
    spare: usize,
}

impl<S: Storage> Stash<S> {
    /// The most chunks that it can ever hold.
    pub const LIMIT: usize = <S::Chunks<Chunk>>::LIMIT;
    /// Whether its table stops short of what memory allows.
    pub const IS_BOUNDED: bool = Self::LIMIT < NONE as usize;

    /// Makes sure that the next `append` can take `length` bytes.
    pub fn reserve(&mut self, length: usize) -> Result<(), Full> {
        while self.spare < length.div_ceil(CHUNK) {
            self.chunks.append(Chunk { bytes: [0; CHUNK], next: self.free })?;
            self.free = self.chunks.len() as u32 - 1;
            self.spare += 1;
        }
        Ok(())
    }

    pub fn append(&mut self, message: &mut Stashed, mut bytes: Foreign<'_>) {
        while !bytes.is_empty() {
            let used = message.length % CHUNK;
            if used == 0 {
                let fresh = self.free;
                self.free = self.chunks[fresh as usize].next;
                self.spare -= 1;
                match self.chunks.get_mut(message.chunks.tail as usize) {
                    Some(last) => last.next = fresh,
                    None => message.chunks.head = fresh,
                }
                message.chunks.tail = fresh;
            }
            let copied = bytes.read(&mut self.chunks[message.chunks.tail as usize].bytes[used..]);
            message.length += copied;
            bytes = bytes.after(copied);
        }
    }

    /// The message's bytes, a chunk at a time.
    pub fn pieces(&self, message: &Stashed) -> impl Iterator<Item = &[u8]> {
        let (mut next, mut left) = (message.chunks.head, message.length);
        core::iter::from_fn(move || {
            let chunk = self.chunks.get(next as usize).filter(|_| left > 0)?;
            let bytes = &chunk.bytes[..left.min(CHUNK)];
            (next, left) = (chunk.next, left - bytes.len());
            Some(bytes)
        })
    }

    /// Gives a table that grows back to its lender, if no chunk is in use.
    pub fn trim(&mut self) {
        if !Self::IS_BOUNDED && self.spare == self.chunks.len() {
            *self = Stash::default();
        }
    }

    /// Frees the message's chunks.
    pub fn release(&mut self, message: &mut Stashed) {
        let Stashed { chunks: List { head, tail }, length } = core::mem::take(message);
        if let Some(last) = self.chunks.get_mut(tail as usize) {
            last.next = core::mem::replace(&mut self.free, head);
            self.spare += length.div_ceil(CHUNK);
        }
    }
}
