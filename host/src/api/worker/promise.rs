//! An operation of a worker that has been started.

use super::Endpoint;
use crate::memory::{Held, RecvData};
use crate::runtime::{Driver, DriverRef, Fits, Local, Request, Shared, Stall, Status, Subject};
use crate::{Error, Result};
use sinew_core::engine::Completion;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use std::any::Any;
use std::mem::{ManuallyDrop, replace};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// A value that comes when an operation ends. [`wait`](Promise::wait) for it, or `await` it on any executor.
///
/// Dropping it, as `select!` does, loses no message and no error. A receive is given up, and a message
/// that it had matched goes to the next receive. A send or an access runs on, and if it fails, so does
/// the next [`Endpoint::flush`] or [`Endpoint::close`]. A buffer is freed once nothing uses it.
#[derive(derive_more::Debug)]
#[debug("Promise {{ ended: {}, .. }}", source.is_none())]
#[must_use = "the outcome comes from `wait` or `await`"]
pub struct Promise<T, M = Local> {
    driver: DriverRef<M>,
    value: Option<T>,
    /// `None` once it has given the value. It is dropped only while the driver is free.
    source: ManuallyDrop<Option<Source<T, M>>>,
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

// SAFETY: its source holds references to the same driver, and data that is part of `T`.
unsafe impl<T: Send> Send for Promise<T, Shared> {}
// SAFETY: no method of a shared reference touches that data or the value.
unsafe impl<T: Send> Sync for Promise<T, Shared> {}

/// Owns an operation's buffer, and makes the value once that has ended. The driver keeps it if the
/// promise is dropped, so it must not own the driver.
pub(super) trait Finish<T>: FnOnce(&mut Driver, Result<Completion>) -> T + Any {}

impl<T, F: FnOnce(&mut Driver, Result<Completion>) -> T + Any> Finish<T> for F {}

/// Gives the value, once there is one.
type Condition<T> = Box<dyn FnMut(&mut Driver) -> Option<T>>;

enum Source<T, M> {
    Condition(Subject, Condition<T>),
    Operation {
        request: Request,
        finish: Option<Box<dyn Finish<T>>>,
        may_cancel: bool,
        /// Keeps the peer's number from being given to another.
        _endpoint: Option<Endpoint<M>>,
    },
}

impl<T, M> Source<T, M> {
    fn poll(&mut self, driver: &mut Driver) -> Option<T> {
        let (started, finish) = match self {
            Source::Condition(_, condition) => return condition(driver),
            Source::Operation { request, finish, .. } => (&mut request.started, finish),
        };
        let ended = match started {
            Ok(handle) => Ok(driver.engine.take(*handle)?),
            Err(error) => Err(replace(error, Error::Cancelled)),
        };
        Some(finish.take()?(driver, ended))
    }

    fn subject(&self) -> Subject {
        match self {
            Source::Condition(subject, _) => *subject,
            Source::Operation { request, .. } => request.subject(),
        }
    }
}

/// Finishes a [`Transfer`].
pub(super) fn hand_back<B: 'static>(held: Held<B>) -> impl Finish<(Result<Status>, B)> {
    move |driver: &mut Driver, ended| held.release(driver.outcome(ended))
}

impl<M> DriverRef<M> {
    /// Waits for an operation on borrowed data.
    #[inline]
    pub(super) fn finish(&self, handle: Handle) -> Result<Status> {
        self.wait(Subject::Operation(handle), |driver| {
            driver.engine.take(handle).map(|completion| driver.status(&completion))
        })
    }

    fn promise<T>(&self, value: Option<T>, source: Option<Source<T, M>>) -> Promise<T, M> {
        let source = ManuallyDrop::new(source);
        Promise { driver: self.clone(), value, source, stall: Stall::default() }
    }

    pub(super) fn ready<T>(&self, value: T) -> Promise<T, M> {
        self.promise(Some(value), None)
    }

    /// The promise of what `condition` will give.
    pub(super) fn when<T>(
        &self,
        subject: Subject,
        condition: impl FnMut(&mut Driver) -> Option<T> + 'static,
    ) -> Promise<T, M> {
        self.promise(None, Some(Source::Condition(subject, Box::new(condition))))
    }

