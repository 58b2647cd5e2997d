//! Test data, and plain scalar arithmetic to compare the library's kernels with.

use sinew::{Element, Op};

/// Operands repeat after this many elements. It is prime, so no block lines up with it.
pub const PERIOD: usize = 251;

fn scramble(rank: usize, at: usize) -> u64 {
    let mixed =
        ((rank as u64) << 40 ^ at as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
}

pub trait Value: Element + PartialEq + std::fmt::Debug {
    /// Element `at` of a rank's data.
    fn of(rank: usize, at: usize) -> Self;
    /// As `of`, but such that `op` over all ranks gives one exact result in any order.
    fn operand(op: Op, rank: usize, at: usize) -> Self;
    fn apply(op: Op, left: Self, right: Self) -> Self;
    /// A different value.
    fn spoilt(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn of(rank: usize, at: usize) -> Self {
                (u128::from(scramble(rank, at)) * (1 << 64 | 1)) as Self
            }

            fn operand(op: Op, rank: usize, at: usize) -> Self {
                // Odd factors keep a long product from becoming zero.
                Self::of(rank, at % PERIOD) | Self::from(op == Op::Product)
            }

            fn apply(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => left.wrapping_add(right),
                    Op::Product => left.wrapping_mul(right),
                    Op::Min => left.min(right),
                    _ => left.max(right),
                }
            }

            fn spoilt(self) -> Self {
                !self
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn of(rank: usize, at: usize) -> Self {
                (scramble(rank, at) as i16) as Self / 4.0
            }

            fn operand(op: Op, rank: usize, at: usize) -> Self {
                let random = scramble(rank, at % PERIOD);
                match op {
                    Op::Product if rank < 64 => [2.0, -0.5, -2.0, 0.5][random as usize % 4],
                    Op::Product => [1.0, -1.0][random as usize % 2],
                    _ => (random as i8) as Self / 4.0 + 0.125,
                }
            }

            fn apply(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => left + right,
                    Op::Product => left * right,
                    Op::Min => left.min(right),
                    _ => left.max(right),
                }
            }

            fn spoilt(self) -> Self {
                Self::NAN
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);
floats!(f32, f64);
