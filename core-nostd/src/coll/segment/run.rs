//! Carries out any schedule of the `shm` provider.
//!
//! A step is a round. It is done straight through, and if it has to wait it is later replayed with
//! the finished actions skipped. A rank that fails leaves the reason in its control block and moves on
//! to the next call, which whoever waits for it then sees.

use super::sleep::Awaited;
use super::{BESIDE_STAMP, Needs, Position, TeamSegment};
use crate::Peer;
use crate::coll::call::{Local, SEQUENCE};
use crate::coll::{Actions, Area, Call, Failure, Span};
use crate::engine::{Engine, Fabric};
use crate::memory::{self, MOST_WATCHED};
use crate::sync::Ordering::Relaxed;
use crate::table::Storage;

/// A wait checks why it lasts once in this many tries, which disturbs the rank that it is for.
const TRIES: u32 = 64;

#[derive(Clone, Copy, Debug)]
enum Wait {
    /// For the readers to have finished with this round's slots.
    Room,
    Stamp(u32),
}

/// The progress of a [`Call`] on a [`TeamSegment`].
#[derive(Debug, Default)]
pub struct Run {
    /// How many actions have been done: in this round, and in all.
    done: u32,
    total: usize,
    wait: Option<Wait>,
    tries: u32,
    pub(super) failure: Option<Failure>,
    /// Whether a leader's rounds are over, while it may still have messages to wait for.
    pub(super) has_ended: bool,
    /// A peer that was lost before it had read what we wrote. Our own data is still good.
    unread: Option<Failure>,
}

impl Run {
    /// It grows whenever the run gets anywhere.
    #[inline]
    pub fn actions(&self) -> usize {
        self.total
    }

    /// The rank whose stamp it waits for, by its number in the node.
    pub fn awaited(&self) -> Option<u32> {
        if let Some(Wait::Stamp(rank)) = self.wait { Some(rank) } else { None }
    }

    /// Makes it fail at its next advance. From now on it touches no buffer.
    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    /// As [`coll::Run::advance`](crate::coll::Run::advance). The engine reports losses and wakes
    /// sleepers. Every rank must run its calls on the team segment in the same order, one at a time.
    #[inline]
    pub fn advance<F: Fabric, S: Storage>(
        &mut self,
        segment: &mut TeamSegment,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
    ) -> Option<Result<(), Failure>> {
        let outcome = self.advance_until::<false, _, _>(segment, engine, call, 0)?;
        Some(outcome.map(|()| call.conclude()))
    }

    /// If it `PAUSES`, it also returns once `until` rounds have ended.
    #[inline(always)]
    pub(super) fn advance_until<const PAUSES: bool, F: Fabric, S: Storage>(
        &mut self,
        segment: &mut TeamSegment,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
        until: u32,
    ) -> Option<Result<(), Failure>> {
        let (needs, signature) = (Needs::of(call.algorithm, &call.shape), signature(call));
        if needs.room > segment.geometry.slot() {
            self.fail(Failure::NoRoom(call.me()));
        }
        let mut round = Round { run: self, segment, engine, call, needs, signature, counted: 0 };
        loop {
            if let Some(failure) = round.run.failure {
                return Some(Err(round.give_up(failure)));
            }
            if round.run.wait.is_some_and(|wait| !round.is_over(wait))
                && round.run.failure.is_none()
            {
                return None;
            }
            let at = round.segment.at;
            if PAUSES && at.round >= until {
                return Some(Ok(()));
            }
            (round.run.wait, round.counted) = (None, 0);
            let rounds = call.algorithm.step(&call.shape, at.round as usize, &mut round);
            if round.is_stopped() {
                continue;
            }
            let next = at.next(rounds);
            round.run.done = 0;
            round.segment.finish_round(needs, next);
            round.wake_sleepers(false);
            if next.round == 0 {
                round.run.has_ended |= PAUSES;
                return Some(round.run.unread.map_or(Ok(()), Err));
            }
        }
    }
}

