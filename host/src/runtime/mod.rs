//! One worker's engine, and how it waits.

pub(crate) mod access;
pub(crate) mod active;
mod alarm;
mod cell;
mod collectives;
mod counters;
mod eager;
pub(crate) mod listeners;
mod orphans;
mod peers;
mod revoke;
mod stall;
pub(crate) mod stream;
mod wakers;

pub(crate) use cell::{DriverCell, DriverGuard, DriverRef};
pub use cell::{Fits, Local, Shared};
pub use counters::Counters;
pub(crate) use counters::tally;
pub use stall::TagLayout;
pub(crate) use stall::{Stall, Subject};

use crate::coll::Tasks;
use crate::sys;
use crate::tables::Growing;
use crate::transport::{Lanes, WorkerContext};
use crate::{Error, Result, Status};
use sinew_core::engine::{Completion, End, Fault, window_for};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::wire::ClosePacket;
use sinew_core::{Nanos, Peer, config};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync;

/// How many empty polls pass between looks at the clock.
const POLLS: u32 = 128;
/// For this long a wait makes no system call.
const SPIN: Nanos = Nanos::micros(50);
/// For this long it offers its processor to others, but stays runnable.
const YIELD: Nanos = Nanos::millis(1);
/// The longest sleep. A waiter then reconsiders whether its wait can ever end.
const NAP: Nanos = Nanos::millis(100);

pub(crate) type Engine = sinew_core::engine::Engine<Lanes, Growing>;

pub(crate) struct Driver {
    pub engine: Engine,
    orphans: Vec<orphans::Orphan>,
    /// Emptied lists for scopes to use again, so that a scope allocates nothing.
    pub spare_lists: Vec<Vec<Handle>>,
    pub tasks: Tasks,
    /// No team of this rank has had this context, or any above it.
    pub unused_context: u32,
    /// The first peer whose loss has failed an operation.
    culprit: Cell<Option<Peer>>,
    polls: u32,
    hold: Option<NonNull<DriverCell>>,
    alarm: alarm::Alarm,
    pub actives: active::Actives,
    pub listeners: listeners::Listeners,
    endpoint_states: BTreeMap<Peer, peers::EndpointState>,
    /// The peers whose graceful close is under way.
    closing: Vec<Peer>,
    /// Whether any peer is on its way out, and how many losses there were when they were last tended.
    is_tending: bool,
    losses_seen: usize,
    /// Whether a connection has ended since this was cleared.
    pub has_new_losses: bool,
    /// By lane, of the peers that have gone.
    retired: BTreeMap<&'static str, Counters>,
    panics: u64,
    pub revocations: revoke::Revocations,
    /// The process that made it.
    process: u32,
    /// How many `Worker`s there are. Callbacks go with the last.
    pub workers: usize,
    /// How the MPI above it packs its envelopes into tags, if that is known.
    pub tag_layout: Option<TagLayout>,
}

impl Driver {
    pub fn new(lanes: Lanes) -> Driver {
        let context = &lanes.context;
        let window = window_for(context.size.ranks);
        let polls = if context.is_oversubscribed() { 1 } else { POLLS };
        let engine = Engine::new(context.me, lanes, window);
        Driver {
            engine,
            orphans: Vec::new(),
            spare_lists: Vec::new(),
            tasks: Tasks::default(),
            unused_context: 2,
            culprit: Cell::new(None),
            polls,
            hold: None,
            alarm: Default::default(),
            actives: Default::default(),
            listeners: Default::default(),
            endpoint_states: BTreeMap::new(),
            closing: Vec::new(),
            is_tending: false,
            has_new_losses: false,
            losses_seen: 0,
            retired: BTreeMap::new(),
            panics: 0,
            revocations: Default::default(),
            process: std::process::id(),
            workers: 0,
            tag_layout: None,
        }
    }

    /// Its ranks turn out to outnumber its processors.
    pub fn set_oversubscribed(&mut self) {
        self.context().set_oversubscribed();
        self.polls = 1;
    }

    pub fn context(&self) -> &WorkerContext {
        &self.engine.fabric().context
    }

    /// Whether this is a forked child's copy, which shares the parent's rings and sockets, and lacks its threads.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    /// Returns whether anything happened.
    #[inline(always)]
    fn progress(&mut self) -> bool {
        let progressed = self.engine.progress();
        if self.engine.has_stalled_sender() {
            self.lend_while_busy();
        }
        let lanes = self.engine.fabric();
        let has_chores = self.is_tending
            | !self.revocations.is_empty()
            | !lanes.events.is_empty()
            | (lanes.losses.len() != self.losses_seen);
        progressed
            | (!self.tasks.is_idle() && self.tasks.advance(&mut self.engine))
            | ((self.engine.has_active() | !self.actives.is_idle()) && self.run_callbacks())
            | (has_chores && self.do_chores())
    }

