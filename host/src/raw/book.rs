//! What a port has started or put off, and who is waiting for each.

use super::links::{Link, Links, State, UNREACHABLE};
use super::{Outcome, Progress, RemoteMemory, Token};
use crate::runtime::Driver;
use crate::runtime::active::INLINE;
use crate::{Error, Result};
use sinew_core::Context;
use sinew_core::Peer;
use sinew_core::access::Window;
use sinew_core::engine::{Ask, Completion, End, Fault, Mode};
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use std::borrow::Cow;
use std::rc::Rc;

/// How the payload of an active message travels.
#[derive(Clone, Copy, PartialEq)]
pub enum Carriage {
    /// As its length suggests.
    Auto,
    /// With its header.
    Eager,
    /// As a rendezvous descriptor.
    Rendezvous,
}

pub(super) enum Job<'a> {
    Send(u64, SendBuffer, Mode),
    Active(u16, Cow<'a, [u8]>, SendBuffer, Carriage),
    Access(Ask, Option<Window>),
    /// With `closes` it is the last thing on its endpoint.
    Flush {
        closes: bool,
    },
    Fence,
}

#[derive(Clone)]
pub(super) enum Waiter {
    Caller(Token),
    /// With how many accesses it covers.
    Flush(Token, Link, u64),
    /// The same, and all that is started later waits for it.
    Fence(Link, u64),
    Attach(Rc<RemoteMemory>),
}

impl Waiter {
    /// Null if it is not the caller.
    pub fn token(&self) -> Token {
        match *self {
            Waiter::Caller(token) | Waiter::Flush(token, ..) => token,
            _ => std::ptr::null_mut(),
        }
    }
}

/// A flush that waits for the sends before it to leave.
pub(super) struct Draining {
    pub link: Link,
    pub token: Token,
    pub unsent: Vec<Handle>,
    pub closes: bool,
}

#[derive(Default)]
pub(super) struct Book {
    pub links: Links,
    /// By the index of the engine's handle: the caller's token, or null for one of `others`.
    pub tokens: Vec<Token>,
    pub others: std::collections::HashMap<u32, Waiter>,
    pub draining: Vec<Draining>,
    /// The longest header and payload that travel together, within a node and between nodes.
    pub eager_below: [u64; 2],
}

impl Book {
    #[inline(always)]
    pub fn watch(&mut self, driver: &mut Driver, handle: Handle, waiter: Waiter) -> Progress {
        let ended = driver.engine.report(handle);
        if ended.is_none() {
            self.note(handle, waiter);
        }
        ended.map(Outcome::from)
    }

    #[inline(always)]
    fn note(&mut self, handle: Handle, waiter: Waiter) {
        let index = handle.index() as usize;
        match (self.tokens.get_mut(index), waiter) {
            (Some(place), Waiter::Caller(token)) => *place = token,
            (_, waiter) => self.enter(index, waiter),
        }
    }

    #[inline(never)]
    fn enter(&mut self, index: usize, waiter: Waiter) {
        self.tokens.resize(self.tokens.len().max(index + 1), std::ptr::null_mut());
        self.tokens[index] =
            if let Waiter::Caller(token) = waiter { token } else { std::ptr::null_mut() };
        if self.tokens[index].is_null() {
            self.others.insert(index as u32, waiter);
        }
    }

    /// Has an outcome that is known already reported in its turn, after all that has happened so far.
    #[inline(always)]
    pub fn report_later(&mut self, driver: &mut Driver, waiter: Waiter, outcome: Outcome) {
        driver.touch();
        let handle = driver.engine.report_ended(outcome.end, outcome.tag, outcome.length);
        self.note(handle.expect("there is memory for one more request"), waiter);
    }

    /// The token of an operation that is going to be reported.
    pub fn token_of(&self, handle: Handle) -> Token {
        let other = self.others.get(&handle.index());
        other.map_or(self.tokens[handle.index() as usize], Waiter::token)
    }

    /// Does what follows from the end of an operation, and gives the token to report.
    #[inline(never)]
    pub fn conclude(
        &mut self,
        driver: &mut Driver,
        waiter: Option<Waiter>,
        outcome: &mut Outcome,
        ended: &Completion,
    ) -> Token {
        match waiter {
            Some(Waiter::Caller(token)) => return token,
            Some(Waiter::Flush(token, link, covered)) => {
                let line = &mut self.links.lines[link.0];
                (line.flushed, outcome.end) =
                    (covered, line.unreported.take().unwrap_or(outcome.end));
                return token;
            }
            Some(Waiter::Fence(link, covered)) => {
                let line = &mut self.links.lines[link.0];
                (line.flushed, line.is_fenced) = (covered, false);
                if outcome.end != End::Done {
                    line.unreported.get_or_insert(outcome.end);
                }
                self.resume(driver, link);
            }
            Some(Waiter::Attach(remote)) => remote.settle(driver, ended),
            None => {}
        }
        std::ptr::null_mut()
    }

