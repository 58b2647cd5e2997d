//! Element-wise reductions. On x86-64 each is compiled twice, and AVX2 is chosen at run time.

mod arithmetic;
mod loops;
mod types;

pub use loops::elementwise;
pub use types::{Complex32, Complex64, Datatype, Located};

crate::text::named! {
    /// A built-in reduction. [`Datatype::kernel`] says which types have it.
    Op:
    Sum "sum" "Addition. Integers wrap around.";
    Product "prod" "Multiplication. Integers wrap around.";
    Min "min" "The least value. If any is NaN, so is the result.";
    Max "max" "The greatest value. If any is NaN, so is the result.";
    Average "avg" "The sum, divided by the number of ranks in it. Integers do not have it.";
    LogicalAnd "land" "Of two integers: 1 if neither is zero, and otherwise 0.";
    LogicalOr "lor" "Of two integers: 1 if either is not zero, and otherwise 0.";
    LogicalXor "lxor" "Of two integers: 1 if just one is zero, and otherwise 0.";
    BitAnd "band" "Bitwise and.";
    BitOr "bor" "Bitwise or.";
    BitXor "bxor" "Bitwise exclusive or.";
    MinLoc "minloc" "The least [`Located`] value, with the lowest index that has it. NaN comes first.";
    MaxLoc "maxloc" "The greatest [`Located`] value, with the lowest index that has it. NaN comes first.";
}

/// `to = left ∘ right` for the whole elements in `bytes` bytes. It returns whether it could.
/// The three need no alignment, and `to` may be the same as either operand.
pub type Combine = unsafe fn(
    context: *const (),
    left: *const u8,
    right: *const u8,
    to: *mut u8,
    bytes: usize,
) -> bool;

/// Divides the elements in `bytes` bytes, for which `values` must be valid.
type Divide = unsafe fn(values: *mut u8, bytes: usize, divisor: u32);

/// One reduction on one type.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    combine: Combine,
    context: *const (),
    /// What makes an average of a sum.
    pub(super) divide: Option<Divide>,
    /// Tells it from other kernels, in any process: the operation, the type, and [`SIGNED`].
    pub(super) signature: u32,
}

const OP_BITS: u32 = 4;
const TYPE_BITS: u32 = 5;
/// Set in the signature of a signed integer type, which is otherwise that of the unsigned one.
const SIGNED: u32 = 1 << (OP_BITS + TYPE_BITS);
/// The width of a kernel's signature.
pub(super) const SIGNATURE_BITS: u32 = OP_BITS + TYPE_BITS + 1;
/// The signature of every reduction of the caller's own.
const CUSTOM: u32 = (1 << OP_BITS) - 1;

static_assertions::const_assert!(
    Op::ALL.len() <= CUSTOM as usize && Datatype::ALL.len() <= 1 << TYPE_BITS
);

impl Kernel {
    #[inline(always)]
    fn built_in<T: arithmetic::Reducible>(op: Op, signature: u32) -> Option<Kernel> {
        let divide = if op == Op::Average { Some(T::DIVIDE?) } else { None };
        let combine = T::combine(if op == Op::Average { Op::Sum } else { op })?;
        let signature = op as u32 | signature;
        Some(Kernel { combine, context: core::ptr::null(), divide, signature })
    }

    /// A reduction of the caller's own.
    ///
    /// # Safety
    /// For as long as the kernel is in use, `combine` must be safe to call with `context` on any
    /// bytes, which another process may be changing. It must not unwind.
    pub const unsafe fn custom(combine: Combine, context: *const ()) -> Kernel {
        Kernel { combine, context, divide: None, signature: CUSTOM }
    }

    /// The same reduction, which ranks may mix with that of the other signedness.
    #[inline]
    #[must_use]
    pub const fn of_either_sign(self) -> Kernel {
        Kernel { signature: self.signature & !SIGNED, ..self }
    }

    /// Runs its [`Combine`].
    ///
    /// # Safety
    /// All three must be valid for `bytes` bytes.
    #[inline]
    #[must_use]
    pub unsafe fn apply(
        self,
        left: *const u8,
        right: *const u8,
        to: *mut u8,
        bytes: usize,
    ) -> bool {
        // SAFETY: the caller's contract, and that of whoever made the kernel.
        unsafe { (self.combine)(self.context, left, right, to, bytes) }
    }
}
