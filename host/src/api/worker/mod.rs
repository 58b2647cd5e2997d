//! Workers and their endpoints, for programs that have no ranks or want more than messages.

mod active;
mod connect;
mod endpoint;
mod promise;
mod region;
mod remote;
mod stream;

pub use active::ActiveMessage;
pub use connect::{Admission, Caller, Invitation, Listener};
pub use endpoint::Endpoint;
pub use promise::{Promise, Transfer};
pub use region::{Region, Word};
pub use remote::Remote;
pub use stream::Stream;

use crate::Result;
use crate::api::builder::{Builder, Origin};
use crate::api::report::{self, Report, Topic};
use crate::api::team::Tag;
use crate::memory::{self, Plain, RecvData};
use crate::runtime::{
    Counters, Driver, DriverCell, DriverRef, Fits, Local, Shared, Status, Subject,
};
use sinew_core::Context;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

/// Something that sends and receives, with its own lanes, queues and handlers. Clones are the same worker.
///
/// A `Worker` stays on its thread and shares nothing with others, so make one on each. A
/// `Worker<Shared>` is for several threads at once. Neither does anything between calls, except
/// keep its connections alive: peers are served while some call waits, tests or polls.
///
/// Its handlers are dropped with its last clone, so a handler must not own one: it has
/// [`ActiveMessage::worker`]. The rest lives for as long as anything made from it, and then
/// closes its endpoints gracefully.
///
/// ```compile_fail,E0277
/// let worker = sinew::Worker::new()?;
/// std::thread::spawn(move || worker.progress());
/// # Ok::<(), sinew::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Worker {{ shared: {}, .. }}", driver.is_shared())]
pub struct Worker<M = Local> {
    driver: DriverRef<M>,
    poller: RawFd,
}

impl Worker {
    /// A worker for this thread, with the settings of the environment.
    pub fn new() -> Result<Worker> {
        Builder::default().worker()
    }
}

impl Worker<Shared> {
    /// A worker for any number of threads. What is handed to it must be `Send`.
    ///
    /// ```compile_fail,E0277
    /// let worker = sinew::Worker::shared()?;
    /// let count = std::rc::Rc::new(0);
    /// worker.set_handler(1, move |_| drop(count.clone()));
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn shared() -> Result<Worker<Shared>> {
        Builder::default().shared_worker()
    }
}

impl Builder {
    /// See [`Worker::new`]. It is of no job, whatever launched the process.
    pub fn worker(self) -> Result<Worker> {
        Ok(Worker::of(DriverRef::local(DriverCell::local(self.driver(Origin::Nowhere)?))))
    }

    /// See [`Worker::shared`].
    pub fn shared_worker(self) -> Result<Worker<Shared>> {
        Ok(Worker::of(DriverRef::shared(self.driver(Origin::Nowhere)?)))
    }
}

impl<M: 'static> Worker<M> {
    pub(crate) fn of(driver: DriverRef<M>) -> Worker<M> {
        driver.enter().actives.workers += 1;
        let poller = driver.enter().context.poller.as_fd().as_raw_fd();
        Worker { driver, poller }
    }

    /// Does what it can without waiting, and says whether anything happened.
    pub fn progress(&self) -> bool {
        self.driver.enter().poll()
    }

    /// Makes progress until `condition` holds. It is asked whenever anything has happened here, and
    /// at least once a second.
    pub fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        let answer = self.driver.wait(Subject::Nothing, |driver| ask(driver, &mut condition));
        assert!(answer, "the condition panicked");
    }

    /// As [`Worker::wait_until`], but it is asked only when something has happened. Dropping the future
    /// changes nothing.
    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        let mut ready = |driver: &mut Driver| ask(driver, &mut condition);
        let answer = poll_fn(|task| self.driver.enter().poll_until(task.waker(), &mut ready));
        assert!(answer.await, "the condition panicked");
    }

    /// Prepares to sleep on the worker's descriptor, which [`AsFd`] gives. After `true` that becomes
    /// readable once there is anything to do, or anything else uses the worker. After `false`
    /// something has just happened: look at what you wait for, and call it again.
    ///
    /// ```no_run
    /// # let worker = sinew::Worker::new()?;
    /// # fn poll_for_reading(_: std::os::fd::BorrowedFd<'_>) {}
    /// # let done = || true;
    /// use std::os::fd::AsFd;
    /// while !done() {
    ///     if worker.arm()? {
    ///         poll_for_reading(worker.as_fd());
    ///     }
    /// }
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn arm(&self) -> Result<bool> {
        self.driver.enter().arm()
    }

    /// Receives the oldest message of any endpoint that matches. [`Status::source`] is that
    /// endpoint's [`id`](Endpoint::id). No endpoint's failure ends it, unless its message had begun.
    pub fn recv<T: Plain>(&self, tag: impl Into<Tag>, room: &mut [T]) -> Result<Status> {
        let pattern = tag.into().pattern(Context::ENDPOINT, None);
        // SAFETY: `room` is borrowed until the receive has ended.
        let handle = self.driver.enter().post_receive(pattern, unsafe { memory::sink(room) })?;
        self.driver.finish(handle)
    }

    /// Starts a [`Worker::recv`]. If the promise is dropped, a message that it has matched goes to the
    /// next receive, ahead of those that were sent after it. Dropping an endpoint discards its messages
    /// that have not been received, this one among them.
    pub fn start_recv<B: RecvData + Fits<M>>(
        &self,
        tag: impl Into<Tag>,
        room: B,
    ) -> Transfer<B, M> {
        self.driver.receive(tag.into().pattern(Context::ENDPOINT, None), room)
    }

    /// The traffic of each lane that has had any, with that of endpoints which have gone.
    pub fn counters(&self) -> Vec<Counters> {
        self.driver.enter().lane_counters()
    }

    /// What was found and chosen, and why. A worker has no collectives, so that report is empty.
    pub fn report(&self, topic: Topic) -> Report {
        report::make(topic, &self.driver.enter(), None)
    }
}

/// `Some(false)` if it panicked.
#[inline(always)]
fn ask(driver: &mut Driver, condition: impl FnOnce() -> bool) -> Option<bool> {
    driver.call_user(condition).map_or(Some(false), |holds| holds.then_some(true))
}

impl<M> AsFd for Worker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the driver owns it, and this worker keeps the driver.
        unsafe { BorrowedFd::borrow_raw(self.poller) }
    }
}

impl<M> AsRawFd for Worker<M> {
    fn as_raw_fd(&self) -> RawFd {
        self.poller
    }
}

impl<M: 'static> Clone for Worker<M> {
    fn clone(&self) -> Self {
        Worker::of(self.driver.clone())
    }
}

impl<M> Drop for Worker<M> {
    fn drop(&mut self) {
        let Some(mut driver) = self.driver.try_enter() else { return };
        driver.actives.workers -= 1;
        if driver.actives.workers == 0 {
            driver.drop_callbacks();
        }
    }
}
