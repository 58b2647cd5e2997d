//! Memory of our own, for data that has gaps. The MPI packs and unpacks it, and between like processes that gives
//! just its bytes.

use crate::abi::{Handle, Mpi, answer, checked};
use sinew_core::memory::Segment;
use std::ffi::c_int;

/// The most bytes that MPI's `int` counts are trusted with.
const MOST: usize = 1 << 30;

/// So many elements of a type, at an address of the caller's.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: *mut u8,
    pub count: usize,
    pub datatype: Handle,
    pub layout: crate::datatype::Layout,
}

impl Block {
    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(self.layout.size)
    }
}

/// Blocks, end to end.
pub struct Stage {
    blocks: Vec<Block>,
    /// Its capacity is the memory, which is aligned for any element.
    memory: Vec<u128>,
    length: usize,
    /// The types that were made for it, and are freed once it has been unpacked.
    own_types: Vec<Handle>,
}

impl Stage {
    /// `None` if there is no memory for it.
    pub fn new(blocks: Vec<Block>) -> Option<Stage> {
        let length = blocks.iter().try_fold(0usize, |sum, it| sum.checked_add(it.bytes()))?;
        let mut memory = Vec::new();
        memory.try_reserve_exact(length.div_ceil(size_of::<u128>())).ok()?;
        Some(Stage { blocks, memory, length, own_types: Vec::new() })
    }

    pub fn segment(&mut self) -> Segment {
        Segment { base: self.memory.as_mut_ptr().cast(), length: self.length }
    }

    /// Takes types of its own in place of the caller's, which may be freed before a non-blocking call has ended.
    pub unsafe fn keep_types(&mut self, mpi: &Mpi) -> Result<(), c_int> {
        let mut last = None;
        for block in self.blocks.iter_mut().filter(|block| !block.layout.is_dense) {
            if last.is_none_or(|(theirs, _)| theirs != block.datatype) {
                // A duplicate would run the caller's attribute functions.
                let mut ours = answer(|made| (mpi.call.type_contiguous)(1, block.datatype, made))?;
                self.own_types.push(ours);
                checked((mpi.call.type_commit)(&mut ours))?;
                last = Some((block.datatype, ours));
            }
            block.datatype = last.map_or(block.datatype, |last| last.1);
        }
        Ok(())
    }

    pub unsafe fn free_types(&mut self, mpi: &Mpi) {
        for mut datatype in self.own_types.drain(..) {
            (mpi.call.type_free)(&mut datatype);
        }
    }

    /// Copies the caller's blocks here if it `packs`, and otherwise back.
    pub unsafe fn copy(&mut self, mpi: &Mpi, packs: bool) -> Result<(), c_int> {
        let mut here = self.segment().base;
        for block in self.blocks.iter().filter(|block| block.bytes() > 0) {
            let (mut rest, each) = (*block, (MOST / block.layout.size).max(1));
            while rest.count > 0 {
                // MPICH packs only one element at `MPI_BOTTOM`.
                let count = if rest.address.is_null() { 1 } else { rest.count.min(each) };
                let part = Block { count, ..rest };
                copy(mpi, part, here, packs)?;
                here = here.add(part.bytes());
                rest.address =
                    rest.address.wrapping_offset(part.count as isize * part.layout.extent);
                rest.count -= part.count;
            }
        }
        Ok(())
    }
}

unsafe fn copy(mpi: &Mpi, block: Block, here: *mut u8, packs: bool) -> Result<(), c_int> {
    let (Block { address, datatype, .. }, bytes) = (block, block.bytes());
    let (count, length) = (block.count as c_int, bytes as c_int);
    match (block.layout.is_dense, packs) {
        (true, true) => here.copy_from(address, bytes),
        (true, false) => address.copy_from(here, bytes),
        _ if bytes > MOST => copy_huge(mpi, block, here, packs)?,
        (_, true) => {
            checked((mpi.call.pack)(address, count, datatype, here, length, &mut 0, mpi.alone))?
        }
        _ => checked((mpi.call.unpack)(here, length, &mut 0, address, count, datatype, mpi.alone))?,
    }
    Ok(())
}

/// One element that is too long to be packed is sent to this process instead.
#[cold]
unsafe fn copy_huge(mpi: &Mpi, block: Block, here: *mut u8, packs: bool) -> Result<(), c_int> {
    let starts = Vec::from_iter((0..block.bytes() as isize).step_by(MOST));
    let lengths =
        Vec::from_iter(starts.iter().map(|&at| MOST.min(block.bytes() - at as usize) as c_int));
    let (call, count) = (&mpi.call, starts.len() as c_int);
    let mut bytes = answer(|made| {
        (call.type_create_hindexed)(count, lengths.as_ptr(), starts.as_ptr(), mpi.byte, made)
    })?;
    checked((call.type_commit)(&mut bytes))?;
    let mut private = answer(|made| (call.comm_dup)(mpi.alone, made))?;
    let ends = [(block.address, block.datatype), (here, bytes)];
    let [from, to] = if packs { ends } else { [ends[1], ends[0]] };
    let code =
        (call.sendrecv)(from.0, 1, from.1, 0, 0, to.0, 1, to.1, 0, 0, private, mpi.no_status());
    (call.comm_free)(&mut private);
    (call.type_free)(&mut bytes);
    checked(code)
}
