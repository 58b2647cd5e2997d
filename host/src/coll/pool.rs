//! The memory of team segments. A rank takes those of all the teams that it is first in on its node from one file, and
//! its neighbours map that file once. So a team costs no descriptor and no mapping of its own.

use crate::memory::{Arena, Extent, Fate};
use crate::sys::mapping::{self, Mapping};
use sinew_core::Peer;
use sinew_core::coll::segment::{Geometry, TeamSegment};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A rank that has this many segments has new teams use [narrow](Geometry::narrowed) slots.
const MOST_WIDE: usize = 32;
/// How many retired segments are looked at for each that is made or dropped.
const REVIEWED: usize = 16;

pub(crate) struct SegmentPool {
    arena: Arc<Arena>,
    /// The latest mapping of each file, by its inode. A file that has grown is mapped anew.
    mappings: RefCell<HashMap<u64, Weak<Mapping>>>,
    /// Our segments that neighbours may still be using.
    retired: RefCell<VecDeque<Memory>>,
    in_use: Cell<usize>,
    /// A forked child shares the memory, but not the right to say that this rank has left.
    process: u32,
}

/// A team segment, and the mapping that it lies in. `owned` has its range and its ranks if it is from our own file.
struct Memory {
    segment: TeamSegment,
    owned: Option<(Extent, Vec<Peer>)>,
    _mapping: Rc<Mapping>,
}

/// A rank's hold on a team segment.
pub(crate) struct MappedSegment {
    memory: std::mem::ManuallyDrop<Memory>,
    rank: u32,
    pool: Rc<SegmentPool>,
}

impl Default for SegmentPool {
    fn default() -> SegmentPool {
        let (mappings, retired, in_use) = Default::default();
        let arena = Arena::named("sinew-teams").into();
        SegmentPool { arena, mappings, retired, in_use, process: std::process::id() }
    }
}

impl SegmentPool {
    /// Whether a further team should use narrow slots.
    pub fn is_crowded(&self) -> bool {
        self.in_use.get() > MOST_WIDE
    }

    /// Zeros for a new segment.
    pub fn take(&self, geometry: Geometry, is_lost: impl Fn(Peer) -> bool) -> io::Result<Extent> {
        self.reclaim(is_lost);
        let mut extent = self.arena.take(geometry.size())?;
        // Its other ranks may go on after this one has ended.
        extent.fate = Fate::Kept;
        Ok(extent)
    }

    fn map(&self, file: &OwnedFd, end: u64) -> io::Result<Rc<Mapping>> {
        let (inode, mut mappings) = (rustix::fs::fstat(file)?.st_ino, self.mappings.borrow_mut());
        let known = mappings.get(&inode).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| end <= known.len() as u64) {
            return Ok(known);
        }
        // A file that is shorter than `end` is refused.
        let made = Rc::new(Mapping::new(file, 0, mapping::size(file)?.max(end) as usize)?);
        mappings.retain(|_, known| known.strong_count() > 0);
        mappings.insert(inode, Rc::downgrade(&made));
        Ok(made)
    }

    /// Joins the segment at `offset` in a file. Its maker gives the range that it took, and the peers that share it.
    ///
    /// # Safety
    /// That range of the file must have been taken for this team, and no other rank of this process may join it as `rank`.
    pub unsafe fn join(
        self: &Rc<Self>,
        (file, offset): (&OwnedFd, u64),
        owned: Option<(Extent, Vec<Peer>)>,
        (geometry, rank, oversubscribed): (Geometry, u32, bool),
    ) -> io::Result<MappedSegment> {
        let end =
            offset.checked_add(geometry.size() as u64).filter(|_| offset.is_multiple_of(4096));
        let _mapping = self.map(file, end.ok_or(io::ErrorKind::InvalidData)?)?;
        // SAFETY: the range is aligned and lies in the mapping, which is kept beside it. The rest is the caller's contract.
        let segment = unsafe {
            TeamSegment::new(_mapping.base().add(offset as usize), geometry, rank, oversubscribed)
        };
        self.in_use.update(|count| count + 1);
        let memory = std::mem::ManuallyDrop::new(Memory { segment, owned, _mapping });
        Ok(MappedSegment { memory, rank, pool: self.clone() })
    }

    /// Frees the retired segments that every rank has left.
    fn reclaim(&self, is_lost: impl Fn(Peer) -> bool) {
        let retired = &mut *self.retired.borrow_mut();
        for _ in 0..retired.len().min(REVIEWED) {
            let Some(Memory { segment, owned: Some((extent, peers)), .. }) = retired.front_mut()
            else {
                return;
            };
            let has_left = |rank: &u32| segment.departure(*rank).load(Acquire) != 0;
            let mut staying = (0..peers.len() as u32).filter(|rank| !has_left(rank)).peekable();
            let is_unused = staying.peek().is_none();
            if staying.all(|rank| is_lost(peers[rank as usize])) {
                // A rank that is lost may only be slow, and write there yet.
                extent.fate = if is_unused { Fate::Reused } else { Fate::Emptied };
                retired.pop_front();
            } else {
                retired.rotate_left(1);
            }
        }
    }
}

impl std::ops::Deref for MappedSegment {
    type Target = TeamSegment;

    #[inline]
    fn deref(&self) -> &TeamSegment {
        &self.memory.segment
    }
}

impl std::ops::DerefMut for MappedSegment {
    #[inline]
    fn deref_mut(&mut self) -> &mut TeamSegment {
        &mut self.memory.segment
    }
}

impl Drop for MappedSegment {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let memory = unsafe { std::mem::ManuallyDrop::take(&mut self.memory) };
        self.pool.in_use.update(|count| count - 1);
        if self.pool.process == std::process::id() {
            memory.segment.departure(self.rank).store(1, Release);
            if memory.owned.is_some() {
                self.pool.retired.borrow_mut().push_front(memory);
                self.pool.reclaim(|_| false);
            }
        }
    }
}
