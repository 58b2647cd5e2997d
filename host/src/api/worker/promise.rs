//! An operation of a worker that has been started.

use super::Endpoint;
use crate::memory::{Held, RecvData, SendData};
use crate::runtime::{Driver, DriverRef, Fits, Local, Shared, Stall, Subject};
use crate::{Error, Result, Status};
use sinew_core::engine::Completion;
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};

/// A value that comes when an operation ends. [`wait`](Promise::wait) for it, or `await` it on any executor.
///
/// Dropping it, as `select!` does, loses no message and no error. A receive is given up, and a message
/// that it had matched goes to the next receive. A send or an access runs on, and if it fails, so does
/// the next [`Endpoint::flush`] or [`Endpoint::close`]. A buffer is freed once nothing uses it.
#[must_use = "the outcome comes from `wait` or `await`"]
pub struct Promise<T, M = Local> {
    home: DriverRef<M>,
    /// If a panic passes through a call, it is leaked.
    work: ManuallyDrop<Option<Box<dyn Work<T>>>>,
    value: Option<T>,
    /// The peer counts on it, so it cannot be cancelled.
    firm: bool,
    stall: Stall,
}

/// The promise of an operation that owns its data, and hands it back beside its outcome.
///
/// The data cannot be touched meanwhile:
///
/// ```compile_fail,E0382
/// # fn example(endpoint: sinew::Endpoint) {
/// let mut room = vec![0u8; 8];
/// let receive = endpoint.start_recv(0, room);
/// room[0] = 1;
/// # }
/// ```
///
/// Nor can it be lent, and then freed:
///
/// ```compile_fail,E0597
/// # fn example(endpoint: sinew::Endpoint) {
/// let data = vec![0u8; 8];
/// std::mem::forget(endpoint.start_send(0, &data[..]));
/// # }
/// ```
pub type Transfer<B, M = Local> = Promise<(Result<Status>, B), M>;

// SAFETY: the work holds shares in the same driver, and data that is part of `T`.
unsafe impl<T: Send> Send for Promise<T, Shared> {}
// SAFETY: no method of a shared reference touches the work's data or the value.
unsafe impl<T: Send> Sync for Promise<T, Shared> {}

/// It is dropped while the driver is free, so it may own endpoints.
pub(super) trait Work<T> {
    /// The value, once.
    fn poll(&mut self, driver: &mut Driver) -> Option<T>;

    fn subject(&self) -> Subject {
        Subject::Nothing
    }

    /// Whether the value can be had, if that can be told without taking it.
    fn has_ended(&self, _: &Driver) -> Option<bool> {
        None
    }

    /// Nobody will ask for the value.
    fn abandon(&mut self, _: &mut Driver) {}
}

/// Work that needs no tidying up, and its subject for the stall report.
pub(super) struct Awaiting<F>(pub Subject, pub F);

impl<T, F: FnMut(&mut Driver) -> Option<T>> Work<T> for Awaiting<F> {
    fn poll(&mut self, driver: &mut Driver) -> Option<T> {
        self.1(driver)
    }

    fn subject(&self) -> Subject {
        self.0
    }
}

/// An operation of the engine's, or the error of starting it. `kept` is what it uses, which `conclude`
/// makes the value of.
struct Operation<K, F, M> {
    started: Result<Handle>,
    /// What a tagged receive was started with.
    receive: Option<(sinew_core::Context, ReceiveBuffer)>,
    kept: Option<(K, F)>,
    /// Keeps the peer's number from being given to another.
    endpoint: Option<Endpoint<M>>,
}

