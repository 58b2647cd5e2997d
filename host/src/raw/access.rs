//! A port's one-sided access. It goes as packets until the owner has said how else its memory is reached.

use super::Link;
use super::book::{Book, Job, Waiter};
use super::links::State;
use super::port::{Outcome, Port, Progress, Token};
use crate::Key;
use crate::api::worker::region::{PREAMBLE, Window};
use crate::runtime::Driver;
use crate::sys::mapping::Mapping;
use sinew_core::access::{self, Denial, Update};
use sinew_core::engine::{Ask, End};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use std::cell::{Cell, OnceCell};
use std::rc::Rc;

/// Another port's memory.
pub struct Far {
    link: Link,
    key: Key,
    /// Its first byte there, and its length.
    base: u64,
    length: u64,
    /// Its first byte here, once it is mapped.
    direct: Cell<Option<Window>>,
    mapping: OnceCell<Mapping>,
    window: Cell<Option<access::Window>>,
    is_settled: Cell<bool>,
}

/// What is done at an address.
#[derive(Clone, Copy)]
pub enum Reach {
    /// Writes.
    Put(SendBuffer),
    /// Reads.
    Get(ReceiveBuffer),
    /// Changes a word.
    Update(Update),
    /// The same, and its earlier value is the outcome's tag.
    Fetch(Update),
}

impl Far {
    /// Takes the owner's answer. Nobody waits for that.
    pub(super) fn attach(
        &self,
        driver: &mut Driver,
        book: &Book,
        answer: Outcome,
        window: Option<access::Window>,
    ) {
        self.is_settled.set(true);
        if let (End::Done, State::Open(peer)) = (answer.end, book.links.lines[self.link.0].state) {
            let file = driver.engine.fabric_mut().shm.take_region(peer, self.key);
            let mapping = file.and_then(|passed| {
                Mapping::new(passed.file, PREAMBLE as u64, self.length as usize).ok()
            });
            self.direct
                .set(mapping.map(|mapping| Window(self.mapping.get_or_init(|| mapping).base())));
            self.window.set(window);
        }
    }

    /// Whether it is known by now if [`Far::locate`] finds anything.
    pub fn is_settled(&self) -> bool {
        self.is_settled.get()
    }

    /// Whether accesses are this process's own loads and stores, unless a fence holds them back.
    pub fn is_direct(&self) -> bool {
        self.direct.get().is_some()
    }

    /// Where an address of the owner's is in this process, if it is.
    pub fn locate(&self, address: u64) -> Option<*mut u8> {
        let offset = address.checked_sub(self.base).filter(|&offset| offset < self.length)?;
        Some(self.direct.get()?.0.wrapping_add(offset as usize))
    }
}

impl Port {
    /// The id of a link's port.
    pub fn id_of(&self, link: Link) -> u64 {
        self.book.borrow().links.lines[link.0].id
    }

    /// The memory that the link's port has exposed under `key`, which there has that address and length.
    ///
    /// # Safety
    /// If the port is this one, the memory must be valid whenever it is accessed.
    pub unsafe fn attach(&self, link: Link, key: Key, base: u64, length: u64) -> Rc<Far> {
        let own = (self.id_of(link) == self.id)
            .then(|| Window(std::ptr::with_exposed_provenance_mut(base as usize)));
        let (mapping, window) = Default::default();
        let far = Rc::new(Far {
            link,
            key,
            base,
            length,
            direct: own.into(),
            mapping,
            window,
            is_settled: own.is_some().into(),
        });
        let job = Job::Access(Ask::Describe(key), None);
        // SAFETY: it has no buffer.
        if own.is_none() && unsafe { self.start(link, job, Waiter::Attach(far.clone())) }.is_some()
        {
            far.is_settled.set(true);
        }
        far
    }

    /// Starts an access. A put or an update ends when its data has left, and a flush says when it is done.
    ///
    /// # Safety
    /// As [`Port::send`].
    #[inline(always)]
    pub unsafe fn access(&self, far: &Far, address: u64, reach: Reach, token: Token) -> Progress {
        let (offset, refuse) =
            (address.wrapping_sub(far.base), |denial| Some(Outcome::bare(End::Denied(denial))));
        let length = match reach {
            Reach::Put(data) => data.len() as u64,
            Reach::Get(room) => room.len() as u64,
            Reach::Update(update) | Reach::Fetch(update)
                if !address.is_multiple_of(update.width()) =>
            {
                return refuse(Denial::Alignment);
            }
            Reach::Update(update) | Reach::Fetch(update) => update.width(),
        };
        match offset.checked_add(length) {
            _ if length == 0 => return Some(Outcome::DONE),
            Some(end) if end <= far.length => {}
            _ => return refuse(Denial::Bounds),
        }
        if let Some(window) =
            far.direct.get().filter(|_| !self.book.borrow().links.lines[far.link.0].is_fenced)
        {
            let (at, mut outcome) = (offset as usize, Outcome::DONE);
            // SAFETY: the bounds have been checked.
            unsafe {
                match reach {
                    Reach::Put(data) => _ = window.write(at, data),
                    Reach::Get(room) => window.read(at, room),
                    Reach::Update(update) | Reach::Fetch(update) => {
                        outcome.tag = window.update(at, update).unwrap_or(0)
                    }
                }
            }
            return Some(outcome);
        }
        let ask = match reach {
            Reach::Put(data) => Ask::Put(far.key, offset, data),
            Reach::Get(room) => Ask::Get(far.key, offset, room),
            Reach::Update(update) => Ask::Update(far.key, offset, update),
            Reach::Fetch(update) => Ask::Fetch(far.key, offset, update),
        };
        // SAFETY: the caller's contract.
        unsafe { self.start(far.link, Job::Access(ask, far.window.get()), Waiter::Caller(token)) }
    }
}
