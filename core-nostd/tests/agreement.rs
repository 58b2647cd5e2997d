//! The survivors' agreement and its revocation, with messages in any order, and ranks that die or leave at any step.

mod common;

use common::Heap;
use fastrand::Rng;
use sinew_core::Context;
use sinew_core::coll::agreement::{AgreementId, Message, Outcome};
use sinew_core::coll::{Agreement, Revocation};
use std::collections::BTreeSet;

const ID: AgreementId = AgreementId { team: Context(4), number: 1 };

/// Each rank begins with its own rank as its number, and the last is unready.
struct Team {
    ranks: Vec<Agreement<Heap>>,
    is_gone: Vec<bool>,
    /// The pairs that take each other for lost, though they live.
    broken: BTreeSet<(u32, u32)>,
    /// With their senders and receivers.
    in_flight: Vec<(u32, u32, Vec<u8>)>,
    has_begun: Vec<bool>,
    sent: Vec<usize>,
    random: Rng,
}

impl Team {
    fn new(size: u32, seed: u64) -> Team {
        let begin = |rank| Agreement::new(ID, rank, size, rank, rank == size - 1);
        let (ranks, all) = ((0..size).map(begin).collect(), vec![false; size as usize]);
        let (broken, in_flight, sent) = (BTreeSet::new(), Vec::new(), vec![0; size as usize]);
        let random = Rng::with_seed(seed);
        Team { ranks, is_gone: all.clone(), broken, in_flight, has_begun: all, sent, random }
    }

    fn is_cut(&self, from: u32, to: u32) -> bool {
        self.broken.contains(&(from.min(to), from.max(to)))
    }

    /// What it has just sent may or may not arrive.
    fn kill(&mut self, rank: u32) {
        self.is_gone[rank as usize] = true;
        self.in_flight.retain(|message| message.0 != rank || self.random.bool());
    }

    /// Does one thing that can happen, and returns whether there was any. A rank finds only the losses that it
    /// watches for.
    fn step(&mut self) -> bool {
        let is_active = |&rank: &u32| {
            !self.is_gone[rank as usize] && self.ranks[rank as usize].outcome().is_none()
        };
        let mut chances = Vec::new();
        for rank in (0..self.ranks.len() as u32).filter(is_active) {
            let is_lost = |&other: &u32| self.is_gone[other as usize] || self.is_cut(rank, other);
            match self.has_begun[rank as usize] {
                true => chances.extend(
                    self.ranks[rank as usize].watched().filter(is_lost).map(|it| (rank, Some(it))),
                ),
                false => chances.push((rank, None)),
            }
        }
        if chances.is_empty() && self.in_flight.is_empty() {
            return false;
        }
        let choice = self.random.usize(..chances.len() + self.in_flight.len());
        let rank = match chances.get(choice) {
            Some(&(rank, lost)) => {
                lost.inspect(|&lost| self.ranks[rank as usize].lose(lost).unwrap());
                rank
            }
            None => {
                let (from, to, bytes) = self.in_flight.swap_remove(choice - chances.len());
                let (message, agreement) =
                    (Message::parse(&bytes).unwrap(), &self.ranks[to as usize]);
                if self.is_gone[to as usize] || self.is_cut(from, to) {
                    return true;
                } else if let Some(outcome) = agreement.outcome() {
                    let answer = message.late_answer(outcome == Outcome::Decided);
                    self.in_flight.extend(answer.map(|answer| (to, from, answer.into())));
                    return true;
                }
                self.ranks[to as usize].hear(from, &message).unwrap();
                to
            }
        };
        self.has_begun[rank as usize] = true;
        let mut bytes = Vec::new();
        while let Some(to) = self.ranks[rank as usize].poll(&mut bytes).unwrap() {
            self.in_flight.push((rank, to, std::mem::take(&mut bytes)));
            self.sent[rank as usize] += 1;
        }
        true
    }

    /// The victims die before these steps. Each that is done leaves the job at once, if they `leave`.
    fn run(&mut self, deaths: &[(u32, usize)], leave: bool) {
        for step in 0.. {
            for &(rank, _) in deaths.iter().filter(|death| death.1 == step) {
                self.kill(rank);
            }
            if !self.step() {
                break;
            }
            for (is_gone, rank) in self.is_gone.iter_mut().zip(&self.ranks) {
                *is_gone |= leave && rank.outcome().is_some();
            }
        }
    }

