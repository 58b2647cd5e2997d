//! Waiting outside the driver: on its descriptor, as a future, or beside other threads.
//!
//! An armed driver's poller becomes readable when a peer has news or a timer is due. Whoever uses
//! the driver meanwhile may take that news or make some, so any use disarms it and makes the poller
//! readable too. A thread of ours turns that into wake-ups, so futures need no particular executor.

use super::stall::{Stall, Subject};
use super::wakers::WakerSet;
use super::{Driver, DriverRef, SPIN};
use crate::sys::poller::{Source, Token};
use crate::sys::signal::{self, Nudge, Timer};
use crate::{Error, Result, sys};
use rustix::event::{PollFd, PollFlags, poll};
use sinew_core::Nanos;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

/// How much a future does before it lets other tasks run.
const BUDGET: usize = 256;

#[derive(Default)]
pub(super) struct Alarm {
    pub armed: bool,
    timer: Option<Timer>,
    watcher: Option<Watcher>,
}

/// Only the thread takes the nudge, so no use of the driver can hide one from it.
struct Watcher(Arc<(WakerSet, Nudge)>);

impl Drop for Watcher {
    /// It is not waited for, as a waker that it drops may be what drops the driver.
    fn drop(&mut self) {
        self.0.0.stop();
        self.0.1.give();
    }
}

impl Driver {
    /// Call it before anything that a sleeper should know of.
    #[inline(always)]
    pub fn disarm(&mut self) {
        if self.alarm.armed {
            self.disarm_now();
        }
    }

    #[cold]
    fn disarm_now(&mut self) {
        self.alarm.armed = false;
        self.alarm
            .watcher
            .iter()
            .filter(|watcher| watcher.0.0.is_open())
            .for_each(|watcher| watcher.0.1.give());
        self.alarm.timer.iter().for_each(|timer| timer.set(Nanos::NEVER));
        self.tasks.set_asleep(false);
        let lanes = self.engine.fabric_mut();
        lanes.disarm();
        lanes.poll_events(Nanos(0));
        lanes.context.nudge.get().inspect(|nudge| nudge.give());
    }

    /// There will be news at `time`, if there is none before.
    pub(super) fn remind_at(&mut self, time: Nanos) {
        if time < self.engine.fabric().reminder {
            self.disarm();
            self.engine.fabric_mut().remind_at(time);
        }
    }

    fn open_alarm(&mut self) -> io::Result<()> {
        if self.alarm.timer.is_none() {
            let (context, timer, nudge) = (self.context(), Timer::new()?, Nudge::new()?);
            context.poller.watch(&timer.0, Token(Source::TIMER, 0))?;
            context.poller.watch(&nudge.0, Token(Source::NUDGE, 0))?;
            context.nudge.get_or_init(|| nudge);
            self.alarm.timer = Some(timer);
        }
        Ok(())
    }

    /// Returns `false`, and is not armed, if it found work to do.
    pub fn arm(&mut self) -> Result<bool> {
        self.disarm();
        self.open_alarm()
            .map_err(|error| Error::system("make the worker's descriptor ready", error))?;
        self.reap();
        self.tasks.set_asleep(true);
        let patience = self.offer_credit(true);
        let lanes = self.engine.fabric_mut();
        lanes.release();
        lanes.poll_events(Nanos(0));
        let (longest, event_count) = (lanes.arm(false).min(patience), lanes.event_count);
        // A callback that runs now may wait in its turn, but it counts as work.
        let worked = self.progress() || self.progress();
        let lanes = self.engine.fabric_mut();
        // So does an event that those polls took, as it will not make the descriptor readable again.
        self.alarm.armed = !worked && lanes.event_count == event_count;
        if self.alarm.armed {
            self.alarm
                .timer
                .iter()
                .for_each(|timer| timer.set(longest.min(lanes.deadline() - sys::now())));
        } else {
            lanes.disarm();
            self.tasks.set_asleep(false);
        }
        Ok(self.alarm.armed)
    }

    fn wakers(&mut self) -> io::Result<&WakerSet> {
        let watcher = match self.alarm.watcher.take() {
            Some(watcher) => watcher,
            None => {
                let (shared, poller) = (
                    Arc::new((WakerSet::default(), Nudge::new()?)),
                    self.context().poller.as_fd().try_clone_to_owned()?,
                );
                let theirs = shared.clone();
                let await_news = move |nudge: &Nudge| {
                    let _ = poll(
                        &mut [&poller, &nudge.0].map(|file| PollFd::new(file, PollFlags::IN)),
                        None,
                    );
                    nudge.take();
                };
                signal::spawn("sinew-wake", move || theirs.0.watch(|| await_news(&theirs.1)))?;
                Watcher(shared)
            }
        };
        Ok(&self.alarm.watcher.insert(watcher).0.0)
    }

    /// Makes progress until `ready` has an answer, or until `waker` is sure to be woken when it may.
    pub fn poll_until<T>(
        &mut self,
        waker: &Waker,
        mut ready: impl FnMut(&mut Driver) -> Option<T>,
    ) -> Poll<T> {
        for _ in 0..BUDGET {
            if let Some(answer) = ready(self) {
                return Poll::Ready(answer);
            }
            if self.alarm.armed
                && self.alarm.watcher.as_ref().is_some_and(|watcher| watcher.0.0.join(waker, false))
            {
                return Poll::Pending;
            }
            if self.poll() {
                continue;
            }
            // With no descriptor or thread to be had, it is left to polling.
            match self.arm() {
                Ok(false) => {}
                Ok(true) if self.wakers().is_ok_and(|wakers| wakers.join(waker, true)) => {
                    return Poll::Pending;
                }
                _ => break,
            }
        }
        waker.wake_by_ref();
        Poll::Pending
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<M> DriverRef<M> {
    /// Makes progress until `ready` has an answer.
    #[inline(always)]
    pub fn wait<T>(&self, subject: Subject, ready: impl FnMut(&mut Driver) -> Option<T>) -> T {
        if self.is_shared() {
            self.wait_shared(subject, ready)
        } else {
            self.enter().wait_until(subject, ready, |_| None)
        }
    }

    /// The lock is held for one poll at a time.
    #[inline(never)]
    fn wait_shared<T>(
        &self,
        subject: Subject,
        mut ready: impl FnMut(&mut Driver) -> Option<T>,
    ) -> T {
        let (began, mut stall) = (sys::now(), Stall::default());
        while sys::now() - began < SPIN {
            let mut driver = self.enter();
            if let Some(answer) =
                ready(&mut driver).or_else(|| driver.poll().then(|| ready(&mut driver))?)
            {
                return answer;
            }
            drop(driver);
            std::thread::yield_now();
        }
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        loop {
            let mut driver = self.enter();
            if let Poll::Ready(answer) = driver.poll_until(&waker, &mut ready) {
                return answer;
            }
            stall.review(&mut driver, subject);
            drop(driver);
            std::thread::park_timeout(Duration::from_secs(1));
        }
    }
}
