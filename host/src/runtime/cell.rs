//! Who may use a driver: one call at a time, and the user's callbacks that such a call runs.

use super::Driver;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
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
pub trait Fits<M>: SealedFits<M> {}

/// It is not exported, so no other crate can implement [`Fits`].
pub trait SealedFits<M> {}
impl<T: ?Sized> SealedFits<Local> for T {}
impl<T: ?Sized + Send> SealedFits<Shared> for T {}
impl<M, T: ?Sized + SealedFits<M>> Fits<M> for T {}

/// Owns a driver, as a `RefCell` would, but is given it back while the user's callbacks run. It is
/// `None` while a call has the driver.
#[doc(hidden)]
pub struct DriverCell(Cell<Option<NonNull<Driver>>>);

/// The use of a driver. It goes back to its cell before the lock, if there is one, is released.
pub struct DriverGuard<'a, Lock = ()> {
    cell: &'a DriverCell,
    driver: NonNull<Driver>,
    _lock: Lock,
}

impl DriverCell {
    pub fn local(driver: Driver) -> Rc<DriverCell> {
        let cell = Rc::new(DriverCell(Cell::new(None)));
        cell.fill(driver);
        cell
    }

    /// The cell must not move from here on.
    fn fill(&self, mut driver: Driver) {
        driver.cell = Some(self.into());
        self.0.set(Some(Box::leak(Box::new(driver)).into()));
    }

    #[inline(always)]
    fn guard<Lock>(&self, _lock: Lock) -> Option<DriverGuard<'_, Lock>> {
        Some(DriverGuard { cell: self, driver: self.0.take()?, _lock })
    }

    /// `None` inside a callback that may not call Sinew.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<DriverGuard<'_>> {
        self.guard(())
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
        let Some(driver) = self.0.take() else { return };
        // SAFETY: no guard is left, so it is the pointer that came from the box.
        let mut driver = unsafe { Box::from_raw(driver.as_ptr()) };
        driver.cell = None;
        if driver.is_forked() {
            std::mem::forget(driver);
        }
    }
}

impl<Lock> Deref for DriverGuard<'_, Lock> {
    type Target = Driver;
    #[inline(always)]
    fn deref(&self) -> &Driver {
        // SAFETY: the guard has the only pointer that is in use.
        unsafe { self.driver.as_ref() }
    }
}

impl<Lock> DerefMut for DriverGuard<'_, Lock> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Driver {
        // SAFETY: as above.
        unsafe { self.driver.as_mut() }
    }
}

impl<Lock> Drop for DriverGuard<'_, Lock> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cell.0.set(Some(self.driver));
    }
}

impl Driver {
    /// Runs the user's code, which may call Sinew, and so change anything in this driver. `None` if it panicked.
    #[inline(always)]
    pub fn call_user<T>(&mut self, code: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: the cell owns this driver, and clears the pointer before it goes.
        let slot = self.cell.map(|cell| &unsafe { cell.as_ref() }.0);
        if let Some(slot) = slot {
            slot.set(Some(self.into()));
        }
        // No guard outlives a call of ours, so the pointer is back by the time that `code` ends.
        let outcome = sinew_base::contained(code);
        if let Some(slot) = slot {
            slot.set(None);
        }
        outcome
    }
}

#[derive(Clone)]
enum Counted {
    Local(Rc<DriverCell>),
    Shared(Arc<(ReentrantMutex<()>, DriverCell)>),
}

/// A counted reference to a driver, for a worker of kind `M`.
pub(crate) struct DriverRef<M>(Counted, PhantomData<M>);

// SAFETY: its cell is used only under the lock. Such a driver has no team and no `Buffer`, so none
// of its `Rc`s has a clone outside, and all that users hand it is `Send`.
unsafe impl Send for DriverRef<Shared> {}
// SAFETY: as above.
unsafe impl Sync for DriverRef<Shared> {}

impl<M> Clone for DriverRef<M> {
    fn clone(&self) -> Self {
        DriverRef(self.0.clone(), PhantomData)
    }
}

impl DriverRef<Local> {
    pub fn local(cell: Rc<DriverCell>) -> Self {
        DriverRef(Counted::Local(cell), PhantomData)
    }
}

impl DriverRef<Shared> {
    pub fn shared(driver: Driver) -> Self {
        #[allow(clippy::arc_with_non_send_sync, reason = "see the `Send` of `DriverRef`")]
        let shared = Arc::new((ReentrantMutex::new(()), DriverCell(Cell::new(None))));
        shared.1.fill(driver);
        DriverRef(Counted::Shared(shared), PhantomData)
    }
}

impl<M> DriverRef<M> {
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Counted::Shared(_))
    }

    /// `None` inside a callback that may not call Sinew.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<DriverGuard<'_, Option<ReentrantMutexGuard<'_, ()>>>> {
        match &self.0 {
            Counted::Local(cell) => cell.guard(None),
            Counted::Shared(shared) => shared.1.guard(Some(shared.0.lock())),
        }
    }

    #[inline(always)]
    pub fn enter(&self) -> DriverGuard<'_, Option<ReentrantMutexGuard<'_, ()>>> {
        self.try_enter().unwrap_or_else(|| busy())
    }

    /// A weak reference, for what the driver itself keeps. Calling it upgrades it.
    pub fn downgrade(&self) -> impl Fn() -> Option<DriverRef<M>> + use<M> {
        let (local, shared) = match &self.0 {
            Counted::Local(cell) => (Rc::downgrade(cell), sync::Weak::new()),
            Counted::Shared(shared) => (rc::Weak::new(), Arc::downgrade(shared)),
        };
        move || {
            let local = local.upgrade().map(Counted::Local);
            Some(DriverRef(local.or_else(|| shared.upgrade().map(Counted::Shared))?, PhantomData))
        }
    }
}
