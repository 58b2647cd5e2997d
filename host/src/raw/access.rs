//! A worker's one-sided access. Unless the memory can be mapped at once, it goes as packets until the
//! owner has said how else it is reached.

use super::worker::{Progress, RawWorker, Token, follow};
use crate::runtime::Driver;
use crate::runtime::access::RemoteRegion;
use sinew_core::Peer;
use sinew_core::access::{Access, Grant, Key, Rights};
use sinew_core::engine::{Ask, Completion, End};
use std::cell::RefCell;
use std::ptr::with_exposed_provenance_mut;
use std::rc::Rc;

/// Another worker's memory, which is addressed as it is there.
pub struct RemoteMemory {
    /// Its first byte there, and its offset in its file.
    base: u64,
    file_offset: u64,
    is_own: bool,
    region: RefCell<RemoteRegion>,
}

impl RemoteMemory {
    /// Whether accesses are this process's own loads and stores, unless a fence holds them back.
    pub fn is_direct(&self) -> bool {
        self.is_own || self.region.borrow().mapped.is_some()
    }

    /// Where an address of the owner's is in this process, if it is.
    pub fn locate(&self, address: u64) -> Option<*mut u8> {
        let region = self.region.borrow();
        let offset = address.checked_sub(self.base).filter(|&at| at < region.grant.length)?;
        if self.is_own {
            return Some(with_exposed_provenance_mut(address as usize));
        }
        Some(region.mapped.as_ref()?.base.wrapping_add(offset as usize))
    }
}

impl RawWorker {
    /// Whether it is known by now if [`RemoteMemory::locate`] finds anything.
    pub fn is_settled(&self, remote: &Rc<RemoteMemory>) -> bool {
        let is_awaited = self.described.borrow().contains_key(&(Rc::as_ptr(remote).addr() + 1));
        !is_awaited || remote.region.borrow().key.descriptor().is_none()
    }

    /// Takes an owner's answer. Nobody waits for that.
    #[cold]
    pub(super) fn take_description(&self, driver: &mut Driver, word: usize, answer: &Completion) {
        let Some(remote) = self.described.borrow_mut().remove(&word) else { return };
        if answer.end == End::Done {
            let region = &mut *remote.region.borrow_mut();
            let described = driver.described_region(region.key, remote.file_offset, answer);
            (region.mapped, region.window) = (described.mapped, described.window);
            region.mapped.take_if(|mapped| mapped.grant != region.grant);
        }
    }

    /// The memory that `owner` has exposed under `key`: its address, length and file offset there.
    ///
    /// # Safety
    /// If the worker is this one, the memory must be valid whenever it is accessed.
    pub unsafe fn attach(&self, owner: Peer, key: Key, place: [u64; 3]) -> Rc<RemoteMemory> {
        self.note_use(owner);
        let ([base, length, file_offset], is_own) = (place, owner == self.context.me);
        let driver = &mut *self.hold.enter();
        // Only memory with every right is mapped, and the owner checks the rights of other accesses.
        let grant = Grant { length, rights: Rights::all() };
        let mapped = if is_own { None } else { driver.map_region(owner, key, file_offset) };
        let mapped = mapped.filter(|region| region.grant == grant);
        let region =
            mapped.unwrap_or(RemoteRegion { key, grant, mapped: None, window: None }).into();
        let remote = Rc::new(RemoteMemory { base, file_offset, is_own, region });
        if !remote.is_direct() {
            let started = driver.engine.ask(owner, Ask::Describe(key));
            let word = Rc::as_ptr(&remote).addr() + 1;
            if follow(driver, started, word).is_none() {
                self.described.borrow_mut().insert(word, remote.clone());
            }
        }
        remote
    }

    /// Starts an access. A put or an update ends when its data has left, and a flush says when it is done.
    /// A word's earlier value is the outcome's tag.
    ///
    /// # Safety
    /// Its buffer must be valid until it has ended.
    #[inline(always)]
    pub unsafe fn access(
        &self,
        owner: Peer,
        to: &RemoteMemory,
        address: u64,
        access: Access,
        token: Token,
    ) -> Progress {
        let (region, offset) = (to.region.borrow(), address.wrapping_sub(to.base));
        let refusal = |denial| Completion::bare(End::Denied(denial));
        if access.needs().1 == 0 {
            return Some(Completion::DONE);
        } else if let Err(denial) = access.check(region.grant, to.base, offset) {
            return Some(refusal(denial));
        }
        let driver = &mut *self.hold.enter();
        // SAFETY: it has been checked, and the rest is the caller's contract.
        unsafe {
            let done = match to.is_own {
                _ if driver.engine.is_fenced(owner) => None,
                true => Some(Ok(access.apply(with_exposed_provenance_mut(address as usize)))),
                false => region.try_directly(offset, access),
            };
            if let Some(done) = done {
                return Some(done.map_or_else(refusal, |tag| Completion::new(End::Done, tag, 0)));
            }
            driver.disarm();
            let started =
                driver.engine.ask_through(owner, region.ask(offset, access), region.window);
            follow(driver, started, token.expose_provenance())
        }
    }
}
