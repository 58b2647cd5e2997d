//! A worker that others reach by its address alone, and whose operations end as their callers' words in a queue.

use super::access::RemoteMemory;
use super::notes;
use crate::api::builder::{Builder, Origin};
use crate::runtime::{Driver, DriverCell, Stall, Subject};
use crate::transport::{Loss, Reach, WorkerContext, tcp};
use crate::{Error, Result, launch};
use sinew_base::transport::JobSize;
use sinew_core::engine::{Completion, End, Fault, Flush};
use sinew_core::stall::TagLayout;
use sinew_core::table::{Full, Handle};
use sinew_core::tag::Pattern;
use sinew_core::wire::Address;
use sinew_core::{Nanos, Peer, config};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;

/// How many idle polls pass between checks of the clock, for the stall report.
const REVIEW_EVERY: u32 = 256;
/// How many operations that report lists.
const LISTED: usize = 3;

/// The caller's name for an operation: an aligned pointer.
pub type Token = *mut ();

/// An operation has ended at once, or its token will come from [`RawWorker::progress`].
pub type Progress = Option<Completion>;

/// It is for one thread at a time.
pub struct RawWorker {
    pub(super) hold: Rc<DriverCell>,
    pub(super) context: Arc<WorkerContext>,
    /// The regions that wait for their owners' answers, by the odd words of those requests.
    pub(super) described: RefCell<HashMap<usize, Rc<RemoteMemory>>>,
    /// The longest header and payload that travel together, within a node and between nodes.
    pub(super) eager_below: [u64; 2],
    /// The last probe of this wait that found nothing.
    pub(super) probing: Cell<Option<Pattern>>,
    is_used: Cell<bool>,
    lost_peer: OnceCell<Peer>,
    idle: Cell<u32>,
    stall: RefCell<Stall>,
    stall_limit: Nanos,
}

/// Has [`RawWorker::progress`] report an operation, unless it has ended or could not be started.
#[inline(always)]
pub(super) fn follow(driver: &mut Driver, started: Result<Handle, Full>, word: usize) -> Progress {
    let Ok(handle) = started else { return Some(Completion::bare(End::Aborted)) };
    driver.engine.report(handle, word).inspect(|ended| driver.log_failure(ended))
}

impl RawWorker {
    /// Opens its transports. `size` is that of its job, if the caller knows.
    pub fn open(
        builder: Builder,
        size: JobSize,
        tag_layout: Option<TagLayout>,
    ) -> Result<RawWorker> {
        let reach =
            if launch::is_mpi_on_one_node() { Reach::LoopbackFirst } else { Reach::Anywhere };
        RawWorker::new(builder, Origin::Address(size, launch::foreign_rank(), reach), tag_layout)
    }

    /// The same, for one of `ranks` that will each [learn](RawWorker::learn) every other's address.
    pub fn open_rank(builder: Builder, rank: u32, ranks: usize) -> Result<RawWorker> {
        let reach = if launch::is_spread(&builder.load()?) {
            Reach::Anywhere
        } else {
            Reach::LoopbackFirst
        };
        let size = JobSize { ranks, local_ranks: launch::ranks_on_node() };
        RawWorker::new(
            builder,
            Origin::Address(size, launch::foreign_rank().or(Some(rank)), reach),
            None,
        )
    }

    fn new(
        builder: Builder,
        origin: Origin<'_>,
        tag_layout: Option<TagLayout>,
    ) -> Result<RawWorker> {
        let mut driver = builder.driver(origin)?;
        let context = driver.engine.fabric().context.clone();
        notes::need_a_lane(&context)?;
        // A caller may come at any time, and must not find that nobody answers.
        driver.engine.fabric_mut().network.start_thread()?;
        (driver.tag_layout, driver.actives.is_manual) = (tag_layout, true);
        let threshold = |within_node| context.settings.thresholds(within_node).rendezvous;
        let (described, probing, is_used, lost_peer, idle, stall) = Default::default();
        Ok(RawWorker {
            hold: DriverCell::local(driver),
            eager_below: [true, false]
                .map(|near| threshold(near).unwrap_or(sinew_core::active::INLINE as u64)),
            stall_limit: context.settings.duration(&config::STALL_WARN),
            context,
            described,
            probing,
            is_used,
            lost_peer,
            idle,
            stall,
        })
    }

    /// Logs the version and the lanes, once in a process.
    pub fn introduce(&self, library: &str) {
        notes::introduce(&self.context, library);
    }

    /// What others reach it by. Whoever has these bytes may connect.
    pub fn address(&self) -> &[u8] {
        self.context.address_table().bytes_of(self.context.me)
    }

