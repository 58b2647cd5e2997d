//! Active messages: how they are sent, and how their handlers are run.
//!
//! A short payload travels behind its header. A long one is a message of its own that waits at its
//! sender, so that it can go straight to where the handler wants it. It is announced before its header
//! is sent, so the handler can take or refuse it at once.

use super::Driver;
use crate::{Error, Result, memory};
use sinew_core::engine::{Active, End, Mode, Probed};
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::wire::{ActiveTag, Refusal, RendezvousDescriptor};
use sinew_core::{Context, Peer};
use std::collections::VecDeque;
use zerocopy::{FromBytes, IntoBytes};

/// A payload travels behind its header if the two together are shorter than this.
pub(crate) const INLINE: usize = 8 << 10;
/// How many handlers run before the lanes are polled again.
const BURST: usize = 64;

#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "a payload has come with its header, or waits at its sender")]
pub enum Payload<'a> {
    Here(&'a [u8]),
    Waiting(RendezvousDescriptor),
}

#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "these are the parts of an active message")]
pub struct Delivery<'a> {
    pub from: Peer,
    pub id: u16,
    pub header: &'a [u8],
    pub payload: Payload<'a>,
}

/// It returns whether it keeps a long payload for later. If not, one that it has not begun to receive is refused.
pub(crate) type Handler = Box<dyn FnMut(Delivery<'_>) -> bool>;
/// Given the driver, it may have a callback to run.
pub(crate) type Follower = Box<dyn FnMut(&mut Driver) -> Option<Box<dyn FnOnce()>>>;

#[derive(Default)]
enum Slot {
    #[default]
    Empty,
    Running,
    Ready(Handler),
}

/// A message that is being fetched, or is behind one of the same peer's.
struct Queued {
    from: Peer,
    tag: u64,
    length: usize,
    receive: Option<Handle>,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Actives {
    handlers: Vec<Slot>,
    /// Lent to the engine, except while a handler reads it.
    room: Vec<u8>,
    queued: VecDeque<Queued>,
    pub followers: VecDeque<Follower>,
    /// Callbacks do not run inside each other.
    running: bool,
    /// The sender of the message whose handler is running.
    pub delivering: Option<Peer>,
    /// Whether handlers run only in [`Driver::run_handlers`].
    pub is_manual: bool,
    outgoing: Vec<u8>,
    descriptors: u64,
}

impl Actives {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() & self.followers.is_empty()
    }

    pub fn involve(&self, peer: Peer) -> bool {
        self.queued.iter().any(|queued| queued.from == peer)
    }
}

/// What a queued message of `length` bytes counts as.
fn charge(length: usize) -> u64 {
    length.saturating_add(2 * size_of::<Queued>()) as u64
}

pub(crate) fn payload_pattern(from: Peer, descriptor: RendezvousDescriptor) -> Pattern {
    Pattern::new(Context::PAYLOAD, Some(from), descriptor.number.get(), u64::MAX)
}

impl Driver {
    pub fn set_handler(&mut self, id: u16, handler: Option<Handler>) {
        let actives = &mut self.actives;
        if actives.room.capacity() == 0 {
            actives.room.reserve_exact(INLINE);
            // SAFETY: it is left alone while the engine has it, and outlives the engine.
            self.engine.await_active(unsafe { memory::spare(&mut actives.room) });
        }
        actives
            .handlers
            .resize_with(actives.handlers.len().max(usize::from(id) + 1), Slot::default);
        let old = std::mem::replace(
            &mut actives.handlers[usize::from(id)],
            handler.map_or(Slot::Empty, Slot::Ready),
        );
        self.call_user(|| drop(old));
    }

    /// Drops the user's callbacks, which may hold shares in this very driver.
    pub fn drop_callbacks(&mut self) {
        let old = (
            std::mem::take(&mut self.actives.handlers),
            std::mem::take(&mut self.actives.followers),
        );
        self.call_user(|| drop(old));
    }

    /// Sends a header and what goes behind it. If that cannot leave at once it is copied, and the
    /// handle is of an operation that nobody need wait for.
    #[inline(always)]
    fn post_front(
        &mut self,
        to: Peer,
        tag: ActiveTag,
        header: &[u8],
        behind: &[u8],
    ) -> Result<Option<Handle>> {
        self.disarm();
        self.check_open(to)?;
        let whole = match (header, behind) {
            ([], only) | (only, []) => only,
            _ => {
                let outgoing = &mut self.actives.outgoing;
                outgoing.clear();
                outgoing.shrink_to(INLINE);
                outgoing
                    .try_reserve(header.len() + behind.len())
                    .map_err(|_| Error::out_of_memory())?;
                [header, behind].into_iter().for_each(|part| outgoing.extend_from_slice(part));
                outgoing
            }
        };
        if self.engine.try_send(to, Context::ACTIVE, tag.to_word(), whole) {
            return Ok(None);
        }
        let copy = memory::copy_of(whole)?;
        self.send_copy(to, Context::ACTIVE, tag.to_word(), copy, Mode::Standard).map(Some)
    }

    /// Sends bytes that the driver keeps until they have gone.
    pub fn send_copy(
        &mut self,
        to: Peer,
        context: Context,
        tag: u64,
        bytes: Vec<u8>,
        mode: Mode,
    ) -> Result<Handle> {
        // SAFETY: the vector is adopted, untouched, until the send has ended.
        let handle = self
            .engine
            .send(to, context, tag, unsafe { memory::source(&bytes) }, mode)
            .map_err(|_| Error::out_of_memory())?;
        self.adopt(handle, Box::new(bytes));
        Ok(handle)
    }

    #[inline(always)]
    pub fn post_short(
        &mut self,
        to: Peer,
        id: u16,
        header: &[u8],
        payload: &[u8],
    ) -> Result<Option<Handle>> {
        self.post_front(
            to,
            ActiveTag { id, header: header.len() as u64, is_rendezvous: false },
            header,
            payload,
        )
    }

    /// Starts the payload, whose handle it returns, and sends the header.
    pub fn post_long(
        &mut self,
        to: Peer,
        id: u16,
        header: &[u8],
        payload: SendBuffer,
    ) -> Result<Handle> {
        self.disarm();
        self.check_open(to)?;
        self.actives.descriptors += 1;
        let descriptor = RendezvousDescriptor {
            number: self.actives.descriptors.into(),
            length: (payload.len() as u64).into(),
        };
        let handle = self
            .engine
            .send(to, Context::PAYLOAD, descriptor.number.get(), payload, Mode::Synchronous)
            .map_err(|_| Error::out_of_memory())?;
        let tag = ActiveTag { id, header: header.len() as u64, is_rendezvous: true };
        if self.post_front(to, tag, header, descriptor.as_bytes()).is_err() {
            // The engine has the payload, so the failure has to be its operation's.
            self.engine.cancel(handle);
        }
        Ok(handle)
    }

    /// Tells the sender of a long payload that it will not be received, unless that has begun.
    pub fn refuse_payload(&mut self, from: Peer, descriptor: RendezvousDescriptor, why: Refusal) {
        self.disarm();
        self.engine.refuse(&payload_pattern(from, descriptor), why);
    }

    /// Returns whether any callback ran.
    #[inline(never)]
    pub(super) fn run_callbacks(&mut self) -> bool {
        !self.actives.is_manual && self.run_handlers()
    }

    /// Runs the callbacks that no reported completion is ahead of. Returns whether there were any.
    #[inline]
    pub fn run_handlers(&mut self) -> bool {
        if std::mem::replace(&mut self.actives.running, true) {
            return false;
        }
        let mut progressed = false;
        for _ in 0..BURST {
            let Some(active) = self.engine.next_active() else { break };
            self.take_active(active);
            progressed = true;
            // That may be the end of a receive which the handler has started.
            if self.engine.has_reported() {
                break;
            }
        }
        if !self.actives.is_idle() {
            progressed |= self.run_queued() | self.run_followers();
        }
        self.actives.running = false;
        progressed
    }

    /// Whether a queued message is ready for its handler.
    pub fn has_whole_message(&self) -> bool {
        let mut held_up = Vec::new();
        self.actives.queued.iter().any(|queued| {
            if queued.receive.is_some_and(|receive| self.engine.is_pending(receive)) {
                held_up.push(queued.from);
            }
            !held_up.contains(&queued.from)
        })
    }

    /// Counts `length` bytes of a queued message against its sender's limit. If they pass it, the
    /// connection is ended.
    fn hold_for(&mut self, from: Peer, length: usize) -> bool {
        let fits = self.engine.hold(from, charge(length));
        if !fits {
            self.cut_overrun(from);
        }
        fits
    }

    #[inline(always)]
    fn take_active(&mut self, active: Active) {
        match active {
            Active::Landed { source, tag, length, .. } => {
                // SAFETY: the engine has written that many bytes, and has the room again only after this use.
                let bytes =
                    unsafe { std::slice::from_raw_parts(self.actives.room.as_ptr(), length) };
                if !self.actives.involve(source) {
                    self.deliver(source, tag, bytes);
                } else if let Ok(bytes) = memory::copy_of(bytes)
                    && self.hold_for(source, length)
                {
                    let queued = Queued { from: source, tag, length, receive: None, bytes };
                    self.actives.queued.push_back(queued);
                } else {
                    self.endpoint_state(source).unhandled += 1;
                }
                // SAFETY: as in `set_handler`.
                self.engine.await_active(unsafe { memory::spare(&mut self.actives.room) });
            }
            Active::Claimed(Probed { source: from, tag, length, handle, .. }) => {
                let (mut bytes, length) = (Vec::<u8>::new(), length as usize);
                // Without room it ends as truncated, and is counted.
                if self.hold_for(from, length)
                    && (length < 1 << 30 || crate::sys::mapping::afford(length).is_ok())
                {
                    memory::make_room(&mut bytes, length);
                }
                // SAFETY: the vector is kept, untouched, until the receive has ended.
                self.engine.receive_claimed(handle, unsafe { memory::spare(&mut bytes) });
                let queued = Queued { from, tag, length, receive: Some(handle), bytes };
                if self.engine.is_pending(handle) || self.actives.involve(from) {
                    self.actives.queued.push_back(queued);
                } else {
                    self.deliver_queued(queued);
                }
            }
        }
    }

    fn run_queued(&mut self) -> bool {
        let (mut held_up, mut place, before) = (Vec::new(), 0, self.actives.queued.len());
        while let Some(&Queued { from, receive, .. }) = self.actives.queued.get(place)
            && !self.engine.has_reported()
        {
            if held_up.contains(&from)
                || receive.is_some_and(|receive| self.engine.is_pending(receive))
            {
                held_up.extend((!held_up.contains(&from)).then_some(from));
                place += 1;
            } else if let Some(queued) = self.actives.queued.remove(place) {
                self.deliver_queued(queued);
            }
        }
        self.actives.queued.len() != before
    }

    /// Its receive, if it has one, must have ended.
    fn deliver_queued(&mut self, Queued { from, tag, length, receive, bytes }: Queued) {
        self.engine.release(from, charge(length));
        let ended = receive.and_then(|receive| self.engine.take(receive));
        if ended.is_none_or(|completion| completion.end == End::Done) {
            // SAFETY: that many bytes have been written there.
            self.deliver(from, tag, unsafe { std::slice::from_raw_parts(bytes.as_ptr(), length) });
        } else {
            self.endpoint_state(from).unhandled += 1;
        }
    }

    fn run_followers(&mut self) -> bool {
        let mut progressed = false;
        for _ in 0..self.actives.followers.len() {
            let Some(mut follower) = self.actives.followers.pop_front() else { break };
            match follower(self) {
                None => self.actives.followers.push_back(follower),
                Some(callback) => {
                    progressed = true;
                    self.run_callback("a completion callback", || (callback(), drop(follower)).0);
                }
            }
        }
        progressed
    }

    #[inline(always)]
    fn run_callback(&mut self, what: &str, callback: impl FnOnce()) {
        if self.call_user(callback).is_none() {
            self.panics += 1;
            self.context().log.warn(format_args!("{what} panicked; the worker goes on"));
        }
    }

    #[inline(always)]
    fn deliver(&mut self, from: Peer, tag: u64, bytes: &[u8]) {
        let ActiveTag { id, header, is_rendezvous } = ActiveTag::from_word(tag);
        let parts =
            bytes.split_at_checked(header as usize).and_then(
                |(header, rest)| match is_rendezvous {
                    true => RendezvousDescriptor::read_from_bytes(rest)
                        .ok()
                        .map(|descriptor| (header, Payload::Waiting(descriptor))),
                    false => Some((header, Payload::Here(rest))),
                },
            );
        let slot = self
            .actives
            .handlers
            .get_mut(usize::from(id))
            .filter(|slot| parts.is_some() && matches!(slot, Slot::Ready(_)));
        let (Some(Slot::Ready(mut handler)), Some((header, payload))) =
            (slot.map(|slot| std::mem::replace(slot, Slot::Running)), parts)
        else {
            if let Some((_, Payload::Waiting(descriptor))) = parts {
                self.refuse_payload(from, descriptor, Refusal::UNHANDLED);
            }
            if tag != ActiveTag::REVOKE || !self.take_revocation(from, bytes) {
                self.endpoint_state(from).unhandled += 1;
            }
            return;
        };
        // The handler may drop the last endpoint, and the number must still be this peer's after that.
        self.actives.delivering = Some(from);
        let mut keeps = false;
        self.run_callback("an active message's handler", || {
            keeps = handler(Delivery { from, id, header, payload })
        });
        if let (Payload::Waiting(descriptor), false) = (payload, keeps) {
            self.refuse_payload(from, descriptor, Refusal::DECLINED);
        }
        self.actives.delivering = None;
        match self.actives.handlers.get_mut(usize::from(id)) {
            Some(slot @ Slot::Running) => *slot = Slot::Ready(handler),
            _ => _ = self.call_user(|| drop(handler)),
        }
    }
}