/// Differs, most likely, between ranks that made different calls.
#[inline]
pub(super) fn signature(call: &Call<'_>) -> u32 {
    let shape = &call.shape;
    let length = if shape.collective.has_lists() { shape.listed_digest } else { shape.bytes() };
    let kind = u64::from(call.signature()) << 32;
    ((kind ^ length as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

struct Round<'a, F, S: Storage> {
    run: &'a mut Run,
    segment: &'a mut TeamSegment,
    engine: &'a mut Engine<F, S>,
    call: &'a Call<'a>,
    needs: Needs,
    signature: u32,
    /// How many actions the schedule has named in this pass.
    counted: u32,
}

impl<F: Fabric, S: Storage> Round<'_, F, S> {
    #[inline]
    fn is_stopped(&self) -> bool {
        self.run.wait.is_some() || self.run.failure.is_some()
    }

    /// The peer of the rank that has this number in the node.
    #[cold]
    fn peer(&self, rank: u32) -> Peer {
        self.call.peer(self.call.shape.neighbour(rank))
    }

    /// Does the schedule's next action, unless an earlier pass has or this one has stopped.
    #[inline(always)]
    fn act(&mut self, action: impl FnOnce(&mut Self)) {
        self.counted += 1;
        if self.counted > self.run.done && !self.is_stopped() {
            action(self);
            if !self.is_stopped() {
                (self.run.done, self.run.total) = (self.counted, self.run.total + 1);
            }
        }
    }

    /// Whether `wait` is over now or after a short spin. If it is not, the pass stops.
    #[inline(always)]
    fn await_now(&mut self, wait: Wait) -> bool {
        let over = self.is_ready(wait) || self.spin(wait);
        if !over {
            (self.run.wait, self.run.tries) = (Some(wait), 0);
        }
        over && self.run.failure.is_none()
    }

    #[inline(never)]
    fn spin(&mut self, wait: Wait) -> bool {
        match wait {
            Wait::Room => (0..self.segment.spins / 8).any(|_| self.is_ready(wait)),
            Wait::Stamp(rank) => {
                let (stamp, at) = (self.segment.stamp(rank), self.segment.at);
                // Watching a short slot too brings its lines over beside the stamp, not after it.
                let (slot, room) = (self.segment.slot(rank, self.needs), self.needs.room);
                let watched =
                    if (BESIDE_STAMP + 1..=MOST_WATCHED).contains(&room) { room } else { 0 };
                let is_stamped = |_| {
                    memory::prefetch_lines::<false>(slot, watched);
                    stamp.get(at).is_some()
                };
                (0..self.segment.spins).any(is_stamped) && self.is_ready(wait)
            }
        }
    }

    #[inline(always)]
    fn is_ready(&mut self, wait: Wait) -> bool {
        match wait {
            Wait::Room => {
                self.segment.readers.is_free(self.segment.at, self.needs) || self.survey(false)
            }
            Wait::Stamp(rank) => {
                let Some(signature) = self.segment.stamp(rank).get(self.segment.at) else {
                    return false;
                };
                if signature != self.signature {
                    self.run.fail(Failure::Mismatch(self.peer(rank)));
                }
                // It has finished every earlier round, so a pair need not read each other's control blocks.
                if self.segment.geometry.ranks() == 2 {
                    self.segment.readers.all_reached(self.segment.at);
                }
                true
            }
        }
    }

    #[inline]
    fn is_over(&mut self, wait: Wait) -> bool {
        self.run.tries += 1;
        if let (true, Wait::Stamp(rank)) = (self.segment.armed, wait) {
            self.segment.sleep_on(rank, Awaited::Stamp);
        }
        if self.is_ready(wait) {
            return true;
        }
        (self.run.tries.is_multiple_of(TRIES) || self.segment.armed)
            && match wait {
                Wait::Room => self.survey(true),
                Wait::Stamp(rank) => self.investigate(rank),
            }
    }

    /// Reads the readers' control blocks, and says whether this round's slots are free. A `thorough` survey does not
    /// wait for ranks that are lost.
    #[inline(never)]
    fn survey(&mut self, thorough: bool) -> bool {
        let TeamSegment { at, rank: me, geometry, .. } = *self.segment;
        let mut survey = self.segment.readers.survey(at, self.needs, me, geometry.ranks());
        while let Some(rank) = survey.next(&self.segment.readers) {
            // A rank that has left moves no more, so its control block is read after its fault.
            let fault = thorough.then(|| self.engine.fault(self.peer(rank))).flatten();
            let mut progress = self.segment.control_block(rank).progress.get();
            if self.segment.armed && !survey.has_passed(&mut self.segment.readers, progress) {
                self.segment.sleep_on(rank, Awaited::Progress);
                progress = self.segment.control_block(rank).progress.get();
            }
            if !survey.has_passed(&mut self.segment.readers, progress) {
                let Some(fault) = fault else { return self.watch(rank, thorough) };
                let lost = Failure::Lost(self.peer(rank), fault);
                self.run.unread.get_or_insert(lost);
            }
        }
        survey.finish(&mut self.segment.readers);
        true
    }

    /// Makes sure that the loss of `rank` is noticed, once the wait for it has lasted.
    fn watch(&mut self, rank: u32, thorough: bool) -> bool {
        if thorough && (self.segment.armed || self.run.tries >= 16 * TRIES) {
            let peer = self.peer(rank);
            self.engine.fabric_mut().expect(peer);
        }
        false
    }

    /// Fails the run if `rank` will never stamp this round. Returns whether the wait is over.
    #[cold]
    fn investigate(&mut self, rank: u32) -> bool {
        let (peer, at, control_block) =
            (self.peer(rank), self.segment.at, self.segment.control_block(rank));
        let failure = if control_block.progress.get() > at {
            // If a later call has failed too, it was most likely for the same reason.
            let word = control_block.failure.load(Relaxed);
            let recent = word.wrapping_sub(at.call) & SEQUENCE <= SEQUENCE / 2;
            self.call.decode(word).filter(|_| recent).unwrap_or(Failure::Mismatch(peer))
        } else if let Some(fault) = self.engine.fault(peer) {
            Failure::Lost(peer, fault)
        } else {
            return self.watch(rank, true);
        };
        if !self.is_ready(Wait::Stamp(rank)) {
            self.run.fail(failure);
        }
        true
    }

    #[cold]
    fn give_up(&mut self, failure: Failure) -> Failure {
        let (at, segment) = (self.segment.at, &mut *self.segment);
        let next = Position { call: at.call + 1, round: 0 };
        let word = self.call.encode(failure) | at.call & SEQUENCE;
        segment.control_block(segment.rank).failure.store(word, Relaxed);
        // The others may go on with this call, in any slot.
        segment.readers.give_up(next);
        self.run.has_ended = true;
        segment.finish_round(Needs::default(), next);
        self.wake_sleepers(false);
        failure
    }

    /// Fills a part of this rank's slot from one of its buffers.
    #[inline(never)]
    fn stream(&mut self, from: Span, to: Span) {
        self.act(|round| match (round.call.locate(from, false), round.locate(to, true)) {
            // SAFETY: `locate` vouches for both, and no buffer lies in the team segment.
            (Some(source), Some(slot)) => unsafe {
                memory::stream(source, slot, from.length.min(to.length));
            },
            (None, _) => round.fail_here(Failure::NoRoom),
            (_, None) => {}
        });
    }

    /// This rank `has_stamped` the round that it is in, or else has just finished the one before.
    #[inline(always)]
    fn wake_sleepers(&mut self, has_stamped: bool) {
        if self.segment.sleepers().any(self.segment.light) {
            self.ring_bells(has_stamped);
        }
    }

    #[cold]
    fn ring_bells(&mut self, has_stamped: bool) {
        // In a team of two there is no doubt whom the sleeper waits for.
        let other = self.segment.rank ^ 1;
        if self.call.shape.size != 2 || self.segment.geometry.ranks() != 2 {
            self.ring_awaiting_bells(has_stamped);
        } else if self.segment.control_block(other).bell.must_ring(false) {
            self.engine.fabric_mut().wake(self.call.peer(other));
        }
    }

    #[inline(never)]
    fn ring_awaiting_bells(&mut self, has_stamped: bool) {
        let (fabric, call) = (self.engine.fabric_mut(), self.call);
        self.segment
            .ring_bells(has_stamped, |rank| fabric.wake(call.peer(call.shape.neighbour(rank))));
    }

    #[inline(always)]
    fn stamp(&mut self) {
        self.segment.stamp(self.segment.rank).set(self.segment.at, self.signature);
        self.wake_sleepers(true);
    }
}

impl<F: Fabric, S: Storage> Local for Round<'_, F, S> {
    #[inline(always)]
    fn locate(&mut self, span: Span, writing: bool) -> Option<*mut u8> {
        let found = match span.area {
            Area::Slot(rank) => {
                let own = rank == self.segment.rank;
                if !self.await_now(if own { Wait::Room } else { Wait::Stamp(rank) }) {
                    return None;
                }
                // A signal needs no address.
                if span.length == 0 {
                    return Some(core::ptr::dangling_mut());
                }
                let inside =
                    span.offset <= self.needs.room && span.length <= self.needs.room - span.offset;
                (inside && (own || !writing))
                    .then(|| self.segment.slot(rank, self.needs).wrapping_add(span.offset))
            }
            _ => self.call.locate(span, writing),
        };
        if found.is_none() {
            self.fail_here(Failure::NoRoom);
        }
        found
    }

    #[cold]
    fn fail_here(&mut self, failure: fn(Peer) -> Failure) {
        self.run.fail(failure(self.call.me()));
    }
}

