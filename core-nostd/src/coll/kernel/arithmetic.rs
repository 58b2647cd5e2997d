//! What each operation does to two elements.

use super::loops::{combine, combine_f16, elementwise};
use super::{Combine, Complex32, Complex64, Divide, Located, Op};
use half::{bf16, f16};

pub(super) trait Binary<T> {
    fn apply(left: T, right: T) -> T;
}

/// The loops of a type.
pub(super) trait Reducible {
    const DIVIDE: Option<Divide> = None;
    fn combine(op: Op) -> Option<Combine>;
}

macro_rules! markers {
    ($($op:ident)*) => { $(pub(super) struct $op;)* };
}

markers!(Sum Product Min Max LogicalAnd LogicalOr LogicalXor BitAnd BitOr BitXor MinLoc MaxLoc);

/// Takes a type, the function that makes the loop of a marker `B`, each operation, and the average.
macro_rules! operations {
    ($type:ty, $loop:expr, |$left:ident, $right:ident| $($op:ident => $body:expr,)* $(|$sum:ident, $ranks:ident| $average:expr)?) => {
        $(impl Binary<$type> for $op {
            #[inline(always)]
            fn apply($left: $type, $right: $type) -> $type {
                $body
            }
        })*

        impl Reducible for $type {
            // SAFETY: the contract of `Divide`.
            $(const DIVIDE: Option<Divide> = Some(|sums, bytes, $ranks| unsafe {
                elementwise(sums, sums, sums, bytes, |$sum: $type, _| $average)
            });)?

            #[inline(always)]
            fn combine(op: Op) -> Option<Combine> {
                match op {
                    $(Op::$op => {
                        /// Compiles the loop in this crate, and not in each that inlines the choice.
                        fn choose() -> Combine {
                            type B = $op;
                            $loop()
                        }
                        Some(choose())
                    })*
                    _ => None,
                }
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        operations!($type, combine::<$type, B>, |left, right|
            Sum => left.wrapping_add(right),
            Product => left.wrapping_mul(right),
            Min => left.min(right),
            Max => left.max(right),
            LogicalAnd => ((left != 0) & (right != 0)).into(),
            LogicalOr => (left | right != 0).into(),
            LogicalXor => ((left != 0) ^ (right != 0)).into(),
            BitAnd => left & right,
            BitOr => left | right,
            BitXor => left ^ right,
        );
    )*};
}

integers!(i8 i16 i32 i64 i128 u8 u16 u32 u64 u128);

macro_rules! floats {
    ($($type:ident $complex:ident),*) => {$(
        operations!($type, combine::<$type, B>, |left, right|
            Sum => left + right,
            Product => left * right,
            Min => if (right < left) | right.is_nan() { right } else { left },
            Max => if (right > left) | right.is_nan() { right } else { left },
            |sum, ranks| sum / ranks as $type
        );
        operations!($complex, combine::<$complex, B>, |left, right|
            Sum => $complex { re: left.re + right.re, im: left.im + right.im },
            Product => $complex {
                re: left.re * right.re - left.im * right.im,
                im: left.re * right.im + left.im * right.re,
            },
            |sum, ranks| $complex { re: sum.re / ranks as $type, im: sum.im / ranks as $type }
        );
    )*};
}

floats!(f32 Complex32, f64 Complex64);

/// Each operation is done in `f32` and rounded to nearest, which is as good as done exactly.
macro_rules! halves {
    ($($type:ident $loop:expr, $widen:expr, $narrow:expr;)*) => {$(
        operations!($type, $loop, |left, right|
            Sum => $narrow(Sum::apply($widen(left), $widen(right))),
            Product => $narrow(Product::apply($widen(left), $widen(right))),
            Min => $narrow(Min::apply($widen(left), $widen(right))),
            Max => $narrow(Max::apply($widen(left), $widen(right))),
            |sum, ranks| $narrow($widen(sum) / ranks as f32)
        );
    )*};
}

/// With no branch, unlike the library's.
#[inline(always)]
fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits(((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16)
}

#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

halves! {
    f16 combine_f16::<B>, f16::to_f32, f16::from_f32;
    bf16 combine::<bf16, B>, widen_bf16, round_to_bf16;
}

/// The winner, given whether one value beats another.
#[inline(always)]
fn pick<T: Copy + PartialOrd>(
    left: Located<T>,
    right: Located<T>,
    beats: impl Fn(T, T) -> bool,
) -> Located<T> {
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    let beats = |first: T, second: T| beats(first, second) | (is_nan(first) & !is_nan(second));
    let (ours, theirs) = (left.value(), right.value());
    let wins = beats(theirs, ours) | (!beats(ours, theirs) & (right.index() < left.index()));
    if wins { right } else { left }
}

macro_rules! located {
    ($($type:ty)*) => {$(
        operations!(Located<$type>, combine::<Located<$type>, B>, |left, right|
            MinLoc => pick(left, right, |first, second| first < second),
            MaxLoc => pick(left, right, |first, second| first > second),
        );
    )*};
}

located!(i32 i64 u32 u64 f32 f64);