impl<T, K: 'static, F: FnOnce(&mut Driver, Result<Completion>, K) -> T, M: 'static> Work<T>
    for Operation<K, F, M>
{
    fn poll(&mut self, driver: &mut Driver) -> Option<T> {
        let ended = match &mut self.started {
            Ok(handle) => Ok(driver.engine.take(*handle)?),
            Err(error) => Err(std::mem::replace(error, Error::Cancelled)),
        };
        self.kept.take().map(|(kept, conclude)| conclude(driver, ended, kept))
    }

    fn subject(&self) -> Subject {
        self.started.as_ref().map_or(Subject::Nothing, |&handle| Subject::Operation(handle))
    }

    fn has_ended(&self, driver: &Driver) -> Option<bool> {
        Some(!self.started.as_ref().is_ok_and(|&handle| driver.engine.is_pending(handle)))
    }

    fn abandon(&mut self, driver: &mut Driver) {
        let mut buffer = || Box::new(self.kept.take().map(|kept| kept.0));
        match (std::mem::replace(&mut self.started, Err(Error::Cancelled)), self.receive) {
            // One that has failed without a message has lost its peer, as the next will have.
            (Ok(handle), Some(receive)) => _ = driver.give_up(handle, receive, buffer()),
            (Ok(handle), None) => driver.let_go(handle, buffer()),
            (Err(error), _) => driver.keep_error(self.endpoint.as_ref().map(Endpoint::peer), error),
        }
    }
}

/// Where an operation is started.
pub(super) struct Start<'a, M> {
    pub home: &'a DriverRef<M>,
    pub endpoint: Option<&'a Endpoint<M>>,
}

impl<M: 'static> Start<'_, M> {
    /// An operation that runs on if its promise is dropped.
    pub fn operation<T, K: 'static>(
        self,
        kept: K,
        start: impl FnOnce(&mut Driver) -> Result<Handle>,
        conclude: impl FnOnce(&mut Driver, Result<Completion>, K) -> T + 'static,
    ) -> Promise<T, M> {
        self.begin(kept, None, start, conclude)
    }

    fn begin<T, K: 'static>(
        self,
        kept: K,
        receive: Option<(sinew_core::Context, ReceiveBuffer)>,
        start: impl FnOnce(&mut Driver) -> Result<Handle>,
        conclude: impl FnOnce(&mut Driver, Result<Completion>, K) -> T + 'static,
    ) -> Promise<T, M> {
        let (endpoint, kept) = (self.endpoint.cloned(), Some((kept, conclude)));
        let mut driver = self.home.enter();
        driver.disarm();
        Promise::new(self.home, Operation { started: start(&mut driver), receive, kept, endpoint })
    }

    pub fn transfer<B: 'static>(
        self,
        held: Held<B>,
        start: impl FnOnce(&mut Driver) -> Result<Handle>,
    ) -> Transfer<B, M> {
        self.operation(held, start, hand_back)
    }

    pub fn sending<B: SendData>(
        self,
        data: B,
        start: impl FnOnce(&mut Driver, SendBuffer) -> Result<Handle>,
    ) -> Transfer<B, M> {
        let (held, data) = Held::source(data);
        self.transfer(held, |driver| start(driver, data?))
    }

    pub fn receiving<B: RecvData>(self, pattern: Pattern, room: B) -> Transfer<B, M> {
        let (held, room) = Held::sink(room);
        let receive = room.as_ref().ok().map(|&room| (pattern.context(), room));
        self.begin(held, receive, |driver| driver.post_receive(pattern, room?), hand_back)
    }
}

fn hand_back<B: 'static>(
    driver: &mut Driver,
    ended: Result<Completion>,
    held: Held<B>,
) -> (Result<Status>, B) {
    held.release(ended.and_then(|completion| driver.status(&completion)))
}

impl<M> DriverRef<M> {
    /// Waits for an operation on borrowed data.
    #[inline]
    pub(super) fn finish(&self, handle: Handle) -> Result<Status> {
        self.wait(Subject::Operation(handle), |driver| {
            driver.engine.take(handle).map(|completion| driver.status(&completion))
        })
    }
}

impl<T, M> Promise<T, M> {
    pub(super) fn new(home: &DriverRef<M>, work: impl Work<T> + 'static) -> Self {
        Promise::of(home, Some(Box::new(work)), None)
    }

    pub(super) fn ready(home: &DriverRef<M>, value: T) -> Self {
        Promise::of(home, None, Some(value))
    }

