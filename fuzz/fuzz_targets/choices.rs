//! Whatever the clock says, and whatever a neighbour writes in the shared words, a choice is one that is allowed.
#![no_main]

use sinew_core::Nanos;
use sinew_core::measure::{Advice, Decision, TeamCall, TeamClass};
use sinew_core::memory::Kind;
use sinew_core::proto::{NodeCosts, Pace, Pair, PairChoices, Table, Thresholds};
use sinew_core::ring::Geometry;

/// A size and its shift, a time and its shift, a count, a byte of the shared words with its place, and some flags.
type Step = (u32, u8, u64, u8, u8, Option<(u8, u8)>, u8);

/// Writes a byte as another process might.
fn garble<T>(shared: &mut T, (place, byte): (u8, u8)) {
    // SAFETY: both kinds are nothing but atomics, for which any bytes will do.
    unsafe {
        std::ptr::from_mut(shared).cast::<u8>().add(usize::from(place) % size_of::<T>()).write(byte)
    };
}

libfuzzer_sys::fuzz_target!(|input: (u16, bool, Vec<Step>)| {
    let (neighbours, may_attach, steps) = input;
    let costs = NodeCosts::new(Geometry::among(neighbours.into()), None, may_attach, true).ordinary;
    let table = &Table::new(costs, Thresholds::default());
    let (mut advice, mut decision) = (Advice::default(), Decision::default());
    let (mut choices, mut class, mut number) = (PairChoices::default(), TeamClass::default(), 0);
    for (size, shift, time, scale, count, garbled, flags) in steps {
        if let Some(garbled) = garbled {
            garble(&mut advice, garbled);
            garble(&mut decision, garbled);
        }
        let (bytes, allowed) = (2049 + (u64::from(size) << 8 >> (shift % 40)), flags | 1);
        for _ in 0..=count {
            number += 1;
            let now = || Nanos((time >> (scale % 64)).wrapping_mul(number));
            let pair =
                Pair { table, kind: Kind::Ordinary, advice: Some(&advice), leads: flags & 1 == 0 };
            let pace = Pace { received: number * u64::from(flags & 2), is_drained: flags & 4 == 0 };
            let protocol = choices.choose(pair, bytes as usize, pace, now);
            assert!(costs.cost(protocol).is_ok_and(|cost| bytes <= cost.longest));
            let call =
                TeamCall { number, bytes, usual: 0, allowed, rank: u32::from(flags & 8), ranks: 1 };
            assert!(allowed >> class.choose(&decision, call, now) & 1 == 1);
        }
    }
});
