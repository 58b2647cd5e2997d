//! Reads a collective's arguments. What a rank's part does not use may be anything, and is left alone.

use crate::{INVALID, only};
use sinew::raw::collectives::Call;
use sinew::{Collective, Datatype};
use sinew_cabi::given;
use sinew_cabi::ucc::*;
use sinew_core::memory::Segment;
use std::ops::Range;

pub const NOTHING: Segment = Segment { base: std::ptr::dangling_mut::<u128>().cast(), length: 0 };

/// The bytes of an element, if it is one that can be moved.
#[inline(always)]
fn size(code: u64, memory_type: u32) -> Result<usize, Status> {
    match code {
        _ if !matches!(memory_type, UCC_MEMORY_TYPE_HOST | UCC_MEMORY_TYPE_UNKNOWN) => None,
        UCC_DT_FLOAT128 => Some(16),
        UCC_DT_FLOAT128_COMPLEX => Some(32),
        _ => datatype(code).map(Datatype::size),
    }
    .ok_or(UCC_ERR_NOT_SUPPORTED)
}

#[inline(always)]
fn segment(base: Any, count: usize, size: usize) -> Result<Segment, Status> {
    match count.checked_mul(size).filter(|&length| length <= isize::MAX as usize) {
        Some(0) => Ok(NOTHING),
        Some(length) if !base.is_null() => Ok(Segment { base: base.cast(), length }),
        _ => Err(INVALID),
    }
}

/// A buffer without lists, and its datatype.
#[inline(always)]
unsafe fn plain(side: Side) -> Result<(Segment, u64), Status> {
    let info = *side.cast::<ucc_coll_buffer_info_t>();
    let size = size(info.datatype, info.mem_type)?;
    Ok((segment(info.buffer, info.count as usize, size)?, info.datatype))
}

/// A buffer of the arguments, with or without lists.
type Side = *const ucc_coll_buffer_info_v_t;

struct Lists {
    flags: u64,
    ranks: usize,
    /// Entries of 32 bits are unsigned, but Open MPI passes MPI's, which may be below the buffer.
    are_signed: bool,
}

impl Lists {
    unsafe fn entry(&self, list: Any, wide: u64, rank: usize) -> i64 {
        if self.flags & wide != 0 {
            list.cast::<i64>().add(rank).read()
        } else if self.are_signed {
            list.cast::<i32>().add(rank).read().into()
        } else {
            list.cast::<u32>().add(rank).read().into()
        }
    }

    unsafe fn count(&self, counts: Any, rank: usize) -> Result<usize, Status> {
        if counts.is_null() {
            return Err(INVALID);
        }
        self.entry(counts, UCC_COLL_ARGS_FLAG_COUNT_64BIT, rank).try_into().map_err(|_| INVALID)
    }

    /// Fills `blocks` in bytes, and returns the memory that spans them.
    unsafe fn read(&self, side: Side, blocks: &mut Vec<Range<usize>>) -> Result<Segment, Status> {
        let (side, mut low, mut high) = (*side, i64::MAX, i64::MIN);
        let size = size(side.datatype, side.mem_type)? as i64;
        if side.displacements.is_null() {
            return Err(INVALID);
        }
        for rank in 0..self.ranks {
            let count = self.count(side.counts, rank)? as i64;
            let first =
                self.entry(side.displacements, UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT, rank);
            let start = first.checked_mul(size).ok_or(INVALID)?;
            let end =
                first.checked_add(count).and_then(|end| end.checked_mul(size)).ok_or(INVALID)?;
            if count > 0 {
                (low, high) = (low.min(start), high.max(end));
            }
            blocks.push(start as usize..end as usize);
        }
        (low, high) = if low < high { (low, high) } else { (0, 0) };
        for block in blocks {
            let [start, end] = [block.start, block.end].map(|at| at.wrapping_sub(low as usize));
            *block = if start == end { 0..0 } else { start..end };
        }
        segment(side.buffer.wrapping_byte_offset(low as isize), high.abs_diff(low) as usize, 1)
    }
}