    /// # Safety
    /// The job's buffers must be valid until it has ended.
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        driver: &mut Driver,
        link: Link,
        job: Job<'_>,
        waiter: Waiter,
    ) -> Progress {
        let line = &mut self.links.lines[link.0];
        let (State::Open(peer), false) = (line.state, line.is_fenced) else {
            return self.put_off(driver, link, job, waiter);
        };
        driver.touch();
        let started = match job {
            Job::Send(tag, data, mode) => {
                driver.engine.send(peer, Context::ENDPOINT, tag, data, mode).ok()
            }
            Job::Active(id, header, payload, carriage) => {
                let eager_below = self.eager_below[usize::from(!line.is_near)];
                let is_whole = match carriage {
                    Carriage::Auto if payload.is_empty() => true,
                    Carriage::Auto => ((header.len() + payload.len()) as u64) < eager_below,
                    forced => forced == Carriage::Eager,
                };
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
            Job::Flush { closes } => return self.flush(driver, link, peer, waiter.token(), closes),
            Job::Fence => return self.fence(driver, link, peer),
        };
        self.follow(driver, peer, started, waiter)
    }

    /// Has `waiter` wait for an operation, or gives the reason why it could not be started.
    #[inline(always)]
    pub fn follow(
        &mut self,
        driver: &mut Driver,
        peer: Peer,
        started: Option<Handle>,
        waiter: Waiter,
    ) -> Progress {
        let ended = match started {
            Some(handle) => self.watch(driver, handle, waiter),
            None => Some(driver.engine.fault(peer).map_or(Outcome::NO_ROOM, Outcome::lost)),
        };
        ended.inspect(|outcome| self.log_failure(driver, peer, outcome.end))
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
            (State::Idle, Job::Flush { .. } | Job::Fence) => return Some(Outcome::DONE),
            (State::Idle, _) => self.links.call(driver, link),
            _ => {}
        }
        let kept = match job {
            Job::Active(id, header, payload, carriage) => {
                Job::Active(id, header.into_owned().into(), payload, carriage)
            }
            Job::Send(tag, data, mode) => Job::Send(tag, data, mode),
            Job::Access(ask, window) => Job::Access(ask, window),
            Job::Flush { closes } => Job::Flush { closes },
            Job::Fence => Job::Fence,
        };
        self.links.lines[link.0].waiting.push_back((kept, waiter));
        None
    }

    /// Starts what has waited for a connection or a fence, as far as the next fence.
    pub fn resume(&mut self, driver: &mut Driver, link: Link) {
        while let line = &mut self.links.lines[link.0]
            && !line.is_fenced
            && let Some((job, waiter)) = line.waiting.pop_front()
        {
            // SAFETY: the contract of the call that queued it.
            if let Some(outcome) = unsafe { self.begin(driver, link, job, waiter.clone()) } {
                self.report_later(driver, waiter, outcome);
            }
        }
    }

    /// Logs each peer's failure once, since C callers see only a status code.
    #[inline(always)]
    pub fn log_failure(&mut self, driver: &Driver, peer: Peer, end: End) {
        if let End::Lost(fault) = end {
            self.tell(driver, peer, fault);
        }
    }

    #[cold]
    fn tell(&mut self, driver: &Driver, peer: Peer, fault: Fault) {
        let line = self.links.by_peer.get(&peer).map(|link| &mut self.links.lines[link.0]);
        if line.is_none_or(|line| std::mem::replace(&mut line.is_failure_logged, true)) {
            return;
        }
        let story = match driver.lost(peer, fault) {
            Error::Disconnected { host, lane, story, .. } => {
                format!("the connection to {} ({host}, lane {lane}) {story}", driver.name(peer))
            }
            other => other.to_string(),
        };
        let log = &driver.context().log;
        if matches!(fault, Fault::Left | Fault::Closed) { log.info(story) } else { log.warn(story) }
    }
}

/// What [`Book::eager_below`] is without a threshold.
pub(super) const EAGER_BELOW: u64 = INLINE as u64;

/// `None` if it has left.
#[inline]
fn send_active(
    driver: &mut Driver,
    to: Peer,
    (id, header): (u16, &[u8]),
    payload: SendBuffer,
    is_whole: bool,
) -> Result<Option<Handle>> {
    if !is_whole {
        return driver.post_long(to, id, header, payload).map(Some);
    }
    driver.post_eager(to, id, header, payload)
}
