//! The transports between nodes, and the progress thread that serves them while the application computes.
//!
//! They are behind one lock, which is free unless the thread takes a turn. It does so only for a transport that the
//! application has not polled for a while. It never touches the engine, nor a buffer that has not been lent to a card.

use super::list::AnyTransport;
use crate::sys::signal::{self, Nudge};
use crate::{Error, Result, sys};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinew_base::transport::{Loss, Reach, Transport, WorkerContext};
use sinew_core::Nanos;
use sinew_core::config::Lanes;
use sinew_core::engine::Inbox;
use sinew_core::route::Lane;
use sinew_rdma::Card;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

/// A transport on sockets is polled this many times after it was last of use. Then it is left to its events, so that
/// idle sockets cost shared memory nothing.
const HEAT: u32 = 256;

pub(super) struct Slot {
    pub transport: AnyTransport,
    lanes: Lanes,
    bypasses_kernel: bool,
    /// Whether it has had a peer or a caller.
    is_used: bool,
    /// How many more times it is polled.
    heat: u32,
    /// Whether the application has polled it since the thread last came by. A send alone does not listen to the peer.
    is_attended: bool,
}

#[derive(Default)]
pub(super) struct Slots {
    pub all: Vec<Slot>,
    /// The application sleeps on their descriptors itself.
    pub is_watched: bool,
    pub is_stopped: bool,
}

#[derive(Default)]
struct Common {
    slots: Mutex<Slots>,
    /// The thread has taken in something that the application should see.
    has_news: AtomicBool,
    /// Ends the thread's sleep.
    nudge: OnceLock<Nudge>,
}

pub(crate) struct Network {
    pub(super) context: Arc<WorkerContext>,
    common: Arc<Common>,
    thread: Option<JoinHandle<()>>,
    /// Whether any transport is to be polled at the next turn.
    pub is_hot: bool,
    /// Whether any transport on sockets is in use.
    pub(super) has_sockets: bool,
}

impl Network {
    pub fn open(context: &Arc<WorkerContext>, reach: Reach) -> Result<Network> {
        let slot = |transport: AnyTransport| Slot {
            lanes: transport.lanes(),
            bypasses_kernel: transport.bypasses_kernel(),
            transport,
            is_used: false,
            heat: 0,
            is_attended: false,
        };
        let all = Vec::from_iter(AnyTransport::open_all(context, reach)?.into_iter().map(slot));
        let (context, common) = (context.clone(), Arc::new(Common::default()));
        common.slots.lock().all = all;
        Ok(Network { context, common, thread: None, is_hot: false, has_sockets: false })
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> MutexGuard<'_, Slots> {
        self.common.slots.lock()
    }

    /// Gives each transport to `visit`, and collects what that returns.
    pub fn each<T>(&self, mut visit: impl FnMut(&mut dyn Transport) -> T) -> Vec<T> {
        self.lock().all.iter_mut().map(|slot| visit(&mut *slot.transport)).collect()
    }

    /// The same, for those that are in use.
    pub fn each_used(&self, mut visit: impl FnMut(&mut dyn Transport)) {
        for slot in self.lock().all.iter_mut().filter(|slot| slot.is_used) {
            visit(&mut *slot.transport);
        }
    }

