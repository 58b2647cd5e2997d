//! Flushes and fences, on engines that the test steps.
#![cfg(not(loom))]

mod common;

use common::{Cluster, Heap, bytes, exactly};
use sinew_core::access::{Atomic, Denial, Grant, Key, Rights};
use sinew_core::engine::{Ask, End, Fault, Flush, Mode};
use sinew_core::table::Handle;
use sinew_core::{Context, Nanos, Peer};

const TARGET: Peer = Peer(1);

/// Two engines, of which the second has registered one word.
struct Pair {
    cluster: Cluster<Heap>,
    key: Key,
    word: *mut u64,
}

impl Pair {
    fn new(window: u32) -> Pair {
        let (mut cluster, word) = (Cluster::new(2, 64, window), Box::into_raw(Box::new(0u64)));
        let grant = Grant { length: 8, rights: Rights::all() };
        // SAFETY: the word is leaked.
        let key = unsafe { cluster.0[1].register(word.cast(), grant, 7) }.unwrap();
        Pair { cluster, key, word }
    }

    /// Any offset but 0 is refused.
    fn add(&mut self, offset: u64) -> Handle {
        let ask = Ask::Update(self.key, offset, Atomic::Add(1u64).into());
        self.cluster.0[0].ask(TARGET, ask).unwrap()
    }

    fn word(&self) -> u64 {
        // SAFETY: it is leaked, and no engine is running.
        unsafe { *self.word }
    }

    fn send(&mut self, tag: u64, length: usize) -> Handle {
        self.cluster.send(0, 1, tag, bytes(tag, length), Mode::Standard)
    }

    fn flush(&mut self, flush: Flush) -> Handle {
        self.cluster.0[0].flush(TARGET, flush).unwrap()
    }

    fn fence(&mut self) {
        self.cluster.0[0].fence(TARGET).unwrap();
    }

    fn end(&mut self, handle: Handle) -> Option<End> {
        self.cluster.0[0].take(handle).map(|ended| ended.end)
    }

    fn settled(&mut self, handle: Handle) -> Option<End> {
        self.cluster.settle();
        self.end(handle)
    }
}

#[test]
fn a_flush_needs_its_peer_only_after_an_access() {
    let mut pair = Pair::new(1 << 20);
    pair.send(0, 8);
    let flush = pair.flush(Flush::Departure);
    assert_eq!(pair.end(flush), Some(End::Done));
    pair.add(0);
    assert!(!pair.cluster.0[0].is_flushed(TARGET, Flush::Accesses));
    let [first, second] = [(); 2].map(|()| pair.flush(Flush::Accesses));
    assert_eq!((pair.end(first), pair.end(second)), (None, None));
    assert_eq!((pair.settled(first), pair.end(second)), (Some(End::Done), Some(End::Done)));
    assert_eq!(pair.word(), 1);
    assert!(pair.cluster.0[0].is_flushed(TARGET, Flush::Departure));
}

#[test]
fn each_kind_of_flush_waits_for_its_own_earlier_sends() {
    let mut pair = Pair::new(256);
    // The first takes all the credit, the second is starved, and the third is a rendezvous.
    for (tag, length) in [(0, 8), (1, 8), (2, 1000)] {
        pair.send(tag, length);
    }
    let [accesses, sends, departure] =
        [Flush::Accesses, Flush::Sends, Flush::Departure].map(|flush| pair.flush(flush));
    pair.send(3, 8);
    assert_eq!(pair.settled(accesses), Some(End::Done));
    pair.cluster.receive(1, exactly(0, 3), 8);
    assert_eq!(pair.settled(sends), None, "a later send does not count");
    pair.cluster.receive(1, exactly(0, 1), 8);
    assert_eq!((pair.settled(sends), pair.end(departure)), (Some(End::Done), None));
    for now in [Nanos(0), Nanos::millis(1000)] {
        pair.cluster.0[1].lend(now, true);
    }
    assert_eq!(pair.settled(departure), Some(End::Done));
}

#[test]
fn a_fence_holds_back_what_follows_until_the_accesses_before_it_are_done() {
    let mut pair = Pair::new(1 << 20);
    pair.send(0, 8);
    for _ in 0..3 {
        pair.add(0);
        pair.fence();
    }
    assert!(!pair.cluster.0[0].try_send(TARGET, Context(0), 1, &[]));
    pair.send(1, 8);
    let receipt = pair.cluster.receive(1, exactly(0, 1), 8);
    for done in 1..=3 {
        pair.cluster.0[1].progress();
        assert_eq!(pair.word(), done);
        assert!(pair.cluster.take(&receipt).is_none() && pair.cluster.0[0].is_fenced(TARGET));
        pair.cluster.0[0].progress();
    }
    pair.cluster.settle();
    assert!(pair.cluster.take(&receipt).is_some() && pair.cluster.0[0].is_clear(TARGET));
}

#[test]
fn a_refusal_that_a_fence_meets_fails_the_next_flush_alone() {
    let mut pair = Pair::new(1 << 20);
    pair.add(8);
    pair.fence();
    pair.cluster.settle();
    assert!(!pair.cluster.0[0].is_flushed(TARGET, Flush::Accesses));
    for end in [End::Denied(Denial::Bounds), End::Done] {
        let flush = pair.flush(Flush::Accesses);
        assert_eq!(pair.settled(flush), Some(end));
    }
}

#[test]
fn a_cancelled_flush_leaves_its_accesses_to_the_next() {
    let mut pair = Pair::new(1 << 20);
    pair.add(0);
    pair.fence();
    pair.add(8);
    let flush = pair.flush(Flush::Accesses);
    pair.cluster.0[0].cancel(flush);
    assert_eq!(pair.settled(flush), Some(End::Cancelled));
    let flush = pair.flush(Flush::Accesses);
    assert_eq!(pair.settled(flush), Some(End::Denied(Denial::Bounds)));
}

#[test]
fn cancelling_a_later_fence_does_not_lift_an_earlier_one() {
    let mut pair = Pair::new(1 << 20);
    pair.add(0);
    pair.fence();
    pair.fence();
    let first = pair.cluster.0[0].any_pending(None).unwrap();
    let next = Handle(first.0 + 1);
    let second = pair.cluster.0[0].any_pending(Some(next)).unwrap();
    pair.cluster.0[0].cancel(second);
    assert!(!pair.cluster.0[0].holds(second) && pair.cluster.0[0].is_fenced(TARGET));
}

#[test]
fn a_loss_ends_flushes_and_what_waits_behind_a_fence() {
    let mut pair = Pair::new(1 << 20);
    let mut handles = vec![pair.send(0, 1000), pair.flush(Flush::Departure)];
    pair.fence();
    handles.extend([pair.add(0), pair.send(1, 8), pair.flush(Flush::Sends)]);
    pair.cluster.0[0].disconnect(TARGET, Fault::Died);
    handles.push(pair.flush(Flush::Accesses));
    for handle in handles {
        assert_eq!(pair.end(handle), Some(End::Lost(Fault::Died)));
    }
    assert!(pair.cluster.0[0].forget(TARGET) && pair.cluster.0[0].is_clear(TARGET));
}
