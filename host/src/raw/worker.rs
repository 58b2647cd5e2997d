//! A worker that others reach by its address alone, and which reports each operation that ends by its caller's token.

use super::access::RemoteMemory;
use crate::api::builder::{Builder, Origin};
use crate::launch::{self, notes};
use crate::runtime::{Driver, DriverCell, DriverGuard, Stall, Subject, full};
use crate::transport::{Reach, WorkerContext, tcp};
use crate::{Error, Result};
use sinew_base::AddressTable;
use sinew_base::transport::JobSize;
use sinew_core::engine::{Completion, End};
use sinew_core::route::Lane;
use sinew_core::table::{Full, Handle};
use sinew_core::tag::Pattern;
use sinew_core::wire::Address;
use sinew_core::{Peer, config};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Once};

/// How many idle polls pass between checks of the clock, for the stall report.
const REVIEW_EVERY: u32 = 256;
/// How many operations that report lists.
const LISTED: usize = 3;
/// Up to this many peers that are joined at once get their numbers in the order of their ranks.
const NUMBERED_IN_ORDER: usize = 1024;

/// The caller's name for an operation: an aligned pointer.
pub type Token = *mut ();

/// An operation has ended at once, or its token will come from [`RawWorker::progress`].
pub type Progress = Option<Completion>;

/// It is for one thread at a time.
pub struct RawWorker {
    /// Collectives may share it, and keep it after the worker has gone.
    pub hold: Rc<DriverCell>,
    /// The driver's, for what any thread may do at any time.
    pub context: Arc<WorkerContext>,
    /// The regions that wait for their owners' answers, by the odd words of those requests.
    pub(super) described: RefCell<HashMap<usize, Rc<RemoteMemory>>>,
    /// The last probe of this wait that found nothing.
    pub(super) probing: Cell<Option<Pattern>>,
    is_used: Cell<bool>,
    pub(super) idle: Cell<u32>,
    stall: RefCell<Stall>,
}

/// Has [`RawWorker::progress`] report an operation, unless it has ended or could not be started.
#[inline(always)]
pub fn follow(driver: &mut Driver, started: Result<Handle, Full>, word: usize) -> Progress {
    let Ok(handle) = started else { return Some(Completion::bare(End::Aborted)) };
    driver.engine.report(handle, word).inspect(|ended| driver.log_failure(ended))
}

impl RawWorker {
    /// Opens its transports, for a job of that `size`, to stand in for a `library`. One that has each rank
    /// [join](RawWorker::join) the others gives a `rank`.
    pub fn open(
        builder: Builder,
        size: JobSize,
        rank: Option<u32>,
        library: &str,
    ) -> Result<RawWorker> {
        let is_spread = match rank {
            Some(_) => launch::is_spread(&builder.load()?),
            None => !launch::is_mpi_on_one_node(),
        };
        let reach = if is_spread { Reach::Anywhere } else { Reach::LoopbackFirst };
        let mut driver = builder.driver(Origin::Address(size, notes::rank().or(rank), reach))?;
        let context = driver.lanes().context.clone();
        announce_lanes(&context, library)?;
        // A peer may connect at any time, and must not find that nobody answers.
        driver.lanes().network.start_thread()?;
        driver.actives.is_manual = true;
        Ok(RawWorker::over(DriverCell::local(driver), context))
    }

    fn over(hold: Rc<DriverCell>, context: Arc<WorkerContext>) -> RawWorker {
        let (described, probing, is_used, idle, stall) = Default::default();
        RawWorker { hold, context, described, probing, is_used, idle, stall }
    }

    /// The same worker, for collectives. Only the first may call [`RawWorker::progress`].
    pub fn share(&self) -> RawWorker {
        RawWorker::over(self.hold.clone(), self.context.clone())
    }

    /// The peers that have these addresses, of which ours is at `rank`. All must have the same shared settings.
    pub fn join(&self, addresses: &[&[u8]], rank: u32) -> Result<Vec<Peer>> {
        let table = AddressTable::of(addresses.iter().copied())?;
        self.context.settings.require_shared(&table, Peer(rank))?;
        // The addresses say more than the launcher did: which processors each rank may use.
        if table.is_oversubscribed(Peer(rank)) {
            self.driver().set_oversubscribed();
        }
        let (mut order, mut peers) =
            (Vec::from_iter(table.peers()), vec![Peer::UNKNOWN; table.len()]);
        // Peers are listed by id, and in any other order each would move half of the list.
        if order.len() > NUMBERED_IN_ORDER {
            order.sort_by_cached_key(|&rank| table.get(rank).header.id.get());
        }
        for rank in order {
            peers[rank.index()] = self.learn(table.bytes_of(rank))?;
        }
        Ok(peers)
    }

    /// No other method may be called until the guard is dropped.
    #[inline(always)]
    pub fn driver(&self) -> DriverGuard<'_> {
        self.hold.enter()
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
        let learn = || self.context.connections(Peer::UNKNOWN).learn(address).map_err(full);
        let mut peer = learn()?;
        // The other side may have cut a connection that has been used, and then this starts a new one.
        if driver.lanes().lane(peer).is_some() {
            driver.poll_engine();
            driver.advance_connections();
            peer = learn()?;
        }
        driver.retain(peer);
        Ok(peer)
    }

    /// Tells `sinew exec`, once, that this process communicates with another.
    #[inline]
    pub fn note_use(&self, peer: Peer) {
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
        if self.stall.borrow_mut().is_due(self.context.settings.duration(&config::STALL_WARN)) {
            let operations = driver.engine.pending_reports().map(|it| Subject::Operation(it.0));
            let subjects = self.probing.get().map(Subject::Probe).into_iter().chain(operations);
            let stories: Vec<_> =
                subjects.flat_map(|it| driver.describe(it)).take(LISTED).collect();
            if !stories.is_empty() {
                driver.report_stall(&stories.join(". Another is for "));
            }
        }
    }
}

/// Logs the lanes, once in a process. Fails if the settings ask for cards and leave no lane at all: an MPI then uses a
/// layer of its own, where a peer that turns out to be unreachable would stop it.
fn announce_lanes(context: &WorkerContext, library: &str) -> Result<()> {
    static SAID: Once = Once::new();
    let is_allowed = |lane: Lane| context.settings.lanes().intersects(lane.flags());
    let is_open = |&lane: &Lane| match lane.is_card() {
        false => is_allowed(lane),
        true => context.own().header.card.lanes.get() & lane.flags().bits() != 0,
    };
    let lanes = Lane::by_preference(context.address_table().len()).into_iter();
    let open = Vec::from_iter(lanes.filter(is_open).map(Lane::name)).join(", ");
    if open.is_empty() && Lane::by_preference(2).into_iter().any(is_allowed) {
        let (tls, card) = (context.settings.entry(&config::TLS), context.unopened.lock().1.clone());
        let why = card.unwrap_or("`sinew info` lists them".into());
        return Err(Error::Connect(format!("{tls} allows no lane that this machine has; {why}")));
    }
    let line = format!("Sinew {} stands in for {library}; lanes {open}", env!("CARGO_PKG_VERSION"));
    SAID.call_once(|| context.log.info(line));
    Ok(())
}

/// Lets processes on other hosts connect from now on.
#[cold]
pub fn listen_everywhere() {
    if let Err(error) = tcp::listen_everywhere() {
        notes::warn(Error::system("listen for processes on other hosts", error));
    }
}