    /// The transport of a lane, to ask it something.
    pub(super) fn get(&self, lane: Lane) -> Option<MappedMutexGuard<'_, AnyTransport>> {
        MutexGuard::try_map(self.lock(), |slots| Some(&mut slots.of(lane)?.transport)).ok()
    }

    /// The same, to have it do something. It is polled for a while after that.
    #[inline]
    pub(super) fn activate(&mut self, lane: Lane) -> Option<MappedMutexGuard<'_, AnyTransport>> {
        let mut slot =
            MutexGuard::try_map(self.common.slots.lock(), |slots| slots.of(lane)).ok()?;
        (slot.heat, self.is_hot) = (HEAT, true);
        self.has_sockets |= !slot.bypasses_kernel;
        if !std::mem::replace(&mut slot.is_used, true) {
            self.common.wake();
        }
        Some(MappedMutexGuard::map(slot, |slot| &mut slot.transport))
    }

    /// Gives `visit` the card with no search, and says whether it `is_polled`. A lane that is ready has been
    /// activated, and a card then stays so.
    #[inline(always)]
    pub(super) fn with_card(&self, is_polled: bool, visit: impl FnOnce(&mut Card) -> bool) -> bool {
        let mut slots = self.lock();
        let Some(Slot { transport: AnyTransport::Card(card), is_attended, .. }) =
            slots.all.first_mut()
        else {
            return false;
        };
        *is_attended |= is_polled;
        visit(card)
    }

    /// Makes sure of one more poll of each transport that is in use, or that the thread has news of.
    pub(super) fn warm(&mut self) {
        for slot in self.common.slots.lock().all.iter_mut().filter(|slot| slot.is_used) {
            (slot.heat, self.is_hot) = (slot.heat.max(1), true);
            self.has_sockets |= !slot.bypasses_kernel;
        }
    }

    pub(super) fn take_news(&mut self) {
        if self.common.has_news.load(Relaxed) && self.common.has_news.swap(false, Relaxed) {
            self.warm();
        }
    }

    #[inline]
    pub(super) fn needs_events(&self) -> bool {
        self.has_sockets
            && self.lock().all.iter().any(|slot| slot.heat > 0 && slot.transport.needs_events())
    }

    #[inline]
    pub(super) fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        self.is_hot = false;
        for slot in self.common.slots.lock().all.iter_mut().filter(|slot| slot.heat > 0) {
            slot.heat -= u32::from(!slot.bypasses_kernel);
            (slot.is_attended, self.is_hot) = (true, self.is_hot | (slot.heat > 0));
            slot.transport.poll(inbox, losses);
        }
    }

    /// Starts the progress thread, unless it runs.
    pub fn start_thread(&mut self) -> Result<()> {
        if self.thread.is_none() {
            let failed = |error| Error::system("start the network lanes", error);
            let _ = self.common.nudge.set(Nudge::new().map_err(failed)?);
            let (common, context) = (self.common.clone(), self.context.clone());
            let serve = move || common.serve(&context);
            self.thread = Some(signal::spawn("sinew-net", serve).map_err(failed)?);
        }
        Ok(())
    }
}

impl Slots {
    #[inline]
    fn of(&mut self, lane: Lane) -> Option<&mut Slot> {
        self.all.iter_mut().find(|slot| slot.lanes.intersects(lane.flags()))
    }
}

impl Common {
    fn wake(&self) {
        if let Some(nudge) = self.nudge.get() {
            nudge.give();
        }
    }

    /// The progress thread's whole life.
    fn serve(&self, context: &WorkerContext) {
        let tick = Nanos::millis(if context.is_oversubscribed() { 100 } else { 10 });
        let tick = tick.min(Nanos(context.settings.timeout().0 / 16));
        let Some(nudge) = self.nudge.get() else { return };
        loop {
            let (mut descriptors, mut sleep) = (vec![nudge.0.as_raw_fd()], Nanos::NEVER);
            nudge.take();
            let mut slots = self.slots.lock();
            let Slots { all, is_watched, is_stopped: false } = &mut *slots else { return };
            for slot in all {
                if !(std::mem::take(&mut slot.is_attended) || slot.is_used && *is_watched) {
                    if slot.transport.serve() {
                        slot.is_used = true;
                        if !self.has_news.swap(true, Relaxed) {
                            context.wake();
                        }
                    }
                    descriptors.extend(slot.transport.descriptors().iter().map(AsRawFd::as_raw_fd));
                    sleep = sleep.min(slot.transport.deadline() - sys::now());
                }
                if slot.is_used {
                    sleep = sleep.min(tick);
                }
            }
            drop(slots);
            // SAFETY: they stay open until their transports are dropped, which is after this thread has been joined.
            let borrow = |&descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) };
            let watch = |descriptor| PollFd::from_borrowed_fd(borrow(descriptor), PollFlags::IN);
            let timeout = Timespec::try_from(std::time::Duration::from_nanos(sleep.0)).ok();
            let _ = poll(&mut Vec::from_iter(descriptors.iter().map(watch)), timeout.as_ref());
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.lock().is_stopped = true;
        self.common.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
