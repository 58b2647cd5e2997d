//! What the core decides for RDMA cards.

use sinew_core::Nanos;
use sinew_core::config::Lanes;
use sinew_core::mcast::group_address;
use sinew_core::rc::{
    self, Failover, PathState, PortFacts, Psns, Route, Routes, Skipped, WireUpState,
};
use sinew_core::route::Lane;
use sinew_core::wire::{CreditUpdate, Gate, PartKeys, PortAddress, WireUp};
use zerocopy::IntoBytes;

#[test]
fn roce_v2_comes_before_v1_and_ipv4_before_ipv6_before_link_local() {
    let rate = |gid: &str, roce| rc::rate_gid(gid.parse().unwrap(), roce);
    let best_first =
        [("::ffff:10.0.0.1", 2), ("fd00::1", 2), ("fe80::1", 2), ("::ffff:10.0.0.1", 1)];
    assert!(best_first.map(|(gid, roce)| rate(gid, roce).unwrap()).is_sorted_by(|a, b| a < b));
    assert_eq!([rate("::", 2), rate("ff02::1", 2), rate("::ffff:0.0.0.0", 2)], [None; 3]);
}

#[test]
fn full_membership_of_a_partition_is_preferred() {
    let choose = |wanted| rc::choose_partition((0..).zip([0x7fff, 0x0001, 0x8002]), wanted);
    assert_eq!([None, Some(0x8001), Some(3)].map(choose), [Some((2, 0x8002)), Some((1, 1)), None]);
}

fn port(bandwidth: u32, roce: u8, distance: u8) -> PortFacts {
    let address = PortAddress { roce, pkey: 0xffff.into(), ..PortAddress::default() };
    PortFacts { address, bandwidth, distance, bridges: 0 }
}

#[test]
fn rails_are_the_fastest_ports_on_one_kind_of_network_and_one_on_the_other() {
    let ports = [port(100, 0, 0), port(200, 2, 0), port(200, 0, 0), port(100, 0, 0)];
    let choose = |ports: &[PortFacts], most| rc::choose_rails(ports, most, |_| 0);
    assert_eq!(choose(&ports, Some(2)), [2, 0]);
    assert_eq!(choose(&ports, Some(9)), [2, 0, 3]);
    assert_eq!(choose(&ports, None), [2, 0, 1]);
    assert_eq!(choose(&[port(1, 2, 0); 6], Some(9)).len(), rc::RAILS);
    assert!(choose(&[], None).is_empty());
}

#[test]
fn the_nearest_cards_come_first_and_a_far_one_is_only_a_second() {
    let mut ports = [32, 32, 12, 12].map(|distance| port(100, 0, distance));
    assert_eq!(rc::choose_rails(&ports, None, |_| 0), [2, 3]);
    ports[2].bridges = 2;
    assert_eq!(rc::choose_rails(&ports, None, |_| 0), [3, 2]);
    ports[0].distance = 0;
    assert_eq!(rc::choose_rails(&ports, None, |_| unreachable!("there is no choice")), [0, 3]);
}

#[test]
fn ranks_take_turns_so_that_every_card_has_as_many() {
    for (cards, most, ranks) in
        [(4, None, 4), (8, None, 8), (4, Some(2), 4), (3, None, 6), (8, Some(1), 16)]
    {
        let (mut firsts, mut all) = (vec![0; cards], vec![0; cards]);
        for turn in 0..ranks {
            let rails = rc::choose_rails(&vec![port(100, 0, 0); cards], most, |_| turn);
            firsts[rails[0]] += 1;
            rails.iter().for_each(|&rail| all[rail] += 1);
        }
        assert!(
            [firsts, all].iter().all(|counts| counts.iter().all(|&count| count == counts[0])),
            "{cards} cards"
        );
    }
}

#[test]
fn every_ranks_first_port_is_on_the_same_subnet() {
    let mut ports = [port(100, 0, 32), port(100, 0, 0)];
    ports[1].address.gid[7] = 1;
    (0..2).for_each(|turn| assert_eq!(rc::choose_rails(&ports, None, |_| turn), [0, 1]));
}

#[test]
fn both_ends_rank_their_routes_alike() {
    let joins = |ours, theirs| [(0, 1), (1, 0)].contains(&(ours, theirs));
    let [first, second] = [true, false].map(|leads| Routes::new(leads, true, joins).current());
    assert_eq!([first, second], [Route::Ports(0, 1), Route::Ports(1, 0)]);
}

#[test]
fn a_route_is_left_only_when_it_is_silent_and_is_taken_again_when_it_answers() {
    let (mut routes, at) =
        (Routes::new(true, true, |ours, theirs| ours < 2 && theirs < 1), Nanos::millis);
    let (first, second) = (Route::Ports(0, 0), Route::Ports(1, 0));
    assert!(!routes.hear(first, 0, at(5000)) && routes.is_settled());
    // A copy that comes while the first route is alive changes nothing.
    assert!(!routes.hear(second, 0, at(5001)) && !routes.hear(Route::Ip, 0, at(5002)));
    for (now, copies) in [(6000, &[][..]), (6100, &[second]), (7100, &[second, Route::Ip])] {
        routes.doubt(at(now));
        assert_eq!(Vec::from_iter(routes.take_copies(0, at(now))), copies);
    }
    assert!(routes.hear(Route::Ip, 0, at(7101)) && routes.hear(second, 0, at(7102)));
    assert_eq!(Vec::from_iter(routes.take_copies(0, at(9000))), [first]);
    assert!(routes.hear(first, 0, at(9001)) && routes.is_settled());
    // A datagram that was on its way does not lead back to a port that is down.
    assert!(routes.avoid(1) && !routes.hear(first, 1, at(9002)) && routes.current() == second);
    assert!(routes.avoid(3) && routes.current() == Route::Ip);
}

