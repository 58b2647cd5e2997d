//! The survivors' agreement, with ranks that die part-way through any round.

use sinew_core::coll::Agreement;

#[test]
fn survivors_agree_whoever_dies_and_whenever() {
    for seed in 0..50_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let ranks = random.usize(1..8);
        let mut views = vec![[0; Agreement::words(8)]; ranks];
        // Each has a bit and a number that only it knows.
        let mut all = Vec::from_iter(
            views
                .iter_mut()
                .zip(0..)
                .map(|(view, rank)| Agreement::new(view, rank as u64, [rank].into_iter())),
        );
        let dies_in = Vec::from_iter(
            (0..ranks).map(|_| random.usize(..8)).map(|round| if round < 4 { round } else { 99 }),
        );
        let (mut partners, mut ended) = (vec![vec![true; ranks]; ranks], vec![None; ranks]);
        for round in 0..ranks + 2 {
            let sent = Vec::from_iter(all.iter().map(|agreement| agreement.view().to_vec()));
            let present = Vec::from_iter(
                (0..ranks).map(|rank| ended[rank].is_none() && round < dies_in[rank]),
            );
            for rank in (0..ranks).filter(|&rank| present[rank]) {
                for other in 0..ranks {
                    if other != rank && partners[rank][other] {
                        assert!(
                            ended[other].is_none_or(|last| last == round),
                            "seed {seed}: {rank} waits for {other}, which has finished"
                        );
                        let arrives = present[other] || round == dies_in[other] && random.bool();
                        partners[rank][other] = all[rank].hear(arrives.then_some(&sent[other]));
                    }
                }
                ended[rank] = all[rank].end_round().then_some(round);
            }
        }
        let survivors = Vec::from_iter((0..ranks).filter(|&rank| dies_in[rank] == 99));
        for &rank in &survivors {
            assert!(
                ended[rank].is_some_and(|last| last <= 1 + ranks - survivors.len()),
                "seed {seed}"
            );
            assert_eq!(all[rank].view()[1..], all[survivors[0]].view()[1..], "seed {seed}");
            assert!(
                all[survivors[0]].is_absent(rank) && all[survivors[0]].highest() >= rank as u64,
                "seed {seed}"
            );
        }
    }
}
