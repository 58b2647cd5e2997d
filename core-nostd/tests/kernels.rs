//! The corners of the reductions, which `sinew check` keeps away from.
#![cfg(not(loom))]

use sinew_core::coll::{Datatype, Located, Op, bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The operands are at odd addresses, and the result is the same whichever of them it overwrites.
fn apply<T: FromBytes + IntoBytes + Immutable + Copy>(
    datatype: Datatype,
    op: Op,
    left: &[T],
    right: &[T],
) -> Vec<T> {
    let results = [0, 1, 2].map(|target| {
        let mut buffers = [left, right, left].map(|values| [&[0], values.as_bytes()].concat());
        let pointers = buffers.each_mut().map(|buffer| buffer[1..].as_mut_ptr());
        // SAFETY: each has that many bytes.
        assert!(unsafe {
            datatype.kernel(op).unwrap().apply(
                pointers[0],
                pointers[1],
                pointers[target],
                size_of_val(left),
            )
        });
        buffers[target][1..]
            .chunks(size_of::<T>())
            .map(|bytes| T::read_from_bytes(bytes).unwrap())
            .collect::<Vec<_>>()
    });
    let differing = |other: &Vec<T>| {
        other.iter().zip(&results[2]).filter(|(one, two)| one.as_bytes() != two.as_bytes()).count()
    };
    // Which of two NaNs survives is the processor's choice.
    assert!(results.iter().all(|other| differing(other) <= left.len() / 500));
    results[2].clone()
}

#[test]
fn half_precision_rounds_as_exact_arithmetic_does_for_every_value() {
    macro_rules! sweep {
        ($type:ty, $datatype:expr) => {
            for stride in [1, 257, 40_503] {
                let all = |stride: u16| {
                    Vec::from_iter(
                        (3..=u16::MAX).map(|bits| <$type>::from_bits(bits.wrapping_mul(stride))),
                    )
                };
                let (left, right) = (
                    all(1),
                    all(stride)
                        .into_iter()
                        .map(|value| if value.is_nan() { <$type>::ONE } else { value })
                        .collect::<Vec<_>>(),
                );
                let exact: [(Op, fn(f32, f32) -> f32); 4] = [
                    (Op::Sum, |a, b| a + b),
                    (Op::Product, |a, b| a * b),
                    (Op::Min, f32::min),
                    (Op::Max, f32::max),
                ];
                for (op, exact) in exact {
                    for ((got, a), b) in
                        apply($datatype, op, &left, &right).into_iter().zip(&left).zip(&right)
                    {
                        let wanted = if a.is_nan() {
                            *a
                        } else {
                            <$type>::from_f32(exact(a.to_f32(), b.to_f32()))
                        };
                        assert!(
                            got == wanted || (got.is_nan() && wanted.is_nan()),
                            "{a} {op:?} {b} gave {got}"
                        );
                    }
                }
            }
        };
    }
    sweep!(f16, Datatype::Float16);
    sweep!(bf16, Datatype::Bfloat16);
}

#[test]
fn nan_wins_a_minimum_or_maximum_from_either_side() {
    for op in [Op::Min, Op::Max] {
        let result =
            apply(Datatype::Float64, op, &[f64::NAN, 1.0].repeat(33), &[1.0, f64::NAN].repeat(33));
        assert!(result.iter().all(|value| value.is_nan()));
    }
}

#[test]
fn a_tie_of_located_values_goes_to_the_lowest_index() {
    let located = |pairs: [(f32, u64); 4]| pairs.map(|(value, index)| Located::new(value, index));
    let left = located([(1.0, 9), (2.0, 1), (f32::NAN, 7), (5.0, 0)]);
    let right = located([(1.0, 3), (3.0, 2), (f32::NAN, 6), (f32::NAN, 8)]);
    for (op, wanted) in [(Op::MinLoc, [3, 1, 6, 8]), (Op::MaxLoc, [3, 2, 6, 8])] {
        for (left, right) in [(left, right), (right, left)] {
            assert!(
                apply(Datatype::LocatedFloat32, op, &left, &right)
                    .iter()
                    .map(Located::index)
                    .eq(wanted)
            );
        }
    }
}
