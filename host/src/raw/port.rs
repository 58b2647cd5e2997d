//! A worker whose operations end as tokens in a queue.

use super::book::{Book, Carriage, EAGER_BELOW, Job, Waiter};
use super::links::{self, Link};
use super::{listen, notes};
use crate::api::job::Origin;
use crate::runtime::active::{Delivery, Handler, Payload, payload_pattern};
use crate::runtime::{Driver, Hold, Stall, Subject, TagLayout};
use crate::transport::WorkerContext;
use crate::{Builder, Result};
use sinew_core::engine::{Completion, End, Fault, Mode, Probed};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::wire::{self, Refusal};
use sinew_core::{Context, Nanos, Peer, config};
use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;

/// How many idle polls pass between looks at the clock, for the stall report.
const REVIEW_EVERY: u32 = 256;
/// How many operations that report lists.
const LISTED: usize = 3;

/// The caller's name for an operation. One that is null is never reported.
pub type Token = *mut ();

/// How an operation ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// Whether it went well.
    pub end: End,
    /// The message's tag, or a word's earlier value.
    pub tag: u64,
    /// The message's length as it was sent.
    pub length: u64,
}

impl Outcome {
    /// It went well, and has nothing to tell.
    pub const DONE: Outcome = Outcome::bare(End::Done);
    pub(super) const NO_ROOM: Outcome = Outcome::bare(End::Aborted);

    /// With nothing to tell but its end.
    pub const fn bare(end: End) -> Outcome {
        Outcome { end, tag: 0, length: 0 }
    }

    pub(super) const fn lost(fault: Fault) -> Outcome {
        Outcome::bare(End::Lost(fault))
    }
}

impl From<Completion> for Outcome {
    #[inline]
    fn from(Completion { end, tag, length, .. }: Completion) -> Outcome {
        Outcome { end, tag, length }
    }
}

/// An operation has ended at once, or its token will come from [`Port::progress`].
pub type Progress = Option<Outcome>;

/// A long payload of an active message, which waits at its sender.
#[derive(Clone, Copy)]
pub struct RendezvousDescriptor(Peer, wire::RendezvousDescriptor);

impl RendezvousDescriptor {
    /// Its bytes.
    pub fn length(&self) -> usize {
        self.1.length.get() as usize
    }
}

/// An active message.
pub struct Arrival<'a> {
    /// Whose it is.
    pub from: Link,
    /// Its header.
    pub header: &'a [u8],
    /// Its payload. A rendezvous descriptor must be [fetched](Port::fetch) or [refused](Port::refuse).
    pub payload: Result<&'a [u8], RendezvousDescriptor>,
}

/// A worker that others reach by its address alone. It is for one thread at a time.
pub struct Port {
    pub(super) book: Rc<RefCell<Book>>,
    pub(super) hold: Rc<Hold>,
    context: Arc<WorkerContext>,
    pub(super) door: u32,
    pub(super) id: u64,
    address: Vec<u8>,
    idle: Cell<u32>,
    stall: RefCell<Stall>,
    stall_limit: Nanos,
    /// The last probe of this wait that found nothing.
    probing: Cell<Option<Pattern>>,
    pub(super) may_have_losses: Cell<bool>,
}

impl Port {
    /// Opens its lanes and its door.
    pub fn open(builder: Builder, tag_layout: Option<TagLayout>) -> Result<Port> {
        let mut driver = builder.driver(Origin::Guest)?;
        let context = driver.engine.fabric().context.clone();
        notes::need_a_lane(&context)?;
        let (door, port) = listen::open(&mut driver)?;
        driver.tag_layout = tag_layout;
        driver.actives.is_manual = true;
        notes::introduce(&context, "libucp");
        let (id, address, mut book) =
            (context.own().header.id.get(), links::address(&driver, port), Book::default());
        let itself = book.links.of(id);
        book.links.open(&mut driver, itself, context.me);
        book.eager_below = [true, false].map(|within_node| {
            context.settings.thresholds(within_node).rendezvous.unwrap_or(EAGER_BELOW)
        });
        Ok(Port {
            book: Rc::new(book.into()),
            hold: Hold::local(driver),
            context: context.clone(),
            door,
            id,
            address,
            idle: Cell::new(0),
            stall: RefCell::default(),
            stall_limit: context.settings.duration(&config::STALL_WARN),
            probing: Cell::new(None),
            may_have_losses: Cell::new(false),
        })
    }

