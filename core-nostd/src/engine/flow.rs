//! What an engine holds for each peer: loans to a sender that is stalled, and the limit on one that
//! is not trusted.
//!
//! A sender that is out of credit announces its messages and waits for their receives. If its receiver
//! is waiting too, perhaps for something that the sender has yet to do, neither would ever go on. So a
//! receiver with nothing to complete takes such messages before their receives, and doubles the
//! sender's window whenever that is full. How much it may hold is in proportion to how long it has
//! waited, so one that is merely slow still holds its senders back.
//!
//! A receiver may also be kept busy by others until that sender has got ahead. So one that takes none of
//! a stalled sender's messages lends too, but only as much as the square root of that time.

use super::request::{Marks, Request, Stage};
use super::state::{State, charge};
use super::{Engine, Fabric, Fault};
use crate::table::{CHUNK, Storage};
use crate::wire::{Credit, Done, Flags, Pull};
use crate::{Nanos, Peer};

/// A message up to this long may be taken before its receive, even if its protocol is a rendezvous.
/// It is above the eager limits of the MPIs, whose programs count on those.
pub(super) const LONGEST_EARLY: u64 = 256 << 10;
/// What a request that is made for a peer counts as.
pub(super) const RECORD: u64 = CHUNK as u64;
/// No shorter wait earns a loan. It is also the most that the time between two polls counts for.
const MOMENT: Nanos = Nanos::millis(1);
/// How long a wait must last for each byte that is held: about 4 ms for a MiB.
const NANOS_PER_BYTE: u64 = 4;
/// Time spent probing counts this many times less, as a prober may have other work to go on with.
const PROBING: u64 = 100;

/// How long a sender must be passed over for a loan that brings what is held to a MiB. Twice as much
/// takes four times as long: 64 MiB take 7 minutes.
const NEGLECT: Nanos = Nanos::millis(100);

/// How long the engine's owner has been waiting with nothing to complete.
#[derive(Clone, Copy, Default)]
pub(super) struct Idle {
    waited: Nanos,
    /// When it was last counted, and whether the owner then went to sleep.
    last: Option<(Nanos, bool)>,
    pub has_probed: bool,
}

impl Idle {
    fn count(&mut self, now: Nanos, will_sleep: bool) -> Nanos {
        let more = match self.last.replace((now, will_sleep)) {
            None => Nanos(0),
            Some((then, true)) => now - then,
            Some((then, false)) if self.has_probed => Nanos((now - then).min(MOMENT).0 / PROBING),
            Some((then, false)) => (now - then).min(MOMENT),
        };
        (self.waited, self.has_probed) = (self.waited + more, false);
        self.waited
    }
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Whether any sender waits for a receive that [`Engine::lend`] could spare it.
    #[inline]
    pub fn has_stalled_sender(&self) -> bool {
        !self.state.stalled.is_empty()
    }

    /// The owner has had something to do, so any wait of its starts anew.
    #[inline]
    pub fn restart_wait(&mut self) {
        self.state.idle = Idle::default();
    }

    /// Call it while waiting with nothing to complete. It lets stalled senders go on, as far as the
    /// length of the wait allows, and returns how long to sleep at most before the next call.
    pub fn lend(&mut self, now: Nanos, will_sleep: bool) -> Nanos {
        let waited = self.state.idle.count(now, will_sleep);
        let sleep = self.lend_after(now, waited);
        if sleep == Nanos::NEVER {
            self.state.idle.last = None;
        }
        sleep
    }

    /// The same, for an owner that may have other things to do.
    pub fn lend_while_busy(&mut self, now: Nanos) {
        self.lend_after(now, Nanos(0));
    }

    fn lend_after(&mut self, now: Nanos, waited: Nanos) -> Nanos {
        while let Some(index) = self.state.stalled.first() {
            let Request { peer, length, .. } = self.state.requests[index];
            let Some(state) = self.state.peers.get_mut(peer) else { break };
            state.neglected_since = state.neglected_since.min(now);
            let window = u64::from(self.state.window).max(1) << state.doublings;
            let needed = charge(length) as u64;
            let is_full = state.held + state.owed + needed > window;
            let earned = Nanos((self.state.held + needed).saturating_mul(NANOS_PER_BYTE));
            let patience = if is_full { earned.max(MOMENT) } else { MOMENT };
            let mebibytes = (self.state.held + needed).div_ceil(1 << 20);
            let neglect = Nanos(NEGLECT.0.saturating_mul(mebibytes.saturating_mul(mebibytes)));
            if waited < patience && now - state.neglected_since < neglect {
                return patience - waited;
            }
            let is_sent =
                if is_full { self.double_window(peer, window) } else { self.take_early(index) };
            if !is_sent {
                return MOMENT;
            }
        }
        Nanos::NEVER
    }

