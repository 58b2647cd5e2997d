//! What a team's ranks tell each other: their calls under `SINEW_COLL_CHECK`, and their messages in a shrink.
#![no_main]

use sinew_core::Context;
use sinew_core::coll::agreement::{AgreementId, Message};
use sinew_core::coll::{Agreement, Difference, Summary};
use sinew_core::table::Fixed;
use zerocopy::FromBytes;

/// A rank, and its message or else its loss.
type Event = (u8, Option<Vec<u8>>);

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Event>, &[u8])| {
    let (ranks, events) = (u32::from(input.0) + 1, input.1);
    let chunks = input.2.chunks_exact(size_of::<Summary>());
    let summaries = Vec::from_iter(chunks.flat_map(Summary::read_from_bytes));
    let (ours, theirs) = summaries.split_at(summaries.len() / 2);
    match Difference::find(ours, theirs, 0) {
        Some(difference) => assert!(!difference.to_string().is_empty()),
        None => assert!(theirs.iter().all(|summary| summary.call() == theirs[0].call())),
    }

    let id = AgreementId { team: Context(0), number: 0 };
    let mut agreement = Agreement::<Fixed<600, 0, 0>>::new(id, ranks / 2, ranks, 7, false);
    for (from, bytes) in events {
        let _ = match bytes.as_deref().map(Message::parse) {
            Some(Ok(message)) => agreement.hear(from.into(), &message),
            _ => agreement.lose(from.into()),
        };
        let (mut bytes, mut sent) = (Vec::new(), 0);
        while let Ok(Some(to)) = agreement.poll(&mut bytes) {
            // Whatever it is told, it falls silent, and speaks only to other members.
            sent += 1;
            assert!(to < ranks && to != ranks / 2 && sent <= 2 * ranks);
            assert!(Message::parse(&std::mem::take(&mut bytes)).is_ok());
        }
        assert!(agreement.watched().chain([agreement.awaited()]).all(|rank| rank < ranks));
    }
});
