//! The memory of a region, at its owner and at a neighbour that maps it.
//!
//! What Sinew allocates has one page in front of it in its file, for a [`RegionHeader`].

use super::arena::{Arena, Extent};
use crate::sys::mapping::{self, Mapping};
use crate::{Error, Result, sys};
use rustix::fs::{SeekFrom, seek};
use rustix::param::page_size;
use sinew_core::access::{Grant, RegionHeader, Rights};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

/// Memory that any number of workers may let their peers use.
pub struct Memory {
    /// Its first byte.
    pub base: *mut u8,
    /// Its length and rights.
    pub grant: Grant,
    /// That of all its keys.
    pub(crate) secret: u64,
    pub(crate) allocation: Option<Arc<Allocation>>,
}

/// The pages of a region that Sinew allocated.
pub(crate) struct Allocation {
    /// The header's page, and then the region.
    pages: Mapping,
    /// The region again, at the address that was asked for.
    fixed: Option<Mapping>,
    /// `None` unless the rights allow all that its holder could do.
    pub file: Option<Arc<OwnedFd>>,
    /// `None` if the file is this region's alone.
    extent: Option<Extent>,
    pub grant: Grant,
}

// SAFETY: it gives out no reference but to the header, which is atomic.
unsafe impl Sync for Allocation {}

fn header(pages: &Mapping) -> &RegionHeader {
    // SAFETY: a mapping is aligned and has a page, and any bytes are a valid header.
    unsafe { &*pages.base().cast() }
}

impl Memory {
    /// The caller's own.
    pub fn given(base: *mut u8, length: usize, rights: Rights) -> Result<Memory> {
        let secret = sys::random().map_err(|error| Error::system("draw a random key", error))?;
        let grant = Grant { length: length as u64, rights };
        Ok(Memory { base, grant, secret, allocation: None })
    }

    /// `length` zero bytes in a file of their own, which may be passed to any peer.
    pub(crate) fn allocate(length: usize, rights: Rights) -> Result<Memory> {
        Memory::allocated(length, rights, |size, grant| {
            mapping::afford(size)?;
            let (pages, file) = if rights == Rights::READ {
                mapping::publish("sinew-region", size)?
            } else {
                let file = mapping::create("sinew-region", size as u64)?;
                let is_shared = rights.contains(Rights::READ | Rights::WRITE);
                (Mapping::new(&file, 0, size)?, is_shared.then_some(file))
            };
            Ok(Allocation { pages, fixed: None, file: file.map(Arc::new), extent: None, grant })
        })
    }

    /// `length` zero bytes of an arena, at `place` if that is given.
    ///
    /// # Safety
    /// Whatever is mapped at `place` is replaced.
    pub unsafe fn allocate_in(
        arena: &Arc<Arena>,
        place: Option<*mut u8>,
        length: usize,
        rights: Rights,
    ) -> Result<Memory> {
        Memory::allocated(length, rights, |size, grant| {
            let extent = arena.take(size)?;
            let (file, start) = (&extent.file, extent.offset + page_size() as u64);
            // This comes first, or else the kernel could put the other mapping there.
            // SAFETY: the caller's contract.
            let fixed =
                place.map(|_| unsafe { Mapping::at(place, file, start, size - page_size(), true) });
            let (fixed, pages) = (fixed.transpose()?, Mapping::new(file, extent.offset, size)?);
            let file = (rights == Rights::all()).then(|| file.clone());
            Ok(Allocation { pages, fixed, file, extent: Some(extent), grant })
        })
    }

    fn allocated(
        length: usize,
        rights: Rights,
        allocate: impl FnOnce(usize, Grant) -> io::Result<Allocation>,
    ) -> Result<Memory> {
        let memory = Memory::given(std::ptr::null_mut(), length, rights)?;
        let failed = |error| Error::system(format!("allocate a region of {length} bytes"), error);
        let size = length.max(1).saturating_add(page_size());
        let made = allocate(size, memory.grant).map_err(failed)?;
        let base = made.fixed.as_ref().map(Mapping::base);
        let base = base.unwrap_or(made.pages.base().wrapping_add(page_size()));
        Ok(Memory { base, allocation: Some(made.into()), ..memory })
    }

    /// Where its header is in its file.
    pub fn file_offset(&self) -> u64 {
        let extent = self.allocation.as_ref().and_then(|allocation| allocation.extent.as_ref());
        extent.map_or(0, |extent| extent.offset)
    }
}

impl Allocation {
    pub fn header(&self) -> &RegionHeader {
        header(&self.pages)
    }

    pub fn has_own_file(&self) -> bool {
        self.extent.is_none()
    }

    /// Copies a writable region with its own file to a new file, which takes the old one's address and
    /// descriptor. Whoever has mapped the old one keeps that.
    pub fn move_to_new_file(&self) -> io::Result<()> {
        let (Some(file), None) = (&self.file, &self.extent) else { return Ok(()) };
        let (base, length) = (self.pages.base(), self.pages.len());
        let fresh = mapping::create("sinew-region", length as u64)?;
        let (copy, mut end) = (Mapping::new(&fresh, 0, length)?, page_size());
        // Pages that were never touched stay so.
        while let Ok(start) = seek(file, SeekFrom::Data(end as u64))
            && start < length as u64
        {
            let start = start as usize;
            end = (seek(file, SeekFrom::Hole(start as u64))? as usize).clamp(start + 1, length);
            // SAFETY: both mappings have `length` bytes, and nothing refers to either's.
            unsafe { copy.base().add(start).copy_from(base.add(start), end - start) };
        }
        // SAFETY: they replace our own mapping and descriptor, which are still released once each.
        unsafe {
            std::mem::forget(Mapping::at(Some(base), &fresh, 0, length, true)?);
            if libc::dup3(fresh.as_raw_fd(), file.as_raw_fd(), libc::O_CLOEXEC) < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}

/// A neighbour's region, mapped here.
pub(crate) struct MappedRegion {
    pages: Mapping,
    /// Its first byte.
    pub base: *mut u8,
    pub grant: Grant,
    /// Whether its owner has promised a process-wide barrier.
    pub is_light: bool,
}

impl MappedRegion {
    /// Maps the region whose header is at `offset`, if its keys have this `secret`.
    pub fn new(file: OwnedFd, offset: u64, secret: u64) -> Option<MappedRegion> {
        // SAFETY: no place is given.
        let map = |size, writable| unsafe { Mapping::at(None, &file, offset, size, writable) }.ok();
        let (grant, is_light) = header(&map(page_size(), false)?).describe(secret)?;
        let pages = map(page_size() + grant.length as usize, grant.rights != Rights::READ)?;
        Some(MappedRegion { base: pages.base().wrapping_add(page_size()), pages, grant, is_light })
    }

    #[inline(always)]
    pub fn header(&self) -> &RegionHeader {
        header(&self.pages)
    }
}
