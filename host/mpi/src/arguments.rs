//! Turns the arguments of an MPI collective into a call of Sinew's. What a rank's part does not use may be anything, and
//! is left alone.

use crate::abi::{Any, Handle, Mpi};
use crate::stage::{Block, Stage};
use sinew::Collective::{self, *};
use sinew::raw::collectives::Call;
use sinew_core::memory::Segment;
use std::ffi::c_int;
use std::ops::Range;

const NOTHING: Segment = Segment { base: std::ptr::dangling_mut::<u128>().cast(), length: 0 };

/// An array of counts or displacements, of `int` or of 64 bits.
#[derive(Clone, Copy)]
pub struct List(pub Any, pub bool);

impl List {
    unsafe fn get(self, rank: usize) -> Option<i64> {
        match self {
            List(array, _) if array.is_null() => None,
            List(array, true) => Some(array.cast::<i64>().add(rank).read()),
            List(array, false) => Some(array.cast::<c_int>().add(rank).read().into()),
        }
    }
}

/// A buffer, and how its elements are counted.
#[derive(Clone, Copy)]
pub enum Side {
    /// So many of a type, in each block.
    Even(Any, i64, Handle),
    /// Counts, and displacements in extents of the type.
    Listed(Any, List, List, Handle),
    /// Counts, displacements in bytes, and an array of types.
    Typed(Any, List, List, Any),
}

/// A collective as MPI has it. A bcast's buffer is `receive`.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub collective: Collective,
    pub send: Side,
    pub receive: Side,
    pub root: c_int,
    pub op: Handle,
}

/// Why a call is not made on Sinew.
pub enum Declined {
    /// All ranks leave it to the MPI. Or else its arguments are wrong, and the MPI will say so.
    ForMpi,
    Failed(c_int),
}

/// A call, and the stages that its input and its output are in.
pub struct Prepared {
    pub call: Call,
    input: Option<Stage>,
    pub output: Option<Stage>,
}

/// The rank that reads arguments.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub mpi: &'a Mpi,
    pub rank: usize,
    pub ranks: usize,
    /// Whether even a list of dense blocks is staged. That lets them overlap, which the MPIs do not check.
    pub stages_lists: bool,
}

type Read<T> = Result<T, Declined>;
type Buffer = (Segment, Option<Stage>);

impl Side {
    fn base(self) -> *mut u8 {
        let (Side::Even(base, ..) | Side::Listed(base, ..) | Side::Typed(base, ..)) = self;
        base.cast()
    }
}

impl Prepared {
    #[inline(always)]
    pub fn new(collective: Collective) -> Prepared {
        let (root, reduction, sends, receives, input) = Default::default();
        let call = Call { collective, root, reduction, sends, receives, input, output: NOTHING };
        Prepared { call, input: None, output: None }
    }

    #[inline(always)]
    fn set_input(&mut self, (segment, stage): Buffer) {
        (self.call.input, self.input) = (Some(segment), stage);
    }

    #[inline(always)]
    fn set_output(&mut self, (segment, stage): Buffer) {
        (self.call.output, self.output) = (segment, stage);
    }
}

