//! Holds the payload of messages that came before their receives.

use crate::memory::{Foreign, ReceiveBuffer};
use crate::table::{Full, NONE, Storage, Table};

pub(super) const CHUNK: usize = 256;

struct Chunk {
    bytes: [u8; CHUNK],
    next: u32,
}

/// One message's chain of chunks.
#[derive(Clone, Copy)]
pub(super) struct Stashed {
    head: u32,
    tail: u32,
    length: usize,
}

impl Stashed {
    pub const EMPTY: Stashed = Stashed { head: NONE, tail: NONE, length: 0 };
}

pub(super) struct Stash<S: Storage> {
    chunks: S::Chunks<Chunk>,
    free: u32,
    spare: usize,
}

impl<S: Storage> Stash<S> {
    pub fn new() -> Self {
        Stash { chunks: Default::default(), free: NONE, spare: 0 }
    }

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
                match self.chunks.get_mut(message.tail as usize) {
                    Some(last) => last.next = fresh,
                    None => message.head = fresh,
                }
                message.tail = fresh;
            }
            let copied = bytes.read(&mut self.chunks[message.tail as usize].bytes[used..]);
            message.length += copied;
            bytes = bytes.after(copied);
        }
    }

    /// Copies as much of the message as fits into `room`, and frees its chunks.
    pub fn drain(&mut self, message: &mut Stashed, room: &mut ReceiveBuffer) {
        let Stashed { mut head, mut length, .. } = core::mem::replace(message, Stashed::EMPTY);
        while length > 0 {
            let chunk = &mut self.chunks[head as usize];
            let bytes = &chunk.bytes[..length.min(CHUNK)];
            room.fill(bytes.into());
            length -= bytes.len();
            let next = core::mem::replace(&mut chunk.next, self.free);
            (self.free, head) = (head, next);
            self.spare += 1;
        }
    }
}
