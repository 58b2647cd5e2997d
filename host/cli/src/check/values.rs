//! Test data, and plain scalar arithmetic to compare the library's kernels with.
//!
//! An operand is made from its rank and a random number, such that the reduction over all ranks has
//! one exact result in any order. So integers are worked in 128 bits, and the rest in `f64`.

use Reducer::Builtin;
use sinew::{Datatype, Located, Op, bf16, f16};
use zerocopy::{Immutable, IntoBytes};

/// A random number that every rank makes alike.
pub fn scramble(parts: &[usize]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(parts.as_bytes())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reducer {
    Builtin(Op),
    Commutative,
    Ordered,
}

impl Reducer {
    pub fn all() -> Vec<Reducer> {
        let builtin = Op::ALL.iter().copied().map(Builtin);
        builtin.chain([Reducer::Commutative, Reducer::Ordered]).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Builtin(op) => op.name(),
            Reducer::Commutative => "commutative",
            Reducer::Ordered => "ordered",
        }
    }

    pub fn suits(self, datatype: Datatype) -> bool {
        match self {
            Builtin(op) => datatype.kernel(op).is_some(),
            _ => datatype == Datatype::Uint64,
        }
    }

    /// The bytes of the reduction of some operands. That of a single one is the operand itself.
    pub fn reduce(self, datatype: Datatype, operands: &[Operand]) -> Vec<u8> {
        use Datatype::*;
        let floats = |reach, terms| self.floats(operands, reach, terms, false)[0];
        let complex = |reach, terms| self.floats(operands, reach, terms, true);
        match datatype {
            Float16 => bytes(f16::from_f64(floats(8, 256))),
            Bfloat16 => bytes(bf16::from_f64(floats(3, 85))),
            Float32 => bytes(floats(255, 65536) as f32),
            Float64 => bytes(floats(1_000_000, 1 << 30)),
            Complex32 => bytes(complex(255, 65536).map(|part| part as f32)),
            Complex64 => bytes(complex(1_000_000, 1 << 30)),
            LocatedInt32 => self.located(operands, |random| random as i32),
            LocatedInt64 => self.located(operands, |random| random as i64),
            LocatedUint32 => self.located(operands, |random| random as u32),
            LocatedUint64 => self.located(operands, |random| random),
            LocatedFloat32 => self.located(operands, |random| f32::from(random as i16) / 4.0),
            LocatedFloat64 => self.located(operands, |random| f64::from(random as i16) / 4.0),
            Int8 | Int16 | Int32 | Int64 | Int128 => self.integers(operands, datatype.size(), true),
            _ => self.integers(operands, datatype.size(), false),
        }
    }

    fn integers(self, operands: &[Operand], size: usize, signed: bool) -> Vec<u8> {
        let mask = u128::MAX >> (128 - 8 * size);
        // Chosen so that a long reduction does not settle on one value.
        let operand = |&(_, random): &Operand| {
            let bits = |turn| (u128::from(random.rotate_left(turn)) * (1 << 64 | 1)) & mask;
            match self {
                Builtin(Op::Product) => bits(0) | 1,
                Builtin(Op::LogicalAnd) if random >> 61 == 0 => 0,
                Builtin(Op::LogicalOr) if random >> 61 != 0 => 0,
                Builtin(Op::LogicalXor) if random >> 63 == 0 => 0,
                Builtin(Op::BitAnd) => bits(0) | bits(19) | bits(41),
                Builtin(Op::BitOr) => bits(0) & bits(19) & bits(41),
                Reducer::Ordered => bits(0) | 1 << 32,
                _ => bits(0),
            }
        };
        // With its sign bit flipped, a signed number sorts as an unsigned one.
        let sign = u128::from(signed) << (8 * size - 1);
        let result = operands.iter().map(operand).reduce(|left, right| match self {
            Builtin(Op::Sum) => left.wrapping_add(right),
            Builtin(Op::Product) => left.wrapping_mul(right),
            Builtin(Op::Min) => (left ^ sign).min(right ^ sign) ^ sign,
            Builtin(Op::Max) => (left ^ sign).max(right ^ sign) ^ sign,
            Builtin(Op::LogicalAnd) => (left != 0 && right != 0).into(),
            Builtin(Op::LogicalOr) => (left != 0 || right != 0).into(),
            Builtin(Op::LogicalXor) => ((left == 0) != (right == 0)).into(),
            Builtin(Op::BitAnd) => left & right,
            Builtin(Op::BitOr) => left | right,
            Builtin(_) => left ^ right,
            Reducer::Commutative => offset_sum(left as u64, right as u64).into(),
            Reducer::Ordered => compose(left as u64, right as u64).into(),
        });
        let start = if cfg!(target_endian = "big") { 16 - size } else { 0 };
        result.unwrap_or(0).to_ne_bytes()[start..][..size].into()
    }

    /// The real and imaginary parts. Sums of `terms` operands of up to `reach` are exact in the type.
    fn floats(self, operands: &[Operand], reach: u64, terms: usize, complex: bool) -> [f64; 2] {
        const REAL: &[[f64; 2]] = &[[1., 0.], [-1., 0.], [2., 0.], [-0.5, 0.]];
        const COMPLEX: &[[f64; 2]] =
            &[[1., 0.], [0., 1.], [-1., 0.], [0., -1.], [1., 1.], [2., -1.]];
        let factors = if complex { COMPLEX } else { REAL };
        let term = |random: u64| ((random % (2 * reach + 1)) as f64 - reach as f64) / 4.0;
        let operand = |&(rank, random): &Operand| match self {
            Builtin(Op::Product) if rank < 12 => factors[random as usize % factors.len()],
            // The last two factors change the magnitude, so only a few ranks may have them.
            Builtin(Op::Product) => factors[random as usize % (factors.len() - 2)],
            Builtin(Op::Min | Op::Max) => [f64::from(random as i16) / 4.0, 0.0],
            _ if rank >= terms => [0.0; 2],
            _ => [term(random), term(random >> 32)],
        };
        let result = operands.iter().map(operand).reduce(|[a, b], [c, d]| match self {
            Builtin(Op::Product) => [a * c - b * d, a * d + b * c],
            Builtin(Op::Min) => [a.min(c), 0.0],
            Builtin(Op::Max) => [a.max(c), 0.0],
            _ => [a + c, b + d],
        });
        let divisor = if self == Builtin(Op::Average) { operands.len() } else { 1 };
        result.unwrap_or_default().map(|part| part / divisor as f64)
    }

    fn located<T: sinew::Plain + PartialOrd>(
        self,
        operands: &[Operand],
        value: fn(u64) -> T,
    ) -> Vec<u8> {
        // There are few values, so that ties are common.
        let operand =
            |&(_, random): &Operand| (value(scramble(&[random as usize % 5])), random >> 20);
        let result = operands.iter().map(operand).reduce(|left, right| match left.0 == right.0 {
            true => (left.0, left.1.min(right.1)),
            false if (left.0 < right.0) == (self == Builtin(Op::MinLoc)) => left,
            false => right,
        });
        result.map(|(value, index)| bytes(Located::new(value, index))).unwrap_or_default()
    }
}

/// A rank, and a random number.
pub type Operand = (usize, u64);

fn bytes(value: impl IntoBytes + Immutable) -> Vec<u8> {
    value.as_bytes().into()
}

pub fn offset_sum(left: u64, right: u64) -> u64 {
    left.wrapping_add(right).wrapping_add(7)
}

/// Composes the maps `x -> high * x + low`, which is associative and does not commute.
pub fn compose(left: u64, right: u64) -> u64 {
    let [(a, b), (c, d)] = [left, right].map(|word| ((word >> 32) as u32, word as u32));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}