    /// Returns `false` if the lane has no room.
    fn double_window(&mut self, peer: Peer, window: u64) -> bool {
        let credit = Credit::new(self.state.window, window);
        let is_sent = window < 1 << 60 && self.control(peer, &credit);
        if is_sent && let Some(state) = self.state.peers.get_mut(peer) {
            state.doublings += 1;
        }
        is_sent
    }

    /// Asks for an announced message's data, which then arrives as an eager message's does. Returns
    /// `false` if the lane has no room.
    fn take_early(&mut self, index: u32) -> bool {
        let Request { peer, length, remote, .. } = self.state.requests[index];
        let receive = self.state.requests.handle(index);
        let is_sent = match length {
            0 => self.control(peer, &Done::new(0, remote).with(Flags::EARLY)),
            _ => self.control(peer, &Pull::new(0, remote, receive, length).with(Flags::EARLY)),
        };
        if is_sent {
            self.state.unstall(index);
            self.state.hold(peer, length);
            let request = &mut self.state.requests[index];
            request.stage = Stage::Stashed;
            request.marks = (request.marks - Marks::CHARGED) | Marks::BUFFERED;
        }
        is_sent
    }

    /// Says that `peer` is not trusted, until it is [forgotten](Engine::forget). It gets no loan, and
    /// is failed with [`Fault::Overrun`] once more than `limit` bytes would be held for it: its
    /// messages that have no receive, and answers that it has not read. All such peers have one limit.
    pub fn limit(&mut self, peer: Peer, limit: u64) -> Result<(), crate::table::Full> {
        self.state.peer(peer)?.is_limited = true;
        self.state.limit = limit;
        Ok(())
    }

    /// The limit on `peer`, if it has one.
    #[inline]
    pub fn limit_of(&self, peer: Peer) -> Option<u64> {
        self.state.peers.get(peer)?.is_limited.then_some(self.state.limit)
    }

    /// Counts bytes that the owner holds for `peer`, unless that would pass its limit.
    #[must_use]
    pub fn hold(&mut self, peer: Peer, bytes: u64) -> bool {
        let fits = self.state.admit(peer, bytes).is_ok();
        if fits {
            self.state.hold(peer, bytes);
        }
        fits
    }

    /// The owner no longer holds them.
    pub fn release(&mut self, peer: Peer, bytes: u64) {
        self.state.release(peer, bytes);
    }
}

impl<S: Storage> State<S> {
    /// Whether `bytes` more may be held for `peer`.
    #[inline]
    pub(super) fn admit(&self, peer: Peer, bytes: u64) -> Result<(), Fault> {
        match self.peers.get(peer) {
            Some(state) if state.is_limited && state.held.saturating_add(bytes) > self.limit => {
                Err(Fault::Overrun)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn hold(&mut self, peer: Peer, bytes: u64) {
        if let Some(state) = self.peers.get_mut(peer) {
            // Nothing that a peer claims may make the sums overflow.
            let bytes = bytes.min((1 << 61) - self.held);
            (state.held, self.held) = (state.held + bytes, self.held + bytes);
        }
    }

    #[inline]
    pub(super) fn release(&mut self, peer: Peer, bytes: u64) {
        if let Some(state) = self.peers.get_mut(peer) {
            let bytes = bytes.min(state.held);
            (state.held, self.held) = (state.held - bytes, self.held - bytes);
            state.neglected_since = Nanos::NEVER;
        }
    }

    /// Counts a request against its peer until it ends.
    pub(super) fn charge_record(&mut self, index: u32) {
        self.requests[index].marks |= Marks::CHARGED;
        self.hold(self.requests[index].peer, RECORD);
    }

    /// Takes an announcement off the list of those that a loan would serve, if it is there.
    #[inline]
    pub(super) fn unstall(&mut self, index: u32) {
        if self.requests[index].flags.contains(Flags::EARLY) {
            self.requests[index].flags -= Flags::EARLY;
            self.requests.remove(&mut self.stalled, index);
        }
    }

    /// The receiver has taken a send's message before its receive, so that counts as an eager one does.
    pub(super) fn spend_credit(&mut self, index: u32) {
        let Request { peer, length, .. } = self.requests[index];
        if let Some(state) = self.peers.get_mut(peer) {
            state.credit = state.credit.saturating_sub(charge(length));
        }
    }
}
