//! A raw worker's tagged and active messages. Buffers must be valid until their operations have ended.

use super::worker::{Progress, RawWorker, Token, follow, listen_everywhere};
use sinew_core::active::payload_pattern;
use sinew_core::engine::{Completion, End, Mode, Probed};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::wire::RendezvousDescriptor;
use sinew_core::{Context, Peer};

impl RawWorker {
    /// Sends a short message if it can leave at once.
    #[inline(always)]
    pub fn try_send(&self, to: Peer, tag: u64, data: &[u8]) -> bool {
        let driver = &mut *self.hold.enter();
        driver.disarm();
        driver.engine.try_send(to, Context::ENDPOINT, tag, data)
    }

    /// Starts a tagged send.
    #[inline]
    pub fn send(&self, to: Peer, tag: u64, data: SendBuffer, mode: Mode, token: Token) -> Progress {
        self.note_use(to);
        let driver = &mut *self.hold.enter();
        driver.disarm();
        let started = driver.engine.send(to, Context::ENDPOINT, tag, data, mode);
        follow(driver, started, token.expose_provenance())
    }

    #[inline(always)]
    fn post(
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
    pub fn try_receive(&self, tag: u64, mask: u64, room: ReceiveBuffer) -> Option<Completion> {
        let pattern = Pattern::new(Context::ENDPOINT, None, tag, mask);
        self.hold.enter().try_receive(&pattern, room).inspect(|_| self.idle.set(0))
    }

    /// Starts a tagged receive from anyone. If that has not ended it gives what [`RawWorker::cancel`] takes.
    #[inline(always)]
    pub fn receive(
        &self,
        tag: u64,
        mask: u64,
        room: ReceiveBuffer,
        token: Token,
    ) -> Result<Completion, Handle> {
        // MPICH's `MPI_Comm_accept`, and so its `MPI_Comm_spawn`, waits for a process whose address it does not have
        // yet. Its tag has 30 bits of its own, then the number 2, then zeros.
        if tag >> 30 == 2 && mask == u64::MAX {
            listen_everywhere();
        }
        self.post(Pattern::new(Context::ENDPOINT, None, tag, mask), room, token)
    }

    /// Returns whether the receive had not been matched. Its token is then never reported.
    pub fn cancel(&self, receive: Handle) -> bool {
        self.hold.enter().engine.retract(receive)
    }

    /// The oldest message that matches. With `claim`, only [`RawWorker::receive_claimed`] can take it.
    pub fn probe(&self, tag: u64, mask: u64, claim: bool) -> Option<Probed> {
        let pattern = Pattern::new(Context::ENDPOINT, None, tag, mask);
        let engine = &mut self.driver().engine;
        let found = engine.probe(&pattern).filter(|found| !claim || engine.claim(found.handle));
        self.probing.set(found.is_none().then_some(pattern));
        found
    }

    /// Whether a message that a probe has found is all here.
    pub fn has_arrived(&self, message: Handle) -> bool {
        self.hold.enter().engine.has_arrived(message)
    }

    /// Starts to receive a claimed message. `None` outside if it is not one.
    pub fn receive_claimed(
        &self,
        message: Handle,
        room: ReceiveBuffer,
        token: Token,
    ) -> Option<Progress> {
        let driver = &mut *self.hold.enter();
        driver.disarm();
        let is_claimed = driver.engine.receive_claimed(message, room);
        is_claimed.then(|| follow(driver, Ok(message), token.expose_provenance()))
    }

    /// Starts to receive a payload that waits at its sender.
    pub fn fetch(
        &self,
        from: Peer,
        payload: RendezvousDescriptor,
        room: ReceiveBuffer,
        token: Token,
    ) -> Progress {
        self.post(payload_pattern(from, payload), room, token).ok()
    }
}