#[test]
fn a_count_of_writes_goes_on_without_those_that_were_refused() {
    let mut psns = Psns::default();
    assert_eq!([1, 0, 1, 1].map(|numbers| psns.count(numbers)), [1, 1, 2, 3]);
    psns.take_back(2);
    assert_eq!(psns.count(1), 2);
    assert_eq!([1, 2, 3].map(|landed| psns.carried_out(landed)), [Some(1), Some(2), None]);
}

#[test]
fn a_peers_next_sequence_number_shows_what_it_has_carried_out_across_a_wrap() {
    let mut psns = Psns::new(0xff_fffe, 1024);
    assert_eq!([0, 1024, 1025].map(|length| psns.post(length)), [1, 2, 4]);
    assert_eq!([0xff_fffe, 0, 2].map(|psn| psns.carried_out(psn)), [0, 2, 4].map(Some));
    assert_eq!([3, 0xff_fffd].map(|psn| psns.carried_out(psn)), [None; 2]);
    psns.settle();
    assert_eq!([0, 2].map(|psn| psns.carried_out(psn)), [None, Some(4)]);
}

#[test]
fn every_wire_up_message_is_read_as_it_was_written() {
    let gate = Gate { qp: 9.into(), ..Gate::default() };
    for message in [
        WireUp::Hello(gate, 7),
        WireUp::Open { path: 13, rail: 2, gate },
        WireUp::Opened(13, Some(gate)),
        WireUp::Opened(1, None),
        WireUp::CreditUpdate(CreditUpdate::Grant(512)),
        WireUp::PortsDown(5),
        WireUp::Stopped,
        WireUp::Resume { packets: 3, psn: Some(0) },
        WireUp::Resume { packets: 3, psn: None },
        WireUp::WantParts(4),
        WireUp::Part(4, PartKeys { end: 77.into(), keys: [1, 2, 3, 4].map(Into::into) }),
    ] {
        let sealed = message.seal();
        assert!(
            WireUp::is_one(sealed.as_bytes()) && WireUp::parse(sealed.as_bytes()) == Ok(message)
        );
    }
}

#[test]
fn a_failover_is_answered_only_once_and_only_when_asked() {
    let (mut state, resume) = (WireUpState::default(), WireUp::Resume { packets: 0, psn: None });
    assert!(state.accept(resume).is_err());
    state.sending = Failover::Stopped;
    assert_eq!(state.accept(WireUp::Hello(Gate::default(), 7)), Ok(false));
    for message in [resume, WireUp::Stopped] {
        assert!(state.accept(message) == Ok(true) && state.accept(message).is_err());
    }
}

#[test]
fn a_worker_opens_one_ud_lane_and_at_most_one_above_it() {
    let skip = |lane, has_direct, best| rc::skip(lane, Lanes::CARD, has_direct, best);
    assert_eq!(skip(Lane::RcMlx5, false, None), Some(Skipped::NotDirect));
    assert_eq!(
        skip(Lane::DcMlx5, true, Some(Lane::RcMlx5)),
        Some(Skipped::Outranked(Lane::RcMlx5))
    );
    assert_eq!(skip(Lane::UdMlx5, true, Some(Lane::RcMlx5)), None);
    assert_eq!(skip(Lane::UdVerbs, true, Some(Lane::RcMlx5)), Some(Skipped::Twin));
}

#[test]
fn a_wire_up_message_out_of_turn_is_refused() {
    let (mut state, hello) = (WireUpState::default(), WireUp::Hello(Gate::default(), 7));
    assert!(state.accept(WireUp::CreditUpdate(CreditUpdate::Want)).is_err());
    assert!(state.accept(hello).is_ok() && state.accept(hello).is_err());
    assert!(state.accept(WireUp::Opened(1, None)).is_err());
    state.paths[1] = PathState::Opening;
    assert_eq!(state.accept(WireUp::Opened(1, None)), Ok(true));
    state.close(1, PathState::Closed);
    assert_eq!(state.accept(WireUp::Opened(1, None)), Ok(false));
    assert!(state.accept(WireUp::Opened(1, None)).is_err());
}

#[test]
fn groups_stay_multicast_and_in_our_family() {
    let (given, ours) = ("239.255.255.255:0".parse().ok(), "10.0.0.1".parse().unwrap());
    assert!(group_address(given, 1, ours, 0).is_some_and(|group| group.port() != 0));
    assert_eq!(group_address(given, 1, ours, 1), None);
    assert_eq!(group_address(given, 1, "fd00::1".parse().unwrap(), 0), None);
    assert!(group_address(None, u64::MAX, ours, 63).is_some());
}
