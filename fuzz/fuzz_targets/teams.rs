//! What a team's ranks tell each other: their calls under `SINEW_COLL_CHECK`, and their views in a shrink.
#![no_main]

use sinew_core::coll::{Agreement, Difference, Summary};
use zerocopy::FromBytes;

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Option<Vec<u64>>>, &[u8])| {
    let (ranks, views) = (usize::from(input.0) + 1, input.1);
    let chunks = input.2.chunks_exact(size_of::<Summary>());
    let summaries = Vec::from_iter(chunks.flat_map(Summary::read_from_bytes));
    let (ours, theirs) = summaries.split_at(summaries.len() / 2);
    match Difference::find(ours, theirs, 0) {
        Some(difference) => assert!(!difference.to_string().is_empty()),
        None => assert!(theirs.iter().all(|summary| summary.call() == theirs[0].call())),
    }

    let mut words = vec![0; Agreement::words(ranks)];
    let mut agreement = Agreement::new(&mut words, 7, [ranks - 1].into_iter());
    for round in views.chunks(3) {
        let absent = Vec::from_iter((0..ranks).filter(|&rank| agreement.is_absent(rank)));
        round.iter().for_each(|view| _ = agreement.hear(view.as_deref()));
        // Nothing that is said brings a rank back, or lowers the number.
        assert!(absent.iter().all(|&rank| agreement.is_absent(rank)) && agreement.highest() >= 7);
        if agreement.end_round() {
            break;
        }
    }
});
