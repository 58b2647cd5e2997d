//! Polling and blocking inside a call.

use super::{Driver, Engine, Stall, Subject};
use crate::sys;
use sinew_core::Nanos;
use sinew_core::wait::{LONGEST_SLEEP, Pause};

impl Driver {
    /// Makes what progress it can without waiting, and returns whether there was any.
    pub fn poll(&mut self) -> bool {
        self.disarm();
        self.lanes().release();
        let progressed = self.progress() || {
            self.lanes().poll_events_while_idle(false);
            self.reap_if_oldest_ended();
            self.offer_credit(false);
            self.progress()
        };
        if progressed {
            self.engine.restart_wait();
        }
        progressed
    }

    /// Polls the sockets and the engine once. It runs no handler, and advances no collective.
    #[cold]
    pub fn poll_engine(&mut self) {
        self.disarm();
        self.lanes().poll_events(Nanos(0));
        self.engine.progress();
    }

    /// Asks `ready`, and if it has no answer, polls and asks once more.
    pub fn test<T>(&mut self, mut ready: impl FnMut(&mut Driver) -> Option<T>) -> Option<T> {
        ready(self).or_else(|| {
            self.poll();
            ready(self)
        })
    }

    /// Lets senders go on that are stalled on this worker, which has nothing to do. Returns how long
    /// it may sleep before it comes back to them.
    #[inline]
    fn offer_credit(&mut self, will_sleep: bool) -> Nanos {
        let is_needed = self.engine.has_stalled_sender();
        if is_needed { self.engine.lend(sys::now(), will_sleep) } else { Nanos::NEVER }
    }

    /// The same, for a worker that has just had something to do.
    #[inline(always)]
    pub(super) fn offer_credit_while_busy(&mut self) {
        #[cold]
        fn lend(engine: &mut Engine) {
            engine.lend_while_busy(sys::now());
        }
        if self.engine.has_stalled_sender() {
            lend(&mut self.engine);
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
        if *idle % 8 == 1 || self.polls_per_pause == 1 {
            self.poll_while_idle(*idle);
        }
        false
    }

    #[inline(never)]
    fn poll_while_idle(&mut self, idle: u32) {
        // A short wait on shared memory makes no system call.
        if idle > 4 * self.polls_per_pause {
            self.lanes().poll_events_while_idle(true);
        } else {
            self.lanes().poll_events_if_due();
        }
        self.reap_if_oldest_ended();
        if idle == 1 {
            self.engine.restart_wait();
            return self.offer_credit_while_busy();
        }
        self.offer_credit(false);
        if self.polls_per_pause == 1 {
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
        self.lanes().release();
        let mut stall = Stall::default();
        loop {
            if let Some(answer) = ready(self) {
                return answer;
            }
            let (mut polls, mut since) = (self.polls_per_pause, None);
            while !self.progress() {
                polls -= 1;
                if polls > 0 {
                    continue;
                }
                polls = self.polls_per_pause;
                if self.pause(&mut since, subject) {
                    if let Some(answer) = stalled(self).or_else(|| ready(self)) {
                        return answer;
                    }
                    if self.sleep(&mut stall, subject) {
                        break;
                    }
                }
            }
        }
    }

    /// Lets a little time pass. Returns whether the wait has been idle long enough to sleep.
    #[cold]
    fn pause(&mut self, since: &mut Option<Nanos>, subject: Subject) -> bool {
        let now = sys::now();
        let pause = Pause::after(now - *since.get_or_insert(now), self.context.is_oversubscribed());
        if pause == Pause::Yield
            && (self.awaits_stamp(subject) || !self.lanes().poll_events(Nanos(0)))
        {
            std::thread::yield_now();
        }
        pause == Pause::Sleep
    }

    /// Whether the wait is for a neighbour on a team segment, which no socket's event can end. Those are polled before
    /// it sleeps.
    fn awaits_stamp(&self, subject: Subject) -> bool {
        let Subject::Collective(id) = subject else { return false };
        self.tasks.running(id).is_some_and(|task| task.on_segment.awaited().is_some())
    }

    /// Sleeps until a peer has news, unless there turns out to be work. Returns whether there was.
    #[cold]
    fn sleep(&mut self, stall: &mut Stall, subject: Subject) -> bool {
        if stall.since.is_none() {
            self.engine.restart_wait();
        }
        stall.review(self, subject);
        let (progressed, longest) = self.arm_lanes(true);
        if let Some(longest) = longest {
            self.lanes().poll_events(longest.min(LONGEST_SLEEP));
        }
        self.disarm_lanes();
        progressed
    }

    /// Asks every peer to wake this worker, which is to sleep `inside` a call or outside, and polls
    /// once more. Returns whether that made progress, and how long it is safe to sleep, if it is.
    pub(super) fn arm_lanes(&mut self, inside: bool) -> (bool, Option<Nanos>) {
        self.reap();
        self.disarm();
        self.tasks.set_asleep(true);
        let (patience, lanes) = (self.offer_credit(true), self.lanes());
        if !inside {
            lanes.release();
            lanes.poll_events(Nanos(0));
        }
        let (longest, event_count) = (lanes.arm(inside).min(patience), lanes.event_count);
        // A collective that is about to sleep asks after its peer, and the answer may be at hand.
        let progressed = self.progress() || self.progress();
        // An event that those polls took will not end the sleep, and may have disarmed its source.
        (progressed, (!progressed && self.lanes().event_count == event_count).then_some(longest))
    }

    pub(super) fn disarm_lanes(&mut self) {
        self.lanes().disarm();
        self.tasks.set_asleep(false);
    }
}