    fn of(home: &DriverRef<M>, work: Option<Box<dyn Work<T>>>, value: Option<T>) -> Self {
        let (home, work) = (home.clone(), ManuallyDrop::new(work));
        Promise { home, work, value, firm: false, stall: Stall::default() }
    }

    pub(super) fn firm(mut self) -> Self {
        self.firm = true;
        self
    }

    /// Has `advance` try for the value, unless it is here. Returns whether it is.
    fn try_for(
        &mut self,
        advance: impl FnOnce(&DriverRef<M>, &mut dyn Work<T>) -> Option<T>,
    ) -> bool {
        if let Some(work) = self.work.as_mut() {
            self.value = advance(&self.home, &mut **work);
            self.work.take_if(|_| self.value.is_some());
        }
        self.work.is_none()
    }

    fn take(&mut self) -> T {
        self.value.take().expect("a future is not polled once it is ready")
    }

    /// Waits for the operation to end.
    pub fn wait(mut self) -> T {
        self.try_for(|home, work| Some(home.wait(work.subject(), |driver| work.poll(driver))));
        self.take()
    }

    /// Makes progress without waiting, and says whether the operation has ended.
    pub fn test(&mut self) -> bool {
        // An operation's outcome stays with the engine, so that dropping the promise does not lose it.
        if let Some(work) = self.work.as_ref() {
            let mut driver = self.home.enter();
            if work.has_ended(&driver) == Some(false) {
                driver.poll();
            }
            if let Some(has_ended) = work.has_ended(&driver) {
                return has_ended;
            }
        }
        self.try_for(|home, work| {
            let mut driver = home.enter();
            work.poll(&mut driver).or_else(|| {
                driver.poll();
                work.poll(&mut driver)
            })
        })
    }

    /// Asks for a send or a receive to end with [`Error::Cancelled`]. One that has been matched, or
    /// whose data has left, takes its course, as does an active message or any other operation.
    pub fn cancel(&mut self) {
        let work = self.work.as_ref().filter(|_| !self.firm);
        if let Some(Subject::Operation(handle)) = work.map(|work| work.subject()) {
            self.home.enter().cancel(handle);
        }
    }
}

impl<T: Fits<M> + 'static, M: 'static> Promise<T, M> {
    /// Has the worker call `callback` with the value, as it calls a handler.
    pub fn then(self, callback: impl FnOnce(T) + Fits<M> + 'static) {
        let (home, mut both) = (self.home.clone(), Some((self, callback)));
        let follower = move |driver: &mut Driver| -> Option<Box<dyn FnOnce()>> {
            let promise = &mut both.as_mut()?.0;
            let value = promise.value.take().or_else(|| promise.work.as_mut()?.poll(driver))?;
            let (mut promise, callback) = both.take()?;
            Some(Box::new(move || {
                drop(promise.work.take());
                callback(value)
            }))
        };
        let mut driver = home.enter();
        driver.disarm();
        driver.actives.followers.push_back(Box::new(follower));
    }
}

/// All that must stay in place is behind a pointer.
impl<T, M> Unpin for Promise<T, M> {}

impl<T, M> Future for Promise<T, M> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let mut stall = std::mem::take(&mut self.stall);
        let ended = self.try_for(|home, work| {
            let ready = |driver: &mut Driver| {
                let value = work.poll(driver);
                if value.is_none() {
                    stall.review_and_remind(driver, work.subject());
                }
                value
            };
            let Poll::Ready(value) = home.enter().poll_until(context.waker(), ready) else {
                return None;
            };
            Some(value)
        });
        self.stall = stall;
        if ended { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<T, M> Drop for Promise<T, M> {
    fn drop(&mut self) {
        if let Some(work) = self.work.as_mut()
            && let Some(mut driver) = self.home.try_enter()
        {
            work.abandon(&mut driver);
            drop(driver);
            *self.work = None;
        }
    }
}

impl<T, M> std::fmt::Debug for Promise<T, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Promise").field("ended", &self.work.is_none()).finish_non_exhaustive()
    }
}

pub(super) fn full(_: sinew_core::table::Full) -> Error {
    Error::out_of_memory()
}
