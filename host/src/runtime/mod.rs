//! A worker's [`Driver`]: its engine, all that is kept beside that, and how it makes progress.

pub(crate) mod access;
mod active;
mod agreement;
mod cell;
mod collectives;
mod counters;
mod handlers;
pub(crate) mod listeners;
mod members;
mod orphans;
mod outcome;
mod peers;
mod revoke;
mod stall;
pub(crate) mod stream;
mod wait;
mod wakers;
mod wakeup;

pub(crate) use cell::DriverRef;
pub use cell::{DriverCell, DriverGuard, Fits, Local, Shared};
pub use counters::Counters;
pub(crate) use members::Members;
pub(crate) use orphans::Request;
pub use outcome::Status;
pub(crate) use outcome::full;
pub(crate) use stall::{Stall, Subject};

use crate::coll::{Engine, Tasks};
use crate::transport::{Transports, WorkerContext};
use sinew_core::config;
use sinew_core::engine::{Completion, window_for};
use sinew_core::measure::UNMEASURED;
use sinew_core::memory::ReceiveBuffer;
use sinew_core::stall::TagLayout;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::wait::{LOOKS_FOR_REPLY, polls_per_pause};
use sinew_core::wire::ClosePacket;
use std::cell::RefCell;
use std::mem::take;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::{self, Arc};

#[doc(hidden)]
pub struct Driver {
    pub engine: Engine,
    pub context: Arc<WorkerContext>,
    orphans: Vec<orphans::Orphan>,
    /// Emptied lists for scopes to use again, so that a scope allocates nothing.
    pub spare_lists: Vec<Vec<Handle>>,
    pub tasks: Tasks,
    pub offloads: Rc<RefCell<sinew_rdma::offload::History>>,
    /// No team of this rank has had this context, or any above it.
    pub unused_context: u32,
    polls_per_pause: u32,
    cell: Option<NonNull<DriverCell>>,
    wakeup: wakeup::Wakeup,
    pub actives: handlers::ActiveMessages,
    listeners: listeners::Listeners,
    peers: peers::Peers,
    /// Whether a connection has ended since this was cleared.
    pub has_new_losses: bool,
    pub revocations: revoke::Revocations,
    agreements: agreement::Agreements,
    pub(crate) member_lists: members::MemberLists,
    /// The process that made it.
    process: u32,
    /// How the MPI above it packs its envelopes into tags, if that is known.
    pub tag_layout: Option<TagLayout>,
}

impl Driver {
    pub fn new(lanes: Transports) -> Driver {
        let context = lanes.context.clone();
        Driver {
            engine: Engine::new(context.me, lanes, window_for(context.size.ranks)),
            orphans: Vec::new(),
            spare_lists: Vec::new(),
            tasks: Tasks::default(),
            offloads: Rc::default(),
            unused_context: 2,
            polls_per_pause: polls_per_pause(context.is_oversubscribed()),
            cell: None,
            wakeup: Default::default(),
            actives: Default::default(),
            listeners: Default::default(),
            peers: Default::default(),
            has_new_losses: false,
            revocations: Default::default(),
            agreements: Default::default(),
            member_lists: Default::default(),
            process: std::process::id(),
            tag_layout: None,
            context,
        }
    }

    /// Its ranks turn out to outnumber its processors.
    pub fn set_oversubscribed(&mut self) {
        self.context.set_oversubscribed();
        self.polls_per_pause = polls_per_pause(true);
    }

    #[inline(always)]
    pub fn lanes(&mut self) -> &mut Transports {
        self.engine.fabric_mut()
    }

    /// Whether this is a forked child's copy, which shares the parent's rings and sockets, and lacks its threads.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    /// Returns whether anything happened.
    #[inline(always)]
    fn progress(&mut self) -> bool {
        let mut progressed = self.engine.progress();
        let lanes = self.engine.fabric();
        let has_chores = self.peers.have_work(lanes) | !self.revocations.is_empty();
        let has_chores = has_chores | !lanes.events.is_empty();
        progressed |= !self.tasks.is_idle() && self.tasks.advance(&mut self.engine);
        progressed |= (self.engine.has_active() | !self.actives.is_idle()) && self.run_callbacks();
        progressed |= has_chores && self.do_chores();
        if progressed {
            self.offer_credit_while_busy();
        }
        progressed
    }

    #[cold]
    fn do_chores(&mut self) -> bool {
        let events = take(&mut self.lanes().events);
        if !events.is_empty() {
            self.advance_handshakes(&events);
        }
        self.spread_revocations();
        self.advance_connections() | self.enforce_revocations() | !events.is_empty()
    }

    /// Receives a short message straight from its lane, unless a collective needs progress.
    #[inline(always)]
    fn try_receive(&mut self, pattern: &Pattern, room: ReceiveBuffer) -> Option<Completion> {
        self.disarm();
        let is_free = self.tasks.is_idle() && self.revocations.is_empty();
        if is_free { self.engine.try_receive(pattern, room) } else { None }
    }

    /// The same. If the caller `will_wait`, it looks for a packet for a moment.
    #[inline(always)]
    pub fn receive_soon(
        &mut self,
        pattern: &Pattern,
        room: ReceiveBuffer,
        will_wait: bool,
    ) -> Option<Completion> {
        let mut has_looked = !will_wait;
        loop {
            let ended = self.try_receive(pattern, room);
            if ended.is_some()
                || std::mem::replace(&mut has_looked, true)
                || !self.look_for_packet(room.len())
            {
                return ended;
            }
        }
    }

    /// Returns whether one has come.
    #[inline(never)]
    fn look_for_packet(&self, room: usize) -> bool {
        let lanes = self.engine.fabric();
        let is_free = self.polls_per_pause > 1 && self.tasks.is_idle() && self.engine.is_idle();
        is_free
            && room as u64 <= UNMEASURED
            && !lanes.network.is_hot
            && lanes.shm.has_packet_within(LOOKS_FOR_REPLY)
    }

    #[inline(always)]
    pub fn post_receive(&mut self, pattern: Pattern, room: ReceiveBuffer) -> crate::Result<Handle> {
        self.disarm();
        self.engine.receive(pattern, room).map_err(full)
    }

    pub fn cancel(&mut self, handle: Handle) {
        self.disarm();
        self.engine.cancel(handle);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // To the peers this is a death. One of them may still be copying, so the buffers stay.
            let Driver { orphans, tasks, actives, peers, .. } = self;
            return std::mem::forget((take(orphans), take(tasks), take(actives), take(peers)));
        }
        self.drop_callbacks();
        self.halt_collectives();
        self.close_peers();
        self.engine.close();
        let mut last = None;
        while let Some(handle) = self.engine.any_pending(last) {
            last = Some(handle);
            let ended = |driver: &mut Driver| (!driver.engine.is_pending(handle)).then_some(());
            self.wait_until(Subject::Operation(handle), ended, |_| None);
        }
        self.settle_ended();
        for peer in Vec::from_iter(self.peers.states.keys().copied()) {
            self.warn_of_unreported(peer);
        }
        let packet = ClosePacket { after_losing: self.peers.first_lost.get() };
        self.wait_until(Subject::Nothing, |it| it.lanes().leave(packet).then_some(()), |_| None);
        if self.context.settings.is_on(&config::STATS) {
            let (table, started) = (self.report_counters(), self.tasks.started);
            self.context.log.tell(format_args!("counters\n{table}collectives {started}"));
            let measured = self.report_measured(None);
            if !measured.rows.is_empty() {
                self.context.log.tell(format_args!("measured\n{measured}"));
            }
        }
    }
}
