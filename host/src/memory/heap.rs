//! The memory behind a worker's `Buffer`s, and the kind of any other.

use super::arena::{Arena, Extent};
use sinew_base::transport::Block;
use sinew_core::memory::{Kind, Segment, SendBuffer};
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A block's registration, once a card has used it, and its place in the file.
type Allocated = (OnceCell<Arc<Block>>, Extent);

#[derive(Default)]
pub(crate) struct Heap {
    pub arena: Arc<Arena>,
    /// The blocks in use, by address.
    pub(super) blocks: RefCell<BTreeMap<usize, Allocated>>,
}

impl Heap {
    /// The address, offset and length of the block that has these bytes.
    #[inline]
    fn block(&self, address: usize, bytes: usize) -> Option<(usize, u64, usize)> {
        self.arena.file()?;
        let blocks = self.blocks.borrow();
        let (&start, &(_, Extent { offset, length, .. })) = blocks.range(..=address).next_back()?;
        (address - start + bytes <= length).then_some((start, offset, length))
    }

    /// A buffer with gaps counts as ordinary, as it is not copied from in one piece.
    #[inline]
    pub fn kind(&self, data: &SendBuffer) -> Kind {
        if self.offset_of(data).is_some() { Kind::Shared } else { Kind::Ordinary }
    }

    /// Where `data` is in the file, if it is there.
    #[inline]
    pub fn offset_of(&self, data: &SendBuffer) -> Option<u64> {
        let address = data.contiguous()?.addr();
        self.block(address, data.len()).map(|(start, offset, _)| offset + (address - start) as u64)
    }

    /// The block that has `memory`, if one does. It lives until its `Buffer` is dropped.
    pub fn block_of(&self, memory: Segment) -> Option<Arc<Block>> {
        let (start, _, length) = self.block(memory.base.addr(), memory.length)?;
        let memory = Segment { base: memory.base.with_addr(start), length };
        let new = || Arc::new(Block { memory, registration: Default::default() });
        Some(self.blocks.borrow()[&start].0.get_or_init(new).clone())
    }
}
