//! Waiting outside the driver: on its descriptor, as a future, or beside other threads.
//!
//! An armed driver's poller becomes readable when a peer has news or a timer is due. Whoever uses
//! the driver meanwhile may take that news or make some, so any use disarms it and makes the poller
//! readable too. A thread of ours turns that into wake-ups, so futures need no particular executor.

use super::wakers::WakerSet;
use super::{Driver, DriverRef, Stall, Subject};
use crate::sys::poller::{Source, Token};
use crate::sys::signal::{self, Nudge, Timer};
use crate::{Error, Result, sys};
use rustix::event::{PollFd, PollFlags, poll};
use sinew_core::Nanos;
use sinew_core::wait::Pause;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};

/// How much a future does before it lets other tasks run.
const BUDGET: usize = 256;

#[derive(Default)]
pub(super) struct Wakeup {
    is_armed: bool,
    timer: Option<Timer>,
    /// What is shared with the thread. Only that takes the nudge, so no use of the driver can hide one.
    watcher: Option<Arc<(WakerSet, Nudge)>>,
}

impl Drop for Wakeup {
    /// The thread is not waited for, as a waker that it drops may be what drops the driver.
    fn drop(&mut self) {
        if let Some((wakers, nudge)) = self.watcher.as_deref() {
            wakers.stop();
            nudge.give();
        }
    }
}

impl Driver {
    /// Wakes whoever sleeps on the armed driver. Call it before anything that they should know of.
    #[inline(always)]
    pub fn disarm(&mut self) {
        if self.wakeup.is_armed {
            self.disarm_now();
        }
    }

    #[cold]
    fn disarm_now(&mut self) {
        self.wakeup.is_armed = false;
        if let Some((_, nudge)) = self.wakeup.watcher.as_deref().filter(|it| it.0.is_open()) {
            nudge.give();
        }
        self.set_timer(Nanos::NEVER);
        self.disarm_lanes();
        self.lanes().poll_events(Nanos(0));
        if let Some(nudge) = self.context.nudge.get() {
            nudge.give();
        }
    }

    fn set_timer(&self, after: Nanos) {
        if let Some(timer) = &self.wakeup.timer {
            timer.set(after);
        }
    }

    fn open_timer(&mut self) -> io::Result<()> {
        if self.wakeup.timer.is_none() {
            let (timer, nudge) = (Timer::new()?, Nudge::new()?);
            self.context.poller.watch(&timer.0, Token(Source::TIMER, 0))?;
            self.context.poller.watch(&nudge.0, Token(Source::NUDGE, 0))?;
            self.context.nudge.get_or_init(|| nudge);
            self.wakeup.timer = Some(timer);
        }
        Ok(())
    }

    /// Returns `false`, and is not armed, if it found work to do.
    pub fn arm(&mut self) -> Result<bool> {
        self.disarm();
        self.open_timer()
            .map_err(|why| Error::system("make the worker's descriptor ready", why))?;
        let (_, longest) = self.arm_lanes(false);
        self.wakeup.is_armed = longest.is_some();
        match longest {
            Some(time) => self.set_timer(time.min(self.engine.fabric().deadline() - sys::now())),
            None => self.disarm_lanes(),
        }
        Ok(self.wakeup.is_armed)
    }

    fn start_watcher(&mut self) -> io::Result<()> {
        if self.wakeup.watcher.is_none() {
            let poller = self.context.poller.as_fd().try_clone_to_owned()?;
            let ours = Arc::new((WakerSet::default(), Nudge::new()?));
            let theirs = ours.clone();
            signal::spawn("sinew-wake", move || {
                let (wakers, nudge) = &*theirs;
                let mut files = [&poller, &nudge.0].map(|file| PollFd::new(file, PollFlags::IN));
                wakers.watch(|| {
                    _ = poll(&mut files, None);
                    nudge.take();
                })
            })?;
            self.wakeup.watcher = Some(ours);
        }
        Ok(())
    }

    /// Makes progress until `ready` has an answer, or until `waker` is sure to be woken when it may.
    pub fn poll_until<T>(
        &mut self,
        waker: &Waker,
        mut ready: impl FnMut(&mut Driver) -> Option<T>,
    ) -> Poll<T> {
        let join = |Wakeup { is_armed, watcher, .. }: &Wakeup, opens| {
            *is_armed && watcher.as_ref().is_some_and(|watcher| watcher.0.join(waker, opens))
        };
        for _ in 0..BUDGET {
            if let Some(answer) = ready(self) {
                return Poll::Ready(answer);
            }
            if join(&self.wakeup, false) {
                return Poll::Pending;
            }
            match if self.poll() { Ok(false) } else { self.arm() } {
                Ok(false) => {}
                Ok(true) if self.start_watcher().is_ok() && join(&self.wakeup, true) => {
                    return Poll::Pending;
                }
                // With no descriptor or thread to be had, it is left to polling.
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
    fn wait_shared<T>(&self, on: Subject, mut ready: impl FnMut(&mut Driver) -> Option<T>) -> T {
        if let Some(answer) = self.enter().test(&mut ready) {
            return answer;
        }
        let (began, mut stall) = (sys::now(), Stall::default());
        while Pause::after(sys::now() - began, false) == Pause::Spin {
            if let Some(answer) = self.enter().test(&mut ready) {
                return answer;
            }
            thread::yield_now();
        }
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            if let Poll::Ready(answer) = self.enter().poll_until(&waker, &mut ready) {
                return answer;
            }
            stall.review(&self.enter(), on);
            thread::park_timeout(std::time::Duration::from_secs(1));
        }
    }
}