    /// What others reach it by. Whoever has these bytes may connect.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Does what it can without waiting. It runs the handlers of active messages, and gives `report` each
    /// operation that has ended since it was started, all in the order that they came about. Both may
    /// call the port. Returns whether anything happened.
    #[inline(always)]
    pub fn progress(&self, mut report: impl FnMut(Token, Outcome)) -> bool {
        let (mut driver, mut idle) = (self.hold.enter(), self.idle.get());
        let mut progressed = driver.spin(&mut idle);
        if driver.doors.has_news {
            self.tend(&mut driver);
        }
        loop {
            if driver.engine.has_active() || !driver.actives.is_idle() {
                progressed |= driver.run_handlers();
            }
            let mut book = self.book.borrow_mut();
            if !book.draining.is_empty() && !driver.engine.has_reported() {
                book.tend_flushes(&mut driver);
            }
            let Some((handle, ended)) = driver.engine.next_reported() else { break };
            book.log_failure(&driver, ended.peer, ended.end);
            let (mut token, mut outcome) = (book.tokens[handle.index() as usize], ended.into());
            if token.is_null() {
                let waiter = book.others.remove(&handle.index());
                token = book.conclude(&mut driver, waiter, &mut outcome, &ended);
            }
            drop((book, driver));
            if !token.is_null() {
                report(token, outcome);
            }
            (driver, progressed) = (self.hold.enter(), true);
        }
        self.idle.set(if progressed { 0 } else { idle });
        if !progressed && idle.is_multiple_of(REVIEW_EVERY) {
            self.review(&driver, idle == REVIEW_EVERY);
        }
        progressed
    }

    /// Logs what the caller may be waiting for, once nothing has happened for `SINEW_STALL_WARN`.
    #[cold]
    fn review(&self, driver: &Driver, has_just_begun: bool) {
        if has_just_begun {
            self.stall.take();
            self.probing.take();
        }
        if !self.stall.borrow_mut().is_due(self.stall_limit) {
            return;
        }
        let book = self.book.borrow();
        let calls = book.links.being_called();
        let calls = calls
            .map(|name| format!("{name} to accept a connection, which takes a call of its own"));
        let probe = self.probing.get().map(Subject::Probe);
        let subjects =
            probe.into_iter().chain(driver.engine.pending_reports().map(Subject::Operation));
        let stories = calls.chain(subjects.filter_map(|subject| driver.describe(subject)));
        let stories = Vec::from_iter(stories.take(LISTED));
        if !stories.is_empty() {
            driver.report_stall(&stories.join(". Another is for "));
        }
    }

    /// Whether any link may have failed since this was last asked.
    #[inline]
    pub fn may_have_losses(&self) -> bool {
        self.may_have_losses.get() && self.may_have_losses.take()
    }

    /// Has [`Port::progress`] report an operation that has ended already, in its turn.
    #[inline]
    pub fn report_later(&self, token: Token, outcome: Outcome) {
        self.book.borrow_mut().report_later(&mut self.hold.enter(), Waiter::Caller(token), outcome);
    }

    /// Sends a short message if it can leave at once.
    #[inline(always)]
    pub fn try_send(&self, to: Peer, tag: u64, data: &[u8]) -> bool {
        let driver = &mut *self.hold.enter();
        driver.touch();
        driver.engine.try_send(to, Context::ENDPOINT, tag, data)
    }

    /// # Safety
    /// The job's buffers must be valid until it has ended.
    #[inline(always)]
    pub(super) unsafe fn start(&self, link: Link, job: Job<'_>, waiter: Waiter) -> Progress {
        // SAFETY: the caller's contract.
        unsafe { self.book.borrow_mut().begin(&mut self.hold.enter(), link, job, waiter) }
    }

    /// Starts a tagged send.
    ///
    /// # Safety
    /// Here and below, buffers must be valid until the operation has ended.
    #[inline]
    pub unsafe fn send(
        &self,
        link: Link,
        tag: u64,
        data: SendBuffer,
        is_synchronous: bool,
        token: Token,
    ) -> Progress {
        let mode = if is_synchronous { Mode::Synchronous } else { Mode::Standard };
        // SAFETY: the caller's contract.
        unsafe { self.start(link, Job::Send(tag, data, mode), Waiter::Caller(token)) }
    }

    /// Starts an active message. The header is copied.
    ///
    /// # Safety
    /// As [`Port::send`].
    #[inline]
    pub unsafe fn send_active(
        &self,
        link: Link,
        (id, header): (u16, &[u8]),
        payload: SendBuffer,
        carriage: Carriage,
        token: Token,
    ) -> Progress {
        // SAFETY: the caller's contract.
        unsafe {
            self.start(
                link,
                Job::Active(id, header.into(), payload, carriage),
                Waiter::Caller(token),
            )
        }
    }