impl<F: Fabric, S: Storage> Actions for Round<'_, F, S> {
    /// There are no messages here.
    fn send(&mut self, _: u32, _: Span) {
        self.fail_here(Failure::NoRoom);
    }

    fn receive(&mut self, from: u32, room: Span) {
        self.send(from, room);
    }

    fn publish(&mut self) {
        self.act(|round| {
            if round.await_now(Wait::Room) {
                round.stamp();
                round.segment.readers.add_all(round.segment.at);
                if !round.call.algorithm.streams() {
                    round.segment.own_ahead(round.needs);
                }
            }
        });
    }

    /// It owns no cell ahead: the reader would take the line back as it waits, and it would move twice more.
    fn publish_to(&mut self, readers: &mut dyn Iterator<Item = u32>) {
        self.act(|round| {
            if round.await_now(Wait::Room) {
                round.stamp();
                readers.for_each(|rank| round.segment.readers.add(rank));
            }
        });
    }

    fn copy(&mut self, from: Span, to: Span) {
        if self.call.algorithm.streams() && matches!(to.area, Area::Slot(_)) {
            return self.stream(from, to);
        }
        self.act(|round| round.copy_spans(from, to));
    }

    fn trade(&mut self, slot: Span, to: Span, next: Span) {
        if self.needs.depth != 1 || to.length != slot.length || next.length > slot.length {
            return self.fail_here(Failure::NoRoom);
        }
        self.act(|round| {
            if let Some(slot) = round.locate(slot, false)
                && let Some(target) = round.locate(to, true)
                && let Some(source) = round.locate(next, false)
            {
                // SAFETY: `locate` vouches for all three, and the whole team segment is writable.
                unsafe { memory::trade(slot, (target, to.length), (source, next.length)) };
            }
        });
    }

    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        self.act(|round| round.reduce_spans(&round.call.kernel, left, right, to));
    }
}
