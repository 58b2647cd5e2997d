//! What the core decides for RDMA cards.

use sinew_core::config::Lanes;
use sinew_core::mcast::group_address;
use sinew_core::rc::{self, PathState, Skipped, WireUpState};
use sinew_core::route::Lane;
use sinew_core::wire::{CreditUpdate, Gate, WireUp};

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

#[test]
fn rails_are_the_fastest_ports_on_one_kind_of_network() {
    let ports = [(100, false), (200, true), (200, false), (100, false)];
    assert_eq!(rc::choose_rails(&ports, 2), [2, 0]);
    assert_eq!(rc::choose_rails(&ports, 9), [2, 0, 3]);
    assert_eq!(rc::choose_rails(&[(1, true); 6], 9).len(), rc::RAILS);
    assert!(rc::choose_rails(&[], 2).is_empty());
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
    assert!(state.accept(WireUp::Opened(1, None)).is_ok());
}

#[test]
fn groups_stay_multicast_and_in_our_family() {
    let (given, ours) = ("239.255.255.255:0".parse().ok(), "10.0.0.1".parse().unwrap());
    assert!(group_address(given, 1, ours, 0).is_some_and(|group| group.port() != 0));
    assert_eq!(group_address(given, 1, ours, 1), None);
    assert_eq!(group_address(given, 1, "fd00::1".parse().unwrap(), 0), None);
    assert!(group_address(None, u64::MAX, ours, 63).is_some());
}
