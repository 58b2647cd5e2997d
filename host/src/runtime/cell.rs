//! Who may use a driver: one call at a time, and the user's callbacks that such a call runs.

use super::Driver;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use sinew_base::contained;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::{self, Rc};
use std::sync::{self, Arc};

/// A worker that stays on its thread, and takes no lock.
#[derive(Clone, Copy, Debug)]
pub enum Local {}

/// A worker that any thread may use. Each call takes one lock, and lets go of it while it waits.
#[derive(Clone, Copy, Debug)]
pub enum Shared {}

/// What may be handed to a worker of kind `M`: anything if it is [`Local`], and what is `Send` if it is [`Shared`].
pub trait Fits<M>: sealed::Fits<M> {}

mod sealed {
    pub trait Fits<M> {}
    impl<T: ?Sized> Fits<super::Local> for T {}
    impl<T: ?Sized + Send> Fits<super::Shared> for T {}
}

impl<M, T: ?Sized + sealed::Fits<M>> Fits<M> for T {}

/// Owns a driver. Like a `RefCell`, but whoever has the driver can lend it back for a while.
pub(crate) struct DriverCell {
    /// `None` while a call has it.
    free: Cell<Option<NonNull<Driver>>>,
}

pub(crate) struct DriverGuard<'a> {
    hold: &'a DriverCell,
    driver: NonNull<Driver>,
}

impl DriverCell {
    fn new(driver: Driver) -> DriverCell {
        DriverCell { free: Cell::new(Some(Box::leak(Box::new(driver)).into())) }
    }

    /// It must not move from here on.
    fn settle(&self) {
        self.enter().deref_mut().hold = Some(self.into());
    }

    pub fn local(driver: Driver) -> Rc<DriverCell> {
        let hold = Rc::new(DriverCell::new(driver));
        hold.settle();
        hold
    }

    #[inline(always)]
    pub fn try_enter(&self) -> Option<DriverGuard<'_>> {
        self.free.take().map(|driver| DriverGuard { hold: self, driver })
    }

    #[inline(always)]
    pub fn enter(&self) -> DriverGuard<'_> {
        self.try_enter().unwrap_or_else(|| busy())
    }
}

/// The panic is caught where the callback was called, and fails its operation.
#[cold]
fn busy() -> ! {
    panic!("a reduction function, or a pack or unpack callback, cannot call Sinew")
}

impl Drop for DriverCell {
    fn drop(&mut self) {
        if let Some(driver) = self.free.take() {
            // SAFETY: no guard is left, so it is the pointer that came from the box.
            let mut driver = unsafe { Box::from_raw(driver.as_ptr()) };
            driver.hold = None;
            if driver.is_forked() {
                std::mem::forget(driver);
            }
        }
    }
}

impl Deref for DriverGuard<'_> {
    type Target = Driver;
    #[inline(always)]
    fn deref(&self) -> &Driver {
        // SAFETY: the guard has the only pointer that is in use.
        unsafe { self.driver.as_ref() }
    }
}

impl DerefMut for DriverGuard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Driver {
        // SAFETY: as above.
        unsafe { self.driver.as_mut() }
    }
}

impl Drop for DriverGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.hold.free.set(Some(self.driver));
    }
}

impl Driver {
    /// Runs the user's code, which may call Sinew, and so change anything in this driver.
    #[inline(always)]
    pub fn call_user<T>(&mut self, code: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: the hold owns this driver, and clears the pointer before it goes.
        let free = self.hold.map(|hold| &unsafe { hold.as_ref() }.free);
        // No guard outlives a call of ours, so the pointer is back by the time that `code` ends.
        free.inspect(|free| free.set(Some(self.into())));
        let outcome = contained(code);
        free.inspect(|free| free.set(None));
        outcome
    }
}

#[derive(Clone)]
enum Strong {
    Local(Rc<DriverCell>),
    Shared(Arc<ReentrantMutex<DriverCell>>),
}

/// A share in a driver, for a worker of kind `M`.
pub(crate) struct DriverRef<M>(Strong, PhantomData<M>);

// SAFETY: it is behind the lock. Such a driver has no team and no `Buffer`, so none of its `Rc`s
// has a clone outside, and all that users hand it is `Send`.
unsafe impl Send for DriverRef<Shared> {}
// SAFETY: as above.
unsafe impl Sync for DriverRef<Shared> {}

impl<M> Clone for DriverRef<M> {
    fn clone(&self) -> Self {
        DriverRef(self.0.clone(), PhantomData)
    }
}

/// The driver is let go of before the lock.
pub(crate) struct Visit<'a> {
    guard: DriverGuard<'a>,
    _lock: Option<ReentrantMutexGuard<'a, DriverCell>>,
}

impl DriverRef<Local> {
    pub fn local(hold: Rc<DriverCell>) -> Self {
        DriverRef(Strong::Local(hold), PhantomData)
    }
}

impl DriverRef<Shared> {
    pub fn shared(driver: Driver) -> Self {
        #[allow(clippy::arc_with_non_send_sync, reason = "see the `Send` of `DriverRef`")]
        let lock = Arc::new(ReentrantMutex::new(DriverCell::new(driver)));
        lock.lock().settle();
        DriverRef(Strong::Shared(lock), PhantomData)
    }
}

impl<M> DriverRef<M> {
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Strong::Shared(_))
    }

    /// `None` inside a callback that may not call Sinew.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<Visit<'_>> {
        match &self.0 {
            Strong::Local(hold) => Some(Visit { guard: hold.try_enter()?, _lock: None }),
            Strong::Shared(mutex) => {
                let lock = mutex.lock();
                // SAFETY: the visit keeps the lock for longer than this reference.
                Some(Visit { guard: unsafe { &*mutex.data_ptr() }.try_enter()?, _lock: Some(lock) })
            }
        }
    }

    #[inline(always)]
    pub fn enter(&self) -> Visit<'_> {
        self.try_enter().unwrap_or_else(|| busy())
    }

    /// For what the driver itself keeps.
    pub fn downgrade(&self) -> impl Fn() -> Option<DriverRef<M>> + use<M> {
        let (local, shared) = match &self.0 {
            Strong::Local(hold) => (Rc::downgrade(hold), sync::Weak::new()),
            Strong::Shared(mutex) => (rc::Weak::new(), Arc::downgrade(mutex)),
        };
        move || {
            local
                .upgrade()
                .map(Strong::Local)
                .or_else(|| shared.upgrade().map(Strong::Shared))
                .map(|strong| DriverRef(strong, PhantomData))
        }
    }
}

impl Deref for Visit<'_> {
    type Target = Driver;
    #[inline(always)]
    fn deref(&self) -> &Driver {
        &self.guard
    }
}

impl DerefMut for Visit<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.guard
    }
}
