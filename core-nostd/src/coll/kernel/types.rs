//! The types that can be reduced, and the operations that each has.

use super::{Kernel, OP_BITS, Op, SIGNED, arithmetic, loops};
use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

macro_rules! complex {
    ($($name:ident $part:ident),*) => {$(
        #[doc = concat!("A complex number of two `", stringify!($part), "`, laid out as C's.")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name {
            /// The real part.
            pub re: $part,
            /// The imaginary part.
            pub im: $part,
        }
    )*};
}

complex!(Complex32 f32, Complex64 f64);

/// A value and where it was found, for [`Op::MinLoc`] and [`Op::MaxLoc`]. It has no padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    index: u64,
}

impl<T: Copy> Located<T> {
    /// `index` is any number, such as a rank.
    #[inline]
    pub const fn new(value: T, index: u64) -> Self {
        Located { value, index }
    }

    /// The value.
    #[inline]
    pub const fn value(&self) -> T {
        self.value
    }

    /// Where it was found.
    #[inline]
    pub const fn index(&self) -> u64 {
        self.index
    }
}

/// Compiles a loop once, in this crate, and not in each crate that inlines [`Datatype::kernel`].
macro_rules! once {
    ($type:ident, $choice:expr) => {{
        fn choose() -> super::$type {
            $choice
        }
        choose()
    }};
}

macro_rules! kernel {
    (integer $type:ty, $op:ident) => {
        kernel!(@ $op, None, loops::combine::<$type>, Sum Product Min Max LogicalAnd LogicalOr LogicalXor BitAnd BitOr BitXor)
    };
    (float $type:ty, $op:ident) => {
        kernel!(@ $op, Some(once!(Divide, loops::divide::<$type>())), loops::combine::<$type>, Sum Product Min Max)
    };
    (half $type:ty, $op:ident) => {
        kernel!(@ $op, Some(once!(Divide, loops::divide::<$type>())), loops::combine_f16::<>, Sum Product Min Max)
    };
    (complex $type:ty, $op:ident) => {
        kernel!(@ $op, Some(once!(Divide, loops::divide::<$type>())), loops::combine::<$type>, Sum Product)
    };
    (located $type:ty, $op:ident) => {
        kernel!(@ $op, None, loops::combine::<$type>, MinLoc MaxLoc)
    };
    (@ $op:ident, $divide:expr, loops::$function:ident::<$type:ty>, $($has:ident)*) => {
        kernel!(@@ $op, $divide, $($has => loops::$function::<$type, arithmetic::$has>()),*)
    };
    (@ $op:ident, $divide:expr, loops::$function:ident::<>, $($has:ident)*) => {
        kernel!(@@ $op, $divide, $($has => loops::$function::<arithmetic::$has>()),*)
    };
    (@@ $op:ident, $divide:expr, $($has:ident => $combine:expr),*) => {{
        let divide = if $op == Op::Average { Some($divide?) } else { None };
        let combine = match if $op == Op::Average { Op::Sum } else { $op } {
            $(Op::$has => once!(Combine, $combine),)*
            _ => return None,
        };
        Some(Kernel { combine, context: core::ptr::null(), divide, signature: $op as u32 })
    }};
}

macro_rules! datatypes {
    ($($variant:ident, $name:literal, $class:ident $type:ty;)*) => {
        /// A type that can be reduced.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Datatype { $(#[doc = concat!("`", stringify!($type), "`")] $variant),* }

        impl Datatype {
            /// Every type.
            pub const ALL: &'static [Datatype] = &[$(Datatype::$variant),*];

            /// Its name, as UCC spells it where UCC has the type.
            pub const fn name(self) -> &'static str {
                match self { $(Datatype::$variant => $name),* }
            }

            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Datatype::$variant => size_of::<$type>()),* }
            }

            /// The fastest code that this processor has for `op`, unless the type lacks it.
            #[inline]
            pub fn kernel(self, op: Op) -> Option<Kernel> {
                match self {
                    $(Datatype::$variant => {
                        let kernel: Kernel = kernel!($class $type, op)?;
                        let signature = kernel.signature | Datatype::$variant.signature();
                        Some(Kernel { signature, ..kernel })
                    })*
                }
            }
        }
    };
}

impl Datatype {
    /// Its part of a kernel's signature.
    #[inline(always)]
    const fn signature(self) -> u32 {
        let (unsigned, sign) = match self {
            Datatype::Int8 => (Datatype::Uint8, SIGNED),
            Datatype::Int16 => (Datatype::Uint16, SIGNED),
            Datatype::Int32 => (Datatype::Uint32, SIGNED),
            Datatype::Int64 => (Datatype::Uint64, SIGNED),
            Datatype::Int128 => (Datatype::Uint128, SIGNED),
            other => (other, 0),
        };
        (unsigned as u32) << OP_BITS | sign
    }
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
    Float16, "float16", half f16;
    Bfloat16, "bfloat16", float bf16;
    Float32, "float32", float f32;
    Float64, "float64", float f64;
    Complex32, "float32_complex", complex Complex32;
    Complex64, "float64_complex", complex Complex64;
    LocatedInt32, "int32_loc", located Located<i32>;
    LocatedInt64, "int64_loc", located Located<i64>;
    LocatedUint32, "uint32_loc", located Located<u32>;
    LocatedUint64, "uint64_loc", located Located<u64>;
    LocatedFloat32, "float32_loc", located Located<f32>;
    LocatedFloat64, "float64_loc", located Located<f64>;
}
