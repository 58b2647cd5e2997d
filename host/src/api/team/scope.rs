//! Non-blocking operations on borrowed buffers.

use super::{Source, Status, Tag, Team};
use crate::coll::{Order, Plan, TaskId};
use crate::memory::{self, Plain};
use crate::runtime::Subject;
use crate::{Error, Result};
use sinew_core::engine::{End, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use zerocopy::IntoBytes;

/// Starts operations that [`Team::scope`] waits for. Their buffers stay borrowed until it has.
pub struct Scope<'env> {
    team: &'env Team,
    /// Every operation whose completion may not have been taken.
    started: RefCell<Vec<Handle>>,
    collectives: RefCell<Vec<TaskId>>,
    /// Invariant, so that `'env` cannot be shortened to admit a buffer from inside the scope.
    env: PhantomData<&'env mut &'env ()>,
}

/// An operation of a [`Scope`]. Dropping it is fine: the scope waits for it and reports its error.
#[derive(Debug)]
pub struct Request<'scope> {
    team: &'scope Team,
    /// A short send ends as it is started, and has only its status.
    state: Result<Handle, Status>,
}

/// A collective of a [`Scope`]. Dropping it is fine: the scope waits for it and reports its error.
#[derive(Debug)]
pub struct Pending<'scope> {
    team: &'scope Team,
    id: TaskId,
}

impl Team {
    /// Runs `body`, which may start operations on borrowed buffers, and waits for them all.
    ///
    /// It returns the first error of `body` or of an operation that was not waited for. After an
    /// error or a panic, the operations that have not been matched are cancelled, and
    /// unfinished collectives fail on the ranks that wait for this one.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// let (next, previous) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
    /// let (ours, mut theirs) = ([world.rank()], [usize::MAX]);
    /// world.scope(|scope| {
    ///     scope.recv(previous, 0, &mut theirs)?;
    ///     scope.send(next, 0, &ours)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(theirs, [previous]);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let world = sinew::Job::join()?.world();
    /// world.scope(|scope| {
    ///     let mut room = [0u8; 8];
    ///     std::mem::forget(scope.recv(0, 0, &mut room)?);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), sinew::Error>(())
    /// ```
    #[inline]
    pub fn scope<'env, T>(&'env self, body: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        let started = RefCell::new(self.driver().spare_lists.pop().unwrap_or_default());
        let mut scope =
            Scope { team: self, started, collectives: RefCell::default(), env: PhantomData };
        let value = body(&scope)?;
        scope.wait_for_all()?;
        Ok(value)
    }
}

impl<'env> Scope<'env> {
    /// Starts a [`Team::send`].
    #[inline(always)]
    pub fn send<T: Plain>(&self, to: usize, tag: u64, data: &'env [T]) -> Result<Request<'_>> {
        if self.team.try_send(to, tag, data.as_bytes()) {
            let status = Status { source: to, tag, bytes: size_of_val(data) };
            return Ok(Request { team: self.team, state: Err(status) });
        }
        // SAFETY: `data` is borrowed until the scope has waited.
        self.start_send(to, tag, unsafe { memory::source(data) }, Mode::Standard)
    }

    /// Starts a [`Team::send_sync`].
    pub fn send_sync<T: Plain>(&self, to: usize, tag: u64, data: &'env [T]) -> Result<Request<'_>> {
        // SAFETY: `data` is borrowed until the scope has waited.
        self.start_send(to, tag, unsafe { memory::source(data) }, Mode::Synchronous)
    }

    /// Starts a [`Team::send_vectored`].
    pub fn send_vectored(
        &self,
        to: usize,
        tag: u64,
        parts: &'env [IoSlice<'_>],
    ) -> Result<Request<'_>> {
        // SAFETY: `parts` is borrowed until the scope has waited.
        self.start_send(to, tag, unsafe { memory::gather(parts)? }, Mode::Standard)
    }

