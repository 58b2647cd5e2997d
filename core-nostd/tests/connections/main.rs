//! The table of peers, the handshakes, and a connection's way from open to closed.

mod model;

use model::{address, greeting, hear, table};
use sinew_core::config::Lanes;
use sinew_core::connection::{Denied, Event, Handshake, Phase, Silence, Step, Violation};
use sinew_core::engine::Fault;
use sinew_core::route::Lane;
use sinew_core::wire::Purpose;
use sinew_core::{Nanos, Peer};

fn seeded(run: fn(usize, model::Choose<'_>)) {
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        run(random.usize(..120), &mut |below| random.usize(..below));
    }
}

#[test]
fn workers_connect_by_datagrams_after_any_loss_and_no_two_connections_share_a_key() {
    seeded(model::datagrams);
}

#[test]
fn workers_that_call_each_other_end_with_one_stream() {
    seeded(model::streams);
}

#[test]
fn a_first_message_for_another_key_is_denied() {
    let (mut caller, mut bystander) = (table(0), table(2));
    let peer = caller.learn(address(1)).unwrap();
    assert_eq!(hear(&mut bystander, &greeting(&caller, peer, Purpose::Request)), None);
    assert_eq!(bystander.others().count(), 0);
}

#[test]
fn a_caller_that_starts_again_gets_a_new_number_and_its_old_request_is_stale() {
    let (mut caller, mut callee) = (table(0), table(1));
    let peer = caller.learn(address(1)).unwrap();
    let old = greeting(&caller, peer, Purpose::Request);
    assert_eq!(hear(&mut callee, &old).unwrap().0, Peer(1));
    caller.remove(peer);
    let peer = caller.learn(address(1)).unwrap();
    assert_eq!(hear(&mut callee, &greeting(&caller, peer, Purpose::Request)).unwrap().0, Peer(2));
    assert_eq!((hear(&mut callee, &old), callee.learn(address(0))), (None, Ok(Peer(2))));
}

#[test]
fn an_invitation_is_for_the_first_that_takes_it() {
    let mut tables = [0, 1, 2].map(table);
    let peers = [0, 1, 2].map(|worker| tables[worker].invite(address(worker + 10)).unwrap());
    let [server, first, second] = &mut tables;
    assert_eq!(server.admit(peers[0], first.get(peers[1]).unwrap().offer(peers[1])), Ok(peers[0]));
    let late = server.admit(peers[0], second.get(peers[2]).unwrap().offer(peers[2]));
    assert_eq!(late, Err(Denied::Unauthenticated));
}

#[test]
fn many_peers_are_found_by_their_addresses_and_free_numbers_are_used_again() {
    let mut table = table(0);
    let peers = Vec::from_iter((1..200).map(|worker| table.learn(address(worker)).unwrap()));
    peers.iter().step_by(3).for_each(|&peer| table.remove(peer));
    for (worker, &peer) in (1..).zip(&peers) {
        assert_eq!(table.learn(address(worker)), Ok(peer));
    }
}

#[test]
fn a_request_is_of_no_use_in_another_handshake() {
    let mut client = table(0);
    let peer = client.invite(address(10)).unwrap();
    let offer = client.get(peer).unwrap().offer(peer);
    let request =
        Handshake::Challenged([1; 16]).offer(b"secret", Peer::UNKNOWN, offer, [2; 16]).unwrap();
    for (nonce, secret, is_taken) in
        [(1, b"secret", true), (3, b"secret", false), (1, b"Secret", false)]
    {
        let refusal =
            Handshake::challenge([nonce; 16]).0.hear(&mut request.clone(), |_| secret).err();
        assert_eq!(refusal, (!is_taken).then_some(Violation::WrongSecret));
    }
}

#[test]
fn under_any_events_a_connection_ends_once_and_is_clean_only_if_all_was_delivered() {
    use Event::*;
    let events = [Close(Nanos(5)), Drained, Delivered, Lost(Fault::Died), Lost(Fault::Left)];
    let mut table = table(0);
    let peer = table.invite(address(10)).unwrap();
    for script in 0..5usize.pow(5) {
        let mut state = table.get(peer).unwrap().state;
        (state.lane, state.endpoints) = (Some(Lane::Tcp), 1);
        let (mut ends, mut seen) = (0, Vec::new());
        for event in (0..5).map(|turn| events[script / 5usize.pow(turn) % 5]) {
            seen.extend((ends == 0).then_some(event));
            ends += usize::from(state.handle(event));
            let is_closing = matches!(state.phase, Phase::Draining(_) | Phase::Closing(_));
            assert_eq!(state.step(Nanos(5)) == Step::TimeOut, is_closing);
            assert_ne!(state.step(Nanos(0)), Step::Free, "it has an endpoint");
        }
        assert_eq!(ends, usize::from(state.is_closed()));
        let mut rest = seen.iter();
        let was_delivered = events[..3].iter().all(|step| rest.any(|event| event == step));
        let is_clean = was_delivered || seen.last() == Some(&Lost(Fault::Left));
        assert_eq!(state.phase == Phase::Closed { is_clean: true }, is_clean, "{seen:?}");
        assert!(state.release());
        assert_eq!(state.step(Nanos(0)) == Step::Free, state.is_closed());
    }
}

#[test]
fn a_stream_is_lost_only_after_two_silent_checks_in_a_row() {
    let (mut silence, timeout) = (Silence::default(), Nanos::millis(16_000));
    let mut check = |millis: Option<u64>| silence.check(millis.map(Nanos::millis), timeout);
    let unanswered = [Some(12_999), Some(13_000), None, Some(13_000), Some(14_000)];
    assert_eq!(unanswered.map(&mut check), [false, false, false, false, true]);
}

#[test]
fn every_lane_can_be_chosen_and_excluded_by_its_name() {
    for lane in Lane::ALL {
        let allows = |text: &str| Lanes::parse(text).unwrap().intersects(lane.flags());
        assert!(allows(lane.name()) && allows("all") && !allows(&format!("^{}", lane.name())));
    }
}
