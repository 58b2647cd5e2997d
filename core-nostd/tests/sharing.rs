//! Credits, initiators, stripes, and which ports can talk.

use sinew_core::rc::{Credits, FULL_WINDOW, INITIATORS, Pool, rails_to_pin, stripes};
use sinew_core::table::Fixed;
use sinew_core::wire::{CreditUpdate, Mismatch, PortAddress};
use sinew_core::{Nanos, Peer};
use std::collections::VecDeque;

type Tables = Fixed<512, 0, 0>;

/// Peer 0 and one of its peers, with the wire-up messages and packets on their way in each direction.
struct Pair {
    theirs: Credits<Tables>,
    wire_ups: [VecDeque<CreditUpdate>; 2],
    packets: [VecDeque<u8>; 2],
    unsent: u32,
}

/// Many peers send to one, which sometimes answers, in a random order of all events. Returns how often credit was asked back.
fn incast(seed: u64, buffers: u32, peers: u32) -> u32 {
    let (mut rng, mut ours, hub) =
        (fastrand::Rng::with_seed(seed), Credits::<Tables>::new(buffers), Peer(0));
    let mut pairs = Vec::from_iter((0..peers).map(|peer| {
        let mut theirs = Credits::new(4);
        ours.open(Peer(peer)).and(theirs.open(hub)).unwrap();
        // Half of them sit on their credits.
        Pair {
            theirs,
            wire_ups: Default::default(),
            packets: Default::default(),
            unsent: peer % 2 * rng.u32(1..200),
        }
    }));
    let (mut posted, mut filled, mut free, mut revocations) = (buffers, VecDeque::new(), 0, 0);
    let mut awaited: u32 = pairs.iter().map(|pair| pair.unsent).sum();
    for step in 0.. {
        assert!(step < 30_000_000, "{awaited} packets are stuck with seed {seed}");
        let (peer, now) = (Peer(rng.u32(..peers)), || Nanos::micros(step));
        let Pair { theirs, wire_ups: [inward, outward], packets, unsent } =
            &mut pairs[peer.index()];
        match rng.u8(..8) {
            0 if *unsent > 0 && theirs.allow(hub, |_, update| inward.push_back(update)) => {
                *unsent -= 1;
                packets[0].push_back(theirs.spend(hub));
            }
            1 if rng.u8(..) < 8 && ours.allow(peer, |_, update| outward.push_back(update)) => {
                packets[1].push_back(ours.spend(peer))
            }
            2 => inward.pop_front().into_iter().for_each(|update| {
                ours.hear(peer, update, |_, update| outward.push_back(update)).unwrap()
            }),
            3 => outward.pop_front().into_iter().for_each(|update| {
                theirs.hear(hub, update, |_, update| inward.push_back(update)).unwrap()
            }),
            4 => packets[0].pop_front().into_iter().for_each(|credits| {
                posted = posted.checked_sub(1).expect("a packet finds no buffer");
                ours.arrive(peer, credits).unwrap();
                filled.push_back(peer);
            }),
            5 => packets[1].pop_front().into_iter().for_each(|credits| {
                theirs.arrive(hub, credits).unwrap();
                theirs.consume(hub);
                theirs.replenish(1);
            }),
            6 => filled.pop_front().into_iter().for_each(|peer| {
                ours.consume(peer);
                (free, awaited) = (free + 1, awaited - 1);
            }),
            _ if awaited == 0 => break,
            _ => {}
        }
        theirs.tend(now, |_, update| inward.push_back(update));
        if free >= 16 || ours.is_short() {
            posted += free;
            ours.replenish(std::mem::take(&mut free));
        }
        ours.tend(now, |peer, update| {
            revocations += u32::from(update == CreditUpdate::Reclaim);
            pairs[peer.index()].wire_ups[1].push_back(update)
        });
    }
    revocations
}

#[test]
fn no_packet_finds_the_queue_empty_and_every_packet_gets_through() {
    for seed in 0..20 {
        assert_eq!(incast(seed, 256, 2), 0);
        assert!(incast(seed, 4, 40) > 0);
        incast(seed, 1, 6);
        incast(seed, 256, 64);
    }
    assert!(incast(0, 64, 300) > 0);
}

/// The window that one of 250 peers comes to have, after each of the others has had a burst and gone idle.
fn window_among_idle_peers(most_buffers: u32) -> u32 {
    let (mut ours, mut buffers, mut held) = (Credits::<Tables>::new(256), 256, [0; 250]);
    (0..250).for_each(|peer| ours.open(Peer(peer)).unwrap());
    let bursts = (1..250).flat_map(|peer| [peer; 3]).chain([0; 40]);
    for (step, peer) in (0..).zip(bursts) {
        for _ in 0..std::mem::take(&mut held[peer]) {
            ours.arrive(Peer(peer as u32), 0).unwrap();
            ours.consume(Peer(peer as u32));
            ours.replenish(1);
        }
        ours.hear(Peer(peer as u32), CreditUpdate::Want, |_, _| ()).unwrap();
        for wait in 0..3 {
            if buffers < most_buffers && ours.wants_more() {
                ours.grow(256);
                ours.replenish(256);
                buffers += 256;
            }
            let mut updates = Vec::new();
            ours.tend(
                || Nanos::millis(6 * step + 2 * wait),
                |to, update| updates.push((to, update)),
            );
            for (to, update) in updates {
                match update {
                    CreditUpdate::Grant(count) => held[to.index()] += count,
                    _ => ours
                        .hear(
                            to,
                            CreditUpdate::Release(std::mem::take(&mut held[to.index()])),
                            |_, _| (),
                        )
                        .unwrap(),
                }
            }
        }
    }
    held[0]
}

