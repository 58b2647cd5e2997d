//! The memory of team segments. A rank takes those of all the teams that it is first in on its node from one file, and
//! its neighbours map that file once. So a team costs no descriptor and no mapping of its own.

use crate::memory::{Arena, Extent};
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
/// A review of the retired segments stops after it has met this many that are still in use.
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
    is_confirmed: bool,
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
    pub fn take(&self, geometry: Geometry, has_ended: impl Fn(Peer) -> bool) -> io::Result<Extent> {
        self.reclaim(has_ended);
        let mut extent = self.arena.take(geometry.size())?;
        // Its other ranks may go on after this one has ended.
        extent.is_kept = true;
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

    /// Joins the segment at `offset` in a file.
    ///
    /// # Safety
    /// That range of the file must have been taken for this team, and no other rank of this process may join it as `rank`.
    pub unsafe fn join(
        self: &Rc<Self>,
        (file, offset): (&OwnedFd, u64),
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
        let memory = std::mem::ManuallyDrop::new(Memory { segment, owned: None, _mapping });
        Ok(MappedSegment { memory, rank, is_confirmed: false, pool: self.clone() })
    }

    /// Frees the retired segments whose ranks have all left them, or ended. One that is only silent may yet use its own.
    fn reclaim(&self, has_ended: impl Fn(Peer) -> bool) {
        let retired = &mut *self.retired.borrow_mut();
        let mut patience = retired.len().min(REVIEWED);
        while let Some(Memory { segment, owned: Some((extent, peers)), .. }) = retired.front_mut()
            && patience > 0
        {
            let is_gone =
                |(&peer, rank)| segment.departure(rank).load(Acquire) != 0 || has_ended(peer);
            if peers.iter().zip(0..).all(is_gone) {
                extent.is_kept = false;
                retired.pop_front();
            } else {
                retired.rotate_left(1);
                patience -= 1;
            }
        }
    }
}

impl MappedSegment {
    /// Every rank has joined it. Its maker gives the range that it took, and the peers that share it.
    pub fn confirm(&mut self, owned: Option<(Extent, Vec<Peer>)>) {
        (self.is_confirmed, self.memory.owned) = (true, owned);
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
        if self.is_confirmed && self.pool.process == std::process::id() {
            memory.segment.departure(self.rank).store(1, Release);
            if memory.owned.is_some() {
                self.pool.retired.borrow_mut().push_front(memory);
                self.pool.reclaim(|_| false);
            }
        }
    }
}
