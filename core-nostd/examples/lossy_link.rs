//! The core alone, over a made-up serial line that drops and damages bytes.
//!
//! An embedder supplies a `Link`: here, SLIP framing on two queues of bytes. The core's checksums
//! and retransmissions do the rest, in tables of a fixed size. Only the line uses `std`.

use sinew_core::access::{Atomic, Grant, Rights};
use sinew_core::engine::{Ask, Completion, End, Engine, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::{Fixed, Handle};
use sinew_core::tag::Pattern;
use sinew_core::ud::{Link, Options, Reliable};
use sinew_core::{Context, Nanos, Peer};
use std::collections::VecDeque;

const MTU: usize = 256;
const END: u8 = 0xc0;
const ESCAPE: u8 = 0xdb;

#[derive(Default)]
struct Serial {
    now: Nanos,
    outgoing: VecDeque<u8>,
    incoming: VecDeque<u8>,
    frame: heapless::Vec<u8, MTU>,
    escaped: bool,
}

impl Link for Serial {
    fn now(&self) -> Nanos {
        self.now
    }

    fn mtu(&mut self, _: Peer) -> usize {
        MTU
    }

    fn send(&mut self, _: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        let mut datagram = [0; MTU];
        fill(&mut datagram[..length]);
        for &byte in &datagram[..length] {
            match byte {
                END => self.outgoing.extend([ESCAPE, 0xdc]),
                ESCAPE => self.outgoing.extend([ESCAPE, 0xdd]),
                _ => self.outgoing.push_back(byte),
            }
        }
        self.outgoing.push_back(END);
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        while let Some(byte) = self.incoming.pop_front() {
            // A frame that is too long or wrongly escaped fails its checksum.
            match (std::mem::take(&mut self.escaped), byte) {
                (_, END) => _ = each(&std::mem::take(&mut self.frame)),
                (false, ESCAPE) => self.escaped = true,
                (true, _) => _ = self.frame.push(if byte == 0xdc { END } else { ESCAPE }),
                (false, _) => _ = self.frame.push(byte),
            }
        }
    }
}

type Tables = Fixed<2, 64, 128>;
type Node = Engine<Reliable<Serial, Tables>, Tables>;

fn node(me: u32) -> Node {
    let table = Table::new(Profile::packets(1024, 100_000, 10), Thresholds::default());
    let mut options = Options::new(Peer(me), 2, 0x5ec2e7, 1);
    options.window = 16;
    Engine::new(Peer(me), Reliable::new(Serial::default(), table, options), 4096)
}

/// Runs both nodes until an operation of the first has ended. One byte in 1,000 is lost, and one damaged.
fn finish(nodes: &mut [Node; 2], rng: &mut fastrand::Rng, handle: Handle) -> Completion {
    loop {
        for from in 0..2 {
            nodes[from].progress();
            let line = nodes[from].fabric_mut().link_mut();
            line.now = line.now + Nanos::micros(100);
            let carried =
                std::mem::take(&mut line.outgoing).into_iter().filter_map(|byte| {
                    match rng.u16(..1000) {
                        0 => None,
                        1 => Some(!byte),
                        _ => Some(byte),
                    }
                });
            nodes[1 - from].fabric_mut().link_mut().incoming.extend(carried);
        }
        if let Some(completion) = nodes[0].take(handle) {
            assert_eq!(completion.end, End::Done);
            return completion;
        }
    }
}

fn main() -> Result<(), sinew_core::table::Full> {
    let (mut data, mut room, mut counter) = (vec![0u8; 100_000], vec![0u8; 100_000], 40u64);
    let (mut nodes, mut rng) = ([node(0), node(1)], fastrand::Rng::with_seed(1));
    rng.fill(&mut data);

    // SAFETY: both outlive the engines, and are left alone until the operations have ended.
    let (source, sink) = unsafe {
        (
            SendBuffer::new(data.as_ptr(), data.len()),
            ReceiveBuffer::new(room.as_mut_ptr(), room.len()),
        )
    };
    nodes[1].send(Peer(0), Context(0), 7, source, Mode::Standard)?;
    let receive = nodes[0].receive(Pattern::new(Context(0), None, 7, u64::MAX), sink)?;
    finish(&mut nodes, &mut rng, receive);
    assert!(data == room);

    // SAFETY: it is not referred to until it has been deregistered.
    let key = unsafe {
        nodes[1].register(
            (&raw mut counter).cast(),
            Grant { length: 8, rights: Rights::ATOMIC },
            rng.u64(..),
        )?
    };
    let fetch = nodes[0].ask(Peer(1), Ask::Fetch(key, 0, Atomic::Add(2u64).into()))?;
    assert_eq!(finish(&mut nodes, &mut rng, fetch).tag, 40);
    nodes[1].deregister(key);

    let resent = nodes[1].fabric().counters().retransmitted;
    assert!(resent > 0);
    println!(
        "{} bytes arrived whole after {resent} datagrams were sent again; the counter reads {counter}",
        room.len()
    );
    Ok(())
}