#[test]
fn idle_peers_leave_a_busy_one_a_full_window_or_half_of_a_queue_that_cannot_grow() {
    assert_eq!(window_among_idle_peers(4096), FULL_WINDOW);
    assert!(window_among_idle_peers(256) >= 128, "{}", window_among_idle_peers(256));
}

#[test]
fn a_peer_cannot_use_or_return_what_it_was_not_given() {
    let (mut credits, peer) = (Credits::<Tables>::new(4), Peer(1));
    assert!(
        credits.arrive(peer, 0).is_err()
            && credits.hear(peer, CreditUpdate::Want, |_, _| ()).is_err()
    );
    credits.open(peer).unwrap();
    credits.tend(|| Nanos(0), |_, update| assert_eq!(update, CreditUpdate::Grant(2)));
    assert!(credits.hear(peer, CreditUpdate::Release(3), |_, _| ()).is_err());
    assert_eq!([(); 3].map(|()| credits.arrive(peer, 0).is_ok()), [true, true, false]);
}

#[test]
fn flows_that_never_pause_get_equal_shares_and_never_two_initiators() {
    const FLOWS: usize = 6 * INITIATORS;
    let (mut pool, mut rng) = (Pool::<Tables>::default(), fastrand::Rng::with_seed(1));
    let (mut flying, mut posted) = ([const { Vec::new() }; INITIATORS], [0; FLOWS]);
    for _ in 0..20_000 {
        for (flow, posted) in posted.iter_mut().enumerate() {
            if let Some(initiator) = pool.claim(flow as u32) {
                assert!(flying.iter().enumerate().all(|(other, flows)| {
                    flows.iter().all(|&owner| (owner == flow) == (other == initiator))
                }));
                (0..2).for_each(|_| (pool.post(initiator), flying[initiator].push(flow)).0);
                *posted += 2;
            }
        }
        (0..INITIATORS)
            .filter(|&initiator| rng.bool() && flying[initiator].pop().is_some())
            .for_each(|initiator| pool.complete(initiator));
        pool.rotate();
    }
    let (least, most) = (posted.iter().min().unwrap(), posted.iter().max().unwrap());
    assert!(*least > 1000 && most - least <= 96, "{posted:?}");
}

#[test]
fn a_flow_that_has_lost_interest_holds_nobody_up() {
    let mut pool = Pool::<Tables>::default();
    (0..INITIATORS as u32)
        .for_each(|flow| pool.claim(flow).into_iter().for_each(|initiator| pool.post(initiator)));
    assert_eq!([pool.claim(40), pool.claim(41)], [None; 2]);
    pool.complete(3);
    assert!(pool.rotate() && pool.claim(41).is_none() && pool.is_due());
    assert!(pool.rotate() && pool.claim(41) == Some(3));
}

#[test]
fn stripes_cover_a_message_in_proportion() {
    assert_eq!(stripes(3 << 20, [100, 0, 200, 0]).map(|part| part.len()), [1 << 20, 0, 2 << 20, 0]);
    assert_eq!(stripes(9000, [0, 5, 5, 5]).map(|part| part.len()), [0, 9000, 0, 0]);
    for length in [1, 65_536, 70_001, usize::MAX] {
        let parts = stripes(length, [3, 1, 0, u32::MAX]);
        assert!(
            parts[0].start == 0
                && parts[3].end == length
                && parts.windows(2).all(|pair| pair[0].end == pair[1].start)
        );
    }
}

#[test]
fn ports_that_cannot_talk_are_told_apart_from_either_side() {
    let port = |gid: &str, roce, pkey: u16| PortAddress {
        gid: gid.parse::<std::net::Ipv6Addr>().unwrap().octets(),
        roce,
        pkey: pkey.into(),
        ..PortAddress::default()
    };
    for (ours, theirs, verdict) in [
        (port("fe80::1", 0, 0x8012), port("fe80::2", 0, 0x12), Ok(())),
        (port("fd00::1", 2, 0xffff), port("fd01::2", 2, 0xffff), Ok(())),
        (port("fe80::1", 0, 0xffff), port("fe80::2", 2, 0xffff), Err(Mismatch::Link)),
        (port("fe80::1", 0, 0xffff), port("fec0::2", 0, 0xffff), Err(Mismatch::Subnet)),
        (port("::ffff:10.0.0.1", 2, 0xffff), port("fd00::2", 2, 0xffff), Err(Mismatch::Family)),
        (port("fe80::1", 0, 0x12), port("fe80::2", 0, 0x12), Err(Mismatch::Partition)),
        (port("fe80::1", 0, 0x8012), port("fe80::2", 0, 0xffff), Err(Mismatch::Partition)),
    ] {
        assert_eq!([ours.reaches(&theirs), theirs.reaches(&ours)], [verdict; 2]);
    }
}

#[test]
fn a_second_port_is_pinned_only_if_that_pays_or_is_asked_for() {
    assert_eq!(rails_to_pin(&[1000, 1000], 16_000, 1), (2, 2000));
    assert_eq!(rails_to_pin(&[12_000, 12_000], 16_000, 1).0, 1);
    assert_eq!(rails_to_pin(&[12_000, 12_000], 16_000, usize::MAX).0, 2);
    assert_eq!(rails_to_pin(&[], 16_000, usize::MAX).0, 1);
}

#[test]
fn a_peer_that_is_kept_short_gets_more_buffers_however_slowly_it_asks() {
    let mut ours = Credits::<Tables>::new(256);
    ours.open(Peer(0)).unwrap();
    for second in 1..4 {
        ours.hear(Peer(0), CreditUpdate::Want, |_, _| ()).unwrap();
        ours.tend(|| Nanos::millis(1000 * second), |_, _| ());
    }
    assert!(ours.wants_more());
}