    /// The peer that has this address, with one more endpoint. Nothing is sent yet.
    pub fn learn(&self, address: &[u8]) -> Result<Peer> {
        let address = Address::parse(address).map_err(|_| {
            Error::Connect("the address is not of this version of Sinew; start every rank under the same `sinew exec`".into())
        })?;
        if address.header.network != self.context.own().header.network {
            listen_everywhere();
        }
        let driver = &mut *self.hold.enter();
        let learnt = self.context.connections(Peer::UNKNOWN).learn(address);
        let peer = learnt.map_err(|_| Error::out_of_memory())?;
        driver.retain(peer);
        Ok(peer)
    }

    /// Fails, with the reasons, if no lane leads to `peer`.
    pub fn need_lane(&self, peer: Peer) -> Result<()> {
        self.hold.enter().need_lane(peer)
    }

    /// There is one more endpoint to `peer`, so its number stays its own.
    pub fn retain(&self, peer: Peer) {
        self.hold.enter().retain(peer);
    }

    /// There is one fewer. The connection stays open.
    pub fn release(&self, peer: Peer) {
        self.hold.enter().release(peer);
    }

    /// A peer that has always been lost, to stand for one whose number is released.
    pub fn lost_peer(&self) -> Option<Peer> {
        if self.lost_peer.get().is_none() {
            let peer = self.context.connections(Peer::UNKNOWN).invite(self.context.own()).ok()?;
            self.retain(*self.lost_peer.get_or_init(|| peer));
            self.hold.enter().abort_for(Loss::ended(peer, None));
        }
        self.lost_peer.get().copied()
    }

    /// Connects, so that the peer's end is noticed even if nothing is sent.
    pub fn watch(&self, peer: Peer) {
        self.hold.enter().watch(peer);
    }

    /// What tells a peer's worker from every other.
    pub fn id_of(&self, peer: Peer) -> u64 {
        self.context.contact(peer).header.id.get()
    }

    /// This worker, as its own peer.
    pub fn me(&self) -> Peer {
        self.context.me
    }

