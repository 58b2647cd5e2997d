//! Who is to be woken when a worker that has been armed has news.
//!
//! A round opens when the worker is armed, and closes when the watcher sees news. A waiter that finds
//! it open knows that nothing has happened since the arming, or that it is about to be woken.

use super::sync::{Condvar, Mutex, MutexGuard};
use std::collections::HashMap;
use std::sync::PoisonError;
use std::task::Waker;

#[derive(Default)]
struct State {
    open: bool,
    stopped: bool,
    /// One for each task, however often it is polled.
    wakers: HashMap<(usize, usize), Waker>,
}

#[derive(Default)]
pub struct WakerSet {
    state: Mutex<State>,
    opened: Condvar,
}

impl WakerSet {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Joins the round, after opening one if the worker has just been `armed`. Returns `false` if
    /// none is open: the worker must then be polled and armed again.
    pub fn join(&self, waker: &Waker, armed: bool) -> bool {
        let mut state = self.lock();
        if armed && !std::mem::replace(&mut state.open, true) {
            self.opened.notify_one();
        }
        if state.open {
            let task = (waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr());
            state.wakers.entry(task).or_insert_with(|| waker.clone());
        }
        state.open
    }

    /// Whether the watcher has yet to wake this round's waiters, and so must be told of any news.
    pub fn is_open(&self) -> bool {
        self.lock().open
    }

    /// The watcher's whole life. `await_news` blocks until there is some.
    pub fn watch(&self, mut await_news: impl FnMut()) {
        loop {
            let mut state = self.lock();
            while !state.open && !state.stopped {
                state = self.opened.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
            if state.stopped {
                return;
            }
            drop(state);
            await_news();
            let mut state = self.lock();
            state.open = false;
            let wakers = std::mem::take(&mut state.wakers);
            drop(state);
            // An executor's panic must not cost the other futures their watcher.
            for waker in wakers.into_values() {
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| waker.wake()));
            }
        }
    }

    /// The watcher ends, once it has had news.
    pub fn stop(&self) {
        self.lock().stopped = true;
        self.opened.notify_one();
    }
}
