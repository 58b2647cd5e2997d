//! A raw worker's tagged and active messages. Buffers must be valid until their operations have ended.

use super::worker::{Progress, RawWorker, Token, follow, listen_everywhere};
use crate::runtime::Handler;
use sinew_core::active::{Delivery, payload_pattern};
use sinew_core::engine::{Completion, End, Mode, Probed};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::wire::{Refusal, RendezvousDescriptor};
use sinew_core::{Context, Peer};

/// How the payload of an active message travels.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    /// As its length suggests.
    Auto,
    /// With its header.
    Eager,
    /// Once its handler asks for it.
    Rendezvous,
}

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

    /// Starts an active message. The header is copied.
    #[inline]
    pub fn send_active(
        &self,
        to: Peer,
        (id, header): (u16, &[u8]),
        payload: SendBuffer,
        protocol: Protocol,
        token: Token,
    ) -> Progress {
        self.note_use(to);
        let driver = &mut *self.hold.enter();
        let is_near =
            matches!(driver.engine.fabric().routes.get(to.index()), Some(Some(Lane::Shm)));
        let is_eager = match protocol {
            Protocol::Auto => {
                payload.is_empty()
                    || ((header.len() + payload.len()) as u64)
                        < self.eager_below[usize::from(!is_near)]
            }
            forced => forced == Protocol::Eager,
        };
        let started = match is_eager {
            true => driver.post_eager(to, id, header, payload),
            false => driver.post_long(to, id, header, payload).map(Some),
        };
        match started {
            Ok(Some(handle)) if driver.engine.holds(handle) => {
                follow(driver, Ok(handle), token.expose_provenance())
            }
            Ok(_) => Some(Completion::DONE),
            Err(_) => {
                let mut failed =
                    Completion::bare(driver.engine.fault(to).map_or(End::Aborted, End::Lost));
                failed.peer = to;
                driver.log_failure(&failed);
                Some(failed)
            }
        }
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
        let (engine, pattern) =
            (&mut self.hold.enter().engine, Pattern::new(Context::ENDPOINT, None, tag, mask));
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
        driver
            .engine
            .receive_claimed(message, room)
            .then(|| follow(driver, Ok(message), token.expose_provenance()))
    }

    /// Has `handler` called during [`RawWorker::progress`]. It may call the worker, and must see to it that a payload
    /// which waits is [fetched](RawWorker::fetch) or [refused](RawWorker::refuse).
    pub fn set_handler(&self, id: u16, handler: Option<impl Fn(Delivery<'_>) + 'static>) {
        let handler = handler.map(|handler| -> Handler {
            Box::new(move |delivery| {
                handler(delivery);
                true
            })
        });
        self.hold.enter().set_handler(id, handler);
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

    /// Lets its sender go without that.
    pub fn refuse(&self, from: Peer, payload: RendezvousDescriptor, why: Refusal) {
        self.hold.enter().refuse_payload(from, payload, why);
    }
}
