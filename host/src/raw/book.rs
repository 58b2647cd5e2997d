//! What a port has started or put off, and who is waiting for each.

use super::links::{Link, Links, State, UNREACHABLE};
use super::{Far, Outcome, Progress, Token};
use crate::driver::Driver;
use crate::driver::active::INLINE;
use crate::{Error, Result, data};
use sinew_core::access::Window;
use sinew_core::engine::{Ask, End, Fault, Mode};
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use sinew_core::{Context, Peer};
use std::borrow::Cow;
use std::collections::VecDeque;
use std::rc::Rc;

pub(super) enum Job<'a> {
    Send(u64, SendBuffer, Mode),
    /// With whether the payload must come with the header.
    Active(u16, Cow<'a, [u8]>, SendBuffer, bool),
    Access(Ask, Option<Window>),
    Flush,
    Fence,
}

#[derive(Clone)]
pub(super) enum Waiter {
    Caller(Token),
    /// With how many accesses it covers.
    Flush(Token, Link, u64),
    /// The same, and later ones wait for it.
    Fence(Link, u64),
    Attach(Rc<Far>),
}

#[derive(Default)]
pub(super) struct Book {
    pub links: Links,
    /// By the index of the engine's handle: the caller's token, or null for one of `others`.
    pub tokens: Vec<Token>,
    pub others: std::collections::HashMap<u32, Waiter>,
    /// What has ended without the engine.
    pub ended: VecDeque<(Waiter, Outcome)>,
}

impl Book {
    #[inline(always)]
    pub fn watch(&mut self, driver: &mut Driver, handle: Handle, waiter: Waiter) -> Progress {
        let ended = driver.engine.report(handle);
        if ended.is_none() {
            let index = handle.index() as usize;
            match (self.tokens.get_mut(index), waiter) {
                (Some(place), Waiter::Caller(token)) => *place = token,
                (_, waiter) => self.enter(index, waiter),
            }
        }
        ended.map(Outcome::from)
    }

    #[inline(never)]
    fn enter(&mut self, index: usize, waiter: Waiter) {
        self.tokens.resize(self.tokens.len().max(index + 1), std::ptr::null_mut());
        self.tokens[index] =
            if let Waiter::Caller(token) = waiter { token } else { std::ptr::null_mut() };
        self.tokens[index].is_null().then(|| self.others.insert(index as u32, waiter));
    }

    /// Does what follows from the end of an operation, and gives the token to report.
    #[inline(never)]
    pub fn conclude(
        &mut self,
        driver: &mut Driver,
        waiter: Option<Waiter>,
        outcome: Outcome,
        window: Option<Window>,
    ) -> Token {
        match waiter {
            Some(Waiter::Caller(token)) => return token,
            Some(Waiter::Flush(token, link, covered)) => {
                self.links.lines[link.0].flushed = covered;
                return token;
            }
            Some(Waiter::Fence(link, covered)) => {
                let line = &mut self.links.lines[link.0];
                (line.flushed, line.is_fenced) = (covered, false);
                self.resume(driver, link);
            }
            Some(Waiter::Attach(far)) => far.attach(driver, self, outcome, window),
            None => {}
        }
        std::ptr::null_mut()
    }

    #[cold]
    pub fn next_without_engine(&mut self, driver: &mut Driver) -> Option<(Token, Outcome)> {
        let (waiter, outcome) = self.ended.pop_front()?;
        Some((self.conclude(driver, Some(waiter), outcome, None), outcome))
    }