    /// Starts a [`Team::recv`].
    #[inline]
    pub fn recv<T: Plain>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        room: &'env mut [T],
    ) -> Result<Request<'_>> {
        // SAFETY: `room` is borrowed until the scope has waited.
        self.start_receive(self.team.pattern(from, tag)?, unsafe { memory::sink(room) })
    }

    /// Starts a [`Team::recv_vectored`].
    pub fn recv_vectored(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        parts: &'env mut [IoSliceMut<'_>],
    ) -> Result<Request<'_>> {
        // SAFETY: `parts` is borrowed until the scope has waited.
        self.start_receive(self.team.pattern(from, tag)?, unsafe { memory::scatter(parts)? })
    }

    /// Starts a receive into memory that no reference describes. Several may share the memory, and
    /// it then holds a mixture of their messages.
    ///
    /// # Safety
    /// Until the receive has ended, `room` must be valid for writes and used by nothing but such
    /// receives.
    #[inline]
    pub unsafe fn recv_raw(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        room: *mut [u8],
    ) -> Result<Request<'_>> {
        // SAFETY: the caller's contract.
        let room = unsafe { ReceiveBuffer::new(room.cast(), room.len()) };
        self.start_receive(self.team.pattern(from, tag)?, room)
    }

    /// Starts any collective on `team`, which may be any of the job's. Any number may be in flight,
    /// and all advance during any call that waits or tests.
    ///
    /// ```
    /// use sinew::{Op, Plan};
    /// let world = sinew::Job::join()?.world();
    /// let (mut ranks, mut word) = ([0], *b"word");
    /// world.scope(|scope| {
    ///     scope.collective(&world, &Plan::allreduce(Op::Sum), &[1], &mut ranks)?;
    ///     scope.collective_in_place(&world, &Plan::bcast(0), &mut word)?.wait()
    /// })?;
    /// assert_eq!(ranks, [world.size()]);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn collective<T: Plain>(
        &self,
        team: &Team,
        plan: &Plan<'_, T>,
        input: &'env [T],
        output: &'env mut [T],
    ) -> Result<Pending<'_>> {
        // SAFETY: both are borrowed until the scope has waited.
        unsafe { self.start_collective(team, Order::new(&plan.0, Some(input), output)) }
    }

    /// As [`Scope::collective`], on one buffer.
    pub fn collective_in_place<T: Plain>(
        &self,
        team: &Team,
        plan: &Plan<'_, T>,
        data: &'env mut [T],
    ) -> Result<Pending<'_>> {
        // SAFETY: it is borrowed until the scope has waited.
        unsafe { self.start_collective(team, Order::new(&plan.0, None, data)) }
    }

    /// # Safety
    /// The order's buffers must be borrowed for `'env`.
    unsafe fn start_collective(&self, team: &Team, order: Order<'_>) -> Result<Pending<'_>> {
        if !std::rc::Rc::ptr_eq(&team.0.driver, &self.team.0.driver) {
            return Err(Error::Argument("the team is not of the job that the scope is of".into()));
        }
        // SAFETY: the caller's contract, and the scope waits for it or abandons it.
        let id = unsafe { team.start(order)? };
        push(&self.collectives, id, |&id| team.driver().tasks.holds(id));
        Ok(Pending { team: self.team, id })
    }

    fn start_send(&self, to: usize, tag: u64, data: SendBuffer, mode: Mode) -> Result<Request<'_>> {
        Ok(self.track(self.team.post_lazily(to, tag, data, mode)?))
    }

    #[inline(always)]
    fn start_receive(&self, pattern: Pattern, room: ReceiveBuffer) -> Result<Request<'_>> {
        let started = self.team.driver().post_receive(pattern, room)?;
        Ok(self.track(started))
    }

    #[inline]
    fn track(&self, handle: Handle) -> Request<'_> {
        push(&self.started, handle, |&handle| self.team.driver().engine.holds(handle));
        Request { team: self.team, state: Ok(handle) }
    }

    /// Stops at the first error, and leaves the rest to `drop`.
    fn wait_for_all(&mut self) -> Result<()> {
        let mut driver = self.team.driver();
        driver.engine.fabric_mut().release();
        for &handle in self.started.get_mut().iter() {
            let outcome = match driver.engine.take(handle) {
                Some(completion) if completion.end == End::Done => continue,
                Some(completion) => self.team.outcome(&driver, completion),
                None if driver.engine.holds(handle) => self.team.finish(&mut driver, handle),
                None => continue,
            };
            match outcome {
                Ok(_) | Err(Error::Cancelled) => {}
                Err(error) => return Err(error),
            }
        }
        self.started.get_mut().clear();
        self.collectives.get_mut().iter().try_for_each(|&id| driver.finish_collective(id))?;
        self.collectives.get_mut().clear();
        Ok(())
    }
}

/// A full list first forgets what has been waited for, so that a scope may live as long as its program.
#[inline]
fn push<T>(list: &RefCell<Vec<T>>, new: T, is_held: impl FnMut(&T) -> bool) {
    #[cold]
    fn make_room<T>(list: &mut Vec<T>, is_held: impl FnMut(&T) -> bool) {
        list.retain(is_held);
        list.reserve(list.len().max(8));
    }
    let list = &mut *list.borrow_mut();
    if list.len() == list.capacity() {
        make_room(list, is_held);
    }
    list.push(new);
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        let mut driver = self.team.driver();
        let mut started = self.started.take();
        for &handle in &started {
            driver.engine.cancel(handle);
        }
        if !self.collectives.get_mut().is_empty() {
            driver.abandon_collectives(self.collectives.get_mut());
        }
        for handle in started.drain(..) {
            if driver.engine.holds(handle) {
                let _ = self.team.finish_apart(&mut driver, handle);
            }
        }
        driver.spare_lists.push(started);
    }
}

impl Request<'_> {
    /// Waits for the operation to end.
    pub fn wait(self) -> Result<Status> {
        self.state.map_or_else(Ok, |handle| self.team.finish_apart(&mut self.team.driver(), handle))
    }

    /// Makes progress without waiting, and says whether the operation has ended.
    pub fn test(&self) -> bool {
        self.team.test(self.state.map_or(Subject::Nothing, Subject::Operation))
    }

    /// Asks for the operation to end with [`Error::Cancelled`]. One that has been matched, or whose
    /// data has left, takes its course.
    pub fn cancel(&self) {
        if let Ok(handle) = self.state {
            self.team.driver().cancel(handle);
        }
    }
}

impl Pending<'_> {
    /// Waits for the collective to end.
    pub fn wait(self) -> Result<()> {
        self.team.driver().finish_collective(self.id)
    }

    /// Makes progress without waiting, and says whether the collective has ended.
    pub fn test(&self) -> bool {
        self.team.test(Subject::Collective(self.id))
    }
}
