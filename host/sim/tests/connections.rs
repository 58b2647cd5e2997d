//! Short stories of two nodes, one datagram at a time.

use sinew_core::engine::Fault;
use sinew_core::ud::{Options, Phase};
use sinew_core::wire::{ClosePacket, Datagram, Kind};
use sinew_core::{Nanos, Peer};
use sinew_sim::Node;

fn node(rank: u32, key: u64, incarnation: u64) -> Node {
    Node::new(Options::new(Peer(rank), 2, key, incarnation), Nanos(0), None)
}

struct Pair {
    nodes: [Node; 2],
    /// Every datagram that has been carried.
    history: Vec<(Peer, Box<[u8]>)>,
}

impl Pair {
    fn new() -> Pair {
        Pair { nodes: [node(0, 7, 100), node(1, 7, 200)], history: Vec::new() }
    }

    /// Lets a second pass on a network that behaves.
    fn run(&mut self) {
        for rank in (0..2000).map(|turn| turn % 2) {
            let node = &mut self.nodes[rank];
            node.advance(node.now() + Nanos::millis(1));
            node.settle();
            for (to, datagram) in node.departures() {
                self.nodes[to.index()].arrive(datagram.clone());
                self.history.push((to, datagram));
            }
        }
    }

    fn replay(&mut self) {
        self.history
            .iter()
            .for_each(|(to, datagram)| self.nodes[to.index()].arrive(datagram.clone()));
        self.run();
    }

    fn send(&mut self, from: usize, tag: u64) {
        self.nodes[from].send(Peer(1 - from as u32), tag, vec![1; 3000]);
        self.run();
    }

    fn received(&mut self, at: usize) -> Vec<u64> {
        std::iter::from_fn(|| self.nodes[at].receive()).map(|message| message.1).collect()
    }
}

#[test]
fn a_replay_of_everything_changes_nothing() {
    let mut pair = Pair::new();
    pair.send(0, 1);
    pair.replay();
    pair.send(0, 2);
    assert_eq!(pair.received(1), [1, 2]);
    assert!(pair.nodes[1].transport().counters().duplicate > 0);
}

#[test]
fn a_replay_does_not_keep_a_dead_peer_alive() {
    let mut pair = Pair::new();
    pair.send(0, 1);
    let [_, survivor] = &mut pair.nodes;
    for _ in 0..61 {
        pair.history
            .iter()
            .filter(|sent| sent.0 == Peer(1))
            .for_each(|sent| survivor.arrive(sent.1.clone()));
        survivor.advance(survivor.now() + Nanos::millis(1000));
        survivor.settle();
    }
    assert_eq!(survivor.fault(Peer(0)), Some(Fault::Silent));
}

#[test]
fn another_key_another_version_and_a_cut_datagram_are_counted_and_open_nothing() {
    let (mut outsider, mut friend, mut listener) =
        (node(0, 8, 100), node(0, 7, 100), node(1, 7, 200));
    let [foreign, genuine] = [&mut outsider, &mut friend].map(|node| {
        node.send(Peer(1), 0, vec![]);
        node.departures().remove(0).1
    });
    let mut newer = genuine.clone();
    newer[8] += 1;
    [foreign, newer, genuine[..40].into()]
        .into_iter()
        .for_each(|datagram| listener.arrive(datagram));
    listener.settle();
    let counters = *listener.transport().counters();
    assert_eq!(
        (counters.bad_checksum, counters.other_version, counters.malformed, counters.sent),
        (1, 1, 1, 0)
    );
    assert_eq!(listener.transport().phase(Peer(0)), Phase::Idle);
}

#[test]
fn a_peer_that_restarts_is_reported_and_then_heard_again() {
    let mut pair = Pair::new();
    pair.send(0, 1);
    pair.nodes[0] = node(0, 7, 101);
    pair.send(1, 2);
    assert_eq!(pair.nodes[1].fault(Peer(0)), Some(Fault::Restarted));
    pair.send(0, 3);
    pair.replay();
    assert_eq!(
        (pair.nodes[1].fault(Peer(0)), pair.received(1), pair.received(0)),
        (None, vec![1, 3], vec![])
    );
}

