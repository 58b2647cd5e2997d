//! The types that can be reduced, and the operations that each has.

use super::{Kernel, OP_BITS, Op, SIGNED};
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

macro_rules! datatypes {
    ($($variant:ident $name:literal $type:ty;)*) => {
        crate::text::named! {
            /// A type that can be reduced.
            Datatype: $($variant $name concat!("`", stringify!($type), "`");)*
        }

        impl Datatype {
            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Datatype::$variant => size_of::<$type>()),* }
            }

            /// The fastest code that this processor has for `op`, unless the type lacks it.
            #[inline]
            pub fn kernel(self, op: Op) -> Option<Kernel> {
                match self {
                    $(Datatype::$variant => Kernel::built_in::<$type>(op, Datatype::$variant.signature())),*
                }
            }
        }
    };
}

impl Datatype {
    /// Its part of a kernel's signature.
    #[inline(always)]
    const fn signature(self) -> u32 {
        // The signed types come first, in the order of the unsigned ones that follow them.
        let (code, unsigned) = (self as u32, Datatype::Uint8 as u32);
        if code < unsigned { (code + unsigned) << OP_BITS | SIGNED } else { code << OP_BITS }
    }
}

datatypes! {
    Int8 "int8" i8;
    Int16 "int16" i16;
    Int32 "int32" i32;
    Int64 "int64" i64;
    Int128 "int128" i128;
    Uint8 "uint8" u8;
    Uint16 "uint16" u16;
    Uint32 "uint32" u32;
    Uint64 "uint64" u64;
    Uint128 "uint128" u128;
    Float16 "float16" f16;
    Bfloat16 "bfloat16" bf16;
    Float32 "float32" f32;
    Float64 "float64" f64;
    Complex32 "float32_complex" Complex32;
    Complex64 "float64_complex" Complex64;
    LocatedInt32 "int32_loc" Located<i32>;
    LocatedInt64 "int64_loc" Located<i64>;
    LocatedUint32 "uint32_loc" Located<u32>;
    LocatedUint64 "uint64_loc" Located<u64>;
    LocatedFloat32 "float32_loc" Located<f32>;
    LocatedFloat64 "float64_loc" Located<f64>;
}