    /// Even those that have died after they decided have decided the same.
    fn assert_agreed(&self, deaths: &[(u32, usize)], story: &str) {
        let decided = Vec::from_iter(self.ranks.iter().filter(|it| it.outcome().is_some()));
        for (agreement, rank) in self.ranks.iter().zip(0..) {
            let death = deaths.iter().filter(|death| death.0 == rank).map(|death| death.1).min();
            assert!(death.is_some() || agreement.outcome().is_some(), "{story}: {rank} waits");
            let Some(first) = decided.first() else { continue };
            if agreement.outcome().is_some() {
                let view = |it: &Agreement<Heap>| {
                    (it.outcome(), it.absent().to_vec(), it.highest(), it.is_any_unready())
                };
                assert_eq!(view(agreement), view(first), "{story}");
                assert_eq!(agreement.outcome(), Some(Outcome::Decided), "{story}");
            }
            let is_absent = first.absent().contains(&rank);
            assert!(if is_absent { death.is_some() } else { death != Some(0) }, "{story}: {rank}");
            let is_last = rank as usize == self.ranks.len() - 1;
            let has_counted = first.highest() >= rank && (!is_last || first.is_any_unready());
            assert!(is_absent || has_counted, "{story}: {rank} has not counted");
        }
    }
}

#[test]
fn survivors_agree_whoever_dies_and_whenever() {
    for seed in 0..30_000 {
        let mut random = Rng::with_seed(!seed);
        let size = random.u32(1..if seed % 20 == 0 { 70 } else { 13 });
        let deaths = Vec::from_iter((0..random.u32(..=size.min(9))).map(|nth| {
            // Often it is the root, and then its successor.
            let victim = if seed % 2 == 0 { nth } else { random.u32(..size) };
            (victim, random.usize(..7 * size as usize).saturating_sub(size as usize))
        }));
        let mut team = Team::new(size, seed);
        team.run(&deaths, seed % 3 == 0);
        team.assert_agreed(&deaths, &format!("seed {seed}"));
    }
}

#[test]
fn any_two_of_five_may_die_at_any_two_steps() {
    let all = Vec::from_iter((0..5).flat_map(|rank| (0..28).map(move |step| (rank, step))));
    for (&first, &second) in all.iter().flat_map(|first| all.iter().map(move |it| (first, it))) {
        for leave in [false, true] {
            let mut team = Team::new(5, (first.1 + 31 * second.1) as u64);
            team.run(&[first, second], leave);
            team.assert_agreed(&[first, second], &format!("{first:?}, {second:?}, {leave}"));
        }
    }
}

#[test]
fn a_broken_link_leaves_nobody_waiting() {
    let mut left_out = 0;
    for seed in 0..20_000 {
        let mut random = Rng::with_seed(!seed);
        let size = random.u32(2..20);
        let (mut team, mut steps) = (Team::new(size, seed), 0);
        while team.step() {
            let [one, other] = [(); 2].map(|()| random.u32(..size));
            if one < other && random.u32(..3) == 0 && steps < 4 * size {
                team.broken.insert((one, other));
            }
            steps += 1;
        }
        assert!(team.ranks.iter().all(|rank| rank.outcome().is_some()), "seed {seed}");
        left_out += team.ranks.iter().filter(|it| it.outcome() == Some(Outcome::LeftOut)).count();
    }
    assert!(left_out > 0);
}

#[test]
fn no_rank_sends_more_than_two_messages_on_each_edge() {
    for size in [2, 64, 500] {
        let mut team = Team::new(size, 1);
        team.run(&[], false);
        assert_eq!(team.sent.iter().sum::<usize>(), 4 * (size as usize - 1));
        assert_eq!(team.sent.iter().max(), Some(&(2 * size.next_power_of_two().ilog2() as usize)));
    }
}

#[test]
fn a_revocation_reaches_every_living_rank_and_finds_every_dead_one() {
    for seed in 0..3000 {
        let mut random = Rng::with_seed(seed);
        let (size, share) = (random.u32(1..200), random.f32());
        let first = random.u32(..size);
        let is_dead = Vec::from_iter((0..size).map(|rank| rank != first && random.f32() < share));
        let (mut reached, mut next) = (BTreeSet::from([first]), vec![first]);
        while let Some(rank) = next.pop() {
            let mut found = BTreeSet::new();
            loop {
                let targets =
                    Vec::from_iter(Revocation::targets(rank, size, |it| found.contains(&it)));
                assert!(targets.len() as u32 <= size.next_power_of_two().ilog2());
                let (dead, living): (Vec<_>, Vec<_>) =
                    targets.iter().partition(|&&it| is_dead[it as usize]);
                next.extend(living.into_iter().filter(|&target| reached.insert(target)));
                if dead.is_empty() {
                    break;
                }
                found.extend(dead);
            }
            reached.extend(found);
        }
        assert_eq!(reached.len() as u32, size, "seed {seed}");
    }
}
