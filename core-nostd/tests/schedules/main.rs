//! Proves every algorithm at every team size, by tracking whose data lands where.
#![cfg(not(loom))]

mod machine;
mod trial;

use machine::{Action, Rank};
use sinew_core::coll::{Algorithm, Collective, MAX_RADIX, Provider};
use std::ops::RangeInclusive;
use trial::Trial;

/// Trial `number` of an algorithm at a size. The first few have a radix and a root that matter most.
fn trial(collective: Collective, algorithm: &'static Algorithm, size: u32, number: u32) -> Trial {
    let mut rng = fastrand::Rng::with_seed(u64::from(size) << 32 | u64::from(number));
    let root =
        [size - 1, rng.u32(..size), 0].get(number as usize).copied().unwrap_or(rng.u32(..size));
    let radix = [2, 3 + size % 3, MAX_RADIX - size % 11]
        .get(number as usize)
        .copied()
        .unwrap_or(rng.u32(2..=MAX_RADIX));
    // A vector may be shorter or longer than the team, and divides by nothing.
    let long = if collective.gathers() || collective.scatters() { 3 } else { size as usize + 3 };
    // By levels a stripe has up to eight pieces.
    let long = if algorithm.has_levels() && long > 3 { long + 24 } else { long };
    let count = match (number + size) % 5 {
        _ if !collective.has_data() => 0,
        0 if number > 0 => 0,
        0 | 1 => 1,
        2 => 2,
        _ => long,
    };
    let unit = if size < 40 { rng.usize(1..=3) } else { 1 };
    let columns = if algorithm.has_levels()
        && matches!(collective, Collective::Gather | Collective::Allgather | Collective::Scatter)
    {
        rng.usize(1..=3) * size as usize / 2 + size as usize / 2 + 1
    } else if algorithm.provider() == Provider::Shm
        && !algorithm.has_levels()
        && collective.scatters()
    {
        size as usize - 1
    } else {
        1
    };
    Trial {
        collective,
        algorithm,
        size,
        root: if collective.has_root() { root } else { 0 },
        radix,
        count,
        unit,
        segment: match algorithm.has_levels() && rng.bool() {
            // Short, so that there are many stripes.
            true => (columns * unit).max(size as usize / 8 * unit),
            false => columns * (unit + rng.usize(..=count * unit)),
        },
        commutative: !(algorithm.keeps_order() || size == 2 && algorithm.keeps_order_of_two())
            || (size + number).is_multiple_of(4),
        seed: u64::from(size * 7 + number),
    }
}

fn prove_all(sizes: RangeInclusive<u32>, wanted: fn(Collective) -> bool) {
    for &collective in Collective::ALL.iter().filter(|&&collective| wanted(collective)) {
        for algorithm in collective.algorithms() {
            // A team of one has no team segment.
            for size in
                sizes.clone().filter(|&size| size > 1 || algorithm.provider() != Provider::Shm)
            {
                for number in 0..if size <= 20 { 24 } else { 3 } {
                    let trial = trial(collective, algorithm, size, number);
                    assert_eq!(trial.prove(|_| {}), Ok(()), "{trial:?}");
                }
            }
        }
    }
}

#[test]
fn every_algorithm_that_reduces_is_right_for_1_to_33_ranks() {
    prove_all(1..=33, Collective::reduces);
}

#[test]
fn every_other_algorithm_is_right_for_1_to_33_ranks() {
    prove_all(1..=33, |collective| !collective.reduces());
}

#[test]
#[ignore = "takes long"]
fn every_algorithm_is_right_for_34_to_130_ranks() {
    std::thread::scope(|scope| {
        scope.spawn(|| prove_all(34..=130, Collective::reduces));
        prove_all(34..=130, |collective| !collective.reduces());
    });
}

#[test]
fn a_broken_schedule_is_rejected() {
    use Collective::*;
    use Provider::*;
    let verdict = |collective: Collective, provider, name, tamper: fn(&mut [Rank])| {
        let algorithm = collective.algorithm(provider, name).unwrap();
        let count = if collective.has_data() { 16 } else { 0 };
        let trial = Trial {
            count,
            unit: 1,
            segment: 16,
            commutative: false,
            seed: 0,
            ..trial(collective, algorithm, 8, 0)
        };
        trial.prove(tamper).unwrap_err()
    };
    fn each_action(rank: &mut Rank, change: fn(&mut Action)) {
        rank.steps.iter_mut().chain(&mut rank.rounds).flat_map(|step| &mut step.0).for_each(change);
    }

    assert_eq!(verdict(Allgather, P2p, "bruck", |ranks| _ = ranks[3].steps.pop_back()), "deadlock");
    let cut_short: fn(&mut [Rank]) =
        |ranks| ranks.iter_mut().for_each(|rank| _ = rank.steps.pop_back());
    assert!(verdict(Barrier, P2p, "dissemination", cut_short).contains("leave early"));
    assert!(
        verdict(Allreduce, P2p, "recursive_doubling", |ranks| _ = ranks[2].steps.pop_back())
            .contains("wrong data")
    );
    let twice: fn(&mut [Rank]) = |ranks| {
        let last = ranks[0].steps.back_mut().unwrap();
        last.0.extend(last.0.clone());
    };
    assert!(verdict(Allreduce, P2p, "recursive_doubling", twice).contains("doubled"));
    let swapped: fn(&mut [Rank]) = |ranks| {
        each_action(&mut ranks[0], |action| {
            if let Action::Reduce(left, right, _) = action {
                std::mem::swap(left, right);
            }
        })
    };
    assert!(verdict(Allreduce, Shm, "direct", swapped).contains("out of order"));
    assert!(verdict(Allreduce, P2p, "ring", |_| {}).contains("out of order"));
    // Every rank sends before any receives, which only buffering would let pass.
    let send_first: fn(&mut [Rank]) = |ranks| {
        for rank in ranks {
            let receive = rank.steps[0].0.split_off(1);
            rank.steps.insert(1, machine::Step(receive));
        }
    };
    assert_eq!(verdict(Allgather, P2p, "ring", send_first), "deadlock");
    assert!(
        verdict(Bcast, Shm, "direct", |ranks| ranks[7].rounds[0].0.reverse())
            .contains("others may read it")
    );
    let to_nobody: fn(&mut [Rank]) = |ranks| {
        for rank in ranks {
            each_action(rank, |action| {
                if let Action::Publish(named) = action {
                    *named = Some(machine::Ranks::default());
                }
            });
        }
    };
    assert!(verdict(Bcast, Shm, "levels", to_nobody).contains("not published to"));
}
