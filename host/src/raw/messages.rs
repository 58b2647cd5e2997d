//! A raw worker's tagged messages. Buffers must be valid until their operations have ended.

use super::worker::{Progress, RawWorker, Token, follow};
use sinew_core::engine::{Completion, End, Mode, Probed};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};

/// What matches a tagged message from any peer.
#[inline(always)]
pub fn from_anyone(tag: u64, mask: u64) -> Pattern {
    Pattern::new(Context::ENDPOINT, None, tag, mask)
}

impl RawWorker {
    /// Sends a short message if it can leave at once.
    #[inline(always)]
    pub fn try_send(&self, to: Peer, tag: u64, data: &[u8]) -> bool {
        let driver = &mut *self.hold.enter();
        driver.disarm();
        driver.engine.try_send(to, Context::ENDPOINT, tag, data)
    }

    /// Starts a tagged send. If the caller `will_wait` for it, a lane may delay it to share a system call with those
    /// behind it. It then ends only in the progress that sends it.
    #[inline]
    pub fn send(
        &self,
        to: Peer,
        tag: u64,
        data: SendBuffer,
        mode: Mode,
        token: Token,
        will_wait: bool,
    ) -> Progress {
        self.note_use(to);
        let (driver, word) = (&mut *self.hold.enter(), token.expose_provenance());
        driver.disarm();
        driver.lanes().may_hold = will_wait;
        let started = driver.engine.send(to, Context::ENDPOINT, tag, data, mode);
        driver.lanes().may_hold = false;
        let ended = follow(driver, started, word)?;
        if driver.lanes().is_batching
            && will_wait
            && driver.engine.report_ended(ended, word).is_ok()
        {
            return None;
        }
        driver.lanes().release();
        Some(ended)
    }

    /// Starts a receive. If that has not ended, it gives the handle to cancel it by.
    #[inline(always)]
    pub fn receive(
        &self,
        pattern: Pattern,
        room: ReceiveBuffer,
        token: Token,
    ) -> Result<Completion, Handle> {
        let driver = &mut *self.hold.enter();
        driver.disarm();
        let Ok(handle) = driver.engine.receive(pattern, room) else {
            return Ok(Completion::bare(End::Aborted));
        };
        driver.engine.report(handle, token.expose_provenance()).ok_or(handle)
    }

    /// Receives a short message from anyone, if it is next in its lane.
    #[inline(always)]
    pub fn try_receive(
        &self,
        tag: u64,
        mask: u64,
        room: ReceiveBuffer,
        will_wait: bool,
    ) -> Option<Completion> {
        self.hold
            .enter()
            .receive_soon(&from_anyone(tag, mask), room, will_wait)
            .inspect(|_| self.idle.set(0))
    }

    /// The oldest message that matches. With `claim`, only the engine's `receive_claimed` can take it.
    pub fn probe(&self, pattern: Pattern, claim: bool) -> Option<Probed> {
        let engine = &mut self.driver().engine;
        let found = engine.probe(&pattern).filter(|found| !claim || engine.claim(found.handle));
        self.probing.set(found.is_none().then_some(pattern));
        found
    }
}