/// Fills `call`, whose lists keep their memory, and returns the flags.
#[inline(always)]
pub unsafe fn read(
    args: *const ucc_coll_args_t,
    rank: usize,
    ranks: usize,
    is_from_open_mpi: bool,
    call: &mut Call,
) -> Result<u64, Status> {
    use Collective::*;
    let collective = collective((*args).coll_type).ok_or(INVALID)?;
    only((*args).mask, COLL_FIELDS, "the mask of ucc_coll_args_t")?;
    let flags = given!(args.mask & UCC_COLL_ARGS_FIELD_FLAGS => flags).unwrap_or(0);
    only(flags, COLL_FLAGS, "the flags of ucc_coll_args_t")?;
    let root = if collective.has_root() { (*args).root as usize } else { 0 };
    if root >= ranks {
        return Err(INVALID);
    }
    let (src, dst) = (&raw const (*args).src, &raw const (*args).dst);
    let lists = Lists { flags, ranks, are_signed: is_from_open_mpi };
    let (is_root, in_place, mut code) = (root == rank, flags & UCC_COLL_ARGS_FLAG_IN_PLACE != 0, 0);
    let mut whole = |side| plain(side).map(|(segment, datatype)| (segment, code = datatype).0);
    call.sends.clear();
    call.receives.clear();
    (call.input, call.output) = match collective {
        Barrier | Fanin | Fanout => (None, NOTHING),
        Bcast => (None, whole(src)?),
        Reduce | Gather | Gatherv if !is_root => (Some(whole(src)?), NOTHING),
        Scatter | Scatterv if !is_root => (Some(NOTHING), whole(dst)?),
        Scatter | Scatterv => {
            let all = match collective {
                Scatter => whole(src)?,
                _ => lists.read(src, &mut call.sends)?,
            };
            if in_place { (None, all) } else { (Some(all), whole(dst)?) }
        }
        Gatherv | Allgatherv => {
            ((!in_place).then(|| whole(src)).transpose()?, lists.read(dst, &mut call.receives)?)
        }
        Alltoallv if in_place => {
            (lists.read(dst, &mut call.receives).map(|_| None)?, lists.read(dst, &mut call.sends)?)
        }
        Alltoallv => {
            (Some(lists.read(src, &mut call.sends)?), lists.read(dst, &mut call.receives)?)
        }
        ReduceScatterv => {
            let (size, mut end) = (size((*dst).datatype, (*dst).mem_type)?, 0usize);
            for member in 0..ranks {
                let start = end;
                end = end.checked_add(lists.count((*dst).counts, member)?).ok_or(INVALID)?;
                call.sends.push(start..end);
            }
            let all = (!in_place).then(|| whole(src)).transpose()?;
            code = (*dst).datatype;
            let count = if in_place { end } else { call.sends[rank].len() };
            (all, segment((*dst).buffer, count, size)?)
        }
        _ => ((!in_place).then(|| whole(src)).transpose()?, whole(dst)?),
    };
    (call.collective, call.root, call.reduction) = (collective, root, None);
    if matches!(collective, Reduce | Allreduce | ReduceScatter | ReduceScatterv) {
        // `code` is that of `dst`, where this rank has one.
        if call.input.is_some() && (*src.cast::<ucc_coll_buffer_info_t>()).datatype != code {
            return Err(INVALID);
        }
        // Open MPI lets an allreduce of one element name its buffer twice.
        let Segment { base, length } = call.output;
        call.input.take_if(|it| collective == Allreduce && (it.base, it.length) == (base, length));
        let reduction = datatype(code).zip(op((*args).op)).filter(|it| it.0.kernel(it.1).is_some());
        call.reduction = Some(reduction.ok_or(UCC_ERR_NOT_SUPPORTED)?);
    }
    Ok(flags)
}
