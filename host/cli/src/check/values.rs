//! Test data, and plain scalar arithmetic to compare the library's kernels with.

use sinew::{Complex32, Complex64, Datatype, Element, Located, Op, Reduction, bf16, f16};
use std::sync::LazyLock;

pub fn scramble(parts: &[usize]) -> u64 {
    parts.iter().fold(1u64, |state, &part| {
        let mixed = (state ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reducer {
    Builtin(Op),
    Commutative,
    Ordered,
}

impl Reducer {
    pub fn all() -> &'static [Reducer] {
        static ALL: LazyLock<Vec<Reducer>> = LazyLock::new(|| {
            Op::ALL
                .iter()
                .copied()
                .map(Reducer::Builtin)
                .chain([Reducer::Commutative, Reducer::Ordered])
                .collect()
        });
        &ALL
    }

    pub fn name(self) -> &'static str {
        match self {
            Reducer::Builtin(op) => op.name(),
            Reducer::Commutative => "commutative",
            Reducer::Ordered => "ordered",
        }
    }

    pub fn suits(self, datatype: Datatype) -> bool {
        if let Reducer::Builtin(op) = self {
            datatype.kernel(op).is_some()
        } else {
            datatype == Datatype::Uint64
        }
    }

    pub fn reduction<T: Value>(self) -> Reduction<T> {
        let function = move |left, right| T::apply(self, left, right);
        match self {
            Reducer::Builtin(op) => op.into(),
            Reducer::Commutative => Reduction::commutative(function),
            Reducer::Ordered => Reduction::new(function),
        }
    }
}

use Reducer::Builtin;

pub trait Value: Element + PartialEq + std::fmt::Debug {
    fn of(random: u64) -> Self;
    /// As `of`, but such that the reduction over all ranks gives one exact result in any order.
    fn operand(reducer: Reducer, rank: usize, random: u64) -> Self;
    fn apply(reducer: Reducer, left: Self, right: Self) -> Self;

    fn over(self, _ranks: usize) -> Self {
        self
    }

    fn reduce(reducer: Reducer, operands: impl ExactSizeIterator<Item = Self>) -> Self {
        let ranks = operands.len();
        let sum =
            operands.reduce(|left, right| Self::apply(reducer, left, right)).unwrap_or(Self::of(0));
        if reducer == Builtin(Op::Average) { sum.over(ranks) } else { sum }
    }

    /// A different value.
    fn spoilt(self) -> Self {
        if self == Self::of(3) { Self::of(4) } else { Self::of(3) }
    }
}

/// Composes the maps `x -> high * x + low`, which is associative and does not commute.
fn compose(left: u64, right: u64) -> u64 {
    let [(a, b), (c, d)] = [left, right].map(|word| ((word >> 32) as u32, word as u32));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn of(random: u64) -> Self {
                (u128::from(random) * (1 << 64 | 1)) as Self
            }

            /// Chosen so that a long reduction does not settle on one value.
            fn operand(reducer: Reducer, _: usize, random: u64) -> Self {
                let [first, second, third] = [0, 19, 41].map(|bits| Self::of(random.rotate_left(bits)));
                match reducer {
                    Builtin(Op::Product) => first | 1,
                    Builtin(Op::LogicalAnd) if random >> 61 == 0 => 0,
                    Builtin(Op::LogicalOr) if random >> 61 != 0 => 0,
                    Builtin(Op::LogicalXor) if random >> 63 == 0 => 0,
                    Builtin(Op::BitAnd) => first | second | third,
                    Builtin(Op::BitOr) => first & second & third,
                    Reducer::Ordered => Self::of(random | 1 << 32),
                    _ => first,
                }
            }

            fn apply(reducer: Reducer, left: Self, right: Self) -> Self {
                match reducer {
                    Builtin(Op::Sum) => left.wrapping_add(right),
                    Builtin(Op::Product) => left.wrapping_mul(right),
                    Builtin(Op::Min) => left.min(right),
                    Builtin(Op::Max) => left.max(right),
                    Builtin(Op::LogicalAnd) => (left != 0 && right != 0).into(),
                    Builtin(Op::LogicalOr) => (left != 0 || right != 0).into(),
                    Builtin(Op::LogicalXor) => ((left == 0) != (right == 0)).into(),
                    Builtin(Op::BitAnd) => left & right,
                    Builtin(Op::BitOr) => left | right,
                    Builtin(_) => left ^ right,
                    Reducer::Commutative => left.wrapping_add(right).wrapping_add(7),
                    Reducer::Ordered => compose(left as u64, right as u64) as Self,
                }
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

/// Each type is worked in `f64`. Sums of up to `terms` operands of up to `reach` are exact in it.
macro_rules! floats {
    ($($type:ty, $narrow:expr, $reach:literal, $terms:literal;)*) => {$(
        impl Value for $type {
            fn of(random: u64) -> Self {
                $narrow(f64::from(random as i16) / 4.0)
            }

            fn operand(reducer: Reducer, rank: usize, random: u64) -> Self {
                match reducer {
                    Builtin(Op::Product) => $narrow([1.0, -1.0, 2.0, -0.5][random as usize % if rank < 12 { 4 } else { 2 }]),
                    Builtin(Op::Min | Op::Max) => Self::of(random),
                    _ if rank >= $terms => $narrow(0.0),
                    _ => $narrow(((random % (2 * $reach + 1)) as f64 - $reach as f64) / 4.0),
                }
            }

            fn apply(reducer: Reducer, left: Self, right: Self) -> Self {
                let (left, right) = (f64::from(left), f64::from(right));
                $narrow(match reducer {
                    Builtin(Op::Product) => left * right,
                    Builtin(Op::Min) => left.min(right),
                    Builtin(Op::Max) => left.max(right),
                    _ => left + right,
                })
            }

            fn over(self, ranks: usize) -> Self {
                $narrow(f64::from(self) / ranks as f64)
            }
        }
    )*};
}

floats! {
    f16, f16::from_f64, 8, 256;
    bf16, bf16::from_f64, 3, 85;
    f32, |wide: f64| wide as f32, 255, 65536;
    f64, std::convert::identity, 1_000_000, 1_000_000_000;
}

macro_rules! complexes {
    ($($type:ident $part:ty),*) => {$(
        impl Value for $type {
            fn of(random: u64) -> Self {
                $type { re: <$part>::of(random), im: <$part>::of(random >> 32) }
            }

            fn operand(reducer: Reducer, rank: usize, random: u64) -> Self {
                let units = [(1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0), (1.0, 1.0), (2.0, -1.0)];
                let (re, im) = match reducer {
                    Builtin(Op::Product) => units[random as usize % if rank < 12 { 6 } else { 4 }],
                    _ => (<$part>::operand(reducer, rank, random), <$part>::operand(reducer, rank, random >> 32)),
                };
                $type { re, im }
            }

            fn apply(reducer: Reducer, $type { re: a, im: b }: Self, $type { re: c, im: d }: Self) -> Self {
                let (re, im) = if reducer == Builtin(Op::Product) { (a * c - b * d, a * d + b * c) } else { (a + c, b + d) };
                $type { re, im }
            }

            fn over(self, ranks: usize) -> Self {
                $type { re: self.re.over(ranks), im: self.im.over(ranks) }
            }
        }
    )*};
}

complexes!(Complex32 f32, Complex64 f64);

impl<T: Value + PartialOrd> Value for Located<T>
where
    Located<T>: Element,
{
    fn of(random: u64) -> Self {
        Located::new(T::of(random), random >> 20)
    }

    /// There are few values, so that ties are common.
    fn operand(_: Reducer, _: usize, random: u64) -> Self {
        Located::new(T::of(scramble(&[random as usize % 5])), random >> 20)
    }

    fn apply(reducer: Reducer, left: Self, right: Self) -> Self {
        match left.value() == right.value() {
            true => Located::new(left.value(), left.index().min(right.index())),
            false if (left.value() < right.value()) == (reducer == Builtin(Op::MinLoc)) => left,
            false => right,
        }
    }
}
