//! Flushing and fencing what a port has started, and taking it back.

use super::book::{Book, Draining, Job, Waiter};
use super::links::{Line, Link, State};
use super::port::{Outcome, Port, Progress, Token};
use crate::runtime::Driver;
use sinew_core::Peer;
use sinew_core::engine::{Ask, End};
use sinew_core::table::Handle;

/// Whether a flush has yet to wait for a send. After a close the worker may go, and the data with it.
fn is_awaited(driver: &Driver, send: Handle, closes: bool) -> bool {
    if closes { driver.engine.will_leave(send) } else { driver.engine.is_unsent(send) }
}

impl Book {
    /// Waits for the link's sends to leave, and then for its accesses to be done.
    pub(super) fn flush(
        &mut self,
        driver: &mut Driver,
        link: Link,
        peer: Peer,
        token: Token,
        closes: bool,
    ) -> Progress {
        let engine = &driver.engine;
        if closes || engine.has_backlog(peer) {
            let is_unsent = |&send: &_| {
                engine.counterpart(send) == Some(peer) && is_awaited(driver, send, closes)
            };
            let unsent = Vec::from_iter(engine.pending_reports().filter(is_unsent));
            if !unsent.is_empty() {
                self.draining.push(Draining { link, token, unsent, closes });
                return None;
            }
        }
        self.flush_accesses(driver, link, peer, token)
    }

    fn flush_accesses(
        &mut self,
        driver: &mut Driver,
        link: Link,
        peer: Peer,
        token: Token,
    ) -> Progress {
        let line = &mut self.links.lines[link.0];
        if line.flushed == line.asked {
            return Some(Outcome::bare(line.unreported.take().unwrap_or(End::Done)));
        }
        let (started, waiter) =
            (driver.engine.ask(peer, Ask::Flush).ok(), Waiter::Flush(token, link, line.asked));
        self.follow(driver, peer, started, waiter)
    }

    /// Whether any flush has no more sends to wait for.
    pub(super) fn has_drained(&self, driver: &Driver) -> bool {
        self.draining.iter().any(|flush| {
            flush.unsent.iter().rev().all(|&send| !is_awaited(driver, send, flush.closes))
        })
    }

    /// Goes on with the flushes whose sends have left.
    #[cold]
    pub(super) fn tend_flushes(&mut self, driver: &mut Driver) {
        for mut flush in std::mem::take(&mut self.draining) {
            while flush.unsent.pop_if(|send| !is_awaited(driver, *send, flush.closes)).is_some() {}
            let Draining { link, token, .. } = flush;
            let (State::Open(peer), true) =
                (self.links.lines[link.0].state, flush.unsent.is_empty())
            else {
                self.draining.push(flush);
                continue;
            };
            let lost = driver.engine.fault(peer).map(Outcome::lost);
            if let Some(outcome) = lost.or_else(|| self.flush_accesses(driver, link, peer, token)) {
                self.report_later(driver, Waiter::Caller(token), outcome);
            }
        }
    }

    /// Holds back all that is started on the link from now on, until what is under way there is done.
    pub(super) fn fence(&mut self, driver: &mut Driver, link: Link, peer: Peer) -> Progress {
        let line = &mut self.links.lines[link.0];
        let is_needed = line.flushed != line.asked || driver.engine.has_backlog(peer);
        if is_needed && let Ok(flush) = driver.engine.ask(peer, Ask::Flush) {
            line.is_fenced = true;
            // Without its table the engine sends nothing by `try_send`, which knows of no fence.
            driver.engine.forget_table(peer);
            let waiter = Waiter::Fence(link, line.asked);
            if let Some(outcome) = self.watch(driver, flush, waiter.clone()) {
                self.report_later(driver, waiter, outcome);
            }
        }
        None
    }
}

impl Line {
    fn is_flushed(&self, driver: &Driver) -> bool {
        let has_backlog =
            matches!(self.state, State::Open(peer) if driver.engine.has_backlog(peer));
        let is_held = self.is_fenced || !self.waiting.is_empty();
        self.asked == self.flushed && self.unreported.is_none() && !is_held && !has_backlog
    }
}

