//! Tables that are too small for their options are refused, and the least that are taken never jam.

mod common;

use sinew_core::engine::{End, Engine, Fabric, Fault, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::ring::Inline;
use sinew_core::table::{Fixed, Storage};
use sinew_core::tag::Pattern;
use sinew_core::ud::{Link, Options, Reliable};
use sinew_core::wire::{CreditUpdate, WireUp};
use sinew_core::{Context, Nanos, Peer};

#[derive(Default)]
struct Cable {
    now: Nanos,
    mtu: usize,
    outgoing: Vec<Vec<u8>>,
    incoming: Vec<Vec<u8>>,
}

impl Link for Cable {
    fn now(&self) -> Nanos {
        self.now
    }

    fn mtu(&mut self, _: Peer) -> usize {
        self.mtu
    }

    fn send(&mut self, _: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        let mut datagram = vec![0; length];
        fill(&mut datagram);
        self.outgoing.push(datagram);
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        self.incoming.drain(..).for_each(|datagram| _ = each(&datagram));
    }
}

fn parts(me: u32, peers: u32) -> (Cable, Table, Options) {
    let table = Table::new(Profile::packets(4096, 1000, 1000), Thresholds::default());
    (Cable { mtu: 1500, ..Cable::default() }, table, Options::new(Peer(me), peers, 7, 1))
}

fn refusal<S: Storage>(peers: u32) -> Option<(&'static str, usize)> {
    let (link, table, options) = parts(0, peers);
    Reliable::<_, S>::try_new(link, table, options).err().map(|error| (error.table, error.needs))
}

/// What the refusals below ask for.
type Least = Fixed<2, 4, 26>;
type Node = Engine<Reliable<Cable, Least>, Fixed<2, 64, 256>>;

fn node(me: u32) -> Node {
    let (link, table, options) = parts(me, 2);
    Engine::new(Peer(me), Reliable::new(link, table, options), 16 << 10)
}

#[test]
#[should_panic = "the table of chunks has 16 entries, which is too few for 4096 bytes in a packet; lend it at least 26"]
fn connections_refuse_tables_that_cannot_hold_a_packet() {
    let (link, table, options) = parts(0, 2);
    Reliable::<_, Fixed<2, 8, 16>>::new(link, table, options);
}

#[test]
fn the_refusal_names_the_table_and_what_it_needs() {
    assert_eq!(refusal::<Fixed<2, 4, 25>>(2), Some(("chunks", 26)));
    assert_eq!(refusal::<Fixed<2, 3, 26>>(2), Some(("requests", 4)));
    assert_eq!(refusal::<Least>(3), Some(("peers", 3)));
    assert_eq!(refusal::<Least>(2), None);
}

#[test]
#[should_panic = "the table of chunks has 16 entries, which is too few for 16384 bytes in an eager message"]
fn an_engine_refuses_tables_that_cannot_hold_an_eager_message() {
    common::Cluster::<Fixed<2, 8, 16>>::with(Profile::packets(4096, 100, 1000), 2, 1, 1024);
}

#[test]
#[should_panic = "a payload of 4096 bytes can never fit a ring that takes 256"]
fn a_ring_refuses_a_packet_that_can_never_fit() {
    let (mut ring, payload) = (Inline::<4, 1024>::default(), [0; 4096]);
    // SAFETY: it outlives the call.
    let payload = unsafe { SendBuffer::new(payload.as_ptr(), payload.len()) };
    let _ = ring.split().0.push_gathered(
        &WireUp::CreditUpdate(CreditUpdate::Want).seal(),
        payload,
        false,
    );
}

#[test]
fn with_the_least_tables_both_sides_send_at_once_under_loss_and_disorder() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let data = [0, 1].map(|side| common::bytes(side, 100_000));
        let (mut rooms, mut nodes) = ([vec![0u8; 100_000], vec![0; 100_000]], [node(0), node(1)]);
        let receives = [0, 1].map(|side| {
            // SAFETY: both outlive the engines, and are left alone until the operations have ended.
            let (source, sink) = unsafe {
                (
                    SendBuffer::new(data[side].as_ptr(), 100_000),
                    ReceiveBuffer::new(rooms[side].as_mut_ptr(), 100_000),
                )
            };
            nodes[side].send(Peer(1 - side as u32), Context(0), 7, source, Mode::Standard).unwrap();
            nodes[side].receive(Pattern::new(Context(0), None, 7, u64::MAX), sink).unwrap()
        });
        let is_done = (0..50_000).any(|_| {
            let carried = nodes.each_mut().map(|node| {
                node.progress();
                let link = node.fabric_mut().link_mut();
                link.now = link.now + Nanos::millis(1);
                link.outgoing.retain(|_| rng.u8(..10) > 0);
                rng.shuffle(&mut link.outgoing);
                std::mem::take(&mut link.outgoing)
            });
            for (node, datagrams) in nodes.iter_mut().rev().zip(carried) {
                node.fabric_mut().link_mut().incoming = datagrams;
            }
            !nodes[0].is_pending(receives[0]) && !nodes[1].is_pending(receives[1])
        });
        assert!(is_done && rooms[0] == data[1] && rooms[1] == data[0], "seed {seed}");
    }
}

#[test]
fn a_peer_is_lost_and_not_waited_for_if_its_mtu_shrinks_beyond_the_tables() {
    let (mut node, data) = (node(0), [0u8; 4096]);
    node.fabric_mut().link_mut().mtu = 200;
    node.fabric_mut().expect(Peer(1));
    // SAFETY: it outlives the engine.
    let source = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
    let send = node.send(Peer(1), Context(0), 7, source, Mode::Standard).unwrap();
    node.progress();
    assert_eq!(node.take(send).map(|ended| ended.end), Some(End::Lost(Fault::Unreachable)));
}
