//! What peers on RC and DC may say about credits, in any order. No buffer is ever promised twice.
#![no_main]

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use sinew_core::rc::Credits;
use sinew_core::table::Fixed;
use sinew_core::wire::{CreditUpdate, Prefix, WireUp};
use sinew_core::{Nanos, Peer};

const PEERS: usize = 4;

#[derive(Arbitrary, Debug)]
enum Event {
    Open,
    Close,
    WireUp([u8; 8], [u8; 40]),
    Packet([u8; 8]),
    Consume,
    Send,
    Wait(u32),
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u8, Event)>)| {
    let (buffers, mut now) = (u32::from(input.0), Nanos(0));
    let mut credits = Credits::<Fixed<PEERS, 0, 0>>::new(buffers);
    // What each peer has been told that it may use, and what it has filled.
    let (mut told, mut filled) = ([0u32; PEERS], [0u32; PEERS]);
    for (peer, event) in input.1 {
        let (index, peer) = (usize::from(peer) % PEERS, Peer(u32::from(peer) % PEERS as u32));
        match event {
            Event::Open => credits.open(peer).unwrap(),
            Event::Close => {
                credits.close(peer);
                credits.replenish(filled[index]);
                (told[index], filled[index]) = (0, 0);
            }
            Event::WireUp(front, back) => {
                if let Ok(WireUp::CreditUpdate(update)) =
                    WireUp::parse(&[&front[..], &back].concat())
                    && let (Ok(()), CreditUpdate::Release(count)) =
                        (credits.hear(peer, update, |_, _| ()), update)
                {
                    told[index] -= count;
                }
            }
            Event::Packet(bytes)
                if credits.arrive(peer, Prefix::parse(&bytes).unwrap().2).is_ok() =>
            {
                (told[index], filled[index]) = (told[index] - 1, filled[index] + 1)
            }
            Event::Consume if filled[index] > 0 => {
                filled[index] -= 1;
                credits.consume(peer);
                credits.replenish(1);
            }
            Event::Send if credits.allow(peer, |_, _| ()) => {
                told[index] += u32::from(credits.spend(peer))
            }
            Event::Wait(nanos) => now = now + Nanos(nanos.into()),
            _ => {}
        }
        credits.tend(
            || now,
            |peer, update| {
                told[peer.index()] +=
                    if let CreditUpdate::Grant(count) = update { count } else { 0 }
            },
        );
        assert!(told.iter().chain(&filled).sum::<u32>() <= buffers);
    }
});
