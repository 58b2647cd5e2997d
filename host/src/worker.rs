//! One rank's engine, and how it waits.

use crate::Error;
use crate::coll::Tasks;
use crate::lane::{Lanes, Site};
use crate::sys;
use crate::tables::Growing;
use sinew_core::engine::{Fault, WINDOW};
use sinew_core::table::Handle;
use sinew_core::wire::Farewell;
use sinew_core::{Nanos, Peer};
use std::any::Any;
use std::cell::Cell;

/// How many empty polls pass between looks at the clock.
const POLLS: u32 = 128;
/// For this long a wait makes no system call.
const SPIN: Nanos = Nanos::micros(50);
/// For this long it offers its processor to others, but stays runnable.
const YIELD: Nanos = Nanos::millis(1);
/// The longest sleep. A waiter then reconsiders whether its wait can ever end.
const NAP: Nanos = Nanos::millis(100);

pub(crate) type Engine = sinew_core::engine::Engine<Lanes, Growing>;

pub(crate) struct Worker {
    pub engine: Engine,
    /// The buffers of requests that were dropped before they ended.
    orphans: Vec<(Handle, Box<dyn Any>)>,
    /// Emptied lists for scopes to use again, so that a scope allocates nothing.
    pub spare_lists: Vec<Vec<Handle>>,
    pub tasks: Tasks,
    /// No team of this rank has had this context, or any above it.
    pub unused_context: u32,
    /// The first peer whose loss has failed an operation.
    culprit: Cell<Option<Peer>>,
    polls: u32,
}

impl Worker {
    pub fn new(lanes: Lanes) -> Worker {
        let site = &lanes.site;
        // All senders together may have about 32 MiB waiting at one receiver.
        let window = ((32 << 20) / site.roster.len() as u32).clamp(32 << 10, WINDOW);
        let polls = if site.crowded { 1 } else { POLLS };
        let engine = Engine::new(site.me, lanes, window);
        Worker {
            engine,
            orphans: Vec::new(),
            spare_lists: Vec::new(),
            tasks: Tasks::default(),
            unused_context: 2,
            culprit: Cell::new(None),
            polls,
        }
    }

    pub fn site(&self) -> &Site {
        &self.engine.fabric().site
    }

    /// Returns whether anything happened.
    #[inline(always)]
    fn progress(&mut self) -> bool {
        self.engine.progress() | (!self.tasks.is_idle() && self.tasks.advance(&mut self.engine))
    }

    /// Makes what progress it can without waiting.
    pub fn poll(&mut self) {
        if !self.progress() {
            self.engine.fabric_mut().peek();
            self.progress();
        }
    }

    /// Makes progress until `ready` has an answer. Before each sleep `stalled` may end the wait, by
    /// acting on the engine or with an answer.
    #[inline(always)]
    pub fn wait_until<T>(
        &mut self,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
        mut stalled: impl FnMut(&mut Worker) -> Option<T>,
    ) -> T {
        self.engine.fabric_mut().release();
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
                    if self.sleep() {
                        break;
                    }
                }
            }
        }
    }

    /// [`Worker::wait_until`], for an answer that the engine has.
    #[inline(always)]
    pub fn wait<T>(
        &mut self,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        stalled: impl FnMut(&mut Worker) -> Option<T>,
    ) -> T {
        self.wait_until(
            #[inline(always)]
            |worker| ready(&mut worker.engine),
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
        if (idle >= SPIN || self.site().crowded) && !self.engine.fabric_mut().look(Nanos(0)) {
            std::thread::yield_now();
        }
        false
    }

    /// Sleeps until a peer has news, unless there turns out to be work. Returns whether there was.
    #[cold]
    fn sleep(&mut self) -> bool {
        self.reap();
        self.tasks.set_asleep(true);
        let longest = self.engine.fabric_mut().arm();
        // A collective that is about to sleep asks after its peer, and the answer may be at hand.
        let stirred = self.progress() || (!self.tasks.is_idle() && self.progress());
        if !stirred {
            self.engine.fabric_mut().look(longest.min(NAP));
        }
        self.engine.fabric_mut().disarm();
        self.tasks.set_asleep(false);
        stirred
    }

    /// Keeps `buffer` until the operation that uses it has ended.
    pub fn adopt(&mut self, handle: Handle, buffer: Box<dyn Any>) {
        self.engine.detach(handle);
        if self.orphans.len() == self.orphans.capacity() {
            self.reap();
            self.orphans.reserve(self.orphans.len());
        }
        self.orphans.push((handle, buffer));
    }

    fn reap(&mut self) {
        self.orphans.retain(|orphan| self.engine.is_pending(orphan.0));
    }

    /// The error for an operation that `peer`'s loss has ended.
    #[cold]
    pub fn lost(&self, peer: Peer, fault: Fault) -> Error {
        let lanes = self.engine.fabric();
        let loss = lanes.losses.iter().rfind(|loss| (loss.peer, loss.fault) == (peer, fault));
        let culprit =
            if fault == Fault::Left { loss.and_then(|loss| loss.cause) } else { Some(peer) };
        self.culprit.set(self.culprit.get().or(culprit));
        let detail = match loss {
            Some(loss) => loss.detail.clone(),
            None if fault == Fault::Left => "it closed its Job without taking part".into(),
            None => "see its own output for why".into(),
        };
        // The name of a culprit comes from a peer, so it may be nobody's.
        let known = peer.index() < lanes.site.roster.len();
        let (host, lane) = if known {
            (lanes.site.roster.get(peer).host, lanes.name(peer))
        } else {
            ("unknown", "none")
        };
        Error::PeerLost { rank: peer.index(), host: host.into(), lane, fault, detail }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // To the peers this is a death. One of them may still be copying, so the buffers stay.
            return std::mem::forget((
                std::mem::take(&mut self.orphans),
                std::mem::take(&mut self.tasks),
            ));
        }
        self.halt_collectives();
        self.engine.close();
        let mut last = None;
        while let Some(handle) = self.engine.any_pending(last) {
            last = Some(handle);
            self.wait(|engine| (!engine.is_pending(handle)).then_some(()), |_| None);
        }
        let farewell = Farewell { after_losing: self.culprit.get() };
        self.wait(|engine| engine.fabric_mut().say_farewell(farewell).then_some(()), |_| None);
    }
}