    /// The name of a peer's lane.
    pub fn lane(&self, peer: Peer) -> &'static str {
        self.hold.enter().engine.fabric().name(peer)
    }

    /// Why a peer has been lost, if it has.
    pub fn fault(&self, peer: Peer) -> Option<Fault> {
        self.hold.enter().engine.fault(peer)
    }

    /// Tells `sinew exec`, once, that this process has turned to another.
    #[inline]
    pub(super) fn note_use(&self, peer: Peer) {
        if !self.is_used.get() && peer != self.context.me {
            self.is_used.set(true);
            notes::record_use();
        }
    }

    /// Does what it can without waiting. It runs the handlers of active messages, and gives `report` each operation
    /// that has ended since it was started, all in the order that they came about. Both may call the worker. Returns
    /// whether anything happened, and whether any peer has been lost.
    #[inline(always)]
    pub fn progress(&self, mut report: impl FnMut(Token, Completion)) -> (bool, bool) {
        let (mut driver, mut idle) = (self.hold.enter(), self.idle.get());
        let mut progressed = driver.spin(&mut idle);
        loop {
            if driver.engine.has_active() || !driver.actives.is_idle() {
                progressed |= driver.run_handlers();
            }
            let Some((word, ended)) = driver.engine.next_reported() else { break };
            driver.log_failure(&ended);
            progressed = true;
            if word % 2 == 1 {
                self.take_description(&mut driver, word, &ended);
                continue;
            }
            drop(driver);
            report(std::ptr::with_exposed_provenance_mut(word), ended);
            driver = self.hold.enter();
        }
        self.idle.set(if progressed { 0 } else { idle });
        if !progressed && idle.is_multiple_of(REVIEW_EVERY) {
            self.review(&driver, idle == REVIEW_EVERY);
        }
        (progressed, driver.has_new_losses && std::mem::take(&mut driver.has_new_losses))
    }

    /// Logs what the caller may be waiting for, once nothing has happened for `SINEW_STALL_WARN`.
    #[cold]
    fn review(&self, driver: &Driver, has_just_begun: bool) {
        if has_just_begun {
            self.stall.take();
            self.probing.take();
        }
        if self.stall.borrow_mut().is_due(self.stall_limit) {
            let operations =
                driver.engine.pending_reports().map(|(handle, _)| Subject::Operation(handle));
            let subjects = self.probing.get().map(Subject::Probe).into_iter().chain(operations);
            let stories = Vec::from_iter(
                subjects.filter_map(|subject| driver.describe(subject)).take(LISTED),
            );
            if !stories.is_empty() {
                driver.report_stall(&stories.join(". Another is for "));
            }
        }
    }

    /// Has [`RawWorker::progress`] report an operation that has ended already, in its turn.
    #[inline]
    pub fn report_later(&self, token: Token, ended: Completion) {
        let driver = &mut *self.hold.enter();
        driver.disarm();
        driver
            .engine
            .report_ended(ended, token.expose_provenance())
            .expect("there is memory for one more request");
    }

    /// Starts a flush of what has been started with `peer`.
    #[inline]
    pub fn flush(&self, peer: Peer, flush: Flush, token: Token) -> Progress {
        sinew_core::direct::flush();
        let driver = &mut *self.hold.enter();
        if driver.engine.is_flushed(peer, flush) {
            return Some(Completion::DONE);
        }
        driver.disarm();
        let started = driver.engine.flush(peer, flush);
        follow(driver, started, token.expose_provenance())
    }

    /// The peers whose flush would not end at once.
    pub fn unflushed(&self) -> Vec<Peer> {
        sinew_core::direct::flush();
        let engine = &self.hold.enter().engine;
        let peers = (0..engine.fabric().routes.len() as u32).map(Peer);
        peers.filter(|&peer| !engine.is_flushed(peer, Flush::Sends)).collect()
    }

    /// Whether one peer's would.
    pub fn is_flushed(&self, peer: Peer) -> bool {
        self.hold.enter().engine.is_flushed(peer, Flush::Sends)
    }

    /// Has later operations wait until the earlier ones are done.
    pub fn fence(&self) -> Result<()> {
        self.unflushed().into_iter().try_for_each(|peer| {
            let driver = &mut *self.hold.enter();
            driver.disarm();
            driver.engine.fence(peer).map_err(|_| Error::out_of_memory())
        })
    }

    /// Whether something short would go straight into the lane to `peer`.
    pub fn is_clear(&self, peer: Peer) -> bool {
        self.hold.enter().engine.is_clear(peer)
    }

    /// Cancels the operations with `peer` whose tokens are `chosen`, without its help. If it may be using the buffer of
    /// any, only the end of the connection stops it, and the others fail too.
    pub fn abort(&self, peer: Peer, chosen: impl Fn(Token) -> bool) {
        let driver = &mut *self.hold.enter();
        let started =
            Vec::from_iter(callers_operations(driver).filter(|one| one.1 == peer && chosen(one.2)));
        for &(handle, ..) in &started {
            driver.cancel(handle);
        }
        if started.iter().any(|&(handle, ..)| driver.engine.is_pending(handle)) {
            driver.abort(peer);
        }
    }

    /// As [`Worker::arm`](crate::Worker::arm).
    pub fn arm(&self) -> Result<bool> {
        let driver = &mut *self.hold.enter();
        let has_work = |driver: &Driver| {
            driver.engine.has_reported() || driver.engine.has_active() || driver.has_whole_message()
        };
        Ok(driver.arm()? && !driver.has_new_losses && !has_work(driver))
    }

    /// The descriptor to sleep on once it is armed.
    pub fn descriptor(&self) -> RawFd {
        self.context.poller.as_fd().as_raw_fd()
    }

    /// Makes that readable, if it has ever been armed. Any thread may call this at any time.
    pub fn wake(&self) {
        self.context.nudge.get().inspect(|nudge| nudge.give());
    }

    /// Ends the connections that the caller's operations are on. Nothing will be reported any more, so no peer is
    /// waited for on their behalf.
    pub fn abandon_operations(&self) {
        let driver = &mut *self.hold.enter();
        if !driver.is_forked() {
            for (_, peer, _) in Vec::from_iter(callers_operations(driver)) {
                driver.abort(peer);
            }
            // Collectives may keep the worker going.
            for (receive, _) in Vec::from_iter(driver.engine.pending_reports()) {
                driver.engine.retract(receive);
            }
        }
    }
}

/// Those that have yet to end, and have a peer.
fn callers_operations(driver: &Driver) -> impl Iterator<Item = (Handle, Peer, Token)> {
    driver.engine.pending_reports().filter(|pending| pending.1 % 2 == 0).filter_map(
        |(handle, word)| {
            Some((
                handle,
                driver.engine.counterpart(handle)?,
                std::ptr::with_exposed_provenance_mut(word),
            ))
        },
    )
}

#[cold]
pub(super) fn listen_everywhere() {
    if let Err(error) = tcp::listen_everywhere() {
        notes::warn(Error::system("listen for processes on other hosts", error));
    }
}
