//! What each operation does to two elements.

use super::{Complex32, Complex64, Located};
use half::{bf16, f16};

pub(super) trait Binary<T> {
    fn apply(left: T, right: T) -> T;
}

pub(super) trait Scale {
    fn over(self, divisor: u32) -> Self;
}

macro_rules! markers {
    ($($op:ident)*) => { $(pub(super) struct $op;)* };
}

markers!(Sum Product Min Max LogicalAnd LogicalOr LogicalXor BitAnd BitOr BitXor MinLoc MaxLoc);

macro_rules! binary {
    ($type:ty, |$left:ident, $right:ident| $($op:ident => $body:expr),* $(,)?) => {$(
        impl Binary<$type> for $op {
            #[inline(always)]
            fn apply($left: $type, $right: $type) -> $type {
                $body
            }
        }
    )*};
}

macro_rules! scale {
    ($type:ty, |$sum:ident, $divisor:ident| $body:expr) => {
        impl Scale for $type {
            #[inline(always)]
            fn over(self, $divisor: u32) -> Self {
                let $sum = self;
                $body
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        binary!($type, |left, right|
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
        binary!($type, |left, right|
            Sum => left + right,
            Product => left * right,
            Min => if (right < left) | right.is_nan() { right } else { left },
            Max => if (right > left) | right.is_nan() { right } else { left },
        );
        binary!($complex, |left, right|
            Sum => $complex { re: left.re + right.re, im: left.im + right.im },
            Product => $complex {
                re: left.re * right.re - left.im * right.im,
                im: left.re * right.im + left.im * right.re,
            },
        );
        scale!($type, |sum, divisor| sum / divisor as $type);
        scale!($complex, |sum, divisor| $complex { re: sum.re.over(divisor), im: sum.im.over(divisor) });
    )*};
}

floats!(f32 Complex32, f64 Complex64);

/// Each operation is done in `f32` and rounded to nearest, which is as good as done exactly.
macro_rules! halves {
    ($($type:ident $widen:expr, $narrow:expr;)*) => {$(
        binary!($type, |left, right|
            Sum => $narrow(Sum::apply($widen(left), $widen(right))),
            Product => $narrow(Product::apply($widen(left), $widen(right))),
            Min => $narrow(Min::apply($widen(left), $widen(right))),
            Max => $narrow(Max::apply($widen(left), $widen(right))),
        );
        scale!($type, |sum, divisor| $narrow($widen(sum).over(divisor)));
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
    f16 f16::to_f32, f16::from_f32;
    bf16 widen_bf16, round_to_bf16;
}

/// Whether `right` wins, given whether each value beats the other.
#[inline(always)]
fn pick<T: Copy + PartialOrd>(
    left: Located<T>,
    right: Located<T>,
    beats: impl Fn(T, T) -> bool,
) -> Located<T> {
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    let beats = |first: T, second: T| beats(first, second) | (is_nan(first) & !is_nan(second));
    let (ours, theirs) = (left.value(), right.value());
    if beats(theirs, ours) | (!beats(ours, theirs) & (right.index() < left.index())) {
        right
    } else {
        left
    }
}

impl<T: Copy + PartialOrd> Binary<Located<T>> for MinLoc {
    #[inline(always)]
    fn apply(left: Located<T>, right: Located<T>) -> Located<T> {
        pick(left, right, |first, second| first < second)
    }
}

impl<T: Copy + PartialOrd> Binary<Located<T>> for MaxLoc {
    #[inline(always)]
    fn apply(left: Located<T>, right: Located<T>) -> Located<T> {
        pick(left, right, |first, second| first > second)
    }
}