    #[cold]
    fn lend_while_busy(&mut self) {
        self.engine.lend_while_busy(sys::now());
    }

    #[cold]
    fn do_chores(&mut self) -> bool {
        let events = std::mem::take(&mut self.engine.fabric_mut().events);
        if !events.is_empty() {
            self.tend_listeners(&events);
        }
        self.tend_peers() | self.enforce_revocations() | !events.is_empty()
    }

    /// Makes what progress it can without waiting, and returns whether there was any.
    pub fn poll(&mut self) -> bool {
        self.disarm();
        self.engine.fabric_mut().release();
        let progressed = self.progress() || {
            self.engine.fabric_mut().poll_events_while_idle(false);
            self.reap_some();
            self.offer_credit(false);
            self.progress()
        };
        if progressed {
            self.engine.restart_wait();
        }
        progressed
    }

    /// Lets senders go on that are stalled on this worker, which has nothing to do. Returns how long
    /// it may sleep before it comes back to them.
    #[inline]
    fn offer_credit(&mut self, will_sleep: bool) -> Nanos {
        if self.engine.has_stalled_sender() {
            self.engine.lend(sys::now(), will_sleep)
        } else {
            Nanos::NEVER
        }
    }

    /// As [`Driver::poll`], for a caller that asks again at once. `idle` counts the calls that found nothing.
    #[inline(always)]
    pub fn spin(&mut self, idle: &mut u32) -> bool {
        self.disarm();
        if self.progress() {
            *idle = 0;
            return true;
        }
        *idle = idle.wrapping_add(1);
        (*idle % 8 == 1 || self.polls == 1).then(|| self.poll_while_idle(*idle));
        false
    }

    #[inline(never)]
    fn poll_while_idle(&mut self, idle: u32) {
        // A short wait on shared memory makes no system call.
        if idle > 4 * self.polls {
            self.engine.fabric_mut().poll_events_while_idle(true);
        } else {
            self.engine.fabric_mut().poll_events_if_due();
        }
        self.reap_some();
        if idle == 1 {
            self.engine.restart_wait();
        } else {
            self.offer_credit(false);
        }
        if self.polls == 1 && idle > 1 {
            std::thread::yield_now();
        }
    }

    /// Makes progress until `ready` has an answer. Before each sleep `stalled` may end the wait, by
    /// acting on the engine or with an answer.
    #[inline(always)]
    pub fn wait_until<T>(
        &mut self,
        subject: Subject,
        mut ready: impl FnMut(&mut Driver) -> Option<T>,
        mut stalled: impl FnMut(&mut Driver) -> Option<T>,
    ) -> T {
        self.disarm();
        self.engine.fabric_mut().release();
        let mut stall = Stall::default();
        loop {
            if let Some(answer) = ready(self) {
                return answer;
            }
            let (mut polls, mut since) = (self.polls, None);
            while !self.progress() {
                polls -= 1;
                if polls > 0 {
                    continue;
                }
                polls = self.polls;
                if self.pause(&mut since) {
                    if let Some(answer) = stalled(self).or_else(|| ready(self)) {
                        return answer;
                    }
                    if !stall.has_begun() {
                        self.engine.restart_wait();
                    }
                    stall.review(self, subject);
                    if self.sleep() {
                        break;
                    }
                }
            }
        }
    }

    /// [`Driver::wait_until`], for an answer that the engine has.
    #[inline(always)]
    pub fn wait<T>(
        &mut self,
        subject: Subject,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        stalled: impl FnMut(&mut Driver) -> Option<T>,
    ) -> T {
        self.wait_until(
            subject,
            #[inline(always)]
            |driver| ready(&mut driver.engine),
            stalled,
        )
    }

    /// Lets a little time pass. Returns whether the wait has been idle long enough to sleep.
    #[cold]
    fn pause(&mut self, since: &mut Option<Nanos>) -> bool {
        let now = sys::now();
        let idle = now - *since.get_or_insert(now);
        if idle >= YIELD {
            return true;
        }
        if (idle >= SPIN || self.context().is_oversubscribed())
            && !self.engine.fabric_mut().poll_events(Nanos(0))
        {
            std::thread::yield_now();
        }
        false
    }

    /// Sleeps until a peer has news, unless there turns out to be work. Returns whether there was.
    #[cold]
    fn sleep(&mut self) -> bool {
        self.reap();
        self.disarm();
        self.tasks.set_asleep(true);
        let longest = self.offer_credit(true).min(self.engine.fabric_mut().arm(true));
        let event_count = self.engine.fabric().event_count;
        // A collective that is about to sleep asks after its peer, and the answer may be at hand.
        let progressed = self.progress() || (!self.tasks.is_idle() && self.progress());
        // An event that those polls took will not end the sleep, and may have disarmed its source.
        if !progressed && self.engine.fabric().event_count == event_count {
            self.engine.fabric_mut().poll_events(longest.min(NAP));
        }
        self.engine.fabric_mut().disarm();
        self.tasks.set_asleep(false);
        progressed
    }