#[test]
fn a_reused_slot_takes_nothing_from_its_last_connection() {
    let mut pair = Pair::new();
    pair.send(0, 1);
    pair.send(1, 2);
    assert!(pair.nodes[0].transport().close(Peer(1), ClosePacket { after_losing: Some(Peer(9)) }));
    pair.run();
    assert_eq!(
        pair.nodes[1].transport().close_packet(Peer(0)),
        Some(ClosePacket { after_losing: Some(Peer(9)) })
    );
    assert!(pair.nodes[0].transport().reconnect(Peer(1)));
    pair.replay();
    pair.send(0, 3);
    pair.send(1, 4);
    assert_eq!((pair.received(1), pair.received(0)), (vec![1, 3], vec![2, 4]));
}

#[test]
fn bursts_of_every_length_are_cut_into_datagrams_and_joined_again() {
    for length in (0..3000).step_by(37) {
        let mut pair = Pair::new();
        (0..20).for_each(|tag| pair.nodes[0].send(Peer(1), tag, vec![1; length]));
        pair.run();
        assert!(pair.received(1).into_iter().eq(0..20));
    }
}

/// Lets two minutes pass, dropping the datagrams that `drops` picks by destination and length.
fn run_dropping(pair: &mut Pair, drops: impl Fn(Peer, usize) -> bool) {
    for rank in (0..2400).map(|turn| turn % 2) {
        let node = &mut pair.nodes[rank];
        node.advance(node.now() + Nanos::millis(100));
        node.settle();
        let passing =
            node.departures().into_iter().filter(|(to, datagram)| !drops(*to, datagram.len()));
        passing.for_each(|(to, datagram)| pair.nodes[to.index()].arrive(datagram));
        if pair.nodes[0].fault(Peer(1)).is_some() {
            return;
        }
    }
}

#[test]
fn a_handshake_that_one_side_gave_up_does_not_open_later_without_its_data() {
    let mut pair = Pair::new();
    pair.nodes[0].send(Peer(1), 1, vec![1]);
    run_dropping(&mut pair, |to, _| to == Peer(0));
    (0..20).for_each(|_| pair.run());
    assert_eq!(
        (pair.nodes[0].fault(Peer(1)), pair.nodes[1].fault(Peer(0))),
        (Some(Fault::Unreachable), Some(Fault::Restarted))
    );
}

#[test]
fn a_path_that_carries_pings_but_no_data_is_reported() {
    let mut pair = Pair::new();
    pair.nodes[0].send(Peer(1), 1, vec![1; 3000]);
    run_dropping(&mut pair, |_, length| length > 1000);
    assert_eq!(pair.nodes[0].fault(Peer(1)), Some(Fault::Silent));
}

#[test]
fn data_for_no_incarnation_is_nonsense_and_gets_no_answer() {
    let mut pair = Pair::new();
    pair.nodes[0].send(Peer(1), 0, vec![]);
    let mut bytes = pair.nodes[0].departures().remove(0).1;
    let request = Datagram::parse(&bytes, 7, Peer(1)).unwrap().0;
    Datagram { kind: Kind::Data, ..request }.seal(&mut bytes, 7, Peer(1));
    pair.nodes[1].arrive(bytes);
    pair.nodes[1].settle();
    let counters = pair.nodes[1].transport().counters();
    assert_eq!((counters.malformed, counters.sent), (1, 0));
}

#[test]
fn sequence_numbers_and_time_stamps_wrap_around() {
    // Numbers start at the incarnation's low half, and stamps count microseconds in 32 bits.
    let start = |rank| {
        Node::new(
            Options::new(Peer(rank), 2, 7, u64::from(u32::MAX - 5 - rank)),
            Nanos::micros((1 << 32) - 2_500_000),
            None,
        )
    };
    let mut pair = Pair { nodes: [start(0), start(1)], history: Vec::new() };
    for tag in 0..8 {
        pair.nodes[0].send(Peer(1), tag, vec![1; 3000]);
        pair.nodes[0].settle();
        // The first try of each is lost.
        pair.nodes[0].departures();
        pair.send(1, tag);
    }
    pair.replay();
    assert_eq!([pair.received(0), pair.received(1)], [0, 1].map(|_| Vec::from_iter(0..8)));
}
