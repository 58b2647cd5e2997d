//! How elements are combined.

use crate::memory::{Element, Plain};
use crate::{Error, Result};
use sinew_base::contained;
use sinew_core::coll::{self, Combine, Datatype, Kernel, Op};
use std::any::Any;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// What a collective combines elements with: an [`Op`], or a function of your own.
///
/// A function must be associative, and the same on every rank. If it panics the collective fails on
/// each rank that depends on it. It cannot call Sinew.
///
/// ```
/// let world = sinew::Job::join()?.world();
/// // Composes the maps x -> a * x + b, in rank order.
/// let compose = sinew::Reduction::new(|[a, b]: [u64; 2], [c, d]| [a * c, b * c + d]);
/// let mut map = [[0; 2]];
/// world.scan(&[[2, 1]], &mut map, &compose)?;
/// assert_eq!(map[0][0], 2 << world.rank());
/// # Ok::<(), sinew::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Reduction<T>(pub(super) Reducer, PhantomData<fn(T) -> T>);

#[derive(Clone, Debug)]
pub(crate) enum Reducer {
    Builtin(Datatype, Op),
    Function { function: Arc<dyn Any + Send + Sync>, combine: Combine, commutative: bool },
}

/// A value whose destructor does not unwind.
struct Contained<F>(ManuallyDrop<F>);

impl<F> Drop for Contained<F> {
    fn drop(&mut self) {
        // SAFETY: this is its only drop.
        contained(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

impl<T: Plain> Reduction<T> {
    /// A function whose left operand always comes from lower ranks than its right.
    pub fn new(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Reduction::of(function, false)
    }

    /// A function that takes its operands in any order, which allows more algorithms.
    pub fn commutative(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Reduction::of(function, true)
    }

    fn of<F: Fn(T, T) -> T + Send + Sync + 'static>(function: F, commutative: bool) -> Self {
        let combine: Combine = |context, left, right, to, bytes| {
            // SAFETY: the context is the function beside this pointer, and the rest is the contract of `Combine`.
            let all = || unsafe {
                coll::elementwise(left, right, to, bytes, &*(*context.cast::<Contained<F>>()).0)
            };
            contained(all).is_some()
        };
        let function = Arc::new(Contained(ManuallyDrop::new(function)));
        Reduction(Reducer::Function { function, combine, commutative }, PhantomData)
    }
}

impl<T: Element> From<Op> for Reduction<T> {
    #[inline]
    fn from(op: Op) -> Self {
        Reduction(Reducer::Builtin(T::DATATYPE, op), PhantomData)
    }
}

impl<T> From<&Reduction<T>> for Reduction<T> {
    fn from(reduction: &Reduction<T>) -> Self {
        Reduction(reduction.0.clone(), PhantomData)
    }
}

impl Reducer {
    #[inline]
    pub fn is_commutative(&self) -> bool {
        !matches!(self, Reducer::Function { commutative: false, .. })
    }

    /// # Safety
    /// This value, or a clone, must live for as long as the kernel is in use.
    #[inline]
    pub unsafe fn kernel(&self) -> Result<Kernel> {
        match self {
            Reducer::Builtin(datatype, op) => {
                datatype.kernel(*op).ok_or_else(|| lacks(*datatype, *op))
            }
            Reducer::Function { function, combine, .. } => {
                // SAFETY: the caller's contract. `combine` takes any bytes, and catches panics.
                Ok(unsafe { Kernel::custom(*combine, Arc::as_ptr(function).cast()) })
            }
        }
    }
}

#[cold]
fn lacks(datatype: Datatype, op: Op) -> Error {
    let has = Op::ALL.iter().filter(|&&op| datatype.kernel(op).is_some()).map(|op| op.name());
    let has = Vec::from_iter(has).join(", ");
    Error::Argument(format!("{} has no operation {}; it has {has}", datatype.name(), op.name()))
}