impl Reader<'_> {
    #[inline(always)]
    pub unsafe fn read(&self, given: &Arguments, ready: &mut Prepared) -> Read<()> {
        let Arguments { collective, send, receive, root, .. } = *given;
        if collective == Barrier {
            return Ok(());
        }
        ready.call.root =
            usize::try_from(root).ok().filter(|&it| it < self.ranks).ok_or(Declined::ForMpi)?;
        let has_all = !collective.has_root() || ready.call.root == self.rank;
        let is_in_place = |side: Side| side.base().addr() == self.mpi.in_place;
        if collective.reduces() {
            return self.read_reduction(given, has_all, ready);
        }
        let each = |has_blocks: bool| if has_blocks { self.ranks } else { 1 };
        match (collective.scatters(), collective.gathers()) {
            _ if collective == Bcast && has_all => {
                // The root's buffer may be read-only, so nothing is unpacked to it.
                (ready.call.output, ready.input) = self.buffer(receive, 1, true, None)?;
            }
            (_, true) if !has_all => ready.set_input(self.buffer(send, 1, true, None)?),
            _ if !has_all => {
                ready.call.input = (collective != Bcast).then_some(NOTHING);
                ready.set_output(self.buffer(receive, 1, collective.has_lists(), None)?);
            }
            (true, false) if is_in_place(receive) => {
                (ready.call.output, ready.input) =
                    self.buffer(send, self.ranks, true, Some(&mut ready.call.sends))?;
            }
            (scatters, gathers) => {
                let is_in_place = is_in_place(send);
                // A message that is shorter than its block leaves the rest as it was.
                let packs = is_in_place || collective.is_asymmetric();
                let output =
                    self.buffer(receive, each(gathers), packs, Some(&mut ready.call.receives))?;
                ready.set_output(output);
                if !is_in_place {
                    let input =
                        self.buffer(send, each(scatters), true, Some(&mut ready.call.sends))?;
                    ready.set_input(input);
                } else if scatters {
                    ready.call.sends.clone_from(&ready.call.receives);
                }
                if collective.is_asymmetric() {
                    self.shorten_own_block(&mut ready.call);
                }
            }
        }
        let is_empty =
            ready.call.output.length == 0 && ready.call.input.is_none_or(|it| it.length == 0);
        if is_empty && !collective.is_asymmetric() { Err(Declined::ForMpi) } else { Ok(()) }
    }

    /// A rank's own block, like the others, may have more room than data.
    fn shorten_own_block(&self, call: &mut Call) {
        let sent = call.sends.get(self.rank).map(Range::len).or(call.input.map(|it| it.length));
        match (sent, call.receives.get_mut(self.rank)) {
            (Some(sent), Some(own)) => own.end = own.end.min(own.start + sent),
            (Some(sent), None) => call.output.length = call.output.length.min(sent),
            (None, _) => {}
        }
    }

    /// All ranks of a reduction name the same predefined type, or none does.
    #[inline(always)]
    unsafe fn read_reduction(
        &self,
        given: &Arguments,
        has_all: bool,
        ready: &mut Prepared,
    ) -> Read<()> {
        let (Arguments { collective, send, receive, op, .. }, mpi) = (*given, self.mpi);
        let (Side::Even(.., datatype) | Side::Listed(.., datatype)) = receive else {
            return Err(Declined::ForMpi);
        };
        let reduction =
            mpi.predefined.reduction(datatype & mpi.mask, op & mpi.mask).ok_or(Declined::ForMpi)?;
        let (mut own, mut all) = (0, 0usize);
        match receive {
            Side::Listed(_, counts, ..) => {
                for rank in 0..self.ranks {
                    let count = counts
                        .get(rank)
                        .and_then(|it| it.try_into().ok())
                        .ok_or(Declined::ForMpi)?;
                    ready.call.sends.push(all..all.saturating_add(count));
                    all = all.saturating_add(count);
                    own = if rank == self.rank { count } else { own };
                }
            }
            Side::Even(_, count, _) => {
                own = count.try_into().map_err(|_| Declined::ForMpi)?;
                all = if collective.scatters() { own.saturating_mul(self.ranks) } else { own };
            }
            Side::Typed(..) => {}
        }
        // The MPIs let a buffer be named twice.
        let is_in_place =
            has_all && (send.base().addr() == mpi.in_place || send.base() == receive.base());
        let (size, from) = (reduction.0.size(), if is_in_place { receive } else { send });
        let input =
            segment(from.base(), all, size).filter(|it| it.length > 0).ok_or(Declined::ForMpi)?;
        ready.call.reduction = Some(reduction);
        let copy = || self.stage(vec![self.block(from.base(), all as i64, datatype)?], true);
        match collective {
            Reduce if !has_all => ready.call.input = Some(input),
            // Its result is undefined, and it may have no buffer for one.
            Exscan if self.rank == 0 => (ready.call.output, ready.input) = copy()?,
            _ => {
                ready.call.output = segment(receive.base(), own, size).ok_or(Declined::ForMpi)?;
                ready.call.input = (!is_in_place).then_some(input);
                // MPI has the result at the buffer's start, and Sinew in the rank's own block.
                if is_in_place && collective.scatters() {
                    ready.set_input(copy()?);
                }
            }
        }
        Ok(())
    }

    /// The bytes of `blocks` blocks, and if they are listed, their `ranges` among those. Any that have gaps are staged,
    /// and if it `packs`, copied there.
    #[inline(always)]
    unsafe fn buffer(
        &self,
        side: Side,
        blocks: usize,
        packs: bool,
        ranges: Option<&mut Vec<Range<usize>>>,
    ) -> Read<Buffer> {
        let Side::Even(base, count, datatype) = side else {
            return self.listed(side, packs, ranges.ok_or(Declined::ForMpi)?);
        };
        let block = self.block(base.cast(), count.saturating_mul(blocks as i64), datatype)?;
        match block.layout.is_dense {
            true => Ok((
                segment(block.address, block.count, block.layout.size).ok_or(Declined::ForMpi)?,
                None,
            )),
            false => self.stage(vec![block], packs),
        }
    }

    #[inline(always)]
    unsafe fn block(&self, address: *mut u8, count: i64, datatype: Handle) -> Read<Block> {
        let (datatype, count) =
            (datatype & self.mpi.mask, count.try_into().map_err(|_| Declined::ForMpi)?);
        // The type of no elements may be anything.
        let layout = self.mpi.layout(if count == 0 { self.mpi.byte } else { datatype });
        let layout = layout.filter(|_| count == 0 || address.addr() != self.mpi.in_place);
        Ok(Block { address, count, datatype, layout: layout.ok_or(Declined::ForMpi)? })
    }

    #[inline(never)]
    unsafe fn listed(
        &self,
        side: Side,
        packs: bool,
        ranges: &mut Vec<Range<usize>>,
    ) -> Read<Buffer> {
        let (Side::Listed(_, counts, places, _) | Side::Typed(_, counts, places, _)) = side else {
            return Err(Declined::ForMpi);
        };
        let (mut blocks, mut like) = (Vec::with_capacity(self.ranks), None::<Block>);
        for rank in 0..self.ranks {
            let (count, place) = counts.get(rank).zip(places.get(rank)).ok_or(Declined::ForMpi)?;
            let mut block = match (side, like) {
                (Side::Typed(.., types), _) if !types.is_null() => {
                    self.block(side.base(), count, self.mpi.handle_at(types, rank))?
                }
                (Side::Listed(..), Some(like)) if count >= 0 => {
                    Block { count: count as usize, ..like }
                }
                (Side::Listed(.., datatype), _) => self.block(side.base(), count, datatype)?,
                _ => return Err(Declined::ForMpi),
            };
            like = like.or(Some(block).filter(|_| count > 0));
            let unit = if matches!(side, Side::Typed(..)) { 1 } else { block.layout.extent };
            block.address = side.base().wrapping_offset((place as isize).wrapping_mul(unit));
            blocks.push(block);
        }
        let used = || blocks.iter().filter(|block| block.bytes() > 0);
        if self.stages_lists || used().any(|block| !block.layout.is_dense) {
            let mut end = 0usize;
            let range = |it: &Block| end..(end = end.saturating_add(it.bytes()), end).1;
            ranges.extend(blocks.iter().map(range));
            return self.stage(blocks, packs);
        }
        let low = used().map(|block| block.address).min().unwrap_or(NOTHING.base);
        ranges.extend(blocks.iter().map(|block| match block.bytes() {
            0 => 0..0,
            bytes => {
                block.address.addr() - low.addr()
                    ..(block.address.addr() - low.addr()).saturating_add(bytes)
            }
        }));
        let length = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        Ok((segment(low, length, 1).ok_or(Declined::ForMpi)?, None))
    }

    #[inline(never)]
    unsafe fn stage(&self, blocks: Vec<Block>, packs: bool) -> Read<Buffer> {
        let Some(mut stage) = Stage::new(blocks) else {
            sinew::raw::notes::warn("there is no memory to pack a collective's data in");
            return Err(Declined::Failed(self.mpi.truncated + 1));
        };
        if packs {
            stage.copy(self.mpi, true).map_err(Declined::Failed)?;
        }
        Ok((stage.segment(), Some(stage)))
    }
}

#[inline(always)]
fn segment(base: *mut u8, count: usize, size: usize) -> Option<Segment> {
    match count.checked_mul(size).filter(|&length| length <= isize::MAX as usize)? {
        0 => Some(NOTHING),
        length => (!base.is_null()).then_some(Segment { base, length }),
    }
}