    #[inline(always)]
    fn post(&self, pattern: Pattern, room: ReceiveBuffer, token: Token) -> Result<Outcome, Handle> {
        let driver = &mut *self.hold.enter();
        let Ok(handle) = driver.post_receive(pattern, room) else { return Ok(Outcome::NO_ROOM) };
        self.book.borrow_mut().watch(driver, handle, Waiter::Caller(token)).ok_or(handle)
    }

    /// Starts a tagged receive from anyone. If that has not ended it gives what [`Port::cancel`] takes.
    ///
    /// # Safety
    /// As [`Port::send`].
    #[inline(always)]
    pub unsafe fn receive(
        &self,
        tag: u64,
        mask: u64,
        room: ReceiveBuffer,
        token: Token,
    ) -> Result<Outcome, Handle> {
        listen::expect_message(tag, mask);
        self.post(Pattern::new(Context::ENDPOINT, None, tag, mask), room, token)
    }

    /// Returns whether the receive had not been matched. Its token is then never reported.
    pub fn cancel(&self, receive: Handle) -> bool {
        self.hold.enter().engine.retract(receive)
    }

    /// The oldest message that matches. With `claim`, only [`Port::receive_claimed`] can take it.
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
    ///
    /// # Safety
    /// As [`Port::send`].
    pub unsafe fn receive_claimed(
        &self,
        message: Handle,
        room: ReceiveBuffer,
        token: Token,
    ) -> Option<Progress> {
        let driver = &mut *self.hold.enter();
        driver.touch();
        driver
            .engine
            .receive_claimed(message, room)
            .then(|| self.book.borrow_mut().watch(driver, message, Waiter::Caller(token)))
    }

    /// Has `handler` called during [`Port::progress`]. It may call the port.
    pub fn set_handler(&self, id: u16, handler: Option<impl Fn(Arrival<'_>) + 'static>) {
        let (context, book) = (self.context.clone(), self.book.clone());
        let wrap = |handler| -> Handler {
            Box::new(move |delivery| {
                deliver(&context, &book, delivery, &handler);
                true
            })
        };
        self.hold.enter().set_handler(id, handler.map(wrap));
    }

    /// Starts to receive a rendezvous descriptor.
    ///
    /// # Safety
    /// As [`Port::send`].
    pub unsafe fn fetch(
        &self,
        RendezvousDescriptor(from, descriptor): RendezvousDescriptor,
        room: ReceiveBuffer,
        token: Token,
    ) -> Progress {
        self.post(payload_pattern(from, descriptor), room, token).ok()
    }

    /// Lets a rendezvous descriptor's sender go without it.
    pub fn refuse(
        &self,
        RendezvousDescriptor(from, descriptor): RendezvousDescriptor,
        why: Refusal,
    ) {
        self.hold.enter().refuse_payload(from, descriptor, why);
    }

    /// As [`Worker::arm`](crate::Worker::arm).
    pub fn arm(&self) -> Result<bool> {
        let driver = &mut *self.hold.enter();
        Ok(driver.arm()?
            && !driver.doors.has_news
            && !driver.engine.has_reported()
            && !driver.engine.has_active()
            && !driver.has_whole_message()
            && !self.book.borrow().has_drained(driver))
    }

    /// The descriptor to sleep on once it is armed.
    pub fn descriptor(&self) -> RawFd {
        self.context.poller.as_fd().as_raw_fd()
    }

    /// Makes that readable, if it has ever been armed. Any thread may call this at any time.
    pub fn wake(&self) {
        self.context.nudge.get().inspect(|nudge| nudge.give());
    }
}

fn deliver(
    context: &WorkerContext,
    book: &RefCell<Book>,
    Delivery { from, header, payload, .. }: Delivery<'_>,
    handler: &impl Fn(Arrival<'_>),
) {
    let payload = match payload {
        Payload::Here(bytes) => Ok(bytes),
        Payload::Waiting(descriptor) => Err(RendezvousDescriptor(from, descriptor)),
    };
    // The message may have come before the outcome of our call has been taken.
    let known = book.borrow().links.by_peer.get(&from).copied();
    let from =
        known.unwrap_or_else(|| book.borrow_mut().links.of(context.contact(from).header.id.get()));
    handler(Arrival { from, header, payload });
}