impl Port {
    /// Ends when all that was started on the link has left, and its accesses are done. A message whose
    /// protocol waits for its receive has left once it is announced; but if the flush `closes` an
    /// endpoint, a short one must have been taken.
    #[inline]
    pub fn flush(&self, link: Link, token: Token, closes: bool) -> Progress {
        sinew_core::direct::flush();
        // SAFETY: it has no buffer.
        unsafe { self.start(link, Job::Flush { closes }, Waiter::Caller(token)) }
    }

    /// Has later operations wait until the earlier ones are done.
    pub fn fence(&self) {
        for link in self.unflushed() {
            // SAFETY: it has no buffer.
            unsafe { self.start(link, Job::Fence, Waiter::Caller(std::ptr::null_mut())) };
        }
    }

    /// Whether the link's flush would end at once.
    pub fn is_flushed(&self, link: Link) -> bool {
        self.book.borrow().links.lines[link.0].is_flushed(&self.hold.enter())
    }

    /// The links whose flush would not.
    pub fn unflushed(&self) -> Vec<Link> {
        sinew_core::direct::flush();
        let (book, driver) = (self.book.borrow(), self.hold.enter());
        let lines = book.links.lines.iter().enumerate();
        lines.filter(|(_, line)| !line.is_flushed(&driver)).map(|(index, _)| Link(index)).collect()
    }

    /// Whether something short would go straight into the link's lane. If it has no connection, one is begun.
    pub fn is_clear(&self, link: Link) -> bool {
        let (driver, links) = (&mut *self.hold.enter(), &mut self.book.borrow_mut().links);
        match links.lines[link.0] {
            Line { state: State::Idle, .. } => {
                links.call(driver, link);
                false
            }
            Line { state: State::Open(peer), is_fenced, .. } => {
                !is_fenced && !driver.engine.has_backlog(peer)
            }
            // So that the operation is tried, and fails.
            Line { state, .. } => state == State::Unreachable,
        }
    }

    /// Cancels the link's operations whose tokens are `chosen`, without the peer's help. If the peer may
    /// be using the buffer of any, only the end of the connection stops it, and the others fail too.
    pub fn abort(&self, link: Link, chosen: impl Fn(Token) -> bool) {
        let (driver, book) = (&mut *self.hold.enter(), &mut *self.book.borrow_mut());
        let is_chosen = |token: Token| !token.is_null() && chosen(token);
        let drained =
            book.draining.extract_if(.., |flush| flush.link == link && is_chosen(flush.token));
        let mut cancelled = Vec::from_iter(drained.map(|flush| flush.token));
        book.links.lines[link.0].waiting.retain(|(_, waiter)| {
            let token = Some(waiter.token()).filter(|&token| is_chosen(token));
            cancelled.extend(token);
            token.is_none()
        });
        for token in cancelled {
            book.report_later(driver, Waiter::Caller(token), Outcome::bare(End::Cancelled));
        }
        let State::Open(peer) = book.links.lines[link.0].state else { return };
        let engine = &driver.engine;
        let started = Vec::from_iter(engine.pending_reports().filter(|&handle| {
            engine.counterpart(handle) == Some(peer) && is_chosen(book.token_of(handle))
        }));
        for &handle in &started {
            driver.cancel(handle);
        }
        if started.iter().any(|&handle| driver.engine.is_pending(handle)) {
            driver.cut(peer, false);
        }
    }
}

impl Drop for Port {
    /// Nothing will be reported any more, so no peer is waited for on behalf of an operation.
    fn drop(&mut self) {
        let mut driver = self.hold.enter();
        if driver.is_forked() {
            return;
        }
        let (engine, book) = (&driver.engine, self.book.borrow());
        let started = engine.pending_reports().filter(|&handle| !book.token_of(handle).is_null());
        let peers = std::collections::BTreeSet::from_iter(
            started.filter_map(|handle| engine.counterpart(handle)),
        );
        for peer in peers {
            driver.cut(peer, false);
        }
    }
}