    /// # Safety
    /// The job's buffers must be valid until it has ended.
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        driver: &mut Driver,
        link: Link,
        job: Job<'_>,
        mut waiter: Waiter,
    ) -> Progress {
        let line = &mut self.links.lines[link.0];
        let is_held = line.is_fenced && matches!(job, Job::Access(..) | Job::Flush | Job::Fence);
        let (State::Open(peer), false) = (line.state, is_held) else {
            return self.put_off(driver, link, job, waiter);
        };
        driver.touch();
        let started = match job {
            Job::Send(tag, data, mode) => {
                driver.engine.send(peer, Context::ENDPOINT, tag, data, mode).ok()
            }
            Job::Active(id, header, payload, is_whole) => {
                match send_active(driver, peer, (id, &header), payload, is_whole) {
                    Ok(Some(handle)) if driver.engine.holds(handle) => Some(handle),
                    Ok(_) => return Some(Outcome::DONE),
                    Err(_) => None,
                }
            }
            Job::Access(ask, window) => {
                line.asked += u64::from(!matches!(ask, Ask::Describe(_)));
                driver.engine.ask_through(peer, ask, window).ok()
            }
            Job::Flush | Job::Fence if line.flushed == line.asked => return Some(Outcome::DONE),
            Job::Fence => {
                let started = driver.engine.ask(peer, Ask::Flush).ok();
                (line.is_fenced, waiter) = (
                    started.is_some_and(|flush| driver.engine.is_pending(flush)),
                    Waiter::Fence(link, line.asked),
                );
                started
            }
            Job::Flush => {
                if let Waiter::Caller(token) = waiter {
                    waiter = Waiter::Flush(token, link, line.asked);
                }
                driver.engine.ask(peer, Ask::Flush).ok()
            }
        };
        let lost = |driver: &Driver| {
            driver
                .engine
                .fault(peer)
                .map_or(Outcome::NO_ROOM, |fault| Outcome::bare(End::Lost(fault)))
        };
        let ended = started.map_or(Some(lost(driver)), |handle| self.watch(driver, handle, waiter));
        ended.inspect(|outcome| self.mourn(driver, peer, outcome.end))
    }

    #[cold]
    fn put_off(
        &mut self,
        driver: &mut Driver,
        link: Link,
        job: Job<'_>,
        waiter: Waiter,
    ) -> Progress {
        match (self.links.lines[link.0].state, &job) {
            (State::Unreachable, _) => return Some(UNREACHABLE),
            (State::Idle, Job::Flush | Job::Fence) => return Some(Outcome::DONE),
            (State::Idle, _) => self.links.call(driver, link),
            _ => {}
        }
        let kept = match job {
            Job::Active(id, header, payload, is_whole) => {
                Job::Active(id, header.into_owned().into(), payload, is_whole)
            }
            Job::Send(tag, data, mode) => Job::Send(tag, data, mode),
            Job::Access(ask, window) => Job::Access(ask, window),
            Job::Flush => Job::Flush,
            Job::Fence => Job::Fence,
        };
        self.links.lines[link.0].waiting.push_back((kept, waiter));
        None
    }

    /// Starts what has waited for a connection or a fence. What follows another fence waits again.
    pub fn resume(&mut self, driver: &mut Driver, link: Link) {
        for (job, waiter) in std::mem::take(&mut self.links.lines[link.0].waiting) {
            // SAFETY: the contract of the call that queued it.
            let ended = unsafe { self.begin(driver, link, job, waiter.clone()) };
            self.ended.extend(ended.map(|outcome| (waiter, outcome)));
        }
    }

    /// The caller gets only a code, so the story of a loss is logged, once.
    #[inline(always)]
    pub fn mourn(&mut self, driver: &Driver, peer: Peer, end: End) {
        if let End::Lost(fault) = end {
            self.tell(driver, peer, fault);
        }
    }

    #[cold]
    fn tell(&mut self, driver: &Driver, peer: Peer, fault: Fault) {
        let line = self.links.by_peer.get(&peer).map(|link| &mut self.links.lines[link.0]);
        if line.is_some_and(|line| !std::mem::replace(&mut line.is_mourned, true)) {
            let (log, story) = (&driver.site().log, driver.lost(peer, fault));
            if fault == Fault::Left { log.info(story) } else { log.warn(story) }
        }
    }
}

/// `None` if it has left.
#[inline]
fn send_active(
    driver: &mut Driver,
    to: Peer,
    (id, header): (u16, &[u8]),
    payload: SendBuffer,
    is_whole: bool,
) -> Result<Option<Handle>> {
    if !is_whole && !payload.is_empty() && header.len() + payload.len() >= INLINE {
        return driver.post_long(to, id, header, payload).map(Some);
    }
    if let Some(bytes) = payload.as_slice() {
        return driver.post_short(to, id, header, bytes);
    }
    let mut bytes = Vec::<u8>::new();
    bytes.try_reserve_exact(payload.len()).map_err(|_| Error::out_of_memory())?;
    // SAFETY: that many bytes are written before they are counted.
    unsafe {
        payload.deliver(data::spare(&mut bytes));
        bytes.set_len(payload.len());
    }
    driver.post_short(to, id, header, &bytes)
}
