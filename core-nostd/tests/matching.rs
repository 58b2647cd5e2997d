//! Matching against the simplest model there is: two lists, searched from the front.
#![cfg(not(loom))]

mod common;

use common::{Cluster, Heap, Receipt, bytes, room};
use fastrand::Rng;
use sinew_core::engine::{End, Mode};
use sinew_core::table::Handle;
use sinew_core::tag::{Envelope, Pattern, Posted, Unexpected};
use sinew_core::{Context, Peer};

/// A receive, as the model sees it. It shares no code with `Pattern`.
#[derive(Clone, Copy)]
struct Wish {
    source: Option<u32>,
    tag: u64,
    mask: u64,
}

impl Wish {
    fn random(rng: &mut Rng, tags: u64) -> Wish {
        let mask = match rng.u8(..10) {
            0 => 0,
            1 | 2 => rng.u64(..32),
            _ => u64::MAX,
        };
        Wish { source: (rng.u8(..4) > 0).then(|| rng.u32(..3)), tag: rng.u64(..tags), mask }
    }

    fn wants(&self, message: &Sent) -> bool {
        self.source.is_none_or(|source| source == message.source)
            && (self.tag ^ message.tag) & self.mask == 0
    }

    fn pattern(&self) -> Pattern {
        Pattern::new(Context(0), self.source.map(Peer), self.tag, self.mask)
    }
}

struct Sent {
    source: u32,
    tag: u64,
    data: Vec<u8>,
    /// Present while the send waits for its receive.
    send: Option<Handle>,
}

fn assert_received(cluster: &mut Cluster, receipt: &Receipt, message: Sent) {
    cluster.settle();
    let (completion, data) =
        cluster.take(receipt).expect("the model says that this receive has ended");
    assert_eq!(
        (completion.end, completion.peer.0, completion.tag),
        (End::Done, message.source, message.tag)
    );
    assert_eq!(data, message.data);
    if let Some(send) = message.send {
        assert_eq!(
            cluster.0[message.source as usize].take(send).map(|done| done.end),
            Some(End::Done)
        );
    }
}

#[test]
fn engines_agree_with_the_list_model() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (tags, mut cluster) = (
            [3, 40, 1000][seed as usize % 3],
            Cluster::<Heap>::new(3, 1 + seed as usize % 4, 8 << 10),
        );
        let (mut posted, mut waiting) = (Vec::<(Wish, Receipt)>::new(), Vec::<Sent>::new());
        for step in 0..3000 {
            // Tides of sends and of receives make each queue deep in turn.
            let sends = if step / 500 % 2 == 0 { 60 } else { 15 };
            let wish = Wish::random(&mut rng, tags);
            let first_wanted = waiting.iter().position(|message| wish.wants(message));
            match rng.u8(..100) {
                roll if roll < sends => {
                    let (source, tag) = (rng.u32(..3), rng.u64(..tags));
                    let data = bytes(step, [0, 8, 60, 200, 600][rng.usize(..5)]);
                    let mode = if rng.u8(..8) == 0 { Mode::Synchronous } else { Mode::Standard };
                    let send = cluster.send(source as usize, 0, tag, data.clone(), mode);
                    cluster.settle();
                    let ended = cluster.0[source as usize].take(send).is_some();
                    let message = Sent { source, tag, data, send: (!ended).then_some(send) };
                    match posted.iter().position(|(wish, _)| wish.wants(&message)) {
                        Some(place) => {
                            assert_received(&mut cluster, &posted.remove(place).1, message)
                        }
                        None if ended && mode == Mode::Synchronous => {
                            panic!("a synchronous send ended unmatched")
                        }
                        None => waiting.push(message),
                    }
                }
                0..80 => {
                    let receipt = cluster.receive(0, wish.pattern(), 600);
                    match first_wanted {
                        Some(place) => {
                            assert_received(&mut cluster, &receipt, waiting.remove(place))
                        }
                        None => posted.push((wish, receipt)),
                    }
                }
                roll @ 80..92 => {
                    let found = cluster.0[0].probe(&wish.pattern());
                    let expected = first_wanted
                        .map(|place| &waiting[place])
                        .map(|sent| (sent.source, sent.tag, sent.data.len() as u64));
                    assert_eq!(
                        found.map(|found| (found.source.0, found.tag, found.length)),
                        expected,
                        "seed {seed}"
                    );
                    if let Some((found, place)) = found.zip(first_wanted).filter(|_| roll % 2 == 0)
                    {
                        let receipt = Receipt { at: 0, handle: found.handle, room: room(600) };
                        assert!(
                            cluster.0[0].claim(found.handle) && !cluster.0[0].claim(found.handle)
                        );
                        assert!(cluster.0[0].receive_claimed(found.handle, receipt.room));
                        assert_received(&mut cluster, &receipt, waiting.remove(place));
                    }
                }
                92..96 if !posted.is_empty() => {
                    let (_, receipt) = posted.remove(rng.usize(..posted.len()));
                    cluster.0[0].cancel(receipt.handle);
                    assert_eq!(
                        cluster.0[0].take(receipt.handle).map(|done| done.end),
                        Some(End::Cancelled)
                    );
                }
                _ => {
                    let Some(place) = first_wanted.filter(|&place| waiting[place].send.is_some())
                    else {
                        continue;
                    };
                    let Sent { source, send, .. } = waiting.remove(place);
                    cluster.0[source as usize].cancel(send.unwrap());
                    cluster.settle();
                    assert_eq!(
                        cluster.0[source as usize].take(send.unwrap()).map(|done| done.end),
                        Some(End::Cancelled)
                    );
                }
            }
        }
        cluster.settle();
        assert!(
            posted.iter().all(|(_, receipt)| cluster.0[0].is_pending(receipt.handle)),
            "seed {seed}"
        );
    }
}

/// By scanning, these would take some 10^11 comparisons and never finish.
#[test]
fn deep_queues_match_youngest_first_with_each_of_mpis_masks() {
    const DEPTH: u32 = 400_000;
    let envelope =
        |number: u32| Envelope { context: Context(0), source: Peer(number), tag: number.into() };
    let pattern = |number: u32| {
        let (source, mask) =
            [(Some(Peer(number)), u64::MAX), (None, u64::MAX), (Some(Peer(number)), 0)]
                [number as usize % 3];
        Pattern::new(Context(0), source, number.into(), mask)
    };
    let (mut posted, mut unexpected) = (Posted::<Heap>::default(), Unexpected::<Heap>::default());
    for number in 0..DEPTH {
        posted.insert(number, pattern(number)).unwrap();
        unexpected.insert(number, envelope(number)).unwrap();
    }
    for number in (0..DEPTH).rev() {
        assert_eq!(posted.find(&envelope(number)), Some(number));
        assert_eq!(unexpected.find(&pattern(number)), Some(number));
        assert_eq!(unexpected.find(&Pattern::new(Context(1), None, 0, 0)), None);
        posted.remove(number);
        unexpected.remove(number);
    }
}
