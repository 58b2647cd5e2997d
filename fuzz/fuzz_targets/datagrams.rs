//! Datagrams and clock ticks against two live endpoints. Forged datagrams get a true checksum, so
//! that they reach the state machine and the engine behind it.
#![no_main]

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use sinew_core::wire::{ClosePacket, Datagram, Kind};
use sinew_core::{Nanos, Peer, ud};
use sinew_sim::Node;

const KEY: u64 = 7;

#[derive(Arbitrary, Debug)]
enum Event {
    Send {
        from: bool,
        length: u16,
    },
    Receive {
        at: bool,
    },
    Tick {
        doublings: u8,
    },
    Serve {
        at: bool,
    },
    Close {
        at: bool,
    },
    Reconnect {
        at: bool,
    },
    Deliver {
        which: u8,
        keep: bool,
    },
    Lose {
        which: u8,
    },
    Raw {
        to: bool,
        bytes: Vec<u8>,
    },
    /// A datagram in flight, with its fields nudged and part of its payload overwritten.
    Forge {
        which: u8,
        kind: Option<u8>,
        nudges: [i8; 7],
        at: u8,
        bytes: Vec<u8>,
    },
}

fn forge(
    to: Peer,
    genuine: &[u8],
    kind: Option<u8>,
    nudges: [i8; 7],
    at: usize,
    bytes: &[u8],
) -> Box<[u8]> {
    let (mut header, _) =
        Datagram::parse(genuine, KEY, to).expect("a node sends what it can parse");
    let [source, target, sequence, ack, window, stamp, echo] = nudges;
    let kinds = [Kind::Request, Kind::Ack, Kind::Ping, Kind::Data, Kind::Reset];
    header.kind = kind.map_or(header.kind, |kind| kinds[usize::from(kind) % kinds.len()]);
    header.source.set(header.source.get().wrapping_add_signed(source.into()));
    header.target.set(header.target.get().wrapping_add_signed(target.into()));
    (header.sequence, header.ack) =
        (header.sequence.plus(sequence as u32), header.ack.plus(ack as u32));
    header.window.set(header.window.get().wrapping_add_signed(i16::from(window) * 4));
    header.stamp.set(header.stamp.get().wrapping_add_signed(i32::from(stamp).pow(3) << 10));
    header.echo.set(header.echo.get().wrapping_add_signed(i32::from(echo).pow(3) << 10));
    let (mut forged, start) = (genuine.to_vec(), Datagram::HEADER + at);
    forged.resize(forged.len().max(start + bytes.len()), 0);
    forged[start..][..bytes.len()].copy_from_slice(bytes);
    header.seal(&mut forged, KEY, to);
    forged.into()
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Event>)| {
    let (window, events) = input;
    let mut nodes = [0, 1].map(|rank| {
        let mut options = ud::Options::new(Peer(rank), 2, KEY, u64::from(u32::MAX) - 2);
        options.window = window.into();
        Node::new(options, Nanos(0), None)
    });
    let (mut flight, mut sent, mut next) = (Vec::<(Peer, Box<[u8]>)>::new(), [0; 2], [0; 2]);
    let (mut forged, other) = (false, |at: bool| Peer((!at).into()));
    for event in events {
        let pick = |which: u8| usize::from(which).checked_rem(flight.len());
        let polls = !matches!(event, Event::Serve { .. } | Event::Deliver { keep: true, .. });
        match event {
            Event::Send { from, length } => {
                nodes[usize::from(from)].send(
                    other(from),
                    sent[usize::from(from)],
                    vec![1; length.into()],
                );
                sent[usize::from(from)] += 1;
            }
            Event::Receive { at } => {
                if let Some((_, tag)) = nodes[usize::from(at)].receive().filter(|_| !forged) {
                    assert!(
                        tag >= std::mem::replace(&mut next[usize::from(at)], tag + 1),
                        "a message came twice or out of order"
                    );
                }
            }
            Event::Tick { doublings } => nodes
                .iter_mut()
                .for_each(|node| node.advance(node.now() + Nanos(1 << (doublings % 44)))),
            Event::Serve { at } => nodes[usize::from(at)].transport().serve(),
            Event::Close { at } => {
                _ = nodes[usize::from(at)].transport().close(other(at), ClosePacket::default())
            }
            Event::Reconnect { at } => _ = nodes[usize::from(at)].transport().reconnect(other(at)),
            Event::Deliver { which, keep } => {
                let taken =
                    pick(which).map(|at| if keep { flight[at].clone() } else { flight.remove(at) });
                taken.into_iter().for_each(|(to, datagram)| nodes[to.index()].arrive(datagram));
            }
            Event::Lose { which } => _ = pick(which).map(|at| flight.remove(at)),
            Event::Raw { to, bytes } => nodes[usize::from(to)].arrive(bytes.into()),
            Event::Forge { which, kind, nudges, at, bytes } => {
                let Some((to, genuine)) = pick(which).map(|at| &flight[at]) else { continue };
                nodes[to.index()].arrive(forge(*to, genuine, kind, nudges, at.into(), &bytes));
                forged = true;
            }
        }
        for node in &mut nodes {
            if polls {
                node.settle();
            }
            flight.extend(node.departures());
        }
    }
});