    /// Starts a receive that is given up if its promise is dropped.
    pub(super) fn receive<B: RecvData>(&self, pattern: Pattern, room: B) -> Transfer<B, M> {
        let _endpoint = pattern.source().map(|peer| Endpoint::to(self, peer));
        let (held, room) = Held::new(room);
        let receive = room.as_ref().ok().map(|&room| (pattern.context(), room));
        let started = room.and_then(|room| self.enter().post_receive(pattern, room));
        let request = Request { started, receive, peer: pattern.source() };
        let finish = Some(Box::new(hand_back(held)) as _);
        self.promise(None, Some(Source::Operation { request, finish, may_cancel: true, _endpoint }))
    }
}

impl<M> Endpoint<M> {
    /// The promise of an operation that runs on if that is dropped.
    pub(super) fn operation<T>(
        &self,
        started: Result<Handle>,
        may_cancel: bool,
        finish: impl FnOnce(&mut Driver, Result<Completion>) -> T + 'static,
    ) -> Promise<T, M> {
        let request = Request { started, receive: None, peer: Some(self.peer) };
        let (finish, _endpoint) = (Some(Box::new(finish) as _), Some(self.clone()));
        let source = Source::Operation { request, finish, may_cancel, _endpoint };
        self.driver.promise(None, Some(source))
    }
}

impl<T, M> Promise<T, M> {
    /// Has `advance` try for the value, unless it is here.
    fn try_for(&mut self, advance: impl FnOnce(&DriverRef<M>, &mut Source<T, M>) -> Option<T>) {
        if let Some(source) = self.source.as_mut() {
            self.value = advance(&self.driver, source);
            self.source.take_if(|_| self.value.is_some());
        }
    }

    fn take(&mut self) -> T {
        self.value.take().expect("a future is not polled once it is ready")
    }

    /// Waits for the operation to end.
    pub fn wait(mut self) -> T {
        self.try_for(|driver, source| Some(driver.wait(source.subject(), |it| source.poll(it))));
        self.take()
    }

    /// Makes progress without waiting, and says whether the operation has ended.
    pub fn test(&mut self) -> bool {
        // An operation's outcome stays with the engine, so that dropping the promise does not lose it.
        if let Some(Source::Operation { request, .. }) = &*self.source {
            let Ok(handle) = request.started else { return true };
            let ended = |driver: &mut Driver| (!driver.engine.is_pending(handle)).then_some(());
            return self.driver.enter().test(ended).is_some();
        }
        self.try_for(|driver, source| driver.enter().test(|driver| source.poll(driver)));
        self.source.is_none()
    }

    /// Asks for a send or a receive to end with [`Error::Cancelled`]. One that has been matched, or
    /// whose data has left, takes its course, as does an active message or any other operation.
    pub fn cancel(&mut self) {
        if let Some(Source::Operation { request, may_cancel: true, .. }) = &*self.source
            && let Ok(handle) = request.started
        {
            self.driver.enter().cancel(handle);
        }
    }
}

impl<T: Fits<M> + 'static, M: 'static> Promise<T, M> {
    /// Has the worker call `callback` with the value, as it calls a handler.
    pub fn then(self, callback: impl FnOnce(T) + Fits<M> + 'static) {
        let (driver, mut both) = (self.driver.clone(), Some((self, callback)));
        let mut driver = driver.enter();
        driver.disarm();
        driver.actives.callbacks.push_back(Box::new(move |driver| {
            let ended = both.take_if(|(Promise { value, source, .. }, _)| {
                *value = value.take().or_else(|| source.as_mut()?.poll(driver));
                value.is_some()
            });
            let Some((mut promise, callback)) = ended else { return false };
            driver.run_callback("a completion callback", move || {
                *promise.source = None;
                callback(promise.take());
            });
            true
        }));
    }
}

/// All that must stay in place is behind a pointer.
impl<T, M> Unpin for Promise<T, M> {}

impl<T, M> Future for Promise<T, M> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let Promise { driver, source, stall, .. } = &mut *self;
        let Some(pending) = source.as_mut() else { return Poll::Ready(self.take()) };
        let polled = driver.enter().poll_until(context.waker(), |driver| {
            pending.poll(driver).or_else(|| {
                stall.review_and_remind(driver, pending.subject());
                None
            })
        });
        let value = ready!(polled);
        **source = None;
        Poll::Ready(value)
    }
}

impl<T, M> Drop for Promise<T, M> {
    fn drop(&mut self) {
        // Inside a callback that may not call Sinew, the source is leaked.
        if self.source.is_some()
            && let Some(mut driver) = self.driver.try_enter()
        {
            let mut source = self.source.take();
            if let Some(Source::Operation { request, finish, .. }) = &mut source
                && let Some(finish) = finish.take()
            {
                driver.abandon(request, finish);
            }
            drop(driver);
        }
    }
}
