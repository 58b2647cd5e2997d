//! Which of a peer's network addresses are tried, in which order, and when it is given up.

use crate::Nanos;
use crate::wire::{Address, Interface};
use core::net::IpAddr;

/// An address that may reach a peer. Only an answer that proves the peer's key shows that it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// The address.
    pub ip: IpAddr,
    /// The MTU of its interface.
    pub mtu: u16,
    /// How long the better ones get to answer first.
    pub delay: Nanos,
}

/// A peer's addresses that are worth trying, best first.
pub type Candidates = heapless::Vec<Candidate, { Address::MAX_INTERFACES }>;

/// Rates a peer's interfaces. `ours` has each of this machine's, and whether it may be used.
pub fn candidates(
    ours: impl Iterator<Item = (Interface, bool)> + Clone,
    theirs: &[Interface],
    is_same_network: bool,
) -> Candidates {
    let rate = |interface: &Interface| {
        let (ip, mtu) = (interface.address(), interface.mtu.get());
        let millis = if is_same_network {
            if ip.is_loopback() { 0 } else { 100 }
        } else if ip.is_loopback() || ours.clone().any(|(own, _)| own.ip == interface.ip) {
            // From here such an address leads to this machine, not to the peer's.
            return None;
        } else if interface.last_resort != 0 {
            // Longer than TCP takes to repeat a lost SYN.
            1500
        } else if ours.clone().any(|(own, is_usable)| is_usable && own.has_in_subnet(interface)) {
            0
        } else {
            100
        };
        // Of two alike, one that is narrower than Ethernet is likely to be a tunnel over the other.
        let millis = millis + if mtu < 1500 { 50 } else { 0 } + if ip.is_ipv6() { 20 } else { 0 };
        Some(Candidate { ip, mtu, delay: Nanos::millis(millis) })
    };
    let mut found = Candidates::new();
    for candidate in theirs.iter().filter_map(rate) {
        let _ =
            found.insert(found.partition_point(|other| other.delay <= candidate.delay), candidate);
    }
    let best = found.first().map_or(Nanos(0), |first| first.delay);
    for candidate in &mut found {
        candidate.delay = candidate.delay - best;
    }
    // Within one network namespace every address leads to the same place.
    found.truncate(if is_same_network { 1 } else { usize::MAX });
    found
}

/// How the calls to a peer's candidates have gone. Each set has a bit for each candidate.
#[derive(Clone, Copy, Debug)]
pub struct Attempts {
    /// When the first was made.
    pub since: Nanos,
    failed: u32,
    refused: u32,
}

impl Attempts {
    /// None has been made yet.
    pub fn new(now: Nanos) -> Attempts {
        Attempts { since: now, failed: 0, refused: 0 }
    }

    /// Whether the candidate at `place` has its turn: its delay is over, or all the better ones have failed.
    pub fn is_due(&self, place: usize, candidate: &Candidate, now: Nanos) -> bool {
        candidate.delay <= now - self.since || place <= self.failed.trailing_ones() as usize
    }

    /// When a peer that has not answered is called again: the longer it has taken, the less often.
    pub fn next_turn(&self, now: Nanos) -> Nanos {
        now + Nanos::millis(20).max(Nanos((now - self.since).0 / 16))
    }

    /// A call has failed. With `is_refused`, a host has said that nothing listens there.
    pub fn fail(&mut self, place: usize, is_refused: bool) {
        self.failed |= 1 << place;
        self.refused |= u32::from(is_refused) << place;
    }

    /// Whether the peer has ended: one address has refused, and no other has answered for a while.
    pub fn is_gone(&self, candidates: usize, now: Nanos, timeout: Nanos) -> bool {
        let patience = Nanos(timeout.0 / 2).min(Nanos::millis(5000));
        self.refused != 0
            && (self.failed.count_ones() as usize == candidates || now - self.since >= patience)
    }
}