    #[inline(always)]
    pub fn post_receive(&mut self, pattern: Pattern, room: ReceiveBuffer) -> Result<Handle> {
        self.disarm();
        self.engine.receive(pattern, room).map_err(|_| Error::out_of_memory())
    }

    pub fn cancel(&mut self, handle: Handle) {
        self.disarm();
        self.engine.cancel(handle);
    }

    /// How an operation went, but for a message that was too long.
    #[inline]
    pub fn verdict(&self, completion: &Completion) -> Result<()> {
        match completion.end {
            End::Done => Ok(()),
            End::Lost(fault) => Err(self.lost(completion.peer, fault)),
            End::Denied(denial) => Err(Error::Denied(denial)),
            End::Aborted => Err(Error::Abandoned(
                "the sender's pack callback panicked, so the data is incomplete".into(),
            )),
            End::Unpacked => Err(Error::Abandoned(
                "the message went to a receive that was dropped, and that had unpacked it or was too short for it; cancel such a receive and wait for it instead".into(),
            )),
            End::Refused(why) => Err(Error::refused(self.context().role(completion.peer), completion.peer.index(), why)),
            _ => Err(Error::Cancelled),
        }
    }

    /// The outcome of an endpoint's send or receive.
    #[inline]
    pub fn status(&self, completion: &Completion) -> Result<Status> {
        let status = Status {
            source: completion.peer.index(),
            tag: completion.tag,
            bytes: completion.length as usize,
        };
        if completion.end == End::Done { Ok(status) } else { Err(self.failure(status, completion)) }
    }

    /// The error of a send or a receive that did not end well.
    #[cold]
    pub fn failure(&self, status: Status, completion: &Completion) -> Error {
        let truncated = Error::truncated(
            self.context().role(completion.peer),
            status.source,
            status.tag,
            status.bytes,
            completion.kept as usize,
        );
        self.verdict(completion)
            .err()
            .filter(|_| completion.end != End::Truncated)
            .unwrap_or(truncated)
    }

    /// The error for an operation that `peer`'s loss has ended.
    #[cold]
    pub fn lost(&self, peer: Peer, fault: Fault) -> Error {
        let lanes = self.engine.fabric();
        let loss = lanes.losses.iter().rfind(|loss| (loss.peer, loss.fault) == (peer, fault));
        if let Some(loss) = loss {
            loss.undelivered.set(false);
        }
        if !lanes.context.is_rank(peer) {
            return self.disconnected(peer, fault, loss.map(|loss| loss.detail.as_str()));
        }
        let culprit =
            if fault == Fault::Left { loss.and_then(|loss| loss.cause) } else { Some(peer) };
        self.culprit.set(self.culprit.get().or(culprit));
        let detail = match loss {
            Some(loss) => loss.detail.clone(),
            None if fault == Fault::Left => {
                "it ended its part in the job without taking part in this".into()
            }
            None => "see its own output for why".into(),
        };
        let (host, lane) = (lanes.context.contact(peer).host, lanes.name(peer));
        Error::peer_lost(peer.index(), host, lane, fault, detail)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // To the peers this is a death. One of them may still be copying, so the buffers stay.
            use std::mem::take;
            return std::mem::forget((
                take(&mut self.orphans),
                take(&mut self.tasks),
                take(&mut self.actives),
                take(&mut self.endpoint_states),
            ));
        }
        self.drop_callbacks();
        self.halt_collectives();
        self.close_peers();
        self.engine.close();
        let mut last = None;
        while let Some(handle) = self.engine.any_pending(last) {
            last = Some(handle);
            self.wait(
                Subject::Operation(handle),
                |engine| (!engine.is_pending(handle)).then_some(()),
                |_| None,
            );
        }
        self.settle_ended();
        Vec::from_iter(self.endpoint_states.keys().copied())
            .into_iter()
            .for_each(|peer| self.warn_of_unreported(peer));
        let close_packet = ClosePacket { after_losing: self.culprit.get() };
        self.wait(
            Subject::Nothing,
            |engine| engine.fabric_mut().leave(close_packet).then_some(()),
            |_| None,
        );
        if self.context().settings.is_on(&config::STATS) {
            let (table, started) = (self.report_counters(), self.tasks.started);
            self.context().log.tell(format_args!("counters\n{table}collectives {started}"));
        }
    }
}
