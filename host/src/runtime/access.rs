//! One-sided access, for the Rust API and for `libucp`: exposing memory, and reaching a peer's.

use super::{Driver, full};
use crate::Result;
use crate::memory::{MappedRegion, Memory};
use crate::transport::shm::barrier;
use sinew_core::Peer;
use sinew_core::access::{Access, Denial, Grant, Key, Window};
use sinew_core::engine::{Ask, Completion};
use sinew_core::route::Lane;
use std::os::fd::AsRawFd;

/// A peer's region, and the ways to it besides packets.
pub(crate) struct RemoteRegion {
    pub key: Key,
    pub grant: Grant,
    pub mapped: Option<MappedRegion>,
    /// How our card reaches it.
    pub window: Option<Window>,
}

impl RemoteRegion {
    /// Does an access with this processor's loads and stores, if it can, and gives a word's earlier value.
    ///
    /// # Safety
    /// It must have passed [`Access::check`] against the region's grant.
    #[inline(always)]
    pub unsafe fn try_directly(&self, offset: u64, access: Access) -> Option<Result<u64, Denial>> {
        let mapped = self.mapped.as_ref()?;
        match mapped.header().check(self.key.secret()) {
            // SAFETY: the caller's contract, and all of the grant is mapped.
            Ok(true) => Some(Ok(unsafe { access.apply(mapped.base.add(offset as usize)) })),
            Ok(false) => None,
            Err(denial) => Some(Err(denial)),
        }
    }

    /// What the engine is asked for an access that cannot be done directly.
    #[inline(always)]
    pub fn ask(&self, offset: u64, access: Access) -> Ask {
        match access {
            Access::Put(data) => Ask::Put(self.key, offset, data),
            Access::Get(room) => Ask::Get(self.key, offset, room),
            Access::Update(update) => Ask::Update(self.key, offset, update),
            Access::Fetch(update) => Ask::Fetch(self.key, offset, update),
        }
    }
}

impl Driver {
    /// Lets peers that have the key use `memory`.
    ///
    /// # Safety
    /// It must be valid, and not be referred to, until [`Driver::withdraw`] or the driver's end.
    pub unsafe fn expose(&mut self, memory: &Memory) -> Result<Key> {
        // SAFETY: the caller's contract.
        let key = unsafe { self.engine.register(memory.base, memory.grant, memory.secret) };
        let key = key.map_err(full)?;
        let Some(pages) = &memory.allocation else { return Ok(key) };
        let Some(file) = &pages.file else { return Ok(key) };
        pages.header().open(memory.secret, memory.grant, barrier::is_available());
        self.lanes().shm.regions.insert(key, pages.clone());
        Ok(key.with_descriptor(Some(file.as_raw_fd())))
    }

    /// Makes a key stale, also for neighbours that have mapped its region.
    pub fn withdraw(&mut self, key: Key) {
        let key = key.with_descriptor(None);
        self.disarm();
        self.engine.deregister(key);
        self.engine.fabric().network.each(|transport| transport.withdraw(key));
        if let Some(pages) = self.lanes().shm.regions.remove(&key)
            && !self.is_forked()
        {
            pages.header().close(key.secret(), false);
        }
    }

    /// Maps a neighbour's region without its help, if the kernel allows that. Otherwise the owner must be
    /// sent an [`Ask::Describe`]. `offset` is the [`Memory::file_offset`] there.
    pub fn map_region(&mut self, owner: Peer, key: Key, offset: u64) -> Option<RemoteRegion> {
        self.disarm();
        let lanes = self.lanes();
        if lanes.route(owner).ok()? != Some(Lane::Shm) {
            return None;
        }
        let mapped = MappedRegion::new(lanes.shm.open_region(owner, key)?, offset, key.secret())?;
        Some(RemoteRegion { key, grant: mapped.grant, mapped: Some(mapped), window: None })
    }

    /// The region that its owner has described in `answer`.
    pub fn described_region(&mut self, key: Key, offset: u64, answer: &Completion) -> RemoteRegion {
        let grant = Grant::from_word(answer.tag);
        let file = self.lanes().shm.take_region(answer.peer, key);
        let mapped = file.and_then(|file| MappedRegion::new(file, offset, key.secret()));
        let mapped = mapped.filter(|mapped| mapped.grant == grant);
        RemoteRegion { key, grant, mapped, window: answer.window() }
    }
}
