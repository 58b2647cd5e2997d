//! Element-wise reductions. On x86-64 each is compiled twice, and AVX2 is chosen at run time.

/// A reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Addition. Integers wrap around.
    Sum,
    /// Multiplication. Integers wrap around.
    Product,
    /// The least value. If any is NaN, so is the result.
    Min,
    /// The greatest value. If any is NaN, so is the result.
    Max,
}

impl Op {
    /// Every reduction.
    pub const ALL: &'static [Op] = &[Op::Sum, Op::Product, Op::Min, Op::Max];

    /// Its name, as UCC spells it.
    pub const fn name(self) -> &'static str {
        match self {
            Op::Sum => "sum",
            Op::Product => "prod",
            Op::Min => "min",
            Op::Max => "max",
        }
    }
}

/// One reduction on one type.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(unsafe fn(*const u8, *const u8, *mut u8, usize));

impl Kernel {
    /// `to = left ∘ right`, for the whole elements in `bytes` bytes.
    ///
    /// # Safety
    /// All three must be valid for `bytes` bytes. They need no alignment, and `to` may be the same
    /// as either operand.
    #[inline]
    pub unsafe fn apply(self, left: *const u8, right: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's contract, and `kernel` picked a function that this processor runs.
        unsafe { self.0(left, right, to, bytes) }
    }
}

trait Combine<T> {
    fn combine(left: T, right: T) -> T;
}

/// # Safety
/// As [`Kernel::apply`], and any bytes must be a valid `T`.
#[inline(always)]
unsafe fn portable<T: Copy, C: Combine<T>>(
    left: *const u8,
    right: *const u8,
    to: *mut u8,
    bytes: usize,
) {
    // A block is loaded whole before it is stored, which lets the compiler use vectors although
    // the result may alias an operand.
    const BLOCK: usize = 32;
    let (left, right, to) = (left.cast::<T>(), right.cast::<T>(), to.cast::<T>());
    let count = bytes / size_of::<T>();
    let blocked = count - count % BLOCK;
    // SAFETY: every access is to the first `count` elements.
    unsafe {
        for at in (0..blocked).step_by(BLOCK) {
            let mut block = left.add(at).cast::<[T; BLOCK]>().read_unaligned();
            let other = right.add(at).cast::<[T; BLOCK]>().read_unaligned();
            for lane in 0..BLOCK {
                block[lane] = C::combine(block[lane], other[lane]);
            }
            to.add(at).cast::<[T; BLOCK]>().write_unaligned(block);
        }
        for at in blocked..count {
            to.add(at).write_unaligned(C::combine(
                left.add(at).read_unaligned(),
                right.add(at).read_unaligned(),
            ));
        }
    }
}

#[inline]
fn kernel<T: Copy + zerocopy::FromBytes, C: Combine<T>>() -> Kernel {
    #[cfg(target_arch = "x86_64")]
    {
        cpufeatures::new!(has_avx2, "avx2");

        #[target_feature(enable = "avx2")]
        unsafe fn avx2<T: Copy, C: Combine<T>>(
            left: *const u8,
            right: *const u8,
            to: *mut u8,
            bytes: usize,
        ) {
            // SAFETY: the caller's contract.
            unsafe { portable::<T, C>(left, right, to, bytes) }
        }

        if has_avx2::get() {
            return Kernel(avx2::<T, C>);
        }
    }
    Kernel(portable::<T, C>)
}

struct Sum;
struct Product;
struct Min;
struct Max;

macro_rules! combine {
    ($op:ident, $type:ty, |$left:ident, $right:ident| $body:expr) => {
        impl Combine<$type> for $op {
            #[inline(always)]
            fn combine($left: $type, $right: $type) -> $type {
                $body
            }
        }
    };
}

macro_rules! arithmetic {
    (integer $type:ty) => {
        combine!(Sum, $type, |left, right| left.wrapping_add(right));
        combine!(Product, $type, |left, right| left.wrapping_mul(right));
        combine!(Min, $type, |left, right| left.min(right));
        combine!(Max, $type, |left, right| left.max(right));
    };
    (float $type:ty) => {
        combine!(Sum, $type, |left, right| left + right);
        combine!(Product, $type, |left, right| left * right);
        combine!(Min, $type, |left, right| if right < left || right.is_nan() {
            right
        } else {
            left
        });
        combine!(Max, $type, |left, right| if right > left || right.is_nan() {
            right
        } else {
            left
        });
    };
}

macro_rules! datatypes {
    ($($variant:ident, $name:literal, $class:ident $type:ty;)*) => {
        /// A type that can be reduced.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Datatype { $(#[doc = concat!("`", stringify!($type), "`")] $variant),* }

        $(arithmetic!($class $type);)*

        impl Datatype {
            /// Every type.
            pub const ALL: &'static [Datatype] = &[$(Datatype::$variant),*];

            /// Its name, as UCC spells it.
            pub const fn name(self) -> &'static str {
                match self { $(Datatype::$variant => $name),* }
            }

            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Datatype::$variant => size_of::<$type>()),* }
            }

            /// The fastest code that this processor has for `op`.
            #[inline]
            pub fn kernel(self, op: Op) -> Kernel {
                match (self, op) {
                    $(
                        (Datatype::$variant, Op::Sum) => kernel::<$type, Sum>(),
                        (Datatype::$variant, Op::Product) => kernel::<$type, Product>(),
                        (Datatype::$variant, Op::Min) => kernel::<$type, Min>(),
                        (Datatype::$variant, Op::Max) => kernel::<$type, Max>(),
                    )*
                }
            }
        }
    };
}

datatypes! {
    Int8, "int8", integer i8;
    Int16, "int16", integer i16;
    Int32, "int32", integer i32;
    Int64, "int64", integer i64;
    Int128, "int128", integer i128;
    Uint8, "uint8", integer u8;
    Uint16, "uint16", integer u16;
    Uint32, "uint32", integer u32;
    Uint64, "uint64", integer u64;
    Uint128, "uint128", integer u128;
    Float32, "float32", float f32;
    Float64, "float64", float f64;
}
